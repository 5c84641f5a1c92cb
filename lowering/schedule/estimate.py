"""A rough time for one schedule of one grid. It ranks schedules; it does not predict what a GPU will measure."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tkdsl.ir.core import LoopAxis, Op
from tkdsl.ir.elementwise import ELEMENTWISE
from tkdsl.ir.layouts import WARPGROUP
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.coalescing import contiguous_axis
from tkdsl.lowering.gpu.machine import Machine, split_registers
from tkdsl.lowering.gpu.products import ROWS
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.footprint import Footprint

# For one multiprocessor.
LANES_PER_CYCLE = 128
GLOBAL_BYTES_PER_CYCLE = 48
SHARED_BYTES_PER_CYCLE = 128
CACHE_LINE = 128
SPECIAL_COST = 8  # of an exponential or a division, in additions
SHUFFLE_COST = 8  # of finishing one reduced element, likewise
CROSSWISE_COST = 4  # of accessing memory down an accumulator's columns, one element at a time
TRIP_CYCLES = 100
BLOCK_CYCLES = 200
PIPELINE_CYCLES = 3000  # to fill a block's rings and drain them, with no other block to hide that

DEPTH = 16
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
        """How far it is over the limits, as a fraction of them."""
        return max(self.pressure - 1, 0) + max(self.shared_bytes / self.shared_limit - 1, 0)


def estimate(tiles: Footprint, machine: Machine, depth: int | None) -> Estimate:
    """If `depth` is open, the rings are as deep as shared memory allows."""
    profile = tiles.profile
    depth = depth or next((n for n in range(DEEPEST_RING, 1, -1) if tiles.shared_bytes(n) <= machine.shared_bytes), 1)
    registers, limit = tiles.peak_registers(profile.live_sets), machine.registers_per_thread(tiles.threads)
    blocks, cycles = math.prod(_trips(tiles, axis) for axis in profile.grid.axes), _block_cycles(tiles, machine)
    if profile.uses_tensor_cores:
        registers += FRAGMENT_REGISTERS * (not machine.wgmma) + COPY_REGISTERS * (not machine.tma)
        limit = split_registers(tiles.warpgroups, producer_copies=False)[1] if machine.tma else limit
        cycles *= 1.25 if tiles.warpgroups == 1 else 1  # no other warpgroup fills its gaps
        cycles *= 1.5 if depth == 1 else 1 + 0.1 / depth
        cycles *= 1 + 0.15 * tiles.peak_registers(profile.live_in_loops) / limit  # ptxas has less freedom
        cycles += PIPELINE_CYCLES
        places = machine.chip.workers if profile.has_known_extent else 1  # an open grid is taken to be large
    else:
        cycles += BLOCK_CYCLES * tiles.threads / WARPGROUP
        cycles *= max(registers / (LIGHT_REGISTERS * (3 if profile.products else 1)), 1)
        cycles *= 1 + tiles.shared_bytes(depth) / machine.shared_bytes
        looping = any(loops for _, loops in profile.ops)
        places = machine.chip.workers * machine.most_threads // tiles.threads if looping else 1
    needed = math.ceil(registers) + SPARE_REGISTERS
    return Estimate(cycles * max(blocks, places), needed, limit, tiles.shared_bytes(depth), machine.shared_bytes, depth)


def _trips(tiles: Footprint, axis: LoopAxis) -> float:
    step = tiles.steps[axis.tile_size] if axis.tile_size else axis.range.step or 1
    length = tiles.profile.lengths[axis]
    outer = max((tiles.steps[size] for size in tiles.profile.followed[axis]), default=0)
    if not outer:
        return math.ceil(length / step)
    # A range that follows another tile overshoots the diagonal, and ends in mid-tile unless their sizes agree.
    return (length + max(step, outer) / 2) / step + (2 if outer % step else 0)


def _block_cycles(tiles: Footprint, machine: Machine) -> float:
    trips = {axis: _trips(tiles, axis) for axis in tiles.profile.lengths}
    loading = computing = 0.0
    for op, loops in tiles.profile.ops:
        cycles = _op_cycles(tiles, op, machine) * math.prod(trips[axis] for axis in loops)
        if op.name == "load" and op.result in tiles.profile.received:
            loading += cycles
        else:
            computing += cycles
    return math.hypot(loading, computing)  # they overlap, though not perfectly


def _op_cycles(tiles: Footprint, op: Op, machine: Machine) -> float:
    if op.name == "dot":
        return _stashing_cycles(tiles, op) + _product_cycles(tiles, op, machine)
    if op.name in ("load", "store", "gather", "scatter"):
        return _access_cycles(tiles, op)
    if op.name == "reduce":
        finishing = SHUFFLE_COST * max(tiles.threads, tiles.elements(op.result))
        return (tiles.elements(op.operands[0]) + finishing) / LANES_PER_CYCLE
    if OPS[op.name].elementwise and op.result.rank:
        cost = SPECIAL_COST if op.name in ELEMENTWISE and ELEMENTWISE[op.name].special else 1
        return cost * max(tiles.elements(op.result) * tiles.copies(op.result), tiles.threads) / LANES_PER_CYCLE
    return TRIP_CYCLES if op.name == "yield" else 0


def _access_cycles(tiles: Footprint, op: Op) -> float:
    tile, axis = op.result if op.results else op.operands[1], contiguous_axis(op)
    row_bytes = (1 if axis is None else tiles.capacity[tile.shape[axis]]) * tile.dtype.itemsize
    waste = math.sqrt(max(CACHE_LINE / row_bytes, 1))  # neighbouring tiles use some of the rest of a line
    holder = None if tile in tiles.profile.received else tiles.profile.holders[tile]
    if holder and axis != tile.rank - 1 - tiles.is_swapped(tile, holder):
        waste *= CROSSWISE_COST
    return tiles.bytes(tile) * waste / GLOBAL_BYTES_PER_CYCLE


def _stashing_cycles(tiles: Footprint, dot: Op) -> float:
    """Operands from outside the product's loop are stashed only once, and so count for nothing."""
    homes, here = tiles.profile.homes, tiles.profile.homes[dot.result]
    sources = (View.of(operand).source for operand in dot.operands[:2])
    stashed = (source for source in sources if source in tiles.stashed and homes.get(source) is here)
    return sum(4 * tiles.bytes(source) / SHARED_BYTES_PER_CYCLE + TRIP_CYCLES for source in stashed)


