"""What shares a launch, what is stored, what is skipped or split, and what that costs to work out."""

import cProfile
import json
import pstats
from unittest import mock

import attention
import linear_cross_entropy
import numpy as np
import pytest
from fusion import math_kernels as m
from fusion.tools import SPLITTING, Fused, assert_agree, blank, kernel_from, normal, planned, scratch_of
from support import thorough

import tkdsl as tk
from tkdsl.backends.interpreter import backend
from tkdsl.backends.interpreter.arrays import ArrayInterpreter
from tkdsl.cli import main
from tkdsl.lowering.chip import HOPPER, Chip
from tkdsl.lowering.fusion.sizing import byte_count
from tkdsl.lowering.prepare import prepare
from tkdsl.runtime.signature import parse_signature

X, W = normal(40, 90), normal(90, 90) / 8


class Planned(BaseException):
    """Ends a call once its plan has been measured."""


def test_results_that_share_inputs_share_a_launch():
    fused = planned(lambda x, a, b: (x @ a, tk.tanh(x @ b)), X, W, W.T.copy(), chip=HOPPER)
    assert (fused.launches, len(fused.ops("for")), len(fused.ops("load"))) == (1, 1, 3)


def test_attention_and_its_log_sum_exp_share_a_sweep():
    fused = planned(
        lambda q, k, v: (m.attention(q, k, v), tk.logsumexp(m.scores_of(q, k), -1)), *[normal(2, 50, 8)] * 3
    )
    assert (fused.launches, len(fused.ops("dot"))) == (1, 2)


def test_splitting_and_merging_heads_copies_nothing():
    def heads(x):
        return x.reshape(x.shape[0], x.shape[1], 4, -1).transpose(0, 2, 1, 3)

    def program(x):
        weights = tk.softmax(tk.einsum("bhid,bhjd->bhij", heads(x), heads(x)))
        return (weights @ heads(x)).transpose(0, 2, 1, 3).reshape(x.shape)

    fused = planned(program, normal(2, 40, 32) / 2)
    assert (fused.launches, fused.stored, {dot.result.rank for dot in fused.ops("dot")}) == (1, [], {2})


def test_regrouping_channels_copies_nothing():
    fused = planned(lambda x: m.layer_norm(x.reshape(x.shape[0], 4, -1)).reshape(x.shape), normal(2, 8, 6, 7))
    assert (fused.launches, fused.passes, fused.stored) == (1, 1, [])


def test_a_narrow_hidden_layer_stays_on_chip_and_a_wide_one_is_stored_after_its_epilogue():
    def mlp(x, a, b):
        hidden = tk.gelu(x @ a).astype(tk.float16)
        return hidden @ b

    half = W.astype(np.float16)
    assert planned(mlp, X[:, :16], W[:16], half[:, :16], tolerance=1e-3).launches == 1
    wide = planned(mlp, X, W, half, tolerance=1e-3)
    assert (wide.launches, [(note.name, note.nbytes) for note in wide.stored]) == (2, [("`hidden`", 40 * 90 * 2)])


def test_an_update_in_place_is_one_launch():
    def program(weights, momentum, gradient):
        momentum[...] = 0.9 * momentum + gradient
        weights -= 0.1 * momentum

    fused = planned(program, X, X * 2, X * 3)
    assert (fused.launches, fused.stored) == (1, [])


def test_overwriting_what_other_tiles_read_goes_through_scratch_memory():
    def program(x):
        before = x.sum(0)
        x[...] = x.T
        x[1:] = x[:-1]
        return before

    assert any("overwrites" in note.reason for note in planned(program, W).stored)


def test_loops_and_branches_outside_grids():
    def program(x, w, steps, count):
        total = 0.0
        for _ in range(steps):
            x = tk.tanh(x @ w)
            total += x.mean()
        x = x * 2 if total > 0 else x - x.max()
        for i in range(count[0]):
            total += w[i, i]
        for rows in tk.tiles(w.shape[0]):
            total += w[rows].sum()
        return x, total, w[x.argmax() % 7], x[: count[0]].sum(0)

    for sign in (1, -1):
        planned(program, X * sign, W, 2, np.array([5]))


