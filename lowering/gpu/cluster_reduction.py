"""Splits a grid's loops among the blocks of a cluster, which merge their states through distributed shared memory.

Every block ends with the merged states, so it can go on to its chunk of the next loop without another launch.
A loop that carries whole rows is cut the other way: each block holds a piece of them, and they merge each row's sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Tensor, Value
from tkdsl.ir.ops import has_side_effects, reads_memory, written_memory
from tkdsl.ir.ops.counters import counters_in
from tkdsl.ir.ops.merges import merge_of, mergeable_loops
from tkdsl.ir.sizes import Size, bounds, divide_up, maximum, minimum, round_up
from tkdsl.lowering.passes.parallelism.axis_cutting import AxisCutter, can_cut, reductions_along
from tkdsl.lowering.passes.parallelism.loop_chunks import GRANULE, Chunker, separable_loops
from tkdsl.lowering.schedule import Schedule

SHORTEST_PIECE = 2048  # elements of a row; a block would spend more time on the cluster's barriers than on fewer


def suits_a_cluster(grid: Op) -> bool:
    """A producer could not join the cluster's barriers, so a grid with matmuls does not."""
    if carried_row(grid) is not None:
        return True
    loops = mergeable_loops(grid)
    others = [op for op in grid.body.ops if op not in loops and has_side_effects(op)]
    read = {op.operands[0] for op in grid.walk() if reads_memory(op)}
    return (
        bool(loops)
        and not (counters_in(grid) or any(op.name == "dot" for op in grid.walk()))
        and separable_loops(grid) == loops
        and all(not op.results and read.isdisjoint(written_memory(op)) for op in others)
    )


def carried_row(grid: Op) -> Size | None:
    """The length of the rows that a loop both reduces and carries, if a cluster's blocks can each take a piece."""
    carried = (n for loop in grid.body.ops if loop.name == "for" for state in loop.results for n in state.shape)
    tile_sizes = {axis.tile_size.size for axis in grid.axes if axis.tile_size}
    for length in dict.fromkeys(n for n in carried if n not in tile_sizes and SHORTEST_PIECE < bounds(n)[1] < math.inf):
        if reductions_along(grid.body.ops, length) and can_cut(grid.body.ops, length):
            return length
    return None


def split_across_clusters(function: Function, schedule: Schedule) -> Function:
    (grid,) = function.grids()
    if (parts := schedule.split or 1) == 1 or schedule.merge != "cluster":
        return function
    part = new_axis(Range(0, parts), "part")
    row = carried_row(grid)
    out = _Splitter(grid, part) if row is None else _RowCutter(row, part)
    with out.inside(loop_body([*grid.axes, part])) as body:
        out.visit_all(grid.body.ops)
    out.location = grid.location
    split = out.grid([*grid.axes, part], body)
    split.attributes = grid.attributes | split.attributes
    out.add("return")
    return replace(function, body=out.block)


class _Splitter(Chunker):
    def __init__(self, grid: Op, part: LoopAxis) -> None:
        super().__init__(mergeable_loops(grid), part.position.size, part.range.stop, {})
        self.outermost_ops = set(grid.body.ops)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.loops:
            return self._merged(op, super().rewrite(op))
        if op not in self.outermost_ops or not has_side_effects(op):
            return self.copy(op)
        with self.inside(Block()) as once:
            self.copy(op)
        self.when(self.is_first(), once.ops)
        return []

    def _merged(self, loop: Op, own: Sequence[Value]) -> list[Value]:
        merge, self.location = merge_of(loop), loop.location
        if not (states := merge.states(own)):
            return list(own)
        rows = [self.arrange(state, [None, *range(state.rank)]) for state in states]
        types = [Tensor(state.dtype, (self.count, *state.shape)) for state in states]
        parts, parameters = self.add("all_gather", rows, types).results, merge.parameters(own)
        return [*merge.build(self, [*merge.empty(self, states), *parameters], parts), *parameters]


class _RowCutter(AxisCutter):
    def __init__(self, length: Size, part: LoopAxis) -> None:
        self.count = int(bounds(part.range.stop)[1])
        piece = round_up(divide_up(int(bounds(length)[1]), self.count), GRANULE)
        start = part.position.size * piece
        super().__init__(length, start, maximum(minimum(length - start, piece), 0))

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = super().rewrite(op)
        if op.name != "reduce" or not reductions_along([op], self.length):
            return results
        (own,) = results
        row = self.arrange(own, [None, *range(own.rank)])
        every = self.value("all_gather", [row], Tensor(own.dtype, (self.count, *own.shape)))
        return [self.reduce(op["kind"], every, [0])]
