"""Compiles each distinct segment once, for the sizes of the call that was traced."""

from __future__ import annotations

import functools
import hashlib
import linecache
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

import tkdsl
from tkdsl.backends.interface import Backend
from tkdsl.lowering.performance_warnings import collect_performance_warnings
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.backends import default_name, find_backend
from tkdsl.runtime.dispatch import Found
from tkdsl.runtime.graphs.callees import Callee, Layout
from tkdsl.runtime.kernel import Kernel
from tkdsl.torch.backend.emit.sources import Sources
from tkdsl.torch.backend.formulas import HELPERS, Kind
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.partition.segments import Segment
from tkdsl.torch.backend.sizes import Node, hint_of, is_float, is_tensor, value_of
from tkdsl.torch.report import Fused

GLOBALS = {"tk": tkdsl, "math": math, "inf": math.inf, "nan": math.nan, "Layout": Layout, "torch": torch}
_log = logging.getLogger("tkdsl.torch")


class _SegmentKernel(Kernel):
    """Its performance warnings go into the report, since they point at no line of the user's."""

    warnings: tuple[str, ...] = ()

    def _build(self, given: Sequence[Given], constants: dict[str, Any], backend: Backend) -> Found:
        with collect_performance_warnings(strict=False) as noted:
            found = super()._build(given, constants, backend)
        self.warnings += tuple(warning.message for warning in noted)
        return found


def define(source: str, name: str, names: dict[str, Any]) -> Any:
    """The source is kept where Python looks for it, for the parser and for tracebacks."""
    file = f"<tkdsl {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names := GLOBALS | names | {"__name__": __name__})
    return names[name]


@functools.lru_cache(maxsize=1024)
def _kernel(source: str) -> _SegmentKernel:
    return _SegmentKernel(define(source, "segment", HELPERS))


@functools.lru_cache(maxsize=1024)
def _callee(source: str, signature: str, backend: Backend) -> Callee:
    return Callee(_kernel(source), {}, eval(signature, GLOBALS), backend)


def backend_for(device: torch.device) -> Backend:
    """A graph may be traced for a GPU that is not there. Then it is compiled for an H100."""
    is_absent = device.type == "cuda" and not torch.cuda.is_available()
    backend: Any = find_backend("sim" if is_absent else default_name(device.type == "cuda"))
    chosen: Backend = backend.for_device(device.index or 0) if backend.on_device else backend
    return chosen


def op_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or node.target)


def device_of(segment: Segment) -> torch.device:
    tensors = (value_of(item) for node in segment for item in (node, *node.all_input_nodes) if is_tensor(item))
    device: torch.device = next(tensors, torch.empty(0, device="cpu")).device
    return device


def example_of(number: Node) -> Any:
    """As a signature takes it. A number that comes from data has no value yet."""
    hint = hint_of(number)
    if is_float(number):
        return float(1 if hint is None else hint).hex()
    return hint if hint is not None else True if isinstance(value_of(number), torch.SymBool) else 1


class KernelCall:
    """A segment's call of its kernel. `numbers` are the nodes whose values its signature takes."""

    def __init__(self, flow: Dataflow, segment: Segment, symbols: dict[Any, Node]) -> None:
        sources = Sources(flow, segment)
        self.segment, self.device = segment, device_of(segment)
        self.arrays, self.outputs = [None] * bool(sources.sizes) + sources.arrays, sources.outputs
        self.numbers = [*(symbols[symbol] for symbol in sources.symbols), *sources.numbers]
        ops = [op_name(node) for node, x in sources.formulas.items() if not (x.is_view or x.kind is Kind.ITEM)]
        self.record, self.signature = Fused(ops, sources.kernel()), sources.signature()

    def compile(self, failures: dict[tuple[str, str], str]) -> None:
        """`failures` remembers them, so that each is met once."""
        record, example = self.record, tuple(map(example_of, self.numbers))
        if (key := (record.source, self.signature)) not in failures:
            try:
                self.callee = _callee(*key, backend_for(self.device))
                self.callee.bind(example)
                record.compile = functools.partial(self.callee.build_for, example)
                record.warnings = _kernel(record.source).warnings
            except tkdsl.Error as failure:
                _log.warning("leaving to torch a kernel that did not compile:\n%s%s", record.source, failure)
                failures[key] = str(failure)
        record.failure = failures.get(key)
