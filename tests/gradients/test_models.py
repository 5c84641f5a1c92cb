"""The gradients of well-known programs are right, and are fused as one would write them by hand."""

from dataclasses import replace

import numpy as np
import pytest
from fusion import math_kernels as m
from fusion.random_programs import any_program
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, assert_agree, blank, kernel_from, normal, scratch_of, widened
from gradients.derived import Derived, assert_matches_differences, gradients
from hypothesis import given, note
from hypothesis import strategies as st
from support import thorough

import tkdsl as tk
from tkdsl.lowering.chip import HOPPER, Chip, Rates
from tkdsl.lowering.fusion.notes import FusedNote, StripMiningNote
from tkdsl.lowering.fusion.sizing import byte_count
from tkdsl.lowering.prepare import prepare

CPU = Chip(workers=2, longest_row=32768, longest_matmul_axis=512)
QKV = [normal(2, 70, 8, dtype=np.float64, seed=seed) for seed in range(3)]
X, GAIN, W = (normal(*shape, dtype=np.float64) for shape in [(9, 70), (70,), (70, 40)])
LABELS = np.arange(9) * 4


def backward_plan(program, arguments, chip):
    """The fused backward function, and the bytes that it and the forward one keep beyond results and gradients."""
    derived = Derived(program, arguments)
    gradient = derived.gradient
    backward = prepare(gradient.backward, derived.assumptions, chip)
    saved = gradient.forward.body.yielded[len(gradient.forward.body.yielded) - gradient.saved :]
    return backward, sum(derived.assumptions.peek(byte_count(memory)) for memory in (*scratch_of(backward), *saved))


def dots(function):
    return [op for op in function.body.walk() if op.name == "dot"]


def by_hand(q, k, v):
    """With its own softmax, which guards against rows that are wholly masked."""
    scores = tk.where(m.age(q, k) > 0, q @ k.mT, -tk.inf)
    top = scores.max(-1, keepdims=True)
    weights = tk.exp((scores - tk.where(top == -tk.inf, 0, top)) * q.shape[-1] ** -0.5)
    total = weights.sum(-1, keepdims=True)
    return (weights / tk.where(total > 0, total, 1)).astype(v.dtype) @ v


def with_epsilon(q, k, v):
    """Its results depend on its shift."""
    scores = q @ k.mT
    weights = tk.exp(scores - scores.max(-1, keepdims=True))
    return weights / (weights.sum(-1, keepdims=True) + 0.1) @ v


ATTENTIONS = [m.attention, m.causal, m.window, m.alibi, m.softcap, m.grouped, by_hand]
CASES = {
    **dict.fromkeys([*ATTENTIONS, m.sigmoid_attention, with_epsilon], QKV),
    m.grouped: [QKV[0], QKV[1][:1], QKV[2][:1]],
    m.differential: [normal(1, 40, 32, dtype=np.float64, seed=seed) for seed in range(3)],
    m.sinks: [*QKV, np.array([1.0, 6.0])],
    m.layer_norm_matmul: [X, GAIN, W],
    m.rms_norm_swiglu: [X, GAIN, W / 8, W[::-1] / 8],
    m.linear_cross_entropy: [X, W, LABELS],
    m.cross_entropy: [X, LABELS],
    m.divergence: [X, X[::-1].copy()],
}


@pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)
@pytest.mark.sampled(3)
def test_matches_differences(program):
    with Fused(ONE_CORE).planning():
        assert_matches_differences(program, CASES[program], stage="tile")


@given(st.randoms(note_method_calls=False), st.sampled_from([ONE_CORE, TINY_CHIP, HOPPER]))
@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.thorough
def test_any_program_matches_differences(random, chip):
    source, arguments = any_program(random, differentiable=True)
    note(source)
    with Fused(chip).planning():
        assert_matches_differences(kernel_from(source), arguments, stage="tile")


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("cpu", np.float32, 1e-5), thorough("sim", np.float16, 3e-3)],
)
def test_causal_attention_is_right_when_compiled(backend, dtype, tolerance):
    arguments, g = [normal(2, 70, 16, dtype=dtype, seed=seed) for seed in range(3)], normal(2, 70, 16, seed=3)
    q, k, v = widened(arguments)
    p = m.reference(m.softmax)(np.where(np.tri(70, dtype=bool), q @ k.mT / 4, -np.inf))
    ds = p * (g @ v.mT - (p * (g @ v.mT)).sum(-1, keepdims=True)) / 4
    got = gradients(m.causal, arguments, [g], backend=backend)
    assert_agree(tuple(got), (ds @ k, ds.mT @ q, p.mT @ g), tolerance)


