"""A rewrite keeps the range and the accuracy of the program as written. NumPy is the judge."""

import functools
import types

import numpy as np
import pytest
import torch
from accuracy.judge import assert_accurate
from accuracy.libraries import NumPy
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, as_tuple, normal
from numpy.testing import assert_allclose, assert_array_equal
from support import thorough

import tkdsl as tk

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
compiled = pytest.mark.parametrize("on", ["cpu", "sim"])
ROW = {"axis": 1, "keepdims": True}


def kurtosis(x):
    return (((x - x.mean(**ROW)) / x.std(**ROW)) ** 4).mean(1)


def correlation(x, y):
    return ((x - x.mean(**ROW)) / abs(x).max(**ROW) * ((y - y.mean(**ROW)) / abs(y).max(**ROW))).mean(1)


def mean_of_shares(x):
    return (x / abs(x).max(**ROW)).mean(1)


def weighted_mean(x, y):
    return (abs(x) / abs(x).sum(**ROW) * y).sum(1)


def in_other_units(x):
    return (((x - x.mean(**ROW)) * 1e-20) ** 2).sum(1)


def scaled_matmul(x, y):
    return x / abs(x).max(**ROW) @ y.T


def normalised_matmul(x, y):
    return x * tk.rsqrt((x * x).mean(**ROW)) @ y.T


def expectation(x, y):
    return (tk.softmax(x) * abs(y)).sum(1)


def attention(x, y):
    return tk.softmax(x) @ abs(y.T)


def gated_attention(x, y):
    return tk.softmax(x) * tk.where(x < 0, y, 1) @ y.T


def tails(x, y):
    return (tk.exp(x - x.mean(**ROW)) * (x < -2) * y).sum(1)


def log_likelihood(x, y):
    return tk.log_softmax(tk.where(y > 0, x, -1e9)) @ tk.relu(y[:1].T)


def spread_of_squares(x):
    return ((x - x.mean(**ROW)) ** 2).var(1)


def spread_of_logs(x):
    return tk.log_softmax(x).var(1)


# Each program, with scales for its arguments at which its own intermediates stay in range.
SCALES = {
    kurtosis: [(1e9,), (1e-12,), (1e15,)],
    correlation: [(1e25, 1e25), (1e-25, 1e-25)],
    mean_of_shares: [(5e37,)],
    weighted_mean: [(1e25, 1e25), (1e-25, 1e-25)],
    in_other_units: [(1e25,)],
    scaled_matmul: [(1e25, 1e25), (1e-25, 1e-25)],
    normalised_matmul: [(1e15, 1e30), (1e-15, 1e-30)],
    expectation: [(0.1, 5e37)],
    attention: [(0.1, 5e37), (30, 1e-36)],
    gated_attention: [(1e3, 1e25)],
    tails: [(17, 1e-12)],
    log_likelihood: [(1, 1)],
    spread_of_squares: [(1,)],
    spread_of_logs: [(1,), (1e15,)],
}


def in_numpy(program):
    function = types.FunctionType(program.__code__, globals() | {"tk": NumPy()})
    return lambda arguments: as_tuple(function(*arguments))


def check(program, run, length):
    for scales in SCALES[program]:
        arguments = [normal(3, length, seed=i) * np.float32(scale) for i, scale in enumerate(scales)]
        assert_accurate(as_tuple(run(*arguments)), in_numpy(program), arguments)


@pytest.mark.parametrize("chip", [ONE_CORE, TINY_CHIP], ids=["streamed", "split"])
@pytest.mark.parametrize("program", SCALES)
@pytest.mark.sampled(11)
def test_range_in_a_sweep(program, chip):
    check(program, functools.partial(Fused(chip), program), 200)


@pytest.mark.parametrize(
    ("on", "program"),
    [
        (on, program) if program in sample else thorough(on, program)
        for on, sample in (("cpu", (kurtosis, attention, normalised_matmul)), ("sim", (mean_of_shares,)))
        for program in SCALES
    ],
)
@pytest.mark.sampled(2)
def test_range_on_long_rows(on, program):
    check(program, tk.kernel(program).on(on), 50_000 if on == "cpu" else 17_000)


@pytest.mark.parametrize("program", [kurtosis, correlation, weighted_mean, expectation, attention])
def test_range_costs_no_second_pass(program):
    fused = Fused(ONE_CORE)
    check(program, functools.partial(fused, program), 200)
    assert fused.passes == 1


@pytest.mark.parametrize("chip", [ONE_CORE, TINY_CHIP], ids=["streamed", "split"])
def test_a_variance_that_overflows_is_infinite(chip):
    x = normal(3, 200) * np.float32(1e25)
    x[1, 70], x[2, 70] = np.nan, np.inf
    assert_array_equal(Fused(chip)(lambda x: x.var(1), x), [np.inf, np.nan, np.nan])


def test_scaled_elements_cancel_against_their_extreme():
    def program(x):
        shares = x / x.sum(**ROW)
        return ((shares - shares.min(**ROW)) ** 2).sum(1)

    assert_array_equal(Fused(ONE_CORE)(program, CONSTANTS.repeat(150, 1)), 0)


def test_weights_are_lifted_before_they_are_rounded_to_fp8():
    def program(x, v):
        return (tk.softmax(x) * 256).astype(tk.float8_e4m3fn) @ v.astype(tk.float8_e4m3fn)

    x, v = np.full((2, 200), -8, np.float32), np.ones((200, 4), np.float32)
    x[:, 0], v[0] = 0, 0
    assert_allclose(Fused(ONE_CORE)(program, x, v), 256 * NumPy().softmax(x) @ v, rtol=0.07)


