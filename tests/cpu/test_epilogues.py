"""A matmul's epilogue runs on each block of rows as that is finished, and gives what it would have given afterwards."""

import numpy as np
import pytest
from cpu.kit import ARCHES, agrees, planned, random, sample

import tkdsl as tk


def layer(x, w, residual):
    y = x @ w + residual[0]
    return tk.gelu(y) + residual, y.astype(tk.float16)


def gated(x, w, residual):
    return tk.silu(x @ w) * (x @ abs(w))


def transposed(x, w, residual):
    return w.T @ x.T - residual.T


def in_place(x, w, residual):
    residual += tk.tanh(x @ w / 8)


def integers(x, w, residual):
    return tk.maximum((x * 9).astype(tk.int8) @ (w * 9).astype(tk.int8), 3)


def tiled(x, w, residual):
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(w.shape[1])):
        total = tk.zeros((m, n), tk.float32)
        for k in tk.tiles(x.shape[1], size=16):
            total += x[m, k] @ w[k, n]
        residual[m, n] = total * 2 + n.index


FUNCTIONS = {function.__name__: function for function in (layer, gated, transposed, in_place, integers, tiled)}
SHAPES = {"small": (32, 24, 49), "deep": (77, 1100, 301), "wide": (8, 40, 700)}


def with_depth(function, depth):
    """A loop that may be empty keeps its epilogue apart."""

    def kernel(x, w, residual):
        assert x.shape[1] == depth
        return function(x, w, residual)

    return kernel


def arguments(rows, depth, columns):
    return random((rows, depth)), random((depth, columns)), random((rows, columns), seed=1)


@pytest.mark.parametrize(
    ("name", "shape"),
    sample([("layer", "small"), ("tiled", "wide")], [(name, shape) for name in FUNCTIONS for shape in SHAPES]),
)
def test_an_epilogue_is_fused(name, shape):
    kernel, args = with_depth(FUNCTIONS[name], SHAPES[shape][1]), arguments(*SHAPES[shape])
    agrees(kernel, *args)
    if name in ("layer", "tiled"):
        assert [len(plan.epilogues) for plan in planned(kernel, *args).grids.values()] == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ARCHES[1:])
def test_with_other_vectors(arch):
    agrees(with_depth(layer, 600), *arguments(21, 600, 87), arch=arch)


def test_an_empty_sum_still_has_its_epilogue():
    kernel = tk.kernel(lambda x, w: x @ w + 1)
    for depth in (700, 0):
        x, w, _ = arguments(9, depth, 20)
        np.testing.assert_allclose(kernel(x, w), x @ w + 1, atol=1e-4)
