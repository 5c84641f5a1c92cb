"""Matmuls: operand promotion and batching."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import DType, Kind, bool_, float16, float32, float64, int8, promote
from tkdsl.ir.sizes import at_most
from tkdsl.language.arithmetic import astype
from tkdsl.language.broadcasting import common_shape, stretch
from tkdsl.language.complex_rules import is_complex, on_complex
from tkdsl.language.numbers.magnitudes import EXACT_UP_TO, magnitude
from tkdsl.language.numbers.untyped import accumulated, are_untyped, has_float_dtype
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, is_constant, operand, strong, what


@builtin
def matmul(a: Any, b: Any, precision: Any = None) -> Array:
    """`a @ b`. Narrow floats accumulate in, and return, float32.

    float32 matmuls are true float32 unless `precision` is "tf32" (10 bits of mantissa) or "tf32x3" (about 21).
    """
    if precision not in (None, "tf32", "tf32x3"):
        shown = repr(precision) if is_constant(precision) else what(precision)
        raise CompileError(f"there is no precision {shown}", hint='use None (true float32), "tf32" or "tf32x3"')
    factors = [operand(a), operand(b)]
    if any(map(is_complex, factors)):
        return on_complex("matmul", *factors, precision)  # type: ignore[no-any-return]
    if are_untyped(factors):
        return accumulated(factors, lambda x, y: matmul(x, y, precision))
    scope, (left, right) = current(), as_factors(factors)

    def complaint() -> str:
        return f"cannot multiply {what(left)} @ {what(right)}"

    if not (left.shape and right.shape):
        raise CompileError(complaint(), hint="`@` needs arrays; scale with `*`")
    x, y = map(scope.cast, (left.value, right.value), factor_dtypes(left.dtype, right.dtype))
    x = scope.arrange(x, [None, 0]) if x.rank == 1 else x
    y = scope.arrange(y, [0, None]) if y.rank == 1 else y
    if not scope.equate(x.shape[-1], y.shape[-2]):
        raise scope.mismatch(x.shape[-1], y.shape[-2], complaint())
    batch = common_shape([Array(x).shape[:-2], Array(y).shape[:-2]], complaint)
    (m, k), n = Array(x).shape[-2:], Array(y).shape[-1]
    options = {"precision": precision} if precision and x.dtype is float32 else {}
    product = scope.dot(stretch(x, (*batch, m, k)), stretch(y, (*batch, k, n)), **options)
    kept = [*range(len(batch)), *(len(batch) + i for i, side in enumerate((left, right)) if len(side.shape) > 1)]
    product = scope.arrange(product, kept)
    return Array(scope.cast(product, bool_) if left.dtype is right.dtype is bool_ else product)


def as_factors(items: Sequence[Any]) -> list[Array]:
    """Promote a matmul's operands. Integers that a 16-bit float may not hold become float32, the accumulator's
    dtype."""
    arrays = [operand(item) for item in items]
    floats = [array.dtype for array in arrays if has_float_dtype(array)]

    def factor(array: Array) -> Array:
        if float64 in floats and not has_float_dtype(array):
            return astype(array, float64)
        if array.dtype.kind is Kind.INTEGER:
            limits = [EXACT_UP_TO[dtype] for dtype in floats if dtype.itemsize == 2]
            if limits and not at_most(magnitude(array.value), min(limits)):
                return astype(array, float32)
        return Array(strong(array))

    return [factor(array) for array in arrays]


def factor_dtypes(a: DType, b: DType) -> tuple[DType, DType]:
    """The dtypes of a matmul's operands. Tensor cores take any two 8-bit dtypes of one kind."""
    if a.itemsize == b.itemsize == 1 and a.kind is b.kind is not Kind.BOOL:
        return a, b
    if a.is_float8 or b.is_float8:
        other = b if a.is_float8 else a
        common = other if other.is_float else float16 if other.itemsize == 1 else float32
    else:
        common = promote(a, b)
    return (int8, int8) if common is bool_ else (common, common)
