"""Runs the array and tile stages, checking bounds, races and unwritten memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.interface import Call, View
from tkdsl.backends.interpreter.bounds import check_positions, check_window, describe_iteration
from tkdsl.backends.interpreter.evaluator import Evaluator, Steps
from tkdsl.backends.interpreter.memory import ATOMICALLY, READS, WRITES, Elements, GridRun, TrackedMemory
from tkdsl.errors import BoundsError, DeadlockError, RaceError
from tkdsl.ir.core import Function, LoopAxis, Op, Shape, Stage, Type, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import replaced, unpacked, window_axes, written_memory
from tkdsl.ir.ops.counters import counters_in
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.gather_scatter import indices_of, inside, update_in_turn, updates_of
from tkdsl.ir.sizes import divide_up


def poison(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """Stands for padding and unwritten memory, so that a result which has seen any is plainly wrong."""
    return np.full(shape, np.nan if dtype.is_float else max(dtype.limits[1] // 3, 1), dtype.dtype)


class ArrayInterpreter(Evaluator):
    def __init__(self, function: Function, call: Call) -> None:
        super().__init__(call.values(function))
        self.function = function
        self.call = call
        self.written = written_memory(function.body)
        self.grids: list[GridRun] = []
        self.axes: list[LoopAxis] = []  # of the loops that are running
        self.views: dict[TrackedMemory, View] = {}
        for parameter in function.parameters:
            if isinstance(view := self.values[parameter], View):
                self.values[parameter] = TrackedMemory(parameter.name, view.numpy())

    def results(self) -> list[View]:
        try:
            returned: list[TrackedMemory] = self.run(self.function.body)
        except (BoundsError, RaceError) as error:
            if self.axes and not error.message.startswith("grid iteration"):
                error.message += f", in iteration ({describe_iteration(self.axes, self.values)})"
            raise
        for memory in returned:
            whole = tuple(slice(0, size) for size in memory.array.shape)
            memory.check_written(whole, "returned", self.function.body.ops[-1].location)
        return [self.views[memory] for memory in returned]

    def do_alloc(self, op: Op) -> None:
        view = self.call.allocate(tuple(map(self.measure, op.result.shape)), op.result.dtype)
        memory = self.values[op.result] = TrackedMemory(op.result.name or "result", view.numpy())
        self.views[memory] = view
        if op["fill"] is None:
            memory.written = np.zeros(view.shape, bool)
        else:
            memory.array[...] = op["fill"]

    def do_grid(self, op: Op) -> Steps:
        for counters in counters_in(op) if self.function.stage is not Stage.SCHEDULED else ():  # Later, ops clear them.
            self._clear(counters)
        self.grids.append(run := GridRun())
        self.axes += op.axes
        for parts in self.grid_iterations(op):
            for part in parts:
                self.values.update(part)
            run.begin(describe_iteration(op.axes, self.values))
            yield from self.steps(op.body)
        del self.axes[len(self.axes) - len(op.axes) :], self.grids[-1]

    def grid_iterations(self, grid: Op) -> Iterable[Sequence[dict[Value, Any]]]:
        along = [list(self.iterations(axis)) for axis in grid.axes]
        if grid.attributes.get("adds_backwards"):
            along[grid["adds_along"]].reverse()
        return itertools.product(*along)

    def do_for(self, op: Op) -> Steps:
        self.axes += op.axes
        yield from super().do_for(op)
        self.axes.remove(op.axes[0])

    def _clear(self, counters: Value) -> None:
        memory: TrackedMemory = self.values[counters]
        memory.array[...], memory.written = 0, None

    def do_clear(self, op: Op) -> None:
        self._clear(op.operands[0])

    def _counter(self, op: Op) -> tuple[TrackedMemory, int]:
        counters, at = self.values[op.operands[0]], self.measure(op["at"])
        check_positions(op, [at], counters.array.shape)
        counters.check_written((slice(at, at + 1),), "used as a counter", op.location)
        return counters, at

    def do_fetch_add(self, op: Op) -> None:
        counters, at = self._counter(op)
        self.values[op.result] = np.int64(counters.array[at])
        counters.array[at] += 1
        self.grids[-1].acquire(counters, at)
        self.grids[-1].release(counters, at)

    def do_signal(self, op: Op) -> None:
        counters, at = self._counter(op)
        counters.array[at] = self.values[op.operands[1]]
        self.grids[-1].release(counters, at)

    def do_await(self, op: Op) -> None:
        """Iterations run one at a time, so the blocks that are sure to have started have also finished."""
        counters, at = self._counter(op)
        if not counters.array[at]:
            raise DeadlockError(f"a block waits for {counters.name}[{at}], which no earlier block sets", op.location)
        self.values[op.result] = np.int64(counters.array[at])
        self.grids[-1].acquire(counters, at)

    def do_await_count(self, op: Op) -> None:
        counters, at = self._counter(op)
        if counters.array[at] < self.values[op.operands[1]]:
            raise DeadlockError(f"a block waits for a count that {counters.name}[{at}] never reaches", op.location)
        self.grids[-1].acquire(counters, at)

    def _is_checked(self, op: Op) -> bool:
        """Later stages may go out of bounds: what they read there is never used, and what they write is dropped."""
        return self.function.stage is Stage.ARRAY and not op.attributes.get("padded")

    def _windows(self, op: Op, shape: Sequence[int]) -> tuple[Elements, Elements]:
        """The part of an access that lies inside its array: as a window of that, and as a window of the access."""
        origin = [self.measure(size) for size in op["origin"]]
        extent = [1 if size is None else max(self.measure(size), 0) for size in op["extent"]]
        if self._is_checked(op):
            check_window(op, origin, extent, shape)
        outer, inner = [], []
        for start, length, size in zip(origin, extent, shape):
            low = min(max(start, 0), size)
            count = max(min(start + length, size) - low, 0)
            outer.append(slice(low, low + count))
            inner.append(slice(low - start, low - start + count) if count else slice(0, 0))
        return tuple(outer), tuple(inner)

    def _touch(self, op: Op, elements: Elements, action: str) -> None:
        memory: TrackedMemory = self.values[op.operands[0]]
        if action != WRITES:
            memory.check_written(elements, "read" if action == READS else "updated", op.location)
        elif memory.written is not None:
            memory.written[elements] = True
        for run in self.grids if op.operands[0] in self.written else ():
            run.touch(memory, elements, action, op.location)

    def read_window(self, op: Op, type: Type) -> NDArray[Any]:
        """What a load, slice or send reads."""
        source, bits = self.values[op.operands[0]], op.attributes.get("bits")
        array = source.array if isinstance(source, TrackedMemory) else source
        shape, size, axis = array.shape, 8 * array.itemsize, op.attributes.get("packed_axis", 0)
        outer, inner = self._windows(op, replaced(shape, axis, shape[axis] * size // bits) if bits else shape)
        if bits:
            fields = outer[axis]
            outer = replaced(outer, axis, slice(fields.start * bits // size, divide_up(fields.stop * bits, size)))
        if isinstance(source, TrackedMemory):
            self._touch(op, outer, READS)
        part = array[outer]
        if bits:
            part = unpacked(part, axis, bits, type.dtype, fields.start * bits % size, fields.stop - fields.start)
        if self._is_checked(op) and part.size:  # inside the array, with no padding
            return np.array(part).reshape([self.measure(size) for size in type.shape])
        tile = poison(tuple(map(self.measure, type.shape)), type.dtype)
        extents = [max(self.measure(op["extent"][axis]), 0) for axis in window_axes(op)]
        tile[tuple(map(slice, extents))] = 0
        for axis in op.attributes.get("zeroed", ()):
            np.moveaxis(tile, axis, 0)[extents[axis] :] = 0
        _with_all_axes(op, tile)[inner] = part
        return tile

    def do_load(self, op: Op) -> None:
        self.values[op.result] = self.read_window(op, op.result.type)

    do_slice = do_load

    def do_store(self, op: Op) -> None:
        array = self.values[op.operands[0]].array
        outer, inner = self._windows(op, array.shape)
        self._touch(op, outer, ATOMICALLY.get(op.attributes.get("combine", ""), WRITES))
        tile = _with_all_axes(op, self.read(op.operands[1], op))[inner]
        array[outer] = array[outer] + tile if "combine" in op.attributes else tile

    def _addressed(self, op: Op, limits: Sequence[int], shape: Shape) -> tuple[NDArray[np.bool_], Elements]:
        """Which elements of the value have their indices in range, and the positions that those name."""
        sizes = [max(self.measure(size), 0) for size in shape]
        indices = [np.broadcast_to(_cropped(self.read(index, op), sizes), sizes) for index in indices_of(op)]
        valid = inside(indices, limits, sizes)
        if self._is_checked(op) and not valid.all():
            check_positions(op, indices, limits)
        return valid, tuple(index[valid] for index in indices)

    def do_gather(self, op: Op) -> None:
        source = self.read(op.operands[0], op)
        array = source.array if isinstance(source, TrackedMemory) else source
        limits = list(map(self.measure, op["limits"])) if op.name == "take" else array.shape
        valid, elements = self._addressed(op, limits, op.result.shape)
        if op.name == "gather" and self.function.stage is Stage.ARRAY:  # later, padding may point anywhere
            self._touch(op, elements, READS)
        self.values[op.result] = np.zeros(valid.shape, array.dtype)
        self.values[op.result][valid] = array[elements]

    do_take = do_gather

    def do_scatter(self, op: Op) -> None:
        memory: TrackedMemory = self.values[op.operands[0]]
        valid, elements = self._addressed(op, memory.array.shape, op["extent"])
        for result in op.results:
            found = self.values[result] = poison(tuple(map(self.measure, result.shape)), result.dtype)
            _cropped(found, valid.shape)[...] = 0
        if not valid.any():
            return
        values, *expected = (_cropped(self.read(x, op), valid.shape)[valid] for x in updates_of(op))
        array, index = (memory.array, elements) if elements else (memory.array[None], np.zeros(len(values), int))
        self._touch(op, elements, ATOMICALLY.get(op["combine"], WRITES))
        if op.results:
            _cropped(found, valid.shape)[valid] = update_in_turn(
                memory.array, elements, op["combine"], values, *expected
            )
        elif op["combine"]:
            combine: Any = ELEMENTWISE[op["combine"]].numpy
            combine.at(array, index, values)
        else:
            if elements:
                memory.check_distinct(elements, op.location)
            array[index] = values


def _with_all_axes(op: Op, tile: Any) -> Any:
    return np.asarray(tile)[(*(None if extent is None else slice(None) for extent in op["extent"]), ...)]


def _cropped(tile: Any, sizes: Sequence[int]) -> Any:
    """The tile without its padding."""
    window: Elements = (*map(slice, sizes[: np.ndim(tile)]), ...)
    return np.asarray(tile)[window]
