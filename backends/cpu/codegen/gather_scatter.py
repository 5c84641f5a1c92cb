"""Vector gathers and scatters, as contiguous accesses where possible. No index reaches outside its window."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

from tkdsl.backends.cpu.codegen.arithmetic import is_power_of_two
from tkdsl.backends.cpu.codegen.atomics import accumulate, atomically
from tkdsl.backends.cpu.codegen.conversions import widen
from tkdsl.backends.cpu.codegen.permutations import Neighbours, in_every_lane, look_up
from tkdsl.backends.cpu.codegen.windows import Lanes, Window, is_one
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable, type_name
from tkdsl.lowering.cpu.vectorize.contiguity import Run, dense_axis


@dataclass(frozen=True)
class IndexedAccess:
    """One vector's gather or scatter. `indices` has an entry for each axis: just the first lane, where it has a run.

    `check_indices` is the cold path for a vector with an index out of bounds. It returns the indices to use instead.
    """

    window: Window
    shape: Sequence[Index]
    indices: Sequence[Register]
    runs: list[Run | None]
    lanes: Lanes
    check_indices: Callable[[list[Register]], list[Register]] | None = None
    stays_inside: bool = False  # as proved at compile time
    is_indirect: bool = False  # whether data selects the elements, which then seldom lie together

    @property
    def code(self) -> Code:
        return self.window.pointer.code

    def read(self, widens: bool = False) -> Register:
        """With `widens`, narrow floats are returned as float32."""
        code, element, axis = self.code, self.window.element, self.dense_axis()

        def finish(stored: Register) -> Register:
            return widen(stored, self.window.dtype) if widens else stored

        if self._is_table():
            size = self.shape[0]
            assert isinstance(size, int)
            table = finish(code.load(self.window.pointer, element, size, may_move=True))
            return self.window.from_stored(look_up(table, self.indices[0]))
        if axis is not None:
            stored = self._read_run(axis)
        elif self._is_permutation():
            stored = self._read_lanes()
        else:
            stored = self._without_padding()._read_anywhere()
        return self.window.from_stored(finish(stored))

    def row(self, length: int) -> Window:
        """The row that starts at these indices, or zeros if there is none. Its columns must be in bounds."""
        along, zeros = list(map(is_one, self.window.strides)).index(True), bytes(length * self.window.dtype.itemsize)
        start = self.code.select(self._has_row(along), self.window.address(self.indices), self.code.data(zeros))
        return Window(start, self.window.dtype, (1,))

    def prefetch(self) -> None:
        self.window.prefetch(self.indices, self.lanes.width)

    def write(self, value: Register, combine: str | None = None, is_shared: Register | None = None) -> None:
        """With `combine`, it is atomic if other threads may be updating the same memory."""
        code, axis, width = self.code, self.dense_axis(), self.lanes.width
        stored = self.window.to_stored(value).splat(width)

        def put(address: Register, part: Register) -> None:
            if combine and is_shared:
                accumulate(combine, self.window.dtype, address, part, is_shared)
            else:
                code.store(part, address)

        def put_each() -> None:
            count = (width or 1) if self.lanes.left is None else code.least(self.lanes.left, width)
            with each_lane(count, self._addresses(code.stack("i64")), stored) as (_, address, number):
                put(address, number)

        if axis is None or self.lanes.left is not None or (combine and not self._run(axis).is_contiguous):
            put_each()
            return
        run = self._run(axis)
        start, is_inside = self._start_of(axis)
        offsets = [offset - min(run.offsets) for offset in run.offsets]
        with code.when(is_inside, is_likely=True) as otherwise:
            if run.is_contiguous:
                put(start, stored.shuffle([offsets.index(offset) for offset in range(width)]))
            else:
                for lane, offset in enumerate(offsets):
                    put(start.offset(offset, stored.element), stored.lane(lane))
            otherwise()
            put_each()

    def fetch_and_update(self, combine: str, updates: Sequence[Register]) -> Register:
        """Updates the lanes atomically, one by one, and returns what each found."""
        code, element, width = self.code, self.window.element, self.lanes.width
        found, spare = Variable(code.constant(element, 0).splat(width)), code.stack("i64")
        count = width if self.lanes.left is None else code.least(self.lanes.left, width)
        with each_lane(count, self._addresses(spare), *updates) as (lane, address, *numbers):
            is_inside = address.convert("ptrtoint", "i64").compare("ne", spare.convert("ptrtoint", "i64"))
            with code.when(is_inside):
                old = atomically(combine, self.window.dtype, address, *numbers)
                code.store(old.bitcast(element), found.address.offset(lane, element))
        return found.get()

    def _run(self, axis: int) -> Run:
        run = self.runs[axis]
        assert run is not None
        return run

    def dense_axis(self) -> int | None:
        axis = dense_axis(self.runs)
        return axis if axis is not None and is_one(self.window.strides[axis]) else None

    def _start_of(self, along: int) -> tuple[Register, Register]:
        """The lowest address of the run along one axis, and whether all of it lies in the window."""
        run = self._run(along)
        first = self.indices[along] + min(run.offsets)
        is_inside = self.code.constant("i1", 1)
        if not self.stays_inside:
            is_inside = self._has_row(along) & (first >= 0) & (first <= self.shape[along] - run.span)
        return self.window.address([*self.indices[:along], first, *self.indices[along + 1 :]]), is_inside

    def _has_row(self, along: int) -> Register:
        tests = (self.indices[axis].compare("ult", size) for axis, size in enumerate(self.shape) if axis != along)
        return reduce(Register.__and__, tests, self.code.constant("i1", 1))

    def _addresses(self, spare: Register) -> Register:
        """Out-of-bounds lanes get the address `spare`. Scalar indices are combined first, because that is cheaper."""
        code = self.code
        full = [
            index if run is None or run.is_uniform else index + code.numbers("i64", run.offsets)
            for index, run in zip(self.indices, self.runs)
        ]
        is_inside, address = self._located(full)
        if not self.check_indices:
            return code.select(is_inside, address, spare)
        addresses = Variable(address)
        with code.unless(self._all_inside(full)):
            addresses.set(code.select(*self._located(self.check_indices(full)), spare))
        return addresses.get()

    def _all_inside(self, full: Sequence[Register]) -> Register:
        """Tests the signs of the distances to both bounds, which takes fewer instructions than comparisons do."""
        distances = (index | self.code.index(size - 1) - index for index, size in zip(full, self.shape))
        signs = reduce(operator.or_, sorted(distances, key=lambda distance: distance.lanes))
        while signs.lanes % 2 == 0 and signs.lanes > self.code.machine.lanes // 2:
            half = signs.lanes // 2
            signs = signs.shuffle(range(half)) | signs.shuffle(range(half, 2 * half))
        return in_every_lane(signs >= 0)

    def _located(self, full: Sequence[Register]) -> tuple[Register, Register]:
        """Whether each lane is inside the window, and its address."""
        is_inside, address = self.code.constant("i1", 1), self.window.pointer
        for axis in sorted(range(len(full)), key=lambda axis: full[axis].lanes):
            is_inside &= full[axis].compare("ult", self.shape[axis])
            address = address.offset(full[axis] * self.window.strides[axis], self.window.element)
        return is_inside, address

    def _read_run(self, axis: int) -> Register:
        """One load, or two that overlap, and a shuffle. At an edge of the window they are masked, if that is quick."""
        code, element, run = self.code, self.window.element, self._run(axis)
        low, span = min(run.offsets), run.span
        first = self.indices[axis] + low
        (start, is_inside), width = self._start_of(axis), 1 << span.bit_length() - 1
        if self.lanes.left is not None and not self.stays_inside:
            is_inside |= self._may_read_past_row(axis, start)
        selection = [at if at < width else at + 2 * width - span for at in (offset - low for offset in run.offsets)]

        def shuffled(load: Callable[[int], Register]) -> Register:
            return load(0).shuffle(selection, load(span - width))

        def masked(skip: int) -> Register:
            """Counts from the run's first element inside the row, so that 32 bits are enough."""
            inside = code.greatest(first, 0)
            lead = (first - inside).convert("trunc", "i32")
            count = code.index(code.least(self.shape[axis] - inside, span)).convert("trunc", "i32")
            mask = (code.numbers("i32", range(skip, skip + width)) + lead).compare("ult", count)
            return code.masked_load(start.offset(skip, element), element, mask)

        result = Variable(code.constant(element, 0).splat(self.lanes.width))
        with code.when(is_inside, is_likely=True) as otherwise:
            result.set(shuffled(lambda skip: code.load(start.offset(skip, element), element, width)))
            otherwise()
            may_mask = not self.check_indices and code.machine.masks_loads_of(self.window.dtype)
            overlaps = (first > -span) & (first < self.shape[axis])  # Most parts of a concatenation do not.
            overlaps &= self._has_row(axis)
            with code.when(code.constant("i1", 1) if self.check_indices else overlaps):
                result.set(shuffled(masked) if may_mask else self._read_each())
        return result.get()

    def _may_read_past_row(self, axis: int, start: Register) -> Register:
        """Whether the lanes that count lie in the row, and the others stop by the window's last element."""
        code, run, first, left = self.code, self._run(axis), self.indices[axis], self.lanes.left
        step = run.offsets[1]
        if left is None or step <= 0 or run.offsets != tuple(range(0, run.span, step)):
            return code.constant("i1", 0)
        reach = (code.index(code.greatest(code.least(left, self.lanes.width), 1)) - 1) * step
        last = self.window.address([size - 1 for size in self.shape])
        stays = start.offset(run.span - 1, self.window.element).compare("ule", last)
        return self._has_row(axis) & (first >= 0) & (first < self.shape[axis] - reach) & stays

    def _without_padding(self) -> IndexedAccess:
        """The lanes beyond the end of a row repeat the first, so that their indices cause no slower path."""
        if self.lanes.left is None:
            return self
        code, mask = self.code, self.lanes.mask(self.code)
        return replace(self, indices=[code.select(mask, x, x.lane(0)) if x.lanes else x for x in self.indices])

    def _read_anywhere(self) -> Register:
        code, axis = self.code, self._permuted_axis()
        if axis is None:
            return self._gather()
        result = Variable(code.constant(self.window.element, 0).splat(self.lanes.width))
        start = self.window.address([*self.indices[:axis], 0, *self.indices[axis + 1 :]])
        neighbours = Neighbours(self.indices[axis], self.shape[axis])
        with code.when(neighbours.are_near & self._has_row(axis), is_likely=True) as otherwise:
            result.set(neighbours.read(Window(start, self.window.dtype, (1,))))
            otherwise()
            result.set(self._gather())
        return result.get()

    def _permuted_axis(self) -> int | None:
        """The contiguous axis, if the lanes differ only along it, and a permutation of a load may serve them."""
        moving = [axis for axis, run in enumerate(self.runs) if run is None or not run.is_uniform]
        if len(moving) != 1 or self.runs[moving[0]] or self.is_indirect or not self._can_permute():
            return None
        return moving[0] if is_one(self.window.strides[moving[0]]) else None

    def _can_permute(self) -> bool:
        machine = self.code.machine
        return machine.permutes(self.window.dtype) and self.lanes.width % machine.lanes == 0

    def _gather(self) -> Register:
        code, element = self.code, self.window.element
        addresses = self._addresses(code.data(bytes(8)))
        return code.gather(addresses, element) if addresses.lanes else code.load(addresses, element, may_move=True)

    def _is_permutation(self) -> bool:
        """Whether constant indices shuffle axes whose lengths are powers of two, as a bit reversal does."""
        shuffled = [size for size, run in zip(self.shape, self.runs) if run is None]
        return self.stays_inside and bool(shuffled) and all(map(is_power_of_two, shuffled))

    def _read_lanes(self) -> Register:
        """Needs no vector of addresses, and no tests. A mask keeps the indices of padding inside the buffer."""
        indices = [x & size - 1 if run is None else x for x, run, size in zip(self.indices, self.runs, self.shape)]

        def index_of(index: Register, run: Run | None, lane: int) -> Register:
            return index.lane(lane) if run is None else index if run.is_uniform else index + run.offsets[lane]

        places = ([index_of(*pair, lane) for pair in zip(indices, self.runs)] for lane in range(self.lanes.width))
        return self.code.vector([self.code.load(self.window.address(place), self.window.element) for place in places])

    def _read_each(self) -> Register:
        code, element, width = self.code, self.window.element, self.lanes.width
        slots = code.stack(type_name(element, width))
        with each_lane(width, self._addresses(code.data(bytes(8)))) as (lane, address):
            code.store(code.load(address, element), slots.offset(lane, element))
        return code.load(slots, element, width)

    def _is_table(self) -> bool:
        """Whether the window is a lookup table that fits two registers, so that a lane permutation can index it."""
        if self.check_indices or self.runs != [None] or not is_one(self.window.strides[0]):
            return False
        (size,) = self.shape
        return isinstance(size, int) and 0 < size <= self.code.machine.longest_table and self._can_permute()


@contextmanager
def each_lane(count: Index, *vectors: Register) -> Iterator[list[Register]]:
    """A loop that yields its counter, and that lane of each vector."""
    code = vectors[0].code
    slots = [Variable(vector).address for vector in vectors]
    with code.count(0, count) as lane:
        elements = (
            code.load(slot.offset(lane, x.element), x.element) if x.lanes else x for slot, x in zip(slots, vectors)
        )
        yield [code.index(lane), *elements]
