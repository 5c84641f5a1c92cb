"""The run-time values that a kernel's variables hold. A run-time Python integer is a plain `Size`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.index import ON_SIZES
from tkdsl.ir.builder import as_size
from tkdsl.ir.core import Shape, Value
from tkdsl.ir.dtypes import DTYPES, DType, Kind, bool_, complex64, find_dtype, float32, float64, int64, uint64
from tkdsl.ir.sizes import Expr, Size
from tkdsl.language.indexing.selections import Selection
from tkdsl.language.packed_dtypes import PackedDType, find_packed
from tkdsl.language.scope import current


@dataclass(frozen=True, eq=False)
class Direct:
    """An array that is one value of the IR, computed or in memory, and not a view of one."""

    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return tuple(map(current().resolve, self.value.shape))

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return selection.read(self.value, padded)


@dataclass(frozen=True, eq=False)
class Array(Direct):
    """A computed array or scalar. A `weak` one is a Python float or bool that is known only at run time."""

    weak: bool = False


@dataclass(frozen=True)
class Origin:
    """What an untyped float was made from."""

    largest: Size = 0  # bounds the magnitudes of its integer arrays
    unit: float = 0  # where it is one such array times a constant, give or take a small offset, that constant
    exceeds_float16: bool = False  # whether it holds a finite constant that float16 cannot, as a mask of -1e9 does
    default: DType = float32  # its dtype where it meets no other


@dataclass(frozen=True, eq=False, kw_only=True)
class Untyped(Array):
    """Floats made from integers, booleans and Python numbers alone. `untyped.py` says how they are computed."""

    single: Value
    double: Value
    origin: Origin


class Stored(ABC):
    """Memory or a lazy view of it, which is loaded only where it is used. `indexing/views.py` has the subclasses."""

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        """The selected elements. With `padded`, those outside the array are zeros."""

    def put(self, selection: Selection, value: Value, padded: bool = False) -> None:
        """With `padded`, what falls outside the array is dropped."""
        raise CompileError("this view can only be read", hint="store into the array that it was made from")

    def update(self, selection: Selection, operands: Sequence[Value], combine: str, padded: bool = False) -> Value:
        """An atomic update, which gives what each element held. With `padded`, that is 0 outside the array."""
        raise CompileError("this view can only be read", hint="update the array that it was made from")

    def in_memory(self, selection: Selection) -> Selection:
        """The same elements, as a selection of `memory`."""
        raise NotImplementedError

    def read(self) -> Array:
        return Array(self.fetch(Selection.whole(self.shape)))

    @property
    def memory(self) -> Value | None:
        """The underlying memory, whose elements may be in another order."""
        return None

    @property
    def is_argument(self) -> bool:
        return self.memory is not None and self.memory.producer is None

    @property
    def is_endless(self) -> bool:
        """Whether it is padded without limit, so that indices neither clamp nor count from the end."""
        return False


@dataclass(frozen=True, eq=False)
class Packed:
    """Numbers narrower than a byte. They can be indexed, moved and converted."""

    codes: Array | Stored
    dtype: PackedDType

    @property
    def shape(self) -> Shape:
        return self.codes.shape


@dataclass(frozen=True)
class Tile:
    start: Size
    size: Size

    @property
    def stop(self) -> Size:
        return self.start + self.size

    def shifted(self, offset: Size) -> Tile:
        return replace(self, start=self.start + offset)


class Iteration:
    """The base of the iterables of run-time loops, which are in `loops.py`."""


CALL_IT = "call it with parentheses, as in `x.sum()` or `tk.exp(x)`"
RUN_TIME = (Array, Stored, Packed, Tile, Expr)
_WEAK_DTYPES = {Kind.BOOL: bool_, Kind.INTEGER: int64, Kind.FLOAT: float64}
_DEFAULT_DTYPES = {**_WEAK_DTYPES, Kind.FLOAT: float32}


class NeedsConstant(CompileError):
    """Something is known only at run time, and has to be constant. Unrolling a constant range may cure that."""


def is_constant(item: Any) -> bool:
    if isinstance(item, slice):
        return is_constant((item.start, item.stop, item.step))
    if isinstance(item, tuple | list | dict):
        return all(map(is_constant, item.values() if isinstance(item, dict) else item))
    return not isinstance(item, RUN_TIME)


def same_kind(model: Any, parts: Iterable[Any]) -> Any:
    """A list, a tuple or a named tuple, as `model` is."""
    return getattr(model, "_make", type(model))(parts)


def is_weak(item: Any) -> bool:
    return item.weak if isinstance(item, Array) else isinstance(item, int | float | Expr)


def is_numeric(item: Any) -> bool:
    return is_weak(item) or isinstance(item, Array | Stored | np.generic | complex)


def is_function(item: Any) -> bool:
    """An array's methods are partial functions."""
    return isinstance(item, functools.partial | FunctionType)


