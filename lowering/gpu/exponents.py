"""Makes `exp(k * x - max(k * x))` one multiply-add and one `ex2` for each element of a product `x`.

A positive factor commutes with maxima and with masks of zero or infinity, so it is put off until the exponential, and
joins log2(e) there in a slope `c`. Then `c * x - c * anchor` is a multiply-add, with the second term rounded once for
each row. That rounding is no larger than the product's own, and it cancels, because every exponential about one anchor
uses the same term. Past 2^23 it could exceed 1 and overflow, as under an additive mask of -1e9. There the slope becomes
the power of two below it, which is exact, and the scores are already whole numbers apart.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import permutations

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import float32
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.arranged import Arranged
from tkdsl.lowering.gpu.products import suits_tensor_cores
from tkdsl.lowering.sinking import Debt, Sinker, join

LARGEST_ROUNDED = 2.0**23
_SLOPES = {"exp": math.log2(math.e), "exp2": 1.0}
_UNSCALED = (0, math.inf, -math.inf)


def from_products(block: Block) -> set[Value]:
    """The results of tensor-core products that round, and the elementwise functions of them."""
    found: set[Value] = set()
    for op in block.walk():
        follows = (OPS[op.name].elementwise or op.name == "arrange") and not found.isdisjoint(op.operands)
        if follows or (op.name == "dot" and suits_tensor_cores(op) and op.result.dtype.is_float):
            found.add(op.result)
    return found


def constant_factor(op: Op) -> tuple[Value, float] | None:
    """`x` and `k`, if this op is `x * k` for a positive constant of a moderate size."""
    if op.name in ("mul", "div") and op.result.dtype is float32:
        for x, by in (op.operands, op.operands[::-1])[: 1 + (op.name == "mul")]:
            if (k := constant_of(by)) is not None and 2.0**-30 < k < 2.0**30:
                return x, k if op.name == "mul" else 1 / k
    return None


def difference_in(op: Op) -> Op | None:
    """The subtraction, if this op is a float32 exponential of one."""
    return op.operands[0].made_by("sub") if op.name in _SLOPES and op.result.dtype is float32 else None


def is_logistic(op: Op) -> bool:
    """Whether this divides by `1 + exp(...)`. That is never small, and no more exact than the hardware's reciprocal."""
    total = op.operands[1].made_by("add") if op.name == "div" and op.result.dtype is float32 else None
    return total is not None and any(
        constant_of(a) == 1 and b.made_by(*_SLOPES) for a, b in permutations(total.operands)
    )


class ExponentFolder(Sinker):
    neutral_constants = _UNSCALED

    def __init__(self, body: Block) -> None:
        self.products = from_products(body)
        super().__init__(body)
        differences = (sub.operands for op in body.walk() if (sub := difference_in(op)))
        self.anchors = {
            Arranged.of(a).source for x, a in differences if x in self.products and Arranged.of(a).broadcasts
        }

    def _scaled_operands(self, op: Op) -> Sequence[Value]:
        """The operands that a factor can be taken out of together."""
        commutes = (
            op.name in ("arrange", "maximum", "minimum", "where")
            or (op.name == "reduce" and op["kind"] in ("max", "min"))
            or (op.name == "mask" and op["fill"] in _UNSCALED)
        )
        return op.operands[op.name == "where" :] if commutes else ()

    def debt_of(self, op: Op) -> Debt:
        if op.result.dtype is not float32:
            return None
        if (factor := constant_factor(op)) and factor[0] in self.products:
            return factor[1] * self._factor(factor[0])
        operands = self._scaled_operands(op)
        return join([self.debt(x) for x in operands]) if operands else None

    def _factor(self, value: Value) -> float:
        return debt if isinstance(debt := self.debts.get(value), float) else 1.0

    def without(self, op: Op) -> Value:
        if factor := constant_factor(op):
            return self.raw(factor[0])
        return self.copy(op, list(map(self.raw, op.operands)))[0]

    def pay(self, raw: Value, debt: Debt) -> Value:
        return self._times(raw, debt)

    def _times(self, value: Value, factor: object) -> Value:
        return self.elementwise("mul", value, self.const(factor, float32))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name in _SLOPES and self.owes(x := op.operands[0]):
            return [self.elementwise("exp2", self._times(self.raw(x), self._factor(x) * _SLOPES[op.name]))]
        if (
            op.name in ("eq", "ne")
            and constant_of(op.operands[1]) in _UNSCALED[1:]
            and self._factor(op.operands[0]) < 1
        ):
            return self.copy(op, list(map(self.raw, op.operands)))
        if is_logistic(op):
            return [self.elementwise("mul", self[op.operands[0]], self.elementwise("reciprocal", self[op.operands[1]]))]
        sub = difference_in(op)
        if not sub or len({self._factor(x) for x in sub.operands}) > 1:
            return super().rewrite(op)
        x, anchor = sub.operands
        slope, view = self._factor(x) * _SLOPES[op.name], Arranged.of(anchor)
        if view.source in self.anchors:
            return [self.elementwise("exp2", self._exponent(self.raw(x), view, slope))]
        if self.owes(x):
            return [
                self.elementwise("exp2", self._times(self.elementwise("sub", self.raw(x), self.raw(anchor)), slope))
            ]
        return super().rewrite(op)

    def _exponent(self, x: Value, view: Arranged, wanted: float) -> Value:
        anchor, exact = self.raw(view.source), 2.0 ** math.floor(math.log2(wanted))
        small = self.elementwise("lt", self.elementwise("abs", anchor), self.const(LARGEST_ROUNDED / wanted, float32))
        slope = self.elementwise("where", small, self.const(wanted, float32), self.const(exact, float32))
        offset = self.elementwise("neg", self.elementwise("rounded_mul", anchor, slope))
        slope, offset = (self.arrange(value, view.axes, view.value.shape) for value in (slope, offset))
        if view.broadcasts:
            return self.elementwise("fma", x, slope, offset)
        return self.elementwise("add", self.elementwise("rounded_mul", x, slope), offset)  # another anchor
