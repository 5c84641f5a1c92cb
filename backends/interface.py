"""What passes between the runtime and a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Value
from tkdsl.ir.dtypes import DType, complex64, uint64
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.lowering.schedule import Pins

Shaped = tuple[tuple[int, ...], DType]  # of an array to allocate


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


@dataclass(slots=True)
class View:
    """An array of any library. Strides count elements; `device` is a CUDA ordinal, or None for the host."""

    owner: Any
    pointer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int | None = None
    writable: bool = True
    weak: bool = field(default=False, kw_only=True)  # whether it has rank 0 and stands for a Python number, as in JAX

    def contiguous_axis(self) -> int | None:
        unit = [axis for axis, stride in enumerate(self.strides) if stride == 1 and self.shape[axis] > 1]
        short = [axis for axis, size in enumerate(self.shape) if size <= 1]
        return max(unit or short, default=None)

    def is_aligned(self) -> bool:
        """See `Memory.aligned`. An axis of size 1 is never stepped along, so its stride does not count."""
        contiguous, itemsize = self.contiguous_axis(), self.dtype.itemsize
        steps = [s * itemsize for axis, s in enumerate(self.strides) if axis != contiguous and self.shape[axis] > 1]
        whole = all(0 < step < 1 << 40 and step % VECTOR_BYTES == 0 for step in steps)
        return whole and contiguous is not None and self.pointer % VECTOR_BYTES == 0 and 0 not in self.shape

    def span(self) -> tuple[int, int]:
        """Where its lowest element starts and its highest ends, in bytes from `pointer`."""
        reaches = [stride * (size - 1) * self.dtype.itemsize for stride, size in zip(self.strides, self.shape)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize

    def raw(self) -> NDArray[Any]:
        """Unsigned integers at the same addresses. On a GPU they cannot be read, but can be compared for overlap."""
        return np.asarray(_RawMemory(self))

    def numpy(self) -> NDArray[Any]:
        """The same host memory as a NumPy array."""
        if isinstance(self.owner, np.ndarray):
            return np.asarray(self.owner).view(self.dtype.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.dtype)
        return self.raw().view(self.dtype.dtype)


class _RawMemory:
    def __init__(self, view: View) -> None:
        self.keep_alive = view.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.pointer, not view.writable),
            "typestr": f"<u{view.dtype.itemsize}",
            "shape": view.shape,
            "strides": tuple(stride * view.dtype.itemsize for stride in view.strides),
        }


@dataclass
class Call:
    arguments: list[Any]  # a `View` or a NumPy scalar for each parameter
    sizes: dict[Value, Any]
    allocate: Callable[[tuple[int, ...], DType], View]  # contiguous, in the caller's library and on its device

    def values(self, function: Function) -> dict[Value, Any]:
        return self.sizes | {x: _as_declared(item, x) for x, item in zip(function.parameters, self.arguments)}


def _as_declared(argument: Any, parameter: Value) -> Any:
    """Lowering turns a complex parameter into one of 64-bit words."""
    if parameter.dtype is not uint64 or complex64 != getattr(argument, "dtype", None):
        return argument
    return replace(argument, dtype=uint64) if isinstance(argument, View) else argument.view(np.uint64)


class Executable(Protocol):
    def __call__(self, call: Call, /) -> list[View]:
        """Run, and give the operands of `return`."""


class Replay(NamedTuple):
    """What an executable's optional method `replay(call)` gives: a quick way to make calls like that one.

    `run` takes slots: a word for each parameter (an array's address, or a scalar's bits), then the address of each
    result, then of each temporary. The caller allocates those, in its own library. On a GPU, `queue` takes the slots
    and a stream, and launches there rather than on the arrays' own.
    """

    results: list[Shaped]
    run: Callable[[list[int]], None]
    temporaries: Sequence[Shaped] = ()
    queue: Callable[[list[int], int], None] | None = None

    def once(self, call: Call) -> list[View]:
        arrays = [call.allocate(shape, dtype) for shape, dtype in (*self.results, *self.temporaries)]
        self.run(list(map(word_of, (*call.arguments, *arrays))))
        return arrays[: len(self.results)]


Reserve = Callable[[int], int]  # gives the address of so many bytes, which last until the call ends
# What `batch(calls)` gives, of an executable from a back end's optional method `build_for_batches`: it makes all those
# calls, which must be independent. It takes a row of slots for each, as in `Replay` but without the temporaries.
Batch = Callable[[NDArray[np.uint64], Reserve], None]


class NotBatchable(Exception):
    """Raised by `build_for_batches` for a program whose calls have to be made one at a time."""


def word_of(argument: View | np.generic) -> int:
    return argument.pointer if isinstance(argument, View) else int.from_bytes(argument.tobytes(), "little")


class Backend(Protocol):
    """Back ends are values: equal ones share compiled variants."""

    def __hash__(self) -> int: ...

    @property
    def on_device(self) -> bool:
        """Whether it takes GPU arrays, rather than host arrays."""

    @property
    def target(self) -> str | None:
        """As a schedule file names it. None for a back end that takes any schedule, or has yet to see its GPU."""

    @property
    def pins(self) -> Pins:
        """What the caller has fixed of the schedule."""

    def layout_facts(self, view: View) -> tuple[int | None, bool]:
        """The `contiguous` and `aligned` to specialise on."""

    def build(self, function: Function, assumptions: Assumptions) -> Executable: ...


@runtime_checkable
class Scheduling(Backend, Protocol):
    """A back end that chooses schedules."""

    def shortlist(self, function: Function, assumptions: Assumptions, count: int) -> list[Pins]:
        """Its best few, with the one that `build` chooses first."""
