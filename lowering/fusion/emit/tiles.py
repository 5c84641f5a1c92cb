"""Emits the scalar expressions of a launch as ops on tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tkdsl.ir.builder import Builder, as_size
from tkdsl.ir.core import Block, Shape, Value
from tkdsl.ir.dtypes import UNSIGNED, int32
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.ops.scans import scan
from tkdsl.ir.ops.sorting import sort
from tkdsl.ir.sizes import Size, Symbol, substitute
from tkdsl.lowering.fusion.loop_nests.indices import is_all_of, is_window
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Domain, Node, axes_in, in_order, lookups_in
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul

Order = tuple[Axis, ...]


class Tile(NamedTuple):
    value: Value
    axes: Order


@dataclass
class Frame:
    """The body of a loop that is being emitted, with the tiles that are available in it."""

    block: Block
    tiles: dict[Node, Tile] = field(default_factory=dict)
    finished: dict[Node, Node] = field(default_factory=dict)
    scans: dict[Node, list[Tile]] = field(default_factory=dict)


class TileWriter(Builder):
    """Emits each node on first use, into the outermost loop that can compute it (loop-invariant code motion)."""

    def __init__(self, tiled: frozenset[Axis], block: Block) -> None:
        super().__init__(block)
        self.tiled = tiled
        self.frames: dict[Domain, Frame] = {}
        self.starts: dict[Symbol, Size] = dict.fromkeys((axis for axis in tiled if axis.whole), 0)
        self.extents: dict[Axis, Size] = {axis: axis.length for axis in tiled if axis.whole}
        self.prefixes: dict[Node, Sequence[Value]] = {}  # each scan's total over the earlier tiles of its loop
        self.natural_orders: dict[Node, Order | None] = {}

    def window(self, access: Access) -> tuple[tuple[Size, ...], tuple[Size | None, ...]]:
        starts = self.starts | {x: as_size(self.tile(x.node).value) for x in lookups_in(*access.indices)}
        extent = (next((self.extents[axis] for axis in axes_in(i) & self.tiled), None) for i in access.indices)
        return tuple(substitute(index, starts) for index in access.indices), tuple(extent)

    def along(self, access: Access) -> Order:
        """Returns the tiled axes of an access, in the array's own axis order."""
        found: list[Axis] = []
        for index in access.indices:
            found += [axis for lookup in lookups_in(index) for axis in self.natural_order(lookup.node) or ()]
            found += in_order(axes_in(index) & self.tiled)
        return tuple(dict.fromkeys(found))

    def shape(self, axes: Sequence[Axis | None]) -> Shape:
        return tuple(1 if axis is None else self.extents[axis] for axis in axes)

    def order(self, axes: frozenset[Axis], wanted: Sequence[Axis | None] = ()) -> Order:
        """Returns the tiled axes among `axes`, as far as possible in the order `wanted`."""
        usual = sorted(in_order(axes & self.tiled), key=lambda axis: (axis.whole, axis.domain.depth))
        return tuple(dict.fromkeys(axis for axis in (*wanted, *usual) if axis is not None and axis in usual))

    def natural_order(self, node: Node) -> Order | None:
        """Returns the memory order of a tile computed directly from loads, or () if it depends on a reduction."""
        if node not in self.natural_orders:
            axes = node.axes & self.tiled
            if node.op in ("read", "held"):
                found: Order | None = self.along(node.detail)
            elif node.op in ("reduce", "partial", "carried", "final"):
                found = ()
            elif node.op == "exchange":
                found = self._exchanged_order(node)
            else:
                orders = [self.natural_order(x) for x in node.operands if axes <= x.axes]
                found = () if () in orders else next(filter(None, orders), None)
            self.natural_orders[node] = found
        return self.natural_orders[node]

    def _exchanged_order(self, node: Node) -> Order:
        """Returns the order of an exchange's table, with the axes of each position in place of the table's own."""
        table, *positions = node.operands
        moved = {axis: in_order(position.axes & self.tiled) for axis, position in zip(node.detail.axes, positions)}
        source = self.order(table.axes.union(moved), self.natural_order(table) or ())
        return tuple(dict.fromkeys(new for axis in source for new in moved.get(axis, [axis])))

    def broadcast(self, node: Node, axes: Sequence[Axis | None]) -> Value:
        """Returns `node` as a tile with exactly these axes. None stands for an axis of size 1."""
        return self.arranged(self.tile(node, axes), axes)

    def operand(self, node: Node, order: Order) -> Value:
        """Like `broadcast`, but a scalar stays a scalar."""
        return self.broadcast(node, order if node.axes & self.tiled else ())

    def arranged(self, tile: Tile, axes: Sequence[Axis | None]) -> Value:
        sources = [tile.axes.index(axis) if axis in tile.axes else None for axis in axes]
        return self.arrange(tile.value, sources, self.shape(axes))

    def tile(self, node: Node, wanted: Sequence[Axis | None] = ()) -> Tile:
        frame = self.frames[node.domain]
        if node not in frame.tiles:
            location = self.location
            with self.inside(frame.block):
                if node in frame.finished:
                    order = self.order(node.axes, wanted)
                    tile = Tile(self.broadcast(frame.finished[node], order), order)
                else:
                    self.location = node.location or location
                    order = self.order(node.axes, self.natural_order(node) or wanted)
                    tile = Tile(self._computed(node, order), order)
            if tile.value.producer and not tile.value.name:
                tile.value.name = node.name
            frame.tiles[node], self.location = tile, location
        return frame.tiles[node]

    def _computed(self, node: Node, order: Order) -> Value:
        if node.op == "const":
            return self.const(node.detail, node.dtype)
        if node.op == "scalar":
            scalar: Value = node.detail
            return scalar
        if node.op == "index":
            if not is_window([node.detail], self.tiled):
                return self.broadcast(node.graph.as_arithmetic(node.detail), order)
            start = substitute(node.detail, self.starts)
            return self.iota(start, self.extents[order[0]]) if order else self.index(start)
        if node.op in ("read", "held"):
            return self._read(node, order)
        if node.op in ("reduce", "partial"):
            return self._reduced(node, order)
        if node.op == "entry":
            table, index = self.broadcast(node.operands[0], [node.detail]), self.operand(node.operands[1], order)
            return gather(self, table, [index], self.shape(order), padded=True)
        if node.op == "exchange":
            return self._exchanged(node, order)
        if node.op == "sort":
            axis, op = node.detail
            return sort(self, self.broadcast(node.operands[0], order), order.index(axis), op["count"], *op["key_bits"])
        if node.op == "scanned":
            return self.arranged(self.scanned(node.operands[0], order)[node.detail[0]], order)
        operands = [self.operand(operand, order) for operand in node.operands]
        if node.op == "placed":
            return self.broadcast(node.operands[0], order)
        if node.op == "product":
            return self.elementwise("mul", *(self.cast(x, node.dtype) for x in operands))
        return self.elementwise(node.op, *operands, dtype=node.dtype)

    def _exchanged(self, node: Node, order: Order) -> Value:
        table, *positions = node.operands
        moved = dict(zip(node.detail.axes, positions))
        source = self.order(table.axes.union(moved), self.tile(table).axes)
        indices = [
            self.operand(moved[axis], order) if axis in moved else self._positions(axis, order) for axis in source
        ]
        kept = tuple(i - len(source) for i, axis in enumerate(source) if axis not in moved)
        return gather(self, self.broadcast(table, source), indices, self.shape(order), padded=True, kept=kept)

    def _positions(self, axis: Axis, order: Order) -> Value:
        """Returns each element's position along `axis`, counted from the start of the tile."""
        return self.arranged(Tile(self.iota(0, self.extents[axis]), (axis,)), order)

    def _read(self, node: Node, order: Order) -> Value:
        source, indices, padded, bits, packed_axis = node.detail
        if node.op == "held" and is_all_of(indices, source.shape):
            return self.arrange(source, [i for i, index in enumerate(indices) if index != 0])
        if node.op == "read" and is_window(indices, self.tiled):
            origin, extent = self.window(node.detail)
            options: dict[str, Any] = {"padded": True} if padded else {}
            if bits:
                options.update(bits=bits, packed_axis=packed_axis)
            return self.load(source, origin, extent, node.dtype, **options)
        if bits:
            return self.broadcast(_unpacked(node), order)
        positions = [self.operand(node.graph.index(index), order) for index in indices]
        return gather(self, source, positions, self.shape(order), padded or node.op == "held")

    def scanned(self, node: Node, wanted: Order = ()) -> list[Tile]:
        """Returns the results of a scan: this tile's own scan, combined with the prefix from the earlier tiles."""
        (combine, axis), frame = node.detail, self.frames[node.domain]
        if node not in frame.scans:
            order = self.order(node.axes, self.natural_order(node) or wanted)
            values = [self.broadcast(operand, order) for operand in node.operands]
            if axis in order:
                values = scan(self, values, order.index(axis), combine)
                if not axis.whole:
                    self.block.ops[-1].attributes["continued"] = True  # See `passes/parallelism/carried_scans.py`.
            if not axis.whole:
                others = self.order(node.axes - {axis})
                earlier = [self.arranged(Tile(prefix, others), order) for prefix in self.prefixes[node]]
                first = self.elementwise("eq", self.index(self.starts[axis]), self.index(0))
                joined = combine.build(self, earlier, values)
                values = [self.elementwise("where", first, *pair) for pair in zip(values, joined)]
            frame.scans[node] = [Tile(value, order) for value in values]
        return frame.scans[node]

    def last_along(self, tile: Tile, axis: Axis) -> Value:
        order = self.order(frozenset(tile.axes) - {axis})
        if axis not in tile.axes:
            return self.arranged(tile, order)
        positions = [
            self.index(size - 1) if other is axis else self._positions(other, order)
            for other, size in zip(tile.axes, tile.value.shape)
        ]
        return gather(self, tile.value, positions, self.shape(order))

    def _reduced(self, node: Node, order: Order) -> Value:
        (body,), reduced = node.operands, self.order(frozenset(node.detail.axes))
        if is_matmul(body) and (product := self._as_dot(body, order, reduced)):
            return product
        if not reduced:
            return self.broadcast(body, order)
        if node.detail.kind == "sum" and body.axes.isdisjoint(reduced):
            count = self.cast(self.index(math.prod(self.shape(reduced))), node.dtype)
            return self.elementwise("mul", self.broadcast(body, order), count)
        whole = self.order(body.axes | set(reduced), self.natural_order(body) or (*order, *reduced))
        total = self.reduce(node.detail.kind, self.broadcast(body, whole), [whole.index(axis) for axis in reduced])
        return self.arranged(Tile(total, tuple(axis for axis in whole if axis not in reduced)), order)

    def _as_dot(self, product: Node, order: Order, reduced: Order) -> Value | None:
        """Emits a matmul as a `dot`, with its operands swapped if that gives the result the axis order wanted."""
        left, right = product.operands
        batch = [axis for axis in order if axis in left.axes & right.axes]
        rows, columns = ([axis for axis in order if axis not in other.axes] for other in (right, left))
        if len(reduced) != 1 or max(len(rows), len(columns)) > 1 or not rows + columns:
            return None
        if not ((rows and columns) or left.dtype.itemsize < 4 or product.detail.ordered):
            return None
        if rows and columns and order.index(rows[0]) > order.index(columns[0]):
            left, right, rows, columns = right, left, columns, rows
        row, column = (side[0] if side else None for side in (rows, columns))
        a, b = self.broadcast(left, (*batch, row, *reduced)), self.broadcast(right, (*batch, *reduced, column))
        axes = (*batch, row, column)
        options = {name: x for name in ("precision", "ordered") if (x := getattr(product.detail, name))}
        return self.arrange(self.dot(a, b, **options), [axes.index(axis) for axis in order])


def _unpacked(read: Node) -> Node:
    """Extracts a packed sub-byte field from its one or two words, for a gather that no `load` can unpack."""
    graph, (source, indices, _, bits, axis) = read.graph, read.detail
    size, working = source.dtype.bits, UNSIGNED[max(source.dtype.itemsize, 4)]
    first = indices[axis] * bits // size
    shift = indices[axis] * bits - first * size

    def word(offset: int) -> Node:
        found = graph.access("read", Access(source, replaced(indices, axis, first + offset), padded=True))
        return found.cast(UNSIGNED[source.dtype.itemsize]).cast(working)

    low = word(0).apply("shr", graph.index(shift).cast(working))
    if size % bits:
        low = low.apply("or", word(1).apply("shl", graph.index(size - shift).cast(working)))
    value, sign = low.cast(int32).apply("and", (1 << bits) - 1), 1 << bits - 1
    return (value.apply("xor", sign) - sign if read.dtype.signed else value).cast(read.dtype)
