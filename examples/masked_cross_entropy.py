"""The mean cross-entropy of the tokens whose label is not `ignore_index`, as in `torch.nn.functional.cross_entropy`."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="bf16[M=8192, V=128256], i64[M]")
def masked_cross_entropy(logits, labels, *, ignore_index=-100):
    counts = labels != ignore_index
    picked = tk.take_along_axis(logits, tk.where(counts, labels, 0)[:, None], axis=1)[:, 0]
    return tk.where(counts, tk.logsumexp(logits, axis=1) - picked, 0).sum() / tk.count_nonzero(counts)


def reference(logits, labels, *, ignore_index=-100):
    (rows,) = np.nonzero(labels != ignore_index)
    return np.mean(np.logaddexp.reduce(logits[rows], axis=1) - logits[rows, labels[rows]])


def inputs(draw, M=20, V=520):
    labels = draw.integers(0, V, M, dtype=np.int64)
    labels[::3] = -100
    return draw.normal(M, V), labels


if __name__ == "__main__":
    from demo import Draw, compare

    compare(masked_cross_entropy, reference, *inputs(Draw()))
