"""Where the elements of a tile live on a GPU: in the registers of threads, in shared memory, or in tensor memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tkdsl.ir.records import record

WARP = 32
WARPGROUP = 128
VECTOR_BYTES = 16  # the most that a thread moves in one access
BANKS_BYTES = 128  # one word from each bank of shared memory
TENSOR_LANES, TENSOR_COLUMNS = 128, 512  # of 32-bit words, in a block's tensor memory


def block_rows(rows: int) -> int:
    """The M of the MMAs that make a matrix in tensor memory. With 64, half of the lanes stay empty."""
    return TENSOR_LANES if rows % TENSOR_LANES == 0 else TENSOR_LANES // 2


def tensor_columns(rows: int, columns: int, itemsize: int) -> int:
    return rows // block_rows(rows) * columns * itemsize // 4


@record
@dataclass(frozen=True)
class Digit:
    """A layout mode, as in CuTe: one mixed-radix digit of a register's or thread's number.

    Each step of it moves `stride` along `axis`, or replicates the data if `axis` is None.
    """

    axis: int | None
    size: int
    stride: int


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    joined: list[Digit] = []
    for digit in (digit for digit in digits if digit.size > 1):
        last = joined[-1] if joined else None
        if last and last.axis == digit.axis and last.size * last.stride == digit.stride:
            joined[-1] = Digit(last.axis, last.size * digit.size, last.stride)
        else:
            joined.append(digit)
    return tuple(joined)


def places(digits: Sequence[Digit]) -> list[tuple[Digit, int]]:
    """Each digit with its place value in the number that the digits spell."""
    return [(digit, math.prod(lower.size for lower in digits[:i])) for i, digit in enumerate(digits)]


@record
@dataclass(frozen=True)
class Layout:
    """A tile in registers. Register and thread numbers are mixed-radix, least significant digit first."""

    registers: tuple[Digit, ...]
    threads: tuple[Digit, ...]

    @staticmethod
    def of(registers: Iterable[Digit], threads: Iterable[Digit]) -> Layout:
        """The canonical form, in which equal layouts compare equal."""
        return Layout(merged(registers), merged(threads))

    @property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    @property
    def thread_count(self) -> int:
        return math.prod(digit.size for digit in self.threads)

    def extent(self, axis: int) -> int:
        return math.prod(digit.size for digit in self.registers + self.threads if digit.axis == axis)

    def run(self, axis: int) -> int:
        """The contiguous run: how many consecutive registers hold consecutive elements of `axis`."""
        first = self.registers[0] if self.registers else None
        return first.size if first and first.axis == axis and first.stride == 1 else 1

    def along(self, axis: int) -> Layout:
        """The same, with the registers renumbered so that neighbours along `axis` come first."""
        return Layout.of(sorted(self.registers, key=lambda d: (d.axis, d.stride) != (axis, 1)), self.threads)

    def mapped(self, new_axis: Callable[[int], int | None]) -> Layout:
        """Renumber the axes. Threads that were spread along a dropped axis hold copies instead."""

        def move(digit: Digit) -> Digit:
            axis = None if digit.axis is None else new_axis(digit.axis)
            return Digit(axis, digit.size, 0 if axis is None else digit.stride)

        return Layout.of((d for d in map(move, self.registers) if d.axis is not None), map(move, self.threads))

    def lanes_and_warps(self) -> tuple[list[Digit], list[Digit]]:
        """The thread digits within a warp, and those above it."""
        lanes, warps = [], []
        for digit, place in places(self.threads):
            inside = min(digit.size, max(WARP // place, 1))
            lanes.append(Digit(digit.axis, inside, digit.stride))
            warps.append(Digit(digit.axis, digit.size // inside, digit.stride * inside))
        return list(merged(lanes)), list(merged(warps))


@record
@dataclass(frozen=True)
class SharedLayout:
    """A tile in shared memory. `order` lists its axes, outermost first; axes of size 1 may be left out.

    With a `swizzle` of W bytes, the innermost axis is cut into panels W bytes wide, stored one after another,
    and the 16-byte chunks of each row are permuted as TMA and wgmma expect. With 0 the tile is dense.
    """

    order: tuple[int, ...]
    swizzle: int

    @property
    def inner(self) -> int | None:
        return self.order[-1] if self.order else None

    def mapped(self, new_axis: Callable[[int], int | None]) -> SharedLayout:
        return replace(self, order=tuple(axis for axis in map(new_axis, self.order) if axis is not None))

    def rows(self, shape: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in self.order[:-1])


@record
@dataclass(frozen=True)
class XorSharedLayout(SharedLayout):
    """The same panels, with a swizzle for threads alone: in each of `flips`, one address bit flips another."""

    flips: tuple[tuple[int, int], ...]
