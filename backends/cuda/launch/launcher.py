"""Runs a launch plan on a GPU, on the device and the stream of the caller's arrays."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_void_p
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.backends.cuda.launch import driver, replay
from tkdsl.backends.cuda.launch.array_libraries import Borrowed, empty_in_cupy, streams_of
from tkdsl.backends.cuda.launch.batches import BatchedHost, Step
from tkdsl.backends.cuda.launch.replay import Memset, Recording, stand_ins
from tkdsl.backends.interface import Batch, Call, Replay, View, word_of
from tkdsl.errors import BackendError

if TYPE_CHECKING:
    from tkdsl.backends.cuda.module import Module


def device_arch(device: int) -> str:
    """From Hopper on, the suffix unlocks the instructions that only this architecture has."""
    major, minor = (driver.attribute(device, part) for part in (driver.Attribute.MAJOR, driver.Attribute.MINOR))
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def start(step: replay.Step | Memset, target: c_void_p, stream: c_void_p) -> None:
    """`target` is what the step's `aim` gave."""
    if isinstance(step, Memset):
        driver.call("cuMemsetD32Async", target.value, 0, step.length, stream)
    elif config := step.config:
        config.stream = stream
        if status := driver.unchecked("cuLaunchKernelEx")(byref(config), target, step.addresses, None):
            raise driver.failure("cuLaunchKernelEx", status)
    else:
        shape = step.blocks, 1, 1, step.launch.threads, 1, 1, step.launch.shared_bytes
        if status := driver.unchecked("cuLaunchKernel")(target, *shape, stream, step.addresses, None):
            raise driver.failure("cuLaunchKernel", status)


class GpuExecutable:
    def __init__(self, module: Module) -> None:
        self.module, self.function, self.binary = module, module.function, module.binary
        self._loaded: dict[int, dict[str, c_void_p]] = {}  # for each context, the handle of each entry point

    def __call__(self, call: Call) -> list[View]:
        if not any(isinstance(item, View) for item in call.arguments):
            call = replace(call, allocate=functools.partial(empty_in_cupy, driver.current_device()))
        return self.replay(call).once(call)

    def replay(self, call: Call) -> Replay:
        player = _Player(self, call)
        return Replay(player.recording.results, player.run, player.recording.temporaries, player.queue)

    def batch(self, calls: Sequence[Call]) -> Batch:
        host = BatchedHost(self.function, self.module.launches, calls)
        views = [item for call in calls for item in call.arguments if isinstance(item, View)]
        player = _BatchPlayer(self, views, any(op.name == "alloc" for op in self.function.body.walk()))
        return lambda slots, reserve: player.run(host.steps(slots, reserve))

    def entries(self, context: int, device: int) -> dict[str, c_void_p]:
        """`context` is current."""
        if context not in self._loaded:
            available = driver.attribute(device, driver.Attribute.MOST_SHARED_BYTES)
            needs = {launch.entry: launch.shared_bytes for launch in self.module.kernels}
            if (needed := max(needs.values(), default=0)) > available:
                message = f"it needs {needed:,} bytes of shared memory, and GPU {device} has {available:,}"
                raise BackendError(message, hint="give a `schedule=` with smaller tiles or a smaller depth")
            with driver.outside_capture():
                module = driver.load_module(self._image(device)) if needs else 0
                handles = {name: c_void_p(driver.find_function(module, name, n)) for name, n in needs.items()}
            self._loaded[context] = handles
        return self._loaded[context]

    def _image(self, device: int) -> bytes:
        """A cubin runs only on its own generation. For a later one the driver compiles the PTX, if that is portable."""
        arch = self.module.arch
        is_later = driver.attribute(device, driver.Attribute.MAJOR) > int(arch.strip("sm_a")) // 10
        return self.binary.ptx.encode() if is_later and not arch.endswith("a") else self.binary.cubin


