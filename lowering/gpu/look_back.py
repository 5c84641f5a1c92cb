"""Single-pass scans by decoupled look-back, in a fixed order.

Each tile of a long scan becomes an iteration of the grid. Its block publishes the tile's total, and combines those of
the tiles before it. The totals form a tree of fixed shape, like a Fenwick tree: the last tile of each group publishes
the whole group's, one level up. So a block reads a few siblings at each level, no chain of waits is longer than the
tree is deep, and the bits do not depend on timing. Blocks take their tiles from a queue, so none waits for a tile that
has not started.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Range, Shape, Value
from tkdsl.ir.dtypes import UNSIGNED, DType, bool_, uint32, uint64
from tkdsl.ir.ops import ENDLESS
from tkdsl.ir.ops.gather_scatter import gather, scatter
from tkdsl.ir.ops.scans import Combiner, scan
from tkdsl.ir.sizes import Size, round_up
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.gpu.memory.contiguity import mark_contiguity
from tkdsl.lowering.gpu.scheduler.look_back_costs import radix_for, words_in
from tkdsl.lowering.gpu.scheduler.search import best_seconds
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.passes.parallelism.carried_scans import ScanChunker, ScanLoop, ScanNote, last_along, scan_loop_of
from tkdsl.lowering.rewriting import expand_ops, positions_along

CHUNKS_PER_SM = 8  # at most, and more than half as many


def choose_look_backs(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    """Moves a scan's loop into its grid, where the cost model predicts that to be faster."""
    notes = []

    def chosen(grid: Op) -> list[Op]:
        if grid.name != "grid" or not (found := scan_loop_of(grid)):
            return [grid]
        candidates = [grid, *_lifted(grid, found, assumptions, machine)]
        best = min(candidates, key=lambda candidate: best_seconds(candidate, assumptions, machine))
        if best is not grid:
            notes.append(ScanNote(found.loop.location, "among blocks, by look-back"))
        return [best]

    expand_ops(function.body, chosen)
    return replace(function, notes=[*function.notes, *notes])


def _lifted(grid: Op, found: ScanLoop, assumptions: Assumptions, machine: Machine) -> Iterator[Op]:
    """The grid with a block for each tile, and with a block for each chunk of tiles.

    Chunks suit totals that a block holds whole, which may cost more to pass on than to find, and lengths from data.
    """
    (span, _, _), own = found.loop.axes[0], set(grid.body.defined())
    if (longest := known_bound(span.stop, True, lambda symbol: symbol not in own)) == span.stop:
        yield _LoopLifter(found).lifted(grid, found.loop.axes[0])
    narrow = {1, *(axis.tile_size.size for axis in grid.axes if axis.tile_size)}
    is_wide = not all(narrow.issuperset(prefix.shape) for prefix in found.loop.carried)
    if longest is not None and (is_wide or longest != span.stop):
        length = assumptions.typical(longest) // (CHUNKS_PER_SM * machine.multiprocessors)
        step = round_up(1 << length.bit_length(), span.step or 1)
        yield _LoopLifter(found).lifted(grid, new_axis(Range(0, longest, step), "chunk"))


class _LoopLifter(ScanChunker):
    is_by_tiles = False

    def lifted(self, grid: Op, scanned: LoopAxis) -> Op:
        """Each block takes one tile, or else goes twice over a step of `scanned`: for its total, and then to scan.

        The scanned axis comes first, so that a block's predecessors have started as long before it as they can.
        """
        loop = self.found.loop
        self.is_by_tiles = scanned in loop.axes
        axes = [self.copy_axis(axis) for axis in (scanned, *grid.axes)]
        with self.inside(loop_body(axes)) as body:
            self.visit_all([op for op in grid.body.ops if op is not loop])
            if self.is_by_tiles:
                self.visit_all(loop.body.ops[:-1])
            else:
                for stage in (*self.found.stages(), ()):
                    for op, totals in self.chunk(axes[0].position.size, scanned.range.step or 1, stage).items():
                        self.before[op] = self._look_back(op, totals)
        remove_dead_code(body)
        self.location = grid.location
        mark_contiguity(lifted := self.grid(axes, body))
        return lifted

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = super().rewrite(op)
        if self.is_by_tiles and op in self.found.prefixes:
            before = self._look_back(op, last_along(self, results, op["axis"]))
            for i, carried in self.found.prefixes[op].items():
                self.bind(carried, before[i])
        return results

    def _look_back(self, scan: Op, totals: Sequence[Value]) -> list[Value]:
        return self.add("look_back", totals, [total.type for total in totals], combine=scan["combine"]).results


def expand_look_backs(function: Function) -> None:
    """Allocates the trees of totals, and writes each `look_back` as a loop over the levels of its tree."""
    (grid,) = function.grids()
    if not (trees := [_Tree(op, grid) for op in grid.body.ops if op.name == "look_back"]):
        return
    # Each word has its flag beside it. The first such pair holds the queue's counter instead.
    workspace = Value(Memory(uint32, (2 * (1 + sum(tree.words for tree in trees)),), 0), "totals")
    function.body.ops.insert(0, Op("alloc", [], {"fill": None}, [workspace], location=grid.location))
    first: Size = 1
    for tree in trees:
        position = grid.body.ops.index(tree.op)
        grid.body.ops[position : position + 1] = tree.expanded(workspace, first)
        first += tree.words


