"""Calls a compiled kernel."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
import sys
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.cpu.llvm import native
from tkdsl.backends.cpu.program import ENTRY, MEASURE, STEP, Program
from tkdsl.backends.cpu.python_api import failures
from tkdsl.backends.cpu.scratch import scratch
from tkdsl.backends.cpu.threading import thread_pool
from tkdsl.backends.interface import Batch, Call, Replay, Reserve, View, word_of
from tkdsl.ir.core import Function
from tkdsl.ir.ops.checks import checks_in, failure
from tkdsl.ir.sizes import round_up

# These release the GIL themselves. They may return with an exception pending, which ctypes then raises.
_ENTRY_TYPE = ctypes.PYFUNCTYPE(ctypes.c_uint8, ctypes.c_char_p)
_MEASURE_TYPE = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
_LARGEST_ALLOCATION = 1 << 52


class CpuExecutable:
    def __init__(self, function: Function, program: Program) -> None:
        self.function = function
        self.program = program
        self.library = native.Library(program.machine_code, ENTRY, STEP, MEASURE)
        self.entry: Callable[[bytes], int] = _ENTRY_TYPE(self.library[ENTRY])
        self.measure = _MEASURE_TYPE(self.library[MEASURE])

    def __call__(self, call: Call, /) -> list[View]:
        return self.replay(call).once(call)

    def replay(self, call: Call) -> Replay:
        launch = Launch(self, call)
        return Replay(launch.allocations[: self.program.results], launch.run)

    def batch(self, calls: Sequence[Call]) -> Batch:
        """The calls run one after another, and each shares its own work among the threads."""
        alike = {id(call): call for call in calls}
        launches = {key: Launch(self, call).run for key, call in alike.items()}
        runs = [launches[id(call)] for call in calls]

        def run_all(slots: NDArray[np.uint64], reserve: Reserve) -> None:
            for run, own in zip(runs, slots.tolist()):
                run(own)

        return run_all

    def raise_failure(self) -> None:
        """Raises the error of the check that stopped this thread's call, if one did."""
        if record := failures.pop(threading.get_ident(), None):
            number, *shown = record
            check = checks_in(self.function.body)[number - 1]
            raise failure(check, shown[: len(check.operands) - 1])


def sizes_and_strides(function: Function, call: Call) -> bytes:
    strides = [stride for argument in call.arguments if isinstance(argument, View) for stride in argument.strides]
    numbers = [*(call.sizes[size] for size in function.sizes), *strides]
    return struct.pack(f"{len(numbers)}q", *numbers)


class Launch:
    """What is the same for all calls with equal sizes and strides; see `Slots`."""

    def __init__(self, executable: CpuExecutable, call: Call) -> None:
        program = executable.program
        self.executable = executable
        self.fixed = sizes_and_strides(executable.function, call)
        self.pack = struct.Struct(f"3Q{len(self.fixed)}s{len(call.arguments) + len(program.allocations)}Q").pack
        lengths = (ctypes.c_int64 * sum(rank for _, rank in program.allocations))()
        slots = [*map(word_of, call.arguments), *[0] * len(program.allocations)]
        executable.measure(self.pack(0, 0, 0, self.fixed, *slots), lengths)
        self.allocations = program.shapes(lengths)
        for shape, dtype in self.allocations:
            if math.prod(max(length, 1) for length in shape) * dtype.itemsize >= _LARGEST_ALLOCATION:
                raise MemoryError(f"cannot allocate an array of {dtype} with shape {shape}")
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self.allocations[program.results :])
        *self.temporaries, self.temporary_bytes = itertools.accumulate((round_up(n, 64) for n in sizes), initial=0)
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        self.with_torch = any(isinstance(x, View) and isinstance(x.owner, tensor) for x in call.arguments)
        self.wants_threads = True  # until a run shows that every launch is small

    def run(self, slots: list[int]) -> None:
        executable = self.executable
        pool, count = thread_pool.team(self.with_torch) if self.wants_threads else (0, 1)
        scratch_bytes = executable.program.scratch_bytes * count
        address, _block = scratch.reserve(scratch_bytes + self.temporary_bytes, count)
        if self.temporaries:
            slots += [address + scratch_bytes + offset for offset in self.temporaries]
        arguments = self.pack(address, pool, count, self.fixed, *slots)
        self.wants_threads = bool(executable.entry(arguments) & 1)
        if failures:
            executable.raise_failure()
