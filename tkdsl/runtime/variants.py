"""One compiled version of a kernel, and the test of whether it suits a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tkdsl.backends.interface import Call, Executable, View
from tkdsl.backends.interpreter.bounds import BoundsCheck
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.frontend.constants import Dependencies
from tkdsl.frontend.kernel import written_parameters
from tkdsl.ir.core import Function, Value
from tkdsl.runtime.arguments import Formals, Given, Scalar
from tkdsl.runtime.arrays import allocate_like


@dataclass
class Variant:
    formals: Formals
    dependencies: Dependencies
    function: Function  # as parsed
    twins: dict[int, int]
    executable: Executable | None = None

    def __post_init__(self) -> None:
        self.check_bounds = BoundsCheck(self.function)
        values = [argument.value for argument in self.formals.arguments]
        self.sources = [values.index(value) for value in dict.fromkeys(values) if value]
        stored = written_parameters(self.function)
        self.written = [i for i, parameter in zip(self.sources, self.function.parameters) if parameter in stored]

    def suits(self, sizes: dict[Value, Any]) -> bool:
        return all(guard.holds(sizes) for guard in self.formals.assumptions.guards)

    def check(self, sizes: dict[Value, Any]) -> None:
        if self.function.checks.ops:
            Evaluator(sizes).run(self.function.checks)
        self.check_bounds(sizes)

    def run(self, given: Sequence[Given], sizes: dict[Value, Any]) -> Any:
        assert self.executable is not None
        arguments = [item.number if isinstance(item, Scalar) else item for item in map(given.__getitem__, self.sources)]
        model = next((item for item in given if isinstance(item, View)), None)
        results = self.executable(Call(arguments, sizes, functools.partial(allocate_like, model)))
        arrays = tuple(view.owner for view in results)
        return arrays[0] if self.function.body.ops[-1]["single"] else arrays or None
