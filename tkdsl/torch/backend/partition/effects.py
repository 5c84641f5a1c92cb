"""The ops that join a program without being plain math: stores into inputs, and calls of the user's kernels."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from tkdsl.torch.backend.formulas import Formula, Kind, helper
from tkdsl.torch.backend.sizes import Node, is_tensor, shape_of, symbols_in, value_of
from tkdsl.torch.backend.translation import is_supported
from tkdsl.torch.operators import call_of

aten = torch.ops.aten


@helper
def overwrite(x: Any, value: Any) -> None:
    x[...] = value


def translate_stores(graph: Any) -> dict[Node, Formula]:
    """A graph is functional, except that it ends by copying new values into the inputs that the model changes."""
    formulas = {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        memory, value = node.args[:2]
        if memory.op != "placeholder" or not is_tensor(value):
            continue
        node.replace_all_uses_with(memory)
        old, new = value_of(memory), value_of(value)
        is_alike = (old.dtype, old.device, shape_of(memory)) == (new.dtype, new.device, shape_of(value))
        if is_alike and is_supported(old) and is_supported(new) and value is not memory:
            node.meta["val"], axes = old, [range(old.dim())] * 2
            formulas[node] = Formula(Kind.POINTWISE, "{1}", [memory, value], axes, in_place="overwrite({0}, {1})")
    return formulas


def translate_calls(graph: Any, symbols: Collection[Any], reasons: dict[Node, str]) -> dict[Node, Formula]:
    """One that writes its arguments is never met here, since AOTAutograd has wrapped it in a functional op."""
    formulas = {}
    for node in graph.nodes:
        if not (call := call_of(node)):
            continue
        items = [] if is_tensor(node) else list(node.users)
        tensors = list(filter(is_tensor, (*node.all_input_nodes, node, *items)))
        if call[0]._backend is not None:
            reasons[node] = "the kernel is bound to a back end of its own"
        elif not is_tensor(node) and (not items or sorted(x.args[1] for x in items) != [*range(len(value_of(node)))]):
            reasons[node] = "one of the kernel's results is not used"
        elif not all(is_supported(value_of(x)) and all(s in symbols for s in symbols_in(x)) for x in tensors):
            reasons[node] = "a graph cannot place one of the kernel's tensors"
        elif len({value_of(x).device for x in tensors}) == 1:
            formulas[node] = Formula(Kind.CALL, "", node.all_input_nodes)
            formulas |= {item: Formula(Kind.ITEM, "", [node]) for item in items}
    return formulas
