"""Every elementwise op, cast, reduction and matmul, in every dtype, against the interpreter."""

import itertools

import numpy as np
import pytest
from cpu.kit import ARCHES, agrees, random, sample

import tkdsl as tk
from tkdsl.ir.dtypes import DTYPES, Kind, convert

NUMBERS = [dtype for dtype in DTYPES if dtype is not tk.bool]
USUAL = [tk.float32, tk.float16, tk.int8, tk.uint32, tk.int64]
EXACT = {
    Kind.BOOL: (lambda a, b: a & b, lambda a, b: a | ~b, lambda a, b: a ^ b, lambda a, b: a == b),
    Kind.INTEGER: (
        *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // b, lambda a, b: a % b),
        *(lambda a, b: a << b, lambda a, b: a >> b, lambda a, b: (a & b) ^ ~(a | 5), lambda a, b: abs(a) - -b),
        *(lambda a, b: a < b, lambda a, b: a >= b, lambda a, b: a != b, tk.maximum, tk.minimum),
    ),
    Kind.FLOAT: (
        *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a // b),
        *(lambda a, b: a % b, lambda a, b: tk.where(a < b, -a, abs(b)), lambda a, b: tk.sqrt(a), tk.maximum),
        *(lambda a, b: tk.floor(a), lambda a, b: tk.ceil(a), lambda a, b: tk.round(a), tk.minimum),
        *(lambda a, b: a == b, lambda a, b: a != b, lambda a, b: a >= b),
    ),
}


def awkward(dtype):
    """The numbers at which operations tend to go wrong."""
    if dtype is tk.bool:
        return np.array([False, True])
    if dtype.is_float:
        numbers = [0, 0.5, 1, 1.5, 2.5, 7, 127.9, 128, 255.5, 65504, 65520, 2.0**31, 2.0**63, 2.0**64, 3e38, np.inf]
        numbers += [1e-7, 6e-8, 2.98e-8, 1e-40, 1 + 2.0**-11, 1 + 2.0**-11 + 2.0**-40]
        with np.errstate(over="ignore"):
            return np.array([*numbers, *(-float(x) for x in numbers), np.nan]).astype(dtype)
    low, high = dtype.limits
    return np.array([n for n in (low, low + 1, -7, -1, 0, 1, 3, 7, 8, 31, 32, 64, high - 1, high) if n >= low], dtype)


@tk.kernel
def each(a, b, *, functions):
    return [function(a, b) for function in functions]


def assert_identical(got, expected):
    for i, (x, y) in enumerate(zip(got, expected, strict=True)):
        assert x.dtype == y.dtype
        wide = np.float64 if "float" in x.dtype.name else x.dtype
        np.testing.assert_array_equal(x.astype(wide), y.astype(wide), err_msg=f"result {i}")


