"""New arrays. Outside a grid they are memory, which can be stored into; inside, they are values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir import sizes
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Memory, Shape
from tkdsl.ir.dtypes import float32, float64
from tkdsl.ir.sizes import Size
from tkdsl.language.arithmetic import apply, assigned, astype
from tkdsl.language.broadcasting import stretch
from tkdsl.language.indexing.views import Whole
from tkdsl.language.numbers.untyped import from_float64
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import (
    Array,
    NeedsConstant,
    Stored,
    Tile,
    as_dtype,
    default_dtype,
    indexable,
    integer,
    is_constant,
    operand,
)


def as_shape(shape: Any) -> Shape:
    items = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(item.size if isinstance(item, Tile) else integer(item, "a size") for item in items)


def _on_host(size: Size) -> bool:
    return all(map(current().follows_from_arguments, sizes.symbols(size)))


def _new(shape: Any, fill: Any, dtype: Any) -> Array | Stored:
    scope, shape, dtype = current(), as_shape(shape), as_dtype(float32 if dtype is None else dtype)
    for size in shape:
        if isinstance(size, int) and size < 0:
            raise CompileError(f"an array cannot have the size {size}", hint="sizes are zero or more")
        if _on_host(size) and not sizes.at_most(0, size):
            scope.check(apply("le", 0, size).value, "an array's size is negative")
    value = assigned(0 if fill is None else fill, dtype)
    if scope.in_grid or not all(map(_on_host, shape)):
        return Array(stretch(value, shape))
    number = None if fill is None else constant_of(value)
    memory = scope.value("alloc", [], Memory(dtype, shape), fill=number)
    if fill is not None and number is None:
        scope.store(memory, stretch(value, shape), [0] * len(shape), shape)
    return Whole(memory)


@builtin
def empty(shape: Any, dtype: Any = None) -> Array | Stored:
    """An array that must be written before it is read or returned."""
    return _new(shape, None, dtype)


@builtin
def zeros(shape: Any, dtype: Any = None) -> Array | Stored:
    """An array of 0, float32 by default."""
    return _new(shape, 0, dtype)


@builtin
def ones(shape: Any, dtype: Any = None) -> Array | Stored:
    """An array of 1, float32 by default."""
    return _new(shape, 1, dtype)


@builtin
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array | Stored:
    """An array of `fill_value`."""
    fill = operand(fill_value)
    return _new(shape, fill, default_dtype(fill) if dtype is None else dtype)


def _like(x: Any, fill: Any, dtype: Any) -> Array | Stored:
    model = indexable(x)
    return _new(model.shape, fill, model.dtype if dtype is None else dtype)


@builtin
def empty_like(x: Any, dtype: Any = None) -> Array | Stored:
    """`empty`, with the shape and dtype of `x`."""
    return _like(x, None, dtype)


@builtin
def zeros_like(x: Any, dtype: Any = None) -> Array | Stored:
    """`zeros`, with the shape and dtype of `x`."""
    return _like(x, 0, dtype)


@builtin
def ones_like(x: Any, dtype: Any = None) -> Array | Stored:
    """`ones`, with the shape and dtype of `x`."""
    return _like(x, 1, dtype)


@builtin
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Array | Stored:
    """`full`, with the shape and dtype of `x`."""
    return _like(x, operand(fill_value), dtype)


@builtin
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    """The numbers of `range(start, stop, step)`, as a vector. Constant bounds and steps may be floats."""
    start, stop = (0, start) if stop is None else (start, stop)
    if is_constant(given := (start, stop, step)) and any(isinstance(item, float | np.floating) for item in given):
        return _float_range(float(start), float(stop), float(step), dtype)
    start, stop, step = (integer(item, "a bound of `arange`") for item in (start, stop, step))
    if not isinstance(step, int) or step == 0:
        raise NeedsConstant("the step of `arange` must be a constant other than 0", hint="multiply `arange(n)` instead")
    length = sizes.maximum(sizes.ceil_divide((stop - start) * (1 if step > 0 else -1), abs(step)), 0)
    numbers = Array(current().iota(start if step == 1 else 0, length))
    numbers = numbers if step == 1 else apply("add", apply("mul", numbers, step), start)
    return numbers if dtype is None else astype(numbers, dtype)


def _float_range(start: float, stop: float, step: float, dtype: Any) -> Array:
    if step == 0 or not math.isfinite(count := (stop - start) / step):
        raise CompileError("this `arange` has no end", hint="give finite bounds, and a step other than 0")
    numbers = apply("add", apply("mul", arange(math.ceil(count), dtype=float64), step), start)
    return from_float64(numbers) if dtype is None else astype(numbers, dtype)
