"""The few calls into the CUDA driver that launching needs. Nothing is loaded or initialised until one is made.

They go through ctypes, not cuda-bindings, which hands the driver tensor maps that lack the alignment it demands.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from tkdsl.errors import BackendError

LIBRARY = "libcuda.so.1"
LEGACY_STREAM = 1  # also known as 0

_WITHOUT_GPU = 'to run without one, pass host arrays, and use `.on("sim")` for the compiled GPU code'
_NEWER_DRIVER = 'CUDA 13 needs driver 580 or later; with 525 or later, install tkdsl with ".[cuda12]" instead'
_EARLIER_FAULT = "an earlier kernel may be the cause; find it with CUDA_LAUNCH_BLOCKING=1, and restart the process"
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": f"check `nvidia-smi` and CUDA_VISIBLE_DEVICES; {_WITHOUT_GPU}",
    "CUDA_ERROR_NOT_INITIALIZED": 'CUDA cannot be used after a fork: start processes with the "spawn" method',
    "CUDA_ERROR_INVALID_DEVICE": "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_OUT_OF_MEMORY": "free some GPU memory",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "leave out `arch=`, so that the kernel is compiled for this GPU",
    "CUDA_ERROR_INVALID_IMAGE": _NEWER_DRIVER,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "leave out `arch=`, or update the driver to the CUDA version of NVRTC",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _EARLIER_FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _EARLIER_FAULT,
}

_P = c_void_p  # any pointer or handle
_PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, _P],
    "cuDriverGetVersion": [_P],
    "cuDeviceGet": [_P, c_int],
    "cuDeviceGetAttribute": [_P, c_int, c_int],
    "cuDeviceGetName": [_P, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_P, c_int],
    "cuCtxGetCurrent": [_P],
    "cuCtxGetDevice": [_P],
    "cuCtxPushCurrent_v2": [_P],
    "cuCtxPopCurrent_v2": [_P],
    "cuPointerGetAttribute": [_P, c_int, c_uint64],
    "cuModuleLoadData": [_P, _P],
    "cuModuleGetFunction": [_P, _P, c_char_p],
    "cuFuncSetAttribute": [_P, c_int, c_int],
    "cuOccupancyMaxActiveClusters": [_P, _P, _P],
    "cuThreadExchangeStreamCaptureMode": [_P],
    "cuLaunchKernel": [_P, *[c_uint] * 7, _P, _P, _P],
    "cuLaunchKernelEx": [_P, _P, _P, _P],
    "cuMemsetD32Async": [c_uint64, c_uint, c_size_t, _P],
    "cuEventCreate": [_P, c_uint],
    "cuEventRecord": [_P, _P],
    "cuEventDestroy_v2": [_P],
    "cuStreamWaitEvent": [_P, _P, c_uint],
    "cuStreamSynchronize": [_P],
    "cuStreamIsCapturing": [_P, _P],
    "cuGraphCreate": [_P, c_uint],
    "cuGraphAddKernelNode_v2": [_P, _P, _P, c_size_t, _P],
    "cuGraphAddMemsetNode": [_P, _P, _P, c_size_t, _P, _P],
    "cuGraphInstantiateWithFlags": [_P, _P, c_uint64],
    "cuGraphExecKernelNodeSetParams_v2": [_P, _P, _P],
    "cuGraphLaunch": [_P, _P],
    "cuGraphExecDestroy": [_P],
    "cuGraphDestroy": [_P],
    "cuTensorMapEncodeTiled": [_P, c_int, c_uint, *[_P] * 5, *[c_int] * 4],
}
_POINTER_DEVICE_ORDINAL = 9
_FUNCTION_MOST_DYNAMIC_SHARED_BYTES = 8
_EVENT_WITHOUT_TIMING = 2
RELAXED_CAPTURE = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_FIRST_TO_CAPTURE_DEPENDENT_LAUNCHES = 12030  # CUDA graphs have had programmatic edges since this version


class Attribute(IntEnum):
    MULTIPROCESSORS = 16
    MEMORY_KILOHERTZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    MAJOR = 75
    MINOR = 76
    MOST_SHARED_BYTES = 97


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


_DEPENDENT = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        message = f"there is no GPU to run on: NVIDIA's driver ({LIBRARY}) is not installed"
        raise BackendError(message, hint=f"install the driver; {_WITHOUT_GPU}") from None
    for name, parameters in _PROTOTYPES.items():
        if not hasattr(library, name):
            raise BackendError(f"NVIDIA's driver is too old: it lacks {name}", hint=_NEWER_DRIVER)
        getattr(library, name).argtypes = parameters
    if status := library.cuInit(0):
        name = _error_name(library, status)
        hint = _HINTS.get(name, _HINTS["CUDA_ERROR_NO_DEVICE"])
        raise BackendError(f"there is no GPU to run on: the driver reports {name}", hint=hint)
    return library


def _error_name(library: ctypes.CDLL, status: int) -> str:
    name = c_char_p()
    library.cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"


def failure(function: str, status: int) -> BackendError:
    name = _error_name(_library(), status)
    return BackendError(f"{function} failed with {name}", hint=_HINTS.get(name))


def call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise failure(function, status)


@cache
def unchecked(function: str) -> Any:
    """For the calls of every launch: it converts nothing, so pass C ints and ctypes objects, and test its status."""
    return _library()[function]


def query(function: str, kind: Any, *arguments: Any) -> int:
    """For a call that answers through its first parameter."""
    answer = kind()
    call(function, byref(answer), *arguments)
    return answer.value or 0


def require_gpu() -> None:
    """Initialises the driver, or raises a `BackendError` that names what is missing."""
    _library()


@cache
def version() -> int:
    """Such as 13010 for 13.1."""
    return query("cuDriverGetVersion", c_int)


@cache
def attribute(device: int, which: Attribute) -> int:
    return query("cuDeviceGetAttribute", c_int, which, query("cuDeviceGet", c_int, device))


@cache
def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), query("cuDeviceGet", c_int, device))
    return name.value.decode()


def device_of(pointer: int) -> int:
    device = c_int()
    if status := unchecked("cuPointerGetAttribute")(byref(device), _POINTER_DEVICE_ORDINAL, c_void_p(pointer)):
        raise failure("cuPointerGetAttribute", status)
    return device.value


def current_context() -> int | None:
    context = c_void_p()
    if status := unchecked("cuCtxGetCurrent")(byref(context)):
        raise failure("cuCtxGetCurrent", status)
    return context.value


def current_device() -> int:
    return query("cuCtxGetDevice", c_int) if current_context() else 0


@cache
def primary_context(device: int) -> int:
    """The one that CuPy and torch use."""
    return query("cuDevicePrimaryCtxRetain", c_void_p, query("cuDeviceGet", c_int, device))


def push_context(context: int) -> None:
    if status := unchecked("cuCtxPushCurrent_v2")(c_void_p(context)):
        raise failure("cuCtxPushCurrent_v2", status)


def pop_context() -> None:
    if status := unchecked("cuCtxPopCurrent_v2")(byref(c_void_p())):
        raise failure("cuCtxPopCurrent_v2", status)


@contextmanager
def on_device(device: int) -> Iterator[int]:
    """Yields the thread's current context if that is on the device, and otherwise makes the primary one current."""
    if (context := current_context()) and current_device() == device:
        yield context
        return
    push_context(context := primary_context(device))
    try:
        yield context
    finally:
        pop_context()


