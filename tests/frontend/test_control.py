"""Branches, loops, carried variables and early returns."""

import collections
import math

import numpy as np
import pytest
from frontend.kit import agrees_with_python, assert_same, counting, refusal, run, underlined
from hypothesis import given
from hypothesis import strategies as st

import tkdsl as tk

SMALL = st.integers(-6, 6)


@given(SMALL, SMALL, SMALL.filter(bool), st.booleans())
def test_range_is_pythons(start, stop, step, backwards):
    def digest(start, stop, step, *, fixed):
        total = 0
        for i in reversed(range(start, stop, step)) if backwards else range(start, stop, step):
            total = total * 13 + i
        for i in range(start, stop, fixed):
            total = total * 3 + i
        return total

    assert run(digest, start, stop, step, fixed=step) == digest(start, stop, step, fixed=step)


@pytest.mark.parametrize("n", [-1, 0, 1, 2, 7])
def test_early_returns(n):
    def pick(x, n):
        if n < 0:
            return -x
        if n > 1:
            if n > 5:
                return x * n
            x = x + 1
        elif n == 0:
            return x + 10
        return x * x

    agrees_with_python(pick, counting(4), n)
    agrees_with_python(lambda x, n: pick(x, n) + pick(x, n - 1), counting(4), n)


@pytest.mark.parametrize("skip", [True, False])
def test_an_early_return_skips_later_stores(skip):
    def fill(x, skip):
        if skip:
            return
        x[...] = 1

    assert run(fill, x := np.zeros(2), skip) is None
    assert (x == (0 if skip else 1)).all()


def test_continue_at_run_time():
    def alternate(x):
        total = 0.0
        for i in range(len(x)):
            if i % 3 == 0:
                continue
            total += x[i]
            if x[i] > 4:
                continue
            total *= 2
        return total

    agrees_with_python(alternate, counting(8))


@pytest.mark.parametrize("i", [0, 2, 3, 9])
def test_conditions_short_circuit(i):
    def guarded(x, i):
        doubled = x * 2
        inside = i < len(x) and x[i] > 0
        outside = i >= len(x) or x[i] == 0
        return inside + 2 * outside + (doubled[i] if i < len(x) else -1) + (not 0 < i < 3) + (i in {2, 9})

    agrees_with_python(guarded, counting(3), i)


@pytest.mark.parametrize("i", [-9, 0, 2, 9])
def test_a_chain_of_comparisons_stops_at_a_false_scalar(i):
    x = counting(3) * 2
    agrees_with_python(lambda x, i: x + (0 <= i < len(x) > x[i] - 1), x, i)
    assert_same(run(lambda x, i: 0 <= i < x < 4, x, i), (i >= 0) & (i < x) & (x < 4))


def test_a_branch_that_is_not_taken_is_not_parsed():
    def add(x, bias=None, *, mode="plain"):
        if mode not in {"plain", "other"}:
            return undefined  # noqa: F821
        return x if bias is None else x + bias

    agrees_with_python(add, counting(3))
    agrees_with_python(add, counting(3), counting(3))


def test_a_branch_on_sizes_need_fit_only_the_calls_that_take_it():
    def symmetrise(x):
        if x.shape[0] == x.shape[1]:
            return x + x.T
        return x[:1] + x[-1:] + x if len(x) < 9 else x + x[:, 0]

    kernel = tk.kernel(symmetrise).on("interpreter")
    for shape in [(2, 3), (3, 3), (4, 3), (2, 2), (2, 5)]:
        assert_same(kernel(counting(*shape)), symmetrise(counting(*shape)))
    with pytest.raises(tk.ArgumentError, match="cannot broadcast"):
        kernel(counting(9, 2))


def test_constant_loops_unroll():
    def horner(x, *, terms):
        total, steps = x * 0, 0
        for i, term in enumerate(terms):
            if term is None:
                break
            total = total * x + term * (i + 1)
        else:
            total = -total
        while steps < 3:
            steps += 1
        scaled = {name: total * k for name, k in zip("ab", (1, 2)) if k}
        return sum(part for part in [scaled["a"], scaled["b"]]) + steps

    agrees_with_python(horner, counting(4), terms=(1, 2, 3))
    agrees_with_python(horner, counting(4), terms=[1, 2, None, 4])


