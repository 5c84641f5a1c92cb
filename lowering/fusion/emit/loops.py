"""Writes a planned launch as array-stage ops: a grid, its loops and their stores."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tkdsl.ir.builder import as_size, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Value
from tkdsl.ir.dtypes import DType, int64
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import scatter
from tkdsl.ir.ops.tile_lists import TileList
from tkdsl.ir.sizes import Size, ceil_divide, substitute
from tkdsl.lowering.fusion.emit.chained_sums import chain_sums
from tkdsl.lowering.fusion.emit.masked_tile_skipping import START_MULTIPLE, shrink, skipping_masks
from tkdsl.lowering.fusion.emit.shared_sums import share_sum
from tkdsl.lowering.fusion.emit.tile_lists import Listing
from tkdsl.lowering.fusion.emit.tiles import Frame, Order, Tile, TileWriter
from tkdsl.lowering.fusion.loop_nests.indices import is_window
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Domain, Node, axes_in, in_order
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Chunk, ReductionLoop, Scope, Store
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import online_merge


def emit(nest: Nest, block: Block, in_grid: bool, lists: Mapping[ReductionLoop, Listing]) -> None:
    _Emitter(nest, block, lists).launch(in_grid)


class _Emitter(TileWriter):
    def __init__(self, nest: Nest, block: Block, lists: Mapping[ReductionLoop, Listing]) -> None:
        super().__init__(nest.tiled, block)
        self.nest, self.lists = nest, lists
        self.listed_masks: dict[Node, dict[str, bool]] = {}  # the attributes of each, in the loops being emitted

    def launch(self, in_grid: bool) -> None:
        nest, names = self.nest, iter("mnpq")
        axes = [self._open(Chunk.whole(a), next(names, "t") if a in self.tiled else "b") for a in nest.grid]
        with self.inside(self.block if in_grid else loop_body(axes)) as body:
            self.frames[nest.graph.root] = Frame(body)
            self._scope(nest.scope, nest.graph.root)
        self.location = nest.location
        if not in_grid:
            chain_sums(body)
            grid = self.grid(axes, body)
            for sharing in (store.sharing for store in nest.stores if store.sharing):
                self.block.ops[-1] = share_sum(grid, nest.grid.index(sharing.axis), sharing)

    def _open(self, chunk: Chunk, name: str) -> LoopAxis:
        tiled = chunk.axis in self.tiled
        opened = new_axis(
            Range(chunk.start, chunk.stop, chunk.axis.domain.step if tiled else chunk.stride, tiled), name
        )
        self.starts[chunk.axis] = opened.position.size
        if opened.tile_size:
            self.extents[chunk.axis] = opened.tile_size.size
        return opened

    def _scope(self, scope: Scope, domain: Domain, results: Sequence[Node] = ()) -> list[Value]:
        for loop in scope.loops:
            initial = []
            for state, node in loop.results.items():
                self.location = node.location
                initial.append(self._filled(node.axes, REDUCTIONS[state.kind].identity(node.dtype), node.dtype))
            for node, value in zip(loop.results.values(), self._loop(loop, loop.domain.axes, initial)):
                self.frames[domain].tiles[node] = Tile(value, self.order(node.axes))
            if loop.is_splittable and not domain.depth:
                self._add_merge(loop, self.block.ops.pop())
            self.frames[domain].finished.update(loop.finished)
        values = [self.broadcast(node, self.order(node.axes)) for node in results]
        orders = [self.order(store.axes, self.along(store.place)) for store in scope.stores]
        written = [self.broadcast(store.node, order) for store, order in zip(scope.stores, orders)]
        for store in (store for store in scope.stores if store.check):
            for node in store.node.operands[1:]:  # Emitted here, because a branch around the check would hide them.
                self.tile(node)
        for store, value, order in zip(scope.stores, written, orders):  # Last: they may overwrite the inputs.
            self._store(store, Tile(value, order))
        return values

    def _add_merge(self, loop: ReductionLoop, op: Op) -> None:
        """Emits `op` again, now with its merge, whose parameters it carries."""
        op.attributes["merge"], parameters = online_merge(loop, self.order)
        for value in (self.broadcast(node, self.order(node.axes)) for node in parameters):
            carried, result = Value(value.type, value.name), Value(value.type, value.name)
            result.producer = op
            op.operands.append(value)
            op.body.arguments.append(carried)
            op.body.yielded.append(carried)
            op.results.append(result)
        self.block.ops.append(op)

    def _filled(self, axes: frozenset[Axis], number: float, dtype: DType) -> Value:
        return self.full(self.shape(self.order(axes)), self.const(number, dtype))

    def _loop(self, loop: ReductionLoop, axes: Order, incoming: list[Value]) -> list[Value]:
        """Emits one `for` op for each of `axes`. The innermost holds the update, and carries the prefixes of scans."""
        name = "kjlr"[min(loop.domain.depth, 4) - 1] if axes[0] in self.tiled else "s"
        tiles = self._tile_list(loop, axes[0])
        multiple = tiles.block if tiles else START_MULTIPLE if axes[0] in self.tiled else 1
        axis = self._open(self._unmasked_range(loop, axes[0], multiple), name)
        scans = [(scan, operand) for scan in loop.scans for operand in scan.operands if len(axes) == 1]
        incoming = [*incoming, *(self._filled(scan.axes - {axes[0]}, 0, operand.dtype) for scan, operand in scans)]
        names = [*map(loop.recurrence.names().__getitem__, loop.results), *("prefix" for _ in scans)]
        carried = [Value(value.type, name) for value, name in zip(incoming, names)]
        with self.inside(loop_body([axis], carried)) as body:
            self.add("yield", self._loop(loop, axes[1:], carried) if axes[1:] else self._step(loop, carried))
        self.location = [*(x.location for x in loop.results.values()), *(x.location for x in loop.body.stores)][0]
        results = self.loop(axis, incoming, body).results
        if loop.is_splittable and loop.chunk and loop.chunk.axis is axes[0]:
            self.block.ops[-1].attributes["chunked"] = True
        if tiles:
            self.block.ops[-1].attributes["tile_list"] = tiles
        for result, inner in zip(results, carried):
            result.name = inner.name
        return results[: len(loop.results)]

    def _tile_list(self, loop: ReductionLoop, axis: Axis) -> TileList | None:
        if loop not in self.lists or self.lists[loop].mask.axis is not axis:
            return None
        mask, table, _ = self.lists[loop]
        *rows, (_, block) = mask.blocks.items()
        first = self.load(table, [*(self.starts[row] // n for row, n in rows), 0], [None] * table.rank)
        others = tuple((self.starts[row], self.extents[row], n) for row, n in rows if row in self.tiled)
        return TileList(self.cast(first, int64).size, block, ceil_divide(axis.length, block), others)

    def _computed(self, node: Node, order: Order) -> Value:
        value = super()._computed(node, order)
        if attributes := self.listed_masks.get(node):
            return self.value("listed_mask", [value], value.type, **attributes)
        return value

    def _step(self, loop: ReductionLoop, carried: list[Value]) -> list[Value]:
        remaining = iter(carried)
        tiles = {node: Tile(next(remaining), self.order(node.axes)) for node in loop.step.old.values()}
        self.frames[loop.domain] = Frame(self.block, tiles)
        self.prefixes |= {scan: [next(remaining) for _ in scan.operands] for scan in loop.scans}
        outer = self.listed_masks
        if loop in self.lists:
            mask, _, uniform = self.lists[loop]
            self.listed_masks = outer | {x: {"outcome": mask.tests[x], "uniform": uniform[x]} for x in uniform}
        states = self._scope(loop.body, loop.domain, list(loop.step.new.values()))
        self.listed_masks = outer
        return states + [self.last_along(tile, scan.detail.axis) for scan in loop.scans for tile in self.scanned(scan)]

    def _unmasked_range(self, loop: ReductionLoop, axis: Axis, multiple: int) -> Chunk:
        """Returns the range of one axis of `loop`, without the tiles that are fully masked."""
        chunk = Chunk.whole(axis)
        if (part := loop.chunk) and part.axis is axis:
            chunk = Chunk(axis, substitute(part.start, self.starts), substitute(part.stop, self.starts), part.stride)
        inner = loop.domain.axes[loop.domain.axes.index(axis) + 1 :]
        outer = [other for other in self.starts if isinstance(other, Axis) and other is not axis]
        ends = {a: (self.starts[a], self.starts[a] + self.extents.get(a, 1) - 1) for a in outer}
        ends |= {other: (0, other.length - 1) for other in inner}
        scalar = functools.partial(self._as_symbol, loop.domain)
        for test, outcome in skipping_masks(loop):
            chunk = shrink(chunk, test, outcome, scalar, ends, multiple)
        return chunk

    def _as_symbol(self, domain: Domain, node: Node) -> Size | None:
        if node.domain.depth >= domain.depth or node.axes & self.tiled:
            return None
        return as_size(self.tile(node.cast(int64)).value)

    def _store(self, store: Store, tile: Tile) -> None:
        self.location = store.location
        if store.tile:  # Later ops refer to the tile by this value.
            axes = tuple(next((tile.axes.index(a) for a in axes_in(index)), None) for index in store.place.indices)
            self.block.ops.append(Op("arrange", [tile.value], {"axes": axes}, [store.tile], location=self.location))
            return
        repeats = [axis for axis in self.nest.grid if axis not in store.axes]
        if not repeats or store.domain.depth:
            self._write(store, tile)
            return
        # Several blocks compute the same state, and the first of them stores it.
        first = self.elementwise("eq", self.index(sum(self.starts[axis] for axis in repeats)), self.index(0))
        with self.inside(Block()) as then:
            self._write(store, tile)
        self.when(first, then.ops)

    def _progress(self, domain: Domain) -> Size:
        """Returns how many positions of the enclosing loops lie before the end of this iteration's tile."""
        axes = in_order(domain.enclosing_axes())
        start = flatten([self.starts[axis] for axis in axes], [axis.length for axis in axes])
        return start + self.extents.get(axes[-1], 1)

    def _write(self, store: Store, tile: Tile) -> None:
        memory, indices, *_ = store.place
        if store.check:
            shown = [self.operand(node, tile.axes) for node in store.node.operands[1:]]
            self.add("expect", [tile.value, *shown], **store.check.attributes)
        elif not store.combine and is_window(indices, self.tiled) and tile.axes == self.along(store.place):
            self.store(memory, tile.value, *self.window(store.place))
            if store.sharing:
                self.block.ops[-1].attributes["turn"] = self._progress(store.domain)
        else:
            positions = [self.operand(self.nest.graph.index(index), tile.axes) for index in indices]
            scatter(self, memory, tile.value, positions, store.combine)
