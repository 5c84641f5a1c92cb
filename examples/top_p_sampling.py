"""Nucleus sampling: draws a token from the fewest likeliest ones whose probabilities add up to `p`."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=64, V=128256], f32[B], f32[B]")
def top_p_sampling(logits, p, uniform):
    tokens = tk.argsort(logits, descending=True)
    totals = tk.softmax(tk.sort(logits, descending=True)).cumsum(axis=1)
    rows, last = tk.arange(len(logits))[:, None], tk.searchsorted(totals[:, :-1], p[:, None])
    drawn = tk.searchsorted(totals, uniform[:, None] * totals[rows, last], side="right")
    return tokens[rows, tk.minimum(drawn, last)][:, 0]


def reference(logits, p, uniform):
    def sample(row, p, uniform):
        tokens = np.argsort(-row, kind="stable")
        weights = np.exp(row[tokens] - row.max())
        totals = np.cumsum(weights / weights.sum())
        nucleus = totals[: np.count_nonzero(totals < p) + 1]
        return tokens[np.argmax(nucleus > uniform * nucleus[-1])]

    return np.array(list(map(sample, logits, p, uniform)))


def inputs(draw, B=6, V=500):
    """Peaked, as a trained model's are."""
    return 6 * draw.normal(B, V), np.full(B, 0.9, np.float32), draw.random.random(B, np.float32)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(top_p_sampling, reference, *inputs(Draw()))
