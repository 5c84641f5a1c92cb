"""Split-K in one launch: several blocks share a tile's reduction, and the last of them to finish merges their states.

Each block stores its states, and then takes a ticket from the tile's counter. The one with the last ticket merges all
the states in the order of their parts, so the result does not depend on which block that is. No block ever waits.
The parts are either equal, or for stream-K as the tile scheduler cuts them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.builder import Builder, as_size, loop_body, new_axis
from tkdsl.ir.core import INDEX, Block, Function, LoopAxis, Memory, Op, Range, Shape, Value
from tkdsl.ir.dtypes import bool_, uint32
from tkdsl.ir.layouts import VECTOR_BYTES, WARP
from tkdsl.ir.ops import has_side_effects
from tkdsl.ir.ops.checks import checks_in
from tkdsl.ir.ops.merges import chunked_loops, merge_of, mergeable_loops
from tkdsl.ir.ops.tile_scheduler import STREAM_AXES, STREAM_STEPS
from tkdsl.ir.sizes import Size, ceil_divide, maximum, minimum
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of, tiling_for
from tkdsl.lowering.gpu.tile_reuse import TileReuse
from tkdsl.lowering.gpu.warp_specialization.channels import producer_loads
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
from tkdsl.lowering.passes.tiling import Tiling
from tkdsl.lowering.schedule import Schedule

# The elements of other parts' states that a thread loads at once. Without MMAs, more registers would cost occupancy.
IN_FLIGHT_WITH_MMAS, IN_FLIGHT = 96, 16
MOST_GUARDED = 32  # elements of a thread; ptxas keeps guarded loads all in registers at once, and would spill
TILES_IN_BATCH = 8  # that a part of a short call gets, to repay its start and its merge
FEWEST_TOGETHER = 4  # Fewer parts than this do not repay leaving the accumulator's layout.


def division_of(grid: Op) -> Division | None:
    """How a schedule's `split` divides this grid, if it can."""
    grid = along_main_branch(grid)
    return next((divide(grid, loop) for loop in mergeable_loops(grid) if "heaviest" in loop.attributes), None)


def parts_together(elements: int, parts: int, threads: int, has_mmas: bool) -> int:
    """How many parts' states the merge loads at once, to pay the latency of L2 fewer times."""
    room = threads * (IN_FLIGHT_WITH_MMAS if has_mmas else IN_FLIGHT) // max(elements, 1)
    together = min(1 << max(room.bit_length() - 1, 0), 1 << (parts - 1).bit_length())
    return together if together >= FEWEST_TOGETHER else 1


def moves_padding(elements: int, threads: int) -> bool:
    """Whether states of this size go through memory as whole tiles, so that no access needs a guard."""
    return elements > MOST_GUARDED * threads


def can_stream(grid: Op, division: Division) -> bool:
    """Stream-K cuts each tile at other places, so a sum that several tiles repeat would get several values."""
    varying = (forward_slice([axis.position], division.shared) for axis in grid.axes)
    return bool(grid.axes and division.states) and all(values.issuperset(division.states) for values in varying)


def split_reductions(function: Function, schedule: Schedule) -> Function:
    (grid,) = function.grids()
    if (schedule.split or 1) == 1 or schedule.merge == "cluster":
        return function
    host, division, tiling = Builder(), division_of(grid), tiling_for(grid, schedule)
    assert division and schedule.split and schedule.warps
    host.location = grid.location
    shares = (
        _streamed_shares(schedule) if schedule.stream_k else _even_shares(function, division, schedule, tiling, host)
    )
    splitter = _Splitter(division, shares, tiling, host)
    together = parts_together(splitter.elements, schedule.split, schedule.warps * WARP, bool(matmuls_of(grid)))
    axes = [*grid.axes, *shares.axes]
    with splitter.inside(loop_body(axes)) as body:
        splitter.emit(grid, together, moves_padding(splitter.elements, schedule.warps * WARP))
    host.grid(axes, body)
    host.add("return")
    return simplify(replace(function, body=host.block))


