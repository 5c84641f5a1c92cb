"""Kernels that no pass was written for: control flow, views, updates in place, and random programs."""

import numpy as np
import pytest
from codegen.kernels import CASES
from cpu.kit import agrees, assert_close, random, sample

import tkdsl as tk
from tkdsl.runtime.signature import parse_signature

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")


@pytest.mark.parametrize("name", sample(list(CASES)[::4], CASES))
@pytest.mark.sampled(2)
def test_unusual_matmuls(name):
    case = CASES[name]
    entries = parse_signature(case.kernel.example).entries
    arrays = [
        random([case.sizes.get(n, n) for n in entry.shape or ()], entry.dtype, i) for i, entry in enumerate(entries)
    ]
    given = [x if x.ndim else x[()] for x in arrays]
    got, expected = case.kernel(*given), case.kernel.on("interpreter")(*given)
    for x, y in zip(got, expected) if isinstance(got, tuple) else [(got, expected)]:
        assert_close(x, y, "bfloat16" if "bf16" in case.kernel.example else "float16")


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "offset": lambda x: x[1:, 3:],
}


@pytest.mark.parametrize("view", sample(["stepped", "reversed", "broadcast"], VIEWS))
def test_any_strides(view):
    def mixed(x, out):
        out[...] = x * 2
        return x.sum(0), x.max(1), x @ x.T

    kernel, x = tk.kernel(mixed), VIEWS[view](random((90, 150)))
    ours, theirs = (np.zeros((x.shape[0], 2 * x.shape[1]), np.float32) for _ in range(2))
    assert_close(kernel(x, ours[:, ::2]), kernel.on("interpreter")(x, theirs[:, ::2]))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.float32, np.float64])
def test_transposes(dtype):
    agrees(lambda x: x.transpose(2, 0, 1), random((3, 67, 133), dtype))


def test_carried_tiles_may_swap_and_repeat():
    def fibonacci(x, n):
        out, other = tk.empty_like(x), tk.empty_like(x)
        for t in tk.grid(tk.tiles(len(x))):
            a, b, c, d = x[t], x[t] + 1, x[t], tk.zeros(t)
            for i in range(n):
                a, b, c, d = b, a + b, a, b
                if i % 2 == 0:
                    c, d = d, c
            out[t], other[t] = a + 2 * b, c - 3 * d
        return out, other

    for iterations in (0, 1, 5):
        agrees(fibonacci, random((100,)), iterations)


def test_a_tile_is_read_before_it_is_overwritten():
    def rotate(x):
        for b in tk.grid(len(x)):
            old = x[b]
            x[b] = old.T
            x[b, 1:] = x[b, :-1] + old[1:]

    agrees(rotate, random((2, 40, 40)))


def test_a_carried_tile_is_read_across_while_it_changes():
    def relax(x):
        out = tk.empty_like(x)
        for b in tk.grid(len(x)):
            tile = x[b]
            for _ in range(3):
                tile = tile + tile.T * 0.5 - tile.mean(0) + tile @ tile / 64
            out[b] = tile
        return out

    for side in (3, 70):
        agrees(relax, random((2, side, side)))


def test_launches_inside_loops_and_branches():
    def smooth(x, rounds, rate):
        scale = 1.0
        for i in range(rounds):
            copy = tk.empty_like(x)
            for t in tk.grid(tk.tiles(len(x))):
                copy[t] = x[t] * scale
            scale = scale * rate
            if i != 1:
                for t in tk.grid(tk.tiles(1, len(x))):
                    x[t] = copy[t - 1] + copy[t]

    agrees(smooth, random((300,)), 4, 0.5)


def test_bounds_from_arrays():
    def segment_sums(x, starts):
        out = tk.empty((len(starts) - 1, x.shape[1]))
        for s, n in tk.grid(len(starts) - 1, tk.tiles(x.shape[1])):
            total = tk.zeros(n)
            for m in tk.tiles(starts[s], starts[s + 1]):
                total += x[m, n].sum(0)
            out[s, n] = total
        return out

    agrees(segment_sums, random((200, 37)), np.array([0, 3, 3, 150, 200], np.int32))


def test_scalars_of_each_kind():
    def combine(x, a, b, c, d, e):
        return tk.where(c, x * a + b, x - d) * e

    agrees(combine, random((9,)), np.float16(1.5), np.int8(-3), True, 2**40, -0.25)


def test_a_long_chain():
    def chain(x):
        for i in tuple(range(110)):
            x = tk.tanh(x) + i / 150
        return x * 1

    agrees(lambda x: chain(x + 0), random((50,)))


def test_sizes_that_the_kernel_works_out():
    def ramp(n, share):
        out = tk.empty(n if share > 0.5 else 1 << n, tk.int64)
        for t in tk.grid(tk.tiles(len(out))):
            out[t] = t.index
        return out

    kernel = tk.kernel(ramp)
    for share in (0.75, 0.25, 0.75):
        agrees(kernel, np.int32(9), share)
