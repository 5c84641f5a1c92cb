"""Writes the tile ops inside a grid: loads, stores, matmuls, sorts and loop nests."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tkdsl.backends.cpu.codegen.atomics import PRIVATE_BYTES, accumulated_arrays, privatize
from tkdsl.backends.cpu.codegen.blocks import BlockWriter
from tkdsl.backends.cpu.codegen.elements import Elements, Place
from tkdsl.backends.cpu.codegen.halos import find_halos
from tkdsl.backends.cpu.codegen.interrupts import Interrupts
from tkdsl.backends.cpu.codegen.loop_nests import NestWriter
from tkdsl.backends.cpu.codegen.matmul_microkernel import Finisher, Matmul
from tkdsl.backends.cpu.codegen.outer_gathers import Form, write_outer_gather
from tkdsl.backends.cpu.codegen.prefetching import (
    next_operand,
    next_rows,
    row_selections,
    updates_in_place,
    with_prefetch,
    with_stream_prefetch,
)
from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.sorting import Words, select_from_row, sort_row
from tkdsl.backends.cpu.codegen.streaming_stores import may_stream, streamable_stores, with_streaming
from tkdsl.backends.cpu.codegen.transposes import write_transpose
from tkdsl.backends.cpu.codegen.windows import SCALAR, Access, Window, dense_strides, is_one
from tkdsl.backends.cpu.llvm.registers import Index, Register
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import replaced, source_shape, window_axes
from tkdsl.ir.sizes import Size, at_most, bounds, round_up, symbols
from tkdsl.lowering.cpu.plan import GridPlan
from tkdsl.lowering.cpu.queries import accessed_tile, contiguous_axis, stored_extents
from tkdsl.lowering.cpu.targets import CACHE_LINE
from tkdsl.lowering.cpu.vectorize.epilogues import Epilogue
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest, Step
from tkdsl.lowering.cpu.vectorize.unrolling import BYTES_AHEAD
from tkdsl.lowering.passes.numerics.contraction import contractions


class GridWriter(BlockWriter):
    def __init__(self, scope: Scope, grid: Op, plan: GridPlan, scratch: Register, interrupts: Interrupts) -> None:
        super().__init__(scope, interrupts)
        self.plan = plan
        self.scratch = scratch
        self.outermost = grid.body.ops
        self.streamable = streamable_stores(grid, scope.code.machine)
        self.has_streams = False
        self.loops = {op: loop for loop in grid.walk() if loop.name == "for" for op in loop.body.ops}
        self.row_selections = row_selections(grid)
        scope.whole_rows = {op for op in grid.walk() if _has_whole_rows(op, plan)}
        self.halos = find_halos(grid, plan.extents)
        self.open_stores: dict[Op, ExitStack] = {}
        self.epilogue_stores: dict[Op, Window] = {}
        self.scratch_bytes = plan.scratch.nbytes  # Bounce buffers follow the others, and are seldom touched.
        for value, buffer in plan.scratch.buffers.items():
            _, _, strides, _, width, stride = buffer.layout
            scope.windows[value] = Window(scratch.offset(buffer.offset), value.dtype, strides, True, width, stride)
        self.contracted = {
            op: term for op, term in contractions(grid.body).items() if term not in plan.storage.buffered
        }

    @contextmanager
    def privatized(self, grid: Op, iterations: Register, is_whole: Register) -> Iterator[None]:
        """Privatizes the atomic updates of the iterations that are written inside, where that is faster.

        If those are the whole grid, nothing else can update an array that the kernel has allocated.
        """
        scope = self.scope
        with ExitStack() as stack:
            for memory, (combine, updates) in accumulated_arrays(grid).items():
                shape, room = list(map(scope.size, memory.shape)), self._reserve(PRIVATE_BYTES)
                is_alone = is_whole & bool(memory.made_by("alloc"))
                totals = privatize(memory, scope.windows[memory], shape, combine, iterations * updates, room, is_alone)
                scope.windows[memory], scope.is_shared[memory] = stack.enter_context(totals)
            yield

    def steps(self, block: Block) -> Sequence[Step]:
        return self.plan.steps[block]

    def move_tile(self, source: Value, target: Value) -> None:
        buffers, windows = self.plan.scratch.buffers, self.scope.windows
        if buffers[source] is not buffers[target]:
            self.code.copy_bytes(windows[target].pointer, windows[source].pointer, buffers[target].layout.nbytes)

    def do_other(self, op: Op) -> None:
        if op in self.plan.storage.transposes:
            write_transpose(self.scope.window(op.operands[0]), self.scope.windows[op.result], self._extents(op.result))
        else:
            super().do_other(op)

    def do_nest(self, nest: Nest) -> None:
        first = nest.ops[0]
        if first in self.plan.in_destination:
            self.open_stores.pop(first).close()
            return
        if any(epilogue.nest is nest for epilogue in self.plan.epilogues.values()):
            return
        self._redirect(nest)
        windows = self.scope.windows
        stores = {}
        plain = {value: windows[value] for value in nest.prefetches}
        for value, nbytes in nest.prefetches.items():
            is_in_loop = nest.adjacent_rows and value.producer not in self.outermost
            ahead = next_rows(self.scope, value) if is_in_loop else None
            windows[value] = with_prefetch(plain[value], value, nbytes, ahead)
            if value.rank == 1 and updates_in_place(nest):
                windows[value] = with_stream_prefetch(plain[value])
        with ExitStack() as context:
            for loop in (loop for loop, zeroing in self.plan.zero_initialized.values() if zeroing is first):
                context.enter_context(self.code.when(self.is_empty(loop.axes[0].range)))
            for op in (op for op in nest.ops if op.name == "store"):
                stores[op] = with_prefetch(context.enter_context(self._storing(op)), op.operands[1], BYTES_AHEAD)
                if op in self.streamable and may_stream(op, nest, self.code.machine.lanes):
                    stores[op] = with_streaming(stores[op], op, self.streamable[op], nest, self.scope)
                    self.has_streams = True
            NestWriter(self.scope, nest, stores, self.contracted).write()
        windows.update(plain)

    def _redirect(self, step: Step) -> None:
        """If `step` begins an accumulator that lives in its destination, opens that destination's store."""
        for store, values in self.plan.in_destination.items():
            if values[0] in step.results:
                stack = self.open_stores[store] = ExitStack()
                self.scope.windows.update(dict.fromkeys(values, stack.enter_context(self._storing(store))))

    @contextmanager
    def _storing_epilogue(self, whole: Op) -> Iterator[None]:
        """Keeps the stores of a matmul's epilogue open while the matmul, or its loop, runs."""
        ops = [op for epilogue in self.plan.epilogues.values() if epilogue.whole is whole for op in epilogue.nest.ops]
        with ExitStack() as stack:
            self.epilogue_stores |= {op: stack.enter_context(self._storing(op)) for op in ops if op.name == "store"}
            yield

    def _finisher(self, epilogue: Epilogue, order: Sequence[int]) -> Finisher:
        """`order` puts the result's vector axis last, and is its own inverse."""
        (_, whole, value, nest), scope = epilogue, self.scope
        is_due, buffer = self.code.constant("i1", 1), scope.windows[value]
        for span, position, _ in whole.axes:
            is_due = scope.size(span.stop) - scope.scalars[position] <= (span.step or 1)

        def write(starts: list[Index], stops: list[Index]) -> None:
            shift = 0 - starts[-2] * buffer.strides[order[-2]]
            scope.windows[value] = replace(buffer, pointer=buffer.pointer.offset(shift, buffer.element))
            corners = ([corner[axis] for axis in order] for corner in (starts, stops))
            NestWriter(scope, nest, self.epilogue_stores, self.contracted).write_box(*corners)
            scope.windows[value] = buffer

        arrays = [scope.windows[x] for x, aligned in nest.reads.items() if aligned and x.rank and x.made_by("load")]
        arrays += [self.epilogue_stores[op] for op in nest.ops if op.name == "store"]
        along_rows = [array.arranged(order) for array in arrays if is_one(array.strides[nest.axis])]
        return Finisher(is_due, write, nest.unroll * self.code.machine.lanes, along_rows)

    def do_for(self, op: Op) -> None:
        with self._storing_epilogue(op):
            super().do_for(op)

    def do_dot(self, op: Op) -> None:
        with self._storing_epilogue(op):
            self._multiply(op)

    def _multiply(self, op: Op) -> None:
        self._redirect(op)
        rank, (a, b, *addend) = op.result.rank, op.operands
        order = list(range(rank))
        if self.plan.storage.layouts.vector_operand(op) == 0:
            a, b, order[-2:] = b, a, (rank - 1, rank - 2)
        scalars, vectors, initial, result = (
            self.scope.window(value).arranged(order) for value in (a, b, *(addend or op.results), op.result)
        )
        accumulates = self.code.constant("i1", bool(addend))
        if op in self.plan.zero_initialized:
            ((span, position, _),) = self.plan.zero_initialized[op][0].axes
            accumulates = self.scope.scalars[position] > self.scope.size(span.start)
        rows, columns = (op.result.type.static_shape[axis] for axis in order[-2:])
        deepest, extents = op.operands[0].type.static_shape[-1], self._extents(op.result)
        packs_in_loop = op in self.loops and vectors.in_scratch
        upcoming = next_operand(self.scope, b, self.loops[op], order) if packs_in_loop else None
        capacity = rows, deepest, columns
        finisher = self._finisher(self.plan.epilogues[op], order) if op in self.plan.epilogues else None
        matmul = Matmul(scalars, vectors, initial, result, accumulates, op["instruction"], capacity, upcoming, finisher)
        matmul.write([extents[axis] for axis in order], *self.scope.extents(op["depth"], [deepest]))

    def do_sort(self, op: Op) -> None:
        axis, itemsize = op["axis"], op.result.dtype.itemsize
        words, capacity = Words(itemsize, *op["key_bits"]), op.result.type.static_shape[axis]
        length, count = self.scope.extents([op["length"], op["count"]], [capacity] * 2)
        spare, other = (self._reserve(round_up(capacity, self.code.machine.lanes) * itemsize) for _ in range(2))
        with self.code.loops(replaced(self._extents(op.result), axis, 1)) as row:
            source, result = (self.scope.window(value).address(row) for value in (*op.operands, op.result))
            if op["count"] == op["length"]:
                sort_row(words, source, result, spare, length)
            else:
                select_from_row(words, source, result, [spare, other], length, count)

    def do_load(self, op: Op) -> None:
        if (halo := self.halos.get(op)) and not _is_proved_inside(halo.load, halo.touched):
            if halo.load.result not in self.scope.windows:
                self.scope.windows[halo.load.result] = self._loaded(halo.load, halo.touched)
            window = self.scope.windows[halo.load.result]
            window = replace(window, pointer=window.address([a - b for a, b in zip(op["origin"], halo.load["origin"])]))
        else:
            window = self._loaded(op, self.plan.extents.get(op.result, ()))
        if op.result.rank:
            ahead = self._next_row(op) if op in self.row_selections else None
            self.scope.windows[op.result] = replace(window.arranged(window_axes(op)), ahead=ahead)
        else:
            self.scope.scalars[op.result] = window.arranged(()).read(())

    def _loaded(self, op: Op, touched: Sequence[Size]) -> Window:
        window, access = self._locate(op, touched)
        if not access:
            return window
        is_inside = access.is_inside()
        with self.code.when(~is_inside):
            zero, no = self.code.constant("i8", 0), self.code.constant("i1", 0)
            nbytes = math.prod(self.scope.extents(touched, op.result.shape)) * op.result.dtype.itemsize
            self.code.call("llvm.memset.p0.i64", access.bounce.pointer, zero, nbytes, no)
            access.copy_overlap(to_array=False)
        return access.window(is_inside)

    def do_outer_gather(self, op: Op) -> None:
        scope, (memory, *vectors), order = self.scope, op.operands, [1 - op["along"], op["along"]]
        down, across = ({axis: x for (axis, side), x in zip(op["parts"], vectors) if side == own} for own in order)
        target, extents = scope.windows[op.result].arranged(order), self._extents(op.result)
        form = Form(memory.dtype, memory.rank, tuple(down), tuple(across), op["step"], target.panel_width)
        shape, origin = ([scope.size(size) for size in sizes] for sizes in (memory.shape, op["origin"]))
        terms = [scope.windows[vector].pointer for vector in (*down.values(), *across.values())]
        tables = self._reserve(form.table_bytes(op.result.type.static_shape[order[0]]))
        write_outer_gather(
            form, scope.windows[memory], shape, origin, terms, target, [extents[i] for i in order], tables
        )

    def _next_row(self, load: Op) -> Window:
        """The row that the next iteration will load. Its index is not checked, so it is only good for prefetching."""
        scope, ((span, position, _), ops) = self.scope, self.row_selections[load]
        present = dict(scope.scalars)
        scope.scalars[position] = self.code.index(self.code.least(present[position] + 1, scope.size(span.stop) - 1))
        for op in ops:
            scope.scalars.pop(op.result, None)
            (self.do_load if op.name == "load" else self.do_other)(op)
        array = scope.windows[load.operands[0]]
        row = Window(array.address(list(map(scope.size, load["origin"]))), array.dtype, array.strides)
        scope.scalars = present
        return row.arranged(window_axes(load))

    def do_scatter(self, op: Op) -> None:
        Elements(self.scope, SCALAR).scatter(op, Place())()

    def do_store(self, op: Op) -> None:
        with self._storing(op) as window:
            window.write(self.scalar(op.operands[1]), ())

    @contextmanager
    def _storing(self, op: Op) -> Iterator[Window]:
        window, access = self._locate(op, stored_extents(op))
        if access:
            is_inside = access.is_inside()
            window = access.window(is_inside)
        yield window.arranged(window_axes(op))
        if access:
            with self.code.when(~is_inside):
                access.copy_overlap(to_array=True)

    def _extents(self, value: Value) -> list[Index]:
        return self.scope.extents(self.plan.extents[value], value.shape)

    def _locate(self, op: Op, touched: Sequence[Size]) -> tuple[Window, Access | None]:
        """The window of a load or store, with a run-time guard unless all that is `touched` is provably in bounds."""
        scope, memory, tile, axes = self.scope, op.operands[0], accessed_tile(op), window_axes(op)
        array, origin = scope.windows[memory], [scope.size(start) for start in op["origin"]]
        window = Window(array.address(origin), array.dtype, array.strides)
        groups = () if memory.made_by("alloc") else op.attributes.get("merged", ())  # An argument may have gaps.
        if _is_proved_inside(op, touched) and not groups:
            return window, None
        needed = scope.extents(touched, tile.shape)
        counts: list[Index] = [1] * memory.rank
        is_whole = self.code.constant("i1", 1)
        for axis, count in zip(axes, needed):
            extent = self.code.index(scope.size(op["extent"][axis]))
            counts[axis] = self.code.greatest(self.code.least(count, extent), 0)
            is_whole &= extent >= count
        shape = [scope.size(size) for size in source_shape(op)]
        merged = [[(axis, scope.size(memory.shape[axis])) for axis in group] for group in groups]
        return window, Access(array, shape, origin, counts, self._bounce_buffer(op, needed), is_whole, merged)

    def _bounce_buffer(self, op: Op, needed: Sequence[Index]) -> Window:
        """Scratch memory for the tile, contiguous along the same axis as its array."""
        memory, tile = op.operands[0], accessed_tile(op)
        lengths = dict(zip(window_axes(op), needed))
        strides = dense_strides([lengths.get(axis, 1) for axis in range(memory.rank)], contiguous_axis(memory))
        return Window(self._reserve(tile.type.nbytes), memory.dtype, strides)

    def _reserve(self, nbytes: int) -> Register:
        start = self.scratch.offset(self.scratch_bytes)
        self.scratch_bytes += round_up(nbytes, CACHE_LINE)
        return start


def _has_whole_rows(op: Op, plan: GridPlan) -> bool:
    if op.name != "gather" or "rows" not in op.attributes:
        return False
    (side, start), memory = op["rows"], op.operands[0]
    stop, length = start + plan.extents[op.result][side], memory.shape[contiguous_axis(memory) or 0]
    return at_most(0, start) and at_most(stop, length)


def _is_proved_inside(op: Op, touched: Sequence[Size]) -> bool:
    lengths = dict(zip(window_axes(op), touched))
    for axis, (start, extent, size) in enumerate(zip(op["origin"], op["extent"], source_shape(op))):
        count = 1 if extent is None else extent
        if not (at_most(0, start) and at_most(start + count, size) and at_most(lengths.get(axis, 1), count)):
            return False
        if any(bounds(symbol.size)[1] == float("inf") for part in (start, count) for symbol in symbols(part)):
            return False  # The proof assumes that the integers do not overflow.
    return True
