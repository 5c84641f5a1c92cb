"""Chooses the intermediates to store, by a local search on predicted time.

It starts from the most fused draft. Where launches are far from their floor, it tries storing one more array, storing
all the candidates at once, and one kernel for each op. After each gain it tries fusing the arrays nearby again. A move
replans only the launches that it touches, and each array is stored and fused again at most once, so the search takes
time in proportion to the program. All that goes by estimates. Last, a GPU's scheduler settles the close calls.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Value
from tkdsl.lowering.fusion.cost_model.array_costs import ABOUT_AS_FAST, GIB, duration
from tkdsl.lowering.fusion.cost_model.launch_costs import copies
from tkdsl.lowering.fusion.cost_model.prices import NEAR
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.partition.arrays import INDEX_MAPS, REDUCING_OPS, Output, is_elementwise
from tkdsl.lowering.fusion.partition.drafts import Draft, Drafter
from tkdsl.lowering.fusion.sizing import byte_count

CLEAR_GAIN = 1.1  # Storing an array must save more time than the model may be wrong by.
SPARE_MEMORY = 16 * GIB  # One kernel for each op is no candidate if it needs a larger intermediate than this.
WORTH_TWICE_THE_TIME = 4 * GIB  # to avoid an intermediate this large
# Once this many ops and nodes have been planned, a move is tried only if it might save the time of so many launches.
FREE_EFFORT, HIGH_STAKES = 3000, 10
PATIENCE = 6  # times the effort of planning some launches, that may go into single moves on them
WORTH_TIMING = 0.2  # The scheduler is asked only about launches that take this share of the time of all.


class _Move(NamedTuple):
    store: Sequence[Value] = ()
    fuse: Sequence[Value] = ()
    is_cut: bool = False  # whether it stores an array through which all the work before it passes


def search(outputs: Sequence[Output], drafter: Drafter) -> tuple[Draft, dict[Value, str]]:
    """Returns the best draft, and the arrays that it stores by choice, each with the reason."""
    draft, chosen = drafter.draft(outputs), dict[Value, str]()
    for may_fuse in (True, False):
        state = _Search(drafter, replace(draft, forced=chosen | draft.forced), may_fuse)
        if not state.run():
            break
        draft, chosen = drafter.draft(outputs, state.reasons), state.reasons
        # Planned as a whole, the launches may be grouped otherwise than they were in the moves, and lose by it.
        if drafter.prices.seconds(*draft.nests) <= CLEAR_GAIN * drafter.prices.seconds(*state.nests):
            break
    return draft, chosen


class _Search:
    def __init__(self, drafter: Drafter, first: Draft, may_fuse: bool) -> None:
        self.may_fuse = may_fuse
        self.drafter, self.arrays, self.costs = drafter, drafter.arrays, drafter.costs
        self.prices, self.rates = drafter.prices, drafter.sizing.chip.rates
        self.reasons: dict[Value, str] = {}  # the arrays that are stored now, and may be fused again
        self.forced: set[Value] = set()
        self.held_in: dict[Value, Value] = {}  # the array in each of their buffers
        self.nests: dict[Nest, int] = {}  # the launches now, each with its age
        self.computing: dict[Value, set[Nest]] = defaultdict(set)
        self.touching: dict[Value, set[Nest]] = defaultdict(set)  # for each buffer
        self.unvisited: list[Nest] = []
        self.made: set[tuple[Value, bool]] = set()  # each array that a move has stored, or fused
        self.worth_timing = math.inf  # The scheduler settles close calls between launches that take longer.
        self.age = 0
        self._adopt(first, [], {}, ())

    def run(self) -> bool:
        """Returns whether anything has changed."""
        unchanged = set(self.nests)
        for group in self._visits():
            if not any(map(self._try, self._stores(group))) and not unchanged.issuperset(group):
                any(map(self._try, self._fusions(group)))
        if self.prices.timer and self.prices.timer.is_complete:
            self.unvisited = sorted(self.nests, key=self.prices.seconds)
            self.worth_timing = WORTH_TIMING * self.prices.seconds(*self.nests)
            for group in self._visits():
                any(map(self._try, self._close_calls(group)))
        for value in self.reasons:
            del self.arrays.stored[value]
        return bool(self.made)

    def _visits(self) -> Iterator[list[Nest]]:
        """Yields groups of launches until every launch has been in one, those that moves make meanwhile included."""
        visited: set[Nest] = set()
        while self.unvisited:
            if (nest := self.unvisited.pop()) in self.nests and nest not in visited:
                visited.update(group := self._group([nest]))
                yield group

    def _adopt(self, draft: Draft, old: Iterable[Nest], chosen: dict[Value, str], fused: Iterable[Value]) -> None:
        earlier = {value: self.reasons.pop(value) for value in fused}
        for value in earlier:
            del self.arrays.stored[value]
        self.forced = self.forced - earlier.keys() | draft.forced.keys()
        for value, reason in (draft.forced | chosen).items():
            self.reasons[value] = reason
            window = self.arrays.stored[value] = self.drafter.window_of(value)
            self.held_in[window.memory] = value
        for nest in old:
            del self.nests[nest]
            for index in self._indices(nest):
                index.discard(nest)
        for nest in draft.nests:
            self.age += 1
            self.nests[nest] = self.age
            for index in self._indices(nest):
                index.add(nest)
        self.unvisited += draft.nests

    def _indices(self, nest: Nest) -> Iterator[set[Nest]]:
        yield from (self.computing[value] for value in nest.fused)
        yield from (self.touching[memory] for memory in nest.sources | nest.written)

    def _group(self, nests: Iterable[Nest]) -> list[Nest]:
        """Returns `nests` with the launches that share a reduction with them, since they must agree on its order."""

        def sharing(nest: Nest) -> Iterator[Nest]:
            return (other for value in self._reductions([nest]) for other in self.computing[value])

        return sorted(reachable(nests, sharing), key=self.nests.__getitem__)

    def _fused(self, nests: Iterable[Nest]) -> list[Value]:
        return sorted({value for nest in nests for value in nest.fused}, key=self.arrays.position.__getitem__)

    def _reductions(self, nests: Iterable[Nest]) -> list[Value]:
        return [x for nest in nests for x in nest.fused if self.arrays.definitions[x].name in REDUCING_OPS]

    def _stored_near(self, nests: Iterable[Nest]) -> list[Value]:
        """Returns the arrays that `nests` load or store, and that may be fused again."""
        found = {self.held_in.get(memory) for nest in nests if self.may_fuse for memory in nest.sources | nest.written}
        values = (value for value in found if value and value in self.reasons and (value, False) not in self.made)
        return sorted(values, key=self.arrays.position.__getitem__)

    def _fusions(self, group: Sequence[Nest]) -> Iterator[_Move]:
        largest_first = sorted(self._stored_near(group), key=self.costs.nbytes, reverse=True)
        return (_Move(fuse=[value]) for value in self._with_patience(largest_first, group))

    def _close_calls(self, group: Sequence[Nest]) -> Iterator[_Move]:
        """Yields the moves that estimates get wrong most often: cuts, and fusing what they chose to store."""
        if self._can_settle(group):
            cuts = (value for value in self._candidates(group) if self._is_cut(value, group))
            yield from (_Move([value], is_cut=True) for value in self._with_patience(cuts, group))
            yield from (move for move in self._fusions(group) if self.forced.isdisjoint(move.fuse))

    def _can_settle(self, nests: Sequence[Nest]) -> bool:
        return self.prices.seconds(*nests) > self.worth_timing and self.prices.can_settle(nests)

    def _with_patience(self, values: Iterable[Value], group: Sequence[Nest]) -> Iterator[Value]:
        """Yields `values` until trying them has taken several times the effort of planning `group`."""
        size = sum(len(nest.fused) + len(nest.nodes) for nest in group)
        limit = max(FREE_EFFORT, self.drafter.effort + PATIENCE * size)
        return itertools.takewhile(lambda _: self.drafter.effort < limit, values)

    def _stores(self, group: Sequence[Nest]) -> Iterator[_Move]:
        if not ((candidates := self._candidates(group)) or self._reductions(group)):
            return  # Fused elementwise ops do no more work than they would apart, whatever their sizes.
        matters = (ABOUT_AS_FAST - 1) * self.prices.seconds(*group)
        forced = [x for x in self._stored_near(group) if x in self.forced and self.costs.storing(x) > matters]
        for value in self._with_patience(candidates, group):
            # Storing a small array may remove the need to store a larger one, though it gains nothing in itself.
            larger = [other for other in forced if self.costs.nbytes(other) > self.costs.nbytes(value)]
            yield _Move([value], larger, self._is_cut(value, group))
        if candidates[1:]:
            yield _Move(candidates)
        if not self.drafter.within:
            kernels = filter(self.costs.is_kernel, self._fused(group))
            yield _Move([value for value in kernels if self._may_store(value) and value not in self.drafter.wanted])

    def _is_cut(self, value: Value, group: Sequence[Nest]) -> bool:
        """Whether storing `value` parts two reductions, and repeats nothing larger than itself."""
        arrays, fused = self.arrays, set(self._fused(group))
        if not arrays.is_pending(value) or not arrays.has_reduction(value):
            return False
        outputs = (output.value for nest in group for output in nest.outputs)
        after = arrays.upstream(outputs, lambda x: x in fused and x is not value)
        shared = set(arrays.upstream([value])).intersection(after)
        reduces = any(arrays.definitions[x].name in REDUCING_OPS for x in after)
        return reduces and all(self.costs.elements(x) <= self.costs.elements(value) for x in shared)

    def _may_store(self, value: Value) -> bool:
        return self.arrays.is_pending(value) and value in self.drafter.users and (value, True) not in self.made

    def _candidates(self, group: Sequence[Nest]) -> list[Value]:
        """Returns the arrays that may be worth storing: those that are computed repeatedly first, and last to first.

        They are the reductions with their epilogues, and what is computed for a matmul or a gather to read.
        """
        arrays, found = self.arrays, dict[Value, bool]()
        repeated = {value for nest in group for value in _repeated_reductions(nest)}
        only_result = self._only_result(group)
        for value in self._fused(group):
            op = arrays.definitions[value]
            if op.name in (*REDUCING_OPS, "sort") and value is not only_result and arrays.is_pending(value):
                best = self.drafter.best_to_store(value)
                found[best] = found.get(best) or value in repeated or len(self.computing[value]) > 1
            if op.name in ("dot", "take"):
                for source in filter(None, map(self._computed_source, op.operands[: 2 if op.name == "dot" else 1])):
                    found.setdefault(source, False)
        return sorted(filter(self._may_store, found), key=lambda x: (found[x], arrays.position[x]), reverse=True)

    def _only_result(self, group: Sequence[Nest]) -> Value | None:
        """Returns the reduction that a lone launch computes once and stores, with no more than an epilogue."""
        arrays, output = self.arrays, group[0].outputs[0].value
        if group[1:] or group[0].outputs[1:]:
            return None
        ops = (arrays.definitions[value] for value in reversed(group[0].fused))
        last = next((op for op in ops if not is_elementwise(op) and op.name not in ("arrange", "load")), None)
        is_alone = last and len(self._reductions(group)) == 1
        return last.result if last and is_alone and arrays.volume(last.result) == arrays.volume(output) else None

    def _computed_source(self, value: Value) -> Value | None:
        """Looks through views and widening casts, which cost nothing to repeat. Returns None for a plain load."""
        while self.arrays.is_pending(value):
            op = self.arrays.definitions[value]
            widens = op.name == "cast" and op.operands[0].dtype.itemsize < value.dtype.itemsize
            if op.name not in INDEX_MAPS and not widens:
                return None if op.name in ("load", "iota", "exchange") or "sliding" in op.attributes else value
            value = op.operands[0]
        return None

    def _try(self, move: _Move) -> bool:
        """Makes `move` if it gains."""
        drafter, boundaries = self.drafter, self.drafter.boundaries
        try:
            touched = [*(self.computing[x] for x in move.store), *(self.touching[self._buffer(x)] for x in move.fuse)]
            old = self._group(set().union(*touched))
            if not old or not self._is_worth_drafting(old, move):
                return False
            drafter.boundaries = boundaries | {self._buffer(move.store[0])} if move.is_cut else boundaries
            draft = drafter.draft([output for nest in old for output in nest.outputs], move.store, move.fuse)
            times = self._gain(old, draft, move)
        except CompileError:  # Nothing bounds the size of a buffer, for example.
            times = None
        if not times:
            drafter.boundaries = boundaries
            return False
        if self.worth_timing < math.inf:  # The scheduler's word is final.
            self.made.update((value, False) for value in move.store)
        chosen = {value: self._reason(value, *times) for value in move.store}
        self.made.update((value, value in chosen) for value in {*move.store, *move.fuse} - draft.forced.keys())
        self._adopt(draft, old, chosen, move.fuse)
        return True

    def _gain(self, old: Sequence[Nest], draft: Draft, move: _Move) -> tuple[float, float] | None:
        """Returns the times before and after `move`, if it is better."""
        prices, unfused = self.prices, self._unfused_seconds(old)
        is_losing = max(prices.seconds(*old), prices.seconds(*draft.nests)) > unfused  # No rent justifies that.
        rented = ((), ()) if is_losing else (move.fuse, [*move.store, *draft.forced])
        changed = [x for x in old if x not in draft.nests], [x for x in draft.nests if x not in old]

        def totals(timer: Callable[..., float]) -> list[float]:
            return [timer(*nests) + self._rent(values, old, timer) for nests, values in zip(changed, rented)]

        timer, margin = prices.seconds, CLEAR_GAIN if move.store else 1
        before, after = totals(timer)
        if self.worth_timing < math.inf:
            # Blocks that have to share a nest of reductions get fewer schedules, which suit less of their class.
            was_split, is_split = (any(prices.estimate(x).hangs_on_split for x in nests) for nests in changed)
            doubt = NEAR**2 if was_split and not is_split else NEAR
            if not (after < before * doubt and self._can_settle(changed[0])):
                return None
            timer, margin = prices.checked, ABOUT_AS_FAST if move.store or (is_split and not was_split) else 1
            before, after = totals(timer)
        return (timer(*changed[0]), timer(*changed[1])) if after * margin < before else None

    def _buffer(self, value: Value) -> Value:
        return self.drafter.window_of(value).memory

    def _rent(self, values: Iterable[Value], old: Sequence[Nest], timer: Callable[..., float]) -> float:
        """Against the scheduler's times, memory can justify only a slowdown in proportion to its size.

        That is its size in the largest call of the variant, which is the one that may run out of memory.
        """
        sizing, sizes = self.drafter.sizing, {value: byte_count(self._buffer(value)) for value in values}
        rent = sum(self.costs.rent(value, sizing.typical(nbytes)) for value, nbytes in sizes.items())
        if rent and self.worth_timing < math.inf and self.prices.seconds(*old) > self.worth_timing:
            return min(rent, timer(*old) * sum(map(sizing.largest, sizes.values())) / WORTH_TWICE_THE_TIME)
        return rent

    def _is_worth_drafting(self, old: Sequence[Nest], move: _Move) -> bool:
        """Bounds what `move` could gain, which is far quicker than planning it."""
        drafter = self.drafter
        stake = 0 if drafter.effort < FREE_EFFORT else HIGH_STAKES * self.rates.launch_seconds
        if not move.store:
            return sum(map(self.costs.storing, move.fuse)) > stake
        # A cut leaves simpler launches, which the scheduler may prefer even where the estimates do not.
        margin = 1 / NEAR if move.is_cut and self._can_settle(old) else CLEAR_GAIN
        seconds, floor = self.prices.seconds(*old), self._floor(old, move) * margin
        if seconds > self._unfused_seconds(old):
            return seconds > floor
        freed, rent = (self._rent(values, old, self.prices.seconds) for values in (move.fuse, move.store))
        return seconds + freed > floor + rent + stake

    def _floor(self, old: Sequence[Nest], move: _Move) -> float:
        """Returns the least time of any plan that makes these stores."""
        drafter, prices = self.drafter, [self.prices.estimate(nest) for nest in old]
        count = copies(drafter.within, drafter.sizing)
        traffic = {memory: nbytes for price in prices for memory, nbytes in price.traffic.items()}
        for value in move.fuse:
            traffic.pop(self._buffer(value), None)
        memory = (sum(traffic.values()) + 2 * count * sum(map(self.costs.nbytes, move.store))) / self.rates.memory
        # The launches' count misses what they share or what a gather repeats, and the ops' count misses online steps.
        by_ops = count * self.costs.arithmetic(self._fused(old)) * (1 if old[1:] else 2)
        arithmetic = min(sum(price.needed for price in prices), by_ops)
        launches = max(len(old) - len(move.fuse), 1) + 1
        return launches * self.prices.launch_seconds + max(arithmetic, memory)

    def _unfused_seconds(self, nests: Sequence[Nest]) -> float:
        values = list(filter(self.costs.is_kernel, self._fused(nests)))
        if self.drafter.within or any(self.costs.nbytes(value) > SPARE_MEMORY for value in values):
            return float("inf")
        return NEAR * self.costs.one_kernel_each(values)

    def _reason(self, value: Value, before: float, after: float) -> str:
        readers, drafter = self.computing[value], self.drafter
        if len(readers) > 1:
            cause = "more than one launch would compute it"
        elif any(self.prices.estimate(nest).workers < drafter.sizing.chip.workers / 2 for nest in readers):
            cause = "the launch that would compute it leaves most of the machine idle"
        elif any(self.prices.estimate(nest).hangs_on_tiles for nest in readers):
            cause = "the launch that would compute it repeats work"
        else:
            cause = "the launch that would compute it runs less efficiently than two"
        return f"{cause}, so storing it cuts a predicted {duration(before)} to {duration(after)}"


def _repeated_reductions(nest: Nest) -> Iterator[Value]:
    """Yields the reductions that `nest` computes inside a loop, or a grid, along an axis that they do not have."""
    for node in (node for node in nest.nodes if node.op in ("reduce", "scanned")):
        if any(axis.length != 1 for axis in {*nest.grid, *node.domain.enclosing_axes()} - node.axes):
            yield node.array.source
