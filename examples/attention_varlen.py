"""Attention over sequences that are packed end to end: sequence `s` runs from `starts[s]` to `starts[s + 1]`."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[T=16384, H=32, 128], f16[T, H, 128], f16[T, H, 128], i32[S=9]")
def attention_varlen(q, k, v, starts, *, causal=True):
    _, H, D = q.shape
    assert k.shape == v.shape == q.shape
    out = tk.empty_like(q)
    for s, h in tk.grid(len(starts) - 1, H):
        first, last = starts[s], starts[s + 1]
        for m in tk.grid(tk.tiles(first, last)):
            queries = q[m, h]
            top, total, acc = tk.full((m, 1), -tk.inf), tk.zeros((m, 1)), tk.zeros((m, D))
            for n in tk.tiles(first, m.stop if causal else last):
                scores = queries @ k[n, h].T * D**-0.5
                if causal:
                    scores = tk.where(m.index[:, None] >= n.index, scores, -tk.inf)
                new_top = tk.maximum(top, scores.max(axis=1, keepdims=True))
                weights, shrink = tk.exp(scores - new_top), tk.exp(top - new_top)
                total = total * shrink + weights.sum(axis=1, keepdims=True)
                acc = acc * shrink + weights.astype(v.dtype) @ v[n, h]
                top = new_top
            out[m, h] = acc / total
    return out


def reference(q, k, v, starts, *, causal=True):
    out = np.empty(q.shape)
    for s, h in np.ndindex(len(starts) - 1, q.shape[1]):
        rows = np.s_[starts[s] : starts[s + 1], h]
        scores = q[rows] @ k[rows].T / np.sqrt(q.shape[-1])
        scores = np.where(np.tri(len(scores), dtype=bool) | (not causal), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
        out[rows] = weights / weights.sum(axis=-1, keepdims=True) @ v[rows]
    return out


def inputs(draw, T=230, H=1, D=64, S=3):
    return *(draw.normal(T, H, D) for _ in range(3)), draw.cuts(T, S)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(attention_varlen, reference, *inputs(Draw()))
