"""How many cycles each op of a grid keeps each unit of a multiprocessor busy, for a whole block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from tkdsl.ir.core import Op, Value
from tkdsl.ir.elementwise import ELEMENTWISE
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.coalescing import contiguous_axis
from tkdsl.lowering.gpu.exponents import is_logistic
from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.gpu.products import DEPTH_BYTES, ROWS, instruction_depth
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.footprint import Footprint

Work = defaultdict[str, float]  # cycles, by unit; under "latency", those spent only waiting

CACHE_LINE = 128
ONE_SPECIAL = ("exp", "exp2", "log", "log2", "rsqrt")  # other special functions also take some ordinary instructions
SPECIAL_INSTRUCTIONS = 8
SHUFFLE_INSTRUCTIONS = 8  # to finish one reduced element
CROSSWISE_COST = 4  # of accessing memory down an accumulator's columns, one element at a time
TRANSPOSING_COST = 3  # bank conflicts, on the way through registers
BARRIER_CYCLES = 100


def work_of(ops: Iterable[Op], tiles: Footprint, machine: Machine) -> Work:
    work: Work = defaultdict(float)
    for op in ops:
        if op.name in ("load", "store", "gather", "scatter"):
            _access(work, op, tiles, machine)
        elif op.name == "dot":
            _product(work, op, tiles, machine)
        elif op.name != "arrange" and (op.results[0].rank or op.name == "reduce"):
            _arithmetic(work, op, tiles, machine)
    return work


def _arithmetic(work: Work, op: Op, tiles: Footprint, machine: Machine) -> None:
    result = op.results[0]
    elements: float = max(tiles.elements(result) * tiles.copies(result), tiles.threads)
    if op.name == "reduce":
        source = op.operands[0]
        elements = tiles.elements(source) * tiles.copies(source) + SHUFFLE_INSTRUCTIONS * elements
        if tiles.crosses_warps(op):
            work["latency"] += BARRIER_CYCLES
    elif op.name == "scan":
        in_one_thread = elements / tiles.capacity[result.shape[op["axis"]]] >= 2 * tiles.threads
        elements *= (len(op["combine"].steps) + 1) * (1 if in_one_thread else 6)
    elif op.name == "take":
        work["shared"] += elements / WARP
    elif op.name in ELEMENTWISE and ELEMENTWISE[op.name].special and op not in tiles.profile.folded:
        work["special"] += elements / machine.special_lanes
        elements *= 1 if op.name in ONE_SPECIAL or is_logistic(op) else SPECIAL_INSTRUCTIONS
    elif op in tiles.profile.folded or not OPS[op.name].elementwise:
        elements /= 8
    elif op.name == "cast" and result.dtype.is_narrow_float:
        elements /= 2  # a pair at a time
    work["alu"] += elements / machine.lanes


def _access(work: Work, op: Op, tiles: Footprint, machine: Machine) -> None:
    tile, axis = op.result if op.results else op.operands[1], contiguous_axis(op)
    row_bytes = (1 if axis is None else tiles.capacity[tile.shape[axis]]) * tiles.stored_size(tile)
    waste = math.sqrt(max(CACHE_LINE / row_bytes, 1))  # neighbouring tiles use some of the rest of a line
    if tile not in tiles.profile.received:
        holder = tiles.profile.holders[tile]
        waste *= CROSSWISE_COST if holder and axis != tile.rank - 1 - tiles.is_swapped(tile, holder) else 1
        if op.results and sum(size != 1 for size in tile.shape) > 1:  # a vector is loaded early
            work["latency"] = max(work["latency"], machine.load_latency)
    work["l2"] += tiles.bytes(tile) * waste / machine.l2_rate


def preparation(dot: Op, tiles: Footprint, machine: Machine) -> Work:
    """Moving operands to where the product wants them. Those from outside its loop are moved once, and cost nothing."""
    work: Work = defaultdict(float)
    homes = tiles.profile.homes
    for side, source in enumerate(View.of(operand).source for operand in dot.operands[:2]):
        turned = (dot, side) in tiles.turned
        if (turned or source in tiles.stashed) and homes.get(source) is homes[dot.result]:
            passes = (TRANSPOSING_COST if turned else 1) * (2 if source in tiles.stashed else 1)
            work["shared"] += passes * tiles.bytes(dot.operands[side]) / machine.shared_rate
            work["alu"] += tiles.elements(dot.operands[side]) / machine.lanes
            work["latency"] += 2 * BARRIER_CYCLES * (source in tiles.stashed)
    return work


def _product(work: Work, dot: Op, tiles: Footprint, machine: Machine) -> None:
    plan, elements = tiles.plans[dot], tiles.elements(dot.result) * tiles.copies(dot.result)
    dtype, depth = dot.operands[0].dtype, tiles.capacity[dot.operands[0].shape[-1]]
    if not plan.uses_tensor_cores:  # each step also costs every thread some loads
        work["alu"] += (elements + 8 * tiles.threads) * depth / machine.lanes
        return
    columns = tiles.capacity[dot.result.shape[-1 - plan.swapped]] / (tiles.warpgroups if plan.split == "columns" else 1)
    blocks, steps = elements / (ROWS * columns), depth / instruction_depth(dtype)
    rows_read = ROWS * blocks * _is_in_shared(View.of(dot.operands[plan.swapped]).source, tiles, (dot, plan.swapped))
    # Without wgmma each warp reads B for itself, once for all its blocks of rows.
    columns_read = columns * (blocks if machine.wgmma else tiles.warpgroups * WARPGROUP // WARP)
    work["tensor"] += elements * depth * dtype.itemsize / machine.tensor_flops * (1.01 if plan.swapped else 1)
    work["shared"] += (rows_read + columns_read) * steps * DEPTH_BYTES / machine.shared_rate


def _is_in_shared(source: Value, tiles: Footprint, operand: tuple[Op, int]) -> bool:
    return source in tiles.stashed or (source in tiles.profile.received and operand not in tiles.turned)
