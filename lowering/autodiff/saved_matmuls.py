"""Chooses the large matmuls that the forward pass saves, because the backward pass would be slow to repeat them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tkdsl.ir.analysis.dependence import forward_slice, operands_of
from tkdsl.ir.core import Op, Value
from tkdsl.lowering.fusion.cost_model.array_costs import matmul_seconds, memory_rent
from tkdsl.lowering.fusion.sizing import Sizing, element_count

# Shallower matmuls are recomputed on chip, so that attention's memory stays linear in its length.
DEEPEST_SCORES = 256
DEEPEST_OTHERS = 128


def worth_saving(matmuls: Mapping[Op, Value], primal: Sequence[Op], sizing: Sizing) -> list[Op]:
    """The matmuls that take longer than writing and reading the values that they map to, and paying for the memory."""
    chosen: list[Op] = []
    nbytes, seconds, best = 0, 0.0, 0.0
    for op, saved in matmuls.items():
        if _is_shallow(op, primal, sizing):
            continue
        elements = sizing.typical(element_count(saved))
        more = nbytes + elements * saved.dtype.itemsize, seconds + matmul_seconds(op, elements, sizing)
        if (gain := _gain(*more, sizing)) > best:
            chosen.append(op)
            (nbytes, seconds), best = more, gain
    return chosen


def _gain(nbytes: int, seconds: float, sizing: Sizing) -> float:
    return seconds - 2 * nbytes / sizing.chip.rates.memory - memory_rent(nbytes, sizing, lambda: seconds)


def _is_shallow(matmul: Op, primal: Sequence[Op], sizing: Sizing) -> bool:
    depth = matmul.operands[0].shape[-1]
    if sizing.likely_at_most(depth, DEEPEST_OTHERS):
        return True
    derived = forward_slice([matmul.result], primal, lambda op: op.name != "dot", operands_of)
    return any(value.made_by("reduce") for value in derived) and sizing.likely_at_most(depth, DEEPEST_SCORES)
