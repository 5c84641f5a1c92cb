"""One block's shared memory. Every access goes through its shadow."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tkdsl.errors import BoundsError, RaceError

from .clocks import Clocks
from .memory import Access, Memory, check_range
from .shadow import Shadow, Touch
from .values import POISON, U8, Array, round_up

SHARED_START = 1024  # the system reserves what lies below
RANK_SHIFT = 24  # a shared address carries its block's rank in the cluster
CHUNK = 16  # asynchronous units move, and swizzle, memory in pieces of this size


def swizzle_chunks(chunks: Array, span: int) -> Array:
    """Where chunks really lie under a swizzle of `span` bytes. Both are numbered from shared address 0."""
    return chunks ^ ((chunks >> 3) & (span // CHUNK - 1)) if span else chunks


@lru_cache(maxsize=1024)
def swizzled_range(start: int, stop: int, span: int) -> Array:
    return swizzle_chunks(np.arange(start, stop), span)


class SharedMemory(Memory):
    def __init__(self, end: int, rank: int, clocks: Clocks) -> None:
        self.end = end
        self.base = rank << RANK_SHIFT
        self.clocks = clocks
        self.bytes = np.full(round_up(end, CHUNK), POISON, U8)
        self.shadow = Shadow(len(self.bytes), clocks)

    def locate(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        check_range(access, offsets, size, writing, SHARED_START, self.end, "shared memory")
        indices: Array = offsets // size
        return indices

    def touch(self, access: Access, offsets: Array, size: int, writing: bool) -> Touch:
        warps = access.group.first_warp + access.lanes.warp_of_each
        return Touch(self.locate(access, offsets, size, writing), size, warps, "writes" if writing else "reads")

    def load(self, access: Access, offsets: Array, size: int) -> Array:
        touch = self.touch(access, offsets, size, False)
        self.shadow.read(touch, self.clocks.stamp(touch.warps, access.line))
        return self.units(size)[touch.units]

    def store(self, access: Access, offsets: Array, values: Array) -> None:
        touch = self.touch(access, offsets, values.itemsize, True)
        units = self.units(values.itemsize)
        self.shadow.write(touch, self.clocks.stamp(touch.warps, access.line), _same(units[touch.units], values))
        units[touch.units] = values
        if units[touch.units].tobytes() != values.tobytes():
            loser = int(_same(units[touch.units], values).argmin())
            raise RaceError(
                f"{access.thread(loser)} and another thread write different values "
                f"to shared address {offsets[loser]:#x} in one instruction"
            )

    def locate_atomic(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        touch = self.touch(access, offsets, size, writing)
        self.shadow.update(touch, self.clocks.stamp(touch.warps, access.line))
        return offsets // size

    def chunks(self, offset: int, size: int, alignment: int, what: str) -> slice:
        """Check a run of bytes that an asynchronous unit touches, and give its chunks."""
        if offset % alignment:
            raise BoundsError(f"{what} at shared address {offset:#x} is not aligned to {alignment} bytes")
        if offset < SHARED_START or offset + size > self.end:
            raise BoundsError(
                f"{what} spans {size} bytes from offset {offset - SHARED_START} of shared memory, "
                f"which holds {self.end - SHARED_START} bytes"
            )
        return slice(offset // CHUNK, (offset + size) // CHUNK)


def _same(first: Array, second: Array) -> Array:
    if first.itemsize < CHUNK:
        return np.asarray(first == second)
    halves = first.view(np.uint64) == second.view(np.uint64)
    return np.asarray(halves[::2] & halves[1::2])