@pytest.mark.parametrize("dtype", sample([*USUAL, tk.bool], [d for d in DTYPES if not d.is_float8]), ids=str)
@pytest.mark.sampled(2)
def test_arithmetic_is_exact(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    expected = each.on("interpreter")(a, b, functions=EXACT[dtype.kind])
    for arch in {None, ARCHES[-1]} if dtype is tk.float16 else [None]:
        assert_identical(each.on("cpu", arch=arch)(a, b, functions=EXACT[dtype.kind]), expected)


@tk.kernel
def to_every_dtype(x):
    return [x.astype(dtype) for dtype in DTYPES]


@pytest.mark.parametrize("dtype", sample([*USUAL, tk.float64, tk.float8_e5m2], DTYPES), ids=str)
@pytest.mark.sampled(3)
def test_casts_are_exact(dtype):
    x = np.concatenate([awkward(dtype), random((100,), dtype)])
    assert_identical(to_every_dtype(x), to_every_dtype.on("interpreter")(x))


@pytest.mark.parametrize("arch", ARCHES)
def test_every_half_widens_and_every_midpoint_rounds_to_even(arch):
    cast = tk.kernel(lambda x, *, dtype: x.astype(dtype)).on("cpu", arch=arch)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(cast(halves, dtype=tk.float32), halves.astype(np.float32))
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    midpoints = (ordered[1:] + ordered[:-1]) / 2
    x = np.concatenate([midpoints, np.nextafter(midpoints, 1e9), np.nextafter(midpoints, -1e9)])
    np.testing.assert_array_equal(cast(x, dtype=tk.float16), x.astype(np.float16))


@pytest.mark.parametrize("arch", [None, ARCHES[-1]])
@pytest.mark.parametrize("dtype", [tk.float8_e4m3fn, tk.float8_e5m2], ids=str)
def test_fp8_converts_bit_for_bit(dtype, arch):
    cast = tk.kernel(lambda x, *, dtype: x.astype(dtype)).on("cpu", arch=arch)
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    wide, expected = cast(codes, dtype=tk.float32), convert(codes, tk.float32)
    np.testing.assert_array_equal(wide, expected)
    np.testing.assert_array_equal(np.signbit(wide), np.signbit(expected))
    x = ((np.arange(1 << 16, dtype=np.uint32) << 16) + np.uint32([[0], [1], [0xFFFF]])).view(np.float32)
    np.testing.assert_array_equal(cast(x, dtype=dtype).view(np.uint8), convert(x, dtype).view(np.uint8))


def test_bitcasts_keep_every_bit():
    x = random((99,), np.uint32)
    floats, halves = tk.kernel(lambda x: (x.bitcast(tk.float32), x.astype(tk.int16).bitcast(tk.float16)))(x)
    assert (floats.tobytes(), halves.tobytes()) == (x.tobytes(), x.astype(np.int16).tobytes())


@pytest.mark.parametrize("dtype", sample([tk.float64, tk.bfloat16], [tk.float32, tk.float16]), ids=str)
def test_functions_of_each_float(dtype):
    def functions(x):
        return tk.exp(x), tk.log1p(abs(x)), tk.sin(x) + tk.cos(x) / 8, tk.erf(x), tk.rsqrt(abs(x)), abs(x) ** x

    agrees(functions, random((75,), dtype))


@pytest.mark.parametrize(
    ("dtype", "axis"),
    sample(
        [(tk.float64, 0), (tk.float32, (0, 2)), (tk.int8, 2), (tk.bool, 0)],
        itertools.product([tk.float64, tk.float32, tk.int8, tk.uint32, tk.int64, tk.bool], [0, 2, (0, 2)]),
    ),
    ids=str,
)
@pytest.mark.sampled(2)
def test_reductions(dtype, axis):
    def reductions(x):
        out = [tk.empty_like(y) for y in (x.max(axis), x.min(axis), x.sum(axis), x.prod(axis))]
        for _ in tk.grid(1):
            tile = x[:, :, :]
            out[0][...], out[1][...] = tile.max(axis), tile.min(axis)
            out[2][...], out[3][...] = tile.sum(axis), tile.prod(axis)
        return out

    agrees(reductions, random((3, 2, 75), dtype))


def test_extremes_propagate_nan_from_any_position():
    x = random((131, 131))
    np.fill_diagonal(x, np.nan)
    for result in tk.kernel(lambda x: (x.max(0), x.max(1), x.min(0), x.min(1)))(x):
        assert np.isnan(result).all()


@pytest.mark.parametrize("dtype", sample([tk.float64, tk.bfloat16, tk.int32], NUMBERS), ids=str)
def test_matmuls(dtype):
    agrees(lambda a, b: a @ b, random((37, 45), dtype), random((45, 83), dtype))


@pytest.mark.parametrize("dtypes", [(tk.uint8, tk.int8), (tk.float8_e4m3fn, tk.float8_e5m2)], ids=str)
def test_matmuls_of_unlike_bytes(dtypes):
    agrees(lambda a, b: (a @ b, a[0] @ b), random((37, 45), dtypes[0]), random((45, 83), dtypes[1]))


@pytest.mark.parametrize(
    ("arch", "orders"), sample([(None, "CF"), (ARCHES[-1], "FC")], itertools.product(ARCHES, ["CF", "FC"]))
)
def test_matmuls_of_bytes_in_each_layout(arch, orders):
    a, b = (np.asarray(random(shape, np.int8), order=order) for shape, order in zip([(70, 301), (301, 50)], orders))
    agrees(lambda a, b: a @ b, a, b, arch=arch)


def test_a_scaled_score_equals_its_own_maximum():
    """Were the scaling fused into the subtraction alone, the largest weight would overflow."""
    weights = tk.kernel(lambda x: tk.softmax(x * 0.3, axis=1))(random((4, 100)) * 1e12)
    np.testing.assert_allclose(weights.max(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("arch", sample([None], ARCHES))
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), sample([(7, 45, 83)], [(2, 16, 5), (12, 100, 600), (8, 3, 32)]), ids=str
)
def test_few_rows_multiply_weights_where_they_lie(rows, depth, columns, arch):
    def project(x, w):
        out = tk.empty((rows, w.shape[1]), x.dtype)
        for n in tk.grid(tk.tiles(w.shape[1])):
            total = tk.zeros((rows, n), x.dtype)
            for k in tk.tiles(len(w), size=16):
                total += x[:rows, k] @ w[k, n]
            out[:, n] = tk.maximum(total, 0)
        return out

    agrees(project, random((rows, depth)), random((depth, columns)), arch=arch)
