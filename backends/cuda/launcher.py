"""Runs a launch plan on a GPU, on the device and the stream of the caller's arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkdsl.backends.cuda import driver, tensor_maps
from tkdsl.backends.cuda.libraries import Borrowed, empty_in_cupy, stream_of
from tkdsl.backends.cuda.nvrtc import Binary
from tkdsl.backends.cuda.plan import Bound, BoundTensorMap, HostProgram, Launch
from tkdsl.backends.interface import Call, View
from tkdsl.errors import BackendError
from tkdsl.ir.core import Function, Op
from tkdsl.ir.dtypes import DType


def require_gpu() -> None:
    """Raises a `BackendError` that names what is missing."""
    driver.initialise()


def device_arch(device: int) -> str:
    """From Hopper on, the suffix unlocks the instructions that only this architecture has."""
    major, minor = (driver.attribute(device, part) for part in (driver.Attribute.MAJOR, driver.Attribute.MINOR))
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


class GpuExecutable:
    def __init__(self, function: Function, launches: Mapping[Op, Launch], binary: Binary) -> None:
        self.function = function
        self.launches = launches
        self.binary = binary
        self._loaded: dict[int, dict[str, int]] = {}  # for each context, the handle of each entry point

    def __call__(self, call: Call) -> list[View]:
        try:
            return self._run(call)
        except BackendError as error:
            error.message = f"cannot run `{self.function.name}` on the GPU: {error.message}"
            error.location = error.location or self.function.location
            raise

    def _run(self, call: Call) -> list[View]:
        views = [item for item in call.arguments if isinstance(item, View)]
        device = views[0].device if views else driver.current_device()
        assert device is not None
        allocator = call.allocate if views else functools.partial(empty_in_cupy, device)
        with driver.context_on(device) as context:
            if context not in self._loaded:
                self._loaded[context] = self._load(device)
            entries, queue = self._loaded[context], _Queue(views)

            def allocate(shape: tuple[int, ...], dtype: DType) -> View:
                view = allocator(shape, dtype)
                queue.join(stream_of(view))
                return view

            def start(launch: Launch, blocks: int, arguments: list[Bound]) -> None:
                values = [_pack(argument) for argument in arguments]
                driver.launch(entries[launch.entry], blocks, launch.threads, launch.shared_bytes, queue.stream, values)

            try:
                return HostProgram(self.function, self.launches, replace(call, allocate=allocate), start).results()
            finally:
                queue.finish()

    def _load(self, device: int) -> dict[str, int]:
        available = driver.attribute(device, driver.Attribute.MOST_SHARED_BYTES)
        needs = {launch.entry: launch.shared_bytes for launch in self.launches.values()}
        if (needed := max(needs.values(), default=0)) > available:
            message = f"it needs {needed:,} bytes of shared memory, and GPU {device} has {available:,}"
            raise BackendError(message, hint="give a `schedule=` with smaller tiles or a smaller depth")
        module = driver.load_module(self.binary.cubin) if needs else 0
        return {entry: driver.find_function(module, entry, shared_bytes) for entry, shared_bytes in needs.items()}


class _Queue:
    """The stream of one call: that of its first array. To the other arrays' streams, the call seems to run there."""

    def __init__(self, views: Sequence[View]) -> None:
        # DLPack tells nothing of the streams that will use, or free, its arrays next.
        self.must_finish = any(isinstance(view, Borrowed) for view in views)
        streams = [stream_of(view) for view in views]
        self.stream = next(filter(None, streams), driver.LEGACY_STREAM)
        self.others: list[int] = []
        for stream in streams:
            self.join(stream)

    def join(self, stream: int | None) -> None:
        if stream and stream != self.stream and stream not in self.others:
            self.others.append(stream)
            driver.order_streams(stream, self.stream)

    def finish(self) -> None:
        for stream in self.others:
            driver.order_streams(self.stream, stream)
        if self.must_finish:
            driver.synchronise(self.stream)


def _pack(argument: Bound) -> bytes:
    if isinstance(argument, View):
        return argument.pointer.to_bytes(8, "little")
    return tensor_maps.encode(argument) if isinstance(argument, BoundTensorMap) else argument.tobytes()
