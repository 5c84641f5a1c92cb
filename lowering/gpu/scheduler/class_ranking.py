"""Chooses the few schedules that together suit a whole size class. Each call then starts the best for its sizes.

The search plans for a class's typical sizes. Its winner may owe that to a last wave that happens to be full, or to
tiles that happen to divide those sizes, and be far behind for the other calls that the variant will serve.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tkdsl.ir.assumptions import Assumptions, SizeClass
from tkdsl.ir.core import LoopAxis
from tkdsl.ir.sizes import Symbol, symbols
from tkdsl.lowering.gpu.scheduler.cost_model import estimate
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Schedule

# How far through their classes lengths are sampled. Each pair is for the even and the odd axes of the grid.
FEW = ((1, 1), (1, 0.5), (0.5, 1), (1, 0.125), (0.125, 1), (0.5, 0.125), (0.125, 0.5), (0.375, 0.375), (0.25, 0.25))
MANY = tuple(itertools.product((1, 0.75, 0.5, 0.25, 0.125, 0.03125), repeat=2))
ROUND_SIZES = 6  # how much more often a call's lengths are powers of two than near any other sample
PROBES, FIRST_PROBES = 8, 2  # samples that are searched too; and how many, if those find nothing better
MOST_SCHEDULES = 4  # for one grid, since NVRTC compiles them all
TOLERATED = 1.08  # of the best time for a call's sizes. Less is not worth compiling another schedule.


def _lengths(axes: Sequence[LoopAxis], assumptions: Assumptions) -> dict[Symbol, SizeClass]:
    found = (x for axis in axes for x in symbols(axis.range.stop - axis.range.start))
    return {x: assumptions.class_of(x) for x in found if x in assumptions.known}


def sample_class(analysis: GridAnalysis, fractions: Sequence[Sequence[float]]) -> list[GridAnalysis]:
    """The grid in calls of its variant, from the typical one."""
    assumptions = analysis.extents.assumptions
    classes, typical = _lengths(analysis.axes, assumptions), assumptions.typical_sizes()
    changes = ({x: _within(classes[x], f) for x, f in zip(classes, itertools.cycle(pair))} for pair in fractions)
    samples = {tuple((typical | change).values()): typical | change for change in ({}, *changes)}
    return [analysis.at(Assumptions(sizes, for_call=False)) for sizes in samples.values()]


def _within(lengths: SizeClass, fraction: float) -> int:
    return max(lengths.low - 1 + round((lengths.high - lengths.low + 1) * fraction), lengths.low)


def may_outgrow_tiles(analysis: GridAnalysis) -> bool:
    """Whether a tile that covers an axis of typical length may not cover it in another call of the class."""
    tiled = [axis for axis in analysis.axes if axis.tile_size]
    return any(x.typical < x.high for x in _lengths(tiled, analysis.extents.assumptions).values())


def is_round(sample: GridAnalysis) -> bool:
    return all(sample.extents.lengths[axis].bit_count() == 1 for axis in sample.grid.axes)


class Regrets:
    """What each of some schedules costs at each sample. Its regret is that over the least that any of them does."""

    def __init__(self, samples: Sequence[GridAnalysis], machine: Machine) -> None:
        self.samples, self.machine = samples, machine
        self.costs: dict[Schedule, list[float]] = {}
        self._floors = [math.inf] * len(samples)

    def add(self, schedule: Schedule, footprint: Footprint) -> None:
        if schedule in self.costs:
            return
        machine = self.machine
        estimates = [estimate(footprint.at(sample), schedule, machine) for sample in self.samples]
        self.costs[schedule] = [x.cost for x in estimates]
        floors = (
            max(x.flops / machine.flops_per_second, x.dram_bytes / machine.dram_bytes_per_second) for x in estimates
        )
        self._floors = [min(old, new + machine.launch_seconds) for old, new in zip(self._floors, floors)]

    def least(self) -> NDArray[np.float64]:
        return np.array([*self.costs.values()]).min(axis=0)  # type: ignore[no-any-return]

    def worth_searching(self) -> Iterator[GridAnalysis]:
        """Yields samples at which another schedule might gain, each as far as possible from those before it."""
        places = np.log([[max(x.extents.lengths[axis], 1) for axis in x.axes] for x in self.samples])
        distances, at_first = np.linalg.norm(places - places[0], axis=1), self.least()
        for done in range(PROBES):
            if done == FIRST_PROBES and (at_first <= math.sqrt(TOLERATED) * self.least()).all():
                return
            distances[self.least() <= TOLERATED * np.array(self._floors)] = 0
            if not distances[farthest := int(distances.argmax())]:
                return
            yield self.samples[farthest]
            distances = np.minimum(distances, np.linalg.norm(places - places[farthest], axis=1))

    def cover(self, most: int) -> list[Schedule]:
        """The fewest schedules of which one is near the best at each sample, or else the best `most` of them."""
        schedules, costs = [*self.costs], np.array([*self.costs.values()])
        regrets, weights = costs / costs.min(axis=0), [ROUND_SIZES if is_round(x) else 1 for x in self.samples]
        power = 2 if most == 1 else 16  # Several can afford to attend to the worst case.
        for count in range(1, min(most, len(schedules)) + 1):
            sets = np.array([*itertools.combinations(range(len(schedules)), count)])
            chosen = sets[(regrets[sets].min(axis=1) ** power @ weights).argmin()]
            if regrets[chosen].min(axis=0).max() <= TOLERATED:
                break
        return [schedules[i] for i in sorted(chosen, key=lambda i: regrets[i] ** 2 @ weights)]
