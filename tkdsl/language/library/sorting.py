"""Sorting, selection and binary search. NaN is greatest, -0.0 equals 0.0, and equal elements keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tkdsl.errors import CompileError
from tkdsl.ir.core import Shape
from tkdsl.ir.dtypes import Kind, float32, int64
from tkdsl.ir.ops.sorting import LONGEST_SORT
from tkdsl.ir.ops.sorting import topk as topk_op
from tkdsl.ir.sizes import Size, at_most, bounds
from tkdsl.language.arithmetic import apply, astype, isnan, truth, where
from tkdsl.language.creation import arange, empty, zeros
from tkdsl.language.gradients import stop_gradient
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.manipulation import ravel
from tkdsl.language.library.support import as_array, as_constant, is_complex, require, require_equal
from tkdsl.language.loops import grid, tiles
from tkdsl.language.numbers.untyped import untyped
from tkdsl.language.reducing import comparable, with_digits
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, NeedsConstant, Untyped, axis_number, integer, operand

__all__ = ["argsort", "searchsorted", "sort", "topk"]
_value: Callable[[Any], Any] = builtin(operand)
_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")  # A stable sort serves for them all.
_SHORT_SEARCHES = (16, 256)  # the classes of the lengths whose search is unrolled, and so fuses with its neighbours


class Ranked(NamedTuple):
    values: Array
    indices: Array


def _first(x: Any, array: Array, k: Size, axis: int, largest: bool) -> Ranked:
    """`array` is `x`, with all its digits."""
    scope = current()
    source = array.value if array.dtype.is_float8 else comparable(array.value)  # A cast back would saturate.
    values, indices = topk_op(scope, source, k, axis, largest)
    if isinstance(x, Untyped):
        return Ranked(untyped(scope.cast(values, float32), values, x.origin), Array(indices))
    return Ranked(astype(Array(values), array.dtype), Array(indices))


@builtin
def topk(x: Any, k: Any, axis: Any = -1, *, largest: Any = True) -> Ranked:
    """The `k` largest values and their indices, largest first, or else the smallest. Ties go to the lowest index."""
    scope, array = current(), with_digits(x)
    axis, count = axis_number(axis, len(array.shape)), scope.assumptions.fix(integer(k, "`k`"))
    if count is None or count < 0:
        raise NeedsConstant("`k` must be a constant, and zero or more", hint="make it a keyword-only parameter")
    if not at_most(count, length := array.shape[axis]):
        enough = truth(apply("le", count, length)).value
        if scope.known_at_launch(length):
            scope.check(enough, f"`topk` needs an axis of at least k={count} elements")
        else:
            hint = "the last tile may be short: concatenate it with the best so far"
            message = f"`topk` needs k={count} elements, and this axis has {{}}"
            scope.expect(enough, message, [scope.index(length)], hint, summary=message.format("fewer"))
    return _first(x, array, count, axis, bool(as_constant(largest, "`largest`")))


@builtin
def _sorted(x: Any, axis: Any, descending: Any, kind: Any) -> Ranked:
    scope, array = current(), with_digits(x)
    if as_constant(kind, "`kind`") not in _KINDS:
        raise CompileError(f"there is no kind of sort {kind!r}", hint="leave `kind` out: every sort is stable")
    axis = axis_number(axis, len(array.shape))
    if not at_most(length := array.shape[axis], LONGEST_SORT):
        scope.check(truth(apply("le", length, LONGEST_SORT)).value, "an axis to sort has at most 2**31 elements")
    return _first(x, array, array.value.shape[axis], axis, bool(as_constant(descending, "`descending`")))


def sort(a: Any, axis: Any = -1, kind: Any = None, *, descending: Any = False, stable: Any = True) -> Any:
    """The elements in order along `axis`, or of the flattened array. Every sort is stable."""
    return (_sorted(ravel(a), 0, descending, kind) if axis is None else _sorted(as_array(a), axis, descending, kind))[0]


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, descending: Any = False, stable: Any = True) -> Any:
    """The positions from which `sort` takes its elements."""
    return (_sorted(ravel(a), 0, descending, kind) if axis is None else _sorted(as_array(a), axis, descending, kind))[1]


def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    """Where each of `v` would go in the ascending `a`: before its equals, or on their `"right"`.

    As in torch, `a` may have several rows, if `v` has the same ones. `sorter` is the `argsort` of an unsorted `a`.
    """
    a, v = _ordered(as_array(a)), _ordered(as_array(v))
    require(as_constant(side, "`side`") in ("left", "right"), f"there is no side {side!r}", 'give "left" or "right"')
    require(a.ndim > 0, "a scalar cannot be searched", "give an array of at least one axis")
    require(a.ndim == 1 or a.ndim == v.ndim, "the array has rows that the values lack", "give both as many axes")
    for ours, theirs in zip(a.shape[:-1], v.shape):
        require_equal(ours, theirs, "the array and the values differ in their rows")
    if sorter is not None:
        a = a[(*_rows_of(a, a), _checked_sorter(as_array(sorter), a))]
    if not _needs_grid(a.shape[-1], v.shape):
        return _search(a, _rows_of(a, v), v, side)
    rows, each = math.prod(a.shape[:-1]), math.prod(v.shape[a.ndim - 1 :])
    table, wanted = a.reshape(rows, a.shape[-1]), v.reshape(rows, each)
    found: Any = empty((rows, each), int64)
    for m, n in grid(tiles(rows), tiles(each)):
        found[m, n] = _search(table, [m.index[:, None]], wanted[m, n], side)
    return found.reshape(v.shape).copy()


def _search(a: Any, rows: Any, v: Any, side: str) -> Any:
    """A branch-free binary search. `count` elements are known to go before `v`."""
    count, length = _value(zeros(v.shape, int64)), a.shape[-1]
    if (steps := _unrolled_steps(length)) is None:
        for bit in reversed(range(_most_bits(length))):
            if (step := astype(1, int64) << bit) <= length:
                count = _advanced(count, step, a, rows, v, side)
    else:
        for step in steps:
            count = _advanced(count, step, a, rows, v, side)
    return count


def _advanced(count: Any, step: Any, a: Any, rows: Any, v: Any, side: str) -> Any:
    last = padded(a)[(*rows, count + (step - 1))]
    goes_before = _is_less(last, v) if side == "left" else ~_is_less(v, last)
    return where(goes_before & (count + step <= a.shape[-1]), count + step, count)


def _is_less(a: Any, b: Any) -> Any:
    return (a < b) | (isnan(b) & ~isnan(a))


def _ordered(x: Any) -> Any:
    require(not is_complex(x), "complex numbers have no order", "take `.real`, `.imag` or `tk.abs` of them first")
    return stop_gradient(astype(x, float32) if x.dtype.is_float8 else x)


def _rows_of(a: Any, v: Any) -> list[Any]:
    """The indices that give each of `v` its own row of `a`."""
    return [arange(a.shape[axis])[(..., *[None] * (v.ndim - 1 - axis))] for axis in tuple(range(a.ndim - 1))]


def _checked_sorter(sorter: Any, a: Any) -> Any:
    is_like = sorter.dtype.kind is Kind.INTEGER and sorter.ndim == a.ndim
    require(is_like, "`sorter` must be integers in the array's shape", "give `tk.argsort` of the array")
    for ours, theirs in zip(sorter.shape, a.shape):
        require_equal(ours, theirs, "`sorter` and the array differ in shape")
    return sorter


@builtin
def _most_bits(length: Size) -> int:
    return int(min(bounds(length)[1], 1 << 61)).bit_length()


@builtin
def _unrolled_steps(length: Size) -> tuple[int, ...] | None:
    """Powers of two that add up to at least `length`, if it is sure to be short."""
    assumptions, most = current().assumptions, bounds(length)[1]
    if not isinstance(length, int) and assumptions.for_call and assumptions.peek(length) is not None:
        most = min([most, *(top for top in _SHORT_SEARCHES if assumptions.is_short(length, top))])
    return tuple(1 << bit for bit in reversed(range(int(most).bit_length()))) if most <= _SHORT_SEARCHES[-1] else None


@builtin
def _needs_grid(length: Size, shape: Shape) -> bool:
    """Outside a grid, each step of a loop would be a launch."""
    scope = current()
    return not scope.in_grid and all(map(scope.known_at_launch, shape)) and _unrolled_steps(length) is None
