"""What preparations need in order to edit a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import _disable_current_modes

from tkdsl.torch.backend.sizes import Node, memory_order, value_of
from tkdsl.torch.backend.translation.operands import rank_of
from tkdsl.torch.backend.translation.rules import aten


def emit(graph: Any, op: Any, *args: Any, mode: Any = None, **kwargs: Any) -> Node:
    """A new node, with its fake value. `mode` is the graph's fake mode, which is needed if no argument is a tensor."""
    node = graph.call_function(op, args, kwargs)
    fakes, named = torch.fx.map_arg((args, kwargs), value_of)
    with mode or detect_fake_mode(fakes):
        node.meta["val"] = op(*fakes, **named)
    return node


def size_of(x: Node, axis: int) -> Any:
    size = value_of(x).shape[axis]
    return size if isinstance(size, int) else emit(x.graph, aten.sym_size.int, x, axis)


def empty_like(x: Node, dtype: Any = None) -> Node:
    """A dense tensor with the sizes of `x` and its order of axes, which does not wait for `x`."""
    like, sizes = value_of(x), [size_of(x, axis) for axis in range(rank_of(x))]
    order = list(range(like.dim())) if like.is_contiguous() else memory_order(x)
    options = {"dtype": dtype or like.dtype, "device": like.device}
    return emit(x.graph, aten.empty_permuted.default, sizes, order, mode=like.fake_mode, **options)


def items_of(node: Node) -> list[tuple[int, Node]]:
    """The used results of an op that has several, with their positions."""
    return [(item.args[1], item) for item in node.users]


def constant_of(module: Any, attribute: Node) -> Any:
    """The number in a scalar tensor that tracing has stored on the module."""
    tensor = getattr(module, attribute.target)
    with _disable_current_modes():
        return getattr(tensor, "constant", tensor).item()
