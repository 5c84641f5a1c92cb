"""Computed arrays that the program assigns into, and the views that indexing gives of them.

Such an array lives in an allocation, which every name for it shares. Assignments replace its whole contents, so that
mem2reg can make it a value again, through whatever loops, branches and helpers. Only outside grids may it stay in
memory: there a loop, a grid or a scatter writes just the elements that it names.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Memory, Shape, Value
from tkdsl.ir.dtypes import DType, bool_
from tkdsl.ir.sizes import symbols
from tkdsl.language.indexing.replacement import replaced_in, searched_axes
from tkdsl.language.indexing.selections import Pick, Run, Selection
from tkdsl.language.indexing.views import Rearranged, Reshaped
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Stored, what


@dataclass(frozen=True, eq=False)
class Local(Stored):
    allocation: Value
    depth: int  # the number of loops around the place where it was made
    may_be_memory: bool

    @staticmethod
    def holding(array: Array) -> Local:
        scope = current()
        on_host = all(scope.follows_from_arguments(symbol) for size in array.shape for symbol in symbols(size))
        options = {} if on_host and not scope.in_grid else {"promoted": True}
        allocation = scope.value("alloc", [], Memory(array.dtype, array.shape), fill=0, **options)
        local = Local(allocation, len(scope.loops), not options)
        local._write(array.value)
        return local

    @property
    def dtype(self) -> DType:
        return self.allocation.dtype

    @property
    def shape(self) -> Shape:
        return tuple(map(current().resolve, self.allocation.shape))

    @property
    def is_accessed_in_place(self) -> bool:
        return self.may_be_memory and len(current().loops) > self.depth

    def read(self) -> Array:
        return Array(Selection.whole(self.shape).read(self.allocation))

    def _write(self, value: Value) -> None:
        Selection.whole(self.shape).write(self.allocation, value)

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return selection.read(self.allocation if self.is_accessed_in_place else self.read().value, padded)

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        if self.is_accessed_in_place or (self.may_be_memory and searched_axes(selection)):
            selection.write(self.allocation, value, padded)
            return
        if not padded:
            check_bounds(selection, self.shape)
        self._write(replaced_in(self.read(), selection, value))

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        if not self.may_be_memory:
            hint = "update an argument or an array made outside the grid; for a tile, write `t[i] += v`"
            raise CompileError(f"an atomic needs a place in memory, and {what(self)} is a value", hint=hint)
        return selection.update(self.allocation, operands, combine, padded)


def local_behind(item: Any) -> Local | None:
    """The local array that `item` is, or is a view of."""
    while isinstance(item, Stored) and not isinstance(item, Local):
        item = getattr(item, "base", None)
    return item if isinstance(item, Local) else None


def check_bounds(selection: Selection, shape: Shape) -> None:
    """Emits a read that nothing uses, which gets the checks that any read of such an array does."""
    if selection != Selection.whole(shape):
        scope = current()
        selection.read(scope.full(shape, scope.const(False, bool_)))


@dataclass(frozen=True, eq=False)
class Indexed(Rearranged):
    """What integers, slices and tiles select of a local array. As in NumPy, it shares the array's elements."""

    selection: Selection

    @property
    def shape(self) -> Shape:
        return tuple(map(current().resolve, self.selection.shape))

    def inner(self, selection: Selection, padded: bool = False) -> Selection:
        check_bounds(selection, self.shape)
        return Selection(selection.shape, tuple(_composed(run, selection) for run in self.selection.runs))

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return self.read().fetch(selection, padded) if padded else super().fetch(selection)

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        if padded:
            selection, value = Selection.whole(self.shape), replaced_in(self.read(), selection, value)
        super().put(selection, value)

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        if padded:
            raise CompileError("an atomic cannot update `tk.padded` of a slice", hint="pad the whole array")
        return super().update(selection, operands, combine)


def _composed(outer: Run, selection: Selection) -> Pick:
    """Where the positions that `selection` takes from a run lie in the array."""
    if outer.axis is None:
        return outer
    scope, pick = current(), selection.picks[outer.axis]
    if isinstance(pick, Run):
        return Run(outer.start + outer.step * pick.start, pick.axis, 1 if pick.axis is None else outer.step * pick.step)
    if (outer.start, outer.step) == (0, 1):
        return pick
    return scope.elementwise("add", scope.elementwise("mul", pick, scope.index(outer.step)), scope.index(outer.start))


def may_be_copy(view: Any) -> bool:
    """Whether it is a reshape that merges the axes of another view. NumPy then copies, or not, as the strides allow."""
    if not isinstance(view, Reshaped) or isinstance(view.base, Local):
        return False
    before, after = ([size for size in x.shape if size != 1] for x in (view.base, view))
    return len(before) > 1 and before != after
