"""Softmax of each row, with the row held on chip."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[M=4096, 4096]")
def softmax(x):
    out = tk.empty_like(x)
    for m in tk.grid(tk.tiles(x.shape[0])):
        row = x[m, :].astype(tk.float32)
        weights = tk.exp(row - row.max(axis=1, keepdims=True))
        out[m, :] = weights * (1 / weights.sum(axis=1, keepdims=True))
    return out


def reference(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


if __name__ == "__main__":
    from demo import compare, normal

    compare(softmax, reference, normal(37, 1000))
