"""Runs the array and tile stages, checking bounds, races and unwritten memory."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.interface import Call, View
from tkdsl.backends.interpreter.bounds import out_of_bounds
from tkdsl.backends.interpreter.evaluator import Evaluator, Steps
from tkdsl.backends.interpreter.memory import GridRun, TrackedMemory, Window
from tkdsl.ir.core import Function, Op, Stage, Type
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import window_axes, written_memory


def poison(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """Stands for padding and unwritten memory, so that a result which has seen any is plainly wrong."""
    return np.full(shape, np.nan if dtype.is_float else dtype.limits[1] // 3 or True, dtype.dtype)


class ArrayInterpreter(Evaluator):
    def __init__(self, function: Function, call: Call) -> None:
        super().__init__(call.values(function))
        self.function = function
        self.call = call
        self.written = written_memory(function.body)
        self.grids: list[GridRun] = []
        self.views: dict[TrackedMemory, View] = {}
        for parameter in function.parameters:
            if isinstance(view := self.values[parameter], View):
                self.values[parameter] = TrackedMemory(parameter.name, view.numpy())

    def results(self) -> list[View]:
        returned: list[TrackedMemory] = self.run(self.function.body)
        for memory in returned:
            whole = tuple(slice(0, size) for size in memory.array.shape)
            memory.check_written(whole, "returned", self.function.body.ops[-1].location)
        return [self.views[memory] for memory in returned]

    def do_alloc(self, op: Op) -> None:
        view = self.call.allocate(tuple(map(self.measure, op.result.shape)), op.result.dtype)
        memory = self.values[op.result] = TrackedMemory(op.result.name or "result", view.numpy())
        self.views[memory] = view
        if op["fill"] is None:
            memory.unwritten = np.ones(view.shape, bool)
        else:
            memory.array[...] = op["fill"]

    def do_grid(self, op: Op) -> Steps:
        self.grids.append(run := GridRun())
        for parts in itertools.product(*map(self.iterations, op.axes)):
            for part in parts:
                self.values.update(part)
            run.iterations.append(", ".join(f"{a.position.name}={self.values[a.position]}" for a in op.axes))
            yield from self.steps(op.body)
        self.grids.pop()

    def _windows(self, op: Op, array: NDArray[Any]) -> tuple[Window, Window]:
        """The part of an access that lies inside `array`: as a window of it, and as a window of the access."""
        origin = [self.measure(size) for size in op["origin"]]
        extent = [1 if size is None else max(self.measure(size), 0) for size in op["extent"]]
        if self.function.stage is Stage.ARRAY and (error := out_of_bounds(op, origin, extent, array.shape)):
            raise error
        outer, inner = [], []
        for start, length, size in zip(origin, extent, array.shape):
            low = min(max(start, 0), size)
            count = max(min(start + length, size) - low, 0)
            outer.append(slice(low, low + count))
            inner.append(slice(low - start, low - start + count) if count else slice(0, 0))
        return tuple(outer), tuple(inner)

    def _touch(self, op: Op, window: Window, writing: bool) -> None:
        for run in self.grids if op.operands[0] in self.written else ():
            run.touch(self.values[op.operands[0]], window, writing, op.location)

    def gather(self, op: Op, type: Type) -> NDArray[Any]:
        """What a load, slice or send reads."""
        source = self.values[op.operands[0]]
        array = source.array if isinstance(source, TrackedMemory) else source
        outer, inner = self._windows(op, array)
        if isinstance(source, TrackedMemory):
            source.check_written(outer, "read", op.location)
            self._touch(op, outer, writing=False)
        if self.function.stage is Stage.ARRAY and array[outer].size:  # inside the array, with no padding
            return np.array(array[outer]).reshape([self.measure(size) for size in type.shape])
        tile = poison(tuple(map(self.measure, type.shape)), type.dtype)
        extents = [max(self.measure(op["extent"][axis]), 0) for axis in window_axes(op)]
        tile[tuple(map(slice, extents))] = 0
        for axis in op.attributes.get("zeroed", ()):
            np.moveaxis(tile, axis, 0)[extents[axis] :] = 0
        _with_all_axes(op, tile)[inner] = array[outer]
        return tile

    def do_load(self, op: Op) -> None:
        self.values[op.result] = self.gather(op, op.result.type)

    do_slice = do_load

    def do_store(self, op: Op) -> None:
        memory: TrackedMemory = self.values[op.operands[0]]
        outer, inner = self._windows(op, memory.array)
        self._touch(op, outer, writing=True)
        memory.array[outer] = _with_all_axes(op, self.read(op.operands[1], op))[inner]
        if memory.unwritten is not None:
            memory.unwritten[outer] = False


def _with_all_axes(op: Op, tile: Any) -> Any:
    return np.asarray(tile)[(*(None if extent is None else slice(None) for extent in op["extent"]), ...)]
