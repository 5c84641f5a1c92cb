"""The `k` nearest points to each query, and their squared distances. The distances to all points are never stored."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[Q=8192, 128], f16[N=65536, 128]")
def nearest_neighbours(queries, points, *, k=8):
    query_norms, point_norms = ((x.astype(tk.float32) ** 2).sum(axis=1) for x in (queries, points))
    closeness, nearest = tk.topk(2 * (queries @ points.T) - point_norms, k)
    return query_norms[:, None] - closeness, nearest


def reference(queries, points, *, k=8):
    distances = (queries**2).sum(axis=1)[:, None] - 2 * queries @ points.T + (points**2).sum(axis=1)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, nearest, axis=1), nearest


def inputs(draw, Q=20, N=300, D=64):
    """Small integers, as image descriptors are, so that rounding cannot reorder two neighbours."""
    return draw.integers(0, 16, Q, D, dtype=np.float16), draw.integers(0, 16, N, D, dtype=np.float16)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(nearest_neighbours, reference, *inputs(Draw()))
