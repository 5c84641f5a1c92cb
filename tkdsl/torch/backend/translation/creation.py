"""Tensors that follow from numbers or from positions."""

from __future__ import annotations

from typing import Any

import torch

from tkdsl.torch.backend.formulas import EAGER_REFUSES, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, shape_of, spell, value_of
from tkdsl.torch.backend.translation.casts import cast
from tkdsl.torch.backend.translation.operands import rank_of, size_text
from tkdsl.torch.backend.translation.pointwise import pointwise
from tkdsl.torch.backend.translation.rules import aten, register, rule


def _fill(node: Node, number: Any) -> Formula:
    scalar = pointwise(node, "{0}", [number], [value_of(node).dtype], value_of(node).dtype)
    text = f"tk.broadcast_to({scalar.text}, {{shape}})" if rank_of(node) else scalar.text
    return Formula(Kind.POINTWISE, text, scalar.operands, scalar.axes, names_sizes=rank_of(node) > 0)


@rule(aten.arange, asks_eager=False)
def _arange(node: Node, start: Any, end: Any = None, step: Any = 1, **options: Any) -> Formula:
    start = 0 if end is None else start
    if not all(isinstance(value_of(bound), int | torch.SymInt) for bound in (start, step)):
        raise Untranslatable("the language counts in integers")
    if value_of(node).dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64):
        raise Untranslatable(EAGER_REFUSES)
    text = f"tk.arange({spell(shape_of(node)[0])}) * ({size_text(step)}) + ({size_text(start)})"
    text = text.replace(" * (1)", "").replace(" + (0)", "")
    return Formula(Kind.POINTWISE, cast(text, torch.int64, value_of(node).dtype), (), names_sizes=True)


register(
    {
        aten.scalar_tensor: lambda node, number, **options: _fill(node, number),
        aten.full: lambda node, size, number, **options: _fill(node, number),
        aten.zeros: lambda node, size, **options: _fill(node, 0),
        aten.ones: lambda node, size, **options: _fill(node, 1),
    }
)
