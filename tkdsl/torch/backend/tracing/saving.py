"""Divides a joint graph into its forward and backward passes, by choosing what to save and what to recompute."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tkdsl.torch.backend.chains import recompute_chains
from tkdsl.torch.backend.sizes import Node, is_tensor, value_of
from tkdsl.torch.backend.translation.editing import emit

aten = torch.ops.aten


def partition_joint(joint: Any, inputs: Any, **options: Any) -> Any:
    recompute_chains(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    _save_old_values(forward, backward, options["num_fwd_outputs"])
    return forward, backward


def _overwritten(module: Any) -> list[Node]:
    return [node.args[0] for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)]


def _storage(node: Node) -> Any:
    is_strided = is_tensor(node) and value_of(node).layout is torch.strided
    return value_of(node).untyped_storage()._cdata if is_strided else node


def _save_old_values(forward: Any, backward: Any, results: int) -> None:
    """Torch's partitioner may save an input to recompute from, although the forward pass goes on to overwrite it."""
    graph, shared = forward.graph, {node.name for node in _overwritten(backward)}
    lost = {_storage(node) for node in _overwritten(forward) if node.name not in shared}
    if not lost:
        return
    outputs = list(graph.output_node().args[0])
    for i, node in enumerate(outputs[results:], results):
        if _storage(node) in lost and node.target is not aten.copy_.default:
            last = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with graph.inserting_after(last):
                outputs[i] = emit(graph, aten.clone.default, node)
    graph.output_node().update_arg(0, tuple(outputs))
    forward.recompile()
