"""What it costs to add a tile to memory in each iteration, by TMA or by atomics, and in turn with other blocks."""

from __future__ import annotations

from tkdsl.ir.core import Op
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.timeline import ITERATIONS, Load
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Schedule

ROUND_TRIP = 0.45  # to L2, as a share of DRAM's latency
ROUND_TRIPS_IN_A_TURN = 3  # to see the predecessor's count, for the adds to land, and to publish a count


def _is_by_tma(add: Op, footprint: Footprint, machine: Machine) -> bool:
    return machine.tma and add in footprint.analysis.tma_adds


def add_work(add: Op, footprint: Footprint, machine: Machine) -> dict[str, float]:
    """The consumers' cycles, by unit. Where a thread has pairs of neighbours, their stores' banks conflict two ways."""
    tile, holder = add.operands[1], footprint.analysis.holders[add.operands[1]]
    in_pairs = not holder or contiguous_axis(add) == tile.rank - 1 - footprint.is_swapped(tile, holder)
    each = footprint.elements(tile) / machine.lanes
    if _is_by_tma(add, footprint, machine):
        passes = 2 if in_pairs else 1
        return {"alu": each / passes, "shared": passes * footprint.bytes(tile) / machine.shared_rate}
    vector = 2 if in_pairs and machine.tma else 1
    moving = footprint.moved_bytes(add, fullest=True) / machine.l2_rate * (2 if in_pairs and vector == 1 else 1)
    waiting = 2 * ROUND_TRIP * machine.load_latency + machine.barrier_cycles
    return {"alu": 2 * each / vector, "l2": moving, "latency": waiting}


def tma_adds(ops: list[Op], footprint: Footprint, machine: Machine) -> list[Load]:
    """Like a producer's loads, these take their share of L2 and of shared memory beside the consumers."""
    sizes = (footprint.bytes(op.operands[1]) for op in ops if _is_by_tma(op, footprint, machine))
    return [Load("add", size / machine.l2_rate, size / machine.shared_rate, 0, ITERATIONS) for size in sizes]


def turn_cycles(footprint: Footprint, schedule: Schedule, machine: Machine) -> float:
    """From one block's count to the next one's. No iteration is quicker than this."""
    if not schedule.deterministic:
        return 0
    nbytes = sum(footprint.bytes(add.operands[1]) for add in footprint.analysis.adds)
    waiting = ROUND_TRIPS_IN_A_TURN * ROUND_TRIP * machine.load_latency
    return nbytes / machine.l2_rate + waiting


def lag_cycles(footprint: Footprint, schedule: Schedule, machine: Machine) -> float:
    """How far the last of the blocks that start together falls behind the first. They then stay that far apart."""
    if not schedule.deterministic:
        return 0
    tiles = footprint.trip_count(footprint.analysis.axes[footprint.analysis.grid["adds_along"]])
    return (min(tiles, machine.multiprocessors) - 1) * turn_cycles(footprint, schedule, machine)
