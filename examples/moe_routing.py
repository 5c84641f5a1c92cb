"""Routing for a mixture of experts: the tokens and their gates, sorted by expert, and where each expert's start."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f32[T=16384, 128]")
def moe_routing(logits, *, top=8):
    scores, experts = tk.topk(logits, top)
    order = tk.argsort(experts, axis=None)
    starts = tk.searchsorted(experts.ravel(), tk.arange(logits.shape[1] + 1), sorter=order)
    return order // top, tk.softmax(scores).ravel()[order], starts


def reference(logits, *, top=8):
    is_chosen = np.argsort(-logits, kind="stable").argsort() < top
    gates = np.exp(logits - logits.max(axis=1, keepdims=True)) * is_chosen
    gates /= gates.sum(axis=1, keepdims=True)
    experts, tokens = np.nonzero(is_chosen.T)
    return tokens, gates[tokens, experts], np.r_[0, is_chosen.sum(axis=0).cumsum()]


def inputs(draw, T=40, E=32):
    return (draw.normal(T, E, dtype=np.float32),)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(moe_routing, reference, *inputs(Draw()))
