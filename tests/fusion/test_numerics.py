"""The corners where a derived recurrence could go wrong: infinities, offsets, cancellation and length."""

import numpy as np
import pytest
from fusion import math_kernels as m
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, as_tuple, error, normal, widened

import tkdsl as tk

X, Y, W = normal(5, 200), normal(5, 200, seed=1), normal(200, 4)
KEEP = np.random.default_rng(0).random(X.shape) < 0.7
KEEP[1, :150] = KEEP[2] = False
both_chips = pytest.mark.parametrize("chip", [ONE_CORE, TINY_CHIP], ids=["streamed", "split"])


def assert_as_accurate(program, arguments, chip=ONE_CORE):
    """As the unfused program is, with the same infinities and NaNs."""
    fused, unfused = Fused(chip), tk.kernel(program).on("interpreter")
    runs = fused(program, *arguments), unfused(*arguments), unfused(*widened(arguments))
    for got, plain, exact in zip(*map(as_tuple, runs)):
        assert error(got, exact) <= max(3e-5, min(8 * error(plain, exact), 1))
    return fused


def textbook(x, keep, w):
    return tk.softmax(tk.where(keep, x, -tk.inf)) @ w


def guarded(x, keep, w):
    top = tk.where(keep, x, -tk.inf).max(1, keepdims=True)
    weights = tk.where(keep, tk.exp(x - tk.where(top == -tk.inf, 0, top)), 0)
    total = weights.sum(1, keepdims=True)
    return tk.where(total > 0, weights / total, 0) @ w


def masked_afterwards(x, keep, w):
    return tk.where(keep, textbook(x, keep, w)[:, :1] * x, 0).sum(1)


def masked_entropy(x, keep, w):
    scores = tk.where(keep, x, -tk.inf)
    return tk.where(keep, tk.softmax(scores) * tk.log_softmax(scores), 0).sum(1)


def most_negative(x, keep, w):
    scores = tk.where(keep, x, -3e38)
    return (tk.softmax(scores) * tk.log_softmax(scores)).sum(1)


def padded_variance(x, keep, w):
    x, weight = tk.where(keep, x, 1e6), keep.astype(x.dtype)
    mean = (x * weight).sum(1, keepdims=True) / (weight.sum(1, keepdims=True) + 1e-9)
    return ((x - mean) ** 2 * weight).sum(1)


@both_chips
@pytest.mark.parametrize(
    "program", [textbook, guarded, masked_afterwards, masked_entropy, most_negative, padded_variance]
)
@pytest.mark.sampled(5)
def test_masked_tiles_and_rows_give_what_the_source_gives(program, chip):
    assert assert_as_accurate(program, [X, KEEP, W], chip).passes == 1


@both_chips
@pytest.mark.parametrize("program", [m.moments, m.layer_norm, m.entropy, m.logsumexp])
@pytest.mark.sampled(3)
def test_a_large_offset(program, chip):
    assert_as_accurate(program, [X + np.float32(1e4)], chip)


@pytest.mark.parametrize("temperature", [0.7, -3.0, 0.0])
def test_a_temperature_of_either_sign_is_applied_after_the_shift(temperature):
    def program(x, t):
        return tk.exp((x - x.max(1, keepdims=True)) * t).sum(1)

    assert assert_as_accurate(program, [X + np.float32(1e4), temperature]).passes == 1


def residual_of_a_fit(x, y):
    slope = (x * y).sum(1, keepdims=True) / (x * x).sum(1, keepdims=True)
    return ((y - slope * x) ** 2).sum(1)


def distance_of_softmaxes(x, y):
    return ((tk.softmax(x) - tk.softmax(y)) ** 2).sum(1)


def cancelling_terms(x, y):
    minus_one = tk.tanh(x * 0 - 50).max(1, keepdims=True)
    return ((y + 1e4) * minus_one + (y + 1e4) + x).sum(1)


def cubed_float64(x, y):
    x = x.astype(tk.float64) * 1e200
    return ((x / abs(x).max(1, keepdims=True)) ** 3).sum(1)


def swapped_anchors(x, y):
    return ((x - y.max(1, keepdims=True)) * (y - x.min(1, keepdims=True))).sum(1)


@pytest.mark.parametrize(
    "program", [residual_of_a_fit, distance_of_softmaxes, cancelling_terms, cubed_float64, swapped_anchors]
)
def test_what_would_cancel_or_overflow_takes_another_pass_and_says_why(program):
    fused = assert_as_accurate(program, [X, X + Y / 10_000])
    assert fused.passes == 2
    assert any(word in str(fused.notes[0]) for word in ("could cancel", "could overflow"))


@both_chips
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_arg_extremes_take_the_first_tie_and_the_first_nan(dtype, chip):
    x = np.round(X).astype(dtype)
    if dtype is not np.int32:
        x[0, [90, 170]], x[1], x[2, 0] = np.nan, -np.inf, np.nan
    fused = Fused(chip)
    got = fused(lambda x: (x.argmax(1), x.argmin(1)), x)
    np.testing.assert_array_equal(got, [x.argmax(1), x.argmin(1)])
    assert fused.passes == 1


def test_extremes_are_taken_through_monotone_functions():
    def program(x):
        return tk.softmax(x).max(1), (1 - tk.log_softmax(x)).max(1), m.layer_norm(x).min(1)

    assert assert_as_accurate(program, [X]).passes == 1


def test_a_sum_over_nothing_is_zero():
    got = Fused(ONE_CORE)(lambda x, n: (x[:, : n[0]] - x[:, : n[0]].sum(1, keepdims=True) / 0).sum(1), X, np.array([0]))
    np.testing.assert_array_equal(got, np.zeros(5))


@pytest.mark.parametrize("rows", [1, 300])
def test_error_does_not_grow_with_length(rows):
    x = np.broadcast_to(np.float32(0.1), (rows, 30_000_000 // rows))
    assert error(tk.kernel(lambda x: x.sum(1)).on("cpu")(x), np.full(rows, float(x[0, 0]) * x.shape[1])) < 3e-5


def test_a_long_row_with_an_offset_is_normalised_about_its_anchor():
    x = normal(2, 65_537) + np.float32(1e4)
    assert error(tk.kernel(m.layer_norm).on("cpu")(x), m.reference(m.layer_norm)(*widened([x]))) < 3e-4
