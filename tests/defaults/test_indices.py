"""Indices and lengths from data give NumPy's answer, or an error with the user's line."""

import subprocess

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import require_program, thorough

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
simulated_thoroughly = pytest.mark.parametrize("on", ["interpreter", "cpu", thorough("sim")])
EIGHT = np.arange(1, 9, dtype=np.float32)
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def raised_at(text, kernel, *args, error=tk.BoundsError):
    with pytest.raises(error) as caught:
        kernel(*args)
    assert text in caught.value.location.innermost.text
    return caught.value


def picks(x, ids):
    column = tk.take_along_axis(x, ids[:, None], axis=1)
    computed = tk.take_along_axis(x * 2, ids[:, None], axis=1)
    return x[ids], (x + 1)[:, ids], x[ids[1], ids[3]], x.reshape(4, 2, 3)[ids, 1, ids[3]], column, computed


@simulated_thoroughly
def test_negative_indices_count_from_the_end(on):
    ids = np.int32([0, -4, 3, -1])
    column = np.take_along_axis(GRID, ids[:, None], 1)
    expected = GRID[ids], (GRID + 1)[:, ids], GRID[-4, -1], GRID.reshape(4, 2, 3)[ids, 1, -1], column, 2 * column
    for ours, theirs in zip(tk.kernel(picks).on(on)(GRID, ids), expected, strict=True):
        assert_array_equal(ours, theirs)


@everywhere
def test_negative_indices_store_from_the_end(on):
    @tk.kernel
    def update(x, counts, ids):
        x[ids] = 0
        x[ids[0]] = 7
        tk.atomic_add(counts[ids], 1)

    x, counts = EIGHT.copy(), np.zeros(4, np.int32)
    update.on(on)(x, counts, np.array([-1, 2, -4]))
    assert_array_equal(x, [1, 2, 0, 4, 0, 6, 7, 7])
    assert_array_equal(counts, [1, 0, 1, 1])


@simulated_thoroughly
def test_negative_positions_count_from_the_end(on):
    kernel = tk.kernel(lambda x, k: (x[tk.arange(len(x)) - 1], (x * 2)[tk.arange(3) + k])).on(on)
    for k in (2, -2, -8, 0):
        rolled, window = kernel(EIGHT, k)
        assert_array_equal(rolled, np.roll(EIGHT, 1))
        assert_array_equal(window, 2 * EIGHT[np.arange(3) + k])
    for k in (-9, 6):
        raised_at("+ k", kernel, EIGHT, k)


def shifted(x, k, margin):
    i = tk.arange(len(x))
    return tk.where((i + k >= -margin) & (i + k < len(x) + margin), x[i + k], 0)


def shifted_value(x, k, margin):
    i = tk.arange(len(x))
    return tk.where((i + k >= -margin) & (i + k < len(x) + margin), (x * 1.0)[i + k], 0)


def shifted_by_tiles(x, k, margin):
    out = tk.empty_like(x)
    for m in tk.grid(tk.tiles(len(x))):
        out[m] = tk.where((m.index + k >= -margin) & (m.index + k < len(x) + margin), x[m + k], 0)
    return out


def shifted_by_elements(x, k, margin):
    out = tk.empty_like(x)
    for i in tk.grid(len(x)):
        out[i] = tk.where((i + k >= -margin) & (i + k < len(x) + margin), x[i + k], 0)
    return out


def shifted_value_by_elements(x, k, margin):
    out = tk.empty_like(x)
    for i in tk.grid(len(x)):
        out[i] = tk.where((i + k >= -margin) & (i + k < len(x) + margin), (x * 1.0)[i + k], 0)
    return out


@simulated_thoroughly
@pytest.mark.parametrize(
    "f", [shifted, shifted_value, shifted_by_tiles, shifted_by_elements, shifted_value_by_elements]
)
@pytest.mark.sampled(5)
def test_positions_that_a_where_discards_may_be_anything(on, f):
    kernel = tk.kernel(f).on(on)
    for k in (0, -1, 3, -20, 20):
        assert_array_equal(kernel(EIGHT, k, 0), np.pad(EIGHT, 20)[20 + k : 28 + k])
    raised_at("+ k]", kernel, EIGHT, 3, 1)


def test_a_discarded_position_spares_no_other_axis():
    def f(x, k):
        i = tk.arange(len(x))
        return tk.where(i < len(x) - 1, x[i + 1, i + k], 0)

    assert_array_equal(tk.kernel(f)(GRID, 3), [9, 16, 23, 0])
    raised_at("i + k", tk.kernel(f), GRID, 4)


