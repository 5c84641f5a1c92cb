"""Prints the unpacking of sub-byte fields from words in shared memory, into integers or 16-bit floats."""

from __future__ import annotations

import math

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, times, total
from tkdsl.backends.cuda.codegen.memory.loads_stores import held_coordinates, shared_address
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, grouped, literal
from tkdsl.ir.core import Op, Shared
from tkdsl.ir.dtypes import bool_, float16
from tkdsl.ir.layouts import VECTOR_BYTES, Digit, Layout
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.memory.packed_loads import WORD_BITS, holds_whole_words


def unpack(out: Emitter, op: Op) -> None:
    """Shared memory broadcasts a word to all the threads that need it."""
    layout, bits, along, dtype = layout_of(op.result), op["bits"], op["axis"], op.result.dtype
    if dtype.is_float and holds_whole_words(op):
        _unpack_whole_words(out, op)
        return
    run = 2 if dtype.is_float else math.gcd(layout.run(along), 1 << (WORD_BITS // bits).bit_length() - 1)
    variable = out.declare(op.result)
    with out.repeated(register_count(op.result), run) as i:
        # The register's whole words are added separately, so that few positions differ between threads.
        ahead = times(str(coordinate(i, layout.registers, along)), bits)
        bit, word = out.names.fresh("bit"), out.names.fresh("word")
        out.line(f"const unsigned {bit} = {total([times(out.thread_offset(layout, along), bits), f'{ahead} % 32'])};")
        if WORD_BITS % bits:
            low, high = (_word_at(out, op, i, ahead, at) for at in (bit, f"({bit} + {run * bits - 1})"))
            out.call(f"const unsigned {word} = __funnelshift_r", [low, high, bit])
        else:
            whole = _word_of_vector(out, op, i, ahead) if _threads_share_words(op) else _word_at(out, op, i, ahead, bit)
            if dtype.is_float:
                out.call(f"field_pair<{_field_format(op)}>", [total([variable, i]), whole, f"{bit} % 32"])
                return
            out.line(f"const unsigned {word} = {whole} >> {bit} % 32;")
        with out.repeated(run, name="j") as j:
            out.line(f"{variable}[{i + j}] = field<{C_TYPES[dtype]}, {bits}>({word}, {j * bits});")


def _field_format(op: Op) -> str:
    return f"{op['bits']}, {literal(op['signed'], bool_)}, {literal(op.result.dtype is float16, bool_)}"


def _unpack_whole_words(out: Emitter, op: Op) -> None:
    """One `ldmatrix` gives a thread two words from each of its two rows."""
    (tile,), layout, along, fields = op.operands, layout_of(op.result), op["axis"], WORD_BITS // op["bits"]
    per_element, variable = tile.dtype.bits // op["bits"], out.declare(op.result)
    lanes = Digit(layout.registers[1].axis, 16, 1), Digit(along, 2, VECTOR_BYTES // tile.dtype.itemsize)
    own = [out.thread_offset(Layout.of([], [*lanes, *layout.lanes_and_warps()[1]]), i) for i in range(tile.rank)]
    with out.repeated(register_count(op.result), 4 * fields) as i:
        words, place = out.names.fresh("words"), [coordinate(i, layout.registers, axis) for axis in range(tile.rank)]
        out.line(f"unsigned {words}[4];")
        start = replaced(list(map(str, place)), along, f"{grouped(str(place[along]))} / {per_element}")
        out.call("ldmatrix", [words, shared_address(out, tile, own, start)])
        with out.repeated(4 * fields, 2, "j") as j:
            word, shift = j.digit(2, 2) + j.digit(2 * fields, 2) * 2, j.digit(4, fields // 2) * op["bits"]
            out.call(f"distant_pair<{_field_format(op)}>", [total([variable, i + j]), f"{words}[{word}]", str(shift)])


def _word_at(out: Emitter, op: Op, i: Number, ahead: str, position: str) -> str:
    itemsize, number = op.operands[0].dtype.itemsize, f"int({ahead} / 32 + {position} / 32)"
    place = [out.coordinate(layout_of(op.result), axis, i) for axis in range(op.result.rank)]
    element = f"{number} / 2" if itemsize == 8 else times(number, 4 // itemsize)
    address = shared_address(out, op.operands[0], replaced(place, op["axis"], element))
    return f"*(const unsigned*)({address}{f' + {number} % 2 * 4' if itemsize == 8 else ''})"


def _threads_share_words(op: Op) -> bool:
    """Whether the threads along a row differ only in their fields of each word, and the row is whole vectors."""
    tile, along = op.operands[0].type, op["axis"]
    assert isinstance(tile, Shared)
    spans = (digit.size * digit.stride for digit in layout_of(op.result).threads if digit.axis == along)
    is_whole = tile.layout.inner == along and tile.static_shape[along] * tile.dtype.itemsize % VECTOR_BYTES == 0
    return is_whole and all(WORD_BITS % (span * op["bits"]) == 0 for span in spans)


def _word_of_vector(out: Emitter, op: Op, i: Number, ahead: str) -> str:
    """The C compiler merges the reads of one vector."""
    tile, along, words = op.operands[0], op["axis"], out.names.fresh("words")
    assert isinstance(tile.type, Shared)
    parts = [list(replaced(part, along, "0")) for part in held_coordinates(out, tile.type, layout_of(op.result), i)]
    parts[-1][along] = f"{ahead} / {8 * VECTOR_BYTES} * {VECTOR_BYTES // tile.dtype.itemsize}"
    out.line(f"unsigned {words}[4];")
    out.line(f"read<4>({words}, {shared_address(out, tile, *parts)});")
    return f"{words}[{ahead} / 32 % 4]"
