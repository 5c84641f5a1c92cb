"""The quick path for a call on the host whose dtypes, sizes, strides and constants have been seen before.

Everything that the full path checked about such a call still holds, except for what depends on addresses, on
floating-point arguments and on the globals that the kernel reads. A shortcut looks at just those.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.interface import Replay, View
from tkdsl.frontend.constants import freeze
from tkdsl.runtime.arguments import Given, Scalar
from tkdsl.runtime.variants import Variant

DECLINED = object()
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
_array_address = _peeked_address if _can_peek else _asked_address


def outline_of(args: Sequence[Any], constants: dict[str, Any]) -> Hashable:
    """Equal for calls that may share a shortcut. None if an argument is of a kind that has none."""
    outline: list[Any] = []
    for item in args:
        kind = type(item)
        if kind is _ARRAY:
            outline += item.dtype, item.shape, item.strides, item.flags.num
        elif kind is float or kind is np.float64 or item is None:
            outline.append(kind)
        elif kind is int or kind is bool:
            outline.append((kind, item))
        elif isinstance(item, np.generic):
            outline.append((kind, item.tobytes()))
        elif _is_plain_tensor(item):
            outline.append((item.dtype, item.shape, item.stride()))
        else:
            return None
    for name in constants:
        outline += name, freeze(constants[name])
    return tuple(outline)


def _is_plain_tensor(item: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or (type(item) is not torch.Tensor and type(item) is not torch.nn.Parameter):
        return False
    return bool(item.is_cpu and item.layout is torch.strided and not item.is_nested and not item.is_neg())


def _tensor_address(tensor: Any) -> int:
    """0 for one that the full path should look at."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        return 0
    return 0 if address % tensor.element_size() else address


def _float_bits(number: float) -> int:
    return int.from_bytes(_float_bytes(number), "little")


def _span(view: View) -> tuple[int, int]:
    """The bytes that a view reaches, from its address."""
    reaches = [stride * (size - 1) * view.dtype.itemsize for stride, size in zip(view.strides, view.shape)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + view.dtype.itemsize


class Shortcut:
    def __init__(self, variant: Variant, replay: Replay, args: Sequence[Any], given: Sequence[Given]) -> None:
        self.is_current, self.run, self.single = variant.dependencies.unchanged, replay.run, variant.returns_one
        self.slots: list[int] = []
        self.readers: list[tuple[int, int, Callable[[Any], int]]] = []  # a slot, its argument, and how to fill it
        self.tensors: list[int] = []  # slots
        views: dict[int, View] = {}
        for slot, source in enumerate(variant.sources):
            item = given[source]
            self.slots.append(int.from_bytes(item.number.tobytes(), "little") if isinstance(item, Scalar) else 0)
            if isinstance(item, View):
                views[slot], is_array = item, isinstance(item.owner, np.ndarray)
                self.readers.append((slot, source, _array_address if is_array else _tensor_address))
                self.tensors += [slot] * (not is_array)
            elif source < len(args) and type(args[source]) in (float, np.float64):
                self.readers.append((slot, source, _float_bits))
        floats = [(source, _float_bytes(args[source])) for _, source, read in self.readers if read is _float_bits]
        self.checked_floats = floats if variant.hinges_on_floats else []
        written = [slot for slot in views if variant.sources[slot] in variant.written]
        self.must_not_meet = [(a, *_span(views[a]), b, *_span(views[b])) for a in written for b in views if a != b]
        self.written_tensors = [variant.sources[slot] for slot in written if slot in self.tensors]
        self.has_doubts = bool(self.tensors or self.checked_floats or self.must_not_meet)
        self.allocate: Callable[[Any, Any], Any]
        if self.tensors and self.tensors[0] == min(views):
            torch = sys.modules["torch"]
            self.allocate = lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cpu")
            self.address_of = torch.Tensor.data_ptr
            self.results = [(shape, getattr(torch, dtype.name)) for shape, dtype in replay.results]
        else:
            self.allocate, self.address_of = np.empty, _array_address
            self.results = [(shape, dtype.dtype) for shape, dtype in replay.results]

    def take(self, args: Sequence[Any]) -> Any:
        """What the kernel returns, or `DECLINED`, with nothing done."""
        slots = self.slots.copy()
        for slot, source, read in self.readers:
            slots[slot] = read(args[source])
        if (self.has_doubts and not self._is_safe(args, slots)) or not self.is_current():
            return DECLINED
        results = []
        for shape, dtype in self.results:
            results.append(array := self.allocate(shape, dtype))
            slots.append(self.address_of(array))
        self.run(slots)
        for source in self.written_tensors:
            sys.modules["torch"].autograd.graph.increment_version(args[source])
        return results[0] if self.single else tuple(results) or None

    def _is_safe(self, args: Sequence[Any], slots: list[int]) -> bool:
        for slot in self.tensors:
            if not slots[slot]:
                return False
        for source, bits in self.checked_floats:
            if _float_bytes(args[source]) != bits:
                return False
        for a, a_low, a_high, b, b_low, b_high in self.must_not_meet:
            if slots[a] + a_low < slots[b] + b_high and slots[b] + b_low < slots[a] + a_high:
                return False
        return True
