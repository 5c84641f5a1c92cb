"""Writes the steps of a block: scalar work and control flow anywhere, and the work on tiles inside a grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tkdsl.backends.cpu.atomics import TALLY_BYTES, accumulated_arrays, tally
from tkdsl.backends.cpu.conversions import element_of
from tkdsl.backends.cpu.elements import ROUNDING, Elements, Place
from tkdsl.backends.cpu.llvm_ir import Index, Register, Variable
from tkdsl.backends.cpu.nests import NestWriter
from tkdsl.backends.cpu.printing import PRINT, TEXT
from tkdsl.backends.cpu.products import Product
from tkdsl.backends.cpu.scope import Scope
from tkdsl.backends.cpu.transposes import write_transpose
from tkdsl.backends.cpu.windows import SCALAR, Access, Window, dense_strides, is_one
from tkdsl.ir.core import Block, Op, Range, Value, use_counts
from tkdsl.ir.dtypes import DTYPES
from tkdsl.ir.ops import is_guarded, window_axes
from tkdsl.ir.sizes import Size, at_most, bounds, symbols
from tkdsl.lowering.cpu.graph import accessed_tile, contiguous_axis, is_tile, stored_extents
from tkdsl.lowering.cpu.machine import CACHE_LINE
from tkdsl.lowering.cpu.nests import Nest, Step
from tkdsl.lowering.cpu.plan import GridPlan
from tkdsl.lowering.cpu.scratch import round_up

BYTES_AHEAD = 4096


class BlockWriter:
    """Scalars and control flow. An op with a method `do_<name>` goes there."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.code = scope.code

    def steps(self, block: Block) -> Sequence[Step]:
        return block.ops

    def write(self, block: Block) -> None:
        for step in self.steps(block):
            method = "do_nest" if isinstance(step, Nest) else f"do_{step.name}"
            getattr(self, method if hasattr(self, method) else "do_other")(step)

    def scalar(self, value: Value) -> Register:
        return Elements(self.scope, SCALAR)(value, Place())

    def do_other(self, op: Op) -> None:
        if op.name not in ("const", "index", "yield", "return"):
            self.scope.scalars[op.result] = self.scalar(op.result)

    def do_for(self, op: Op) -> None:
        ((span, position, _),) = op.axes
        variables = self._variables(op.carried)
        self._move(op.operands, op.carried, variables)
        start, step = self.code.index(self.scope.size(span.start)), span.step or 1
        trips = (self.scope.size(span.stop) - start - 1).binary("udiv", step) + 1  # a position could overflow
        trips, trip = self.code.select(self.is_empty(span), 0, trips), Variable(self.code.index(0))
        guard = variables[0] if is_guarded(op) else None
        with self.code.repeat_while(lambda: (trip.get() < trips) & (guard.get() if guard else 1)):
            self.scope.scalars[position] = start + trip.get() * step
            trip.set(trip.get().binary("add nsw", 1))
            self._receive(op.carried, variables)
            self.write(op.body)
            self._move(op.body.yielded, op.results, variables)
        self._receive(op.results, variables)

    def is_empty(self, span: Range) -> Register:
        return self.code.index(self.scope.size(span.stop)) <= self.scope.size(span.start)

    def do_if(self, op: Op) -> None:
        variables = self._variables(op.results)
        with self.code.when(self.scalar(op.operands[0])) as otherwise:
            for region in op.regions:
                self.write(region)
                self._move(region.yielded, op.results, variables)
                if region is op.body:
                    otherwise()
        self._receive(op.results, variables)

    def do_print(self, op: Op) -> None:
        for text, value in itertools.zip_longest(op["parts"], op.operands):
            if content := text.encode(errors="surrogatepass"):
                self.code.call(PRINT, self.code.data(content), len(content), TEXT)
            if value:
                number = Window(self.code.stack("i64"), value.dtype, ())
                number.write(self.scalar(value), ())
                self.code.call(PRINT, number.pointer, value.dtype.itemsize, DTYPES.index(value.dtype))

    def move_tile(self, source: Value, target: Value) -> None:
        raise AssertionError("tiles exist only inside grids")

    def _variables(self, values: Sequence[Value]) -> list[Variable | None]:
        return [
            None if is_tile(value) else Variable(self.code.constant(element_of(value.dtype), 0)) for value in values
        ]

    def _move(self, sources: Sequence[Value], targets: Sequence[Value], variables: Sequence[Variable | None]) -> None:
        for source, target, variable in zip(sources, targets, variables):
            if variable:
                variable.set(self.scalar(source))
            else:
                self.move_tile(source, target)

    def _receive(self, values: Sequence[Value], variables: Sequence[Variable | None]) -> None:
        self.scope.scalars.update((value, variable.get()) for value, variable in zip(values, variables) if variable)


