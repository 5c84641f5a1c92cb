"""Attention whose scores are squashed into (-cap, cap) before the softmax."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def attention_softcap(q, k, v, *, cap=50.0):
    scores = cap * tk.tanh(q @ k.mT * (q.shape[-1] ** -0.5 / cap))
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v, *, cap=50.0):
    scores = cap * np.tanh(q @ k.mT / np.sqrt(q.shape[-1]) / cap)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    compare(attention_softcap, reference, *(normal(1, 2, 200, 64) for _ in range(3)), cap=2.0)
