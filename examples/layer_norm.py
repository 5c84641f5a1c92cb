"""Layer normalisation of each row, with the row held on chip."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[M=4096, 4096], f16[4096], f16[4096]")
def layer_norm(x, weight, bias, *, eps=1e-5):
    out = tk.empty_like(x)
    for m in tk.grid(tk.tiles(x.shape[0])):
        row = x[m, :].astype(tk.float32)
        centred = row - row.mean(axis=1, keepdims=True)
        variance = (centred * centred).mean(axis=1, keepdims=True)
        out[m, :] = centred * tk.rsqrt(variance + eps) * weight[:] + bias[:]
    return out


def reference(x, weight, bias, *, eps=1e-5):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + eps) * weight + bias


if __name__ == "__main__":
    from demo import compare, normal

    compare(layer_norm, reference, normal(37, 1000), normal(1000), normal(1000))
