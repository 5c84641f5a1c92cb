"""Reads and writes the elements that a vector of indices picks. No index reaches memory outside its window."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from tkdsl.backends.cpu.arithmetic import apply
from tkdsl.backends.cpu.atomics import combine_atomically
from tkdsl.backends.cpu.llvm_ir import Code, Index, Register, Variable
from tkdsl.backends.cpu.windows import Lanes, Window, is_one
from tkdsl.lowering.cpu.runs import Run, dense_axis


@dataclass(frozen=True)
class Picks:
    """`indices` has an entry for each axis of the window: where it has a run, just the first lane."""

    window: Window
    shape: Sequence[Index]
    indices: Sequence[Register]
    runs: list[Run | None]
    lanes: Lanes

    @property
    def code(self) -> Code:
        return self.window.pointer.code

    def read(self) -> Register:
        code, element, axis = self.code, self.window.element, self._dense_axis()
        if axis is not None:
            stored = self._read_run(axis)
        elif (axis := self._table_axis()) is not None:
            stored = self._look_up(axis)
        elif (addresses := self._addresses(code.data(bytes(8)))).lanes:
            stored = code.gather(addresses, element)
        else:
            stored = code.load(addresses, element)
        return self.window.from_stored(stored)

    def write(self, value: Register, combine: str | None = None, is_shared: Register | None = None) -> None:
        """With `combine`, it is atomic if other threads may be updating the same memory."""
        code, axis, value = self.code, self._dense_axis(), value.splat(self.lanes.width)
        if axis is None or self._run(axis).offsets != tuple(range(self.lanes.width)):
            self._write_lanes(value, combine, is_shared)
            return
        is_plain = self._holds(axis, self.indices[axis], self.lanes.width)
        with code.when(is_plain if is_shared is None else is_plain & ~is_shared) as otherwise:
            place = self.indices, axis, self.lanes
            new = apply(combine, self.window.dtype, self.window.read(*place), value) if combine else value
            self.window.write(new, *place)
            otherwise()
            self._write_lanes(value, combine, is_shared)

    def _run(self, axis: int) -> Run:
        run = self.runs[axis]
        assert run is not None
        return run

    def _dense_axis(self) -> int | None:
        axis = dense_axis(self.runs)
        return axis if axis is not None and is_one(self.window.strides[axis]) else None

    def _holds(self, along: int, first: Register, span: int) -> Register:
        """Whether the window has `span` elements from `first` along one axis, at the indices of the others."""
        others = (self.indices[axis].compare("ult", size) for axis, size in enumerate(self.shape) if axis != along)
        return reduce(Register.__and__, others, (first >= 0) & (first <= self.shape[along] - span))

    def _addresses(self, spare: Register) -> Register:
        """`spare` stands in for whatever lies outside. Scalar indices are combined first, which costs less."""
        code = self.code
        full = [
            index if run is None or run.is_uniform else index + code.numbers("i64", run.offsets)
            for index, run in zip(self.indices, self.runs)
        ]
        is_inside, address = code.constant("i1", 1), self.window.pointer
        for axis in sorted(range(len(full)), key=lambda axis: full[axis].lanes):
            is_inside &= full[axis].compare("ult", self.shape[axis])
            address = address.offset(full[axis] * self.window.strides[axis], self.window.element)
        return code.select(is_inside, address, spare)

    def _read_run(self, axis: int) -> Register:
        """One load, or two that overlap, and a shuffle. At an edge of the window, a lane at a time."""
        code, element, run = self.code, self.window.element, self._run(axis)
        low, span = min(run.offsets), run.span
        first, width = self.indices[axis] + low, 1 << span.bit_length() - 1
        result = Variable(code.constant(element, 0).splat(self.lanes.width))
        with code.when(self._holds(axis, first, span), is_likely=True) as otherwise:
            start = self.window.address([*self.indices[:axis], first, *self.indices[axis + 1 :]])
            head, tail = (code.load(start.offset(skip, element), element, width) for skip in (0, span - width))
            picks = [offset - low for offset in run.offsets]
            result.set(head.shuffle([at if at < width else at + 2 * width - span for at in picks], tail))
            otherwise()
            slots = code.stack(result.model.type)
            with _each_lane(self.lanes.width, self._addresses(code.data(bytes(8)))) as (lane, address):
                code.store(code.load(address, element), slots.offset(lane, element))
            result.set(code.load(slots, element, self.lanes.width))
        return result.get()

    def _table_axis(self) -> int | None:
        """The one axis along which the lanes pick, if it is short enough to hold in two registers."""
        moving = [axis for axis, run in enumerate(self.runs) if run is None or not run.is_uniform]
        if len(moving) != 1 or self.runs[moving[0]] or not is_one(self.window.strides[moving[0]]):
            return None
        size, machine = self.shape[moving[0]], self.code.machine
        is_short = isinstance(size, int) and 0 < size <= machine.longest_table and self.window.dtype.itemsize <= 4
        return moving[0] if is_short and self.lanes.width % machine.lanes == 0 and len(self.shape) == 1 else None

    def _look_up(self, axis: int) -> Register:
        code, element, size, index = self.code, self.window.element, self.shape[axis], self.indices[axis]
        assert isinstance(size, int)
        lanes, table = code.machine.lanes, code.load(self.window.pointer, element, size)
        words = table.bitcast("i32") if element in ("float", "i32") else table.convert("zext", "i32")
        rows = [words.shuffle([min(at + i, size - 1) for i in range(lanes)]) for at in range(0, size, lanes)]
        permute = "llvm.x86.avx2.permd" if lanes == 8 else "llvm.x86.avx512.permvar.si.512"
        parts = []
        for at in range(0, index.lanes, lanes):
            picks = index.convert("trunc", "i32").shuffle(range(at, at + lanes))
            low, *high = (code.call(permute, row, picks, returns="i32", lanes=lanes) for row in rows)
            parts.append(code.select(picks << 32 - lanes.bit_length() < 0, high[0], low) if high else low)
        found = code.select(index.compare("ult", size), code.join(parts), 0)
        return found.bitcast(element) if element in ("float", "i32") else found.convert("trunc", element)

    def _write_lanes(self, value: Register, combine: str | None, is_shared: Register | None) -> None:
        code, dtype, element = self.code, self.window.dtype, self.window.element
        count = self.lanes.width if self.lanes.left is None else code.least(self.lanes.left, self.lanes.width)
        vectors = self._addresses(code.stack("i64")), self.window.to_stored(value)

        def each(update: Callable[[Register, Register], None]) -> None:
            with _each_lane(count if self.lanes.width else 1, *vectors) as (_, address, number):
                update(address, number)

        if combine is None:
            each(lambda address, number: code.store(number, address))
            return
        assert is_shared is not None
        with code.when(is_shared) as otherwise:
            each(lambda address, number: combine_atomically(combine, dtype, address, number))
            otherwise()
            each(
                lambda address, number: code.store(apply(combine, dtype, code.load(address, element), number), address)
            )


@contextmanager
def _each_lane(count: Index, *vectors: Register) -> Iterator[list[Register]]:
    """A loop that yields its counter, and that lane of each vector."""
    code = vectors[0].code
    slots = [Variable(vector).address for vector in vectors]
    with code.count(0, count) as lane:
        picked = (
            code.load(slot.offset(lane, x.element), x.element) if x.lanes else x for slot, x in zip(slots, vectors)
        )
        yield [code.index(lane), *picked]
