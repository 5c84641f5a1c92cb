"""The channels through which the consumers pass the operands that they compute to the issuer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tkdsl.ir.core import Op, Shared, TensorMemory, Value
from tkdsl.ir.layouts import SharedLayout
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, TENSOR_MEMORY, Channel
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, long_axes
from tkdsl.lowering.gpu.mma.partition import required_inner_axis
from tkdsl.lowering.gpu.tensor_memory.access_layouts import access_layout
from tkdsl.lowering.gpu.tensor_memory.accumulators import Use
from tkdsl.lowering.gpu.tensor_memory.placement import Allocation, Placement


@dataclass
class StagedOperand:
    channel: Channel
    tile: Value  # what is written to it
    options: dict[str, Any]  # of the `stage`
    uses: list[Use] = field(default_factory=list)


def new_name(stem: str, channels: Mapping[str, Channel]) -> str:
    return stem if stem not in channels else f"{stem}.{len(channels)}"


def axes_in(source: Value, operand: Value) -> tuple[int | None, ...]:
    return tuple(range(operand.rank)) if operand is source else Arranged.of(operand).axes


def open_operand_channels(
    placement: Placement, allocation: Allocation, warpgroups: int, channels: dict[str, Channel]
) -> dict[Value, list[StagedOperand]]:
    """Adds to `channels`. Returns the staged forms of each source."""
    found: dict[Value, list[StagedOperand]] = {}
    for source, uses in placement.operands.items():
        depth, stem = 1 + (source in placement.prepared_ahead), source.name or "operand"
        if split := allocation.operands.get(source):
            dot, side = uses[0]
            operand = dot.operands[side]
            slot = TensorMemory(operand.dtype, operand.shape, SharedLayout((side, 1 - side), 0))
            run = 2 if placement.holder(operand) else 4 // operand.dtype.itemsize
            layout = access_layout(slot, split, warpgroups, operand.shape[side] in placement.reduced_rows, run)
            name = new_name(stem, channels)
            channels[name] = Channel(name, (slot,), depth, CONSUMERS, ISSUER, TENSOR_MEMORY)
            found[source] = [StagedOperand(channels[name], operand, {"layout": layout}, uses)]
            continue
        forms: dict[int, StagedOperand] = {}
        for use in uses:
            inner = _inner_axis_for(source, use, placement, channels)
            if source.made_by("receive") and inner == _natural_inner_axis(source, placement, channels):
                continue
            if inner not in forms:
                tile = Shared(source.dtype, source.shape, _layout(source, inner))
                name = new_name(stem, channels)
                channels[name] = Channel(name, (tile,), depth, CONSUMERS, ISSUER)
                forms[inner] = StagedOperand(channels[name], source, {})
            forms[inner].uses.append(use)
        found[source] = list(forms.values())
    return found


def _layout(source: Value, inner: int) -> SharedLayout:
    return swizzled(source.type.static_shape, inner, source.dtype.itemsize, {})


def _inner_axis_for(source: Value, use: Use, placement: Placement, channels: Mapping[str, Channel]) -> int:
    """The summed axis, unless the tensor cores can read the tile in the order in which it is at hand."""
    summed = axes_in(source, use.op.operands[use.position])[1 - use.position]
    natural = _natural_inner_axis(source, placement, channels)
    assert summed is not None
    is_free = required_inner_axis(use.op, placement.plans[use.op], use.position) is None
    return natural if is_free and natural is not None and _layout(source, natural).swizzle else summed


def _natural_inner_axis(value: Value, placement: Placement, channels: Mapping[str, Channel]) -> int | None:
    """The axis along which a thread is likely to hold neighbours, as far as that is known before layout inference."""
    view, op, axis = Arranged.of(value), value.producer, None
    if op and op.name == "receive":
        return channels[op["channel"]].tile_of(op["part"]).layout.inner
    if accumulator := placement.accumulators.of.get(value):
        return accumulator.column_axis(value)
    if value.rank == 2 and (holder := placement.holder(value)):
        return 1 - placement.row_axis(value, holder)
    if op is None or view.broadcasts or len(long_axes(value)) < 2:
        return None
    if op.name == "arrange":
        along = _natural_inner_axis(view.source, placement, channels)
        axis = None if along is None else view.outer_axis(along)
    elif op.name in ("load", "gather"):
        axis = contiguous_axis(op)
    elif OPS[op.name].elementwise or op.name == "unpack":
        axis = _natural_inner_axis(_largest(op), placement, channels)
    return axis if axis in long_axes(value) else None


def _largest(op: Op) -> Value:
    return max(op.operands, key=lambda operand: len(long_axes(Arranged.of(operand).source)))
