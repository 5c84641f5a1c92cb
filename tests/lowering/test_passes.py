"""What the shared passes and the GPU passes leave in the IR. None of this needs NVRTC."""

import attention_tiled
import matmul
import numpy as np
import pytest

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.backends.interpreter import backend
from tkdsl.ir.layouts import Digit, Layout
from tkdsl.ir.ops.scheduled import programs_of
from tkdsl.ir.parse import from_text
from tkdsl.ir.verify import verify
from tkdsl.lowering.gpu import passes


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)


def consumer_loops(kernel, **options):
    function = from_text(kernel.compile(**options).ir)
    _, consumer = programs_of(function.grids()[0])[-1]
    return [[op.name for op in loop.body.walk()] for loop in consumer.walk() if loop.name == "for"]


def test_a_matmul_of_loads_needs_no_mask_and_stays_in_flight():
    (loop,) = consumer_loops(matmul.matmul)
    assert "mask" not in loop and "barrier" not in loop
    assert "mma_wait(pending=1)" in matmul.matmul.compile().ir


@pytest.mark.parametrize("causal", [False, True])
def test_interior_tiles_run_without_masks_and_weights_stay_in_registers(causal):
    interior, edge = consumer_loops(attention_tiled.attention_tiled, constants={"causal": causal})
    assert not {"mask", "iota", "store_shared", "barrier"} & set(interior)
    assert "mask" in edge and ("iota" in edge) == causal


@tk.kernel(example="f16[N, 64]")
def banded_sums(x, *, width=500):
    out = tk.empty(x.shape[0])
    for m in tk.grid(tk.tiles(x.shape[0], size=64)):
        total = tk.zeros(m)
        for n in tk.tiles(x.shape[0], size=64):
            outside = (n.index > m.index[:, None]) | (2 * n.index < 2 * (m.index[:, None] - width))
            total += tk.where(outside, 0, x[m, :] @ x[n, :].T).sum(1)
        out[m] = total
    return out


@pytest.mark.parametrize("length", [1, 64, 130, 700])
@pytest.mark.sampled(2)
def test_a_band_has_an_edge_on_either_side(length):
    assert ["where" in loop for loop in consumer_loops(banded_sums, schedule={"split": 1})] == [True, False, True]
    counts = banded_sums.on("interpreter", stage="scheduled")(np.full((length, 64), 0.125, np.float16), width=200)
    np.testing.assert_array_equal(counts, np.minimum(np.arange(length), 200) + 1)


def test_indices_are_narrowed_only_with_proof():
    assert "Tensor(i64" not in banded_sums.compile(signature="f16[4096, 64]").ir
    assert "Tensor(i64" in banded_sums.compile().ir  # twice a size of 2^30 does not fit


def test_poisoned_padding_shows_a_missing_mask(monkeypatch):
    def disable_masks(grid):
        for op in grid.walk():
            if op.name == "mask":
                op.attributes["extent"] = op.result.shape[op["axis"]]

    monkeypatch.setattr(backend, "AFTER_TILING", [disable_masks])
    x = np.ones((5, 5), np.float32)
    assert np.isnan(tk.kernel(matmul.matmul).on("interpreter", stage="tile")(x, x)).all()


def run_scheduled(kernel, *shape, **options):
    x = np.ones(shape, np.float16)
    return tk.kernel(kernel).on("interpreter", stage="scheduled", **options)(*[x] * (3 if len(shape) == 4 else 2))


@pytest.mark.parametrize(
    ("skipped", "error", "message"),
    [("insert_waits", tk.RaceError, "before its wait"), ("insert_releases", tk.DeadlockError, "producer at `send`")],
)
def test_the_scheduled_interpreter_catches_a_missing_pass(monkeypatch, skipped, error, message):
    monkeypatch.setattr(passes, "GRID_PASSES", [p for p in passes.GRID_PASSES if p.__name__ != skipped])
    with pytest.raises(error, match=message):
        run_scheduled(matmul.matmul, 512, 512, schedule={"overlap": False, "depth": 2})


def two_computed_operands(a, b):
    out = tk.empty((len(a), len(b)))
    for m, n in tk.grid(tk.tiles(len(a), size=64), tk.tiles(len(b), size=64)):
        out[m, n] = tk.exp(a[m]) @ tk.exp(b[n]).T
    return out


def test_the_scheduled_interpreter_catches_overlapping_shared_tiles(monkeypatch):
    def store_at_one_offset(grid):
        for op in grid.walk():
            if op.name == "store_shared":
                op.attributes["offset"] = 0

    monkeypatch.setattr(passes, "GRID_PASSES", [*passes.GRID_PASSES, store_at_one_offset])
    with pytest.raises(tk.RaceError, match="overwritten"):
        run_scheduled(two_computed_operands, 64, 64, schedule={"products": ["columns"], "warps": 8})