def test_gradients_of_differences_with_discarded_ends():
    def f(x):
        i = tk.arange(len(x))
        return tk.where(i > 0, x - x[i - 1], 0) + 10 * tk.where(i < len(x) - 1, x[i + 1], 0)

    x = torch.tensor(EIGHT, requires_grad=True)
    tk.kernel(f)(x).sum().backward()
    assert_array_equal(x.grad, [-1, 10, 10, 10, 10, 10, 10, 11])


def test_gradients_follow_negative_indices():
    def f(x, ids):
        return x[ids].sum(1) + tk.take_along_axis(tk.exp(x / 9), ids[:, None], axis=1)[:, 0]

    x, ids = torch.tensor(GRID, requires_grad=True), torch.tensor([-1, 0, -1, -3])
    theirs = x[ids].sum(1) + (x / 9).exp()[torch.arange(4), ids]
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (tk.kernel(f)(x, ids), theirs)]
    assert_allclose(*gradients, rtol=1e-6)


@pytest.mark.parametrize("k", [-1, np.int32(-3), np.uint8(2)])
def test_a_scalar_argument_indexes_as_in_numpy(k):
    assert tk.kernel(lambda x, k: x[k])(EIGHT, k) == EIGHT[k]


@simulated_thoroughly
@pytest.mark.parametrize(
    "f",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x[ids].sum(),
        lambda x, ids: (x * 2)[ids[-1]],
        lambda x, ids: tk.take_along_axis(x + 1, ids),
        lambda x, ids: (1, 2, 3, 4, 5, 6, 7, 8)[ids],
    ],
    ids=["gather", "under a sum", "scalar", "take_along_axis", "table"],
)
def test_an_index_out_of_range_is_an_error(on, f):
    kernel, ids = tk.kernel(f).on(on), np.zeros(301, np.int64)
    for bad in (8, -9, -(2**63), 2**32):
        ids[-1] = bad
        error = raised_at("ids", kernel, EIGHT, ids)
        assert on == "sim" or bad < -9 or f"index {bad} " in error.message
    ids[-1] = -8
    kernel(EIGHT, ids)


@everywhere
def test_a_failed_store_stays_inside_its_array(on):
    @tk.kernel
    def put(x, ids):
        for t in tk.grid(tk.tiles(len(ids))):
            x[ids[t]] = 1

    memory = np.zeros(24, np.float32)
    for bad in (8, -9):
        raised_at("x[ids[t]]", put.on(on), memory[8:16], np.array([3, bad]))
    assert not memory[:8].any() and not memory[16:].any()


def test_a_huge_index_does_not_overflow_into_a_reshaped_array():
    raised_at("x.reshape", tk.kernel(lambda x, ids: x.reshape(2, 4)[ids]), EIGHT, np.array([2**62]))


@simulated_thoroughly
def test_a_huge_unsigned_index_is_not_a_negative_one(on):
    raised_at("x[ids]", tk.kernel(lambda x, ids: x[ids]).on(on), EIGHT, np.uint64([2**64 - 1]))


@simulated_thoroughly
def test_tiles_with_loaded_bounds_must_lie_in_the_array(on):
    @tk.kernel
    def segment_sums(x, starts):
        out = tk.empty(len(starts) - 1)
        for s in tk.grid(len(out)):
            total = 0.0
            for t in tk.tiles(starts[s], starts[s + 1]):
                total += x[t].sum()
            out[s] = total
        return out

    kernel = segment_sums.on(on)
    assert_array_equal(kernel(EIGHT, np.array([0, 3, 8])), [6, 30])
    assert_array_equal(kernel(EIGHT, np.array([20, 20, -5])), [0, 0])
    for starts in ([0, 3, 9], [-1, 3, 8], [0, 3, 2**60]):
        raised_at("x[t]", kernel, EIGHT, np.array(starts))


@simulated_thoroughly
def test_positions_that_only_a_middle_iteration_gets_wrong(on):
    @tk.kernel
    def shuffled(x, shift):
        out = tk.zeros(len(x))
        for i in tk.grid(len(x)):
            if i == 4:
                out[i] = x[i + shift]
        return out + x[tk.arange(len(x)) ^ 2]

    assert shuffled.on(on)(EIGHT, 3)[4] == 15
    raised_at("i + shift", shuffled.on(on), EIGHT, 4)
    raised_at("^ 2", shuffled.on(on), EIGHT[:7], 0)


