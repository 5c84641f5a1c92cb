"""Attention with the online softmax written out by hand. `attention.py` gets the same loop from plain math."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128]")
def attention_tiled(q, k, v, *, causal=False):
    (B, H, M, D), N = q.shape, k.shape[2]
    assert k.shape == (B, H, N, D) and v.shape[:3] == (B, H, N)
    out = tk.empty((B, H, M, v.shape[3]), q.dtype)
    for b, h, m in tk.grid(B, H, tk.tiles(M)):
        queries = q[b, h, m, :]
        top = tk.full((m, 1), -tk.inf)
        total = tk.zeros((m, 1))
        acc = tk.zeros((m, v.shape[3]))
        for n in tk.tiles(min(m.stop, N) if causal else N):
            scores = queries @ k[b, h, n, :].T * D**-0.5
            if causal:
                scores = tk.where(m.index[:, None] >= n.index, scores, -tk.inf)
            new_top = tk.maximum(top, scores.max(axis=1, keepdims=True))
            weights = tk.exp(scores - new_top)
            shrink = tk.exp(top - new_top)
            total = total * shrink + weights.sum(axis=1, keepdims=True)
            acc = acc * shrink + weights.astype(v.dtype) @ v[b, h, n, :]
            top = new_top
        out[b, h, m, :] = acc * (1 / total)
    return out


def reference(q, k, v, *, causal=False):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    from demo import compare, normal

    q, k, v = (normal(1, 2, 300, 64) for _ in range(3))
    compare(attention_tiled, reference, q, k, v)
    compare(attention_tiled, reference, q, k, v, causal=True)
