"""Schedule search by coordinate descent: changes one decision at a time while the predicted time improves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.structure import structure_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Op
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.mma.partition import MmaPartition, legal_plan
from tkdsl.lowering.gpu.scheduler.class_ranking import (
    FEW,
    MANY,
    MOST_SCHEDULES,
    Regrets,
    is_round,
    may_outgrow_tiles,
    sample_class,
)
from tkdsl.lowering.gpu.scheduler.cost_model import Estimate, estimate, is_over_a_limit
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis
from tkdsl.lowering.gpu.scheduler.options import Options
from tkdsl.lowering.gpu.scheduler.search_space import MATMUL_TILES, SearchSpace
from tkdsl.lowering.gpu.scheduler.splitting import FILLING, STREAMED, Splits
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.memo import cached_property
from tkdsl.lowering.schedule import Schedule, decide, named_tiles, tile_symbol

# Where to start from: a size for every tile, and a plan for every family of matmuls.
MATMUL_STARTS = ((128, MmaPartition("rows")), (64, MmaPartition("rows", swapped=True)), (32, MmaPartition("columns")))
WIDE_START = 32, MmaPartition("columns", swapped=True)  # A wide accumulator may leave room for under 64 rows.
PLAIN_STARTS = ((1024, 1), (64, 32))  # Without MMAs: a size for the contiguous axes, and one for the others.
HOPELESS_PRESSURE = 8  # Beyond this register pressure, even compiling takes minutes.
FAR_BEHIND = 1.6  # A start that is this many times slower than a finished descent is skipped.
NEAR = 1.1  # Stream-K is searched only from a start that is no slower than this.
FINALISTS = 6  # shapes of tile that are priced across a size class
MANY_WAVES = 12  # With more, the last one matters little.
WORTH_A_STEP = 0.995  # of the time; the model cannot tell smaller gains from none
LONG_STEP = 0.8  # of the time; so far from the best schedule, the way there is plain
REMEMBERED = 64  # searches
_UNDECIDED = Schedule()


class TooManyRegisters(CompileError):
    """Even the best schedule of a grid needs several times as many registers as a thread has."""


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    estimate: Estimate
    footprint: Footprint  # so that the schedule can be priced again, with other constants
    is_alternative: bool = False  # whether it is built beside the best, for other sizes of the class

    def at_actual_sizes(self, assumptions: Assumptions, machine: Machine) -> Candidate:
        """Priced for the call at hand. The search plans for typical sizes, so that one variant serves many calls."""
        footprint = self.footprint.at(self.footprint.analysis.at(Assumptions(assumptions.known, for_call=False)))
        return Candidate(self.schedule, estimate(footprint, self.schedule, machine), footprint)

    @cached_property
    def score(self) -> float:
        """Schedules over a limit are priced so that the descent finds its way back."""
        return self.estimate.cost * (5 + 100 * self.estimate.excess if self.estimate.excess else 1)


def rank_schedules(grid: Op, pin: Schedule, assumptions: Assumptions, machine: Machine) -> list[Candidate]:
    """The schedules that were tried, best first. Those that exceed a limit come last, by how far."""
    space = SearchSpace(grid, pin, assumptions, machine)
    analysis = GridAnalysis(grid, space.on_tensor_cores, assumptions, pin.pingpong is not False)
    search = _Search(space, analysis, Options(analysis, pin, machine), machine)
    key = _question(analysis, pin, machine), bool(space.thin_axes)
    ranking = _RANKINGS.pop(key, None) or search.rank()
    _RANKINGS[key] = ranking
    for oldest in list(_RANKINGS)[:-REMEMBERED]:
        _RANKINGS.pop(oldest, None)
    ranked = search.candidates(ranking)
    if (first := ranked[0].estimate).pressure > HOPELESS_PRESSURE:
        over = f"{first.registers - first.register_limit:,} more than a thread has"
        message = f"this grid needs about {first.registers:,} registers per thread, {over}"
        if first.pressure == first.producer_pressure:
            message = f"gathering this grid's rows needs about {first.pressure:.0f} times the producer's registers"
        raise TooManyRegisters(message, grid.location, "use smaller tiles, or loop over whole axes with `tk.tiles`")
    return ranked


def best_seconds(grid: Op, assumptions: Assumptions, machine: Machine) -> float:
    """For passes that choose between two forms of a grid."""
    try:
        return rank_schedules(grid, Schedule(), assumptions, machine)[0].score
    except TooManyRegisters:
        return math.inf


class _Ranked(NamedTuple):
    """A candidate without its IR, so that it serves every grid of the same structure."""

    schedule: Schedule
    estimate: Estimate
    basis: Schedule  # that its footprint was made for
    is_alternative: bool


_RANKINGS: dict[Hashable, list[_Ranked]] = {}  # from the least recently used to the most


def _question(analysis: GridAnalysis, pin: Schedule, machine: Machine) -> Hashable:
    """All that a search depends on. The layers of a model ask the same one, and so do kernels that share a launch."""
    grid, assumptions = analysis.grid, analysis.extents.assumptions
    return structure_of(grid, assumptions.priced_as), tuple(named_tiles(grid)), assumptions.for_call, pin, machine


class _Point(NamedTuple):
    warps: int
    tiles: dict[str, int]  # the open ones
    plans: tuple[MmaPartition, ...]  # one for each family of matmuls
    others: dict[str, Any]
    parts: float = FILLING  # as `Splits` counts them

    @property
    def key(self) -> Hashable:
        return self.warps, self.plans, self.parts, *self.tiles.values(), *self.others.values()


class _Search:
    def __init__(
        self,
        space: SearchSpace,
        analysis: GridAnalysis,
        options: Options,
        machine: Machine,
        typical: _Search | None = None,
    ) -> None:
        """A search at other sizes of a class reuses the footprints of the `typical` one."""
        self.typical = typical
        self.space, self.analysis, self.options, self.machine = space, analysis, options, machine
        self.splits = Splits(analysis, options.pin, machine)
        self._plans: dict[Hashable, tuple[Footprint, Schedule]] = {}
        self._footprints: dict[Hashable, Footprint] = {}
        self._unsplit: dict[Hashable, Schedule] = {}
        self._known: dict[Schedule, Candidate] = {}
        self._points: dict[Schedule, _Point] = {}
        self.tried: list[Candidate] = []

    def rank(self) -> list[_Ranked]:
        best, *alternatives = self._for_the_class(*self._run())
        for other in self.options.variations(best.schedule):
            self.tried.append(Candidate(other, estimate(best.footprint, other, self.machine), best.footprint))
        tried = {c.schedule: c for c in self.tried}.values()
        ranked = sorted(tried, key=lambda c: (c.estimate.excess, c.schedule != best.schedule, c.estimate.cost))
        bases, built = {c.footprint: c.schedule for c in self._known.values()}, {c.schedule for c in alternatives}
        return [_Ranked(c.schedule, c.estimate, bases[c.footprint], c.schedule in built) for c in ranked]

    def candidates(self, ranking: Sequence[_Ranked]) -> list[Candidate]:
        """The best is priced again, which guards the sizes that its price hangs on, and names this grid's loads."""
        first, *rest = (
            Candidate(x.schedule, x.estimate, self._footprint_for(x.basis), x.is_alternative) for x in ranking
        )
        repriced = estimate(first.footprint, first.schedule, self.machine)
        return [Candidate(first.schedule, repriced, first.footprint), *rest]

    def _run(self) -> tuple[_Point, _Point]:
        """Descends from each start in coarse steps, and then from the best result in fine steps. Gives both ends.

        Fine steps use up every register, which is safe only with MMAs whose operands and addresses take none.
        """
        starts = sorted(self._starts(), key=self._seconds)
        best = self._descend(starts[0], fine=False)
        for start in starts[1:]:
            if not self.space.on_tensor_cores or self._seconds(start) < FAR_BEHIND * self._score(best):
                best = min(best, self._descend(start, fine=False), key=self._score)
        best = min((best._replace(parts=parts) for parts in (best.parts, *self.splits.choices(True))), key=self._score)
        if self.splits.may_stream:  # Its best tiles are not those that happen to fill the last wave.
            streamed = min((start._replace(parts=STREAMED) for start in (best, starts[0])), key=self._score)
            if self._seconds(streamed) < NEAR * self._score(best):
                best = min(best, self._descend(streamed, fine=False), key=self._score)
        return self._descend(best, fine=self._may_use_every_register(best)), best

    def _may_use_every_register(self, point: _Point) -> bool:
        footprint = self._plan(point)[0]
        if (use := footprint.tensor_memory) is None:
            return self.machine.mma.reads_shared
        return not (footprint.loads_fragments or use.facts.sums_in_registers)

    def _for_the_class(self, best: _Point, coarse: _Point) -> list[Candidate]:
        """A variant serves a class of sizes. A lone matmul, which compiles quickly, may have several schedules."""
        assumptions, winner = self.analysis.extents.assumptions, self._evaluate(best)
        if not (assumptions.for_call and self.space.on_tensor_cores) or winner.estimate.excess:
            return [winner]
        if winner.estimate.waves > MANY_WAVES and not may_outgrow_tiles(self.analysis):
            return [winner]
        is_lone = len(self.space.matmuls) == 1 and self.options.pin == _UNDECIDED and not assumptions.is_tiny()
        if len(samples := sample_class(self.analysis, MANY if is_lone else FEW)) < 2:
            return [winner]
        regrets = Regrets(samples, self.machine)
        for finalist in (c for c in self._finalists(best, coarse, [] if is_lone else samples) if not c.estimate.excess):
            regrets.add(finalist.schedule, finalist.footprint)
        for sample in regrets.worth_searching() if is_lone else ():
            probe = _Search(self.space, sample, self.options, self.machine, self)
            for point in probe._run():
                if not (found := probe._evaluate(point)).estimate.excess:
                    regrets.add(found.schedule, self._priced(found.schedule, point).footprint)
        return [self._known[schedule] for schedule in regrets.cover(MOST_SCHEDULES if is_lone else 1)]

    def _finalists(self, best: _Point, coarse: _Point, samples: Sequence[GridAnalysis]) -> Iterator[Candidate]:
        """Other shapes of tile get another chance, with stream-K too."""
        extremes = [*[*filter(is_round, samples[1:])][:1], *samples[-1:]]  # a wide class's top, and its smallest call
        rivals = [
            _Search(self.space, x, self.options, self.machine, self)._descend(coarse, fine=False) for x in extremes
        ]
        outer = [name for name, axis in self.space.axes.items() if axis in self.analysis.grid.axes]
        shapes: dict[Hashable, _Point] = {}
        for point in (best, coarse, *rivals, *sorted(self._points.values(), key=self._score)):
            if len(shapes) < FINALISTS:
                shapes.setdefault(tuple(self._evaluate(point).schedule.tiles[name] for name in outer), point)
        splits = (FILLING, STREAMED) if self.splits.may_stream else (FILLING,)
        points = [point._replace(parts=parts) for point in shapes.values() for parts in (point.parts, *splits)]
        if best.parts != STREAMED and best.parts > FILLING:  # Finer parts keep its reuse of L2, and even out the waves.
            points += [best._replace(parts=parts) for parts in self.splits.choices(True) if parts > best.parts]
        return map(self._evaluate, points)

    def _starts(self) -> Iterator[_Point]:
        space, options = self.space, self.options
        families = 0 if space.pinned_plans else len(self.analysis.orientations.families)
        counts = options.admitted_warps(space.warps)
        others = {name: options.choices(name)[0] for name in options.searched}
        if space.on_tensor_cores:
            widths = (n for dot in space.on_tensor_cores for n in dot.result.shape if isinstance(n, int))
            starts = (*MATMUL_STARTS, WIDE_START) if max(widths, default=0) > MATMUL_TILES[-1] else MATMUL_STARTS
            for warps, (size, plan) in itertools.product(counts, starts):
                suits_warps = warps != 12 or len(counts) == 1 or plan == MmaPartition("rows")
                if plan in space.plans(warps, False) and suits_warps:
                    tiles = {name: self._start_size(name, size) for name in space.open_tiles}
                    yield from self._by_each_instruction(_Point(warps, tiles, (plan,) * families, others), len(counts))
            for add in self.analysis.adds if families else ():
                yield from self._by_each_instruction(self._start_for(add, counts[0], others), len(counts))
            return
        contiguous = {name for name, axis in space.axes.items() if tile_symbol(axis).size in self.analysis.vectors}
        for along, across in PLAIN_STARTS:
            tiles = {name: self._start_size(name, along if name in contiguous else across) for name in space.open_tiles}
            yield _Point(counts[0], tiles, (MmaPartition("rows"),) * families, others)

    def _by_each_instruction(self, start: _Point, warp_counts: int) -> Iterator[_Point]:
        """Tensor memory's blocks of 128 rows do not suit three warpgroups."""
        yield start
        if self.machine.tensor_memory and start.plans and (start.warps != 12 or warp_counts == 1):
            yield start._replace(plans=tuple(replace(plan, in_tensor_memory=True) for plan in start.plans))

    def _start_for(self, add: Op, warps: int, others: dict[str, Any]) -> _Point:
        """The rows of an added tile are the loop's, which are too few for the warpgroups to split."""
        orientations, outer = self.analysis.orientations, self.analysis.grid.axes
        added = set(orientations.axes(add.operands[1])) if warps > 4 else None
        plans = tuple(MmaPartition("columns" if set(x) == added else "rows") for x in orientations.families)
        sizes = {name: 16 * warps if self.space.axes[name] in outer else 64 for name in self.space.open_tiles}
        return _Point(warps, {name: self._start_size(name, size) for name, size in sizes.items()}, plans, others)

    def _start_size(self, name: str, wanted: int) -> int:
        length = self.analysis.extents.longest(tile_symbol(self.space.axes[name]).size)
        return self.space.nearest(name, int(min(wanted, length)))

    def _descend(self, point: _Point, fine: bool) -> _Point:
        """The steps that gained last time are tried first, and the others only if none of those gains much."""
        gaining: list[Hashable] = []
        while True:
            steps = dict(self._neighbours(point, fine))
            gaining = self._gaining(point, {step: steps[step] for step in gaining if step in steps})
            if not gaining or self._score(steps[gaining[0]]) > LONG_STEP * self._score(point):
                gaining = self._gaining(point, steps)
            if not gaining:
                return point
            point = steps[gaining[0]]

    def _gaining(self, point: _Point, steps: Mapping[Hashable, _Point]) -> list[Hashable]:
        """The best step comes first. None leads from a schedule that fits to one that does not."""
        start = self._evaluate(point)
        allowed = (
            x for x in steps if start.estimate.excess or not is_over_a_limit(*self._plan(steps[x]), self.machine)
        )
        scores = {step: self._score(steps[step]) for step in allowed}
        return sorted((step for step in scores if scores[step] < WORTH_A_STEP * start.score), key=scores.__getitem__)

    def _neighbours(self, point: _Point, fine: bool) -> Iterator[tuple[Hashable, _Point]]:
        """Yields each with the step to it, such as the doubling of one tile."""
        choices, tiles, reach = self.space.open_tiles, point.tiles, 2 if self.space.on_tensor_cores else 4
        for name in self.options.searched:
            for value in self.options.near(name, point.others[name]):
                yield (name, value), point._replace(others=point.others | {name: value})
        for parts in self.splits.choices(False) if point.parts != STREAMED else ():
            yield ("parts", parts), point._replace(parts=parts)
        for family, own in enumerate(point.plans):
            for plan in self.space.plans_near(own, point.warps):
                yield (family, plan), point._replace(plans=(*point.plans[:family], plan, *point.plans[family + 1 :]))
        for name in choices:
            sizes = [n for n in choices[name] if 1 / reach <= n / tiles[name] <= reach]
            for size in sizes + (self.space.fine_tiles(name, tiles[name]) if fine else []):
                yield ("scale", name, size / tiles[name]), point._replace(tiles=tiles | {name: size})
        for grown, shrunk in itertools.permutations(choices, 2):  # Unlike a single change, this keeps the footprint.
            if tiles[grown] * 2 in choices[grown] and tiles[shrunk] // 2 in choices[shrunk]:
                traded = tiles | {grown: tiles[grown] * 2, shrunk: tiles[shrunk] // 2}
                yield ("trade", grown, shrunk), point._replace(tiles=traded)
        if self.space.on_tensor_cores:  # Each number of warps has starts of its own.
            return
        for warps in self.space.warps:
            yield ("warps", warps / point.warps), point._replace(warps=warps)
            for name in choices if warps in (2 * point.warps, point.warps // 2) else ():  # Each thread keeps its share.
                size = self.space.nearest(name, tiles[name] * warps // point.warps)
                yield ("warps", warps / point.warps, name), point._replace(warps=warps, tiles=tiles | {name: size})

    def _seconds(self, point: _Point) -> float:
        return self._evaluate(point).estimate.cost

    def _score(self, point: _Point) -> float:
        return self._evaluate(point).score

    def _evaluate(self, point: _Point) -> Candidate:
        return self._priced(self._plan(point)[1], point)

    def _plan(self, point: _Point) -> tuple[Footprint, Schedule]:
        if (found := self._plans.get(key := point.key)) is None:
            found = self._plans[key] = self._complete(point)
        return found

    def _complete(self, point: _Point) -> tuple[Footprint, Schedule]:
        """The footprint is without the split."""
        space = self.space
        plans = space.pinned_plans or [self.analysis.orientations.plan(dot, point.plans) for dot in space.matmuls]
        plans = list(map(legal_plan, space.matmuls, plans))
        sizes, names = space.rounded(point.tiles, plans, point.warps), tuple(map(str, plans))
        footprint = self._unsplit_footprint(sizes, point.warps, names)
        if (key := (footprint, *point.others.values())) not in self._unsplit:
            searched = decide(_UNDECIDED, tiles=sizes, warps=point.warps, products=names, **point.others)
            self._unsplit[key] = self.options.complete(footprint, searched)
        return footprint, self.splits.apply(footprint, self._unsplit[key], point.parts)

    def _priced(self, schedule: Schedule, point: _Point) -> Candidate:
        if (found := self._known.get(schedule)) is None:
            footprint = self._footprint_for(schedule)
            self.tried.append(found := Candidate(schedule, estimate(footprint, schedule, self.machine), footprint))
            self._known[schedule], self._points[schedule] = found, point
        return found

    def _footprint_for(self, schedule: Schedule) -> Footprint:
        return self._unsplit_footprint(schedule.tiles, schedule.warps or 0, schedule.products or ()).split(schedule)

    def _unsplit_footprint(self, sizes: Mapping[str, int], warps: int, plans: Sequence[str]) -> Footprint:
        """Schedules with the same tiles, warps and partitions share one, with all that it has worked out."""
        if (key := (warps, *sizes.values(), *plans)) in self._footprints:
            return self._footprints[key]
        if self.typical:
            footprint = self.typical._unsplit_footprint(sizes, warps, plans).at(self.analysis)
        else:
            steps: dict[Symbol, int] = {tile_symbol(self.space.axes[name]): size for name, size in sizes.items()}
            footprint = Footprint(self.analysis, warps, steps, list(map(MmaPartition.named, plans)))
        return self._footprints.setdefault(key, footprint)
