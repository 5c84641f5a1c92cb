"""Midpoint-radius interval arithmetic: a float64 middle, and a radius that bounds the error of correct code.

Each operation widens the radius by what its operands' radii can do, and by its own rounding in the program's dtype.
An infinite radius means that anything may come out, as after an overflow. A Boolean with a radius may go either way.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tkdsl.ir.dtypes import LARGEST_FLOAT8, DType, Kind, convert, float32, float64, widened
from tkdsl.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS

Array = NDArray[Any]

ELEMENTARY = {float32: 1e-5, float64: 1e-13}  # the error that the language allows such a function
SURELY_EXACT = 2048  # every accumulator sums whole numbers this far without rounding
_SLOPES = {"add": 1, "sub": 1, "neg": 1, "abs": 1, "sin": 1, "cos": 1, "hypot": 1, "erf": 1.2}  # the steepest
_NEVER_ROUND = ("neg", "abs", "maximum", "minimum", "copysign", "floor", "ceil", "round")
_RELATIVE = ("exp", "exp2", "sqrt", "rsqrt", "pow", "hypot")  # the others also err by an absolute amount
_POLES = {"div": 1, "floordiv": 1, "mod": 1, "pow": 0, "atan2": 0}  # the operand that must stay clear of zero
_salt = np.random.default_rng(0)


class Interval(NamedTuple):
    middle: Array  # integers and Booleans keep their own dtype
    radius: Array | None = None  # None if all of it is exact

    @property
    def spread(self) -> Array:
        return np.broadcast_to(0.0 if self.radius is None else self.radius, self.middle.shape)

    @property
    def is_exact(self) -> bool:
        return self.radius is None or not self.radius.any()

    def at(self, index: Any) -> Interval:
        """A copy of the elements that `index` selects."""
        return Interval(np.array(self.middle[index]), None if self.radius is None else np.array(self.spread[index]))


class Format(NamedTuple):
    unit: float  # the relative error of one rounding
    least: float  # the absolute error of one underflow
    largest: float


@functools.cache
def format_of(dtype: DType) -> Format:
    if dtype is float64:  # with room for a reference that has no more precision than the kernel
        return Format(2.0**-49, float(np.finfo(float).tiny), float(np.finfo(float).max))
    facts = ml_dtypes.finfo(dtype.dtype)
    least = max(float(facts.smallest_subnormal) / 2, float(np.finfo(np.float32).tiny))
    return Format(float(facts.eps) / 2, least, float(facts.max))


def exact(values: Any, dtype: DType) -> Interval:
    return Interval(np.array(values, np.float64 if dtype.is_float else dtype.dtype))


def constant(value: Any, dtype: DType) -> Interval:
    """A number with many digits may have been rounded already, so it counts as inexact. NaN means "no value"."""
    if not dtype.is_float:
        return exact(value, dtype)
    if not math.isfinite(stored := float(convert(value, dtype))):
        return Interval(np.array(stored), np.array(np.inf) if math.isnan(stored) else None)
    is_plain = stored == value and (stored.is_integer() or (math.frexp(stored)[0] * 64).is_integer())
    error = abs(stored) * format_of(dtype).unit + abs(stored - value)
    return Interval(np.array(value, np.float64), None if is_plain else np.array(error))


def sizes_of(values: Array) -> Array:
    """Magnitudes, with 0 for what is not finite, since that carries no rounding error."""
    sizes = np.abs(values, dtype=np.float64)
    return sizes if np.isfinite(sizes).all() else np.where(np.isfinite(sizes), sizes, 0)


def settled(middle: Array, radius: Array, error: Any, dtype: DType, reach: Array | None = None) -> Interval:
    """With an operation's own `error` added. `reach` bounds its partial results, if they may exceed the last.

    Each radius is nudged at random, so that two are equal only if one is a copy of the other: that is how `x == max(x)`
    can be decided for an `x` that is itself inexact.
    """
    limits, is_finite = format_of(dtype), np.isfinite(middle)
    is_safe = (sizes_of(middle) if reach is None else reach) + radius <= limits.largest * (1 + limits.unit / 2)
    total = (radius * (1 + 2 * limits.unit) + error) * (1 + 1e-6 * _salt.random(middle.shape))
    if not (is_safe.all() and is_finite.all()):
        total = np.where(is_safe, np.where(is_finite, total, 0), np.inf)
    return Interval(middle, np.asarray(total))


def rounded(x: Interval, dtype: DType, roundings: float = 1) -> Interval:
    middle, limits = x.middle, format_of(dtype)
    error = sizes_of(middle) * (limits.unit * roundings) + limits.least
    if not x.spread.all():
        fits = middle.astype(float32.dtype if dtype is float64 else dtype.dtype).astype(np.float64) == middle
        if roundings > 1:  # that this order is exact says nothing of the others
            fits &= (middle == np.rint(middle)) & (np.abs(middle) <= SURELY_EXACT)
        error = np.where(fits & (x.spread == 0), 0, error)
    return settled(middle, x.spread, error, dtype)


def elementwise(name: str, dtype: DType, operands: Sequence[Interval], roundings: float = 1) -> Interval:
    """`roundings` says how many this one may stand for, in code that orders the work differently."""
    middle = np.asarray(ELEMENTWISE[name].numpy(*(operand.middle for operand in operands)))
    is_exact = all(operand.radius is None for operand in operands)
    x = Interval(
        middle if dtype.is_float else middle.astype(dtype),
        None if is_exact else _propagated_radius(name, middle, operands),
    )
    if not dtype.is_float or name in _NEVER_ROUND:
        return x
    if not ELEMENTWISE[name].special:
        return rounded(x, dtype, roundings)
    limits, sizes, radius = format_of(dtype), sizes_of(middle), x.spread
    allowed = ELEMENTARY[widened(dtype)] / (10 if name == "div" else 1)
    error = (
        sizes * limits.unit + limits.least + allowed * (sizes if name in ("div", *_RELATIVE) else np.maximum(sizes, 1))
    )
    if name == "div":  # by way of a reciprocal, which may be flushed to zero
        error = error + sizes_of(operands[0].middle) * format_of(widened(dtype)).least
    if name in ("exp", "exp2", "expm1", "pow"):  # even float64 can overflow
        radius = np.where(np.isinf(middle) & np.isfinite(operands[0].middle), np.inf, radius)
    return settled(middle, radius, error, dtype)


def _propagated_radius(name: str, middle: Array, operands: Sequence[Interval]) -> Array:
    """How far the operands' radii can move a result."""
    a, b, kind = operands[0], operands[-1], operands[0].middle.dtype.kind
    doubt: Any = functools.reduce(np.add, (operand.spread for operand in operands))
    if name in ("maximum", "minimum"):
        both = Interval(
            *(np.stack(np.broadcast_arrays(*pair)) for pair in ((a.middle, b.middle), (a.spread, b.spread)))
        )
        return _extreme_radius(both, middle, (0,))
    if kind == "b" and name in ("and", "or"):
        lows, highs = [x.middle & (x.spread == 0) for x in operands], [x.middle | (x.spread > 0) for x in operands]
        return np.asarray(ELEMENTWISE[name].numpy(*lows) != ELEMENTWISE[name].numpy(*highs), np.float64)
    if ELEMENTWISE[name].compares:
        is_copy = (a.middle == b.middle) & (a.spread == b.spread) & np.isfinite(doubt) & (kind == "f")
        is_apart = np.abs(np.subtract(a.middle, b.middle, dtype=np.float64)) > doubt
        return np.asarray((doubt > 0) & ~is_apart & ~is_copy, np.float64)
    if name in _SLOPES or kind == "b":
        return np.asarray(doubt * _SLOPES.get(name, 1))
    if name == "mul" and np.isfinite(middle).all():
        moved = (sizes_of(a.middle) + a.spread) * b.spread + sizes_of(b.middle) * a.spread
    elif kind != "f":
        moved = np.where(doubt > 0, np.inf, 0)
    else:
        moved = _at_corners(ELEMENTWISE[name].numpy, middle, operands)
    if name in _POLES and (pole := operands[_POLES[name]]).radius is not None:
        moved = np.where((pole.spread > 0) & (np.abs(pole.middle) <= pole.spread), np.inf, moved)
    if name == "mod" and kind == "f":
        moved = np.where(_at_corners(np.floor_divide, a.middle // b.middle, operands) > 0, np.inf, moved)
    return np.where(np.isfinite(doubt) & ~np.isnan(moved), moved, np.inf)


def _at_corners(function: Callable[..., Any], middle: Array, operands: Sequence[Interval]) -> Array:
    """For a function that is monotonic in each operand."""
    ends = [[x.middle] if x.radius is None else [x.middle - x.radius, x.middle + x.radius] for x in operands]
    return functools.reduce(np.maximum, (distance(function(*corner), middle) for corner in itertools.product(*ends)))


def distance(a: Any, b: Any) -> Array:
    """Zero between equal infinities or two NaNs, and infinite between a NaN and a number."""
    gap = np.asarray(np.abs(np.subtract(a, b, dtype=np.float64)))
    if np.isnan(gap).any():
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def _extreme_radius(x: Interval, best: Array, axes: tuple[int, ...]) -> Array:
    """The winner's own radius if it cannot lose, so that it is still known for a copy."""
    gaps = distance(x.middle, np.expand_dims(best, axes))
    radius = np.where(np.isinf(x.spread), np.inf, x.spread - gaps).max(axes, initial=0)
    rivals = (gaps <= x.spread + np.expand_dims(radius, axes)).sum(axes)
    return np.asarray(radius * np.where(rivals > 1, 1 + 1e-5, 1))


def ranked_radius(x: Interval, axis: int) -> tuple[Array, Any]:
    """For each place in a stable ascending sort: its radius, and whether another element might take it.

    The i-th least element lies between the i-th least of the lower ends, and the i-th least of the upper ends.
    """
    order = np.argsort(x.middle, axis, kind="stable")
    middle, radius = (np.moveaxis(np.take_along_axis(part, order, axis), axis, -1) for part in (x.middle, x.spread))
    middle = np.where(np.isnan(middle), np.inf, middle)
    low, high = (np.where(np.isinf(radius), sign * np.inf, middle + sign * radius) for sign in (-1, 1))

    def meets(others: Any) -> Any:
        """Whether each element overlaps one of `others`, apart from itself. NaN stands for no element."""
        before = np.fmax.accumulate(np.where(others, high, np.nan), -1)
        after = np.fmin.accumulate(np.where(others, low, np.nan)[..., ::-1], -1)[..., ::-1]
        found = np.zeros(middle.shape, bool)
        found[..., 1:] = before[..., :-1] >= low[..., 1:]
        found[..., :-1] |= after[..., 1:] <= high[..., :-1]
        return found

    is_contested = np.where(radius > 0, meets(True), meets(radius > 0))
    reach = np.maximum(distance(np.sort(low), middle), distance(np.sort(high), middle)) * (1 + 1e-5)
    radius = np.where(is_contested, np.maximum(reach, radius), radius)
    return np.moveaxis(radius, -1, axis), np.moveaxis(is_contested, -1, axis)


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    middle = np.where(condition.middle, a.middle, b.middle)
    if condition.radius is None and a.radius is None and b.radius is None:
        return Interval(middle)
    radius = np.where(condition.middle, a.spread, b.spread)
    if not condition.is_exact:
        radius = np.where(condition.spread > 0, distance(a.middle, b.middle) + np.maximum(a.spread, b.spread), radius)
    return Interval(middle, radius)


def cast(x: Interval, source: DType, target: DType) -> Interval:
    if not target.is_float:
        middle = convert(x.middle, target)
        if x.radius is None or (not source.is_float and target.kind is Kind.INTEGER):
            return Interval(middle, x.radius)
        if target.kind is Kind.BOOL:
            return Interval(middle, np.asarray((x.spread > 0) & ~(np.abs(x.middle) > x.spread), np.float64))
        moved = _at_corners(lambda x: convert(x, target), middle, [x])
        return Interval(middle, np.where(np.isinf(x.spread), np.inf, moved))
    x = Interval(x.middle.astype(np.float64), x.radius)
    if source.is_float and target.itemsize > source.itemsize:
        return x
    if not target.is_float8:
        return rounded(x, target)
    largest, limits = LARGEST_FLOAT8[target], format_of(target)
    middle = np.asarray(np.clip(x.middle, -largest, largest))  # a reference may saturate, or not
    error = sizes_of(middle) * limits.unit + limits.least + distance(middle, x.middle)
    return settled(middle, x.spread, error, float32)


def bitcast(x: Interval, source: DType, target: DType) -> Interval:
    middle = exact(convert(x.middle, source).view(target.dtype), target).middle
    is_unknown = (x.spread > 0) | np.isnan(middle)
    return Interval(middle, np.where(is_unknown, np.inf, 0) if is_unknown.any() else None)


def summing_error(terms: Any, mass: Array, dtype: DType, are_whole: bool) -> Array:
    """The worst for a sum in any order, of so many terms whose magnitudes come to `mass`."""
    error = mass * ((terms + 4) / 2 * format_of(dtype).unit) + format_of(dtype).least
    return np.where(mass <= min(SURELY_EXACT, 1 / format_of(dtype).unit), 0, error) if are_whole else np.asarray(error)


def is_whole(*intervals: Interval) -> bool:
    return all(x.is_exact and (x.middle == np.rint(x.middle)).all() for x in intervals)


def reduce(kind: str, x: Interval, axes: tuple[int, ...], dtype: DType) -> Interval:
    ufunc: Any = ELEMENTWISE[REDUCTIONS[kind].combine].numpy
    middle = np.asarray(ufunc.reduce(x.middle, axes, x.middle.dtype, initial=REDUCTIONS[kind].identity(dtype)))
    if x.radius is None and (kind in ("max", "min") or not dtype.is_float):
        return Interval(middle)
    if kind in ("max", "min"):
        return Interval(middle, _extreme_radius(x, middle, axes))
    sizes, terms = sizes_of(x.middle), math.prod(x.middle.shape[axis] for axis in axes)
    moved = x.spread.sum(axes) if kind == "sum" else (sizes + x.spread).prod(axes) - sizes.prod(axes)
    if not dtype.is_float:
        return Interval(middle, np.asarray(np.nan_to_num(moved, nan=np.inf, posinf=np.inf)))
    if kind == "sum":
        return settled(middle, moved, summing_error(terms, mass := sizes.sum(axes), dtype, is_whole(x)), dtype, mass)
    reach, limits = np.maximum(sizes, 1).prod(axes), format_of(dtype)
    return settled(middle, moved, terms * (sizes_of(middle) * limits.unit + reach * limits.least), dtype, reach)


def matmul(a: Interval, b: Interval, dtype: DType, coarseness: float, flushes: bool = False) -> Interval:
    """`coarseness` is the relative error of each term, where the hardware drops bits. It may also drop subnormals."""
    middle = a.middle @ b.middle if dtype.is_float else a.middle.astype(dtype) @ b.middle.astype(dtype)
    if not dtype.is_float and a.radius is None and b.radius is None:
        return Interval(middle)
    left, right, moved = sizes_of(a.middle), sizes_of(b.middle), np.zeros(middle.shape)
    if not a.is_exact:
        moved += a.spread @ right
    if not b.is_exact:
        moved += (left + a.spread) @ b.spread
    if not dtype.is_float:
        return Interval(middle, np.nan_to_num(moved, nan=np.inf, posinf=np.inf))
    mass = left @ right
    error = summing_error(left.shape[-1], mass, dtype, is_whole(a, b)) + coarseness * mass
    if flushes:
        least = format_of(dtype).least
        lost = (left * (left < least)) @ right + left @ (right * (right < least))
        error = error + lost + least * (np.sign(left) @ np.sign(right))
    return settled(middle, moved, error, dtype, mass)
