"""One small program for each kind of cliff that `benchmarks/cliffs.py` has found. Plans are priced, and not lowered."""

from dataclasses import replace

import numpy as np
import pytest
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, assert_agree, normal, planned
from support import thorough

import tkdsl as tk
from benchmarks.cliff_hunter.pricing import H100
from benchmarks.gpu_suite.calls import Call
from tkdsl.backends.cuda.prediction import predict_plan
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.runtime.ahead_of_time import parse_call


def plan(program, signature):
    variant, _ = parse_call(tk.kernel(program), Call("", signature).views(), {}, False)
    return predict_plan(variant.function, variant.formals.assumptions, H100)


def causal(q, k, v):
    scores = tk.where(tk.arange(q.shape[-2])[:, None] >= tk.arange(k.shape[-2]), q @ k.mT * 0.125, -tk.inf)
    return tk.softmax(scores).astype(v.dtype) @ v


def banded(q, k, v):
    return tk.where(tk.arange(q.shape[-2])[:, None] + 2 < tk.arange(k.shape[-2]), 0, q @ k.mT) @ v


def test_keys_that_no_query_sees_cost_nothing_though_the_scores_are_stored():
    few, many = (plan(causal, "bf16[500, 16, 1024]" + f", bf16[500, {n}, 1024]" * 2) for n in (64, 5120))
    assert many.seconds < 1.15 * few.seconds


@pytest.mark.thorough
def test_the_reader_of_stored_scores_skips_masked_tiles():
    def dense(q, k, v):
        return tk.softmax(q @ k.mT * 0.125).astype(v.dtype) @ v

    masked, whole = (plan(program, ", ".join(["bf16[16, 4096, 1024]"] * 3)) for program in (causal, dense))
    assert masked.seconds < 0.95 * whole.seconds


@pytest.mark.parametrize(("program", "chip"), [(causal, TINY_CHIP), (causal, ONE_CORE), (banded, ONE_CORE)])
def test_a_matmul_that_is_cut_down_to_its_mask_is_right(program, chip):
    planned(program, normal(2, 5, 40), normal(2, 70, 40, seed=1), normal(2, 70, 40, seed=2), chip=chip)


def test_a_transposed_matmul_is_planned_as_the_plain_one():
    signature = "f32[128, 5120, 8], f32[5120, 8]"
    plain, turned = plan(lambda x, w: x.sum(2) @ w, signature), plan(lambda x, w: (w.mT @ x.sum(2).mT).mT, signature)
    assert turned.seconds == pytest.approx(plain.seconds, rel=0.05)


def test_a_matmul_that_is_turned_is_right():
    a, b = normal(2, 3, 4), normal(4, 5)
    kernel = tk.kernel(lambda a, b: ((b.mT @ a.mT).mT, (a @ b).transpose(2, 0, 1)[..., None] + 1))
    assert_agree(kernel.on("interpreter")(a, b), (a @ b, (a @ b).transpose(2, 0, 1)[..., None] + 1))


def by_log_softmax(x, w, labels):
    return -tk.take_along_axis(tk.log_softmax(x @ w.T), labels[:, None], -1)[:, 0]


def by_logsumexp(x, w, labels):
    logits = x @ w.T
    return tk.logsumexp(logits, -1) - tk.take_along_axis(logits, labels[:, None], -1)[:, 0]


def test_picking_from_a_log_softmax_shifts_only_the_pick():
    signature = "f32[1048576, 16], f32[1024, 16], i32[1048576]"
    assert plan(by_log_softmax, signature).seconds < 1.05 * plan(by_logsumexp, signature).seconds
    arrays = normal(6, 4), normal(9, 4), np.array([0, 8, -1, 3, 3, 5])
    assert_agree(*(tk.kernel(program).on("interpreter")(*arrays) for program in (by_log_softmax, by_logsumexp)))