def is_capturing(stream: int) -> bool:
    status = c_int()
    call("cuStreamIsCapturing", stream, byref(status))
    return bool(status.value)


@contextmanager
def outside_capture() -> Iterator[None]:
    """For calls that a CUDA graph need not repeat. In torch's capture mode, one that allocates spoils the graph."""
    mode = c_int(RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def load_module(image: bytes) -> int:
    """A cubin or PTX, into the current context for good: a captured CUDA graph may launch it at any later time."""
    return query("cuModuleLoadData", c_void_p, image)


def find_function(module: int, entry: str, shared_bytes: int) -> int:
    function = query("cuModuleGetFunction", c_void_p, module, entry.encode())
    call("cuFuncSetAttribute", function, _FUNCTION_MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def most_active_clusters(function: int, size: int, shared_bytes: int) -> int:
    """For a kernel that declares clusters of `size` blocks."""
    config = LaunchConfig((size, 1, 1), (128, 1, 1), shared_bytes)
    return query("cuOccupancyMaxActiveClusters", c_int, function, byref(config))


def dependent_launch(blocks: int, threads: int, shared_bytes: int) -> LaunchConfig | None:
    """For `cuLaunchKernelEx`, once it has a stream. With an older driver, an ordinary launch must do."""
    if version() < _FIRST_TO_CAPTURE_DEPENDENT_LAUNCHES:
        return None
    return LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared_bytes, None, ctypes.addressof(_DEPENDENT), 1)


def order_streams(first: int, then: int) -> None:
    """Work queued on `then` from now on waits for all that is already on `first`."""
    event = query("cuEventCreate", c_void_p, _EVENT_WITHOUT_TIMING)
    try:
        call("cuEventRecord", event, first)
        call("cuStreamWaitEvent", then, event, 0)
    finally:
        call("cuEventDestroy_v2", event)


def synchronise(stream: int) -> None:
    call("cuStreamSynchronize", stream)
