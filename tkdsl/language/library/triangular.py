"""Triangular solves and Cholesky factors of small matrices.

Both are blocked as in LAPACK, and so are backward stable: a loop takes one step for each row of a diagonal block, and a
matmul then updates all that is left. Their gradients are further solves, and no derivatives of those loops.
"""

from __future__ import annotations

from typing import Any

from tkdsl.ir.dtypes import float32, float64
from tkdsl.language.arithmetic import astype, sqrt, where
from tkdsl.language.creation import arange, empty
from tkdsl.language.gradients import held_constant, with_gradient
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.manipulation import broadcast_shapes
from tkdsl.language.library.support import (
    as_array,
    as_constant,
    as_tuple,
    fixed,
    is_complex,
    is_surely_at_most,
    require,
    require_equal,
)
from tkdsl.language.loops import grid, tiles
from tkdsl.language.matmuls import matmul
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import broadcast_to, tril, triu
from tkdsl.language.values import as_dtype

__all__ = ["cholesky", "solve_triangular"]

BLOCK = 16  # a whole number of any MMA's steps
DOUBLINGS = (2, 4, 8, 16, 32, 64, 128)
_as_dtype = builtin(as_dtype)


@builtin
def _is_inline(shape: Any) -> bool:
    """A launch of its own needs to stand outside grids, and to have no tile's size or loaded length in its `shape`."""
    scope = current()
    return scope.in_grid or not all(map(scope.known_at_launch, shape))


def _order_of(a: Any, name: str) -> Any:
    require(a.ndim >= 2 and not is_complex(a), f"`{name}` needs real matrices", "give an array with two axes or more")
    require_equal(a.shape[-2], a.shape[-1], f"`{name}` needs square matrices")
    return a.shape[-1] if _is_inline(a.shape) else fixed(a.shape[-1], f"the size of the matrices of `{name}`")


def _working_dtype(*arrays: Any) -> Any:
    return float64 if any(x.dtype is float64 for x in arrays) else float32


def solve_triangular(a: Any, b: Any, *, lower: Any = False, unit_diagonal: Any = False, precision: Any = None) -> Any:
    """Solves `a @ x = b`, for a vector or a matrix `b`. It reads one triangle of `a`, and a diagonal that is not unit.

    If `precision` is a 16-bit dtype, matmuls of that dtype do all the work, which suits only a well-conditioned `a`.
    """
    a, b = as_array(a), as_array(b)
    n, is_vector = _order_of(a, "solve_triangular"), b.ndim == 1
    require(b.ndim >= 1 and not is_complex(b), "`b` must be a real vector or matrix", "give it an axis")
    b = b[:, None] if is_vector else b
    require_equal(a.shape[-1], b.shape[-2], "`b` must have a row for each row of `a`")
    lower, unit_diagonal = as_constant(lower, "`lower`"), as_constant(unit_diagonal, "`unit_diagonal`")
    narrow = None if precision is None or _as_dtype(precision).itemsize > 2 else _as_dtype(precision)
    require(
        narrow is None or (narrow.is_float and narrow.itemsize == 2), "bad `precision`", "give a 16-bit float dtype"
    )
    batch, dtype = broadcast_shapes(a.shape[:-2], b.shape[:-2]), _working_dtype(a, b)
    a, b = broadcast_to(a, (*batch, n, n)), broadcast_to(b, (*batch, *b.shape[-2:]))

    def solved(a: Any, b: Any) -> Any:
        a = (tril if lower else triu)(astype(a, dtype), (-1 if lower else 1) if unit_diagonal else 0)
        if narrow:
            return _solved_by_inverse(a, astype(b, dtype), lower, unit_diagonal, narrow)
        return _solved(a, astype(b, dtype), lower, unit_diagonal)

    if _is_inline(b.shape):
        x = solved(a, b)
    else:
        x, is_narrow = empty(b.shape, dtype), is_surely_at_most(b.shape[-1], BLOCK)
        for *position, part in grid(*(batch or [1]), 1 if is_narrow else tiles(b.shape[-1])):
            matrix = tuple(position[: len(batch)])
            columns = (*matrix, slice(None), slice(None) if is_narrow else part)
            x[columns] = solved(a[matrix], b[columns])
    return x[..., 0] if is_vector else x


