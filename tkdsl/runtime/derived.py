"""The programs that autodiff derives from a kernel, for a call or for a signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.core import Block, Function, Memory, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff import differentiate
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.gpu.host_scalars import layout_of_allocation
from tkdsl.runtime.arguments import Formals
from tkdsl.runtime.backends import chip_of
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant


class Program(Dispatcher):
    """IR that was derived from one variant of a kernel, for the calls that suit that variant."""

    def __init__(self, function: Function, name: str, kernel: Dispatcher, variant: Variant, backend: Any) -> None:
        names = [kernel._names[i] for i in variant.sources]
        names += [f"saved_{i}" for i in range(len(names), len(function.parameters))]
        super().__init__(names, backend, kernel.strict)
        self.__name__, self.function, self.sizes = name, function, variant.formals.sizes

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        """A copy over this call's symbols, with its layouts."""
        function, renamed = self.function, dict(zip(self.sizes, formals.sizes))
        copier = Rewriter(sizes={old: new.size for old, new in renamed.items()})
        pairs = [
            (old, argument.value) for old, argument in zip(function.parameters, formals.arguments) if argument.value
        ]
        for old, new in sorted(pairs, key=lambda pair: isinstance(pair[0].type, Memory)):  # shapes may name scalars
            is_array = isinstance(old.type, Memory)
            copier.bind(old, Value(replace(new.type, shape=copier.mapped(old.shape)), new.name) if is_array else new)
        with copier.inside(Block()) as checks:
            copier.visit_all(function.checks.ops)
        copier.visit_all(function.body.ops)
        parameters, sizes = [copier[old] for old in function.parameters], [renamed[old] for old in function.sizes]
        return replace(
            function, name=self.__name__, parameters=parameters, sizes=sizes, checks=checks, body=copier.block
        )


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
