"""Describes the arrays of other libraries, and allocates results in the same library."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError
from tkdsl.ir.dtypes import DTYPES, DType, find_dtype


def _dtype(spec: Any, name: str) -> DType:
    if (dtype := find_dtype(spec)) is None:
        raise ArgumentError(
            f"`{name}` has the unsupported dtype {spec}", hint=f"use one of {', '.join(map(str, DTYPES))}"
        )
    return dtype


def _is_torch(item: Any) -> bool:
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].Tensor)


def view_of(item: Any, name: str) -> View | None:
    """None if `item` is no array."""
    if isinstance(item, np.ndarray):
        dtype = _dtype(item.dtype, name)
        if not item.flags.aligned:
            raise ArgumentError(f"the elements of `{name}` are not aligned to their own size", hint="pass a copy")
        strides = tuple(stride // dtype.itemsize for stride in item.strides)
        return View(item, item.ctypes.data, dtype, item.shape, strides, None, item.flags.writeable)
    if _is_torch(item):
        dtype = _dtype(str(item.dtype).removeprefix("torch."), name)
        return View(item, item.data_ptr(), dtype, tuple(item.shape), item.stride(), item.device.index)
    return None


def allocate_like(model: View | None, shape: tuple[int, ...], dtype: DType) -> View:
    if model and _is_torch(model.owner):
        array = model.owner.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    else:
        array = np.empty(shape, dtype.dtype)
    view = view_of(array, "result")
    assert view is not None
    return view
