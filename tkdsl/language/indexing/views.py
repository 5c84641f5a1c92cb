"""Memory and its views. A view turns a selection of itself into one of its base, so only what is indexed is read."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.value_ranges import RangeAnalysis
from tkdsl.ir.core import Shape, Tensor, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops.checks import is_inside
from tkdsl.ir.sizes import Size, as_symbol, at_most
from tkdsl.language.indexing.selections import Pick, Run, Selection
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Direct, Stored


class Whole(Direct, Stored):
    """A whole argument or allocation, rather than a view of one."""

    @property
    def memory(self) -> Value:
        return self.value

    def in_memory(self, selection: Selection) -> Selection:
        return selection

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        selection.write(self.value, value, padded)

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        return selection.update(self.value, operands, combine, padded)


@dataclass(frozen=True, eq=False)
class Rearranged(Stored):
    base: Stored

    @abstractmethod
    def inner(self, selection: Selection, padded: bool = False) -> Selection:
        """The same elements, as a selection of the base."""

    @property
    def memory(self) -> Value | None:
        return self.base.memory

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def is_endless(self) -> bool:
        return self.base.is_endless

    def in_memory(self, selection: Selection) -> Selection:
        return self.base.in_memory(self.inner(selection))

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return self.base.fetch(self.inner(selection, padded), padded)

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        self.base.put(self.inner(selection, padded), value, padded)

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        return self.base.update(self.inner(selection, padded), operands, combine, padded)


@dataclass(frozen=True, eq=False)
class Transposed(Rearranged):
    axes: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(map(self.base.shape.__getitem__, self.axes))

    def inner(self, selection: Selection, padded: bool = False) -> Selection:
        return replace(selection, picks=tuple(selection.picks[self.axes.index(i)] for i in range(len(self.axes))))

    def read(self) -> Array:
        return Array(current().arrange(self.base.read().value, self.axes))


@dataclass(frozen=True, eq=False)
class Reshaped(Rearranged):
    sizes: Shape

    @property
    def shape(self) -> Shape:
        return tuple(map(current().resolve, self.sizes))

    def read(self) -> Array:
        return Array(regroup(self.base.read().value, self.shape))

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        inner = self.inner(selection, padded)
        allocation = self.memory and self.memory.made_by("alloc")
        may_have_gaps = allocation and allocation["fill"] is None
        if selection.is_window and not (inner.is_window or padded or may_have_gaps or current().in_grid):
            return self.read().fetch(selection)  # fusion sees through a reshape, but not through computed positions
        return self.base.fetch(inner, padded)

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        if selection == Selection.whole(self.shape):
            self.base.put(Selection.whole(self.base.shape), regroup(value, self.base.shape))
        else:
            super().put(selection, value, padded)

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        if selection != Selection.whole(self.shape):
            return super().update(selection, operands, combine, padded)
        regrouped = [regroup(operand, self.base.shape) for operand in operands]
        return regroup(self.base.update(Selection.whole(self.base.shape), regrouped, combine), self.shape)

    def inner(self, selection: Selection, padded: bool = False) -> Selection:
        ours = [
            (pick, size)
            for pick, size in zip(selection.picks, self.shape)
            if not (size == 1 and isinstance(pick, Run) and pick.start == selection.last(pick) == 0)
        ]
        shape = self.base.shape
        theirs = [axis for axis, size in enumerate(shape) if size != 1] or [0]
        picks: list[Pick] = []
        for group, sizes in _groups(ours, [shape[axis] for axis in theirs]):
            picks += _split(_flattened(selection, group, padded), sizes, selection)
        return replace(selection, picks=tuple(dict(zip(theirs, picks)).get(i, Run(0)) for i in range(len(shape))))


_Group = Sequence[tuple[Pick, Size]]


def _groups(ours: _Group, theirs: Sequence[Size]) -> Iterator[tuple[_Group, Sequence[Size]]]:
    """Split both shapes into groups of axes that provably hold equally many elements."""
    sizes = [size for _, size in ours]
    for i in range(1, len(ours)):
        for j in range(1, len(theirs)):
            if math.prod(sizes[:i]) == math.prod(theirs[:j]) or math.prod(sizes[i:]) == math.prod(theirs[j:]):
                yield ours[:i], theirs[:j]
                yield from _groups(ours[i:], theirs[j:])
                return
    yield ours, theirs


def merges_transposed_axes(view: Stored) -> bool:
    """Whether the view has a reshape that NumPy could make only by copying."""
    if not isinstance(view, Rearranged):
        return False
    if isinstance(view, Reshaped) and isinstance(base := view.base, Transposed):
        remaining = [axis for axis, size in zip(base.axes, base.shape) if size != 1]
        in_order = sorted(remaining)
        ours = [(Run(0), size) for size in view.shape if size != 1]
        for _, sizes in _groups(ours, [size for size in base.shape if size != 1]):
            merged, remaining = remaining[: len(sizes)], remaining[len(sizes) :]
            if any(in_order.index(b) != in_order.index(a) + 1 for a, b in itertools.pairwise(merged)):
                return True
    return merges_transposed_axes(view.base)


def _flattened(selection: Selection, group: _Group, padded: bool) -> Pick:
    """Linearize a group's indices in row-major order. An index past an inner axis must not land in the next row."""
    if len(group) == 1:
        return group[0][0]
    scope = current()
    strides = [math.prod(size for _, size in group[i + 1 :]) for i in range(len(group))]
    doubtful = [(pick, size) for pick, size in group[1:] if not _stays_inside(selection, pick, size)]
    runs = [(pick, stride) for (pick, _), stride in zip(group, strides) if isinstance(pick, Run)]
    moving = [Run(0, run.axis, run.step * stride) for run, stride in runs if run.axis is not None] or [Run(0)]
    if len(runs) == len(group) and len(moving) == 1 and not doubtful:
        if group and not padded:
            _check_leading(*group[0], None)
        return replace(moving[0], start=sum(run.start * stride for run, stride in runs))
    terms = [scope.elementwise("mul", selection.positions(p), scope.index(k)) for (p, _), k in zip(group, strides)]
    flat = functools.reduce(functools.partial(scope.elementwise, "add"), terms)
    if group and not padded:
        _check_leading(*group[0], flat)
    for pick, size in doubtful:
        inside = selection.inside(pick, size)
        flat = scope.elementwise("where", inside, flat, scope.index(-1))
        if not padded:
            subject = flat if flat.shape == inside.shape else None
            scope.expect_index(inside, selection.positions(pick), size, "an axis of this reshaped array", subject)
    return flat


