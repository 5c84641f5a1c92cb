"""Counts the values in each of `bins` equal parts of the range from `low` up to `high`."""

import numpy as np

import tkdsl as tk

TOLERANCE = 0


@tk.kernel(example="f16[N=67108864]")
def histogram(x, *, bins=256, low=-2.0, high=2.0):
    counts = tk.zeros(bins, tk.int32)
    for t in tk.grid(tk.tiles(len(x))):
        position = (x[t].astype(tk.float32) - low) * (bins / (high - low))
        inside = (position >= 0) & (position < bins)
        tk.atomic_add(counts[tk.where(inside, position, 0).astype(tk.int32)], inside)
    return counts


def reference(x, *, bins=256, low=-2.0, high=2.0):
    return np.histogram(x[x < high], bins, (low, high))[0]


def inputs(draw, N=3001):
    """Multiples of a power of two, so that rounding cannot move a value across an edge."""
    return (np.round(draw.normal(N) * 1024) / 1024,)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(histogram, reference, *inputs(Draw()), tolerance=TOLERANCE)
