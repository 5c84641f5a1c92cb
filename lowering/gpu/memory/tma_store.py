"""TMA store epilogue: each warp stages its own accumulator rows in shared memory, so no warp waits for another."""

from __future__ import annotations

import math
from collections import Counter

from tkdsl.ir.core import Block, Memory, Op
from tkdsl.ir.layouts import VECTOR_BYTES, WARP, Digit
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.sizes import at_most, divisor, minimum
from tkdsl.lowering.gpu.layouts.coalescing import SWIZZLES
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, is_access, long_axes, outside_loops, suits_tma
from tkdsl.lowering.schedule import Schedule

WARP_ROWS = 16
STAGE_BYTES = WARP_ROWS * max(SWIZZLES)  # one buffer of one warp


def independent_stores(body: Block) -> list[Op]:
    """The stores outside loops to arrays that the grid does not otherwise access, which may finish asynchronously."""
    touches = Counter(op.operands[0] for op in body.walk() if is_access(op))
    return [op for op in outside_loops(body) if op.name == "store" and touches[op.operands[0]] == 1]


def _panel_bytes(store: Op, grid: Op) -> int | None:
    """The width of the panel that a warp stores at a time, or None unless the tile has an accumulator's layout."""
    tile, inner, memory = store.operands[1], contiguous_axis(store), store.operands[0].type
    assert isinstance(memory, Memory)
    axes = long_axes(tile)
    if inner not in axes or len(axes) != 2 or not suits_tma(memory, store["origin"], window_axes(store)[inner]):
        return None
    # TMA writes whole 16-byte chunks, even past a row's end. Our own arrays are aligned only if their rows fill them.
    fills_chunks = store.operands[0].producer and any(size != 1 for size in memory.shape[:-1])
    if not fills_chunks and divisor(memory.shape[window_axes(store)[inner]]) * tile.dtype.itemsize % VECTOR_BYTES:
        return None
    (row,), layout = set(axes) - {inner}, layout_of(tile)
    lengths = iter(tile.shape)
    # TMA clips only at the array's edge, and takes no negative position.
    clipped = all(
        at_most(0, start) and (extent is None or at_most(minimum(next(lengths), size - start), extent))
        for start, extent, size in zip(store["origin"], store["extent"], memory.shape)
    )
    pairs, rest = layout.registers[:2], layout.registers[2:]
    lanes = [Digit(inner, 4, 2), Digit(row, 8, 1)]
    if clipped and layout.lanes_and_warps()[0] == [Digit(row, WARP, 1)]:  # Each thread has whole rows.
        width = math.gcd(layout.run(inner) * tile.dtype.itemsize, STAGE_BYTES // WARP)
        return width if width in SWIZZLES and tile.dtype.itemsize <= 4 and "tensor_columns" in grid.attributes else None
    if not clipped or pairs != (Digit(inner, 2, 1), Digit(row, 2, 8)) or layout.lanes_and_warps()[0] != lanes:
        return None
    if not rest or (rest[0].axis, rest[0].stride) != (inner, 8) or any(digit.axis != row for digit in rest[1:]):
        return None
    width = math.gcd(8 * rest[0].size * tile.dtype.itemsize, max(SWIZZLES))
    return width if width in SWIZZLES else None


def use_tma_stores(consumer: Block, grid: Op, schedule: Schedule) -> None:
    for store in independent_stores(consumer):
        if schedule.staging and store.operands[1].rank and (width := _panel_bytes(store, grid)):
            store.name = "tma_store"
            store.attributes.update(panel=width, buffers=schedule.staging, offset=0)
