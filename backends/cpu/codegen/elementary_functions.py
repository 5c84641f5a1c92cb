"""Elementary functions of float32 vectors, as minimax polynomials. Each is good to about 1e-6 relative."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tkdsl.backends.cpu.llvm.registers import Operand, Register, Variable

LN2 = math.log(2)
PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
LARGEST_REDUCIBLE = 1e5  # three parts of pi reduce an angle up to this size exactly enough
ROUNDER = 1.5 * 2**23  # adding this leaves a whole number in the low bits

# Coefficients, from the constant term up.
EXP = (1.0, 1.00000596, 0.499870837, 0.167554903, 0.0390626481, 0.0116693664)  # exp(r) on [0, ln 2]
EXP2 = tuple(coefficient * LN2**power for power, coefficient in enumerate(EXP))
EXPM1 = (0.49999998, 0.16666543, 0.0416672, 0.00836654, 0.00138825)  # (expm1(r) - r) / r^2, within ln 2 / 2 of 0
LOG1P = (1.0, -0.500002878, 0.333350911, -0.249733854, 0.198939959, -0.1720156, 0.162789893, -0.103479888)
# (erfc(x) ^ (-1 / 16) - 1) / x, on [0, 4]
ERF = (0.0705237119, 0.0422745143, 0.0092992343, 0.000102944741, 0.000317761803, 2.65271461e-05, 2.5246556e-06)
SIN = (1.0, -0.166666595, 0.00833305993, -0.000198088493, 2.60357111e-06)  # sin(r) / r, in r^2, on [0, 1.6]
# atan(r) / r, in r^2, on [0, 1]
ATAN = (1.0, -0.333323916, 0.19974214, -0.140413269, 0.0996847035, -0.0602030855, 0.0247340278, -0.00482252327)


def from_c_library(name: str, *operands: Register) -> Register:
    """The C library's function, one lane at a time."""
    code = operands[0].code
    vectors = code.match(*operands)
    element, lanes = vectors[0].element, vectors[0].lanes
    name += "f" if element == "float" else ""
    if not lanes:
        return code.call(name, *vectors, returns=element)
    slots = [Variable(vector).address for vector in vectors]
    with code.count(0, lanes) as lane:
        places = [slot.offset(lane, element) for slot in slots]
        code.store(code.call(name, *(code.load(place, element) for place in places), returns=element), places[0])
    return code.load(slots[0], element, lanes)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    *rest, second, first = coefficients
    total = x.code.multiply_add(x, first, second)
    for coefficient in reversed(rest):
        total = x.code.multiply_add(total, x, coefficient)
    return total


def at_most(x: Register, limit: Operand) -> Register:
    """Keeps NaN, as does `at_least`."""
    return x.code.select(x > limit, limit, x)


def at_least(x: Register, limit: Operand) -> Register:
    return x.code.select(x < limit, limit, x)


def _power_of_two(whole: Register) -> Register:
    """0 for -127, and infinity for 128."""
    return ((whole + (ROUNDER + 127)).bitcast("i32") << 23).bitcast("float")


def exp(x: Register) -> Register:
    x = at_most(at_least(x, -88.0), 89.0)
    whole = x.code.intrinsic("floor", x * (1 / LN2))
    return polynomial(x.code.multiply_add(whole, -LN2, x), EXP) * _power_of_two(whole)


def exp2(x: Register) -> Register:
    x = at_most(at_least(x, -127.0), 128.0)
    whole = x.code.intrinsic("floor", x)
    return polynomial(x - whole, EXP2) * _power_of_two(whole)


def _half_expm1(x: Register, scale: float) -> Register:
    """`expm1(scale * x) / 2`, for products between -87 and 89. The half keeps the power of two finite."""
    fma, magic = x.code.multiply_add, ROUNDER + 126
    shifted = fma(x, scale / LN2, magic)
    rest, power = fma(shifted - magic, -LN2 / scale, x), (shifted.bitcast("i32") << 23).bitcast("float")
    near = polynomial(rest, [scale, *(coefficient * scale**n for n, coefficient in enumerate(EXPM1, 2))]) * rest
    return fma(power, near, power - 0.5)


def expm1(x: Register) -> Register:
    half = _half_expm1(at_most(at_least(x, -20.0), 89.0), 1.0)
    return x.code.intrinsic("copysign", half + half, x)


def _logarithm(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    """`combine` takes e and log(m), where x = m * 2^e and m lies between 1 / sqrt(2) and sqrt(2)."""
    select, is_subnormal = x.code.select, x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**23, x).bitcast("i32")
    exponent = bits - 0x3F3504F3 >> 23
    fraction = (bits - (exponent << 23)).bitcast("float") - 1.0
    exponent = select(is_subnormal, exponent - 23, exponent)
    result = combine(exponent.convert("sitofp", "float"), fraction * polynomial(fraction, LOG1P))
    result = select(x > 0.0, result, select(x.compare("oeq", 0.0), -math.inf, x.code.constant("float", math.nan)))
    return select(x < math.inf, result, x)