class GridWriter(BlockWriter):
    def __init__(self, scope: Scope, grid: Op, plan: GridPlan, scratch: Register) -> None:
        super().__init__(scope)
        self.plan = plan
        self.scratch = scratch
        self.open_stores: dict[Op, ExitStack] = {}
        self.scratch_bytes = plan.scratch.nbytes  # stand-ins come after the buffers, and are seldom touched
        for value, buffer in plan.scratch.buffers.items():
            _, _, strides, _, *panels = buffer.form
            scope.windows[value] = Window(scratch.offset(buffer.offset), value.dtype, strides, True, *panels)
        # A value with several readers is rounded, so that all of them see the same number.
        self.unrounded = {
            value
            for value, uses in use_counts(grid.body).items()
            if uses == 1 and value.made_by("arrange", *ROUNDING) and value.dtype.is_float and value.rank
        } - plan.staging.held

    @contextmanager
    def tallies(self, grid: Op, iterations: Register) -> Iterator[None]:
        """Round some iterations, whose atomic updates go to private totals where that is quicker."""
        scope = self.scope
        with ExitStack() as stack:
            for memory, (combine, updates) in accumulated_arrays(grid).items():
                shape, room = list(map(scope.size, memory.shape)), self._reserve(TALLY_BYTES)
                totals = tally(memory, scope.windows[memory], shape, combine, iterations * updates, room)
                scope.windows[memory], scope.is_shared[memory] = stack.enter_context(totals)
            yield

    def steps(self, block: Block) -> Sequence[Step]:
        return self.plan.steps[block]

    def move_tile(self, source: Value, target: Value) -> None:
        buffers, windows = self.plan.scratch.buffers, self.scope.windows
        if buffers[source] is not buffers[target]:
            self.code.copy_bytes(windows[target].pointer, windows[source].pointer, buffers[target].form.nbytes)

    def do_other(self, op: Op) -> None:
        if op not in self.plan.staging.transposes:
            return super().do_other(op)
        return write_transpose(
            self.scope.window(op.operands[0]), self.scope.windows[op.result], self._extents(op.result)
        )

    def do_nest(self, nest: Nest) -> None:
        first = nest.ops[0]
        if first in self.plan.sums_in_place:
            self.open_stores.pop(first).close()
            return
        self._redirect(nest)
        windows = self.scope.windows
        stores = {}
        plain = {value: windows[value] for value in nest.prefetches}
        windows.update((value, _looking_ahead(plain[value], value, rows)) for value, rows in nest.prefetches.items())
        with ExitStack() as context:
            for loop in (loop for loop, zeroing in self.plan.sums_from_zero.values() if zeroing is first):
                context.enter_context(self.code.when(self.is_empty(loop.axes[0].range)))
            for op in (op for op in nest.ops if op.name == "store"):
                stores[op] = _looking_ahead(context.enter_context(self._storing(op)), op.operands[1], 1)
            NestWriter(self.scope, nest, stores, self.unrounded).write()
        windows.update(plain)

    def _redirect(self, step: Step) -> None:
        """Where `step` starts a sum that is computed in place, begin its store."""
        for store, values in self.plan.sums_in_place.items():
            if values[0] in step.results:
                stack = self.open_stores[store] = ExitStack()
                self.scope.windows.update(dict.fromkeys(values, stack.enter_context(self._storing(store))))

    def do_dot(self, op: Op) -> None:
        self._redirect(op)
        rank, (a, b, *addend) = op.result.rank, op.operands
        order = list(range(rank))
        if self.plan.staging.layouts.vector_operand(op) == 0:
            a, b, order[-2:] = b, a, (rank - 1, rank - 2)
        scalars, vectors, initial, result = (
            self.scope.window(value).arranged(order) for value in (a, b, *(addend or op.results), op.result)
        )
        accumulates = self.code.constant("i1", bool(addend))
        if op in self.plan.sums_from_zero:
            ((span, position, _),) = self.plan.sums_from_zero[op][0].axes
            accumulates = self.scope.scalars[position] > self.scope.size(span.start)
        rows, columns = (op.result.type.static_shape[axis] for axis in order[-2:])
        deepest, extents = op.operands[0].type.static_shape[-1], self._extents(op.result)
        product = Product(scalars, vectors, initial, result, accumulates, op["instruction"], (rows, deepest, columns))
        product.write([extents[axis] for axis in order], *self.scope.extents(op["depth"], [deepest]))

    def do_load(self, op: Op) -> None:
        window, access = self._locate(op, self.plan.extents.get(op.result, ()))
        if access:
            is_inside = access.is_inside()
            with self.code.when(~is_inside):
                zero, no = self.code.constant("i8", 0), self.code.constant("i1", 0)
                self.code.call("llvm.memset.p0.i64", access.stand_in.pointer, zero, op.result.type.nbytes, no)
                access.copy_overlap(to_array=False)
            window = access.window(is_inside)
        if op.result.rank:
            self.scope.windows[op.result] = window.arranged(window_axes(op))
        else:
            self.scope.scalars[op.result] = window.arranged(()).read(())

    def do_scatter(self, op: Op) -> None:
        Elements(self.scope, SCALAR).scatter(op, Place())()

    def do_store(self, op: Op) -> None:
        with self._storing(op) as window:
            window.write(self.scalar(op.operands[1]), ())

    @contextmanager
    def _storing(self, op: Op) -> Iterator[Window]:
        window, access = self._locate(op, stored_extents(op))
        if not access:
            yield window.arranged(window_axes(op))
            return
        is_inside = access.is_inside()
        yield access.window(is_inside).arranged(window_axes(op))
        with self.code.when(~is_inside):
            access.copy_overlap(to_array=True)

    def _extents(self, value: Value) -> list[Index]:
        return self.scope.extents(self.plan.extents[value], value.shape)

    def _locate(self, op: Op, touched: Sequence[Size]) -> tuple[Window, Access | None]:
        """The window of a load or store, and how to guard it unless all that is `touched` is proved to be there."""
        scope, memory, tile, axes = self.scope, op.operands[0], accessed_tile(op), window_axes(op)
        array, origin = scope.windows[memory], [scope.size(start) for start in op["origin"]]
        window = Window(array.address(origin), array.dtype, array.strides)
        if _is_proved_inside(op, touched):
            return window, None
        needed = scope.extents(touched, tile.shape)
        counts: list[Index] = [1] * memory.rank
        is_whole = self.code.constant("i1", 1)
        for axis, count in zip(axes, needed):
            extent = self.code.index(scope.size(op["extent"][axis]))
            counts[axis] = self.code.greatest(self.code.least(count, extent), 0)
            is_whole &= extent >= count
        shape = [scope.size(size) for size in memory.shape]
        return window, Access(array, shape, origin, counts, self._stand_in(op), is_whole)

    def _stand_in(self, op: Op) -> Window:
        """Room for a whole tile, contiguous along the same axis as its array."""
        memory, tile = op.operands[0], accessed_tile(op)
        lengths = dict(zip(window_axes(op), tile.type.static_shape))
        strides = dense_strides([lengths.get(axis, 1) for axis in range(memory.rank)], contiguous_axis(memory))
        return Window(self._reserve(tile.type.nbytes), memory.dtype, strides)

    def _reserve(self, nbytes: int) -> Register:
        start = self.scratch.offset(self.scratch_bytes)
        self.scratch_bytes += round_up(nbytes, CACHE_LINE)
        return start


def _is_proved_inside(op: Op, touched: Sequence[Size]) -> bool:
    lengths = dict(zip(window_axes(op), touched))
    for axis, (start, extent, size) in enumerate(zip(op["origin"], op["extent"], op.operands[0].shape)):
        count = 1 if extent is None else extent
        if not (at_most(0, start) and at_most(start + count, size) and at_most(lengths.get(axis, 1), count)):
            return False
        if any(bounds(symbol.size)[1] == float("inf") for part in (start, count) for symbol in symbols(part)):
            return False  # the proof is for integers that never wrap round
    return True


def _looking_ahead(window: Window, tile: Value, least_rows: int) -> Window:
    """Prefetch some rows on, since the hardware loses the thread wherever a row ends."""
    shape = tile.type.static_shape
    along = [axis for axis, stride in enumerate(window.strides) if is_one(stride)]
    if not along:
        return window
    row_bytes = shape[along[0]] * tile.dtype.itemsize
    others = [axis for axis in range(tile.rank) if axis != along[0]]
    if not others:
        return window
    return replace(window, lead=window.strides[others[-1]] * max(-(-BYTES_AHEAD // row_bytes), least_rows))
