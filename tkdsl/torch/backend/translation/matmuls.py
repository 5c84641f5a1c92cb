"""Matmuls, with their scales and addends."""

from __future__ import annotations

from typing import Any

from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, is_tensor, value_of
from tkdsl.torch.backend.translation.casts import cast, literal, wide
from tkdsl.torch.backend.translation.rules import aten, register


def _times(text: str, scale: Any) -> str:
    return text if scale == 1 else f"{text} * {literal(scale)}"


def _matmul(node: Node, *args: Node, beta: Any = 1, alpha: Any = 1) -> Formula:
    (*addend, a, b), dtype = args, value_of(node).dtype
    if not all(is_tensor(x) and value_of(x).dtype is dtype for x in args) or not dtype.is_floating_point:
        raise Untranslatable(NO_FORM)
    if 0 in (alpha, beta):
        raise Untranslatable("torch may not read what it scales by 0")
    text = _times("{0} @ {1}", alpha)
    if addend:
        text += " + " + _times(cast("{2}", dtype, wide(dtype)), beta)
    return Formula(Kind.MATMUL, cast(text, wide(dtype), dtype), [a, b, *addend])


register(dict.fromkeys((aten.mm, aten.bmm, aten.addmm, aten.baddbmm), _matmul))
