"""Factors a normalizer out of its gradient, so that a softmax's is `(g - t) * p`, with the `p` that it has anyway.

The VJPs of `p = w / w.sum()` and of `w = exp(x)` give `(g * c - t * c) * w`, where `c` is the sum's reciprocal.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.ops import written_memory
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.passes.simplify import Simplifier


def factor_normalizers(function: Function) -> Function:
    """`function` has been simplified, so equal values are one."""
    products = {frozenset(op.operands): op.result for op in function.body.ops if op.name == "mul"}
    has_weights = any(x.made_by("exp", "exp2") for pair in products for x in pair)
    return rewrite_function(function, _Factorer(function, products)) if has_weights else function


def _divisor(value: Value) -> Value | None:
    op = value.made_by("div")
    return op.operands[1] if op and constant_of(op.operands[0]) == 1 else None


def _factors(value: Value) -> list[tuple[Value, ...]]:
    return list(permutations(op.operands)) if (op := value.made_by("mul")) else []


class _Factorer(Simplifier):
    def __init__(self, function: Function, products: dict[frozenset[Value], Value]) -> None:
        super().__init__(written_memory(function.body))
        self.products = products

    def rewrite(self, op: Op) -> Sequence[Value]:
        for total, weights in permutations(op.operands) if op.name == "mul" else ():
            add = total.made_by("add") if weights.made_by("exp", "exp2") else None
            for scaled, shift in permutations(add.operands) if add else ():
                for g, c in _factors(scaled):
                    p = self.products.get(frozenset((weights, c)))
                    if p in self.values and (t := self._unscaled(shift, c)):
                        return [self.elementwise("mul", self.elementwise("sub", self[g], t), self[p])]
        return super().rewrite(op)

    def _unscaled(self, shift: Value, c: Value) -> Value | None:
        """Returns `t`, broadcast, if `shift` is a broadcast of `-(t * c)`."""
        spread, total = shift.made_by("arrange"), _divisor(c)
        negated = spread.operands[0].made_by("neg") if spread else None
        for t, own in _factors(negated.operands[0]) if negated else ():
            if spread and total and (small := _divisor(own)) and t.shape == small.shape:
                axes, shape = spread["axes"], self.mapped(shift.shape)
                if self.arrange(self[small], axes, shape) is self[total]:
                    return self.arrange(self[t], axes, shape)
        return None
