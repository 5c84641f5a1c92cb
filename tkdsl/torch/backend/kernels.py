"""Runs a region as a kernel, or in torch after all if the compiler cannot build it."""

from __future__ import annotations

import functools
import hashlib
import linecache
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import tkdsl
from tkdsl.backends.interface import Backend
from tkdsl.lowering.performance_warnings import collect_performance_warnings
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.dispatch import Found
from tkdsl.runtime.kernel import Kernel
from tkdsl.torch.backend.formulas import HELPERS, Formula
from tkdsl.torch.backend.sizes import Node, evaluate, formula_of, spell
from tkdsl.torch.backend.sources import Sources, declare
from tkdsl.torch.report import Fused

_GLOBALS = {"tk": tkdsl, "math": math, "inf": math.inf, "nan": math.nan, "declare": declare}
_log = logging.getLogger("tkdsl.torch")


class _RegionKernel(Kernel):
    def _build(self, given: Sequence[Given], constants: dict[str, Any], backend: Backend) -> Found:
        with collect_performance_warnings(
            strict=False
        ):  # nobody could act on a warning, and eager stores every intermediate
            return super()._build(given, constants, backend)


def _defined(source: str, name: str) -> Any:
    """Kernels are parsed from their source, so it is kept where Python looks for that."""
    file = f"<tkdsl region {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = _GLOBALS | HELPERS
    exec(compile(source, file, "exec"), names)
    return names[name]


@functools.lru_cache(maxsize=1024)
def _kernel(source: str) -> Kernel:
    return _RegionKernel(_defined(source, "region"))


class RegionCall:
    """Takes the value of each of `symbols`, then the inputs, and gives a tuple of the outputs."""

    def __init__(self, formulas: Mapping[Node, Formula], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.inputs, self.outputs = list(formulas), inputs, outputs
        sources = Sources(formulas, inputs, outputs)
        self.symbols = sources.symbols
        ops = [op_name(node) for node, formula in formulas.items() if not formula.is_view]
        self.record = Fused(ops, sources.kernel())
        run = functools.partial(_kernel(self.record.source)._call, kwargs={}, beneath_torch=True)
        self.call = functools.partial(_defined(sources.caller(), "call"), run)

    def __call__(self, *args: Any) -> Any:
        try:
            return self.call(*args)
        except tkdsl.Error as failure:
            _log.warning("leaving to torch a region that did not compile:\n%s%s", self.record.source, failure)
            self.record.failure, self.call = str(failure), self._in_torch  # type: ignore[assignment]
        return self._in_torch(*args)

    def _in_torch(self, *args: Any) -> tuple[Any, ...]:
        symbols, sizes = tuple(map(spell, self.symbols)), args[: len(self.symbols)]
        values = dict(zip(self.inputs, args[len(sizes) :]))

        def value(node: Node) -> Any:
            return values[node] if node in values else evaluate(spell(formula_of(node)), symbols, *sizes)

        for node in self.nodes:
            positional, named = torch.fx.map_arg((node.args, node.kwargs), value)
            values[node] = node.target(*positional, **named)
        return tuple(values[node] for node in self.outputs)


def op_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or node.target)
