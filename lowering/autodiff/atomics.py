"""Refuses the gradients that depend on what an atomic returned, since running it again may return something else."""

from __future__ import annotations

from collections.abc import Collection

from tkdsl.ir.analysis.dependence import direct_inputs, forward_slice
from tkdsl.ir.core import Block, Value
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.gather_scatter import fetches
from tkdsl.lowering.autodiff.primal import REMEDY, NotDifferentiable


def refuse_old_values(body: Block, results: Collection[Value]) -> None:
    for atomic in filter(fetches, body.walk()):
        sources = {atomic.result, atomic.operands[0]} if atomic["combine"] != "add" else {atomic.result}
        if not _influenced_by(sources, body).isdisjoint(results):
            message = "cannot derive a gradient through what an atomic returns, which may differ from run to run"
            hint = f"return the positions from one kernel and pass them to another, or {REMEDY}"
            raise NotDifferentiable(message, atomic.location, hint)


def _influenced_by(sources: set[Value], body: Block) -> set[Value]:
    """Through data, memory and control flow."""
    found: set[Value] = set()
    while not sources <= found:
        found = forward_slice(found | sources, body.ops, outputs=lambda op: (*op.results, *written_memory(op)))
        steered = (op for op in body.walk() if op.regions and not found.isdisjoint(direct_inputs(op)))
        sources = {memory for op in steered for memory in written_memory(op)}
    return found
