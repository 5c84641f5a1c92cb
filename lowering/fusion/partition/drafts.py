"""Drafts the launches for a given choice of stored arrays. A draft changes nothing until it is adopted.

Beyond the arrays that it is given, a draft stores only those that it must: what no nest can hold, sums that would be
added up in two orders, and results that overwrite their own inputs.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tkdsl.errors import CompileError
from tkdsl.ir.core import Op, Value
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.fusion.cost_model.array_costs import ABOUT_AS_FAST, ArrayCosts
from tkdsl.lowering.fusion.cost_model.prices import Prices
from tkdsl.lowering.fusion.loop_nests.elements import Indices, MustStore
from tkdsl.lowering.fusion.loop_nests.indices import gathered_axis
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.planning import Planner
from tkdsl.lowering.fusion.partition.arrays import Output
from tkdsl.lowering.fusion.partition.horizontal_fusion import HorizontalFusion
from tkdsl.lowering.fusion.partition.materialization import best_to_store
from tkdsl.lowering.fusion.partition.summation_order import SUMMED_TWICE, summed_in_two_orders

MARKS = ("ordered", "gather_by_reduction")  # the attributes that give a sum one order


@dataclass
class Draft:
    nests: list[Nest] = field(default_factory=list)  # in the order of their launches
    forced: dict[Value, str] = field(default_factory=dict)  # the arrays that had to be stored, and why
    marks: list[tuple[Op, str]] = field(default_factory=list)


class Drafter:
    """Plans the launches of one set of outputs. It remembers each launch, so similar drafts cost little."""

    def __init__(self, costs: ArrayCosts, prices: Prices, scratch: Scratch, wanted: set[Value]) -> None:
        self.costs, self.prices, self.scratch, self.within, self.wanted = costs, prices, scratch, prices.within, wanted
        self.arrays, self.sizing = costs.arrays, costs.sizing
        self.values = self.arrays.upstream(wanted)
        self.users: dict[Value, list[Value]] = {}
        for value in self.values:
            for operand in self.arrays.definitions[value].operands:
                self.users.setdefault(operand, []).append(value)
        self.overwritten: set[Value] = set()  # memory that the outputs both read and write
        self.boundaries: set[Value] = set()  # memory whose readers do not share the launch that writes it
        self.effort = 0  # the ops and nodes of all the launches that have been planned
        self._stores: dict[Value, Output] = {}
        self._nests: dict[Hashable, Nest | MustStore] = {}

    def store_of(self, value: Value) -> Output:
        """Returns the output that would store an intermediate. Its buffer is allocated only if a launch uses it."""
        if value not in self._stores:
            op, grid = self.arrays.definitions[value], self.within.axes if self.within else ()
            shape = self.arrays.varying_shape(value)
            window = self.scratch.allocate(value.name or "stored", value.dtype, shape, op.location, grid)
            self._stores[value] = Output(value, window, op)
        return self._stores[value]

    def window_of(self, value: Value) -> Window:
        window = self.store_of(value).window
        assert window
        return window

    def draft(self, outputs: Iterable[Output], store: Collection[Value] = (), fuse: Collection[Value] = ()) -> Draft:
        """Plans `outputs`, as if the arrays `store` were stored too, and the arrays `fuse` no longer were."""
        stored, drafting = self.arrays.stored, _Drafting(self)
        dropped = {self.store_of(value) for value in fuse}
        added = {value: self.window_of(value) for value in store}
        for value in fuse:
            del stored[value]
        stored.update(added)
        try:
            return drafting.run([*(x for x in outputs if x not in dropped), *map(self.store_of, store)])
        finally:
            for value in (*store, *drafting.draft.forced):
                del stored[value]
            for op, mark in drafting.draft.marks:
                del op.attributes[mark]
            stored.update({value: self.window_of(value) for value in fuse})

    def best_to_store(self, value: Value) -> Value:
        return best_to_store(value, self.users, self.wanted, self.arrays)

    def overwrites(self, output: Output) -> bool:
        return output.window is not None and output.window.memory in self.overwritten

    def is_kept(self, output: Output) -> bool:
        """Whether later uses of its array read what `output` writes."""
        return output.window is not None and self.arrays.stored.get(output.value) is output.window

    def plan(self, outputs: Sequence[Output]) -> Nest:
        """Returns the best nest that computes `outputs` in one launch. Raises `MustStore`."""
        arrays = self.arrays
        inlined = {output.value for output in outputs if self.is_kept(output)}
        fused = arrays.upstream((x.value for x in outputs), lambda x: x in inlined or arrays.is_pending(x))
        marks = [(x, mark) for x in fused for mark in MARKS if mark in arrays.definitions[x].attributes]
        key = *outputs, *fused, *marks
        if key not in self._nests:
            try:
                self._nests[key] = self._cheapest(Planner(outputs, arrays, self.within, self.overwritten))
            except MustStore as refusal:
                self._nests[key] = refusal
        if isinstance(found := self._nests[key], MustStore):
            raise MustStore(found.reasons)
        return found

    def _cheapest(self, planner: Planner) -> Nest:
        self.effort += len(planner.fused)
        best = planner.plan()
        self.effort += len(best.nodes)
        for style in planner.other_styles():
            if not (races(best) or style.holds_thin or style.holds_crossed) and self.prices.is_near_its_floor(best):
                continue
            with suppress(MustStore):
                other = planner.plan(style)
                seconds = self.prices.seconds
                margin = 1 / ABOUT_AS_FAST if style.holds_crossed else ABOUT_AS_FAST  # It relies less on the cache.
                if (races(other), seconds(other) * margin) < (races(best), seconds(best)):
                    best = other
        return best

    def forget(self, nests: Collection[Nest]) -> None:
        """Has these launches planned again, because their prices have changed."""
        self._nests = {key: nest for key, nest in self._nests.items() if nest not in nests}


def races(nest: Nest) -> bool:
    """Whether one tile of `nest` would overwrite what another has yet to read."""
    for store in (store for store in nest.stores if store.overwrites and (nest.grid or store.domain.depth)):
        own = None if store.node.op == "placed" else store.place  # A scatter may write one element twice.
        if any(read.source is store.place.source and read != own for read in nest.reads):
            return True
    return False


class _Drafting:
    """Plans each output alone until all that must be stored is known, and then fuses the plans horizontally."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.arrays = drafter, drafter.arrays
        self.draft = Draft()
        self.alone: dict[Output, Nest] = {}  # the plan of each output by itself
        self.unplanned: list[tuple[int, int, Output]] = []
        self.serial = itertools.count()
        self.settled: set[Value] = set()  # sums that are stored so that they are added up only once
        self.isolated: set[Value] = set()  # those of them whose readers must not share their launch either

    def run(self, outputs: Sequence[Output]) -> Draft:
        for output in outputs:
            self._request(output)
        self._plan_each()
        while self._settle_sums(nests := self._grouped()):
            self._plan_each()
        self.draft.nests = nests
        return self.draft

    def _position(self, output: Output) -> int:
        return self.arrays.position.get(output.value, -1)

    def _request(self, output: Output) -> None:
        heapq.heappush(self.unplanned, (-self._position(output), next(self.serial), output))

    def _store(self, value: Value, reason: str) -> None:
        if value not in self.arrays.stored:
            self.arrays.stored[value] = self.drafter.window_of(value)
            self.draft.forced[value] = reason
            self._request(self.drafter.store_of(value))

    def _plan_each(self) -> None:
        """Plans the outputs from last to first, and stores whatever cannot be fused into one of them."""
        while self.unplanned:
            output = self.unplanned[0][2]
            try:
                self.alone[output] = self.drafter.plan([output])
                heapq.heappop(self.unplanned)
            except MustStore as refusal:
                self._store_all(refusal.reasons, output)
            if not self.unplanned:
                self._revise()

    def _store_all(self, reasons: Mapping[Value, str], output: Output) -> None:
        if not (pending := list(filter(self.arrays.is_pending, reasons))):
            message = "this needs an array as one tile, and it is too large for that"
            hint = "loop over its axes with `tk.tiles`"
            raise CompileError(message, output.op.location, hint)
        for value in pending:
            self._store(self.drafter.best_to_store(value), reasons[value])

    def _revise(self) -> None:
        """Replans the outputs that can now load what they computed."""
        for output, nest in self.alone.items():
            own = output.value if self.drafter.is_kept(output) else None
            if any(value in self.arrays.stored and value is not own for value in nest.fused):
                self._request(output)

    def _grouped(self) -> list[Nest]:
        drafter, in_place = self.drafter, self._in_place_groups()
        self._plan_each()
        last = {output for nest in in_place for output in nest.outputs}
        ordinary = sorted((output for output in self.alone if output not in last), key=self._launch_order)
        boundaries = drafter.boundaries | {self.arrays.stored[value].memory for value in self.isolated}
        fusion = HorizontalFusion(self._together, drafter.prices.seconds, self.arrays, drafter.overwritten, boundaries)
        nests = [*(self.alone[output] for output in ordinary), *in_place]
        if not (drafter.sizing.chip.fuses or drafter.within):
            return nests
        for nest in nests:
            fusion.add(nest)
        return fusion.nests

    def _launch_order(self, output: Output) -> tuple[bool, int, bool]:
        """A sort key: readers of an array follow the launch that stores it, and in-place updates come last."""
        return self.drafter.overwrites(output), self._position(output), not self.drafter.is_kept(output)

    def _together(self, outputs: Sequence[Output]) -> Nest | None:
        try:
            nest = self.drafter.plan(outputs) if len(outputs) > 1 else self.alone[outputs[0]]
        except MustStore:
            return None
        return None if races(nest) else nest

    def _settle_sums(self, nests: Sequence[Nest]) -> bool:
        """Gives one summation order to each sum that `nests` would compute in two. Returns whether to plan again."""
        found = summed_in_two_orders(nests, self.arrays.sizing)
        changed = {value for value, accesses in found.items() if self._settle(value, accesses)}
        for output, nest in self.alone.items():
            if not changed.isdisjoint(nest.fused):
                self._request(output)
        return bool(changed)

    def _settle(self, value: Value, accesses: Sequence[Indices]) -> bool:
        """Applies the cheapest remedy not yet tried: gather within the loop, fix the order, or store the sum."""
        op = self.arrays.definitions[value]
        gathered = [gathered_axis(value, indices) is not None for indices in accesses]
        if op.name != "scan" and any(gathered) and not all(gathered) and "gather_by_reduction" not in op.attributes:
            self._mark(op, "gather_by_reduction")
        elif op.name != "scan" and "ordered" not in op.attributes and not self._is_better_stored(value):
            self._mark(op, "ordered")
        elif not self.arrays.is_deferred(value) or value in self.isolated:
            return False
        elif value in self.arrays.stored or value in self.settled:
            self._store(value, SUMMED_TWICE)
            self.isolated.add(value)
        else:
            self._store(self.drafter.best_to_store(value), SUMMED_TWICE)
            self.settled.add(value)
        return True

    def _is_better_stored(self, value: Value) -> bool:
        try:
            return self.drafter.costs.is_worth_its_memory(value) and bool(self.drafter.window_of(value))
        except CompileError:  # Nothing bounds its size.
            return False

    def _mark(self, op: Op, mark: str) -> None:
        op.attributes[mark] = True
        self.draft.marks.append((op, mark))

    def _in_place_groups(self) -> list[Nest]:
        """Outputs that overwrite what one another reads share a launch, or else go through scratch memory."""
        groups: list[list[Output]] = []
        for output in filter(self.drafter.overwrites, self.alone):
            tied = [group for group in groups if any(self.alone[output].clashes_with(self.alone[x]) for x in group)]
            groups = [group for group in groups if group not in tied] + [[*itertools.chain(*tied), output]]
        nests = []
        for group in groups:
            if nest := self._together(group):
                nests.append(nest)
                continue
            for output in (output for output in group if self.arrays.is_deferred(output.value)):
                for value in self._read_by(output):
                    self._store(value, "it overwrites memory that other tiles have yet to read")
                self._request(output)
        return nests

    def _read_by(self, output: Output) -> list[Value]:
        """Returns the arrays to store so that `output` need not read memory that is being overwritten."""
        if output.op.name != "scatter":
            return [output.value]
        operands = self.arrays.definitions[output.value].operands
        return [value for value in operands if self.arrays.reads([value]) & self.drafter.overwritten]
