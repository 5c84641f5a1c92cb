"""Causal linear attention in chunks: a state sums up the past, and each chunk attends to itself directly."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=8, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def linear_attention(q, k, v):
    B, H, N, D = q.shape
    assert k.shape == q.shape and v.shape[:3] == (B, H, N)
    out = tk.empty_like(v)
    for b, h, e in tk.grid(B, H, tk.tiles(v.shape[3])):
        state = tk.zeros((D, e))
        for c in tk.tiles(N):
            queries, keys, values = q[b, h, c, :], k[b, h, c, :], v[b, h, c, e]
            scores = tk.where(c.index[:, None] >= c.index, queries @ keys.T, 0)
            out[b, h, c, e] = (queries @ state.astype(q.dtype) + scores.astype(v.dtype) @ values) * D**-0.5
            state += keys.T @ values
    return out


def reference(q, k, v):
    return np.tril(q @ k.mT) @ v / np.sqrt(q.shape[-1])


if __name__ == "__main__":
    from demo import compare, normal

    compare(linear_attention, reference, *(normal(1, 2, 300, 64) for _ in range(3)))
