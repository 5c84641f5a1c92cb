"""Reductions. Sums of narrow floats accumulate in, and return, float32."""

from __future__ import annotations

import math
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import COMPLEX_ADVICE, DType, bool_, complex64, float64, int8, int64, uint64, widened
from tkdsl.ir.sizes import at_most
from tkdsl.language import arithmetic
from tkdsl.language.arithmetic import apply, astype, truth, where
from tkdsl.language.complex_rules import on_complex
from tkdsl.language.numbers.untyped import accumulated, as_untyped, has_float_dtype, keeps_untyped
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Untyped, as_dtype, axis_numbers, converted, operand, strong


def _reduce(kind: str, x: Value, axis: Any, keepdims: bool, finds: bool = False) -> Array:
    """With `finds`, the result is a position among the reduced elements, so it needs no bounds check as an index."""
    scope, axes = current(), axis_numbers(axis, x.rank)
    reduced = scope.reduce(kind, x, axes)
    if finds and axes and reduced.producer:
        reduced.producer.attributes["finds"] = True
    kept = iter(range(reduced.rank))
    return Array(
        scope.arrange(reduced, [None if i in axes else next(kept) for i in range(x.rank)]) if keepdims else reduced
    )


def accumulator(source: DType, asked: Any) -> tuple[DType, DType]:
    """The accumulator dtype and the result dtype of a sum or a product."""
    natural = widened(source) if source.is_inexact else int64 if source.signed or source is bool_ else uint64
    wanted = natural if asked is None else as_dtype(asked)
    return int64 if wanted is bool_ else widened(wanted), wanted


def _accumulate(kind: str, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Array:
    if isinstance(a, Untyped) and dtype is None:
        return accumulated([a], lambda x: _reduce(kind, x.value, axis, keepdims))
    x = a if isinstance(a, Untyped) else Array(strong(a))
    working, wanted = accumulator(x.dtype, dtype)
    if working is complex64:
        return on_complex(kind, astype(x, working), axis, keepdims)  # type: ignore[no-any-return]
    return astype(_reduce(kind, converted(x, working), axis, keepdims), wanted)


def with_digits(a: Any) -> Array:
    """Give `a` a dtype that is precise enough to keep distinct elements distinct."""
    return Array(a.double if isinstance(a, Untyped) else strong(a))


def comparable(x: Value) -> Value:
    if x.dtype is complex64:
        raise CompileError("complex numbers have no order", hint=COMPLEX_ADVICE)
    return current().cast(x, int8 if x.dtype is bool_ else widened(x.dtype))


@keeps_untyped
def _extreme(a: Any, kind: str, axis: Any, keepdims: bool) -> Array:
    scope, x, message = current(), strong(a), f"`{kind}` has no value over an empty axis"
    for size in (scope.resolve(x.shape[i]) for i in axis_numbers(axis, x.rank)):
        if at_most(1, size):
            continue
        holds = scope.elementwise("le", scope.index(1), scope.index(size))
        if scope.follows_from_arguments(holds):
            scope.check(holds, message)
        else:
            scope.expect(holds, message, hint="test the length first, as in `if lo < hi:`")
    return astype(_reduce(kind, comparable(x), axis, keepdims), x.dtype)


@keeps_untyped
def floating(a: Any) -> Array:
    """Convert `a` to the float dtype in which its statistics are computed."""
    x = operand(a)
    if x.dtype is complex64:
        raise CompileError("this function does not take complex numbers", hint=COMPLEX_ADVICE)
    return astype(x, widened(x.dtype)) if has_float_dtype(x) else as_untyped(x)


def _sample(a: Any) -> Array:
    """`floating`, for a mean or a variance. Those of integers that float32 cannot hold are float64, as in NumPy."""
    array = operand(a)
    if array.dtype is complex64:
        return array
    return floating(array) if array.dtype.is_float or array.dtype.itemsize < 4 else as_untyped(array, float64)


def _count(x: Array, axis: Any) -> Any:
    return math.prod(x.shape[i] for i in axis_numbers(axis, len(x.shape)))


@builtin
def sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The sum over `axis`, or over all axes."""
    return _accumulate("sum", a, axis, dtype, keepdims)


@builtin
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The product over `axis`, or over all axes."""
    return _accumulate("prod", a, axis, dtype, keepdims)


@builtin
def max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element, or NaN if there is one."""
    return _extreme(a, "max", axis, keepdims)


@builtin
def min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The least element, or NaN if there is one."""
    return _extreme(a, "min", axis, keepdims)


@builtin
def any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Whether some element is non-zero."""
    return apply("gt", _reduce("max", astype(truth(a), int8).value, axis, keepdims), 0)


@builtin
def all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Whether every element is non-zero."""
    return apply("gt", _reduce("min", astype(truth(a), int8).value, axis, keepdims), 0)


@builtin
def mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The arithmetic mean."""
    x = _sample(a)
    return apply("div", sum(x, axis, keepdims=keepdims), _count(x, axis))


@builtin
def var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False, correction: Any = None) -> Any:
    """The mean squared distance from the mean, over `ddof` fewer elements. `correction` is another name for `ddof`."""
    if correction is not None and ddof != 0:
        raise CompileError("`ddof` and `correction` are both given", hint="they mean the same: give one")
    x, ddof = _sample(a), ddof if correction is None else correction
    centred = apply("sub", x, mean(x, axis, keepdims=True))
    distances = arithmetic.abs(centred) if x.dtype is complex64 else centred
    squares = sum(apply("mul", distances, distances), axis, keepdims=keepdims)
    return apply("div", squares, apply("maximum", apply("sub", _count(x, axis), ddof), 0))


@builtin
def std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False, correction: Any = None) -> Any:
    """The square root of `var`."""
    return arithmetic.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims, correction=correction))


def _first_extreme(kind: str, a: Any, axis: Any, keepdims: bool) -> Array:
    scope, x = current(), with_digits(a)
    x, rank = floating(x) if x.dtype.is_float8 else x, len(x.shape)
    position: Any = None
    for i in axis_numbers(axis, rank):
        along = Array(scope.positions_along(i, rank, x.shape[i]))
        position = along if position is None else apply("add", apply("mul", position, x.shape[i]), along)
    found = apply("eq", x, _extreme(x, kind, axis, True))
    found = apply("or", found, arithmetic.isnan(x)) if x.dtype.is_float else found
    candidates = strong(where(found, 0 if position is None else position, int64.limits[1]))
    return _reduce("min", candidates, axis, keepdims, finds=True)


@builtin
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first greatest element; NaN counts as greatest."""
    return _first_extreme("max", a, axis, keepdims)


@builtin
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first least element; NaN counts as least."""
    return _first_extreme("min", a, axis, keepdims)
