"""Prints the TMA store epilogue: each warp writes a panel to shared memory, and one lane issues its store."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import Number, total
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.codegen.memory.ring_buffers import tensor_map
from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.ir.core import Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES, WARP
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.memory.tma_store import STAGE_BYTES, WARP_ROWS


def tma_store(out: Emitter, op: Op) -> None:
    """A warp's first lane holds the first element of each panel, so it knows the panel's coordinates."""
    memory, tile = op.operands
    layout, axes, width, itemsize = layout_of(tile), window_axes(op), op["panel"], tile.dtype.itemsize
    lanes = layout.lanes_and_warps()[0]
    inner, row = axes[layout.registers[0].axis or 0], axes[lanes[-1].axis or 0]
    height = WARP_ROWS if len(lanes) > 1 else WARP
    name, order = tensor_map(out, memory, {row: height, inner: width // itemsize}, width)
    each, buffers = width // itemsize * height // WARP, op["buffers"]  # a panel takes `each` of a thread's registers
    # A loop over slices goes on through the buffers where the last slice left off, if nothing else uses them.
    is_alone = "tensor_columns" in out.grid.attributes and sum(x.name == "tma_store" for x in out.grid.walk()) == 1
    is_skipped = " || ".join(f"!{guard}" for guard in out.guards) or "false"
    starts_afresh = is_skipped if is_alone and layout.register_count // each % buffers == 0 else None
    guards = ["tid % 32 == 0", *out.first_replica(layout), *out.guards]
    lane_row = f"tid % 16 * {width} + tid / 16 % 2 * 16"
    if (
        "adds_along" in out.grid.attributes
    ):  # ptxas hoists no shuffle, so these addresses take no registers in the loop.
        lane_row = f"__shfl_xor_sync(~0u, {lane_row}, 0)"
    with out.repeated(layout.register_count, each) as i:
        buffer = f" + {i.digit(each, layout.register_count)} % {buffers}" if buffers > 1 else ""
        out.line(f"const int tile = {total([str(op['offset']), f'(tid / 32 * {buffers}{buffer}) * {STAGE_BYTES}'])};")
        out.line(f"tma_store_wait_read<{buffers - 1}>({starts_afresh or f'{i} == 0'});")
        if height == WARP:
            _write_rows(out, tile, i, width)
        elif itemsize == 2:
            with out.repeated(each, 8, "j") as j:
                place = f"shared + tile + swizzled<{width}>({lane_row}, {j * 4})"
                out.call("stmatrix", [place, *(out.packed_word(tile, i + j + k) for k in range(0, 8, 2))])
        else:
            _write_pairs(out, tile, i, width)
        out.line("fence_async_proxy();")
        out.line("__syncwarp();")

        def where(axis: int, i: Number = i) -> str:
            within = out.coordinate(layout, axes.index(axis), i) if axis in axes else "0"
            return total([out.small_size(op["origin"][axis]), within])

        store = out.use(prelude.tma_store(memory.rank))
        out.call(guarded(guards, store), ["tile", name, *map(where, reversed(order))])


def _write_rows(out: Emitter, tile: Value, i: Number, width: int) -> None:
    itemsize = tile.dtype.itemsize
    with out.repeated(width // itemsize, VECTOR_BYTES // itemsize, "j") as j:
        place = f"shared + tile + swizzled<{width}>(tid % 32 * {width}, {j * itemsize})"
        words = (out.packed_word(tile, i + j + k * 4 // itemsize) for k in range(4))
        out.line(f"const unsigned piece[] = {{{', '.join(words)}}};")
        out.call("write<4>", [place, "piece"])


def _write_pairs(out: Emitter, tile: Value, i: Number, width: int) -> None:
    """Neighbouring rows of wide elements would share banks, so half of the rows start in the middle of the panel."""
    itemsize, type = tile.dtype.itemsize, C_TYPES[tile.dtype]
    each, own = width // itemsize // 2, f"tid / 4 % 8 * {width} + tid % 4 * {2 * itemsize}"
    held, rotates = out.names.fresh("panel"), f"tid / {512 // width} % 2" if itemsize >= 4 and each > 4 else None
    out.line(f"{type} {held}[{each}];")
    with out.repeated(each, name="j") as j:
        out.line(f"{held}[{j}] = {out.element(tile, i + j)};")
    with out.repeated(each, 2, "j") as j:
        pair = [f"{held}[{j + k}]" for k in (0, 1)]
        if rotates:
            pair = [f"{rotates} ? {held}[({j + k}) ^ {each // 2}] : {element}" for k, element in enumerate(pair)]
            own += f" + {rotates} * {width // 2}"
        at = j.digit(2, 2) * (8 * width) + j.digit(4, each) * (8 * itemsize)
        out.line(f"const {type} piece[] = {{{', '.join(pair)}}};")
        out.line(f"write<2>(shared + tile + swizzled<{width}>({own}, {at}), piece);")
