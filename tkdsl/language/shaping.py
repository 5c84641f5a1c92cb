"""Functions that move elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Tensor
from tkdsl.ir.sizes import Size, floor_divide
from tkdsl.language.arithmetic import apply, where
from tkdsl.language.broadcasting import stretch
from tkdsl.language.making import as_shape
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Stored, axis_number, axis_numbers, integer, strong, what


def _rank(x: Any) -> int:
    return len(x.axes) if isinstance(x, Stored) else strong(x).rank


def _permute(x: Any, axes: Sequence[int]) -> Array | Stored:
    if isinstance(x, Stored):
        return Stored(x.memory, tuple(x.axes[axis] for axis in axes))
    return Array(current().arrange(strong(x), axes))


@builtin
def transpose(a: Any, axes: Any = None) -> Array | Stored:
    """Reorder the axes; by default, reverse them."""
    order = axis_numbers(axes, _rank(a))
    if len(order) != _rank(a):
        raise CompileError(f"the axes {axes} do not reorder {what(a)}", hint="list every axis once")
    return _permute(a, order[::-1] if axes is None else order)


@builtin
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array | Stored:
    """Exchange two axes."""
    order = list(range(_rank(a)))
    i, j = axis_number(axis1, len(order)), axis_number(axis2, len(order))
    order[i], order[j] = j, i
    return _permute(a, order)


@builtin
def broadcast_to(array: Any, shape: Any) -> Array:
    """Repeat `array` along new axes and axes of size 1."""
    return Array(stretch(strong(array), as_shape(shape)))


def _is_now(size: Size, number: Size) -> bool:
    assumptions = current().assumptions
    return isinstance(number, int) and assumptions.for_call and assumptions.peek(size) == number


@builtin
def reshape(a: Any, shape: Any) -> Array:
    """The same elements, in row-major order, under another shape. One size may be -1."""
    scope, x = current(), Array(strong(a))
    wanted: list[Size] = list(as_shape(shape))
    for ours, theirs in ((x.shape, wanted), (x.shape[::-1], wanted[::-1])):
        for size, target in zip(ours, theirs):  # an axis that stays as it is needs no arithmetic on its positions
            if size != target and not (_is_now(size, target) and scope.equate(size, target)):
                break
    total = math.prod(x.shape)
    if sum(isinstance(size, int) and size < 0 for size in wanted) > (-1 in wanted):
        raise CompileError("a shape may hold one -1, and no other negative size", hint="spell the other sizes out")
    if -1 in wanted:
        left, others = list(x.shape), []
        for size in (size for size in wanted if size != -1):
            left.remove(size) if size in left else others.append(size)
        wanted[wanted.index(-1)] = floor_divide(math.prod(left), math.prod(others))
    if not scope.equate(total, math.prod(wanted)):
        message = f"cannot reshape {what(x)} to {scope.describe(tuple(wanted))}"
        raise scope.mismatch(total, math.prod(wanted), message)
    wanted = [scope.resolve(size) for size in wanted]
    if [size for size in wanted if size != 1] == [size for size in x.shape if size != 1]:
        axes = (axis for axis, size in enumerate(x.shape) if size != 1)
        return Array(scope.arrange(x.value, [None if size == 1 else next(axes) for size in wanted]))
    return Array(scope.value("reshape", [x.value], Tensor(x.dtype, tuple(wanted))))


def _triangle(m: Any, k: Any, comparison: str) -> Array:
    scope, x = current(), strong(m)
    if x.rank < 2:
        raise CompileError(f"a triangle needs two axes, and this is {what(Array(x))}", hint="add one with `x[None]`")
    rows = scope.arrange(scope.iota(integer(k, "the diagonal"), x.shape[-2]), [0, None])
    kept = apply(comparison, Array(scope.iota(0, x.shape[-1])), Array(rows))
    return where(kept, Array(x), False)  # type: ignore[no-any-return]


@builtin
def tril(m: Any, k: Any = 0) -> Array:
    """Zero everything above the `k`th diagonal."""
    return _triangle(m, k, "le")


@builtin
def triu(m: Any, k: Any = 0) -> Array:
    """Zero everything below the `k`th diagonal."""
    return _triangle(m, k, "ge")
