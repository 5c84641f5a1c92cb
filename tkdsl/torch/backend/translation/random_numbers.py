"""Random numbers are torch's own, so that a seed gives what it gives in eager.

Each draw is made to depend on sizes alone. It can then run ahead of the program, which stays in one piece.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.editing import emit, empty_like, items_of
from tkdsl.torch.backend.translation.rules import aten, is_supported, preparation

_FILLS = "rand_like randn_like randint_like uniform normal_functional exponential cauchy log_normal geometric"
_OVERWRITING = {aten.bernoulli.p} | {getattr(aten, name).default for name in _FILLS.split()}


@preparation
def draw_ahead(graph: Any) -> None:
    for node in [node for node in graph.nodes if node.target in (*_OVERWRITING, aten.native_dropout.default)]:
        x = value_of(node.args[0])
        if not is_supported(x) or (x.is_cuda and not is_non_overlapping_and_dense_or_false(x)):
            continue  # A GPU numbers the elements otherwise where they have gaps.
        with graph.inserting_before(node):
            if node.target in _OVERWRITING:
                node.update_arg(0, empty_like(node.args[0]))
            else:
                _split_dropout(node, *node.args)


def _split_dropout(node: Node, x: Node, p: Any, trains: bool | None) -> None:
    """Into the draw of a mask, and a product with it, which is also what its gradient is."""
    if trains is False or not isinstance(p, int | float) or not 0 < p < 1 or not value_of(x).is_floating_point():
        return
    graph = node.graph
    if value_of(x).is_cpu:
        mask = emit(graph, aten.bernoulli_.float, empty_like(x, torch.bool), 1 - p)
    else:
        mask = emit(graph, operator.getitem, emit(graph, node.target, empty_like(x), p, True), 1)
    results = emit(graph, aten.native_dropout_backward.default, x, mask, 1 / (1 - p)), mask
    for position, item in items_of(node):
        item.replace_all_uses_with(results[position])
        graph.erase_node(item)
    graph.erase_node(node)