def test_a_batch_of_tiny_matmuls_is_tiled_along_the_batch():
    (launch,) = plan(lambda a, b: a @ b, "bf16[1048576, 4, 4], bf16[1048576, 4, 4]").launches
    assert launch.blocks < 1048576 / 4 and launch.seconds < 300e-6


def test_tiny_matmuls_are_right_as_products_and_sums():
    eager = replace(HOPPER, workers=1, rates=replace(HOPPER.rates, launch_seconds=1e-9))
    assert not planned(lambda a, b: a @ b.mT, normal(300, 3, 4), normal(300, 1, 4), chip=eager).ops("dot")


@pytest.mark.thorough
def test_a_little_memory_does_not_justify_twice_the_time():
    def nearest(x, w, codes):
        return tk.softmax(abs(((x * x) @ w)[..., None] - codes), 2).max(2).astype(x.dtype)

    signature = "bf16[14336, 64], bf16[64, 5120], bf16[32]"
    total = plan(lambda x, w, codes: tk.softplus(nearest(x, w, codes).astype(tk.float32)).mean(), signature)
    assert total.seconds < 1.2 * plan(nearest, signature).seconds


def test_a_tile_covers_the_longest_axis_of_a_wide_class():
    (launch,) = plan(lambda x, w: w @ x.T, "f16[1048576, 2560], f16[64, 2560]").launches
    assert launch.choice.estimate.dram_bytes < 1.2 * 1048576 * 2560 * 2


def test_a_fused_loss_keeps_its_rows_in_l2_across_its_class():
    (launch,) = plan(by_logsumexp, "bf16[16384, 4096], bf16[128000, 4096], i32[16384]").launches
    assert launch.choice.estimate.dram_bytes < 10 * (16384 + 128000) * 4096 * 2


@pytest.mark.thorough
def test_strips_do_not_store_more_than_they_save():
    def chain(x, a, b, k, v):
        rows = ((x @ a).astype(x.dtype) @ b.T).astype(x.dtype)
        return tk.silu(tk.softmax(rows @ k.T).astype(x.dtype) @ v).mean()

    signature = "bf16[1048576, 128], bf16[128, 512], bf16[128, 512], bf16[512, 128], bf16[512, 128]"
    assert plan(chain, signature).temporary_bytes <= 1048576 * 128 * 4


def gram_of_projections(x, w):
    y = (x @ w.T).astype(x.dtype)
    return y @ y.mT


def test_a_vast_matmul_with_a_batch_of_thin_readers_is_strip_mined():
    prediction = plan(gram_of_projections, "bf16[327680, 4, 512], bf16[32768, 512]")
    assert prediction.seconds < 0.3 and prediction.temporary_bytes < 4 << 30


def test_strips_of_a_batch_are_right():
    small = replace(ONE_CORE, cache_bytes=64, rates=replace(ONE_CORE.rates, launch_seconds=1e-9))
    fused = planned(gram_of_projections, normal(70, 2, 3), normal(90, 3), chip=small)
    assert fused.functions[-1].notes[0].reason == "it is too large to store"


def test_dividing_by_a_power_of_two_costs_a_multiplication():
    divided = plan(lambda x, y: (abs(x[:, None] - y) / 4).max(1), "f32[65536], f32[4096]")
    scaled = plan(lambda x, y: (abs(x[:, None] - y) * 0.25).max(1), "f32[65536], f32[4096]")
    assert divided.seconds == pytest.approx(scaled.seconds)


@pytest.mark.parametrize(("dtype", "divisor"), [(np.float32, -4), (np.float32, 2.0**-140), (np.float16, 2.0**-20)])
def test_dividing_by_a_power_of_two_keeps_every_bit(dtype, divisor):
    x = np.array([0, -0.0, 1, 3 * np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max, np.inf], dtype)
    with np.errstate(over="ignore"):
        assert Fused()(lambda x: x / divisor, x).tobytes() == (x / dtype(divisor)).tobytes()


