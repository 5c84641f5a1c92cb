"""Writes a loop nest: an unrolled vector loop along its axis, then a masked remainder loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce

from tkdsl.backends.cpu.codegen.arithmetic import apply
from tkdsl.backends.cpu.codegen.conversions import cast, constant
from tkdsl.backends.cpu.codegen.elements import Elements, Place
from tkdsl.backends.cpu.codegen.packed_gemv import PackedGemv
from tkdsl.backends.cpu.codegen.scans import scan_step
from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.windows import SCALAR, Lanes, Window
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import float32, float64, int64
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import at_most, divisor
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest
from tkdsl.lowering.cpu.vectorize.unrolling import ADJACENT_ROWS, STREAMS

Totals = Mapping[Op, Variable]
BLOCK = 16  # additions in a row by one lane, as in NumPy's pairwise summation


class NestWriter:
    """`stores` holds the window that each store writes."""

    def __init__(self, scope: Scope, nest: Nest, stores: Mapping[Op, Window], contracted: Mapping[Op, Value]) -> None:
        self.scope = scope
        self.code = scope.code
        self.nest = nest
        self.stores = stores
        self.contracted = contracted
        self.extents = scope.extents(nest.extents, nest.capacity)
        self.position: list[Index] = [0] * len(nest.extents)
        self.reductions = [op for op in nest.ops if op.name == "reduce"]
        self.buffers = {value: scope.windows[value] for value in nest.results if value in scope.windows}
        self.may_overrun = nest.may_overrun and all(window.in_scratch for window in self.buffers.values())
        self.carries: dict[Op, list[Variable]] = {}
        self.starts: list[Index] = [0] * len(nest.extents)
        self.covered: Index = 0  # the prefix of each row that is done already, as by `PackedGemv`
        self.narrow = self.code.machine.lanes
        self.wide = self.narrow * nest.unroll

    def write_box(self, starts: Sequence[Index], stops: Sequence[Index]) -> None:
        """Part of an elementwise nest. Its rows start at a whole number of unrolled vectors, and end so or in full."""
        self.starts, self.extents, self.covered = list(starts), list(stops), starts[self.nest.axis]
        self.write()

    def write(self) -> None:
        nest = self.nest
        axes = [axis for axis in range(len(self.extents)) if axis not in (nest.axis, nest.interleaved)]
        outer, inner = ([axis for axis in axes if (axis in nest.reduced) == side] for side in (False, True))
        with self._loops(outer), self._if_owned():
            if nest.interleaved is not None:
                (self._reduce_adjacent_rows if nest.adjacent_rows else self._reduce_streams)(nest.interleaved)
            elif nest.axis in nest.reduced:
                self._reduce_rows(inner, [self.position])
            else:
                self._reduce_across_vectors(inner)

    def _if_owned(self) -> AbstractContextManager[object]:
        """Skips a row that another thread scatters."""
        owners = self.scope.owners
        if owners is None or owners.rows.scatter not in self.nest.ops:
            return nullcontext()
        index, length = indices_of(owners.rows.scatter)[owners.rows.axis], owners.rows.memory.shape[owners.rows.axis]
        row = cast(Elements(self.scope, SCALAR)(index, Place(tuple(self.position))), index.dtype, int64)
        return self.code.when(owners.owns(row, self.scope.size(length)))

    def _reduce_across_vectors(self, inner: Sequence[int]) -> None:
        """A vertical reduction, in which each lane has its own result. A nest without reductions also comes here."""
        for part in self._parts():
            with self._vectors(part) as lanes:
                totals = self._identities(lanes.width)
                self._start_scans(lanes.width)
                with self.code.hoisting(), self._loops(inner):
                    self._body(self._elements(lanes), self.position, totals)
                for op in self.reductions:
                    self._finish(op, totals[op].get(), self.position, lanes)

    def _reduce_along_vectors(
        self, inner: Sequence[int], rows: Sequence[list[Index]], begun: Sequence[Register] = ()
    ) -> dict[Op, list[Register]]:
        """A vector of partial results for each row. The rows are jammed into one loop, and share common values."""
        totals = {width: [self._identities(width) for _ in rows] for width in dict(self._parts())}
        for row_totals, vector in zip(totals.get(self.narrow, ()), begun):
            row_totals[self.reductions[0]].set(vector)
        self._start_scans(0)
        is_left = self.code.index(self.extents[self.nest.axis]) > self.covered
        zeros = constant(self.code, 0, float64).splat(self.narrow)
        blocks = [{op: Variable(zeros) for op in self._long_sums()} for _ in rows]  # the sums of finished blocks

        def finish_block(width: int) -> None:
            for sums, its_totals in zip(blocks, totals[width]):
                for op, total in sums.items():
                    block = self._reduce_lanes(op, its_totals[op].get(), self.narrow)
                    total.set(total.get() + cast(block, op.result.dtype, float64))
                    its_totals[op].set(self._identity(op).splat(width))

        with self.code.when(is_left) if begun else self._loops(inner):
            for part in self._parts():
                in_blocks = blocks[0] and (part[0] == self.wide or inner)
                with self._vectors(part, finish_block if in_blocks else None) as lanes:
                    elements = self._elements(lanes)
                    for row, its_totals in zip(rows, totals[lanes.width]):
                        row[self.nest.axis] = self.position[self.nest.axis]
                        self._body(elements, row, its_totals)

        def merged(op: Op, parts: Sequence[Totals]) -> Register:
            narrowed = (self._reduce_lanes(op, part[op].get(), self.narrow) for part in parts)
            return reduce(partial(self._combine, op), narrowed)

        vectors = {op: [merged(op, parts) for parts in zip(*totals.values())] for op in self.reductions}
        for op in blocks[0]:
            vectors[op] = [cast(sums[op].get(), float64, op.result.dtype) + x for sums, x in zip(blocks, vectors[op])]
        return vectors

    def _long_sums(self) -> list[Op]:
        """The float sums that use blocked summation, so that rounding error does not grow with a row's length."""
        if at_most(math.prod(self.nest.capacity[axis] for axis in self.nest.reduced), 2 * BLOCK * self.wide):
            return []
        return [op for op in self.reductions if op["kind"] == "sum" and op.result.dtype in (float32, float64)]

    def _reduce_rows(self, inner: Sequence[int], rows: Sequence[list[Index]]) -> None:
        for op, vectors in self._reduce_along_vectors(inner, rows).items():
            for row, vector in zip(rows, vectors):
                self._finish(op, self._reduce_lanes(op, vector, 1).lane(0), row, SCALAR)

    def _rows_at(self, axis: int, numbers: Iterable[Index]) -> list[list[Index]]:
        return [[*self.position[:axis], at, *self.position[axis + 1 :]] for at in numbers]

    def _reduce_adjacent_rows(self, axis: int) -> None:
        """Reduces several rows into one vector. The last group overlaps the previous one; too few rows go singly."""
        code, count, extent = self.code, min(self.narrow, ADJACENT_ROWS), self.code.index(self.extents[axis])
        if fields := PackedGemv.of(self.scope, self.nest):
            self.covered = fields.prepare(self.position, self.extents[self.nest.axis])
        taken, apart = code.select(extent < count, 1, count), code.select(extent < count, 0, 1)
        with code.count(0, extent, taken) as start:
            first = code.least(start, extent - taken)
            rows = self._rows_at(axis, (first + apart * i for i in range(count)))
            begun = fields.sums(rows, self.covered) if fields else ()
            ((op, vectors),) = self._reduce_along_vectors([], rows, begun).items()
            place = self._reduced(rows[0], axis)
            self.buffers[op.result].write(self._transpose_reduce(op, vectors), *place, Lanes(count))

    def _transpose_reduce(self, op: Op, vectors: list[Register]) -> Register:
        """Reduces each vector to one lane of the result. Most shuffles stay within four lanes, where they are cheap."""
        width = self.narrow
        for four in ((0, width, 1, width + 1), (0, 1, width, width + 1)):
            low, high = ([at + i + skip for at in range(0, width, 4) for i in four] for skip in (0, 2))
            pairs = zip(vectors[::2], vectors[1::2])
            vectors = [self._combine(op, a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
        return self.code.join([self._reduce_lanes(op, vector, 4) for vector in vectors])

    def _reduce_streams(self, axis: int) -> None:
        """Splits the rows along `axis` into chunks, and interleaves the chunks as separate memory streams."""
        code, (op,), count = self.code, self.reductions, self.code.index(self.extents[axis])
        if axis not in self.nest.reduced:
            chunk = (count + (STREAMS - 1)).binary("udiv", STREAMS)
            with code.count(0, chunk) as first:  # where rows run out, the last is done again
                numbers = (code.least(first + chunk * i, count - 1) for i in range(STREAMS))
                self._reduce_rows([], self._rows_at(axis, numbers))
            return
        chunk = code.intrinsic("smax", (count + (2 * STREAMS - 1)).binary("udiv", 2 * STREAMS), 1)
        with code.count(0, chunk) as first:
            for part in self._parts():
                with self._vectors(part) as lanes:
                    totals = self._identities(lanes.width)
                    with code.when(code.index(first) > 0):
                        place = self._reduced(self.position, self.nest.axis)
                        totals[op].set(self.buffers[op.result].read(*place, lanes))
                    with code.hoisting(), code.count(first, count, chunk) as row:
                        self.position[axis] = row
                        self._body(self._elements(lanes), self.position, totals)
                    self._finish(op, totals[op].get(), self.position, lanes)

    @contextmanager
    def _loops(self, axes: Sequence[int]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                self.position[axis] = loops.enter_context(self.code.count(self.starts[axis], self.extents[axis]))
            yield

    def _parts(self) -> list[tuple[int, bool]]:
        """The loops along a row: the width of each, and whether it is the masked remainder."""
        extent, capacity = self.nest.extents[self.nest.axis], self.nest.capacity[self.nest.axis]
        if self.may_overrun:
            return [(self.wide, False)]
        if at_most(capacity, self.wide - 1):
            return [(self.narrow, divisor(extent) % self.narrow != 0)]
        has_remainder = divisor(extent) % self.wide != 0
        return [(self.wide, False), (self.narrow, True)] if has_remainder else [(self.wide, False)]

    @contextmanager
    def _vectors(self, part: tuple[int, bool], finish_block: Callable[[int], None] | None = None) -> Iterator[Lanes]:
        (width, is_end), axis = part, self.nest.axis
        extent = self.extents[axis]
        if is_end:
            start, stop = extent & -self.wide, extent
        else:
            start, stop = self.covered, extent if self.may_overrun else extent & -width
        with self.code.hoisting(), ExitStack() as outer:
            if finish_block:
                start = outer.enter_context(self.code.count(start, stop, BLOCK * width))
                stop = self.code.least(start + BLOCK * width, stop)
            with self.code.count(start, stop, width) as at:
                self.position[axis] = at
                yield Lanes(width, self.code.index(extent - at) if is_end else None)
            if finish_block:
                finish_block(width)

    def _identities(self, width: int) -> Totals:
        return {op: Variable(self._identity(op).splat(width)) for op in self.reductions}

    def _start_scans(self, width: int) -> None:
        for op in (op for op in self.nest.ops if op.name == "scan"):
            self.carries[op] = [Variable(constant(self.code, 0, x.dtype).splat(width)) for x in op.results]

    def _identity(self, op: Op) -> Register:
        return constant(self.code, REDUCTIONS[op["kind"]].identity(op.result.dtype), op.result.dtype)

    def _elements(self, lanes: Lanes) -> Elements:
        rows = [(at, n) for axis, (at, n) in enumerate(zip(self.position, self.extents)) if axis != self.nest.axis]
        return Elements(self.scope, lanes, self.contracted, {at: n for at, n in rows if isinstance(at, Register)})

    def _body(self, elements: Elements, position: Sequence[Index], totals: Totals) -> None:
        """Everything is read before anything is written, so that a result may take the place of an operand."""
        lanes, place = elements.lanes, Place(tuple(position), self.nest.axis)
        writes: list[Callable[[], None]] = []
        for op in self.nest.ops:
            if op.name == "reduce":
                totals[op].set(self._accumulate(op, elements, place, totals[op].get()))
                continue
            if op.name == "store":
                writes.append(partial(self.stores[op].write, elements(op.operands[1], place), *place, lanes))
            elif op.name == "scatter" and not op.results:
                writes.append(elements.scatter(op, place))
            elif op.name == "scan":
                terms = [elements(operand, place).splat(lanes.width) for operand in op.operands]
                sums = scan_step(op, terms, self.carries[op], place)
                elements.known.update(((value, place), total) for value, total in zip(op.results, sums))
            else:
                elements.compute(op, place)
            for value in (value for value in op.results if value in self.buffers):
                writes.append(partial(self.buffers[value].write, elements(value, place), *place, lanes))
        for write in writes:
            write()

    def _accumulate(self, op: Op, elements: Elements, place: Place, total: Register) -> Register:
        term, lanes = op.operands[0], elements.lanes
        if factors := elements.factors(op, place):
            updated = self.code.multiply_add(*factors, total)
        else:
            updated = self._combine(op, elements(term, place), total)
        is_partial = lanes.left is not None and self.nest.axis in self.nest.reduced
        return self.code.select(lanes.mask(self.code), updated, total) if is_partial else updated

    def _combine(self, op: Op, a: Register, b: Register) -> Register:
        return apply(REDUCTIONS[op["kind"]].combine, op.result.dtype, a, b)

    def _reduce_lanes(self, op: Op, vector: Register, width: int) -> Register:
        while (half := vector.lanes // 2) >= width:
            vector = self._combine(op, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    def _reduced(self, position: Sequence[Index], along: int) -> Place:
        kept = [axis for axis in range(len(position)) if axis not in self.nest.reduced]
        return Place(tuple(position[axis] for axis in kept), kept.index(along) if along in kept else None)

    def _finish(self, op: Op, total: Register, position: Sequence[Index], lanes: Lanes) -> None:
        if op.result.rank:
            self.buffers[op.result].write(total, *self._reduced(position, self.nest.axis), lanes)
        else:
            self.scope.scalars[op.result] = total
