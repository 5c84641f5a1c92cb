"""Bufferization: decides which tiles get a buffer. The others are recomputed inside the loops that read them.

Where a reader needs a tile packed or transposed, a copy (a cast to the same dtype) follows the tile's definition.
"""

from __future__ import annotations

from collections import defaultdict

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import OPS, written_memory
from tkdsl.lowering.cpu.queries import (
    SHORTEST_VECTOR,
    contiguous_tile_axis,
    defining_blocks,
    insert_after_definitions,
    instructions,
    is_broadcast,
    is_plain_load,
    is_pointwise,
    is_tile,
    new_cast,
    repays_packing,
    source_of,
    stays_inside,
)
from tkdsl.lowering.cpu.vectorize.contiguity import dense_axis, index_runs
from tkdsl.lowering.cpu.vectorize.vector_axes import Layouts, Read

CHEAP = 3  # vector instructions that are better repeated than stored and loaded
LONGEST_CHAIN = 96  # of instructions in one expression, which bounds recursion and register pressure
WIDE_VECTOR = 32  # lanes, once a loop is unrolled
SHORTEST_TRANSPOSE = 4  # along shorter axes, gathering is as quick


class Storage:
    """Bufferizes a grid as it is constructed. Later passes read `layouts`, `buffered`, `panelled` and `transposes`."""

    def __init__(self, grid: Op, layouts: Layouts) -> None:
        self.grid = grid
        self.layouts = layouts
        self.buffered: set[Value] = set()
        self.panelled: set[Value] = set()  # packed into panels for the matmul microkernel
        self.transposes: set[Op] = set()  # copies from one vector axis to another
        self.blocks = defining_blocks(grid.body)
        self.added: dict[Value, list[Op]] = defaultdict(list)
        self.copies: dict[tuple[Value, int, bool], Value] = {}
        self._bufferize()

    def _bufferize(self) -> None:
        self._snapshot_written_memory()
        for op in self.grid.body.walk():
            if op.name in ("dot", "reduce", "scan", "sort", "scatter", "for", "if"):
                self.buffered.update(filter(is_tile, (*op.results, *(op.carried if op.name == "for" else ()))))
            elif op.name == "take":
                self._materialize(op.operands[0])
            elif op.name == "outer_gather":
                self.buffered.update([op.result, *op.operands[1:]])
        self._materialize_costly_values()
        parents = {op: block for block in self.grid.body.blocks() for op in block.ops}
        for op in parents:
            for read in list(self.layouts.reads(op)):
                self._legalize_read(read, parents[read.op])
            if op.name == "arrange" and self._repeats_strided_vector(op):
                op.operands[0] = self._shared_copy(op.operands[0], 0, panelled=False)
            if op.name == "dot":
                self._materialize(op.operands[1 - self.layouts.vector_operand(op)])
                self._panel_gathered(op)
        insert_after_definitions(self.grid.body, self.added)
        if self.panelled:
            self._panel_sources()

    def _repeats_strided_vector(self, arrange: Op) -> bool:
        """Whether every row of a broadcast would load its vectors a lane at a time."""
        load = arrange.operands[0].made_by("load") if arrange.operands[0].rank == 1 else None
        is_along = is_broadcast(arrange.result) and arrange["axes"][self.layouts[arrange.result]] is not None
        return bool(load and is_along and contiguous_tile_axis(load) is None)

    def _panel_gathered(self, dot: Op) -> None:
        """An outer gather writes its panels directly, if nothing else reads it."""
        operand = dot.operands[self.layouts.vector_operand(dot)]
        if (source := source_of(operand)).made_by("outer_gather"):
            readers = (op for op in self.grid.walk() if source in map(source_of, op.operands) and op.name != "arrange")
            if list(readers) == [dot] and source not in self.added and operand not in self.added:
                self.panelled.add(source)

    def _panel_sources(self) -> None:
        """Gives the tiles from which a packed operand is computed its layout, so that one buffer can serve them all."""
        readers: dict[Value, list[Op]] = defaultdict(list)
        for op in self.grid.body.walk():
            for operand in op.operands:
                readers[operand].append(op)

        def is_aligned(op: Op, operand: Value) -> bool:
            is_elementwise = OPS[op.name].elementwise and op not in self.transposes
            return is_elementwise and is_tile(operand) and self.layouts[op.result] == self.layouts[operand]

        def sources(value: Value) -> list[Value]:
            return [x for x in op.operands if is_aligned(op, x)] if (op := value.producer) else []

        def inlined_readers(value: Value) -> list[Value]:
            return [op.result for op in readers[value] if is_aligned(op, value) and op.result not in self.buffered]

        for value in reachable(self.panelled, sources) & self.buffered - self.panelled:
            maker, copies = value.producer, reachable([value], inlined_readers)
            is_free = maker and (is_aligned(maker, value) or (maker.name == "dot" and not maker.accumulator))
            if is_free and all(use.name == "reduce" or is_aligned(use, x) for x in copies for use in readers[x]):
                self.panelled.add(value)

    def _snapshot_written_memory(self) -> None:
        """Copies loads from arrays that the grid writes. Loads are otherwise lazy, and would see a later store."""
        written, added = written_memory(self.grid), {}
        for op in self.grid.walk():
            if op.name == "gather" and op.operands[0] in written and is_tile(op.result):
                self.buffered.add(op.result)
            if op.name == "load" and op.operands[0] in written and is_tile(op.result):
                snapshot, window = op.result, Value(op.result.type)
                op.results, window.producer = [window], op
                added[window] = [Op("cast", [window], {}, [snapshot], location=op.location)]
                self.buffered.add(snapshot)
        insert_after_definitions(self.grid.body, added)

    def _materialize_costly_values(self) -> None:
        readers: dict[Value, set[Op]] = defaultdict(set)
        repeated: set[Value] = set()
        for block in self.grid.body.blocks():
            for op in (op for op in block.ops if op.name != "arrange"):
                for operand in filter(is_tile, op.operands[:1] if self._has_scalar_indices(op) else op.operands):
                    source = source_of(operand)
                    readers[source].add(op)
                    if is_broadcast(operand) or self.blocks.get(source, block) is not block or op.name == "group":
                        repeated.add(source)
        costs: dict[Value, int] = defaultdict(int)
        for op in self.grid.body.walk():
            if is_pointwise(op) and is_tile(value := op.result) and value not in self.buffered:
                cost = instructions(op) + sum(costs[source_of(operand)] for operand in op.operands)
                only_grouped = all(reader.name == "group" for reader in readers[value])
                is_shared = len(readers[value]) > 1 or only_grouped
                if cost > (CHEAP if is_shared else LONGEST_CHAIN) or (value in repeated and not only_grouped):
                    self.buffered.add(value)
                else:
                    costs[value] = cost

    def _has_scalar_indices(self, op: Op) -> bool:
        """Whether a take reads dense vectors, and so needs only the first index of each. A buffer would be slower."""
        if op.name != "take" or not is_tile(op.result):
            return False
        axis = self.layouts[op.result]
        return stays_inside(op, axis, SHORTEST_VECTOR) and dense_axis(index_runs(op, axis, WIDE_VECTOR)) is not None

    def _materialize(self, value: Value) -> None:
        """Gives `value` an address: that of a buffer or, for a load, that of its array."""
        source = source_of(value)
        if not source.rank:
            self.buffered.update(filter(is_tile, [value]))
        elif not source.made_by("load"):
            self.buffered.add(source)

    def _contiguous_axis(self, value: Value) -> int | None:
        """The axis of stride 1 that `value` has, or would have if it had a buffer."""
        if op := value.made_by("arrange"):
            inner = self._contiguous_axis(op.operands[0]) if op.operands[0].rank else None
            return op["axes"].index(inner) if inner is not None and inner in op["axes"] else None
        return contiguous_tile_axis(op) if (op := value.made_by("load")) else self.layouts[value]

    def _legalize_read(self, read: Read, block: Block) -> None:
        op, value, axis = read.op, read.value, read.axis
        is_multiplicand = op.name == "dot" and read.position < 2
        is_vectors = is_multiplicand and read.position == self.layouts.vector_operand(op)
        actual, lengths = self._contiguous_axis(value), value.type.static_shape
        is_aligned = actual == axis
        is_across = actual not in (None, axis) and min(lengths[axis], lengths[actual or 0]) >= SHORTEST_TRANSPOSE
        if is_across and self.layouts.needs_transpose(read):
            value = self._shared_copy(value, axis, panelled=is_vectors, transposing=True)
            is_aligned = True
        elif is_vectors and not (is_aligned and (source_of(value) in self.buffered or self._stays_unpacked(read))):
            value = self._shared_copy(value, axis, panelled=True)
        elif is_multiplicand and not is_vectors and not is_aligned:
            value = self._shared_copy(value, axis, panelled=False)
        if op.name in ("for", "yield", "sort") or (op.name == "dot" and not is_multiplicand):
            value = self._in_own_buffer(op, value, axis, is_aligned, block)
        op.operands[read.position] = value

    def _stays_unpacked(self, read: Read) -> bool:
        source, result = source_of(read.value), read.op.result
        rows = result.type.static_shape[2 * result.rank - 3 - read.axis]
        depth = read.op.operands[0].type.static_shape[-1]
        is_local = is_plain_load(read.value, result) and self.blocks.get(source) is self.blocks[result]
        return is_local and not repays_packing(rows, depth)

    def _in_own_buffer(self, op: Op, value: Value, axis: int, is_aligned: bool, block: Block) -> Value:
        """Initial values, accumulators, yielded values and rows to sort need a buffer, in the result's layout."""
        is_local = value.producer is not None and self.blocks.get(value) is block
        if is_aligned and (is_local or op.name != "yield"):
            if is_local and value.producer and is_pointwise(value.producer):
                self.buffered.add(value)
            if value in self.buffered:
                return value
        copy = self._copy(value, axis)
        block.ops.insert(block.ops.index(op), copy)
        return copy.result

    def _shared_copy(self, value: Value, axis: int, panelled: bool, transposing: bool = False) -> Value:
        if (value, axis, panelled) not in self.copies:
            copy = self._copy(value, axis)
            self.added[value].append(copy)
            self.blocks[copy.result] = self.blocks[value]
            self.copies[value, axis, panelled] = copy.result
            if panelled:
                self.panelled.add(copy.result)
            if transposing:
                self._materialize(value)
                self.transposes.add(copy)
        return self.copies[value, axis, panelled]

    def _copy(self, value: Value, axis: int) -> Op:
        copy = new_cast(value, value.dtype)
        self.layouts.axes[copy.result] = axis
        self.buffered.add(copy.result)
        return copy
