"""Simulates a few iterations of a loop on the units of one SM, to find its steady-state time per iteration."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tkdsl.lowering.memo import cached_property

UNITS = ("tensor", "alu", "special", "shared", "l2")
ITERATIONS = 5
ONE_WARP_RATE = 0.8  # of a unit's peak: a lone warp stalls on its own results
CONTENTION = 4  # the order of the norm in `overlapped`, by which 16 KiB in flight on each SM reach 90% of the bandwidth


def overlapped(a: float, b: float, shared: float = 0) -> float:
    """The time of two things that go on together, and have `shared` in common. Near a tie, each delays the other."""
    return float(max(a**CONTENTION + b**CONTENTION - shared**CONTENTION, max(a, b) ** CONTENTION) ** (1 / CONTENTION))


class Step(NamedTuple):
    """Something that a warpgroup does in each iteration, with its share of the cycles of each unit."""

    label: str
    work: Mapping[str, float]
    latency: float
    asynchronous: bool  # The warpgroup issues it and continues.
    after: Sequence[int]  # the asynchronous steps that it needs
    reads: Sequence[tuple[int, int]]  # loads, each with how many iterations ago it was made


class Load(NamedTuple):
    label: str
    cycles: float  # of L2
    filling: float  # cycles of shared memory, in the gaps that the steps leave
    latency: float
    depth: int
    issuing: float = 0  # cycles of the ALU, where threads compute the addresses and not TMA


class Event(NamedTuple):
    role: str
    unit: str
    label: str
    trip: int
    start: float
    end: float


@dataclass
class Timeline:
    """Each unit serves one request at a time, earliest first. If `drains`, no MMA stays in flight across iterations."""

    steps: Sequence[Step] = ()
    loads: Sequence[Load] = ()
    warpgroups: int = 1
    drains: bool = True

    @cached_property
    def busy(self) -> dict[str, float]:
        """Cycles in each iteration."""
        busy = dict.fromkeys(UNITS, 0.0)
        for step in self.steps:
            for unit, cycles in step.work.items():
                busy[unit] += self.warpgroups * cycles
        busy["alu"] += sum(load.issuing for load in self.loads)
        busy["l2"] += sum(load.cycles for load in self.loads)
        busy["shared"] += sum(load.filling for load in self.loads)
        return busy

    @cached_property
    def ends(self) -> list[float]:
        """When each iteration is over."""
        return self._play(None)

    @cached_property
    def period(self) -> float:
        return max((self.ends[-1] - self.ends[-3]) / 2, *self.busy.values())

    def events(self) -> list[Event]:
        events: list[Event] = []
        self._play(events)
        return events

    def _play(self, events: list[Event] | None) -> list[float]:
        steps, free = self.steps, dict.fromkeys(UNITS, 0.0)
        arrived: dict[tuple[int, int], float] = defaultdict(float)  # by load and iteration
        released: dict[tuple[int, int], float] = defaultdict(float)
        clocks, ends = [0.0] * self.warpgroups, []
        for iteration in range(ITERATIONS):
            for i, load in enumerate(self.loads):
                start = max(free["l2"], released[i, iteration - load.depth])
                free["l2"] = start + max(load.cycles, load.issuing / ONE_WARP_RATE)
                arrived[i, iteration] = free["l2"] + load.latency
                if events is not None:
                    events.append(Event("producer", "l2", load.label, iteration, start, free["l2"]))
            done: list[list[float]] = [[] for _ in clocks]
            ready = dict(enumerate(clocks)) if steps else {}
            while ready:
                group = min(ready, key=ready.__getitem__)
                own, issued = done[group], ready.pop(group)
                step = steps[len(own)]
                for i, lag in step.reads:
                    if (arrival := arrived[i, iteration - lag]) > issued:
                        issued = arrival
                end = issued
                for unit, cycles in step.work.items():
                    start = issued
                    if unit != "l2":  # The producer has reserved L2 far ahead, and these requests fit in between.
                        start = free[unit] if free[unit] > issued else issued
                        free[unit] = start + cycles
                    stop = start + (cycles if step.asynchronous or unit == "tensor" else cycles / ONE_WARP_RATE)
                    end = stop if stop > end else end
                    if events is not None:
                        events.append(Event(f"warpgroup {group}", unit, step.label, iteration, start, start + cycles))
                own.append(end := end + step.latency)
                for i, lag in step.reads:
                    if end > released[i, iteration - lag]:
                        released[i, iteration - lag] = end
                clocks[group] = issued if step.asynchronous else end
                if len(own) < len(steps):
                    after = steps[len(own)].after
                    ready[group] = max(clocks[group], *map(own.__getitem__, after)) if after else clocks[group]
            finished = [max(own, default=0.0) for own in done]
            clocks = finished if self.drains else clocks
            ends.append(max(finished))
        return ends


class Run(NamedTuple):
    """What one SM does in a launch."""

    cycles: float
    waves: float
    busy: dict[str, float]  # in each wave
    ramp: float  # the cycles before the first bytes arrive, in which DRAM is idle
    main_loop: Timeline = Timeline()
