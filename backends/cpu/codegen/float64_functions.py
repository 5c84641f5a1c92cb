"""Elementary functions of float64 vectors, as Taylor series, good to a few units in the last place.

The power of two float32 numbers is here too, since its logarithm needs more digits than they have.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tkdsl.backends.cpu.codegen.elementary_functions import LN2, at_least, at_most, polynomial
from tkdsl.backends.cpu.llvm.registers import Register

LN2_PARTS = (0.6931471805598903, 5.497923018708371e-14)  # the first times any exponent is exact
ROUNDER = 1.5 * 2**52  # adding this leaves a whole number in the low bits
HALF_ROOT_BITS = 0x3FE6A09E667F3BCD  # those of sqrt(1 / 2)
EXPM1 = tuple(1 / math.factorial(n) for n in range(2, 14))  # (expm1(r) - r) / r^2, within ln 2 / 2 of 0
ATANH = tuple(2 / n for n in range(3, 23, 2))  # (2 atanh(s) - 2 s) / s^3, in s^2, within 0.172 of 0


def _power_of_two(whole: Register) -> Register:
    return ((whole + (ROUNDER + 1023)).bitcast("i64") << 52).bitcast("double")


def _rounded(x: Register) -> Register:
    return x + ROUNDER - ROUNDER


def _expm1_near_zero(x: Register, terms: int = len(EXPM1)) -> Register:
    return x.code.multiply_add(x * x, polynomial(x, EXPM1[:terms]), x)


def _reduced(x: Register) -> tuple[Register, Register]:
    """The whole n and the e for which exp(x) = 2^n (1 + e)."""
    whole = _rounded(x * (1 / LN2))
    for part in LN2_PARTS:
        x = x.code.multiply_add(whole, -part, x)
    return whole, _expm1_near_zero(x)


def _scaled(whole: Register, excess: Register) -> Register:
    """`2^whole (1 + excess)`, in two steps, so that each power is a normal number."""
    half = _rounded(whole * 0.5)
    return (excess + 1.0) * _power_of_two(half) * _power_of_two(whole - half)


def exp(x: Register) -> Register:
    return _scaled(*_reduced(at_most(at_least(x, -746.0), 710.0)))


def exp2(x: Register) -> Register:
    x = at_most(at_least(x, -1076.0), 1025.0)
    return _scaled(whole := _rounded(x), _expm1_near_zero((x - whole) * LN2))


def expm1(x: Register) -> Register:
    code, (whole, excess) = x.code, _reduced(at_most(at_least(x, -40.0), 710.0))
    power = _power_of_two(whole - 1.0)  # The half keeps it finite.
    half = code.multiply_add(power, excess, power - 0.5)
    return code.select(code.intrinsic("fabs", x) < 2.0**-54, x, half + half)


def tanh(x: Register) -> Register:
    excess = expm1(at_most(x.code.intrinsic("fabs", x), 20.0) * 2.0)
    return x.code.intrinsic("copysign", excess / (excess + 2.0), x)


def _split(x: Register, terms: int = len(ATANH)) -> tuple[Register, Register]:
    """The whole n and log(m), for a normal x = m 2^n whose m lies between 1 / sqrt(2) and sqrt(2)."""
    bits = x.bitcast("i64")
    biased = (bits + ((1023 << 52) - HALF_ROOT_BITS)).binary("lshr", 52)
    fraction = (bits - (biased - 1023 << 52)).bitcast("double") - 1.0
    ratio = fraction / (fraction + 2.0)
    square = ratio * ratio
    rest = x.code.multiply_add(ratio, square * polynomial(square, ATANH[:terms]) - fraction, fraction)
    return (biased | 1075 << 52).bitcast("double") - (2.0**52 + 1023), rest  # AVX2 cannot convert 64-bit integers.


def _with_special_cases(logarithm: Register, x: Register) -> Register:
    select, nan = x.code.select, x.code.constant("double", math.nan)
    return select(x < math.inf, select(x > 0.0, logarithm, select(x.compare("oeq", 0.0), -math.inf, nan)), x)


def _logarithm(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    select, is_subnormal = x.code.select, x < 2.0**-1022
    whole, rest = _split(select(is_subnormal, x * 2.0**52, x))
    return _with_special_cases(combine(select(is_subnormal, whole - 52.0, whole), rest), x)


def log(x: Register) -> Register:
    fma = x.code.multiply_add
    return _logarithm(x, lambda whole, rest: fma(whole, LN2_PARTS[0], fma(whole, LN2_PARTS[1], rest)))


def log2(x: Register) -> Register:
    return _logarithm(x, lambda whole, rest: x.code.multiply_add(rest, 1 / LN2, whole))


def log1p(x: Register) -> Register:
    """Compensates for the rounding error of `1 + x`."""
    code, rounded = x.code, x + 1.0
    logarithm = log(rounded)
    repaired = code.intrinsic("copysign", logarithm + (x - (rounded - 1.0)) / rounded, x)
    return code.select(code.intrinsic("fabs", x) < 1.0, repaired, logarithm)


def power(x: Register, y: Register) -> Register:
    """`x ** y` of float32, with C's special cases. Its error is 1e-10, so a result that float32 holds is exact."""
    code, select = x.code, x.code.select
    x, y = code.match(x, y)
    size = code.intrinsic("fabs", x)
    whole, rest = _split(wide := size.convert("fpext", "double"), terms=6)
    logarithm = _with_special_cases(code.multiply_add(rest, 1 / LN2, whole), wide)
    exponent = at_most(at_least(logarithm * y.convert("fpext", "double"), -160.0), 130.0)
    whole = _rounded(exponent)
    scaled = (_expm1_near_zero((exponent - whole) * LN2, terms=8) + 1.0) * _power_of_two(whole)
    result = select(size.compare("oeq", 1.0) & y.compare("oeq", y), 1.0, scaled.convert("fptrunc", "float"))
    is_whole, is_even = (code.intrinsic("floor", n).compare("oeq", n) for n in (y, y * 0.5))
    result = select(is_whole & ~is_even, code.intrinsic("copysign", result, x), result)
    result = select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return select(x.compare("oeq", 1.0) | y.compare("oeq", 0.0), 1.0, result)


SERIES: dict[str, Callable[[Register], Register]] = {
    routine.__name__: routine for routine in (exp, exp2, expm1, tanh, log, log2, log1p)
}
