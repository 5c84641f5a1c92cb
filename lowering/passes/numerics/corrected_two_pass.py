"""The corrected two-pass algorithm: the pass that sums squares about a mean also measures that mean's rounding error.

A normalisation divides that error by the spread, which a constant row does not have. Corrected, the row's mean is
exact and its variance is 0, in whatever order a back end adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.ops import axis_map
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.rewriting import source_of


def correct_means(function: Function) -> Function:
    sums = {total for op in function.body.walk() if (total := mean_sum_of(op))}
    return rewrite_function(function, _Corrector(sums)) if sums else function


def sum_in_mean(op: Op) -> Op | None:
    """If `op` is a mean, returns the float sum that it divides by the number of elements."""
    if op.name != "div" or not op.result.dtype.is_float:
        return None
    dividend, divisor = op.operands
    total = _unarranged(dividend).made_by("reduce")
    return total if total and total["kind"] == "sum" and _as_count(divisor) == _count(total) else None


def _unarranged(value: Value) -> Value:
    return op.operands[0] if (op := value.made_by("arrange")) else value


def _count(total: Op) -> Size:
    return math.prod(total.operands[0].shape[axis] for axis in total["axes"])


def _as_count(value: Value) -> Size | None:
    if (number := constant_of(value)) is not None:
        return int(number) if number % 1 == 0 else None
    return op["size"] if (op := source_of(value, "arrange", "cast").made_by("index")) else None


def mean_sum_of(op: Op) -> Op | None:
    """If `op` is `((x - x.mean(axes)) ** 2).sum(axes)`, returns the sum in that mean."""
    square = op.operands[0].made_by("mul") if op.name == "reduce" and op["kind"] == "sum" else None
    centred = square.operands[0].made_by("sub") if square and square.operands[0] is square.operands[1] else None
    if not centred:
        return None
    x, spread = centred.operands
    if (cast := x.made_by("cast")) and cast.operands[0].dtype.is_narrow_float:
        return None  # Float32 has precision to spare for the sum of a 16-bit row.
    mean = _unarranged(spread).made_by("div")
    total = sum_in_mean(mean) if mean else None
    if not (mean and total and total.operands[0] is x and total["axes"] == op["axes"]):
        return None
    axes: Sequence[int | None] = range(x.rank) if spread.rank else [None] * x.rank
    for step in filter(None, (spread.made_by("arrange"), mean.operands[0].made_by("arrange"))):
        axes = [None if axis is None else step["axes"][axis] for axis in axes]
    lines_up = all(ours == theirs or n == 1 for ours, theirs, n in zip(axes, axis_map(total)[0], x.shape))
    return total if lines_up else None


class _Corrector(Rewriter):
    def __init__(self, sums: set[Op]) -> None:
        super().__init__()
        self.sums = sums
        self.means: dict[Op, Value] = {}
        self.squares: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if (total := sum_in_mean(op)) and total in self.sums:
            arrange = op.operands[0].made_by("arrange")
            axes = arrange["axes"] if arrange else [None] * op.result.rank
            is_arranged = arrange or not total.result.rank
            mean = self.means[total]
            return [self.arrange(mean, axes, self.mapped(op.result.shape)) if is_arranged else mean]
        results = [self.squares[total]] if (total := mean_sum_of(op)) else self.copy(op)
        if op in self.sums:
            self._correct(op, results[0])
        return results

    def _correct(self, op: Op, total: Value) -> None:
        x, dtype, apply = self[op.operands[0]], total.dtype, self.elementwise
        zero, infinity = self.const(0, dtype), self.const(math.inf, dtype)
        count = self.cast(self.index(self.mapped(_count(op))), dtype)

        def finite_or_zero(value: Value) -> Value:
            return apply("where", apply("lt", apply("abs", value), infinity), value, zero)

        estimate = apply("div", total, count)
        centred = apply("sub", x, self.arrange(estimate, axis_map(op)[0], x.shape))
        residual = self.reduce("sum", centred, op["axes"])
        squares = self.reduce("sum", apply("mul", centred, centred), op["axes"])
        error = finite_or_zero(apply("div", residual, count))
        estimate.name, centred.name = "estimate", "centred"
        self.means[op] = apply("add", estimate, error)
        self.squares[op] = apply("maximum", apply("sub", squares, finite_or_zero(apply("mul", residual, error))), zero)