class _Shares(NamedTuple):
    """How the blocks share the tiles, as one block sees it."""

    axes: Sequence[LoopAxis]  # that the grid gains
    part: Size
    parts: Size
    counter: Size  # its tile's, of `counters`
    counters: Size
    first_slot: Size  # of its tile's states, of `slots`
    slots: Size
    span: tuple[Size, Size] | None = None  # of the reduction, in `STREAM_STEPS`; without one, the parts are equal


def _streamed_shares(schedule: Schedule) -> _Shares:
    """The tile scheduler works these out. A share that does not start with its tile makes one part more."""
    assert schedule.blocks and schedule.split
    slots = 2 * schedule.blocks
    lengths = STREAM_STEPS, STREAM_STEPS + 1, schedule.split + 1, schedule.split + 1, slots
    axes = [new_axis(Range(0, length), name) for name, length in zip(STREAM_AXES, lengths, strict=True)]
    start, stop, part, last_part, slot = (axis.position.size for axis in axes)
    return _Shares(axes, part, last_part + 1, slot, slots, slot, slots, (start, stop))


def _even_shares(function: Function, division: Division, schedule: Schedule, tiling: Tiling, host: Builder) -> _Shares:
    assert schedule.split
    (grid,) = function.grids()
    tile: Size = 0
    counts: list[Size] = []
    for span, position, size in grid.axes:
        step = tiling.steps[size] if size else span.step or 1
        counts.append(maximum(ceil_divide(span.stop - span.start, step), 0))
        tile = tile * counts[-1] + (position.size - span.start) // step
    parts: Size = schedule.split
    counters = maximum(math.prod(counts), 1)
    slots = counters * schedule.split
    if schedule.blocks:  # The host divides the blocks among the tiles, so that one variant suits many sizes.
        if (cluster := schedule.cluster or 1) > 1 and (along := _cluster_axis(grid, tiling)) is not None:
            counts[along] = ceil_divide(counts[along], cluster) * cluster
        each = host.elementwise("floordiv", host.index(schedule.blocks), host.index(math.prod(counts)))
        each.name = "blocks_per_tile"
        parts, slots = minimum(maximum(as_size(each), 1), parts), schedule.blocks
        # A call with too many tiles to split has no counters, and so no memset.
        counters = schedule.blocks * minimum(maximum(schedule.blocks // 2 + 1 - math.prod(counts), 0), 1)
    *_, inner = chunked_loops(division.loops[0])
    shortest = TILES_IN_BATCH * Chunker.granule(inner.axes[0], tiling.steps)
    parts = parts_in_batch(function, division.loops, parts, shortest)
    part = new_axis(Range(0, parts), "part")
    return _Shares([part], part.position.size, parts, tile, counters, tile * parts, slots)


def _cluster_axis(grid: Op, tiling: Tiling) -> int | None:
    """The axis that `choose_rasterization` will lay clusters along."""
    common = TileReuse(grid).common_along(producer_loads(grid.body, matmuls_of(grid)))
    sizes = {op: math.prod(map(tiling.capacity, op.result.shape)) for loads in common.values() for op in loads}
    return max(common, key=lambda i: sum(sizes[op] * op.result.dtype.itemsize for op in common[i]), default=None)


class _Splitter(Chunker):
    """Emits the new grid's body, and in `host` the memory that it needs."""

    def __init__(self, division: Division, shares: _Shares, tiling: Tiling, host: Builder) -> None:
        super().__init__(division.loops, shares.part, shares.parts, tiling.steps)
        self.division, self.shares = division, shares
        self.counters = _allocate(host, "arrivals", Memory(uint32, (shares.counters,), 0))
        self.buffers: dict[Value, Value] = {}
        self.elements = 0  # of one part's states
        for state in division.states:
            shape = tuple(map(tiling.capacity, state.shape))
            is_aligned = not shape or shape[-1] * state.dtype.itemsize % VECTOR_BYTES == 0
            type = Memory(state.dtype, (shares.slots, *shape), len(shape), is_aligned)
            self.buffers[state] = _allocate(host, f"partial_{state.name or 'sum'}", type)
            self.elements += math.prod(shape)

    def share(self, granules: Size) -> tuple[Size, Size]:
        if not self.shares.span:
            return super().share(granules)
        start, stop = (step * granules // STREAM_STEPS for step in self.shares.span)
        return minimum(start, granules), stop

    def emit(self, grid: Op, together: int, with_padding: bool) -> None:
        if not (main := main_branch(grid)):
            return self._split(self.division.shared, together, with_padding)
        *before, test = grid.body.ops
        self.visit_all(before)

        def branch(region: Block) -> list[Value]:
            if region is main:
                self._split(self.division.shared[len(before) :], together, with_padding)
            else:
                self._visit_if(self.is_first(), region.ops[:-1])
            return []

        self._either(self[test.operands[0]], *(functools.partial(branch, region) for region in test.regions))
        return None

    def _visit_if(self, test: Value, ops: Sequence[Op]) -> None:
        with self.inside(Block()) as then:
            self.visit_all(ops)
        self.when(test, then.ops)

    def _split(self, shared: Sequence[Op], together: int, with_padding: bool) -> None:
        self.visit_all(shared)
        if not (self.buffers or any(has_side_effects(op) or checks_in(op) for op in self.division.final)):
            return  # The loops only store, and nothing is left to do once.
        self.location = self.loops[-1].location
        is_split = self.elementwise("lt", self.index(1), self.index(self.count))
        own = [self.const(True, bool_), *(self[state] for state in self.buffers)]
        is_last, *merged = self._either(is_split, lambda: self._exchange(together, with_padding), lambda: own)
        for state, value in zip(self.buffers, merged):
            self.bind(state, value)
        self._visit_if(is_last, self.division.final)

    def _exchange(self, together: int, with_padding: bool) -> list[Value]:
        """Whether this block is the last of its tile, and if so the merged states."""
        buffers = {self[state]: memory for state, memory in self.buffers.items()}
        results = {loop: [self[value] for value in loop.results] for loop in self.loops}
        for state, memory in buffers.items():
            origin, extent = self._window(state, self.number, None)
            self.add("store", [memory, state], origin=origin, extent=extent, with_padding=with_padding)
        ticket = self.value("fetch_add", [self.counters], INDEX, at=self.shares.counter)
        ticket.name = "ticket"
        is_last = self.elementwise("eq", ticket, self.index(self.count - 1))

        def load(state: Value, first: Size, count: Size | None) -> Value:
            return self.load(buffers[state], *self._window(state, first, count), merges=True, with_padding=with_padding)

        def merged() -> list[Value]:
            parts = Range(0, self.count, together)
            return [state for loop, own in results.items() for state in merge_parts(self, loop, own, parts, load)]

        def unused() -> list[Value]:
            return [x for loop, own in results.items() for x in merge_of(loop).empty(self, merge_of(loop).states(own))]

        return [is_last, *self._either(is_last, merged, unused)]

    def _window(self, state: Value, part: Size, count: Size | None) -> tuple[Shape, tuple[Size | None, ...]]:
        slot = self.shares.first_slot + part
        if count is None:  # This changes nothing, but proves that no guard is needed.
            slot = minimum(slot, self.shares.slots - 1)
        return (slot, *[0] * state.rank), (count, *state.shape)

    def _either(self, test: Value, *branches: Callable[[], list[Value]]) -> list[Value]:
        regions = [Block(), Block()]
        for region, branch in zip(regions, branches):
            with self.inside(region):
                self.add("yield", branch())
        return self.add("if", [test], [value.type for value in regions[0].yielded], regions).results


def _allocate(host: Builder, name: str, type: Memory) -> Value:
    memory = host.value("alloc", [], type, fill=None)
    memory.name = name
    return memory
