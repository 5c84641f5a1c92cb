"""What the rules ask of an op's arguments."""

from __future__ import annotations

from typing import Any

from tkdsl.torch.backend.formulas import AxisMap, Untranslatable
from tkdsl.torch.backend.sizes import Node, formula_of, is_tensor, spell, value_of


def size_text(size: Any) -> str:
    return spell(formula_of(size))


def rank_of(node: Node) -> int:
    return value_of(node).dim() if is_tensor(node) else 0


def broadcasting(operand: Node, result: Node) -> AxisMap:
    return range(rank_of(result) - rank_of(operand), rank_of(result))


def axes_of(x: Node, dim: Any) -> tuple[int, ...]:
    if not (rank := rank_of(x)):
        raise Untranslatable("the tensor has no axis")
    return tuple(sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))))


def subscript(x: Node, items: dict[int, str]) -> str:
    return f"{{0}}[{', '.join(items.get(axis, ':') for axis in range(max(items) + 1))}]"
