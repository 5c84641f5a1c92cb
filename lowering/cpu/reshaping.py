"""Rewrites of the tile loops that come before their sizes are fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import new_axis
from tkdsl.ir.core import INDEX, Function, LoopAxis, Op, Range, Value
from tkdsl.ir.indexed import gather
from tkdsl.ir.ops import written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, bounds, minimum
from tkdsl.lowering.cpu.graph import contiguous_tile_axis


class ThinProducts(Rewriter):
    """A product with one row or one column reuses nothing, so it becomes a multiplication and a sum."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "dot" or all(bounds(size)[1] > 1 for size in op.result.shape[-2:]):
            return self.copy(op)
        dtype, rank = op.result.dtype, op.result.rank
        a, b, *addend = (self.cast(self[value], dtype) for value in op.operands)
        batch, shape = list(range(rank - 2)), (*a.shape, b.shape[-1])
        left = self.arrange(a, [*batch, rank - 2, rank - 1, None], shape)
        right = self.arrange(b, [*batch, None, rank - 2, rank - 1], shape)
        total = self.reduce("sum", self.elementwise("mul", left, right), [rank - 1])
        return [self.elementwise("add", total, *addend) if addend else total]


class SmallTables(Rewriter):
    """A table that fits a few registers is loaded whole, so that looking it up is a permutation of lanes."""

    def __init__(self, function: Function, assumptions: Assumptions, longest: int) -> None:
        super().__init__()
        self.written = written_memory(function.body)
        self.assumptions = assumptions
        self.longest = longest

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "gather" or len(op.operands) != 2 or not self._is_lookup(op):
            return self.copy(op)
        table, index = (self[value] for value in op.operands)
        return [gather(self, self.load(table, [0], [self.longest]), [index], index.shape)]

    def _is_lookup(self, op: Op) -> bool:
        table, index = op.operands
        if not (self.longest and index.rank) or table in self.written or contiguous_tile_axis(op) is not None:
            return False
        is_known = self.assumptions.peek(table.shape[0]) is not None
        return is_known and self.assumptions.is_at_most(table.shape[0], self.longest)


def make_elastic(function: Function, longest: Mapping[Symbol, int], granule: int) -> Function:
    """Let the launch choose these tiles' sizes, up to `longest`, so that threads get equal shares of any array.

    Such an axis of a grid ranges over multiples of the granule, and the grid's `spans` give the symbol of its step.
    """
    rewriter = _Elastic(longest, granule)
    function = rewriter.run(function)
    return replace(function, sizes=[*function.sizes, *rewriter.spans.values()])


class _Elastic(Rewriter):
    def __init__(self, longest: Mapping[Symbol, int], granule: int) -> None:
        super().__init__()
        self.longest = longest
        self.granule = granule
        self.spans: dict[Symbol, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "grid":
            return self.copy(op)
        spans: list[Size | None] = []
        for axis in op.axes:
            if axis.tile_size and axis.tile_size in self.longest:
                span = self.spans[axis.tile_size] = Value(INDEX, f"{axis.position.name}_span")
                span.low, span.high, span.divisor = self.granule, self.longest[axis.tile_size], self.granule
            spans.append(self.spans[axis.tile_size].size if axis.tile_size in self.spans else None)
        return self.copy(op, spans=tuple(spans))

    def copy_axis(self, old: LoopAxis) -> LoopAxis:
        if old.tile_size not in self.spans:
            return super().copy_axis(old)
        span = self.spans[old.tile_size]
        new = new_axis(
            Range(self.mapped(old.range.start), self.mapped(old.range.stop), span.divisor), old.position.name
        )
        self.bind(old.position, new.position)
        self.sizes[old.tile_size] = minimum(span.size, new.range.stop - new.position.size)
        return new