def what(item: Any) -> str:
    """Describe `item` for an error message."""
    if is_function(item):
        return "a function"
    if isinstance(item, Array) and item.weak:
        return f"a run-time {item.dtype.kind.name.lower()}"
    if isinstance(item, Array | Stored | Packed):
        return item.dtype.name + (current().describe(item.shape) if item.shape else "")
    if isinstance(item, Iteration):
        return "a run-time loop"
    nouns = {Tile: "a tile", Expr: "a run-time integer", type(None): "None", np.ndarray: "a constant NumPy array"}
    name = type(item).__name__
    return nouns.get(type(item)) or f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} `{name}`"


def dtype_named(spec: Any) -> DType | None:
    """One of our dtypes, for any way of naming it, torch's included."""
    return find_dtype(str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec)


def as_dtype(spec: Any) -> DType:
    if (dtype := dtype_named(spec)) is None:
        hint = f"use one of {', '.join(f'tk.{dtype}' for dtype in (*DTYPES, complex64))}"
        if is_weak(spec) or isinstance(spec, Tile):
            hint = "a shape is one tuple, as in `tk.zeros((m, n))`, and the dtype follows it"
        elif is_constant(spec) and find_packed(spec):
            hint = "packed dtypes live in integer arrays: read them with `tk.unpack(words, dtype)`, then `astype`"
        raise CompileError(f"{repr(spec) if is_constant(spec) else what(spec)} is not a supported dtype", hint=hint)
    return dtype


def operand(item: Any) -> Array:
    """Anything numeric as an array; Python numbers become weak 64-bit scalars."""
    scope = current()
    if isinstance(item, Array):
        return item
    if isinstance(item, Stored):
        return item.read()
    if isinstance(item, Expr):
        return Array(scope.index(item), weak=True)
    if isinstance(item, int | float):
        kind = Kind.BOOL if isinstance(item, bool) else Kind.INTEGER if isinstance(item, int) else Kind.FLOAT
        if kind is Kind.INTEGER and not -(1 << 63) <= item < 1 << 64:
            raise CompileError(
                f"the integer {item} does not fit in 64 bits",
                hint="split it into parts of 64 bits; as a float, it would keep only 16 digits",
            )
        dtype = uint64 if kind is Kind.INTEGER and item >= 1 << 63 else _WEAK_DTYPES[kind]
        return Array(scope.const(item, dtype), weak=True)
    if isinstance(item, complex):
        return Array(scope.const(item, complex64))
    if isinstance(item, np.generic):
        return Array(scope.const(item, as_dtype(item.dtype)))
    hints = {
        Tile: "use `.index` for its positions, or `.start`, `.stop` or `.size`",
        Packed: "convert packed numbers first, as in `.astype(tk.float32)`",
        np.ndarray: "pass arrays to the kernel as arguments, or make them with `tk.zeros` or `tk.arange`",
        type(None): "guard an optional argument with `if x is not None:`",
    }
    hint = hints.get(type(item), "a kernel computes with its arguments, the arrays that it makes, and numbers")
    hint = hints[np.ndarray] if hasattr(item, "__dlpack__") else hint
    hint = CALL_IT if is_function(item) else hint
    raise CompileError(f"expected an array or a number, got {what(item)}", hint=hint)


