"""What library functions share. These run in the parser, so their errors can have a cause and a hint of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import DType
from tkdsl.ir.sizes import Size, symbols
from tkdsl.language import complex_rules, reducing
from tkdsl.language.arithmetic import astype, truth
from tkdsl.language.broadcasting import common_dtype
from tkdsl.language.indexing.loads_stores import get_item
from tkdsl.language.numbers.untyped import as_untyped
from tkdsl.language.scope import builtin, current
from tkdsl.language.tables import is_table, table
from tkdsl.language.values import (
    Array,
    NeedsConstant,
    Packed,
    Stored,
    axis_number,
    axis_numbers,
    integer,
    is_constant,
    operand,
    what,
)

floating: Callable[[Any], Any] = builtin(reducing.floating)
is_complex, _on_complex = builtin(complex_rules.is_complex), builtin(complex_rules.on_complex)
as_integer: Callable[[Any, str], Any] = builtin(integer)
axis_in: Callable[[Any, int], int] = builtin(axis_number)
axes_in: Callable[[Any, int], list[int]] = builtin(axis_numbers)


@builtin
def as_array(item: Any) -> Any:
    """A number, a table of numbers or an array, as something with a shape and a dtype. Memory is left unread."""
    if isinstance(item, Stored | Packed):
        return item
    array = table(item, stay_weak=True) if is_table(item) else operand(item)
    if not array.weak:
        return array
    return as_untyped(array) if array.dtype.is_float else Array(array.value)


@builtin
def as_tuple(item: Any) -> tuple[Any, ...]:
    return tuple(item) if isinstance(item, tuple | list | range) else (item,)


@builtin
def as_constant(item: Any, name: str) -> Any:
    if not is_constant(item):
        raise NeedsConstant(f"{name} must be a constant, not {what(item)}", hint="make it a keyword-only parameter")
    return item


@builtin
def fixed(size: Any, name: str) -> int:
    """The integer itself, for a function whose code depends on it. A call's variant is specialized on it."""
    scope, size = current(), integer(size, name)
    number = scope.assumptions.peek(size)
    if number is None or not all(scope.equate(x.size, scope.assumptions.known[x]) for x in symbols(size)):
        hint = "give it a value in the signature, or make it a keyword-only parameter; it cannot be a tile's or loaded"
        raise NeedsConstant(f"{name} must be known when the kernel compiles", hint=hint)
    return number


@builtin
def is_surely_at_most(small: Size, large: Size) -> bool:
    """A constant, for choosing between two formulas. False may only mean that nobody can tell before the launch."""
    return bool(current().decide(small, large))


@builtin
def require(holds: Any, message: str, hint: str) -> None:
    """Checks an argument: now if that is possible, and otherwise before the launch or as the kernel runs."""
    if not is_constant(holds):
        current().check(truth(holds).value, f"{message}: {hint}")
    elif not holds:
        raise CompileError(message, hint=hint)


@builtin
def require_equal(a: Size, b: Size, message: str) -> None:
    """Unifies two sizes. Unlike broadcasting, it does not let a 1 stand for the other."""
    if not current().equate(a, b):
        raise current().mismatch(a, b, message)


@builtin
def along(x: Any, axis: int, index: Any) -> Any:
    """`x[:, ..., :, index]`, with `index` at `axis`."""
    return get_item(x, (*[slice(None)] * axis, index))


@builtin
def dtype_of(*items: Any) -> DType:
    """The dtype that an operator would give these operands."""
    return common_dtype([operand(item) for item in items], False)


@builtin
def rounded_like(result: Any, *operands: Any) -> Any:
    """Rounds what was computed in float32 to the operands' dtype, if that is narrower."""
    dtype = dtype_of(*operands)
    return astype(result, dtype) if dtype.is_narrow_float else result


def float_function(formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Decorates a formula so that it takes integers, and computes narrow floats in float32 with one rounding."""
    name = formula.__name__

    @functools.wraps(formula)
    def function(x: Any) -> Any:
        return _on_complex(name, as_array(x)) if is_complex(x) else rounded_like(formula(floating(x)), x)

    return function
