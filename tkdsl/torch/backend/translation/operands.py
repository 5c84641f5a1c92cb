"""What the rules ask of an op's arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, AxisMap, Untranslatable
from tkdsl.torch.backend.sizes import Node, formula_of, is_tensor, spell, value_of
from tkdsl.torch.backend.translation.casts import cast, converted, literal


def size_text(size: Any) -> str:
    return spell(formula_of(size))


def rank_of(node: Node) -> int:
    return value_of(node).dim() if is_tensor(node) else 0


def broadcasting(operand: Node, result: Node) -> AxisMap:
    return range(rank_of(result) - rank_of(operand), rank_of(result))


def axes_of(x: Node, dim: Any) -> tuple[int, ...]:
    if not (rank := rank_of(x)):
        raise Untranslatable(NO_FORM)
    return tuple(sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))))


def subscript(x: Node, items: dict[int, str]) -> str:
    return f"{{0}}[{', '.join(items.get(axis, ':') for axis in range(max(items) + 1))}]"


def tuple_text(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


class Operands(list[Node]):
    """Collects a formula's operands. Calling it on a node gives the text that stands for that node."""

    def __call__(self, item: Node | None) -> str:
        if item is None:
            return "None"
        if item not in self:
            self.append(item)
        return f"{{{self.index(item)}}}"

    def converted(self, item: Any, dtype: Any) -> str:
        """A tensor or a number, in `dtype`."""
        if is_tensor(item):
            return converted(self(item), value_of(item).dtype, dtype, value_of(item).device)
        return cast(self.number(item, dtype), None, dtype)

    def number(self, item: Any, dtype: Any = torch.float64) -> str:
        return self(item) if isinstance(item, torch.fx.Node) else literal(item, dtype)


def positions_along(shape: Any, axis: int) -> Any:
    """For helpers: the positions of one axis, ready to broadcast against the others."""
    return tk.arange(shape[axis])[(..., *[None] * (len(shape) - 1 - axis))]
