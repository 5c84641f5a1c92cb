"""Predicts the time that one schedule of one grid takes. No GPU has checked the predictions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from operator import itemgetter
from typing import NamedTuple

from tkdsl.ir.layouts import TENSOR_COLUMNS, WARPGROUP
from tkdsl.lowering.gpu.encodings.costs import sparse_side
from tkdsl.lowering.gpu.mma.instructions import WGMMA, instruction_of
from tkdsl.lowering.gpu.ordered_adds import adds_backwards
from tkdsl.lowering.gpu.scheduler.add_costs import lag_cycles, tma_adds, turn_cycles
from tkdsl.lowering.gpu.scheduler.dram_traffic import dram_bytes
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import Level
from tkdsl.lowering.gpu.scheduler.occupancy_model import plain_run
from tkdsl.lowering.gpu.scheduler.op_costs import phase_work, preparation, work_of
from tkdsl.lowering.gpu.scheduler.softmax_costs import move_to_polynomials, skips_rescaling
from tkdsl.lowering.gpu.scheduler.splitting import merge_seconds, streamed_share
from tkdsl.lowering.gpu.scheduler.tensor_memory_costs import hidden_cycles, issuer_timeline, least_iteration
from tkdsl.lowering.gpu.scheduler.timeline import ONE_WARP_RATE, Load, Run, Step, Timeline, overlapped
from tkdsl.lowering.gpu.streaming.load_pipelining import DEEPEST
from tkdsl.lowering.gpu.targets import ROOMY_PRODUCER, Machine, producer_registers
from tkdsl.lowering.schedule import Schedule

UNEVEN_SHARES = 0.2  # of the time, when persistent blocks cannot know how long their iterations are
TIGHT_REGISTERS = 0.01  # of the time, when ptxas has none to spare
LIGHT_REGISTERS = 32  # Without MMAs, ptxas has none to spare beyond those that allow full occupancy.
STREAM_K_REGISTERS = 28  # for its shares and their merge; fitted to where ptxas spills a software-pipelined loop


class Estimate(NamedTuple):
    seconds: float
    bound: str  # the busiest unit, or "latency" if none is busy half the time
    registers: int
    register_limit: int
    producer_pressure: float
    shared_bytes: int
    shared_limit: int
    tensor_columns: int
    largest_tile: int  # elements
    flops: float
    dram_bytes: float
    global_bytes: float  # loaded and stored by the blocks, whether or not L2 has them
    waves: float
    resident: int  # blocks on an SM
    utilisation: dict[str, float]
    main_loop: Timeline
    memset_seconds: float  # before the launch, to clear its counters

    @property
    def cost(self) -> float:
        """What the search minimises."""
        return self.seconds + self.memset_seconds

    @property
    def pressure(self) -> float:
        return max(self.registers / self.register_limit, self.producer_pressure)

    @property
    def excess(self) -> float:
        """How far it is over the limits, as a fraction of them."""
        shares = self.pressure, self.shared_bytes / self.shared_limit, self.tensor_columns / TENSOR_COLUMNS
        return sum(share - 1 for share in shares if share > 1)


def _registers(footprint: Footprint, schedule: Schedule, machine: Machine) -> tuple[int, int]:
    """Those that a thread needs, and those that it has."""
    needed = footprint.registers(bool(schedule.stagger), machine)
    if footprint.tensor_memory and (schedule.split or 1) > 1:
        needed = max(needed, footprint.merging_registers())
    elif schedule.stream_k and schedule.stagger:
        needed += STREAM_K_REGISTERS
    needed += footprint.prefetching_registers(min(schedule.depth or 1, DEEPEST))
    return needed, schedule.registers or machine.registers_per_thread(footprint.threads)


def is_over_a_limit(footprint: Footprint, schedule: Schedule, machine: Machine) -> bool:
    """Far quicker than an estimate, whose `excess` it implies."""
    needed, limit = _registers(footprint, schedule, machine)
    is_crowded = needed > limit or footprint.tensor_columns > TENSOR_COLUMNS
    return is_crowded or footprint.shared_bytes(schedule) > machine.shared_bytes


def estimate(footprint: Footprint, schedule: Schedule, machine: Machine) -> Estimate:
    (registers, limit), shared = _registers(footprint, schedule, machine), footprint.shared_bytes(schedule)
    depth = min(schedule.depth or 1, DEEPEST)
    fitting = machine.shared_bytes // shared, machine.registers // (registers * footprint.threads)
    is_alone = schedule.registers or footprint.tensor_memory
    resident = 1 if is_alone else max(min(*fitting, 2 * machine.most_threads // footprint.threads), 1)
    resident = min(resident, max(math.ceil(footprint.iterations / machine.multiprocessors), 1))
    moved, hertz = dram_bytes(footprint, schedule.group or 1, machine), machine.gigahertz * 1e9
    if footprint.analysis.uses_tensor_cores:
        resident = min(resident, 4 // footprint.warpgroups)
        run = _pipelined_run(footprint, schedule, machine, resident)
    else:
        run = plain_run(footprint, machine, resident, moved, depth)
    times = {unit: cycles * run.waves / hertz for unit, cycles in run.busy.items()}
    times["dram"] = moved / machine.dram_bytes_per_second
    working = overlapped((run.cycles - run.ramp) / hertz, times["dram"])
    working *= 1 + TIGHT_REGISTERS * registers / (limit if footprint.analysis.uses_tensor_cores else LIGHT_REGISTERS)
    running = run.ramp / hertz + working * _cluster_cost(footprint, schedule, machine, resident)
    seconds = running + machine.launch_seconds + merge_seconds(footprint, schedule, machine, run.waves)
    busiest = max(times, key=times.__getitem__)
    has_arrivals = footprint.has_counters and bool(footprint.analysis.states)
    return Estimate(
        seconds=seconds,
        bound=busiest if times[busiest] > seconds / 2 else "latency",
        registers=registers,
        register_limit=limit,
        producer_pressure=_producer_pressure(footprint, schedule),
        shared_bytes=shared,
        shared_limit=machine.shared_bytes,
        tensor_columns=footprint.tensor_columns,
        largest_tile=footprint.largest,
        flops=footprint.flops * footprint.iterations,
        dram_bytes=moved,
        global_bytes=footprint.global_bytes,
        waves=run.waves,
        resident=resident,
        utilisation={unit: time / seconds for unit, time in times.items()},
        main_loop=run.main_loop,
        memset_seconds=machine.launch_seconds * (has_arrivals + bool(schedule.queue)),
    )


def _cluster_cost(footprint: Footprint, schedule: Schedule, machine: Machine, resident: int) -> float:
    """The slowdown from clusters."""
    if schedule.merge == "cluster":  # Some SMs of each GPC are left over.
        return machine.multiprocessors / max(machine.resident_blocks(schedule.split or 1), 1) if resident == 1 else 1
    return 1 + machine.cluster_cost * ((schedule.cluster or 1) - 1)


def _producer_pressure(footprint: Footprint, schedule: Schedule) -> float:
    if not (footprint.gathers and schedule.registers):
        return 0
    needed = footprint.gathering_registers(WARPGROUP) + ROOMY_PRODUCER
    issuers = bool(footprint.tensor_memory)
    return needed / producer_registers(footprint.warpgroups, schedule.registers, issuers=issuers)


def _waves(footprint: Footprint, schedule: Schedule, places: int) -> float:
    analysis = footprint.analysis
    # Blocks that only pad out the last cluster still load and multiply.
    iterations = footprint.tiles_in_clusters(schedule.cluster or 1) * footprint.parts
    waves = max(iterations / min(places, schedule.blocks or places), 1)
    if share := streamed_share(footprint, schedule):
        waves = iterations // (schedule.blocks or places) + share
    elif schedule.deterministic and adds_backwards(analysis.grid):  # The longest tiles start last.
        waves += 1
    elif analysis.growing:  # The last blocks finish unevenly.
        waves += 0.2 if schedule.longest_first else 1
    else:
        waves = math.ceil(waves)
    return waves * (1 + UNEVEN_SHARES) if schedule.blocks and analysis.follows_data and not schedule.queue else waves


def _pipelined_run(footprint: Footprint, schedule: Schedule, machine: Machine, resident: int) -> Run:
    costs, busy = [], defaultdict[str, float](float)
    for level in footprint.analysis.levels:
        # Most schedules that differ in their split, or in the sizes, have the same loops.
        key = (
            id(level),
            _decisions_about(level, schedule),
            machine,
            resident,
            *(footprint.moved_bytes(op, fullest=True) for op in level.accesses),
        )
        if key not in footprint.timelines:
            footprint.timelines[key] = _timeline(level, footprint, schedule, machine, resident)
        timeline, repeats = footprint.timelines[key], footprint.repeats(level)
        if level.matmuls:
            iteration = _loop_cycles(level, timeline, footprint, schedule, machine)
            if level.is_innermost:
                iteration = max(iteration, turn_cycles(footprint, schedule, machine))
            iteration += _ramp_cycles(level, timeline, footprint, schedule, machine)
        else:
            waiting = sum(step.latency for step in timeline.steps)
            if level.loads and not level.is_innermost and (schedule.blocks or level.loops):
                waiting += machine.load_latency  # Such a tile has one slot, which the loop before has only just left.
            iteration = max(timeline.busy.values()) / ONE_WARP_RATE + waiting
        costs.append((iteration * repeats, timeline))
        for unit, each in timeline.busy.items():
            busy[unit] += each * repeats
    waves = _waves(footprint, schedule, machine.resident_blocks(schedule.cluster or 1) * resident)
    # Where some iterations have an empty range, the others take longer than the mean.
    waves = max([waves, *(1 / n for x in footprint.analysis.levels[1:] if (n := footprint.trip_count(x.loops[-1])))])
    setup = machine.pipeline_cycles + (machine.allocation_cycles if footprint.tensor_memory else 0)
    starting = setup * (1 if schedule.blocks else waves / resident)
    starting += lag_cycles(footprint, schedule, machine)
    each, main_loop = sum(cycles for cycles, _ in costs), max(costs, key=itemgetter(0))[1]
    if footprint.tensor_memory:
        levels = zip(footprint.analysis.levels, map(itemgetter(0), costs))
        each = max(each - hidden_cycles(levels, footprint, waves if schedule.blocks else 1, machine), *busy.values())
    return Run(each * waves + starting, waves, busy, machine.pipeline_cycles, main_loop)


def _decisions_about(level: Level, schedule: Schedule) -> Hashable:
    """Those that the timeline of this level depends on."""
    pipelining = (schedule.cluster, schedule.depth if level.is_innermost else None) if level.loads else None
    staggers, stages = bool(schedule.stagger and level.loops), bool(schedule.staging and not level.loops)
    softmax = (schedule.polynomial, schedule.slack, schedule.rescaling_warps) if level.matmuls or level.loops else None
    return schedule.overlap, schedule.pairs, pipelining, staggers, stages, softmax


def _loop_cycles(level: Level, timeline: Timeline, footprint: Footprint, schedule: Schedule, machine: Machine) -> float:
    """The steady-state time of one iteration."""
    busy, ordinary = timeline.busy.values(), max(timeline.busy["alu"], timeline.busy["special"])
    cycles = timeline.period + machine.imperfect_overlap * (sum(busy) - max(busy))
    if footprint.tensor_memory:  # Its MMAs use no registers.
        return max(cycles, least_iteration(level, timeline, footprint, schedule, machine))
    cycles += machine.crowded_mmas * min(timeline.busy["tensor"], timeline.busy["alu"] + timeline.busy["special"])
    if level.loops and timeline.drains:
        if footprint.warpgroups > 1 and not schedule.pingpong:
            cycles += ordinary * machine.unordered_warpgroups
        if schedule.lazy_rescale:
            is_long = skips_rescaling(footprint.trip_count(level.loops[-1]), bool(schedule.slack))
            cycles += ordinary * machine.skipped_rescalings * (-1 if is_long else 1)
    return cycles + machine.barrier_cycles if schedule.pingpong and not timeline.drains else cycles


def _ramp_cycles(level: Level, timeline: Timeline, footprint: Footprint, schedule: Schedule, machine: Machine) -> float:
    """Each iteration's share of a loop's prologue and epilogue. A producer that runs ahead hides only the loads."""
    if not level.loops:
        return 0
    hidden = machine.load_latency + timeline.busy["l2"] if schedule.blocks or level.loops[1:] else 0
    unhidden = timeline.busy["alu"] / footprint.warpgroups if schedule.stagger and level.stages else 0
    if footprint.tensor_memory:  # Nothing overlaps the first iteration's leading MMAs.
        unhidden = timeline.busy["tensor"] / 2 + machine.handover_cycles if schedule.stagger else 0
    ramp = max(timeline.ends[0] - timeline.period - hidden, 0) + unhidden
    return ramp / max(footprint.trip_count(level.loops[-1]), 1)


def _timeline(level: Level, footprint: Footprint, schedule: Schedule, machine: Machine, resident: int) -> Timeline:
    loads = _loads(level, footprint, schedule, machine, resident)
    if footprint.tensor_memory:
        return issuer_timeline(level, loads, footprint, schedule, machine)
    phases, steps = level.phases[bool(schedule.stagger)], []
    # Warpgroups that synchronise at barriers run in lockstep, so they count as one.
    stages_operands = any(preparation(dot, footprint, machine)["latency"] for dot in level.matmuls)
    reduces = any(op.name == "reduce" and footprint.crosses_warps(op) for op in level.ops)
    groups = 1 if stages_operands or reduces else footprint.warpgroups
    for i, phase in enumerate(phases):
        work = phase_work(phases, i, footprint, machine)
        move_to_polynomials(work, phase.ops, footprint, schedule, machine)
        if schedule.staging and not level.loops:
            work["l2"] /= 4  # TMA stores overlap the next tile.
        if i == 0:
            work["alu"] += machine.iteration_instructions * footprint.warpgroups
            work["latency"] += 0 if machine.tma else machine.barrier_cycles
        latency = work.pop("latency", 0) + (machine.mma_latency if phase.is_mma else 0)
        asynchronous = phase.is_mma and bool(schedule.overlap)
        share = {unit: cycles / groups for unit, cycles in work.items() if cycles}
        steps.append(Step(phase.label, share, latency, asynchronous, phase.after, phase.reads))
    drains = not schedule.overlap or any(phase.ops and not phase.is_mma for phase in phases)
    drains |= any(sparse_side(dot) is not None and instruction_of(dot) is WGMMA for dot in level.matmuls)
    return Timeline(steps, loads, groups * resident, drains)


def _loads(level: Level, footprint: Footprint, schedule: Schedule, machine: Machine, resident: int) -> list[Load]:
    loads, common = [], footprint.analysis.common_loads.get(footprint.cluster_axis, ())
    for load in level.loads:
        peers = (schedule.cluster or 1) if load in common else 1
        work = work_of([load], footprint, machine)
        cycles = work["l2"] * resident / peers
        stored = footprint.bytes(load.result) / (2 if schedule.pairs and load in footprint.paired_loads else 1)
        filling = (stored / machine.shared_rate + work["shared"]) * resident
        # A tile from outside the innermost loop is prefetched while that loop runs.
        latency, depth = (machine.load_latency, schedule.depth or 1) if level.is_innermost else (0, 2)
        loads.append(Load(f"load {load.operands[0].name}", cycles, filling, latency, depth, work["alu"] * resident))
    return loads + tma_adds(level.ops, footprint, machine)
