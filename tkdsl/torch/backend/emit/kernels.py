"""Compiles each distinct segment once, for the sizes of the call that was traced."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import tkdsl
from tkdsl.backends.interface import Backend
from tkdsl.backends.parallel_compilation import overlap
from tkdsl.lowering.performance_warnings import collect_performance_warnings
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.backends import default_name, find_backend
from tkdsl.runtime.dispatch import Compiling, Found
from tkdsl.runtime.graphs.callees import Callee, Layout
from tkdsl.runtime.kernel import Kernel
from tkdsl.torch.backend.emit.sources import Sources, spell_dtype, spell_layout, spell_number, spell_signature
from tkdsl.torch.backend.formulas import HELPERS, Kind
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.partition.segments import Segment
from tkdsl.torch.backend.sizes import (
    Node,
    hint_of,
    is_float,
    is_tensor,
    shape_of,
    spell,
    spell_all,
    strides_of,
    symbols_in,
    value_of,
)
from tkdsl.torch.operators import call_of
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
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def example_of(number: Node) -> Any:
    """As a signature takes it. A number that comes from data has no value yet."""
    hint = hint_of(number)
    if is_float(number):
        return float(1 if hint is None else hint).hex()
    if hint is not None:
        return hint
    return True if isinstance(value_of(number), torch.SymBool) else 1


@dataclass
class KernelCall:
    """A segment's call of its kernel. `numbers` are the nodes whose values its signature takes."""

    segment: Segment
    callee: Callee
    arrays: Sequence[Node | None]  # None for the array that only carries sizes
    outputs: Sequence[Node]
    numbers: Sequence[Node]
    record: Fused

    @property
    def is_users(self) -> bool:
        return not isinstance(self.callee.kernel, _SegmentKernel)


def call_for(flow: Dataflow, segment: Segment, symbols: dict[Any, Node]) -> KernelCall:
    backend = backend_for(device_of(segment))
    if flow.formulas[segment[0]].kind is Kind.CALL:
        return _users_call(segment, symbols, backend)
    sources = Sources(flow, segment)
    ops = [op_name(node) for node, x in sources.formulas.items() if not (x.is_view or x.kind is Kind.ITEM)]
    record = Fused(ops, sources.kernel())
    arrays: Sequence[Node | None] = [None, *sources.arrays] if sources.sizes else sources.arrays
    numbers = [*(symbols[symbol] for symbol in sources.symbols), *sources.numbers]
    callee = _callee(record.source, sources.signature(), backend)
    return KernelCall(segment, callee, arrays, sources.outputs, numbers, record)


def _users_call(segment: Segment, symbols: dict[Any, Node], backend: Backend) -> KernelCall:
    node, *items = segment
    call = call_of(node)
    assert call
    kernel, args, constants = call
    arrays, outputs = list(filter(is_tensor, args)), sorted(items, key=lambda item: item.args[1]) or [node]
    scalars = [x for x in args if isinstance(x, torch.fx.Node) and not is_tensor(x)]
    sizes = sorted({symbol for item in (*arrays, *outputs) for symbol in symbols_in(item)}, key=str)

    def argument(i: int, item: Any) -> str:
        if is_tensor(item):
            return spell_layout(item, shape_of(item), strides_of(item))
        return spell_number(item, f"x{i}") if isinstance(item, torch.fx.Node) else f"fixed[{i}]"

    parameters = [*map(spell, sizes), *(f"x{i}" for i, x in enumerate(args) if any(x is y for y in scalars))]
    results = [f"({spell_all(shape_of(item))}, {spell_dtype(item)})" for item in outputs]
    text = spell_signature(parameters, list(itertools.starmap(argument, enumerate(args))), results)
    callee = Callee(kernel, constants, eval(text, GLOBALS | {"fixed": args}), backend)
    record = Fused([op_name(node)], f"# the kernel `{kernel.__name__}`, as it was written\n")
    return KernelCall(segment, callee, arrays, outputs, [*map(symbols.__getitem__, sizes), *scalars], record)


def compile_calls(calls: Sequence[KernelCall]) -> None:
    """Fills in each record. A kernel's calls are taken in turn, since they may share a variant."""
    by_kernel = defaultdict(list)
    for call in calls:
        by_kernel[call.callee.kernel].append((call, tuple(map(example_of, call.numbers))))
    longest_first = sorted(by_kernel.values(), key=lambda own: -len(own[0][0].record.source))
    with _disable_current_modes():
        overlap([functools.partial(_compile, own) for own in longest_first], Compiling.lock)


def _compile(calls: Sequence[tuple[KernelCall, tuple[Any, ...]]]) -> None:
    failures: dict[Callee, str] = {}
    for call, example in calls:
        callee, record = call.callee, call.record
        if callee not in failures:
            try:
                callee.bind(example)
            except tkdsl.Error as failure:
                _log.warning("leaving to torch a kernel that did not compile:\n%s%s", record.source, failure)
                failures[callee] = str(failure)
        record.failure, record.warnings = failures.get(callee), getattr(callee.kernel, "warnings", ())
        record.compile = functools.partial(callee.build_for, example)
