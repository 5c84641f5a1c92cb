"""Matrix products."""

from __future__ import annotations

from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import bool_, int8, promote
from tkdsl.language.broadcasting import common_shape, stretch
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, strong, what


@builtin
def matmul(a: Any, b: Any, precision: Any = None) -> Array:
    """`a @ b`. Narrow floats accumulate in, and return, float32; float32 products are true float32."""
    if precision is not None:
        raise CompileError(f"precision={precision!r} is not supported", hint="convert the operands to tk.float16")
    scope, left, right = current(), Array(strong(a)), Array(strong(b))

    def complaint() -> str:
        return f"cannot multiply {what(left)} @ {what(right)}"

    if not (left.shape and right.shape):
        raise CompileError(complaint(), hint="`@` needs arrays; scale with `*`")
    dtype = promote(left.dtype, right.dtype)
    x, y = (scope.cast(side.value, int8 if dtype is bool_ else dtype) for side in (left, right))
    x = scope.arrange(x, [None, 0]) if x.rank == 1 else x
    y = scope.arrange(y, [0, None]) if y.rank == 1 else y
    if not scope.equate(x.shape[-1], y.shape[-2]):
        raise scope.mismatch(x.shape[-1], y.shape[-2], complaint())
    batch = common_shape([Array(x).shape[:-2], Array(y).shape[:-2]], complaint)
    (m, k), n = Array(x).shape[-2:], Array(y).shape[-1]
    product = scope.dot(stretch(x, (*batch, m, k)), stretch(y, (*batch, k, n)))
    kept = [*range(len(batch)), *(len(batch) + i for i, side in enumerate((left, right)) if len(side.shape) > 1)]
    product = scope.arrange(product, kept)
    return Array(scope.cast(product, bool_) if dtype is bool_ else product)
