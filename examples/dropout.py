"""Dropout with no stored mask: the same seed gives the same mask again, on any back end, for the backward pass."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[M=16384, N=4096], i64")
def dropout(x, seed, *, p=0.1):
    M, N = x.shape
    kept = tk.rand(seed, tk.arange(M)[:, None] * N + tk.arange(N)) >= p
    return tk.where(kept, x * (1 / (1 - p)), 0)


def reference(x, seed, *, p=0.1):
    """NumPy has no generator that can be indexed, so the interpreter draws the numbers."""
    uniform = tk.kernel(lambda seed, index: tk.rand(seed, index)).on("interpreter")
    noise = np.stack([uniform(seed, row) for row in np.arange(x.size).reshape(x.shape)])
    return np.where(noise >= np.float32(p), x / (1 - p), 0)


def inputs(draw, M=9, N=520):
    return draw.normal(M, N), np.int64(2**40 + 7)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(dropout, reference, *inputs(Draw()))
