"""The decisions that follow from tile sizes and MMA partitions: their legal values, and the default for each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Op
from tkdsl.ir.layouts import TENSOR_LANES
from tkdsl.lowering.gpu.mma.partition import MmaPartition, warpgroups_in
from tkdsl.lowering.gpu.scheduler.dram_traffic import USABLE_L2, dram_bytes
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis
from tkdsl.lowering.gpu.scheduler.softmax_costs import skips_rescaling
from tkdsl.lowering.gpu.streaming.load_pipelining import DEEPEST
from tkdsl.lowering.gpu.targets import (
    GATHERING_PRODUCER,
    LEAN_PRODUCER,
    ROOMY_PRODUCER,
    Machine,
    consumer_registers,
    registers_beside_rescalers,
)
from tkdsl.lowering.gpu.tensor_memory.rescaling_warps import MOST_WARPGROUPS
from tkdsl.lowering.schedule import EIGHTHS, Schedule, decide

CLUSTERS = (1, 2, 4, 8)
IN_ORDER = "the tiles of a scan, or of ordered adds, must start in order"
GROUPS = (1, 2, 4, 8, 16)
LEAST_CONSUMER = {1: 240, 2: 168, 3: 128}  # `setmaxnreg.inc` can only raise the count at entry.


class Refused(ArgumentError):
    """A pinned decision that a grid has no use for."""

    decision = ""

    @staticmethod
    def because(reason: str, decision: str, pin: Schedule, grid: Op) -> Refused:
        message = f"the schedule cannot set `{decision}` to {getattr(pin, decision)} for this grid: {reason}"
        error = Refused(message, grid.location, "leave it out")
        error.decision = decision
        return error


class Options:
    def __init__(self, analysis: GridAnalysis, pin: Schedule, machine: Machine) -> None:
        self.analysis, self.pin, self.machine = analysis, pin, machine
        self.has_producer = machine.tma and bool(analysis.received)
        self.loads_indices = any(op.name == "load" and not op.result.rank for op in analysis.grid.walk())
        self.looks_back = any(op.name == "look_back" for op in analysis.grid.body.ops)
        self.takes_turns = bool(analysis.adds) and pin.deterministic is not False
        self.is_in_order = self.looks_back or self.takes_turns
        asynchronous = machine.mma.is_asynchronous and analysis.uses_tensor_cores
        synchronous = None if asynchronous else f"its warps issue no asynchronous MMAs on {machine.arch}"
        no_overlap = "it needs `overlap` and a `depth` of 2 or more" if pin.overlap is False or pin.depth == 1 else None
        no_chain = "no loop feeds one matmul from another, whose result only later iterations need"
        may_issue = machine.tensor_memory and analysis.uses_tensor_cores
        may_issue &= pin.products is None or any(MmaPartition.named(name).in_tensor_memory for name in pin.products)
        is_chained = analysis.can_pipeline or (may_issue and any(x.loops and x.matmuls[1:] for x in analysis.levels))
        no_sharing = "no axis has neighbours that load the same tiles in step, and write nothing that they read"
        # For each decision, the reason why it must stay off, if there is one.
        self.obstacles = {
            "stagger": (None if may_issue else synchronous) or no_overlap or _unless(is_chained, no_chain),
            "pingpong": (None if may_issue else synchronous)
            or _unless(pin.warps != 4, "one warpgroup has no other to take turns with"),
            "lazy_rescale": _unless(bool(analysis.rescalings), "no loop rescales an accumulator"),
            "slack": _unless(analysis.allows_slack, "no online softmax feeds a matmul of 16-bit floats"),
            "polynomial": _unless(bool(analysis.polynomial_degrees), "it has no online softmax beside MMAs"),
            "cluster": _unless(machine.multicast, f"{machine.arch} has no multicast")
            or _unless(bool(analysis.common_loads) and not (self.looks_back or analysis.adds), no_sharing),
            "staging": _unless(machine.tma, f"{machine.arch} has no TMA")
            or _unless(bool(analysis.stores), "it stores no matmul once"),
            "longest_first": _unless(not self.is_in_order, IN_ORDER),
            "registers": _unless(self.has_producer, "it has no producer to take registers from"),
            "split": _unless(bool(analysis.split_loops), "no loop of it can run in parts, and merge their states"),
            "stream_k": _unless(analysis.can_stream, "it has no reduction that is different for every tile")
            or _unless(pin.blocks != 0 and pin.split != 1, "it needs persistent `blocks`, and a `split` above 1"),
        }
        self.obstacles["pairs"] = (
            _unless(may_issue, "it has no `tcgen05` matmul")
            or self.obstacles["cluster"]
            or _unless(pin.cluster in (None, 2) and not (pin.blocks or 0) % 2, "it needs a `cluster` of 2")
        )
        self.obstacles["rescaling_warps"] = (
            _unless(may_issue, "it has no `tcgen05` matmul")
            or self.obstacles["lazy_rescale"]
            or _unless(pin.lazy_rescale is not False, "it needs `lazy_rescale`")
        )
        self.searched = ["stagger", "cluster", "queue", "staging", "depth"]
        if machine.tensor_memory:  # Elsewhere, the tensor cores are too slow for exponentials to hold them up.
            self.searched += (name for name in ("polynomial", "rescaling_warps") if not self.obstacles[name])
        self._check_pin()

    def _check_pin(self) -> None:
        pin, location = self.pin, self.analysis.grid.location

        def cannot(name: str, reason: str) -> str:
            return f"the schedule cannot set `{name}` to {getattr(pin, name)} for this grid: {reason}"

        if pin.cluster not in (None, *CLUSTERS):
            sizes = ", ".join(map(str, CLUSTERS))
            raise ArgumentError(cannot("cluster", f"a cluster has {sizes} blocks"), location, "give one of those")
        if over := (pin.blocks or 0) % (pin.cluster or 1):
            hint = f"give a multiple of {pin.cluster}"
            raise ArgumentError(cannot("blocks", f"that leaves {over} over"), location, hint)
        if self.is_in_order and pin.queue is False:
            raise Refused.because(IN_ORDER, "queue", pin, self.analysis.grid)
        for name, reason in self.obstacles.items():
            off = 1 if name in ("cluster", "split") else 0
            if reason and getattr(pin, name) not in (None, off):
                raise Refused.because(reason, name, pin, self.analysis.grid)

    def admitted_warps(self, counts: Sequence[int]) -> Sequence[int]:
        """The warp counts that allow the pinned number of registers."""
        if (asked := self.pin.registers) is None:
            return counts
        if admitted := [warps for warps in counts if asked in _consumer_range(warpgroups_in(warps), LEAN_PRODUCER)]:
            return admitted
        legal = _consumer_range(warpgroups_in(counts[0]), LEAN_PRODUCER)
        by = f", {asked - legal[-1]} more than there are" if asked > legal[-1] else ""
        message = f"the schedule asks for {asked} registers per thread{by}"
        hint = f"with {counts[0]} warps, give a multiple of 8 from {legal[0]} to {legal[-1]}"
        raise ArgumentError(message, self.analysis.grid.location, hint)

    def choices(self, name: str) -> tuple[Any, ...]:
        """The values to search for a decision, along with the tile sizes. None leaves it to `complete`."""
        if (pinned := getattr(self.pin, name)) is not None:
            return (pinned,)
        if name == "cluster" and self.pin.pairs:
            return (2,)
        if name == "queue":  # Without persistent blocks, the hardware's own block scheduler is a queue.
            may_persist = self.has_producer if self.pin.blocks is None else self.pin.blocks
            may_gain = may_persist and self.analysis.follows_data
            return (True,) if self.is_in_order else (True, False) if may_gain else (False,)
        if name == "polynomial":
            return tuple(range(EIGHTHS + 1))
        if name == "rescaling_warps":
            return False, True
        if name == "depth":  # Ring buffers are as deep as shared memory allows.
            depths = (2,) if self.analysis.buffered else (2, DEEPEST)  # One matmul hides a load's latency.
            return (None, *depths) if self.analysis.prefetchable else (None,)
        off, on = {"stagger": (False, True), "cluster": (1, 2), "staging": (0, None)}[name]
        return (off,) if self.obstacles[name] or (name == "cluster" and (self.pin.blocks or 0) % 2) else (on, off)

    def near(self, name: str, value: Any) -> Sequence[Any]:
        """The choices that are one step away. A polynomial's share grows only for as long as each eighth gains."""
        return [x for x in self.choices(name) if name != "polynomial" or abs(x - value) == 1]

    def complete(self, footprint: Footprint, schedule: Schedule) -> Schedule:
        """Fills in the decisions that are not searched."""
        analysis, machine = self.analysis, self.machine
        main = max(analysis.levels, key=lambda level: (len(level.matmuls), len(level.loops)))
        use = footprint.tensor_memory
        if machine.tensor_memory:  # Only the issuer's loops are pipelined there.
            can_pipeline = use and any(map(use.facts.can_pipeline, analysis.levels))
            schedule = decide(schedule, stagger=bool(schedule.stagger and (can_pipeline or self.pin.stagger)))
        if schedule.rescaling_warps and not self._has_room_for_rescalers(footprint):
            schedule = decide(schedule, rescaling_warps=False)
        trips = footprint.trip_count(main.loops[-1]) if main.loops else 0
        may_slacken = analysis.allows_slack and self.pin.slack is not False
        wanted = {
            "overlap": machine.mma.is_asynchronous and analysis.uses_tensor_cores,
            "pingpong": use.turns > 1 if use else schedule.stagger and footprint.warpgroups > 1,
            "lazy_rescale": bool(main.loops) and (bool(use) or skips_rescaling(trips, may_slacken)),
            "registers": self._consumer_registers(footprint, schedule) if self.has_producer else 0,
            "blocks": self._persistent_blocks(schedule) if self._should_persist(schedule) else 0,
            "longest_first": bool(analysis.growing),
        }
        decided = {name: self._pinned_or(name, value) for name, value in wanted.items()}
        decided["pingpong"] &= bool(use and use.turns > 1) if machine.tensor_memory else footprint.warpgroups > 1
        if analysis.allows_slack:
            can_skip = not use or bool(use.facts.lazy_rescalings)
            decided["slack"] = self._pinned_or("slack", decided["lazy_rescale"] and can_skip)
        if self.pin.polynomial:
            decided["polynomial"] = self.pin.polynomial
        decided["overlap"] = decided["overlap"] if wanted["overlap"] else None
        decided["registers"] = decided["registers"] or None
        if use:
            decided["pairs"] = self.pin.pairs is not False and schedule.cluster == 2 and bool(footprint.paired_loads)
        schedule = decide(schedule, **decided, deterministic=self.takes_turns if analysis.adds else None)
        for sized in self._buffer_choices(schedule, bool(use)):  # Take the largest that fits, or else the smallest.
            if footprint.shared_bytes(sized) <= machine.shared_bytes:
                break
        return decide(sized, group=self.pin.group or self._group(footprint, sized))

    def _has_room_for_rescalers(self, footprint: Footprint) -> bool:
        """They take a row to a thread, and the registers that a producer would need to gather."""
        if not (use := footprint.tensor_memory) or footprint.gathers or footprint.warpgroups > MOST_WARPGROUPS:
            return False
        if (self.pin.registers or 0) > registers_beside_rescalers(footprint.warpgroups):
            return False
        slots = [use.facts.placement.accumulators.of[op.operands[0]] for op in use.facts.lazy_rescalings]
        return self.has_producer and any(use.shape(slot.dot)[0] % TENSOR_LANES == 0 for slot in slots)

    def _should_persist(self, schedule: Schedule) -> bool:
        """Uneven tiles need a queue. A producer that ran ahead of a look-back would take tiles that others wait for."""
        return not self.looks_back and (bool(schedule.queue) or not self.analysis.follows_data)

    def _persistent_blocks(self, schedule: Schedule) -> int:
        """A whole number of clusters. Persistent blocks pay only with a producer, which prefetches the next tile."""
        return self.machine.resident_blocks(schedule.cluster or 1) if self.has_producer else 0

    def _consumer_registers(self, footprint: Footprint, schedule: Schedule) -> int:
        """A producer needs more than the least if it loads indices, and takes all that is spare if it gathers."""
        needed, groups = footprint.registers(bool(schedule.stagger), self.machine), footprint.warpgroups
        if schedule.rescaling_warps:
            return registers_beside_rescalers(groups)
        if footprint.tensor_memory and not footprint.gathers:  # The issuer shares the producer's warpgroup.
            return consumer_registers(groups, ROOMY_PRODUCER)
        if footprint.gathers:
            spare = _consumer_range(groups, GATHERING_PRODUCER, issuers=bool(footprint.tensor_memory))
            return next((n for n in spare if n > needed), spare[-1])
        roomy = consumer_registers(groups, ROOMY_PRODUCER)
        is_roomy = footprint.transformed or (self.loads_indices and needed <= roomy)
        return roomy if is_roomy else consumer_registers(groups, LEAN_PRODUCER)

    def _pinned_or(self, name: str, wanted: Any) -> Any:
        pinned = getattr(self.pin, name)
        return pinned if pinned is not None else type(wanted)() if self.obstacles.get(name) else wanted

    def _buffer_choices(self, schedule: Schedule, has_issuer: bool) -> Iterator[Schedule]:
        """The schedule with each pipeline depth and number of TMA store buffers, from the largest down."""
        pairs = [(4, 2), (4, 1), (3, 2), (3, 1), (2, 2), (2, 1), (2, 0)]
        if has_issuer:  # Its iterations are short, so it takes more of them to hide a load.
            pairs = [(8, 2), (7, 2), (6, 2), (5, 2), *pairs]
        if not schedule.stagger:
            pairs.append((1, 0))
        fixed, prefetched = schedule.staging, schedule.depth if self.analysis.prefetchable else None
        for depth, staging in dict.fromkeys((self.pin.depth or d, s if fixed is None else fixed) for d, s in pairs):
            yield decide(schedule, depth=depth if self.analysis.received else prefetched, staging=staging)

    def _group(self, footprint: Footprint, schedule: Schedule) -> int:
        last = len(self.analysis.grid.axes) - 1
        if last < 1 or not self.analysis.uses_tensor_cores:
            return 1
        if schedule.longest_first:  # Sort as many rows of tiles together as L2 can hold.
            reused = 2 * sum(access.bytes for access in footprint.accesses if last not in access.axes)
            return max(group for group in GROUPS if group == 1 or group * reused <= USABLE_L2 * self.machine.l2_bytes)
        rows = math.prod(footprint.counts[:-1])
        distinct = (group for group in GROUPS if group == 1 or group // 2 < rows)
        return min(distinct, key=lambda group: round(dram_bytes(footprint, group, self.machine)))

    def variations(self, schedule: Schedule) -> Iterator[Schedule]:
        """Variants for the autotuner, each with one decision changed whose worth only a GPU can settle."""
        changes = {
            "pingpong": not schedule.pingpong and (schedule.warps or 0) > 4,
            "lazy_rescale": not schedule.lazy_rescale,
            "blocks": 0 if schedule.blocks else self._persistent_blocks(schedule),
            "staging": 0,
        }
        if self.machine.tensor_memory:  # It changes the footprint there.
            del changes["pingpong"]
        if schedule.split != 1:  # The number of parts depends on it.
            del changes["blocks"]
        for name, value in changes.items():
            if getattr(self.pin, name) is None and not self.obstacles.get(name):
                yield decide(schedule, **{name: value})


def _consumer_range(warpgroups: int, producer: int, issuers: int = 0) -> range:
    """The consumer register counts that leave each producer thread `producer` registers."""
    most = consumer_registers(warpgroups, producer, issuers=issuers)
    return range(LEAST_CONSUMER[warpgroups], max(most, LEAST_CONSUMER[warpgroups]) + 1, 8)


def _unless(possible: bool, reason: str) -> str | None:
    return None if possible else reason
