"""2:4 sparsity: prunes weights to the two largest of each four, packs them, and multiplies on sparse tensor cores."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[N=4096, K=4096]")
def prune(w):
    """Gives the values that are kept, and their positions. Of equal values, the first is kept."""
    fours = w.reshape(len(w), -1, 4)
    a, b, c, d = (tk.abs(fours[..., i]) for i in range(4))
    keeps_a = tk.where(a >= b, (a >= c) | (a >= d), (a >= c) & (a >= d))
    keeps_b = tk.where(b > a, (b >= c) | (b >= d), (b >= c) & (b >= d))
    keeps_d = tk.where(d > a, (d > b) | (d > c), (d > b) & (d > c))
    first = tk.where(keeps_a, 0, tk.where(keeps_b, 1, 2))
    second = tk.where(keeps_d, 3, tk.where(keeps_a & keeps_b, 1, 2))
    low = tk.where(keeps_a, fours[..., 0], tk.where(keeps_b, fours[..., 1], fours[..., 2]))
    high = tk.where(keeps_d, fours[..., 3], tk.where(keeps_a & keeps_b, fours[..., 1], fours[..., 2]))
    return tk.stack([low, high], axis=-1).reshape(len(w), -1), tk.pack(first | second << 2, tk.uint4)


@tk.kernel(example="f16[M=4096, K=4096], f16[N=4096, HALF=2048], u8[N, BYTES=512]")
def matmul_sparse(x, values, positions):
    return (x @ tk.expand_sparse(values, positions).T).astype(x.dtype)


def reference(x, values, positions):
    places = (positions[..., None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(len(values), -1)[:, : values.shape[1]]
    weights = np.zeros((len(values), x.shape[1]))
    np.put_along_axis(weights, np.arange(values.shape[1]) // 2 * 4 + places, values, axis=1)
    return x @ weights.T


def inputs(draw, M=70, K=256, N=72):
    pairs = np.uint8([first | second << 2 for second in range(4) for first in range(second)])
    low, high = pairs[draw.integers(0, len(pairs), 2, N, K // 8)]
    return draw.normal(M, K), draw.normal(N, K // 2), low | high << 4


if __name__ == "__main__":
    from demo import Draw, compare

    x, w = Draw().normal(70, 256), Draw().normal(72, 256)
    compare(matmul_sparse, reference, x, *prune(w))
