"""Python numbers and integer arrays are not narrowed before they are used. NumPy and torch are the judges."""

import operator
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import thorough

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
SECONDS = 1_700_000_000 + np.arange(50)


def run(function, *args, on="interpreter", **constants):
    return tk.kernel(function).on(on)(*args, **constants)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, 0, 2, 3, limits.max - 1, limits.max], dtype)


def compare_all(x, n):
    return [f(x, n) for f in COMPARISONS] + [f(n, x) for f in COMPARISONS]


def assert_like_numpy(on, function, *args, rtol=1e-6):
    """`function` takes the library first, so that NumPy can run it too."""
    got = run(lambda a, b: function(tk, a, b), *args, *[None] * (2 - len(args)), on=on)
    for i, (ours, theirs) in enumerate(zip(got, function(np, *args, *[None] * (2 - len(args))), strict=True)):
        assert_allclose(ours, theirs, rtol=rtol, err_msg=f"result {i}")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.sampled(2)
def test_comparisons_with_python_numbers_are_exact(dtype):
    x, argument = extremes(dtype), tk.kernel(compare_all).on("interpreter")
    low, high = int(x[0]), int(x[-1])
    integers = [n for n in (low - 1, low, -1, 2, 256, high, high + 1, 2**40) if -(2**63) <= n < 2**64]
    for n in [*integers, 2.5, -0.5, 3.0, float(low), float(high), high + 0.5, 1e30, -np.inf, np.nan]:
        exact = compare_all(x.astype(object), n) if n == n else compare_all(x, n)
        assert_array_equal(run(lambda x, *, n: compare_all(x, n), x, n=n), exact, err_msg=f"constant {n}")
        if not (isinstance(n, int) and n >= 2**63):
            assert_array_equal(argument(x, n), exact, err_msg=f"argument {n}")


@everywhere
def test_comparisons_with_sizes_loop_variables_and_loaded_numbers(on):
    def counts(ids, table, bound, fraction):
        below = tk.zeros(ids.shape, tk.int32)
        for i in range(len(table) - 3, len(table) + 3):
            below = below + (ids < i)
        return below, ids < len(table), ids >= int(bound[0]), ids > fraction, ids == fraction

    ids = np.uint8([0, 100, 254, 255])
    got = run(counts, ids, np.zeros(256), np.array([-1]), 254.5, on=on)
    assert_array_equal(got, [[6, 6, 4, 3], [1] * 4, [1] * 4, [0, 0, 0, 1], [0] * 4])


@everywhere
def test_bounds_that_the_dtype_cannot_hold(on):
    def bounded(x, low, high):
        return tk.clip(x, -1000, 1000), tk.clip(x, low, high), tk.minimum(x, 300 * len(x)), tk.maximum(x, low)

    x, kernel = extremes("int8"), tk.kernel(bounded).on(on)
    for result in kernel(x, -1000, 2**40):
        assert_array_equal(result, x, strict=True)
    assert_array_equal(kernel(x, 0, 2)[1], x.clip(0, 2), strict=True)
    assert_array_equal(kernel(x, 300, 400)[1::2], 300)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n,
        lambda x, n: x % n,
        lambda x, n: n // x,
        lambda x, n: x & n,
        lambda x, n: n**x,
        lambda x, n: tk.where(x > 0, x, n),
        lambda x, n: tk.full_like(x, n),
        lambda x, n: tk.padded(x, n)[-1:2],
        lambda x, n: tk.atomic_add(x[0], n),
        lambda x, n: x[0] if x[1] else n,
    ],
)
@pytest.mark.parametrize("n", [256, -1])
def test_arithmetic_with_an_integer_that_does_not_fit_is_an_error(function, n):
    x = np.uint8([0, 1, 200])
    with pytest.raises(tk.CompileError, match=f"{n} does not fit in uint8"):
        run(lambda x: function(x, n), x)
    kernel = tk.kernel(function).on("interpreter")
    kernel(x, 255)
    with pytest.raises(tk.ArgumentError, match="does not fit in uint8"):
        kernel(x, n)


@everywhere
def test_a_loop_variable_that_outgrows_the_dtype_is_an_error(on):
    def positions(out):
        for i in tk.grid(len(out)):
            out[i] = i

    kernel = tk.kernel(positions).on(on)
    kernel(out := np.zeros(256, np.uint8))
    assert_array_equal(out, np.arange(256))
    with pytest.raises(tk.ArgumentError, match="does not fit in uint8"):
        kernel(np.zeros(257, np.uint8))


