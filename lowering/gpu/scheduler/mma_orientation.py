"""Which matmuls of a grid must share an MMA partition, and which operands can then stay in registers.

Matrix axes that are joined by elementwise ops, transposes and loop carries are one axis. Matmuls whose results share
their axes form a family with one partition, so that their results never need a layout conversion.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.layouts.views import Arranged, merged_values
from tkdsl.lowering.gpu.mma.partition import SCALAR, MmaPartition
from tkdsl.lowering.union_find import UnionFind

Axis = tuple[Value, int]


class Orientations:
    def __init__(self, grid: Op, matmuls: Sequence[Op]) -> None:
        """`matmuls` are those that use the tensor cores."""
        self._axes: UnionFind[Axis] = UnionFind()
        for op in grid.walk():
            if OPS[op.name].elementwise:
                self._join(op.result, op.operands)
            elif op.accumulator:
                self._join(op.result, [op.accumulator])
            elif op.name in ("scan", "sort"):
                for result in op.results:
                    self._join(result, op.operands)
            elif op.name == "arrange" and not (view := Arranged.of(op.result)).broadcasts:
                for i, axis in enumerate(view.axes):
                    if axis is not None:
                        self._axes.union((view.source, axis), (op.result, i))
            elif op.name in ("for", "if"):
                for result, values in merged_values(op):
                    self._join(result, values)
        families: dict[frozenset[Axis], tuple[Axis, Axis]] = {}
        for dot in matmuls:
            families.setdefault(frozenset(self.axes(dot.result)), self.axes(dot.result))
        self.families = list(families.values())
        self._members = {dot: list(families).index(frozenset(self.axes(dot.result))) for dot in matmuls}

    def _join(self, result: Value, operands: Sequence[Value]) -> None:
        for operand in operands:
            if not Arranged.of(operand).broadcasts:
                for axis in range(operand.rank):
                    self._axes.union((result, axis), (operand, axis))

    def axes(self, matrix: Value) -> tuple[Axis, Axis]:
        return self._axes.find((matrix, matrix.rank - 2)), self._axes.find((matrix, matrix.rank - 1))

    def plan(self, dot: Op, family_plans: Sequence[MmaPartition]) -> MmaPartition:
        if dot not in self._members:
            return SCALAR
        family = self._members[dot]
        plan = family_plans[family]
        is_transposed = self.axes(dot.result) != self.families[family]
        return MmaPartition(plan.split, plan.swapped != is_transposed, plan.in_tensor_memory)

    def family(self, dot: Op) -> list[Op]:
        return [other for other, family in self._members.items() if family == self._members[dot]]

    def holder(self, matrix: Value) -> Op | None:
        """A matmul whose accumulator layout `matrix` inherits."""
        axes = set(self.axes(matrix)) if matrix.rank >= 2 else None
        return next((dot for dot in self._members if set(self.axes(dot.result)) == axes), None)

    def takers(self, matrix: Value) -> list[tuple[Op, int]]:
        """The matmuls, each with a side, that have an operand with the layout of `matrix`."""
        axes = set(self.axes(matrix)) if matrix.rank >= 2 else None
        return [(dot, side) for dot in self._members for side in (0, 1) if set(self.axes(dot.operands[side])) == axes]

    def same_way_up(self, matrix: Value, dot: Op) -> bool:
        return self.axes(matrix) == self.axes(dot.result)
