"""Sliding-window attention. The mask is affine in the positions, so only the tiles near the diagonal are visited."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def attention_window(q, k, v, *, window=1024):
    age = tk.arange(q.shape[-2])[:, None] - tk.arange(k.shape[-2])
    scores = tk.where((age >= 0) & (age < window), q @ k.mT * q.shape[-1] ** -0.5, -tk.inf)
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v, *, window=1024):
    age = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    scores = np.where((age >= 0) & (age < window), q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    compare(attention_window, reference, *(normal(1, 2, 300, 64) for _ in range(3)), window=50)
