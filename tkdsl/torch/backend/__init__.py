"""`torch.compile(model, backend="tkdsl")`: runs an ATen graph as one native call, or as few as torch's ops allow.

`tracing` gives the graph, after `decompositions`. `translation` gives each op a formula, and `partition` cuts the graph
into stages and segments. `emit` compiles each distinct segment as a kernel, and `rewriting` builds the graph that makes
each stage's call.
"""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func

from tkdsl.errors import ArgumentError
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.eager import accepts_call
from tkdsl.torch.backend.rewriting import rewrite
from tkdsl.torch.backend.tracing.aliasing import mutated_inputs, unless_aliased
from tkdsl.torch.backend.tracing.inference import as_traced, takes_plain_tensors, unwrapped
from tkdsl.torch.backend.tracing.layers import trace_by_layers
from tkdsl.torch.backend.tracing.saving import partition_joint
from tkdsl.torch.backend.tracing.shapes import equate_alike_inputs
from tkdsl.torch.backend.translation import rule_for
from tkdsl.torch.report import Report

Tell = Callable[[Report], None]
_log = logging.getLogger("tkdsl.torch")


@room_for_passes()
def compile_graph(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """The entry point. `options={"report": f}` calls `f` with a `Report` on each graph, forward or backward."""
    if unknown := set(options or ()) - {"report"}:
        raise ArgumentError(f"the tkdsl back end has no option {unknown.pop()!r}", hint='its only one is "report"')
    tell = functools.partial(_tell, (options or {}).get("report"))
    trains = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in inputs)
    table = decompositions()
    try:
        if any(_loses_an_error(node, table) for node in module.graph.nodes):
            tell(Report(left=Counter({("a whole graph", "eager refuses the arguments of an op"): 1})))
            return module.forward
        equate_alike_inputs(module.graph)
        is_plain = not trains and takes_plain_tensors(module, inputs)
        if is_plain and (traced := trace_by_layers(module, table)):
            compiled = unwrapped(_compile(tell, traced.module), module.graph, traced.written)
            return unless_aliased(compiled, module, inputs, traced.written)
        return _through_aot_autograd(tell, module, inputs, table, is_plain)
    except RestartAnalysis:
        raise
    except Exception as error:
        return _give_up(tell, module, error).forward


def _through_aot_autograd(tell: Tell, module: Any, inputs: Sequence[Any], table: dict[Any, Any], is_plain: bool) -> Any:
    direct, written = [], []

    def for_training(aten_module: Any, _: Any) -> Any:
        written.append(mutated_inputs(module, inputs))
        return make_boxed_func(_compile(tell, aten_module))

    def for_inference(aten_module: Any, _: Any) -> Any:
        written.append(mutated_inputs(module, inputs))
        traced, forward = is_plain and as_traced(aten_module, inputs), _compile(tell, aten_module)
        if traced and not traced.gives_aliases:
            direct.append(unwrapped(forward, module.graph, traced.written))
        return make_boxed_func(forward)

    wrapped = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=lambda aten_module, _: _compile_backward(tell, aten_module),
        inference_compiler=for_inference,
        decompositions=table,
        partition_fn=partition_joint,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return unless_aliased(direct[0] if direct else wrapped, module, inputs, written[0] if written else [])


def _loses_an_error(node: Any, decomposed: Collection[Any]) -> bool:
    """Before we see them, tracing turns `out=` into a copy that converts any dtype, and takes a few ops apart without
    their checks. Only ops that we know are run to ask, since others may draw random numbers or have effects."""
    if node.op != "call_function":
        return False
    packet: Any = getattr(torch.ops.aten, getattr(node.target, "__name__", ""), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    known = [op for op in overloads if op in decomposed or rule_for(op)]
    if not any(node.kwargs.get("out") is not None or torch.DispatchKey.Autograd in op.py_kernels for op in known):
        return False
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda item: item.meta["example_value"])
    return not accepts_call(node.target, args, kwargs)


def _compile(tell: Tell, module: Any) -> Any:
    return _rewritten(tell, module, is_guarded=True).forward


@room_for_passes()  # It is compiled later.
def _compile_backward(tell: Tell, module: Any) -> Any:
    """It empties its list of arguments, so that each saved tensor is freed after its last use."""
    module = _rewritten(tell, module, is_guarded=False)
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    forward: Any = functools.partial(module.forward)
    forward._boxed_call = True
    return forward


def _rewritten(tell: Tell, module: Any, is_guarded: bool) -> Any:
    try:
        graph, report = rewrite(module.graph, is_guarded)
        rewritten = torch.fx.GraphModule(module, graph)
    except Exception as error:
        return _give_up(tell, module, error)
    tell(report)
    return rewritten


def _give_up(tell: Tell, module: Any, error: Exception) -> Any:
    """Torch has already run this graph on fake tensors, so the fault is not the model's."""
    _log.warning("leaving a whole graph to torch", exc_info=error)
    tell(Report(left=Counter({("a whole graph", f"{type(error).__name__}: {error}"): 1})))
    return module


def _tell(listener: Callable[[Report], Any] | None, report: Report) -> None:
    _log.info("%s", report)
    if listener:
        listener(report)
