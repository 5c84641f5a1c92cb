"""Builds the key of a call's fast path, and the 64-bit words that it passes, as quickly as Python can."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.cuda.launch import driver
from tkdsl.backends.cuda.launch.array_libraries import is_cupy, is_torch
from tkdsl.errors import BackendError
from tkdsl.frontend.constants import freeze
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.runtime.interop import dlpack, torch_tensors

Reading = tuple[Any, int] | None  # an argument's facts, and its address or bits. None if it has no fast path
_ARRAY = np.ndarray  # looked up once
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI puts an array's address right after the object's header
_read_address, _float_bytes = ctypes.c_size_t.from_address, struct.Struct("<d").pack


def _peeked_address(array: Any) -> int:
    return _read_address(id(array) + _DATA_OFFSET).value


def _asked_address(array: Any) -> int:
    """Ten times slower."""
    return int(array.ctypes.data)


_probe = np.empty(1)
_can_peek = sys.implementation.name == "cpython" and _peeked_address(_probe) == _asked_address(_probe)
array_address = _peeked_address if _can_peek else _asked_address


def call_key_of(args: Sequence[Any], constants: dict[str, Any]) -> tuple[Hashable, list[int]]:
    """A key that is equal for calls that may share a fast path, or None; and a word for each argument."""
    key: list[Any] = []
    words = []
    for item in args:
        if (kind := type(item)) is _ARRAY:
            key += item.dtype, item.shape, item.strides, item.flags.num
            words.append(array_address(item))
        elif reading := (_readers.get(kind) or _reader_for(item))(item):
            key.append(reading[0])
            words.append(reading[1])
        else:
            return None, words
    for name in constants:
        kind = type(item := constants[name])
        key += name, kind, item if kind is bool or kind is int else freeze(item)
    return tuple(key), words


def _float(number: float) -> Reading:
    return float, int.from_bytes(_float_bytes(number), "little")


def _integer(number: int | None) -> Reading:
    return (type(number), number), (number or 0) & 0xFFFF_FFFF_FFFF_FFFF


def _numpy_scalar(number: np.generic) -> Reading:
    word = int.from_bytes(number.tobytes(), "little")
    return (type(number), word), word


def _tensor_reader() -> Callable[[Any], Reading]:
    tracks_gradients = sys.modules["torch"].is_grad_enabled

    def read(tensor: Any) -> Reading:
        if (tensor.requires_grad and tracks_gradients()) or tensor.is_neg() or tensor.is_conj():
            return None
        try:
            address = tensor.data_ptr()
            facts = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, address % VECTOR_BYTES
        except RuntimeError:  # it is sparse or nested, or has no memory
            return None
        return (facts, address) if address else None

    return read


def _cupy(array: Any) -> Reading:
    memory = array.data
    address = memory.ptr
    return (array.dtype, array.shape, array.strides, memory.device_id, address % VECTOR_BYTES), address


def _cuda_interface(item: Any) -> Reading:
    try:
        interface = item.__cuda_array_interface__
        (address, read_only), strides, typestr = interface["data"], interface.get("strides"), interface["typestr"]
        if not address or dlpack.is_preferred(item, interface) or interface.get("mask") is not None:
            return None
        layout = typestr, tuple(interface["shape"]), strides and tuple(strides), read_only, address % VECTOR_BYTES
        return (layout, interface.get("stream"), driver.device_of(address)), address
    except (AttributeError, BackendError):
        return None


def _nothing(item: Any) -> Reading:
    return None


_readers: dict[type, Callable[[Any], Reading]] = {int: _integer, bool: _integer, type(None): _integer}


def _reader_for(item: Any) -> Callable[[Any], Reading]:
    reader: Callable[[Any], Reading] = _nothing
    if isinstance(item, float):
        reader = _float
    elif isinstance(item, np.generic):
        reader = _numpy_scalar
    elif is_torch(item):
        reader = _nothing if torch_tensors.has_own_dispatch(item) else _tensor_reader()
    elif is_cupy(item):
        reader = _cupy
    elif not hasattr(item, "__array_namespace__"):  # whose results would need converting
        reader = _cuda_interface
    _readers[type(item)] = reader
    return reader
