"""Chooses the large matmuls that the forward pass saves, because the backward pass would be slow to repeat them."""

from __future__ import annotations

from collections.abc import Mapping

from tkdsl.ir.core import Op, Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.cost_model.array_costs import matmul_seconds
from tkdsl.lowering.fusion.sizing import Sizing, byte_count

DEEPEST_ON_CHIP = 256  # Up to this depth a tile is recomputed where it is used, as attention's scores are.


def worth_saving(matmuls: Mapping[Op, Value], sizing: Sizing) -> list[Op]:
    """The matmuls that take longer than writing and reading the values that they map to, as far as memory allows.

    Together those may take as much as a step of training holds anyway: the arguments, the results and their gradients.
    """
    chosen: list[Op] = []
    room: Size = 2 * sizing.given_bytes
    for op, saved in matmuls.items():
        if sizing.likely_at_most(op.operands[0].shape[-1], DEEPEST_ON_CHIP):
            continue
        is_quicker = 2 * saved.dtype.itemsize / sizing.chip.rates.memory < matmul_seconds(op, 1, sizing)
        if is_quicker and sizing.assumptions.is_at_most(byte_count(saved) - room, 0):
            chosen.append(op)
            room -= byte_count(saved)
    return chosen
