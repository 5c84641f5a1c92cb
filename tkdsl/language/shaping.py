"""Transposes, reshapes, broadcasts and triangular masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Shape
from tkdsl.ir.sizes import Size, floor_divide
from tkdsl.language.arithmetic import apply, where
from tkdsl.language.broadcasting import stretch
from tkdsl.language.creation import as_shape
from tkdsl.language.indexing.views import Reshaped, Transposed, regroup
from tkdsl.language.numbers.untyped import keeps_untyped
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Packed, Stored, axis_number, axis_numbers, indexable, integer, strong, what


def _rank(x: Any) -> int:
    return len((x if isinstance(x, Packed) else indexable(x)).shape)


@keeps_untyped
def _permute(x: Any, axes: Sequence[int]) -> Any:
    if isinstance(x, Packed):
        return Packed(_permute(x.codes, axes), x.dtype)
    if isinstance(x, Stored):
        base, order = (x.base, x.axes) if isinstance(x, Transposed) else (x, range(len(axes)))
        order = tuple(order[axis] for axis in axes)
        return base if list(order) == sorted(order) else Transposed(base, order)
    return Array(current().arrange(strong(x), axes))


@builtin
def transpose(a: Any, axes: Any = None) -> Any:
    """Reorder the axes; by default, reverse them."""
    order = axis_numbers(axes, _rank(a))
    if len(order) != _rank(a):
        hint = "list every axis once, or exchange two with `swapaxes`"
        raise CompileError(f"the axes {axes} do not reorder {what(a)}", hint=hint)
    return _permute(a, order[::-1] if axes is None else order)


@builtin
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    """Exchange two axes."""
    order = list(range(_rank(a)))
    i, j = axis_number(axis1, len(order)), axis_number(axis2, len(order))
    order[i], order[j] = j, i
    return _permute(a, order)


@builtin
@keeps_untyped
def broadcast_to(array: Any, shape: Any) -> Array:
    """Repeat `array` along new axes and axes of size 1."""
    return Array(stretch(strong(array), as_shape(shape)))


def _is_now(size: Size, number: Size) -> bool:
    assumptions = current().assumptions
    return isinstance(number, int) and assumptions.for_call and assumptions.peek(size) == number


def _inferred(shape: Shape, wanted: list[Size]) -> Size:
    """The size that -1 stands for. In `x.reshape(-1, 3, 4)` it may well be the first axis, staying as it is."""
    left, others = list(shape), []
    for size in (size for size in wanted if size != -1):
        left.remove(size) if size in left else others.append(size)
    inferred, at = floor_divide(math.prod(left), math.prod(others)), wanted.index(-1)
    if at < len(shape) and shape[:at] == tuple(wanted[:at]) and (now := current().assumptions.peek(inferred)):
        return shape[at] if _is_now(shape[at], now) else inferred
    return inferred


@builtin
@keeps_untyped
def reshape(a: Any, shape: Any) -> Any:
    """The same elements, in row-major order, under another shape. One size may be -1."""
    if isinstance(a, Packed):
        return Packed(reshape(a.codes, shape), a.dtype)
    scope, x = current(), a if isinstance(a, Stored) and a.shape and not a.is_endless else Array(strong(a))
    wanted: list[Size] = list(as_shape(shape))
    for ours, theirs in ((x.shape, wanted), (x.shape[::-1], wanted[::-1])):
        for size, target in zip(ours, theirs):  # an axis that stays as it is needs no arithmetic on its positions
            if size != target and not (_is_now(size, target) and scope.equate(size, target)):
                break
    total = math.prod(x.shape)
    if sum(isinstance(size, int) and size < 0 for size in wanted) > (-1 in wanted):
        raise CompileError("a shape may hold one -1, and no other negative size", hint="spell the other sizes out")
    if -1 in wanted:
        wanted[wanted.index(-1)] = _inferred(x.shape, wanted)
    shared = [size for size in x.shape if x.shape.count(size) == wanted.count(size)]
    in_loops = [size for size in shared if not scope.known_at_launch(size)]  # which no guard could speak of
    if not scope.equate(*(math.prod(size for size in sizes if size not in in_loops) for sizes in (x.shape, wanted))):
        message = f"cannot reshape {what(x)} to {scope.describe(tuple(wanted))}"
        raise scope.mismatch(total, math.prod(wanted), message)
    sizes = tuple(map(scope.resolve, wanted))
    if isinstance(x, Array):
        return Array(regroup(x.value, sizes))
    base = x.base if isinstance(x, Reshaped) else x
    return base if base.shape == sizes else Reshaped(base, sizes)


def flattened_unless(a: Any, axis: Any) -> tuple[Array, int]:
    """The array and the axis that a function works along. NumPy flattens the array when the axis is None."""
    x = Array(strong(a))
    return (reshape(x, -1), 0) if axis is None else (x, axis_number(axis, len(x.shape)))


@keeps_untyped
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
