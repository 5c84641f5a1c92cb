"""Where the runtime hands over a call that has tracers among its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError
from tkdsl.jax import gradients  # noqa: F401  (for its rules)
from tkdsl.jax.narrowing import is_too_wide, with_narrow_results
from tkdsl.jax.primitive import Call, describe_value
from tkdsl.runtime.arguments import Given, holds_lists
from tkdsl.runtime.backward_rules import for_present, supplied_rule
from tkdsl.runtime.derived import Program
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.interop.jax_arrays import is_number, is_tracer
from tkdsl.runtime.kernel import Kernel
from tkdsl.runtime.lists import calls as lists
from tkdsl.runtime.lists.plans import bind
from tkdsl.runtime.lists.steps import Arrays, Steps
from tkdsl.runtime.variants import Variant


def call(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    if not holds_lists(args):
        return _on_arrays(kernel, args, constants)
    assert isinstance(kernel, Kernel)
    returned = _member_by_member(kernel, lists.described(kernel, args, _as_jax), constants)
    return jax.tree.map(lambda x: _on_arrays(_narrow, [x], {}) if is_too_wide(x.dtype) else x, returned)


@Kernel
def _narrow(result: Any) -> Any:
    """The call does the work, as it does for any kernel's results."""
    return result


def _on_arrays(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    args = list(map(_as_jax, args, kernel._names))
    variant, _ = kernel._preview(list(map(_describe, args, kernel._names)), constants)
    for i in variant.written:
        raise _immutable(kernel._names[i], variant.function.location)
    rule = for_present(supplied_rule(kernel, constants, variant, jax.Array), variant) if kernel._backward else None
    results = Call.make(_frozen(kernel, variant), [args[i] for i in variant.sources], rule)
    return results[0] if variant.returns_one else tuple(results) or None


def _as_jax(item: Any, name: str) -> Any:
    """NumPy's arrays may stand beside tracers, as they may in JAX's own functions."""
    if isinstance(item, np.ndarray):
        describe_value(item, name)  # Its error says more than JAX's.
        return jax.numpy.asarray(item)
    if is_tracer(item) and not isinstance(item, jax.Array):
        raise ArgumentError(f"`{name}` is a {jax.typeof(item)}, not an array", hint=f"pass `{name}[...]`")
    if hasattr(item, "__dlpack__") and not isinstance(item, jax.Array):
        message = f"`{name}` is a `{type(item).__name__}`, which JAX cannot trace"
        raise ArgumentError(message, hint="convert it with `jax.numpy.from_dlpack`")
    return item


def _describe(item: Any, name: str) -> Given:
    given = describe_value(item, name)
    return replace(given, weak=True) if isinstance(given, View) and is_number(item) else given


def _immutable(name: str, location: Any) -> ArgumentError:
    hint = "return a new array from the kernel"
    return ArgumentError(f"the kernel writes `{name}`, but JAX's arrays are immutable", location, hint)


def _frozen(kernel: Dispatcher, variant: Variant) -> Program:
    """The kernel as it was traced. A global that changes before XLA compiles it must not change its results' shapes."""
    if (key := (variant, "frozen", kernel._backward, is_too_wide(np.int64))) not in kernel._derived:
        program = Program(with_narrow_results(variant.function), kernel.__name__, kernel, variant, kernel._backend)
        program._backward = kernel._backward
        kernel._derived.setdefault(key, program)
    found: Program = kernel._derived[key]
    return found


def _member_by_member(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    given = lists.described(kernel, args, _describe)
    binding = bind(kernel, given, constants)
    plan = binding.plan
    for value in plan.written:
        raise _immutable(kernel._names[plan.places[value].argument], plan.location)
    if kernel._backward:
        hint = "leave it out, and the gradient is derived; or call the kernel from a `jax.custom_vjp`"
        raise ArgumentError(f"the backward of `{kernel.__name__}` cannot take lists", plan.location, hint)
    arrays = Arrays(binding, args, call=lambda program, own: _on_arrays(program, own, {}))
    with jax.enable_x64():  # One stage may pass such numbers to the next.
        return Steps(kernel, binding, given, None, ()).run(arrays)