def test_a_constant_range_unrolls_where_its_index_must_be_constant():
    def filtered(x, *, taps):
        total = 0.0
        for i in range(len(taps)):
            total += taps[i] * x[i : i + 3]
        for i in range(1000):
            if i == 2:
                break
            total += 1
        return total

    agrees_with_python(filtered, counting(5), taps=(1, -2, 5))


def test_a_constant_range_unrolls_for_anything_that_needs_a_constant():
    def mixed(x):
        parts = []
        for i in range(2):
            parts.append(x + i)
        for axis in range(2):
            x = x + x.sum(axis=axis)
        for k in range(4):
            x = x + parts[1] / math.factorial(k)
        return x

    def stepped(x):
        for k in range(1, 3):
            x[0] += tk.arange(0, 4, k).sum()
        for k in range(1, 3):
            x[1] += tk.topk(x[2:], k)[0].sum()
        for k in range(1, 3):
            for _ in tk.tiles(4, size=k):
                x[2] += 1
        return x

    agrees_with_python(mixed, counting(3, 3))
    assert run(stepped, counting(4)).tolist() == [8, 9, 8, 3]


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_carried_variables_may_swap_and_nest(trips):
    State = collections.namedtuple("State", "count pair")

    def fibonacci(x, trips):
        state, last = State(0, (x, x + 1)), -1
        for i in range(trips):
            a, b = state.pair
            state, last = State(state.count + 1, (b, a + b)), i
        return state.pair[1] + state.count + last

    agrees_with_python(fibonacci, counting(3), trips)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
@pytest.mark.parametrize("rows", [0, 3])
def test_a_carried_python_number_takes_the_type_that_it_meets(dtype, rows):
    def sums(x):
        total = lagging = 0
        for i in range(len(x)):
            lagging = total
            total += x[i]
        return total, lagging

    x = counting(rows, 2, dtype=dtype)
    total, lagging = run(sums, x)
    assert_same(total, x.sum(axis=0, dtype=dtype))
    assert_same(lagging, x[:-1].sum(axis=0, dtype=dtype))


def test_a_counter_is_not_taken_for_its_first_value():
    def running(x):
        seen, total = 0, 0.0
        for i in range(len(x)):
            total = x[i] if seen == 0 else total + x[i] / seen
            if i > 0:
                total *= 1 / seen
            seen += 1  # noqa: SIM113
        return total

    agrees_with_python(running, counting(5) + 1)


def test_a_temporary_may_change_shape_from_loop_to_loop():
    def twice(x):
        total = 0.0
        part = x[0:1]
        for t in tk.tiles(len(x)):
            part = x[t]
            total += part.sum()
        for t in tk.tiles(len(x)):
            part = x[t]
            total += part.max() * 0
        return total

    assert run(twice, counting(7)) == 21


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 600])
@pytest.mark.parametrize("options", [{}, {"size": 4}, {"multiple_of": 3}])
def test_tiles_cover_their_range_in_order(length, options):
    def starts(x):
        out = tk.zeros(len(x), tk.int64)
        covered = 0
        for t in tk.tiles(len(x), **options):
            out[t] = tk.where((t.start == covered) & (t.index < t.stop), t.start, -1)
            covered += t.size
        return out, covered

    out, covered = run(starts, np.zeros(length))
    assert covered == length and (out >= 0).all()
    assert not (out % options.get("size", options.get("multiple_of", 1))).any()
    assert len(set(out)) >= (2 if length > 4 else min(length, 1))


