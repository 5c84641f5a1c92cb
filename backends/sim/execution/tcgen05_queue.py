"""tcgen05 work in flight. Results are worked out at once, and the race checks keep anyone from seeing them early."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tkdsl.errors import RaceError

from ..race_detection.clocks import Clock
from .lanes import Lanes

if TYPE_CHECKING:
    from .barriers import MBarrier


@dataclass(eq=False, slots=True)
class Commit:
    """A tcgen05.commit whose arrivals are still to come. Those of one thread come in order."""

    queue: deque[Commit]  # of its thread
    barriers: list[MBarrier]
    clock: Clock
    rank: int  # of its thread's block
    line: int

    def issue(self) -> None:
        for barrier in self.barriers:
            barrier.check_arrivals(len(barrier.late_commits) + 1)
            barrier.late_commits.append(self)
        self.queue.append(self)

    def land(self) -> None:
        while self in self.queue:
            first = self.queue.popleft()
            for barrier in first.barriers:
                barrier.late_commits.remove(first)
                barrier.gathered.merge(first.clock)
                barrier.arrive(1)


@dataclass(slots=True)
class _Load:
    slots: set[int]
    lanes: Lanes
    line: int


class LoadQueue:
    """A warpgroup's tcgen05.ld instructions that no wait has covered, with the registers that they fill."""

    def __init__(self) -> None:
        self.loads: list[_Load] = []

    def issue(self, slots: list[int], lanes: Lanes, line: int) -> None:
        self.loads.append(_Load(set(slots), lanes, line))

    def finish(self, lanes: Lanes) -> None:
        self.loads = [_Load(load.slots, rest, load.line) for load in self.loads if (rest := load.lanes - lanes)]

    def follow_move(self, target: int, origin: int, lanes: Lanes) -> None:
        """A plain move only renames a value, so its target is in flight too."""
        for load in self.loads:
            if origin in load.slots and load.lanes.where(lanes.mask):
                load.slots.add(target)

    def check_usable(self, slots: set[int], lanes: Lanes) -> None:
        for load in self.loads:
            if not load.slots.isdisjoint(slots) and load.lanes.where(lanes.mask):
                raise RaceError(
                    f"a register is used while the tcgen05.ld at PTX line {load.line}, which fills it, is in flight",
                    hint='put tcgen05.wait::ld first; in CUDA C, give that asm the registers as "+r" operands',
                )
