"""Permutes the axes of matmuls with narrow operands, so that each thread's fragment is what it can most easily get.

A sum may take its terms in any order, so both operands may be permuted alike along the summed axis. And any thread may
compute any row of the result, so the rows of A may be permuted if the accumulator's layout follows.

A permutation moves the bits of a position. Its `Strides` give, for each bit afterwards, the stride that it had before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.core import Block, Op, Shared, Value
from tkdsl.ir.layouts import Digit, Layout
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.scheduled import channels_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.packed_loads import WORD_BITS, gains_from_whole_words, unpacks_in_pairs
from tkdsl.lowering.gpu.mma.partition import MmaPartition, plan_of, required_inner_axis, tensor_core_dots
from tkdsl.lowering.gpu.scheduler.mma_orientation import Orientations
from tkdsl.lowering.gpu.warp_specialization.operand_transforms import transformable_operands
from tkdsl.lowering.passes.dce import rewrite_in_place

Strides = tuple[int, ...]

# Of each 16 columns, a thread of an accumulator holds 2q, 2q + 1, 2q + 8 and 2q + 9, but an 8-bit fragment wants 4q to
# 4q + 3. FlashAttention-3 permutes them likewise. That is free for a B that has to be transposed anyway.
FROM_ACCUMULATOR: Strides = (1, 8, 2, 4)
# For an A whose rows are contiguous, by the size of its elements. A thread's two rows become neighbours, so it reads
# them at once, and for 32-bit elements the lanes of one wavefront also spread over all the banks.
_ROW_STRIDES: dict[int, Strides] = {1: (2, 4, 8, 1), 4: (2, 16, 4, 1, 8)}


def from_whole_words(bits: int) -> Strides:
    """Gives each thread whole words of fields, paired half a word apart so that one mask takes both, as in Marlin."""
    fields = WORD_BITS // bits
    return fields // 2, fields, 2 * fields, *(1 << i for i in range(fields.bit_length() - 2))


def may_permute(dot: Op, plan: MmaPartition) -> bool:
    return plan.split in ("rows", "whole") and dot.attributes.keys().isdisjoint(("ordered", "encodings"))


def may_permute_rows(dot: Op, orientations: Orientations, is_a_transposed: Callable[[Op], bool]) -> bool:
    """Only if no other matmul needs the accumulator's usual layout."""
    size = dot.operands[0].dtype.itemsize
    agree = all(is_a_transposed(x) and x.operands[0].dtype.itemsize == size for x in orientations.family(dot))
    return agree and not orientations.takers(dot.result)


def permute_operands(consumer: Block, grid: Op) -> None:
    dots = tensor_core_dots(consumer)
    summed = {dot: from_whole_words(bits) for dot in dots if (bits := _packed_bits(dot, grid))}
    if transposing := [dot for dot in dots if _is_transposed(dot, 0, grid) or _is_transposed(dot, 1, grid)]:
        orientations = Orientations(grid, dots)
        for dot in transposing:
            plan, itemsize = plan_of(dot), dot.operands[0].dtype.itemsize
            is_from_matmul = itemsize == 1 and orientations.holder(dot.operands[plan.swapped])
            if is_from_matmul and may_permute(dot, plan) and _is_transposed(dot, 1 - plan.swapped, grid):
                summed[dot] = FROM_ACCUMULATOR
            elif may_permute_rows(dot, orientations, lambda x: _is_transposed(x, plan_of(x).swapped, grid)):
                dot.attributes["row_strides"] = _ROW_STRIDES[itemsize]
    if summed:
        rewrite_in_place(consumer, _Permuter(summed))


def _received_tile(value: Value, grid: Op) -> Shared | None:
    receive = value.made_by("receive")
    return channels_of(grid)[receive["channel"]].tile_of(receive["part"]) if receive else None


def _is_transposed(dot: Op, side: int, grid: Op) -> bool:
    """Whether this operand is received with another innermost axis than the tensor cores need."""
    view, summed = Arranged.of(dot.operands[side]), required_inner_axis(dot, plan_of(dot), side)
    tile = None if summed is None or view.broadcasts or dot.extras else _received_tile(view.source, grid)
    return tile is not None and summed is not None and tile.layout.inner != view.axes[summed]


def _packed_bits(dot: Op, grid: Op) -> int | None:
    """The width of the fields that A is computed from, if threads can take whole words of them, and should."""
    plan = plan_of(dot)
    a, b = (Arranged.of(dot.operands[side]) for side in (plan.swapped, 1 - plan.swapped))
    along = a.axes[1 - plan.swapped]
    values = backward_slice([a.source], through=lambda op: OPS[op.name].elementwise, inputs=operands_of)
    tiles = (x for x in values if x.rank and not Arranged.of(x).broadcasts and not x.made_by("gather"))
    sources = [x for x in tiles if not (x.producer and OPS[x.producer.name].elementwise)]
    if len(sources) != 1 or not (unpack := sources[0].made_by("unpack")) or not may_permute(dot, plan):
        return None
    words, other = _received_tile(unpack.operands[0], grid), _received_tile(b.source, grid)
    if not (words and other and words.layout.swizzle and words.layout.inner == along == unpack["axis"]):
        return None
    users = (op for x in values if (op := x.producer) and unpack.result in op.operands)
    are_pairs = all(op.name == "cast" and unpacks_in_pairs(unpack["bits"], op.result.dtype) for op in users)
    rows, columns = (dot.result.type.static_shape[side] for side in (plan.swapped, 1 - plan.swapped))
    pays = are_pairs and dot.operands[0].dtype.itemsize == 2 and gains_from_whole_words(unpack["bits"], rows, columns)
    can_follow = other.layout.inner == b.axes[plan.swapped] and dot in transformable_operands(grid).values()
    return unpack["bits"] if pays and can_follow and not unpack.result.dtype.is_float else None


class _Permuter(Rewriter):
    def __init__(self, chosen: Mapping[Op, Strides]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not (strides := self.chosen.get(op)):
            return self.copy(op)
        a, b, *addend = (self[value] for value in op.operands)
        return self.copy(op, [self._permuted(a, 1, strides), self._permuted(b, 0, strides), *addend])

    def _permuted(self, tile: Value, axis: int, strides: Strides) -> Value:
        """It goes beneath views, and beneath a cast to 8 bits, so that the conversion also packs the new neighbours."""
        view = Arranged.of(tile)
        if view.source is not tile and not view.broadcasts and (along := view.axes[axis]) is not None:
            return self.arrange(self._permuted(view.source, along, strides), view.axes, tile.shape)
        if tile.dtype.itemsize == 1 and (cast := tile.made_by("cast")):
            return self.cast(self._permuted(cast.operands[0], axis, strides), tile.dtype)
        return self.value("permute", [tile], tile.type, axis=axis, strides=strides)


def digits_before(digits: Iterable[Digit], axis: int, strides: Strides) -> list[Digit]:
    """Where the elements that these digits of a permuted tile count lay in its operand."""
    found, before = [], {1 << bit: stride for bit, stride in enumerate(strides)}
    for digit in digits:
        size, stride = digit.size, digit.stride
        while digit.axis == axis and stride in before and size % 2 == 0:
            found.append(Digit(axis, 2, before[stride]))
            size, stride = size // 2, stride * 2
        found.append(Digit(digit.axis, size, stride))
    return found


def layout_before(layout: Layout, axis: int, strides: Strides) -> Layout:
    """The layout of an operand whose `permute` has this layout without moving anything."""
    return Layout.of(digits_before(layout.registers, axis, strides), digits_before(layout.threads, axis, strides))