@pytest.mark.parametrize(
    "number",
    [
        lambda n: n**12,
        lambda n: n * 2**56 + n * 2**56,
        lambda n: -(n * 2**56) - n * 2**56,
        lambda n: n + (2**63 - 50),
        lambda n: n * 10**17 % 7,
        lambda n: 1 << n,
        lambda n: n << 57,
        lambda n: n << n,
        lambda n: 3 ** max(n, 0),
    ],
)
def test_a_python_integer_past_64_bits_is_an_error(number):
    kernel = tk.kernel(lambda x, n: x * number(n)).on("interpreter")
    assert kernel(np.ones(1), 30) == float(number(30))
    with pytest.raises(tk.ArgumentError, match="does not fit in 64 bits"):
        kernel(np.ones(1), 100)


def powers_of_a_thousand(n):
    h = 1
    for _ in range(n):
        h = h * 1000
    return h


def fibonacci(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return b


def falling(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a - b
    return b


def factorial(n):
    total = 1
    while n > 0:
        total, n = total * n, n - 1
    return total


def doubled_on_odd_steps(n):
    h = -1
    for i in range(n):
        if i % 2:
            h *= 2
    return h


def shifted(n):
    h = 1
    for i in range(n):
        h <<= i
    return h


def counted_from_near_the_limit(n):
    count = 2**63 - 6
    for _ in range(n):
        count += 1
    return count


def last_position_scaled(n):
    last = 0
    for i in range(n):
        last = i * 2**60
    return last


def raised(n):
    h = 2
    for i in range(n):
        h = h ** (i + 1)
    return h


@everywhere
@pytest.mark.parametrize(
    ("function", "most"),
    [
        (powers_of_a_thousand, 6),
        (fibonacci, 91),
        (falling, 91),
        (factorial, 20),
        (doubled_on_odd_steps, 127),
        (shifted, 11),
        (counted_from_near_the_limit, 5),
        (last_position_scaled, 8),
        (raised, 4),
    ],
)
@pytest.mark.sampled(11)
def test_python_integers_in_loops_are_exact_or_an_error(on, function, most):
    def apply(n, out):
        out[0] = function(int(n[0]))

    kernel, out = tk.kernel(apply).on(on), np.zeros(1, np.int64)
    kernel(np.array([most]), out)
    assert int(out[0]) == function(most)
    with pytest.raises(tk.Error, match="does not fit in 64 bits") as caught:
        kernel(np.array([most + 1]), out)
    assert on == "sim" or caught.value.location.function == function.__name__


def test_index_arithmetic_and_counters_have_no_overflow_checks():
    def count_positive(x, out):
        for b in tk.grid(len(x)):
            count, j = 0, 0
            while j < x.shape[1]:
                if x[b, j] > 0:
                    count += 1
                j += 1
            out[b] = count + (b * x.shape[1] + b) * x.shape[1] * len(x)

    assert "does not fit" not in tk.kernel(count_positive).compile("f32[M, N], i64[M]").source


@everywhere
def test_floats_divided_by_zero(on):
    x = np.float32([-1.5, 0, 2])
    with np.errstate(all="ignore"):
        assert_like_numpy(on, lambda np, x, zero: (x // zero, x % zero, x // x, x % x), x, 0.0)


@everywhere
def test_logarithms_near_one(on):
    x = np.float32(1 + np.geomspace(1e-7, 0.2, 40) * [[1], [-1]])
    assert_like_numpy(on, lambda np, x, _: (np.log(x), np.log2(x)), x, rtol=1e-5)


def test_the_dtype_float_is_float64():
    def uses(np, t, x):
        return t.astype(float) - 1.7e9, x.astype(float) + 1e-9 - x, t.sum(dtype=float) % 100

    assert_like_numpy("interpreter", uses, SECONDS, np.ones(50, np.float32))


def test_an_explicit_conversion_still_wraps():
    assert run(lambda x, n: x + tk.astype(n, tk.uint8), np.uint8([1]), 300) == 45


@everywhere
def test_timestamps_keep_their_digits(on):
    def uses(np, t, cutoff):
        z = (t - t.mean()) / t.std()
        picked = np.where(t > cutoff, t, 0.0) - cutoff, np.maximum(t, cutoff) - cutoff, (t * 0.5).argmax()
        steps = t % 60.0, np.floor(t / 7) - 242857142, (t / 7).astype(np.int64) % 100, t / 1000 > 1_700_000.0035
        return (t > cutoff).sum(), t - cutoff, t * 1e-3 - 1.7e6 + 1, np.sin(t * 0.5), z, t.var(), *picked, *steps

    assert_like_numpy(on, uses, SECONDS, 1_700_000_003.0)
    assert_array_equal(run(lambda t: t.mean(), SECONDS.astype(np.int32), on=on), SECONDS.mean(), strict=True)


@everywhere
def test_integers_keep_their_digits_against_float32_arrays(on):
    x = np.full(50, 1.7e9, np.float32)
    assert_like_numpy(on, lambda np, t, x: (t - x, t > x, t == x, x % t[3], t * x), SECONDS, x)


@everywhere
def test_a_loop_keeps_the_digits_of_integers(on):
    def mean_offset(t):
        total, first = 0.0, np.inf
        for i in range(len(t)):
            total += t[i]
            first = min(first, t[i])
        return total / len(t) - first

    assert run(mean_offset, SECONDS, on=on) == 24.5


def test_positions_past_the_digits_of_float32():
    kernel = tk.kernel(lambda start, origin: tk.arange(start, start + 4) - origin).on("interpreter")
    for start in (5, 2**24 - 1, 2**40 + 1):
        assert_array_equal(kernel(start, start - 0.5), np.float32([0.5, 1.5, 2.5, 3.5]), strict=True)


@everywhere
def test_a_float64_program_has_float64_constants(on):
    def uses(np, x, ids):
        ramp = np.arange(len(x)) * 0.1
        moved = ramp[::-1], ramp.reshape(2, -1).T.reshape(-1), np.concatenate([ramp[1:], ramp[:1]]), np.repeat(ramp, 1)
        reduced = ramp.sum(), ramp.max(), ramp.std(), ramp.cumsum(), ramp @ x, ids.mean()
        made = np.where(x > 1, 0.1, 0.2), np.exp(-ramp), ids / 3, np.sqrt(ids), np.broadcast_to(0.1, x.shape)
        return [x * y for y in (ramp, *moved, *reduced, *made, np.stack([x[0], 0.1])[1])]

    assert_like_numpy(on, uses, np.linspace(0.5, 2, 6), np.int32([1, 2, 4, 5, 7, 10]), rtol=1e-14)


def test_library_functions_keep_floats_untyped():
    def uses(x, t):
        ramp = tk.arange(len(x)) * 0.1
        return x * tk.softmax(ramp), x * tk.padded(ramp, 0.7)[1:4], x * (t[:3] @ ramp), tk.logsumexp(t) - 1.7e9

    weights, moved, product, total = run(uses, np.ones(3), SECONDS)
    powers = np.exp([0, 0.1, 0.2])
    assert_allclose([weights, moved], [powers / powers.sum(), [0.1, 0.2, 0.7]], rtol=1e-14)
    assert_allclose(product, SECONDS[:3] @ [0, 0.1, 0.2], rtol=1e-14)
    assert_allclose(total, np.logaddexp.reduce(SECONDS - 1.7e9), rtol=1e-6)


@everywhere
def test_extremes_of_untyped_floats_keep_their_digits(on):
    def uses(np, t, x):
        ramp = np.arange(4) * 0.1
        return t / 1000 - (t / 1000).min(), (t * 1.0).max() - t[0], (1 + np.arange(4) * 1e-10).argmax(), x * ramp.max()

    assert_like_numpy(on, uses, SECONDS, np.ones(1))
    powers = np.exp((SECONDS - SECONDS.max()) / 60)
    weights, logs = run(lambda t: (tk.softmax(t / 60), tk.log_softmax(t / 60)), SECONDS, on=on)
    assert_allclose([weights, np.exp(logs)], [powers / powers.sum()] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda u: u.max(),
        lambda u: u.min(0, keepdims=True),
        lambda u: tk.topk(u, 2).values,
        lambda u: tk.einsum("i,i", u, u),
        lambda u: tk.einsum("i->", u),
        lambda u: tk.scan(tk.maximum, u),
        lambda u: tk.scan(lambda a, b: (a[0] + b[0], a[1] + b[1]), (u, tk.arange(4)))[0],
        lambda u: tk.scan(lambda a, b: (a[0] + b[0], a[1] + b[1]), (u, tk.ones(4, tk.float64)))[0],
        lambda u: tk.cumprod(u) + u.prod() + u.var() + u @ u,
        lambda u: tk.logsumexp(u) + tk.log_softmax(u) + tk.softmax(u),
        lambda u: tk.sigmoid(u) + tk.silu(u) + tk.gelu(u) + tk.softplus(u) + tk.relu(u),
        lambda u: tk.clip(u, 0.25, u[2]) + tk.sign(u) + abs(u) + u**1.5 + u**3,
        lambda u: tk.tril(u[:, None] * u).T[0] + tk.take_along_axis(u, tk.arange(4) // 2),
        lambda u: float(u[1]) + sum(u[i] for i in range(4)) + max(u[0], u[1]),
    ],
)
def test_every_function_keeps_the_digits_of_an_untyped_float(function):
    def both(x):
        ramp = tk.arange(4) * 0.1 + 0.1
        return x * function(ramp), x * function(ramp.astype(tk.float64))

    assert_allclose(*run(both, np.ones(1)), rtol=1e-14)


def test_a_table_of_python_floats_takes_the_dtype_that_it_meets():
    assert_array_equal(run(lambda x, ids: x * (0.1, 0.2)[ids], np.ones(2), np.array([1, 0])), [0.2, 0.1])


def test_a_step_of_scaled_positions_falls_where_numpy_has_it():
    def uses(np, x, _):
        scaled = np.arange(len(x)) * (7 / 90)
        return scaled.astype(np.int32), np.floor(np.arange(len(x)) * 0.7), np.arange(len(x)) * 0.1 <= 0.3

    assert_like_numpy("interpreter", uses, np.ones(1000), rtol=0)


@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16, tk.float32, tk.float64])
def test_untyped_floats_take_the_dtype_that_they_meet(dtype):
    results = run(lambda x: (x * (tk.arange(len(x)) * 0.1), x + tk.where(x > 0, 0.1, 0.2)), np.ones(3, dtype))
    assert [result.dtype for result in results] == [dtype.dtype] * 2


def test_a_mask_too_large_for_float16_stays_finite():
    got = run(lambda x: tk.softmax(x + tk.where(x > 5, 0, -1e9)), np.ones(4, np.float16))
    assert_array_equal(got, 0.25)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_beside_16_bit_floats_is_a_float32(on, dtype):
    def uses(x, s, counts):
        return x * 65536.0, x * 0.1, x * s, x / (len(x) * 1001), x - 2049, x * counts, x >= s, x < 1e-9

    x, counts = torch.linspace(0, 0.9, 70).to(dtype), torch.arange(70) * 1001
    for ours, theirs in zip(run(uses, x, 1e-9, counts, on=on), uses(x.float(), 1e-9, counts)):
        assert torch.equal(ours, theirs.to(dtype if theirs.is_floating_point() else torch.bool))


def test_a_product_with_16_bit_floats_keeps_the_digits_of_integers():
    assert run(lambda x, counts: x @ counts, np.float16([1, 1]), np.int32([100_001, 2049])) == 102_050


def test_gradients_see_the_same_numbers():
    x = torch.ones(4, dtype=torch.float64, requires_grad=True)
    tk.kernel(lambda x: x * (tk.arange(len(x)) * 0.1))(x).sum().backward()
    assert_array_equal(x.grad, np.arange(4) * 0.1)
    x = torch.full((4,), 1e-3, dtype=torch.float16, requires_grad=True)
    tk.kernel(lambda x, s: x * s)(x, 1e5).backward(x.detach())
    assert torch.equal(x.grad, x.detach() * 1e5)


@pytest.mark.parametrize("dtype", [thorough("f32"), "f16"])
@pytest.mark.thorough
def test_ordinary_kernels_have_no_float64_arrays(dtype):
    def ordinary(x, mask, pixels):
        i, j = tk.arange(len(x))[:, None], tk.arange(x.shape[1])
        biases = -0.1 * abs(i - j) + tk.where(j <= i, 0, -1e9), (1.0 - mask) * -1e4, j - i, (j + 0.5) / len(x)
        angles = i * 10000.0 ** (-j / x.shape[1])
        scaled = x / len(x) * tk.cos(angles) * (pixels / 255 - 0.5) * (mask > 0.5) / mask.sum() * (pixels > 9).mean()
        return sum(biases, scaled)

    source = tk.kernel(ordinary).compile(f"{dtype}[M, N], i64[N], u8[N]").source
    assert not re.search(r"double \w+\[", source)
