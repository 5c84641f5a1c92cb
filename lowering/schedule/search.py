"""Chooses a GPU schedule for a grid, by changing one decision at a time for as long as the estimate improves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Op
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.gpu.products import Plan
from tkdsl.lowering.schedule.estimate import Estimate, estimate
from tkdsl.lowering.schedule.footprint import Footprint
from tkdsl.lowering.schedule.profile import Profile
from tkdsl.lowering.schedule.schedule import Schedule, tile_symbol
from tkdsl.lowering.schedule.space import Space

# Where to start from: a size for every tile, and a plan for every family of products.
PRODUCT_STARTS = ((128, Plan("rows")), (64, Plan("rows", swapped=True)), (32, Plan("columns")))
PLAIN_STARTS = ((64, Plan("rows")), (1, Plan("rows")))
HOPELESS_PRESSURE = 8  # beyond this, even compiling takes minutes


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    estimate: Estimate

    def changed(self, **decisions: Any) -> Candidate:
        return Candidate(replace(self.schedule, **decisions), self.estimate)


def rank_schedules(grid: Op, pin: Schedule, assumptions: Assumptions, machine: Machine) -> list[Candidate]:
    """The schedules that were tried, best first. Those that exceed a limit come last, by how far."""
    space = Space(grid, pin)
    search = _Search(space, Profile(grid, space.on_tensor_cores, assumptions), machine)
    for warps, (size, plan) in itertools.product(
        space.warps, PRODUCT_STARTS if space.on_tensor_cores else PLAIN_STARTS
    ):
        if plan in space.plans(warps):
            search.descend(warps, size, plan)
    ranked = sorted(search.tried.values(), key=lambda candidate: (candidate.estimate.excess, candidate.estimate.cycles))
    if (best := ranked[0].estimate).pressure > HOPELESS_PRESSURE:
        message = (
            f"this grid needs about {best.registers:,} registers per thread, and a thread has {best.register_limit}"
        )
        raise CompileError(message, grid.location, "use smaller tiles, or walk whole axes with `tk.tiles`")
    return ranked


@dataclass(frozen=True)
class _Point:
    warps: int
    tiles: dict[str, int]  # the open ones
    plans: tuple[Plan, ...]  # one for each family of products


class _Search:
    def __init__(self, space: Space, profile: Profile, machine: Machine) -> None:
        self.space, self.profile, self.machine = space, profile, machine
        self.tried: dict[Schedule, Candidate] = {}

    def descend(self, warps: int, size: int, plan: Plan) -> None:
        tiles = {name: min(choices, key=lambda n: abs(n - size)) for name, choices in self.space.tiles.items()}
        families = 0 if self.space.pinned_plans else len(self.profile.orientations.families)
        point = _Point(warps, tiles, (plan,) * families)
        while (best := min([point, *self._neighbours(point)], key=self._score)) is not point:
            point = best

    def _neighbours(self, point: _Point) -> Iterator[_Point]:
        choices, tiles = self.space.tiles, point.tiles
        for family, plan in itertools.product(range(len(point.plans)), self.space.plans(point.warps)):
            yield replace(point, plans=(*point.plans[:family], plan, *point.plans[family + 1 :]))
        for name in choices:
            yield from (replace(point, tiles=tiles | {name: size}) for size in choices[name])
        for grown, shrunk in itertools.permutations(choices, 2):  # keeps the footprint, which no single change does
            if tiles[grown] * 2 in choices[grown] and tiles[shrunk] // 2 in choices[shrunk]:
                yield replace(point, tiles=tiles | {grown: tiles[grown] * 2, shrunk: tiles[shrunk] // 2})

    def _score(self, point: _Point) -> float:
        """Schedules over a limit are priced so that the descent finds its way back."""
        found = self._candidate(point).estimate
        return found.cycles * (5 + 100 * found.excess if found.excess else 1)

    def _candidate(self, point: _Point) -> Candidate:
        space, profile = self.space, self.profile
        plans = space.pinned_plans or [profile.orientations.plan(dot, point.plans) for dot in space.products]
        tiles = space.rounded(point.tiles, plans, point.warps)
        schedule = Schedule(tiles=tiles, warps=point.warps, products=tuple(map(str, plans)))
        if schedule not in self.tried:
            steps: dict[Symbol, int] = {tile_symbol(space.axes[name]): size for name, size in tiles.items()}
            found = estimate(Footprint(profile, point.warps, steps, plans), self.machine, space.pin.depth)
            self.tried[schedule] = Candidate(schedule, found).changed(
                depth=found.depth if profile.received else None,
                overlap=space.pin.overlap is not False if space.on_tensor_cores and self.machine.wgmma else None,
            )
        return self.tried[schedule]
