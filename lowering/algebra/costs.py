"""Prices array ops by their arithmetic and their bytes. It need only tell orders that differ by a factor of two."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import OPS, axis_map, window_axes
from tkdsl.ir.sizes import Size
from tkdsl.lowering.chip import Rates
from tkdsl.lowering.fusion.cost_model.array_costs import matmul_rate
from tkdsl.lowering.fusion.sizing import Sizing

MATMUL_ADVANTAGE = 2  # Without a matmul's register tiling, one op takes as long as this many of its multiply-adds.


class Cost(NamedTuple):
    seconds: float
    arithmetic: float  # the part of `seconds` that matmuls and sums spend on their terms

    def plus(self, arithmetic: float) -> Cost:
        return Cost(self.seconds + arithmetic, self.arithmetic + arithmetic)

    def beats(self, written: Cost) -> bool:
        """Whether it is twice as cheap. One matmul for two counts, though the operands' bytes do not quite halve."""
        halves_arithmetic = 2 * self.arithmetic <= 1.05 * written.arithmetic
        return self.seconds * (1.5 if halves_arithmetic else 2) <= written.seconds


class Variation:
    """Finds the axes along which an array varies. Nothing is computed or stored along the others."""

    def __init__(self) -> None:
        self._axes: dict[Value, frozenset[int]] = {}

    def of(self, value: Value) -> frozenset[int]:
        if value not in self._axes:
            self._axes[value] = frozenset(axis for axis in self._inherited(value) if value.shape[axis] != 1)
        return self._axes[value]

    def _inherited(self, value: Value) -> Iterable[int]:
        op = value.producer
        if op and op.name == "slice":
            return [i for i, axis in enumerate(window_axes(op)) if axis in self.of(op.operands[0])]
        if not (op and value.rank and OPS[op.name].axes):
            return range(value.rank)
        targets = (moved[axis] for operand, moved in zip(op.operands, axis_map(op)) for axis in self.of(operand))
        return [target for target in targets if target is not None]


class Pricing:
    def __init__(self, sizing: Sizing, rates: Rates) -> None:
        self.sizing, self.rates = sizing, rates
        self.variation = Variation()
        self._lengths: dict[Size, int] = {}

    def length(self, size: Size) -> int:
        if size not in self._lengths:
            self._lengths[size] = max(self.sizing.assumptions.typical(size), 1)
        return self._lengths[size]

    def elements(self, value: Value) -> int:
        return math.prod(self.length(value.shape[axis]) for axis in self.variation.of(value))

    def cost(self, shares: Mapping[Op, float]) -> Cost:
        """The ops are in program order, and each counts for its share. Only matmuls and sums write their results."""
        sources: dict[Value, set[Value]] = {}  # the stored arrays that a fused one is computed from
        arithmetic = rest = 0.0
        for op, share in shares.items():
            read = set[Value]().union(*(sources.get(operand, {operand}) for operand in op.operands))
            if op.name in ("dot", "reduce"):
                arithmetic += share * self._arithmetic(op)
                saved = sum(self.saved_by_recomputing(value) for value in read if value.producer not in shares)
                rest += share * (self._transfer([*read, op.result]) - saved + self.rates.launch_seconds)
            else:
                rest += share * self._arithmetic(op)
                sources[op.result] = read
        for last in list(shares)[-1:]:  # What follows the last matmul is its epilogue.
            rest += self._transfer(value for value in sources.get(last.result, ()) if value.producer not in shares)
        return Cost(arithmetic + rest, arithmetic)

    def fused_producers(self, values: Iterable[Value]) -> float:
        """Returns the time of the short matmuls, such as attention's scores, that are computed with these arrays."""

        def operands(value: Value) -> Iterable[Value]:
            op = value.producer
            is_fused = op and op.name != "dot" and OPS[op.name].axes
            return (x for x in op.operands if self.elements(x) >= self.elements(value)) if op and is_fused else ()

        dots = (op for value in reachable(values, operands) if (op := value.made_by("dot")))
        longest = self.sizing.chip.longest_matmul_axis
        return sum(self._arithmetic(op) for op in dots if self.length(op.operands[0].shape[-1]) <= longest)

    def _transfer(self, values: Iterable[Value]) -> float:
        return sum(self.elements(value) * value.dtype.itemsize for value in values) / self.rates.memory

    def saved_by_recomputing(self, value: Value) -> float:
        """An array that is made from a thin matmul is cheaper to compute again than to read."""
        source = value
        while (op := source.made_by("cast", "arrange")) and op.operands[0].rank:
            source = op.operands[0]
        if not (dot := source.made_by("dot")):
            return 0
        return max(self._transfer([value]) - self._arithmetic(dot) - self._transfer(dot.operands), 0)

    def _arithmetic(self, op: Op) -> float:
        if op.name == "dot":
            a = op.operands[0]
            work = self.elements(op.result) * self.length(a.shape[-1])
            return work / matmul_rate(a.dtype, op.attributes.get("precision"), self.rates)
        if op.name == "reduce" or (OPS[op.name].elementwise and op.name != "cast"):
            count = self.elements(op.operands[0] if op.name == "reduce" else op.result)
            return count * MATMUL_ADVANTAGE / self.rates.matmul
        return 0
