"""A value is one number, however often the compiler computes it."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import require, thorough

import tkdsl as tk

compiled = pytest.mark.parametrize("on", ["cpu", "sim"])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gradients(f, *arrays):
    torch = require("torch")
    leaves = [torch.from_numpy(x).requires_grad_() for x in arrays]
    out = f(*leaves)
    return [x.float().numpy() for x in torch.autograd.grad((out * (1 + torch.arange(out.shape[-1]) % 3)).sum(), leaves)]


@pytest.mark.parametrize("scale", [1e3, 1e5, 1e7, 1e9])
def test_a_sharp_softmax_of_long_rows_sums_to_one(scale):
    assert_allclose(tk.kernel(lambda x, t: tk.softmax(x * t))(normal(4, 50257) * 5, scale).sum(-1), 1, atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_maximum_of_a_scaled_row_is_one_of_its_elements(dtype):
    tops = tk.kernel(lambda x, y: (x * y - (x * y).max(-1, keepdims=True)).max(-1))
    assert_array_equal(tops(*normal(2, 4, 50257, dtype=dtype)), 0)


@compiled
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_arithmetic_rounds_as_numpys_does(on, dtype):
    def f(a, b, c):
        return (a * b + c) * a - b * c + a / b * c

    assert_array_equal(tk.kernel(f).on(on)(*normal(3, 999, dtype=dtype)), f(*normal(3, 999, dtype=dtype)))


def test_ptxas_is_left_nothing_to_contract():
    """It may fuse any multiplication and addition that name no rounding."""

    @tk.kernel(example="f16[M, 64], f16[N, 64], f32[N], f64[M]")
    def mixed(q, k, bias, offset):
        scores = tk.gelu(q @ k.T * 0.3 + bias)
        return tk.logsumexp(scores, -1) * offset - offset, (tk.softmax(scores).astype(tk.float16) @ k) * 3 + 1

    assert not re.findall(r"\b(?:mul|add|sub)\.(?:ftz\.)?f(?:32|64)\b", mixed.compile().ptx)


@compiled
@pytest.mark.parametrize("scale", [1, 30, 3e3])
@pytest.mark.sampled(2)
def test_attention_on_tensor_cores_is_exact_for_scores_of_any_size(on, scale):
    attention = tk.kernel(lambda q, k, v: tk.softmax(q @ k.mT * 0.3).astype(v.dtype) @ v)
    q, k, v = (normal(n, 64, dtype=np.float16) for n in (70, 300, 301))
    q[::2] *= scale  # so that a warp holds rows of both kinds
    k, v = k * np.float16(scale), v[1:]
    expected = softmax(q.astype(float) @ k.T.astype(float) * 0.3) @ v
    assert_allclose(attention.on(on)(q, k, v), expected, atol=2e-3)


@compiled
@pytest.mark.sampled(1)
def test_scaled_and_biased_scores_are_the_same_in_the_gradient(on):
    def attention(softmax, cast):
        return lambda q, k, v, bias: cast(softmax(q @ k.mT / 7 * 2 + bias - bias * bias, -1)) @ v

    q, k, v = (normal(n, 32, dtype=np.float16) * scale for n, scale in ((64, 1000), (128, 1000), (129, 1)))
    arrays = q, k, v[1:], normal(64, 128)
    ours = gradients(tk.kernel(attention(tk.softmax, lambda x: x.astype(tk.float16))).on(on), *arrays)
    theirs = gradients(attention(lambda x, i: x.softmax(i), lambda x: x), *(x.astype(float) for x in arrays))
    assert_allclose(ours[2], theirs[2], atol=1e-3)


def test_an_fp8_matmul_adds_its_tiles_in_float32():
    """Hopper's tensor cores would keep about 14 bits of the running sum."""
    require("cupy")
    built = tk.kernel(lambda a, b: a @ b.T).compile("e4m3[4096, 4096], e4m3[4096, 4096]")
    assert "add.rn.f32" in built.ptx


@compiled
def test_the_temperature_holds_under_a_large_offset(on):
    attention = tk.kernel(lambda q, k, v, bias: tk.softmax(q @ k.mT + bias).astype(v.dtype) @ v)
    q, k, v = np.zeros((64, 16), np.float16), normal(128, 16, dtype=np.float16), normal(128, 32, dtype=np.float16)
    bias = np.float32(2**23 + np.arange(128) % 5)
    assert_allclose(attention.on(on)(q, k, v, bias)[0], softmax(bias) @ v, atol=1e-3)


@compiled
@pytest.mark.parametrize("dtype, depth", [(np.float32, 16), (np.float16, 64), thorough(np.float32, 700)])
@pytest.mark.sampled(2)
def test_a_logit_is_not_greater_than_itself(on, dtype, depth):
    @tk.kernel
    def rank(x, w, labels):
        y = x @ w
        return (y > y[tk.arange(len(y)), labels][:, None]).sum(-1)

    x, w = normal(70, depth, dtype=dtype), normal(depth, 100, dtype=dtype)
    assert_array_equal(rank.on(on)(x, w, (x.astype(float) @ w).argmax(-1)), 0)


