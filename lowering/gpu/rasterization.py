"""Tile rasterization: chooses the order in which blocks take a grid's tiles, and builds the tile scheduler for it.

Grouped rasterization (`unravel`) keeps the blocks that run together on few rows and columns, so that they share
operands in L2. A persistent block takes its next tile by a fixed stride, from a work queue, or by stream-K.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Function, Memory, Op, Tensor, Value
from tkdsl.ir.dtypes import bool_, uint32
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.tile_scheduler import STREAM_AXES, STREAM_STEPS, UNSIGNED, Rasterization, tile_axes
from tkdsl.ir.sizes import Size, ceil_divide, divide_up, divisor, minimum
from tkdsl.lowering.gpu.mma.partition import plan_of, tensor_core_dots
from tkdsl.lowering.gpu.tensor_memory.pairs import halved_loads
from tkdsl.lowering.gpu.tile_reuse import TileReuse, growing_axes
from tkdsl.lowering.schedule import Schedule


def choose_rasterization(grid: Op, schedule: Schedule) -> None:
    """Lays clusters along the axis where blocks share most loads, and marks those for multicast with `peers`."""
    loads = [op for op in grid.walk() if op.name == "load" and "channel" in op.attributes]
    common = TileReuse(grid).common_along(loads) if (schedule.cluster or 1) > 1 else {}
    if schedule.stream_k:
        common = {i: shared for i, shared in common.items() if i < len(grid.axes) - len(STREAM_AXES)}
    if schedule.pairs:
        halved = halved_loads({dot: plan for dot in tensor_core_dots(grid) if (plan := plan_of(dot)).in_tensor_memory})
        common = {i: shared for i, shared in common.items() if halved.issubset(shared)} or common
    axis = max(common, key=lambda i: sum(load.result.type.nbytes for load in common[i]), default=0)
    backwards = growing_axes(grid) if schedule.longest_first else ()
    if "adds_backwards" in grid.attributes:  # Tiles must start in the order in which they add.
        backwards = (grid["adds_along"],) if grid["adds_backwards"] else ()
    cluster = (schedule.cluster or 1) if common else 1
    if schedule.merge == "cluster" and schedule.split:
        cluster, axis, backwards = schedule.split, len(grid.axes) - 1, ()
    queue = bool(schedule.queue) and schedule.merge != "cluster" and not schedule.stream_k  # Those deal their own.
    order = Rasterization(schedule.blocks or 0, cluster, axis, schedule.group or 1, backwards, queue)
    if schedule.stream_k and schedule.split:
        order = replace(order, backwards=(), streamed=schedule.stream_k, split=schedule.split)
    grid.attributes["rasterization"] = order
    for load in common.get(axis, ()):
        load.attributes["peers"] = cluster


def build_tile_scheduler(function: Function) -> None:
    (grid,) = function.grids()
    order: Rasterization = grid["rasterization"]
    # A cluster takes several neighbouring tiles as one piece of work.
    widths = [order.cluster if i == order.cluster_axis else 1 for i in range(len(tile_axes(grid)))]
    counts = [ceil_divide(axis.range.trips, width) for axis, width in zip(grid.axes, widths)]
    iterations = math.prod(counts) * order.cluster
    blocks = minimum(iterations * order.split, order.blocks) if order.blocks else iterations
    program = _SchedulerBuilder(grid, _queue_counter(function, grid) if order.queue else None).build(counts)
    grid.body.ops.insert(0, Op("tile_scheduler", [], {"blocks": blocks, "iterations": iterations}, [], [program]))


def _queue_counter(function: Function, grid: Op) -> Value:
    """A look-back and ordered adds leave room for it, so that one memset clears both."""
    if totals := next((op for op in grid.walk() if is_flagged(op) or op.name == "await_count"), None):
        return totals.operands[0]
    counter = Value(Memory(uint32, (1,), 0), "queue")
    function.body.ops.insert(0, Op("alloc", [], {"fill": None}, [counter], location=grid.location))
    return counter


class _SchedulerBuilder(Builder):
    def __init__(self, grid: Op, counter: Value | None) -> None:
        self.counter = counter
        self.number = Value(UNSIGNED, "block")
        super().__init__(Block([self.number]))
        self.axes = grid.axes
        self.order: Rasterization = grid["rasterization"]

    def apply(self, name: str, left: Value | int, right: Value | int, label: str = "") -> Value:
        if right == 1 and name in ("mul", "floordiv") and isinstance(left, Value):
            return left
        operands = [x if isinstance(x, Value) else self.const(x, uint32) for x in (left, right)]
        result = self.value(name, operands, Tensor(bool_) if name in ("le", "lt") else UNSIGNED)
        result.name = label
        return result

    def product(self, factors: Sequence[Value]) -> Value:
        return reduce(partial(self.apply, "mul"), factors) if factors else self.const(1, uint32)

    def build(self, lengths: Sequence[Size]) -> Block:
        counts = [self.index(length, uint32) for length in lengths]
        for count, axis in zip(counts, self.axes):
            count.name = f"{axis.position.name or 'at'}_count"
        first = self.take_ticket() or self.apply("floordiv", self.number, self.order.cluster)
        if not self.order.blocks:
            if self.counter:
                first.name = "ticket"
            self.run_tile(first, counts)
            return self.block
        work, step = Value(UNSIGNED, "work"), self.order.blocks // self.order.cluster
        if self.order.streamed:
            self.stream(work, first, step, counts)
            return self.block
        with self.inside(Block([work])) as body:
            self.run_tile(work, counts)
            if ticket := self.take_ticket():
                following = ticket
            elif self.order.backwards:  # Tiles get shorter, so alternate waves run in reverse to balance the load.
                next_round = self.apply("add", self.apply("floordiv", work, step), 1)
                following = self.apply("sub", self.apply("sub", self.apply("mul", next_round, 2 * step), 1), work)
            else:
                following = self.apply("add", work, step)
            self.add("yield", [following])
        self.add("work_loop", [first, self.product(counts)], [], [body])
        return self.block

    def where(self, test: Value, chosen: Value | int, otherwise: Value | int, label: str = "") -> Value:
        operands = [x if isinstance(x, Value) else self.const(x, uint32) for x in (chosen, otherwise)]
        result = self.value("where", [test, *operands], UNSIGNED)
        result.name = label
        return result

    def stream(self, work: Value, own: Value, clusters: int, counts: Sequence[Value]) -> None:
        """Stream-K: the first tiles are laid end to end and cut into equal shares. Whole tiles follow, in waves."""
        apply, order, total = self.apply, self.order, self.product(counts)
        left = apply("mod", total, clusters, "left_over")
        streamed = self.where(apply("le", left, order.streamed // order.cluster), left, 0, "streamed")
        even = apply("floordiv", apply("add", apply("mul", streamed, STREAM_STEPS), clusters - 1), clusters)
        share = apply("maximum", even, divide_up(STREAM_STEPS, order.split), "share")
        start = apply("mul", own, share, "share_start")
        stop, first_whole = apply("add", start, share), apply("add", streamed, own)
        first = apply("floordiv", start, STREAM_STEPS)
        first = self.where(apply("lt", first, streamed), first, first_whole)
        with self.inside(Block([work])) as body:
            is_shared, base = apply("lt", work, streamed), apply("mul", work, STREAM_STEPS)
            leader = apply("floordiv", base, share, "leader")  # the first cluster that has a part of this tile
            slots = apply("mul", apply("mod", self.number, order.cluster), 2 * clusters)
            for_shared = (
                apply("sub", apply("maximum", start, base), base),
                apply("minimum", apply("sub", stop, base), STREAM_STEPS),
                apply("sub", own, leader),
                apply("sub", apply("floordiv", apply("add", base, STREAM_STEPS - 1), share), leader),
                apply("add", slots, apply("add", work, leader)),
            )
            for axis, (shared, whole) in enumerate(zip(for_shared, (0, STREAM_STEPS, 0, 0, 0)), len(counts)):
                self.add("select_tile", [self.where(is_shared, shared, whole)], axis=axis)
            self.run_tile(work, counts)
            following = apply("add", work, 1)
            end = apply("minimum", stop, apply("mul", streamed, STREAM_STEPS))
            following = self.where(apply("lt", apply("mul", following, STREAM_STEPS), end), following, first_whole)
            self.add("yield", [self.where(is_shared, following, apply("add", work, clusters))])
        self.add("work_loop", [first, total], [], [body])

    def take_ticket(self) -> Value | None:
        return self.counter and self.value("take_ticket", [self.counter], UNSIGNED)

    def run_tile(self, work: Value, counts: Sequence[Value]) -> None:
        conditions, cluster = [], self.order.cluster
        for axis, index in enumerate(self.unravel(work, counts, self.order.group)):
            if axis in self.order.backwards:
                index = self.apply("sub", self.apply("sub", counts[axis], 1), index)
            if cluster > 1 and axis == self.order.cluster_axis:
                index = self.apply("add", self.apply("mul", index, cluster), self.apply("mod", self.number, cluster))
                if divisor(trip_count := self.axes[axis].range.trips) % cluster:  # A spare block repeats the last tile.
                    index.name, last = "own_tile", self.index(trip_count - 1, uint32)
                    conditions.append(self.apply("le", index, last, "has_own_tile"))
                    index = self.apply("minimum", index, last)
            self.add("select_tile", [index], axis=axis)
        self.add("run_tile", conditions)

    def unravel(self, work: Value, counts: Sequence[Value], group: int = 1) -> list[Value]:
        """Grouped rasterization, like Triton's `GROUP_SIZE_M`: `group` rows of tiles are visited column by column."""
        if len(counts) <= 1:
            return [work] * len(counts)
        *outer, inner = counts
        row = self.apply("floordiv", work, inner)
        if group == 1:
            return [*self.unravel(row, outer), self.apply("mod", work, inner)]
        first_row = self.apply("mul", self.apply("floordiv", row, group), group, "first_row")
        height = self.apply("minimum", self.apply("sub", self.product(outer), first_row), group, "group_rows")
        within = self.apply("sub", work, self.apply("mul", first_row, inner), "in_group")
        row = self.apply("add", first_row, self.apply("mod", within, height))
        return [*self.unravel(row, outer), self.apply("floordiv", within, height)]
