"""Reads and writes DLPack capsules. NumPy would refuse GPU memory, bfloat16 and fp8."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from tkdsl.backends.cuda.launch.array_libraries import Borrowed
from tkdsl.backends.cuda.launch.driver import LEGACY_STREAM
from tkdsl.backends.interface import row_major
from tkdsl.errors import ArgumentError
from tkdsl.ir.dtypes import DType
from tkdsl.runtime.interop.elements import supported_dtype

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned memory; plain and managed memory
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_ONE_BYTE = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_BEYOND_NUMPY = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("rank", c_int32),
        ("family", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def is_preferred(item: Any, interface: Mapping[str, Any]) -> bool:
    """Whether to read `item` through DLPack rather than through `interface`, its `__cuda_array_interface__`.

    That has no names for bfloat16 and fp8. Before version 3 it has no stream either, and JAX, whose version is 2, may
    not yet have written the array.
    """
    typestr = interface["typestr"]
    return (interface.get("version", 0) < 3 or typestr[1] == "V" or typestr[1:] == "f1") and hasattr(item, "__dlpack__")


def lend(array: Any, dtype: DType) -> Any:
    """What to give another library's `from_dlpack`, for an array of NumPy or CuPy whose elements are of `dtype`."""
    family = _BEYOND_NUMPY.get(dtype.name)
    return array if family is None else _Relabelled(array.view(f"u{dtype.itemsize}"), family)


class _Relabelled:
    """Exports unsigned integers as another family of the same width."""

    def __init__(self, bits: Any, family: int) -> None:
        self.bits, self.family = bits, family

    def __dlpack_device__(self) -> Any:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.bits.__dlpack__(**options)
        _contents(capsule, "the result")[0].family = self.family
        return capsule


def borrow(item: Any, name: str) -> Borrowed:
    """Import an array through DLPack. The capsule is never marked as consumed, so its own destructor releases it."""
    try:
        device_type, device = item.__dlpack_device__()
    except BufferError as fault:
        hint = "pass an array that lies on one device; in JAX, call the kernel inside `jax.shard_map`"
        raise ArgumentError(f"`{name}` cannot be shared through DLPack: {fault}", hint=hint) from fault
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        hint = "move it to the host or to an NVIDIA GPU"
        raise ArgumentError(f"`{name}` is on an unsupported device (DLPack device type {device_type})", hint=hint)
    on_gpu = device_type in _CUDA_DEVICES
    capsule = _export(item, name, LEGACY_STREAM if on_gpu else None)
    tensor, flags = _contents(capsule, name)
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else row_major(shape)
    pointer = (tensor.data or 0) + tensor.byte_offset
    writable = not flags & (_READ_ONLY | _COPIED)  # a store into a copy would be lost
    dtype = supported_dtype(_dtype_name(tensor), name)
    return Borrowed(item, pointer, dtype, shape, strides, int(device) if on_gpu else None, writable, capsule)


def _export(item: Any, name: str, stream: int | None) -> Any:
    try:
        try:
            return item.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            return item.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as fault:
        hint = "pass a NumPy, CuPy or torch array"
        raise ArgumentError(f"`{name}` cannot be shared through DLPack: {fault}", hint=hint) from fault


def _contents(capsule: Any, name: str) -> tuple[_Tensor, int]:
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        return _Tensor.from_address(address), 0
    if label == b"dltensor_versioned" and (versioned := _VersionedTensor.from_address(address)).major == 1:
        return versioned.tensor, versioned.flags
    raise ArgumentError(f"`{name}` uses an unknown version of DLPack", hint="pass a NumPy, CuPy or torch array")


def _dtype_name(tensor: _Tensor) -> str:
    if tensor.lanes == 1 and tensor.family in _FAMILIES:
        return f"{_FAMILIES[tensor.family]}{tensor.bits}"
    name = _ONE_BYTE.get(tensor.family) if (tensor.bits, tensor.lanes) == (8, 1) else None
    return name or f"(DLPack code {tensor.family}, {tensor.lanes} x {tensor.bits} bits)"
