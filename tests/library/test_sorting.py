"""`sort`, `argsort`, `topk` and `searchsorted` against NumPy, by every method and on every back end."""

from dataclasses import replace

import demo
import ml_dtypes
import numpy as np
import pytest
import top_p_sampling
from frontend.kit import refusal, underlined
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, as_tuple, kernel_from, normal
from gradients.derived import assert_matches_differences
from support import thorough

import tkdsl as tk
from tkdsl.lowering.chip import HOPPER, Rates
from tkdsl.lowering.fusion.notes import SortNote
from tkdsl.lowering.gpu.targets import MACHINES

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64, np.bool_]
FREE_LAUNCHES = replace(TINY_CHIP, workers=1, rates=Rates(launch_seconds=0))


def hard(*shape, dtype=np.float32):
    """Random bits, with many ties, and with the ends of the range."""
    numbers, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype == np.bool_:
        return numbers.random(shape) < 0.5
    x = numbers.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    ends = (
        [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        if dtype in INTEGERS
        else [0, -0.0, np.nan, -np.nan, np.inf, -np.inf]
    )
    return np.where(numbers.random(shape) < 0.3, numbers.choice(np.array(ends, dtype), shape), x)


def widened(x):
    with np.errstate(invalid="ignore"):
        return x if x.dtype in INTEGERS else x.astype(np.float64)


def order_of(x, axis=-1, descending=False):
    ranks = np.unique(widened(x), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_ranked(found, x, axis=-1, descending=False, k=None):
    order = order_of(x, axis, descending).take(range(x.shape[axis] if k is None else k), axis)
    np.testing.assert_array_equal(found[1], order, strict=True)
    got, want = widened(found[0]), widened(np.take_along_axis(x, order, axis))
    assert found[0].dtype == x.dtype
    np.testing.assert_array_equal(got, want)
    if k is None:
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@tk.kernel
def both(x, *, axis=-1, descending=False):
    return tk.sort(x, axis, descending=descending), tk.argsort(x, axis, descending=descending)


@tk.kernel
def first(x, *, k, axis=-1, descending=True):
    return tk.topk(x, k, axis, largest=descending)


def runner(backend):
    if backend in ("tile", "scheduled"):
        return lambda kernel, *args, **constants: tk.kernel(kernel).on("interpreter", stage=backend)(*args, **constants)
    if isinstance(backend, str):
        return lambda kernel, *args, **constants: tk.kernel(kernel).on(backend)(*args, **constants)
    return Fused(backend)


def named(case):
    return getattr(case, "__name__", None) or (f"{case.workers} workers" if hasattr(case, "workers") else None)


@pytest.mark.parametrize("backend", ["interpreter", "tile", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=named)
def test_every_dtype_sorts_stably_both_ways(dtype, backend):
    x = hard(3, 150, dtype=dtype)
    for descending in (False, True):
        assert_ranked(runner(backend)(both, x, descending=descending), x, descending=descending)


@pytest.mark.parametrize("lengths", [(0, 7, 91, 255), thorough((1, 300, 1000, 40_000, 262_145, 300_001))])
def test_any_length_on_the_cpu(lengths):
    for x in (hard(2, length) for length in lengths):
        assert_ranked(both.on("cpu")(x), x)


@pytest.mark.parametrize(
    "shape, axis, dtype",
    [
        ((2, 300), 1, np.float16),
        thorough((2, 2000), 1, np.float32),
        thorough((70, 9), 0, np.int16),
        thorough((3, 40, 5), 1, np.float64),
        thorough((300, 4), 1, np.float32),
        thorough((8192,), 0, np.float32),
        thorough((2, 9001), 1, np.float32),
    ],
    ids=named,
)
@pytest.mark.parametrize("backend", ["sim", "scheduled"])
def test_networks_across_registers_lanes_and_warps(backend, shape, axis, dtype):
    x = hard(*shape, dtype=dtype)
    assert_ranked(runner(backend)(both, x, axis=axis, descending=True), x, axis, descending=True)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, thorough(np.float32), thorough(np.int64)], ids=named)
def test_rows_that_no_tile_holds_take_radix_passes(dtype):
    x, fused = hard(75, 2, dtype=dtype), Fused(TINY_CHIP)
    assert_ranked(fused(both, x, axis=0), x, 0)
    assert fused.ops("scatter") and any("in memory" in str(note) for note in fused.functions[-1].notes)


@pytest.mark.parametrize(
    "chip, shape, k, dtype, method",
    [
        (HOPPER, (5, 40), 30, np.float32, "by sorting"),
        (HOPPER, (5, 200), 2, np.float32, "one reduction"),
        (FREE_LAUNCHES, (1, 301), 6, ml_dtypes.float8_e5m2, "among groups"),
        thorough(FREE_LAUNCHES, (2, 301), 6, np.float32, "among groups"),
        thorough(FREE_LAUNCHES, (2, 301), 6, np.uint8, "among groups"),
        thorough(FREE_LAUNCHES, (2, 1001), 6, np.float64, "among groups"),
    ],
    ids=named,
)
@pytest.mark.parametrize("descending", [False, True])
def test_each_method_of_selection(chip, shape, k, dtype, method, descending):
    x, fused = hard(*shape, dtype=dtype), Fused(chip)
    x[0] = x[0, order_of(x[0], descending=descending)[-1]]  # Then a last group's padding ties with every element.
    assert_ranked(fused(first, x, k=k, descending=descending), x, descending=descending, k=k)
    assert any(method in note.method for note in fused.functions[-1].notes if isinstance(note, SortNote))


@pytest.mark.parametrize("length, k", [(1000, 40), thorough(100, 32), thorough(128_000, 2048), thorough(400_001, 300)])
def test_selection_on_the_cpu_in_any_order(length, k):
    rising = np.arange(length, dtype=np.float32)
    x = np.stack([hard(length), normal(length), rising, -rising, 0 * rising, rising % 80, rising % 64 == 0])
    assert_ranked(first.on("cpu")(x, k=k), x, descending=True, k=k)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["scheduled", "sim"])
