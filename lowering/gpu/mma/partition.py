"""How a block's warpgroups partition a matmul among their MMA instructions.

A may be in registers. With 16-bit elements its fragment layout is the accumulator's, so one matmul's result can feed
the next without a layout conversion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tkdsl.ir.core import Block, Op
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.layouts import WARP, WARPGROUP, Digit, Layout
from tkdsl.ir.ops.scheduled import REGISTERS, programs_of
from tkdsl.lowering.gpu.encodings.costs import encodings_of, sparse_side
from tkdsl.lowering.gpu.mma.instructions import TCGEN05, MmaInstruction, instruction_of
from tkdsl.lowering.gpu.targets import Machine


@dataclass(frozen=True)
class MmaPartition:
    """`split` is "rows", "columns" or "whole" (each warpgroup computes it all); or "scalar", for no tensor cores.

    An accumulator `in_tensor_memory` is computed by `tcgen05`, and the split says only which threads read it.
    """

    split: str
    swapped: bool = False
    in_tensor_memory: bool = False

    @staticmethod
    def named(name: str) -> MmaPartition:
        return MmaPartition(name.split()[-1], "swapped" in name, name.startswith(TCGEN05.name))

    def __str__(self) -> str:
        name = f"swapped {self.split}" if self.swapped else self.split
        return f"{TCGEN05.name} {name}" if self.in_tensor_memory else name

    def instruction(self, dot: Op) -> MmaInstruction:
        return TCGEN05 if self.in_tensor_memory else instruction_of(dot)

    @property
    def uses_tensor_cores(self) -> bool:
        return self.split != "scalar"

    @property
    def uses_registers(self) -> bool:
        """Whether the tensor cores accumulate there."""
        return self.uses_tensor_cores and not self.in_tensor_memory

    def row_step(self, mma: MmaInstruction, warpgroups: int) -> int:
        """The rows that the block covers with one instruction in each warp."""
        return mma.warpgroup_rows * (warpgroups if self.split == "rows" else 1)

    def columns_each(self, shape: Sequence[int], warpgroups: int) -> int:
        """The columns of a result of this shape that one warpgroup computes."""
        return shape[not self.swapped] // (warpgroups if self.split == "columns" else 1)

    def granules(self, mma: MmaInstruction, warpgroups: int) -> tuple[int, int]:
        """What the sizes of the result's two axes must be multiples of."""
        rows, columns = self.row_step(mma, warpgroups), mma.column_step * (warpgroups if self.split == "columns" else 1)
        return (columns, rows) if self.swapped else (rows, columns)

    def fragments(self, mma: MmaInstruction, shape: Sequence[int], warpgroups: int, run: int = 2) -> Layout:
        """The layout of an accumulator of this shape, or of A in registers that hold `run` elements each."""
        one, row_step, columns = mma.fragment(run), self.row_step(mma, warpgroups), self.columns_each(shape, warpgroups)
        repeats = Digit(1, columns // one.extent(1), one.extent(1)), Digit(0, shape[self.swapped] // row_step, row_step)
        spread = {"rows": Digit(0, warpgroups, mma.warpgroup_rows), "columns": Digit(1, warpgroups, columns)}
        groups = Digit(0, WARPGROUP // mma.threads, mma.rows), spread.get(self.split, Digit(None, warpgroups, 0))
        layout = Layout.of([*one.registers, *repeats], [*one.threads, *groups])
        return layout.mapped(lambda axis: 1 - axis) if self.swapped else layout


SCALAR = MmaPartition("scalar")


def warpgroups_in(warps: int) -> int:
    return max(warps * WARP // WARPGROUP, 1)


def plan_of(dot: Op) -> MmaPartition:
    return MmaPartition.named(dot["plan"])


def legal_plan(dot: Op, plan: MmaPartition) -> MmaPartition:
    """Only an instruction's A can be sparse, and where there is tensor memory only `tcgen05` takes scales."""
    if "needs_tensor_memory" in dot.attributes:
        return MmaPartition("rows" if plan.split == "whole" else plan.split, plan.swapped, in_tensor_memory=True)
    return plan if (side := sparse_side(dot)) is None else replace(plan, swapped=bool(side))


def tensor_core_dots(scope: Block | Op) -> list[Op]:
    return [op for op in scope.walk() if op.name == "dot" and plan_of(op).uses_tensor_cores]


def column_pieces(grid: Op) -> dict[int, int]:
    """For each size that the warpgroups split by columns, the columns that each of them gets."""
    return {
        shape[not plan.swapped]: plan.columns_each(shape, warpgroups_in(role.threads // WARP))
        for role, program in programs_of(grid)
        for plan, shape in ((plan_of(dot), dot.result.type.static_shape) for dot in tensor_core_dots(program))
        if plan.split == "columns" and not plan.in_tensor_memory
    }


def may_be_in_registers(dot: Op, plan: MmaPartition, side: int) -> bool:
    """Whether this multiplicand is the instruction's A, and so need not pass through shared memory."""
    is_a = plan.uses_tensor_cores and side == plan.swapped
    return is_a and REGISTERS in plan.instruction(dot).a_spaces and "encodings" not in dot.attributes


def required_inner_axis(dot: Op, plan: MmaPartition, side: int) -> int | None:
    """The axis of this multiplicand that must be innermost in shared memory, if either must."""
    is_free = not plan.uses_tensor_cores or plan.instruction(dot).can_transpose(dot.multiplicands[side].dtype)
    return None if is_free and not encodings_of(dot)[side] else dot.result.rank - 1 - side


def suits_tensor_cores(dot: Op) -> bool:
    dtype = dot.operands[0].dtype
    return dtype.is_narrow_float or (dtype.itemsize == 1 and dtype is not bool_) or "precision" in dot.attributes


def select_mma_instructions(grid: Op, machine: Machine) -> None:
    """Names the instruction whose accumulators are in registers. A plan may still put one in tensor memory."""
    for op in grid.walk():
        if op.name == "dot":
            op.attributes["mma"] = machine.mma.name
