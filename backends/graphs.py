"""What passes between the runtime and a back end for a graph: a sequence of kernel calls that is made as one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.interface import Shaped
from tkdsl.ir.sizes import round_up

ALIGNMENT = 256  # of every array in an arena
Integers = NDArray[np.int64]
Player = Callable[[Sequence[int]], None]  # makes all the calls, given the address of each of the caller's buffers


class Gpu(NamedTuple):
    """How the library that owns a graph's arrays works with their device."""

    ordinal: int
    stream: Callable[[], int]  # gives the current one
    allocate: Callable[[int], tuple[Any, int]]  # gives an owner of so many bytes, and their address


class Step(Protocol):
    """A call whose sizes, strides and scalars are fixed. Its temporaries lie at the start of the arena."""

    results: Sequence[Shaped]
    temporary_bytes: int


class Places(NamedTuple):
    """The `order` in which the distinct steps are called, and where each call's array arguments and results lie.

    Each array is `offsets` bytes into one of the `buffers`. Number 0 is the arena, and the caller's follow.
    """

    order: Integers
    buffers: Integers
    offsets: Integers
    arena_bytes: int

    def addresses(self, arena: int, given: Sequence[int]) -> Integers:
        return np.array([arena, *given], np.int64)[self.buffers] + self.offsets


def end_to_end(arrays: Iterable[Shaped]) -> list[int]:
    """The offset of each array, and then the bytes that they all take."""
    sizes = (round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT) for shape, dtype in arrays)
    return list(itertools.accumulate(sizes, initial=0))
