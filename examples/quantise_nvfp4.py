"""Quantisation to NVFP4: 4-bit floats, with an fp8 scale for each 16 of them along a row, and one for the tensor."""

import ml_dtypes
import numpy as np

import tkdsl as tk

BLOCK = 16


@tk.kernel(example="bf16[M=16384, K=7168], f32")
def quantise_nvfp4(x, tensor_scale):
    blocks = x.reshape(len(x), -1, BLOCK).astype(tk.float32)
    largest = tk.abs(blocks).max(axis=-1, keepdims=True)
    scales = (largest / (tk.finfo(tk.float4_e2m1fn).max * tensor_scale)).astype(tk.float8_e4m3fn)
    steps = scales.astype(tk.float32) * tensor_scale
    return tk.pack(tk.where(steps > 0, blocks / steps, 0).reshape(x.shape), tk.float4_e2m1fn), scales[..., 0]


def reference(x, tensor_scale):
    """In float32 too, because a code depends on which way a quotient rounds."""
    blocks, tensor_scale = np.float32(x).reshape(len(x), -1, BLOCK), np.float32(tensor_scale)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / (6 * tensor_scale)
    scales = scales.clip(max=448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    scaled = np.divide(blocks, scales * tensor_scale, out=np.zeros_like(blocks), where=scales > 0)
    codes = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(x.shape)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[..., 0]


def inputs(draw, M=9, K=256):
    return draw.normal(M, K, dtype=ml_dtypes.bfloat16), np.float32(0.002)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(quantise_nvfp4, reference, *inputs(Draw()))
