"""Occupancy estimates: whether a launch fills the machine, and how many ways to split its work if it does not."""

from __future__ import annotations

from tkdsl.ir.sizes import Size, ceil_divide
from tkdsl.lowering.fusion.sizing import Sizing

TYPICAL_TILE = 64


def leaves_idle(blocks: Size, sizing: Sizing) -> bool:
    return sizing.likely_at_most(blocks, sizing.chip.workers // 2)


def parts_to_fill(blocks: Size, sizing: Sizing) -> int:
    """Returns the split factor that gives each SM or core about two blocks."""
    return 2 * sizing.chip.workers // sizing.rounded_up(blocks)


def chunk_length(length: Size, count: Size, granule: int) -> Size:
    """Returns the length of each of `count` chunks that cover `length`, rounded up to a multiple of `granule`."""
    return ceil_divide(length, count * granule) * granule
