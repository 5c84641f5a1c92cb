"""Assignment through a boolean mask, as in `x[x < 0] = 0`. How many elements it selects never has to be known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops import replaced
from tkdsl.language.arithmetic import assigned, where
from tkdsl.language.broadcasting import stretch
from tkdsl.language.indexing.local_arrays import check_bounds, local_behind
from tkdsl.language.indexing.selections import Selection
from tkdsl.language.indexing.subscripts import select
from tkdsl.language.scope import current
from tkdsl.language.tables import is_table, table
from tkdsl.language.values import Array, Stored, operand, what


def _is_mask(item: Any) -> bool:
    if isinstance(item, Array | Stored):
        return item.dtype is bool_ and bool(item.shape)
    is_listed = isinstance(item, list | np.ndarray) and is_table(item) and np.size(item) > 0
    return is_listed and all(isinstance(x, bool | np.bool_) for x in np.array(item, object).flat)


def _axes_indexed(items: list[Any]) -> int:
    return sum(item is not None and item is not Ellipsis for item in items)


@dataclass(frozen=True)
class Masked:
    """The elements of `selection` where `mask` holds. The mask's first axis is `axis` of the array."""

    array: Stored
    selection: Selection
    mask: Value
    axis: int
    highest_rank: int  # of a value that is surely the same for every element that the mask selects

    @staticmethod
    def of(x: Any, index: Any) -> Masked | None:
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, item in enumerate(items) if _is_mask(item)), None)
        if at is None or not isinstance(x, Stored):
            return None
        scope, before, after = current(), items[:at], items[at + 1 :]
        mask = operand(items[at]) if isinstance(items[at], Array | Stored) else table(items[at])
        rank = len(mask.shape)
        selection = select(x, (*before, *[slice(None)] * rank, *after))
        if len(selection.runs) < len(selection.picks):
            raise CompileError("a mask cannot stand beside other arrays in a subscript", hint="join them into one mask")
        has_dots = any(item is Ellipsis for item in before)
        axis = len(x.shape) - _axes_indexed(after) - rank if has_dots else _axes_indexed(before)
        for ours, theirs in zip(mask.shape, x.shape[axis:]):
            if not scope.equate(ours, theirs):
                raise scope.mismatch(ours, theirs, f"the mask {what(mask)} does not fit {what(x)}")
        trailing = len(selection.shape) - (selection.runs[axis].axis or 0) - rank
        spread = stretch(scope.arrange(mask.value, [*range(rank), *[None] * trailing]), selection.shape)
        moves_first = any(run.axis is None for run in selection.runs[axis:])  # as integers may make it do in NumPy
        return Masked(x, selection, spread, axis, 0 if moves_first else trailing)

    def read(self) -> Array:
        """The selection, also where the mask is false."""
        return Array(self.array.fetch(self.selection))

    def require_uniform(self, item: Any) -> None:
        if len(getattr(item, "shape", ())) > self.highest_rank:
            hint = "give a scalar, or write `x[...] = tk.where(mask, values, x)`"
            raise CompileError(f"a mask selects a number of elements that {what(item)} cannot be matched to", hint=hint)

    def assign(self, item: Any) -> None:
        """In memory the other elements are not touched, since other iterations of a grid may own them."""
        scope, selection, local = current(), self.selection, local_behind(self.array)
        value = stretch(assigned(item, self.array.dtype), selection.shape)
        if local and not local.is_accessed_in_place:
            self.array.put(selection, where(Array(self.mask), Array(value), self.read()).value)
            return
        if not self.array.is_endless:
            check_bounds(selection, self.array.shape)
        kept = scope.elementwise("where", self.mask, selection.positions(selection.picks[self.axis]), scope.index(-1))
        self.array.put(replace(selection, picks=replaced(selection.picks, self.axis, kept)), value, padded=True)
