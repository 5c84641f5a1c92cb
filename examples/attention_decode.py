"""One decoding step: a single query per head against a long cache, of which each sequence has filled `lengths`.

There are too few heads to fill a GPU, so the compiler splits the cache across blocks and merges: flash-decoding.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=1, H=32, 1, 128], f16[B, H, N=32768, 128], f16[B, H, N, 128], i32[B]")
def attention_decode(q, k, v, lengths):
    filled = tk.arange(k.shape[-2]) < lengths[:, None, None, None]
    scores = tk.where(filled, q @ k.mT * q.shape[-1] ** -0.5, -tk.inf)
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v, lengths):
    filled = np.arange(k.shape[-2]) < lengths[:, None, None, None]
    scores = np.where(filled, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    k, v = normal(2, 1, 1200, 64), normal(2, 1, 1200, 64)
    compare(attention_decode, reference, normal(2, 1, 1, 64), k, v, np.array([1200, 333], np.int32))