def test_a_grid_between_whole_array_statements():
    def program(x, w):
        scale, out = abs(w).max(0), tk.zeros_like(x)
        for rows, columns in tk.grid(tk.tiles(x.shape[0] - 1), tk.tiles(x.shape[1])):
            out[rows, columns] = (x / scale)[rows, columns]
        return tk.softmax(out)

    assert [note.name for note in planned(program, X, W).stored] == ["`scale`"]


def normalise_rows(x):
    out, spread = tk.empty_like(x), tk.empty(x.shape[0])
    for rows in tk.grid(tk.tiles(x.shape[0])):
        out[rows, :] = m.layer_norm(x[rows, :])
        spread[rows] = x[rows, :].std(1)
    return out, spread


def test_a_long_row_in_a_grid_is_rolled():
    fused = planned(normalise_rows, X)
    assert (fused.launches, fused.passes, [sweep.writes for sweep in fused.notes[0].sweeps]) == (1, 1, [False, True])


def test_a_million_columns():
    x = normal(2, 1_000_000)
    wide = x.astype(np.float64)
    assert_agree(tk.kernel(normalise_rows).on("cpu")(x), (m.reference(m.layer_norm)(wide), wide.std(1)))


def test_an_axis_that_a_signature_leaves_open_is_rolled():
    (note,) = tk.kernel(normalise_rows).compile("f32[M, N]").report.to_dict()["notes"]
    assert [sweep["length"] for sweep in note["sweeps"]] == ["N", "N"]


def test_parts_of_a_carried_tile_and_a_carried_row_that_is_too_long():
    def program(x, w):
        out = tk.empty((x.shape[0], w.shape[1]))
        for rows in tk.grid(tk.tiles(x.shape[0])):
            acc = tk.zeros((rows, w.shape[1]))
            for k in tk.tiles(x.shape[1]):
                acc += x[rows, k] @ w[k, :]
            out[rows, :] = tk.concatenate([-acc[:, 8:], acc[:, :8]], 1)
        return out

    fused = planned(program, X, W[:, :16])
    assert (fused.launches, fused.stored, len(fused.ops("take"))) == (1, [], 2)
    fused = planned(program, X, W)
    assert (fused.launches, fused.stored[0].name) == (1, "`acc`") and "a loop carries it" in fused.stored[0].reason


def products_run(program, *arguments):
    ran = []

    def count(interpreter, op):
        ran.append(op)
        interpreter.values[op.result] = np.zeros(op.result.shape, np.float32)

    with mock.patch.object(ArrayInterpreter, "do_dot", count, create=True):
        Fused(Chip(workers=1, longest_row=1024, longest_matmul_axis=16), step=64)(program, *arguments)
    return len(ran)


def padded(q, k, v, lengths):
    return m.attend(m.scores_of(q, k) + tk.where(tk.arange(k.shape[1]) < lengths[:, None, None], 0, -tk.inf), v)


def softly_masked(q, k, v):
    return m.attend(tk.where(m.age(q, k) >= 0, m.scores_of(q, k), -1e9), v)


@pytest.mark.parametrize(
    ("program", "tiles"),
    [
        (m.attention, 64),
        (m.causal, 36),
        (m.window, 22),
        (lambda q, k, v: tk.triu(q @ k.mT) @ v, 36),
        (lambda q, k, v: padded(q, k, v, (abs(q[:, 0, 0]) * 0 + 100).astype(tk.int32)), 16),
        (lambda q, k, v: m.attend(tk.where(m.age(q, k) < 0, -tk.inf, q @ k.mT) / q.shape[-1] ** 0.5, v), 36),
        (softly_masked, 64),
    ],
    ids=["full", "causal", "window", "triangle", "lengths", "scaled", "finite"],
)
@pytest.mark.sampled(3)
def test_affine_masks_shrink_the_loop(program, tiles):
    assert products_run(program, *[normal(1, 512, 8)] * 3) == 2 * tiles
    planned(program, *[normal(1, 150, 8)] * 3)


