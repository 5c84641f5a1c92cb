"""Guesses about dynamic shapes. A wrong one costs a recompile or some speed, and never a result."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from tkdsl.torch.backend.sizes import Node, hint_of

FEWEST_ALIKE = 4  # inputs, whose equal sizes are then taken for no coincidence


def example_of(node: Any) -> Any:
    """The fake value of a node in Dynamo's graph."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def equate_alike_inputs(graph: Any) -> None:
    """Dynamo gives each layer's cache a length of its own. With one symbol for them all, the layers read alike."""
    alike = defaultdict(list)
    for x in map(example_of, graph.find_nodes(op="placeholder")):
        if isinstance(x, torch.Tensor) and not x.is_nested and None not in (hints := tuple(map(hint_of, x.shape))):
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt):
                    alike[x.dtype, hints, axis].append(size)
    for first, *others in (sizes for sizes in alike.values() if len(sizes) >= FEWEST_ALIKE):
        for size in others:
            torch._check(size == first)


def varying_axes(output: Node) -> set[int]:
    """Those along which the next graph should expect a result's size to change.

    A concatenation with an empty tensor starts a buffer that will grow, such as a KV cache. Without this hint, Dynamo
    would compile one more graph, for its first length alone.
    """
    if not isinstance(x := example_of(output), torch.Tensor) or x.is_nested:
        return set()
    axes = {axis for axis, size in enumerate(x.shape) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols}
    if output.target in (torch.cat, torch.concat) and output.args:
        axis = output.args[1] if output.args[1:] else output.kwargs.get("dim", 0)
        if isinstance(axis, int) and any(0 in map(hint_of, example_of(part).shape) for part in output.args[0]):
            axes.add(axis % x.dim())
    return axes
