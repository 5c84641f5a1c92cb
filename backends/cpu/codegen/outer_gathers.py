"""Copies an outer gather into its tile: for each vector of columns, one loop down the rows.

Before that loop it works out how the lanes lie. They are one run of memory, or two if they cross the end of a row of
the array; otherwise they are permuted out of as many windows as it takes. Loads may cover the gaps between elements,
but a row whose loads would pass either end of the array is copied an element at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.permutations import extreme_lane, in_every_lane, look_up
from tkdsl.backends.cpu.codegen.windows import Lanes, Window
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.dtypes import DType

FURTHEST = 1 << 29  # Indices and distances up to this are tested in 32 bits.
OUTSIDE = -2 * FURTHEST  # an index that no other brings back into range
AHEAD = 128  # bytes
SIGN = -(1 << 31)  # Adding it makes a signed comparison unsigned.


class Form(NamedTuple):
    """What one copy of the routine is written for."""

    dtype: DType
    rank: int
    down: tuple[int, ...]  # the axes of the array whose indices change from row to row of the tile
    across: tuple[int, ...]  # and from column to column
    step: int  # between the elements of a run
    panel_width: int

    @property
    def tested(self) -> list[int | None]:
        """The axes that take a test for each vector. The first test also rejects whole rows and columns."""
        return [axis for axis in self.across if axis in self.down] or [None]

    def table_bytes(self, rows: int) -> int:
        return rows * (8 + 4 * len(self.tested))


def write_outer_gather(
    form: Form,
    array: Window,
    shape: Sequence[Index],
    origin: Sequence[Index],
    terms: Sequence[Register],
    target: Window,
    extents: Sequence[Index],
    tables: Register,
) -> None:
    """`terms` point to the rows' vectors of indices and then the columns'. `target` is contiguous along its rows."""
    code = tables.code
    ends = array.pointer, target.pointer, target.strides[0], target.panel_stride
    arguments = [code.index(x) for x in (*ends, tables, *extents, *shape, *array.strides, *origin, *terms)]
    code.call(code.module.shared(_gather, [argument.element for argument in arguments], form), *arguments)


def _gather(code: Code, form: Form) -> None:
    _Gather(code, form).write()


class _Span:
    """The least and greatest of some numbers."""

    def __init__(self, code: Code) -> None:
        self.low, self.high = Variable(code.index(1 << 62)), Variable(code.index(-1 << 62))

    def include(self, number: Register) -> None:
        self.low.set(number.code.least(self.low.get(), number))
        self.high.set(number.code.greatest(self.high.get(), number))


def _is_near(number: Register) -> Register:
    return (number + FURTHEST).compare("ult", 2 * FURTHEST)


class _Gather:
    def __init__(self, code: Code, form: Form) -> None:
        self.code, self.form, self.lanes = code, form, Lanes(code.machine.lanes)
        self.source, target, row_stride, panel_stride, self.bases, self.rows, self.columns, *rest = code.parameters
        self.shape, self.strides, self.origin = (rest[i * form.rank : (i + 1) * form.rank] for i in range(3))
        terms = iter(rest[3 * form.rank :])
        self.down, self.across = ({axis: next(terms) for axis in axes} for axes in (form.down, form.across))
        self.target = Window(target, form.dtype, (row_stride, 1), True, form.panel_width, panel_stride)  # type: ignore[arg-type]
        self.element = self.target.element
        first = self.bases.offset(self.rows, "i64")
        self.tables = {axis: first.offset(self.rows * i, "i32") for i, axis in enumerate(form.tested)}
        self.limits = {axis: code.index(1) if axis is None else self.shape[axis] for axis in form.tested}
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        self.low, self.high = (sum(extreme(end, 0) for end in ends) for extreme in (code.least, code.greatest))
        self.base_span, self.spans = _Span(code), {axis: _Span(code) for axis in form.tested}

    def write(self) -> None:
        is_usual = self._fill_tables()
        with self.code.count(0, self.columns, self.lanes.width) as column:
            self._vector(self.code.index(column), is_usual)

    def _row_index(self, axis: int, row: Index) -> Register:
        term = self.code.load(self.down[axis].offset(row, "i64"), "i64") if axis in self.down else 0
        return self.origin[axis] + term

    def _fill_tables(self) -> Register:
        """Stores each row's offset and tested indices. Returns whether the array has elements, and 32 bits will do."""
        code, form = self.code, self.form
        is_usual = Variable(
            reduce(Register.__and__, [*(n > 0 for n in self.shape), *map(_is_near, self.limits.values())])
        )
        base = Variable(code.index(0))
        with code.count(0, self.rows) as row:
            indices = {axis: self._row_index(axis, row) for axis in range(form.rank)}
            tests = (indices[axis].compare("ult", self.shape[axis]) for axis in indices if axis not in form.across)
            exists = reduce(Register.__and__, tests, code.constant("i1", 1))
            base.set(
                code.select(exists, sum(index * self.strides[axis] for axis, index in indices.items()), base.get())
            )
            code.store(base.get(), self.bases.offset(row, "i64"))
            self.base_span.include(base.get())
            for axis, table in self.tables.items():
                index = code.index(0) if axis is None else indices[axis]
                is_usual.set(is_usual.get() & _is_near(index))
                index = code.select(exists, index, OUTSIDE)
                code.store(index.convert("trunc", "i32"), table.offset(row, "i32"))
                self.spans[axis].include(index)
        return is_usual.get()

    def _vector(self, column: Register, is_usual: Register) -> None:
        code, width, run = self.code, self.lanes.width, range(0, self.lanes.width * self.form.step, self.form.step)
        terms = {axis: code.load(at.offset(column, "i64"), "i64", width) for axis, at in self.across.items()}
        is_real = self.lanes.below(self.columns - column)
        for axis in (axis for axis in terms if axis not in self.tables):
            is_real &= (terms[axis] + self.origin[axis]).compare("ult", self.shape[axis])
        offsets = reduce(Register.__add__, (term * self.strides[axis] for axis, term in terms.items()))
        first = offsets.lane(0)
        shifts = code.select(is_real, offsets - first - code.numbers("i64", run), 0)
        tested = {axis: code.index(0).splat(width) if axis is None else terms[axis] for axis in self.tables}
        is_usual &= in_every_lane(reduce(Register.__and__, map(_is_near, [shifts, *tested.values()])) | ~is_real)
        shifts = shifts.convert("trunc", "i32")
        indices = {axis: code.select(is_real, x.convert("trunc", "i32"), OUTSIDE) for axis, x in tested.items()}

        least, most = extreme_lane("smin", shifts), extreme_lane("smax", shifts)
        are_runs = in_every_lane(shifts.compare("eq", least) | shifts.compare("eq", most))
        reach = most.convert("sext", "i64") + code.select(are_runs, run.stop - 1, run.stop + width)
        bounds = self.low - first - least.convert("sext", "i64"), self.high - first - reach
        start, stop = self._safe_rows(*bounds, is_usual, column)
        sweep = _Sweep(self, column, self.source.offset(first, self.element), start, stop, indices)
        with code.when(are_runs) as otherwise:
            with code.when(least.compare("eq", most)) as or_two:
                sweep.copy(lambda row: sweep.load(row, least, run.stop).shuffle(run))
                or_two()
                is_first = shifts.compare("eq", least).shuffle([lane // run.step for lane in range(run.stop)])
                ends = least, most
                sweep.copy(
                    lambda row: code.select(is_first, *(sweep.load(row, x, run.stop) for x in ends)).shuffle(run)
                )
            otherwise()
            sweep.permute(shifts + code.numbers("i32", run), is_real)

    def _safe_rows(self, low: Register, high: Register, is_usual: Register, column: Register) -> list[Register]:
        """Returns a range of rows whose offsets lie within `low..high`, and copies the other rows."""
        code = self.code
        start, stop = Variable(code.index(0)), Variable(self.rows)
        with code.unless(is_usual & (self.base_span.low.get() >= low) & (self.base_span.high.get() <= high)):
            with code.count(0, self.rows) as row:
                base = code.load(self.bases.offset(row, "i64"), "i64")
                start.set(code.select(~is_usual | (base < low), row + 1, start.get()))
                stop.set(code.select(base > high, code.least(row, stop.get()), stop.get()))
            with code.count(0, self.rows) as row, code.when((start.get() > row) | (stop.get() <= row)):
                self._copy_each(row, column)
        return [start.get(), stop.get()]

    def _copy_each(self, row: Index, first: Register) -> None:
        code = self.code
        starts = [self._row_index(axis, row) for axis in range(self.form.rank)]
        with code.count(first, code.least(first + self.lanes.width, self.columns)) as column:
            address, exists = self.source, code.constant("i1", 1)
            for axis, index in enumerate(starts):
                index += code.load(self.across[axis].offset(column, "i64"), "i64") if axis in self.across else 0
                address = address.offset(index * self.strides[axis], self.element)
                exists &= index.compare("ult", self.shape[axis])
            number = code.load(code.select(exists, address, code.data(bytes(8))), self.element)
            code.store(number, self.target.address([row, column]))


class _Sweep:
    """The loops down the rows `start..stop` for one vector, whose first lane lies at `source` plus a row's offset."""

    def __init__(
        self,
        gather: _Gather,
        column: Register,
        source: Register,
        start: Register,
        stop: Register,
        indices: dict[int | None, Register],
    ) -> None:
        self.gather, self.code, self.element, self.width = gather, gather.code, gather.element, gather.lanes.width
        self.column, self.source, self.start, self.stop, self.indices = column, source, start, stop, indices
        self.limits = {axis: limit.convert("trunc", "i32") for axis, limit in gather.limits.items()}
        ends = ((axis, end.get()) for axis, span in gather.spans.items() for end in (span.low, span.high))
        tests = (self._is_inside(axis, end.convert("trunc", "i32")) for axis, end in ends)
        self.is_inside = in_every_lane(reduce(Register.__and__, tests))

    def _is_inside(self, axis: int | None, term: Register) -> Register:
        return self.indices[axis] + SIGN + term < self.limits[axis] + SIGN

    def _address(self, row: Index, offset: Register) -> Register:
        base = self.code.load(self.gather.bases.offset(row, "i64"), "i64")
        return self.source.offset(offset.convert("sext", "i64"), self.element).offset(base, self.element)

    def _place(self, row: Index) -> Register:
        target = self.gather.target
        return target.address([0, self.column]).offset(target.strides[0] * row, self.element)

    def load(self, row: Index, offset: Register, count: int) -> Register:
        """It prefetches for later columns, since the rows are more streams than the hardware follows."""
        address = self._address(row, offset)
        self.code.prefetch(address.offset(AHEAD, "i8"))
        return self.code.load(address, self.element, count)

    def _copied(self, row: Index) -> Register:
        return self.code.load(self._place(row), self.element, self.width)

    def _each_row(self, read: Callable[[Index], Register]) -> None:
        with self.code.hoisting(), self.code.count(self.start, self.stop) as row:
            self.code.store(read(row), self._place(row))

    def _cleared(self, vector: Register, row: Index) -> Register:
        terms = {axis: self.code.load(table.offset(row, "i32"), "i32") for axis, table in self.gather.tables.items()}
        return self.code.select(reduce(Register.__and__, map(self._is_inside, terms, terms.values())), vector, 0)

    def copy(self, read: Callable[[Index], Register]) -> None:
        with self.code.when(self.is_inside) as otherwise:
            self._each_row(read)
            otherwise()
            self._each_row(lambda row: self._cleared(read(row), row))

    def permute(self, offsets: Register, is_real: Register) -> None:
        code = self.code
        if not code.machine.permutes(self.gather.form.dtype):
            self.copy(lambda row: code.gather(self._address(row, offsets), self.element))
            return
        left = Variable(is_real)

        def next_window() -> Callable[[Index, Register | int], Register]:
            """Takes the lowest lanes that are left. If none are, it loads the first lane's window for nothing."""
            start = extreme_lane("smin", code.select(left.get(), offsets, -OUTSIDE))
            start = code.select(start.compare("eq", -OUTSIDE), offsets.lane(0), start)
            taken, lanes = left.get() & (offsets - start < self.width), offsets - start & self.width - 1
            left.set(left.get() & ~taken)
            moves = lanes.convert("zext", "i64")
            return lambda row, rest: code.select(taken, look_up(self.load(row, start, self.width), moves), rest)

        first, second = next_window(), next_window()
        self.copy(lambda row: second(row, first(row, 0)))
        with code.repeat_while(lambda: ~in_every_lane(~left.get())):
            first, second = next_window(), next_window()
            self.copy(lambda row: second(row, first(row, self._copied(row))))
