"""Layout inference: chooses a register layout for every tile in a warp role's program.

Tiles joined by elementwise ops or carried round a loop form a group with one layout. Layouts propagate from the MMAs,
largest tiles first, and any other group gets a coalesced one. `layout_conversion` handles neighbours that disagree.
A "flexible" tile has no group, because it can be rematerialized in any layout for free: views, functions of indices
alone, and tiles that are loaded from shared memory.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.constant_tables import ConstantTables, Table
from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.core import Block, Memory, Op, Tensor, Value
from tkdsl.ir.layouts import VECTOR_BYTES, WARPGROUP, Layout
from tkdsl.ir.ops import OPS, Effect, axis_map
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.lowering.gpu.layouts.coalescing import coalesced, register_blocked, warp_span, within_threads
from tkdsl.lowering.gpu.layouts.recurrences import read_out_axes
from tkdsl.lowering.gpu.layouts.shuffles import constant_indices, nearest_layout
from tkdsl.lowering.gpu.layouts.views import Arranged, merged_values
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, is_access
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import plan_of, tensor_core_dots
from tkdsl.lowering.gpu.mma.permuted_operands import layout_before
from tkdsl.lowering.union_find import UnionFind

SHORTEST_GOOD_STORE = 16  # bytes; shorter stores cost more than a layout conversion through shared memory


def is_received(value: Value) -> bool:
    return bool(value.made_by("receive", "recall"))


def index_functions(block: Block) -> set[Value]:
    """The tiles that depend only on positions and scalars."""
    found: set[Value] = set()
    for op in block.walk():
        computes = OPS[op.name].elementwise or op.name in ("iota", "arrange")
        if computes and op.result.rank and all(not value.rank or value in found for value in op.operands):
            found.add(op.result)
    return found


def _addresses(block: Block, name: str) -> set[Value]:
    """The index tiles of gathers into a channel. They are small, so they are made again for each layout."""
    indices = (index for op in block.walk() if op.name == name for index in op.operands[1:])
    found = backward_slice(indices, block.ops, lambda op: not op.regions, operands_of)
    return {value for value in found if value.rank and isinstance(value.type, Tensor)}


def register_operand_layout(dot: Op, warpgroups: int) -> tuple[Value, Layout]:
    """The operand that the tensor cores take as A, and the layout in which they can take it from registers."""
    plan = plan_of(dot)
    operand = dot.multiplicands[plan.swapped]
    rows = replace(plan, split="rows" if plan.split == "rows" else "whole")
    per_register = 4 // operand.dtype.itemsize
    layout = rows.fragments(instruction_of(dot), operand.type.static_shape, warpgroups, per_register)
    return operand, _with_rows_permuted(layout, dot)


def accumulator_layout(dot: Op, warpgroups: int) -> Layout:
    layout = plan_of(dot).fragments(instruction_of(dot), dot.result.type.static_shape, warpgroups)
    return _with_rows_permuted(layout, dot)


def _with_rows_permuted(layout: Layout, dot: Op) -> Layout:
    strides = dot.attributes.get("row_strides")
    return layout_before(layout, int(plan_of(dot).swapped), strides) if strides else layout


def are_one_scalar_shape(dots: Sequence[Op], on_tensor_cores: Sequence[Op]) -> bool:
    """Whether these matmuls may be register-blocked. Results of several shapes would disagree on their shared rows."""
    return not on_tensor_cores and len({dot.result.shape for dot in dots}) == 1


class Layouts:
    def __init__(self, block: Block, threads: int) -> None:
        self.threads = threads
        self.index_functions = index_functions(block)
        # These are made outside the loops that do not change them. Only a producer has registers for all of its own.
        self.addresses = _addresses(block, "send") | (_addresses(block, "copy") - self.index_functions)
        self.stored: dict[Op, Value] = {}  # For each store, a placeholder for the tile in the store's own layout.
        self._groups: UnionFind[Value] = UnionFind()
        self._chosen: dict[Value, Layout] = {}
        self._views: list[tuple[Value, Arranged]] = []
        # For each group, the tiles that its layout propagates to, and how it changes on the way.
        self._links: dict[Value, list[tuple[Value, Callable[[Layout], Layout | None]]]] = defaultdict(list)
        self._ops = list(block.walk())
        self._routed = dict(self._constant_takes())
        for op in self._ops:
            self._group(op)
        self._link()
        self._spread(list(self._accumulators(block)))
        self._spread(list(self._register_operands(block)))
        read_outs = read_out_axes(block).items()
        self._spread([(x, within_threads(x.type.static_shape, threads, axis)) for x, axis in read_outs])
        self._coalesce_the_rest()

    def __getitem__(self, value: Value) -> Layout:
        return self._chosen[self._groups.find(value)]

    def is_flexible(self, value: Value) -> bool:
        is_index = value in self.index_functions or value in self.addresses
        return not value.rank or is_index or bool(value.made_by("receive", "recall", "arrange", "unpack", "permute"))

    def for_store(self, store: Op) -> Layout:
        value, axis = store.operands[1], contiguous_axis(store)
        layout, size = self[self.stored[store]], value.dtype.itemsize
        if axis is not None and warp_span(layout, axis) * size < SHORTEST_GOOD_STORE:
            if warp_span(renumbered := layout.along(axis), axis) * size >= SHORTEST_GOOD_STORE:
                return renumbered
            better = coalesced(value.type.static_shape, self.threads, axis, size)
            return better if warp_span(better, axis) * size > SHORTEST_GOOD_STORE else layout
        return layout

    def _constant_takes(self) -> Iterator[tuple[Op, list[Table]]]:
        constants = ConstantTables()
        for op in (op for op in self._ops if op.name == "take" and not self.is_flexible(op.result)):
            if not self.is_flexible(op.operands[0]) and (indices := constant_indices(op, constants)):
                yield op, indices

    def _join(self, user: Value, operand: Value) -> None:
        """Records that `operand` is needed in the layout of `user`."""
        view = Arranged.of(operand)
        if not self.is_flexible(operand):
            self._groups.union(user, operand)
        elif not self.is_flexible(view.source):
            self._views.append((user, view))

    def _group(self, op: Op) -> None:
        if OPS[op.name].elementwise and not self.is_flexible(op.result):
            for operand in op.operands:
                self._join(op.result, operand)
        elif op.accumulator:
            self._join(op.result, op.accumulator)
        elif OPS[op.name].effect is Effect.WRITE and op.operands[1].rank:
            self.stored[op] = Value(op.operands[1].type)
            for operand in (*op.operands[1:], *op.results):
                self._join(self.stored[op], operand)
        elif op.name in ("gather", "take") and not self.is_flexible(op.result):
            for index in indices_of(op):
                self._join(op.result, index)
            if op in self._routed and op.operands[0].shape == op.result.shape:
                self._join(op.result, op.operands[0])
        elif op.name in ("scan", "sort"):
            for value in (*op.operands, *op.results):
                self._join(op.results[0], value)
        elif op.name in ("for", "if"):
            for result, values in merged_values(op):
                for value in values if result.rank else ():
                    self._join(result, value)

    def _link(self) -> None:
        find = self._groups.find
        for user, view in self._views:
            self._links[find(user)].append((view.source, view.inward))
            if not view.broadcasts:
                self._links[find(view.source)].append((user, view.outward))
        for op in (op for op in self._ops if op.name == "reduce" and op.result.rank):
            view = Arranged.of(op.operands[0])
            if not view.broadcasts and not self.is_flexible(view.source):
                self._links[find(view.source)].append((op.result, _sliced(view, op)))
        for op, indices in self._routed.items():
            for given, other in ((op.operands[0], op.result), (op.result, op.operands[0])):
                nearest = functools.partial(nearest_layout, op, indices, for_result=other is op.result)
                self._links[find(given)].append((other, nearest))

    def _accumulators(self, block: Block) -> Iterator[tuple[Value, Layout]]:
        yield from ((op.result, op["layout"]) for op in self._ops if op.name == "read_slot")
        dots = [op for op in self._ops if op.name == "dot"]
        for op in dots:
            if plan_of(op).uses_tensor_cores:
                yield op.result, accumulator_layout(op, self.threads // WARPGROUP)
        for x in (op.result for op in dots if are_one_scalar_shape(dots, tensor_core_dots(block))):
            if layout := register_blocked(x.type.static_shape, self.threads, x.dtype.itemsize):
                yield x, layout

    def _register_operands(self, block: Block) -> Iterator[tuple[Value, Layout]]:
        made_here = set(block.defined())
        for op in block.ops:
            if op.name == "dot" and plan_of(op).split in ("rows", "whole"):
                operand, layout = register_operand_layout(op, self.threads // WARPGROUP)
                source, layout = (view := Arranged.of(operand)).source, view.inward(layout)
                if permute := source.made_by("permute"):
                    source, layout = permute.operands[0], layout_before(layout, permute["axis"], permute["strides"])
                if source in made_here and not self.is_flexible(source):
                    yield source, layout
            elif "layout" in op.attributes and not op.results:  # It writes to tensor memory.
                view = Arranged.of(op.operands[0])
                if not self.is_flexible(view.source):
                    yield view.source, view.inward(op["layout"])
            for region in op.regions:
                yield from self._register_operands(region)

    def _spread(self, seeds: list[tuple[Value, Layout]]) -> None:
        order = itertools.count()
        queue = [(-math.inf, next(order), value, layout) for value, layout in seeds]
        while queue:
            *_, value, layout = heapq.heappop(queue)
            if (group := self._groups.find(value)) not in self._chosen:
                self._chosen[group] = layout
                for target, propagate in self._links[group]:
                    if self._groups.find(target) not in self._chosen and (found := propagate(layout)):
                        heapq.heappush(queue, (-_elements(target), next(order), target, found))

    def _coalesce_the_rest(self) -> None:
        accesses: dict[Value, list[Op]] = defaultdict(list)
        for op in self._ops:
            if is_access(op) and (axis := contiguous_axis(op)) is not None:
                tile = self.stored.get(op) or op.result
                if tile.shape[axis] != 1:
                    accesses[self._groups.find(tile)].append(op)
        scanned = {self._groups.find(op.results[0]): op["axis"] for op in self._ops if op.name == "scan"}
        tiles = [*(value for op in self._ops for value in op.results), *self.stored.values()]
        tiles = [value for value in tiles if not self.is_flexible(value)]
        for value in sorted(tiles, key=lambda value: (-_elements(value), not accesses[self._groups.find(value)])):
            own = accesses[self._groups.find(value)]
            itemsize = min(map(_narrowest_access, own), default=4)
            inner, serial = contiguous_axis(own[0]) if own else None, scanned.get(self._groups.find(value))
            self._spread([(value, self.plain(value, inner, itemsize, serial))])

    def plain(self, value: Value, inner: int | None = None, itemsize: int = 4, serial: int | None = None) -> Layout:
        shape = value.type.static_shape
        if inner is None:
            inner = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
        return coalesced(shape, self.threads, inner, itemsize, serial)


def _narrowest_access(op: Op) -> int:
    """Unaligned memory cannot use vector accesses, so it coalesces only if each thread holds single elements."""
    memory = op.operands[0].type
    return memory.dtype.itemsize if isinstance(memory, Memory) and memory.aligned else VECTOR_BYTES


def _elements(value: Value) -> int:
    return math.prod(value.type.static_shape)


def _sliced(view: Arranged, reduce: Op) -> Callable[[Layout], Layout]:
    return lambda layout: view.outward(layout).mapped(axis_map(reduce)[0].__getitem__)
