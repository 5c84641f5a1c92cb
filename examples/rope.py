"""Rotary position embedding. A pair is two neighbours if `interleaved`, and otherwise half a head apart."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[T=16384, H=32, 128], i32[T], f32[L=8192, 64], f32[L, 64]")
def rope(x, positions, cos, sin, *, interleaved=False):
    c, s, half = cos[positions, None], sin[positions, None], x.shape[-1] // 2
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    turned = a * c - b * s, a * s + b * c
    out = tk.stack(turned, axis=-1).reshape(x.shape) if interleaved else tk.concatenate(turned, axis=-1)
    return out.astype(x.dtype)


def reference(x, positions, cos, sin, *, interleaved=False):
    half, out = x.shape[-1] // 2, np.empty(x.shape)
    a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    turned = (x[a] + 1j * x[b]) * (cos + 1j * sin)[positions, None]
    out[a], out[b] = turned.real, turned.imag
    return out


def inputs(draw, T=37, H=3, D=64):
    angles = np.arange(8192)[:, None] * 10000 ** -(np.arange(0, D, 2) / D)
    return draw.normal(T, H, D), draw.integers(0, 8192, T), np.float32(np.cos(angles)), np.float32(np.sin(angles))


if __name__ == "__main__":
    from demo import Draw, compare

    compare(rope, reference, *inputs(Draw()))
