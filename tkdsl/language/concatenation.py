"""Concatenate, stack, repeat and gather. None of them copies: fusion turns each into an index map."""

from __future__ import annotations

from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.value_ranges import RangeAnalysis
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import DType, Kind, float32, float64
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.checks import is_inside
from tkdsl.ir.ops.concatenate import concatenate as concatenate_op
from tkdsl.language import reducing
from tkdsl.language.arithmetic import apply, astype, where
from tkdsl.language.broadcasting import common_dtype, common_shape, relabel, stretch
from tkdsl.language.indexing.selections import Run, Selection
from tkdsl.language.indexing.subscripts import counted_positions
from tkdsl.language.numbers.untyped import combined, has_float_dtype, keeps_untyped, origin_of, untyped
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import flattened_unless, reshape
from tkdsl.language.values import Array, Stored, axis_number, converted, integer, operand, strong, what

MOST_SELECTED = 16  # Each element that a one-hot sum selects costs a pass over its row.


def _arrays(arrays: Any, function: str) -> list[Array]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise CompileError(f"`{function}` needs a tuple or list of arrays", hint=f"write `tk.{function}([a, b], axis)`")
    return [operand(item) for item in arrays]


@keeps_untyped
def _with_new_axis(x: Array, axis: int) -> Array:
    axes: list[int | None] = list(range(len(x.shape)))
    axes.insert(axis, None)
    return Array(current().arrange(x.value, axes))


@builtin
def concatenate(arrays: Any, axis: Any = 0) -> Array:
    """Lay arrays end to end along an axis that they have."""
    parts = _arrays(arrays, "concatenate")
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    dtype, axis = common_dtype(parts, False), axis_number(axis, len(parts[0].shape))
    if dtype.is_float and not any(map(has_float_dtype, parts)):
        single, double = (_joined(parts, axis, width) for width in (float32, float64))
        return untyped(single, double, combined([origin_of(part) for part in parts]))
    return Array(_joined(parts, axis, dtype))


def _joined(parts: list[Array], axis: int, dtype: DType) -> Value:
    scope, first, values = current(), parts[0], []
    for part in parts:
        message = f"cannot concatenate {what(first)} and {what(part)} along axis {axis}"
        if len(part.shape) != len(first.shape):
            raise CompileError(message, hint="give them the same rank, with `x[None]`")
        for i, (ours, theirs) in enumerate(zip(first.shape, part.shape)):
            if i != axis and not scope.equate(ours, theirs):
                raise scope.mismatch(ours, theirs, message)
        shape = (*first.shape[:axis], part.shape[axis], *first.shape[axis + 1 :])
        values.append(relabel(converted(part, dtype), shape))
    return concatenate_op(scope, values, axis)


@builtin
def stack(arrays: Any, axis: Any = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    parts = _arrays(arrays, "stack")
    axis = axis_number(axis, len(parts[0].shape) + 1)
    return concatenate([_with_new_axis(part, axis) for part in parts], axis)


@builtin
@keeps_untyped
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    """Each element `repeats` times in a row, along `axis` or of the flattened array."""
    if isinstance(repeats, tuple | list) or (isinstance(repeats, Array | Stored) and repeats.shape):
        raise CompileError("`repeats` must be one integer", hint="concatenate slices that each have their own count")
    count = integer(repeats, "`repeats`")
    if isinstance(count, int) and count < 0:
        raise CompileError(f"an element cannot be repeated {count} times", hint="give zero or more")
    x, axis = flattened_unless(a, axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    axes = [*range(axis + 1), None, *range(axis + 1, len(x.shape))]
    copies = current().arrange(x.value, axes, (*before, length, count, *after))
    return reshape(Array(copies), (*before, length * count, *after))


@builtin
@keeps_untyped
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    """The elements of each row that `indices` names."""
    picks = Array(strong(indices))
    x: Array | Stored
    if isinstance(arr, Stored) and axis is not None:
        x, axis = arr, axis_number(axis, len(arr.shape))
    else:
        x, axis = flattened_unless(arr, axis)

    def complaint() -> str:
        return f"cannot take {what(picks)} along axis {axis} of {what(x)}"

    if picks.dtype.kind is not Kind.INTEGER or len(picks.shape) != len(x.shape):
        hint = "the indices are integers, with as many axes as the array: write `labels[:, None]`"
        raise CompileError(complaint(), hint=hint)
    positions = Array(counted_positions(picks.value, x.shape[axis]))
    if isinstance(x, Array) and current().assumptions.is_short(picks.shape[axis], MOST_SELECTED):
        return _gather_by_reduction(x, positions, axis)
    shape = common_shape([(*x.shape[:axis], 1, *x.shape[axis + 1 :]), picks.shape], complaint)
    rows = [Run(0, None if size == 1 else i) for i, size in enumerate(x.shape)]
    return Array(x.fetch(Selection(shape, (*rows[:axis], stretch(positions.value, shape), *rows[axis + 1 :]))))


def _gather_by_reduction(x: Array, positions: Array, axis: int) -> Array:
    """A gather as a one-hot sum, which fuses with other reductions, so that a computed row is never stored."""
    scope, length = current(), x.shape[axis]
    inside, name = is_inside(scope, positions.value, length), f"axis {axis} of `{x.value.name or 'this array'}`"
    known = RangeAnalysis()
    high = known.of(positions.value).high
    if not (known.is_not_negative(positions.value) and high is not None and known.at_most(high + 1, length)):
        scope.expect_index(inside, positions.value, length, name, subject=positions.value)
    counted = scope.positions_along(axis + 1, len(x.shape) + 1, length)
    named = apply("eq", Array(counted), _with_new_axis(positions, axis + 1))
    unshifted, shifts = _without_shifts(x.value, axis)
    picked = astype(reducing.sum(where(named, _with_new_axis(Array(unshifted), axis), False), axis + 1), x.dtype)
    for name, shift in shifts:
        picked = apply(name, picked, Array(shift))
    return where(Array(inside), picked, False) if shifts else picked


def _without_shifts(x: Value, axis: int) -> tuple[Value, list[tuple[str, Value]]]:
    """Takes off what was last added to or subtracted from whole rows, as by `log_softmax`. Only a pick needs it."""
    op = x.made_by("add", "sub") if x.dtype.is_float else None
    view = op and op.operands[1].made_by("arrange")
    if not (op and view and view["axes"][axis] is None and op.operands[0].shape == x.shape):
        return x, []
    unshifted, shifts = _without_shifts(op.operands[0], axis)
    shift = current().arrange(view.operands[0], view["axes"], replaced(x.shape, axis, 1))
    return unshifted, [*shifts, (op.name, shift)]
