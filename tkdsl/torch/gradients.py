"""How a call's gradient is found: by the user's rule, from the IR, or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tkdsl.errors import CompileError
from tkdsl.runtime.backward_rules import Rule, as_tuple, batched_rule, supplied_rule
from tkdsl.runtime.batched import Batched
from tkdsl.runtime.derived import Derivative, derivative_of
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.loaded import Loaded
from tkdsl.runtime.variants import Variant
from tkdsl.torch.shapes import variant_for


@dataclass
class Gradient:
    """The gradient by the arguments that `wanted` numbers."""

    kernel: Dispatcher
    constants: dict[str, Any]
    variant: Variant
    wanted: tuple[int, ...]

    def forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The kernel's results, and then anything else that `backward` needs."""
        return as_tuple(self.kernel._call(args, self.constants))

    def keeps(self, position: int) -> bool:
        """Whether `backward` reads this one of the arguments and outputs, numbered together."""
        return True

    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        """One for each of `wanted`. There is one of `grads` for each output, None where nothing used it."""
        raise NotImplementedError


def gradient_for(
    kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any], variant: Variant, wanted: tuple[int, ...]
) -> Gradient:
    if kernel._backward:
        return Supplied(kernel, constants, variant, wanted)
    if torch.compiler.is_exporting():
        return Deferred(kernel, constants, variant, wanted)
    return _derived(kernel, args, constants, variant, wanted)


def _derived(
    kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any], variant: Variant, wanted: tuple[int, ...]
) -> Gradient:
    on_device = args[wanted[0]].is_cuda
    found = derivative_of(kernel, variant, wanted, on_device, lambda: variant_for(kernel, args, constants))
    if isinstance(found, str):
        return Missing(kernel, constants, variant, wanted, found)
    return Derived(kernel, constants, variant, wanted, found)


def is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _or_zeros(grad: Any, output: Any) -> Any:
    """The gradient, or zeros for None. It is made dense, since no vector load or TMA can read a sum's broadcast one."""
    if grad is None:
        return torch.zeros_like(output) if is_inexact(output) else None
    grad = grad.resolve_conj()
    return grad.contiguous() if 0 in [stride for stride in grad.stride() if isinstance(stride, int)] else grad


class Supplied(Gradient):
    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        rule = rule_of(self.kernel, self.constants, self.variant)
        gradients = rule(self.wanted, args, outputs, list(map(_or_zeros, grads, outputs)))
        return [gradients.get(i) for i in self.wanted]


def rule_of(kernel: Dispatcher, constants: dict[str, Any], variant: Variant) -> Rule:
    if isinstance(kernel, Batched):
        return batched_rule(rule_of(kernel.inner, constants, variant), kernel.axes, torch.vmap, torch.moveaxis)
    if isinstance(kernel, Loaded) and kernel._backward:
        return kernel._backward
    return supplied_rule(kernel, constants, variant, torch.Tensor)


class Deferred(Gradient):
    """Derives the gradient only if it is asked for. Deriving assumes things of sizes, which export must leave open."""

    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        derived = _derived(self.kernel, args, self.constants, self.variant, self.wanted)
        return derived.backward(args, derived.forward(args), grads)


@torch.library.custom_op("tkdsl::no_gradient", mutates_args=())
def _no_gradient(grad: torch.Tensor, reason: str) -> torch.Tensor:
    raise CompileError(reason)


_no_gradient.register_fake(lambda grad, reason: grad.new_empty(()))


def refuse(reason: str, grad: Any, likes: Sequence[Any]) -> list[Any]:
    """Raises. Compilers trace a backward pass that may never run, so in their graphs it raises only when it does."""
    if type(grad) is torch.Tensor:
        raise CompileError(reason)
    never = _no_gradient(grad, reason)
    return [never.to(like.dtype).expand(like.shape) for like in likes]


@dataclass
class Missing(Gradient):
    reason: str

    def keeps(self, position: int) -> bool:
        return False

    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        return refuse(self.reason, next(grad for grad in grads if grad is not None), [args[i] for i in self.wanted])


@dataclass
class Derived(Gradient):
    derivative: Derivative

    def _present(self, args: Sequence[Any]) -> list[Any]:
        return [args[i] for i in self.variant.sources]

    def forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return as_tuple(self.derivative.forwards._call(self._present(args), {}))

    def keeps(self, position: int) -> bool:
        output = position - len(self.kernel._names)
        return output < 0 or len(self.variant.sources) + output in self.derivative.reads

    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(grads[: self.derivative.results], outputs)
        cotangents = [_or_zeros(grad, output) for grad, output in pairs if is_inexact(output)]
        if torch.is_grad_enabled():  # for a second derivative, the statistics are results in their own right
            outputs = self.forward(args)
        return as_tuple(self.derivative.backwards._call([*self._present(args), *outputs, *cotangents], {}))
