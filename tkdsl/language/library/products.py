"""Products of vectors and tensors. Those that sum have the dtypes of `@`."""

from __future__ import annotations

import string
from typing import Any

from tkdsl.language.einsum import einsum
from tkdsl.language.library.complex_numbers import conj
from tkdsl.language.library.manipulation import diagonal, moveaxis, ravel
from tkdsl.language.library.support import as_array, as_constant, as_tuple, axes_in, require, require_equal

__all__ = ["dot", "outer", "tensordot", "trace", "vecdot"]


def outer(a: Any, b: Any) -> Any:
    """Each element of `a` times each element of `b`, as a matrix."""
    return ravel(a)[:, None] * ravel(b)


def dot(a: Any, b: Any) -> Any:
    """The sum of products over the last axis of `a`, and the second-last or only axis of `b`."""
    x, y = as_array(a), as_array(b)
    if x.ndim == 0 or y.ndim == 0:
        return x * y
    return x @ y if y.ndim <= 2 else tensordot(x, y, (-1, -2))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    x, y = as_array(a), as_array(b)
    if not isinstance(as_constant(axes, "`axes`"), tuple | list):
        require(axes >= 0, f"cannot sum over {axes} axes", "give zero or more")
        axes = range(-axes, 0), range(axes)
    require(len(axes) == 2, "`axes` must be a number or a pair", "list the axes of `a`, and then those of `b`")
    ours, theirs = axes_in(as_tuple(axes[0]), x.ndim), axes_in(as_tuple(axes[1]), y.ndim)
    require(len(ours) == len(theirs), "the two lists of axes differ in length", "give each axis one partner")
    for i, j in zip(ours, theirs):
        require_equal(x.shape[i], y.shape[j], f"cannot sum over axis {i} of one array and axis {j} of the other")
    left = string.ascii_lowercase[: x.ndim]
    right = [left[ours[theirs.index(j)]] if j in theirs else string.ascii_uppercase[j] for j in range(y.ndim)]
    kept = [label for label in (*left, *right) if label not in left or label not in right]
    return einsum(f"{left},{''.join(right)}->{''.join(kept)}", x, y)


def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    """The dot products of the vectors along `axis`, with the first conjugated. The other axes broadcast."""
    x, y = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    require_equal(x.shape[-1], y.shape[-1], "the vectors of a dot product differ in length")
    products = einsum("...,...->...", conj(x), y)  # these are as wide as a matmul's
    return products.sum(-1, None if products.dtype.is_float else products.dtype)


def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    """The sum of a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)
