"""Causal attention within each of a sequence's packed documents. Tiles that pair different documents are skipped."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128], i32[B, N]")
def attention_within_documents(q, k, v, document):
    i = tk.arange(q.shape[2])
    together = document[:, None, :, None] == document[:, None, None, :]
    scores = tk.where(together & (i[:, None] >= i), q @ k.mT * q.shape[-1] ** -0.5, -tk.inf)
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(q.dtype)


def reference(q, k, v, document):
    out = np.empty_like(q)
    for b, ids in enumerate(document):
        for own in (ids == name for name in np.unique(ids)):
            scores = q[b][:, own] @ k[b][:, own].mT / np.sqrt(q.shape[-1])
            scores = np.where(np.tri(own.sum(), dtype=bool), scores, -np.inf)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            out[b][:, own] = weights / weights.sum(axis=-1, keepdims=True) @ v[b][:, own]
    return out


def inputs(draw, B=1, H=1, N=264, D=64, documents=3):
    ids = np.tile(np.arange(N, dtype=np.int32) * documents // N, (B, 1))
    return *(draw.normal(B, H, N, D) for _ in range(3)), ids


if __name__ == "__main__":
    from demo import Draw, compare

    compare(attention_within_documents, reference, *inputs(Draw(), N=600))
