"""Default layouts: coalesced vector accesses to global memory, and swizzles that avoid shared-memory bank conflicts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tkdsl.ir.layouts import VECTOR_BYTES, WARP, Digit, Layout, SharedLayout

SWIZZLES = (128, 64, 32)


def _distribute(shape: Sequence[int], threads: int, held: Mapping[int, int], spreads: list[tuple[int, int]]) -> Layout:
    """Each thread holds blocks of size `held`. Each of `spreads` is an axis and the most threads to spread along it.

    A limit of 0 means no limit. Threads that are left over hold replicas.
    """
    covered = [math.gcd(size, held.get(axis, 1)) for axis, size in enumerate(shape)]
    registers, lanes = [Digit(axis, covered[axis], 1) for axis in held], []
    for axis, most in spreads:
        across = math.gcd(shape[axis] // covered[axis], threads & -threads, most)
        lanes.append(Digit(axis, across, covered[axis]))
        threads, covered[axis] = threads // across, covered[axis] * across
    rest = (Digit(axis, shape[axis] // covered[axis], covered[axis]) for axis in dict(spreads))
    return Layout.of([*registers, *rest], [*lanes, Digit(None, threads, 0)])


def _outwards(rank: int, *first: int) -> list[tuple[int, int]]:
    return [(axis, 0) for axis in dict.fromkeys([*first, *reversed(range(rank))])]


def coalesced(shape: Sequence[int], threads: int, inner: int, itemsize: int, serial: int | None = None) -> Layout:
    """Neighbouring threads hold neighbouring vectors along `inner`. A scan's axis, `serial`, is split last."""
    held, spreads = {inner: VECTOR_BYTES // itemsize}, _outwards(len(shape), inner)
    if serial is not None and serial != inner:
        spreads.sort(key=lambda spread: spread[0] == serial)
        registers = _distribute(shape, threads, held, spreads).registers
        held[serial] = math.prod(digit.size for digit in registers if digit.axis == serial)
    return _distribute(shape, threads, held, spreads)


def within_warps(shape: Sequence[int], threads: int, axis: int) -> Layout:
    """A layout in which `axis` is never split between warps."""
    return _distribute(shape, threads, {}, [(axis, WARP), *_outwards(len(shape), axis)[1:]])


def within_threads(shape: Sequence[int], threads: int, axis: int) -> Layout:
    """A layout that splits `axis` only as far as is needed to give every thread work, and then between lanes."""
    run = 1 << max(math.prod(shape) // threads, 1).bit_length() - 1
    return _distribute(shape, threads, {axis: run}, _outwards(len(shape), axis))


def thread_tile(elements: float, itemsize: int) -> tuple[int, int] | None:
    """The rows and columns of a matmul's result that a thread computes, if it has enough for vectors along both."""
    columns = 1 << int(elements).bit_length() // 2
    is_large = min(columns, elements // columns) >= VECTOR_BYTES // max(itemsize, 4)
    return (int(elements // columns), columns) if is_large else None


def register_blocked(shape: Sequence[int], threads: int, itemsize: int) -> Layout | None:
    """For a matmul without tensor cores: a square tile needs the fewest loads, and reads either order in vectors."""
    if not (tile := thread_tile(math.prod(shape) / threads, itemsize)):
        return None
    vector, (row, column) = VECTOR_BYTES // max(itemsize, 4), range(len(shape))[-2:]
    spreads = [(column, max(shape[column] // tile[1], 1)), *_outwards(len(shape), row)]
    return _distribute(shape, threads, {column: vector, row: vector}, spreads)


def warp_span(layout: Layout, axis: int) -> int:
    """How many consecutive elements of `axis` one access by a warp covers."""
    span = layout.run(axis)
    for digit in sorted(layout.lanes_and_warps()[0], key=lambda digit: digit.stride):
        if digit.axis == axis and digit.stride == span:
            span *= digit.size
    return span


def swizzled(shape: Sequence[int], inner: int, itemsize: int, pieces: Mapping[int, int]) -> SharedLayout:
    """The widest swizzle that divides a row, and each warpgroup's part of it, which `pieces` gives by row length.

    That part matters only for 16-bit operands, which MMAs can read transposed, each warpgroup from its own panel.
    """
    order = (*(axis for axis, size in enumerate(shape) if size > 1 and axis != inner), inner)
    row_bytes = math.gcd(shape[inner], pieces.get(shape[inner], 0) if itemsize == 2 else 0) * itemsize
    regular = len(order) > 1 and shape[order[-2]] % 8 == 0
    return SharedLayout(order, next((width for width in SWIZZLES if regular and row_bytes % width == 0), 0))
