"""Loads (`x[...]`), stores (`x[...] = value`), `tk.padded` and the atomics."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.builder import constant_of
from tkdsl.ir.dtypes import bool_, complex64, float32
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.language.arithmetic import assigned
from tkdsl.language.broadcasting import stretch
from tkdsl.language.indexing.subscripts import select
from tkdsl.language.indexing.views import Padded
from tkdsl.language.numbers.untyped import keeps_untyped, untyped
from tkdsl.language.scope import builtin, current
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


def set_item(x: Any, index: Any, item: Any, combine: str | None = None) -> None:
    if isinstance(x, Packed):
        raise CompileError("`tk.unpack` can only be read", hint="pack the fields with `<<` and `|`, and store bytes")
    if not isinstance(x, Stored):
        raise CompileError(
            f"cannot store into {what(x)}, which is a value and not memory",
            hint="store with one subscript (`x[h, m] = v`) into an argument or an array made outside the grid; "
            "to change part of a value, use `tk.where`",
        )
    scope, selection = current(), select(x, index)
    shape = tuple(map(scope.resolve, selection.shape))
    value = stretch(assigned(item, x.dtype), shape, lambda: f"cannot store {what(item)} into {scope.describe(shape)}")
    x.put(selection, value, combine)


@builtin
def padded(x: Any, fill: Any = 0) -> Padded:
    """A view that reads `fill` outside `x`, and drops stores there. Indices neither clamp nor count from the end."""
    if operand(fill).shape:
        raise CompileError(f"the fill must be a scalar, not {what(fill)}", hint="choose with `tk.where` afterwards")
    base = indexable(x)
    filler = assigned(fill, base.dtype)
    number = constant_of(filler)
    view = Padded(base, None if number == 0 and math.copysign(1, number.real) > 0 else filler)
    if isinstance(x, Untyped):
        return _PaddedUntyped(
            view.base, view.fill, padded(Array(x.single), fill), padded(Array(x.double), fill), x.origin
        )
    return view


def _atomic(name: str, combine: str, meaning: str) -> Callable[..., None]:
    def update(place: Any, /, value: Any) -> None:
        owner, index = (place.owner, place.index) if isinstance(place, Place) else (place, ...)
        if not isinstance(owner, Stored | Packed):
            hint = f"write `tk.{name}(out[i], v)`, where `out` is an argument or an array made outside the grid"
            raise CompileError(f"`{name}` needs a place in memory, and {what(owner)} is a value", hint=hint)
        if isinstance(owner, Stored) and (owner.dtype in (bool_, complex64) or owner.dtype.is_float8):
            raise CompileError(f"`{name}` cannot update {what(owner)}", hint="accumulate in an int32 or float32 array")
        set_item(owner, index, value, combine)

    update.__name__ = update.__qualname__ = name
    update.__doc__ = f"{meaning} Repeated indices accumulate, and grid iterations may share elements."
    update.takes_place = True  # type: ignore[attr-defined]
    return builtin(update)


atomic_add = _atomic("atomic_add", "add", "Add `value` to the elements that `place` names, as in `out[index]`.")
atomic_max = _atomic("atomic_max", "maximum", "Raise the elements that `place` names to at least `value`.")
atomic_min = _atomic("atomic_min", "minimum", "Lower the elements that `place` names to at most `value`.")
