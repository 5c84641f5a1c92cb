"""One decoding step over a paged cache: row `b` of `table` lists the pages that hold sequence `b`.

Each head of the cache serves a group of query heads.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(
    example="f16[B=64, H=8, 4, 128], f16[PAGES=16384, 16, H, 128], f16[PAGES, 16, H, 128], i32[B, P=256], i32[B]"
)
def attention_paged(q, k_pages, v_pages, table, lengths):
    (B, H, _, D), page_size = q.shape, k_pages.shape[1]
    out = tk.empty_like(q)
    for b, h in tk.grid(B, H):
        tokens = tk.arange(lengths[b])
        page, slot = table[b, tokens // page_size], tokens % page_size
        scores = q[b, h] @ k_pages[page, slot, h].T * D**-0.5
        out[b, h] = tk.softmax(scores).astype(q.dtype) @ v_pages[page, slot, h]
    return out


def reference(q, k_pages, v_pages, table, lengths):
    out = np.empty(q.shape)
    for b, length in enumerate(lengths):
        k, v = (np.concatenate(pages[table[b]])[:length].swapaxes(0, 1) for pages in (k_pages, v_pages))
        scores = q[b] @ k.mT / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[b] = weights / weights.sum(axis=-1, keepdims=True) @ v
    return out


def inputs(draw, B=2, H=2, N=208, D=64):
    pages = B * N // 16
    k_pages, v_pages = (draw.normal(pages, 16, H, D) for _ in range(2))
    return draw.normal(B, H, 4, D), k_pages, v_pages, draw.order(pages).reshape(B, -1), draw.integers(N // 2, N + 1, B)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(attention_paged, reference, *inputs(Draw()))
