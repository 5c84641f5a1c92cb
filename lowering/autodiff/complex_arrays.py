"""Gradients of functions with complex arrays, each of which is differentiated as a pair of real ones.

The gradient of `z` is then `dL/d(z.real) + 1j * dL/d(z.imag)`, which is torch's convention.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.dtypes import complex64
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.complex_numbers import PARTS, from_parts, part_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff.primal import REMEDY, NotDifferentiable
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole
from tkdsl.lowering.passes.complex_numbers import has_complex, split_complex
from tkdsl.lowering.passes.dce import rewrite_function

F = TypeVar("F", bound=Callable[..., Any])
Widths = Sequence[int]  # for each parameter or result, how many real ones stand for it


def with_complex_arrays(differentiate: F) -> F:
    """Extends `differentiate` to functions that take, make or return complex arrays."""

    @functools.wraps(differentiate)
    def extended(function: Function, wanted: Sequence[int], given: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not has_complex(function):
            return differentiate(function, wanted, given, *args, **kwargs)
        for memory in written_memory(function.body).intersection(function.parameters):
            if memory.dtype is complex64:
                message = f"cannot derive the gradient of `{function.name}`, which updates `{memory.name}` in place"
                raise NotDifferentiable(message, function.location, f"{REMEDY}, or return the new array")
        results, single = function.body.yielded, function.body.ops[-1]["single"]
        given = [i for i, result in enumerate(results) if result.dtype.is_inexact] if given is None else given
        takes, gives, planar = _widths(function.parameters), _widths(results), split_complex(function, in_memory=True)
        found = differentiate(planar, _spread(wanted, takes), _spread(given, gives), *args, **kwargs)
        gives += [1] * found.saved
        needs = [*takes, *gives, *(gives[i] for i in given)]
        return replace(
            found,
            forward=_joined(found.forward, takes, gives, single and not found.saved),
            backward=_joined(found.backward, needs, [takes[i] for i in wanted], single=False),
            reads=tuple(i for i in range(len(needs)) if not set(found.reads).isdisjoint(_spread([i], needs))),
        )

    return cast(F, extended)


def _widths(values: Iterable[Value]) -> list[int]:
    return [2 if isinstance(value.type, Memory) and value.dtype is complex64 else 1 for value in values]


def _spread(positions: Iterable[int], widths: Widths) -> list[int]:
    return [sum(widths[:i]) + part for i in positions for part in range(widths[i])]


def _grouped(values: Sequence[Value], widths: Widths) -> list[list[Value]]:
    return [[values[at] for at in _spread([i], widths)] for i in range(len(widths))]


def _joined(function: Function, takes: Widths, gives: Widths, single: bool) -> Function:
    """The function with one complex array for each pair of real ones."""
    joiner = _Joiner(function, _grouped(function.body.yielded, gives), single)
    parameters = [joiner.parameter_for(*group) for group in _grouped(function.parameters, takes)]
    return replace(rewrite_function(function, joiner), parameters=parameters)


class _Joiner(Rewriter):
    def __init__(self, function: Function, results: Sequence[Sequence[Value]], single: bool) -> None:
        super().__init__()
        self.results, self.single = results, single
        self.sources: dict[Value, tuple[Value, str]] = {}  # the complex parameter that each part is read from
        self.contents: dict[Value, Value] = {}  # of the parts that need no memory of their own
        self.bypassed: set[Op] = set()
        for memory in (memory for group in results if len(group) == 2 for memory in group):
            first, *others = (op for op in function.body.walk() if memory in op.operands)
            if first.name == "store" and is_whole(first) and first in function.body.ops and len(others) == 1:
                self.bypassed.add(first)

    def parameter_for(self, first: Value, second: Value | None = None) -> Value:
        if second is None:
            return first
        whole = Value(replace(first.type, dtype=complex64), first.name.removesuffix("_real"))
        self.sources |= {part: (whole, name) for part, name in zip((first, second), PARTS)}
        return whole

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.bypassed:
            self.contents[op.operands[0]] = self[op.operands[1]]
            return []
        if op.name == "return":
            results = [self[group[0]] if len(group) == 1 else self._result(group) for group in self.results]
            return self.copy(op, results, single=self.single)
        if op.operands and op.operands[0] in self.sources:
            whole, name = self.sources[op.operands[0]]
            operands = [whole, *(self[index] for index in op.operands[1:])]
            attributes = {key: self.mapped(item) for key, item in op.attributes.items()}
            numbers = self.value(op.name, operands, replace(self.type_of(op.result), dtype=complex64), **attributes)
            return [part_of(self, numbers, name)]
        return self.copy(op)

    def _result(self, planes: Sequence[Value]) -> Value:
        shape = self.type_of(planes[0]).shape
        origin = [0] * len(shape)
        parts = [self.contents.get(plane) or self.load(self[plane], origin, shape) for plane in planes]
        memory = self.value("alloc", [], Memory(complex64, shape), fill=None)
        memory.name = planes[0].name.removesuffix("_real")
        self.store(memory, from_parts(self, *parts), origin, shape)
        return memory
