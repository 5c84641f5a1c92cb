"""`tk.expand_sparse`, and the sparse MMAs that multiply it."""

import ml_dtypes
import numpy as np
import pytest
from codegen.common import sampled
from encoded.operands import FLOAT8, assert_close, lowered, numbers, sparse
from gradients.derived import gradients
from matmul_sparse import prune

import tkdsl as tk

pytestmark = pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")

OPCODES = {"sm_90a": "wgmma.mma_async.sp.", "sm_100": "tcgen05.mma.sp."}
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8, "u8": np.uint8, **FLOAT8}


def expanded(values, positions):
    return tk.expand_sparse(values, positions)


def on_the_left(values, positions, x):
    return tk.expand_sparse(values, positions) @ x


def on_the_right(values, positions, x):
    return x @ tk.expand_sparse(values, positions).mT


def in_tiles(values, positions, x):
    w = tk.expand_sparse(values, positions)
    out = tk.empty((len(w), x.shape[1]), tk.float32)
    for m, n in tk.grid(tk.tiles(len(w)), tk.tiles(x.shape[1])):
        acc = tk.zeros((m, n))
        for k in tk.tiles(len(x)):
            acc += w[m, k] @ x[k, n]
        out[m, n] = acc
    return out


def by_rows(values, positions, x):
    out = tk.empty((len(values), x.shape[1]), tk.float32)
    for m, n in tk.grid(tk.tiles(len(values)), tk.tiles(x.shape[1])):
        out[m, n] = tk.expand_sparse(values[m], positions[m]) @ x[:, n]
    return out


def simulated(program, *arguments, arch, binaries):
    """On sm_100, matmuls this small would take `mma.sp`."""
    schedule = {"products": ["tcgen05 rows"] * (2 if program is from_a_chain else 1)} if arch == "sm_100" else None
    result = tk.kernel(program).on("sim", arch=arch, schedule=schedule)(*arguments)
    assert OPCODES.get(arch, "mma.sp::ordered_metadata") in binaries[-1].ptx
    assert not any(usage.spill_bytes for usage in binaries[-1].usage.values()) and not binaries[-1].diagnostics
    return result


@pytest.mark.parametrize(
    "backend, shape, dtype",
    sampled(
        [
            (backend, shape, dtype)
            for backend in ("interpreter", "cpu", "sim")
            for shape, dtype in (((5, 40), "f16"), ((4,), "i8"), ((2, 3, 12), "e4m3"), ((0, 8), "bf16"))
        ],
        [("interpreter", (2, 3, 12), "e4m3"), ("interpreter", (4,), "i8"), ("cpu", (5, 40), "f16")],
    ),
)
def test_it_is_the_dense_array(backend, shape, dtype):
    w = sparse(*shape, dtype=DTYPES[dtype])
    got = tk.kernel(expanded).on(backend)(w.values, w.extra)
    assert got.dtype == w.values.dtype
    np.testing.assert_array_equal(got.astype(np.float64), w.dense)


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_the_example_keeps_the_two_largest_of_each_four(backend):
    w = np.random.default_rng(0).integers(-3, 4, (9, 100)).astype(np.float16)  # with many ties
    fours = w.reshape(9, -1, 4).copy()
    np.put_along_axis(fours, np.argsort(-np.abs(fours), axis=-1, kind="stable")[..., 2:], 0, axis=-1)
    np.testing.assert_array_equal(tk.kernel(expanded).on(backend)(*prune.on(backend)(w)), fours.reshape(w.shape))


