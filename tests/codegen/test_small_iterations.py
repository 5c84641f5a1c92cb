"""Grids whose iterations each do very little, of which a block must run many."""

import itertools

import numpy as np
import pytest
from codegen.common import sampled

import tkdsl as tk

ROWS = 2203  # more than a GPU runs at once
random = np.random.default_rng(0)
LENGTHS = random.integers(0, 7, ROWS)
LENGTHS[[0, 5, 6, 1500, ROWS - 1]] = 70, 1100, 65, 300, 90
STARTS = np.concatenate([[0], LENGTHS.cumsum()]).astype(np.int32)
SEGMENTS = [slice(*ends) for ends in itertools.pairwise(STARTS)]


def numbers(*shape, high=9):
    """Small whole numbers, whose sums are exact in any order."""
    return random.integers(0, high, shape).astype(np.float32)


@tk.kernel(example="i32[R=1000001], i32[Z=16000000], f32[Z], f32[C=1000000]")
def sparse_matvec(starts, columns, values, x):
    y = tk.empty(len(starts) - 1, x.dtype)
    for i in tk.grid(len(y)):
        y[i] = (values[starts[i] : starts[i + 1]] * x[columns[starts[i] : starts[i + 1]]]).sum()
    return y


def matvec_case():
    columns, values, x = random.integers(-50, 50, STARTS[-1], np.int32), numbers(STARTS[-1]), numbers(50)
    return sparse_matvec, (STARTS, columns, values, x), [(values[s] * x[columns[s]]).sum() for s in SEGMENTS]


def bag_case():
    @tk.kernel
    def bag(starts, ids, table):
        y = tk.empty((len(starts) - 1, 8))
        for i in tk.grid(len(y)):
            total = tk.zeros(8)
            for j in range(starts[i], min(starts[i + 1], starts[i] + 9)):
                total += table[ids[j], :8]
            y[i] = total
        return y

    ids, table = random.integers(0, 30, STARTS[-1], np.int32), numbers(30, 8)
    return bag, (STARTS, ids, table), [table[ids[s][:9]].sum(axis=0) for s in SEGMENTS]


def in_place_case():
    @tk.kernel
    def centred(starts, x):
        y = tk.empty_like(x)
        y[...] = x
        for i in tk.grid(len(starts) - 1):
            first, last = starts[i], starts[i + 1]
            if last > first:
                y[first:last] = y[first:last].cumsum() - x[first:last].max()
        return y

    x = numbers(STARTS[-1])
    return centred, (STARTS, x), np.concatenate([x[s].cumsum() - x[s].max(initial=0) for s in SEGMENTS])


def nested_case():
    @tk.kernel
    def owners(starts, x):
        y = tk.empty_like(x)
        for s in tk.grid(len(starts) - 1):
            for i in tk.grid(range(starts[s], starts[s + 1])):
                y[i] = x[i] + s
        return y

    starts, x = np.int32([0, 4100, 4100, 4101, 9000]), numbers(9000)
    return owners, (starts, x), x + np.repeat(np.arange(4), np.diff(starts))


def branches_case():
    @tk.kernel
    def branches(x):
        y, count = tk.zeros(len(x) + 1), tk.zeros(1)
        for i in tk.grid(range(1, len(x), 2)):
            if x[i] > 4 and i + 1 < len(x):
                y[i] = x[i + 1]
                tk.atomic_add(count[0], x[i])
            else:
                y[i - 1] = -x[i]
        y[-1] = count[0]
        return y

    x = numbers(2 * ROWS)
    y = np.zeros(len(x) + 1)
    for i in range(1, len(x), 2):
        if x[i] > 4 and i + 1 < len(x):
            y[i], y[-1] = x[i + 1], y[-1] + x[i]
        else:
            y[i - 1] = -x[i]
    return branches, (x,), y


def while_case():
    @tk.kernel
    def halvings(x):
        y = tk.empty_like(x)
        for i, j in tk.grid(*x.shape):
            value, steps = x[i, j], 0.0
            while value > 1:
                value, steps = value / 2, steps + 1
            y[i, j] = steps
        return y

    x = numbers(ROWS, 3, high=200) + 1
    return halvings, (x,), np.ceil(np.log2(x))


def matrices_case():
    @tk.kernel
    def products(a, b):
        out = tk.empty_like(a)
        for i in tk.grid(len(a)):
            out[i] = (a[i] @ b[i].T).cumsum(axis=1) + a[i].astype(tk.float16) @ b[i].astype(tk.float16)
        return out

    a, b = numbers(ROWS, 3, 3), numbers(ROWS, 3, 3)
    return products, (a, b), (a @ b.mT).cumsum(axis=2) + a @ b


def windows_case():
    @tk.kernel
    def pooled(x):
        y = tk.empty_like(x)
        for i in tk.grid(len(x)):
            y[i] = x[max(i - 2, 0) : i + 3].max() + x[i : i + 4].sum()
        return y

    x = numbers(ROWS) - 9
    return pooled, (x,), [x[max(i - 2, 0) : i + 3].max() + x[i : i + 4].sum() for i in range(ROWS)]


CASES = [matvec_case, bag_case, in_place_case, branches_case, while_case, matrices_case, windows_case, nested_case]


@pytest.mark.parametrize("case", sampled(CASES, [matvec_case, branches_case, while_case, nested_case]))
@pytest.mark.sampled(2)
def test_a_block_runs_many_iterations(case):
    kernel, arguments, expected = case()
    tiled = kernel.on("interpreter", stage="scheduled", schedule={"tiles": {"i": 256}})  # refused unless `i` is tiled
    np.testing.assert_array_equal(tiled(*arguments), expected)


@pytest.mark.parametrize("case", sampled(CASES, [windows_case]))
def test_on_the_simulator(case):
    kernel, arguments, expected = case()
    np.testing.assert_array_equal(kernel.on("sim")(*arguments), expected)


@pytest.mark.parametrize("row", sampled([3, 5], [5]))
def test_a_bad_index_is_found_in_a_short_row_and_in_a_long_one(row):
    _, (starts, columns, values, x), _ = matvec_case()
    columns[starts[row + 1] - 1] = 50
    with pytest.raises(tk.BoundsError, match="outside axis 0 of `x`"):
        sparse_matvec.on("interpreter", stage="scheduled")(starts, columns, values, x)


@pytest.mark.parametrize("case", sampled(CASES, [windows_case]))
def test_on_the_cpu(case):
    kernel, arguments, expected = case()
    np.testing.assert_array_equal(kernel.on("cpu")(*arguments), expected)
