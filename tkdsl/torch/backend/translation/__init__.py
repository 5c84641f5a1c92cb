"""What each ATen op is in the language. Composite ones have been decomposed into these.

Each module that is imported here for its rules holds one family of ops.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tkdsl.ir.dtypes import find_dtype
from tkdsl.torch.backend.eager import eager_results
from tkdsl.torch.backend.formulas import EAGER_REFUSES, NO_FORM, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, hint_of, value_of
from tkdsl.torch.backend.translation import (  # noqa: F401
    creation,
    matmuls,
    pointwise,
    pooling,
    reductions,
    views,
)
from tkdsl.torch.backend.translation.rules import PREPARATIONS, rule_for
from tkdsl.torch.shapes import SYMBOLIC

__all__ = ["is_supported", "prepare", "rule_for", "translate_all"]


def prepare(graph: Any) -> None:
    """Edits a graph, forward or backward, so that more of it translates. Torch can still run it."""
    graph.eliminate_dead_code()
    for edit in PREPARATIONS:
        edit(graph)


def translate_all(graph: Any, symbols: Collection[Any]) -> tuple[dict[Node, Formula], dict[Node, str]]:
    """The formula of each op that has one, and for each of the others, why not."""
    formulas: dict[Node, Formula] = {}
    reasons = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        try:
            formulas[node] = _item(node, formulas) if node.target is operator.getitem else _translate(node, symbols)
        except Untranslatable as refusal:
            reasons[node] = str(refusal)
    return formulas, reasons


def is_supported(tensor: Any) -> bool:
    return _objection_to(tensor) is None


def _objection_to(tensor: Any) -> str | None:
    dtype = find_dtype(str(tensor.dtype).removeprefix("torch."))
    if not dtype:
        return f"the language has no {tensor.dtype}"
    if dtype.is_float8 or tensor.is_complex():
        return f"the back end has no formulas for {tensor.dtype}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return "a tensor is not a plain strided one"
    if tensor.device.type != "cpu" and (tensor.device.type != "cuda" or torch.version.hip):
        return "a tensor is on a device that the compiler does not target"
    if None in (sizes := list(map(hint_of, tensor.shape))):
        return "the language cannot say a size that depends on data"
    return None if all(sizes) else "a tensor is empty"


def _item(node: Node, formulas: Mapping[Node, Formula]) -> Formula:
    whole, position = node.args
    if whole not in formulas:
        raise Untranslatable("torch runs the op whose result this is")
    return Formula(Kind.ITEM, f"{{0}}[{position}]", [whole])


def _used_results(node: Node) -> list[Any]:
    has_several = isinstance(value_of(node), tuple | list)
    return [value_of(user) for user in node.users] if has_several else [value_of(node)]


def _translate(node: Node, symbols: Collection[Any]) -> Formula:
    values = tree_leaves([*_used_results(node), *map(value_of, node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if objection := next(filter(None, map(_objection_to, tensors)), None):
        raise Untranslatable(objection)
    if (rule := rule_for(node.target)) is None or not tensors:
        raise Untranslatable("the back end has no formula for this op")
    if len({tensor.device for tensor in tensors}) > 1:
        raise Untranslatable("its tensors are on different devices")
    try:
        inspect.signature(rule.translate).bind(node, *node.args, **node.kwargs)
    except TypeError:
        raise Untranslatable(NO_FORM) from None
    formula = rule.translate(node, *node.args, **node.kwargs)
    numbers = [value_of(item) for item in node.all_input_nodes if item not in formula.operands]
    numbers += [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]
    if not all(symbol in symbols for n in numbers if type(n) in SYMBOLIC for symbol in n.node.expr.free_symbols):
        raise Untranslatable("a size does not follow from the graph's inputs")
    if rule.asks_eager and not formula.is_view:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        if eager_results(node.target, args, kwargs) is None:
            raise Untranslatable(EAGER_REFUSES)
    return formula
