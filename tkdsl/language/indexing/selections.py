"""Which elements of an array an access touches, and the ops that read and write them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tkdsl.ir.core import Memory, Shape, Value
from tkdsl.ir.ops import gather_scatter
from tkdsl.ir.sizes import Size
from tkdsl.language.scope import current


@dataclass(frozen=True)
class Run:
    """A strided range of positions along `axis` of the selection. With no axis, it is the single position `start`."""

    start: Size
    axis: int | None = None
    step: Size = 1


Pick = Run | Value  # a value holds int64 positions, and is a scalar or has the selection's shape


@dataclass(frozen=True)
class Selection:
    """The selected shape, and for each axis of the array a strided range or the indices of a gather."""

    shape: Shape
    picks: tuple[Pick, ...]

    @staticmethod
    def whole(shape: Shape) -> Selection:
        return Selection(shape, tuple(Run(0, axis) for axis in range(len(shape))))

    @property
    def runs(self) -> list[Run]:
        return [pick for pick in self.picks if isinstance(pick, Run)]

    @property
    def is_window(self) -> bool:
        return all(isinstance(pick, Run) and pick.step == 1 for pick in self.picks)

    def last(self, run: Run) -> Size:
        return run.start if run.axis is None else run.start + (self.shape[run.axis] - 1) * run.step

    def positions(self, pick: Pick) -> Value:
        scope = current()
        if isinstance(pick, Value):
            return pick
        if pick.axis is None:
            return scope.index(pick.start)
        along = scope.iota(pick.start if pick.step == 1 else 0, self.shape[pick.axis])
        if pick.step != 1:
            along = scope.elementwise("mul", along, scope.index(pick.step))
            along = scope.elementwise("add", along, scope.index(pick.start)) if pick.start != 0 else along
        return scope.arrange(along, [0 if axis == pick.axis else None for axis in range(len(self.shape))], self.shape)

    def inside(self, pick: Pick, length: Size) -> Value:
        """The mask of the positions that are in bounds for an axis of this length."""
        scope, positions = current(), self.positions(pick)
        above = scope.elementwise("le", scope.index(0), positions)
        return scope.elementwise("and", above, scope.elementwise("lt", positions, scope.index(length)))

    def read(self, source: Value, padded: bool = False, **packing: Any) -> Value:
        """Emit a load, slice or gather, from memory or from a computed value."""
        scope, in_memory = current(), isinstance(source.type, Memory)
        if not self.is_window or (padded and not in_memory):
            return gather_scatter.gather(scope, source, list(map(self.positions, self.picks)), self.shape, padded)
        origin, extent, axes = self._window()
        if in_memory or any(origin) or extent != tuple(map(scope.resolve, source.shape)):
            options: dict[str, Any] = {"padded": True} if padded else {}
            source = scope.load(source, origin, extent, **packing, **options)
        return scope.arrange(source, [axes.index(axis) if axis in axes else None for axis in range(len(self.shape))])

    def write(self, memory: Value, value: Value, padded: bool = False) -> None:
        scope = current()
        if padded or not self.is_window:  # a plain store must be in bounds, since it may be forwarded
            options = {"padded": True} if padded else {}
            gather_scatter.scatter(scope, memory, value, list(map(self.positions, self.picks)), None, **options)
        else:
            origin, extent, axes = self._window()
            scope.store(memory, scope.arrange(value, axes), origin, extent)

    def update(self, memory: Value, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        indices, options = list(map(self.positions, self.picks)), {"padded": True} if padded else {}
        return gather_scatter.fetch_and_update(current(), memory, operands, indices, combine, **options)

    def _window(self) -> tuple[list[Size], tuple[Size | None, ...], list[int]]:
        """The origin and the extent, and which axis of the selection each axis of the window is."""
        extent = tuple(None if run.axis is None else self.shape[run.axis] for run in self.runs)
        return [run.start for run in self.runs], extent, [run.axis for run in self.runs if run.axis is not None]
