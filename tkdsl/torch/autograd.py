"""Puts a kernel's call into autograd's graph."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad

from tkdsl.errors import ArgumentError
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.torch.gradients import Gradient, gradient_for, is_inexact, refuse
from tkdsl.torch.shapes import variant_for


def is_tracked(args: Sequence[Any]) -> bool:
    tensors = [item for item in args if isinstance(item, torch.Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        _refuse_forward_mode()
    return torch.is_grad_enabled() and any(map(requires_grad, tensors))


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise ArgumentError("a kernel has no forward-mode derivative", hint="use `backward`, `grad`, `vjp` or `jacrev`")


def requires_grad(item: Any) -> bool:
    """A batched tensor says that it needs no gradient, even if the tensor that it wraps does."""
    if not isinstance(item, torch.Tensor):
        return False
    while not item.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(item):
        item = torch._C._functorch.get_unwrapped(item)
    return bool(item.requires_grad)


def call_with_gradients(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    variant = variant_for(kernel, args, constants)
    tracked = [item for item in args if isinstance(item, torch.Tensor) and item.requires_grad]
    is_a_step = any(is_trained(args[i]) for i in variant.written)
    for i in (i for i in variant.written if is_inexact(args[i]) and not is_trained(args[i])):
        if args[i].requires_grad or not is_a_step:  # an optimiser's own state stays out of the graph
            reason = (
                f"`{kernel._names[i]}` has no gradient after `{kernel.__name__}` has written to it\n"
                "hint: return a new array instead, or call the kernel under `torch.no_grad()`"
            )
            refuse_gradient(args[i], reason, tracked)
    wanted = tuple(i for i, item in enumerate(args) if requires_grad(item))
    if not (count := len(variant.function.body.yielded)):
        with torch.no_grad():
            return kernel._call(args, constants)
    results = _Call.apply(gradient_for(kernel, args, constants, variant, wanted), *args)
    return results[0] if variant.returns_one else results[:count]


def refuse_gradient(tensor: Any, reason: str, tracked: Sequence[Any]) -> None:
    _Overwritten.apply(tensor, reason, *(item for item in tracked if item is not tensor))


def is_trained(tensor: Any) -> bool:
    """A kernel that writes to such a tensor is an optimiser's step, which is no part of any graph."""
    whole = tensor if tensor._base is None else tensor._base
    return bool(whole.is_leaf and whole.requires_grad)


class _Metadata(NamedTuple):
    """The metadata of a tensor whose elements the backward pass does not read."""

    shape: Any
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Any) -> _Metadata:
        return _Metadata(tensor.shape, tensor.dtype, tensor.device)

    def stand_in(self) -> Any:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


class _Call(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse_forward_mode)  # Beneath a `grad`, as in `hessian`, no tangent shows until now.

    @staticmethod
    def forward(gradient: Gradient, *args: Any) -> tuple[Any, ...]:
        return gradient.forward(args)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        gradient, *items = (*inputs, *outputs)
        tensors = [i for i, item in enumerate(items) if isinstance(item, torch.Tensor)]
        context.gradient, context.kept = gradient, list(filter(gradient.keeps, tensors))
        context.items = [_Metadata.of(item) if i in tensors else item for i, item in enumerate(items)]
        context.save_for_backward(*(items[i] for i in context.kept))
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        saved, arity = dict(zip(context.kept, context.saved_tensors)), len(context.items) - len(grads)
        found = {}
        if any(grad is not None for grad in grads):
            items = [
                saved[i] if i in saved else item.stand_in() if isinstance(item, _Metadata) else item
                for i, item in enumerate(context.items)
            ]
            found = dict(zip(context.gradient.wanted, context.gradient.backward(items[:arity], items[arity:], grads)))
        return None, *map(found.get, range(arity))


# Each `apply` asks for this, and working it out takes a tenth of a small call.
_Call.forward.__signature__ = inspect.signature(_Call.forward)  # type: ignore[attr-defined]


class _Overwritten(torch.autograd.Function):
    """Makes a tensor depend on `sources` in a way that has no gradient, so that asking for one is an error."""

    @staticmethod
    def forward(tensor: Any, reason: str, *sources: Any) -> Any:
        return tensor

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensor, context.reason, *sources = inputs
        context.inputs = list(map(_Metadata.of, (tensor, *sources)))
        context.mark_dirty(tensor)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, ...]:
        first, *rest = [None] * len(context.inputs) if grad is None else refuse(context.reason, grad, context.inputs)
        return first, None, *rest
