"""The program that a framework's `vmap` runs in place of a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.kernel import Argument
from tkdsl.ir.core import Function, Memory, Value
from tkdsl.ir.sizes import as_symbol
from tkdsl.lowering.vmap.transform import vmap
from tkdsl.runtime.arguments import Formals
from tkdsl.runtime.derived import unpinned
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant


class Batched(Dispatcher):
    """Calls `inner` for every item of a batch. `axes` has the batch's axis in each argument, or None to share it."""

    def __init__(self, inner: Dispatcher, axes: tuple[int | None, ...]) -> None:
        super().__init__(inner._names, unpinned(inner), inner.strict)
        self.__name__, self.inner, self.axes, self._backward = inner.__name__, inner, axes, inner._backward

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        arguments, counts = list(formals.arguments), list[Any]()
        for i, axis in enumerate(self.axes):
            if axis is not None and (whole := arguments[i].value):
                shape = (*whole.shape[:axis], *whole.shape[axis + 1 :])
                arguments[i] = Argument(Value(Memory(whole.dtype, shape), whole.name))
                counts.append(as_symbol(whole.shape[axis]))
        for name, argument in zip(self._names, arguments):
            if argument.value and any(as_symbol(size) in counts for size in argument.value.shape):
                message = f"the kernel writes the array that `{name}` is, which `vmap` also maps over in another way"
                raise ArgumentError(message, hint=f"pass a copy for `{name}`")
        for count in counts[1:]:
            formals.assumptions.require(count.size, "==", counts[0].size)
        item = Formals(arguments, [size for size in formals.sizes if size not in counts], formals.assumptions)
        present = [(argument.value, axis) for argument, axis in zip(formals.arguments, self.axes) if argument.value]
        # A user's backward is mapped over the results, so it needs each item's own.
        function = self.inner._parse(item, constants, dependencies)
        function = vmap(function, [axis for _, axis in present], counts[0], batches_all=bool(self._backward))
        for parameter, (whole, _) in zip(function.parameters, present):
            parameter.type = replace(whole.type, shape=parameter.shape)
        return function


def batched(kernel: Dispatcher, axes: Sequence[int | None]) -> Batched:
    if (key := ("batched", tuple(axes), kernel._backward)) not in kernel._derived:
        kernel._derived.setdefault(key, Batched(kernel, tuple(axes)))
    found: Batched = kernel._derived[key]
    return found


def result_axes(variant: Variant) -> list[int | None]:
    """Where each result of a `Batched` program has the batch's axis."""
    return [0 if is_batched else None for is_batched in variant.function.body.ops[-1]["batched"]]
