"""`tk.unpack`: bytes seen as a stream of narrower fields."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Block, Op, Shape, Value
from tkdsl.ir.dtypes import DType, int8, int32, uint8
from tkdsl.ir.ops import window_axes
from tkdsl.ir.sizes import divisor
from tkdsl.language.packed_dtypes import PACKED_DTYPES, PackedDType, find_packed, with_constant
from tkdsl.language.scope import builtin, current
from tkdsl.language.selections import Run, Selection
from tkdsl.language.values import Array, Packed, Stored, indexable, is_constant, what


@dataclass(frozen=True, eq=False)
class Fields(Stored):
    """The integer codes in the last axis of `base`."""

    base: Array | Stored
    bits: int
    signed: bool

    @property
    def dtype(self) -> DType:
        return int8 if self.signed else uint8

    @property
    def shape(self) -> Shape:
        return *self.base.shape[:-1], self.base.shape[-1] * 8 // self.bits

    @property
    def is_endless(self) -> bool:
        return isinstance(self.base, Stored) and self.base.is_endless

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        if isinstance(self.base, Stored) and (memory := self.base.memory) and selection.is_window:
            row = Run(0, len(selection.shape))  # to see where the view's last axis lies in memory
            rows = Selection((*selection.shape, self.base.shape[-1]), (*selection.picks[:-1], row))
            found = self.base.in_memory(rows)
            if found.is_window and found.picks[-1] == row and self.base.shape[-1] == Array(memory).shape[-1]:
                fields = replace(selection, picks=(*found.picks[:-1], selection.picks[-1]))
                return fields.read(memory, padded, dtype=self.dtype, bits=self.bits)
        return self._shifted_out(selection, padded)

    def _shifted_out(self, selection: Selection, padded: bool) -> Value:
        """Each field from the one or two bytes that hold it."""
        scope, first_bit = current(), with_constant("mul", selection.positions(selection.picks[-1]), self.bits)

        def byte_holding(bit: Value) -> Value:
            picks = (*selection.picks[:-1], with_constant("floordiv", bit, 8))
            return scope.cast(self.base.fetch(replace(selection, picks=picks), padded), int32)

        word = byte_holding(first_bit)
        if 8 % self.bits:
            upper = byte_holding(with_constant("add", first_bit, self.bits - 1))
            word = scope.elementwise("or", word, with_constant("shl", upper, 8))
        low = scope.elementwise("shr", word, scope.cast(with_constant("and", first_bit, 7), int32))
        if self.signed:
            return scope.cast(with_constant("shr", with_constant("shl", low, 32 - self.bits), 32 - self.bits), int8)
        return scope.cast(with_constant("and", low, (1 << self.bits) - 1), uint8)


def _loaded_as_fields(fields: Fields) -> Array | None:
    """For bytes that come straight from memory, as `w[e]` does: a load of the fields, beside that of the bytes."""
    if not isinstance(fields.base, Array):
        return None
    scope, value = current(), fields.base.value
    arrange = value.made_by("arrange")
    source, axes = (arrange.operands[0], arrange["axes"]) if arrange else (value, tuple(range(value.rank)))
    load: Op | None = source.made_by("load")
    if not load or "bits" in load.attributes or axes[-1] is None or not (block := scope.block_of(load)):
        return None
    (*origin, start), (*extent, length) = load["origin"], load["extent"]
    if window_axes(load)[axes[-1]] != len(origin) or divisor(start * 8) % fields.bits:
        return None
    options = {"padded": True} if load.attributes.get("padded") else {}
    with scope.inside(Block()) as beside:
        start, length = (count * 8 // fields.bits for count in (start, length))
        codes = scope.load(
            load.operands[0], [*origin, start], [*extent, length], fields.dtype, bits=fields.bits, **options
        )
    after = block.ops.index(load) + 1
    block.ops[after:after] = beside.ops
    return Array(scope.arrange(codes, axes, fields.shape))


@builtin
def unpack(bytes: Any, dtype: Any) -> Packed:
    """View the last axis of a uint8 array as narrower numbers, low bits first. Index it, then use `astype`."""
    packed: PackedDType | None = find_packed(dtype) if is_constant(dtype) else None
    if packed is None:
        hint = f"use one of {', '.join(f'tk.{dtype}' for dtype in PACKED_DTYPES)}; for whole bytes, use `tk.bitcast`"
        raise CompileError(f"{dtype if is_constant(dtype) else what(dtype)} is not a packed dtype", hint=hint)
    base = indexable(bytes)
    if base.dtype is not uint8 or not base.shape:
        hint = "view the array as uint8 before the call (`w.view(np.uint8)`), or convert with `astype(tk.uint8)`"
        raise CompileError(f"`unpack` needs a uint8 array with an axis, not {what(base)}", hint=hint)
    if packed.bits == 8:
        return Packed(base, packed)
    fields = Fields(base, packed.bits, packed.signed)
    return Packed(_loaded_as_fields(fields) or fields, packed)
