"""Batching, as in JAX's `vmap`: rewrites the body of a grid to run a whole tile of one scalar axis at once.

A value that differs between those iterations gains a leading axis, along which each iteration is a *row*. Control flow
that differs is predicated, as it is among the lanes of a warp. A size that differs is *ragged*: the tile is as long as
any row needs, and masks hide the rest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from tkdsl.ir import sizes
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import LoopAxis, Memory, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import bool_, int32
from tkdsl.ir.ops import OPS, is_guarded, reads_memory, replaced, window_axes
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import fetch_and_update, gather, indices_of, scatter, updates_of
from tkdsl.ir.ops.sorting import sort
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol

NOWHERE = -(1 << 40)  # an index at which a gather reads zero and a scatter writes nothing, even after adding to it
TINY_MATMUL = 1024  # terms; half of the smallest MMA, to which tensor cores would pad it
_COMPOUNDS = {"min": "minimum", "div": "floordiv", "mul": "mul"}


class CannotBatch(Exception):
    """An op has no batched form."""


def any_of(builder: Rewriter, flags: Value) -> Value:
    return builder.cast(builder.reduce("max", builder.cast(flags, int32), range(flags.rank)), bool_)


class Batcher(Rewriter):
    """Copies ops that ran at one position of the axis `old`, so that they run at `rows` of them, from `first` on.

    Those count the iterations of `old`, or are its positions if the step is 1. `written` is what the grid writes.
    """

    def __init__(self, old: LoopAxis, first: Size, rows: Size, written: set[Value]) -> None:
        super().__init__()
        assert old.range.step
        self.written, self.rows = written, rows
        self.batched: set[Symbol] = {old.position}  # old values, which also stand for themselves in mapped sizes
        self.capacities: dict[Size, Size] = {}  # of the tiles of ragged loops
        self.ragged_loops: dict[Op, Op] = {}  # each new one, by the old
        self.active: Value | None = None  # the rows that reach the ops being copied, unless all do
        self.has_predicated = False
        self.unit: dict[Symbol, Size] = {}  # the position in the first row, if it rises by 1 from row to row
        positions = self.iota(first, rows)
        if old.range.step == 1:
            self.unit[old.position] = first
        else:
            positions = self.elementwise("mul", positions, self.index(old.range.step))
            positions = self.elementwise("add", positions, self.index(old.range.start))
        self.values[old.position] = positions

    # Sizes

    def varies(self, size: Size) -> bool:
        return not self.batched.isdisjoint(sizes.symbols(size))

    def per_row(self, size: Size) -> Value:
        """A mapped size, as a vector with an element for each row."""
        shared, own = self._parts(size)
        if not own:
            return self.full((self.rows,), self.index(shared))
        total = functools.reduce(functools.partial(self.elementwise, "add"), own)
        return total if shared == 0 else self.elementwise("add", total, self.index(shared))

    def _parts(self, size: Size) -> tuple[Size, list[Value]]:
        """The sum of the terms that all rows share, and a vector for each other term."""
        shared, own = size, []
        for atom, k in sizes.terms(size):
            if not self.varies(term := sizes.of_atom(atom)):
                continue
            if isinstance(atom, Symbol):
                vector = self[cast(Value, atom)]
            else:
                apply = functools.partial(self.elementwise, _COMPOUNDS[atom.operator])
                vector = functools.reduce(apply, map(self.per_row, atom.arguments))
            shared -= term * k
            own.append(vector if k == 1 else self.elementwise("mul", vector, self.index(k)))
        return shared, own

    def _capacity(self, old: Size) -> Size:
        if old in self.capacities or not self.varies(size := self.mapped(old)):
            return self.capacities.get(old) or size
        if (longest := sizes.bounds(old)[1]) > int32.limits[1]:
            raise CannotBatch
        return max(int(longest), 1)

    def _shape(self, old: Shape) -> Shape:
        return self.rows, *map(self._capacity, old)

    def _along(self, vector: Value, axis: int, shape: Shape) -> Value:
        return self.arrange(vector, [0 if i == axis else None for i in range(len(shape))], shape)

    def _counting(self, start: Size, axis: int | None, shape: Shape, skips: bool = False) -> Value:
        """A mapped size, plus the position along `axis`. If it `skips`, it is `NOWHERE` in the inactive rows."""
        shared, own = self._parts(start)
        counted = None if axis is None else self._along(self.iota(shared, shape[axis]), axis, shape)
        if not own and not (skips and self.active):
            return counted or self.index(shared)
        first = self.per_row(start - shared if counted else start)
        if skips and self.active:
            first = self.elementwise("where", self.active, first, self.index(NOWHERE))
        first = self._along(first, 0, shape)
        return self.elementwise("add", first, counted) if counted else first

    # Masks

    def _all(self, masks: Sequence[Value | None]) -> Value | None:
        given = [mask for mask in masks if mask]
        return functools.reduce(functools.partial(self.elementwise, "and"), given) if given else None

    def _inside(self, old: Shape, axes: Sequence[int] | None = None) -> Value | None:
        """Which elements of a batched tile lie within their own row's lengths along `axes`, unless all do."""
        shape, masks = self._shape(old), []
        for axis in range(len(old)) if axes is None else axes:
            if self.varies(length := self.mapped(old[axis])):
                lengths = self._along(self.cast(self.per_row(length), int32), 0, shape)
                positions = self._along(self.cast(self.iota(0, shape[axis + 1]), int32), axis + 1, shape)
                masks.append(self.elementwise("lt", positions, lengths))
        return self._all(masks)

    def _real(self, old: Shape) -> Value | None:
        """Which elements of a batched tile the program would have computed, unless all."""
        return self._all([self.active and self._along(self.active, 0, self._shape(old)), self._inside(old)])

    def _filled(self, mask: Value | None, value: Value, fill: float) -> Value:
        return self.elementwise("where", mask, value, self.const(fill, value.dtype)) if mask else value

    def _selected(self, rows: Value, chosen: Value, other: Value) -> Value:
        return self.elementwise("where", self._along(rows, 0, chosen.shape), chosen, other)

    @contextmanager
    def only(self, rows: Value | None) -> Iterator[None]:
        """Predicates the ops that are copied meanwhile."""
        outer, self.active = self.active, self._all([self.active, rows])
        self.has_predicated |= rows is not None
        yield
        self.active = outer

    # Values

    def _tile(self, old: Value, like: Shape | None = None) -> Value:
        """`old` with an axis of rows. A scalar is broadcast to the shape `like`."""
        shape = self._shape(old.shape if like is None else like)
        kept = list(range(self[old].rank))
        axes = [*kept] if old in self.batched else [None, *kept]
        return self.arrange(self[old], [*axes, *[None] * (len(shape) - len(axes))], shape)

    def _operand(self, old: Value, like: Shape) -> Value:
        return self._tile(old, like) if old.rank or old in self.batched else self[old]

    def _bind_batched(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        self.batched.update(olds)
        for old, new in zip(olds, news, strict=True):
            self.bind(old, new)

    def visit(self, op: Op) -> None:
        is_predicated = op.name == "expect" or (reads_memory(op) and op.operands[0] in self.written)
        acts = op.regions or op.name in ("store", "scatter", "print") or (is_predicated and self.active)
        if not acts and self.batched.isdisjoint(op.inputs()):
            super().visit(op)
            return
        self.location = op.location
        batch = getattr(self, "_elementwise" if OPS[op.name].elementwise else f"_batch_{op.name}", None)
        if not batch:
            raise CannotBatch
        made = batch(op)
        self._bind_batched(op.results, [made] if isinstance(made, Value) else made or ())

    def _elementwise(self, op: Op) -> Value:
        shape = op.result.shape
        operands = [self._operand(operand, shape) for operand in op.operands]
        return self.value(op.name, operands, Tensor(op.result.dtype, self._shape(shape)), **op.attributes)

    def _batch_index(self, op: Op) -> Value:
        return self.cast(self.per_row(self.mapped(op["size"])), op.result.dtype)

    def _batch_iota(self, op: Op) -> Value:
        return self.cast(self._counting(self.mapped(op["start"]), 1, self._shape(op.result.shape)), op.result.dtype)

    def _batch_arrange(self, op: Op) -> Value:
        source, shape = op.operands[0], self._shape(op.result.shape)
        if source not in self.batched:
            return self.arrange(self[source], [None, *op["axes"]], shape)
        return self.arrange(self[source], [0, *(None if axis is None else axis + 1 for axis in op["axes"])], shape)

    def _batch_reduce(self, op: Op) -> Value:
        source = op.operands[0]
        identity = REDUCTIONS[op["kind"]].identity(source.dtype)
        masked = self._filled(self._inside(source.shape, op["axes"]), self._tile(source), identity)
        return self.reduce(op["kind"], masked, [axis + 1 for axis in op["axes"]])

    def _batch_dot(self, op: Op) -> Value:
        a, b = op.multiplicands
        summed = ((a, a.rank - 1), (b, b.rank - 2))
        masked = [self._filled(self._inside(x.shape, [axis]), self._tile(x), 0) for x, axis in summed]
        if a.dtype.itemsize >= 4 and "precision" not in op.attributes:
            product = self.dot(*masked, **op.attributes)
        elif "ordered" not in op.attributes and sizes.at_most(math.prod(a.shape) * b.shape[-1], TINY_MATMUL):
            left, right = (self.cast(x, op.result.dtype) for x in masked)
            *batch, m, n = range(left.rank)
            shape = (*left.shape, right.shape[-1])
            terms = self.arrange(left, [*batch, m, n, None], shape), self.arrange(right, [*batch, None, m, n], shape)
            product = self.reduce("sum", self.elementwise("mul", *terms), [n])
        else:  # Tensor cores multiply one matrix at a time.
            raise CannotBatch
        return self.elementwise("add", self._tile(op.accumulator), product) if op.accumulator else product

    def _batch_scan(self, op: Op) -> list[Value]:
        tiles = list(map(self._tile, op.operands))
        return self.add("scan", tiles, [x.type for x in tiles], **op.attributes | {"axis": op["axis"] + 1}).results

    def _batch_sort(self, op: Op) -> Value:
        (words,), axis = op.operands, op["axis"]
        tile = self._filled(self._inside(words.shape, [axis]), self._tile(words), words.dtype.limits[1])
        return sort(self, tile, axis + 1, self._capacity(op["count"]), *op["key_bits"])

    def _batch_take(self, op: Op) -> Value:
        source, shape = op.operands[0], self._shape(op.result.shape)
        indices = [self._operand(index, op.result.shape) for index in indices_of(op)]
        if source not in self.batched:
            return gather(self, self[source], indices, shape, padded=True)
        tile, row = self._filled(self._inside(source.shape), self[source], 0), self.iota(0, self.rows)
        return gather(self, tile, [self._along(row, 0, shape), *indices], shape, padded=True)

    def _batch_expect(self, op: Op) -> None:
        holds, *shown = op.operands
        passes = self._filled(self._real(holds.shape), self._tile(holds), True)
        self.add("expect", [passes, *(self._operand(x, holds.shape) for x in shown)], **op.attributes)

    # Memory

    def _window(self, op: Op, old: Shape) -> tuple[list[Size], list[Size | None], int] | None:
        """The origin and extent of all the rows' windows, and their axis of rows, if together they are a window."""
        origin, extent = self.mapped(op["origin"]), self.mapped(op["extent"])
        moving = [axis for axis, start in enumerate(origin) if self.varies(start)]
        is_predicated = self.active and op.operands[0] in self.written
        if len(moving) != 1 or is_predicated or any(self.varies(self.mapped(size)) for size in old):
            return None
        (axis,) = moving
        first = sizes.substitute(origin[axis], self.unit)
        step = sum(symbol.size - start for symbol, start in self.unit.items())
        if extent[axis] is not None or self.varies(first) or origin[axis] - first != step:
            return None
        place = sum(other < axis for other in window_axes(op))
        return [*replaced(origin, axis, first)], [*replaced(extent, axis, self.rows)], place

    def _window_indices(self, op: Op, old: Shape) -> list[Value]:
        """Inactive rows are skipped by their start, on an axis where that hides no contiguity if there is one."""
        memory, shape, axes = op.operands[0], self._shape(old), window_axes(op)
        skipping = _outer_axis(memory)
        indices = [
            self._counting(start, axes.index(i) + 1 if i in axes else None, shape, i == skipping)
            for i, start in enumerate(self.mapped(op["origin"]))
        ]
        return self._hidden(memory, indices, self._inside(old)) if memory in self.written else indices

    def _hidden(self, memory: Value, indices: Sequence[Value], mask: Value | None) -> list[Value]:
        if not mask:
            return list(indices)
        axis = _outer_axis(memory)
        return [*replaced(indices, axis, self._filled(mask, indices[axis], NOWHERE))]

    def _indices(self, op: Op, old: Shape) -> list[Value]:
        return self._hidden(op.operands[0], [self._operand(index, old) for index in indices_of(op)], self._real(old))

    def _unpacking(self, load: Op) -> dict[str, Any]:
        """The options of a load that say how it unpacks fields from words."""
        if "bits" in load.attributes:
            raise CannotBatch
        return {}

    def _batch_load(self, op: Op) -> Value:
        memory, old, unpacking = self[op.operands[0]], op.result.shape, self._unpacking(op)
        if window := self._window(op, old):
            origin, extent, place = window
            tile = self.load(memory, origin, extent, **unpacking, padded=True)
            return self.arrange(tile, [place, *(axis for axis in range(tile.rank) if axis != place)])
        return gather(self, memory, self._window_indices(op, old), self._shape(old), padded=True)

    def _batch_gather(self, op: Op) -> Value:
        old = op.result.shape
        return gather(self, self[op.operands[0]], self._indices(op, old), self._shape(old), padded=True)

    def _batch_store(self, op: Op) -> None:
        memory, value = self[op.operands[0]], op.operands[1]
        if window := self._window(op, value.shape):
            origin, extent, place = window
            order = [*range(1, place + 1), 0, *range(place + 1, value.rank + 1)]
            self.store(memory, self.arrange(self._tile(value), order), origin, extent)
        else:
            scatter(self, memory, self._tile(value), self._window_indices(op, value.shape), None, padded=True)

    def _batch_scatter(self, op: Op) -> Value | None:
        """Updates that all the rows make to the same elements are combined first, so that they do not contend."""
        memory, (value, *indices) = self[op.operands[0]], op.operands[1:]
        if op.results:
            tiles, indices = list(map(self._tile, updates_of(op))), self._indices(op, value.shape)
            return fetch_and_update(self, memory, tiles, indices, op["combine"], padded=True)
        is_common = self.batched.isdisjoint([*indices, *op.symbols()]) and not value.dtype.is_narrow_float
        if op["combine"] and is_common:
            kind, reduction = next(item for item in REDUCTIONS.items() if item[1].combine == op["combine"])
            updates = self._filled(self._real(value.shape), self._tile(value), reduction.identity(value.dtype))
            self.copy(op, [memory, self.reduce(kind, updates, [0]), *(self[index] for index in indices)])
        else:
            scatter(self, memory, self._tile(value), self._indices(op, value.shape), op["combine"], padded=True)
        return None

    # Control flow

    def _batch_if(self, op: Op) -> list[Value]:
        condition = op.operands[0]
        if condition not in self.batched:
            regions = []
            for region in op.regions:
                with self.inside(loop_body([])) as body:
                    self.visit_all(region.ops[:-1])
                    self.add("yield", list(map(self._tile, region.yielded)))
                regions.append(body)
            return self.add("if", [self[condition]], [x.type for x in regions[0].yielded], regions).results
        branches = []
        for region, rows in zip(op.regions, (self[condition], self.elementwise("not", self[condition]))):
            with self.only(rows):
                self.visit_all(region.ops[:-1])
            branches.append(list(map(self._tile, region.yielded)))
        return [self._selected(self[condition], *pair) for pair in zip(*branches)]

    def _batch_for(self, op: Op) -> list[Value]:
        """The loop runs for as long as any row needs it. A row that has finished keeps its carried values."""
        (old,), initial = op.axes, list(map(self._tile, op.operands))
        span = self.mapped(old.range)
        length, lengths = span.stop - span.start, None
        if self.varies(length):
            lengths = self._filled(self.active, self.per_row(length), 0)
            length = self.reduce("max", lengths, [0]).size
        axis = new_axis(replace(span, start=0, stop=length), old.position.name)
        guard = [self._any_active(initial[0])] if is_guarded(op) else []
        carried = [Value(x.type, name.name) for x, name in zip(initial, op.carried)]
        with self.inside(loop_body([axis], [*(Value(x.type) for x in guard), *carried])) as body:
            self._bind_batched(op.carried, carried)
            running = self._all([self._enter(old, axis, span.start, lengths), *carried[: len(guard)]])
            with self.only(running):
                self.visit_all(op.body.ops[:-1])
            new = list(map(self._tile, op.body.yielded))
            if running:
                new = [self._selected(running, *pair) for pair in zip(new, carried)]
            self.add("yield", [*map(self._any_active, new[: len(guard)]), *new])
        self.location = op.location
        loop = self.loop(axis, [*guard, *initial], body, bool(guard))
        if "typical_length" in op.attributes:
            loop.attributes["typical_length"] = op["typical_length"]
        if lengths:
            self.ragged_loops[op] = loop
        return loop.results[len(guard) :]

    def _any_active(self, rows: Value) -> Value:
        return any_of(self, self._filled(self.active, rows, False))

    def _enter(self, old: LoopAxis, new: LoopAxis, start: Size, lengths: Value | None) -> Value | None:
        """Binds a loop's position and tile size, and returns the rows that have this iteration, unless all do."""
        position = start + new.position.size
        if self.varies(start):
            self._bind_batched([old.position], [self.per_row(position)])
        else:
            self.bind(old.position, self.index(position))
        self.sizes[old.position] = position
        if not lengths:
            if old.tile_size and new.tile_size:
                self.bind(old.tile_size, new.tile_size)
            return None
        left = self.elementwise("sub", lengths, self.index(new.position.size))
        if old.tile_size and new.tile_size:
            self.capacities[old.tile_size.size] = new.tile_size.size
            own = self.elementwise("minimum", left, self.index(new.tile_size.size))
            self._bind_batched([old.tile_size], [self.elementwise("maximum", own, self.index(0))])
        return self.elementwise("lt", self.index(0), left)


def _outer_axis(memory: Value) -> int:
    """An axis whose index can hide an element. An array without axes has none."""
    assert isinstance(memory.type, Memory)
    if not memory.rank:
        raise CannotBatch
    return 1 if memory.type.contiguous == 0 and memory.rank > 1 else 0
