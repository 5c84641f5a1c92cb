"""Turns a one-hot sum of an array in memory into a gather, so that a sweep over its rows tests no positions.

`take_along_axis` of a computed array is such a sum, and so is `where(arange(n) == label, z, 0).sum()`. That suits a row
that has to be computed anyway, but a converted argument, like the logits of a loss, can just be loaded again.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.rewriting import positions_along, source_of


def gather_one_hot_sums(function: Function) -> Function:
    written = written_memory(function.body)
    found = {op: labels for op in function.body.ops if (labels := _labels_of(op, written))}
    return rewrite_function(function, _Gatherer(found)) if found else function


def _labels_of(total: Op, written: set[Value]) -> Op | None:
    """The broadcast of the indices along the summed axis, if `total` selects elements of an array in memory."""
    is_sum = total.name == "reduce" and total["kind"] == "sum" and len(total["axes"]) == 1
    if not (is_sum and (terms := total.operands[0].made_by("where"))):
        return None
    (axis,), (condition, row, others) = total["axes"], terms.operands
    test, load = condition.made_by("eq"), source_of(row, "arrange", "cast").made_by("load")
    if not (test and load and row.rank and constant_of(others) == 0) or load.operands[0] in written:
        return None
    for counter, index in permutations(test.operands):
        line, labels = affine_of(counter), index.made_by("arrange")
        counts = line and counter.dtype is int64 and (line.base, line.slopes) == (0, {axis: 1})
        if counts and labels and labels["axes"][axis] is None:
            return labels
    return None


class _Gatherer(Rewriter):
    def __init__(self, found: dict[Op, Op]) -> None:
        super().__init__()
        self.found = found

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.found:
            return self.copy(op)
        (axis,), labels, terms = op["axes"], self.found[op], op.operands[0].producer
        shape = self.mapped(op.result.shape)
        assert terms
        indices = [positions_along(self, shape, i) for i in range(len(shape))]
        kept = [source for i, source in enumerate(labels["axes"]) if i != axis]
        indices.insert(axis, self.arrange(self[labels.operands[0]], kept, shape))
        return [gather(self, self[terms.operands[1]], indices, shape, padded=True)]
