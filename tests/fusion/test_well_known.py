"""Well-known programs take the launches and passes that they should, and are right on every back end."""

import numpy as np
import pytest
from fusion import math_kernels as m
from fusion.tools import Fused, assert_agree, normal, widened
from support import thorough

import tkdsl as tk
from tkdsl.lowering.chip import Chip, Rates

# It holds a head, but no row of these tests, and like a real chip it computes far faster than it loads.
STREAMING = Chip(workers=1, longest_row=128, longest_matmul_axis=64, rates=Rates(memory=2e8))

X, Y, GAIN, W = normal(9, 300), normal(9, 300, seed=1), normal(300), normal(300, 72) / 16
LABELS = np.arange(9) * 33
QKV = [normal(2, 150, 32, dtype=np.float16, seed=seed) for seed in range(3)]
WHOLE = np.random.default_rng(0).integers(-127, 127, X.shape).astype(np.float32)
WHOLE[:, 170] = 254  # so that the scale is exact, and ties round alike in every precision

# The arguments, the launches, the passes that reduce, and whether a further sweep writes.
CASES = {
    m.softmax: ([X], 1, 1, True),
    m.layer_norm: ([X + 10], 1, 1, True),
    m.logsumexp: ([X], 1, 1, False),
    m.cross_entropy: ([X, LABELS], 1, 1, False),
    m.soft_cross_entropy: ([X, Y], 1, 1, False),
    m.linear_cross_entropy: ([normal(9, 72), W.T, LABELS], 1, 1, False),
    m.attention: (QKV, 1, 1, False),
    m.causal: (QKV, 1, 1, False),
    m.window: (QKV, 1, 1, False),
    m.alibi: (QKV, 1, 1, False),
    m.softcap: (QKV, 1, 1, False),
    m.grouped: ([QKV[0], QKV[1][:1], QKV[2][:1]], 1, 1, False),
    m.sinks: ([*QKV, np.array([1, 6], np.float32)], 1, 1, False),
    m.sigmoid_attention: (QKV, 1, 1, False),
    m.differential: (QKV, 1, 1, False),
    m.moments: ([X + 10], 1, 1, False),
    m.rms_norm_matmul: ([x.astype(np.float16) for x in (X, GAIN, W)], 1, 1, False),
    m.layer_norm_matmul: ([X + 10, GAIN, W], 1, 2, False),
    m.rms_norm_cast_matmul: ([x.astype(np.float16) for x in (X, GAIN, W)], 1, 2, False),
    m.scaled_matmul: ([X, W], 1, 2, False),
    m.quantised_matmul: ([WHOLE, W], 1, 2, False),
    m.entropy: ([X], 1, 1, False),
    m.divergence: ([X, Y], 1, 1, False),
    m.weighted_variance: ([X, Y + 10], 1, 1, False),
    m.argmax: ([X], 1, 1, False),
    m.nearest_centroid: ([normal(9, 16), normal(300, 16)], 1, 1, False),
    m.mean_absolute_deviation: ([X], 1, 2, False),
    m.logsumexp_of_layer_norm: ([X], 1, 2, False),
    m.contrastive_loss: ([normal(100, 16), normal(100, 16, seed=1)], 3, 1, False),  # two store the norms
    m.rms_norm_swiglu: ([X, GAIN, W, W[::-1].copy()], 1, 2, False),
    m.matmul_residual_statistics: ([X, W, normal(9, 72)], 1, 1, True),
}
each_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)


def check(got, program, arguments):
    rounds = any(x.dtype == np.float16 for x in arguments)
    assert_agree(got, m.reference(program)(*widened(arguments)), 2e-3 if rounds else 3e-5)


@each_case
@pytest.mark.sampled(12)
def test_launches_and_passes(program):
    arguments, launches, passes, writes = CASES[program]
    fused = Fused(STREAMING, step=64)
    check(fused(program, *arguments), program, arguments)
    assert (fused.launches, fused.passes, len(fused.stored)) == (launches, passes, launches - 1)
    assert any(sweep.writes for sweep in fused.notes[0].sweeps) == writes


SAMPLE = {"cpu": [m.layer_norm_matmul, m.nearest_centroid, m.divergence], "sim": [m.linear_cross_entropy, m.moments]}


@pytest.mark.parametrize(
    ("backend", "program"),
    [
        (backend, program) if program in SAMPLE.get(backend, CASES) else thorough(backend, program)
        for backend in ("interpreter", "cpu", "sim")
        for program in CASES
    ],
    ids=lambda item: getattr(item, "__name__", item),
)
@pytest.mark.sampled(14)
def test_right_on(backend, program):
    arguments = CASES[program][0]
    check(tk.kernel(program, strict=True).on(backend)(*arguments), program, arguments)


def test_differential_attention_has_two_anchors():
    fused = Fused(STREAMING, step=64)
    fused(m.differential, *QKV)
    assert sum(step.startswith("top") for step in fused.notes[0].sweeps[0].recurrence) == 2


@pytest.mark.parametrize("backend", ["interpreter", "cpu", thorough("sim")])
def test_decoding_is_one_pass(backend):
    arguments = [normal(1, n, 32, dtype=np.float16, seed=seed) for seed, n in enumerate((1, 2100, 2100))]
    fused = Fused(step=64)
    check(fused(m.attention, *arguments), m.attention, arguments)
    assert (fused.launches, fused.passes) == (1, 1)
    check(tk.kernel(m.attention).on(backend)(*arguments), m.attention, arguments)


def test_a_row_that_fits_is_held_and_read_once():
    fused = Fused()
    check(fused(m.mean_absolute_deviation, X), m.mean_absolute_deviation, [X])
    assert (fused.passes, len(fused.ops("load")), fused.ops("for")) == (1, 1, [])
