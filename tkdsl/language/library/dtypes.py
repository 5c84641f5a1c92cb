"""Questions about dtypes. Their answers are constants, and all but `result_type` work outside kernels too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.core import Tensor, Value
from tkdsl.ir.dtypes import DType, Kind, complex64, float32
from tkdsl.language.broadcasting import common_dtype
from tkdsl.language.packed_dtypes import PackedDType, find_packed
from tkdsl.language.scope import builtin
from tkdsl.language.values import RUN_TIME, Array, as_dtype, is_numeric, operand

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

F = TypeVar("F", bound=Callable[..., Any])
_KINDS: dict[str, Callable[[DType], bool]] = {
    "bool": lambda dtype: dtype.kind is Kind.BOOL,
    "signed integer": lambda dtype: dtype.kind is Kind.INTEGER and dtype.signed,
    "unsigned integer": lambda dtype: dtype.kind is Kind.INTEGER and not dtype.signed,
    "integral": lambda dtype: dtype.kind is Kind.INTEGER,
    "real floating": lambda dtype: dtype.is_float,
    "complex floating": lambda dtype: dtype.kind is Kind.COMPLEX,
    "numeric": lambda dtype: dtype.kind is not Kind.BOOL,
}


class FloatLimits(NamedTuple):
    dtype: DType | PackedDType
    bits: int
    eps: float
    min: float
    max: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float


class IntegerLimits(NamedTuple):
    dtype: DType | PackedDType
    bits: int
    min: int
    max: int


def _never_inlined(function: F) -> F:
    """Like `builtin`, for a function that emits no ops, and so needs no kernel."""
    function.is_builtin = True
    return function


def _named(item: Any) -> Any:
    """The dtype of an array, or else the item itself."""
    return item.dtype if hasattr(item, "shape") and not isinstance(item, type) else item


def _described(item: Any) -> DType | PackedDType:
    spec = _named(item)
    return spec if isinstance(spec, PackedDType) else find_packed(spec) or as_dtype(spec)


@_never_inlined
def finfo(dtype: Any) -> FloatLimits:
    """The limits of a float dtype, packed or not, or of an array's. They are Python numbers."""
    import ml_dtypes  # only for those who need it, since it is slow to import

    found = float32 if (described := _described(dtype)) is complex64 else described
    if not found.is_float:
        raise CompileError(f"{found} is not a float dtype", hint="use `tk.iinfo` for integers")
    facts = ml_dtypes.finfo(getattr(ml_dtypes, found.name, found.name))
    return FloatLimits(found, found.bits, *(float(getattr(facts, name)) for name in FloatLimits._fields[2:]))


@_never_inlined
def iinfo(int_type: Any) -> IntegerLimits:
    """The limits of an integer dtype, packed or not, or of an array's."""
    found = _described(int_type)
    if found.is_float or (isinstance(found, DType) and found.kind is not Kind.INTEGER):
        raise CompileError(f"{found} is not an integer dtype", hint="use `tk.finfo` for floats")
    least = -(1 << found.bits - 1) if found.signed else 0
    return IntegerLimits(found, found.bits, least, least + (1 << found.bits) - 1)


@_never_inlined
def can_cast(from_: Any, to: Any) -> bool:
    """Whether NumPy counts the conversion as safe."""
    return bool(np.can_cast(as_dtype(_named(from_)).dtype, as_dtype(to).dtype))


@_never_inlined
def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, the name of a family such as "integral", or one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise CompileError(f"there is no kind of dtype {kind!r}", hint=f"use a dtype, or one of {tuple(_KINDS)}")
    return _KINDS[kind](as_dtype(dtype))


@builtin
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these arrays, numbers and dtypes have when they meet in this language."""
    if not arrays_and_dtypes:
        raise CompileError("`result_type` needs an array or a dtype", hint="give it the operands")

    def example(item: Any) -> Array:
        return operand(item) if is_numeric(item) or isinstance(item, RUN_TIME) else Array(Value(Tensor(as_dtype(item))))

    return common_dtype(list(map(example, arrays_and_dtypes)), False)
