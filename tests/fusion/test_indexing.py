"""Gathers, scatters, packed loads and joins are index maps: they store nothing, and are windows where they can be."""

import ml_dtypes
import numpy as np
import pytest
from fusion.tools import kernel_from, normal, planned

import tkdsl as tk
from tkdsl.lowering.chip import HOPPER

NUMBERS = np.random.default_rng(0)
X, W, PICKS = normal(40, 96), normal(96, 24), NUMBERS.integers(0, 40, 50)
BYTES, SCALES = NUMBERS.integers(0, 256, (24, 48), np.uint8), normal(24, 3)


def plan_of(lines, **options):
    program = kernel_from("def program(x, w, picks):\n" + "".join(f"    {line}\n" for line in lines.split("; ")))
    return planned(program, X, W, PICKS, **options)


@pytest.mark.parametrize(
    ("lines", "gathers", "dots"),
    [
        ("return tk.logsumexp(x[picks] @ w, 1)", True, 1),
        ("return (x @ w)[picks[:9]]", True, 1),
        ("return tk.tanh(x)[:, ::-3] * 2", True, 0),
        ("return x.reshape(len(x), -1, 2)[..., 1] @ w[::2]", True, 1),
        ("return tk.stack([-x[:, 1::2], x[:, ::2]], -1).reshape(x.shape) @ w", True, 1),
        ("return x.reshape(len(x) // 2, 2, -1, 2).max((1, 3))", True, 0),
        ("return tk.exp(x[2:9])[picks % 7, picks]", True, 0),
        ("return tk.padded(x * 2, 7)[picks - 5, 3]", True, 0),
        ("return x[tk.arange(30) + picks[0] % 9] @ w", False, 1),
        ("return x[picks[3], tk.arange(90) + 2]", False, 0),
        ("return tk.concatenate([-x[:, 48:], x[:, :48]], 1)", False, 0),
    ],
)
def test_is_one_launch_that_stores_nothing(lines, gathers, dots):
    fused = plan_of(lines)
    assert (fused.launches, fused.stored, bool(fused.ops("gather")), len(fused.ops("dot"))) == (1, [], gathers, dots)


def test_a_label_is_picked_from_logits_that_are_never_stored():
    fused = plan_of("logits = x @ w; return tk.logsumexp(logits, 1) - logits[tk.arange(len(x)), picks[: len(x)] % 24]")
    assert (fused.launches, fused.stored) == (1, [])


def test_a_product_that_is_picked_from_many_times_is_stored():
    assert "storing it cuts a predicted" in plan_of("return (x[:5] @ w)[picks % 5]").stored[0].reason


def test_each_part_of_a_stored_concatenation_is_computed_once():
    fused = plan_of("return tk.concatenate([x @ w, tk.tanh(x) @ w], 1)")
    assert (fused.launches, fused.ops("where"), len(fused.ops("dot"))) == (1, [], 2)


def test_pages_are_loaded_as_windows():
    def program(q, keys, values, table):
        k, v = (pages[table].reshape(len(q), -1, q.shape[-1]) for pages in (keys, values))
        return tk.softmax(q @ k.mT) @ v

    fused = planned(program, normal(2, 5, 8), normal(40, 20, 8), normal(40, 20, 8, seed=1), PICKS[:6].reshape(2, 3))
    assert (fused.launches, fused.stored, fused.ops("gather"), len(fused.ops("dot"))) == (1, [], [], 2)


def test_in_a_grid_indices_that_count_up_are_a_window():
    def program(x, picks):
        out = tk.zeros_like(x)
        for m in tk.grid(tk.tiles(len(x) - 1)):
            out[m.index] = x[m.index + 1] + x[picks[0]]
        return out

    fused = planned(program, X, PICKS, chip=HOPPER)
    assert fused.ops("gather") == fused.ops("scatter") == []


def test_in_a_grid_a_gather_keeps_what_it_read():
    def program(x, picks):
        for row in tk.grid(len(x)):
            before = x[row, picks]
            x[row] = 0
            x[row, :25] = before[::2] + before.reshape(2, 25).sum(0)

    for fused in (planned(program, X, PICKS), planned(program, X, PICKS, chip=HOPPER)):
        assert fused.launches == 1


