"""The schedule in use for each grid of a kernel, with the runners-up to fall back on."""

from __future__ import annotations

from collections.abc import Iterable

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.gpu.pipeline import DoesNotFit, lower, prepare_for_gpu
from tkdsl.lowering.schedule.schedule import Pins, Schedule, pins_for
from tkdsl.lowering.schedule.search import Candidate, rank_schedules, shallower

LIGHTER = 0.88  # a schedule that needs nearly as many registers would spill as well


class Choice:
    def __init__(self, function: Function, assumptions: Assumptions, machine: Machine, pins: Pins) -> None:
        self.machine = machine
        self.prepared = prepare_for_gpu(function, assumptions, machine)
        self.pins = pins_for(self.prepared, pins)
        pairs = zip(self.prepared.grids(), self.pins)
        self.ranked: list[list[Candidate]] = [rank_schedules(grid, pin, assumptions, machine) for grid, pin in pairs]

    @property
    def schedules(self) -> list[Schedule]:
        return [candidates[0].schedule for candidates in self.ranked]

    def lower(self) -> Function:
        """Conversions take shared memory that the estimate does not see, so shrink until it really fits."""
        while True:
            try:
                return lower(self.prepared, self.schedules, self.machine)
            except DoesNotFit as error:
                first, *rest = self.ranked[error.grid]
                smaller = [c for c in rest if c.estimate.shared_bytes < first.estimate.shared_bytes]
                smaller = [c for c in smaller if c.estimate.shared_bytes <= 2 * self.machine.shared_bytes]
                if self.pins[error.grid].depth is None and (first.schedule.depth or 0) > 2:
                    smaller = [shallower(first), *rest]
                if not smaller:
                    raise
                self.ranked[error.grid] = smaller

    def lighten(self, grids: Iterable[int]) -> bool:
        """Move these grids to schedules that need fewer registers. False if none of them has one."""
        moved = False
        for i in grids:
            first, *rest = self.ranked[i]
            if lighter := [c for c in rest if c.estimate.pressure <= LIGHTER * first.estimate.pressure]:
                self.ranked[i], moved = lighter, True
        return moved
