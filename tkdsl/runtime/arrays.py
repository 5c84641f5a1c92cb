"""Describes the arrays of other libraries without copying them, and allocates results in the same library."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tkdsl.backends.cuda import driver
from tkdsl.backends.cuda.libraries import empty_in_cupy, is_cupy, is_torch
from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError, BackendError
from tkdsl.ir.dtypes import DType
from tkdsl.runtime import dlpack
from tkdsl.runtime.describing import aligned, in_elements, row_major, supported_dtype


def view_of(item: Any, name: str) -> View | None:
    """None if `item` is no array."""
    if isinstance(item, np.ndarray):
        view = _from_numpy(item, name)
    elif is_torch(item):
        view = _from_torch(item, name)
    elif is_cupy(item):
        view = _from_cupy(item, name)
    elif isinstance(item, type | np.generic):  # these have an array's attributes too
        return None
    elif (interface := getattr(item, "__cuda_array_interface__", None)) and not _needs_dlpack(item, interface):
        view = _from_cuda_interface(item, interface, name)
    elif hasattr(item, "__dlpack__"):
        view = dlpack.borrow(item, name)
    elif hasattr(item, "__array_interface__"):
        view = _from_numpy(np.asarray(item), name)
    else:
        return None
    return aligned(view, name)


def _from_numpy(array: Any, name: str) -> View:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"`{name}` is a masked array, and a kernel would not see its mask", hint="pass `.filled()`")
    dtype = supported_dtype(array.dtype, name)
    strides = in_elements(array.strides, array.shape, dtype, name)
    return View(array, array.ctypes.data, dtype, array.shape, strides, None, array.flags.writeable)


def _from_torch(tensor: Any, name: str) -> View:
    """Through torch's own methods, since both of its protocols refuse tensors that track gradients."""
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"`{name}` is on the device {tensor.device}", hint="move it to the host or an NVIDIA GPU")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise ArgumentError(f"`{name}` is a sparse or nested tensor", hint="pass a dense one")
    if tensor.is_neg():
        raise ArgumentError(
            f"`{name}` is a negated view, whose memory has the other sign", hint="pass `.resolve_neg()`"
        )
    dtype, device = supported_dtype(tensor.dtype, name), tensor.get_device() if tensor.is_cuda else None
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:
        pointer = 0
    if not pointer and tensor.numel():
        hint = "call the kernel outside `torch.compile`, `torch.vmap` and fake-tensor modes"
        raise ArgumentError(f"`{name}` is a tensor with no memory of its own", hint=hint)
    return View(tensor, pointer, dtype, tuple(tensor.shape), tensor.stride(), device)


def _from_cupy(array: Any, name: str) -> View:
    dtype = supported_dtype(array.dtype, name)
    strides = in_elements(array.strides, array.shape, dtype, name)
    return View(array, array.data.ptr, dtype, array.shape, strides, array.data.device_id)


def _needs_dlpack(item: Any, interface: Mapping[str, Any]) -> bool:
    """The array interface has no name for bfloat16, which it calls two raw bytes."""
    return interface["typestr"][1] == "V" and hasattr(item, "__dlpack__")


def _from_cuda_interface(item: Any, interface: Mapping[str, Any], name: str) -> View:
    if interface.get("mask") is not None:
        raise ArgumentError(f"`{name}` is a masked array, and a kernel would not see its mask", hint="pass its data")
    dtype, shape = supported_dtype(np.dtype(interface["typestr"]), name), tuple(map(int, interface["shape"]))
    steps, (pointer, read_only) = interface.get("strides"), interface["data"]
    strides = row_major(shape) if steps is None else in_elements([int(step) for step in steps], shape, dtype, name)
    driver.initialise()
    try:
        device = driver.current_device() if 0 in shape else driver.device_of(int(pointer))
    except BackendError as error:
        hint = error.hint or "its `__cuda_array_interface__` must give the address of live GPU memory"
        raise ArgumentError(f"`{name}` is on no GPU that the driver knows: {error.message}", hint=hint) from None
    return View(item, int(pointer or 0), dtype, shape, strides, device, not read_only)


def allocate_like(model: View | None, shape: tuple[int, ...], dtype: DType) -> View:
    """Libraries other than torch get memory from NumPy or CuPy, which `as_result` then lends them."""
    if model and is_torch(model.owner):
        tensor = model.owner.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        return View(tensor, tensor.data_ptr(), dtype, shape, tensor.stride(), model.device)
    if model and model.device is not None:
        return empty_in_cupy(model.device, shape, dtype)
    array = np.empty(shape, dtype.dtype)
    return View(array, array.ctypes.data, dtype, shape, row_major(shape))


def as_result(view: View, model: View | None) -> Any:
    """The finished array, in the library of `model` if that follows the array API standard."""
    if model is None or type(view.owner) is type(model.owner) or isinstance(model.owner, np.ndarray):
        return view.owner
    if hasattr(model.owner, "__array_namespace__") and not is_cupy(model.owner):
        return model.owner.__array_namespace__().from_dlpack(view.owner)
    return view.owner


def mark_written(view: View) -> None:
    """Tell autograd of a store, so that a backward pass which saved the old values fails instead of being wrong."""
    if is_torch(view.owner):
        sys.modules["torch"].autograd.graph.increment_version(view.owner)
