"""A kernel as a graph calls it: with arrays that have layouts but no memory yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tkdsl.backends.graphs import Step
from tkdsl.backends.interface import Backend, Shaped, View
from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import DType
from tkdsl.runtime.arguments import Given, describe
from tkdsl.runtime.backends import DEFAULT_GPU, find_backend
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.graphs.stepping import SteppedCall
from tkdsl.runtime.variants import Variant

if TYPE_CHECKING:
    from tkdsl.runtime.built import Built

MOST_REMEMBERED = 1024  # sets of sizes
APART = 1 << 48  # bytes between the made-up addresses of two arrays


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# From the numbers that vary between calls, to the arguments (layouts, scalars or None) and the expected results.
Signature = Callable[..., tuple[Sequence[Any], Sequence[Shaped]]]


class Callee:
    """All the calls of a kernel that have one signature, as those of repeated layers do."""

    def __init__(self, kernel: Dispatcher, constants: dict[str, Any], signature: Signature, backend: Backend) -> None:
        self.kernel, self.constants, self.signature, self.backend = kernel, constants, signature, backend
        self._bound: dict[Hashable, tuple[Step, Variant]] = {}

    def given(self, numbers: Sequence[Any], misalignments: Sequence[int] = ()) -> list[Given]:
        """`misalignments` has each array's address, modulo the width of a vector."""
        arguments, remaining = self.signature(*numbers)[0], iter(misalignments)
        return [
            View(None, (i + 1) * APART + next(remaining, 0), *item) if type(item) is Layout else describe(item, name)
            for i, (item, name) in enumerate(zip(arguments, self.kernel._names))
        ]

    def bind(self, numbers: tuple[Any, ...], misalignments: tuple[int, ...] = ()) -> tuple[Step, Variant]:
        """Compiles a variant, unless one suits these sizes already."""
        if (found := self._bound.get((numbers, misalignments))) and found[1].dependencies.unchanged():
            return found
        given = self.given(numbers, misalignments)
        variant, sizes = self.kernel._variant(given, self.constants, self.backend, self.kernel._build)
        call, expected = variant.call(given, sizes), self.signature(*numbers)[1]
        prepare = getattr(self.backend, "graph_step", None)
        step: Step = prepare(variant.executable, call) if prepare else SteppedCall(variant, call, expected)
        if list(map(_extent, step.results)) != list(map(_extent, expected)):
            message = f"the kernel gives {list(step.results)}, where its graph has room for {list(expected)}"
            raise CompileError(message, variant.function.location)
        if len(self._bound) >= MOST_REMEMBERED:
            self._bound.clear()
        self._bound[numbers, misalignments] = step, variant
        return step, variant

    def build_for(self, numbers: Sequence[Any], arch: str = DEFAULT_GPU) -> Built:
        """As `kernel.compile_for` does: for a GPU, with no need for one."""
        from tkdsl.runtime.built import Built

        backend: Any = find_backend("sim", arch)
        with self.kernel._compiling():
            variant, _ = self.kernel._checked(self.given(numbers), self.constants, backend)
            return Built(variant.function, variant.formals.assumptions, backend.machine(), backend.pins)


def _extent(array: Shaped) -> tuple[int, DType]:
    return math.prod(array[0]), array[1]
