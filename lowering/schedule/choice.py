"""The schedule in use for each grid of a kernel, with the runners-up to fall back on."""

from __future__ import annotations

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.gpu.pipeline import DoesNotFit, lower, prepare_for_gpu
from tkdsl.lowering.schedule.schedule import Pins, Schedule, pins_for
from tkdsl.lowering.schedule.search import Candidate, rank_schedules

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
                if self.pins[error.grid].depth is None and (depth := first.schedule.depth or 0) > 2:
                    smaller = [first.changed(depth=depth - 1), *rest]
                if not smaller:
                    raise
                self.ranked[error.grid] = smaller

    def lighten(self, grid: int) -> bool:
        """Move on to a schedule that needs fewer registers, if there is one."""
        first, *rest = self.ranked[grid]
        lighter = [c for c in rest if c.estimate.pressure <= LIGHTER * first.estimate.pressure]
        self.ranked[grid] = lighter or self.ranked[grid]
        return bool(lighter)

    def stop_overlapping(self, grid: int) -> bool:
        if not self.schedules[grid].overlap or self.pins[grid].overlap:
            return False
        self.ranked[grid][0] = self.ranked[grid][0].changed(overlap=False)
        return True
