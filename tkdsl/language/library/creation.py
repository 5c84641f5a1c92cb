"""Arrays that follow from numbers or from positions."""

from __future__ import annotations

from typing import Any

from tkdsl.ir.dtypes import Kind, float32, float64
from tkdsl.language.arithmetic import astype, floor, where
from tkdsl.language.concatenation import stack
from tkdsl.language.creation import arange, as_shape
from tkdsl.language.library.manipulation import broadcast_arrays, ravel
from tkdsl.language.library.support import as_array, as_constant, as_integer, require
from tkdsl.language.numbers.untyped import from_float64
from tkdsl.language.scope import builtin
from tkdsl.language.shaping import reshape
from tkdsl.language.tables import is_table
from tkdsl.language.values import Stored, as_dtype, operand

__all__ = ["array", "asarray", "eye", "linspace", "meshgrid"]

_as_shape, _as_dtype, _from_float64 = builtin(as_shape), builtin(as_dtype), builtin(from_float64)


@builtin
def asarray(a: Any, dtype: Any = None, *, copy: Any = None) -> Any:
    """A number, or a nest of numbers or arrays, as an array. Memory stays itself, unless it is copied or converted."""
    x = stack([asarray(row) for row in a]) if isinstance(a, tuple | list) and not is_table(a) else as_array(a)
    is_memory = isinstance(x, Stored)
    if dtype is not None and not (is_memory and x.dtype is as_dtype(dtype)):
        require(copy is not False or x.dtype is as_dtype(dtype), "a conversion makes a copy", "leave out `copy=False`")
        return astype(x, dtype)
    return operand(x) if copy and is_memory else x


@builtin
def array(object: Any, dtype: Any = None) -> Any:
    """`asarray`, with a copy."""
    return asarray(object, dtype, copy=True)


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    """A matrix with 1 on its `k`th diagonal and 0 elsewhere, float32 by default."""
    rows, columns = _as_shape((N, N if M is None else M))
    require(min(rows, columns) >= 0, "an array's size is negative", "sizes are zero or more")
    return astype(arange(rows)[:, None] + as_integer(k, "`k`") == arange(columns), float32 if dtype is None else dtype)


def linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`. They are worked out in float64, and rounded once."""
    first, last, num = astype(start, float64), astype(stop, float64), as_integer(num, "`num`")
    require(num >= 0, "`num` is negative", "give zero or more")
    rank, steps = max(first.ndim, last.ndim), max(num - 1 if as_constant(endpoint, "`endpoint`") else num, 1)
    i = reshape(arange(num), (num,) + (1,) * rank)
    points = where(i == steps, last, i * ((last - first) / steps) + first)
    if dtype is None:
        return _from_float64(points)
    return astype(floor(points) if _as_dtype(dtype).kind is Kind.INTEGER else points, dtype)


def meshgrid(*xi: Any, indexing: Any = "xy") -> tuple[Any, ...]:
    """Each vector, broadcast along the axes of the others. With "xy", the first two axes are exchanged."""
    require(indexing in ("xy", "ij"), f"there is no indexing {indexing!r}", 'use "xy" or "ij"')
    axes = [1 - i if indexing == "xy" and i < 2 <= len(xi) else i for i in range(len(xi))]
    shapes = [[-1 if i == axis else 1 for i in range(len(xi))] for axis in axes]
    return broadcast_arrays(*[reshape(ravel(x), shape) for x, shape in zip(xi, shapes)])