@compiled
@pytest.mark.sampled(1)
def test_the_loss_of_a_certain_prediction_is_zero(on):
    @tk.kernel
    def loss(x, w, labels):
        return -tk.log_softmax(x @ w / 0.07)[tk.arange(len(x)), labels]

    x, w = normal(70, 64, dtype=np.float16) * 100, normal(64, 300, dtype=np.float16) * 100
    assert_array_equal(loss.on(on)(x, w, (x.astype(float) @ w).argmax(-1)), 0)


MEETINGS = {
    "diagonal": lambda y: (y == y[tk.arange(len(y)), tk.arange(len(y))][:, None]).sum(-1),
    "column": lambda y: (y == y[:, 3:4]).sum(-1),
    "row": lambda y: (y == y[5]).sum(0),
    "maximum": lambda y: (y == y.max(-1, keepdims=True)).sum(-1),
    "both maxima": lambda y: (y.max(0)[None, :] == y.max(1).max()).sum(-1),
}
SUMS = {
    "matmul": lambda a, b: a @ b.T,
    "distances": lambda a, b: abs(a[:, None] - b).sum(-1),
}


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("total", SUMS)
@pytest.mark.parametrize(
    "on, rows, depth",
    [
        ("cpu", 90, 70),
        ("cpu", 1500, 24),  # far larger than the arguments, so never stored
        thorough("cpu", 90, 1100),
        thorough("sim", 90, 70),
    ],
)
@pytest.mark.sampled(8)
def test_elements_of_a_sum_equal_themselves(on, rows, depth, total, meeting):
    compare, compute = MEETINGS[meeting], SUMS[total]
    counts = tk.kernel(lambda a, b: compare(compute(a, b)), strict=True).on(on)(*normal(2, rows, depth))
    assert counts.min() >= 1


def test_a_sum_is_the_same_on_both_sides_of_an_update():
    @tk.kernel
    def gaps(x, w, out):
        y = x @ w
        out[...] = y.max(-1)
        out[1:] = out[1:] * 1
        return y[tk.arange(len(y)), y.argmax(-1)] - out

    assert_array_equal(gaps(normal(90, 64), normal(64, 80), np.zeros(90, np.float32)), 0)


def test_a_long_cumulative_sum_ends_at_its_last_element():
    cdf = tk.kernel(lambda x: tk.cumsum(x, -1) / tk.cumsum(x, -1)[:, -1:])
    assert_array_equal(cdf(abs(normal(3, 100_000)))[:, -1], 1)


def test_tracking_gradients_does_not_change_a_padded_row():
    torch = require("torch")

    @tk.kernel
    def attention(q, k, v, keep):
        return tk.softmax(tk.where(keep, q @ k.mT, -1e9) * q.shape[-1] ** -0.5) @ v

    q, k, v = torch.from_numpy(normal(3, 40, 32))
    keep = (torch.arange(40) < 39)[:, None].repeat(1, 40)
    assert_allclose(attention(q.clone().requires_grad_(), k, v, keep)[-1].detach(), v.mean(0), atol=1e-5)


@pytest.mark.parametrize(
    "on, dtype, rows, depth",
    [
        ("cpu", np.float32, 70, 32),
        ("cpu", np.float32, 1, 96),
        thorough("cpu", np.float32, 70, 1100),
        thorough("sim", np.float32, 70, 32),
        ("sim", np.float16, 70, 32),
    ],
)
@pytest.mark.sampled(1)
def test_saturated_attention_has_no_gradient(on, dtype, rows, depth):
    attention = tk.kernel(lambda q, k, v: tk.softmax(q @ k.mT * 0.3).astype(v.dtype) @ v).on(on)
    q, k, v = (x.astype(dtype) for x in (normal(rows, depth) * 1000, normal(300, depth) * 1000, normal(300, 16)))
    dq, _, dv = gradients(attention, q, k, v)
    assert abs(dq).max() < 0.05
    _, _, expected = gradients(lambda q, k, v: (q.double() @ k.double().mT * 0.3).softmax(-1) @ v.double(), q, k, v)
    assert_allclose(dv, expected, atol=1e-3)


def test_a_scan_is_the_same_in_the_gradient():
    x = normal(3, 40_000).round() * np.float32(1e18)
    assert_array_equal(gradients(tk.kernel(lambda x: tk.tanh(x.cumsum(1)).max(1)), x)[0], 0)
    assert_array_equal(gradients(tk.kernel(lambda x: tk.softmax(x.cumsum(1))), normal(3, 40_000) * 1e9)[0], 0)


def test_a_saturated_softmax_of_distances_has_the_right_gradient():
    def nearest(softmax):
        return lambda q, k, v: softmax(-((q[:, None] - k) ** 2).sum(-1), -1) @ v

    q, k, v = normal(70, 48) * 1000, normal(300, 48) * 1000, normal(300, 16)
    ours, theirs = (gradients(f, q, k, v) for f in (tk.kernel(nearest(tk.softmax)), nearest(lambda x, i: x.softmax(i))))
    assert_allclose(ours[2], theirs[2], atol=1e-3)
