"""Causal attention with ALiBi: each head discounts a key by its distance. The bias is computed in the tile."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def attention_alibi(q, k, v):
    slopes = tk.exp2(-8 * (tk.arange(q.shape[1]) + 1) / q.shape[1])[:, None, None]
    age = tk.arange(q.shape[-2])[:, None] - tk.arange(k.shape[-2])
    scores = tk.where(age >= 0, q @ k.mT * q.shape[-1] ** -0.5 - slopes * age, -tk.inf)
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v):
    slopes = np.exp2(-8 * (np.arange(q.shape[1]) + 1) / q.shape[1])[:, None, None]
    age = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    scores = np.where(age >= 0, q @ k.mT / np.sqrt(q.shape[-1]) - slopes * age, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    compare(attention_alibi, reference, *(normal(1, 3, 200, 64) for _ in range(3)))
