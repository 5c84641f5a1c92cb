"""A causal convolution with a filter as long as the sequence, as in S4 and Hyena. The length is a power of two."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f32[B=16, C=768, L=2048], f32[C, L]")
def fft_convolution(x, filters):
    length = x.shape[-1]
    spectrum = tk.fft.rfft(x, 2 * length) * tk.fft.rfft(filters, 2 * length)
    return tk.fft.irfft(spectrum)[..., :length]


def reference(x, filters):
    return np.array([[np.convolve(row, taps)[: len(row)] for row, taps in zip(rows, filters)] for rows in x])


def inputs(draw, B=2, C=3, L=8):
    return draw.normal(B, C, L, dtype=np.float32), draw.normal(C, L, dtype=np.float32)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(fft_convolution, reference, *inputs(Draw()))
