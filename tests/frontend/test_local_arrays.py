"""Assignment into a computed array means what it does in NumPy, or is an error."""

import numpy as np
import pytest
from frontend.kit import assert_same, counting, refusal, run, underlined
from frontend.local_programs import PROGRAMS, rows_by_substitution
from fusion.tools import Fused, scratch_of
from gradients.derived import assert_matches_differences
from support import thorough

import tkdsl as tk

X = np.random.default_rng(0).standard_normal((2, 8, 8))
IDS = np.array([[5, 2, 7, 1, 3, 6, 0, 4], [1, 6, 6, 2, 0, 3, 5, 5]])


def as_whole_arrays(program):
    return lambda x, ids: tk.stack([program(x[b], ids[b], tk) for b in (0, 1)])


def in_a_grid(program):
    def each(x, ids):
        out = tk.empty_like(x)
        for b in tk.grid(len(x)):
            out[b] = program(x[b], ids[b], tk)
        return out

    return each


forms = pytest.mark.parametrize("form", [in_a_grid, as_whole_arrays])


@pytest.mark.parametrize("on", ["interpreter", thorough("cpu"), thorough("sim")])
@forms
@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_numpy(program, form, on):
    want = [program(x, ids, np) for x, ids in zip(X, IDS)]
    np.testing.assert_allclose(tk.kernel(form(program)).on(on)(X, IDS), want, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("on", ["cpu", thorough("sim")])
def test_a_carried_tile_compiles(on):
    x = X.astype(np.float32)
    got = tk.kernel(in_a_grid(rows_by_substitution)).on(on)(x, IDS)
    np.testing.assert_allclose(got, [rows_by_substitution(matrix, None, np) for matrix in x], atol=1e-6)


@forms
@pytest.mark.parametrize("program", [PROGRAMS[0], *map(thorough, PROGRAMS[1:])])
def test_gradients(program, form):
    assert_matches_differences(form(program), [X, IDS])


def test_the_last_of_repeated_indices_wins_in_a_tile():
    def repeated(x, ids, lib):
        t = x.copy()
        t[ids // 2] = x
        t[ids // 4, ids // 3] += x[0]
        return t

    assert_same(run(in_a_grid(repeated), X, IDS), np.array([repeated(x, ids, np) for x, ids in zip(X, IDS)]))


@pytest.mark.parametrize("on", ["interpreter", "cpu", thorough("sim")])
def test_ragged_tiles_and_padded_views(on):
    def bordered(x):
        out = tk.empty_like(x)
        for m in tk.grid(tk.tiles(len(x), size=4)):
            t = tk.zeros((m, 3))
            t[:, 1:] = x[m, :2]
            t[m.size - 1] += 100
            tk.padded(t)[-1:1, 2:4] = -1
            out[m] = t
        return out

    x = counting(6, 3)
    want = np.pad(x[:, :2], ((0, 0), (1, 0)))
    want[[3, 5]] += 100
    want[[0, 4], 2] = -1
    assert_same(tk.kernel(bordered).on(on)(x), want)


@pytest.mark.parametrize("on", ["interpreter", "cpu", thorough("sim")])
def test_grids_write_computed_arrays_and_masks_write_memory(on):
    def marked(x):
        y = x * 2
        for i in tk.grid(len(x)):
            row = y[i]
            row[1:] += row[0]
        x[x > 4] = 0
        return y

    x, want = counting(4, 3), 2 * counting(4, 3)
    want[:, 1:] += want[:, :1]
    assert_same(tk.kernel(marked).on(on)(x), want)
    assert_same(x, counting(4, 3) * (counting(4, 3) <= 4))


def test_assignments_fuse():
    def attention(q, k, v):
        scores, i = q @ k.T, tk.arange(len(q))
        scores[i[:, None] < i] = -tk.inf
        scores[i, i] = 1
        scores[:, 0] = 0
        return tk.softmax(scores) @ v

    fused = Fused()
    fused(attention, *[counting(8, 4) / 30] * 3)
    assert fused.launches == 1 and not scratch_of(fused.functions[-1])


def past_the_end(x, ids, lib):
    t = x.copy()
    t[8] = 0
    return t


def from_data(x, ids, lib):
    t = x.copy()
    t[ids[0] + 8] = 0
    return t


def past_a_view(x, ids, lib):
    t = x.copy()
    t[:4][ids] = 0
    return t


@pytest.mark.parametrize("on", ["interpreter", "cpu"])
@pytest.mark.parametrize("program", [past_the_end, from_data, past_a_view])
def test_indices_are_checked(program, on):
    with pytest.raises(tk.BoundsError):
        tk.kernel(in_a_grid(program)).on(on)(X, IDS)


def into_a_view_of_memory(x, ids, lib):
    t = x.T
    t[0] = 1
    return t


def under_a_chosen_name(x, ids, lib):
    a, b = x + 1, x + 2
    t = a if ids[0] else b
    t[0] = 1
    return a


def beside_a_chosen_name(x, ids, lib):
    t, best = x + 1, x + 2
    for i in range(8):
        t[0] = 1
        if ids[i]:
            best = t
    return best


def returned_from_a_loop(x, ids, lib):
    def first_chosen(a):
        for i in range(8):
            if ids[i]:
                return a
        return a * 2

    u = x + 1
    t = first_chosen(u)
    t[0] = 1
    return u


def beside_a_broadcast(x, ids, lib):
    t = x[0] + 1
    rows = lib.broadcast_to(t, (8, 8))
    t[0] = 1
    return rows


def through_a_reshape_that_may_copy(x, ids, lib):
    u = x + 1
    t = u[:, :4].reshape(-1)
    t[0] = 1
    return u


def from_an_inner_grid(x, ids, lib):
    t = x + 1
    for _ in tk.grid(8):
        t[0] = 1
    return t


def a_vector_under_a_mask(x, ids, lib):
    t = x + 1
    t[t > 0] = x[0]
    return t


@pytest.mark.parametrize(
    "program, cause",
    [
        (into_a_view_of_memory, "may be a view"),
        (under_a_chosen_name, "`a` may or may not share"),
        (beside_a_chosen_name, "`best` may or may not share"),
        (returned_from_a_loop, "`u` may or may not share"),
        (beside_a_broadcast, "`rows` may or may not share"),
        (through_a_reshape_that_may_copy, "`u` may or may not share"),
        (from_an_inner_grid, "nothing is carried"),
        (a_vector_under_a_mask, "a mask selects"),
    ],
)
def test_what_could_differ_from_numpy_is_refused(program, cause):
    error = refusal(in_a_grid(program), X, IDS)
    assert cause in error.message and underlined(error).startswith("t[") and error.hint


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_padding_by_nothing_gives_a_copy(mode):
    def incremented(x):
        y = tk.pad(x, 0, mode)
        y[0] += 1
        return y

    x = np.zeros(2)
    assert run(incremented, x).tolist() == [1, 0] and not x.any()
