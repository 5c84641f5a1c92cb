"""Calls a compiled graph without AOTAutograd's run-time wrappers, where they would have little to do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch.aot_autograd import make_boxed_func

from tkdsl.torch.backend.tracing.shapes import varying_axes

_PLAIN = (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)
_mark_dynamic = getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None) or (
    runtime_wrappers.maybe_mark_dynamic_helper  # as older versions name it
)


class Traced(NamedTuple):
    """An ATen graph that takes and gives what Dynamo's graph does, and the inputs that it writes."""

    module: Any
    written: Sequence[int]
    gives_aliases: bool = False


def takes_plain_tensors(module: Any, inputs: Sequence[Any]) -> bool:
    has_own_tensors = any(True for _ in (*module.parameters(), *module.buffers()))
    return not has_own_tensors and all(type(item) in _PLAIN for item in inputs)


def as_traced(aten_module: Any, inputs: Sequence[Any]) -> Traced | None:
    """Asked while AOTAutograd compiles an inference graph. None if its wrappers have to convert or to mutate."""
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    is_wrapped = (
        len(aten_module.graph.find_nodes(op="placeholder")) != len(inputs)
        or len(metadata.input_info) != len(inputs)
        or metadata.num_mutated_inp_runtime_indices
        or metadata.num_intermediate_bases
        or metadata.tokens
        or metadata.is_rng_op_functionalized
        or metadata.grad_enabled_mutation is not None
        or any(x.mutates_metadata or x.mutates_storage_metadata for x in metadata.input_info)
        or any(hasattr(x, "__tensor_flatten__") or hasattr(x, "attrs") for x in metadata.subclass_fw_graph_out_meta)
    )
    written = metadata.mutated_graph_handled_indices_seen_by_autograd
    is_hidden = len(written) != len(metadata.mutated_graph_handled_indices)
    return None if is_wrapped or is_hidden else Traced(aten_module, written, bool(metadata.num_outputs_aliased))


def trace(module: Any, inputs: Sequence[Any], decompositions: dict[Any, Any]) -> Traced | None:
    """Compiles nothing."""
    found: list[Traced | None] = [None]

    def keep(aten_module: Any, _: Any) -> Any:
        found.append(as_traced(aten_module, inputs))
        return make_boxed_func(aten_module.forward)

    aot_autograd(
        fw_compiler=lambda aten_module, _: make_boxed_func(aten_module.forward),
        inference_compiler=keep,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return found[-1]


def unwrapped(forward: Callable[..., Any], graph: Any, written: Sequence[int]) -> Callable[..., Any]:
    """What stands for Dynamo's `graph`. Autocast's casts are in the ATen graph already."""
    marks = [(i, axes) for i, output in enumerate(graph.output_node().args[0]) if (axes := varying_axes(output))]
    has_autocast = torch._C._is_any_autocast_enabled()
    if not (written or marks or has_autocast):
        return forward
    context = torch._C._DisableAutocast if has_autocast else contextlib.nullcontext

    def run(*args: Any) -> Any:
        if written:
            torch.autograd.graph.increment_version([args[i] for i in written])
        with context():
            results = forward(*args)
        for i, axes in marks:
            _mark_dynamic(results[i], axes)
        return results

    return run
