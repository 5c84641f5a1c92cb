"""3xTF32: a matmul of float32 arrays as three on tensor cores, which together keep about 21 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import float32, uint32
from tkdsl.ir.ops import TF32_BITS
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.passes.dce import rewrite_function


def split_tf32x3(function: Function) -> Function:
    """It runs after differentiation, so that a gradient keeps as many bits as the matmul does."""
    return rewrite_function(function, _Splitter()) if any(map(_is_tf32x3, function.body.walk())) else function


def _is_tf32x3(op: Op) -> bool:
    return op.attributes.get("precision") == "tf32x3"


class _Splitter(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        """Splits each operand into a tf32 number and a remainder, and drops only the product of the remainders."""
        if not _is_tf32x3(op):
            return self.copy(op)
        (x_high, x_low), (y_high, y_low) = (_split(self, self[value]) for value in op.operands)
        pairs = (x_low, y_high), (x_high, y_low), (x_high, y_high)
        first, second, large = (self.dot(x, y, precision="tf32") for x, y in pairs)
        small = self.elementwise("add", first, second)
        finite = self.elementwise("where", _is_below(self, small, math.inf), small, self.const(0, float32))
        return [self.elementwise("add", large, finite)]


def _is_below(builder: Builder, x: Value, limit: float) -> Value:
    return builder.elementwise("lt", builder.elementwise("abs", x), builder.const(limit, float32))


def _split(builder: Builder, x: Value) -> tuple[Value, Value]:
    apply = builder.elementwise
    bits = apply("add", apply("bitcast", x, dtype=uint32), builder.const(1 << 12, uint32))
    rounded = apply("bitcast", apply("and", bits, builder.const(TF32_BITS, uint32)), dtype=float32)
    high = apply("where", _is_below(builder, x, 2.0**127), rounded, x)  # Rounding must not overflow, nor change a NaN.
    return high, apply("sub", x, high)
