"""What launching needs from the libraries that own GPU arrays: their streams, and memory from CuPy's pool."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from tkdsl.backends.cuda.driver import LEGACY_STREAM
from tkdsl.backends.cuda.nvrtc import INSTALL
from tkdsl.backends.interface import View
from tkdsl.errors import BackendError
from tkdsl.ir.dtypes import DType


@dataclass(slots=True)
class Borrowed(View):
    """An array lent through DLPack, for as long as `capsule` lives. On a GPU it is ready on the legacy stream."""

    capsule: Any = None


def is_torch(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("cupy"), "ndarray", ()))


def stream_of(view: View) -> int | None:
    """The stream on which the array's owner orders its work, or None if it does not say."""
    if isinstance(view, Borrowed):
        return LEGACY_STREAM
    if is_torch(view.owner):
        stream = sys.modules["torch"].cuda.current_stream(view.device).cuda_stream
    elif is_cupy(view.owner):
        stream = sys.modules["cupy"].cuda.get_current_stream(view.device).ptr
    else:
        stream = getattr(view.owner, "__cuda_array_interface__", {}).get("stream")
    return None if stream is None else int(stream) or LEGACY_STREAM


def empty_in_cupy(device: int, shape: tuple[int, ...], dtype: DType) -> View:
    try:
        import cupy
    except ImportError:
        raise BackendError("CuPy is needed to allocate arrays on the GPU", hint=INSTALL) from None
    with cupy.cuda.Device(device):
        array = cupy.empty(shape, dtype.dtype)
    return View(array, array.data.ptr, dtype, shape, tuple(step // dtype.itemsize for step in array.strides), device)
