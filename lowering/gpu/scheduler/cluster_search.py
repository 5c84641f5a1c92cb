"""Ranks a grid's schedules together with those that split its loops across a cluster, or hold its rows on chip.

Both change the program, so each way is searched as the grid that it would become.
"""

from __future__ import annotations

from dataclasses import replace

from tkdsl.errors import ArgumentError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op
from tkdsl.ir.sizes import bounds
from tkdsl.lowering.gpu.cluster_reduction import SHORTEST_PIECE, carried_row, split_across_clusters, suits_a_cluster
from tkdsl.lowering.gpu.memory.held_rows import held_bytes, hold_rows
from tkdsl.lowering.gpu.scheduler.cost_model import estimate
from tkdsl.lowering.gpu.scheduler.options import CLUSTERS, Refused
from tkdsl.lowering.gpu.scheduler.search import Candidate, rank_schedules
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Schedule, decide

BLOCKS_ON_AN_SM = 6  # Shorter chunks than leave room for so many blocks gain no occupancy.


def rank_with_clusters(
    outlined: Function, pin: Schedule, assumptions: Assumptions, machine: Machine
) -> list[Candidate]:
    (grid,) = outlined.grids()
    _check(grid, pin, machine)
    is_pinned = pin.hold or (pin.merge == "cluster" and pin.split != 1)
    is_pinned = is_pinned or (_must_cut_rows(grid, machine) and pin.split is None and pin.merge != "memory")
    ranked = [] if is_pinned else rank_schedules(grid, pin, assumptions, machine)
    if not (ways := _ways(grid, pin, machine, bool(ranked) and _has_few_tiles(ranked[0], machine))):
        return ranked
    for way in ways:
        (changed,) = hold_rows(split_across_clusters(outlined, way), way).grids()
        rest = replace(way, split=1, merge=None, hold=None, queue=False if way.merge else way.queue)
        for found in rank_schedules(changed, rest, assumptions, machine):
            schedule = decide(found.schedule, split=way.split, merge=way.merge, hold=way.hold)
            leaves_sms_over = way.merge and found.estimate.resident == 1
            priced = estimate(found.footprint, schedule, machine) if leaves_sms_over else found.estimate
            ranked.append(Candidate(schedule, priced, found.footprint))
    return sorted(ranked, key=lambda candidate: (candidate.estimate.excess, candidate.estimate.cost))


def _check(grid: Op, pin: Schedule, machine: Machine) -> None:
    if pin.stream_k and (pin.hold or pin.merge == "cluster"):
        raise Refused.because("its shares merge in memory, and hold no rows", "stream_k", pin, grid)
    if pin.hold and not _can_hold(grid):
        raise Refused.because("no two loops without matmuls load the same rows, of a known length", "hold", pin, grid)
    if pin.merge == "cluster" and pin.split != 1 and not (machine.tma and suits_a_cluster(grid)):
        needs = "that takes a loop that can run in parts, no matmul, and no array that is both read and written"
        reason = needs if machine.tma else f"{machine.arch} has none"
        raise Refused.because(reason, "merge", pin, grid)
    if (pin.hold or pin.merge == "cluster") and not _sizes(grid, pin, machine):
        message = f"the schedule cannot set `split` to {pin.split} for this grid: a cluster has 2, 4 or 8 blocks"
        hint = 'give one of those with `merge="cluster"`, and make `blocks` a multiple of it'
        raise ArgumentError(message, grid.location, hint)


def _must_cut_rows(grid: Op, machine: Machine) -> bool:
    return machine.tma and bounds(carried_row(grid) or 0)[1] > machine.chip.longest_row


def _can_hold(grid: Op) -> bool:
    return "longest" in grid.attributes and not any(op.name == "dot" for op in grid.walk())


def _sizes(grid: Op, pin: Schedule, machine: Machine) -> list[int]:
    """The numbers of blocks that may share a row."""
    sizes = CLUSTERS if machine.tma and pin.merge != "memory" and suits_a_cluster(grid) else (1,)
    return [n for n in sizes if pin.split in (None, n) and (pin.blocks or 0) % n == 0]


def _has_few_tiles(best: Candidate, machine: Machine) -> bool:
    """Whether only a split could fill the machine. A cluster needs no memset for that, and splits every loop."""
    return best.footprint.chunk_count > 1 and best.footprint.tiles_in_clusters(1) < machine.multiprocessors


def _ways(grid: Op, pin: Schedule, machine: Machine, has_few_tiles: bool) -> list[Schedule]:
    def way(parts: int, hold: bool) -> Schedule:
        return replace(pin, split=parts, merge="cluster" if parts > 1 else None, hold=hold)

    if (row := carried_row(grid)) is not None and not (pin.stream_k or pin.hold):
        sizes = [n for n in _sizes(grid, pin, machine) if n > 1]
        wanted = [n for n in sizes if bounds(row)[1] // n >= 2 * SHORTEST_PIECE][-1:]
        return [way(parts, False) for parts in wanted or (sizes[:1] if pin.merge == "cluster" else ())]
    if pin.stream_k or not (has_few_tiles or pin.merge == "cluster" or _can_hold(grid)):
        return []
    sizes = _sizes(grid, pin, machine)
    if has_few_tiles:
        sizes = sizes[-1:]
    elif pin.merge == "cluster" and pin.split is None:
        sizes = sizes[1:] or sizes
    if _can_hold(grid) and pin.hold is not False:
        roomy = (n for n in sizes if held_bytes(grid, n) * BLOCKS_ON_AN_SM <= machine.shared_bytes)
        for parts in [*roomy][:1] or sizes[-1:]:
            if pin.hold or held_bytes(grid, parts) < machine.shared_bytes:
                return [way(parts, True)]
    return [way(parts, False) for parts in sizes if parts > 1 and (has_few_tiles or pin.merge == "cluster")]
