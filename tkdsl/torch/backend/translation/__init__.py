"""What each ATen op is in the language. Composite ones have been decomposed into these.

Each module that is imported here for its rules holds one family of ops.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

from tkdsl.torch.backend.formulas import Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node
from tkdsl.torch.backend.translation import (  # noqa: F401
    adaptive_pooling,
    attention,
    convolution,
    creation,
    flex_attention,
    gathers,
    joining,
    matmuls,
    pointwise,
    pooling,
    random_numbers,
    reductions,
    sampling,
    scatters,
    sorting,
    views,
)
from tkdsl.torch.backend.translation.rules import PREPARATIONS, is_supported, rule_for, translate

__all__ = ["is_supported", "prepare", "rule_for", "translate_all"]


def prepare(graph: Any) -> None:
    """Edits a graph, forward or backward, so that more of it translates. Torch can still run it."""
    graph.eliminate_dead_code()
    for edit in PREPARATIONS:
        edit(graph)
    graph.eliminate_dead_code()


def translate_all(graph: Any, symbols: Collection[Any]) -> tuple[dict[Node, Formula], dict[Node, str]]:
    """The formula of each op that has one, and for each of the others, why not."""
    formulas: dict[Node, Formula] = {}
    reasons = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        try:
            formulas[node] = _item(node, formulas) if node.target is operator.getitem else translate(node, symbols)
        except Untranslatable as refusal:
            reasons[node] = str(refusal)
    return formulas, reasons


def _item(node: Node, formulas: Mapping[Node, Formula]) -> Formula:
    whole, position = node.args
    if whole not in formulas:
        raise Untranslatable("torch runs the op whose result this is")
    return Formula(Kind.ITEM, f"{{0}}[{position}]", [whole])