@everywhere
def test_no_false_alarms(on):
    """Padding would be at -100 here, and the index 50 stands only in a branch, a loop and a mask that skip it."""

    @tk.kernel
    def careful(x, ids, count):
        out = tk.zeros(len(ids))
        for t in tk.grid(tk.tiles(len(ids))):
            picked = x[ids[t] - 100]
            if count[0] > 0:
                picked += x[ids[t] - 50]
            for _ in range(count[0]):
                picked += x[ids[t] - 49]
            out[t] = picked
        return out + tk.where(ids < 8, x[ids], 0) + tk.where(ids < 0, 2 ** (-ids), 0)

    assert_array_equal(careful.on(on)(EIGHT, np.full(37, 100), np.array([0])), 1)


@simulated_thoroughly
@pytest.mark.parametrize(
    "f, good, bad, words",
    [
        (lambda x, b: x[b[0] :].sum(), [3], [-3], "max(lo, 0)"),
        (lambda x, b: (x[: b[0]] * x[: b[1]]).sum(), [9, 8], [5, 3], "must match"),
        (lambda x, b: x[b[0] : b[1]].argmax(), [3, 6], [3, 3], "empty"),
        (lambda x, b: x[b[0] : b[1]].min(), [3, 6], [8, 11], "empty"),
        (lambda x, b: (2**b).sum(), [1, 5], [1, -1], "negative powers"),
    ],
    ids=["negative bound", "unequal lengths", "empty argmax", "empty min", "negative exponent"],
)
def test_what_cannot_be_answered_is_an_error(on, f, good, bad, words):
    kernel = tk.kernel(f).on(on)
    assert kernel(EIGHT, np.array(good)) == f(EIGHT, np.array(good))
    assert words in str(raised_at("lambda x, b", kernel, EIGHT, np.array(bad)))


def test_a_negative_bound_from_a_loop_variable_is_refused_before_the_launch():
    @tk.kernel
    def trailing_sums(x, out, *, stop_at):
        for i in tk.grid(len(x)):
            out[i] = x[stop_at(i - 2) : i + 1].sum()

    out = np.zeros(8, np.float32)
    error = raised_at("stop_at", lambda: trailing_sums(EIGHT, out, stop_at=lambda lo: lo))
    assert "max(lo, 0)" in error.hint and not out.any()
    trailing_sums(EIGHT, out, stop_at=lambda lo: max(lo, 0))
    assert_array_equal(out, np.convolve(EIGHT, [1, 1, 1])[:8])


@simulated_thoroughly
@pytest.mark.parametrize("kind", [np.int64, np.int8])
def test_a_numpy_integer_bounds_a_slice_as_a_python_one_does(on, kind):
    def f(x, n):
        return x[-n:] * x[::-1][-n:], x[: n - 5].sum() + x[n >> 1 :].sum()

    for n in (3, -2, 20):
        for ours, theirs in zip(tk.kernel(f).on(on)(EIGHT, kind(n)), f(EIGHT, n)):
            assert_array_equal(ours, theirs)


@simulated_thoroughly
def test_padded_reads_a_fill_and_drops_a_store(on):
    @tk.kernel
    def scatter(x, ids):
        moved, counts = tk.zeros(8), tk.zeros((2, 2), tk.int32)
        tk.padded(moved)[ids] = tk.padded(x, -1)[ids + 1]
        tk.atomic_add(tk.padded(counts.reshape(4))[ids], 1)
        for t in tk.grid(tk.tiles(len(x))):
            tk.padded(x)[t + 6] = 0
        return moved, counts

    x = EIGHT.copy()
    moved, counts = scatter.on(on)(x, np.array([-1, 2, 7, 8]))
    assert_array_equal(moved, [0, 0, 4, 0, 0, 0, 0, -1])
    assert_array_equal(counts, [[0, 0], [1, 0]])
    assert_array_equal(x, [1, 2, 3, 4, 5, 6, 0, 0])


