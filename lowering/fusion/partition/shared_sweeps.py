"""Lets one sweep sum along both of its axes, where two launches would each compute the same terms for one of them.

Attention's gradient is the best-known case. One launch stays as it is, and also adds up the other's sum, in memory.
What is left of the other runs before it or after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import ceil_divide
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.cost_model.array_costs import ABOUT_AS_FAST
from tkdsl.lowering.fusion.cost_model.prices import Prices
from tkdsl.lowering.fusion.loop_nests.elements import MustStore
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Node, volume, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Sharing, Store
from tkdsl.lowering.fusion.loop_nests.sum_fusion import FusedSum, fuse_sum, with_store
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes
from tkdsl.lowering.fusion.notes import SharedSweepNote, quote
from tkdsl.lowering.fusion.partition.arrays import Output
from tkdsl.lowering.fusion.partition.drafts import Drafter
from tkdsl.lowering.fusion.partition.horizontal_fusion import LOOK_BACK
from tkdsl.lowering.fusion.partition.summation_order import summed_in_two_orders
from tkdsl.lowering.fusion.sizing import byte_count

TILE_WIDTH = 256  # terms in each partial sum, where every tile stores its own: a few percent of the bytes that it reads


class _Plan(NamedTuple):
    nests: list[Nest]  # all the launches, in order
    old: list[Nest]
    new: list[Nest]
    note: SharedSweepNote


def share_sweeps(nests: list[Nest], drafter: Drafter) -> tuple[list[Nest], list[SharedSweepNote]]:
    """Returns the launches after every such change that is predicted to gain."""
    prices, notes = drafter.prices, list[SharedSweepNote]()
    pairs = [(a, b) for i, a in enumerate(nests) for b in nests[i + 1 : i + 1 + LOOK_BACK] if a.sources & b.sources]
    for pair in pairs if drafter.sizing.chip.fuses and not drafter.within else ():
        if not all(x in nests and x.scope.loops and drafter.overwritten.isdisjoint(x.sources) for x in pair):
            continue
        plans = [plan for host, guest in (pair, pair[::-1]) for plan in _plans(nests, host, guest, drafter)]
        best = min(plans, key=lambda plan: prices.seconds(*plan.new), default=None)
        if best and _gains(best, prices):
            nests, notes = best.nests, [*notes, best.note]
    return nests, notes


def _gains(plan: _Plan, prices: Prices) -> bool:
    """Only a scheduler knows whether all the accumulators fit. If it sees a tie, the plan with less work wins."""
    if prices.seconds(*plan.new) * ABOUT_AS_FAST >= prices.seconds(*plan.old):
        return False
    return prices.checked_exactly(*plan.new) < ABOUT_AS_FAST * prices.checked_exactly(*plan.old)


def _plans(nests: list[Nest], host: Nest, guest: Nest, drafter: Drafter) -> Iterator[_Plan]:
    typical = drafter.sizing.typical
    lengths = {typical(axis.length) for axis in host.grid if axis in host.tiled}
    for total in _outermost_sums(guest):
        value = total.array.source
        if typical(total.detail.axes[0].length) in lengths and sum(value in nest.fused for nest in nests) == 1:
            with suppress(MustStore), ExitStack() as undo:
                if plan := _Attempt(host, guest, value, drafter, undo).plan(nests):
                    yield plan


def _outermost_sums(nest: Nest) -> list[Node]:
    """Returns the float sums that have a loop to themselves, along one axis."""
    alone = (next(iter(loop.finished)) for loop in nest.scope.loops if len(loop.finished) == 1 and not loop.scans)
    sums = (node for node in alone if node.detail.kind == "sum" and node.dtype.is_float and node.array)
    sums = (node for node in sums if len(node.detail.axes) == 1 and not node.detail.axes[0].domain.ordered)
    copies = [node.array.source for node in nest.nodes if node.op == "reduce" and node.array]
    return [node for node in sums if copies.count(node.array.source) == 1]


class _Attempt:
    """Plans `host` with the sum `value` of `guest`. Whatever that changes in the arrays, `undo` changes back."""

    def __init__(self, host: Nest, guest: Nest, value: Value, drafter: Drafter, undo: ExitStack) -> None:
        self.host, self.guest, self.value, self.drafter, self.undo = host, guest, value, drafter, undo
        self.arrays, self.sizing = drafter.arrays, drafter.sizing
        self.op = self.arrays.definitions[value]
        self.builder = Builder()
        self.builder.location = self.op.location

    def plan(self, nests: list[Nest]) -> _Plan | None:
        drafter, fused = self.drafter, set(self.guest.fused)
        late = [x for x in self.guest.outputs if self.value in self.arrays.upstream([x.value], fused.__contains__)]
        early = [*(x for x in self.guest.outputs if x not in late), *self._store_statistics()]
        host = drafter.plan(self.host.outputs)
        total = next((x for x in _outermost_sums(drafter.plan(late)) if x.array.source is self.value), None)
        if not total or not (moved := fuse_sum(total, host, self.sizing)):
            return None
        if not (sharing := self._sharing(host, moved)) or not drafter.scratch.knows(sharing.parts, *self.value.shape):
            return None
        shape = (None if sharing.is_in_turn else sharing.parts, *self.arrays.varying_shape(self.value))
        window = drafter.scratch.allocate(f"partial_{self.value.name or 'sum'}", total.dtype, shape, self.op.location)
        if drafter.costs.rent(self.value, self.sizing.typical(byte_count(window.memory))):
            return None
        place = Access(window.memory, window.locate((0, *moved.indices)))
        store = Store(moved.node, place, moved.node.domain, self.op.location, sharing=sharing)
        if not (joint := with_store(host, store, self.sizing)):
            return None
        before = self._grouped([*early, *self._zeros(window, sharing)])
        self._read_back(window)
        new = [*before, joint, drafter.plan(late)]
        if summed_in_two_orders(new, self.sizing) or not (ordered := _replaced(nests, self.host, self.guest, new)):
            return None
        note = SharedSweepNote(quote(self.value.name, self.op.location), self.op.location, sharing.is_in_turn)
        return _Plan(ordered, [self.host, self.guest], new, note)

    def _store_statistics(self) -> list[Output]:
        """Stores the small arrays that each tile of a matmul would need a division or the like to compute again."""
        arrays, costs, found = self.arrays, self.drafter.costs, []
        for value in self.host.fused if self.host.has_matmul else ():
            name = arrays.definitions[value].name
            is_costly = name in ELEMENTWISE and ELEMENTWISE[name].special and value not in arrays.positional
            is_small = 1 < costs.elements(value) < costs.elements(self.value) and value in self.guest.fused
            if is_costly and is_small and arrays.is_pending(value) and not arrays.has_reduction(value):
                found.append(self.drafter.store_of(value))
                arrays.stored[value] = self.drafter.window_of(value)
                self.undo.callback(arrays.stored.pop, value)
        return found

    def _sharing(self, host: Nest, moved: FusedSum) -> Sharing | None:
        """Chooses how the tiles along the summed axis combine their parts."""
        chip, axis = self.sizing.chip, moved.axis
        if not chip.merges_in_launch:
            others = self.sizing.typical(volume(x for x in host.grid if x is not axis))
            return Sharing(axis, 1 if others >= chip.workers else math.ceil(2 * chip.workers / others))
        if host.has_matmul:
            return Sharing(axis, is_in_turn=True)
        reads = (node.detail for node in walk([moved.node]) if node.op == "read" and node.axes > moved.node.axes)
        is_along_rows = contiguous_axes(reads) == {axis}
        return Sharing(axis, ceil_divide(axis.length, TILE_WIDTH), TILE_WIDTH) if is_along_rows else None

    def _defined(self, value: Value) -> Value:
        assert value.producer
        self.arrays.define(value.producer, deferred=True)
        return value

    def _zeros(self, window: Window, sharing: Sharing) -> list[Output]:
        """Tiles that store their own parts need these too, since a mask may skip some."""
        zeros = self.builder.full((sharing.parts, *self.value.shape), self.builder.const(0, self.value.dtype))
        zeros.name = window.memory.name
        return [Output(self._defined(zeros), window, self.op)]

    def _grouped(self, outputs: Sequence[Output]) -> list[Nest]:
        *others, last = outputs
        ways = [[self.drafter.plan(outputs)]]
        if others:
            ways.append([self.drafter.plan(others), self.drafter.plan([last])])
        return min(ways, key=lambda nests: self.drafter.prices.seconds(*nests))

    def _read_back(self, window: Window) -> None:
        """Redefines the sum as that of its parts."""
        memory, builder = window.memory, self.builder
        total = self._defined(builder.load(memory, (0,) * memory.rank, memory.shape))
        has_parts = window.along[0] is not None
        if has_parts:
            total = self._defined(builder.reduce("sum", total, [0]))
        axes = tuple(None if axis is None else axis - has_parts for axis in window.along[1:])
        op = Op("arrange", [total], {"axes": axes}, [], location=self.op.location)
        op.results = [self.value]  # The value's own producer stays as it is.
        self.arrays.definitions[self.value] = op
        self.undo.callback(self.arrays.definitions.__setitem__, self.value, self.op)


def _replaced(nests: list[Nest], host: Nest, guest: Nest, new: list[Nest]) -> list[Nest] | None:
    """Returns `nests` with `new` in the place of one of the two, if every array is then written before it is read."""
    for place, dropped in ((host, guest), (guest, host)):
        order = [x for nest in nests if nest is not dropped for x in (new if nest is place else [nest])]
        low, high = sorted(map(nests.index, (host, guest)))
        passes = any(dropped.clashes_with(nest) or dropped.written & nest.written for nest in nests[low + 1 : high])
        if not passes and not any(a.sources & b.written for i, a in enumerate(new) for b in new[i:]):
            return order
    return None
