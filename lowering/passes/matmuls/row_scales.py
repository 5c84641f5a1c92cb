"""Keeps `(x * scale) @ w` on tensor cores, where `x` and `w` are bfloat16 and each row has a float32 scale.

The scale's power of two goes into `x`, which it leaves exact, and only the rest waits for the result. Taking the whole
scale out could make the sum overflow or underflow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import bfloat16, float32, int32
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.passes.dce import rewrite_function

EXPONENT_BITS = 0x7F800000


class _Scaled(NamedTuple):
    """`x * scale` or `x / scale`, where the op `spread` broadcasts the scale along each row."""

    name: str
    x: Value
    spread: Op


def split_row_scales(function: Function) -> Function:
    return rewrite_function(function, _Splitter()) if any(map(_scaled_operand, function.body.walk())) else function


def _unwidened(value: Value) -> Value | None:
    op = value.made_by("cast")
    return op.operands[0] if op and op.operands[0].dtype is bfloat16 and value.dtype is float32 else None


def _scaled_operand(op: Op) -> _Scaled | None:
    if op.name != "dot" or len(op.operands) != 2 or not (scaling := op.operands[0].made_by("mul", "div")):
        return None
    arrange = op.operands[1].made_by("arrange")
    if not _unwidened(arrange.operands[0] if arrange else op.operands[1]):
        return None
    for x, scale in [scaling.operands] if scaling.name == "div" else [scaling.operands, scaling.operands[::-1]]:
        spread = scale.made_by("arrange")
        if _unwidened(x) and x.rank and spread and spread["axes"][-1] is None:
            return _Scaled(scaling.name, x, spread)
    return None


class _Splitter(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not (scaled := _scaled_operand(op)):
            return self.copy(op)
        x, scale, axes = self[scaled.x], self[scaled.spread.operands[0]], scaled.spread["axes"]
        apply, one = self.elementwise, self.const(1, float32)
        bits = apply("and", apply("bitcast", scale, dtype=int32), self.const(EXPONENT_BITS, int32))
        power = apply("bitcast", bits, dtype=float32)
        is_normal = apply(
            "and", apply("lt", self.const(0, float32), power), apply("lt", power, self.const(math.inf, float32))
        )
        rest = apply("where", is_normal, apply("div", scale, power), one)
        power = apply("where", is_normal, power, scale)
        operand = self.cast(apply(scaled.name, x, self.arrange(power, axes, x.shape)), bfloat16)
        ordered = {name: item for name, item in op.attributes.items() if name != "precision"}
        total = self.dot(operand, self._narrowed(self[op.operands[1]]), **ordered)
        return [apply(scaled.name, total, self.arrange(rest, axes, total.shape))]

    def _narrowed(self, value: Value) -> Value:
        if op := value.made_by("arrange"):
            return self.arrange(self._narrowed(op.operands[0]), op["axes"], value.shape)
        return _unwidened(value) or value
