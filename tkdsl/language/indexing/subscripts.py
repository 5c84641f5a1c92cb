"""What stands between the brackets, as a selection."""

from __future__ import annotations

from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.value_ranges import RangeAnalysis, ends_of
from tkdsl.ir.builder import as_size
from tkdsl.ir.core import Shape, Value
from tkdsl.ir.dtypes import Kind, int64
from tkdsl.ir.ops.checks import from_the_end
from tkdsl.ir.sizes import Size, ceil_divide, maximum, minimum, symbols
from tkdsl.language.broadcasting import common_shape, stretch
from tkdsl.language.indexing.selections import Pick, Run, Selection
from tkdsl.language.scope import current
from tkdsl.language.tables import table
from tkdsl.language.values import Array, Packed, Stored, Tile, integer, operand, what


def _clamped(stop: Size, length: Size) -> Size:
    """Without the clamp where no iteration needs it, so that `x[64 * h : 64 * (h + 1)]` is plainly 64 long."""
    scope = current()
    if scope.furthest(stop) == stop:
        return {True: stop, False: length, None: minimum(stop, length)}[scope.decide(stop, length)]
    return stop if scope.always_at_most(stop, length) else minimum(stop, length)


def _greatest(a: Size, b: Size) -> Size:
    return {True: a, False: b, None: maximum(a, b)}[current().decide(b, a)]


def _bound(bound: Any, length: Size, least: int) -> Size:
    scope, position = current(), integer(bound, "a slice bound")
    is_negative = scope.decide(position, -1)
    if is_negative:
        position += length
    elif is_negative is None and not (scope.decide(0, position) or RangeAnalysis().at_most(0, position)):
        if all(map(scope.follows_from_arguments, symbols(position))):
            position += length * minimum(maximum(-position, 0), 1)
        else:
            _refuse_negative(position)
    return _greatest(position, least)


def _refuse_negative(bound: Size) -> None:
    """Whether it was meant to count from the end or to stop at the start, nobody can tell."""
    scope, summary = current(), "a slice bound from data or from a loop variable must not be negative"
    hint = "write `max(lo, 0)` to stop at the start of the axis, or `len(x) - n` to count from its end"
    holds = scope.elementwise("le", scope.index(0), scope.index(bound))
    scope.expect(holds, f"{summary}, and this is {{}}", [scope.index(bound)], hint, summary=summary)


def _step(item: slice) -> tuple[Size, bool]:
    """The step, and whether it goes forwards."""
    scope, step = current(), 1 if item.step is None else integer(item.step, "a slice's step")
    if scope.decide(1, step) or scope.decide(step, -1):
        return step, bool(scope.decide(1, step))
    hint = "use a constant, a size or a scalar argument, or index with `start + step * tk.arange(n)`"
    raise CompileError("a slice's step must not be 0, and its sign must be known before the launch", hint=hint)


def _slice(item: slice, length: Size, endless: bool) -> tuple[Size, Size, Size]:
    """The start, the step and the count."""
    step, forwards = _step(item)
    start, stop = (0, length) if forwards else (length - 1, -1)
    if item.start is None and item.stop is None and step in (1, -1):
        return start, step, length
    if endless:
        start = start if item.start is None else integer(item.start, "a slice bound")
        stop = stop if item.stop is None else integer(item.stop, "a slice bound")
    elif forwards:
        start = start if item.start is None else _bound(item.start, length, 0)
        stop = stop if item.stop is None else _clamped(_bound(item.stop, length, 0), length)
    else:
        start = start if item.start is None else _clamped(_bound(item.start, length, -1), length - 1)
        stop = stop if item.stop is None else _bound(item.stop, length, -1)
    span, stride = (stop - start, step) if forwards else (start - stop, -step)
    return start, step, ceil_divide(_greatest(span, 0), stride)


def _as_index(item: Any) -> Any:
    """Packed integers index by their codes."""
    return item.codes if isinstance(item, Packed) and not item.dtype.is_float else item


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or bool(getattr(item, "shape", ()))


def is_basic(index: Any) -> bool:
    """Whether a subscript holds no arrays."""
    return not any(map(_is_array, index if isinstance(index, tuple) else [index]))


def _positions(item: Any, length: Size, endless: bool) -> Array:
    """An integer array that is used as an index."""
    scope = current()
    is_listed = not isinstance(item, Array | Stored | Packed)
    array = table(item, if_empty=int64) if is_listed else operand(item)
    if array.dtype.kind is not Kind.INTEGER:
        is_mask = array.dtype.kind is Kind.BOOL
        hint = (
            "a mask would give a size that depends on data: keep every element, and choose with `tk.where(mask, a, x)`"
        )
        raise CompileError(
            f"an index must hold integers, not {what(array)}",
            hint=hint if is_mask else "work out positions with `//`, or write `tk.round(i).astype(tk.int64)`",
        )
    if endless:
        return Array(scope.cast(array.value, int64))
    if is_listed and not all(isinstance(x, int | np.integer) and x >= 0 for x in np.array(item, object).flat):
        return Array(from_the_end(scope, scope.cast(array.value, int64), length))
    return Array(counted_positions(array.value, length))