class _Tree(Builder):
    """The totals of one scan. Each position of the grid's other axes has its own tree, stored level by level."""

    def __init__(self, op: Op, grid: Op) -> None:
        super().__init__()
        self.op, self.location, self.shape = op, op.location, op.results[0].type.static_shape
        self.combine: Combiner = op["combine"]
        self.radix = radix_for(math.prod(self.shape), grid["threads"])
        self.node_words = math.prod(self.shape) * sum(words_in(total.dtype) for total in op.operands)
        indices = [(axis.position.size - axis.range.start) // (axis.range.step or 1) for axis in grid.axes]
        self.tile, self.tiles = indices[0], grid.axes[0].range.trips
        self.words: Size = (self.tiles + self.tiles // (self.radix - 1)) * self.node_words
        self.start: Size = 0
        for index, axis in zip(indices[1:], grid.axes[1:]):
            self.start += index * self.words
            self.words *= axis.range.trips

    def expanded(self, workspace: Value, first: Size) -> list[Op]:
        self.workspace, self.start = workspace, first + self.start
        yes, no = self.const(True, bool_), self.const(False, bool_)
        initial = [yes, *map(self.index, (self.tile, 0, self.tiles)), yes, no, *self.op.operands]
        names = ["climbs", "node", "level_start", "level_nodes", "ends_node", "has_prefix"]
        carried = [Value(value.type, name) for value, name in zip(initial, names + ["prefix"] * len(initial))]
        level = new_axis(Range(0, ENDLESS), "level")
        with self.inside(loop_body([level], carried)) as body:
            self.add("yield", self._level(*carried[1:]))
        loop = self.loop(level, initial, body, guarded=True)
        loop.results[len(names) :] = self.op.results
        for result in self.op.results:
            result.producer = loop
        return self.block.ops

    def _level(
        self, node: Value, start: Value, nodes: Value, ends_node: Value, has_prefix: Value, *prefix: Value
    ) -> list[Value]:
        """`prefix` covers the tiles before this one within `node`. If this tile `ends_node`, it may have to publish it.

        Nothing reads the last node of a group, so then it is the level above that is published.
        """
        earlier, totals = node.size % self.radix, self.op.operands
        ends_group = self.elementwise("eq", self.index(earlier), self.index(self.radix - 1))
        with self.inside(Block()) as publishing:
            self._publish(self._joined(has_prefix, prefix, totals, totals), start.size + node.size)
        self.when(self.elementwise("and", ends_node, self.elementwise("not", ends_group)), publishing.ops)

        has_siblings, regions = self.elementwise("lt", self.index(0), self.index(earlier)), [Block(), Block()]
        with self.inside(regions[0]):
            siblings = self._siblings(start.size + node.size - earlier, earlier)
            before = last_along(self, scan(self, siblings, 0, self.combine), 0, self.index(earlier - 1))
            self.add("yield", self._joined(has_prefix, before, prefix, before))
        with self.inside(regions[1]):
            self.add("yield", prefix)
        wider = self.add("if", [has_siblings], [value.type for value in prefix], regions).results
        climbs = self.elementwise("le", self.index(self.radix - 1), node)
        above = map(self.index, (node.size // self.radix, start.size + nodes.size, nodes.size // self.radix))
        flags = self.elementwise("and", ends_node, ends_group), self.elementwise("or", has_prefix, has_siblings)
        return [climbs, *above, *flags, *wider]

    def _joined(
        self, test: Value, earlier: Sequence[Value], later: Sequence[Value], otherwise: Sequence[Value]
    ) -> list[Value]:
        pairs = zip(self.combine.build(self, earlier, later), otherwise)
        return [self.elementwise("where", test, *pair) for pair in pairs]

    def _places(self, node: Size, word: int, shape: Shape) -> Value:
        """The index of one word of each element of `node`, and of the nodes after it if `shape` has an axis more."""
        elements = math.prod(self.shape)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        places = self.index(2 * (self.start + node * self.node_words + word * elements))
        for axis, stride in enumerate([self.node_words, *strides][1 + len(strides) - len(shape) :]):
            steps = self.elementwise("mul", positions_along(self, shape, axis), self.index(2 * stride))
            places = self.elementwise("add", steps, places)
        return places

    def _publish(self, totals: Sequence[Value], node: Size) -> None:
        for i, word in enumerate(word for total in totals for word in self._to_words(total)):
            scatter(self, self.workspace, word, [self._places(node, i, self.shape)], None, padded=True, flagged=True)

    def _siblings(self, first: Size, count: Size) -> list[Value]:
        """Waits for `count` nodes, and stacks their totals. The rest of the stack is not read."""
        shape, words = (self.radix, *self.shape), []
        is_wanted = self.elementwise("lt", positions_along(self, shape, 0), self.index(count))
        for i in range(self.node_words // math.prod(self.shape)):
            places = self.elementwise("where", is_wanted, self._places(first, i, shape), self.index(-1))
            words.append(gather(self, self.workspace, [places], shape, padded=True))
            self.block.ops[-1].attributes["flagged"] = True
        each = iter(words)
        return [self._from_words([next(each) for _ in range(words_in(x.dtype))], x.dtype) for x in self.op.operands]

    def _to_words(self, value: Value) -> list[Value]:
        if value.dtype.is_float:
            value = self.elementwise("bitcast", value, dtype=UNSIGNED[value.dtype.itemsize])
        if words_in(value.dtype) == 1:
            return [self.cast(value, uint32)]
        value = self.cast(value, uint64)
        return [self.cast(value, uint32), self.cast(self.elementwise("shr", value, self.const(32, uint64)), uint32)]

    def _from_words(self, words: Sequence[Value], dtype: DType) -> Value:
        bits, *high = (self.cast(word, UNSIGNED[dtype.itemsize]) for word in words)
        for word in high:
            bits = self.elementwise("or", bits, self.elementwise("shl", word, self.const(32, uint64)))
        return self.elementwise("bitcast", bits, dtype=dtype) if dtype.is_float else self.cast(bits, dtype)
