"""`while`, `break`, `else` and `return` from a loop, each against Python itself."""

import numpy as np
import pytest
from frontend.kit import counting, refusal, run

import tkdsl as tk


def collatz(x, n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def bisect(x, n):
    low, high = 0, len(x)
    while low < high:
        if x[middle := (low + high) // 2] < n:
            low = middle + 1
        else:
            high = middle
    return low


def stops_before_reading_past_the_end(x, n):
    i = 0
    while x[i] < n:
        i += 1
        if i == len(x):
            break
    else:
        i = -i
    return i


def finds(x, n):
    for i in range(len(x)):
        if x[i] == n:
            return x[i:][:1].sum() + i
    return x[0] - 1


def finds_in_two_loops(x, n):
    total = 0
    for i in range(len(x)):
        for j in range(i):
            if x[j] > 2:
                break
            if x[i] + x[j] == n:
                return i * 10 + j, total
            total += 1
        else:
            continue
        total += 100
    return -1, total


def until_done(x, n):
    y = x
    while True:
        y = y * 2 + 1
        if y.sum() > 40 * n:
            return y


def counts_then_breaks(x, n):
    i = 0
    while i < 5:
        if x[i] >= n:
            break
        i += 1
    return i


def counts_too_far_to_unroll(x, n):
    i, total = 0, x[0]
    while i < 5000:
        i, total = i + 1 + 40 * (i > 70), total + x[i % 6]
    return total


def picks_a_function_on_each_of_many_trips(x, n):
    i, total = 0, x[0]
    while i < 70:
        i, total = i + 1, (abs, lambda v: v - n)[i % 2](total)
    return total


def breaks_out_of_constants(x, n):
    total = 0.0
    for function in (abs, lambda v: v * v, lambda v: v + 1):
        total += float(function(x[2]))
        if total > n:
            break
    else:
        total = -total
    return total


def returns_from_constants(x, n):
    for limit in (1, 3, 5):
        if n < limit:
            return limit
    return 0


def drains(x, n):
    while (left := x[5]) > n:
        x[5] = left - 2
    return x[5] + left


def skips_and_stores(x, n):
    for i in reversed(range(len(x))):
        if i % 2:
            continue
        if x[i] < n:
            return x
        x[i] = 0
    x[1] = 9
    return x


KERNELS = [collatz, bisect, stops_before_reading_past_the_end, finds, finds_in_two_loops, until_done]
KERNELS += [counts_then_breaks, breaks_out_of_constants, returns_from_constants, drains, skips_and_stores]
KERNELS += [counts_too_far_to_unroll, picks_a_function_on_each_of_many_trips]


@pytest.mark.parametrize("function", KERNELS)
def test_a_loop_ends_as_in_python(function):
    kernel = tk.kernel(function).on("interpreter")
    for n in (0, 1, 3, 4, 7, 27):
        np.testing.assert_array_equal(kernel(counting(6), n), function(counting(6), n))


def test_each_grid_iteration_loops_for_as_long_as_it_needs():
    def doublings(x):
        out = tk.empty(x.shape, tk.int32)
        for m in tk.grid(tk.tiles(len(x))):
            y, count = x[m], tk.zeros(m, tk.int32)
            while (y < 100).any():
                y, count = y * 2, count + (y < 100)
            out[m] = count
        return out

    assert run(doublings, np.float32([1, 60, 100, 30])).tolist() == [7, 1, 0, 2]


def test_a_grid_inside_a_grid_takes_its_bounds_from_an_array():
    def label(starts, out):
        for s in tk.grid(len(starts) - 1):
            for m in tk.grid(tk.tiles(starts[s], starts[s + 1])):
                out[m] = 10 * s + m.index - starts[s]

    run(label, np.int32([0, 3, 3, 5]), out := np.full(6, -1))
    assert out.tolist() == [0, 1, 2, 20, 21, -1]


def test_an_endless_loop_is_stopped(monkeypatch):
    def climbs(x):
        while x[0] >= 0:
            x[0] += 1

    monkeypatch.setattr("tkdsl.backends.interpreter.evaluator.LONGEST_WHILE", 50)
    assert "has not ended after 50 trips" in refusal(climbs, counting(1), error=tk.DeadlockError).message
