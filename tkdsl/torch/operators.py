"""Kernels as custom operators, whose schemas and shapes come from the IR."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tkdsl.errors import ArgumentError
from tkdsl.frontend.constants import freeze
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.text import to_text
from tkdsl.runtime.backward_rules import as_tuple
from tkdsl.runtime.batched import batched, result_axes
from tkdsl.runtime.dispatch import Compiling, Dispatcher
from tkdsl.runtime.variants import Variant
from tkdsl.torch.aliases import aliased_as_traced, find_tensor_twins
from tkdsl.torch.autograd import call_with_gradients, is_tracked
from tkdsl.torch.shapes import empty_results, variant_for

_SCALARS = {Kind.BOOL: "bool", Kind.INTEGER: "SymInt", Kind.FLOAT: "Scalar"}  # a `float` cannot be symbolic
_SCALARS[Kind.COMPLEX] = "Scalar"
_library = torch.library.Library("tkdsl", "FRAGMENT")
_by_overload: dict[Any, Operator] = {}


def operator(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The custom operator that stands for this call in torch's graphs. It takes all the run-time arguments."""
    if not isinstance(kernel, Dispatcher):
        raise ArgumentError(f"`{type(kernel).__name__}` is no kernel", hint="decorate the function with `@tk.kernel`")
    return operator_for(kernel, *kernel._bind(args, kwargs)).overload


def call_of(node: torch.fx.Node) -> tuple[Dispatcher, list[Any], dict[str, Any]] | None:
    """The kernel that a graph's node calls, with its run-time arguments and its constants. None for any other node."""
    found = _by_overload.get(node.target) if node.op == "call_function" else None
    return (found.kernel, found._restored(node.args), found.constants) if found else None


def operator_for(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Operator:
    variant = variant_for(kernel, args, constants)
    scalars = tuple(type(item) if isinstance(item, np.generic) else None for item in args)
    schema, twins = _schema(kernel, variant, args), find_tensor_twins(args, variant.written)
    key = schema, scalars, variant.returns_one, tuple(twins.items()), freeze(constants)
    with Compiling.lock:
        if key not in kernel._derived:
            kernel._derived[key] = Operator(kernel, constants, variant, schema, scalars, twins)
    found: Operator = kernel._derived[key]
    return found


def _schema(kernel: Dispatcher, variant: Variant, args: Sequence[Any]) -> str:
    parameters = []
    for i, (name, argument, item) in enumerate(zip(kernel._names, variant.formals.arguments, args)):
        if isinstance(item, torch.Tensor):
            kind = f"Tensor(a{i}!)" if i in variant.written else "Tensor"
        else:
            kind = _SCALARS[argument.value.dtype.kind] if argument.value else "Tensor?"
        parameters.append(f"{kind} {name if name.isascii() else f'argument_{i}'}")
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(variant.function.body.yielded))})"


def _unused_name(kernel: Dispatcher, variant: Variant, twins: dict[int, int]) -> str:
    """Compilers' caches outlive the process and know an operator only by its name, so that holds a digest of the IR."""
    digest = hashlib.sha256(f"{to_text(variant.function)}{twins}".encode()).hexdigest()[:8]
    name = f"{re.sub('[^A-Za-z0-9_]', '', kernel.__name__).lstrip('0123456789_') or 'kernel'}_{digest}"
    names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
    return next(name for name in names if not hasattr(torch.ops.tkdsl, name))


class Operator:
    """One for each set of constants. `scalars` has the type of each NumPy scalar, which a schema cannot hold."""

    def __init__(
        self,
        kernel: Dispatcher,
        constants: dict[str, Any],
        variant: Variant,
        schema: str,
        scalars: Sequence[Any],
        twins: dict[int, int],
    ) -> None:
        self.kernel, self.constants, self.scalars = kernel, constants, scalars
        self.is_tuple_of_one = len(variant.function.body.yielded) == 1 and not variant.returns_one
        self.written, self.twins = variant.written, twins
        name = _unused_name(kernel, variant, twins)
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.tkdsl, name).default
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._track, "Autograd")
        _library._register_fake(name, self._infer)
        torch.library.register_vmap(self.overload, self._map, lib=_library)
        _by_overload[self.overload] = self

    def __call__(self, args: Sequence[Any]) -> Any:
        result = self.overload(*(item.item() if kind else item for kind, item in zip(self.scalars, args)))
        return (result,) if self.is_tuple_of_one else result

    def _restored(self, args: Sequence[Any]) -> list[Any]:
        return [kind(item) if kind else item for kind, item in zip(self.scalars, args)]

    def _run(self, *args: Any) -> Any:
        restored = self._restored(args)
        if self.written:
            restored = aliased_as_traced(restored, self.written, self.twins)
        result = self.kernel._call(restored, self.constants, beneath_torch=True)
        if not any(isinstance(item, torch.Tensor) for item in args):
            result = torch.utils._pytree.tree_map_only(np.ndarray, torch.from_numpy, result)
        return result[0] if self.is_tuple_of_one else result

    def _track(self, *args: Any) -> Any:
        if is_tracked(args):
            result = call_with_gradients(self.kernel, self._restored(args), self.constants)
            return result[0] if self.is_tuple_of_one else result
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*args)

    def _map(self, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        program, restored = batched(self.kernel, axes), self._restored(args)
        results = as_tuple(operator_for(program, restored, self.constants)(restored))
        along = tuple(result_axes(variant_for(program, restored, self.constants)))
        return (results[0], along[0]) if len(results) == 1 else (results or None, along or None)

    def _infer(self, *args: Any) -> Any:
        restored = self._restored(args)
        results = empty_results(variant_for(self.kernel, restored, self.constants), restored)
        return results[0] if len(results) == 1 else tuple(results) or None
