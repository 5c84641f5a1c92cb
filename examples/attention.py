"""Attention as plain math. The compiler derives the online softmax, so the scores never leave the chip."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def attention(q, k, v, *, causal=False):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if causal:
        visible = tk.arange(q.shape[-2])[:, None] >= tk.arange(k.shape[-2])
        scores = tk.where(visible, scores, -tk.inf)
    return (tk.softmax(scores, axis=-1).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v, *, causal=False):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    q, k, v = (normal(1, 2, 300, 64) for _ in range(3))
    compare(attention, reference, q, k, v)
    compare(attention, reference, q, k, v, causal=True)
