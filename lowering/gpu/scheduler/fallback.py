"""Lowers each grid by its best schedule, and falls back to another where the cost model has missed a limit."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Stage
from tkdsl.ir.ops.scheduled import layout_of, programs_of
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.dependent_launch import Neighbours, neighbours_of
from tkdsl.lowering.gpu.memory.counter_clearing import clear_counters
from tkdsl.lowering.gpu.memory.shared_allocation import DoesNotFit
from tkdsl.lowering.gpu.mma.partition import suits_tensor_cores
from tkdsl.lowering.gpu.outlining import inline, outline
from tkdsl.lowering.gpu.passes import lower_grid, prepare_for_gpu
from tkdsl.lowering.gpu.scheduler.alternatives import Version, alternatives_to
from tkdsl.lowering.gpu.scheduler.cluster_search import rank_with_clusters
from tkdsl.lowering.gpu.scheduler.cost_model import Estimate, estimate
from tkdsl.lowering.gpu.scheduler.options import Refused
from tkdsl.lowering.gpu.scheduler.row_classes import RowBound, classify_rows
from tkdsl.lowering.gpu.scheduler.search import Candidate, TooManyRegisters
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.tensor_memory.turns import NeedsLockstep
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.lowering.performance_warnings import note_performance_warning
from tkdsl.lowering.schedule import Pins, Schedule, named_tiles
from tkdsl.lowering.schedule_matching import is_tuned, pins_for, warn_of_unused

MOST_ASSEMBLIES = 6
LIGHTER = 0.92  # A schedule that needs nearly as many registers would spill as well.
LONGEST_IN_REGISTERS = 384  # elements of one tile in a thread; more would spill, after minutes in NVRTC
ALIKE = 0.2  # Tile sizes that differ by less than this fraction would be timed alike.
WEIGHTY = 0.4  # of a call's time. A shorter grid's alternatives would gain the call less than a tenth.


class Verdict(NamedTuple):
    """What ptxas reports for one grid. A smaller tuple is better."""

    spill_bytes: int = 0  # per thread
    serialised: bool = False  # whether it added waits of its own to the MMAs


class _Attempt(NamedTuple):
    lowered: Function
    ranked: list[Candidate]  # The first is the one that was lowered.


class Lowering:
    @room_for_passes()
    def __init__(self, function: Function, assumptions: Assumptions, machine: Machine, pins: Pins) -> None:
        assumptions.is_pinned = any(pin != Schedule() for pin in pins)
        classify_rows(function, assumptions)
        self.prepared = prepare_for_gpu(function, assumptions, machine, pins)
        self.assumptions = assumptions
        self.grids: list[GridLowering] = []
        each, refusals = pins_for(self.prepared, pins), Counter[str]()
        neighbours = neighbours_of(self.prepared) if machine.dependent_launch else {}
        for op, pin in zip(self.prepared.grids(), each):
            grid = GridLowering(outline(self.prepared, op), f"grid{len(self.grids)}.", pin, assumptions, machine)
            grid.neighbours = neighbours.get(op, Neighbours())
            # A schedule that all the grids share may hold decisions that only some of them can take.
            while refused := grid.rank():
                refusals[refused.decision] += 1
                if len(pins) > 1 or refusals[refused.decision] == len(each):
                    if not is_tuned(pins):
                        raise refused
                    warn_of_unused(pins, f"`{refused.decision}`", refused.message)
                dropped: dict[str, Any] = {refused.decision: None}
                grid.pin = replace(grid.pin, **dropped)
            self.grids.append(grid)
        self.alternatives = self._alternatives()

    def _alternatives(self) -> list[GridLowering]:
        """Further schedules for other sizes of the class, where a grid takes enough of the call for those to count."""
        total = sum(grid.ranked[0].estimate.cost for grid in self.grids)
        weighty = (grid for grid in self.grids if grid.ranked[0].estimate.cost >= WEIGHTY * total)
        return [other for grid in weighty for other in grid.alternatives()]

    def chosen(self, sizes: Mapping[Symbol, int]) -> tuple[GridLowering, ...]:
        """For each grid, the schedule that is predicted to be quickest at these sizes, of those that ptxas passes."""
        exact, chosen = Assumptions(dict(sizes), for_call=False), []
        for grid in self.grids:
            rivals = [x for x in self.alternatives if x.op is grid.op and x.serves(sizes) and x.is_sound]
            chosen.append(min(grid, *rivals, key=lambda x: x.estimate_at(exact).cost) if rivals else grid)
        return tuple(chosen)

    def run(self, assemble: Callable[[Function], Sequence[Verdict]] | None = None) -> Function:
        """With `assemble`, a grid that ptxas spills or serialises is retried, and keeps its best attempt."""
        unsettled, assemblies = self.every(), 0
        while unsettled:
            unsettled = [grid for grid in unsettled if grid.lower_or_fall_back()]
            if not unsettled and assemble:
                assemblies += 1
                verdicts = zip(self.every(), assemble(self.joined(self.every())))
                may_retry = self.grids if assemblies < MOST_ASSEMBLIES else ()
                unsettled = [grid for grid, verdict in verdicts if grid.judge(verdict, grid in may_retry)]
        for grid in self.grids:
            grid.attempt = grid.judged[min(grid.judged)] if grid.judged else grid.attempt
        return self.joined(self.general())

    def every(self) -> list[GridLowering]:
        """Each grid and its alternatives, from the tightest bound on its rows."""
        each = ([grid, *(x for x in self.alternatives if x.op is grid.op)] for grid in self.grids)
        return [x for own in each for x in sorted(own, key=lambda x: x.bound.most if x.bound else math.inf)]

    def general(self) -> tuple[GridLowering, ...]:
        """Those that serve the whole class, when there is no cost model to choose."""
        return tuple(x for x in self.every() if x in self.grids or (x.bound and x.is_sound))

    def joined(self, grids: Sequence[GridLowering]) -> Function:
        """The host program with these launches. One with a bound comes with a test, unless it is its grid's last."""
        bodies = defaultdict[Op, list[Op]](list)
        for grid in reversed(grids):
            ops, later = grid.attempt.lowered.body.ops[:-1], bodies[grid.op]
            bodies[grid.op] = grid.bound.either(ops, later) if grid.bound and later else ops + later
        clear_counters(joined := replace(self.prepared, body=inline(self.prepared.body, bodies), stage=Stage.SCHEDULED))
        return joined

    def shortlist(self, count: int) -> list[Pins]:
        """Whole-kernel schedules to time: each changes one grid, and those that may gain most come first."""
        self.run()
        candidates = [grid.best(count) for grid in self.chosen(self.assumptions.known)]
        first = [best[0].schedule for best in candidates]
        changes = [
            (rank, -best[0].estimate.seconds, grid, candidate.schedule)
            for grid, best in enumerate(candidates)
            for rank, candidate in enumerate(best[1:])
        ]
        changes.sort(key=lambda change: change[:3])
        others = ((*first[:grid], schedule, *first[grid + 1 :]) for *_, grid, schedule in changes)
        return [tuple(first), *others][:count]


