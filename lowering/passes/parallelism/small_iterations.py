"""Tiles a grid's scalar axes if one iteration has too few elements to occupy the lanes that would run it.

The scheduler then chooses how many iterations share a block, and the layouts give each a lane, a few lanes or a warp.
Iterations whose loops are far longer than the rest would hold up their tile, so they run afterwards, one at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.analysis.loop_lengths import loaded_ranges, typical_length
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import INDEX, Block, Function, LoopAxis, Memory, Op, Range, Tensor, Value
from tkdsl.ir.dtypes import int32, int64
from tkdsl.ir.ops import INDEXED, is_pure, reads_memory, replaced, written_memory
from tkdsl.ir.ops.tile_lists import listed_loops
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, maximum, minimum, round_up, symbols
from tkdsl.lowering.passes.parallelism.batching import Batcher, CannotBatch
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import expand_ops

SPREAD = 1.5  # the longest of a tile's loaded ranges, over the typical one
# A range is long if it would keep its tile going for more trips than it takes to run one iteration alone.
TRIPS_ALONE = 8
SHORTEST_LONG = 64


class Lanes(NamedTuple):
    """What a target offers one iteration of a grid."""

    elements: int  # that it can work on at no more cost than one
    iterations: int  # that take no longer than starting the launch does
    predicate: bool  # whether lanes that skip an op cost less than an iteration of their own would


def tile_small_iterations(
    function: Function, assumptions: Assumptions, lanes: Lanes, seconds: Callable[[Op], float] | None = None
) -> Function:
    """If the target can predict a grid's `seconds`, `lanes` only says which are worth trying."""
    changed = False

    def loops_of(grid: Op) -> list[_ParallelLoop]:
        inner = [op for op in grid.walk() if "independent" in op.attributes]
        return [_ParallelLoop(loop, grid, assumptions, lanes) for loop in (*reversed(inner), grid)]

    def chosen(grid: Op) -> list[Op]:
        nonlocal changed
        if grid.name != "grid" or not any(loop.is_small() for loop in loops_of(grid)):
            return [grid]
        (copier := Rewriter()).visit(grid)
        (batched,) = copier.block.ops
        tiled = 0
        for loop in loops_of(batched):
            while _ParallelLoop(loop.loop, batched, assumptions, lanes).tile_one_axis():
                tiled += 1
        if not tiled or (seconds and seconds(batched) > seconds(grid)):
            return [grid]
        changed = True
        return [batched]

    expand_ops(function.body, chosen)
    return simplify(function) if changed else function