def default_dtype(array: Array) -> DType:
    """The dtype that `array` has when it meets no other."""
    return _DEFAULT_DTYPES[array.dtype.kind] if array.weak else array.dtype


def converted(array: Array, dtype: DType) -> Value:
    """A cast. An untyped float is taken from its float64 form, unless the target is a narrower float."""
    if isinstance(array, Untyped):
        return current().cast(array.single if dtype.is_inexact and dtype is not float64 else array.double, dtype)
    return current().cast(array.value, dtype)


def strong(item: Any) -> Value:
    array = operand(item)
    return current().cast(array.value, default_dtype(array))


def indexable(item: Any) -> Array | Stored:
    """Anything numeric as an array, with memory left unread."""
    return item if isinstance(item, Stored) else Array(strong(item))


def wrap(value: Value, weak: bool = False) -> Any:
    """The reverse of `operand`: weak results go back to being Python numbers and sizes where they can."""
    if weak and (op := value.made_by("const")):
        return op["value"]
    return as_size(value) if weak and value.dtype is int64 else Array(value, weak)


def integer(item: Any, purpose: str) -> Size:
    """An integer scalar as a symbolic size."""
    if isinstance(item, Expr):
        return current().resolve(item)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, Array | Stored) and not item.shape and item.dtype.kind is Kind.INTEGER:
        return _integer_size(operand(item).value)
    if isinstance(item, Tile):
        hint = "use its `.start`, `.stop` or `.size`; its positions are `.index`"
    elif isinstance(item, Iteration):
        hint = "loop over it, as in `for m in tk.tiles(M):`, and use its variable"
    elif isinstance(item, tuple | list):
        hint = "give one integer, or spread the sequence out with `*`"
    elif isinstance(item, float | Array) and is_weak(item):
        hint = "divide with `//` to stay among the integers: it rounds down, and `(a + b - 1) // b` rounds up"
    else:
        hint = "use a size, a constant, or one element of an integer array"
    raise CompileError(f"{purpose} must be an integer, not {what(item)}", hint=hint)


def _integer_size(scalar: Value) -> Size:
    """Convert an integer scalar to a size. Arithmetic on NumPy integer arguments becomes symbolic arithmetic."""
    scope, op = current(), scalar.producer
    if op and scalar.dtype.signed and scope.follows_from_arguments(scalar):
        if op.name == "const":
            return int(op["value"])
        if op.name in ON_SIZES:
            return ON_SIZES[op.name](*map(_integer_size, op.operands))
        source = op.operands[0] if op.name == "cast" else scalar
        if source.dtype.kind is Kind.INTEGER and source.dtype.itemsize < scalar.dtype.itemsize:
            return _integer_size(source)
    return as_size(scope.as_index(scalar))


def axis_number(axis: Any, rank: int) -> int:
    if not is_constant(axis):
        hint = "make it a keyword-only parameter, after `*`"
        if getattr(axis, "shape", ()):
            hint = "a reduction takes one array; compare two with `tk.maximum` or `tk.minimum`"
        raise NeedsConstant(f"an axis must be a constant, not {what(axis)}", hint=hint)
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise CompileError(f"axis {axis} is not an axis of an array of rank {rank}", hint="give a constant in range")
    return int(axis) % rank


def axis_numbers(axis: Any, rank: int) -> list[int]:
    listed = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    numbers = [axis_number(item, rank) for item in listed]
    if len(set(numbers)) < len(numbers):
        raise CompileError(f"the axes {axis} name one axis twice", hint="list each axis once")
    return numbers