def _product_cycles(tiles: Footprint, dot: Op, machine: Machine) -> float:
    plan, elements = tiles.plans[dot], tiles.elements(dot.result) * tiles.copies(dot.result)
    depth = tiles.capacity[dot.operands[0].shape[-1]]
    if not plan.uses_tensor_cores:  # each step also costs every thread some loads
        return (elements + 8 * tiles.threads) * depth / LANES_PER_CYCLE
    parts = tiles.warpgroups if plan.split == "columns" else 1
    columns = tiles.capacity[dot.result.shape[-1 - plan.swapped]] / parts
    row_blocks = elements / (tiles.warpgroups * ROWS * columns)
    a = View.of(dot.operands[plan.swapped]).source
    rows_read = ROWS if a in tiles.stashed or a in tiles.profile.received else 0
    # Without wgmma the rate is half, and each of four warps reads B for itself, once for all its blocks of rows.
    busy, columns_read = (columns / 2, columns) if machine.wgmma else (columns, 4 * columns / row_blocks)
    reading = (rows_read + columns_read) * DEPTH * 2 / SHARED_BYTES_PER_CYCLE
    tie_break = 1.01 if plan.swapped else 1
    return tiles.warpgroups * row_blocks * depth / DEPTH * (max(busy, reading) + reading / 8) * tie_break