def test_a_block_selects_by_radix(backend):
    def in_grid(x):
        values, indices = tk.empty((len(x), 700)), tk.empty((len(x), 700), tk.int64)
        for i in tk.grid(len(x)):
            values[i], indices[i] = tk.topk(x[i], 700)
        return values, indices

    x = hard(2, 8192)
    assert_ranked(runner(backend)(in_grid, x), x, descending=True, k=700)
    assert "scan_chunks" in tk.kernel(in_grid).compile_for(x).ir


@pytest.mark.thorough
def test_selection_from_long_rows_on_the_gpu():
    x = hard(2, 20_001)
    assert_ranked(first.on("sim")(x, k=40), x, descending=True, k=40)


def test_a_short_sort_fuses_with_its_neighbours():
    def nucleus(logits, p):
        weights = tk.softmax(logits)
        ranked = tk.sort(weights, descending=True)
        least = tk.where(ranked.cumsum(axis=-1) - ranked < p, ranked, tk.inf).min(axis=-1, keepdims=True)
        return tk.where(weights >= least, weights, 0)

    x, fused = normal(5, 1000), Fused(HOPPER)
    np.testing.assert_allclose(fused(nucleus, x, 0.5), runner("interpreter")(nucleus, x, 0.5), rtol=1e-5)
    assert (fused.launches, fused.stored, len(fused.ops("sort"))) == (1, [], 1)


def test_the_start_of_a_sort_is_a_selection():
    x, fused = hard(4, 3000), Fused(HOPPER)
    np.testing.assert_array_equal(fused(lambda x: x.argsort()[:, :2], x), order_of(x)[:, :2])
    assert not fused.ops("sort")


def in_tiles(xp, x):
    out = xp.empty_like(x)
    for m in tk.grid(tk.tiles(len(x))) if xp is tk else [slice(None)]:
        out[m] = xp.sort(x[m] * 2) + xp.argsort(x[m], stable=True)
    return out


