"""Multiplies floats as mantissas and exponents, so that `prod` and `cumprod` can be reordered without overflow.

NumPy multiplies from left to right. Any other order forms partial products that NumPy never does, and one that
overflows would turn a zero into NaN, or a product of alternately large and small factors into an infinity. A
product of long rows needs no other order, and keeps NumPy's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import DType, bool_, float32, float64, int32, int64
from tkdsl.ir.ops.scans import Combiner, Step, scan
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.rewriting import positions_along

_BITS = {float32: int32, float64: int64}
SUBNORMAL_SHIFT = 64
SHORTEST_ROW = 64  # that repays an iteration of a loop
FULL_BLOCK = 1024  # results, whose loads keep an SM busy


def split_exponents(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    if not any(map(_multiplies, function.body.walk())):
        return function
    return _Splitter(function, assumptions, chip).run(function)


def _multiplies(op: Op) -> bool:
    is_product = op.attributes.get("kind") == "prod" or (op.name == "scan" and op["combine"].is_product)
    return is_product and op.result.dtype in _BITS


def _combiner(dtype: DType) -> Combiner:
    """Multiplies two pairs of a mantissa in [1, 2) and an exponent. Zero, infinity and NaN are their own mantissas."""
    steps = (
        Step("mul", dtype, (0, 2)),  # 4: the product
        Step("abs", dtype, (4,)),
        Step("const", dtype, value=2.0),
        Step("lt", bool_, (5, 6)),  # 7: whether it is a mantissa already
        Step("const", dtype, value=0.5),
        Step("mul", dtype, (4, 8)),
        Step("where", dtype, (7, 4, 9)),  # 10: the mantissa
        Step("add", dtype, (1, 3)),
        Step("const", dtype, value=1.0),
        Step("add", dtype, (11, 12)),
        Step("where", dtype, (7, 11, 13)),  # 14: the exponent
    )
    return Combiner(steps, (10, 14))


class _Splitter(Rewriter):
    def __init__(self, function: Function, assumptions: Assumptions, chip: Chip) -> None:
        super().__init__()
        self.assumptions = assumptions
        self.chip = chip
        self.fused = set(function.body.ops)  # A grid's own reductions are in whatever order its tiles are.

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not _multiplies(op):
            return self.copy(op)
        if op.name == "reduce" and self._can_keep_order(op):
            return self.copy(op, ordered=True)
        x = self[op.operands[0]]
        parts = self._frexp(x)
        if op.name == "scan":
            return [self._ldexp(*scan(self, parts, op["axis"], _combiner(x.dtype)))]
        for axis in sorted(op["axes"], reverse=True):
            mantissas, exponents = scan(self, parts, axis, _combiner(x.dtype))
            parts = [self._last(mantissas, axis, 1), self._last(exponents, axis, 0)]
        return [self._ldexp(*parts)]

    def _can_keep_order(self, op: Op) -> bool:
        """Whether the rows that are multiplied together are so long that taking one at a time fills the machine."""
        shape, typical = op.operands[0].shape, self.assumptions.typical
        if op not in self.fused or len(shape) - 1 in op["axes"] or typical(shape[-1]) < SHORTEST_ROW:
            return False
        share = SHORTEST_ROW if self.chip.streams_in_order else FULL_BLOCK
        return typical(math.prod(op.result.shape)) >= share * self.chip.workers

    def _apply(self, name: str, *items: Value | float) -> Value:
        dtype = next(item.dtype for item in reversed(items) if isinstance(item, Value))
        return self.elementwise(name, *(x if isinstance(x, Value) else self.const(x, dtype) for x in items))

    def _last(self, x: Value, axis: int, if_empty: float) -> Value:
        length = x.shape[axis]
        is_last = self._apply("eq", positions_along(self, x.shape, axis), self.index(length - 1))
        last = self.reduce("max", self._apply("where", is_last, x, -math.inf), [axis])
        if at_most(1, length):
            return last
        return self._apply("where", self._apply("eq", self.index(length), 0), if_empty, last)

    def _frexp(self, x: Value) -> list[Value]:
        """Splits `x` into mantissas and exponents. The exponents are floats, so that their sums cannot wrap around."""
        info, apply = np.finfo(x.dtype.dtype), self._apply
        bias, size = info.maxexp - 1, apply("abs", x)
        is_subnormal = apply("lt", size, float(info.tiny))
        bits = self.elementwise(
            "bitcast", apply("where", is_subnormal, apply("mul", x, 2.0**SUBNORMAL_SHIFT), x), dtype=_BITS[x.dtype]
        )
        field = apply("and", bits, (2 * bias + 1) << info.nmant)
        mantissa = self.elementwise(
            "bitcast", apply("or", apply("xor", bits, field), bias << info.nmant), dtype=x.dtype
        )
        exponent = apply("sub", self.cast(self.cast(apply("shr", field, info.nmant), int32), x.dtype), bias)
        is_number = apply("and", apply("lt", 0, size), apply("lt", size, math.inf))
        return [
            apply("where", is_number, mantissa, x),
            apply("where", is_subnormal, apply("sub", exponent, SUBNORMAL_SHIFT), exponent),
        ]

    def _ldexp(self, mantissa: Value, exponent: Value) -> Value:
        """Scales by the exponent in two steps, so that each power of two is a normal number."""
        info, apply = np.finfo(mantissa.dtype.dtype), self._apply
        bias = info.maxexp - 1
        whole = self.cast(apply("minimum", apply("maximum", exponent, 2 - 2 * bias), 2 * bias), int32)
        half = apply("shr", whole, 1)
        for part in (half, apply("sub", whole, half)):
            bits = apply("shl", self.cast(apply("add", part, bias), _BITS[mantissa.dtype]), info.nmant)
            mantissa = apply("mul", mantissa, self.elementwise("bitcast", bits, dtype=mantissa.dtype))
        return mantissa
