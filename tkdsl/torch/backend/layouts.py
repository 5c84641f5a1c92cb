"""Layout assignment: chooses the strides of the images that pass from one convolution of a graph to the next.

Kernels read and write any layout, so this only replaces the fake values that tell them which. A tensor that torch, a
view or the caller sees keeps eager's strides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tkdsl.backends.cpu.llvm.native import host
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.convolution.costs import Problem, layout_for, prefers_channels_last
from tkdsl.torch.backend.formulas import Formula, Kind
from tkdsl.torch.backend.sizes import Node, hint_of, is_tensor, value_of
from tkdsl.torch.backend.translation.convolution import uses_tf32

aten = torch.ops.aten
_KEEP_AXES = (Kind.POINTWISE, Kind.WINDOW, Kind.GATHER, Kind.ITEM)


def assign_layouts(graph: Any, formulas: Mapping[Node, Formula]) -> None:
    """`formulas` are those of the ops that kernels run, in order. It first undoes any earlier assignment."""
    for node in (node for node in graph.nodes if "eager_val" in node.meta):
        node.meta["val"] = node.meta.pop("eager_val")
    images = [node for node in _after_convolutions(formulas) if is_tensor(node) and _is_private(node, formulas)]
    readers = {user: None for node in images for user in node.users if _is_convolution(user) and user.args[0] is node}
    if not readers:
        return
    chip = HOPPER if value_of(images[0]).is_cuda else host().chip
    is_last = prefers_channels_last(map(_problem, readers), chip)
    for node in images:
        old = node.meta["eager_val"] = value_of(node)
        order = layout_for(_hints(node), is_last).order(old.dim())
        with old.fake_mode:
            node.meta["val"] = torch.empty_permuted(old.shape, order, dtype=old.dtype, device=old.device)


def _is_convolution(node: Node) -> bool:
    return node.target in (aten.convolution.default, aten.convolution_backward.default)


def _hints(node: Node) -> list[int]:
    return list(map(hint_of, value_of(node).shape))


def _after_convolutions(formulas: Mapping[Node, Formula]) -> dict[Node, int]:
    """The ops whose results have the axes of a convolution's image, each with their number."""
    ranks: dict[Node, int] = {}
    for node, formula in formulas.items():
        if _is_convolution(node):
            ranks[node] = value_of(node.args[0]).dim()
        elif formula.kind in _KEEP_AXES and (rank := next(filter(None, map(ranks.get, formula.operands)), None)):
            is_weight = formula.kind is Kind.ITEM and _is_convolution(node.args[0]) and node.args[1] > 0
            if not is_weight and (not is_tensor(node) or value_of(node).dim() == rank):
                ranks[node] = rank
    return ranks


def _is_private(node: Node, formulas: Mapping[Node, Formula]) -> bool:
    kinds = (*_KEEP_AXES, Kind.REDUCTION)
    users = [formulas.get(user) for user in node.users]
    return not formulas[node].in_place and all(x and x.kind in kinds and not x.in_place for x in users)


def _problem(node: Node) -> Problem:
    """Of a gradient, the convolution that gives the input's."""
    is_backward = node.target is aten.convolution_backward.default
    source, weight = node.args[0], node.args[1 + is_backward]
    transposed = node.args[6 + is_backward] != is_backward
    result = node.args[1] if is_backward else node
    is_narrow = value_of(source).dtype.itemsize < 4 or uses_tf32(source)
    x, y = (result, source) if transposed else (source, result)
    return Problem.of(_hints(x), _hints(weight), _hints(y), transposed, is_narrow)
