"""Scans and `topk` stream along their axis, between the work that feeds them and the work that they feed."""

import numpy as np
import pytest
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, normal, planned

import tkdsl as tk
from tkdsl.lowering.chip import HOPPER, Chip, Rates

X = normal(5, 150)


def compose(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@pytest.mark.parametrize(
    "program",
    [
        lambda x: tk.exp(x * 0.1).cumsum(1) - x,
        lambda x: tk.softmax(x).cumsum(1),
        lambda x: x.T.cumsum(0).max(0),
        lambda x: tk.scan(compose, (tk.tanh(x), x), 1, reverse=True),
        lambda x: tk.scan(compose, (tk.tanh(x), x), 1)[1][:, -1],
    ],
)
def test_a_scan_is_one_launch_that_stores_nothing(program):
    fused = planned(program, X)
    assert (fused.launches, fused.stored) == (1, [])


@pytest.mark.parametrize(("width", "scans"), [(5, 1), (300, 0)], ids=["in chunks", "in steps"])
def test_a_selective_scan_never_stores_its_states(width, scans):
    def program(x, a, b, c):
        _, states = tk.scan(compose, (tk.exp(-abs(x[..., None] * a)), x[..., None] * b[:, :, None]), axis=1)
        return (states * c[:, :, None]).sum(-1)

    fused = planned(program, normal(1, 40, width), normal(width, 4), normal(1, 40, 4), normal(1, 40, 4, seed=1))
    assert (fused.launches, fused.stored, len(fused.ops("scan"))) == (1, [], scans)


def test_a_scan_that_two_sweeps_would_round_differently_is_stored():
    assert len(planned(lambda x: tk.softmax(x.cumsum(1)), X).stored) == 1


def test_a_scan_that_is_used_out_of_order_is_stored():
    def program(x):
        total = x[0].cumsum()
        return total[:, None] - total

    assert [note.name for note in planned(program, X).stored] == ["`total`"]


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_of_scans_along_two_axes_the_first_is_stored(first, second):
    def program(x):
        partial = x.cumsum(first)
        return partial.cumsum(second)

    assert [note.name for note in planned(program, X).stored] == ["`partial`"]


@pytest.mark.parametrize("length", [1500, 1024])
def test_one_long_scan_stays_fused(length):
    """Each target then shares it out in its own way: see `tests/codegen/test_long_scans.py`."""
    fused = planned(lambda x: tk.scan(compose, (tk.tanh(x), x), 0)[1], normal(length), chip=TINY_CHIP)
    assert fused.launches == 1 and not fused.stored


def test_scans_and_topk_of_long_rows_in_a_grid():
    def program(x):
        out, best = tk.empty_like(x), tk.empty((len(x), 3), tk.int64)
        for m in tk.grid(tk.tiles(len(x))):
            out[m] = x[m].cumsum(1)
            best[m] = tk.topk(tk.softmax(x[m]), 3)[1]
        return out, best

    for chip in (ONE_CORE, HOPPER):
        fused = planned(program, X, chip=chip)
        assert (fused.launches, fused.stored) == (1, [])


@pytest.mark.parametrize("chip", [ONE_CORE, TINY_CHIP, HOPPER], ids=["one core", "tiny", "hopper"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.sampled(4)
def test_topk_breaks_ties_by_position_and_puts_nan_first(chip, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (4, 250 if chip is HOPPER else 350)).astype(dtype)
    x[0] = np.iinfo(dtype).min if dtype is np.int64 else -np.inf
    x[1] = np.arange(x.shape[1])
    if dtype is not np.int64:
        x[2, [200, 7]], x[3] = np.nan, np.where(x[3] > 0, -0.0, x[3])
    got, want = (
        run(lambda x: tk.topk(x, 5), x) for run in (Fused(chip), lambda f, x: tk.kernel(f).on("interpreter")(x))
    )
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_nearest_neighbours_store_no_distances_where_memory_is_slow():
    def program(queries, points):
        return tk.topk(2 * queries @ points.T - (points * points).sum(1), 4)

    fused = planned(program, normal(40, 8), normal(150, 8), chip=Chip(1, 64, 16, rates=Rates(memory=1e7)))
    assert ([note.nbytes for note in fused.stored], fused.launches) == ([150 * 4], 2)
