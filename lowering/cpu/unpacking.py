"""Turns each packed load into a load of bytes, and an `unpack` that its readers compute in their own loops."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Op, Tensor, Value
from tkdsl.ir.dtypes import uint8
from tkdsl.ir.ops import source_shape
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, bounds, ceil_divide, divisor, minimum, symbols

FURTHEST_FIELD = 1 << 58  # beyond any array, and still safe to count in bits


def bytes_for(fields: Size, bits: int, phase: Size) -> Size:
    """`phase` is the bit of the first byte at which the first field starts."""
    return ceil_divide(phase + fields * bits, 8)


class Unpacker(Rewriter):
    """For the tile stage. `unpack` {bits, phase} gives the fields along the last axis of its operand."""

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self.assumptions = assumptions

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "load" or "bits" not in op.attributes:
            return self.copy(op)
        memory, bits, dtype = self[op.operands[0]], op["bits"], op.result.dtype
        (*origin, start), (*extent, count) = self.mapped(op["origin"]), self.mapped(op["extent"])
        *outer, capacity = shape = op.result.shape if count is not None else (*op.result.shape, 1)
        last, start, length = len(outer), self._tamed(start), 1 if count is None else count
        phase = start * bits % 8
        packed = self.value(
            "load",
            [memory],
            Tensor(uint8, (*outer, bytes_for(capacity, bits, phase if isinstance(phase, int) else 7))),
            origin=(*origin, start * bits // 8),
            extent=(*extent, bytes_for(length, bits, phase)),
            zeroed=tuple(axis for axis in op["zeroed"] if axis != last),
        )
        fields = self.value("unpack", [packed], Tensor(dtype, shape), bits=bits, phase=phase)
        spare_bits = memory.shape[-1] * 8 % bits
        has_spare = self.assumptions.peek(spare_bits) is None or not self.assumptions.is_at_most(spare_bits, 0)
        if has_spare or last in op["zeroed"]:
            whole = minimum(length, self.mapped(source_shape(op)[-1]) - start) if has_spare else length
            fields = self.value("mask", [fields], fields.type, axis=last, extent=whole, fill=0)
        return [fields if count is not None else self.arrange(fields, range(last))]

    def _tamed(self, start: Size) -> Size:
        if all(-FURTHEST_FIELD < end < FURTHEST_FIELD for s in symbols(start) for end in bounds(s.size)):
            return start
        capped = self.elementwise("minimum", self.index(start), self.index(FURTHEST_FIELD))
        tame = self.elementwise("maximum", capped, self.index(-FURTHEST_FIELD))
        tame.divisor = divisor(start) & -divisor(start)
        return tame.size
