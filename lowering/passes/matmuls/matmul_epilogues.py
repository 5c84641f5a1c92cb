"""Epilogue folding: combines the scales after a narrow-float matmul into one factor, and that with a bias into an FMA.

That changes last bits, which such a matmul does not promise. It is done once, on the program as written, before fusion
or differentiation copies anything, so that every copy rounds alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import bool_, float32
from tkdsl.ir.ops import OPS
from tkdsl.ir.rewrite import Rewriter

MAX_EXPONENT = 100  # A folded factor's binary exponent stays within this, so it cannot overflow or underflow.
SIZE_EXPONENT = 32


def fold_epilogues(function: Function) -> Function:
    return _Folder().run(function) if any(map(_has_epilogue_to_fold, function.body.walk())) else function


def _has_epilogue_to_fold(op: Op) -> bool:
    return op.name == "dot" and op.operands[0].dtype.is_narrow_float and "folded" not in op.attributes


def exponent_bound(scalar: Value) -> float:
    """Bounds `abs(log2(scalar))`, if the scalar is made of constants and powers of sizes."""
    if scalar.rank:
        return math.inf
    if (number := constant_of(scalar)) is not None:
        return abs(math.log2(abs(number))) if number and math.isfinite(number) else math.inf
    if op := scalar.made_by("cast", "sqrt", "rsqrt", "mul", "div"):
        return sum(map(exponent_bound, op.operands))
    if (op := scalar.made_by("pow")) and (exponent := constant_of(op.operands[1])):
        return float(abs(exponent)) * exponent_bound(op.operands[0])
    return SIZE_EXPONENT if scalar.made_by("index") else math.inf


class _Folder(Rewriter):
    """Both sets hold values of the rewritten function."""

    def __init__(self) -> None:
        super().__init__()
        self.inexact: set[Value] = set()  # the matmuls' results, and elementwise functions of them
        # Not folded: a statistic may have to cancel the rounded product, and later passes follow masks through sums.
        self.statistics_and_masks: set[Value] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if _has_epilogue_to_fold(op):
            self.inexact.update(results := self.copy(op, folded=True))
            return results
        operands = [self[x] for x in op.operands]
        is_pointwise = OPS[op.name].elementwise or op.name in ("arrange", "reshape", "slice")
        follows = is_pointwise and not self.inexact.isdisjoint(operands)
        folded = None
        if follows and op.result.dtype is float32:
            folded = self._scaled(op.name, operands) or self._contracted(op.name, operands)
        results = [folded] if folded else self.copy(op)
        if follows:
            self.inexact.update(results)
        if is_pointwise and op.name != "where" and op.result.dtype is not bool_:
            is_plain = self._are_plain(operands)
        else:
            is_plain = op.name in ("load", "gather", "iota", "index", "const")
        if not is_plain:
            self.statistics_and_masks.update(results)
        return results

    def _are_plain(self, values: Sequence[Value]) -> bool:
        """A tile that has no producer is carried by a loop."""
        return self.statistics_and_masks.isdisjoint(values) and all(x.producer or not x.rank for x in values)

    def _scaled(self, name: str, operands: Sequence[Value]) -> Value | None:
        if name not in ("mul", "div"):
            return None
        x, factor = operands if name == "div" or operands[0].rank else operands[::-1]
        if exponent_bound(factor) > MAX_EXPONENT:
            return None
        inner = x.made_by("mul")
        if inner and exponent_bound(inner.operands[1]) + exponent_bound(factor) <= MAX_EXPONENT:
            x, factor = inner.operands[0], self.elementwise(name, inner.operands[1], factor)
        elif name == "div":
            factor = self.elementwise("div", self.const(1, float32), factor)
        return self.elementwise("mul", x, factor)

    def _contracted(self, name: str, operands: Sequence[Value]) -> Value | None:
        """Turns `scores * scale ± bias` into an FMA, unless a per-row value, perhaps the maximum, is subtracted."""
        if name not in ("add", "sub") or not self._are_plain(operands) or self.inexact.issuperset(operands):
            return None
        scores, bias = operands if operands[0] in self.inexact or name == "sub" else operands[::-1]
        product, spread = scores.made_by("mul"), bias.made_by("arrange")
        is_by_rows = not bias.rank or (spread and None in spread["axes"][-2:])
        if not product or scores not in self.inexact or (name == "sub" and is_by_rows):
            return None
        return self.elementwise("fma", *product.operands, bias if name == "add" else self.elementwise("neg", bias))
