"""A block-sparse matrix times a dense one. Block row `r` has the `blocks` from `starts[r]` to `starts[r + 1]`."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[BLOCKS=1024, 64, 64], i32[BLOCKS], i32[R=65], f16[K=4096, N=4096]")
def matmul_block_sparse(blocks, columns, starts, b):
    rows, (_, height, width), N = len(starts) - 1, blocks.shape, b.shape[1]
    out = tk.empty((rows * height, N), b.dtype)
    for r, n in tk.grid(rows, tk.tiles(N)):
        acc = tk.zeros((height, n))
        for i in range(starts[r], starts[r + 1]):
            acc += blocks[i] @ b.reshape(-1, width, N)[columns[i], :, n]
        out.reshape(rows, height, N)[r, :, n] = acc
    return out


def reference(blocks, columns, starts, b):
    rows, (_, height, width) = len(starts) - 1, blocks.shape
    dense = np.zeros((rows, len(b) // width, height, width))
    np.add.at(dense, (np.arange(rows).repeat(np.diff(starts)), columns), blocks)
    return dense.swapaxes(1, 2).reshape(rows * height, -1) @ b


def inputs(draw, M=192, K=256, N=72, count=6):
    return draw.normal(count, 64, 64), draw.integers(0, K // 64, count), draw.cuts(count, M // 64), draw.normal(K, N)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(matmul_block_sparse, reference, *inputs(Draw()))