@pytest.mark.parametrize(
    "values, positions, problem",
    [
        ((4, 8), np.zeros((4, 2), np.int8), "needs uint8 positions"),
        ((4, 8), np.zeros((4, 4), np.uint8), r"positions \[..., K / 8\]"),
        ((4, 8), np.zeros((1, 2), np.uint8), r"positions \[..., K / 8\]"),
        ((4, 8), np.zeros(2, np.uint8), "same number of axes"),
        ((4, 7), np.full((4, 2), 0x44, np.uint8), "even number of values"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(values, positions, problem):
    with pytest.raises(tk.Error, match=problem) as error:
        tk.kernel(expanded).on("interpreter")(np.ones(values, np.float16), positions)
    assert "tk.expand_sparse(values, positions)" in str(error.value)


WHERE = {
    "interpreter": {"backend": "interpreter"},
    "scheduled": {"backend": "interpreter", "stage": "scheduled"},
    "cpu": {"backend": "cpu"},
    **{arch: {"backend": "sim", "arch": arch} for arch in ("sm_80", "sm_90a", "sm_100", "sm_120")},
}


@pytest.mark.parametrize("where", sampled(list(WHERE), ["interpreter", "scheduled"]))
def test_positions_that_do_not_ascend_are_an_error_everywhere(where):
    w, x, kernel = sparse(21, 72), numbers(72, 16), tk.kernel(on_the_left).on(**WHERE[where])
    for byte, place in ((0x41, (0, 0)), (0x54, (20, 8)), (0x04, (9, 3))):
        (positions := w.extra.copy())[place] = byte
        with pytest.raises(tk.ArgumentError, match="do not ascend"):
            kernel(w.values, positions, x)
    assert_close(kernel(w.values, w.extra, x), w.dense @ x)


def test_values_have_a_gradient():
    w, x, cotangent = sparse(6, 24, dtype=np.float32), numbers(24, 5, dtype=np.float32), numbers(6, 5, dtype=np.float32)
    of_values, of_x = gradients(on_the_left, [w.values, w.extra, x], [cotangent])
    assert_close(of_values, (cotangent @ x.T)[w.dense != 0].reshape(6, 12))
    assert_close(of_x, w.dense.T @ cotangent)


TARGETS = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")
KINDS = [(arch, dtype) for arch in TARGETS for dtype in DTYPES if arch != "sm_80" or dtype not in FLOAT8]


@pytest.mark.parametrize("arch, dtype", sampled(KINDS, [("sm_90a", "f16")]))
def test_each_dtype_on_each_target(arch, dtype, binaries):
    w, x = sparse(70, 224, dtype=DTYPES[dtype]), numbers(40, 224, dtype=DTYPES[dtype])
    got = simulated(on_the_right, w.values, w.extra, x, arch=arch, binaries=binaries)
    assert_close(got, x.astype(np.float64) @ w.dense.T, 2e-3 if dtype in FLOAT8 else 1e-5)


SHAPES = [(arch, k) for arch in ("sm_80", "sm_90a", "sm_100") for k in (4, 100, 384)]


@pytest.mark.parametrize("arch, depth", sampled(SHAPES, [("sm_80", 100)]))
def test_ragged_sizes_with_the_dense_operand_stored_by_rows(arch, depth, binaries):
    w, x = sparse(37, depth), numbers(depth, 24)
    assert_close(simulated(on_the_left, w.values, w.extra, x, arch=arch, binaries=binaries), w.dense @ x)


def with_epilogue(values, positions, x):
    return tk.relu(x @ tk.expand_sparse(values, positions).T * 0.5 + x[:, :1])


def from_a_chain(values, positions, x):
    return tk.relu(x @ x.T).astype(x.dtype) @ tk.expand_sparse(values, positions)[:, : len(x)].T


def by_experts(values, positions, x, chosen):
    out = tk.empty((len(chosen), values.shape[1], len(x)), tk.float32)
    for i, m, n in tk.grid(len(chosen), tk.tiles(values.shape[1]), tk.tiles(len(x))):
        expert = chosen[i]
        out[i, m, n] = tk.expand_sparse(values[expert, m], positions[expert, m]) @ x[n].T
    return out


W, BATCH, WIDE = sparse(72, 320), sparse(3, 40, 320), sparse(72, 320, dtype=np.float32)
X, XS, CHOSEN = numbers(48, 320), numbers(3, 48, 320), np.int32([2, -3])
HALF, DOUBLE = WIDE.dense.astype(np.float16).astype(np.float64), X.astype(np.float64)
# Each with its arguments, its result and its launches.
PROGRAMS = {
    "tiles": (in_tiles, (*W[:2], X.T), W.dense @ X.T, 1),
    "tiles of a shorter sum": (in_tiles, (*W[:2], X.T[:200]), W.dense[:, :200] @ X.T[:200], 1),
    "rows": (by_rows, (*W[:2], X.T), W.dense @ X.T, 1),
    "epilogue": (with_epilogue, (*W[:2], X), np.maximum(X @ W.dense.T * 0.5 + X[:, :1], 0), 1),
    "vector": (on_the_left, (*W[:2], X[0]), W.dense @ X[0], 1),
    "batch": (on_the_right, (*BATCH[:2], XS), XS @ BATCH.dense.swapaxes(1, 2), 1),
    "shared weights": (on_the_right, (*W[:2], XS), XS @ W.dense.T, 1),
    "einsum": (lambda v, p, x: tk.einsum("bsk,nk->bsn", x, tk.expand_sparse(v, p)), (*W[:2], XS), XS @ W.dense.T, 1),
    "experts": (by_experts, (*BATCH[:2], X, CHOSEN), BATCH.dense[CHOSEN] @ X.T, 1),
    "gathered experts": (
        lambda v, p, x, chosen: tk.expand_sparse(v, p)[chosen] @ x.T,
        (*BATCH[:2], X, CHOSEN),
        BATCH.dense[CHOSEN] @ X.T,
        None,
    ),
    "slices": (
        lambda v, p, x: tk.expand_sparse(v[8:, 32:], p[8:, 8:]) @ x[:, 64:].T,
        (*W[:2], X),
        W.dense[8:, 64:] @ X[:, 64:].T,
        1,
    ),
    "other rows' positions": (
        lambda v, p, x: tk.expand_sparse(v[:-1], p[1:]) @ x.T,
        (W.values, np.roll(W.extra, 1, axis=0), X),
        W.dense[:-1] @ X.T,
        None,
    ),
    "by columns": (on_the_right, (*map(np.asfortranarray, W[:2]), X), X @ W.dense.T, 1),
    "widened": (
        lambda v, p, x: tk.expand_sparse(v, p).astype(tk.float32) @ x.astype(tk.float32).T,
        (*W[:2], X),
        W.dense @ X.T,
        1,
    ),
    "narrowed": (lambda v, p, x: tk.expand_sparse(v, p).astype(x.dtype) @ x.T, (*WIDE[:2], X), HALF @ X.T, 2),
    "computed": (lambda v, p, x: tk.expand_sparse(v * 2, p) @ (x * 2).T, (*W[:2], X), 4 * W.dense @ X.T, 2),
    "pruned here": (lambda w, x: x @ tk.expand_sparse(*prune(w)).T, (W.dense.astype(X.dtype), X), X @ W.dense.T, None),
    "chain": (
        from_a_chain,
        (*W[:2], np.sign(X)),
        np.maximum(np.sign(DOUBLE) @ np.sign(DOUBLE).T, 0) @ W.dense[:, :48].T,
        None,
    ),
}


@pytest.mark.parametrize("name", sampled(list(PROGRAMS), ["tiles", "batch", "narrowed"]))
def test_each_way_of_writing_it_gets_sparse_mmas(name):
    program, arguments, expected, launches = PROGRAMS[name]
    got = lowered(program, *arguments, arch="sm_90a")
    assert_close(got.result, expected)
    assert got.extras[-1] == 1 and launches in (None, got.launches)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100"])
@pytest.mark.parametrize("name", ["tiles of a shorter sum", "vector", "experts", "by columns", "chain"])
def test_those_ways_on_the_simulator(name, arch, binaries):
    program, arguments, expected, _ = PROGRAMS[name]
    assert_close(simulated(program, *arguments, arch=arch, binaries=binaries), expected)


DENSE = {  # which no sparse instruction can do
    "summed along the rows": (lambda v, p, x: x[:, :72] @ tk.expand_sparse(v, p), X[:, :72] @ W.dense, None),
    "off the fours": (lambda v, p, x: tk.expand_sparse(v, p)[:, 2:] @ x[:, 2:].T, W.dense[:, 2:] @ X[:, 2:].T, None),
    "pinned tile": (on_the_right, X @ W.dense.T, {"tiles": {"k": 20}}),
}


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("name", sampled(list(DENSE), ["off the fours"]))
def test_any_other_matmul_is_dense_and_right(name):
    program, expected, schedule = DENSE[name]
    got = lowered(program, *W[:2], X, arch="sm_90a", schedule=schedule)
    assert_close(got.result, expected)
    assert not any(got.extras)
