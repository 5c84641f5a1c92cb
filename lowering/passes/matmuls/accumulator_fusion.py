"""Accumulator fusion: makes `c + a @ b` accumulate into `c`, if `c` is a running sum or comes from a matmul.

A bias is left to be added last: in the accumulator it would be rounded into every step, and the result would depend on
whether `a @ b` has another use in the same launch.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Function, Op, Value, use_counts
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.chip import HOPPER, Chip
from tkdsl.lowering.passes.dce import rewrite_function


def fuse_accumulators(function: Function, chip: Chip = HOPPER) -> Function:
    return rewrite_function(function, _AccumulatorFuser(function, chip))


class _AccumulatorFuser(Rewriter):
    def __init__(self, function: Function, chip: Chip) -> None:
        super().__init__()
        self.chip, self.uses = chip, use_counts(function.body)
        self.sums: set[Value] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "dot" or op.regions or not self.sums.isdisjoint(op.operands):
            self.sums.update([*op.results, *(op.carried if op.name == "for" else ())])
        if op.name != "add" or not all(operand.rank for operand in op.operands):
            return self.copy(op)
        for addend, matmul in (op.operands, op.operands[::-1]):
            dot = self[matmul].made_by("dot")
            is_free = dot and len(dot.operands) == 2 and self.uses[matmul] == 1 and dot in self.block.ops
            if dot and is_free and addend in self.sums and not self._needs_promotion(matmul):
                self.location = dot.location
                return [self.value("dot", [*dot.operands, self[addend]], dot.result.type, **dot.attributes)]
        return self.copy(op)

    def _needs_promotion(self, matmul: Value) -> bool:
        """Ada's and Hopper's tensor cores accumulate fp8 in about 14 bits, so a long sum would drift by percents.

        That is lost in the rounding of an operand that the kernel has itself just made fp8, such as softmax weights.
        """
        factors = matmul.producer.operands if matmul.producer and not self.chip.sums_float8_in_full else []
        return any(x.dtype.is_float8 for x in factors) and self.sums.isdisjoint(factors)
