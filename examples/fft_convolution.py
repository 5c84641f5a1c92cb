"""A causal convolution of each channel with a filter of its own length, a power of two, as in S4 and Hyena."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f32[C=16384, L=1024], f32[C, L]")
def fft_convolution(x, filters):
    length = x.shape[-1]
    spectrum = tk.fft.rfft(x, 2 * length) * tk.fft.rfft(filters, 2 * length)
    return tk.fft.irfft(spectrum)[..., :length]


def reference(x, filters):
    return np.array([np.convolve(row, taps)[: len(row)] for row, taps in zip(x, filters)])


def inputs(draw, C=5, L=8):
    return draw.normal(C, L, dtype=np.float32), draw.normal(C, L, dtype=np.float32)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(fft_convolution, reference, *inputs(Draw()))
