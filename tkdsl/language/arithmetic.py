"""Operators and elementwise functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir import sizes
from tkdsl.ir.analysis.index import ON_SIZES
from tkdsl.ir.analysis.value_ranges import RangeAnalysis
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import (
    FLOAT8_ADVICE,
    DType,
    Kind,
    bool_,
    complex64,
    convert,
    float16,
    float32,
    float64,
    int8,
    int64,
    widened,
)
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import Expr
from tkdsl.language.broadcasting import broadcast_together, common_dtype
from tkdsl.language.complex_rules import is_complex, on_complex
from tkdsl.language.numbers import overflow, python_numbers, untyped
from tkdsl.language.numbers.magnitudes import EXACT_UP_TO, magnitude
from tkdsl.language.numbers.python_numbers import is_python_integer, narrowed
from tkdsl.language.numbers.untyped import has_float_dtype, has_many_digits
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import (
    Array,
    Packed,
    Stored,
    Tile,
    Untyped,
    as_dtype,
    converted,
    integer,
    is_weak,
    operand,
    strong,
    what,
    wrap,
)

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_BOUNDS = ("minimum", "maximum")
_MIRRORED = {"gt": "lt", "ge": "le"}
_LONGEST_POWER_CHAIN = 8
_FLOAT_BASE = "make the base a float, with `astype(tk.float32)` or as in `2.0 ** n`"


def apply(name: str, *items: Any, **attributes: Any) -> Any:
    """One elementwise op, with promotion and broadcasting."""
    if name in _MIRRORED:
        return apply(_MIRRORED[name], *reversed(items))
    if name in ON_SIZES and all(isinstance(item, Expr) or type(item) is int for item in items):
        size = ON_SIZES[name](*items)
        overflow.check_arithmetic(name, items, size)
        return size
    if name in ("add", "sub") and isinstance(tile := items[0], Tile):
        return tile.shifted(ON_SIZES[name](0, integer(items[1], "a tile's offset")))
    if name == "add" and isinstance(items[1], Tile):
        return apply(name, *reversed(items))
    if any(map(is_complex, items)):
        return on_complex(name, *(item.read() if isinstance(item, Stored) else item for item in items))

    arrays = [operand(item) for item in items]
    if any(array.dtype.is_float8 for array in arrays):
        raise CompileError(f"cannot compute with {' and '.join(map(what, arrays))}", hint=FLOAT8_ADVICE)
    weak = all(array.weak for array in arrays)
    if name == "shl" and all(map(is_python_integer, arrays)):
        overflow.check_shift(*arrays)
    if len(arrays) == 2 and arrays[0].weak != arrays[1].weak:
        number, array = arrays if arrays[0].weak else reversed(arrays)
        if ELEMENTWISE[name].compares and not array.dtype.is_float and number.dtype is not bool_:
            return Array(python_numbers.compare(name, arrays))
        if array.dtype.kind is Kind.INTEGER and name in _BOUNDS and is_python_integer(number):
            arrays[arrays.index(number)] = python_numbers.as_bound(name, number, array.dtype)
    dtype = common_dtype(arrays, weak)
    if dtype is bool_ and not weak:
        name = _ON_BOOLS.get(name, name)
    kinds = ELEMENTWISE[name].kinds
    if dtype.kind > max(kinds):
        hint = "bitwise operators bind tighter than comparisons: write `(a < b) & (c < d)`"
        hint = "`^` is exclusive or; a power is `**`" if name == "xor" else hint
        raise CompileError(
            f"this operator needs integers or booleans, not {' and '.join(map(what, arrays))}", hint=hint
        )
    if dtype.kind not in kinds:
        dtype = int64 if Kind.INTEGER in kinds else float64 if weak else float32

    def build(working: DType) -> Value:
        return current().elementwise(name, *broadcast_together(arrays, [working] * len(arrays)), **attributes)

    if weak or not dtype.is_float:
        return wrap(build(dtype), weak)
    if not any(map(has_float_dtype, arrays)):
        return Array(build(float64)) if ELEMENTWISE[name].compares else untyped.computed(name, arrays, build)
    result = build(_working_dtype(name, arrays, dtype))
    return Array(result if ELEMENTWISE[name].compares else current().cast(result, dtype))


def _working_dtype(name: str, arrays: Sequence[Array], dtype: DType) -> DType:
    """The float dtype in which an op is computed: wide enough for its integer and untyped operands."""
    others = [array for array in arrays if not has_float_dtype(array)]
    if dtype is float64 or name in _BOUNDS or all(_is_exact_in(dtype, array) for array in others):
        return dtype
    if ELEMENTWISE[name].compares or name in ("add", "sub", "floordiv", "mod"):
        is_needed = ELEMENTWISE[name].compares or not isinstance(others[0], Untyped)
        is_dwarfed = dtype is float16 and name not in ("floordiv", "mod")  # by any integer that float32 rounds
        if is_needed and not is_dwarfed and has_many_digits(others[0]):
            return float64
    return widened(dtype)


def _is_exact_in(dtype: DType, array: Array) -> bool:
    if array.weak and (number := constant_of(array.value)) is not None:
        return bool(float(convert(float(number), dtype)) == number)
    return not array.dtype.is_float and sizes.at_most(magnitude(array.value), EXACT_UP_TO[dtype])


def power(base: Any, exponent: Any) -> Any:
    base = base if is_weak(base) else operand(base)
    kind = max(operand(base).dtype.kind, operand(exponent).dtype.kind)
    if type(exponent) in (int, float) and exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    whole = type(exponent) is int or (type(exponent) is float and exponent.is_integer())
    if kind is Kind.COMPLEX:
        if not whole:
            return on_complex("pow", base, exponent)
        product = _unrolled_power(base, max(int(exponent), -int(exponent)))
        return product if exponent >= 0 else apply("div", 1, product)
    if whole and (0 <= exponent <= _LONGEST_POWER_CHAIN or kind < Kind.FLOAT):
        if exponent < 0 and not is_weak(base):
            raise CompileError("an integer array has no negative powers", hint=_FLOAT_BASE)
        if exponent >= 0:
            return _unrolled_power(base if operand(base).dtype.kind == kind else apply("mul", base, 1.0), int(exponent))
        kind = Kind.FLOAT
    if kind is Kind.FLOAT or (is_weak(base) and isinstance(exponent, Expr) and not sizes.at_most(0, exponent)):
        return apply("pow", base, exponent)  # as in Python, `2 ** -n` is a float
    return _integer_power(base, exponent)


def _integer_power(base: Any, exponent: Any) -> Any:
    """Exponentiation by squaring, which is exact and wraps on overflow."""
    weak = is_weak(base) and is_weak(exponent)
    dtype = common_dtype([operand(base), operand(exponent)], False)
    dtype = int8 if dtype is bool_ else dtype
    bits, square = (Array(narrowed(operand(item), dtype)) for item in (exponent, base))
    result = astype(1, dtype)
    if weak:
        overflow.check_power(operand(base), operand(exponent))
    if type(base) is int and base == 2:
        result = operand(apply("shl", result, bits))
    else:
        for bit in range(8 * dtype.itemsize):
            result = where(apply("and", apply("shr", bits, bit), 1), apply("mul", result, square), result)
            square = apply("mul", square, square)
    _refuse_negative(operand(exponent), result.value)
    return wrap(result.value, weak)


def _refuse_negative(exponent: Array, result: Value) -> None:
    scope, summary = current(), "integers have no negative powers"
    if RangeAnalysis().is_not_negative(exponent.value):
        return
    holds = truth(apply("le", 0, exponent)).value
    if scope.is_decided_at_launch(holds):
        scope.check(holds, summary)
    else:
        message, subject = f"{summary}, and this exponent is {{}}", result if result.shape == holds.shape else None
        scope.expect(holds, message, [exponent.value], _FLOAT_BASE, summary=summary, subject=subject)


def _unrolled_power(base: Any, count: int) -> Any:
    if count <= 1:
        return base if count else where(True, 1, base)
    half = _unrolled_power(base, count // 2)
    square = apply("mul", half, half)
    return apply("mul", square, base) if count % 2 else square


def truth(item: Any) -> Array:
    array = operand(item)
    return Array(converted(array, bool_), array.weak)


def _function(name: str) -> Callable[..., Any]:
    def unary(x: Any) -> Any:
        rounds_an_integer = name in ("floor", "ceil", "round") and not operand(x).dtype.is_inexact
        return x if rounds_an_integer and is_weak(x) else operand(x) if rounds_an_integer else apply(name, x)

    def binary(x1: Any, x2: Any) -> Any:
        return apply(name, x1, x2)

    function = unary if ELEMENTWISE[name].arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`."
    return builtin(function)


maximum, minimum, abs, floor, ceil, round = map(_function, ("maximum", "minimum", "abs", "floor", "ceil", "round"))
exp, exp2, expm1, log, log2, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, sin, cos, tanh, erf = map(_function, ("sqrt", "rsqrt", "sin", "cos", "tanh", "erf"))
log10, atan2, hypot, copysign = map(_function, ("log10", "atan2", "hypot", "copysign"))


@builtin
def astype(x: Any, dtype: Any) -> Array:
    """Convert, rounding to nearest even. Floats truncate and saturate to integers."""
    if isinstance(x, Packed):
        return Array(x.dtype.decode(operand(x.codes).value, as_dtype(dtype)))
    if dtype is float and not has_float_dtype(array := operand(x)):
        return untyped.as_untyped(array, float64)
    return Array(converted(operand(x), as_dtype(dtype)))


def assigned(item: Any, dtype: DType) -> Value:
    """`item` as the elements of an array of `dtype`. Unlike `astype`, this never wraps a Python integer."""
    return astype(item, dtype).value if isinstance(item, Packed) else narrowed(operand(item), dtype)


@builtin
def bitcast(x: Any, dtype: Any) -> Array:
    """The same bits, read as another dtype of the same width."""
    value, target = strong(x), as_dtype(dtype)
    if value.dtype.itemsize != target.itemsize or not {bool_, complex64}.isdisjoint((value.dtype, target)):
        hint = "both must be real numbers of one width; `tk.unpack` splits integers into narrower fields"
        raise CompileError(f"cannot bitcast {value.dtype} to {target}", hint=hint)
    return Array(value if value.dtype is target else current().elementwise("bitcast", value, dtype=target))


@builtin
def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds, else `y`."""
    if is_complex(x) or is_complex(y):
        return on_complex("where", truth(condition), x, y)
    arrays = [truth(condition), operand(x), operand(y)]
    weak = all(array.weak for array in arrays)
    dtype = common_dtype(arrays[1:], weak)

    def build(working: DType) -> Value:
        return current().elementwise("where", *broadcast_together(arrays, [bool_, working, working]))

    if dtype.is_float and not weak and not any(map(has_float_dtype, arrays[1:])):
        return untyped.computed("where", arrays[1:], build)
    return wrap(build(dtype), weak)


