"""Partitions a set of outputs into launches: what is materialized, what shares a launch, and the launches' order.

All the outputs take effect at once: whatever they read, they read as it was before any of them is written.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.core import Block, Function, Note, Op, Value
from tkdsl.lowering.fusion.buffers import Scratch, write_counts
from tkdsl.lowering.fusion.cost_model.array_costs import ArrayCosts
from tkdsl.lowering.fusion.cost_model.prices import Prices
from tkdsl.lowering.fusion.cost_model.scheduled_costs import Timer
from tkdsl.lowering.fusion.emit.explanation import describe_launch
from tkdsl.lowering.fusion.emit.loops import emit
from tkdsl.lowering.fusion.emit.tile_lists import list_visible_tiles
from tkdsl.lowering.fusion.loop_nests.nests import Nest, UserGrid
from tkdsl.lowering.fusion.notes import StoredNote, quote
from tkdsl.lowering.fusion.partition.arrays import Arrays, Output
from tkdsl.lowering.fusion.partition.drafts import Drafter
from tkdsl.lowering.fusion.partition.materialization import materialization_points
from tkdsl.lowering.fusion.partition.search import search
from tkdsl.lowering.fusion.partition.shared_sweeps import share_sweeps
from tkdsl.lowering.fusion.sizing import byte_count
from tkdsl.lowering.fusion.split_reduction.blocked_summation import block_long_sums
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import choose_split_axes

MOST_CORRECTIONS = 3  # times that the search is repeated, after the scheduler has corrected a price


class Launcher:
    def __init__(self, function: Function, arrays: Arrays, scratch: Scratch, timer: Timer | None) -> None:
        self.arrays, self.costs = arrays, ArrayCosts(arrays)
        self.scratch, self.timer = scratch, timer
        self.notes: list[Note] = []
        self.writes = write_counts(function.body)

    def compute(
        self, outputs: Sequence[Output], to_store: dict[Value, str], block: Block, within: UserGrid | None
    ) -> None:
        """Appends to `block` the launches that compute `outputs` and materialize the arrays `to_store`."""
        if outputs or to_store:
            _Partitioner(self, block, within, {*(output.value for output in outputs), *to_store}).run(outputs, to_store)


class _Partitioner:
    """Makes the stores that need no search, has the search choose the others, and emits the best draft."""

    def __init__(self, launcher: Launcher, block: Block, within: UserGrid | None, wanted: set[Value]) -> None:
        self.launcher, self.block, self.within = launcher, block, within
        self.arrays, self.sizing = launcher.arrays, launcher.arrays.sizing
        self.prices = Prices(self.sizing, within, launcher.timer, self._trial_grid)
        self.drafter = Drafter(launcher.costs, self.prices, launcher.scratch, wanted)
        self.reasons: dict[Value, str] = {}  # why each intermediate is stored
        self.unused: set[Value] = set()

    def run(self, outputs: Sequence[Output], to_store: dict[Value, str]) -> None:
        self._store_at_once(outputs, to_store)
        outputs = [*outputs, *map(self.drafter.store_of, self.reasons)]
        draft, chosen = search(outputs, self.drafter)
        for _ in range(MOST_CORRECTIONS):
            if not (wrong := self.prices.correct(draft.nests)):
                break
            self.drafter.forget(wrong)
            draft, chosen = search(outputs, self.drafter)
        for value, reason in (chosen | draft.forced).items():
            self._store(value, reason)
        for op, mark in draft.marks:
            op.attributes[mark] = True
        nests, notes = share_sweeps(draft.nests, self.drafter)
        self.launcher.notes += notes
        loaded = {memory for nest in nests for memory in nest.sources}
        for value, reason in self.reasons.items():
            if value in to_store or self.arrays.stored[value].memory in loaded:
                self._report(value, reason)
            else:  # Its users were fused into the launch that computes it.
                self.unused.add(self.arrays.stored.pop(value).memory)
        for nest in nests:
            self._emit(nest)

    def _store_at_once(self, outputs: Sequence[Output], to_store: dict[Value, str]) -> None:
        drafter, users = self.drafter, self.drafter.users
        drafter.overwritten |= {out.window.memory for out in outputs if out.window and out.window.memory in users}
        for output in outputs:
            is_needed_again = output.value in users or output.value in to_store
            if output.window and is_needed_again and self._can_be_read_back(output.value, output.window.memory):
                self.arrays.stored[output.value] = output.window
        for value, reason in to_store.items():
            self._store(value, reason)
        for value, reason in materialization_points(
            drafter.values, users, drafter.wanted, drafter.costs, self.within is not None
        ):
            self._store(value, reason)
            drafter.boundaries.add(self.arrays.stored[value].memory)

    def _can_be_read_back(self, value: Value, memory: Value) -> bool:
        """Whether later launches can load a costly result from its output array, because nothing overwrites that."""
        settled = self.launcher.writes[memory] == 1 and memory not in self.drafter.overwritten
        return settled and self.arrays.is_pending(value) and self.arrays.has_reduction(value)

    def _store(self, value: Value, reason: str) -> None:
        if value not in self.arrays.stored:
            self.arrays.stored[value] = self.drafter.window_of(value)
            self.reasons[value] = reason

    def _report(self, value: Value, reason: str) -> None:
        location = self.arrays.definitions[value].location
        name, nbytes = quote(value.name, location), byte_count(self.arrays.stored[value].memory)
        self.launcher.notes.append(StoredNote(name, location, reason, self.sizing.figure(nbytes)))

    def _trial_grid(self, nest: Nest) -> Op:
        self._write(nest, trial := Block())
        return trial.ops[-1]

    def _write(self, nest: Nest, block: Block) -> None:
        scope = block_long_sums(choose_split_axes(nest.scope, self.sizing), self.sizing)
        nest = replace(nest, scope=scope)
        lists = {} if self.within else list_visible_tiles(nest, self.sizing, self.launcher.scratch, block)
        emit(nest, block, self.within is not None, lists)

    def _emit(self, nest: Nest) -> None:
        outputs = [out for out in nest.outputs if not (out.window and out.window.memory in self.unused)]
        if not outputs:
            return
        nest = replace(nest, outputs=outputs, scope=nest.scope.without_stores(lambda x: x.place.source in self.unused))
        self._write(nest, self.block)
        if not self.within or nest.scope.loops:
            self.launcher.notes.append(describe_launch(nest, 0 if self.within else 1, self.arrays))
        for output in (output for output in nest.outputs if not output.window):
            self.arrays.deferred[output.value] = False
