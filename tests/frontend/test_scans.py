"""Scans, `topk` and `rand`."""

import operator

import numpy as np
import pytest
from frontend.kit import assert_same, counting, refusal, run

import tkdsl as tk


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize(
    "dtype, wide", [("float16", "float32"), ("int8", "int64"), ("uint8", "uint64"), ("?", "int64")]
)
def test_running_totals_have_the_dtype_of_sums(axis, dtype, wide):
    x = (counting(3, 5) % 3 + 1).astype(dtype)
    sums, products = run(lambda x: (x.cumsum(axis), tk.cumprod(x, axis)), x)
    assert_same(sums, np.cumsum(x, axis, wide))
    assert_same(products, np.cumprod(x, axis, wide))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 11])
def test_a_scan_over_a_tuple_solves_a_recurrence(reverse, length):
    def recur(a, b):
        return tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b), axis=1, reverse=reverse)[1]

    a, b = counting(length) % 2 + 1, counting(2, length, dtype=np.float16)
    state, expected = 0, np.empty(b.shape, np.float32)
    for t in range(length)[:: -1 if reverse else 1]:
        expected[:, t] = state = state * a[t] + b[:, t]
    assert_same(run(recur, a, b), expected)


def test_combine_may_branch_and_capture_scalars_and_arrays():
    def several(x, cap, moduli):
        return (
            tk.scan(lambda a, b: a if a > b else b, x, 0),
            tk.scan(lambda a, b: min(a + b, cap), x, 0),
            tk.scan(lambda a, b: a * b % (moduli + 1), x, 0),
            tk.scan(operator.xor, x, 0),
            tk.scan(tk.minimum, x, 0),
            tk.scan(lambda a, b: a, x, 0),
        )

    x = np.array([[3, 2], [1, 4], [4, 3], [2, 2]])
    accumulated = (ufunc.accumulate(x) for ufunc in (np.maximum, np.add, np.multiply, np.bitwise_xor, np.minimum))
    top, total, product, parity, bottom = accumulated
    expected = top, total.clip(max=7), product % [7, 5], parity, bottom, x[[0] * 4]
    for got, want in zip(run(several, x, 7, np.array([6, 4])), expected, strict=True):
        assert_same(got, want)


def test_topk_puts_nan_first_and_breaks_ties_to_the_left():
    x = np.float16([[1, 5, np.nan, 5, -np.inf], [-np.inf] * 5])
    values, indices = run(lambda x: tk.topk(x, 3), x)
    assert_same(indices, np.array([[2, 1, 3], [0, 1, 2]]))
    assert_same(values, np.take_along_axis(x, indices, -1))
    assert run(lambda x, k: tk.topk(x, k, axis=0).indices, np.uint8([0, 255, 7]), 2).tolist() == [1, 2]
    assert "at least k=6" in refusal(lambda x: tk.topk(x, 6), x, error=tk.ArgumentError).message


uniform = tk.kernel(lambda seed, index: tk.rand(seed, index)).on("interpreter")


def test_rand_depends_on_the_seed_and_the_index_alone():
    def tiled(seed, n):
        out = tk.empty(n)
        for m in tk.grid(tk.tiles(n)):
            out[m] = tk.rand(seed, m.index)
        return out

    numbers = uniform(7, np.arange(50))
    assert numbers.dtype == np.float32
    assert_same(run(tiled, np.uint8(7), 50), numbers)
    assert_same(uniform(np.full(50, 7), np.arange(50, dtype=np.int16)), numbers)
    assert run(lambda: tk.rand(7, 9)) == numbers[9]


COUNT = 1 << 17
STEPS = np.arange(COUNT)


def is_uniform(*coordinates):
    """A chi-squared test over 4,096 cells, within 5 standard deviations on either side."""
    side = round(4096 ** (1 / len(coordinates)))
    cells = np.ravel_multi_index([(x * side).astype(int) for x in coordinates], [side] * len(coordinates))
    expected = len(cells) / 4096
    return abs(((np.bincount(cells, minlength=4096) - expected) ** 2 / expected).sum() - 4095) < 5 * (2 * 4095) ** 0.5


@pytest.mark.parametrize(
    "seed, index",
    [(0, STEPS), (1, STEPS * 4096), (2, STEPS << 32), (-1, -STEPS), (STEPS, 0), (STEPS << 32, 5), (STEPS, STEPS)],
)
def test_rand_is_uniform_and_its_neighbours_are_independent(seed, index):
    x = uniform(seed, index).astype(np.float64)
    assert is_uniform(x) and is_uniform(x * 4096 % 1)
    assert is_uniform(x[::2], x[1::2]) and is_uniform(x[::4], x[1::4], x[2::4])
    assert is_uniform(x, uniform(seed + 1, index))


def test_each_bit_of_an_index_or_a_seed_flips_half_of_rands():
    start, flips = STEPS[:2048] * 7919, 1 << np.arange(64)[:, None]
    for before, after in (
        (uniform(3, start), uniform(3, start ^ flips)),
        (uniform(start, 3), uniform(start ^ flips, 3)),
    ):
        changed = (before * 2**24).astype(int) ^ (after * 2**24).astype(int)
        shares = [(changed >> bit & 1).mean(axis=1) for bit in range(24)]
        assert np.abs(np.array(shares) - 0.5).max() < 5 * 0.5 / 2048**0.5
