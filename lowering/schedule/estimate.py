"""Rough figures for one schedule of one grid: its time, registers and shared memory. They rank; they do not predict."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, LoopAxis, Op, Tensor, Value
from tkdsl.ir.elementwise import ELEMENTWISE
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import Size, Symbol, as_symbol, symbols
from tkdsl.lowering.gpu.coalescing import contiguous_axis
from tkdsl.lowering.gpu.inference import index_functions
from tkdsl.lowering.gpu.machine import Machine, split_registers
from tkdsl.lowering.gpu.products import DEPTH, ROWS, Plan
from tkdsl.lowering.gpu.roles import producer_loads, ring_depth
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.orientation import Orientations
from tkdsl.lowering.schedule.shapes import plain_granule, product_granules, products_of
from tkdsl.lowering.tiling import Tiling
from tkdsl.lowering.whole_axes import axes_of

# For one multiprocessor.
LANES_PER_CYCLE = 128
SPECIAL_COST = 8
GLOBAL_BYTES_PER_CYCLE = 48
SHARED_BYTES_PER_CYCLE = 128
CACHE_LINE = 128
CROSSWISE_COST = 4
TRIP_CYCLES = 100
BLOCK_CYCLES = 200
PIPELINE_CYCLES = 3000  # for a block with products to fill its pipeline and drain it, with no other block to hide that

SPARE_REGISTERS = 44  # for addresses, counters and temporaries
FRAGMENT_REGISTERS = 24  # operands on their way to `mma.sync`
COPY_REGISTERS = 24  # addresses for `cp.async`
LIGHT_REGISTERS = 32  # of data; with more, fewer plain blocks share a multiprocessor
DEEPEST_RING = 4


@dataclass(frozen=True)
class Estimate:
    cycles: float
    registers: int
    register_limit: int
    shared_bytes: int
    shared_limit: int
    depth: int

    @property
    def pressure(self) -> float:
        return self.registers / self.register_limit

    @property
    def excess(self) -> float:
        return max(self.pressure - 1, 0) + max(self.shared_bytes / self.shared_limit - 1, 0)


def _nested(block: Block, axes: tuple[LoopAxis, ...]) -> Iterator[tuple[Op, tuple[LoopAxis, ...]]]:
    for op in block.ops:
        yield op, axes
        for region in op.regions:
            yield from _nested(region, (*axes, *op.axes))


class Estimator:
    """Studies an array-stage grid once, so that each estimate is only arithmetic."""

    def __init__(self, grid: Op, on_tensor_cores: Sequence[Op], assumptions: Assumptions, machine: Machine) -> None:
        self.grid, self.machine = grid, machine
        self.products = products_of(grid)
        self.orientations = Orientations(grid, on_tensor_cores)
        self.uses_tensor_cores = bool(on_tensor_cores)
        self.ops = list(_nested(grid.body, ()))
        self.sizes = list(axes_of(grid))
        self.lengths = {
            a: max(assumptions.typical(a.range.stop - a.range.start), 1) for op in grid.walk() for a in op.axes
        }
        size_of = {value: axis.tile_size for axis in self.lengths for value in axis[1:] if axis.tile_size}
        self.followed = {
            axis: [size for value, size in size_of.items() if value in symbols(axis.range.stop - axis.range.start)]
            for axis in self.lengths
        }
        self.received = {op.result: loops for op, loops in producer_loads(grid.body, on_tensor_cores).items()}
        # An open grid is taken to be large, so that its tiles are not shrunk to fill the machine.
        given = [
            assumptions.peek(n) if not assumptions.for_call or isinstance(n, int) else None
            for n in (axis.range.stop for axis in grid.axes)
        ]
        self.fewest_blocks = 1 if None in given else machine.chip.workers
        self.ring_depths = cache(lambda depth: {v: ring_depth(loops, depth) for v, loops in self.received.items()})
        self.holders = {value: self.orientations.holder(value) for op, _ in self.ops for value in self._values(op)}
        self.blocks_of = {v: block for op in grid.walk() for block in op.regions for o in block.ops for v in o.results}
        self.weightless = index_functions(grid.body) | set(self.received)
        live_sets = list(self._live_sets(grid.body, frozenset()))
        self.live_sets = {live for live, _ in live_sets}
        self.live_in_loops = {live for live, block in live_sets if block is not grid.body}

    @staticmethod
    def _values(op: Op) -> list[Value]:
        return [value for value in (*op.operands, *op.results) if isinstance(value.type, Tensor)]

    def _held(self, op: Op) -> set[Value]:
        """The tiles that must be in registers until `op`. Operands of products from outside a loop are stashed."""
        inside = {value for inner in op.walk() for value in inner.results} if op.regions else set()
        held = set()
        for inner in op.walk():
            operands = inner.operands[2:] if inner.name == "dot" and inner is not op else inner.operands
            held |= {View.of(value).source for value in operands if inner.name != "arrange"}
        arguments = {value for inner in op.walk() for region in inner.regions for value in region.arguments}
        return {v for v in held - inside - arguments - self.weightless if v.rank and isinstance(v.type, Tensor)}

    def _live_sets(self, block: Block, live: frozenset[Value]) -> Iterator[tuple[frozenset[Value], Block]]:
        for op in reversed(block.ops):
            yield live, block
            held, after = self._held(op), live.difference(op.results)
            if op.name == "dot":
                yield live | (held - set(op.operands[2:])), block
            for region in op.regions:
                yield from self._live_sets(region, after | (held - set(op.operands)))
            live = after | held

    def __call__(self, warps: int, steps: Mapping[Symbol, int], plans: Sequence[Plan], depth: int | None) -> Estimate:
        return _Trial(self, warps, steps, dict(zip(self.products, plans))).estimate(depth)


class _Trial:
    def __init__(self, study: Estimator, warps: int, steps: Mapping[Symbol, int], plans: dict[Op, Plan]) -> None:
        self.study, self.steps, self.plans = study, steps, plans
        self.threads, self.warpgroups = warps * WARP, max(warps * WARP // WARPGROUP, 1)
        granules = product_granules(plans, list(plans.values()), warps)
        self.capacity: dict[Size, int] = {}
        for size in study.sizes:
            symbol = as_symbol(size)
            longest = steps[symbol] if symbol in steps and symbol else Tiling(steps).longest(size)
            granule = granules.get(size) or plain_granule(longest)
            self.capacity[size] = 1 if size == 1 else -(-longest // granule) * granule
        self.row_sizes = {dot.result.shape[-2 + plan.swapped] for dot, plan in plans.items() if plan.uses_tensor_cores}
        self.staged = {
            View.of(x).source for dot in plans for i, x in enumerate(dot.operands[:2]) if self._staged(dot, i)
        }
        self.trips = cache(lambda axes: math.prod(map(self._trips, axes)))

    def _trips(self, axis: LoopAxis) -> float:
        step = self.steps[axis.tile_size] if axis.tile_size else axis.range.step or 1
        outer = max((self.steps[size] for size in self.study.followed[axis]), default=0)
        if not outer:
            return -(-self.study.lengths[axis] // step)
        # A range that follows another tile overshoots the diagonal, and ends in mid-tile unless their sizes agree.
        return (self.study.lengths[axis] + max(step, outer) / 2) / step + (2 if outer % step else 0)

    def elements(self, value: Value) -> int:
        return math.prod(self.capacity[size] for size in value.shape)

    def bytes(self, value: Value) -> int:
        return self.elements(value) * value.dtype.itemsize

    def copies(self, value: Value) -> int:
        holder = self.study.holders.get(value)
        return self.warpgroups if holder and self.plans[holder].split == "whole" else 1

    def _staged(self, dot: Op, side: int) -> bool:
        """Whether an operand has to be written to shared memory by the consumers."""
        study, plan, operand = self.study, self.plans[dot], dot.operands[side]
        source, holder = View.of(operand).source, study.holders[operand]
        if source in study.received:
            return False
        if (
            side != plan.swapped
            or not plan.uses_tensor_cores
            or study.blocks_of.get(source) is not study.blocks_of[dot.result]
        ):
            return True
        if holder is None:
            return plan.split == "columns"
        theirs = self.plans[holder]
        upright = (theirs.swapped == plan.swapped) == study.orientations.same_way_up(operand, holder)
        return not upright or (self.warpgroups > 1 and theirs.split != ("rows" if plan.split == "rows" else "whole"))

    def registers(self, value: Value) -> float:
        words = max(value.dtype.itemsize, 2) / 4
        long_axes = [size for size in value.shape if size != 1]
        if (
            self.study.uses_tensor_cores and len(long_axes) == 1
        ):  # a statistic, repeated across the lanes of an accumulator
            return self.elements(value) / (self.threads / 4 if long_axes[0] in self.row_sizes else 4) * max(words, 1)
        if len(long_axes) == 1:
            return max(self.elements(value) / self.threads, min(self.elements(value), 4)) * words
        return max(self.elements(value) * self.copies(value) / self.threads * words, 1)

    def cycles(self, op: Op) -> float:
        if op.name == "dot":
            return self._product_cycles(op)
        if op.name in ("load", "store"):
            tile = op.result if op.name == "load" else op.operands[1]
            axis = contiguous_axis(op)
            row = (1 if axis is None else self.capacity[tile.shape[axis]]) * tile.dtype.itemsize
            waste = math.sqrt(max(CACHE_LINE / row, 1)) * (CROSSWISE_COST if self._is_crosswise(tile, axis) else 1)
            return self.bytes(tile) * waste / GLOBAL_BYTES_PER_CYCLE
        if op.name == "reduce":
            return (self.elements(op.operands[0]) + 8 * max(self.threads, self.elements(op.result))) / LANES_PER_CYCLE
        if OPS[op.name].elementwise and op.result.rank:
            cost = SPECIAL_COST if op.name in ELEMENTWISE and ELEMENTWISE[op.name].special else 1
            return cost * max(self.elements(op.result) * self.copies(op.result), self.threads) / LANES_PER_CYCLE
        return TRIP_CYCLES if op.name == "yield" else 0

    def _is_crosswise(self, tile: Value, contiguous: int | None) -> bool:
        """Whether memory runs down the columns of an accumulator, so that each access moves a single element."""
        holder = self.study.holders[tile]
        if holder is None or tile in self.study.received:
            return False
        upright = self.study.orientations.same_way_up(tile, holder) != self.plans[holder].swapped
        return contiguous != tile.rank - (1 if upright else 2)

    def _product_cycles(self, dot: Op) -> float:
        plan, (a, b) = self.plans[dot], dot.operands[:2]
        staging = sum(
            self.bytes(x) * 4 / SHARED_BYTES_PER_CYCLE + TRIP_CYCLES for x in (a, b) if self._staged_here(x, dot)
        )
        work = self.elements(dot.result) * self.capacity[a.shape[-1]]
        if not plan.uses_tensor_cores:
            return staging + work / LANES_PER_CYCLE * (1 + self.threads / self.elements(dot.result) * 8)
        columns = self.capacity[dot.result.shape[-1 - plan.swapped]] / (
            self.warpgroups if plan.split == "columns" else 1
        )
        source = View.of(dot.operands[plan.swapped]).source
        rows_read = ROWS * (source in self.staged or source in self.study.received)
        if self.study.machine.wgmma:
            busy, reads = columns / 2, (columns + rows_read) * DEPTH * 2
        else:  # half the rate, and each of four warps reads B for itself, once for all its blocks of rows
            blocks = self.elements(dot.result) * self.copies(dot.result) / (self.warpgroups * ROWS * columns)
            busy, reads = columns, (4 * columns / blocks + rows_read) * DEPTH * 2
        each = max(busy, reads / SHARED_BYTES_PER_CYCLE) + reads / SHARED_BYTES_PER_CYCLE / 8
        return staging + work * self.copies(dot.result) / (ROWS * columns * DEPTH) * each * (1 + 0.01 * plan.swapped)

    def _staged_here(self, operand: Value, dot: Op) -> bool:
        source, blocks = View.of(operand).source, self.study.blocks_of
        return source in self.staged and blocks.get(source, blocks[dot.result]) is blocks[dot.result]

    def estimate(self, depth: int | None) -> Estimate:
        study, machine = self.study, self.study.machine
        weight = cache(self.registers)
        data, in_loops = (
            max((sum(map(weight, live)) for live in sets), default=0) for sets in (study.live_sets, study.live_in_loops)
        )

        def shared_bytes(depth: int) -> int:
            rings = sum(self.bytes(value) * slots for value, slots in study.ring_depths(depth).items())
            return rings + sum(map(self.bytes, self.staged)) + 2048

        depth = depth or next((d for d in range(DEEPEST_RING, 1, -1) if shared_bytes(d) <= machine.shared_bytes), 1)
        blocks = self.trips(tuple(study.grid.axes))
        costs = [(op, self.cycles(op) * self.trips(axes)) for op, axes in study.ops]
        loading = sum(cycles for op, cycles in costs if op.name == "load" and op.result in study.received)
        cycles = math.hypot(loading, sum(cycles for _, cycles in costs) - loading)  # the producer runs alongside
        if study.uses_tensor_cores:
            limit = split_registers(self.warpgroups, producer_copies=False)[1]
            limit = limit if machine.tma else machine.registers_per_thread(self.threads)
            data += FRAGMENT_REGISTERS * (not machine.wgmma) + COPY_REGISTERS * (not machine.tma)
            stalls = (1.25 if self.warpgroups == 1 else 1) * (1.5 if depth == 1 else 1 + 0.1 / depth)
            stalls *= 1 + 0.15 * in_loops / limit  # ptxas orders instructions better with registers to spare
            cycles = (cycles * stalls + PIPELINE_CYCLES) * max(blocks, study.fewest_blocks)
        else:
            limit = machine.registers_per_thread(self.threads)
            light = LIGHT_REGISTERS * (3 if self.plans else 1)
            looping = any(axes for _, axes in study.ops)
            resident = machine.chip.workers * machine.most_threads / self.threads if looping else 1
            crowding = max(data / light, 1) * (1 + shared_bytes(1) / machine.shared_bytes)
            cycles = (cycles + BLOCK_CYCLES * self.threads / WARPGROUP) * crowding * max(blocks, resident)
        return Estimate(
            cycles, math.ceil(data) + SPARE_REGISTERS, limit, shared_bytes(depth), machine.shared_bytes, depth
        )
