"""Dynamic tile sizes: the launch may shrink a grid's tiles, to balance the load among its threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.builder import new_axis
from tkdsl.ir.core import INDEX, Function, LoopAxis, Op, Range, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, minimum


def make_tiles_dynamic(function: Function, limits: Mapping[Symbol, tuple[int, int]]) -> Function:
    """Makes the sizes of these tiles run-time values. `limits` has the granule and the longest size of each.

    Each such axis of a grid ranges over multiples of the granule, and the grid's `spans` give the symbol of its step.
    """
    rewriter = _DynamicTiler(limits)
    function = rewriter.run(function)
    return replace(function, sizes=[*function.sizes, *rewriter.spans.values()])


def dynamic_steps(grid: Op) -> dict[Value, tuple[Symbol, int]]:
    """By the position of each dynamic axis, the symbol of its step and that symbol's upper bound."""
    spans = {axis.position: as_symbol(span or 0) for axis, span in zip(grid.axes, grid["spans"])}
    return {position: (span, span.high) for position, span in spans.items() if span and isinstance(span.high, int)}


class _DynamicTiler(Rewriter):
    def __init__(self, limits: Mapping[Symbol, tuple[int, int]]) -> None:
        super().__init__()
        self.limits = limits
        self.spans: dict[Symbol, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "grid":
            return self.copy(op)
        spans: list[Size | None] = []
        for axis in op.axes:
            if axis.tile_size and axis.tile_size in self.limits:
                span = self.spans[axis.tile_size] = Value(INDEX, f"{axis.position.name}_span")
                granule, longest = self.limits[axis.tile_size]
                span.low, span.high, span.divisor = granule, longest, granule
            spans.append(self.spans[axis.tile_size].size if axis.tile_size in self.spans else None)
        return self.copy(op, spans=tuple(spans))

    def copy_axis(self, old: LoopAxis) -> LoopAxis:
        if old.tile_size not in self.spans:
            return super().copy_axis(old)
        span = self.spans[old.tile_size]
        start, stop = self.mapped(old.range.start), self.mapped(old.range.stop)
        new = new_axis(Range(start, stop, span.divisor), old.position.name)
        self.bind(old.position, new.position)
        self.sizes[old.tile_size] = minimum(span.size, new.range.stop - new.position.size)
        return new
