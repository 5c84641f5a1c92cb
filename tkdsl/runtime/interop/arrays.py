"""Describes the arrays of other libraries without copying them, and allocates results in the same library."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tkdsl.backends.cuda.launch import driver
from tkdsl.backends.cuda.launch.array_libraries import cupy_allocator, is_cupy, is_torch
from tkdsl.backends.interface import View, row_major
from tkdsl.errors import ArgumentError, BackendError
from tkdsl.ir.dtypes import DType, Kind
from tkdsl.runtime.call_key import array_address
from tkdsl.runtime.interop import dlpack, torch_tensors
from tkdsl.runtime.interop.elements import aligned, in_elements, supported_dtype
from tkdsl.runtime.interop.jax_arrays import is_tracer

_UNMASK = "pass its data and its mask as two arrays, and choose with `tk.where`"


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
    elif is_tracer(item):
        hint = "make it a run-time parameter, before the `*`; or mark it static in JAX"
        raise ArgumentError(f"`{name}` has to have a value, but JAX is tracing it", hint=hint)
    elif interface := getattr(item, "__cuda_array_interface__", None):
        view = _from_cuda_interface(item, interface, name)
    elif hasattr(item, "__dlpack__"):
        view = dlpack.borrow(item, name)
    elif hasattr(item, "__array_interface__"):
        view = _from_numpy(np.asarray(item), name)
    else:
        return None
    return view if view.device is None else aligned(view, name)  # the host reads any address, as in a mapped file


def _from_numpy(array: Any, name: str) -> View:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"`{name}` is a masked array, and a kernel would not see its mask", hint=_UNMASK)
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
            f"`{name}` is a negated view, whose memory has the other sign",
            hint="pass `.resolve_neg()`, which is a copy",
        )
    if tensor.is_conj():
        message = f"`{name}` is a conjugated view, whose memory has the other imaginary parts"
        raise ArgumentError(message, hint="pass `.resolve_conj()`, which is a copy, or call `tk.conj` in the kernel")
    dtype, device = supported_dtype(tensor.dtype, name), tensor.get_device() if tensor.is_cuda else None
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:
        pointer = 0
    if not pointer and tensor.numel():
        hint = "pass a dense tensor whose storage has not been freed"
        raise ArgumentError(f"`{name}` is a tensor with no memory of its own", hint=hint)
    return View(tensor, pointer, dtype, tuple(tensor.shape), tensor.stride(), device)


def _from_cupy(array: Any, name: str) -> View:
    dtype = supported_dtype(array.dtype, name)
    strides = in_elements(array.strides, array.shape, dtype, name)
    return View(array, array.data.ptr, dtype, array.shape, strides, array.data.device_id)


def _from_cuda_interface(item: Any, interface: Mapping[str, Any], name: str) -> View:
    if interface.get("mask") is not None:
        raise ArgumentError(f"`{name}` is a masked array, and a kernel would not see its mask", hint=_UNMASK)
    if dlpack.is_preferred(item, interface):
        borrowed = dlpack.borrow(item, name)
        borrowed.writable &= not interface["data"][1]
        return borrowed
    typestr, shape = interface["typestr"], tuple(map(int, interface["shape"]))
    dtype = supported_dtype(typestr if typestr[1:] == "f1" else np.dtype(typestr), name)
    steps, (pointer, read_only) = interface.get("strides"), interface["data"]
    strides = row_major(shape) if steps is None else in_elements([int(step) for step in steps], shape, dtype, name)
    driver.require_gpu()
    try:
        device = driver.current_device() if 0 in shape else driver.device_of(int(pointer))
    except BackendError as error:
        hint = error.hint or "its `__cuda_array_interface__` must give the address of live GPU memory"
        raise ArgumentError(f"`{name}` is on no GPU that the driver knows: {error.message}", hint=hint) from None
    return View(item, int(pointer or 0), dtype, shape, strides, device, not read_only)


def allocator(model: View | None, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], tuple[Any, int]]:
    """Gives a function from an array like `model` to a new one and its address. It does not keep `model` alive.

    Libraries other than torch get memory from NumPy or CuPy, which `as_result` then lends them.
    """
    if model and is_torch(model.owner):
        options = {} if dtype is model.dtype else {"dtype": getattr(sys.modules["torch"], dtype.name)}
        sizes = shape or [()]  # torch parses them faster one by one
        nbytes = math.prod(shape) * dtype.itemsize
        is_large = model.device is None and nbytes >= torch_tensors.HUGE_PAGES_FROM

        def in_torch(like: Any) -> tuple[Any, int]:
            tensor = like.new_empty(*sizes, **options)
            if is_large:
                torch_tensors.ask_for_huge_pages(tensor.data_ptr(), nbytes)
            return tensor, tensor.data_ptr()

        return in_torch
    if model and model.device is not None:
        return cupy_allocator(model.device, shape, dtype)
    twin = dtype.dtype
    return lambda like: (array := np.empty(shape, twin), array_address(array))


def allocate_like(model: View | None, shape: tuple[int, ...], dtype: DType) -> View:
    array, address = allocator(model, shape, dtype)(model and model.owner)
    return View(array, address, dtype, shape, row_major(shape), model.device if model else None)


def as_result(view: View, dtype: DType, model: View | None) -> Any:
    """The finished array, in the library of `model` if that follows the array API standard."""
    if dtype is not view.dtype:  # back ends make complex arrays as 64-bit words
        spec = getattr(sys.modules["torch"], dtype.name) if is_torch(view.owner) else dtype.dtype
        view = replace(view, owner=view.owner.view(spec), dtype=dtype)
    if model is None or type(view.owner) is type(model.owner) or isinstance(model.owner, np.ndarray):
        return view.owner
    if hasattr(model.owner, "__array_namespace__") and not is_cupy(model.owner):
        result = model.owner.__array_namespace__().from_dlpack(dlpack.lend(view.owner, view.dtype))
        if dtype.kind is Kind.INTEGER and getattr(result.dtype, "itemsize", dtype.itemsize) < dtype.itemsize:
            _refuse_wrapped(view.owner, result.dtype)
        return result
    return view.owner


def _refuse_wrapped(integers: Any, narrow: Any) -> None:
    """JAX narrows 64-bit integers without a word, unless they are enabled."""
    if (integers.astype(narrow) != integers).any():
        message = f"a result holds integers that do not fit in {narrow}, and JAX's 64-bit dtypes are not enabled"
        raise ArgumentError(message, hint="set `jax_enable_x64`")