def test_a_negated_minimum_of_negations_is_a_maximum():
    signature = "f32[16777216], f32[128]"
    negated = plan(lambda x, y: -(-abs(x[:, None] - y)).min(0), signature)
    assert negated.seconds == pytest.approx(plan(lambda x, y: abs(x[:, None] - y).max(0), signature).seconds)
    x, i = normal(3, 5), np.array([-128, 5], np.int8)
    assert_agree(Fused()(lambda x, i: (-(-x).max(0), -(-i).min()), x, i), (x.min(0), np.int8(-128)))


def flat_rows(table, rows):
    return table.reshape(-1)[rows[:, None] * table.shape[1] + tk.arange(table.shape[1])]


def rows_of_a_flat_table(table, rows):
    return table[rows[:, None] * 64 + tk.arange(64)]


def rows_by_flat_positions(table, rows):
    at = tk.arange(len(rows) * table.shape[1])
    return table[rows[at // table.shape[1]], at % table.shape[1]].reshape(len(rows), table.shape[1])


def test_a_flat_index_of_whole_rows_costs_what_the_rows_do():
    signature = "bf16[50257, 4096], i64[8192]"
    assert plan(flat_rows, signature).seconds < 1.15 * plan(lambda table, rows: table[rows], signature).seconds


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sim", marks=pytest.mark.thorough)])
def test_flat_indices_wrap_and_are_checked(backend):
    table, rows, flat = normal(7, 24), np.array([0, -1, 6, -7, 3]), normal(7 * 64 + 5)
    for program in (flat_rows, rows_by_flat_positions):
        assert_agree(tk.kernel(program).on(backend)(table, rows), table[rows])
    assert_agree(tk.kernel(rows_of_a_flat_table).on(backend)(flat, rows), flat[rows[:, None] * 64 + np.arange(64)])
    for row in (7, -8):
        with pytest.raises(tk.BoundsError):
            tk.kernel(flat_rows).on(backend)(table, np.array([0, 1, 2, 3, row]))


def test_an_index_that_wraps_into_range_needs_no_check():
    assert len(plan(lambda w: w[tk.arange(len(w)) - 1], "f32[1048576]").launches) == 1
    shifted = tk.kernel(lambda w: w[tk.arange(len(w)) - 3]).on("interpreter")
    assert_agree(shifted(np.arange(5.0)), np.roll(np.arange(5.0), 3))
    with pytest.raises(tk.BoundsError):
        shifted(np.arange(2.0))


def softmax_of_planes(x):
    weights = tk.exp(x - x.max((1, 2), keepdims=True))
    return weights / weights.sum((1, 2), keepdims=True)


def softmax_of_split_rows(x):
    return softmax_of_planes(x.reshape(len(x), -1, 64)).reshape(x.shape)


@pytest.mark.parametrize(
    ("program", "shape"), [(softmax_of_planes, "[8192, 64, 64]"), (softmax_of_split_rows, "[8192, 4096]")]
)
def test_a_row_of_several_axes_is_held_as_a_flat_one_is(program, shape):
    assert plan(program, f"f32{shape}").seconds < 1.15 * plan(lambda x: tk.softmax(x), "f32[8192, 4096]").seconds


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sim", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("program", "shape"), [(softmax_of_planes, (2, 13, 400)), (softmax_of_split_rows, (2, 13 * 64))]
)
def test_a_row_of_several_axes_is_right(program, shape, backend):
    x = normal(*shape)
    weights = np.exp(x.reshape(2, -1))
    assert_agree(tk.kernel(program).on(backend)(x), (weights / weights.sum(1, keepdims=True)).reshape(shape))


def scaled_groups(x):
    groups = x.reshape(len(x), -1, 128)
    return (groups / (abs(groups).max(-1, keepdims=True) + 1e-6)).reshape(x.shape)


def test_a_reduction_over_scaled_groups_reads_each_once():
    signature = "f32[1024, 16384]"
    assert plan(lambda x: scaled_groups(x).max(), signature).seconds < plan(scaled_groups, signature).seconds
    planned(lambda x: (scaled_groups(x).sum(), tk.logsumexp(scaled_groups(x), -1)), normal(3, 384))


def test_a_trial_does_not_flatter_a_launch_that_holds_a_short_axis():
    def twice(x, a, b):
        return (x @ a).astype(x.dtype) @ b.mT

    signature = "f16[16777216], f16[16777216, 4], f16[256, 4]"
    assert plan(twice, signature).seconds < 1.15 * plan(lambda x, a, b: x @ a, signature).seconds


@pytest.mark.thorough
def test_the_gram_matrix_of_a_thin_product_is_summed_without_being_made():
    def summed(x, w):
        y = (x @ w).astype(x.dtype)
        return (y @ y.mT).sum(1)

    narrow, wide = (plan(summed, f"bf16[4096, 512, 4], bf16[4096, 4, {n}]") for n in (256, 2560))
    assert wide.seconds < 11.5 * narrow.seconds and wide.temporary_bytes < 1 << 30


@pytest.mark.parametrize(
    "program", [lambda x, rows: x[rows].cumsum(0), lambda x, rows: x[::-1].cumsum(0)], ids=["gathered", "reversed"]
)
def test_a_long_scan_is_shared_out_though_its_tiles_are_gathered(program):
    assert plan(program, "f32[262144, 4, 64], i32[262144]").seconds < 1e-3
    planned(program, normal(70, 2, 3), np.arange(70) % 9)


@pytest.mark.parametrize(
    ("program", "signature"),
    [(lambda x: x.var(1), "bf16[{}, 1048576]"), (lambda x, y: abs(x[:, None] - y).max(0), "f32[16777216], f32[{}]")],
    ids=["split", "padded"],
)
@pytest.mark.sampled(1)
def test_a_schedule_without_mmas_suits_the_low_end_of_its_class(program, signature):
    low, top = (plan(program, signature.format(n)).seconds for n in (640, 1024))
    assert low < 0.75 * top


def test_a_loop_that_every_tile_repeats_is_split_before_the_loop_that_needs_it():
    def normalised(x, w):
        return tk.logsumexp(x * tk.rsqrt((x * x).mean(1, keepdims=True)), 0) @ w

    signature = "f32[8, 65536], f32[65536, 768]"
    assert plan(normalised, signature).seconds < 1.3 * plan(lambda x, w: x[0] @ w, signature).seconds


def test_a_long_scan_shares_no_launch_with_stores_that_would_keep_it_on_one_block():
    def scanned(x, y):
        scale = y.sum()
        return (x * scale).cumsum(0), y * scale

    assert plan(scanned, "f32[1048576], f32[16]").seconds < 50e-6


def batch_norm(x):
    return (x - x.mean((0, 2, 3), keepdims=True)) * tk.rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)