class _OnStream(ABC):
    """Launches on the device and the streams of some arrays."""

    def __init__(self, executable: GpuExecutable, views: list[View], allocates: bool) -> None:
        device = views[0].device if views else driver.current_device()
        assert device is not None
        self.executable, self.device = executable, device
        self.lock = threading.Lock()  # the driver reads the packed parameters with the GIL released
        self.start = driver.unchecked("cuLaunchKernel")
        self.entries: dict[int | None, dict[str, c_void_p]] = {}  # by context, for those on this device
        self.stream, *self.other_streams = streams_of(views, device, allocates)
        # DLPack tells nothing of the streams that will use, or free, its arrays next.
        self.must_finish = any(isinstance(view, Borrowed) for view in views)

    @abstractmethod
    def _launch_all(self, entries: dict[str, c_void_p], stream: c_void_p, work: Any, /) -> None: ...

    def run(self, work: Any) -> None:
        """Runs in the thread's current context if that is on the device, and otherwise in the primary context."""
        try:
            context = driver.current_context()
            if context in self.entries or (context and driver.current_device() == self.device):
                self._run_in(context, work)
                return
            driver.push_context(context := driver.primary_context(self.device))
            try:
                self._run_in(context, work)
            finally:
                driver.pop_context()
        except BackendError as error:
            error.message = f"cannot run `{self.executable.function.name}` on the GPU: {error.message}"
            error.location = error.location or self.executable.function.location
            raise

    def _run_in(self, context: Any, work: Any) -> None:
        """Launches on the first array's stream, and orders the other arrays' streams with it by events."""
        if (entries := self.entries.get(context)) is None:
            entries = self.entries[context] = self.executable.entries(context, self.device)
        stream = self.stream()
        others = {s: None for ask in self.other_streams if (s := ask()) != stream} if self.other_streams else ()
        for other in others:
            driver.order_streams(other, stream)
        try:
            with self.lock:
                self._launch_all(entries, c_void_p(stream), work)
        finally:
            for other in others:
                driver.order_streams(stream, other)
            if self.must_finish:
                driver.synchronise(stream)


class _BatchPlayer(_OnStream):
    def _launch_all(self, entries: dict[str, c_void_p], stream: c_void_p, steps: list[View | Step]) -> None:
        for step in steps:
            if isinstance(step, View):
                driver.call("cuMemsetD32Async", step.pointer, 0, step.shape[0], stream)
                continue
            launch, parameters = step.launch, (c_char_p * 1)(step.table)
            shape = step.blocks, 1, 1, launch.threads, 1, 1
            if status := self.start(entries[launch.entry], *shape, launch.shared_bytes, stream, parameters, None):
                raise driver.failure("cuLaunchKernel", status)


class _Player(_OnStream):
    """Makes calls with the sizes, strides, device and libraries of one call."""

    def __init__(self, executable: GpuExecutable, call: Call) -> None:
        self.executable, self.call = executable, stand_ins(call)
        self._record()
        views = [item for item in call.arguments if isinstance(item, View)]
        super().__init__(executable, views, bool(self.recording.results or self.recording.temporaries))

    def _record(self) -> None:
        module = self.executable.module.at(self.call.sizes)
        self.recording = Recording(module.function, module.launches, self.call)
        self.assumed = [(slot, word_of(self.call.arguments[slot])) for slot in self.recording.decisive]

    def queue(self, slots: list[int], stream: int) -> None:
        """On `stream`, in the current context, and ordered with no other stream."""
        entries = self.executable.entries(driver.current_context() or 0, self.device)
        with self.lock:
            self._launch_all(entries, c_void_p(stream), slots)

    def _launch_all(self, entries: dict[str, c_void_p], stream: c_void_p, slots: list[int]) -> None:
        for slot, word in self.assumed:
            if slots[slot] != word:
                self._record_with(slots)
                break
        for step in self.recording.steps:
            start(step, step.aim(slots, entries), stream)

    def _record_with(self, slots: list[int]) -> None:
        """For other values of the floats that the host computes with. None of them decides an allocation."""
        for slot in self.recording.decisive:
            self.call.arguments[slot] = np.uint64(slots[slot]).view(np.float64)
        self._record()
