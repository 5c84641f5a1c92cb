"""Writes a planned launch as array-stage ops: a grid, its loops and their tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tkdsl.ir.builder import Builder, as_size, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Shape, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.elementwise import REDUCTIONS
from tkdsl.ir.sizes import Size, Symbol, substitute
from tkdsl.lowering.fusion.nests import Nest
from tkdsl.lowering.fusion.nodes import Access, Axis, Loop, Node, axes_in, in_order
from tkdsl.lowering.fusion.roles import is_matrix_product
from tkdsl.lowering.fusion.skipping import deciding_tests, shrink
from tkdsl.lowering.fusion.sweeps import Scope, Store, Stretch, Sweep

Order = tuple[Axis, ...]


class Tile(NamedTuple):
    value: Value
    axes: Order


@dataclass
class _Frame:
    """The body of a loop that is being written."""

    block: Block
    tiles: dict[Node, Tile] = field(default_factory=dict)
    finished: dict[Node, Node] = field(default_factory=dict)


def emit(nest: Nest, block: Block, in_grid: bool) -> None:
    _Emitter(nest, block).launch(in_grid)


class _Emitter(Builder):
    """A node is written when it is first needed, into the outermost loop that can compute it."""

    def __init__(self, nest: Nest, block: Block) -> None:
        super().__init__(block)
        self.nest = nest
        self.frames: dict[Loop, _Frame] = {}
        self.starts: dict[Symbol, Size] = dict.fromkeys((axis for axis in nest.tiled if axis.whole), 0)
        self.extents: dict[Axis, Size] = {axis: axis.length for axis in nest.tiled if axis.whole}
        self.natural_orders: dict[Node, Order | None] = {}

    def launch(self, in_grid: bool) -> None:
        nest, names = self.nest, iter("mnpq")
        axes = [self._open(Stretch(a, 0, a.length), next(names, "t") if a in nest.tiled else "b") for a in nest.grid]
        with self.inside(self.block if in_grid else loop_body(axes)) as body:
            self.frames[nest.graph.root] = _Frame(body)
            self._scope(nest.scope, nest.graph.root)
        self.location = nest.location
        if not in_grid:
            self.grid(axes, body)

    def _open(self, stretch: Stretch, name: str) -> LoopAxis:
        tiled = stretch.axis in self.nest.tiled
        opened = new_axis(Range(stretch.start, stretch.stop, None if tiled else 1, tiled), name)
        self.starts[stretch.axis] = opened.position.size
        if opened.tile_size:
            self.extents[stretch.axis] = opened.tile_size.size
        return opened

    def _scope(self, scope: Scope, loop: Loop, results: Sequence[Node] = ()) -> list[Value]:
        for sweep in scope.sweeps:
            initial = [self._identity(state.kind, node) for state, node in sweep.results.items()]
            for node, value in zip(sweep.results.values(), self._sweep(sweep, sweep.loop.axes, initial)):
                self.frames[loop].tiles[node] = Tile(value, self._order(node.axes))
            self.frames[loop].finished.update(sweep.finished)
        values = [self.spread(node, self._order(node.axes)) for node in results]
        written = [self.spread(store.node, self._along(store.place)) for store in scope.stores]
        for store, value in zip(scope.stores, written):  # only now, since they may overwrite what the others read
            self._store(store, value)
        return values

    def _identity(self, kind: str, node: Node) -> Value:
        self.location = node.location
        return self.full(
            self._shape(self._order(node.axes)), self.const(REDUCTIONS[kind].identity(node.dtype), node.dtype)
        )

    def _sweep(self, sweep: Sweep, axes: Order, incoming: list[Value]) -> list[Value]:
        """One loop for each of `axes`, with the sweep's step inside the last."""
        if not axes:
            tiles = {
                node: Tile(value, self._order(node.axes)) for node, value in zip(sweep.step.old.values(), incoming)
            }
            self.frames[sweep.loop] = _Frame(self.block, tiles)
            return self._scope(sweep.body, sweep.loop, list(sweep.step.new.values()))
        name = "kjlr"[min(sweep.loop.depth, 4) - 1] if axes[0] in self.nest.tiled else "s"
        axis = self._open(self._stretch(sweep, axes[0]), name)
        names = sweep.recurrence.names()
        carried = [Value(value.type, names[state]) for state, value in zip(sweep.results, incoming)]
        with self.inside(loop_body([axis], carried)) as body:
            self.add("yield", self._sweep(sweep, axes[1:], carried))
        self.location = [*(x.location for x in sweep.results.values()), *(x.location for x in sweep.body.stores)][0]
        results = self.loop(axis, incoming, body).results
        for result, inner in zip(results, carried):
            result.name = inner.name
        return results

    def _stretch(self, sweep: Sweep, axis: Axis) -> Stretch:
        start: Size = 0
        stop = axis.length
        for part in (part for part in sweep.stretches if part.axis is axis):
            start, stop = substitute(part.start, self.starts), substitute(part.stop, self.starts)
        stretch = Stretch(axis, start, stop)
        if len(sweep.loop.axes) == 1:
            outer = [other for other in self.starts if isinstance(other, Axis) and other is not axis]
            ends = {a: (self.starts[a], self.starts[a] + self.extents.get(a, 1) - 1) for a in outer}
            for test, outcome in deciding_tests(sweep):
                stretch = shrink(stretch, test, outcome, functools.partial(self._as_symbol, sweep.loop), ends)
        return stretch

    def _as_symbol(self, loop: Loop, node: Node) -> Size | None:
        if node.loop.depth >= loop.depth or node.axes & self.nest.tiled:
            return None
        return as_size(self.tile(node.cast(int64)).value)

    def _store(self, store: Store, value: Value) -> None:
        self.location = store.location
        if store.tile:  # the ops that follow know the tile by this value
            along = self._along(store.place)
            axes = [next((along.index(a) for a in axes_in(index)), None) for index in store.place.indices]
            self.block.ops.append(Op("arrange", [value], {"axes": tuple(axes)}, [store.tile], location=self.location))
            return
        repeats = [axis for axis in self.nest.grid if axis not in axes_in(*store.place.indices)]
        if not repeats or store.loop.depth:
            self.store(store.place.source, value, *self._window(store.place))
            return
        # Several blocks compute the same state, and the first of them stores it.
        first = self.elementwise("eq", self.index(sum(self.starts[axis] for axis in repeats)), self.index(0))
        with self.inside(Block()) as then:
            self.store(store.place.source, value, *self._window(store.place))
            self.add("yield")
        self.add("if", [first], regions=[then, Block(ops=[Op("yield", [], {}, [])])])

    def _window(self, access: Access) -> tuple[list[Size], list[Size | None]]:
        origin = [substitute(index, self.starts) for index in access.indices]
        return origin, [next((self.extents[a] for a in axes_in(i) & self.nest.tiled), None) for i in access.indices]

    def _along(self, access: Access) -> Order:
        return tuple(axis for index in access.indices for axis in axes_in(index) & self.nest.tiled)

    def _shape(self, axes: Sequence[Axis | None]) -> Shape:
        return tuple(1 if axis is None else self.extents[axis] for axis in axes)

    def _order(self, axes: frozenset[Axis], wanted: Sequence[Axis | None] = ()) -> Order:
        """The tiled ones of `axes`, as far as possible in the order `wanted`."""
        usual = sorted(in_order(axes & self.nest.tiled), key=lambda axis: (axis.whole, axis.loop.depth))
        return tuple(dict.fromkeys(axis for axis in (*wanted, *usual) if axis is not None and axis in usual))

    def _natural_order(self, node: Node) -> Order | None:
        """The order in memory of a tile that is computed straight from loads. Empty if a product has a say in it."""
        if node not in self.natural_orders:
            axes = node.axes & self.nest.tiled
            if node.op in ("read", "held"):
                found: Order | None = self._along(node.detail)
            elif node.op in ("fold", "partial", "carried", "final"):
                found = ()
            else:
                orders = [self._natural_order(x) for x in node.operands if axes <= x.axes]
                found = () if () in orders else next(filter(None, orders), None)
            self.natural_orders[node] = found
        return self.natural_orders[node]

    def spread(self, node: Node, axes: Sequence[Axis | None]) -> Value:
        """`node` as a tile with exactly these axes; None is one of size 1."""
        tile = self.tile(node, axes)
        return self._arranged(tile, axes)

    def _arranged(self, tile: Tile, axes: Sequence[Axis | None]) -> Value:
        picks = [tile.axes.index(axis) if axis in tile.axes else None for axis in axes]
        return self.arrange(tile.value, picks, self._shape(axes))

    def tile(self, node: Node, wanted: Sequence[Axis | None] = ()) -> Tile:
        frame = self.frames[node.loop]
        if node not in frame.tiles:
            location = self.location
            with self.inside(frame.block):
                if node in frame.finished:
                    order = self._order(node.axes, wanted)
                    tile = Tile(self.spread(frame.finished[node], order), order)
                else:
                    self.location = node.location or location
                    tile = self._computed(node, self._order(node.axes, self._natural_order(node) or wanted))
            if tile.value.producer and not tile.value.name:
                tile.value.name = node.name
            frame.tiles[node], self.location = tile, location
        return frame.tiles[node]

    def _computed(self, node: Node, order: Order) -> Tile:
        if node.op == "const":
            return Tile(self.const(node.detail, node.dtype), ())
        if node.op == "scalar":
            return Tile(node.detail, ())
        if node.op == "index":
            start = substitute(node.detail, self.starts)
            return Tile(self.iota(start, self.extents[order[0]]) if order else self.index(start), order)
        if node.op == "read":
            return Tile(self.load(node.detail.source, *self._window(node.detail)), order)
        if node.op == "held":
            kept = [i for i, index in enumerate(node.detail.indices) if index != 0]
            return Tile(self.arrange(node.detail.source, kept), order)
        if node.op in ("fold", "partial"):
            return Tile(self._reduced(node, order), order)
        operands = [self.spread(x, order if x.axes & self.nest.tiled else ()) for x in node.operands]
        if node.op == "product":
            return Tile(self.elementwise("mul", *(self.cast(x, node.dtype) for x in operands)), order)
        return Tile(self.elementwise(node.op, *operands, dtype=node.dtype), order)

    def _reduced(self, node: Node, order: Order) -> Value:
        (body,), folded = node.operands, self._order(frozenset(node.detail.axes))
        if is_matrix_product(body) and (product := self._multiplied(body, order, folded)):
            return product
        if node.detail.kind == "sum" and body.axes.isdisjoint(folded):
            count = self.cast(self.index(math.prod(self._shape(folded))), node.dtype)
            return self.elementwise("mul", self.spread(body, order), count)
        whole = self._order(body.axes | set(folded), self._natural_order(body) or (*order, *folded))
        total = self.reduce(node.detail.kind, self.spread(body, whole), [whole.index(axis) for axis in folded])
        return self._arranged(Tile(total, tuple(axis for axis in whole if axis not in folded)), order)

    def _multiplied(self, product: Node, order: Order, folded: Order) -> Value | None:
        """A `dot`, with its operands exchanged if that gives the result in the order wanted."""
        left, right = product.operands
        batch = [axis for axis in order if axis in left.axes & right.axes]
        rows, columns = ([axis for axis in order if axis not in other.axes] for other in (right, left))
        if len(folded) != 1 or max(len(rows), len(columns)) > 1 or not rows + columns:
            return None
        if not ((rows and columns) or left.dtype.is_narrow_float):
            return None
        if rows and columns and order.index(rows[0]) > order.index(columns[0]):
            left, right, rows, columns = right, left, columns, rows
        row, column = (side[0] if side else None for side in (rows, columns))
        result = self.dot(self.spread(left, (*batch, row, *folded)), self.spread(right, (*batch, *folded, column)))
        axes = (*batch, row, column)
        return self.arrange(result, [axes.index(axis) for axis in order])
