"""`x[...]` and `x[...] = value`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Shape
from tkdsl.ir.sizes import Size, Symbol, maximum, minimum, symbols, terms
from tkdsl.language.arithmetic import astype
from tkdsl.language.broadcasting import stretch
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Stored, Tile, integer, operand, what


@dataclass
class _Window:
    """`origin` and `extent` are in the source's own axis order. `axes` arranges the window as the user sees it."""

    origin: list[Size]
    extent: list[Size | None]
    axes: list[int | None]

    @property
    def shape(self) -> Shape:
        sizes = [size for size in self.extent if size is not None]
        return tuple(1 if axis is None else sizes[axis] for axis in self.axes)


def _furthest(size: Size) -> Size:
    """A size that `size` never exceeds, with the positions of loops replaced by their last or first."""
    scope = current()
    for atom, k in reversed(terms(size)):
        if isinstance(atom, Symbol) and not scope.known_at_launch(atom.size):
            if (limit := atom.high if k > 0 else atom.low) is None:
                break
            limit = limit // atom.divisor * atom.divisor if k > 0 else limit
            return _furthest(scope.resolve(size + (limit - atom.size) * k))
    return size


def _clamped(stop: Size, length: Size) -> Size:
    """Without the clamp where no trip needs it, so that `x[64 * h : 64 * (h + 1)]` is plainly 64 long."""
    scope, furthest = current(), _furthest(stop)
    if furthest == stop:
        return {True: stop, False: length, None: minimum(stop, length)}[scope.decide(stop, length)]
    may_be_ragged = not scope.assumptions.for_call and not set(symbols(furthest)).isdisjoint(symbols(length))
    return stop if not may_be_ragged and scope.decide(furthest, length) else minimum(stop, length)


def _greatest(a: Size, b: Size) -> Size:
    return {True: a, False: b, None: maximum(a, b)}[current().decide(b, a)]


def _slice_bound(bound: Any, length: Size) -> Size:
    position = integer(bound, "a slice bound")
    if current().decide(position, -1):  # it counts from the end
        return _greatest(position + length, 0)
    return _greatest(position, 0)


def _along(item: Any, length: Size) -> tuple[Size, Size | None]:
    if isinstance(item, Tile):
        if item.size == length and item.start != 0:
            raise CompileError("this axis is already just that tile", hint="index it with `:`, or not at all")
        return item.start, item.size
    if isinstance(item, slice):
        if item.step not in (None, 1):
            raise CompileError("slices with a step are not supported", hint="pass the stepped view as an argument")
        start = 0 if item.start is None else _slice_bound(item.start, length)
        stop = length if item.stop is None else _clamped(_slice_bound(item.stop, length), length)
        return start, stop if start == 0 and item.stop is None else _greatest(stop - start, 0)
    if isinstance(item, list) or (isinstance(item, Array | Stored) and item.shape):
        raise CompileError(
            "indexing with an array (gather or scatter) is not supported",
            hint="index with integers, tiles and slices; select with `tk.where`",
        )
    position = integer(item, "an index")
    return position + length if isinstance(position, int) and position < 0 else position, None


def _window(x: Array | Stored, index: Any) -> _Window:
    items = list(index) if isinstance(index, tuple) else [index]
    shape = x.shape
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    dots = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if missing < 0 or len(dots) > 1:
        raise CompileError(f"too many indices for {what(x)}", hint="give at most one index per axis, and one `...`")
    items[dots[0] : dots[0] + 1] = [slice(None)] * missing

    window = _Window([0] * len(shape), [None] * len(shape), [])
    seen = iter(zip(x.axes if isinstance(x, Stored) else range(len(shape)), shape))
    order: list[int | None] = []
    for item in items:
        if item is None:
            order.append(None)
            continue
        axis, length = next(seen)
        window.origin[axis], window.extent[axis] = _along(item, length)
        order += [axis] * (window.extent[axis] is not None)
    kept = sorted(axis for axis in order if axis is not None)
    window.axes = [None if axis is None else kept.index(axis) for axis in order]
    return window


def get_item(x: Array | Stored, index: Any) -> Array:
    scope, window = current(), _window(x, index)
    source = x.memory if isinstance(x, Stored) else x.value
    untouched = isinstance(x, Array) and tuple(window.extent) == x.shape and not any(window.origin)
    return Array(scope.arrange(source if untouched else scope.load(source, window.origin, window.extent), window.axes))


def set_item(x: Any, index: Any, item: Any) -> None:
    if not isinstance(x, Stored):
        raise CompileError(
            f"cannot store into {what(x)}, which is a value and not memory",
            hint="store with one subscript (`x[h, m] = v`) into an argument or an array made outside the grid; "
            "to change part of a value, use `tk.where`",
        )
    scope, window, array = current(), _window(x, index), operand(item)
    shape = window.shape
    value = stretch(
        astype(array, x.dtype).value, shape, lambda: f"cannot store {what(array)} into {scope.describe(shape)}"
    )
    in_memory_order = [window.axes.index(axis) for axis in range(sum(axis is not None for axis in window.axes))]
    scope.store(x.memory, scope.arrange(value, in_memory_order), window.origin, window.extent)
