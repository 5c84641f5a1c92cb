"""What launching needs from the libraries that own GPU arrays: their streams, and memory from CuPy's pool."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tkdsl.backends.cuda.launch.driver import LEGACY_STREAM
from tkdsl.backends.cuda.toolchain.nvrtc import INSTALL
from tkdsl.backends.interface import View, row_major
from tkdsl.errors import BackendError
from tkdsl.ir.dtypes import DType, uint8


@dataclass(slots=True)
class Borrowed(View):
    """An array lent through DLPack, for as long as `capsule` lives. On a GPU it is ready on the legacy stream."""

    capsule: Any = None


def is_torch(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("cupy"), "ndarray", ()))


Stream = Callable[[], int]  # returns a library's current stream


def streams_of(views: list[View], device: int, allocates: bool) -> list[Stream]:
    """One for each library among `views` that names one, or else the legacy stream; then that of the allocations."""
    found: dict[Any, Stream] = {}
    for view in views:
        if isinstance(view, Borrowed):
            found[LEGACY_STREAM] = _fixed(LEGACY_STREAM)
        elif is_torch(view.owner):
            found["torch"] = torch_stream(device)
        elif is_cupy(view.owner):
            found["cupy"] = _cupy_stream(device)
        elif (named := getattr(view.owner, "__cuda_array_interface__", {}).get("stream")) is not None:
            found[named] = _fixed(int(named) or LEGACY_STREAM)
    found = found or {LEGACY_STREAM: _fixed(LEGACY_STREAM)}
    if allocates and not (views and is_torch(views[0].owner)):
        found["cupy"] = _cupy_stream(device)
    return list(found.values())


def _fixed(stream: int) -> Stream:
    return lambda: stream


def torch_stream(device: int) -> Stream:
    """Asking for a `torch.cuda.Stream` would take as long as all the rest of a call."""
    current = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return lambda: current(device) or LEGACY_STREAM


def _cupy_stream(device: int) -> Stream:
    current = _cupy().cuda.get_current_stream
    return lambda: current(device).ptr or LEGACY_STREAM


def _cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise BackendError("CuPy is needed to allocate arrays on the GPU", hint=INSTALL) from None
    return cupy


def cupy_allocator(device: int, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], tuple[Any, int]]:
    """CuPy has no fp8, so it holds those as their bytes."""
    cupy, storage = _cupy(), (uint8 if dtype.is_float8 else dtype).dtype

    def allocate(like: Any) -> tuple[Any, int]:
        with cupy.cuda.Device(device):
            array = cupy.empty(shape, storage)
        return array, array.data.ptr

    return allocate


def copy_to_cupy(array: Any) -> Any:
    """A NumPy array, with its axes in the same order in memory. `cupy.asarray` keeps only C and Fortran order."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return _cupy().asarray(array.transpose(order)).transpose([order.index(axis) for axis in range(array.ndim)])


def empty_in_cupy(device: int, shape: tuple[int, ...], dtype: DType) -> View:
    array, address = cupy_allocator(device, shape, dtype)(None)
    return View(array, address, dtype, shape, row_major(shape), device)