@pytest.mark.parametrize(
    ("program", "shapes"),
    [(lambda x: x.sum(), [(20_000,)]), (lambda x: x.var(), [(300, 70)]), (lambda a, b: a @ b, [(8, 1500), (1500, 8)])],
    ids=["sum", "variance", "split-k"],
)
def test_a_small_grid_splits_its_sweep_and_stays_deterministic(program, shapes):
    arguments = [normal(*shape) + 1 for shape in shapes]
    assert planned(program, *arguments, chip=SPLITTING).launches == 2
    kernel = tk.kernel(program).on("cpu")
    assert len({kernel(*arguments).tobytes() for _ in range(5)}) == 1


def test_explain_tells_the_recurrence_against_the_source(capsys):
    assert not main(["explain", attention.__file__, "-D", "causal=True"])
    text = capsys.readouterr().out
    for part in ("1 launch, 1 pass", "attention.py:10  scores = q @", "total * exp(top - top')", "`visible`", "saves"):
        assert part in text
    assert not main(["explain", attention.__file__, "-D", "causal=True", "--json"])
    (note,) = json.loads(capsys.readouterr().out)["notes"]
    assert note["bytes_saved"] > 4 * 32 * 4096**2 * 4


def test_a_hundred_lengths_need_few_variants():
    fused = Fused(step=4096)
    with mock.patch.object(ArrayInterpreter, "results", lambda self: [self.call.allocate((), tk.float32)]):
        for length in np.geomspace(1, 40_000, 100).astype(int) + np.arange(100):
            fused(m.causal, *[np.empty((2, length, 16), np.float16)] * 3)
    assert len(fused.functions) <= 12


@pytest.mark.parametrize("line", ["x = tk.tanh(x * w + x.T) - w", thorough("x = tk.softmax(x * w) + x")])
def test_planning_grows_linearly(line):
    def counted(function, assumptions, chip):
        with cProfile.Profile() as profile:
            prepare(function, assumptions, chip)
        raise Planned(pstats.Stats(profile).total_calls)

    def calls(lines):
        kernel = kernel_from("def program(x, w):\n" + f"    {line}\n" * lines + "    return x\n")
        with mock.patch.object(backend, "prepare", counted), pytest.raises(Planned) as outcome:
            kernel.on("interpreter", stage="tile")(W, W)
        return outcome.value.args[0]

    assert calls(120) < 3.5 * calls(40)


@pytest.mark.parametrize(
    ("example", "signature"),
    [
        (attention.attention, "f16[1, 1, 32768, 64], f16[1, 1, 32768, 64], f16[1, 1, 32768, 64]"),
        (linear_cross_entropy.linear_cross_entropy, "f32[8192, 256], f32[128000, 256], i64[8192]"),
    ],
    ids=["attention", "cross-entropy"],
)
@pytest.mark.parametrize("chip", [HOPPER, Chip(64, 32768, 512)], ids=["gpu", "cpu"])
def test_long_sequences_and_large_vocabularies_need_little_memory(example, signature, chip):
    def measured(function, assumptions, _):
        scratch = scratch_of(prepare(function, assumptions, chip))
        raise Planned(sum(assumptions.peek(byte_count(memory)) for memory in scratch))

    entries = parse_signature(signature).entries
    arguments = [blank(*entry.shape, dtype=entry.dtype) for entry in entries]
    with mock.patch.object(backend, "prepare", measured), pytest.raises(Planned) as outcome:
        tk.kernel(example, strict=True).on("interpreter", stage="tile")(*arguments)
    assert outcome.value.args[0] < 4 << 20
