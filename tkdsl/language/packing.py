"""`tk.unpack`: integer words seen as a stream of narrower fields."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Block, Op, Shape, Value
from tkdsl.ir.dtypes import DType, Kind, int8, uint8
from tkdsl.ir.ops import replaced, window_axes
from tkdsl.ir.ops.packed import extract_fields
from tkdsl.ir.sizes import divisor
from tkdsl.language.indexing.selections import Run, Selection
from tkdsl.language.packed_dtypes import PACKED_DTYPES, PackedDType, find_packed
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Packed, Stored, axis_number, dtype_named, indexable, is_constant, what


@dataclass(frozen=True, eq=False)
class Fields(Stored):
    """The integer codes along one axis of `base`."""

    base: Array | Stored
    bits: int
    signed: bool
    axis: int

    @property
    def dtype(self) -> DType:
        return int8 if self.signed else uint8

    @property
    def shape(self) -> Shape:
        return replaced(self.base.shape, self.axis, self.base.shape[self.axis] * self.base.dtype.bits // self.bits)

    @property
    def is_endless(self) -> bool:
        return isinstance(self.base, Stored) and self.base.is_endless

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        pick, length = selection.picks[self.axis], self.base.shape[self.axis]
        if isinstance(self.base, Stored) and (memory := self.base.memory) and selection.is_window:
            row = Run(0, len(selection.shape))  # to see where the packed axis lies in memory
            rows = Selection((*selection.shape, length), replaced(selection.picks, self.axis, row))
            found = self.base.in_memory(rows)
            axis = found.picks.index(row) if found.is_window and row in found.picks else None
            if axis is not None and length == Array(memory).shape[axis]:
                fields = replace(selection, picks=replaced(found.picks, axis, pick))
                return fields.read(memory, padded, dtype=self.dtype, bits=self.bits, packed_axis=axis)

        def word_at(position: Value) -> Value:
            return self.base.fetch(replace(selection, picks=replaced(selection.picks, self.axis, position)), padded)

        return extract_fields(current(), word_at, selection.positions(pick), self.bits, self.base.dtype, self.dtype)


def _loaded_as_fields(fields: Fields) -> Array | None:
    """If the words come straight from a load, as in `w[e]`, emit a packed load of the fields beside it."""
    if not isinstance(fields.base, Array):
        return None
    scope, value = current(), fields.base.value
    arrange = value.made_by("arrange")
    source, axes = (arrange.operands[0], arrange["axes"]) if arrange else (value, tuple(range(value.rank)))
    load: Op | None = source.made_by("load")
    if not load or "bits" in load.attributes or axes[fields.axis] is None or not (block := scope.block_of(load)):
        return None
    axis = window_axes(load)[axes[fields.axis]]
    start, length = (load[part][axis] * value.dtype.bits for part in ("origin", "extent"))
    if divisor(start) % fields.bits:
        return None
    origin = replaced(load["origin"], axis, start // fields.bits)
    extent = replaced(load["extent"], axis, length // fields.bits)
    options = {"padded": True} if load.attributes.get("padded") else {}
    with scope.inside(Block()) as beside:
        codes = scope.load(
            load.operands[0], origin, extent, fields.dtype, bits=fields.bits, packed_axis=axis, **options
        )
    after = block.ops.index(load) + 1
    block.ops[after:after] = beside.ops
    return Array(scope.arrange(codes, axes, fields.shape))


def field_dtype(dtype: Any, words: DType) -> PackedDType:
    if is_constant(dtype):
        if packed := find_packed(dtype):
            return packed
        if (whole := dtype_named(dtype)) and whole in (int8, uint8) and words.kind is Kind.INTEGER:
            return PackedDType(whole.name, whole.bits, whole.signed)
    hint = f"use one of {', '.join(f'tk.{dtype}' for dtype in (*PACKED_DTYPES, int8, uint8))}"
    raise CompileError(f"{dtype if is_constant(dtype) else what(dtype)} is not a packed dtype", hint=hint)


@builtin
def unpack(bytes: Any, dtype: Any, axis: Any = -1) -> Packed:
    """View one axis of an integer array as narrower numbers, low bits first. Index it, then use `astype`."""
    base = indexable(bytes)
    packed = field_dtype(dtype, base.dtype)
    if base.dtype.kind is not Kind.INTEGER or not base.shape:
        hint = "give it an axis, with `w[None]`"
        if base.shape:
            hint = f"view its bits as integers, with `w.view(np.uint{base.dtype.bits})` before the call"
        message = f"`unpack` needs a uint8 array, or one of any other integers, with an axis, not {what(base)}"
        raise CompileError(message, hint=hint)
    fields = Fields(base, packed.bits, packed.signed, axis_number(axis, len(base.shape)))
    if packed.bits == base.dtype.bits and fields.dtype is base.dtype:
        return Packed(base, packed)
    return Packed(_loaded_as_fields(fields) or fields, packed)
