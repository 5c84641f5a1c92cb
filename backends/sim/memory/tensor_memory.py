"""One block's tensor memory, and the allocation of its columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tkdsl.errors import BackendError, BoundsError

from ..ptx.types import U32, Array
from ..race_detection.tensor_shadow import BAND, BANDS, COLUMNS, TensorShadow, TensorTouch

POISON_WORD = 0xFFFFFFFF
POISON_UPPER_HALF = 0xFFFF0000  # beside a 16-bit element that has a column to itself
ALL_BANDS = slice(0, BANDS)


def lane_and_column(address: int) -> tuple[int, int]:
    return divmod(address, 1 << 16)


class Allocation(NamedTuple):
    columns: int
    line: int


@dataclass(eq=False)
class Request:
    """An alloc or dealloc, which waits until a warp of every block that takes part has joined it."""

    description: str
    actions: dict[int, Callable[[int], None]] = field(default_factory=dict)  # by rank, to do with the first column
    is_granted: bool = False


class TensorMemory:
    def __init__(self) -> None:
        self.words = np.full((BANDS, BAND, COLUMNS), POISON_WORD, U32)
        self.shadow = TensorShadow()
        self.allocations: dict[int, Allocation] = {}  # by first column
        self.requests: list[Request] = []  # of a pair, which wait in its even block for their second warp
        self.relinquished_at: int | None = None  # a PTX line
        self._latest_request = COLUMNS
        self._is_allocated = np.zeros(COLUMNS, bool)

    def ask_for(self, columns: int) -> None:
        if columns not in (32, 64, 128, 256, 512):
            raise BackendError(f"tensor memory is allocated in powers of two from 32 to 512 columns, not {columns}")
        if self.relinquished_at is not None:
            raise BackendError(f"the block gave up its right to allocate at PTX line {self.relinquished_at}")
        if columns > self._latest_request:
            raise BackendError(
                f"the block asks for {columns} columns of tensor memory after asking for {self._latest_request}",
                hint="a request may not be larger than the one before it",
            )
        self._latest_request = columns

    def free_start(self, columns: int) -> int | None:
        """The highest place with room, since a kernel that shares its SM cannot count on getting column 0."""
        free = np.flatnonzero(~self._is_allocated.reshape(-1, columns).any(axis=1))
        return int(free[-1]) * columns if len(free) else None

    def allocate(self, start: int, columns: int, line: int) -> None:
        self.allocations[start] = Allocation(columns, line)
        self._is_allocated[start : start + columns] = True

    def check_allocation(self, address: int, columns: int) -> None:
        if address not in self.allocations or self.allocations[address].columns != columns:
            raise BoundsError(f"no allocation has {columns} columns from {address:#x}; {self.describe()}")

    def free(self, start: int) -> None:
        columns = slice(start, start + self.allocations.pop(start).columns)
        self._is_allocated[columns] = False
        self.words[..., columns] = POISON_WORD
        self.shadow.forget(columns)

    def check_freed(self) -> None:
        for allocation in self.allocations.values():
            raise BackendError(
                f"the block exits with the {allocation.columns} columns of tensor memory "
                f"that PTX line {allocation.line} allocated",
                hint="a warp must free them with tcgen05.dealloc, once no other uses them",
            )

    def tile(self, touch: TensorTouch, bands: slice, start: int, count: int, is_written: bool = False) -> Array:
        """Check an access, and give a view of its words by band, lane and column."""
        columns = slice(start, start + count)
        if np.count_nonzero(self._is_allocated[columns]) < count:
            raise BoundsError(
                f"the {touch.instruction} {'writes' if is_written else 'reads'} columns {start} to {start + count - 1} "
                f"of tensor memory, but {self.describe()}"
            )
        self.shadow.note(touch, bands, columns, is_written)
        return self.words[bands, :, columns]

    def describe(self) -> str:
        spans = [f"{start} to {start + each.columns - 1}" for start, each in sorted(self.allocations.items())]
        return f"the block holds columns {' and '.join(spans)}" if spans else "the block holds no columns"
