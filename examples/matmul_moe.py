"""A mixture of experts: each token goes to its `top` best experts, and each expert multiplies just its own tokens."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[T=4096, K=4096], f32[T, 8], f16[8, K, N=4096]")
def matmul_moe(x, logits, w, *, top=2):
    (T, K), (E, _, N) = x.shape, w.shape
    assert logits.shape == (T, E) and w.shape[1] == K
    scores, experts = tk.topk(logits, top)
    routed = (experts[:, :, None] == tk.arange(E)).any(axis=1)
    place = tk.take_along_axis(routed.cumsum(axis=0) - 1, experts, axis=1)  # in the expert's queue
    queues, gates, counts = tk.empty((E, T), tk.int32), tk.empty((E, T)), routed.sum(axis=0)
    queues[experts, place] = tk.arange(T)[:, None]
    gates[experts, place] = tk.softmax(scores)

    out = tk.zeros((T, N))
    for e, n in tk.grid(E, tk.tiles(N)):
        for m in tk.grid(tk.tiles(counts[e])):
            tokens, acc = queues[e, m], tk.zeros((m, n))
            for k in tk.tiles(K):
                acc += x[tokens, k] @ w[e, k, n]
            tk.atomic_add(out[tokens, n], acc * gates[e, m, None])
    return out


def reference(x, logits, w, *, top=2):
    ranks = np.argsort(-logits, kind="stable").argsort()
    gates = np.exp(logits - logits.max(axis=1, keepdims=True)) * (ranks < top)
    gates /= gates.sum(axis=1, keepdims=True)
    return sum(gates[:, e, None] * (x @ w[e]) for e in range(len(w)))


def inputs(draw, T=90, K=72, N=72, E=4):
    return draw.normal(T, K), draw.normal(T, E, dtype=np.float32), draw.normal(E, K, N)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(matmul_moe, reference, *inputs(Draw()))
