"""Layouts for tiles that no product constrains: wide, coalesced accesses, and shared memory without bank conflicts."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tkdsl.ir.core import Memory, Op
from tkdsl.ir.layouts import Digit, Layout, SharedLayout
from tkdsl.ir.ops import window_axes

VECTOR_BYTES = 16
SWIZZLES = (128, 64, 32)
WIDEST_PANEL = 64  # elements; a warpgroup's 64 rows must not start inside a panel


def contiguous_axis(access: Op) -> int | None:
    """The axis of a loaded or stored tile along which memory is contiguous."""
    memory, axes = access.operands[0].type, window_axes(access)
    assert isinstance(memory, Memory)
    return axes.index(memory.contiguous) if memory.contiguous in axes else None


def coalesced(shape: Sequence[int], threads: int, inner: int, itemsize: int) -> Layout:
    """Each thread holds vectors along `inner`, next to its neighbour's. Threads left over hold copies."""
    order = [inner, *(axis for axis in reversed(range(len(shape))) if axis != inner)]
    vector = math.gcd(shape[inner], VECTOR_BYTES // itemsize)
    registers, spread, left = [Digit(inner, vector, 1)], [], threads
    for axis in order:
        stride = vector if axis == inner else 1
        across = math.gcd(shape[axis] // stride, left & -left)
        left //= across
        spread.append(Digit(axis, across, stride))
        registers.append(Digit(axis, shape[axis] // stride // across, stride * across))
    return Layout.of(registers, [*spread, Digit(None, left, 0)])


def warp_span(layout: Layout, axis: int) -> int:
    """How many consecutive elements of `axis` one access by a warp covers."""
    span = layout.run(axis)
    for digit in sorted(layout.lanes_and_warps()[0], key=lambda digit: digit.stride):
        span *= digit.size if digit.axis == axis and digit.stride == span else 1
    return span


def swizzled(shape: Sequence[int], inner: int, itemsize: int, pieces: Collection[int] = ()) -> SharedLayout:
    """The widest swizzle that divides a row, and each of the `pieces` (in elements) that rows are shared out in."""
    order = (*(axis for axis, size in enumerate(shape) if size > 1 and axis != inner), inner)
    row_bytes = math.gcd(shape[inner], WIDEST_PANEL, *pieces) * itemsize
    regular = len(order) > 1 and shape[order[-2]] % 8 == 0
    return SharedLayout(order, next((width for width in SWIZZLES if regular and row_bytes % width == 0), 0))
