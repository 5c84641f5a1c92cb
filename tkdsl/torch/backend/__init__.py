"""`torch.compile(model, backend="tkdsl")`: ATen graphs, with every region that the language can express as a kernel."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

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
    compiler = functools.partial(_compile, (options or {}).get("report"))
    trains = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in inputs)
    backend = aot_autograd(fw_compiler=compiler, decompositions=decompositions(trains), partition_fn=_partition)
    return backend(module, inputs)


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    recompute_chains(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _compile(tell: Callable[[Report], Any] | None, module: Any, inputs: Sequence[Any]) -> Any:
    graph, report = rewrite(module.graph)
    _log.info("%s", report)
    if tell:
        tell(report)
    return make_boxed_func(torch.fx.GraphModule(module, graph).forward)
