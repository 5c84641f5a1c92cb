"""The table of rules. A rule takes a node and then the op's own arguments, and gives a formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tkdsl.torch.backend.formulas import F, Formula

aten = torch.ops.aten


class Rule(NamedTuple):
    translate: Callable[..., Formula]
    asks_eager: bool  # whether eager is first tried on zeros, to learn if it accepts the arguments


_RULES: dict[Any, Rule] = {}
PREPARATIONS: list[Callable[[Any], None]] = []


def register(rules: Mapping[Any, Callable[..., Formula]], asks_eager: bool = True) -> None:
    """By op, or by one overload of it."""
    _RULES.update({op: Rule(translate, asks_eager) for op, translate in rules.items()})


def rule(*ops: Any, asks_eager: bool = True) -> Callable[[F], F]:
    def decorate(translate: F) -> F:
        register(dict.fromkeys(ops, translate), asks_eager)
        return translate

    return decorate


def rule_for(op: Any) -> Rule | None:
    return _RULES.get(op) or _RULES.get(getattr(op, "overloadpacket", None))


def preparation(edit: F) -> F:
    """Registers a function that edits each graph before it is translated."""
    PREPARATIONS.append(edit)
    return edit
