"""How a call's gradient is found: by the user's rule, from the IR, or not at all."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tkdsl.errors import ArgumentError, BackendError, CompileError
from tkdsl.lowering.autodiff import differentiate
from tkdsl.lowering.chip import HOPPER, Chip
from tkdsl.runtime.backends import chip_of, default_name, find_backend
from tkdsl.runtime.derived import Program
from tkdsl.runtime.dispatch import Compiling, Dispatcher
from tkdsl.runtime.variants import Variant
from tkdsl.torch.shapes import variant_for


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple | list) else () if returned is None else (returned,)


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
    on_device = args[wanted[0]].is_cuda
    if (key := (variant, wanted, on_device)) not in kernel._for_torch:
        try:
            with Compiling.lock:
                kernel._for_torch[key] = Derived(kernel, constants, variant, wanted, _chip_for(kernel, on_device))
        except CompileError as error:
            kernel._for_torch[key] = Missing(kernel, constants, variant, wanted, str(error))
        # Deriving may add guards, which torch must learn of, and which only an earlier call may have met.
        return gradient_for(kernel, args, constants, variant_for(kernel, args, constants), wanted)
    found: Gradient = kernel._for_torch[key]
    return found


def _chip_for(kernel: Dispatcher, on_device: bool) -> Chip | None:
    try:
        return chip_of(kernel._backend or find_backend(default_name(on_device)))
    except BackendError:  # A graph may be traced for a GPU that is not there.
        return HOPPER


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
        rule, names = self.kernel._backward, self.kernel._names
        assert rule is not None
        accepted = inspect.signature(rule).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        constants = {name: value for name, value in self.constants.items() if takes_all or name in accepted}
        pair = tuple(map(_or_zeros, grads, outputs)), tuple(outputs)
        given = as_tuple(rule(*((x[0] for x in pair) if self.variant.returns_one else pair), *args, **constants))
        if not max(self.wanted) < len(given) <= len(args):
            hint = f"return a tensor or None for each of {', '.join(names)}"
            raise self._fault(f"gave {len(given)} gradients for {len(args)} arguments", hint)
        for i in (i for i in self.wanted if given[i] is not None):
            if not isinstance(given[i], torch.Tensor) or given[i].shape != args[i].shape:
                found = list(given[i].shape) if isinstance(given[i], torch.Tensor) else f"a `{type(given[i]).__name__}`"
                hint = "a gradient is a tensor with its argument's shape"
                raise self._fault(f"gave {found} for `{names[i]}`, which is {list(args[i].shape)}", hint)
        return [given[i] for i in self.wanted]

    def _fault(self, problem: str, hint: str) -> ArgumentError:
        return ArgumentError(
            f"the backward of `{self.kernel.__name__}` {problem}", self.variant.function.location, hint
        )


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


class Derived(Gradient):
    """A gradient by autodiff. The forward saves a few statistics, from which the backward recomputes the rest."""

    def __init__(
        self,
        kernel: Dispatcher,
        constants: dict[str, Any],
        variant: Variant,
        wanted: tuple[int, ...],
        chip: Chip | None,
    ) -> None:
        super().__init__(kernel, constants, variant, wanted)
        parameters = [variant.sources.index(i) for i in wanted]
        derived = differentiate(variant.function, parameters, None, variant.formals.assumptions, chip)
        backend: Any = kernel._backend
        unpinned = backend and replace(backend, pins=())  # a schedule is for the forward's loops
        self.forwards = Program(derived.forward, f"{kernel.__name__}_forward", kernel, variant, backend)
        self.backwards = Program(derived.backward, f"{kernel.__name__}_backward", kernel, variant, unpinned)
        self.results, self.reads = len(variant.function.body.yielded), derived.reads

    def _present(self, args: Sequence[Any]) -> list[Any]:
        return [args[i] for i in self.variant.sources]

    def forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return as_tuple(self.forwards._call(self._present(args), {}))

    def keeps(self, position: int) -> bool:
        output = position - len(self.kernel._names)
        return output < 0 or len(self.variant.sources) + output in self.reads

    def backward(self, args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(grads[: self.results], outputs)
        cotangents = [_or_zeros(grad, output) for grad, output in pairs if is_inexact(output)]
        if torch.is_grad_enabled():  # for a second derivative, the statistics are results in their own right
            outputs = self.forward(args)
        return as_tuple(self.backwards._call([*self._present(args), *outputs, *cotangents], {}))
