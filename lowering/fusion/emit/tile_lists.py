"""Emits the launch that lists the blocks which a mask leaves visible. See `ir/ops/tile_lists.py` for the table."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Range, Tensor, Value
from tkdsl.ir.dtypes import int32, int64
from tkdsl.ir.ops.gather_scatter import scatter
from tkdsl.ir.ops.scans import Combiner, Step, scan
from tkdsl.ir.ops.tile_lists import FULL_START, FULL_STOP, RANKS, list_start, row_length
from tkdsl.ir.sizes import Size, ceil_divide
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.emit.data_masks import DataMask, find_data_mask
from tkdsl.lowering.fusion.emit.mask_bounds import BlockBounds, Span
from tkdsl.lowering.fusion.emit.tiles import Frame, TileWriter
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Domain, Graph, Node, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import ReductionLoop
from tkdsl.lowering.fusion.sizing import Sizing

_SUM = Combiner((Step("add", int32, (0, 1)),), (2,))


class Listing(NamedTuple):
    mask: DataMask
    table: Value
    uniform: dict[Node, bool]  # for each test that holds throughout full blocks, whether it does in all listed ones


def list_visible_tiles(nest: Nest, sizing: Sizing, scratch: Scratch, block: Block) -> dict[ReductionLoop, Listing]:
    """Appends to `block` a launch for each loop of `nest` that has such a mask."""
    lists = {}
    for loop in nest.scope.walk():
        if (mask := find_data_mask(loop, nest, sizing)) and scratch.knows(*(axis.length for axis in mask.blocks)):
            lists[loop] = _listed(mask, loop.domain.axes, scratch, block)
    return lists


def _listed(mask: DataMask, own: tuple[Axis, ...], scratch: Scratch, block: Block) -> Listing:
    graph, location = Graph(), mask.irregular[0].location
    *counts, blocks = (ceil_divide(axis.length, length) for axis, length in mask.blocks.items())
    rows, (along,) = [Axis(count, graph.root) for count in counts], Domain(graph.root, [blocks]).axes
    spans = {axis: Span(0, axis.length) for test in mask.tests for axis in test.axes}
    spans |= {axis: Span(new.size * n, n) for (axis, n), new in zip(mask.blocks.items(), (*rows, along))}
    bounds = BlockBounds(graph, spans, mask.dense)
    held = {test: bounds.of(test if outcome else test.apply("not")) for test, outcome in mask.tests.items()}
    inside = [test for test in mask.tests if not test.axes.isdisjoint(own[own.index(mask.axis) :])]
    both = functools.partial(graph.apply, "and")
    visible = functools.reduce(both, (ends.high for ends in held.values()))
    full = functools.reduce(both, (held[test].low for test in inside))
    table = scratch.allocate("visible_tiles", int32, (*counts, row_length(blocks)), location).memory
    whole = (axis for node in walk([visible, full]) for axis in node.axes if axis.whole)
    writer = _Lister(frozenset({along, *whole}), block)
    writer.location = location
    writer.launch(table, rows, along, visible, full)
    return Listing(mask, table, {test: not bounds.samples(test) for test in inside})


class _Lister(TileWriter):
    def launch(self, table: Value, rows: list[Axis], along: Axis, visible: Node, full: Node) -> None:
        axes = [new_axis(Range(0, row.length), "row") for row in rows]
        self.starts |= {row: axis.position.size for row, axis in zip(rows, axes)}
        self.table, self.row = table, [axis.position.size for axis in axes]
        with self.inside(loop_body(axes)) as body:
            self.frames[visible.graph.root] = Frame(body)
            chunk, end = new_axis(Range(0, along.length, None, True), "blocks"), self.index(along.length, int32)
            assert chunk.tile_size
            self.starts[along], self.extents[along] = chunk.position.size, chunk.tile_size.size
            carried = [Value(Tensor(int32), name) for name in ("count", "full_start", "full_stop")]
            with self.inside(loop_body([chunk], carried)) as step:
                self.frames[along.domain] = Frame(step)
                is_visible, is_full = (self.broadcast(node, [along]) for node in (visible, full))
                self.add("yield", self._append(along, is_visible, is_full, carried, end))
            _, *run = self.loop(chunk, [zero := self.const(0, int32), end, end], step).results
            for cell, value in zip((FULL_START, FULL_STOP, RANKS), (*run, zero)):
                self._write(cell, value)
        self.grid(axes, body).attributes["lists_tiles"] = True

    def _write(self, cell: Size, value: Value) -> None:
        extent = (*(None for _ in self.row), *(value.shape or [None]))
        self.store(self.table, value, (*self.row, cell), extent)

    def _append(self, along: Axis, visible: Value, full: Value, carried: list[Value], end: Value) -> list[Value]:
        """Compacts a chunk of blocks by a prefix sum. The run of full blocks is the first that there is."""
        count, start, stop = carried
        apply, first, ones = self.elementwise, self.starts[along], self.cast(visible, int32)
        ranks = apply("add", scan(self, [ones], 0, _SUM)[0], count)
        self._write(RANKS + 1 + first, ranks)
        places = apply("sub", ranks, ones)
        cells = apply("add", self.cast(places, int64), self.index(list_start(along.length)))
        indices = [*map(self.index, self.row), apply("where", visible, cells, self.index(-1))]
        numbers = self.cast(self.iota(first, self.extents[along]), int32)
        scatter(self, self.table, numbers, indices, None, padded=True)

        def earliest(so_far: Value, test: Value) -> Value:
            candidates = apply("where", apply("and", visible, test), places, end)
            return apply("minimum", so_far, self.reduce("min", candidates, [0]))

        start = earliest(start, full)
        stop = earliest(stop, apply("and", apply("not", full), apply("lt", start, places)))
        return [apply("add", count, self.reduce("sum", ones, [0])), start, stop]