class GridLowering:
    """One grid's schedules, best first. Each remedy returns a new list of them, which is empty if it does not apply."""

    attempt: _Attempt
    neighbours = Neighbours()
    bound: RowBound | None = None  # on the calls that it serves

    def __init__(self, outlined: Function, label: str, pin: Schedule, assumptions: Assumptions, machine: Machine):
        self.outlined, self.label, self.pin, self.assumptions, self.machine = outlined, label, pin, assumptions, machine
        (self.op,) = outlined.grids()
        self.ranked: list[Candidate] = []
        self.judged: dict[Verdict, _Attempt] = {}
        self.last_resorts = iter((self._with_halved_tiles, self._without_tensor_cores))

    def alternatives(self) -> Iterator[GridLowering]:
        best = Version(self.outlined, self.assumptions, self.ranked)
        for i, (outlined, assumptions, ranked, bound) in enumerate(alternatives_to(best, self.machine)):
            other = GridLowering(outlined, f"{self.label}other{i}.", self.pin, assumptions, self.machine)
            other.op, other.neighbours, other.ranked, other.bound = self.op, self.neighbours, ranked, bound
            yield other

    def serves(self, sizes: Mapping[Symbol, int]) -> bool:
        return not self.bound or self.bound.admits(sizes)

    @property
    def is_sound(self) -> bool:
        """Whether ptxas has no complaint."""
        return not any(min(self.judged, default=()))

    def estimate_at(self, sizes: Assumptions) -> Estimate:
        first = (self.attempt.ranked if self.judged else self.ranked)[0]
        return first.at_actual_sizes(sizes, self.machine).estimate

    def rank(self) -> Refused | None:
        try:
            self.ranked = rank_with_clusters(self.outlined, self.pin, self.assumptions, self.machine)
        except Refused as error:
            return error
        except TooManyRegisters:
            if not self._fall_back([self._without_tensor_cores]):
                raise
        return None

    def lower_or_fall_back(self) -> bool:
        """Returns whether the grid has fallen back to another schedule, and so has to be lowered again."""
        try:
            lowered = lower_grid(self.outlined, self.ranked[0].schedule, self.machine, self.neighbours, self.label)
        except NeedsLockstep:  # The estimate does not see the barriers of layout conversions.
            self.pin = replace(self.pin, pingpong=False)
            self.ranked = rank_with_clusters(self.outlined, self.pin, self.assumptions, self.machine)
            return True
        except DoesNotFit:  # Layout conversions take shared memory that the estimate does not see.
            if self._fall_back([self._smaller, self._with_halved_tiles, self._without_tensor_cores]):
                return True
            if not self.judged:
                raise
            self.ranked = self.attempt.ranked[:1]
            return False
        self.attempt = _Attempt(lowered, self.ranked)
        # A layout may repeat a padded tile in many threads, which the estimate does not see either.
        return _longest_in_registers(lowered.grids()[0]) > LONGEST_IN_REGISTERS and self._fall_back(self.last_resorts)

    def judge(self, verdict: Verdict, may_retry: bool) -> bool:
        """Records ptxas's verdict, and returns whether the grid has fallen back to another schedule."""
        self.judged.setdefault(verdict, self.attempt)
        remedies = [self._lighter] if verdict.spill_bytes else [self._with_less_overlap, self._lighter]
        return may_retry and any(verdict) and self._fall_back(remedies)

    def best(self, count: int) -> list[Candidate]:
        """The schedule that was built, and the best of the others that fit and that differ from each other."""
        lowered, (first, *rest) = self.attempt
        chosen = [self._repriced(first, _as_built(first.schedule, lowered.grids()[0]))]
        for candidate in (c for c in rest if not c.estimate.excess):
            if len(chosen) < count and not any(_alike(candidate.schedule, other.schedule) for other in chosen):
                chosen.append(candidate)
        return chosen

    def _fall_back(self, remedies: Iterable[Callable[[], list[Candidate]]]) -> bool:
        ranked = next((ranked for remedy in remedies if (ranked := remedy())), [])
        self.ranked = ranked or self.ranked
        return bool(ranked)

    def _repriced(self, candidate: Candidate, schedule: Schedule) -> Candidate:
        return replace(candidate, schedule=schedule, estimate=estimate(candidate.footprint, schedule, self.machine))

    def _changed(self, **decisions: Any) -> list[Candidate]:
        first, *rest = self.ranked
        return [self._repriced(first, replace(first.schedule, **decisions)), *rest]

    def _smaller(self) -> list[Candidate]:
        first, *rest = self.ranked
        if self.pin.staging is None and first.schedule.staging:
            return self._changed(staging=first.schedule.staging - 1)
        if self.pin.depth is None and (depth := first.schedule.depth or 0) > 2:
            return self._changed(depth=depth - 1)
        hopeful = (c for c in rest if c.estimate.shared_bytes <= 2 * self.machine.shared_bytes)
        return [c for c in hopeful if _is_smaller(c.estimate, first.estimate)]

    def _lighter(self) -> list[Candidate]:
        first, *rest = self.ranked
        return [c for c in rest if c.estimate.pressure <= LIGHTER * first.estimate.pressure]

    def _with_less_overlap(self) -> list[Candidate]:
        """Gives up one of the unpinned decisions that keep MMAs in flight. Software pipelining needs `overlap`."""
        for name in ("lazy_rescale",) if self.pin.stagger else ("lazy_rescale", "stagger", "overlap"):
            if getattr(self.ranked[0].schedule, name) and not getattr(self.pin, name):
                return self._changed(**{name: False})
        return []

    def _with_halved_tiles(self) -> list[Candidate]:
        pin, sizes = self.pin, self.ranked[0].schedule.tiles
        spans = {name: axis.range for name, axis in named_tiles(self.op).items() if name not in pin.tiles}
        units = {name: span.multiple_of for name, span in spans.items() if not span.step}
        halved = {name: max(sizes[name] // 2 // unit, 1) * unit for name, unit in units.items()}
        if halved.items() <= sizes.items():
            return []
        return rank_with_clusters(
            self.outlined, replace(pin, tiles={**pin.tiles, **halved}), self.assumptions, self.machine
        )

    def _without_tensor_cores(self) -> list[Candidate]:
        """Tensor cores pad a matmul's axes, and with them every other tile that has those axes."""
        if self.pin != Schedule() or not any(map(suits_tensor_cores, matmuls := matmuls_of(self.op))):
            return []
        if any("encodings" in dot.attributes for dot in matmuls):  # Nothing else could decode their operands.
            return []
        hint = "its padded axes make other tiles too large; compute it in a grid of its own"
        note_performance_warning("a matmul in this grid misses the tensor cores", self.op.location, hint)
        self.pin = Schedule(products=("scalar",) * len(matmuls))
        return rank_with_clusters(self.outlined, self.pin, self.assumptions, self.machine)


def _as_built(schedule: Schedule, grid: Op) -> Schedule:
    """`schedule` without the decisions that the passes found nothing to apply to."""
    names = {op.name for op in grid.walk()}
    return replace(
        schedule,
        depth=schedule.depth if grid["channels"] else grid.attributes.get("prefetch_depth"),
        stagger=schedule.stagger and "software_pipelined" in grid.attributes,
        pingpong=schedule.pingpong and ("pingpong_wait" in names or any(c.turns > 1 for c in grid["channels"])),
        lazy_rescale=schedule.lazy_rescale and not names.isdisjoint(("rescale", "rescale_slot", "rescale_rows")),
        slack=schedule.slack and "has_slack" in grid.attributes,
        rescaling_warps=schedule.rescaling_warps and "rescale_rows" in names,
        polynomial=schedule.polynomial and schedule.polynomial * any("degree" in x.attributes for x in grid.walk()),
        pairs=schedule.pairs and "pairs" in grid.attributes,
        registers=max(role.registers for role, _ in programs_of(grid) if role.computes) or None,
        queue=grid["rasterization"].queue,
        cluster=1 if schedule.merge == "cluster" else grid["rasterization"].cluster,
        staging=schedule.staging if "tma_store" in names else 0,
    )


def _longest_in_registers(grid: Op) -> int:
    return max((layout_of(value).register_count for op in grid.walk() for value in op.results), default=0)


def _is_smaller(a: Estimate, b: Estimate) -> bool:
    """The largest tile counts first, because a layout conversion may put any tile in shared memory."""
    return a.largest_tile < b.largest_tile or (a.largest_tile == b.largest_tile and a.shared_bytes < b.shared_bytes)


def _alike(a: Schedule, b: Schedule) -> bool:
    near = all(abs(size - b.tiles[name]) < ALIKE * size for name, size in a.tiles.items())
    decisions = ["warps", "products", "stagger", "pingpong", "lazy_rescale", "blocks", "queue", "cluster", "split"]
    decisions += ["polynomial", "rescaling_warps"]
    same = all(getattr(a, name) == getattr(b, name) for name in decisions)
    return near and same and bool(a.staging) == bool(b.staging)
