"""Divides many elements by one divisor with a single true division, and still rounds each quotient as NumPy does.

With `r` the rounded reciprocal, `q = x * r` and two FMAs give the correctly rounded `x / d` (Brisebarre, Muller and
Raina, 2004), unless a step overflows or underflows. A thread whose elements could do that divides them as usual.
"""

from __future__ import annotations

import math

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import MATMULS, Block, Op
from tkdsl.ir.dtypes import float64
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.layouts.views import Arranged

FLOAT_DIVISION_INSTRUCTIONS = 10  # as ptxas expands one, with its test and its branch
QUOTIENT_INSTRUCTIONS = 6  # three for the quotient, and three to test the dividend's range
DIVISOR_INSTRUCTIONS = 20  # for the reciprocal, and the bounds of that range


def instructions_with_reciprocals(elements: float, divisors: float) -> float:
    return QUOTIENT_INSTRUCTIONS * elements + DIVISOR_INSTRUCTIONS * divisors


def shares_a_divisor(op: Op) -> bool:
    """Whether this divides a tile by a broadcast. A constant power of two already makes a plain multiplication."""
    if op.name != "div" or op.result.dtype is float64 or not op.operands[0].rank:
        return False
    if (number := constant_of(op.operands[1])) is not None:
        return abs(math.frexp(number)[0]) > 0.5
    return not op.operands[1].rank or Arranged.of(op.operands[1]).broadcasts


def hoist_reciprocals(consumer: Block, grid: Op) -> None:
    """The rare case is a call, and a call would make ptxas wait for each MMA."""
    if any(op.name in (*MATMULS, "tensor_mma") for op in grid.walk()):
        return
    for op in filter(shares_a_divisor, consumer.walk()):
        elements, divisors = (layout_of(x).register_count for x in (op.result, Arranged.of(op.operands[1]).source))
        if instructions_with_reciprocals(elements, divisors) < FLOAT_DIVISION_INSTRUCTIONS * elements:
            op.name = "quotient"
