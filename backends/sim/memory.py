"""Global and local memory, with their bounds checks.

Arrays whose bytes overlap form one region. Regions lie a terabyte apart, so that a stray access misses them all,
and each keeps its host memory's place within a page, and hence its alignment.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tkdsl.errors import BoundsError

from .lanes import WIDTH, Lanes
from .values import POISON, U8, UNITS, Array, round_up

if TYPE_CHECKING:
    from .machine import Warpgroup

REGION_BITS = 40
SHARED_WINDOW = 0x7000 << REGION_BITS  # where generic addresses reach shared memory
LOCAL_WINDOW = 0x7001 << REGION_BITS
_PAGE = 4096
_READABLE, _WRITABLE = 1, 2


def region_address(region: int) -> int:
    """Regions start halfway through their terabyte, so that an underrun is still blamed on the right array."""
    return (2 * region + 1) << REGION_BITS - 1


PARAMETER_REGION, CONSTANT_REGION = 1, 2

# What to add to an address in each state space to make it generic.
WINDOWS = {
    "global": 0,
    "const": region_address(CONSTANT_REGION),
    "local": LOCAL_WINDOW,
    **dict.fromkeys(("param", "param::entry"), region_address(PARAMETER_REGION)),
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster"), SHARED_WINDOW),
}


@dataclass(slots=True)
class Access:
    """Who touches memory, and from which line."""

    group: Warpgroup
    lanes: Lanes
    line: int

    def thread(self, position: int) -> str:
        """Name the thread behind one of the offsets. A bulk copy has many offsets, but only one thread."""
        return f"thread {self.group.first_thread + self.lanes.index[min(position, self.lanes.count - 1)]}"


class Memory:
    """Bytes reached by aligned accesses. `offsets` have one entry for each accessing thread."""

    bytes: Array

    def locate(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        """Check an access, and give its indices into `units(size)`."""
        raise NotImplementedError

    def units(self, size: int) -> Array:
        return self.bytes.view(UNITS[size])

    def load(self, access: Access, offsets: Array, size: int) -> Array:
        return self.units(size).take(self.locate(access, offsets, size, False))

    def store(self, access: Access, offsets: Array, values: Array) -> None:
        self.units(values.itemsize)[self.locate(access, offsets, values.itemsize, True)] = values

    def locate_atomic(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        return self.locate(access, offsets, size, writing)


def check_range(access: Access, offsets: Array, size: int, writing: bool, start: int, end: int, name: str) -> None:
    """Require aligned accesses within `start:end` of the memory that `name` describes."""
    misaligned = int(np.bitwise_or.reduce(offsets)) & (size - 1)
    if not misaligned and np.minimum.reduce(offsets) >= start and np.maximum.reduce(offsets) <= end - size:
        return
    outside = (offsets < start) | (offsets > end - size)
    position = int(np.argmax(outside if outside.any() else offsets % size != 0))
    problem = f"which holds {end - start} bytes" if outside.any() else f"at an address not aligned to {size}"
    raise BoundsError(f"{_attempt(access, position, size, writing, offsets[position] - start, name)}, {problem}")


def _attempt(access: Access, position: int, size: int, writing: bool, offset: int, name: str) -> str:
    return f"{access.thread(position)} {'writes' if writing else 'reads'} {size} bytes at offset {offset} of {name}"


class LocalMemory(Memory):
    def __init__(self, size: int) -> None:
        self.size = size
        self.frames = np.full((WIDTH, round_up(size, 16)), POISON, U8)
        self.bytes = self.frames.ravel()

    def locate(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        check_range(access, offsets, size, writing, 0, self.size, "its local memory")
        indices: Array = (offsets + access.lanes.index * self.frames.shape[1]) // size
        return indices


class Region(Memory):
    """The host memory under some arrays, accessed in place."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.name = " and ".join(arrays)
        self.arrays = list(arrays.values())  # also keeps the memory alive
        bounds = [byte_bounds(array) if array.size else (_pointer(array),) * 2 for array in self.arrays]
        low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
        self.origin = low - low % _PAGE
        self.start, self.end = low - self.origin, high - self.origin
        span = round_up(self.end + 1, max(UNITS))
        self.bytes = np.frombuffer(memoryview((ctypes.c_uint8 * span).from_address(self.origin)), U8)
        self.writable = any(array.flags.writeable for array in self.arrays)

        is_plain = any(
            extent == (low, high) and _is_dense(array) and array.flags.writeable == self.writable
            for array, extent in zip(self.arrays, bounds)
        )
        self.permissions = None if is_plain else self._map_permissions(span)

    def locate(self, access: Access, offsets: Array, size: int, writing: bool) -> Array:
        check_range(access, offsets, size, writing, self.start, self.end, self.name)
        indices: Array = offsets // size
        if self.permissions is not None:
            granted = self.permissions.reshape(-1, size).take(indices, axis=0)
            if granted.min() < (_WRITABLE if writing else _READABLE):
                position = int(granted.min(axis=1).argmin())
                attempt = _attempt(access, position, size, writing, offsets[position] - self.start, self.name)
                raise BoundsError(f"{attempt}, {'which is read-only' if granted.min() else 'between its elements'}")
        elif writing and not self.writable:
            attempt = _attempt(access, 0, size, writing, offsets[0] - self.start, self.name)
            raise BoundsError(f"{attempt}, which is read-only")
        return indices

    def _map_permissions(self, span: int) -> Array:
        permissions = np.zeros(span, U8)
        for array in sorted(self.arrays, key=lambda array: array.flags.writeable):
            shape = [size if stride else 1 for size, stride in zip(array.shape, array.strides)]
            first = permissions[_pointer(array) - self.origin :]
            elements = as_strided(first, (*shape, array.itemsize), (*array.strides, 1))
            elements[...] = _WRITABLE if array.flags.writeable else _READABLE
        return permissions


class GlobalMemory:
    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self.addresses: dict[str, int] = {}  # of each array's first element

    def add(self, arrays: dict[str, Array]) -> None:
        """Map arrays that lie together as the next region. Region 0 stays empty, for null pointers."""
        number = len(self.regions) + 1
        region = self.regions[number] = Region(arrays)
        for name, array in arrays.items():
            self.addresses[name] = region_address(number) + _pointer(array) - region.origin

    def add_copy(self, name: str, contents: bytes, writable: bool) -> Array:
        """Map a copy of some bytes at the very start of the next region."""
        spare = np.zeros(len(contents) + _PAGE, U8)
        copy = spare[-_pointer(spare) % _PAGE :][: len(contents)]
        copy[:] = np.frombuffer(contents, U8)
        view = copy.view()
        view.flags.writeable = writable
        self.add({name: view})
        return copy

    def add_arguments(self, arrays: dict[str, Array]) -> None:
        overlapping: list[dict[str, Array]] = []
        reach = 0
        for name, array in sorted(arrays.items(), key=lambda item: byte_bounds(item[1])):
            low, high = byte_bounds(array)
            if not array.size:
                self.add({name: array})
                continue
            if low >= reach:
                overlapping.append({})
            overlapping[-1][name] = array
            reach = max(reach, high)
        for together in overlapping:
            self.add(together)


def _pointer(array: Array) -> int:
    return int(array.ctypes.data)


def _is_dense(array: Array) -> bool:
    """Whether the elements cover every byte between the lowest and the highest."""
    covered = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape)):
        if size > 1 and stride > covered:
            return array.size == 0
        covered += stride * (size - 1)
    return True
