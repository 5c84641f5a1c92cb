"""How products map onto the tensor cores.

One wgmma multiplies 64 rows of A by up to 256 columns of B, 16 deep. B is always in shared memory; A may be in
registers, laid out just like an accumulator, so one product's result can feed the next without moving. Each
warp holds 16 of the rows just as `mma.sync` would, so the same plans and layouts serve the GPUs without wgmma.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import widened
from tkdsl.ir.layouts import Digit, Layout
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.simplify import simplify

ROWS, DEPTH, MOST_COLUMNS = 64, 16, 256


@dataclass(frozen=True)
class Plan:
    """`split` is "rows", "columns" or "whole" (each warpgroup computes it all); or "scalar", for no tensor cores."""

    split: str
    swapped: bool = False

    @staticmethod
    def named(name: str) -> Plan:
        return Plan(name.split()[-1], name.startswith("swapped"))

    def __str__(self) -> str:
        return "swapped " * self.swapped + self.split

    @property
    def uses_tensor_cores(self) -> bool:
        return self.split != "scalar"

    def granules(self, warpgroups: int) -> tuple[int, int]:
        """What the sizes of the result's two axes must be multiples of."""
        rows = ROWS * (warpgroups if self.split == "rows" else 1)
        columns = DEPTH * (warpgroups if self.split == "columns" else 1)
        return (columns, rows) if self.swapped else (rows, columns)

    def fragments(self, shape: Sequence[int], warpgroups: int) -> Layout:
        """The layout of an accumulator of this shape or, unless the split is by columns, of A in registers."""
        row, column = (1, 0) if self.swapped else (0, 1)
        row_step = ROWS * (warpgroups if self.split == "rows" else 1)
        columns = shape[column] // (warpgroups if self.split == "columns" else 1)
        spread = {"rows": Digit(row, warpgroups, ROWS), "columns": Digit(column, warpgroups, columns)}
        return Layout.of(
            [
                Digit(column, 2, 1),
                Digit(row, 2, 8),
                Digit(column, columns // 8, 8),
                Digit(row, shape[row] // row_step, row_step),
            ],
            [
                Digit(column, 4, 2),
                Digit(row, 8, 1),
                Digit(row, 4, 16),
                spread.get(self.split, Digit(None, warpgroups, 0)),
            ],
        )


SCALAR = Plan("scalar")


def plan_of(dot: Op) -> Plan:
    return Plan.named(dot["plan"])


def instruction_columns(columns: int, unit: int) -> int:
    """The width of each wgmma, when a warpgroup covers `columns` in equal parts that are multiples of `unit`."""
    return max(n for n in range(unit, MOST_COLUMNS + 1, unit) if columns % n == 0)


def expand_thin_products(function: Function) -> Function:
    """A product with a vector is a multiplication and a sum: tensor cores would spend 63 rows of 64 on padding."""
    return simplify(_ThinExpander().run(function))


class _ThinExpander(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "dot" or 1 not in (*op.result.shape[-2:], op.operands[0].shape[-1]):
            return self.copy(op)
        a, b, *addend = (self[value] for value in op.operands)
        *batch, m, n = range(a.rank)
        shape = (*a.shape, b.shape[-1])
        wide_a = self.arrange(self.cast(a, widened(op.result.dtype)), [*batch, m, n, None], shape)
        wide_b = self.arrange(self.cast(b, widened(op.result.dtype)), [*batch, None, m, n], shape)
        total = self.reduce("sum", self.elementwise("mul", wide_a, wide_b), [n])
        return [self.elementwise("add", *addend, total) if addend else total]


class Matricizer(Rewriter):
    """Drops the batch axes of tensor-core products, which their tiling has made 1, and reduces one axis at a time."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "reduce":
            value = self[op.operands[0]]
            for axis in reversed(op["axes"]):
                kept = [i for i in range(value.rank) if i != axis]
                value = self.arrange(value, kept) if value.shape[axis] == 1 else self.reduce(op["kind"], value, [axis])
            return [value]
        if op.name != "dot" or op.result.rank == 2 or not plan_of(op).uses_tensor_cores:
            return self.copy(op)
        rank = op.result.rank
        product = self.dot(*(self.arrange(self[value], [rank - 2, rank - 1]) for value in op.operands))
        self.block.ops[-1].attributes.update(op.attributes)
        return [self.arrange(product, [None] * (rank - 2) + [0, 1])]
