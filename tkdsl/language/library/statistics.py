"""Counts, differences and running totals."""

from __future__ import annotations

from typing import Any

from tkdsl.ir.dtypes import bool_
from tkdsl.language import reducing
from tkdsl.language.arithmetic import astype
from tkdsl.language.concatenation import concatenate
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.manipulation import ravel
from tkdsl.language.library.support import along, as_array, as_constant, axis_in, fixed, require
from tkdsl.language.scanning import cumprod, cumsum
from tkdsl.language.shaping import broadcast_to

__all__ = ["amax", "amin", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "isin"]
amax, amin = reducing.max, reducing.min


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """How many elements are not 0."""
    return astype(a, bool_).sum(axis, keepdims=keepdims)


def isin(element: Any, test_elements: Any, *, invert: Any = False) -> Any:
    """Whether each element is among `test_elements`. It is compared with all of them."""
    found = (as_array(element)[..., None] == ravel(test_elements)).any(-1)
    return ~found if as_constant(invert, "`invert`") else found


def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    """The differences between neighbours along `axis`, taken `n` times."""
    x, n = as_array(a), fixed(n, "`n`")
    axis = axis_in(axis, x.ndim)
    require(n >= 0, f"`n` is {n}", "give zero or more")
    if n > 0 and (prepend is not None or append is not None):
        x = concatenate([*_end(prepend, x, axis), x, *_end(append, x, axis)], axis)
    while n > 0:
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x, n = later != earlier if x.dtype == bool_ else later - earlier, n - 1
    return x


def _end(given: Any, x: Any, axis: int) -> list[Any]:
    if given is None:
        return []
    end = as_array(given)
    return [end if end.ndim else broadcast_to(end, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))]


def cumulative_sum(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: Any = False) -> Any:
    """`cumsum`, which may start with the sum of nothing."""
    return _running(cumsum, 0, as_array(x), axis, dtype, include_initial)


def cumulative_prod(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: Any = False) -> Any:
    """`cumprod`, which may start with the product of nothing."""
    return _running(cumprod, 1, as_array(x), axis, dtype, include_initial)


def _running(scan: Any, identity: int, x: Any, axis: Any, dtype: Any, include_initial: Any) -> Any:
    require(axis is not None or x.ndim <= 1, "an array of several axes needs an `axis`", "or flatten it first")
    x, axis = (ravel(x), 0) if axis is None else (x, axis_in(axis, x.ndim))
    if as_constant(include_initial, "`include_initial`"):  # padding the input lets the scan be stored as it is made
        x = along(padded(x, identity), axis, slice(-1, None))
    return scan(x, axis, dtype)