@everywhere
def test_an_assertion_fires_only_if_its_branch_is_taken(on):
    @tk.kernel
    def guarded(x, flags):
        if flags[0]:
            assert len(x) > 100, "too {short}"
        for i in range(len(x)):
            if i == 20 or flags[1]:
                raise ValueError("not here")
        assert (x > 0).all()
        return x + 1

    kernel = guarded.on(on)
    assert_array_equal(kernel(EIGHT, np.array([0, 0])), EIGHT + 1)
    assert "too {short}" in raised_at("len(x) > 100", kernel, EIGHT, np.array([1, 0]), error=tk.ArgumentError).message
    raised_at("not here", kernel, EIGHT, np.array([0, 1]), error=tk.ArgumentError)
    raised_at("x > 0", kernel, EIGHT - 1, np.array([0, 0]), error=tk.ArgumentError)


def asserts_a_size(x, n):
    for _ in range(n):
        assert len(x) > 100, "refused"


def asserts_an_equal_size(x, n):
    for _ in tk.grid(n):
        assert len(x) == 100, "refused"


def asserts_a_constant(x, n):
    for _ in tk.grid(n):
        for _ in range(3):
            assert x.ndim == 2, "refused"


def raises_in_a_while(x, n):
    while n > 0:
        raise ValueError("refused")


def raises_in_a_loop_under_a_branch(x, n):
    if x[0] > 0:
        for _ in range(n):
            raise ValueError("refused")


@pytest.mark.parametrize("on", ["interpreter", "cpu", thorough("sim")])
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    "f", [asserts_a_size, asserts_an_equal_size, asserts_a_constant, raises_in_a_while, raises_in_a_loop_under_a_branch]
)
def test_an_assertion_fires_only_if_its_loop_runs(on, is_loaded, f):
    def doubled(x, n):
        f(x, n[0] if is_loaded else n)
        return x * 2

    kernel, count = tk.kernel(doubled).on(on), (lambda n: np.array([n])) if is_loaded else int
    assert_array_equal(kernel(EIGHT, count(0)), EIGHT * 2)
    raised_at("refused", kernel, EIGHT, count(2), error=tk.ArgumentError)


def test_a_failure_on_any_thread_reaches_the_caller():
    kernel, ids = tk.kernel(lambda x, ids: x[ids]), np.zeros(1 << 20, np.int32)
    for place in (0, len(ids) // 2, -1):
        ids[place] = 8
        raised_at("x[ids]", kernel, EIGHT, ids)
        ids[place] = 0
        assert (kernel(EIGHT, ids) == 1).all()


@pytest.mark.thorough
def test_a_check_among_tensor_core_products_keeps_their_overlap():
    @tk.kernel
    def chosen_blocks(a, b, columns):
        out = tk.empty((128, 128))
        for _ in tk.grid(1):
            acc = tk.zeros((128, 128))
            for i in range(len(columns)):
                acc += a[i] @ b[columns[i]]
            out[...] = acc
        return out

    a, b = np.ones((3, 128, 64), np.float16), np.arange(2, dtype=np.float16).repeat(64 * 128).reshape(2, 64, 128)
    for arch in ("sm_90a", "sm_80"):
        kernel = chosen_blocks.on("sim", arch=arch)
        assert_array_equal(kernel(a, b, np.int32([0, -1, 1])), 128)
        raised_at("b[columns[i]]", kernel, a, b, np.int32([0, 2, 1]))
    built = chosen_blocks.compile("f16[I, 128, 64], f16[J, 64, 128], i32[I]")
    assert "trap" in built.ptx and "wgmma.wait_group.sync.aligned 1" in built.ptx


@pytest.mark.parametrize("arch", ["sm_90a", thorough("sm_80")])
def test_gathered_rows_of_a_matmul_are_checked(arch):
    kernel = tk.kernel(lambda x, ids, w: x[ids] @ w, strict=True).on("sim", arch=arch)
    x, w, ids = (
        np.eye(64, dtype=np.float16),
        np.arange(64, dtype=np.float16).repeat(64).reshape(64, 64),
        np.arange(-9, 61),
    )
    assert_array_equal(kernel(x, ids, w), w[ids])
    raised_at("x[ids]", kernel, x, ids + 4, w)


def test_nvcc_keeps_the_checks_in_a_release_build(tmp_path):
    (tmp_path / "kernel.cu").write_text(tk.kernel(lambda x, ids: x[ids]).compile("f32[N], i32[M]").source)
    subprocess.run([require_program("nvcc"), "-arch=sm_90a", "-DNDEBUG", "-ptx", "kernel.cu"], cwd=tmp_path, check=True)
    assert "__assertfail" in (tmp_path / "kernel.ptx").read_text()
