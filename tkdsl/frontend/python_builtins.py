"""What Python's own functions mean when an argument is known only at run time."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.frontend.operators import OPERATORS, all_of, any_of, condition, elements, operate
from tkdsl.ir.dtypes import Kind, float64, int64
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import Expr
from tkdsl.language import arithmetic, attributes, loops
from tkdsl.language.arithmetic import apply
from tkdsl.language.library.complex_numbers import joined
from tkdsl.language.values import (
    RUN_TIME,
    Array,
    Packed,
    Stored,
    Tile,
    converted,
    is_weak,
    operand,
    what,
    wrap,
)


def _length(item: Any) -> Any:
    if isinstance(item, Array | Stored | Packed) and item.shape:
        return item.shape[0]
    if isinstance(item, Array | Stored | Expr):
        raise CompileError(f"{what(item)} has no length", hint="`len` needs an array with an axis, a tile or a tuple")
    return item.size if isinstance(item, Tile) else len(item)


def _extreme(name: str) -> Callable[..., Any]:
    def function(*items: Any, **options: Any) -> Any:
        if options:
            raise CompileError(f"`{name[:3]}` takes no keywords at run time", hint="compare with `if` instead")
        if len(items) == 1 and isinstance(items[0], Array | Stored):
            raise CompileError(f"`{name[:3]}` does not reduce an array", hint=f"use `tk.{name[:3]}`")
        return functools.reduce(functools.partial(apply, name, tie=0), items if items[1:] else elements(items[0]))

    return function


def _number(item: Any, dtype: Any) -> Any:
    array = operand(item)
    if array.shape:
        raise CompileError(f"only a scalar converts to a Python number, and this is {what(item)}", hint="use `astype`")
    return wrap(converted(array, dtype), weak=True)


def _from_math(name: str) -> Callable[..., Any]:
    def function(*items: Any) -> Any:
        if any(operand(item).shape for item in items):
            hint = "use `**`" if name == "pow" else f"use `tk.{name}`"
            raise CompileError("this function takes only a scalar in a kernel, and this is an array", hint=hint)
        if len(items) != (arity := ELEMENTWISE[name].arity):
            raise CompileError(f"at run time, `{name}` takes {arity} numbers, not {len(items)}", hint="write it out")
        result = apply(name, *(_number(item, float64) for item in items))
        return _number(result, int64) if name in ("floor", "ceil") else result

    return function


def _round(item: Any) -> Any:
    return _number(arithmetic.round(item), int64) if is_weak(item) else arithmetic.round(item)


def _is_instance(item: Any, classes: Any) -> bool:
    """Sizes and Python numbers that are known only at run time still have their Python types."""
    if isinstance(item, RUN_TIME) and is_weak(item):
        item = {Kind.BOOL: True, Kind.INTEGER: 1, Kind.FLOAT: 1.0}[operand(item).dtype.kind]
    return isinstance(item, classes)


def _has_attribute(item: Any, name: str) -> bool:
    try:
        attributes.attribute(item, name)
    except CompileError:
        return False
    return not (isinstance(item, Array) and item.weak) and isinstance(item, Array | Stored | Packed | Tile)


_MATH = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos atan2 tanh erf pow hypot copysign floor ceil"
AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    range: loops.counted,
    len: _length,
    abs: arithmetic.abs,
    min: _extreme("minimum"),
    max: _extreme("maximum"),
    sum: lambda items, start=0: functools.reduce(functools.partial(operate, ast.Add), elements(items), start),
    all: all_of,
    any: any_of,
    pow: arithmetic.power,
    divmod: lambda a, b: (apply("floordiv", a, b), apply("mod", a, b)),
    float: lambda item: _number(item, float64),
    int: lambda item: _number(item, int64),
    complex: joined,
    bool: condition,
    round: _round,
    isinstance: _is_instance,
    hasattr: _has_attribute,
    math.isnan: arithmetic.isnan,
    math.isinf: arithmetic.isinf,
    math.isfinite: arithmetic.isfinite,
    math.fabs: _from_math("abs"),
    math.prod: lambda items: functools.reduce(functools.partial(operate, ast.Mult), elements(items), 1),
    **{getattr(math, name): _from_math(name) for name in _MATH.split()},
    **{getattr(np, name): _from_math(name) for name in ("sqrt", "exp", "exp2", "log", "log2")},  # as in `np.sqrt(D)`
    **{native: functools.partial(operate, kind) for kind, (_, native) in OPERATORS.items()},
}
# These only move their arguments about, so they work on anything.
STRUCTURAL = (tuple, list, dict, slice, callable, functools.partial)
