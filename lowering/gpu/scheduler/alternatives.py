"""Finds the further kernels that a variant needs for one grid, where its best schedule suits only part of its class."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.scheduler.class_ranking import MOST_SCHEDULES, TOLERATED, may_outgrow_tiles, sample_class
from tkdsl.lowering.gpu.scheduler.cluster_search import rank_with_clusters
from tkdsl.lowering.gpu.scheduler.cost_model import Estimate
from tkdsl.lowering.gpu.scheduler.row_classes import RowBound, tighter_bounds
from tkdsl.lowering.gpu.scheduler.search import MANY_WAVES, Candidate
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Schedule

PADDING_TOLERATED = 1.04  # of the time with a tighter bound
BEST_OVER_DRAM = 1.04  # The model predicts no launch nearer than this to the time of its bytes.
SAMPLES = ((1, 1), (0.25, 0.25), (0.5, 0.5), (0.25, 1), (1, 0.25))  # how far through their classes lengths are


class Version(NamedTuple):
    """One kernel for a grid."""

    outlined: Function
    assumptions: Assumptions  # that it was planned for
    ranked: list[Candidate]
    bound: RowBound | None = None  # on the calls that it serves


def alternatives_to(best: Version, machine: Machine) -> list[Version]:
    assumptions, ranked = best.assumptions, best.ranked
    if searched := [c for c in ranked[1:] if c.is_alternative]:
        return [best._replace(ranked=[c, *(other for other in ranked if other is not c)]) for c in searched]
    if not assumptions.for_call or assumptions.is_pinned or assumptions.is_tiny() or ranked[0].estimate.excess:
        return []
    versions = _Versions(best, machine)
    versions.add_tighter_bounds()
    analysis = ranked[0].footprint.analysis
    is_searched = analysis.uses_tensor_cores and ranked[0].estimate.waves <= MANY_WAVES
    if len(analysis.matmuls) <= 1 and not is_searched:  # Several matmuls take too long to compile twice.
        versions.add_other_sizes()
    return versions.found[1:]


class _Versions:
    def __init__(self, best: Version, machine: Machine) -> None:
        self.best, self.machine, self.found = best, machine, [best]

    def add_tighter_bounds(self) -> None:
        """The grid for shorter rows, wherever their padding is predicted to cost time."""
        best = self.best
        for bound in tighter_bounds(best.outlined.grids()[0], best.assumptions):
            sizes = best.assumptions.typical_sizes() | {bound.length: bound.most}
            now = self._at(sizes)
            if self._gains(now.cost, self._least(now), PADDING_TOLERATED):
                self._try(bound.imposed_on(best.outlined), sizes, bound, now.cost, PADDING_TOLERATED)

    def add_other_sizes(self) -> None:
        """Searches again where a call would take longer for its size than the typical one, as if it left SMs idle."""
        winner = self.best.ranked[0]
        samples = sample_class(winner.footprint.analysis, SAMPLES)
        volumes = [math.prod(max(x.extents.lengths[axis], 1) for axis in x.axes) for x in samples]
        fixed = self.machine.launch_seconds + winner.estimate.memset_seconds
        for sample, volume in zip(samples[1:], volumes[1:]):
            sizes = sample.extents.assumptions.known
            now, hoped = self._at(sizes), fixed + (winner.estimate.cost - fixed) * volume / volumes[0]
            if sample is samples[1] and may_outgrow_tiles(winner.footprint.analysis):  # Larger tiles would fit here.
                hoped = min(hoped, self._least(now))
            if self._gains(now.cost, hoped, TOLERATED):
                self._try(self.best.outlined, sizes, None, now.cost, TOLERATED)

    def _least(self, estimate: Estimate) -> float:
        """What any schedule would take."""
        machine = self.machine
        moving = BEST_OVER_DRAM * estimate.dram_bytes / machine.dram_bytes_per_second
        return max(moving, estimate.flops / machine.flops_per_second) + machine.launch_seconds

    def _at(self, sizes: Mapping[Symbol, int]) -> Estimate:
        exact = Assumptions(dict(sizes), for_call=False)
        serving = (x.ranked[0] for x in self.found if not x.bound or x.bound.admits(sizes))
        return min((x.at_actual_sizes(exact, self.machine).estimate for x in serving), key=lambda x: x.cost)

    def _gains(self, before: float, after: float, tolerated: float) -> bool:
        """Whether to compile one more kernel for it."""
        return len(self.found) < MOST_SCHEDULES and before > max(tolerated * after, after + self.machine.launch_seconds)

    def _try(
        self, outlined: Function, sizes: Mapping[Symbol, int], bound: RowBound | None, now: float, tolerated: float
    ) -> None:
        exact = Assumptions(dict(sizes), for_call=False)
        ranked = rank_with_clusters(outlined, Schedule(), exact, self.machine)
        if self._gains(now, ranked[0].score, tolerated):
            self.found.append(Version(outlined, exact, ranked, bound))
