"""Records a launch plan once with placeholder addresses, so that a later call only patches in its own pointers."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tkdsl.backends.cuda.launch import driver, tensor_maps
from tkdsl.backends.cuda.launch.plan import Bound, BoundTensorMap, HostProgram, Launch, Scalar
from tkdsl.backends.interface import Call, Shaped, View, row_major
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import DType, float64
from tkdsl.ir.layouts import VECTOR_BYTES

WORD_BYTES = 8
_ARRAY_BITS = 48  # Each array gets its own range of placeholder addresses, so an address identifies its array.


def _placeholder_address(array: int) -> int:
    return (2 * array + 1) << _ARRAY_BITS - 1


def stand_ins(call: Call) -> Call:
    """The same call, on arrays that keep no memory alive."""
    arguments = [
        View(None, _placeholder_address(i) + x.pointer % VECTOR_BYTES, x.dtype, x.shape, x.strides, x.device)
        if isinstance(x, View)
        else x
        for i, x in enumerate(call.arguments)
    ]
    return Call(arguments, call.sizes, _unused)


def _unused(shape: tuple[int, ...], dtype: DType) -> View:
    raise AssertionError("a recording allocates nothing")


class Step:
    """One launch. Its parameters lie in `storage`, which the driver copies before it returns."""

    def __init__(self, launch: Launch, blocks: int, arguments: Sequence[Bound], recording: Recording) -> None:
        self.launch, self.blocks = launch, blocks
        self.config = driver.dependent_launch(blocks, launch.threads, launch.shared_bytes) if launch.dependent else None
        lengths = [tensor_maps.ENCODED_BYTES if isinstance(x, BoundTensorMap) else WORD_BYTES for x in arguments]
        starts = list(accumulate(lengths, initial=0))
        self.storage = ctypes.create_string_buffer(starts[-1] + WORD_BYTES)
        self.addresses = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(self.storage) + at for at in starts))
        self.bytes = memoryview(self.storage).cast("B")
        self.words = self.bytes.cast("Q")
        self.patches: list[tuple[int, int, int]] = []  # a word, the slot that fills it, and an offset from that
        self.maps: list[tuple[slice, Callable[[int], bytes], int, int]] = []  # likewise, through an encoder
        for start, parameter, argument in zip(starts, launch.parameters, arguments):
            if isinstance(argument, View):
                self.patches.append((start // WORD_BYTES, *recording.locate(argument)))
            elif isinstance(argument, BoundTensorMap):
                place = slice(start, start + tensor_maps.ENCODED_BYTES)
                self.maps.append((place, tensor_maps.encoder(argument), *recording.locate(argument.view)))
            elif isinstance(parameter, Scalar) and parameter.value in recording.floats:
                self.patches.append((start // WORD_BYTES, recording.floats[parameter.value], 0))
            else:
                self.bytes[start : start + argument.itemsize] = argument.tobytes()

    def aim(self, slots: Sequence[int], entries: Mapping[str, ctypes.c_void_p]) -> ctypes.c_void_p:
        """Patches in a call's addresses, and gives the kernel to launch."""
        words = self.words
        for word, slot, offset in self.patches:
            words[word] = slots[slot] + offset
        for place, encode, slot, offset in self.maps:
            self.bytes[place] = encode(slots[slot] + offset)
        return entries[self.launch.entry]


class Memset(NamedTuple):
    """Zeroes `length` counters, which start `offset` bytes into the array in `slot`."""

    slot: int
    offset: int
    length: int

    def aim(self, slots: Sequence[int], entries: Mapping[str, ctypes.c_void_p]) -> ctypes.c_void_p:
        """Gives the address to clear."""
        return ctypes.c_void_p(slots[self.slot] + self.offset)


class _DryRun(HostProgram):
    """An allocation in a loop gets the same memory on every iteration, as much as the largest needs."""

    def __init__(self, function: Function, launches: Mapping[Op, Launch], call: Call) -> None:
        self.started: list[tuple[Launch, int, list[Bound]] | View] = []  # launches, and the counters to clear
        super().__init__(function, launches, call, lambda *launch: self.started.append(launch), self.started.append)
        self.allocations: dict[Op, View] = {}

    def do_alloc(self, op: Op) -> None:
        shape, before = tuple(map(self.measure, op.result.shape)), self.allocations.get(op)
        address = before.pointer if before else _placeholder_address(len(self.call.arguments) + len(self.allocations))
        view = self.values[op.result] = View(None, address, op.result.dtype, shape, row_major(shape))
        if before is None or math.prod(shape) > math.prod(before.shape):
            self.allocations[op] = view


class Recording:
    """Slots are numbered as in `Replay`. `call` holds `stand_ins`."""

    def __init__(self, function: Function, launches: Mapping[Op, Launch], call: Call) -> None:
        run = _DryRun(function, launches, call)
        results = run.results()
        returned = {view.pointer for view in results}
        temporaries = [view for view in run.allocations.values() if view.pointer not in returned]
        self.results: list[Shaped] = [(view.shape, view.dtype) for view in results]
        self.temporaries: list[Shaped] = [(view.shape, view.dtype) for view in temporaries]
        arrays = enumerate((*call.arguments, *results, *temporaries))
        self._bases = {x.pointer >> _ARRAY_BITS: (slot, x.pointer) for slot, x in arrays if isinstance(x, View)}
        floats = {x: slot for slot, x in enumerate(function.parameters) if isinstance(call.arguments[slot], float)}
        worked_on = _used_by_the_host(function, launches)
        # A float that is only passed on is patched in. A new value of one that the host uses needs a new recording.
        self.floats = {value: slot for value, slot in floats.items() if value not in worked_on}
        self.decisive = [slot for value, slot in floats.items() if value in worked_on]
        self.steps = [
            Memset(*self.locate(x), x.shape[0]) if isinstance(x, View) else Step(*x, self) for x in run.started
        ]

    def locate(self, view: View) -> tuple[int, int]:
        """The slot of the array that `view` lies in, and how far into it."""
        slot, base = self._bases[view.pointer >> _ARRAY_BITS]
        return slot, view.pointer - base


def _used_by_the_host(function: Function, launches: Mapping[Op, Launch]) -> set[Value]:
    """The values that the host does more with than pass as float64."""
    scalars = [x for launch in launches.values() for x in launch.parameters if isinstance(x, Scalar)]
    found, pending = {x.value for x in scalars if x.dtype is not float64}, list(function.body.ops)
    for op in pending:
        if op not in launches:
            found.update(op.operands)
            pending += [inner for region in op.regions for inner in region.ops]
    return found