def weight_norm(w):
    return w * tk.rsqrt((w * w).sum((1, 2, 3), keepdims=True))


@pytest.mark.parametrize(
    ("program", "signature", "nbytes"),
    [
        (lambda x: (x * x).sum(), "f16[512, 1024, 14, 14]", 206e6),
        (weight_norm, "f32[2048, 2048, 3, 3]", 302e6),
        thorough(batch_norm, "f32[256, 1024, 14, 14]", 617e6),
    ],
)
def test_a_loop_over_small_images_takes_many_rows_at_a_time(program, signature, nbytes):
    assert plan(program, signature).seconds < 3 * nbytes / H100.dram_bytes_per_second


@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
def test_a_loop_over_small_images_is_right(backend):
    x = normal(3, 258, 7, 5) + 100
    wide = x.astype(np.float64)
    want = (wide - wide.mean((0, 2, 3), keepdims=True)) / np.sqrt(wide.var((0, 2, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(tk.kernel(batch_norm).on(backend)(x), want, atol=1e-4)


def test_a_cluster_that_outnumbers_the_sms_is_priced():
    variant, _ = parse_call(tk.kernel(lambda x: x.var()), Call("", "f32[1048576]").views(), {}, False)
    assert predict_plan(variant.function, variant.formals.assumptions, replace(H100, multiprocessors=3)).seconds > 0


def attention(q, k, v):
    return tk.softmax(q @ k.mT * 0.125).astype(v.dtype) @ v


@pytest.mark.thorough
def test_a_call_of_attentions_gradient_stores_no_scores_on_ampere():
    views = Call("", ", ".join(["f16[4, 16, 4096, 128]"] * 3)).views()
    variant, _ = parse_call(tk.kernel(attention), views, {}, True)
    prediction = predict_plan(variant.function, variant.formals.assumptions, find_machine("sm_80"))
    assert prediction.temporary_bytes <= 4 * 16 * 4096 * 128 * 4 * 2


def rotated_gram(x):
    half = x.shape[-1] // 2
    rotated = (tk.concatenate([-x[..., half:], x[..., :half]], -1) + x).astype(x.dtype)
    return (rotated @ rotated.mT).mean(2)


def test_very_short_axes_that_are_held_together_are_not_padded():
    signature = "f16[16777216, 4, 4]"
    assert plan(lambda x: rotated_gram(x).max(), signature).seconds < 1.5 * plan(rotated_gram, signature).seconds


@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
def test_very_short_axes_that_are_held_together_are_right(backend):
    kernel = tk.kernel(lambda x: tk.softmax(x, 2).sum(1).max(1) + x.max(1).sum(1)).on(backend)
    for rows, columns in ((4, 4), (3, 2), (5, 3)):
        x = normal(300, rows, columns)
        weights = np.exp(x) / np.exp(x).sum(2, keepdims=True)
        assert_agree(kernel(x), weights.sum(1).max(1) + x.max(1).sum(1))


def weighted_columns(x, w):
    wide = x.astype(tk.float32)
    return ((tk.log_softmax(wide, 2) + wide) * wide).mT.astype(x.dtype) @ w.mT


def test_a_close_call_does_not_fuse_a_mean_into_a_nest_of_reductions():
    signature = "bf16[768, 4096, 64], bf16[768, 64, 4096]"
    total = plan(lambda x, w: weighted_columns(x, w).mean(), signature)
    assert total.seconds < 1.15 * plan(weighted_columns, signature).seconds


def test_the_scheduler_is_asked_about_cutting_a_mean_from_a_nest_of_reductions():
    signature = "f32[64, 1048576, 4], f32[64, 64, 4], f32[64, 64, 4]"
    total = plan(lambda q, k, v: tk.softplus(causal(q, k, v)).mean(), signature)
    assert total.seconds < 1.3 * plan(causal, signature).seconds


def test_thin_float32_matmuls_are_not_padded_as_for_tensor_cores():
    thin, full = (plan(lambda a, b: a @ b.mT, ", ".join([f"f32[32768, {n}, 1000]"] * 2)) for n in (4, 16))
    assert thin.seconds < 0.6 * full.seconds < 1.2e-3


@pytest.mark.thorough
def test_thin_float32_matmuls_are_right():
    a, b = normal(3, 3, 260), normal(3, 7, 260, seed=1)
    kernel = tk.kernel(lambda a, b: (a @ b.mT, tk.tanh(a @ b.mT).sum())).on("sim")
    assert_agree(kernel(a, b), (a @ b.mT, np.tanh(a @ b.mT).sum()))


def test_visible_tiles_are_not_listed_if_that_takes_longer_than_the_loop():
    def masked(x, keep, w):
        return tk.where(keep > 0, x, 0) @ w

    kept = plan(masked, "bf16[16777216], i32[16777216], bf16[16777216, 4]")
    assert kept.seconds < 2 * plan(lambda x, w: x @ w, "bf16[16777216], bf16[16777216, 4]").seconds
