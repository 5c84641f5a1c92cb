"""The loss of each token under a linear classifier. The logits, tokens x vocabulary, are never stored."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[M=16384, K=4096], f16[V=128000, K], i64[M]")
def linear_cross_entropy(x, weight, labels):
    logits = x @ weight.T
    return tk.logsumexp(logits, axis=1) - tk.take_along_axis(logits, labels[:, None], axis=1)[:, 0]


def reference(x, weight, labels):
    logits = x @ weight.T
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]


if __name__ == "__main__":
    from demo import compare, normal

    compare(linear_cross_entropy, reference, normal(150, 64), normal(700, 64) / 8, np.arange(150) * 4)
