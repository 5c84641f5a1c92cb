"""No update vanishes: `+=` writes memory under any name, and an update that would be lost is an error."""

import numpy as np
import pytest
from frontend.kit import assert_same, counting, refusal, run, underlined
from fusion.tools import Fused, scratch_of
from support import require

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
EIGHT = np.arange(1, 9, dtype=np.float32)


def accumulate(total, x):
    total += x


def through_a_helper(x, *, lib):
    out = lib.zeros(x.shape, x.dtype)
    accumulate(out, x)
    accumulate(out, x)
    return out


def through_other_names(x, *, lib):
    out = lib.ones((2, 4), x.dtype)
    alias, flat, turned = out, out.reshape(-1), out.T
    alias *= 3
    flat += x
    turned -= x[:2]
    out[0, 0] = 100
    alias += 1
    return out


def through_containers(x, *, lib):
    a, b = lib.zeros_like(x), lib.ones_like(x)
    for each in (a, b):
        each += x
    listed, named = [a], {"b": b}
    listed[0] *= 2
    named["b"] -= a
    return a + 10 * b


def under_loops_and_branches(x, *, lib):
    out, count = lib.zeros_like(x), lib.zeros((), x.dtype)
    for i in range(len(x)):
        if x[i] > 3:
            accumulate(out, x * i)
        else:
            accumulate(count, out[i] + 1)
    while count < 10:
        accumulate(count, 4)
    return out + count


def after_a_snapshot(x, *, lib):
    out = lib.ones_like(x)
    before, copy = out * 1, +out
    out += x
    copy += 5
    return out + 10 * before + 100 * copy


def in_a_list(x, *, lib):
    def push(terms, term):
        terms += [term]

    terms = []
    for power in range(3):
        push(terms, x**power)
    return sum(terms)


def in_a_narrow_array(x, *, lib):
    out = lib.zeros(x.shape, np.float16)
    out += x / 3
    return out


@everywhere
@pytest.mark.parametrize(
    "program",
    [
        through_a_helper,
        through_other_names,
        through_containers,
        under_loops_and_branches,
        after_a_snapshot,
        in_a_list,
        in_a_narrow_array,
    ],
)
@pytest.mark.sampled(10)
def test_memory_is_updated_as_in_numpy(on, program):
    assert_same(tk.kernel(program).on(on)(EIGHT, lib=tk), program(EIGHT, lib=np))


def test_an_accumulator_is_never_stored():
    def series(x):
        out = tk.zeros_like(x)
        for power in (1, 2, 3):
            accumulate(out, x**power)
        return out.sum(-1)

    fused = Fused()
    fused(series, counting(4, 8))
    assert fused.launches == 1 and not scratch_of(fused.functions[-1])


@pytest.mark.parametrize("program", [through_a_helper, through_other_names, through_containers])
def test_updates_have_gradients(program):
    x = require("torch").from_numpy(EIGHT).requires_grad_()
    tk.kernel(program)(x, lib=tk).sum().backward()
    steps = [program(EIGHT + step, lib=np).sum() - program(EIGHT, lib=np).sum() for step in np.eye(8, dtype="f")]
    assert x.grad.tolist() == steps


def row_by_row(x):
    for i in range(len(x)):
        row = x[i]
        row *= 2


def in_a_helper(x):
    for t in tk.grid(tk.tiles(len(x))):
        total = tk.zeros((t, 2))
        accumulate(total, x[t])
        x[t] = total


def read_only_by_the_next_update(x):
    top = x[:1]
    for _ in range(len(x)):
        top += top
    return tk.zeros(top.shape)


def overwritten(x):
    row = x[0]
    row += 1
    row = x[1]
    return row * 2


def returned_in_vain(x):
    def double(row):
        row *= 2
        return row

    double(x[0])


def of_listed_values(x):
    rows = [x[0], x[1]]
    for row in rows:
        row += 1
    return rows


@pytest.mark.parametrize(
    "program", [row_by_row, in_a_helper, read_only_by_the_next_update, overwritten, returned_in_vain, of_listed_values]
)
def test_an_update_that_nothing_reads_is_an_error(program):
    error = refusal(program, counting(2, 2))
    assert "is lost" in error.message and underlined(error).split()[1] in ("+=", "*=")


def test_an_update_may_be_read_late():
    def late(x):
        out, step, offset, scale = tk.zeros_like(x), x[0], 0, x[1]
        scaled = lambda y: y * scale  # noqa: E731
        scale *= 2
        for i in range(len(x)):
            out[i] = scaled(step)
            if i == 1:
                step += 10
                continue
            step += 1
        offset += 1
        return out

    assert run(late, EIGHT[:4]).tolist() == [4, 8, 48, 52]


def test_memory_that_a_branch_chose_is_not_updated_in_silence():
    def either(a, b):
        target = a if a[0] > b[0] else b
        target += 1
        return target

    def swapped(a, b):
        first, second = tk.zeros_like(a), tk.zeros_like(a)
        target, other = first, second
        for _ in range(len(a)):
            target += b
            target, other = other, target
        return first

    for program in (either, swapped):
        assert "run-time branch or loop" in refusal(program, counting(3), counting(3)).message


def test_an_update_does_not_truncate():
    def halve(x):
        x /= 2

    def nudge(x):
        x[1:] += 0.5

    for program in (halve, nudge):
        assert "in place" in refusal(program, counting(3, dtype=np.int32)).message


def test_a_grid_updates_a_whole_array_in_one_iteration_at_most():
    def count(x, *, once):
        total = tk.zeros(())
        for i in tk.grid(len(x)):
            if i == 2 if once else x[i] > 0:
                total += x[i]
        return total

    assert run(count, EIGHT, once=True) == 3
    assert "atomic_add" in refusal(count, EIGHT, once=False).hint


def test_an_update_of_what_numpy_would_have_copied_is_refused():
    def merged(x, *, axes):
        y = x.transpose(axes).reshape(x.shape[axes[0]], -1)
        y += 1

    x = np.zeros((2, 3, 4), np.float32)
    assert "ambiguous" in refusal(merged, x, axes=(1, 0, 2)).message and not x.any()
    tk.kernel(merged)(x, axes=(2, 0, 1))  # The merged axes are still neighbours, so NumPy has a view too.
    assert (x == 1).all()