@pytest.mark.parametrize("program", ATTENTIONS, ids=lambda program: program.__name__)
@pytest.mark.sampled(4)
def test_attention_takes_one_sweep_on_the_tensor_cores(program):
    heads = 2 if program is m.grouped else 8
    arguments = [blank(n, 16384, 64, dtype=np.float16) for n in (8, heads, heads)]
    backward, nbytes = backward_plan(lambda q, k, v: program(q, k, v).astype(q.dtype), arguments, HOPPER)
    assert (len(backward.grids()), nbytes) == (3, (4 + 64) * 8 * 16384 * 4)  # statistics, and float32 sums for `q`
    assert [dot.operands[0].dtype for dot in dots(backward)] == [tk.float16] * 5
    skips = [any(sweep.masks for sweep in x.sweeps) for x in backward.notes if isinstance(x, FusedNote)]
    assert skips == [False, program in (m.causal, m.window, by_hand), False]


def test_on_a_cpu_attention_computes_its_scores_once():
    backward, nbytes = backward_plan(m.causal, [blank(8, 16384, 64)] * 3, CPU)
    assert (len(dots(backward)), nbytes) == (5, 3 * 8 * 16384 * 4)
    assert any(sweep.masks for x in backward.notes if isinstance(x, FusedNote) for sweep in x.sweeps)


def test_a_shift_that_matters_does_not_make_attention_store_its_scores():
    assert backward_plan(with_epsilon, [blank(8, 16384, 64)] * 3, CPU)[1] <= 40 << 20  # of 8 GiB


def picked_by_hand(x, w, labels, *, axis=1):
    logits = x @ w
    z = (logits - logits.max(axis, keepdims=True)) / len(w)
    return tk.log(tk.exp(z).sum(1)) - tk.where(tk.arange(z.shape[1]) == labels[:, None], z, 0).sum(1)


@pytest.mark.parametrize("axis", [1, None])
@pytest.mark.sampled(1)
def test_a_label_out_of_range_leaves_a_gradient_for_the_shift(axis):
    with Fused(ONE_CORE).planning():
        assert_matches_differences(
            lambda x, w, y: picked_by_hand(x, w, y, axis=axis), [X, W, LABELS * 2 - 9], stage="tile"
        )


def test_saved_logits_give_the_same_gradient():
    x, w, labels = normal(9, 300), normal(300, 40, seed=1) / 16, LABELS
    assert Derived(m.linear_cross_entropy, [x, w, labels], chip=CPU).gradient.saved == 3
    weights = m.reference(m.softmax)(x.astype(np.float64) @ w) - np.eye(40)[labels]
    got = gradients(m.linear_cross_entropy, [x, w, labels], [np.ones(9, np.float32)], backend="cpu")
    assert_agree(tuple(got), (weights @ w.T, x.T @ weights), 1e-5)


@pytest.mark.parametrize(("width", "products"), [(256, 4), (1024, 3)])
@pytest.mark.parametrize("program", [m.linear_cross_entropy, picked_by_hand], ids=["library", "by hand"])
def test_cross_entropy_never_stores_its_logits(program, width, products):
    arguments = [blank(8192, width), blank(width, 128000), blank(8192, dtype=np.int64)]
    backward, nbytes = backward_plan(program, arguments, HOPPER)
    assert len(dots(backward)) == products and nbytes < 128 << 20  # of 4 GiB


def gated_mlp(x, gate, up, down):
    return (tk.silu(x @ gate) * (x @ up)) @ down


@pytest.mark.parametrize(
    ("tokens", "width", "saved"), [(2048, 768, 2), (2048, 256, 2), (1 << 22, 256, 0), (2048, 128, 0)]
)
def test_deep_matmuls_are_saved_while_they_take_little_memory(tokens, width, saved):
    shapes = (tokens, width), (width, 2048), (width, 2048), (2048, width)
    gradient = Derived(gated_mlp, [blank(*shape) for shape in shapes], chip=CPU).gradient
    assert (gradient.saved, len(dots(gradient.backward))) == (saved, 8 - saved)


def next_token_loss(x, w, bias, labels):
    logits = (x @ w + bias)[:, :-1].reshape(-1, len(bias))
    logits -= logits.max(1, keepdims=True)
    return tk.log(tk.exp(logits).sum(1)) - logits[tk.arange(len(logits)), labels]


def test_strips_add_up_to_the_whole():
    arguments = [normal(*shape, dtype=np.float64) / 4 for shape in [(2, 128, 17), (17, 260), (260,)]]
    fused = Fused(replace(ONE_CORE, cache_bytes=0, rates=Rates(launch_seconds=0)), step=128)
    with fused.planning():
        assert_matches_differences(next_token_loss, [*arguments, np.arange(254)], stage="tile")
    assert any(isinstance(x, StripMiningNote) for x in fused.functions[-1].notes)
