"""One decoding step of multi-head latent attention (MLA) over a paged cache.

All the heads share one cache. Each of its rows is a key, whose first `width` numbers are also the value.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=128, H=128, 576], f16[PAGES=8192, 64, 576], i32[B, P=64], i32[B]")
def attention_latent(q, pages, table, lengths, *, width=512):
    (B, H, D), page_size = q.shape, pages.shape[1]
    out = tk.empty((B, H, width), q.dtype)
    for b, h in tk.grid(B, tk.tiles(H)):
        tokens = tk.arange(lengths[b])
        rows = pages[table[b, tokens // page_size], tokens % page_size]
        out[b, h] = tk.softmax(q[b, h] @ rows.T * D**-0.5).astype(q.dtype) @ rows[:, :width]
    return out


def reference(q, pages, table, lengths, *, width=512):
    out = np.empty((*q.shape[:2], width))
    for b, length in enumerate(lengths):
        rows = np.concatenate(pages[table[b]])[:length]
        scores = q[b] @ rows.T / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[b] = weights / weights.sum(axis=-1, keepdims=True) @ rows[:, :width]
    return out


def inputs(draw, B=2, H=16, N=128, D=576, page_size=64):
    count = B * N // page_size
    pages, table = draw.normal(count, page_size, D), draw.order(count).reshape(B, -1)
    return draw.normal(B, H, D), pages, table, draw.integers(N // 2, N + 1, B)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(attention_latent, reference, *inputs(Draw()))
