"""Calls with lists of tensors that autograd or a tracer has to see."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tkdsl.errors import ArgumentError
from tkdsl.frontend.constants import freeze
from tkdsl.ir.text import to_text
from tkdsl.language.values import same_kind
from tkdsl.runtime.dispatch import Compiling
from tkdsl.runtime.interop.torch_tensors import need_operator, with_original_builtins
from tkdsl.runtime.kernel import Kernel
from tkdsl.runtime.lists import calls
from tkdsl.runtime.lists.plans import OWN, Binding, bind, is_list
from tkdsl.runtime.lists.steps import Arrays, Caller, Steps, call_program
from tkdsl.torch.autograd import is_tracked, is_trained, refuse_gradient, requires_grad
from tkdsl.torch.gradients import is_inexact
from tkdsl.torch.guards import install_guard
from tkdsl.torch.shapes import describe_tensor, empty_results, specialised, variant_for

_library = torch.library.Library("tkdsl", "FRAGMENT")


@with_original_builtins
def call(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any], is_guarded: bool = False) -> Any:
    """An optimizer's step, and a call that needs no gradient, run in batches. Autograd sees any other by member."""
    constants, items = specialised(constants), calls.leaves(args)
    with _untracked(not torch.compiler.is_exporting()):
        has_memory = not need_operator(items)
        key, words = calls.read(args, constants) if has_memory else (None, [])
        found = calls.find(kernel, key, args, words)
    binding = found.binding if found else _binding(kernel, args, constants)
    if is_guarded:
        unchanged = binding.plan.dependencies.unchanged
        install_guard(lambda _: unchanged(), f"the constants of the kernel {kernel.__name__} are unchanged")
    written = _written(binding, args)
    tracked = [x for x in items if requires_grad(x)] if is_tracked(items) else []
    if tracked and not any(map(is_trained, written)):
        if kernel._backward:
            hint = "leave it out, and the gradient is derived; or call the kernel from a `torch.autograd.Function`"
            raise ArgumentError(f"the backward of `{kernel.__name__}` cannot take lists", binding.plan.location, hint)
        return _member_by_member(kernel, binding, args, call_program)
    with _untracked(bool(tracked)):
        if has_memory:
            result = found.run(args, words) if found else calls.call_on_memory(kernel, args, constants)
        elif torch._C._are_functorch_transforms_active() or torch.compiler.is_exporting():
            result = _member_by_member(kernel, binding, args, call_program)
        else:
            result = _through_operator(kernel, binding, args, constants)
    stale = [x for x in written if x.requires_grad and not is_trained(x)] + pytree.tree_leaves(result)
    for tensor in (x for x in stale if tracked and isinstance(x, torch.Tensor) and is_inexact(x)):
        reason = f"`{kernel.__name__}` updates parameters, so what it returns or overwrites has no gradient"
        refuse_gradient(tensor, reason, tracked)
    return result


def _untracked(is_needed: bool) -> Any:
    """Export records each change of the mode, and cannot load a needless one."""
    return torch.no_grad() if is_needed else contextlib.nullcontext()


def _binding(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Binding:
    given = calls.described(kernel, args, describe_tensor)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return bind(kernel, given, constants)


def _written(binding: Binding, args: Sequence[Any]) -> list[torch.Tensor]:
    plan, found = binding.plan, list[Any]()
    for value in plan.written:
        positions = binding.positions[plan.kinds[value][1]] if plan.places[value].member is OWN else [0]
        found += [plan.places[value].of(args, position) for position in positions]
    return [item for item in found if isinstance(item, torch.Tensor)]


def _member_by_member(kernel: Kernel, binding: Binding, args: Sequence[Any], call: Caller) -> Any:
    given = calls.described(kernel, args, describe_tensor)
    steps = Steps(kernel, binding, given, None, None if binding.plan.written else ())
    return steps.run(Arrays(binding, args, call=call))


def _empty_results(kernel: Kernel, binding: Binding, args: Sequence[Any]) -> Any:
    plan = binding.plan
    if plan.parsed.returned is None:
        return None
    if any(guard.relation == "<=" for own in (plan.shared, *plan.conditions.values()) for guard in own.guards):
        specialised([tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in calls.leaves(args)])
    return _member_by_member(
        kernel, binding, args, lambda program, own: empty_results(variant_for(program, own, {}), own)
    )


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]


def _type_of(item: Any, name: str, annotation: str) -> str:
    members = item if is_list(item) else [item]
    if all(member is None or isinstance(member, torch.Tensor) for member in members):
        kind = f"Tensor{annotation}{'?' if any(member is None for member in members) else ''}"
    elif not any(member is None or hasattr(member, "__dlpack__") for member in members):
        kind = "Scalar"
    else:
        raise ArgumentError(f"torch cannot trace `{name}`", hint="give a list only tensors and None, or only numbers")
    return kind + ("[]" if is_list(item) else "")


def _through_operator(kernel: Kernel, binding: Binding, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """The whole call is one node of the graph, however long the lists are."""
    written = {binding.plan.places[value].argument for value in binding.plan.written}
    types = [_type_of(x, name, f"(a{i}!)" * (i in written)) for i, (x, name) in enumerate(zip(args, kernel._names))]
    with _disable_current_modes():
        leaves, form = pytree.tree_flatten(
            _empty_results(kernel, binding, pytree.tree_map_only(torch.Tensor, _meta, list(args)))
        )
    parameters = ", ".join(f"{kind} argument_{i}" for i, kind in enumerate(types))
    schema = f"({parameters}) -> ({', '.join(['Tensor'] * len(_tensors(leaves)))})"
    # A schema holds neither the kinds of sequence nor NumPy's scalar types.
    models = tuple(
        same_kind(x, [None] * len(x)) if is_list(x) else type(x) if isinstance(x, np.generic) else None for x in args
    )
    key = "lists", schema, binding.plan, freeze((models, constants))
    with Compiling.lock:
        if key not in kernel._derived:
            kernel._derived[key] = _define(kernel, binding, schema, models, constants)
    made = kernel._derived[key](
        *(list(x) if is_list(x) else x.item() if isinstance(x, np.generic) else x for x in args)
    )
    results = iter(_tensors(made))
    return pytree.tree_unflatten([None if leaf is None else next(results) for leaf in leaves], form)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(describe_tensor(tensor, "").shape, dtype=tensor.dtype, device="meta")  # type: ignore[union-attr]


def _define(kernel: Kernel, binding: Binding, schema: str, models: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Compilers' caches outlive the process and know an operator only by its name, so that holds a digest of the IR."""
    texts = [to_text(part.function) for stage in binding.plan.parsed.stages(True) for part in stage.parts if part]
    digest = hashlib.sha256(f"{texts}{schema}".encode()).hexdigest()[:8]
    stem = f"lists_{re.sub('[^A-Za-z0-9_]', '', kernel.__name__)}_{digest}"
    name = next(name for i in itertools.count() if not hasattr(torch.ops.tkdsl, name := f"{stem}_{i}"))

    def restored(args: Sequence[Any]) -> list[Any]:
        return [same_kind(like, x) if is_list(like) else like(x) if like else x for like, x in zip(models, args)]

    def flat(result: Any) -> Any:
        tensors = _tensors(result)
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def infer(*args: Any) -> Any:
        own = restored(args)
        return flat(_empty_results(kernel, _binding(kernel, own, constants), own))

    def run(*args: Any) -> Any:
        with torch.no_grad():
            return flat(calls.call_on_memory(kernel, restored(args), constants))

    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library._register_fake(name, infer)
    return getattr(torch.ops.tkdsl, name).default
