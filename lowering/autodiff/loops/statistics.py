"""Computes the row statistics of large arrays first, and stores them, as a loop-free forward pass would have."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice
from tkdsl.ir.core import Function, Tensor, Value
from tkdsl.ir.ops import written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff.data_movement import ArrayBuilder
from tkdsl.lowering.autodiff.primal import Primal
from tkdsl.lowering.passes.numerics.ordered_sums import sums_under_extremes


def store_statistics(backward: Function, cotangents: Collection[Value]) -> Function:
    """These are the small reductions between two large arrays, such as a softmax's maximum and total."""
    primal, written = Primal(backward, ()), written_memory(backward.body)
    ops = [op for op in primal.ops if not op.regions]
    large = {x for op in ops for x in op.results if isinstance(x.type, Tensor) and not primal.is_small(x)}
    late = [*written, *(x for op in primal.ops if op.regions for x in op.results)]
    late += large & forward_slice(cotangents, ops)
    between = (forward_slice(large, ops) & backward_slice(large)) - large - forward_slice(late, ops)
    if not (statistics := [op.result for op in ops if op.name == "reduce" and op.result in between]):
        return backward
    for op in sums_under_extremes(statistics, ops):
        op.attributes["ordered"] = True
    first, needed = _Copier(), backward_slice(statistics)
    first.visit_all([op for op in ops if not needed.isdisjoint(op.results)])
    stored = {value: first.in_memory(first[value]) for value in statistics}
    rest = _Copier(first.block)
    for op in backward.body.ops:
        if op.name == "reduce" and op.result in stored:  # Fusion never forwards a store to a padded load.
            rest.location = op.location
            rest.bind(op.result, rest.load(stored[op.result], [0] * op.result.rank, op.result.shape, padded=True))
        else:
            rest.visit(op)
    return replace(backward, body=rest.block)


class _Copier(Rewriter, ArrayBuilder):
    pass
