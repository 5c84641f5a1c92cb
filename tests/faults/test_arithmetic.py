"""Arithmetic that other kernel compilers have got wrong. Each kernel makes many checks, to share one compile."""

import ml_dtypes
import numpy as np
from frontend.kit import assert_same
from numpy.testing import assert_array_equal

import tkdsl as tk

NAN, INF = np.nan, np.inf


def test_integer_division_rounds_down_and_nothing_traps(run):
    def divide(a, b, n):
        out = tk.empty((9, len(a)), a.dtype)
        for t in tk.grid(tk.tiles(len(a))):
            x, y = a[t], b[t]
            rows = [x // y, x % y, x // -2, x % 4, x // 4, (t.index - 3) // n, -7 // 2 * 10 + 7 % -2, x >> y, x << y]
            for i, row in enumerate(rows):
                out[i, t] = row
        return out

    a, b = np.int32([-7, 7, 5, -(2**31), -1, -9]), np.int32([2, -2, 0, -1, 32, 70])
    with np.errstate(all="ignore"):
        expected = [a // b, a % b, a // -2, a % 4, a // 4, (np.arange(6) - 3) // -2, [-41] * 6, a >> b, a << b]
    assert_array_equal(run(divide, a, b, -2), expected)


def test_extremes_propagate_nan_and_ties_go_to_the_lowest_index(run):
    def extremes(x):
        parts = x.max(1), x.min(1), x.argmax(1), x.argmin(1), tk.maximum(x[:, 0], x[:, 1]), tk.relu(x[:, 1])
        return tk.stack([*parts, tk.clip(x[:, 1], 0, 2), tk.topk(x, 2).indices[:, 0]])

    x = np.float32([[1, NAN, 5], [NAN, 2, NAN], [4, 4, 4], [-INF, -INF, -INF], [-3, -2, -2]])
    parts = x.max(1), x.min(1), x.argmax(1), x.argmin(1), np.maximum(x[:, 0], x[:, 1]), np.maximum(x[:, 1], 0)
    assert_array_equal(run(extremes, x), [*parts, np.clip(x[:, 1], 0, 2), x.argmax(1)])


def test_a_float32_product_uses_tf32_only_when_asked(run):
    def products(a, b):
        return a @ b, tk.matmul(a, b, precision="tf32x3"), tk.matmul(a, b, precision="tf32")

    a = np.full((32, 32), 1 + 2**-20, np.float32)
    true, split, short = run(products, a, np.eye(32, dtype=np.float32))
    assert_same(true, a)
    assert_same(split, a)
    assert np.abs(short - a).max() <= 2**-20


def test_every_float16_rounds_to_fp8_alike(run):
    def narrow(x):
        e4m3, e5m2 = x.astype(tk.float8_e4m3fn), x.astype(tk.float8_e5m2)
        return e4m3, e5m2, e4m3.astype(tk.float32), e5m2.astype(tk.float32)

    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    e4m3, e5m2, *widened = run(narrow, x)
    for got, wide, largest in zip((e4m3, e5m2), widened, (448, 57344)):
        with np.errstate(invalid="ignore"):
            expected = x.astype(np.float32).clip(-largest, largest).astype(got.dtype)
        assert_array_equal(wide, expected.astype(np.float32))
        assert_same(got.view(np.uint8)[~np.isnan(wide)], expected.view(np.uint8)[~np.isnan(wide)])
    assert e5m2[x == 1.125] == 1 and e4m3[x == 1000] == 448


def test_bfloat16_is_added_as_numbers_and_sums_do_not_stall(run):
    x = np.zeros((3, 600), ml_dtypes.bfloat16)
    x[0, :2], x[1, :2], x[2] = [1, 2], [1, NAN], 1  # adding 1 to 256 changes nothing in bfloat16
    sums, running = run(lambda x: (x.sum(axis=1), x.cumsum(axis=1)[:, -1]), x)
    assert_same(sums, np.float32([3, NAN, 600]))
    assert_same(running, sums)


def test_scalars_arrive_in_their_own_width(run):
    def store(out, *, scalars):
        for i, scalar in enumerate(scalars):
            out[i] = scalar

    def arrive(out, a, b, c, d, e, f, g):
        store(out, scalars=(a, b, c, d, e, f, g >> 60))

    scalars = np.float16(3), np.float64(0.1), 2**40 + 1, np.int8(-5), True, ml_dtypes.bfloat16(1.5), np.uint64(15 << 60)
    run(arrive, out := np.zeros(7), *scalars)
    assert out.tolist() == [3, 0.1, 2**40 + 1, -5, 1, 1.5, 15]


def test_subnormals_signed_zeros_and_conversions_survive(run):
    def keep(x, one):
        rows = x * one, x / one, x + x, -x, x * 0, x - x, tk.round(x), x.astype(tk.int32), x.astype(tk.uint8)
        return tk.stack([*rows, (x * 2.0**109).astype(tk.float16), x != x, x < 0])

    x = np.float32([1e-40, -0.0, -2.5, 0.5, 3e9, -INF, NAN])
    with np.errstate(all="ignore"):
        whole = [0, 0, -2, 0, 2**31 - 1, -(2**31), 0], [0, 0, 0, 0, 255, 0, 0]
        expected = np.float32(
            [x, x, x + x, -x, x * 0, x - x, x.round(), *whole, np.float16(x * 2.0**109), x != x, x < 0]
        )
    got = run(keep, x, 1.0)
    assert_same(got, expected)
    assert_same(np.signbit(got[got == 0]), np.signbit(expected[expected == 0]))


def test_the_ptx_flushes_nothing_in_plain_arithmetic():
    assert ".ftz" not in tk.kernel(lambda x, y: x * y + x / y).compile("f32[N], f32").ptx
