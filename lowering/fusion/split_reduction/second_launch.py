"""Splits a loop among the workers of one launch, and merges its parts at the start of the next.

A CPU splits every reduction in this way. A GPU's schedule can split one group of independent loops within a launch, so
there this is only for a long loop whose result another long loop needs, or whose states are whole rows, which are too
much for one block to merge.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.analysis.loop_lengths import loaded_ranges
from tkdsl.ir.assumptions import TYPICAL_TILE, Assumptions
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Range, Value
from tkdsl.ir.ops import INDEXED, reads_memory
from tkdsl.ir.ops.merges import chunked_loops, forget_merge, merge_of, mergeable_loops
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, ceil_divide, substitute, symbols
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.fusion.notes import SplitNote
from tkdsl.lowering.fusion.occupancy import leaves_idle, parts_to_fill
from tkdsl.lowering.fusion.preprocess.grid_collapsing import with_axes
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.parallelism.axis_cutting import AxisCutter, can_cut, reductions_along
from tkdsl.lowering.passes.parallelism.loop_chunks import (
    Chunker,
    Division,
    along_main_branch,
    divide,
    main_branch,
    merge_parts,
    parts_in_batch,
)
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import expand_ops
from tkdsl.lowering.schedule import tile_symbol

ROW_GRANULE = 4  # Chunks of whole rows need not keep the boundaries of tiles, since any row starts a vector.
SMALL_SHARE = 1 / 32  # of a loop's bytes, that its parts' states may take without mattering
GATHER_COST = 4  # times its bytes, for its indices and for the parts of cache lines that it wastes


def split_across_launches(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    """Leaves on a GPU's grids the loops that a schedule may split, with the `heaviest` marked, and none on a CPU's."""
    splitter = _Splitter(function, Scratch(function), Sizing(function, assumptions, chip))
    expand_ops(function.body, lambda op: splitter.launches(op) if op.name == "grid" else [op])
    splitter.scratch.declare(function.body)
    for op in function.body.walk() if not chip.merges_in_launch else ():
        forget_merge(op)
    return simplify(replace(function, notes=[*function.notes, *splitter.notes])) if splitter.notes else function


class _Splitter:
    def __init__(self, function: Function, scratch: Scratch, sizing: Sizing) -> None:
        self.function, self.scratch, self.sizing = function, scratch, sizing
        self.notes: list[SplitNote] = []

    def launches(self, whole: Op) -> list[Op]:
        grid = along_main_branch(whole)
        loops, in_launch = mergeable_loops(grid), self.sizing.chip.merges_in_launch
        if len(loops) == 1 and (found := self._with_whole_rows(whole, loops[0])):
            return found
        candidates = loops[:-1] if in_launch else loops
        if candidates and leaves_idle(_blocks(grid), self.sizing):
            long = [loop for loop in loops if self._repays(grid, loop)]
            for i, loop in enumerate(long):
                if not (division := divide(grid, loop)) or not self._can_keep(grid, division):
                    continue
                if not in_launch or not set(long[i:]) <= set(division.loops):
                    parts = self._best_parts(grid, division.loops)
                    self.notes.append(SplitNote(loop.location, parts))
                    first, second = self._split(whole, division, parts, {})
                    return [first, *self.launches(second)]
                break
        if in_launch and loops:
            heaviest = max(loops, key=lambda loop: self.sizing.assumptions.typical(self._bytes(grid, loop)))
            heaviest.attributes["heaviest"] = True
        return [whole]

    def _with_whole_rows(self, grid: Op, loop: Op) -> list[Op] | None:
        """Splits a loop whose states hold a row whole. The next launch merges them in tiles along that row."""
        sizing, chip = self.sizing, self.sizing.chip
        rows = {n for state in merge_of(loop).states(loop.results) for n in state.shape if self.scratch.knows(n)}
        if len(rows := rows - {1}) != 1 or main_branch(grid) or any(op.name == "dot" for op in grid.walk()):
            return None
        (row,), rest = rows, [op for op in grid.body.ops if op is not loop]
        if not can_cut(rest, row) or reductions_along(rest, row) or not leaves_idle(blocks := _blocks(grid), sizing):
            return None
        division = divide(grid, loop) if self._repays(grid, loop) else None
        if not (division and self._can_keep(grid, division)):
            return None
        work, states = map(sizing.typical, self._traffic(grid, [loop]))
        *_, inner = chain = [op.axes[0] for op in chunked_loops(loop)]
        steps: dict[Symbol, int] = {inner.tile_size: ROW_GRANULE} if inner.tile_size else {}
        chunks = sizing.typical(chain[0].range.stop - chain[0].range.start) // Chunker.granule(inner, steps)
        filling = chip.workers // sizing.typical(blocks)
        parts = min(filling * (2 if 4 * filling * states <= SMALL_SHARE * work else 1), work // (4 * states), chunks)
        merging = parts * states / sizing.typical(blocks) * chip.workers / chip.rates.cache
        if parts < 2 or (chip.merges_in_launch and merging < 2 * chip.rates.launch_seconds):
            return None
        self.notes.append(SplitNote(loop.location, parts))
        first, second = self._split(grid, division, parts, steps)
        columns = new_axis(Range(0, row, None, True), "m")
        cutter = AxisCutter(row, columns.position.size, tile_symbol(columns).size)
        cutter.visit_all(second.body.ops)
        return [first, with_axes(second, [*second.axes, columns], cutter.block.ops)]

    def _bytes(self, grid: Op, loop: Op) -> Size:
        """What a loop reads and writes, over the whole grid."""
        *outer, inner = chain = [op.axes[0] for op in chunked_loops(loop)]
        whole = inner._replace(range=replace(chain[0].range, step=inner.range.step))  # as one loop
        total: Size = 0
        for op, around in Block(ops=[loop]).walk_with_loops():
            if reads_memory(op) or op.name in ("store", "scatter"):
                axes = [whole if x == inner else x for enclosing in around for x in enclosing.axes if x not in outer]
                moved = _in_all(op.result if op.results else op.operands[1], [*grid.axes, *axes])
                total += moved * (GATHER_COST if op.name in INDEXED else 1)
        return substitute(total, loaded_ranges(grid, self.sizing.assumptions))

    def _traffic(self, grid: Op, loops: list[Op]) -> tuple[Size, Size]:
        """The bytes that these loops move, and the bytes of their states."""
        states = (state for loop in loops for state in merge_of(loop).states(loop.results))
        return sum(self._bytes(grid, loop) for loop in loops), sum(_in_all(state, grid.axes) for state in states)

    def _repays(self, grid: Op, loop: Op) -> bool:
        """Whether halving each busy worker's share saves more than a launch, a store and two loads of the states."""
        (work, states), chip = self._traffic(grid, [loop]), self.sizing.chip
        blocks = _blocks(grid, [axis for axis in grid.axes if not _is_repeated_along(axis, loop, grid)])
        launch = int(chip.rates.launch_seconds * chip.rates.cache / chip.workers)  # in bytes that one worker reads
        return not self.sizing.likely_at_most(work - 2 * (blocks * launch + 3 * states), 0)

    def _best_parts(self, grid: Op, loops: list[Op]) -> int:
        """As many as fill the machine, unless merging one more would take longer than it saves."""
        work, states = map(self.sizing.rounded_up, self._traffic(grid, loops))
        chain = [op.axes[0] for op in chunked_loops(loops[0])]
        chunks = self.sizing.rounded_up(chain[0].range.stop - chain[0].range.start) // Chunker.granule(chain[-1])
        return max(min(parts_to_fill(_blocks(grid), self.sizing), math.isqrt(work // states), chunks), 2)

    def _can_keep(self, grid: Op, division: Division) -> bool:
        """The two launches may choose different tile sizes, so a state's address must not depend on them."""
        for axis in grid.axes:
            if not self.scratch.knows(axis.range.start, axis.range.stop):
                return False
            if axis.tile_size and not axis.range.step:
                varying = forward_slice([axis.position, axis.tile_size], division.shared)
                if any(x.shape.count(axis.tile_size.size) != (x in varying) for x in division.states):
                    return False
        own = {axis.tile_size.size for axis in grid.axes if axis.tile_size}
        return all(size in own or self.scratch.knows(size) for state in division.states for size in state.shape)

    def _split(self, grid: Op, division: Division, most: int, steps: Mapping[Symbol, int]) -> tuple[Op, Op]:
        parts: Size = most
        if self.function.in_batches:
            span = division.loops[0].axes[0].range
            parts = parts_in_batch(
                self.function, division.loops, most, self.sizing.typical(span.stop - span.start) // most
            )
        part, windows = new_axis(Range(0, parts), "part"), dict[Value, Window]()
        chunker = Chunker(division.loops, part.position.size, parts, steps)
        before = grid.body.ops[:-1] if main_branch(grid) else []
        chunker.visit_all(before)
        tested = len(chunker.block.ops)
        chunker.visit_all(division.shared[len(before) :])
        for state in division.states:
            repeats = [x for x in grid.axes if x.tile_size and not x.range.step and x.tile_size.size not in state.shape]
            axes = [part, *(axis for axis in grid.axes if axis not in repeats)]
            name, location = f"partial_{state.name or 'sum'}", grid.location
            windows[state] = self.scratch.allocate(name, state.dtype, state.shape, location, axes)
            offset = sum(axis.position.size - axis.range.start for axis in repeats)
            is_first = chunker.elementwise("eq", chunker.index(offset), chunker.index(0))
            chunker.when(is_first, [windows[state].store(chunker[state], location)])
        first = Rewriter()
        first.visit(with_axes(grid, [*grid.axes, part], _under_branch(grid, chunker, tested, False)))

        second = Rewriter(loop_body(grid.axes))

        def load(state: Value, start: Size, count: Size | None) -> Value:
            whole = windows[state].load(Value(state.type), None)
            return second.load(whole.operands[0], (start, *whole["origin"][1:]), (count, *whole["extent"][1:]))

        # A GPU has too many parts to take one at a time.
        numbers = Range(0, parts, None, True) if self.sizing.chip.merges_in_launch else part.range
        second.visit_all(before)
        tested = len(second.block.ops)
        for op in division.shared[len(before) :]:
            if op not in division.loops:
                second.visit(op)
                continue
            merge, second.location = merge_of(op), op.location
            parameters = [second[value] for value in merge.parameters(op.operands)]
            merged = merge_parts(second, op, [*merge.states(op.results), *parameters], numbers, load)
            for old, new in zip(op.results, [*merged, *parameters]):
                second.bind(old, new)
        second.visit_all(division.final)
        return first.block.ops[0], with_axes(grid, grid.axes, _under_branch(grid, second, tested, True))


def _under_branch(grid: Op, copier: Rewriter, start: int, keeps_other: bool) -> list[Op]:
    """The copied ops, with those from `start` on put back in the grid's main branch, if it has one."""
    if main := main_branch(grid):
        test, inside = grid.body.ops[-1], copier.block.ops[start:]
        del copier.block.ops[start:]
        regions = [Block(ops=inside if region is main else []) for region in test.regions]
        for old, new in zip(test.regions, regions):
            with copier.inside(new):
                copier.visit_all(old.ops if keeps_other and old is not main else old.ops[-1:])
        copier.add("if", [copier[test.operands[0]]], [], regions)
    return copier.block.ops


def _is_repeated_along(axis: LoopAxis, loop: Op, grid: Op) -> bool:
    """Whether every tile of an axis of open size runs all of `loop`, so that more of them do not shorten it."""
    if axis.range.step or not axis.tile_size:
        return False
    return forward_slice([axis.position, axis.tile_size], grid.body.ops).isdisjoint(loop.free_values())


def _blocks(grid: Op, axes: list[LoopAxis] | None = None) -> Size:
    """Estimates the iterations of a grid. Without a matmul, only a contiguous axis needs long tiles."""
    loads = (op for op in grid.walk() if op.name == "load" and op["extent"])
    wide = {op["extent"][_contiguous_axis(op.operands[0])] for op in loads}
    has_matmul = any(op.name == "dot" for op in grid.walk())
    count: Size = 1
    for span, _, size in grid.axes if axes is None else axes:
        step = span.step or (TYPICAL_TILE if has_matmul or (size and size.size in wide) else 1)
        count *= ceil_divide(span.stop - span.start, step)
    return count


def _contiguous_axis(memory: Value) -> int:
    assert isinstance(memory.type, Memory)
    return -1 if memory.type.contiguous is None else memory.type.contiguous


def _in_all(tile: Value, axes: list[LoopAxis]) -> Size:
    """The bytes of a tile, over all the iterations of these axes. An open tile that it lacks counts as one."""
    total: Size = math.prod(tile.shape) * tile.dtype.itemsize
    for span, _, size in reversed(axes):
        length = span.stop - span.start
        if size and size in symbols(total):
            total = substitute(total, {size: length})
        elif span.step:
            total *= ceil_divide(length, span.step)
    return total
