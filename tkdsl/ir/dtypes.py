"""Element types, their promotion and their conversion."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.errors import CompileError


class Kind(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    short: str
    kind: Kind
    itemsize: int
    signed: bool = True

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The equivalent NumPy dtype. This attribute makes NumPy accept a `DType` wherever it wants a dtype."""
        if self.name == "bfloat16" or self.is_float8:
            import ml_dtypes  # takes a second to import, so only for those who need it

            return np.dtype(getattr(ml_dtypes, self.name))  # type: ignore[no-any-return]
        return np.dtype(self.name)

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_inexact(self) -> bool:
        """Whether it is a float or complex, and so can have a gradient."""
        return self.kind >= Kind.FLOAT

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.itemsize < 4

    @property
    def is_float8(self) -> bool:
        """fp8 values can only be moved, cast and used as matmul operands."""
        return self.is_float and self.itemsize == 1

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and greatest values."""
        if self.is_inexact:
            return -np.inf, np.inf
        if self.kind is Kind.BOOL:
            return False, True
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.signed else (0, (1 << self.bits) - 1)

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, DType | str) and find_dtype(other) is self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_dtype, (self.name,)


float64 = DType("float64", "f64", Kind.FLOAT, 8)
float32 = DType("float32", "f32", Kind.FLOAT, 4)
float16 = DType("float16", "f16", Kind.FLOAT, 2)
bfloat16 = DType("bfloat16", "bf16", Kind.FLOAT, 2)
float8_e4m3fn = DType("float8_e4m3fn", "e4m3", Kind.FLOAT, 1)
float8_e5m2 = DType("float8_e5m2", "e5m2", Kind.FLOAT, 1)
LARGEST_FLOAT8 = {float8_e4m3fn: 448.0, float8_e5m2: 57344.0}
FLOAT8_ADVICE = "fp8 is only stored and multiplied with `@`: convert it first, with `astype(tk.float32)`"
SIGNED = {size: DType(f"int{8 * size}", f"i{8 * size}", Kind.INTEGER, size) for size in (1, 2, 4, 8)}
UNSIGNED = {size: DType(f"uint{8 * size}", f"u{8 * size}", Kind.INTEGER, size, False) for size in (1, 2, 4, 8)}
int8, int16, int32, int64 = SIGNED.values()
uint8, uint16, uint32, uint64 = UNSIGNED.values()
bool_ = DType("bool", "bool", Kind.BOOL, 1, False)
complex64 = DType("complex64", "c64", Kind.COMPLEX, 8)
COMPLEX_ADVICE = "take `.real`, `.imag` or `tk.abs` of them first"

# Those that back ends know. They see a complex number as two floats, or as a word of memory.
DTYPES = (float64, float32, float16, bfloat16, *LARGEST_FLOAT8, *SIGNED.values(), *UNSIGNED.values(), bool_)
_BY_NAME = {name: dtype for dtype in (*DTYPES, complex64) for name in (dtype.name, dtype.short)}
_BY_PYTHON_TYPE: dict[type, DType] = {float: float64, int: int64, bool: bool_}


def find_dtype(spec: object) -> DType | None:
    """Our dtype for one of ours, a name, a Python type, or a dtype of NumPy or JAX."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str):
        return _BY_NAME.get(spec.lower())
    if isinstance(spec, type):
        if type(spec).__module__.startswith("jax."):  # such as `jnp.bfloat16`
            return _BY_NAME.get(spec.__name__)
        return _BY_NAME.get(np.dtype(spec).name) if issubclass(spec, np.generic) else _BY_PYTHON_TYPE.get(spec)
    return _BY_NAME.get(spec.name) if isinstance(spec, np.dtype) and spec.isnative else None


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_float8 or b.is_float8:
        raise CompileError(f"{a} does not mix with {b}", hint=FLOAT8_ADVICE)
    if {a, b} == {float64, complex64}:
        hint = "there is no complex128: round the float64 with `astype(tk.float32)`, or keep the two parts apart"
        raise CompileError(f"{a} does not mix with {b}", hint=hint)
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    if a.signed != b.signed:
        signed, unsigned = (a, b) if a.signed else (b, a)
        if unsigned is uint64:
            hint = "use `astype`: to uint64 for values that are never negative, or to int64 for those below 2**63"
            raise CompileError(f"no integer type holds both {a} and {b}", hint=hint)
        return SIGNED[max(signed.itemsize, 2 * unsigned.itemsize)]
    if a.itemsize == b.itemsize:
        return float32
    return a if a.itemsize > b.itemsize else b


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return float32 if dtype.is_narrow_float else dtype


def convert(values: Any, target: DType) -> NDArray[Any]:
    """The meaning of a cast: integers wrap, and floats truncate and saturate to integers, NaN giving 0.

    A cast to fp8 goes through float32, and saturates even infinities.
    """
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if target.is_float8 and array.dtype != target.dtype:
            largest = LARGEST_FLOAT8[target]
            return np.asarray(np.clip(array.astype(np.float32), -largest, largest)).astype(target.dtype)
        if target.kind is not Kind.INTEGER or array.dtype.kind in "biu":
            return array.astype(target.dtype, copy=False)
        low, high = target.limits
        wide = np.nan_to_num(array.astype(np.float64), nan=0.0)
        inside = np.where((wide > low) & (wide < float(high + 1)), wide, 0).astype(target.dtype)
        limit = target.dtype.type
        return np.where(wide >= float(high + 1), limit(high), np.where(wide <= low, limit(low), inside))
