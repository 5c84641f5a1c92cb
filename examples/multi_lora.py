"""One linear layer for a batch of requests, each of which adds the low-rank update of its own adapter."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[T=4096, K=4096], f16[K, N=4096], f16[L=32, K, 16], f16[L, 16, N], i32[S1=17], i32[S=16]")
def multi_lora(x, w, down, up, starts, adapters, *, scale=2.0):
    out = tk.empty((len(x), w.shape[1]), x.dtype)
    for s in tk.grid(len(adapters)):
        adapter = adapters[s]
        for m, n in tk.grid(tk.tiles(starts[s], starts[s + 1]), tk.tiles(w.shape[1])):
            low_rank = (x[m] @ down[adapter] * scale).astype(x.dtype)
            out[m, n] = x[m] @ w[:, n] + low_rank @ up[adapter, :, n]
    return out


def reference(x, w, down, up, starts, adapters, *, scale=2.0):
    updates = [rows @ down[adapter] @ up[adapter] for rows, adapter in zip(np.split(x, starts[1:-1]), adapters)]
    return x @ w + scale * np.concatenate(updates)


def inputs(draw, T=90, K=136, N=72, S=3):
    weights = draw.normal(K, N), draw.normal(2 * S, K, 16), draw.normal(2 * S, 16, N)
    return draw.normal(T, K), *(w / 8 for w in weights), draw.cuts(T, S), draw.integers(0, 2 * S, S)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(multi_lora, reference, *inputs(Draw()))
