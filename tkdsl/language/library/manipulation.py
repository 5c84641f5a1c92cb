"""Functions that move, repeat, split and pad elements. None copies: fusion turns each into an index map."""

from __future__ import annotations

from typing import Any

from tkdsl.language.arithmetic import minimum, where
from tkdsl.language.broadcasting import common_shape
from tkdsl.language.concatenation import concatenate
from tkdsl.language.creation import arange, as_shape
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.support import (
    along,
    as_array,
    as_constant,
    as_integer,
    as_tuple,
    axes_in,
    axis_in,
    fixed,
    is_surely_at_most,
    require,
    require_equal,
)
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import broadcast_to, reshape, swapaxes, transpose

# fmt: off
__all__ = [  # noqa: RUF022
    "ravel", "squeeze", "expand_dims", "moveaxis", "matrix_transpose", "flip", "roll", "tile", "take", "diagonal",
    "unstack", "split", "array_split", "pad", "broadcast_shapes", "broadcast_arrays", "concat", "permute_dims",
]
# fmt: on
PADDING_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
concat, permute_dims = concatenate, transpose


def ravel(a: Any) -> Any:
    """The elements as a vector, in row-major order."""
    return reshape(as_array(a), -1)


def squeeze(a: Any, axis: Any = None) -> Any:
    """Drop axes of size 1: those that `axis` names, or all of them."""
    x = as_array(a)
    if axis is None:
        dropped = [i for i, size in enumerate(x.shape) if is_surely_at_most(size, 1) and is_surely_at_most(1, size)]
    else:
        dropped = axes_in(axis, x.ndim)
    for i in dropped:
        require_equal(x.shape[i], 1, f"cannot squeeze axis {i}, whose size is not 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


def expand_dims(a: Any, axis: Any = 0) -> Any:
    """Add axes of size 1, at the places that `axis` names in the result."""
    x = as_array(a)
    shape = list(x.shape)
    for i in sorted(axes_in(as_tuple(axis), x.ndim + len(as_tuple(axis)))):
        shape = [*shape[:i], 1, *shape[i:]]
    return reshape(x, shape)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    """Move axes to new places, and keep the others in their order."""
    x = as_array(a)
    moved, places = axes_in(as_tuple(source), x.ndim), axes_in(as_tuple(destination), x.ndim)
    require(len(moved) == len(places), "`source` and `destination` differ in length", "give each axis one place")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order = [*order[:place], axis, *order[place:]]
    return transpose(x, order)


def matrix_transpose(x: Any) -> Any:
    """`x.mT`."""
    return swapaxes(x, -1, -2)


def flip(m: Any, axis: Any = None) -> Any:
    """Reverse the order of the elements along `axis`, or along every axis."""
    x = as_array(m)
    flipped = axes_in(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in flipped else 1) for i in range(x.ndim))]


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    """Move the elements `shift` places on, along `axis` or in the flattened array. Those at the end come round."""
    x = as_array(a)
    if axis is None:
        return reshape(_rolled(ravel(x), sum(as_tuple(shift)), 0), x.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    shifts, axes = shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes
    require(len(shifts) == len(axes), "`shift` and `axis` differ in length", "give one shift, or one for each axis")
    for count, i in zip(shifts, axes):
        x = _rolled(x, count, axis_in(i, x.ndim))
    return x


def _rolled(x: Any, shift: Any, axis: int) -> Any:
    """Two contiguous windows where the place of the cut is known before the launch, and otherwise a gather."""
    length, shift = x.shape[axis], as_integer(shift, "`shift`")
    for cut in (length - shift, -shift):
        if is_surely_at_most(0, cut) and is_surely_at_most(cut, length):
            return concatenate([along(x, axis, slice(cut, None)), along(x, axis, slice(cut))], axis)
    return along(x, axis, (arange(length) - shift) % length)


def tile(A: Any, reps: Any) -> Any:
    """Repeat the whole array, `reps[i]` times along axis `i`."""
    x, counts = as_array(A), [as_integer(count, "a count of repetitions") for count in as_tuple(reps)]
    for count in counts:
        require(count >= 0, "an array cannot be repeated a negative number of times", "give zero or more")
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    return reshape(broadcast_to(spaced, [n for pair in pairs for n in pair]), [count * size for count, size in pairs])


def take(a: Any, indices: Any, axis: Any = None) -> Any:
    """The elements at `indices` along `axis`, or of the flattened array."""
    x = ravel(a) if axis is None else as_array(a)
    return along(x, 0 if axis is None else axis_in(axis, x.ndim), indices)


def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    """The elements `[i, i + offset]` of two axes, along a new last axis."""
    x, offset = moveaxis(a, (axis1, axis2), (-2, -1)), as_integer(offset, "`offset`")
    row, column = max(-offset, 0), max(offset, 0)
    i = arange(min(x.shape[-2] - row, x.shape[-1] - column))
    return x[..., i + row, i + column]


def unstack(x: Any, axis: Any = 0) -> tuple[Any, ...]:
    """The slices at each position of `axis`, whose length is fixed for each compiled variant."""
    x = as_array(x)
    axis = axis_in(axis, x.ndim)
    return tuple(along(x, axis, i) for i in range(fixed(x.shape[axis], "the length of an axis that is unstacked")))


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    """Cut `axis` into that many equal parts, or at those positions."""
    if isinstance(indices_or_sections, tuple | list | range):
        return array_split(ary, indices_or_sections, axis)
    x, count = as_array(ary), _section_count(indices_or_sections)
    axis = axis_in(axis, x.ndim)
    size = x.shape[axis] // count
    require(size * count == x.shape[axis], f"this axis has no {count} equal parts", "use `tk.array_split`")
    return [along(x, axis, slice(i * size, (i + 1) * size)) for i in range(count)]


def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    """`split`, but if the parts cannot be equal, the first ones are longer by 1."""
    x, cuts = as_array(ary), indices_or_sections
    axis = axis_in(axis, x.ndim)
    if not isinstance(cuts, tuple | list | range):
        count = _section_count(cuts)
        size, spare = divmod(x.shape[axis], count)
        cuts = [i * size + min(i, spare) for i in range(1, count)]
    return [along(x, axis, slice(start, stop)) for start, stop in zip([None, *cuts], [*cuts, None])]


def _section_count(sections: Any) -> int:
    count = fixed(sections, "the number of parts")
    require(count > 0, f"cannot split an array into {count} parts", "give one or more, or a tuple of positions")
    return count


def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    """Lengthen each axis at both ends: with a constant, its edge, its mirror image, or its other end."""
    x = as_array(array)
    require(as_constant(mode, "`mode`") in PADDING_MODES, f"there is no mode {mode!r}", f"use one of {PADDING_MODES}")
    widths = [[as_integer(n, "a width") for n in pair] for pair in _pairs(pad_width, x.ndim, "`pad_width`")]
    for before, after in widths:
        require(min(before, after) >= 0, "a width of padding is negative", "to shorten an axis, slice it")
    if mode == "constant" and not isinstance(constant_values, tuple | list):
        return padded(x, constant_values)[tuple(slice(-a, n + b) for n, (a, b) in zip(x.shape, widths))]
    for axis, ((before, after), fills) in enumerate(zip(widths, _pairs(constant_values, x.ndim, "`constant_values`"))):
        length = x.shape[axis]
        if mode == "constant":
            x = along(padded(x, fills[0]), axis, slice(-before, length))
            x = along(padded(x, fills[1]), axis, slice(before + length + after))
        elif not is_surely_at_most(before + after, 0):
            require((length > 0) | (before + after == 0), "an empty axis has nothing to repeat", "pad with a constant")
            x = along(padded(x), axis, _folded(arange(length + before + after) - before, length, mode))
    return x.copy()  # Even with nothing added, it must not be the argument's memory.


def _pairs(given: Any, rank: int, name: str) -> list[tuple[Any, Any]]:
    """What comes before and after each axis, from one number, one pair, or a pair for each axis."""
    items = as_tuple(given)
    rows = [as_tuple(row) for row in items] if any(isinstance(row, tuple | list) for row in items) else [items]
    fits = len(rows) in (1, rank) and all(len(row) in (1, 2) for row in rows)
    require(fits, f"{name} does not fit an array of rank {rank}", "give a number, a pair, or a pair for each axis")
    return [(row[0], row[-1]) for row in (rows * rank if len(rows) == 1 else rows)]


def _folded(positions: Any, length: Any, mode: str) -> Any:
    """Brings positions that lie outside an axis into it."""
    if mode == "edge":
        return positions.clip(0, length - 1)
    if mode == "wrap":
        return positions % length
    if mode == "reflect":
        phase = positions % max(2 * length - 2, 1)
        return minimum(phase, 2 * length - 2 - phase)
    phase = positions % (2 * length)
    return where(phase < length, phase, 2 * length - 1 - phase)


@builtin
def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """The shape that arrays of these shapes broadcast to."""
    given = list(map(as_shape, shapes))
    return common_shape([(), *given], lambda: f"cannot broadcast {' with '.join(map(current().describe, given))}")


def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    """The arrays, each broadcast to their common shape."""
    arrays = [as_array(x) for x in args]
    shape = broadcast_shapes(*[x.shape for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)