def test_weighted_values_are_normalised_before_they_are_rounded_to_float16():
    def program(x, gate, v):
        return (tk.softmax(x) * gate).astype(tk.float16) @ v

    x, v = np.zeros((2, 256), np.float32), np.ones((256, 4), np.float16)
    assert_allclose(Fused(ONE_CORE)(program, x, x + 2**20, v), 2**20)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * tk.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def batch_norm(x):
    centred = x.T - x.T.sum(0) / x.shape[1]
    return centred / tk.sqrt((centred**2).mean(0) + 1e-5)


CONSTANTS = np.float32([1234.567, 0.1, -7.7e5, 3.3e12])[:, None]


@pytest.mark.parametrize(
    ("on", "program", "length"),
    [
        ("cpu", layer_norm, 768),
        ("cpu", layer_norm, 50_001),
        ("cpu", batch_norm, 5000),
        ("sim", layer_norm, 768),
        thorough("sim", layer_norm, 20_001),
        thorough("sim", batch_norm, 5000),
    ],
)
def test_a_constant_row_is_normalised_to_zero(on, program, length):
    assert_array_equal(tk.kernel(program).on(on)(CONSTANTS.repeat(length, 1)), 0)


def test_the_gradient_at_a_constant_row_sees_the_same_mean():
    x, g = torch.tensor(CONSTANTS.repeat(777, 1), requires_grad=True), normal(4, 777)
    tk.kernel(layer_norm)(x).backward(torch.tensor(g))
    assert_allclose(x.grad, (g - g.mean(1, keepdims=True)) * 1e-5**-0.5, atol=1e-3)


@pytest.mark.parametrize("length", [5000, 30_000, 1_000_000])
def test_a_long_sum_of_equal_terms(length):
    x = CONSTANTS.repeat(length, 1)
    assert_allclose(tk.kernel(lambda x: x.sum(1))(x), x.sum(1, np.float64), rtol=1e-6)


@everywhere
def test_a_product_of_zeros_and_large_factors(on):
    assert tk.kernel(lambda x: x.prod()).on(on)(np.tril(np.full((3, 3), 1e13, np.float32))) == 0


@everywhere
@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 1e30), thorough(np.float64, 1e300)])
def test_products_stay_in_range_where_numpys_do(on, dtype, large):
    least = np.finfo(dtype).smallest_subnormal
    rows = [
        [large, 1 / large] * 20,
        [0] + [large] * 39,
        [1 / large, large, large, 1 / large] * 10,
        [-2, 3, 0.25, -1] * 10,
        [np.inf, -1] * 20,
        [np.inf, 0] * 20,
        [large] * 40,
        [1 / large] * 40,
        [least, 2.0**100] + [1] * 38,
    ]
    x = np.array(rows, dtype)
    product, running = tk.kernel(lambda x: (x.prod(1), x.cumprod(1))).on(on)(x)
    with np.errstate(all="ignore"):
        assert_allclose(product, x.prod(1), rtol=1e-5)
        assert_allclose(running, x.cumprod(1), rtol=1e-5)


def test_the_gradient_of_a_product_with_two_zeros():
    x = torch.tensor([0, 1e30, -1e30, 0], requires_grad=True)
    tk.kernel(lambda x: x.prod())(x).backward()
    assert_array_equal(x.grad, 0)


def test_the_gradient_of_a_running_product_past_two_zeros():
    x = torch.tensor([2, 0, 0, 1e30, -1e30, 1e30], requires_grad=True)
    tk.kernel(lambda x: x.cumprod())(x).sum().backward()
    assert_array_equal(x.grad, [1, 2, 0, 0, 0, 0])


@compiled
def test_products_of_tiles_and_of_nothing(on):
    @tk.kernel
    def products(x, lengths):
        out = tk.empty(len(x), x.dtype)
        for i in tk.grid(len(x)):
            total = 1.0
            for t in tk.tiles(lengths[i]):
                total *= x[i, t].prod()
            out[i] = total * x[i, : lengths[i]].prod()
        return out

    assert_array_equal(products.on(on)(np.full((3, 50), 2, np.float32), np.array([0, 5, 50])), [1, 2.0**10, 2.0**100])


@pytest.mark.parametrize(("size", "scale"), [(1e36, 1e-6), (1e-37, 1e9), (1, 1)])
def test_a_row_times_scaled_codes(size, scale):
    @tk.kernel
    def matvec(x, packed, scales):
        return x @ (tk.unpack(packed, tk.int4).astype(tk.float32) * tk.repeat(scales, 128, 1)).T

    packed = np.random.default_rng(0).integers(0, 8, (40, 128), np.uint8) * 17
    x, scales = abs(normal(1, 256)) * np.float32(size), np.full((40, 2), scale, np.float32)
    assert_allclose(matvec(x, packed, scales), x.astype(float) @ (packed % 16).repeat(2, 1).T * scale, rtol=2e-6)


@compiled
@pytest.mark.parametrize("program", [normalised_matmul, thorough(scaled_matmul)])
def test_scaled_rows_of_bfloat16_keep_their_range_on_tensor_cores(on, program):
    kernel = tk.kernel(lambda x, y: program(x.astype(tk.float32), y), strict=True)
    for scales in SCALES[program]:
        x, y = ((normal(64, 320, seed=i) * scale).astype(tk.bfloat16) for i, scale in enumerate(scales))
        assert_accurate([kernel.on(on)(x, y)], in_numpy(program), [x.astype(np.float32), y.astype(np.float32)])
