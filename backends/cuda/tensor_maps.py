"""Encodes the 128 opaque bytes that describe an array to TMA."""

from __future__ import annotations

import ctypes
from ctypes import c_uint32, c_uint64
from functools import lru_cache

from tkdsl.backends.cuda import driver
from tkdsl.backends.cuda.plan import BoundTensorMap
from tkdsl.ir.dtypes import DType

ENCODED_BYTES = 128  # and the alignment that the driver wants for them

_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by width: TMA only moves bits, so these serve for the rest
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


def encode(tensor: BoundTensorMap) -> bytes:
    view = tensor.view
    return _encode(view.pointer, view.dtype, view.shape, view.strides, tensor.box, tensor.swizzle)


@lru_cache(maxsize=1024)  # a training loop sees the same addresses again and again
def _encode(
    pointer: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> bytes:
    rank = len(shape)
    steps = [stride * dtype.itemsize for stride in strides]
    storage = ctypes.create_string_buffer(2 * ENCODED_BYTES)
    address = ctypes.addressof(storage) + -ctypes.addressof(storage) % ENCODED_BYTES
    driver.call(
        "cuTensorMapEncodeTiled",
        address,
        _TYPES.get(dtype.name, _UNSIGNED_TYPES[dtype.itemsize]),
        rank,
        pointer,
        (c_uint64 * rank)(*reversed(shape)),  # the driver lists the innermost axis first, and omits its stride
        (c_uint64 * rank)(*reversed(steps[:-1])),
        (c_uint32 * rank)(*reversed(box)),
        (c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[swizzle],
        _PROMOTE_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    # Drivers up to 13.1 set a bit that small tensors must not have. CUTLASS and Triton clear it in the same way.
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps))
    if driver.version() <= 13010 and span < 128 * 1024:
        c_uint64.from_address(address + 8).value &= ~(1 << 21)
    return ctypes.string_at(address, ENCODED_BYTES)
