"""`tk.linalg`: NumPy's products and norms, and its Cholesky factorization."""

from __future__ import annotations

import math
from typing import Any

from tkdsl.language import arithmetic as tk
from tkdsl.language.concatenation import stack
from tkdsl.language.library import manipulation, products
from tkdsl.language.library.creation import eye
from tkdsl.language.library.manipulation import matrix_transpose, moveaxis, unstack
from tkdsl.language.library.products import outer, tensordot, vecdot
from tkdsl.language.library.support import as_array, as_constant, axes_in, fixed, floating, require, require_equal
from tkdsl.language.library.triangular import cholesky
from tkdsl.language.matmuls import matmul
from tkdsl.language.shaping import broadcast_to

# fmt: off
__all__ = [  # noqa: RUF022
    "matmul", "matrix_transpose", "outer", "tensordot", "vecdot", "diagonal", "trace", "cross", "matrix_power",
    "vector_norm", "matrix_norm", "norm", "cholesky",
]
# fmt: on


def diagonal(x: Any, *, offset: Any = 0) -> Any:
    """A diagonal of each matrix."""
    return manipulation.diagonal(x, offset, -2, -1)


def trace(x: Any, *, offset: Any = 0, dtype: Any = None) -> Any:
    """The sum of a diagonal of each matrix."""
    return products.trace(x, offset, -2, -1, dtype)


def cross(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    """The cross products of the vectors along `axis`."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    for x in (a, b):
        require_equal(x.shape[-1], 3, "a cross product needs vectors of 3 elements")
    a, b = unstack(a, -1), unstack(b, -1)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


def matrix_power(a: Any, n: Any) -> Any:
    """Each square matrix to the power `n`, by repeated squaring."""
    x, n = as_array(a), fixed(n, "the exponent of `matrix_power`")
    require(x.ndim >= 2 and n >= 0, "`matrix_power` needs matrices, and an exponent of 0 or more", "it cannot invert")
    require_equal(x.shape[-2], x.shape[-1], "only a square matrix has powers")
    if n <= 1:
        return x.copy() if n else broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def _sizes(x: Any) -> Any:
    x = as_array(x)
    return floating(tk.abs(x)) if x.dtype.is_inexact else tk.abs(floating(x))


def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit where `ord` is 0 or infinite."""
    sizes = _sizes(x)
    require(isinstance(as_constant(ord, "`ord`"), int | float), f"vectors have no norm {ord!r}", "give a number")
    if math.isinf(ord):
        return sizes.max(axis, keepdims=keepdims) if ord > 0 else sizes.min(axis, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).sum(axis, keepdims=keepdims).astype(sizes.dtype)
    return (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """The Frobenius norm of each matrix, or its extreme sum of a column (`ord` of 1 or -1) or a row (infinite)."""
    return _matrix_norm(x, (-2, -1), keepdims, ord)


def _matrix_norm(x: Any, axes: Any, keepdims: bool, ord: Any) -> Any:
    known = ("fro", 1, -1, math.inf, -math.inf)
    require(as_constant(ord, "`ord`") in known, f"there is no matrix norm {ord!r} here", f"use one of {known}")
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    sums = _sizes(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return sums.max(axes, keepdims=keepdims) if ord > 0 else sums.min(axes, keepdims=keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """`vector_norm` along one axis, and `matrix_norm` along two."""
    axes = axes_in(axis, as_array(x).ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    require(len(axes) == 2, f"a norm of order {ord!r} needs one axis or two", "use `tk.linalg.vector_norm`")
    return _matrix_norm(x, axes, keepdims, ord)
