"""Windows: strided views of an array or of scratch memory, with vector loads and stores."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.conversions import stored_element_of
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.dtypes import DType, bool_
from tkdsl.lowering.cpu.targets import CACHE_LINE


class Lanes(NamedTuple):
    """The width of a loop's vectors. At the end of a row, only the first `left` of them count."""

    width: int
    left: Register | None = None

    def below(self, limit: Register) -> Register:
        code = limit.code
        clamped = code.index(code.greatest(code.least(limit, self.width), 0))
        return code.numbers("i32", range(self.width)) < clamped.convert("trunc", "i32")

    def mask(self, code: Code) -> Register:
        return code.constant("i1", 1).splat(self.width) if self.left is None else self.below(self.left)


SCALAR = Lanes(0)
BYTES_PAST_THE_END = 1024
STREAM_ALIGNMENT = 16  # bytes, which is all that NumPy gives its arrays


def is_one(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 1


def dense_strides(shape: Sequence[Index], contiguous: int | None) -> tuple[Index, ...]:
    strides: list[Index] = [1] * len(shape)
    for inner, outer in itertools.pairwise(sorted(range(len(shape)), key=lambda axis: (axis != contiguous, -axis))):
        strides[outer] = strides[inner] * shape[inner]
    return tuple(strides)


@dataclass(frozen=True)
class Window:
    """Strides count elements. Rows in scratch are padded, so a whole vector may be touched at the end of one."""

    pointer: Register
    dtype: DType
    strides: tuple[Index, ...]
    in_scratch: bool = False
    panel_width: int = 0  # see `BufferLayout`
    panel_stride: int = 0
    ahead: Window | None = None  # what to prefetch, position for position
    short_row: int = 0  # the length of the rows, if each is to be prefetched all at once
    cache_level: int = 2  # that this window's elements are prefetched into
    streams: Register | None = None  # whether whole vectors are stored past the caches

    @property
    def element(self) -> str:
        return stored_element_of(self.dtype)

    def address(self, position: Sequence[Index]) -> Register:
        """Adds the contiguous axis last, so that the other terms can be hoisted out of a loop along it."""
        address = self.pointer
        for at, stride in sorted(zip(position, self.strides, strict=True), key=lambda pair: is_one(pair[1])):
            if self.panel_width and is_one(stride):
                shift = self.panel_width.bit_length() - 1
                address = address.offset((at >> shift) * self.panel_stride + (at & self.panel_width - 1), self.element)
            elif not any(isinstance(factor, int) and factor == 0 for factor in (at, stride)):
                address = address.offset(at * stride, self.element)
        return address

    def arranged(self, axes: Sequence[int | None]) -> Window:
        return replace(self, strides=tuple(0 if axis is None else self.strides[axis] for axis in axes))

    def read(self, position: Sequence[Index], axis: int | None = None, lanes: Lanes = SCALAR) -> Register:
        """A vector along `axis`, or a scalar."""
        code, address = self.pointer.code, self.address(position)
        if axis is None or self._is_plain(axis, lanes):
            stored = code.load(address, self.element, 0 if axis is None else lanes.width, may_move=axis is None)
        elif is_one(self.strides[axis]):
            stored = code.masked_load(address, self.element, lanes.mask(code))
            if not self.ahead:  # Short rows are often adjacent, and the hardware prefetcher ignores masked loads.
                code.prefetch(address.offset(BYTES_PAST_THE_END), 2)
        elif lanes.left is None and (self.dtype.itemsize < 4 or not code.machine.has("avx512bw")):
            scalars = [code.load(address, self.element)]
            while len(scalars) < lanes.width:
                address = address.offset(self.strides[axis], self.element)
                scalars.append(code.load(address, self.element))
            stored = code.vector(scalars)
        else:
            stored = code.gather(self._addresses(address, axis, lanes), self.element, lanes.mask(code))
        self.prefetch_ahead(position, axis, lanes.width)
        return self.from_stored(stored)

    def write(self, value: Register, position: Sequence[Index], axis: int | None = None, lanes: Lanes = SCALAR) -> None:
        code, address = self.pointer.code, self.address(position)
        stored = self.to_stored(value).splat(lanes.width)
        if self.streams and lanes.left is None and lanes.width * self.dtype.itemsize % STREAM_ALIGNMENT == 0:
            with code.when(self.streams) as otherwise:
                code.stream(stored, address, STREAM_ALIGNMENT)
                otherwise()
                replace(self, streams=None).write(value, position, axis, lanes)
            return
        if axis is None or self._is_plain(axis, lanes):
            code.store(stored, address)
        elif is_one(self.strides[axis]) and lanes.left and not code.machine.masks_stores_of(self.dtype):
            _store_first(stored, address, lanes.left)
        else:
            place = address if is_one(self.strides[axis]) else self._addresses(address, axis, lanes)
            code.masked_store(stored, place, lanes.mask(code))
        self.prefetch_ahead(position, axis, lanes.width)

    def from_stored(self, stored: Register) -> Register:
        return stored.compare("ne", 0) if self.dtype is bool_ else stored

    def to_stored(self, value: Register) -> Register:
        return value.convert("zext", "i8") if self.dtype is bool_ else value

    def or_else(self, condition: Register, other: Window) -> Window:
        """This window if the condition holds, and otherwise the other."""
        select = condition.code.select
        strides = (
            1 if is_one(a) and is_one(b) else select(condition, a, b) for a, b in zip(self.strides, other.strides)
        )
        return Window(select(condition, self.pointer, other.pointer), self.dtype, tuple(strides))

    def prefetch_ahead(self, position: Sequence[Index], axis: int | None, count: int) -> None:
        """Prefetches at the ends of rows too, because the hardware prefetcher ignores masked accesses."""
        if self.ahead and count and axis is not None and is_one(self.strides[axis]):
            start = [0 if self.short_row and i == axis else at for i, at in enumerate(position)]
            self.ahead.prefetch(start, self.short_row or count)

    def prefetch(self, position: Sequence[Index], count: int) -> None:
        address = self.address(position)
        for offset in range(0, count, CACHE_LINE // self.dtype.itemsize):
            address.code.prefetch(address.offset(offset, self.element), self.cache_level)

    def _is_plain(self, axis: int, lanes: Lanes) -> bool:
        is_padded = self.in_scratch and lanes.width <= self.pointer.code.machine.lanes
        return is_one(self.strides[axis]) and (lanes.left is None or is_padded)

    def _addresses(self, first: Register, axis: int, lanes: Lanes) -> Register:
        return first.offset(first.code.numbers("i64", range(lanes.width)) * self.strides[axis], self.element)


def _store_first(vector: Register, address: Register, count: Register) -> None:
    """Stores the first `count` lanes, in a piece for each bit of that number."""
    code = vector.code
    with code.when(count >= vector.lanes) as otherwise:
        code.store(vector, address)
        otherwise()
        count = code.index(code.greatest(count, 0))
        while half := vector.lanes // 2:
            low, is_taken = vector.shuffle(range(half)), (count & half).compare("ne", 0)
            with code.when(is_taken):
                code.store(low, address.offset(count & -2 * half, vector.element))
            vector = code.select(is_taken, vector.shuffle(range(half, 2 * half)), low)


@dataclass(frozen=True)
class Access:
    """A box of an array that may be partly out of bounds, in which case a bounce buffer takes its place.

    Inner loops therefore need no bounds checks. `origin`, `counts` and `shape` have an entry for each of the array's
    axes.
    """

    array: Window
    shape: Sequence[Index]
    origin: Sequence[Index]
    counts: Sequence[Index]
    bounce: Window
    is_whole: Register  # whether `counts` covers all that will be touched
    merged: Sequence[Sequence[tuple[int, Index]]] = ()  # groups of axes that count as one, each axis with its length

    def is_inside(self) -> Register:
        index = self.array.pointer.code.index
        tests = [
            (index(start) >= 0) & (index(start) <= index(size) - count)
            for start, count, size in zip(self.origin, self.counts, self.shape)
        ]
        for *outer, (inner, length) in self.merged:  # Rows have to follow one another without gaps.
            for axis, size in reversed(outer):
                is_next = index(self.array.strides[axis]).compare("eq", self.array.strides[inner] * length)
                tests.append(is_next | (index(size) <= 1))
                length *= size
        return reduce(Register.__and__, tests, self.is_whole)

    def window(self, is_inside: Register) -> Window:
        return replace(self.array, pointer=self.array.address(self.origin)).or_else(is_inside, self.bounce)

    def copy_overlap(self, to_array: bool) -> None:
        """Copy the part of the box that does lie in the array."""
        code = self.array.pointer.code
        firsts, skipped, counts = [], [], []
        for start, count, size in zip(self.origin, self.counts, self.shape):
            start = code.greatest(code.least(start, size), 0 - code.greatest(count, 0))  # so that nothing overflows
            firsts.append(first := code.greatest(start, 0))
            skipped.append(first - start)
            counts.append(code.least(start + count, size) - first)
        with ExitStack() as loops:
            for group in self.merged:
                loops.enter_context(self._each_row(group, firsts, skipped, counts))
            self._copy(firsts, skipped, counts, to_array)

    @contextmanager
    def _each_row(
        self, group: Sequence[tuple[int, Index]], firsts: list[Index], skipped: list[Index], counts: list[Index]
    ) -> Iterator[None]:
        """A loop that narrows the box to each row of the array that its merged axes run through."""
        code, (inner, length) = self.array.pointer.code, group[-1]
        start, stop = firsts[inner], firsts[inner] + counts[inner]
        position = Variable(code.index(start))
        with code.repeat_while(lambda: position.get() < stop):
            at = rest = position.get()
            for axis, size in reversed(group):
                firsts[axis], rest = rest.binary("urem", size), rest.binary("udiv", size)
            skipped[inner] += at - start
            counts[inner] = code.least(length - firsts[inner], stop - at)
            yield
            position.set(at + counts[inner])

    def _copy(self, firsts: Sequence[Index], skipped: Sequence[Index], counts: Sequence[Index], to_array: bool) -> None:
        code = self.array.pointer.code
        in_array = self.array.address(firsts), *self.array.strides
        in_bounce = self.bounce.address(skipped), *self.bounce.strides
        destination, source = (in_array, in_bounce) if to_array else (in_bounce, in_array)
        rank = len(counts)
        rows = (axis for axis in range(rank) if is_one(self.array.strides[axis]) and is_one(self.bounce.strides[axis]))
        parameters = [code.index(argument).element for argument in (*destination, *source, *counts)]
        copy = code.module.shared(_copy_box, parameters, self.array.dtype, rank, next(rows, None))
        code.call(copy, *destination, *source, *counts)


def _copy_box(code: Code, dtype: DType, rank: int, contiguous: int | None) -> None:
    given = code.parameters
    destination, source = (Window(given[i], dtype, tuple(given[i + 1 : i + 1 + rank])) for i in (0, rank + 1))
    counts = given[2 * rank + 2 :]
    run = 1 if contiguous is None else code.greatest(counts[contiguous], 0)
    with code.loops([1 if axis == contiguous else count for axis, count in enumerate(counts)]) as position:
        code.copy_bytes(destination.address(position), source.address(position), run * dtype.itemsize)