def _without_gradient(x: Array) -> Array:
    return bitcast(bitcast(x, f"int{8 * x.dtype.itemsize}"), x.dtype)


@builtin
def clip(a: Any, min: Any = None, max: Any = None) -> Any:
    """Limit `a` to a range; either end may be None."""
    if all(isinstance(bound, Array | Stored) for bound in (min, max)) and has_float_dtype(low := operand(min)):
        min = where(apply("eq", low, max), _without_gradient(low), low)  # torch gives equal bounds none
    raised = operand(a) if min is None else apply("maximum", a, min, tie=0)
    return raised if max is None else apply("minimum", raised, max, tie=0)


@builtin
def sign(x: Any) -> Any:
    """-1, 0 or 1; NaN stays NaN."""
    x = operand(x)
    if is_complex(x):
        return on_complex("sign", x)
    rest = floor(x)  # only 0 and NaN are left, and unlike `x` itself it has no gradient
    return where(apply("gt", x, 0), 1, where(apply("lt", x, 0), -1, rest) if x.dtype.signed else rest)


@builtin
def isnan(x: Any) -> Any:
    """Whether each element is NaN."""
    x = operand(x)
    return apply("ne", x, x)


@builtin
def isinf(x: Any) -> Any:
    """Whether each element is infinite."""
    return on_complex("isinf", x) if is_complex(x) else apply("eq", abs(x), float("inf"))


@builtin
def isfinite(x: Any) -> Any:
    """Whether each element is neither infinite nor NaN."""
    return on_complex("isfinite", x) if is_complex(x) else apply("lt", abs(x), float("inf"))
