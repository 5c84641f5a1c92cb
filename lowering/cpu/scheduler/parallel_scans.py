"""Shares a long scan of few rows among the cores, by reduce-then-scan.

A first launch finds the total of each chunk. The second scans each chunk, starting from the totals before it. A scan
whose input needs another scan takes one more launch for its totals.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.loop_lengths import loaded_ranges, typical_length
from tkdsl.ir.assumptions import TYPICAL_TILE, Assumptions
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Function, LoopAxis, Op, Range, Value
from tkdsl.ir.sizes import Size, divide_up
from tkdsl.lowering.cpu.scheduler.tile_sizes import ITERATIONS_PER_THREAD, choose_tiles, dynamic_axes
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.fusion.occupancy import chunk_length
from tkdsl.lowering.passes.parallelism.carried_scans import ScanChunker, ScanLoop, ScanNote, reduction_of, scan_loop_of
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import expand_ops
from tkdsl.lowering.schedule import Schedule

LAUNCH_ELEMENTS = 1 << 15  # that one core scans in the time that it takes to wake the others
REDUCTION_SHARE = 0.4  # of a scan's time, for a total that a plain reduction finds


def parallelize_scans(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    scratch, notes = Scratch(function), []

    def launches(grid: Op) -> list[Op]:
        if grid.name != "grid" or not (found := scan_loop_of(grid)) or not _can_keep_totals(grid, found, scratch):
            return [grid]
        stages = found.stages()
        if (parts := _best_parts(grid, found, stages, assumptions, machine)) == 1:
            return [grid]
        notes.append(ScanNote(found.loop.location, f"into {parts} chunks, whose totals are found first"))
        stored: dict[Op, list[Window]] = {}
        part = new_axis(Range(0, parts), "part")
        return [_Launch(found, part, stored, scratch).build(grid, stage) for stage in (*stages, ())]

    expand_ops(function.body, launches)
    scratch.declare(function.body)
    return simplify(replace(function, notes=[*function.notes, *notes])) if notes else function


def _can_keep_totals(grid: Op, found: ScanLoop, scratch: Scratch) -> bool:
    """The launches may choose different tile sizes, so a total's address must not depend on them."""
    sizes = [axis.tile_size.size for axis in grid.axes if axis.tile_size]
    lengths = [axis.range.stop - axis.range.start for axis in grid.axes]
    shapes = [value.shape for value in found.loop.carried]
    has_each = all(shape.count(size) == 1 for shape in shapes for size in sizes)
    return has_each and scratch.knows(*lengths, *(size for shape in shapes for size in shape if size not in sizes))


def _best_parts(
    grid: Op, found: ScanLoop, stages: Sequence[Sequence[Op]], assumptions: Assumptions, machine: Machine
) -> int:
    steps, blocks, elements = choose_tiles(grid, Schedule(), {}, machine), 1, 1
    given, granules = loaded_ranges(grid, assumptions), dynamic_axes(grid, Schedule(), steps, machine)
    for axis in (*grid.axes, *found.loop.axes):
        length = typical_length(axis, assumptions, given)
        step = steps[axis.tile_size] if axis.tile_size else axis.range.step or 1
        if axis.tile_size:
            given[axis.tile_size] = length
        else:
            elements *= divide_up(length, step)
        if axis in grid.axes:
            blocks *= max(divide_up(length, granules.get(axis, step)), 1)
    elements *= sum(assumptions.typical(math.prod(scan.results[0].shape), given) for scan in found.prefixes)
    passes = 1 + sum(REDUCTION_SHARE if all(map(reduction_of, stage)) else 1 for stage in stages)
    shared = passes * elements / machine.cores + len(stages) * LAUNCH_ELEMENTS
    is_faster = shared < elements / min(blocks, machine.cores)
    return divide_up(ITERATIONS_PER_THREAD * machine.cores, blocks) if is_faster else 1


class _Launch(ScanChunker):
    """Copies the grid with a further axis of chunks. `stored` holds the totals that earlier launches have found."""

    def __init__(self, found: ScanLoop, part: LoopAxis, stored: dict[Op, list[Window]], scratch: Scratch) -> None:
        super().__init__(found)
        self.part, self.stored, self.scratch = part, stored, scratch

    def build(self, grid: Op, wanted: Collection[Op]) -> Op:
        """A launch that stores the totals of the scans `wanted`, or if there are none, does the grid's own work."""
        loop, span = self.found.loop, self.found.loop.axes[0].range
        granule = span.step or math.lcm(TYPICAL_TILE, span.multiple_of)
        axes = [self.copy_axis(axis) for axis in (*grid.axes, self.part)]
        with self.inside(loop_body(axes)) as body:
            self.visit_all([op for op in grid.body.ops if op is not loop])
            length = chunk_length(self.mapped(span.stop), self.part.range.stop, granule)
            self.before = {scan: self._before(scan) for scan in self.stored}
            for scan, totals in self.chunk(axes[-1].position.size * length, length, wanted).items():
                place = self.found.shape_of_total(scan), loop.location, [self.part, *grid.axes]
                self.stored[scan] = [self.scratch.allocate("totals", total.dtype, *place) for total in totals]
                for window, total in zip(self.stored[scan], totals):
                    self.append(replace(window, origin=self.mapped(window.origin)).store(total, loop.location))
        self.location = grid.location
        return self.grid(axes, body)

    def _before(self, scan: Op) -> list[Value]:
        """The totals of the chunks before this one, combined in order. The first chunk makes no use of them."""

        def loaded(part: Size) -> list[Value]:
            values = self.like_totals(scan)
            for window, value in zip(self.stored[scan], values):
                self.append(replace(window, origin=(part, *self.mapped(window.origin[1:]))).load(value, self.location))
            return values

        axis, carried = new_axis(Range(1, self[self.part.position].size), "earlier"), self.like_totals(scan)
        first = loaded(0)
        with self.inside(loop_body([axis], carried)) as body:
            self.add("yield", scan["combine"].build(self, carried, loaded(axis.position.size)))
        return self.loop(axis, first, body).results