def test_tiles_nest_and_shift():
    def difference(x):
        out = tk.empty(len(x) - 1, x.dtype)
        for outer in tk.grid(tk.tiles(1, len(x), size=4)):
            for t in tk.tiles(outer, size=3):
                out[t - 1] = x[t] - x[-1 + t]
        return out

    assert_same(run(difference, counting(11) ** 2), np.diff(counting(11) ** 2))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bounds_may_be_loaded_from_arrays(dtype):
    def centre(x, offsets):
        out = tk.empty_like(x)
        for s in tk.grid(len(offsets) - 1):
            start, stop = offsets[s], offsets[s + 1]
            out[start:stop] = x[start:stop] - x[start:stop].mean()
            for t in tk.grid(tk.tiles(start, stop)):
                out[t] *= 2
        return out

    assert run(centre, counting(5), np.array([0, 2, 2, 5], dtype)).tolist() == [-1, 1, -2, 0, 2]


def test_grids_run_one_after_another_between_whole_array_statements():
    def stages(x):
        doubled = tk.empty_like(x)
        for t in tk.grid(tk.tiles(len(x))):
            doubled[t] = x[t] * 2
        total = doubled.sum()
        for i in tk.grid(len(x)):
            x[i] = doubled[len(x) - 1 - i] + total
        return doubled + 1

    x = counting(3)
    assert run(stages, x).tolist() == [1, 3, 5] and x.tolist() == [10, 8, 6]


def test_a_reduction_may_stand_under_a_branch_on_a_loop_variable():
    def odd_rows(x):
        out = tk.zeros(len(x))
        for i in tk.grid(len(x)):
            if i % 2:
                out[i] = x[i].max()
        return out

    assert run(odd_rows, counting(4, 2)).tolist() == [0, 3, 0, 7]


@pytest.mark.parametrize("count", [3, np.int32(3)])
def test_a_scalar_argument_may_be_a_size(count):
    def squares(count):
        out = tk.empty(count, tk.int64)
        for t in tk.grid(tk.tiles(count)):
            out[t] = t.index**2
        return out

    assert run(squares, count).tolist() == [0, 1, 4]
    assert "negative" in refusal(squares, -count, error=tk.ArgumentError).message


def test_assertions_are_checked_on_every_call_before_anything_runs():
    @tk.kernel
    def fill(x, y, limit):
        x[...] = 1
        assert x.shape == y.shape
        assert len(x) <= limit, "too long"

    bound = fill.on("interpreter")
    bound(np.zeros(3), np.zeros(3), 3)
    x = np.zeros(4)
    with pytest.raises(tk.ArgumentError, match=r"x.shape == y.shape \(4 against 5\)"):
        bound(x, np.zeros(5), 9)
    with pytest.raises(tk.ArgumentError, match=r"too long \(x.shape\[0\] is 4, limit is 3\)") as caught:
        bound(x, np.zeros(4), 3)
    assert underlined(caught.value).startswith("assert len(x) <= limit")
    assert not x.any()


def test_a_failed_assertion_on_a_constant_shows_it():
    def halves_only(x):
        assert x.dtype == "float16"

    run(halves_only, np.ones(2, np.float16))
    assert "(x.dtype is float32)" in refusal(halves_only, counting(2), error=tk.ArgumentError).message


def test_raise_under_a_branch_fires_only_there():
    def positive(x, s):
        if s <= 0:
            raise ValueError("the scale must be positive")
        return x * s

    agrees_with_python(positive, counting(2), 2)
    assert "must be positive" in refusal(positive, counting(2), -2, error=tk.ArgumentError).message


def test_a_path_that_raises_need_give_no_variable_and_no_result():
    def factor(n):
        if n == 1:
            return 10
        if n == 2:
            return 20
        raise ValueError("no such factor")

    def scaled(x, n):
        if n < 3:
            y = x * factor(n)
        elif n == 3:
            y = -x
        else:
            raise ValueError("too large")
        return y

    for n in (1, 2, 3):
        agrees_with_python(scaled, counting(2), n)
    for n, problem in [(0, "no such factor"), (4, "too large")]:
        assert problem in refusal(scaled, counting(2), n, error=tk.ArgumentError).message