def _solved(a: Any, b: Any, lower: bool, is_unit: bool) -> Any:
    """The differential of the solution is `solve(a, db - da @ x)`."""
    is_thin = is_surely_at_most(b.shape[-1], 4) or is_surely_at_most(a.shape[-1], BLOCK // 2)
    multiply = matmul if is_thin else _tf32x3
    x = _substituted(a, b, lower, is_unit, multiply)
    residual = b - multiply(a, held_constant(x))
    return with_gradient(x, _left_looking(held_constant(a), residual, lower, is_unit, multiply))


def _tf32x3(a: Any, b: Any) -> Any:
    return matmul(a, b, "tf32x3")


def _substituted(a: Any, b: Any, lower: bool, is_unit: bool, multiply: Any) -> Any:
    n = a.shape[-1]
    if is_surely_at_most(n, BLOCK):
        return _substituted_by_rows(a, b, n, lower, is_unit)
    rows, last = arange(n)[:, None], (n - 1) // BLOCK * BLOCK if lower else 0
    for start in range(0, n - BLOCK, BLOCK) if lower else reversed(range(BLOCK, n, BLOCK)):
        block, count = slice(start, start + BLOCK), BLOCK if lower else min(n - start, BLOCK)
        x = _substituted_by_rows(padded(a)[..., block, block], padded(b)[..., block, :], count, lower, is_unit)
        b = _with_block(b, x, start)
        b = where(rows >= start + BLOCK if lower else rows < start, b - multiply(padded(a)[..., block], x), b)
    block, count = slice(last, last + BLOCK), min(n - last, BLOCK)
    x = _substituted_by_rows(padded(a)[..., block, block], padded(b)[..., block, :], count, lower, is_unit)
    return _with_block(b, x, last)


def _with_block(b: Any, x: Any, start: Any) -> Any:
    """`b` with `x` in place of its rows from `start` on."""
    n = b.shape[-2]
    rows = arange(n)[:, None]
    return where((start <= rows) & (rows < start + x.shape[-2]), padded(x)[..., -start : n - start, :], b)


def _substituted_by_rows(a: Any, b: Any, count: Any, lower: bool, is_unit: bool) -> Any:
    rows = arange(a.shape[-1])[:, None]
    for i in range(count) if lower else reversed(range(count)):
        x = b[..., i, None, :] if is_unit else b[..., i, None, :] / a[..., i, i, None, None]
        b = where(rows > i if lower else rows < i, b - a[..., i, None] * x, where(rows == i, x, b))
    return b


def _left_looking(a: Any, b: Any, lower: bool, is_unit: bool, multiply: Any) -> Any:
    """The same solution, for gradients alone. Each row gathers its updates, so that the reversed loops need no sums."""
    n = a.shape[-1]
    if is_surely_at_most(n, BLOCK):
        return _left_looking_by_rows(a, b, n, lower, is_unit)
    rows, first = arange(n)[:, None], 0 if lower else (n - 1) // BLOCK * BLOCK
    block, count = slice(first, first + BLOCK), min(n - first, BLOCK)
    x = _left_looking_by_rows(padded(a)[..., block, block], padded(b)[..., block, :], count, lower, is_unit)
    b = _with_block(b, x, first)
    for start in range(BLOCK, n, BLOCK) if lower else reversed(range(0, n - BLOCK, BLOCK)):
        block, count = slice(start, start + BLOCK), min(n - start, BLOCK) if lower else BLOCK
        known = where(rows < start if lower else rows >= start + BLOCK, b, 0)
        rest = padded(b)[..., block, :] - multiply(padded(a)[..., block, :], known)
        b = _with_block(b, _left_looking_by_rows(padded(a)[..., block, block], rest, count, lower, is_unit), start)
    return b


def _left_looking_by_rows(a: Any, b: Any, count: Any, lower: bool, is_unit: bool) -> Any:
    rows = arange(a.shape[-1])[:, None]
    for i in range(count) if lower else reversed(range(count)):
        known = where(rows < i if lower else rows > i, b, 0)
        x = (where(rows == i, b, 0) - a[..., i, :, None] * known).sum(axis=-2, keepdims=True)
        b = _with_block(b, x if is_unit else x / a[..., i, i, None, None], i)
    return b


def _solved_by_inverse(a: Any, b: Any, lower: bool, is_unit: bool, narrow: Any) -> Any:
    """Inverts diagonal blocks that double in size, and refines the solution once."""
    n = a.shape[-1]
    require(is_surely_at_most(n, 2 * DOUBLINGS[-1]), "a narrow `precision` needs at most 256 rows", "leave it out")
    i, j = arange(n)[:, None], arange(n)
    if not is_unit:
        diagonal = where(i == j, a, 0).sum(axis=-1, keepdims=True)
        a, b = where(i == j, 0, a / diagonal), b / diagonal
    far, near = (i, j) if lower else (j, i)

    def corners(block: int) -> Any:
        return where((far // block == near // block + 1) & (near // block % 2 == 0), a, 0)

    inverse = where(i == j, 1, -corners(1))
    for block in DOUBLINGS:
        if not is_surely_at_most(n, block):
            halves = astype(inverse, narrow)
            inverse = inverse - astype(halves @ astype(corners(block), narrow), narrow) @ halves
    inverse = astype(held_constant(inverse), narrow)  # The refinement alone has the solution's first derivative.
    x = astype(held_constant(inverse @ astype(b, narrow)), narrow)
    return x + inverse @ astype(b - x - astype(a, narrow) @ x, narrow)


def cholesky(a: Any, *, upper: Any = False) -> Any:
    """The lower triangular `low` with `low @ low.mT == a`, from the lower triangle of `a`; or the same, transposed.

    A matrix that is not positive definite gets NaN, from the first column at which that shows.
    """
    a = as_array(a)
    _order_of(a, "cholesky")
    if as_constant(upper, "`upper`"):
        return cholesky(a.mT).mT
    if _is_inline(a.shape):
        return _factor(a)
    low = empty(a.shape, _working_dtype(a))
    for position in grid(*(a.shape[:-2] or [1])):
        matrix = as_tuple(position)[: a.ndim - 2]
        low[matrix] = _factor(a[matrix])
    return low


def _factor(a: Any) -> Any:
    """The differential is `low @ tril(m)` with the diagonal of `m` halved, where `m = inv(low) @ da @ inv(low).mT`."""
    a, i = tril(astype(a, _working_dtype(a))), arange(a.shape[-1])
    low = tril(_eliminated(a))
    known, m = held_constant(low), a + tril(a, -1).mT
    multiply = matmul if is_surely_at_most(a.shape[-1], BLOCK // 2) else _tf32x3
    m = _left_looking(known, _left_looking(known, m, True, False, multiply).mT, True, False, multiply)
    return with_gradient(low, tril(multiply(known, where(i[:, None] == i, m / 2, tril(m)))))


def _eliminated(a: Any) -> Any:
    n = a.shape[-1]
    if is_surely_at_most(n, BLOCK):
        return _eliminated_by_columns(a, 0, n)
    columns = arange(n)
    for start in range(0, n, BLOCK):
        panel = _eliminated_by_columns(padded(a)[..., start : start + BLOCK], start, min(n - start, BLOCK))
        placed = where(columns < start, a, padded(panel)[..., -start : n - start])
        a = where(columns >= start + BLOCK, a - _tf32x3(panel, panel.mT), placed)
    return a


def _eliminated_by_columns(panel: Any, start: Any, count: Any) -> Any:
    """Factors the columns from `start` on. What lies above their diagonal has no meaning."""
    rows, width = arange(panel.shape[-2]), panel.shape[-1]
    columns = arange(width)
    for j in range(count):
        column = where(rows >= start + j, panel[..., j] / sqrt(panel[..., start + j, j, None]), 0)
        update = column[..., None] * padded(column)[..., None, start : start + width]
        panel = where(columns > j, panel - update, where(columns == j, column[..., None], panel))
    return panel
