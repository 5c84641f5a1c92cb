"""The dtype, strides and alignment of an array's elements, whichever protocol it came by."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError
from tkdsl.ir.dtypes import DTYPES, DType, find_dtype

_SEEN: dict[Hashable, DType] = {}  # naming a NumPy dtype takes microseconds, which every call would pay


def supported_dtype(spec: Any, name: str) -> DType:
    """From a name, or a dtype of NumPy or torch."""
    if (dtype := _SEEN.get(spec)) is None:
        if (dtype := find_dtype(spec) or find_dtype(str(spec).removeprefix("torch."))) is None:
            hint = f"convert it to a dtype that holds its values, out of {', '.join(map(str, DTYPES))}"
            if "complex" in str(spec):
                hint = "round it to complex64, or pass its `.real` and `.imag` as two arrays"
            elif "e8m0" in str(spec):
                hint = f"pass a view of it as uint8, and write `tk.unpack({name}, tk.float8_e8m0fnu)` in the kernel"
            raise ArgumentError(f"`{name}` has the unsupported dtype {spec}", hint=hint)
        _SEEN[spec] = dtype
    return dtype


def in_elements(steps: Sequence[int], shape: Sequence[int], dtype: DType, name: str) -> tuple[int, ...]:
    """Strides, from strides in bytes."""
    itemsize = dtype.itemsize
    for step, size in zip(steps, shape):
        if step % itemsize and size > 1:
            raise _misaligned(name)
    return tuple([step // itemsize for step in steps])


def aligned(view: View, name: str) -> View:
    if view.pointer % view.dtype.itemsize and 0 not in view.shape:
        raise _misaligned(name)
    return view


def _misaligned(name: str) -> ArgumentError:
    return ArgumentError(
        f"the elements of `{name}` are not aligned to their own size",
        hint="pass a copy, and copy it back if the kernel writes it",
    )
