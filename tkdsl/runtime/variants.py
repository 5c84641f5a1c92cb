"""One compiled version of a kernel, and the test of whether it suits a call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tkdsl.backends.cuda.launch.array_libraries import is_torch
from tkdsl.backends.interface import Call, Executable, View
from tkdsl.backends.interpreter.bounds import BoundsCheck
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.core import Block, Function, Value
from tkdsl.ir.ops import is_pure, written_memory
from tkdsl.runtime.aliasing import merge_twins
from tkdsl.runtime.arguments import Formals, Given, as_passed
from tkdsl.runtime.interop.arrays import allocate_like, as_result
from tkdsl.runtime.interop.torch_tensors import mark_written


@dataclass(eq=False)
class Variant:
    formals: Formals
    dependencies: Dependencies
    function: Function  # as parsed, but with one parameter for each set of twins
    twins: dict[int, int]
    executable: Executable | None = None
    settings: dict[str, Hashable] = field(default_factory=dict)  # the frozen value of each constant

    def __post_init__(self) -> None:
        # Positions among the arguments: of each parameter of `function`, and of those that it writes.
        self.sources = [i for i, argument in enumerate(self.formals.arguments) if argument.value]
        stored = written_memory(self.function.body)
        self.written = [i for i, parameter in zip(self.sources, self.function.parameters) if parameter in stored]
        if self.twins:
            place = self.sources.index
            self.function = merge_twins(self.function, {place(i): place(first) for i, first in self.twins.items()})
            self.sources = [i for i in self.sources if i not in self.twins]
        self.check_bounds = BoundsCheck(self.function)
        self.result_dtypes = [result.dtype for result in self.function.body.yielded]
        self.returns_one: bool = self.function.body.ops[-1]["single"]

    def suits(self, sizes: dict[Value, Any]) -> bool:
        return all(guard.holds(sizes) for guard in self.formals.assumptions.guards)

    def check(self, sizes: dict[Value, Any]) -> None:
        if self.function.checks.ops:
            Evaluator(sizes).run(self.function.checks)
        self.check_bounds(sizes)

    @functools.cached_property
    def hinges_on_floats(self) -> bool:
        """Whether a floating-point argument might decide the outcome of `check`, or what is allocated."""
        body, checks = self.function.body, self.function.checks
        return (
            any(value.dtype.is_float for op in checks.walk() for value in op.operands)
            or any(op.name == "if" for op in self.check_bounds.relevant)
            or any(op.name in ("if", "for") for op in body.ops)
            or any(symbol.producer for op in body.walk() for symbol in op.symbols())
        )

    def with_computed_scalars(self, values: Mapping[Value, Any]) -> dict[Value, Any]:
        """Adds the scalars that follow from the sizes and scalar arguments, such as the length `int(n * 0.5)`."""
        known = Evaluator({symbol: symbol.dtype.dtype.type(value) for symbol, value in values.items()})
        for op in self.function.body.ops:
            if is_pure(op) and not op.result.rank:
                with contextlib.suppress(KeyError):  # it depends on data
                    known.run(Block(ops=[op]))
        return known.values

    def call(self, given: Sequence[Given], sizes: dict[Value, Any]) -> Call:
        arguments = [as_passed(given[source]) for source in self.sources]
        return Call(arguments, sizes, functools.partial(allocate_like, _model(given)))

    def run(self, given: Sequence[Given], sizes: dict[Value, Any]) -> Any:
        assert self.executable is not None
        results = self.executable(self.call(given, sizes))
        for item in map(given.__getitem__, self.written):
            if isinstance(item, View) and is_torch(item.owner):
                mark_written(item.owner)
        arrays = tuple(as_result(view, dtype, _model(given)) for view, dtype in zip(results, self.result_dtypes))
        return arrays[0] if self.returns_one else arrays or None


def _model(given: Sequence[Given]) -> View | None:
    """The argument whose library and device the results take."""
    return next((item for item in given if isinstance(item, View)), None)
