"""What Python's own functions and operators mean when an operand is known only at run time."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import DType, Kind, float64, int64
from tkdsl.ir.sizes import Expr
from tkdsl.language import arithmetic, attributes, limits, loops, products
from tkdsl.language.arithmetic import apply, truth
from tkdsl.language.scope import current
from tkdsl.language.values import (
    RUN_TIME,
    Array,
    Packed,
    Stored,
    Tile,
    dtype_named,
    is_constant,
    is_weak,
    operand,
    what,
    wrap,
)

OPERATORS: dict[type[ast.AST], tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floordiv", lambda a, b: 0 * b if _is_zero(b) else a // b),
    ast.Mod: ("mod", lambda a, b: 0 * b if _is_zero(b) and not isinstance(a, str) else a % b),
    ast.Pow: ("pow", operator.pow),
    ast.MatMult: ("matmul", operator.matmul),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("not", operator.invert),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
}


def operate(kind: type[ast.AST], *items: Any) -> Any:
    if kind in (ast.Is, ast.IsNot):
        return (items[0] is items[1]) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        item, container = items
        found = item in container if is_constant(items) else _any(operate(ast.Eq, item, x) for x in elements(container))
        return found if kind is ast.In else negate(found)
    if kind is ast.UAdd:
        return items[0]
    name, native = OPERATORS[kind]
    if name in ("eq", "ne") and any(isinstance(item, DType) for item in items):
        return native(*map(dtype_named, items))
    if name == "div" and _is_zero(items[1]) and current().conditions:  # the branch may be what rules this out
        return apply(name, *items)
    if name in ("eq", "ne") and not is_constant(items) and not all(map(_is_arithmetic, items)):
        a, b = items
        comparable = isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b)
        same = _all(operate(ast.Eq, x, y) for x, y in zip(a, b)) if comparable else False
        return same if name == "eq" else negate(same)
    if not any(isinstance(item, RUN_TIME) for item in items):
        return native(*items)
    special: dict[str, Callable[..., Any]] = {"matmul": products.matmul, "pow": arithmetic.power}
    return special[name](*items) if name in special else apply(name, *items)


def _is_zero(item: Any) -> bool:
    return isinstance(item, int | float) and item == 0


def _is_arithmetic(item: Any) -> bool:
    return not (item is None or isinstance(item, tuple | list | str))


def condition(item: Any) -> bool | Array:
    """`item` as `if` sees it: a Python bool, or a run-time scalar."""
    if not isinstance(item, RUN_TIME):
        return bool(item)
    array = truth(item)
    if array.shape:
        raise CompileError(
            f"a condition must be a scalar, and this is {what(item)}",
            hint="choose elementwise with `tk.where(condition, a, b)`; combine masks with `&`, `|` and `~`",
        )
    return bool(op["value"]) if (op := array.value.made_by("const")) else array


def negate(item: Any) -> Any:
    test = condition(item)
    return not test if isinstance(test, bool) else apply("not", test)


def _all(items: Any) -> Any:
    return functools.reduce(lambda a, b: operate(ast.BitAnd, a, b), map(condition, elements(items)), True)


def _any(items: Any) -> Any:
    return functools.reduce(lambda a, b: operate(ast.BitOr, a, b), map(condition, elements(items)), False)


def elements(item: Any) -> list[Any]:
    """The items of something that is unpacked or unrolled."""
    if isinstance(item, (*RUN_TIME, loops.Loop, loops.Grid)):
        noun = "a run-time loop" if isinstance(item, loops.Loop | loops.Grid) else what(item)
        hint = "write a `for` statement over `range`, `tk.tiles` or `tk.grid`, and index arrays with its variable"
        if isinstance(item, Array | Stored) and item.shape:
            hint = f"reduce an array with `tk.sum`, `tk.any` or `tk.all`, or {hint}"
        raise CompileError(f"cannot unpack or unroll {noun}", hint=hint)
    if len(items := list(itertools.islice(item, limits.MOST_STEPS + 1))) > limits.MOST_STEPS:
        raise limits.LimitExceeded(f"cannot unroll more than {limits.MOST_STEPS:,} items", hint=limits.ROLL_UP)
    return items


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
        return functools.reduce(functools.partial(apply, name), items if items[1:] else elements(items[0]))

    return function


def _number(item: Any, dtype: Any) -> Any:
    array = operand(item)
    if array.shape:
        raise CompileError(f"only a scalar converts to a Python number, and this is {what(item)}", hint="use `astype`")
    return wrap(current().cast(array.value, dtype), weak=True)


def _from_math(name: str) -> Callable[..., Any]:
    def function(*items: Any) -> Any:
        if any(operand(item).shape for item in items):
            hint = "use `**`" if name == "pow" else f"use `tk.{name}`"
            raise CompileError("this function takes only a scalar in a kernel, and this is an array", hint=hint)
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


_MATH = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "pow", "floor", "ceil")
AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    range: loops.counted,
    len: _length,
    abs: arithmetic.abs,
    min: _extreme("minimum"),
    max: _extreme("maximum"),
    sum: lambda items, start=0: functools.reduce(functools.partial(operate, ast.Add), elements(items), start),
    all: _all,
    any: _any,
    pow: arithmetic.power,
    divmod: lambda a, b: (apply("floordiv", a, b), apply("mod", a, b)),
    float: lambda item: _number(item, float64),
    int: lambda item: _number(item, int64),
    bool: condition,
    round: _round,
    isinstance: _is_instance,
    hasattr: _has_attribute,
    math.isnan: arithmetic.isnan,
    math.isinf: arithmetic.isinf,
    math.isfinite: arithmetic.isfinite,
    math.fabs: _from_math("abs"),
    math.prod: lambda items: functools.reduce(functools.partial(operate, ast.Mult), elements(items), 1),
    **{getattr(math, name): _from_math(name) for name in _MATH},
    **{getattr(np, name): _from_math(name) for name in ("sqrt", "exp", "exp2", "log", "log2")},  # as in `np.sqrt(D)`
    operator.floordiv: functools.partial(operate, ast.FloorDiv),
    operator.mod: functools.partial(operate, ast.Mod),
    **{native: functools.partial(operate, kind) for kind, (_, native) in OPERATORS.items()},
}
# These only move their arguments about, so they work on anything.
STRUCTURAL = (tuple, list, dict, zip, enumerate, reversed, slice, callable, functools.partial)