def _check_leading(pick: Pick, size: Size, flat: Value | None) -> None:
    """Bounds-check a group's first index if it is an int64 from data, since the linear index could wrap into range."""
    scope = current()
    index = pick if isinstance(pick, Value) else as_symbol(pick.start) if pick.axis is None else None
    if isinstance(index, Value) and scope.is_from_data(index) and RangeAnalysis().of(index).high is None:
        subject = flat if flat and flat.shape == index.shape else None
        scope.expect_index(is_inside(scope, index, size), index, size, "an axis of this reshaped array", subject)


def _stays_inside(selection: Selection, pick: Pick, size: Size) -> bool:
    ends = (pick.start, selection.last(pick)) if isinstance(pick, Run) else (-1,)
    return all(at_most(0, end) and current().always_at_most(end + 1, size) for end in ends)


def _split(flat: Pick, sizes: Sequence[Size], selection: Selection) -> list[Pick]:
    """Delinearize: the inverse of `_flattened`."""
    if len(sizes) == 1:
        return [flat]
    if isinstance(flat, Run) and flat.axis is None:
        return [*_split(Run(flat.start // sizes[-1]), sizes[:-1], selection), Run(flat.start % sizes[-1])]
    scope, positions = current(), selection.positions(flat)
    outer, inner = (scope.elementwise(name, positions, scope.index(sizes[-1])) for name in ("floordiv", "mod"))
    return [*_split(outer, sizes[:-1], selection), inner]


def regroup(value: Value, shape: Shape) -> Value:
    """`value` under another shape with as many elements."""
    scope, old = current(), Array(value).shape
    if [size for size in shape if size != 1] == [size for size in old if size != 1]:
        axes = (axis for axis, size in enumerate(old) if size != 1)
        return scope.arrange(value, [None if size == 1 else next(axes) for size in shape])
    return scope.value("reshape", [value], Tensor(value.dtype, shape))


@dataclass(frozen=True, eq=False)
class Padded(Stored):
    """An array padded without limit by `fill`, or by zero if that is None. Stores outside the array are dropped."""

    base: Array | Stored
    fill: Value | None
    is_endless = True

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return self._filled(selection, self.base.fetch(selection, padded=True))

    def _filled(self, selection: Selection, value: Value) -> Value:
        scope = current()
        tests = [
            selection.inside(pick, size)
            for pick, size in zip(selection.picks, self.shape)
            if self.fill and not _stays_inside(selection, pick, size)
        ]
        if not (self.fill and tests):
            return value
        inside = functools.reduce(functools.partial(scope.elementwise, "and"), tests)
        return scope.elementwise("where", inside, value, self.fill)

    def read(self) -> Array:
        return self.base.read() if isinstance(self.base, Stored) else self.base

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        self._memory().put(selection, value, padded=True)

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        return self._filled(selection, self._memory().update(selection, operands, combine, padded=True))

    def _memory(self) -> Stored:
        if not isinstance(self.base, Stored):
            hint = "pad an argument, or an array made outside the grid"
            raise CompileError("cannot store into `tk.padded` of a value, which is not memory", hint=hint)
        return self.base
