"""What the `torch.compile` back end did with a model."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Fused:
    """One kernel. If it did not compile, `failure` says why, and torch runs its ops.

    `warnings` are the compiler's performance warnings. `compile(arch="sm_90a")` gives what a kernel's own does.
    """

    ops: list[str]
    source: str
    failure: str | None = None
    warnings: tuple[str, ...] = ()
    compile: Callable[..., Any] | None = field(default=None, repr=False, compare=False)


@dataclass
class Report:
    kernels: list[Fused] = field(default_factory=list)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason; views cost nothing to leave
    calls: int = 0  # the native calls, or replays on a GPU, that run all the kernels

    def __str__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}"]
        if len(self.kernels) > 1:
            distinct = len({kernel.source for kernel in self.kernels})
            lines[0] += f", {distinct} distinct, in {self.calls} call{'' if self.calls == 1 else 's'}"
        alike = Counter((tuple(x.ops), x.failure, x.warnings) for x in self.kernels)
        for (ops, failure, warnings), count in alike.items():
            lines.append(f"  {count} x {' '.join(op.removeprefix('aten.') for op in ops)}")
            if failure:
                lines.append(f"    did not compile, so torch runs it: {failure}")
            lines += [f"    {warning}" for warning in warnings]
        lines.append(f"left to torch: {self.left.total()}")
        return "\n".join(lines + [f"  {count} x {op}: {reason}" for (op, reason), count in self.left.items()])


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `model` with the tkdsl back end, run it on these arguments, and tell what was fused and what was left."""
    from tkdsl.torch.backend import compile_graph

    reports: list[Report] = []
    # Each explanation compiles anew. Past its limit on recompiles, torch would run the model without the back end.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters  # torch 2.11 cannot
    isolated = {"isolate_recompiles": True} if can_isolate else {}
    compiled = torch.compile(model, backend=compile_graph, options={"report": reports.append}, **isolated)
    with torch._dynamo.config.patch({} if isolated else {"recompile_limit": sys.maxsize}):
        compiled(*args, **kwargs)
    kernels = [kernel for report in reports for kernel in report.kernels]
    return Report(kernels, sum((report.left for report in reports), Counter()), sum(report.calls for report in reports))
