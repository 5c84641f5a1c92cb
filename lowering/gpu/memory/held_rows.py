"""Keeps in shared memory the rows that one loop loads and a later loop loads again, as a long softmax or norm does.

Split across a cluster, each block holds its own chunk, so rows of several hundred thousand elements are read once.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, LoopAxis, Memory, Op, Value
from tkdsl.ir.ops import replaced, window_axes, written_memory
from tkdsl.ir.ops.merges import chunked_loops
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, divide_up, round_up, symbols
from tkdsl.lowering.passes.parallelism.loop_chunks import GRANULE, Chunker
from tkdsl.lowering.schedule import Schedule


class Reread(NamedTuple):
    """One load of a row that several loops load."""

    load: Op
    axis: int  # of its tile, along the row
    outer: LoopAxis  # runs over the row
    inner: LoopAxis  # runs over its tiles, and is `outer` unless a long sum is blocked


def rereads(grid: Op) -> list[list[Reread]]:
    """The loads of each such row, in order."""
    found, written = defaultdict[Hashable, list[Reread]](list), written_memory(grid)
    for loop in (op for op in grid.body.ops if "chunked" in op.attributes):
        *_, last = chain = list(chunked_loops(loop))
        (outer,), (inner,) = loop.axes, last.axes
        if not inner.tile_size or not all(op in around.body.ops for around, op in itertools.pairwise(chain)):
            continue
        for load in (op for op in last.body.ops if op.name == "load" and op.operands[0] not in written):
            if inner.tile_size.size in load.result.shape and "bits" not in load.attributes:
                axis = load.result.shape.index(inner.tile_size.size)
                along = window_axes(load)[axis]
                origin = replaced(load["origin"], along, load["origin"][along] - inner.position.size)
                extent = replaced(load["extent"], along, 0)
                # Another loop can have the same key only if nothing else in the window varies with this one.
                key = load.operands[0], origin, extent, along, outer.range.start, outer.range.stop
                found[key].append(Reread(load, axis, outer, inner))
    return [loads for loads in found.values() if loads[0].outer != loads[-1].outer]


def bound_reread_rows(grid: Op, assumptions: Assumptions) -> None:
    """Records the `longest` that those rows can be in this variant, where the sizes tell."""
    lengths = {first.outer.range.stop - first.outer.range.start for first, *_ in rereads(grid)}
    if (most := max((_bound(length, assumptions) for length in lengths), default=math.inf)) < math.inf:
        grid.attributes["longest"] = most


def _bound(length: Size, assumptions: Assumptions) -> float:
    if isinstance(length, int):
        return length
    if assumptions.spans_many_doublings(length):
        return assumptions.class_of(symbols(length)[0]).high
    return assumptions.size_class(length, 2 * GRANULE) or math.inf


def held_length(grid: Op, row: Reread, parts: int) -> int:
    """How much of a row each of `parts` blocks has room for."""
    return round_up(divide_up(max(grid["longest"], 1), parts), math.lcm(Chunker.granule(row.inner), GRANULE))


def held_bytes(grid: Op, parts: int) -> float:
    """The least shared memory that holding takes: for one row of each array."""
    return sum(held_length(grid, row, parts) * row.load.result.dtype.itemsize for row, *_ in rereads(grid))


def hold_rows(function: Function, schedule: Schedule) -> Function:
    (grid,) = function.grids()
    parts = (schedule.split or 1) if schedule.merge == "cluster" else 1
    return _Holder(grid, parts).run(function) if schedule.hold else function


class _Holder(Rewriter):
    def __init__(self, grid: Op, parts: int) -> None:
        super().__init__()
        self.outer, self.parts = grid, parts
        self.rows = {row.load: (row, loads[0]) for loads in rereads(grid) for row in loads}
        self.buffers: dict[Op, Value] = {}  # by the first load

    def rewrite(self, op: Op) -> Sequence[Value]:
        for first in (first for row, first in self.rows.values() if row is first and op.axes == [first.outer]):
            self.buffers[first.load] = self._allocate(first)
        if op not in self.rows:
            return self.copy(op)
        row, first = self.rows[op]
        if row is not first and row.outer == first.outer:
            return self.copy(op)
        origin = replaced([0] * op.result.rank, row.axis, self.mapped(row.inner.position.size - row.outer.range.start))
        if row is not first:
            return [self.load(self.buffers[first.load], origin, self.mapped(op.result.shape))]
        (tile,) = self.copy(op)
        self.store(self.buffers[op], tile, origin, tile.shape)
        return [tile]

    def _allocate(self, row: Reread) -> Value:
        tile = row.load.result
        shape = replaced(self.mapped(tile.shape), row.axis, held_length(self.outer, row, self.parts))
        memory = self.value("alloc_shared", [], Memory(tile.dtype, shape, row.axis, True), offset=0)
        memory.name = f"{row.load.operands[0].name}_held"
        return memory
