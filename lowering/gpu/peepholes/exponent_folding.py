"""Makes `exp(k * x - max(k * x))` one multiply-add and one `ex2` for each element of a matmul's result `x`.

The subtracted maximum is called the anchor. A positive factor commutes exactly with maxima and with masks of zero or
infinity, so it sinks to the exponential and merges with log2(e). The FMA's rounding error grows with the anchor, so it
is used only for weights that are then rounded to 16 bits or fewer, and the `exponent` op falls back to the program's
own arithmetic when an anchor is large.

A factor that is known only at run time is split in two: itself and 1 if it is positive and of a moderate size, and
otherwise 1 and itself. The first sinks, and a warp skips the multiplication by the second if that is 1.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import permutations

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice, operands_of
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import float32
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.partition import suits_tensor_cores
from tkdsl.lowering.gpu.peepholes.softmax_loops import SLOPES
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.passes.sinking import DeferredOp, Sinker, join

_MODERATE = 2.0**-40, 2.0**40
_UNSCALED = (0, math.inf, -math.inf)


def _is_pointwise(op: Op) -> bool:
    return OPS[op.name].elementwise or op.name == "arrange"


def from_matmuls(block: Block) -> set[Value]:
    """The results of floating-point tensor-core matmuls, and the elementwise functions of them."""
    dots = (op for op in block.walk() if op.name == "dot" and suits_tensor_cores(op) and op.result.dtype.is_float)
    return forward_slice((op.result for op in dots), block.ops, _is_pointwise, operands_of)


def _narrowed_later(block: Block) -> set[Value]:
    """The values of which an elementwise function is converted to a float of 16 bits or fewer."""
    casts = (op for op in block.walk() if op.name == "cast" and op.result.dtype.is_narrow_float)
    return backward_slice((op.operands[0] for op in casts), block.ops, _is_pointwise, operands_of)


def constant_factor(op: Op) -> tuple[Value, float] | None:
    """`x` and `k`, if this op is `x * k` for a positive constant of a moderate size."""
    if op.name == "mul" and op.result.dtype is float32:
        for x, by in permutations(op.operands):
            if (k := constant_of(by)) is not None and _MODERATE[0] < k < _MODERATE[1]:
                return x, k
    return None


def run_time_scalings(block: Block, matmuls: Collection[Value]) -> dict[Op, tuple[Value, Value]]:
    """The ops `x * k` for a scalar `k` that is no constant, whose exponential would fold. Each has its `x` and `k`."""
    exponentials = [op for op in block.walk() if op.name in SLOPES and op.operands[0] in matmuls]
    narrowed = _narrowed_later(block) if exponentials else ()
    differences = (op.operands[0].made_by("sub") for op in exponentials if op.result in narrowed)
    scores = (op.operands[0] for op in differences if op and Arranged.of(op.operands[1]).broadcasts)
    masked = backward_slice(scores, through=lambda op: op.name in ("where", "mask", "arrange"), inputs=operands_of)
    products = (op for value in masked if (op := value.made_by("mul")) and value.dtype is float32)
    pairs = ((op, x, Arranged.of(by).source) for op in products for x, by in permutations(op.operands))
    return {op: (x, k) for op, x, k in pairs if x in matmuls and x.rank and not k.rank and constant_of(k) is None}


def is_logistic(op: Op) -> bool:
    """Whether this divides by `1 + exp(...)`, which is never small and no more exact than `rcp.approx`."""
    total = op.operands[1].made_by("add") if op.name == "div" and op.result.dtype is float32 else None
    pairs = permutations(total.operands) if total else ()
    return any(constant_of(a) == 1 and b.made_by(*SLOPES) for a, b in pairs)


def fold_exponents(consumer: Block) -> None:
    rewrite_in_place(consumer, _ExponentFolder(consumer))


class _ExponentFolder(Sinker):
    """A value's deferred op is the constant factor that it still lacks, or the op that has a run-time one."""

    neutral_constants = _UNSCALED

    def __init__(self, body: Block) -> None:
        self.matmuls = from_matmuls(body)
        self.narrowed = _narrowed_later(body)
        self.scalings = run_time_scalings(body, self.matmuls)
        self.factors: dict[DeferredOp, Value] = {}  # the part of each that sinks
        super().__init__(body)

    def may_leave_regions(self, deferred_op: DeferredOp) -> bool:
        return deferred_op not in self.scalings

    def deferred_op_after(self, op: Op) -> DeferredOp:
        if op.result.dtype is not float32:
            return None
        if (factor := constant_factor(op)) and factor[0] in self.matmuls:
            return factor[1]
        if op in self.scalings:
            return op
        if op.name == "where":
            return join([self.deferred_op(x) for x in op.operands[1:]])
        commutes = (
            op.name == "arrange"
            or (op.name == "reduce" and op["kind"] in ("max", "min"))
            or (op.name == "mask" and op["fill"] in _UNSCALED)
        )
        return self.deferred_op(op.operands[0]) if commutes else None

    def without(self, op: Op) -> Value:
        if factor := constant_factor(op):
            return self[factor[0]]
        if op in self.scalings:
            (x, k), one = (self[value] for value in self.scalings[op]), self.const(1, float32)
            low, high = (self.const(limit, float32) for limit in _MODERATE)
            sinks = self.elementwise("and", self.elementwise("lt", low, k), self.elementwise("lt", k, high))
            self.factors[op] = self.elementwise("where", sinks, k, one)
            return self.elementwise("rescale", x, self.elementwise("where", sinks, one, k))
        return self.copy(op, list(map(self.raw, op.operands)))[0]

    def pay(self, raw: Value, deferred_op: DeferredOp) -> Value:
        return self.elementwise("mul", raw, self._factor(deferred_op))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if is_logistic(op):
            return [self.elementwise("mul", self[op.operands[0]], self.elementwise("reciprocal", self[op.operands[1]]))]
        if op.name in SLOPES and op.result in self.narrowed and (exponent := self._exponent(op)):
            return [self.elementwise("exp2", exponent, **op.attributes)]
        return super().rewrite(op)

    def _exponent(self, op: Op) -> Value | None:
        """The base-2 exponent of an exponential, in one instruction for each element."""
        x, slope = op.operands[0], SLOPES[op.name]
        if isinstance(constant := self.deferred_op(x), float):
            return self.pay(self.raw(x), constant * slope)
        if not (difference := x.made_by("sub")) or x.dtype is not float32:
            return None
        x, anchor = difference.operands
        if x not in self.matmuls or not Arranged.of(anchor).broadcasts:
            return None
        factor = self._factor(self.deferred_op(x) if self.has_deferred_op(x) else 1.0)
        return self.elementwise("exponent", self.raw(x), self[anchor], factor, self.const(slope, float32))

    def _factor(self, deferred_op: DeferredOp) -> Value:
        return self.factors.get(deferred_op) or self.const(deferred_op, float32)
