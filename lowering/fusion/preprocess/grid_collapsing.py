"""Collapses nested grids into one launch, and distributes ranges with loaded bounds across blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.analysis.loop_lengths import loaded_ranges, typical_length
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Value
from tkdsl.ir.ops import has_side_effects, reads_memory, written_memory
from tkdsl.ir.sizes import Symbol, divide_up, minimum, symbols
from tkdsl.lowering.fusion.occupancy import chunk_length
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.rewriting import expand_ops

SPARE_PARTS = 2  # times the parts that a typical range fills
BLOCKS_PER_WORKER = 16  # Ranges with loaded bounds may be very uneven, so small blocks balance the load.
GRANULE = 128  # A chunk holds a whole number of tiles of up to this size.


def as_loops(axes: Sequence[LoopAxis], ops: list[Op], like: Op) -> list[Op]:
    """The loops are marked `independent`, so that later passes may still run their iterations together."""
    for axis in reversed(axes):
        body = loop_body([axis])
        body.ops = [*ops, Op("yield", [], {}, [])]
        ops = [Op("for", [], {"ranges": (axis.range,), "independent": True}, [], [body], like.location)]
    return ops


def with_axes(grid: Op, axes: Sequence[LoopAxis], ops: list[Op]) -> Op:
    body = loop_body(axes)
    body.ops = ops
    return replace(grid, attributes={"ranges": tuple(axis.range for axis in axes)}, regions=[body])


def with_few_iterations(grid: Op, sizing: Sizing) -> Op:
    """Deals out a first scalar axis among a few iterations for each worker, which reuse their scratch memory."""
    count = SPARE_PARTS * sizing.chip.workers
    if not grid.axes or grid.axes[0].tile_size or sizing.likely_at_most(grid.axes[0].range.trips, count):
        return grid
    (axis, *others), turn = grid.axes, new_axis(Range(0, count), "turn")
    span, step = axis.range, axis.range.step or 1
    own = axis._replace(range=Range(span.start + turn.position.size * step, span.stop, count * step))
    (loop,) = as_loops([own], grid.body.ops, grid)
    del loop.attributes["independent"]
    return with_axes(grid, [turn, *others], [loop])


def chunk_of(axis: LoopAxis, part: LoopAxis) -> LoopAxis:
    """Restricts `axis` to chunk number `part` of its range. Tiles of a fixed size keep their boundaries."""
    span = axis.range
    length = chunk_length(span.stop - span.start, part.range.stop, span.step or math.lcm(GRANULE, span.multiple_of))
    start = span.start + part.position.size * length
    return axis._replace(range=replace(span, start=start, stop=minimum(start + length, span.stop)))


def distribute(
    outer: Sequence[LoopAxis],
    inner: Sequence[LoopAxis],
    is_loaded: Callable[[Value], bool],
    sizing: Sizing,
    given: Mapping[Symbol, int] | None = None,
) -> tuple[list[LoopAxis], list[LoopAxis]]:
    """Returns the axes of a launch, and of loops inside it, that together cover both `outer` and `inner`.

    `given` has typical values of the loaded bounds, if there are any.
    """
    loops = [axis for axis in inner if any(map(is_loaded, _bounds(axis)))]
    axes = [*outer, *(axis for axis in inner if axis not in loops)]
    if loops and sizing.chip.workers > 1 and (count := _part_count(axes, loops[0], sizing, given)) > 1:
        part = new_axis(Range(0, count), "part")
        return [*axes, part], [chunk_of(loops[0], part), *loops[1:]]
    return axes, loops


def _part_count(axes: Sequence[LoopAxis], loop: LoopAxis, sizing: Sizing, given: Mapping[Symbol, int] | None) -> int:
    """Enough to balance the load, and to fill the machine even if one range has all the work. A power of two."""
    assumptions, workers = sizing.assumptions, sizing.chip.workers

    def blocks(axes: Iterable[LoopAxis]) -> int:
        steps = ((axis.range, axis.range.step or sizing.chip.longest_matmul_axis) for axis in axes)
        return max(math.prod(divide_up(assumptions.typical(x.stop - x.start), step) for x, step in steps), 1)

    deciding = backward_slice(_bounds(loop))
    alike = blocks(axis for axis in axes if axis.position not in deciding)
    count = min(max(BLOCKS_PER_WORKER * workers // blocks(axes), 2 * workers // alike), 2 * workers)
    if given:  # An empty part costs its block a start, or a ticket from the queue.
        count = min(count, SPARE_PARTS * typical_length(loop, assumptions, given) // (loop.range.step or GRANULE))
    return 1 << max(count.bit_length() - 1, 0)


def _bounds(axis: LoopAxis) -> list[Value]:
    return [symbol for symbol in (*symbols(axis.range.start), *symbols(axis.range.stop)) if isinstance(symbol, Value)]


def collapse_grids(grid: Op, sizing: Sizing) -> Op:
    """Removes nested grids. One that does all the work is collapsed into the launch, and others become loops."""
    while found := _sole_inner_grid(grid):
        block, inner = found
        inside = {value for op in grid.walk() for region in op.regions for value in region.defined()}
        axes, loops = distribute(
            grid.axes, inner.axes, inside.__contains__, sizing, loaded_ranges(grid, sizing.assumptions)
        )
        position = block.ops.index(inner)
        block.ops[position : position + 1] = as_loops(loops, inner.body.ops, inner)
        grid = with_axes(grid, axes, grid.body.ops)
    expand_ops(grid.body, lambda op: as_loops(op.axes, op.body.ops, op) if op.name == "grid" else [op])
    return grid


def _sole_inner_grid(grid: Op) -> tuple[Block, Op] | None:
    """Returns the only inner grid and its block, if the rest of `grid` is cheap and safe to repeat in it."""
    found, others, blocks = [], list[Op](), [grid.body]
    for block in blocks:
        for op in block.ops:
            if op.name == "grid":
                found.append((block, op))
            elif op.name == "if":
                blocks += op.regions
            else:
                others += op.walk()
    written = written_memory(grid)
    if any(
        has_side_effects(op) or op.name == "dot" or (reads_memory(op) and op.operands[0] in written) for op in others
    ):
        return None
    return found[0] if len(found) == 1 else None
