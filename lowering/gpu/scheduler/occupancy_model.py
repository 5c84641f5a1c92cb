"""The time of a grid without MMAs. A block's waits are hidden by the SM's other blocks, and by pipelined loads.

Such a grid is as slow as its busiest unit, or as its blocks' own latency over the number that run at once, which is
Little's law: few blocks, small tiles and many barriers all leave too few bytes in flight to keep DRAM busy.
"""

from __future__ import annotations

import math
from collections import defaultdict

from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import Level
from tkdsl.lowering.gpu.scheduler.op_costs import CACHE_LINE, Work, across_threads, preparation, work_of
from tkdsl.lowering.gpu.scheduler.timeline import Run, overlapped
from tkdsl.lowering.gpu.streaming.load_pipelining import pipelined_iterations
from tkdsl.lowering.gpu.targets import Machine

WARPS_TO_SATURATE = 8  # an SM's units: two for each scheduler, since a lone warp stalls on its own results
DEPENDENT_CYCLES = 4  # from an instruction to the next that needs its result
LOOP_INSTRUCTIONS = 12  # a thread's counter, addresses and bounds in each iteration
L2_LATENCY = 0.45  # of DRAM's


def plain_run(footprint: Footprint, machine: Machine, resident: int, dram_bytes: float, depth: int) -> Run:
    busy = _block_work(footprint, machine, depth)
    # An iteration waits for its slowest load, so one line from DRAM is enough to delay it.
    loads = busy.pop("loads")
    missing = min(dram_bytes / max(loads * footprint.iterations * CACHE_LINE, 1), 1)
    waiting = busy.pop("latency") + loads * machine.load_latency * (missing + L2_LATENCY * (1 - missing))
    computing = max(busy["alu"], busy["special"], busy["shared"]) * max(WARPS_TO_SATURATE * WARP / footprint.threads, 1)
    is_buffered = depth > 1 and footprint.analysis.buffered  # Then a block's copies overlap its own matmuls.
    alone = waiting + (max(busy["l2"], computing) if is_buffered else busy["l2"] + computing)
    busiest = max(busy.values())
    blocks = math.ceil(footprint.iterations / machine.multiprocessors)  # on the SM that has most
    waves = math.ceil(blocks / resident)
    # The first blocks all wait together, and the last ones finish alone.
    ramp = min(waiting, machine.load_latency)
    cycles = ramp + overlapped(blocks * busiest, waves * alone - ramp, shared=waves * busiest)
    return Run(cycles, blocks / resident, {unit: each * resident for unit, each in busy.items()}, ramp)


def _prefetch(work: Work, trips: float, depth: int, machine: Machine) -> None:
    """ptxas issues an unrolled loop's loads together, about halfway through it. It loads the last tiles twice."""
    if pipelined := pipelined_iterations(trips, depth):
        lead = depth / 2 * (max(work["alu"], work["special"]) + work["latency"] / depth) / machine.boost
        exposed = max(1 - lead / machine.load_latency, 0) / depth
        work["loads"] *= 1 - pipelined / trips * (1 - exposed)
        work["latency"] *= 1 - pipelined / trips * (1 - 1 / depth)  # The unrolled copies interleave.
        work["l2"] *= 1 + depth / trips


def _buffer(work: Work, trips: float, depth: int, operands: int, machine: Machine) -> None:
    """`cp.async` starts its copies whole iterations ahead, and one barrier then serves all of a matmul's operands."""
    lead = (depth - 1) * work["alu"] / machine.boost
    work["loads"] *= 1 - max(trips - 1, 0) / max(trips, 1) * min(lead / machine.load_latency, 1)
    work["latency"] = max(work["latency"] - (2 * operands - 1) * machine.barrier_cycles, 0)


def _iteration_work(level: Level, footprint: Footprint, machine: Machine) -> Work:
    ops = [op for phase in level.phases[False] for op in phase.ops]
    work = work_of(ops, footprint, machine)
    for dot in level.matmuls:
        for unit, cycles in preparation(dot, footprint, machine).items():
            work[unit] += cycles
    work["alu"] += LOOP_INSTRUCTIONS * footprint.threads / machine.lanes
    work["latency"] += DEPENDENT_CYCLES * len(ops)
    work["loads"] = level.dependent_loads
    return work


def _block_work(footprint: Footprint, machine: Machine, depth: int) -> Work:
    """What one block asks of its SM. Under "loads" is how many times it waits for global memory."""
    total: Work = defaultdict(float)
    for level in footprint.analysis.levels:
        if (iteration := footprint.work.get(key := (id(level), machine))) is None:
            iteration = footprint.work[key] = _iteration_work(level, footprint, machine)
        work = defaultdict(float, iteration)
        if depth > 1 and level.loops and level.loops[-1] in footprint.analysis.prefetchable:
            trips, buffered = footprint.trip_count(level.loops[-1]), footprint.analysis.buffered
            if operands := sum(op in buffered for op in level.accesses):
                _buffer(work, trips, depth, operands, machine)
            else:
                _prefetch(work, trips, depth, machine)
        repeats = footprint.repeats(level)
        for unit, each in work.items():
            total[unit] += each * repeats
    for op in footprint.analysis.private:  # The threads merge once, after the loop.
        across_threads(total, op, footprint, machine)
    for unit in ("alu", "special", "shared", "latency"):  # Memory keeps its own time, whatever the SM's clock.
        total[unit] /= machine.boost
    total["blocks"] = machine.block_cycles * footprint.threads / WARPGROUP / machine.boost
    return total
