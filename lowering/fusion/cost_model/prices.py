"""Remembers the prices of planned launches, and decides when an estimate is worth checking with the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from tkdsl.ir.core import Op
from tkdsl.lowering.fusion.cost_model.launch_costs import LaunchCost, launch_seconds, price_launch
from tkdsl.lowering.fusion.cost_model.scheduled_costs import Timer, scheduled_seconds
from tkdsl.lowering.fusion.loop_nests.nests import Nest, UserGrid
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul
from tkdsl.lowering.fusion.sizing import Sizing

NEAR = 1.3  # An estimate is usually within this factor of the scheduler's time, and a good launch of its floor.
WORTH_CHECKING = 8  # launches; the estimate of anything quicker is not worth the scheduler's time
MOST_CHECKS = 6  # Close calls go by their estimates once this many different launches have been checked.


class Prices:
    """`emit` writes a nest as a grid, for `timer` to schedule."""

    def __init__(
        self, sizing: Sizing, within: UserGrid | None, timer: Timer | None, emit: Callable[[Nest], Op]
    ) -> None:
        self.sizing, self.within, self.emit = sizing, within, emit
        self.timer = None if within else timer
        self.launch_seconds = launch_seconds(sizing.chip, within)
        self._estimates: dict[Nest, LaunchCost] = {}
        self._checked: dict[Hashable, float] = {}
        self._errors: dict[Hashable, float] = {}  # the factors by which the estimates of some outlines are too low

    def estimate(self, nest: Nest) -> LaunchCost:
        if nest not in self._estimates:
            self._estimates[nest] = price_launch(nest, self.sizing, self.within)
        return self._estimates[nest]

    def seconds(self, *nests: Nest) -> float:
        costs = map(self.estimate, nests)
        return sum(cost.seconds * (self._errors.get(cost.outline, 1) if cost.is_doubtful else 1) for cost in costs)

    def is_near_its_floor(self, nest: Nest) -> bool:
        cost = self.estimate(nest)
        floor = max(cost.needed, sum(cost.traffic.values()) / self.sizing.chip.rates.memory) + self.launch_seconds
        return self.seconds(nest) <= NEAR * floor

    def can_settle(self, nests: Sequence[Nest]) -> bool:
        """Whether the scheduler would be asked about a close call between `nests` and some other launches."""
        is_long = self.seconds(*nests) > WORTH_CHECKING * self.launch_seconds and not self.sizing.assumptions.is_tiny()
        return is_long and len(self._checked) < MOST_CHECKS

    def checked(self, *nests: Nest) -> float:
        """Returns the scheduler's time for `nests`. The estimates of quick ones stand."""
        return sum(map(self._check, nests))

    def checked_exactly(self, *nests: Nest) -> float:
        """The same, for nests whose rivals all hold the same axes whole. Nests without matmuls keep their estimates."""

        def seconds(nest: Nest) -> float:
            if not self.timer or not nest.has_matmul or self._is_quick(nest):
                return self.seconds(nest)
            return scheduled_seconds(self.emit(nest), self.sizing, self.timer, is_exact=True)

        return sum(map(seconds, nests))

    def _is_quick(self, nest: Nest) -> bool:
        held = (axis.length for node in nest.nodes if is_matmul(node) for axis in node.axes if axis.whole)
        if not all(map(self.sizing.likely_short, held)):  # The estimate does not see how few tiles wide heads allow.
            return False
        is_short = self.estimate(nest).seconds <= WORTH_CHECKING / 2 * self.launch_seconds
        return is_short or self.sizing.assumptions.is_tiny()

    def _check(self, nest: Nest) -> float:
        cost = self.estimate(nest)
        if self._is_quick(nest) or not self.timer:
            return cost.seconds
        if cost.key not in self._checked:
            # The scheduler sees constant sizes, which may allow tricks that the real launch will not get.
            scheduled = scheduled_seconds(self.emit(nest), self.sizing, self.timer)
            self._checked[cost.key] = max(scheduled, cost.seconds / NEAR**3)
        return self._checked[cost.key]

    def correct(self, nests: Iterable[Nest]) -> list[Nest]:
        """Checks the doubtful launches. Returns those whose estimates were far too low."""
        reducing = (nest for nest in nests if self.timer and any(node.op == "reduce" for node in nest.nodes))
        doubtful = (nest for nest in reducing if self.estimate(nest).is_doubtful)
        wrong = [nest for nest in doubtful if self._check(nest) > NEAR * self.seconds(nest)]
        for cost, nest in zip(map(self.estimate, wrong), wrong):
            self._errors[cost.outline] = self._check(nest) / cost.seconds
        return wrong
