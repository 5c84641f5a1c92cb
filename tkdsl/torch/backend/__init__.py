"""`torch.compile(model, backend="tkdsl")`: ATen graphs, with every region that the language can express as a kernel."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tkdsl.errors import ArgumentError
from tkdsl.torch.backend.chains import recompute_chains
from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.rewriting import rewrite
from tkdsl.torch.report import Report

_log = logging.getLogger("tkdsl.torch")


def compile_graph(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """The entry point. `options={"report": f}` calls `f` with a `Report` on each graph, forward or backward."""
    if unknown := set(options or ()) - {"report"}:
        raise ArgumentError(f"the tkdsl back end has no option {unknown.pop()!r}", hint='its only one is "report"')
    tell = functools.partial(_tell, (options or {}).get("report"))
    trains = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in inputs)
    compiler = functools.partial(_compile, tell)
    backend = aot_autograd(fw_compiler=compiler, decompositions=decompositions(trains), partition_fn=_partition)
    try:
        return backend(module, inputs)
    except RestartAnalysis:
        raise
    except Exception as error:
        return _give_up(tell, module, error)


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    recompute_chains(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _compile(tell: Callable[[Report], None], module: Any, inputs: Sequence[Any]) -> Any:
    try:
        graph, report = rewrite(module.graph)
        forward = torch.fx.GraphModule(module, graph).forward
    except Exception as error:
        return make_boxed_func(_give_up(tell, module, error))
    tell(report)
    return make_boxed_func(forward)


def _give_up(tell: Callable[[Report], None], module: Any, error: Exception) -> Any:
    """Torch has already run this graph on fake tensors, so the fault is not the model's."""
    _log.warning("leaving a whole graph to torch", exc_info=error)
    tell(Report(left=Counter({("a whole graph", f"{type(error).__name__}: {error}"): 1})))
    return module.forward


def _tell(listener: Callable[[Report], Any] | None, report: Report) -> None:
    _log.info("%s", report)
    if listener:
        listener(report)
