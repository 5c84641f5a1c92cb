"""Chooses how the iterations of a reversed grid add up the cotangent of what several of them read.

Each axis is cut into *parts*. The parts run in parallel, and each adds into its own copy of the cotangent, one
iteration after another. The copies are summed afterwards, so the order of every sum is fixed. Where data decides what
an iteration reads, copies would be mostly empty, and the atomic sums of `exact_sums` may cost less.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.loop_lengths import loaded_ranges
from tkdsl.ir.builder import new_axis
from tkdsl.ir.core import LoopAxis, Op, Range, Value
from tkdsl.ir.dtypes import widened
from tkdsl.ir.ops import WINDOWED
from tkdsl.ir.sizes import Size, ceil_divide, minimum
from tkdsl.lowering.autodiff.loops.checkpointing import best_policy
from tkdsl.lowering.autodiff.loops.costs import BACKWARD_WORK, LoopCosts
from tkdsl.lowering.autodiff.loops.normalization import hoist_loads
from tkdsl.lowering.autodiff.loops.overlap import Access, may_repeat, sharing_axes
from tkdsl.lowering.autodiff.loops.tapes import Replayer
from tkdsl.lowering.fusion.preprocess.grid_collapsing import as_loops, with_axes

MOST_COPIED = 4  # times the arguments and results. Loaded ranges may make the work seem to justify any amount.
EXACT_BYTES = 48  # that an exact atomic sum moves for each addend, and again for each element of the sum


class GridPlan(NamedTuple):
    parts: dict[LoopAxis, int]  # of the axes that do not give each iteration a part of its own
    sharing: dict[Value, list[LoopAxis]]  # for each array, the axes along which iterations share its elements
    atomic: set[Value]  # the arrays whose cotangents are added atomically instead
    blocks: int
    seconds: float


def plan_grid(
    grid: Op, accesses: Mapping[Value, Sequence[Access]], costs: LoopCosts, work: float = BACKWARD_WORK
) -> GridPlan:
    """Reversing the grid takes `work` times as much arithmetic as running it."""
    planner = _Planner(grid, accesses, costs, work)
    unwritten = [source for source in accesses if source not in planner.written]
    forced = {source for source in unwritten if any(may_repeat(read.op) for read in accesses[source])}
    shared = forced | {source for source in unwritten if planner.sharing[source] and _is_sparse(accesses[source])}
    return min(map(planner.best, (forced, shared)), key=lambda plan: plan.seconds)


def _is_sparse(reads: Sequence[Access]) -> bool:
    """Whether data may decide where they read."""
    inputs = (x for read in reads for op in (read.op, *read.within) for x in op.symbols())
    return any(x.producer for x in inputs) or any(read.op.name not in WINDOWED for read in reads)


def _may_race(read: Access, accesses: Sequence[Access]) -> bool:
    """An iteration that stores a window is the only one to read it, or the program would race."""
    stores = (x for x in accesses if x.op.name == "store" and read.within[: len(x.within)] == x.within)
    is_own = any(x.spans == read.spans and _in_one_branch(x, read) for x in stores)
    return not read.writes and not is_own


def _in_one_branch(store: Access, read: Access) -> bool:
    return any(store.op in region.ops and read.op in region.walk() for region in store.within[-1].regions)


class _Planner:
    def __init__(self, grid: Op, accesses: Mapping[Value, Sequence[Access]], costs: LoopCosts, work: float) -> None:
        self.costs, given = costs, loaded_ranges(grid, costs.assumptions)
        self.trips = {axis: costs.trips(axis, given) for axis in grid.axes}
        # The host cannot count the iterations along these, so it could not allocate a copy or a tape for each.
        self.loaded = {axis for axis in grid.axes if not costs.knows(axis.range.stop - axis.range.start)}
        self.work, self.waiting = work * costs.seconds(grid), work * costs.waiting(grid)
        self.written = {source for source, found in accesses.items() if any(access.writes for access in found)}
        reads = {source: [x for x in found if _may_race(x, found)] for source, found in accesses.items()}
        short = (axis for axis in grid.axes if self.trips[axis] == 1)
        single = [axis for axis in short if costs.fits(axis.range.stop - axis.range.start, axis.range.step or 1)]
        self.sharing = {source: sharing_axes(grid, found, single) for source, found in reads.items()}
        self.elements = {source: costs.count(math.prod(source.shape)) for source in reads}
        self.addends = {
            source: sum(
                costs.count(math.prod(x.op.result.shape), given) * math.prod(costs.trips(a, given) for a in x.axes)
                for x in found
            )
            for source, found in reads.items()
        }
        # The arrays whose loads can leave the serial loops, so that their cotangents are summed on chip.
        self.direct = {x for x, found in accesses.items() if all(len(read.within) == 1 for read in found)}
        self.direct -= {x for x, found in accesses.items() if _is_sparse(found)}
        self.loops = [op for op in grid.walk() if op.name == "for"]

    def best(self, atomic: set[Value]) -> GridPlan:
        """Coordinate descent, from one part for each shared axis. A store and the loads of it must share one copy."""
        sharing = {source: [] if source in atomic else axes for source, axes in self.sharing.items()}
        serial = {axis for source in self.written for axis in sharing[source]}
        free = [axis for axis in self.trips if axis not in serial and any(axis in axes for axes in sharing.values())]
        parts = {axis: 1 if axis in serial or axis in free else trips for axis, trips in self.trips.items()}
        for axis in free * 2:
            counts = [self.trips[axis], *(1 << bit for bit in range((self.trips[axis] - 1).bit_length()))]
            parts[axis] = min(counts, key=lambda count: self._seconds(parts | {axis: count}, sharing))
        seconds = self._seconds(parts, sharing)
        if atomic:
            moved = sum(self.addends[source] + self.elements[source] for source in atomic)
            seconds += self.work + EXACT_BYTES * moved / self.costs.rates.memory
        cut = {axis: count for axis, count in parts.items() if axis in serial | self.loaded or count < self.trips[axis]}
        return GridPlan(cut, sharing, atomic, math.prod(parts.values()), seconds)

    def _seconds(self, parts: Mapping[LoopAxis, int], sharing: Mapping[Value, Sequence[LoopAxis]]) -> float:
        blocks, rates = math.prod(parts.values()), self.costs.rates
        busy, nbytes, least = self.work, 0, 0
        for source, axes in sharing.items():
            itemsize, copies = widened(source.dtype).itemsize, math.prod(parts[axis] for axis in axes)
            serial = {axis for axis in parts if parts[axis] < self.trips[axis]}
            is_updated = not serial.isdisjoint(axes) and not (source in self.direct and serial.issubset(axes))
            busy += 2 * self.addends[source] * itemsize / rates.cache if is_updated else 0
            nbytes += copies * self.elements[source] * itemsize if copies > 1 or is_updated else 0
            least += self.elements[source] * itemsize
        if nbytes > least and not self.costs.is_free(nbytes / MOST_COPIED):
            return math.inf
        states = sum(best_policy(loop, blocks, self.costs).seconds for loop in self.loops)
        turns = math.prod(self.trips.values()) / blocks
        return (
            max(busy * self.costs.idleness(blocks), turns * self.waiting)
            + self.costs.keeping(nbytes, self.work)
            + turns * states
        )


class Part(NamedTuple):
    number: Size
    among: Size


def cut_into_parts(grid: Op, plan: GridPlan, costs: LoopCosts) -> tuple[Op, dict[LoopAxis, Part]]:
    """Returns the grid of the parts, which run their iterations in loops, and the present part along each axis."""
    copier, parallel, serial, parts = Replayer(), [], [], {}
    for old in grid.axes:
        span, count, step = old.range, plan.parts.get(old), old.range.step or 1
        if count is None:
            parallel.append(axis := copier.copy_axis(old))
            parts[old] = Part((axis.position.size - span.start) // step, span.trips)
            continue
        if count > 1:
            parallel.append(axis := new_axis(Range(0, count), f"{old.position.name}_part"))
            parts[old], length = Part(axis.position.size, count), ceil_divide(span.trips, count) * step
            start = span.start + axis.position.size * length
            span = replace(span, start=start, stop=minimum(start + length, span.stop))
        serial.append(copier.copy_axis(old._replace(range=span)))
    copier.visit_all(grid.body.ops)
    cut = with_axes(grid, parallel, as_loops(serial, copier.block.ops, grid))
    hoist_loads(cut, costs)
    return cut, parts
