"""Dynamo guards that retrace a graph when a constant that a kernel read changes in a way that the graph would miss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from tkdsl.errors import Error
from tkdsl.frontend.calls import is_inlined
from tkdsl.frontend.constants import cell_contents
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.sizes import symbols
from tkdsl.ir.text import to_text
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant
from tkdsl.torch.autograd import is_tracked
from tkdsl.torch.shapes import described, preview


def guard_constants(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> None:
    """An operator looks at the constants on each call, so only the arrays that it makes and writes have to stay alike.

    A gradient has its constants built in, whether it is derived or traced from the user's rule.
    """
    given = described(kernel, args)
    variant = preview(kernel, given, constants)
    unchanged, interface, has_gradient = variant.dependencies.unchanged, _interface(variant), is_tracked(args)

    def holds(_: Any) -> bool:
        try:
            return unchanged() or (not has_gradient and _interface(preview(kernel, given, constants)) == interface)
        except Error:  # tracing reports it
            return False

    install_guard(holds, f"the constants of the kernel {kernel.__name__} are unchanged")
    if has_gradient and kernel._backward:
        rule = Dependencies()
        _watch(kernel._backward, rule, set())
        install_guard(lambda _: rule.unchanged(), f"the constants of the backward of {kernel.__name__} are unchanged")


def _watch(function: Any, dependencies: Dependencies, seen: set[Any]) -> None:
    """Watch the variables and attributes that a plain function names, and those that its helpers name."""
    function = getattr(function, "__func__", getattr(function, "func", function))
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    names, module = _names_in(function.__code__), function.__globals__
    found = [dependencies.read(module, name, partial(module.get, name)) for name in names if name in module]
    found += [dependencies.read(cell, "", partial(cell_contents, cell)) for cell in function.__closure__ or ()]
    visited = set()
    for item in found:
        if isinstance(item, FunctionType) and is_inlined(item):
            _watch(item, dependencies, seen)
        elif item is not torch and id(item) not in visited:
            visited.add(id(item))
            own = getattr(item, "__dict__", {})
            found += [dependencies.read(item, name, partial(own.get, name)) for name in names if name in own]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _interface(variant: Variant) -> Any:
    results = [(result.dtype, repr(result.shape)) for result in variant.function.body.yielded]
    lengths = (size for result in variant.function.body.yielded for size in result.shape)
    is_computed = any(getattr(symbol, "producer", None) for size in lengths for symbol in symbols(size))
    program = is_computed and to_text(variant.function)  # no formula gives such a size
    return results, program, variant.returns_one, variant.written, repr(variant.formals.assumptions.guards)


def install_guard(holds: Callable[[Any], bool], description: str) -> None:
    """Torch has no public way to add a guard. Its own on global state are added like this."""
    from torch._dynamo import guards
    from torch._dynamo.source import GlobalStateSource

    def tkdsl_constants(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, [description], guard.user_stack)

    guards.install_guard(GlobalStateSource().make_guard(tkdsl_constants))
