"""Prints the sparse and block-scaled `tcgen05.mma`, and the consumers' copies of their extras to tensor memory.

A slot has the left operand's extra first. Metadata has a lane for each row, and a column for each 32 elements.
A word of scales serves four blocks. Each quarter of the lanes has all those words, with 32 rows in a column.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

from tkdsl.backends.cuda.codegen import checks, prelude, tcgen05
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.encoded.extras import Extra
from tkdsl.backends.cuda.codegen.index_expressions import times, total
from tkdsl.backends.cuda.codegen.memory import signals
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.ir.core import Op, Value
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.layouts import TENSOR_LANES, WARP, WARPGROUP
from tkdsl.ir.ops.scheduled import channels_of
from tkdsl.ir.sizes import divide_up
from tkdsl.lowering.gpu.encodings.costs import METADATA_DEPTH, extra_columns
from tkdsl.lowering.gpu.mma.instructions import TCGEN05

_QUARTERS = TENSOR_LANES // WARP
_SCALED_KINDS = {
    (8, "ue8m0"): "mxf8f6f4.block_scale.block32",
    (4, "ue8m0"): "mxf4.block_scale.block32",
    (4, "ue4m3"): "mxf4nvf4.block_scale.block16",
}
_SCALED_FORMATS = {"e4m3": 0, "e5m2": 1, "e2m1": 1}


# The issuer


def tensor_mma(out: Emitter, op: Op) -> None:
    if "encodings" not in op.attributes:
        return tcgen05.tensor_mma(out, op)
    product, slot = tcgen05.Product(out, op), out.names.fresh("extras")
    out.line(f"const unsigned {slot} = tensor_memory + {out.variables[op.operands[3]]};")
    a, b = product.a, product.b
    encoding: Encoding = op["encodings"][a.outer]
    depth = a.tile.static_shape[1 - a.outer] * a.tile.dtype.bits // encoding.bits
    each = 8 * TCGEN05.depth_bytes // encoding.bits
    with out.braces(out.unrolled(depth, each, "step")):
        for first, start, target in product.pieces():
            if encoding.is_sparse:
                mma = prelude.tcgen05_mma(tcgen05.kind_of(a.tile.dtype), False, product.blocks, "metadata")
                multiplicands = a.at(first, "step / 2"), b.at(start)
                shape = f"{product.shape() | 1 << 2:#010x} | step / 32 % 2"
                extras = [total([slot, str(extra_columns(encoding, first, depth)), f"step / {METADATA_DEPTH} * 2"])]
            else:
                mma = prelude.tcgen05_mma(_SCALED_KINDS[encoding.bits, encoding.extra], False, product.blocks, "scales")
                steps = (f"step / {x.tile.dtype.bits // encoding.bits}" for x in (a, b))
                multiplicands = a.at(first, next(steps)), b.at(start, next(steps))
                left, right = (_SCALED_FORMATS[op["encodings"][x.outer].values] for x in (a, b))
                types = left << 7 | right << 10 | (not encoding.is_signed) << 23
                shape = f"{product.shape(types):#010x} | step / {encoding.block} % 4 * {1 << 29 | 1 << 4:#x}"
                extras = [
                    total([slot, _scales_column(encoding, x.outer, product.result.static_shape, depth, row)])
                    for x, row in ((a, first), (b, start))
                ]
            out.call(out.use(mma), [target, *multiplicands, shape, product.keeps, *extras])
    return None


def _scales_column(encoding: Encoding, side: int, shape: tuple[int, ...], depth: int, row: int) -> str:
    """For the element along K that the variable `step` names."""
    first = side * extra_columns(encoding, shape[0], depth) + row // WARP
    return total([str(first), f"step / {4 * encoding.block} * {shape[side] // WARP}"])


# The consumers


def _blocks_of_rows(out: Emitter, extras: list[Extra]) -> Iterator[tuple[Extra, int]]:
    """A C++ block for each 128 rows. The warpgroups take them in turn."""
    assert out.role
    groups = out.role.threads // WARPGROUP
    blocks = ((extra, first) for extra in extras for first in range(0, extra.rows, TENSOR_LANES))
    for i, block in enumerate(blocks):
        with out.braces(f"if (warpgroup == {i % groups})" if groups > 1 else ""):
            yield block


def stage_extras(out: Emitter, op: Op) -> None:
    extras, depth = [Extra(out, op, side) for side, x in enumerate(op["encodings"]) if x], op["depth"]
    signals.acquire(out, op)
    slot = out.names.fresh("quarter")
    out.line(f"const unsigned {slot} = {tcgen05.held_slot(out, op['ring'])[1]} + (tid % {WARPGROUP} / {WARP} << 21);")
    for extra, first in _blocks_of_rows(out, extras):
        if extra.encoding.is_sparse:
            _store_metadata(out, op, extra, first, slot)
        else:
            column = _scales_column(extra.encoding, extra.side, tuple(x.rows for x in extras), depth, first)
            _store_scales(out, extra, first, depth, total([slot, column]))
    out.line("tcgen05_wait_stores();")
    signals.arrive_once_a_warp(out, channels_of(out.grid)[op["ring"]], f"{out.rings[op['ring']]}.full_barrier()")


def _store(out: Emitter, address: str, words: list[str]) -> None:
    out.line(f"const unsigned piece[] = {{{', '.join(words)}}};")
    out.call(out.use(prelude.tcgen05_store("32x32b", len(words), 1)), [address, "piece"])


def _store_scales(out: Emitter, extra: Extra, first: int, depth: int, address: str) -> None:
    encoding = extra.encoding
    rows = [extra.read(f"tid % {WARP} + {first + WARP * i}", depth // encoding.block) for i in range(_QUARTERS)]
    with out.braces(out.unrolled(depth, 4 * encoding.block, "step")):
        magnitude = " & 0x7f7f7f7f" if encoding.is_signed else ""
        _store(out, address, [f"{row}[step / {4 * encoding.block}]{magnitude}" for row in rows])


def _store_metadata(out: Emitter, op: Op, extra: Extra, first: int, slot: str) -> None:
    """With 16-bit values, a lane has half of the word of each of two rows."""
    depth, is_halved = op["depth"], extra.encoding.bits == 8
    row, ascends = out.names.fresh("row"), out.names.fresh("ascends")
    lane = f"tid % {WARPGROUP} / 16 * 16 + tid % 8" if is_halved else f"tid % {WARPGROUP}"
    out.line(f"const int {row} = {total([lane, str(first)])};")
    out.line(f"bool {ascends} = true;")
    words = extra.read(row, depth // 8)
    below = extra.read(f"{row} + 8", depth // 8) if is_halved else None

    def legal(i: int) -> str:
        at, byte = total(["step / 32", str(i)]), total(["step / 8", str(4 * i), "tid / 8 % 2 * 2" if below else "0"])
        word = f"__byte_perm({words}[{at}], {below}[{at}], tid & 8 ? 0x7632 : 0x5410)" if below else f"{words}[{at}]"
        return extra.legal(word, row, byte, ascends)

    with out.braces(out.unrolled(depth, METADATA_DEPTH, "step")):
        _store(out, total([slot, str(extra_columns(extra.encoding, first, depth)), "step / 32"]), [legal(0), legal(1)])
    checks.test(out, op, ascends)


def _address(out: Emitter, tile: Value, side: int, row: str, column: str) -> str:
    return shared_address(out, tile, (column, row) if side else (row, column))


def take_signs(out: Emitter, op: Op) -> None:
    values, side = op.operands[0], int(op["encodings"][0] is None)
    words = 64 // values.dtype.bits  # in a block
    count = values.type.static_shape[1 - side] // words
    for extra, first in _blocks_of_rows(out, [Extra(out, op, side)]):
        row = total([f"tid % {WARPGROUP}", str(first)])
        scales = extra.read(row, count)
        signs = " | ".join(f"{scales}[{i}]" for i in range(divide_up(count, 4)))
        with out.braces(f"if (({signs}) & 0x80808080)"):
            with out.braces(f"ROLLED for (int j = 0; j < {count}; ++j)"):
                block = _address(out, values, side, row, times("j", words))
                out.line(f"if ({extra.word(row, 'j', 1)} & 0x80) *(uint64*)({block}) ^= 0x8888888888888888;")
            out.line("fence_async_proxy();")


def stage_widened(out: Emitter, op: Op) -> None:
    assert out.role
    (codes,), ring, channel = op.operands, out.rings[op["ring"]], channels_of(out.grid)[op["ring"]]
    slot, side, threads = Value(channel.tiles[0]), 1 - op["axis"], out.role.threads
    out.variables[slot] = out.names.fresh("widened_slot")
    signals.acquire(out, op)
    out.line(f"const int {out.variables[slot]} = {ring}.tile({ring}.newest.slot);")
    in_row, pieces = slot.type.static_shape[op["axis"]] // 16, slot.type.nbytes // 16
    with out.braces(out.unrolled(pieces, threads)):
        out.line(f"const int row = (i + tid) / {in_row}, piece = (i + tid) % {in_row};")
        source = _address(out, codes, side, "row", times("piece", 64 // codes.dtype.bits))
        with out.braces(f"if (i + tid < {pieces})") if pieces % threads else nullcontext():
            out.line(f"const uint2 fields = *(const uint2*)({source});")
            words = ", ".join(f"e2m1_to_e4m3(fields.{half}{shift})" for half in "xy" for shift in ("", " >> 16"))
            out.line(f"*(uint4*)({_address(out, slot, side, 'row', 'piece * 16')}) = {{{words}}};")
    signals.arrive_once_a_warp(out, channel, f"{ring}.full_barrier()")
