"""Turns a call's arguments into what the front end and the back ends work with."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tkdsl.backends.interface import Backend, View, word_of
from tkdsl.errors import ArgumentError
from tkdsl.frontend.kernel import Argument
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import INDEX, Memory, Tensor, Value
from tkdsl.ir.dtypes import DType, Kind, bool_, find_dtype, float64, int64
from tkdsl.runtime.interop import jax_arrays
from tkdsl.runtime.interop.arrays import view_of

USUAL_SIZE_LIMIT = 1 << 30  # leaves room to add and round up in 32 bits
HUGE_SIZE_LIMIT = 1 << 62


@dataclass(frozen=True, slots=True)
class Scalar:
    number: np.generic
    weak: bool

    @property
    def word(self) -> int:
        return word_of(self.number)


Given = View | Scalar | None


def as_passed(given: Given) -> Any:
    """The argument in the form that a back end takes."""
    return given.number if isinstance(given, Scalar) else given


def describe(item: Any, name: str) -> Given:
    if item is None or isinstance(item, View):
        return item
    if isinstance(item, np.generic) and not isinstance(item, float) and find_dtype(item.dtype):  # np.float64 is a float
        return Scalar(item, weak=False)
    if isinstance(item, complex):
        return Scalar(np.complex64(item), weak=False)
    if isinstance(item, int | float):
        dtype = bool_ if isinstance(item, bool) else int64 if isinstance(item, int) else float64
        if dtype is int64 and not int64.limits[0] <= item <= int64.limits[1]:
            hint = "pass it as a `numpy.uint64`" if 0 < item < 1 << 64 else "split it into parts of 64 bits"
            raise ArgumentError(f"`{name}` is {item}, which does not fit in 64 bits", hint=hint)
        return Scalar(dtype.dtype.type(item), weak=True)
    if view := view_of(item, name):
        return replace(view, weak=True) if jax_arrays.is_number(item) else view
    hint = "make it a compile-time constant, by putting the parameter after `*`"
    if isinstance(item, list | tuple):
        hint = f"convert it with `numpy.asarray` or {hint}"
    elif isinstance(item, dict):
        hint = f"pass `list({name}.values())` if it holds arrays, or {hint}"
    elif isinstance(item, Iterable) and not isinstance(item, str):
        hint = f"pass `list({name})` if it holds arrays, or {hint}"
    raise ArgumentError(f"`{name}` must be an array, a number or None, not `{type(item).__name__}`", hint=hint)


def holds_lists(args: Sequence[Any]) -> bool:
    """Whether any argument is a list of arrays. Lists of numbers alone are more likely meant as arrays."""
    lists = (item for item in args if isinstance(item, list | tuple))
    return any(not (items and all(isinstance(item, int | float | np.generic) for item in items)) for items in lists)


def _layout_facts(view: View, backend: Backend | None) -> tuple[int | None, bool]:
    return backend.layout_facts(view) if backend else (None, False)


def _size_limit(view: View) -> int:
    return HUGE_SIZE_LIMIT if max(view.shape, default=0) > USUAL_SIZE_LIMIT else USUAL_SIZE_LIMIT


def kind_of(given: Given, backend: Backend | None) -> Hashable:
    """Everything about an argument, sizes and alignment aside, that compiled code may depend on."""
    if isinstance(given, View):
        return given.dtype, len(given.shape), _layout_facts(given, backend)[0], _size_limit(given), given.weak
    return given and (given.number.dtype, given.weak)


def new_size(name: str, high: int = USUAL_SIZE_LIMIT) -> Value:
    size = Value(INDEX, name)
    size.low, size.high = 0, high
    return size


def scalar_argument(name: str, dtype: DType | None, weak: bool = False) -> Argument:
    return Argument(Value(Tensor(dtype), name) if dtype else None, weak)


@dataclass
class Formals:
    """The formal parameters: symbolic values for a list of arguments."""

    arguments: list[Argument] = field(default_factory=list)
    sizes: list[Value] = field(default_factory=list)
    assumptions: Assumptions = field(default_factory=Assumptions)

    @staticmethod
    def of(names: Sequence[str], given: Sequence[Given], twins: dict[int, int], backend: Backend | None) -> Formals:
        """`twins` maps an argument to the earlier one that is the very same view. They share their sizes."""
        formals = Formals()
        for i, (name, item) in enumerate(zip(names, given)):
            if i in twins:
                first = formals.arguments[twins[i]].value
                assert first is not None
                formals.arguments.append(Argument(Value(first.type, name)))
            elif isinstance(item, View):
                sizes = [new_size(f"{name}.shape[{axis}]", _size_limit(item)) for axis in range(len(item.shape))]
                formals.sizes += sizes
                type = Memory(item.dtype, tuple(size.size for size in sizes), *_layout_facts(item, backend))
                formals.arguments.append(Argument(Value(type, name), item.weak))
            else:
                dtype = find_dtype(item.number.dtype) if item else None
                formals.arguments.append(scalar_argument(name, dtype, bool(item and item.weak)))
        known = formals.bind(given)
        formals.assumptions.known = {s: int(n) for s, n in known.items() if s.dtype.kind is Kind.INTEGER}
        formals.assumptions.scalars = {s: n for s, n in known.items() if s.dtype.kind is not Kind.INTEGER}
        return formals

    def is_aligned_as(self, given: Sequence[Given], backend: Backend | None) -> bool:
        return all(
            getattr(value.type, "aligned", False) == _layout_facts(item, backend)[1]
            for value, item in zip((argument.value for argument in self.arguments), given)
            if value and isinstance(item, View) and value not in self.assumptions.any_alignment
        )

    def bind(self, given: Sequence[Given]) -> dict[Value, Any]:
        """The value of each size and scalar."""
        values: dict[Any, Any] = {}
        for argument, item in zip(self.arguments, given):
            if isinstance(item, Scalar):
                values[argument.value] = item.number
            elif item and argument.value:
                values.update((size.terms[0][0], n) for size, n in zip(argument.value.shape, item.shape))  # type: ignore[union-attr]
        return values
