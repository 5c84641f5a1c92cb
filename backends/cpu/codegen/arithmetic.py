"""The elementwise ops, on scalars or vectors of any width."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from tkdsl.backends.cpu.codegen.conversions import narrow, widen
from tkdsl.backends.cpu.codegen.elementary_functions import POLYNOMIALS, from_c_library
from tkdsl.backends.cpu.codegen.float64_functions import SERIES, power
from tkdsl.backends.cpu.llvm.registers import Register
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops.elementwise import ELEMENTWISE

Rule = Callable[..., Register]
_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "round": "rint", "sqrt": "sqrt"}  # on floats


def apply(name: str, dtype: DType, *operands: Register) -> Register:
    """The op `name` of `ELEMENTWISE`, on operands of `dtype`."""
    wide = [widen(operand, dtype) for operand in operands]
    if name in _ANY_KIND:
        result = _ANY_KIND[name](*wide)
    elif not dtype.is_float:
        result = _INTEGER[name](dtype.signed, *wide[0].code.match(*wide))
    elif name in _INTRINSICS:
        result = wide[0].code.intrinsic(_INTRINSICS[name], *wide)
    elif name in _FLOAT:
        result = _FLOAT[name](*wide)
    elif name in POLYNOMIALS and dtype.itemsize <= 4:
        result = POLYNOMIALS[name](*wide)
    elif name == "pow" and dtype.itemsize <= 4:
        result = power(*wide)
    elif name in SERIES:
        result = SERIES[name](*wide)
    else:
        result = from_c_library(name, *wide)
    return result if ELEMENTWISE[name].compares else narrow(result, dtype)


def is_power_of_two(number: Any) -> bool:
    return type(number) is int and number > 0 and number & number - 1 == 0


def floor_divide(signed: bool, a: Register, b: Register) -> Register:
    """Guards against division by zero and signed overflow, on which the hardware traps."""
    select, by_zero = a.code.select, b.compare("eq", 0)
    if b.lanes and b.text.startswith("%") and a.element != "i64":  # SIMD has only float division, which is exact here.
        top, bottom = (x.convert("sitofp" if signed else "uitofp", "double") for x in (a, select(by_zero, 1, b)))
        quotient = (a.code.intrinsic("floor", top / bottom) + 1.5 * 2**52).bitcast("i64")
        return select(by_zero, 0, quotient.convert("trunc", a.element))
    if not signed:
        return select(by_zero, 0, a.binary("udiv", select(by_zero, 1, b)))
    is_trivial = by_zero | b.compare("eq", -1)
    divisor = select(is_trivial, 1, b)
    quotient = a.binary("sdiv", divisor)
    left = a - quotient * divisor
    rounded_up = left.compare("ne", 0) & ((left ^ divisor) < 0)
    return select(is_trivial, a * b, quotient - rounded_up.convert("zext", a.element))


def _remainder(signed: bool, a: Register, b: Register) -> Register:
    return a.code.select(b.compare("eq", 0), 0, a - floor_divide(signed, a, b) * b)


def _shift(how: str, a: Register, b: Register) -> Register:
    """A count outside the width shifts everything out."""
    last = int(a.element[1:]) - 1
    if how == "ashr":
        return a >> a.code.intrinsic("umin", b, last)
    return a.code.select(b.compare("ule", last), a.binary(how, b), 0)


def _float_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """The floored quotient and the remainder, rounded as NumPy rounds them."""
    code, select = a.code, a.code.select
    left = from_c_library("fmod", a, b)
    adjust = left.compare("une", 0) & ((b < 0) ^ (left < 0))
    quotient = (a - left) / b
    quotient = select(adjust, quotient - 1.0, quotient)
    whole = code.intrinsic("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1.0, whole)
    whole = select(quotient.compare("oeq", 0), code.intrinsic("copysign", 0.0, a / b), whole)
    left = select(left.compare("oeq", 0), code.intrinsic("copysign", 0.0, b), select(adjust, left + b, left))
    return select(b.compare("oeq", 0), a / b, whole), left


def _extreme(a: Register, b: Register, is_maximum: bool) -> Register:
    """Propagates NaN, in two instructions on x86, where `llvm.maximum` takes six.

    The freeze keeps LLVM from merging the two selections, which would cost it the instruction for a maximum.
    """
    if (bound := b.number) is not None and not math.isnan(bound):  # Then one comparison serves.
        relation = ("ol" if is_maximum else "og") + ("t" if bound else "e")  # Of two zeros, the second is the result.
        return a.code.select(a.compare(relation, b), b, a)
    usual = a.code.select(a > b if is_maximum else a < b, a, b)
    return a.code.select(a.compare("uno", a), a, a.code.value(usual.element, usual.lanes, f"freeze {usual}"))


_ANY_KIND: dict[str, Rule] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}

_INTEGER: dict[str, Rule] = {
    "floordiv": floor_divide,
    "mod": _remainder,
    "maximum": lambda signed, a, b: a.code.intrinsic("smax" if signed else "umax", a, b),
    "minimum": lambda signed, a, b: a.code.intrinsic("smin" if signed else "umin", a, b),
    "abs": lambda signed, a: a.code.select(a < 0, -a, a) if signed else a,
    "shl": lambda signed, a, b: _shift("shl", a, b),
    "shr": lambda signed, a, b: _shift("ashr" if signed else "lshr", a, b),
    "eq": lambda signed, a, b: a.compare("eq", b),
    "ne": lambda signed, a, b: a.compare("ne", b),
    "lt": lambda signed, a, b: a.compare("slt" if signed else "ult", b),
    "le": lambda signed, a, b: a.compare("sle" if signed else "ule", b),
}

_FLOAT: dict[str, Rule] = {
    "fma": lambda a, b, c: a.code.multiply_add(a, b, c),
    "div": operator.truediv,
    "floordiv": lambda a, b: _float_divmod(a, b)[0],
    "mod": lambda a, b: _float_divmod(a, b)[1],
    "maximum": lambda a, b: _extreme(a, b, is_maximum=True),
    "minimum": lambda a, b: _extreme(a, b, is_maximum=False),
    "copysign": lambda a, b: a.code.intrinsic("copysign", a, b),
    "rsqrt": lambda x: 1.0 / x.code.intrinsic("sqrt", x),
    "eq": lambda a, b: a.compare("oeq", b),
    "ne": lambda a, b: a.compare("une", b),
    "lt": operator.lt,
    "le": operator.le,
}
