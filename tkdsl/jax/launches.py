"""Compiles a call whose shapes are fixed, and whose arrays XLA will provide."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tkdsl.backends import cache
from tkdsl.backends.cpu import executable as cpu
from tkdsl.backends.cpu.program import STEP, Slots
from tkdsl.backends.cpu.scratch import ALIGNMENT
from tkdsl.backends.cpu.threading import thread_pool
from tkdsl.backends.interface import Call, Shaped, View, word_of
from tkdsl.ir.text import to_text
from tkdsl.runtime import failures
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.backends import default_name, find_backend
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant


@dataclass(frozen=True)
class Launch:
    """The handler copies `slots`, and puts the address of each of XLA's buffers in the slot that `buffers` gives.

    The buffers are the operands, the results, and then temporaries of so many bytes. If there is a native `entry`, that
    gets the slots, and `finish` is called only if it fails. `finish` also gets a function that gives the stream.
    """

    slots: list[int]
    buffers: list[int]
    temporaries: list[int]
    finish: Callable[[list[int], Callable[[], int]], None]
    entry: int = 0
    identity: str = ""  # equal for launches that can stand for each other, in any process


def prepare_launch(program: Dispatcher, given: Sequence[Given], places: Sequence[int], on_device: bool) -> Launch:
    """`places` are the positions of the arguments that are operands."""
    backend = program._backend_for(given, program._backend or find_backend(default_name(on_device)))
    variant, sizes = program._variant(given, {}, backend, program._build)
    function, executable, call = variant.function, variant.executable, variant.call(given, sizes)
    with failures.building(function, variant.formals.assumptions, lambda: backend):
        if backend.on_device:
            launch = _on_stream(executable, call, places)
        elif isinstance(executable, cpu.CpuExecutable) and not any(op.name == "print" for op in function.body.walk()):
            launch = _native(executable, call, places)
        else:
            launch = _in_python(variant, call, places)
    facts = [x.shape if isinstance(x, View) else x.tobytes() for x in call.arguments], places, launch.temporaries
    return replace(launch, identity=cache.key_of(to_text(function), function.location, backend, facts))


def _bytes_of(arrays: Sequence[Shaped]) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in arrays]


def _on_stream(executable: Any, call: Call, places: Sequence[int]) -> Launch:
    replay, first = executable.replay(call), len(call.arguments)
    count = len(replay.results) + len(replay.temporaries)
    slots, buffers = [*map(word_of, call.arguments), *[0] * count], [*places, *range(first, first + count)]
    return Launch(slots, buffers, _bytes_of(replay.temporaries), lambda slots, stream: replay.queue(slots, stream()))


def _native(executable: cpu.CpuExecutable, call: Call, places: Sequence[int]) -> Launch:
    layout, launch = Slots(executable.function), cpu.Launch(executable, call)
    pool, threads = thread_pool.team(with_torch=False)
    fixed = np.frombuffer(launch.fixed, np.uint64).tolist()
    slots = [0, pool, threads, *fixed, *map(word_of, call.arguments), *[0] * len(launch.allocations)]
    buffers = [*(layout.parameters[i] for i in places), *range(layout.first_allocation, len(slots)), Slots.SCRATCH]
    scratch = executable.program.scratch_bytes * threads
    temporaries = [*_bytes_of(launch.allocations[executable.program.results :]), scratch and scratch + ALIGNMENT]
    return Launch(slots, buffers, temporaries, lambda *_: executable.raise_failure(), executable.library[STEP])


def _in_python(variant: Variant, call: Call, places: Sequence[int]) -> Launch:
    """For the interpreter, the simulator and kernels that print. They allocate their own results, which are copied."""

    def run(addresses: list[int], stream: Any) -> None:
        assert variant.executable
        arguments = list(call.arguments)
        for i, address in zip(places, addresses):
            arguments[i] = replace(arguments[i], pointer=address)
        for result, address in zip(variant.executable(replace(call, arguments=arguments)), addresses[len(places) :]):
            ctypes.memmove(address, result.pointer, result.owner.nbytes)

    count = len(places) + len(variant.result_dtypes)
    return Launch([0] * count, list(range(count)), [], run)