def medians(xp, x):
    out = xp.empty(len(x), x.dtype)
    for i in tk.grid(len(x)) if xp is tk else range(len(x)):
        out[i] = xp.sort(x[i])[x.shape[1] // 2]
    return out


def in_a_loop(xp, x):
    for _ in range(2):
        x = xp.sort(x[:, ::-1] * xp.cos(x))
    return x


def in_place(xp, x):
    y = xp.zeros_like(x)
    y[1:] = x[:-1]
    y[...] = xp.sort(y, axis=0)
    return y


def segments(xp, x):
    flat, cuts = x[0], xp.arange(5) ** 3 * (x.shape[1] // 64) + (x[1, 0] > 1000)
    out = xp.zeros_like(flat)
    for s in tk.grid(4) if xp is tk else range(4):
        out[cuts[s] : cuts[s + 1]] = xp.sort(flat[cuts[s] : cuts[s + 1]])
    return out


def loaded_length(xp, x):
    out, n = xp.zeros_like(x), (x[0] > 0).sum()
    out[:, :n] = xp.sort(x[:, :n])
    return out


def ranks_and_trimmed_means(xp, x):
    return xp.argsort(xp.argsort(x, stable=True)), xp.sort(x)[:, 2:-2].mean(axis=1), xp.sort(x, axis=None)[::7]


def beside_matmuls(xp, x):
    return xp.sort(x[:, :2].T @ x) @ x.T


def searches_what_it_sorted(xp, x):
    return xp.searchsorted(xp.sort(x[0]), x, side="right"), xp.searchsorted(x[1], x[2], sorter=xp.argsort(x[1]))


PROGRAMS = [in_tiles, medians, in_a_loop, in_place, segments, loaded_length, ranks_and_trimmed_means, beside_matmuls]


@pytest.mark.parametrize("backend", [HOPPER, *map(thorough, [TINY_CHIP, ONE_CORE, "cpu", "sim"])], ids=named)
@pytest.mark.parametrize("program", [*PROGRAMS, searches_what_it_sorted])
@pytest.mark.sampled(4)
def test_sorts_anywhere_in_a_program(program, backend):
    x = np.round(normal(3, 70) * 8)
    for got, want in zip(as_tuple(runner(backend)(lambda x: program(tk, x), x)), as_tuple(program(np, x)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.thorough
def test_many_segments_share_their_scratch_memory():
    def sort_segments(x, cuts):
        out = tk.empty_like(x)
        for s in tk.grid(len(cuts) - 1):
            out[cuts[s] : cuts[s + 1]] = tk.sort(x[cuts[s] : cuts[s + 1]])
        return out

    x, kernel = normal(1_000_000), tk.kernel(sort_segments)
    cuts = np.r_[np.arange(0, 900_000, 9), len(x)]  # Room for each to be the longest would take 800 GB.
    want = np.r_[np.sort(x[: cuts[-2]].reshape(-1, 9)).ravel(), np.sort(x[cuts[-2] :])]
    np.testing.assert_array_equal(kernel.on("cpu")(x, cuts), want)


@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
def test_a_loop_can_carry_the_best_so_far(backend):
    def best(x):
        out = tk.empty((len(x), 20), x.dtype)
        for i in tk.grid(len(x)):
            kept = tk.full(20, -tk.inf)
            for t in tk.tiles(x.shape[1]):
                kept = tk.topk(tk.concatenate([kept, x[i, t]]), 20).values
            out[i] = kept
        return out

    x = normal(2, 3000)
    np.testing.assert_array_equal(runner(backend)(best, x), np.sort(x)[:, :-21:-1])


@pytest.mark.parametrize("backend", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize(
    "dtype", [np.float32, *map(thorough, [np.int64, np.uint64, np.bool_, *FLOATS[3:5]])], ids=named
)
def test_each_row_is_searched_for_its_own_values(dtype, backend):
    a, v = hard(3, 37, dtype=dtype), hard(3, 50, dtype=dtype)
    a = np.take_along_axis(a, order_of(a), -1)
    found = runner(backend)(lambda a, v: (a.searchsorted(v), tk.searchsorted(a, v, "right")), a, v)
    for got, side in zip(found, ("left", "right"), strict=True):
        np.testing.assert_array_equal(got, [np.searchsorted(*rows, side) for rows in zip(widened(a), widened(v))])


@pytest.mark.parametrize("backend", ["interpreter", "cpu", thorough("sim")])
def test_a_search_may_be_of_a_loaded_length(backend):
    def search(a, lengths, v):
        out = tk.empty(v.shape, tk.int64)
        for i in tk.grid(len(a)):
            out[i] = tk.searchsorted(a[i, : lengths[i]], v[i])
        return out

    a, lengths, v = np.sort(normal(3, 40)), np.array([0, 32, 40]), normal(3, 9)
    want = [np.searchsorted(row[:n], values) for row, n, values in zip(a, lengths, v)]
    np.testing.assert_array_equal(runner(backend)(search, a, lengths, v), want)


@pytest.mark.parametrize(
    "body",
    [
        "return tk.sort(x * y), tk.sort(y, 0, descending=True)[:2]",
        "return tk.take_along_axis(y, x.argsort(), -1), x.topk(3, largest=False)[0]",
        "out = tk.empty_like(x)\n    for i in tk.grid(len(x)):\n        out[i] = tk.sort(x[i]) * y[i]\n    return out",
    ],
)
def test_gradients_match_differences(body):
    arguments = [normal(4, 20, dtype=np.float64, seed=seed) for seed in range(2)]
    assert_matches_differences(kernel_from(f"def program(x, y):\n    {body}\n"), arguments)


@pytest.mark.thorough
def test_a_ranking_loss_over_loaded_lengths_has_a_gradient():
    """It stores a scan of a flipped scan, and no loop runs in the order of both."""

    def loss(scores, lengths):
        out = tk.empty(len(scores), scores.dtype)
        for b in tk.grid(len(scores)):
            out[b] = tk.log(tk.cumsum(tk.exp(tk.sort(scores[b, : lengths[b]])))).sum()
        return out

    assert_matches_differences(loss, [normal(3, 20, dtype=np.float64), np.array([20, 0, 7])], backend="cpu")


@pytest.mark.thorough
@pytest.mark.parametrize("arch", MACHINES)
@pytest.mark.parametrize(
    "signature", ["f32[B=4096, 8192]", "f64[B=4096, 100]", "bf16[B=64, V=128256]", "i32[B, N=1000]"]
)
def test_every_target_compiles_a_sort_without_a_warning(signature, arch):
    assert tk.kernel(both, strict=True).compile(signature, arch=arch).cubin


@pytest.mark.thorough
def test_what_is_stored_beside_a_long_sort_is_no_cliff_on_the_cpu():
    arguments = top_p_sampling.inputs(demo.Draw(), 8, 128_256)
    found = tk.kernel(top_p_sampling.top_p_sampling, strict=True).on("cpu")(*arguments)
    np.testing.assert_array_equal(found, top_p_sampling.reference(*demo.widened(arguments)))


@pytest.mark.thorough
def test_a_selection_costs_little_more_for_a_large_k():
    strict = tk.kernel(first, strict=True)
    small, large = (strict.compile("f32[B=64, 128256]", constants={"k": k}).report.to_dict() for k in (8, 2048))
    assert large["predicted_seconds"] < 5 * small["predicted_seconds"] < 15 * small["floor_seconds"]


@pytest.mark.parametrize(
    "call, cause",
    [
        ("tk.sort(x, 2)", "not an axis"),
        ("tk.sort(x[0, 0])", "not an axis"),
        ("tk.argsort(x * 1j)", "no order"),
        ("tk.sort(x, descending=x[0, 0] > 0)", "must be a constant"),
        ("tk.sort(x, kind='bubble')", "no kind of sort"),
        ("tk.searchsorted(x[0], x, side='middle')", "no side"),
        ("tk.searchsorted(x[0, 0], x)", "scalar"),
        ("tk.searchsorted(x, x[0])", "rows"),
        ("tk.searchsorted(x, x.T)", "differ in their rows"),
        ("tk.searchsorted(x[0], x, sorter=x[0])", "must be integers"),
        ("tk.searchsorted(x[0], x, sorter=tk.arange(2))", "differ in shape"),
    ],
)
def test_a_bad_call_is_refused_at_the_users_line(call, cause):
    error = refusal(kernel_from(f"def program(x):\n    return {call}\n"), normal(3, 4), error=tk.Error)
    assert cause in error.message and underlined(error) == call


def test_sorting_in_place_as_numpy_does_is_refused():
    assert "sorted copy" in refusal(kernel_from("def program(x):\n    x.sort()\n"), normal(3, 4)).message
