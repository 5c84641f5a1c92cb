"""3xTF32: a matmul of float32 arrays as three on tensor cores, which together keep about 21 bits."""

from __future__ import annotations

import math
from collections.abc import Callable

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import float32, uint32
from tkdsl.ir.ops import TF32_BITS


def tf32x3(builder: Builder, x: Value, y: Value, multiply: Callable[[Value, Value], Value]) -> Value:
    """Splits each operand into a tf32 number and a remainder, and drops only the product of the remainders."""
    apply, (x_high, x_low), (y_high, y_low) = builder.elementwise, _split(builder, x), _split(builder, y)
    small, large = apply("add", multiply(x_low, y_high), multiply(x_high, y_low)), multiply(x_high, y_high)
    return apply("add", large, apply("where", _is_below(builder, small, math.inf), small, builder.const(0, float32)))


def _is_below(builder: Builder, x: Value, limit: float) -> Value:
    return builder.elementwise("lt", builder.elementwise("abs", x), builder.const(limit, float32))


def _split(builder: Builder, x: Value) -> tuple[Value, Value]:
    apply = builder.elementwise
    bits = apply("add", apply("bitcast", x, dtype=uint32), builder.const(1 << 12, uint32))
    rounded = apply("bitcast", apply("and", bits, builder.const(TF32_BITS, uint32)), dtype=float32)
    high = apply("where", _is_below(builder, x, 2.0**127), rounded, x)  # Rounding must not overflow, nor change a NaN.
    return high, apply("sub", x, high)
