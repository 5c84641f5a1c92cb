"""Calls a compiled kernel."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.cpu import native, threads
from tkdsl.backends.cpu.program import ENTRY, Program
from tkdsl.backends.interface import Call, Replay, View
from tkdsl.ir.core import Function
from tkdsl.ir.dtypes import DType
from tkdsl.ir.sizes import evaluate

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_char_p)  # ctypes releases the GIL round the call


class CpuExecutable:
    def __init__(self, function: Function, program: Program) -> None:
        self.function = function
        self.program = program
        self.library = native.Library(program.machine_code, ENTRY)
        self.entry: Callable[[bytes], int] = _ENTRY_TYPE(self.library.address)

    def __call__(self, call: Call, /) -> list[View]:
        replay = self.replay(call)
        results = [call.allocate(shape, dtype) for shape, dtype in replay.results]
        replay.run([*map(slot_of, call.arguments), *(view.pointer for view in results)])
        return results

    def replay(self, call: Call) -> Replay:
        launch = _Launch(self, call)
        return Replay(launch.allocations[: self.program.results], launch.run)


def slot_of(argument: Any) -> int:
    return argument.pointer if isinstance(argument, View) else int.from_bytes(argument.tobytes(), "little")


def fixed_slots(function: Function, call: Call) -> bytes:
    """The sizes and strides of a call; see `Slots`."""
    strides = [stride for argument in call.arguments if isinstance(argument, View) for stride in argument.strides]
    numbers = [*(call.sizes[size] for size in function.sizes), *strides]
    return struct.pack(f"{len(numbers)}q", *numbers)


def shapes_of(program: Program, call: Call) -> list[tuple[tuple[int, ...], DType]]:
    """An allocation in a branch that is not taken may have a negative size."""
    shapes = [
        (tuple(max(evaluate(size, call.sizes), 0) for size in shape), dtype) for dtype, shape in program.allocations
    ]
    for shape, dtype in shapes:
        if (nbytes := _nbytes(shape, dtype)) >= 1 << 62:
            raise MemoryError(f"cannot allocate {nbytes} bytes for an array of shape {shape}")
    return shapes


def _nbytes(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


class _Launch:
    """What is the same for all calls with equal sizes and strides."""

    def __init__(self, executable: CpuExecutable, call: Call) -> None:
        program = executable.program
        self.executable = executable
        self.allocations = shapes_of(program, call)
        count = len(call.arguments) + len(self.allocations)
        self.pack = struct.Struct(f"{3 + count}Q").pack
        self.fixed = fixed_slots(executable.function, call)
        self.temporaries = [_nbytes(*allocation) for allocation in self.allocations[program.results :]]
        self.wants_threads = True

    def run(self, slots: list[int]) -> None:
        executable = self.executable
        count = threads.thread_count() if self.wants_threads else 1
        scratch, _block = threads.scratch.reserve(executable.program.scratch_bytes, count)
        if self.temporaries:
            arrays = [np.empty(nbytes, np.uint8) for nbytes in self.temporaries]
            slots += [array.ctypes.data for array in arrays]
        arguments = self.pack(scratch, threads.pool() if count > 1 else 0, count, *slots) + self.fixed
        self.wants_threads = bool(executable.entry(arguments) & 1)
