"""Moves a tensor-wide scale out of the loop that sums a block-scaled matmul, so that the MMAs can accumulate."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Function, Op, Value, use_counts
from tkdsl.ir.ops import written_memory
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.passes.simplify import hoist_invariants
from tkdsl.lowering.rewriting import expand_ops


def scale_after_loops(function: Function, matmuls: Collection[Op]) -> None:
    """`acc += a @ b * s` becomes a sum from zero, which is then scaled and added to the initial `acc`."""
    for grid in function.grids() if matmuls else ():
        hoist_invariants(grid.body, written_memory(function.body))
        expand_ops(grid.body, lambda op: _scaled_afterwards(op, matmuls) if op.name == "for" else [op])
    remove_dead_code(function.body)


def _scaled_afterwards(loop: Op, matmuls: Collection[Op]) -> list[Op]:
    before, after = Builder(), Builder()
    before.location = after.location = loop.location
    for i, (carried, new) in enumerate(zip(loop.carried, loop.body.yielded)):
        add = new.made_by("add")
        if not (add and carried in add.operands and (scalings := _scalings(add, carried, loop, matmuls))):
            continue
        add.operands = [carried, scalings[0].operands[0]]
        initial, outer = loop.operands[i], loop.results[i]
        loop.operands[i] = before.full(initial.shape, before.const(0, initial.dtype))
        total = loop.results[i] = Value(outer.type, outer.name)
        total.producer = loop
        for op in scalings:
            total = after.elementwise(op.name, total, op.operands[1])
        after.append(replace(add, operands=[initial, total], results=[outer]))
    return [*before.block.ops, loop, *after.block.ops]


def _scalings(add: Op, carried: Value, loop: Op, matmuls: Collection[Op]) -> list[Op]:
    """The ops between one of `matmuls` and `add`, if they only scale it, and nothing else sees the running sum."""
    uses, varying = use_counts(loop.body), set(loop.body.defined())
    term, found = add.operands[add.operands[0] is carried], list[Op]()
    while (op := term.made_by("mul", "div")) and uses[term] == 1 and op.operands[1] not in varying:
        term, found = op.operands[0], [op, *found]
    return found if term.producer in matmuls and uses[carried] == uses[add.result] == 1 else []
