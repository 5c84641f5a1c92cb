"""The programs that autodiff derives from a kernel, for a call or for a signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.errors import ArgumentError, BackendError, CompileError
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.core import Block, Function, Memory, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff import differentiate
from tkdsl.lowering.chip import HOPPER, Chip
from tkdsl.lowering.gpu.host_scalars import layout_of_allocation
from tkdsl.runtime.arguments import Formals
from tkdsl.runtime.backends import chip_of, default_name, find_backend
from tkdsl.runtime.dispatch import Compiling, Dispatcher
from tkdsl.runtime.variants import Variant


class Program(Dispatcher):
    """IR that was derived from one variant of a kernel, for the calls that suit that variant."""

    def __init__(self, function: Function, name: str, kernel: Dispatcher, variant: Variant, backend: Any) -> None:
        names = [kernel._names[i] for i in variant.sources]
        names += [f"saved_{i}" for i in range(len(names), len(function.parameters))]
        super().__init__(names, backend, kernel.strict)
        self.__name__, self.function, self.sizes = name, function, variant.formals.sizes

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        return replace(copy_for(formals, self.function, self.sizes), name=self.__name__)


def copy_for(formals: Formals, function: Function, lengths: Sequence[Value]) -> Function:
    """A copy over a call's symbols, with its layouts. `lengths` are the old symbols for the first arrays' axes."""
    renamed = dict(zip(lengths, formals.sizes))
    copier = Rewriter(sizes={old: new.size for old, new in renamed.items()})
    pairs = [(old, argument.value) for old, argument in zip(function.parameters, formals.arguments) if argument.value]
    for old, new in sorted(pairs, key=lambda pair: isinstance(pair[0].type, Memory)):  # shapes may name scalars
        is_array = isinstance(old.type, Memory)
        copier.bind(old, Value(replace(new.type, shape=copier.mapped(old.shape)), new.name) if is_array else new)
    with copier.inside(Block()) as checks:
        copier.visit_all(function.checks.ops)
    copier.visit_all(function.body.ops)
    parameters, sizes = [copier[old] for old in function.parameters], [renamed[old] for old in function.sizes]
    return replace(function, parameters=parameters, sizes=sizes, checks=checks, body=copier.block)


def unpinned(kernel: Dispatcher) -> Any:
    """The kernel's back end without its schedule, which is for the kernel's own loops."""
    backend: Any = kernel._backend
    return backend and replace(backend, pins=())


class Derivative:
    """`forwards` gives the kernel's `results`, and then a few statistics from which `backwards` recomputes the rest.

    That takes the arguments that are present, all that `forwards` gave, and the cotangent of each result of floats. It
    `reads` only some of those.
    """

    def __init__(self, kernel: Dispatcher, variant: Variant, wanted: Sequence[int], chip: Chip | None) -> None:
        parameters = [variant.sources.index(i) for i in wanted]
        derived = differentiate(variant.function, parameters, None, variant.formals.assumptions, chip)
        self.forwards = Program(derived.forward, f"{kernel.__name__}_forward", kernel, variant, kernel._backend)
        self.backwards = Program(derived.backward, f"{kernel.__name__}_backward", kernel, variant, unpinned(kernel))
        self.results, self.reads = len(variant.function.body.yielded), derived.reads


def derivative_of(
    kernel: Dispatcher, variant: Variant, wanted: tuple[int, ...], on_device: bool, find_again: Callable[[], Variant]
) -> Derivative | str:
    """By the arguments that `wanted` numbers; or else the reason why there is none."""
    while (key := (variant, wanted, on_device)) not in kernel._derived:
        try:
            with Compiling.lock:
                kernel._derived[key] = Derivative(kernel, variant, wanted, _chip_for(kernel, on_device))
        except CompileError as error:
            kernel._derived[key] = str(error)
        variant = find_again()  # Deriving may add guards, which only an earlier call may have met.
    found: Derivative | str = kernel._derived[key]
    return found


def _chip_for(kernel: Dispatcher, on_device: bool) -> Chip | None:
    try:
        return chip_of(kernel._backend or find_backend(default_name(on_device)))
    except BackendError:  # A graph may be traced for a GPU that is not there.
        return HOPPER


def wanted_parameters(kernel: Dispatcher, function: Function, gradient: Any) -> list[int]:
    """The positions of the parameters that `gradient` names. True means every array of floats."""
    if kernel._backward:
        message = f"`{kernel.__name__}` has a registered backward, so no derived one would run"
        raise ArgumentError(message, hint="compile the kernels that its backward calls")
    floats = {x.name: i for i, x in enumerate(function.parameters) if isinstance(x.type, Memory) and x.dtype.is_inexact}
    if not floats or not any(result.dtype.is_inexact for result in function.body.yielded):
        lacking = "returns" if floats else "takes"
        raise ArgumentError(f"`{kernel.__name__}` has no gradient: it {lacking} no array of floats", function.location)
    names = list(floats) if gradient is True else [gradient] if isinstance(gradient, str) else gradient
    hint = f"give True, or some of the names {', '.join(floats)}"
    for name in (name for name in names if name not in floats):
        raise ArgumentError(f"`{kernel.__name__}` takes no array of floats named `{name}`", hint=hint)
    return sorted({floats[name] for name in names})


def backward_for_signature(function: Function, formals: Formals, wanted: Sequence[int], backend: Any) -> Function:
    """The results, the saved statistics and the cotangents are taken to be contiguous, as a forward pass makes them."""
    chip = chip_of(backend) if backend else HOPPER
    backward, copier = differentiate(function, wanted, None, formals.assumptions, chip).backward, Rewriter()
    for old in backward.parameters[len(function.parameters) :]:
        assert isinstance(old.type, Memory)
        copier.bind(old, Value(layout_of_allocation(old.type, function, formals.assumptions), old.name))
    return copier.run(replace(backward, checks=function.checks))
