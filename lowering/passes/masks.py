"""Mask absorption: moves each padding mask up to its loads, which can fill with zeros at no cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.ops import window_axes
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size

_KEEPS_ZERO = ("cast", "neg", "abs", "sqrt", "tanh", "sin", "erf", "expm1", "log1p", "floor", "ceil", "round")


def absorb_masks(function: Function, skips_padding: bool = False) -> Function:
    """A target that `skips_padding` ends its loops at a mask, so it keeps the masks that an `exp` could absorb."""
    return _MaskAbsorber(skips_padding, {} if skips_padding else _masked_both_ways(function)).run(function)


def _masked_both_ways(function: Function) -> dict[Op, dict[Op, int]]:
    """Finds the casts that are zeroed along several axes, as when two matmuls sum them along one each.

    Each comes with its masks and their axes. One copy with all the masks takes fewer registers than a copy for each.
    """
    found = defaultdict[Op, dict[Op, int]](dict)
    for block in function.body.blocks():
        for mask in (op for op in block.ops if op.name == "mask" and op["fill"] == 0):
            value, axis = mask.operands[0], mask["axis"]
            while (view := value.made_by("arrange")) and view["axes"][axis] is not None:
                value, axis = view.operands[0], view["axes"][axis]
            if (cast := value.made_by("cast")) and cast in block.ops:
                found[cast][mask] = axis
    return {cast: masks for cast, masks in found.items() if len(set(masks.values())) > 1}


class _MaskAbsorber(Rewriter):
    def __init__(self, skips_padding: bool, shared: dict[Op, dict[Op, int]]) -> None:
        super().__init__()
        self.shared = shared
        self.absorbing = () if skips_padding else ("exp", "exp2")
        self.made: dict[tuple[Value, int, Size, float], Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.shared:
            value = self[op.operands[0]]
            for axis, extent in dict.fromkeys((axis, mask["extent"]) for mask, axis in self.shared[op].items()):
                value = self._mask(value, axis, self.mapped(extent), 0)
            return self.copy(op, [value])
        if op.name != "mask":
            return self.copy(op)
        if any(op in masks for masks in self.shared.values()):
            return [self[op.operands[0]]]
        return [self._mask(self[op.operands[0]], op["axis"], self.mapped(op["extent"]), op["fill"])]

    def _mask(self, value: Value, axis: int, extent: Size, fill: float) -> Value:
        if fill == 0 and (loads := _zeroing_loads(value, axis, extent)) is not None:
            for load, along in loads:
                load.attributes["zeroed"] = tuple(sorted({*load["zeroed"], along}))
            return value
        op = value.producer
        if op and op.name == "arrange" and op["axes"][axis] is not None:
            return self.arrange(self._mask(op.operands[0], op["axes"][axis], extent, fill), op["axes"], value.shape)
        if op and op.name == "cast" and fill == 0 and op in self.block.ops:
            return self.cast(self._mask(op.operands[0], axis, extent, fill), value.dtype)
        if op and op.name in self.absorbing and fill == 0 and self._vanishes(op.operands[0], axis, extent):
            return value
        masked = self.value("mask", [value], value.type, axis=axis, extent=extent, fill=fill)
        self.made[value, axis, extent, fill] = masked
        return masked

    def _vanishes(self, exponent: Value, axis: int, extent: Size) -> bool:
        """Masks `x - anchor` with minus infinity by reusing the masked `x` that the anchor was computed from.

        Any other anchor may be minus infinity where `x` is not, and the padding would then turn an infinite sum to NaN.
        """
        difference = exponent.made_by("sub")
        anchor = difference.operands[1].made_by("arrange") if difference else None
        if not (difference and anchor and anchor["axes"][axis] is None and difference in self.block.ops):
            return False
        mask = difference.operands[0].made_by("mask")
        if mask and (mask["axis"], mask["extent"], mask["fill"]) == (axis, extent, -math.inf):
            return _comes_from(anchor.result, mask.result)
        masked = self.made.get((difference.operands[0], axis, extent, -math.inf))
        if not (masked and _comes_from(anchor.result, masked)):
            return False
        difference.operands[0] = masked
        return True


def _comes_from(value: Value, source: Value, depth: int = 8) -> bool:
    operands = value.producer.operands if value.producer and depth else ()
    return value is source or any(_comes_from(operand, source, depth - 1) for operand in operands)


def _zeroing_loads(value: Value, axis: int, extent: Size, depth: int = 8) -> list[tuple[Op, int]] | None:
    """Returns the loads, each with an axis, whose zero fill would make the padding of `value` zero."""
    op = value.producer
    if constant_of(value) == 0:
        return []
    if op is None or not value.rank or depth == 0:
        return None
    if op.name == "load":
        return [(op, axis)] if op["extent"][window_axes(op)[axis]] == extent else None
    if op.name == "arrange":
        inner = op["axes"][axis]
        return None if inner is None else _zeroing_loads(op.operands[0], inner, extent, depth)
    operands = op.operands
    if op.name == "mul":  # Only a finite constant factor keeps the padding zero.
        operands = [x for x in operands if (k := constant_of(x)) is None or k * 0 != 0]
    elif op.name not in (*_KEEPS_ZERO, "add", "sub", "maximum", "minimum"):
        return None
    parts = [_zeroing_loads(operand, axis, extent, depth - 1) for operand in operands]
    return None if not parts or None in parts else [load for part in parts for load in part or ()]
