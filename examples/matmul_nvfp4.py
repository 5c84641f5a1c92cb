"""A matmul of two NVFP4 matrices, as `quantise_nvfp4.py` makes them. `scale` is the product of their tensor scales."""

import ml_dtypes
import numpy as np

import tkdsl as tk

BLOCK = 16


def decoded(data, scales):
    """bfloat16 holds every such number exactly."""
    return tk.unpack(data, tk.float4_e2m1fn).astype(tk.bfloat16) * scales.astype(tk.bfloat16).repeat(BLOCK, axis=1)


@tk.kernel(example="u8[M=4096, BYTES=2048], e4m3[M, BLOCKS=256], u8[N=4096, BYTES], e4m3[N, BLOCKS], f32")
def matmul_nvfp4(a, a_scales, b, b_scales, scale):
    return decoded(a, a_scales) @ decoded(b, b_scales).T * scale


def reference(a, a_scales, b, b_scales, scale):
    def decode(data, scales):
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)
        return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.repeat(BLOCK, axis=1)

    return decode(a, a_scales) @ decode(b, b_scales).T * scale


def inputs(draw, M=70, K=192, N=72):
    a_scales, b_scales = (draw.scales(rows, K // BLOCK, dtype=ml_dtypes.float8_e4m3fn) for rows in (M, N))
    return draw.bytes(M, K // 2), a_scales, draw.bytes(N, K // 2), b_scales, np.float32(0.7)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(matmul_nvfp4, reference, *inputs(Draw()))
