"""Runs a batch of independent calls with one launch for each grid, as in Apex's multi-tensor apply.

Each call keeps the blocks that it would have had alone. Its arguments are a row of a table, which is the kernel's one
parameter, so nothing is copied to the device beforehand and a CUDA graph can capture it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.cuda.launch.plan import MOST_BLOCKS, Launch, Parameter, Pointer, Scalar, Stride, TensorMap
from tkdsl.backends.interface import Call, NotBatchable, Reserve, View
from tkdsl.backends.interpreter.evaluator import Evaluator, Steps
from tkdsl.errors import ArgumentError
from tkdsl.ir import sizes
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.dtypes import DType, convert, uint32
from tkdsl.ir.ops import OPS

PARAMETER_BYTES, OLD_PARAMETER_BYTES = 32764, 4096  # the most that a kernel takes, from CUDA 12.1 on and before it
MOST_CALLS = 512  # in one table, all of which a launch copies
ALIGNMENT = 256  # of each call's part of a temporary
_ON_HOST = ("const", "index", "alloc", "clear", "grid", "if", "yield", "return")
_OPERATORS = {"min": np.minimum, "mul": np.multiply, "div": np.floor_divide}


def require_batchable(function: Function) -> None:
    def visit(block: Block) -> None:
        for op in block.ops:
            chooses_memory = op.name == "if" and any(isinstance(value.type, Memory) for value in op.results)
            if chooses_memory or not (op.name in _ON_HOST or OPS[op.name].elementwise):
                raise NotBatchable
            for region in op.regions if op.name == "if" else ():
                visit(region)

    visit(function.body)


def _width(parameter: Parameter) -> int:
    return parameter.dtype.itemsize if isinstance(parameter, Scalar) else 8


def table_fields(launch: Launch) -> list[Parameter]:
    """The widest come first, so that none needs padding."""
    return sorted(launch.parameters, key=lambda parameter: -_width(parameter))


def _row_type(launch: Launch) -> np.dtype[Any]:
    return np.dtype([(str(i), f"u{_width(field)}") for i, field in enumerate(table_fields(launch))], align=True)


def table_capacity(launch: Launch, table_bytes: int) -> int:
    if not launch.parameters or any(isinstance(parameter, TensorMap) for parameter in launch.parameters):
        raise NotBatchable
    return min((table_bytes - 16) // (_row_type(launch).itemsize + 4), MOST_CALLS)


def table_type(launch: Launch) -> np.dtype[Any]:
    rows = launch.capacity
    return np.dtype(
        [("calls", _row_type(launch), (rows,)), ("first_blocks", "u4", (rows,)), ("count", "u4")], align=True
    )


@dataclass
class _Arrays:
    """One array for each call. `shapes` and `strides` have a row for each."""

    dtype: DType
    pointers: NDArray[Any]
    shapes: NDArray[Any]
    strides: NDArray[Any]
    together: View | None = None  # of a temporary: the memory of them all, as 32-bit words

    def view(self, call: int) -> View:
        shape, strides = (tuple(rows[call].tolist()) for rows in (self.shapes, self.strides))
        return View(None, int(self.pointers[call]), self.dtype, shape, strides)


class Step(NamedTuple):
    """One launch. `calls` numbers the calls in its table, and `arrays` has what each field of pointers points to."""

    launch: Launch
    blocks: int
    table: bytes
    calls: NDArray[Any]
    arrays: dict[int, _Arrays]

    def pointers(self) -> Iterator[tuple[int, View]]:
        """Each array in the table, with the offset of its address."""
        size = _row_type(self.launch).itemsize
        for offset, arrays in self.arrays.items():
            yield from ((row * size + offset, arrays.view(call)) for row, call in enumerate(self.calls))


class BatchedHost:
    """What is the same for all batches of calls with these sizes and strides."""

    def __init__(self, function: Function, launches: Mapping[Op, Launch], calls: Sequence[Call]) -> None:
        self.function, self.launches, self.count = function, launches, len(calls)
        self.types = {grid: table_type(launch) for grid, launch in launches.items()}
        self.sizes = {size: np.array([call.sizes[size] for call in calls], np.int64) for size in function.sizes}
        self.layouts: dict[Value, tuple[Any, Any]] = {}
        for i, parameter in enumerate(function.parameters):
            if isinstance(parameter.type, Memory):
                shapes = np.array([call.arguments[i].shape for call in calls], np.int64)
                strides = np.array([call.arguments[i].strides for call in calls], np.int64)
                self.layouts[parameter] = shapes, np.where(shapes > 1, strides, 0)

    def steps(self, slots: NDArray[np.uint64], reserve: Reserve) -> list[View | Step]:
        """The launches, and the counters to clear, in order."""
        run = _Run(self, slots, reserve)
        run.run(Block(ops=[*self.function.body.ops[:-1], Op("return", [], {}, [])]))
        return run.started


class _Run(Evaluator):
    """Runs the host program for all the calls at once: each scalar is a vector, and branches are masks."""

    def __init__(self, host: BatchedHost, slots: NDArray[np.uint64], reserve: Reserve) -> None:
        super().__init__(host.sizes)
        self.host, self.reserve, self.active = host, reserve, np.ones(host.count, bool)
        self.started: list[View | Step] = []
        function, columns = host.function, iter(slots.T)
        for parameter, words in zip(function.parameters, columns):
            if parameter in host.layouts:
                self.values[parameter] = _Arrays(parameter.dtype, words, *host.layouts[parameter])
            else:
                self.values[parameter] = words.astype(f"u{parameter.dtype.itemsize}").view(parameter.dtype.dtype)
        self.results = dict(zip(function.body.yielded, columns))

    def measure(self, size: sizes.Size) -> Any:
        total: Any = sizes.constant(size)
        for atom, k in sizes.terms(size):
            if isinstance(atom, sizes.Symbol):
                total = total + k * np.asarray(self.values[atom], np.int64)  # type: ignore[index]
            else:
                total = total + k * functools.reduce(_OPERATORS[atom.operator], map(self.measure, atom.arguments))
        return total

    def _for_each(self, size: sizes.Size) -> Any:
        """0 for the calls that do not come this way."""
        return np.maximum(self.measure(size), 0) * self.active

    def do_if(self, op: Op) -> Steps:
        test, outer = self.values[op.operands[0]], self.active
        for region, holds in zip(op.regions, (test, np.logical_not(test))):
            self.active = outer & holds
            yield from self.steps(region)
        self.active = outer
        for result, *sides in zip(op.results, *(region.yielded for region in op.regions)):
            self.values[result] = np.where(test, *(self.values[side] for side in sides))

    def do_alloc(self, op: Op) -> None:
        memory = op.result
        shapes = np.array([self._for_each(size) for size in memory.shape], np.int64).reshape(-1, self.host.count).T
        strides = np.ones_like(shapes)
        strides[:, :-1] = np.cumprod(shapes[:, :0:-1], axis=1)[:, ::-1]
        if memory in self.results:
            self.values[memory] = _Arrays(memory.dtype, self.results[memory], shapes, strides)
            return
        nbytes = (shapes.prod(axis=1) * memory.dtype.itemsize + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        ends = nbytes.cumsum()
        together = View(None, self.reserve(int(ends[-1])), uint32, (int(ends[-1]) // 4,), (1,))
        self.values[memory] = _Arrays(memory.dtype, together.pointer + ends - nbytes, shapes, strides, together)

    def do_clear(self, op: Op) -> None:
        if (counters := self.values[op.operands[0]].together).shape[0]:
            self.started.append(counters)

    def do_grid(self, op: Op) -> None:
        launch, type = self.host.launches[op], self.host.types[op]
        iterations, blocks = self._for_each(launch.iterations), self._for_each(launch.blocks)
        if max(iterations.max(), blocks.sum()) > MOST_BLOCKS:
            message = f"this grid needs {blocks.sum():,} blocks, and CUDA starts at most {MOST_BLOCKS:,}"
            raise ArgumentError(message, op.location, "make one of its axes a plain loop, or tile it with `tk.tiles`")
        # The largest come first, so that the launch ends on short blocks.
        order = np.argsort(-iterations, kind="stable")[: np.count_nonzero(iterations)]
        fields = table_fields(launch)
        columns = [np.broadcast_to(self._column(field), self.host.count) for field in fields]
        offsets = itertools.accumulate(map(_width, fields), initial=0)
        arrays = {at: self.values[field.memory] for at, field in zip(offsets, fields) if isinstance(field, Pointer)}
        for first in range(0, len(order), launch.capacity):
            calls, table = order[first : first + launch.capacity], np.zeros((), type)
            for i, column in enumerate(columns):
                table["calls"][str(i)][: len(calls)] = column[calls]
            ends = blocks[calls].cumsum()
            table["first_blocks"][: len(calls)], table["count"] = ends - blocks[calls], len(calls)
            self.started.append(Step(launch, int(ends[-1]), table.tobytes(), calls, arrays))

    def _column(self, field: Parameter) -> Any:
        if isinstance(field, Scalar):
            return convert(self.values[field.value], field.dtype).view(f"u{field.dtype.itemsize}")
        arrays = self.values[field.memory]
        return arrays.strides[:, field.axis] if isinstance(field, Stride) else arrays.pointers
