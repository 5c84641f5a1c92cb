"""The host's share of a kernel: the layout of the arrays that it allocates, and grid-invariant scalar arithmetic."""

from __future__ import annotations

from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Memory, Op, Type, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import is_pure
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import as_symbol, minimum
from tkdsl.lowering.gpu.scheduler.row_classes import UNALIGNED_EDGES


def describe_allocations(function: Function, assumptions: Assumptions) -> Function:
    """An allocation is contiguous; whether its rows are aligned depends on its last size.

    A signature that assumes nothing of an argument is meant for any sizes, and so assumes nothing of them either.
    """
    return _Describer(function, assumptions).run(function)


def layout_of_allocation(type: Memory, function: Function, assumptions: Assumptions) -> Memory:
    """A call guards on the answer. For a signature, it becomes one of the assumptions that the header lists."""
    if not type.rank:
        return type
    memories = [value.type for value in function.parameters if isinstance(value.type, Memory) and value.rank]
    may_assume = assumptions.for_call or all(memory.aligned for memory in memories)
    one_row, left_over = (
        all(size == 1 for size in type.shape[:-1]),
        type.shape[-1] % (VECTOR_BYTES // type.dtype.itemsize),
    )
    row = as_symbol(type.shape[-1])
    may_fit = not row or assumptions.edges.get(row) != UNALIGNED_EDGES  # Asking would add variants.
    rows_aligned = may_assume and (one_row or (may_fit and assumptions.is_at_most(left_over, 0)))
    aligned = rows_aligned and not assumptions.is_at_most(minimum(*type.shape), 0)
    return replace(type, contiguous=type.rank - 1, aligned=aligned)


class _Describer(Rewriter):
    def __init__(self, function: Function, assumptions: Assumptions) -> None:
        super().__init__()
        self.function, self.assumptions = function, assumptions

    def type_of(self, old: Value) -> Type:
        type = super().type_of(old)
        if isinstance(type, Memory) and old.producer:
            return layout_of_allocation(type, self.function, self.assumptions)
        return type


def hoist_scalars(function: Function) -> None:
    """Loop-invariant code motion out of the grid: the host computes such scalars once, and passes them in."""
    ops: list[Op] = []
    for op in function.body.ops:
        if op.name == "grid":
            ops += _take_invariant(op.body, set())
        ops.append(op)
    function.body.ops = ops


def _take_invariant(block: Block, varying: set[Value]) -> list[Op]:
    varying.update(block.arguments)
    taken, kept = [], []
    for op in block.ops:
        if is_pure(op) and not op.result.rank and varying.isdisjoint(op.inputs()):
            taken.append(op)
        else:
            taken += [inner for region in op.regions for inner in _take_invariant(region, varying)]
            varying.update(op.results)
            kept.append(op)
    block.ops = kept
    return taken
