"""Loads (`x[...]`), stores (`x[...] = value`), `tk.padded` and the atomics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import bool_, complex64, float32
from tkdsl.ir.ops.gather_scatter import SWAPS, gather
from tkdsl.language.arithmetic import assigned
from tkdsl.language.broadcasting import stretch
from tkdsl.language.indexing.local_arrays import Indexed, local_behind
from tkdsl.language.indexing.masks import Masked
from tkdsl.language.indexing.selections import Selection
from tkdsl.language.indexing.subscripts import is_basic, select
from tkdsl.language.indexing.views import Padded
from tkdsl.language.numbers.untyped import keeps_untyped, untyped
from tkdsl.language.scope import F, builtin, current
from tkdsl.language.tables import table
from tkdsl.language.values import Array, Origin, Packed, Stored, Untyped, default_dtype, indexable, operand, what, wrap


@dataclass(frozen=True)
class Place:
    """An lvalue: the unevaluated subscript that is the first argument of an atomic."""

    owner: Any
    index: Any


@dataclass(frozen=True, eq=False)
class _PaddedUntyped(Padded):
    single: Padded
    double: Padded
    origin: Origin


@keeps_untyped
def get_item(x: Array | Stored | Packed, index: Any) -> Array | Packed:
    if isinstance(x, Packed):
        return Packed(Array(x.codes.fetch(select(x.codes, index))), x.dtype)
    selection = select(x, index)
    if isinstance(x, _PaddedUntyped):
        return untyped(x.single.fetch(selection), x.double.fetch(selection), x.origin)
    return Array(x.fetch(selection))


def look_up(entries: Any, index: Any) -> Any:
    """Gather from a constant table at run-time positions. A single Python number stays a Python number."""
    scope, found = current(), table(entries, stay_weak=True)
    selection = select(found, index)
    if selection.shape and found.weak and found.dtype.is_float:
        return untyped(selection.read(scope.cast(found.value, float32)), selection.read(found.value), Origin())
    if selection.shape:
        return Array(selection.read(scope.cast(found.value, default_dtype(found))))
    return wrap(gather(scope, found.value, list(map(selection.positions, selection.picks)), ()), found.weak)


def view_of(x: Array | Stored | Packed, index: Any) -> Array | Stored | Packed:
    """`x[index]`. Where NumPy gives a view, so does a local array, and any other is noted to share its elements."""
    if isinstance(x, Packed | Padded) or not is_basic(index):
        return get_item(x, index)
    if isinstance(x, Stored) and local_behind(x):
        selection = select(x, index)
        return Indexed(x, selection) if selection.shape else Array(x.fetch(selection))
    return current().aliases.share(get_item(x, index), [x])  # type: ignore[no-any-return]


def set_item(x: Any, index: Any, item: Any) -> None:
    if masked := Masked.of(x, index):
        masked.require_uniform(item)
        masked.assign(item)
    else:
        selection = _selection_to_write(x, index)
        x.put(selection, _to_write(item, x, selection))


def _selection_to_write(x: Any, index: Any) -> Selection:
    if isinstance(x, Packed):
        raise CompileError("`tk.unpack` can only be read", hint="pack the fields with `tk.pack`, and store bytes")
    if not isinstance(x, Stored):
        raise CompileError(f"cannot store into {what(x)}", hint="store into an array with an axis, or rebind the name")
    return select(x, index)


def _to_write(item: Any, x: Stored, selection: Selection) -> Value:
    scope = current()
    shape = tuple(map(scope.resolve, selection.shape))
    return stretch(assigned(item, x.dtype), shape, lambda: f"cannot store {what(item)} into {scope.describe(shape)}")


@builtin
def padded(x: Any, fill: Any = 0) -> Padded:
    """A view that reads `fill` outside `x`, and drops stores there. Indices neither clamp nor count from the end."""
    if operand(fill).shape:
        raise CompileError(f"the fill must be a scalar, not {what(fill)}", hint="choose with `tk.where` afterwards")
    base = x if isinstance(x, Array) and x.shape else indexable(x)  # An assignment has to find `x` itself.
    filler = assigned(fill, base.dtype)
    number = constant_of(filler)
    view = Padded(base, None if number == 0 and math.copysign(1, number.real) > 0 else filler)
    if isinstance(x, Untyped):
        return _PaddedUntyped(
            view.base, view.fill, padded(Array(x.single), fill), padded(Array(x.double), fill), x.origin
        )
    return view


def _update(name: str, combine: str, place: Any, *items: Any) -> Array:
    owner, index = (place.owner, place.index) if isinstance(place, Place) else (place, ...)
    if not isinstance(owner, Stored | Packed):
        hint = f"write `tk.{name}(out[i], v)`, where `out` is an argument or an array made outside the grid"
        raise CompileError(f"`{name}` needs a place in memory, and {what(owner)} is a value", hint=hint)
    selection, dtype = _selection_to_write(owner, index), owner.dtype
    assert isinstance(owner, Stored)
    if dtype in (bool_, complex64) or owner.dtype.is_float8 or (combine in SWAPS and owner.dtype.itemsize < 4):
        raise CompileError(f"`{name}` cannot update {what(owner)}", hint="use an int32 or float32 array")
    return Array(owner.update(selection, [_to_write(item, owner, selection) for item in items], combine))


def _atomic(function: F) -> F:
    function.takes_place = True  # type: ignore[attr-defined]
    return builtin(function)


@_atomic
def atomic_add(place: Any, /, value: Any) -> Array:
    """Add `value` to the elements that `place` names, as in `out[index]`, and return what each held just before."""
    return _update("atomic_add", "add", place, value)


@_atomic
def atomic_max(place: Any, /, value: Any) -> Array:
    """Raise the elements that `place` names to at least `value`, and return what each held just before."""
    return _update("atomic_max", "maximum", place, value)


@_atomic
def atomic_min(place: Any, /, value: Any) -> Array:
    """Lower the elements that `place` names to at most `value`, and return what each held just before."""
    return _update("atomic_min", "minimum", place, value)


@_atomic
def atomic_exchange(place: Any, /, value: Any) -> Array:
    """Set the elements that `place` names to `value`, and return what each held just before."""
    return _update("atomic_exchange", "exchange", place, value)


@_atomic
def atomic_cas(place: Any, /, expected: Any, value: Any) -> Array:
    """Compare and swap: set the elements that have the bits of `expected` to `value`, and return what each held."""
    return _update("atomic_cas", "compare_and_swap", place, value, expected)