@pytest.mark.parametrize(
    "lines",
    [
        "out = tk.zeros(40, tk.int32); tk.atomic_add(out[picks], 1); return out, out.max()",
        "out = tk.zeros((7, 24)); tk.atomic_add(out[picks[:40] % 7], x @ w); return out",
        "out = tk.zeros(()); tk.atomic_add(out[...], x.sum()); tk.atomic_max(out[...], x[0, 0]); return out",
        "before = x * 2; tk.atomic_add(x[picks], x[picks[::-1]]); x[0] = 1; return before + x",
        "order = tk.arange(40) * 7 % 40; x[order] = x; w[::-1] = w; return x[order]",
        "tk.atomic_min(picks[picks], picks[::-1]); return picks + 1",
    ],
)
def test_scatters_keep_their_order_among_reads_and_writes(lines):
    assert plan_of(lines).ops("scatter")


@pytest.mark.parametrize(
    "weights",
    [
        "(codes.reshape(len(packed), -1, 32) * scales[..., None]).reshape(len(packed), -1)",
        "codes * tk.repeat(scales, 32, 1)",
    ],
)
def test_group_scales_leave_the_weights_packed_and_the_product_whole(weights):
    codes = "codes = tk.unpack(packed, tk.int4).astype(x.dtype)"
    program = kernel_from(f"def program(x, packed, scales):\n    {codes}\n    return x @ ({weights}).T\n")
    fused = planned(program, X[:1].astype(np.float16), BYTES, SCALES.astype(np.float16))
    (load,) = (op for op in fused.ops("load") if op.operands[0].dtype is tk.uint8)
    (dot,) = fused.ops("dot")
    assert (fused.launches, fused.ops("gather"), load["bits"], dot.operands[0].dtype) == (1, [], 4, tk.float16)


@pytest.mark.parametrize("dtype", ["int3", "uint4", "int6"])
def test_packed_fields_can_be_gathered(dtype):
    program = kernel_from(f"def program(w, picks):\n    return tk.unpack(w, tk.{dtype}).astype(tk.int32)[::2, picks]\n")
    assert planned(program, BYTES, PICKS).launches == 1


@pytest.mark.parametrize(
    ("left", "right", "precision"),
    [
        (np.int8, np.int8, None),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, None),
        (np.float32, np.float32, "tf32"),
    ],
)
def test_products_keep_their_operands_and_precision(left, right, precision):
    arguments = (X * 4).astype(left), (W * 4).astype(right)
    (dot,) = planned(lambda x, w: tk.matmul(x, w, precision=precision).max(1), *arguments).ops("dot")
    assert ([x.dtype for x in dot.operands], dot.attributes.get("precision")) == ([left, right], precision)


LEVELS = np.linspace(-1, 1, 16) ** 3


def test_a_constant_table_is_worked_out_once_in_the_dtype_that_is_wanted():
    fused = planned(lambda x, w: x @ LEVELS[tk.unpack(w, tk.uint4)].astype(x.dtype).T, X, BYTES)
    (take,) = fused.ops("take")
    assert (take["limits"], take.result.dtype, max(op.result.rank for op in fused.ops("where"))) == (
        (16,),
        tk.float32,
        1,
    )


def test_rotated_keys_are_stored_rather_than_made_again_for_each_tile_of_queries():
    def program(q, k, cos, sin):
        keys = k * cos + tk.concatenate([-k[:, 4:], k[:, :4]], 1) * sin
        return tk.softmax(q @ keys.T) @ k

    others = [normal(100, 8, seed=seed) for seed in range(3)]
    assert [note.name for note in planned(program, normal(400, 8), *others).stored] == ["`keys`"]
    assert planned(program, normal(2, 8), *others).stored == []


def test_a_grouped_product_for_one_row_is_split_by_groups():
    def program(x, w, scales):
        return x @ (w * tk.repeat(scales, 128, 1)).T

    fused = planned(program, normal(1, 1280), normal(40, 1280), normal(40, 10), chip=HOPPER)
    assert [(op.axes[0].range.stop == 128, "chunked" in op.attributes) for op in fused.ops("for")] == [
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize("distance", ["i - j + 39", "tk.clip(i - j, -8, 7) + 8"])
def test_a_table_of_relative_positions_leaves_products_as_matrices(distance):
    lines = [
        "i, j = tk.arange(len(x))[:, None], tk.arange(len(x))",
        f"return tk.softmax(x @ x.T + bias[{distance}]) @ x",
    ]
    fused = planned(kernel_from(f"def program(x, bias):\n    {'; '.join(lines)}\n"), normal(40, 8), normal(79))
    assert [1 in dot.result.shape for dot in fused.ops("dot")] == [False, False]


def test_a_table_whose_entries_are_all_one_value():
    def program(x, ids):
        return (tk.broadcast_to(tk.astype(2.0, tk.float32), (5,))[ids] * x).sum()

    x, ids = normal(12), np.arange(12) % 5
    np.testing.assert_allclose(tk.kernel(program)(x, ids), 2 * x.sum(), rtol=1e-5)
