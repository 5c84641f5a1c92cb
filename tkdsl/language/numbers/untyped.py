"""Floats that have met no float dtype yet, such as `arange(n) * 0.1`, and the precision that they are computed in.

NumPy computes them in float64. Here each is built twice, in float32 and in float64; the dtype that it meets picks one,
and dead-code elimination removes the other. The float32 form is rounded from the float64 one wherever computing it in
float32 would lose the digits of a large integer, or could land on the wrong side of a step.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from tkdsl.ir import sizes
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import DType, complex64, float32, float64
from tkdsl.language.numbers.magnitudes import EXACT_UP_TO, holds_exactly, magnitude
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Origin, Untyped, converted, operand

F = TypeVar("F", bound=Callable[..., Any])
UNBOUNDED = 1 << 64
_LARGEST_FLOAT16 = 65504
_FLOAT32_RANGE = (2.0**-126, 2.0**128)
_STEPS = ("floor", "ceil", "round", "floordiv", "mod")
_SCALINGS = ("where", "add", "sub", "mul", "neg", "minimum", "maximum")
_FORGETTING = ("exp", "exp2", "expm1", "sin", "cos", "atan2", "tanh", "erf")  # whose results lack integers' digits


def has_float_dtype(array: Array) -> bool:
    return array.dtype.is_float and not array.weak and not isinstance(array, Untyped)


def untyped(single: Value, double: Value, origin: Origin) -> Untyped:
    return Untyped(double if origin.default is float64 else single, single=single, double=double, origin=origin)


def origin_of(array: Array) -> Origin:
    if isinstance(array, Untyped):
        return array.origin
    if array.weak:
        return Origin(exceeds_float16=_LARGEST_FLOAT16 < abs(constant_of(array.value) or 0) < math.inf)
    return Origin(magnitude(array.value), unit=1)


def combined(origins: Sequence[Origin]) -> Origin:
    return Origin(
        sizes.maximum(*(origin.largest for origin in origins)),
        exceeds_float16=any(origin.exceeds_float16 for origin in origins),
        default=float64 if any(origin.default is float64 for origin in origins) else float32,
    )


def as_untyped(array: Array, default: DType | None = None) -> Untyped:
    """Convert integers, booleans or a Python number to an untyped float."""
    origin = origin_of(array)
    origin = replace(origin, default=default or origin.default)
    return untyped(converted(array, float32), converted(array, float64), origin)


def from_float64(array: Array) -> Untyped:
    """Makes float64 numbers untyped, so that they are rounded once, to the dtype that they meet."""
    return untyped(converted(array, float32), array.value, Origin())


def are_untyped(arrays: Sequence[Array]) -> bool:
    """Whether there are untyped floats among `arrays`, and no float dtype for them to take."""
    is_typed = any(has_float_dtype(array) or array.dtype is complex64 for array in arrays)
    return any(isinstance(array, Untyped) for array in arrays) and not is_typed


def has_many_digits(array: Array) -> bool:
    """Whether `array` is, or was made from, integers that float32 may not hold."""
    return not has_float_dtype(array) and not holds_exactly(float32, origin_of(array).largest)


def computed(name: str, operands: Sequence[Array], build: Callable[[DType], Value]) -> Untyped:
    """The result of an elementwise op, which `build` emits in a given dtype."""
    origins = [origin_of(array) for array in operands]
    origin = replace(combined(origins), unit=_unit(name, operands))
    if name not in _SCALINGS:
        origin = replace(origin, exceeds_float16=False, largest=0 if name in _FORGETTING else origin.largest)
    if name in ("add", "sub") and any(EXACT_UP_TO[float32] < abs(x) < math.inf for x in _constants(operands)):
        origin = replace(origin, largest=UNBOUNDED)
    double = build(float64)
    is_rounded = _needs_float64(name, operands, origin)
    return untyped(current().cast(double, float32) if is_rounded else build(float32), double, origin)


def _constants(operands: Sequence[Array]) -> list[float]:
    return [number for array in operands if array.weak and (number := constant_of(array.value)) is not None]


def _unit(name: str, operands: Sequence[Array]) -> float:
    """See `Origin.unit`."""
    arrays, constants = [array for array in operands if not array.weak], _constants(operands)
    if len(arrays) != 1 or len(constants) != len(operands) - 1:
        return 0
    unit = origin_of(arrays[0]).unit
    if name in ("neg", "abs"):
        return unit
    if name in ("add", "sub"):  # an offset this small cannot cancel an integer that float32 has rounded
        return unit if abs(constants[0]) <= unit * EXACT_UP_TO[float32] / 2 else 0
    if name == "mul":
        return unit * abs(constants[0])
    return unit / abs(constants[0]) if name == "div" and operands[1].weak and constants[0] else 0


def _needs_float64(name: str, operands: Sequence[Array], result: Origin) -> bool:
    least, greatest = _FLOAT32_RANGE
    if name in _STEPS or any(0 < abs(x) < least or greatest <= abs(x) < math.inf for x in _constants(operands)):
        return True
    if name in ("add", "sub"):
        return not result.unit and any(map(has_many_digits, operands))
    return name in ("sin", "cos", "pow") and has_many_digits(operands[-1])


def accumulated(operands: Sequence[Array], function: Callable[..., Array]) -> Untyped:
    """A sum, product or matmul of untyped floats. It runs in float64 if cancellation would expose float32's
    rounding."""

    def build(dtype: DType) -> Value:
        return function(*(Array(converted(array, dtype)) for array in operands)).value

    double = build(float64)
    single = current().cast(double, float32) if any(map(has_many_digits, operands)) else build(float32)
    return untyped(single, double, combined([origin_of(array) for array in operands]))


def keeps_untyped(function: F) -> F:
    """Decorates a function that only moves or selects its first argument's elements, so that they stay untyped."""
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def in_both_widths(*args: Any, **kwargs: Any) -> Any:
        item, *rest = args or [kwargs.pop(first)]
        if not isinstance(item, float | Array) or not operand(item).dtype.is_float or has_float_dtype(operand(item)):
            return function(item, *rest, **kwargs)
        x = as_untyped(operand(item))
        single, double = (function(Array(value), *rest, **kwargs).value for value in (x.single, x.double))
        return untyped(single, double, x.origin)

    return cast(F, in_both_widths)
