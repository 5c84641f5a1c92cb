"""The time of a grid whose MMAs an issuer starts: the consumers wait only for what they read.

They move in lockstep, unless their warpgroups take turns.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tkdsl.ir.core import Op
from tkdsl.lowering.gpu.encodings.costs import is_scaled, multiplied_bytes
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import Level
from tkdsl.lowering.gpu.scheduler.op_costs import Work, phase_work, work_of
from tkdsl.lowering.gpu.scheduler.softmax_costs import RESCALING_SHARE, move_to_polynomials
from tkdsl.lowering.gpu.scheduler.tensor_memory_model import TensorMemoryUse
from tkdsl.lowering.gpu.scheduler.timeline import Load, Step, Timeline
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Schedule

UNSTAGED_STORES = 2  # Without TMA, a warp's stores fill only half of each sector.


def issuer_timeline(
    level: Level, loads: Sequence[Load], footprint: Footprint, schedule: Schedule, machine: Machine
) -> Timeline:
    use, phases, steps = footprint.tensor_memory, level.phases[False], []
    assert use is not None
    ahead = use.facts.running_ahead(level, bool(schedule.stagger))
    finished = {i for i, phase in enumerate(phases) if phase.is_mma and phase.ops[0] in ahead}  # an iteration earlier
    for i, phase in enumerate(phases):
        work = phase_work(phases, i, footprint, machine)
        move_to_polynomials(work, phase.ops, footprint, schedule, machine)
        _lighten_rescaling(work, phase.ops, use, footprint, schedule, machine)
        is_issued = phase.is_mma and phase.ops[0] in use.facts.plans
        if is_issued:
            if schedule.pairs:
                work["shared"] -= _reading_b(phase.ops[0], use, footprint, machine) / 2
            work["latency"] += 2 * machine.handover_cycles
        else:  # One warpgroup's arithmetic hides another's waits for tensor memory.
            following = [op for later in phases[i + 1 : i + 2] if later.is_mma for op in later.ops]
            work["latency"] += _moving([*phase.ops, *following], use, footprint, machine) / footprint.warpgroups
        if not (schedule.staging or level.loops):
            work["l2"] *= UNSTAGED_STORES
        if i == 0 and not use.facts.is_unattended(level):
            work["alu"] += machine.iteration_instructions * footprint.warpgroups
        latency = work.pop("latency", 0) + (machine.mma_latency if phase.is_mma else 0)
        after = [x for x in phase.after if x not in finished]
        busy = {unit: cycles / use.turns for unit, cycles in work.items() if cycles}
        steps.append(Step(phase.label, busy, latency, is_issued, after, phase.reads))
    return Timeline(steps, loads, use.turns, drains=not level.loops or level.loops[-1] in use.facts.draining)


def _lighten_rescaling(
    work: Work, ops: Sequence[Op], use: TensorMemoryUse, footprint: Footprint, schedule: Schedule, machine: Machine
) -> None:
    """With slack it is rare. Warps of its own keep the consumers from waiting for it, but run a loop themselves."""
    for op in (op for op in use.facts.lazy_rescalings if op in ops):
        skipped = 1 - RESCALING_SHARE if schedule.slack else 0
        moving = 2 * footprint.bytes(op.result) / machine.tensor_memory_rate / footprint.warpgroups
        work["alu"] -= skipped * work_of([op], footprint, machine)["alu"]
        work["latency"] -= moving * (1 if schedule.rescaling_warps else skipped)
        if schedule.rescaling_warps:
            work["alu"] += machine.iteration_instructions * footprint.warpgroups


def _reading_b(dot: Op, use: TensorMemoryUse, footprint: Footprint, machine: Machine) -> float:
    b = dot.operands[1 - footprint.plans[dot].swapped]
    size = footprint.elements(b) * multiplied_bytes(dot) if is_scaled(dot) else footprint.bytes(b)
    return use.blocks(dot) * size / machine.shared_rate


def _moving(ops: Sequence[Op], use: TensorMemoryUse, footprint: Footprint, machine: Machine) -> float:
    """The cycles for which these ops move tiles between registers and tensor memory."""
    moved = [x for op in ops for x in use.facts.moved.get(op, ())]
    moved += (x for op in ops for x in op.results if x in use.operands)
    return sum(footprint.elements(x) * x.dtype.itemsize / machine.tensor_memory_rate for x in moved)


def least_iteration(
    level: Level, timeline: Timeline, footprint: Footprint, schedule: Schedule, machine: Machine
) -> float:
    """The issuer's own loop takes time, and its ring buffers may be deeper than `Timeline` plays."""
    waiting = machine.load_latency + timeline.period if level.loads and level.is_innermost else 0
    return max(waiting / (schedule.depth or 1), machine.barrier_cycles, *_shared_slot_cycles(level, footprint, machine))


def _shared_slot_cycles(level: Level, footprint: Footprint, machine: Machine) -> Iterator[float]:
    """For each warpgroup in turn, such a slot is filled, handed over, read and handed back."""
    use = footprint.tensor_memory
    if not use or use.turns == 1:
        return
    for accumulator in use.facts.placement.transient:
        if dots := [dot for dot in level.matmuls if use.facts.placement.accumulators.of[dot.result] is accumulator]:
            filling, reading = work_of(dots, footprint, machine)["tensor"], footprint.bytes(dots[-1].result)
            handovers = use.turns * (2 * machine.handover_cycles + machine.mma_latency)
            yield filling + reading / machine.tensor_memory_rate + handovers


def hidden_cycles(costs: Iterable[tuple[Level, float]], footprint: Footprint, tiles: float, machine: Machine) -> float:
    """With two slots, the consumers read one sum while the issuer makes the next. Nothing hides a block's last.

    `costs` has each level's cycles in one of the block's `tiles`, and the result is for one as well.
    """
    use, issuing, reading, sums = footprint.tensor_memory, 0.0, 0.0, 0.0
    if not (use and use.is_double_buffered):
        return 0
    for level, cycles in costs:
        if not use.facts.is_unattended(level):
            reading += cycles
            continue
        issuing += cycles
        runs = footprint.repeats(level) / max(footprint.trip_count(level.loops[-1]), 1)
        sums += runs if level.loops[-1] in use.facts.read_afterwards else 1
    return min(issuing, reading) * (1 - machine.imperfect_overlap) * (1 - 1 / max(sums * tiles, 1))
