"""Moves a reduction ahead of the matmuls that lie between it and its operand.

An MMA in tensor memory overlaps it in either order, and this way the operand is dead by the time that the consumers
rescale or read an accumulator.
"""

from __future__ import annotations

from tkdsl.ir.core import Op
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.targets import Machine


def reduce_early(grid: Op, machine: Machine) -> None:
    if not machine.tensor_memory:
        return
    for block in grid.body.blocks():
        for reduce in [op for op in block.ops if op.name == "reduce"]:
            source = reduce.operands[0].producer
            if source and source in block.ops and OPS[source.name].elementwise:
                first, at = block.ops.index(source) + 1, block.ops.index(reduce)
                if any(op.name == "dot" for op in block.ops[first:at]):
                    block.ops.insert(first, block.ops.pop(at))
