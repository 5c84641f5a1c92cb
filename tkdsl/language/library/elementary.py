"""Elementary functions that follow from the primitive ones.

Each keeps NumPy's infinities, NaNs and signed zeros, and overflows only where its result does. Neither side of a
`where` may overflow at a finite argument either, because its gradient would then be `0 * inf`.
"""

from __future__ import annotations

import math
from typing import Any

from tkdsl.language import arithmetic as tk
from tkdsl.language.library.support import as_array, dtype_of, float_function, floating, rounded_like

# fmt: off
__all__ = [  # noqa: RUF022
    "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "logaddexp", "trunc", "signbit",
    "nextafter", "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh",
]
# fmt: on
HUGE = 2.0**60  # float32 holds its square, and even float64 cannot add 1 to it


@float_function
def tan(x: Any) -> Any:
    """The tangent."""
    return tk.sin(x) / tk.cos(x)


@float_function
def asin(x: Any) -> Any:
    """The inverse sine."""
    return tk.atan2(x, tk.sqrt((1 - x) * (1 + x)))


@float_function
def acos(x: Any) -> Any:
    """The inverse cosine."""
    return tk.atan2(tk.sqrt((1 - x) * (1 + x)), x)


@float_function
def atan(x: Any) -> Any:
    """The inverse tangent."""
    return tk.atan2(x, 1)


def _magnitude(x: Any) -> Any:
    """`abs`, but with a slope of 1 at 0, so that a smooth function of it keeps its derivatives there."""
    return tk.where(x < 0, -x, x)


@float_function
def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    root = tk.exp(0.5 * _magnitude(x))  # `exp(x)` itself would overflow before the result does
    return 0.5 * root * root + 0.5 / root / root


@float_function
def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    return tk.tanh(x) * cosh(x)


@float_function
def asinh(x: Any) -> Any:
    """The inverse hyperbolic sine."""
    size = _magnitude(x)
    is_huge = size > HUGE
    small = tk.where(is_huge, 0, size)
    logarithm = tk.log1p(size * (1 + small / (1 + tk.sqrt(1 + small * small))))
    result = tk.where(is_huge, logarithm + math.log(2), logarithm)
    return tk.where(x < 0, -result, result)


@float_function
def acosh(x: Any) -> Any:
    """The inverse hyperbolic cosine."""
    is_huge = x > HUGE
    logarithm = tk.log1p(x - 1 + tk.where(is_huge, 0, tk.sqrt(x - 1) * tk.sqrt(x + 1)))
    return tk.where(is_huge, logarithm + math.log(2), logarithm)


@float_function
def atanh(x: Any) -> Any:
    """The inverse hyperbolic tangent."""
    return 0.5 * (tk.log1p(x) - tk.log1p(-x))


def logaddexp(x1: Any, x2: Any) -> Any:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    a, b = floating(x1), floating(x2)
    gap = tk.where(a == b, 0, a - b)  # equal infinities have no difference
    return rounded_like(tk.maximum(a, b) + tk.log1p(tk.exp(-tk.abs(gap))), x1, x2)


def trunc(x: Any) -> Any:
    """Round towards zero."""
    return tk.where(x < 0, tk.ceil(x), tk.floor(x))


def _bits(x: Any) -> Any:
    return tk.bitcast(x, f"int{x.dtype.bits}")


def signbit(x: Any) -> Any:
    """Whether the sign bit is set, as it is in -0.0."""
    x = as_array(x)
    return (_bits(x) if x.dtype.is_float else x) < 0


def nextafter(x1: Any, x2: Any) -> Any:
    """The float that follows `x1` in the direction of `x2`."""
    dtype = dtype_of(x1, x2, 1.0)
    start, goal = tk.astype(x1, dtype), tk.astype(x2, dtype)
    bits = _bits(start)
    stepped = tk.bitcast(tk.where((start < goal) == (bits >= 0), bits + 1, bits - 1), dtype)
    least = tk.bitcast(tk.astype(1, bits.dtype), dtype)
    result = tk.where(start == 0, tk.copysign(least, goal), stepped)
    step = result - tk.bitcast(bits, dtype)  # exact, and without a gradient, so that the result has that of `start`
    result = tk.where(tk.isfinite(step) & (result != 0), start + step, result)
    return tk.where(start == goal, goal, tk.where(tk.isnan(start) | tk.isnan(goal), math.nan, result))


arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, tk.atan2, asinh, acosh, atanh
