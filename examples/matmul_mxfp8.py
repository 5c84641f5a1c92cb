"""A matmul of two MXFP8 matrices: 8-bit floats, with a power of two for each 32 of them along a row."""

import ml_dtypes
import numpy as np

import tkdsl as tk

BLOCK = 32


def decoded(values, scales):
    """The last block may be short."""
    powers = tk.unpack(scales, tk.float8_e8m0fnu).astype(tk.bfloat16)
    return values.astype(tk.bfloat16) * powers[:, tk.arange(values.shape[1]) // BLOCK]


@tk.kernel(example="e4m3[M=4096, K=4096], u8[M, BLOCKS=128], e4m3[N=4096, K], u8[N, BLOCKS]")
def matmul_mxfp8(a, a_scales, b, b_scales):
    return decoded(a, a_scales) @ decoded(b, b_scales).T


def reference(a, a_scales, b, b_scales):
    def decode(values, scales):
        return values * 2.0 ** (scales.repeat(BLOCK, axis=1)[:, : values.shape[1]] - 127.0)

    return decode(a, a_scales) @ decode(b, b_scales).T


def inputs(draw, M=70, K=208, N=72):
    a, b = (draw.normal(rows, K, dtype=ml_dtypes.float8_e4m3fn) for rows in (M, N))
    a_scales, b_scales = (draw.integers(124, 130, rows, -(-K // BLOCK), dtype=np.uint8) for rows in (M, N))
    return a, a_scales, b, b_scales


if __name__ == "__main__":
    from demo import Draw, compare

    compare(matmul_mxfp8, reference, *inputs(Draw()))