class _ParallelLoop:
    """A grid, or a loop within it that the program wrote as a grid."""

    def __init__(self, loop: Op, grid: Op, assumptions: Assumptions, lanes: Lanes) -> None:
        self.loop, self.grid, self.assumptions, self.lanes = loop, grid, assumptions, lanes
        self.ops = [op for op in loop.body.ops if op.name != "yield"]

    @functools.cached_property
    def given(self) -> Mapping[Symbol, int]:
        """Typical loop bounds, and the largest size that each tile could usefully have."""
        given = loaded_ranges(self.grid, self.assumptions)
        for op in self.grid.walk():
            for axis in op.axes:
                if axis.tile_size:
                    length = op.attributes.get("typical_length", typical_length(axis, self.assumptions, given))
                    given[axis.tile_size] = min(length, axis.range.step or length)
        return given

    def _width(self, scope: Op) -> int:
        """The most elements that one op of `scope` works on."""
        shapes = {x.shape for op in scope.walk() for x in op.results if isinstance(x.type, Tensor)}
        return max((self.assumptions.typical(math.prod(shape), self.given) for shape in shapes), default=1)

    @functools.cached_property
    def written(self) -> set[Value]:
        return written_memory(self.grid)

    @property
    def scalar_axes(self) -> list[LoopAxis]:
        return [axis for axis in self.loop.axes if not axis.tile_size and axis.range.trips != 1]

    def is_small(self) -> bool:
        """Whether its iterations leave lanes idle, and are too many to run at once."""
        if not self.scalar_axes or any(listed_loops(self.loop)) or 2 * self._width(self.loop) > self.lanes.elements:
            return False
        counted = dict.fromkeys(axis for axis in (*self.grid.axes, *self.scalar_axes) if not axis.tile_size)
        return math.prod(self.assumptions.typical(x.range.trips, self.given) for x in counted) > self.lanes.iterations

    def tile_one_axis(self) -> bool:
        if not self.is_small():
            return False
        old = max(reversed(self.scalar_axes), key=self._is_contiguous)
        bounds = (old.range.start, old.range.stop) if old.range.step == 1 else (0, old.range.trips)
        new = new_axis(Range(*bounds, None, True), old.position.name)
        try:
            ops = self._batched(old, new)
        except CannotBatch:
            return False
        axes = replaced(self.loop.axes, self.loop.axes.index(old), new)
        body = loop_body(axes)
        body.ops = [*ops, *self.loop.body.ops[len(self.ops) :]]
        self.loop.attributes["ranges"], self.loop.regions = tuple(axis.range for axis in axes), [body]
        return True

    def _is_contiguous(self, axis: LoopAxis) -> bool:
        """Whether neighbouring iterations access neighbouring elements of some array."""
        accesses = ((op, op.operands[0].type) for op in self.loop.walk() if op.name in ("load", "store"))
        inner = ((op, x.contiguous) for op, x in accesses if isinstance(x, Memory) and x.contiguous is not None)
        return any(axis.position in symbols(op["origin"][i]) for op, i in inner if op["origin"])

    def _batched(self, old: LoopAxis, new: LoopAxis) -> list[Op]:
        assert new.tile_size
        batcher = Batcher(old, new.position.size, new.tile_size.size, self.written)
        is_long = self._long_rows(batcher)
        with batcher.only(is_long and batcher.elementwise("not", is_long)):
            batcher.visit_all(self.ops)
        if batcher.has_predicated and not self.lanes.predicate:
            raise CannotBatch
        for loop, ragged in batcher.ragged_loops.items():
            ragged.attributes["typical_length"] = math.ceil(SPREAD * self._length(loop))
            for access in (op for op in ragged.body.ops if op.name in INDEXED):
                access.attributes["active"] = 1 / SPREAD  # The lanes of rows that have ended move nothing.
        if is_long:
            self._one_at_a_time(batcher, is_long, old, new)
        return batcher.block.ops

    def _length(self, loop: Op) -> int:
        return int(loop.attributes.get("typical_length", typical_length(loop.axes[0], self.assumptions, self.given)))

    def _long_rows(self, batcher: Batcher) -> Value | None:
        """Which rows have a long range, among those whose lengths can be computed before anything else."""
        found = []
        for loop in (op for op in self.loop.body.walk() if op.name == "for" and op.axes[0].tile_size):
            length = loop.axes[0].range.stop - loop.axes[0].range.start
            if "typical_length" in loop.attributes or (ops := self._ahead_of_time(length)) is None:
                continue
            batcher.visit_all(ops)
            if batcher.varies(length := batcher.mapped(length)):
                limit = batcher.index(max(TRIPS_ALONE * self._length(loop), SHORTEST_LONG))
                found.append(batcher.elementwise("lt", limit, batcher.per_row(length)))
        return functools.reduce(functools.partial(batcher.elementwise, "or"), found) if found else None

    def _ahead_of_time(self, size: Size) -> list[Op] | None:
        """The ops that compute `size`, if they may run at the start of an iteration."""
        needed = backward_slice(symbol for symbol in symbols(size) if isinstance(symbol, Value))
        ops = [op for op in self.loop.body.walk() if not needed.isdisjoint(op.results)]
        is_safe = all(is_pure(op) or (reads_memory(op) and op.operands[0] not in self.written) for op in ops)
        arguments = (value for block in self.loop.body.blocks()[1:] for value in block.arguments)
        return ops if is_safe and needed.isdisjoint(arguments) else None

    def _one_at_a_time(self, builder: Batcher, is_long: Value, old: LoopAxis, new: LoopAxis) -> None:
        """Emits a loop that runs the grid's own body for each long row, in tiles that occupy all the lanes."""
        builder.location = self.loop.location
        count = builder.cast(builder.reduce("sum", builder.cast(is_long, int32), [0]), int64)
        axis, previous = new_axis(Range(0, count.size), "long"), Value(INDEX, "previous")
        with builder.inside(loop_body([axis], [previous])) as body:
            rows = builder.iota(new.position.size, builder.rows)
            is_left = builder.elementwise("and", is_long, builder.elementwise("lt", previous, rows))
            row = builder.reduce("min", builder.elementwise("where", is_left, rows, builder.index(new.range.stop)), [0])
            position = minimum(maximum(row.size, new.range.start), new.range.stop - 1)  # Proofs need its range.
            if old.range.step != 1:
                position = old.range.start + position * (old.range.step or 1)
            tiled = (op for op in self.loop.body.walk() if op.name == "for" and op.axes[0].tile_size)
            copier = _FixedTiles(body, {op.axes[0].position: self._step(op) for op in tiled})
            copier.bind(old.position, copier.index(position))
            copier.visit_all(self.ops)
            builder.add("yield", [row])
        builder.loop(axis, [builder.index(new.range.start - 1)], body).attributes["typical_length"] = 0

    def _step(self, loop: Op) -> int:
        span, _, size = loop.axes[0]
        assert size
        each = math.ceil(self._width(loop) / max(self.given[size], 1))
        return span.step or round_up(1 << (2 * self.lanes.elements // each).bit_length() - 1, span.multiple_of)


class _FixedTiles(Rewriter):
    """Fixes the tile sizes of the loops that it copies, since a cost model cannot judge code that rarely runs."""

    def __init__(self, block: Block, steps: Mapping[Value, int]) -> None:
        super().__init__(block)
        self.steps = steps

    def copy_axis(self, old: LoopAxis) -> LoopAxis:
        step = self.steps.get(old.position, old.range.step)
        return super().copy_axis(old._replace(range=replace(old.range, step=step)))
