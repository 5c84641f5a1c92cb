"""Floating-point instructions, bit for bit against exact rational arithmetic."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim.ptx_text import evaluate

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(name, seed, count=128):
    """Finite and non-zero: half of any magnitude, subnormals included, and half close enough to cancel."""
    rng, dtype = np.random.default_rng(seed), np.dtype(DTYPES[name])
    anything = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    anything = anything[np.isfinite(anything) & (anything != 0)][: count // 2 - 2]
    limits = ml_dtypes.finfo(dtype)
    near = rng.standard_normal(count // 2).astype(dtype)
    return np.concatenate([np.array([limits.max, limits.smallest_subnormal], dtype), anything, near])


def rounded(exact, name, mode):
    limits = ml_dtypes.finfo(DTYPES[name])
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    quantum = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    result = MODES[mode](exact / quantum) * quantum
    if abs(result) <= float(limits.max):
        return float(result)
    return (math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else float(limits.max)) * (1 if exact > 0 else -1)


def check_rounding(opcode, name, mode, function, *operands):
    rows = zip(*(operand.tolist() for operand in operands))
    want = [rounded(function(*map(Fraction, row)), name, mode) for row in rows]
    np.testing.assert_array_equal(evaluate(opcode, DTYPES[name], *operands).astype(float), want, opcode)


def assert_same(got, want):
    """Equal, counting the sign of zero, but not of NaN."""
    got, want = np.asarray(got, float), np.asarray(want, float)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def specials(name):
    """Every pair of the awkward values."""
    values = np.array([0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan], DTYPES[name])
    return values.repeat(8), np.tile(values, 8)


@pytest.mark.parametrize("name", DTYPES)
def test_arithmetic_is_correctly_rounded(name):
    is_half = name.endswith("16")
    for operation in OPERATIONS.keys() - ({"div"} if is_half else set()):
        operands = [samples(name, seed) for seed in range(3 if operation == "fma" else 2)]
        for mode in ["rn"] if is_half else MODES:
            check_rounding(f"{operation}.{mode}.{name}", name, mode, OPERATIONS[operation], *operands)


@pytest.mark.parametrize("name", DTYPES)
def test_fma_rounds_only_once(name):
    a, b = samples(name, 0)[64:], samples(name, 1)[64:]
    check_rounding(f"fma.rn.{name}", name, "rn", OPERATIONS["fma"], a, b, -(a * b))
    # The product is a tie, which an addend far too small for float64 to see must break.
    step = float(ml_dtypes.finfo(DTYPES[name]).eps)
    a, b = np.array([1 + step, 1 + 3 * step] * 2, DTYPES[name]), np.full(4, 1.5, DTYPES[name])
    c = np.array([1, 1, -1, -1], DTYPES[name]) * ml_dtypes.finfo(DTYPES[name]).smallest_subnormal
    check_rounding(f"fma.rn.{name}", name, "rn", OPERATIONS["fma"], a, b, c)


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("mode", MODES)
def test_roots_reciprocals_and_special_values(name, mode):
    a = np.abs(samples(name, 0))
    check_rounding(f"rcp.{mode}.{name}", name, mode, lambda a: 1 / a, a)
    check_rounding(f"sqrt.{mode}.{name}", name, mode, lambda a: Fraction(math.isqrt(int(a * 4**999)), 2**999), a)
    a, b = specials(name)
    assert_same(evaluate(f"mul.{mode}.{name}", a.dtype, a, b), a * b)
    assert_same(evaluate(f"add.{mode}.{name}", a.dtype, a, b), -(-a - b) if mode == "rm" else a + b)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_conversions_round(name, mode):
    for source in DTYPES:
        if np.dtype(DTYPES[source]).itemsize >= np.dtype(DTYPES[name]).itemsize and source != name:
            check_rounding(f"cvt.{mode}.{name}.{source}", name, mode, Fraction, samples(source, 0))
    rng, a = np.random.default_rng(0), samples(name, 1)
    a[-8:] = np.arange(-3.5, 4)
    assert_same(
        evaluate(f"cvt.{mode}i.{name}.{name}", a.dtype, a), [math.copysign(MODES[mode](x), x) for x in a.tolist()]
    )
    for integer in ("s8", "u16", "s32", "u32", "s64", "u64"):
        limits = np.iinfo(f"{integer[0].replace('s', 'i')}{int(integer[1:]) // 8}")
        whole = rng.integers(limits.min, limits.max, 64, limits.dtype, endpoint=True)
        check_rounding(f"cvt.{mode}.{name}.{integer}", name, mode, Fraction, whole)
        want = [max(min(MODES[mode](x), limits.max), limits.min) for x in a.tolist()]
        assert evaluate(f"cvt.{mode}i.{integer}.{name}", limits.dtype, a).tolist() == want


def test_nan_becomes_zero_or_the_top_bit():
    nan = np.array([np.nan], "f4")
    assert evaluate("cvt.rzi.s32.f32", "i4", nan) == 0
    assert evaluate("cvt.rzi.s64.f32", "i8", nan) == -(2**63)
    assert evaluate("cvt.rzi.u32.f64", "u4", nan.astype("f8")) == 2**31


@pytest.mark.parametrize("name", FP8)
def test_fp8_conversions_saturate(name):
    halves = np.arange(0, 2**16, 8, dtype="u2").view("f2")
    largest = float(ml_dtypes.finfo(FP8[name]).max)
    want = np.clip(halves, -largest, largest).astype(FP8[name])
    assert_same(evaluate(f"cvt.rn.satfinite.{name}x2.f16x2", "u2", halves.view("u4")).view(FP8[name]), want)
    upper, lower = halves[1::2].astype("f4"), halves[::2].astype("f4")
    assert_same(evaluate(f"cvt.rn.satfinite.{name}x2.f32", "u2", upper, lower).view(FP8[name]), want)
    codes = np.arange(256, dtype="u1")
    assert_same(evaluate(f"cvt.rn.f16x2.{name}x2", "u4", codes.view("u2")).view("f2"), codes.view(FP8[name]))


@pytest.mark.parametrize("name", FP8)
def test_fp8_conversions_of_bfloat16(name):
    brains, codes = np.linspace(-400, 400, 256).astype(DTYPES["bf16"]), np.arange(256, dtype="u1")
    got = evaluate(f"cvt.rn.satfinite.{name}x2.bf16x2", "u2", brains.view("u4"))
    assert_same(got.view(FP8[name]), brains.astype(FP8[name]))
    assert_same(evaluate(f"cvt.rn.bf16x2.{name}x2", "u4", codes.view("u2")).view(brains.dtype), codes.view(FP8[name]))


def test_packed_singles_act_as_two():
    a, b = samples("f32", 0), samples("f32", 1)
    for opcode, operands in {"add": [a, b], "mul.rz": [a, b], "fma.rn.ftz": [a, b, a]}.items():
        packed = evaluate(f"{opcode}.f32x2", "u8", *(operand.view("u8") for operand in operands))
        assert_same(packed.view("f4"), evaluate(f"{opcode}.f32", "f4", *operands))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_packed_halves_act_as_two(name):
    a, b = (np.concatenate([samples(name, seed), special]) for seed, special in enumerate(specials(name)))
    for opcode, operands in {
        "add": [a, b],
        "fma.rn.relu": [a, b, a],
        "max.NaN": [a, b],
        "abs": [a],
        "tanh.approx": [a],
    }.items():
        packed = evaluate(f"{opcode}.{name}x2", "u4", *(operand.view("u4") for operand in operands))
        assert_same(packed.view(a.dtype), evaluate(f"{opcode}.{name}", a.dtype, *operands))
    assert_same(evaluate(f"set.lt.{name}x2.{name}x2", "u4", a.view("u4"), b.view("u4")).view(a.dtype), a < b)
    wide = np.concatenate([samples("f32", 0), specials("f32")[0]])
    packed = evaluate(f"cvt.rn.{name}x2.f32", "u4", wide[1::2].copy(), wide[::2].copy())
    assert_same(packed.view(a.dtype), wide.astype(a.dtype))


@pytest.mark.parametrize("name", DTYPES)
def test_comparisons_and_extrema_of_special_values(name):
    a, b = specials(name)
    unordered = np.isnan(a) | np.isnan(b)
    for test in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, test)(a.astype(float), b.astype(float))
        np.testing.assert_array_equal(evaluate(f"setp.{test}.{name}", bool, a, b), holds & ~unordered)
        np.testing.assert_array_equal(evaluate(f"setp.{test}u.{name}", bool, a, b), holds | unordered)
    np.testing.assert_array_equal(evaluate(f"setp.nan.{name}", bool, a, b), unordered)
    for choose in (min, max):
        pairs = [[x for x in pair if x == x] or [np.nan] for pair in zip(a.tolist(), b.tolist())]
        want = np.array([choose(pair, key=lambda x: (x, math.copysign(1, x))) for pair in pairs])
        assert_same(evaluate(f"{choose.__name__}.{name}", a.dtype, a, b), want)
        if name != "f64":
            assert_same(evaluate(f"{choose.__name__}.NaN.{name}", a.dtype, a, b), np.where(unordered, np.nan, want))


def test_modifiers():
    a = np.array([1e-40, -1e-40, 0.5, -2, 3e38, np.nan], "f4")
    assert_same(evaluate("mul.f32", "f4", a, "0f3F800000"), a)
    assert_same(evaluate("mul.ftz.f32", "f4", a, "1.0"), [0.0, -0.0, *a[2:]])
    assert_same(evaluate("add.sat.f32", "f4", a, "0f00000000"), [a[0], 0, 0.5, 0, 1, 0])
    assert_same(evaluate("cvt.rn.relu.satfinite.f16.f32", "f2", a), [0, 0, 0.5, 0, 65504, np.nan])
    assert_same(evaluate("copysign.f32", "f4", a[:5], "2.0"), [2, -2, 2, -2, 2])
    assert_same(evaluate("cvt.rna.tf32.f32", "f4", np.array([1 + 2**-11, -1 - 2**-12], "f4")), [1 + 2**-10, -1])
    assert evaluate("testp.subnormal.f32", bool, a).tolist() == [True, True, False, False, False, False]
    assert evaluate("testp.finite.f32", bool, a).tolist() == [True] * 5 + [False]
    assert evaluate("ex2.approx.ftz.f32", "f4", np.array([-130], "f4")) == 0
    assert evaluate("ex2.approx.f32", "f4", np.array([-130], "f4")) == 2.0**-130
    assert evaluate("div.approx.f32", "f4", a[4:5], a[4:5]) == 0


def test_approximations_are_within_two_units():
    a = np.linspace(0.01, 9, 128, dtype="f4")
    references = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sqrt": np.sqrt}
    for name, reference in (references | {"rcp": np.reciprocal, "rsqrt": lambda a: a**-0.5}).items():
        want = reference(a.astype(float)).astype("f4")
        np.testing.assert_array_max_ulp(evaluate(f"{name}.approx.f32", "f4", a), want, 2)
