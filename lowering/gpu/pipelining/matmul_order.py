"""Orders the matmuls of a loop that adds a tile to memory, so that the tensor cores work beside each other step."""

from __future__ import annotations

from collections.abc import Iterable

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.core import Op
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.ordered_adds import adds_in
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.passes.simplify import Simplifier


def order_matmuls(grid: Op) -> None:
    """The first matmuls start together, led by those that an exponential or the like waits for. The last start once
    all their operands are ready, and one that has the added matmul's operand in registers runs while that is stored.
    """
    if "adds_along" not in grid.attributes:
        return
    rewrite_in_place(grid.body, Simplifier(written_memory(grid)))  # Lengths that are now equal make loads equal.
    for add in list(adds_in(grid)):
        body = next(block for block in grid.body.blocks() if add in block.ops)
        *ops, end = body.ops
        needs = {op: _with_ancestors(op, ops) for op in ops if op.name == "dot" or _is_special(op)}
        dots = [op for op in needs if op.name == "dot"]
        first = [dot for dot in dots if sum(op in dots for op in needs[dot]) == 1]
        last = [dot for dot in dots if dot not in first and sum(dot in needs[other] for other in dots) == 1]
        special = [op for op in needs if op not in dots and any(dot in needs[op] for dot in first)]
        first.sort(key=lambda dot: not any(dot in needs[op] for op in special))
        added = Arranged.of(add.operands[1]).source.producer
        last.sort(key=lambda dot: 1 if dot is added else 2 * bool(added and _sources(dot) & _sources(added)))
        operands = [op for op in ops if op not in last and any(op in needs[dot] for dot in last)]
        operands.sort(
            key=lambda op: not all(op in needs[dot] for dot in last)
        )  # These need not wait for all the first.
        leading = (op for target in (*first, *special) for op in needs[target])
        body.ops = [*dict.fromkeys([*leading, *operands, *last, *ops]), end]


def _is_special(op: Op) -> bool:
    return op.name in ELEMENTWISE and ELEMENTWISE[op.name].special


def _sources(dot: Op) -> set[Op | None]:
    return {Arranged.of(value).source.producer for value in dot.multiplicands}


def _with_ancestors(op: Op, ops: Iterable[Op]) -> list[Op]:
    needed = backward_slice(op.results, ops := list(ops))
    return [other for other in ops if not needed.isdisjoint(other.results)]
