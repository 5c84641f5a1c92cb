"""Grouped-query attention: several query heads share each head of keys and values. `repeat` copies nothing."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, 32, N=4096, 128], f16[B, 8, N, 128], f16[B, 8, N, 128]")
def attention_grouped(q, k, v):
    group = q.shape[1] // k.shape[1]
    k, v = tk.repeat(k, group, axis=1), tk.repeat(v, group, axis=1)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    compare(attention_grouped, reference, normal(1, 4, 150, 64), normal(1, 2, 200, 64), normal(1, 2, 200, 64))