def log(x: Register) -> Register:
    return _logarithm(x, lambda exponent, rest: x.code.multiply_add(exponent, LN2, rest))


def log2(x: Register) -> Register:
    return _logarithm(x, lambda exponent, rest: x.code.multiply_add(rest, 1 / LN2, exponent))


def log10(x: Register) -> Register:
    """A result that is all but whole is made so, since the logarithm of a power of ten must be exact."""
    code = x.code
    result = _logarithm(x, lambda exponent, rest: code.multiply_add(exponent, math.log10(2), rest * math.log10(math.e)))
    whole = code.intrinsic("rint", result)
    return code.select(code.intrinsic("fabs", result - whole) < code.intrinsic("fabs", whole) * 1.5e-7, whole, result)


def log1p(x: Register) -> Register:
    """Compensates for the rounding error of `1 + x`."""
    rounded = x + 1.0
    logarithm, needs_repair = log(rounded), x.code.intrinsic("fabs", x) < 1.0
    repaired = x.code.intrinsic("copysign", logarithm + (x - (rounded - 1.0)) / rounded, x)
    return x.code.select(needs_repair, repaired, logarithm)


def _from_odds(odds: Register, x: Register) -> Register:
    """The f(x) for which `odds` is |f| / (1 - |f|). This one formula is accurate near 0 and 1, and never passes 1."""
    return x.code.intrinsic("copysign", odds / (odds + 1.0), x)


def tanh(x: Register) -> Register:
    return _from_odds(_half_expm1(at_most(x.code.intrinsic("fabs", x), 10.0), 2.0), x)


def erf(x: Register) -> Register:
    size = at_most(x.code.intrinsic("fabs", x), 4.0)
    odds = size * polynomial(size, ERF)
    for _ in range(4):
        odds *= odds + 2.0  # which squares 1 + odds
    return _from_odds(odds, x)


def _sinusoid(name: str, x: Register) -> Register:
    """Cody-Waite range reduction by pi. A vector that holds a huge angle falls back to the C library."""
    code, is_cosine = x.code, name == "cos"
    angle, phase = code.intrinsic("fabs", x), 0.5 if is_cosine else 0.0
    shifted = code.multiply_add(angle, 1 / math.pi, phase) + ROUNDER
    half_turns, rest = shifted - ROUNDER - phase, angle
    for part in PI_PARTS:
        rest = code.intrinsic("fma", half_turns, -part, rest)
    sign = shifted.bitcast("i32") << 31
    sign = sign if is_cosine else sign ^ x.bitcast("i32") & 1 << 31
    result = Variable(((rest * polynomial(rest * rest, SIN)).bitcast("i32") ^ sign).bitcast("float"))
    is_huge = angle > LARGEST_REDUCIBLE
    with code.when(is_huge.bitcast(f"i{x.lanes or 1}", 0).compare("ne", 0)):
        result.set(code.select(is_huge, from_c_library(name, x), result.get()))
    return result.get()


def atan2(y: Register, x: Register) -> Register:
    """Finds the angle in the first octant, and reflects it."""
    code = x.code
    y, x = code.match(y, x)
    rise, run = code.intrinsic("fabs", y), code.intrinsic("fabs", x)
    is_steep = rise > run
    ratio = code.select(is_steep, run, rise) / code.select(is_steep, rise, run)
    ratio = code.select(rise.compare("oeq", run), code.select(rise > 0.0, 1.0, rise), ratio)  # not 0 / 0 or inf / inf
    angle = ratio * polynomial(ratio * ratio, ATAN)
    angle = code.select(is_steep, math.pi / 2 - angle, angle)
    return code.intrinsic("copysign", code.select(x.bitcast("i32") < 0, math.pi - angle, angle), y)


def hypot(a: Register, b: Register) -> Register:
    """In float64, which holds the squares. An infinity wins over a NaN."""
    code = a.code
    a, b = (code.intrinsic("fabs", x) for x in code.match(a, b))
    x, y = a.convert("fpext", "double"), b.convert("fpext", "double")
    length = code.intrinsic("sqrt", code.multiply_add(x, x, y * y)).convert("fptrunc", "float")
    return code.select(a.compare("oeq", math.inf) | b.compare("oeq", math.inf), math.inf, length)


POLYNOMIALS: dict[str, Callable[..., Register]] = {
    **{routine.__name__: routine for routine in (exp, exp2, expm1, log, log2, log10, log1p, tanh, erf, atan2, hypot)},
    "sin": lambda x: _sinusoid("sin", x),
    "cos": lambda x: _sinusoid("cos", x),
}