def counted_positions(index: Value, length: Size) -> Value:
    """As int64, with the negative ones counted from the end."""
    scope = current()
    if spread := index.made_by("arrange"):
        return scope.arrange(counted_positions(spread.operands[0], length), spread["axes"], index.shape)
    positions = scope.cast(index, int64)
    if RangeAnalysis().is_not_negative(index) or _is_formula_from_zero(positions):
        return positions
    return from_the_end(scope, positions, length)


def _is_formula_from_zero(positions: Value) -> bool:
    """Whether sizes and scalar arguments show that none is negative, so that the access can stay a window."""
    scope, enclosures = current(), RangeAnalysis()
    low = None if scope.is_from_data(positions) else (ends_of(positions) or enclosures.of(positions)).low
    if low is None:
        return False
    return enclosures.at_most(0, low) or (scope.assumptions.for_call and scope.always_at_most(scope.resolve(-low), 0))


def _spelt_out(x: Array | Stored, items: list[Any]) -> list[Any]:
    """With a `:` for each axis that is left out."""
    missing = len(x.shape) - sum(item is not None and item is not Ellipsis for item in items)
    dots = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if missing < 0 or len(dots) > 1:
        raise CompileError(f"too many indices for {what(x)}", hint="give at most one index per axis, and one `...`")
    return [*items[: dots[0]], *[slice(None)] * missing, *items[dots[0] + 1 :]]


def _are_adjacent(items: list[Any]) -> bool:
    """Whether nothing parts the arrays and integers. NumPy then puts their axes in their place, and otherwise first."""
    places = [i for i, item in enumerate(items) if _is_advanced(item)]
    return places[-1] - places[0] == len(places) - 1


def _is_advanced(item: Any) -> bool:
    return not (item is None or item is Ellipsis or isinstance(item, slice | Tile))


def select(x: Array | Stored, index: Any) -> Selection:
    written = list(map(_as_index, index if isinstance(index, tuple) else [index]))
    items, endless = _spelt_out(x, written), isinstance(x, Stored) and x.is_endless
    per_axis = zip((item for item in items if item is not None), x.shape)
    arrays = {axis: _positions(item, n, endless) for axis, (item, n) in enumerate(per_axis) if _is_array(item)}
    common: Shape = ()
    place = 0
    if arrays:
        complaint = f"cannot broadcast the indices {' and '.join(map(what, arrays.values()))} together"
        common = common_shape([array.shape for array in arrays.values()], complaint.__str__)
        place = list(map(_is_advanced, items)).index(True) if _are_adjacent(written) else 0

    shape: list[Size] = []
    picks: list[Pick] = []
    for i, item in enumerate(items):
        shape += common if i == place else ()
        if item is None:
            shape.append(1)
        elif len(picks) in arrays:
            picks.append(arrays[len(picks)].value)
        else:
            start, step, count = _along(item, x.shape[len(picks)], endless)
            picks.append(Run(start, None if count is None else len(shape), step))
            shape += [] if count is None else [count]

    def spread(positions: Value) -> Value:
        axes = [i - place if 0 <= i - place < len(common) else None for i in range(len(shape))]
        return current().arrange(stretch(positions, common), axes, tuple(shape))

    return Selection(tuple(shape), tuple(pick if isinstance(pick, Run) else spread(pick) for pick in picks))


def _along(item: Any, length: Size, endless: bool) -> tuple[Size, Size, Size | None]:
    """The start, the step and the count, which an integer lacks."""
    if isinstance(item, Tile):
        if item.size == length and item.start != 0:
            raise CompileError("this axis is already just that tile", hint="index it with `:`, or not at all")
        return item.start, 1, item.size
    if isinstance(item, slice):
        return _slice(item, length, endless)
    position = integer(item, "an index")
    is_unsigned = isinstance(item, Array | Stored) and not item.dtype.signed
    return position if endless or is_unsigned else _counted_position(position, length), 1, None


def _counted_position(position: Size, length: Size) -> Size:
    scope = current()
    on_host = all(map(scope.follows_from_arguments, symbols(position)))
    if on_host and (is_negative := scope.decide(position, -1)) is not None:
        return position + length if is_negative else position
    may_count = on_host or any(map(scope.is_from_data, symbols(position)))
    if not may_count or RangeAnalysis().at_most(0, position):
        return position
    return as_size(from_the_end(scope, scope.index(position), length))