def test_the_verifier_refuses_an_operand_in_the_wrong_layout():
    function = from_text(attention_tiled.attention_tiled.compile().ir)
    value = next(
        op.result
        for op in function.body.walk()
        if op.name == "exp2" and op.result.rank == 2 and 1 not in op.result.shape
    )
    value.type = type(value.type)(
        value.dtype, value.shape, Layout.of([Digit(0, 64, 2)], [Digit(0, 2, 1), Digit(1, 128, 1)])
    )
    with pytest.raises(tk.CompileError, match="`exp2` has an operand in the wrong layout"):
        verify(function)


@tk.kernel(example="f32[M, N]")
def needs_no_input(x):
    filled, counted = tk.zeros(x.shape), tk.empty(x.shape[0])
    for m in tk.grid(tk.tiles(x.shape[0])):
        filled[m, 0], total = 1, 0.0
        for n in tk.tiles(x.shape[1]):
            total += (m.index[:, None] * n.index).sum(1)
        counted[m] = total
    return filled, counted


def test_tiles_made_from_nothing_still_count_against_the_registers():
    function = from_text(needs_no_input.compile().ir)
    layouts = [getattr(value.type, "layout", None) for op in function.body.walk() for value in op.results]
    assert max(layout.register_count for layout in layouts if isinstance(layout, Layout)) <= 64


@tk.kernel
def matmul_into(a, b, out):
    out[...] = a @ b


@pytest.mark.parametrize(("columns", "staged"), [("104", True), ("100", False), ("N", False)])
def test_tma_stores_only_rows_that_end_on_a_whole_chunk(columns, staged):
    built = matmul_into.compile(
        f"f16[M, K], f16[K, {columns}], f16[M, {columns}]", schedule={"staging": 1, "products": ["rows"]}
    )
    assert ("tma_store" in built.ir) == staged


@tk.kernel(example="f32[M, 64], f32")
def scaled_sums(x, factor):
    return x.sum(1) * factor


def test_lanes_meet_before_a_factor_that_may_be_infinite():
    names = [op.name for op in from_text(scaled_sums.compile().ir).body.walk()]
    assert names.index("across_lanes") < names.index("mul")


def test_a_bitcast_sees_all_64_bits_of_an_index():
    kernel = tk.kernel(lambda x: x + tk.bitcast(tk.arange(20) - 3, tk.uint64))
    np.testing.assert_array_equal(kernel.on("cpu")(np.zeros(20, np.uint64)), (np.arange(20) - 3).view(np.uint64))


def test_a_load_of_single_bits_is_not_taken_for_a_padded_load():
    kernel = tk.kernel(lambda x: (tk.unpack(x, tk.uint1)[:8].astype(tk.uint8), tk.padded(x)[:8]))
    x = np.arange(5, 45, dtype=np.uint8)
    got = kernel.on("interpreter", stage="tile")(x)
    np.testing.assert_array_equal(got, [np.unpackbits(x[:1], bitorder="little"), x[:8]])


def test_padding_stays_out_of_exponentials_that_are_not_about_their_maximum():
    kernel = tk.kernel(lambda x, y: (x.max(1), tk.exp(x - y[:, None]).sum(1)))
    _, sums = kernel.on("interpreter", stage="tile")(np.ones((2, 21), np.float32), np.float32([-np.inf, 1]))
    np.testing.assert_array_equal(sums, [np.inf, 21])


@tk.kernel(example="f16[N, 64], f16[N, 64]")
def running_softmax(q, k, *, factor_first=False):
    out = tk.empty(q.shape)
    for m in tk.grid(tk.tiles(len(q))):
        top, acc = tk.full((m, 1), -tk.inf), tk.zeros((m, 64))
        for n in tk.tiles(len(k)):
            scores = q[m, :] @ k[n, :].T
            new_top = tk.maximum(top, scores.max(axis=1, keepdims=True))
            shrink, update = tk.exp(top - new_top), tk.exp(scores - new_top).astype(k.dtype) @ k[n, :]
            top, acc = new_top, shrink * acc + update if factor_first else acc * shrink + update
        out[m, :] = acc
    return out


def test_both_spellings_of_a_rescaling_give_the_same_ir():
    schedule = {"lazy_rescale": True, "products": ["rows", "rows"]}
    usual, swapped = (
        running_softmax.compile(constants={"factor_first": x}, schedule=schedule).ir for x in (False, True)
    )
    assert "rescale(" in usual and swapped == usual
