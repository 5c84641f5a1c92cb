"""Software prefetching for loop nests, because the hardware prefetcher loses a stream at the end of each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.windows import Window, dense_strides, is_one
from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.core import LoopAxis, Op, Value
from tkdsl.ir.ops import window_axes
from tkdsl.ir.sizes import divide_up, substitute, symbols
from tkdsl.lowering.cpu.queries import contiguous_tile_axis, is_pointwise, source_of, uncast
from tkdsl.lowering.cpu.scheduler.cost_model import has_room_ahead
from tkdsl.lowering.cpu.targets import CACHE_LINE
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest
from tkdsl.lowering.cpu.vectorize.vector_axes import is_long

STREAM_LEAD = 512  # bytes, into L1; on a Zen 3, further ahead or into L2 was slower


def with_prefetch(window: Window, tile: Value, nbytes: int, ahead: Window | None = None) -> Window:
    """The tile's window, set to prefetch `ahead`, or else the rows that lie `nbytes` further on."""
    along = next((axis for axis, stride in enumerate(window.strides) if is_one(stride)), None)
    others = [axis for axis in range(tile.rank) if axis != along]
    if along is None or not others:
        return window
    row = tile.type.static_shape[along]
    row_bytes = row * tile.dtype.itemsize
    lead = window.strides[others[-1]] * divide_up(nbytes, row_bytes)
    ahead = ahead or replace(window, pointer=window.pointer.offset(lead, window.element))
    return replace(window, ahead=ahead, short_row=row if row_bytes <= 2 * CACHE_LINE else 0)


def updates_in_place(nest: Nest) -> bool:
    loaded = {load.operands[0] for value in nest.prefetches if (load := value.made_by("load"))}
    return any(op.name == "store" and op.operands[0] in loaded for op in nest.ops)


def with_stream_prefetch(window: Window) -> Window:
    """For vectors that are updated in place, since the hardware falls behind on streams that are also written."""
    pointer = window.pointer.offset(STREAM_LEAD // window.dtype.itemsize, window.element)
    return replace(window, ahead=replace(window, pointer=pointer, cache_level=1))


class RowSelection(NamedTuple):
    """The scalar ops by which each iteration along `axis` finds, in an array of indices, the row that it loads."""

    axis: LoopAxis
    ops: list[Op]


def row_selections(grid: Op) -> dict[Op, RowSelection]:
    """The loads of single rows that data selects, which the hardware cannot predict."""
    found = {}
    for loop in (op for op in grid.walk() if op.axes):
        for load in (op for op in loop.body.ops if op.name == "load" and op.result.rank == 1):
            origin = [symbol for start in load["origin"] for symbol in symbols(start) if isinstance(symbol, Value)]
            needed = backward_slice(origin, loop.body.ops)
            ops = [op for op in loop.body.ops if not needed.isdisjoint(op.results)]
            lookups = [op for op in ops if op.name == "load"]
            is_plain = all(op.name in ("load", "const", "index") or is_pointwise(op) for op in ops)
            if len(lookups) != 1 or not is_plain or any(op.result.rank for op in ops):
                continue
            if axes := [axis for axis in loop.axes if axis.range.step == 1 and axis.position in lookups[0].symbols()]:
                found[load] = RowSelection(axes[-1], ops)
    return found


def next_rows(scope: Scope, tile: Value) -> Window | None:
    """For a tile that a loop moves along some rows, its share of the following rows, in memory order."""
    load = tile.producer
    assert load is not None
    along, axes = contiguous_tile_axis(load), window_axes(load)
    long = [axes[axis] for axis in range(tile.rank) if axis != along and is_long(tile, axis)]
    if along is None or len(long) != 1 or abs(long[0] - axes[along]) != 1 or load["origin"][axes[along]] == 0:
        return None
    origin, rows = list(map(scope.size, load["origin"])), scope.size(load["extent"][long[0]])
    origin[long[0]] += rows
    origin[axes[along]] *= rows
    start = scope.windows[load.operands[0]].address(origin)
    return Window(start, tile.dtype, dense_strides(tile.type.static_shape, along))


def next_operand(scope: Scope, packed: Value, loop: Op, order: Sequence[int]) -> Window | None:
    """The rows of an array that the next iteration of `loop` will pack for a matmul, if the cache has room for them."""
    tile = uncast(packed)
    load = source_of(tile).made_by("load")
    if not (load and load in loop.body.ops) or not has_room_ahead(packed.type.nbytes, scope.code.machine):
        return None
    ((span, position, _),) = loop.axes
    origin = [substitute(start, {position: position.size + (span.step or 1)}) for start in load["origin"]]
    start = scope.windows[load.operands[0]].address(list(map(scope.size, origin)))
    window = replace(scope.window(tile), pointer=start).arranged(order)
    return window if is_one(window.strides[-1]) and tuple(origin) != tuple(load["origin"]) else None
