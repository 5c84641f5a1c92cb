"""The launch plan: all that is needed to start each kernel of a module. The GPU and the simulator both follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tkdsl.backends.interface import Call, View
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import DType, convert
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.sizes import Size, evaluate, round_up

MOST_BLOCKS = (1 << 31) - 1
Values = Mapping[Value, Any]


@dataclass(frozen=True)
class Pointer:
    memory: Value

    def bind(self, values: Values) -> View:
        view: View = values[self.memory]
        return view


@dataclass(frozen=True)
class Stride:
    """In elements."""

    memory: Value
    axis: int

    def bind(self, values: Values) -> np.generic:
        view: View = values[self.memory]
        return np.int64(view.strides[self.axis] if view.shape[self.axis] > 1 else 0)


@dataclass(frozen=True)
class Scalar:
    value: Value
    dtype: DType

    def bind(self, values: Values) -> np.generic:
        number: np.generic = convert(values[self.value], self.dtype).flat[0]
        return number


@dataclass(frozen=True)
class BoundTensorMap:
    """The arguments of a tensor map. `view` and `box` are outermost first, and the last axis is contiguous."""

    view: View
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class TensorMap:
    """`order` lists the memory's axes, outermost first; `box` follows it. `swizzle` is in bytes."""

    memory: Value
    order: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    def bind(self, values: Values) -> BoundTensorMap:
        view: View = values[self.memory]
        shape = [view.shape[axis] for axis in self.order]
        strides = [view.strides[axis] for axis in self.order[:-1]] + [1]
        unit = VECTOR_BYTES // view.dtype.itemsize
        for i in reversed(range(len(shape) - 1)):
            if shape[i] == 1:  # never stepped along, but the driver still wants a valid stride
                strides[i] = round_up(strides[i + 1] * shape[i + 1], unit)
        moved = replace(view, owner=view, shape=tuple(shape), strides=tuple(strides))
        return BoundTensorMap(moved, self.box, self.swizzle)


Parameter = Pointer | Stride | Scalar | TensorMap
Bound = View | np.generic | BoundTensorMap


@dataclass(frozen=True)
class Launch:
    """Grids and blocks are one-dimensional, so no axis of a `tk.grid` is held to CUDA's 65,535."""

    entry: str
    iterations: Size
    blocks: Size  # fewer, if they are persistent
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    dependent: bool = False  # whether it may start before the launch before it has ended, and waits for that itself
    capacity: int = 0  # of a kernel for batches, how many calls its table holds. The other fields are for one call.


Start = Callable[[Launch, int, list[Bound]], None]  # a launch, its number of blocks (at least 1), and its arguments
Clear = Callable[[View], None]  # zeroes a vector of counters that is not empty


class HostProgram(Evaluator):
    """Runs what stands outside the grids: allocations, scalar arithmetic and loops of launches."""

    def __init__(self, function: Function, launches: Mapping[Op, Launch], call: Call, start: Start, clear: Clear):
        super().__init__(call.values(function))
        self.function = function
        self.launches = launches
        self.call = call
        self.start = start
        self.clear = clear
        self.follows_launch = False  # Only the call's own launches are known to be safe to overlap.

    def results(self) -> list[View]:
        return self.run(self.function.body)

    def do_alloc(self, op: Op) -> None:
        self.values[op.result] = self.call.allocate(tuple(map(self.measure, op.result.shape)), op.result.dtype)

    def do_clear(self, op: Op) -> None:
        if (counters := self.values[op.operands[0]]).shape[0]:
            self.clear(counters)
            self.follows_launch = False

    def do_grid(self, op: Op) -> None:
        launch = self.launches[op]
        if (iterations := evaluate(launch.iterations, self.values)) > MOST_BLOCKS:
            message = f"this grid needs {iterations:,} blocks, and CUDA starts at most {MOST_BLOCKS:,}"
            raise ArgumentError(message, op.location, "make one of its axes a plain loop, or tile it with `tk.tiles`")
        if iterations:
            arguments = [parameter.bind(self.values) for parameter in launch.parameters]
            if launch.dependent and not self.follows_launch:
                launch = replace(launch, dependent=False)
            self.start(launch, evaluate(launch.blocks, self.values), arguments)
            self.follows_launch = True
