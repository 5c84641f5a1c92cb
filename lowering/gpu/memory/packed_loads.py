"""Sub-byte loads: splits each into a load of words, which TMA can serve, and an `unpack` in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Block, Function, Op, Tensor, Value, use_counts
from tkdsl.ir.dtypes import DType, bfloat16, float16
from tkdsl.ir.layouts import Digit
from tkdsl.ir.ops import replaced, source_shape, window_axes
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.ops.packed import extract_fields
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most, ceil_divide, divisor, minimum

WORD_BITS = 32
# For each field that becomes a 16-bit float: its share of a load, of a byte permutation or a shift, and of a mask.
PAIRED_UNPACKING_INSTRUCTIONS, WHOLE_WORD_INSTRUCTIONS = 1.2, 0.7
PERMUTING_INSTRUCTIONS = 1.25  # for each element of the other operand, which whole words need in another order


def split_packed_loads(function: Function) -> Function:
    return _PackedLoadSplitter().run(function)


def unpacks_in_pairs(bits: int, dtype: DType) -> bool:
    """Whether two neighbouring fields can become this dtype together, in the halves of one register."""
    return bits in (1, 2, 4) and dtype in (float16, bfloat16)


def gains_from_whole_words(bits: int, rows: int, columns: int) -> bool:
    """Whether an A of this many rows saves more than permuting a B of this many columns costs."""
    saved = rows * (PAIRED_UNPACKING_INSTRUCTIONS - WHOLE_WORD_INSTRUCTIONS)
    return bits in (2, 4) and saved > columns * PERMUTING_INSTRUCTIONS


def holds_whole_words(unpack: Op) -> bool:
    """Whether its layout is that of an MMA's fragment, permuted by `from_whole_words`."""
    layout, along, fields = layout_of(unpack.result), unpack["axis"], WORD_BITS // unpack["bits"]
    rows = layout.registers[1].axis if layout.registers[1:] else None
    pairs = Digit(along, 2, fields // 2), Digit(rows, 2, 8), Digit(along, fields // 2, 1)
    return layout.registers[:3] == pairs and layout.lanes_and_warps()[0] == [Digit(along, 4, fields), Digit(rows, 8, 1)]


def unpack_in_pairs(consumer: Block) -> None:
    """Merges a conversion to 16-bit floats into its `unpack`, if each thread holds pairs or whole words."""
    uses = use_counts(consumer)
    for block in consumer.blocks():
        for cast in [op for op in block.ops if op.name == "cast"]:
            fields = cast.operands[0]
            unpack = fields.made_by("unpack")
            if not (unpack and unpack in block.ops and uses[fields] == 1 and not fields.dtype.is_float):
                continue
            has_pairs = layout_of(fields).run(unpack["axis"]) % 2 == 0 or holds_whole_words(unpack)
            if unpacks_in_pairs(unpack["bits"], cast.result.dtype) and has_pairs:
                cast.name, cast.operands = "unpack", unpack.operands
                cast.attributes = unpack.attributes | {"signed": fields.dtype.signed}
                block.ops.remove(cast)
                block.ops[block.ops.index(unpack)] = cast


class _PackedLoadSplitter(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "load" or "bits" not in op.attributes:
            return self.copy(op)
        bits, packed_axis, shape = op["bits"], op["packed_axis"], op.result.type.static_shape
        origin, extent, memory = self.mapped(op["origin"]), self.mapped(op["extent"]), self[op.operands[0]]
        start, count, fields = origin[packed_axis], extent[packed_axis], self.mapped(source_shape(op)[packed_axis])
        size, along = memory.dtype.bits, sum(axis < packed_axis for axis in window_axes(op))
        if count is None or divisor(start) * bits % size or shape[along] * bits % max(WORD_BITS, size):
            unpacked = self._by_gather(op, memory, origin, fields)
            unmasked = [(axis, extent[window_axes(op)[axis]]) for axis in op["zeroed"]]
        else:
            words = shape[along] * bits // size
            window = {
                "origin": replaced(origin, packed_axis, start * bits // size),
                "extent": replaced(extent, packed_axis, minimum(ceil_divide(count * bits, size), words)),
            }
            type = Tensor(memory.dtype, replaced(shape, along, words))
            packed = self.value("load", [memory], type, **window, zeroed=op["zeroed"])
            unpacked = self.value("unpack", [packed], op.result.type, bits=bits, phase=0, axis=along)
            # The last word may hold fields past the window's end, or a part of one past the array's.
            ends_in_a_word = (divisor(count) * bits % size and along in op["zeroed"]) or (
                size % bits and not at_most(count, fields - start)
            )
            unmasked = [(along, minimum(count, fields - start))] if ends_in_a_word else []
        for axis, length in unmasked:
            unpacked = self.value("mask", [unpacked], unpacked.type, axis=axis, extent=length, fill=0)
        return [unpacked]

    def _by_gather(self, op: Op, memory: Value, origin: Sequence[Size], fields: Size) -> Value:
        bits, shape, axes = op["bits"], op.result.shape, window_axes(op)

        def position(axis: int) -> Value:
            if axis not in axes:
                return self.index(origin[axis])
            steps = self.iota(origin[axis], shape[axes.index(axis)])
            return self.arrange(steps, [0 if other == axis else None for other in axes], shape)

        positions = [position(axis) for axis in range(memory.rank)]

        def word_at(word: Value) -> Value:
            return gather(self, memory, replaced(positions, op["packed_axis"], word), shape, padded=True)

        field = positions[op["packed_axis"]]
        codes = extract_fields(self, word_at, field, bits, memory.dtype, op.result.dtype)
        if memory.dtype.bits % bits == 0:
            return codes
        from_start = self.elementwise("le", self.index(0), field)
        is_whole = self.elementwise("and", from_start, self.elementwise("lt", field, self.index(fields)))
        return self.elementwise("where", is_whole, codes, self.const(0, codes.dtype))
