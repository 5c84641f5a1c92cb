"""Prices the sorting of a row that a tile holds, in elementwise ops on 32 bits for each element."""

from __future__ import annotations

from tkdsl.ir.ops.sorting import DIGIT_BITS, network_steps
from tkdsl.ir.sizes import divide_up
from tkdsl.lowering.chip import Chip

STEP_OPS = 3  # for each 32 bits, in one step of a sorting network
DIGIT_OPS = 48  # for one digit of a radix sort in cache
FILTER_OPS = 24  # to bound the k-th word of a row in cache, and drop those beyond it


def tile_sort_ops(length: int, count: int, itemsize: int, key_bits: int, chip: Chip) -> float:
    """Only the first `count` are wanted."""
    if not chip.sorts_in_cache:
        padded = 1 << (length - 1).bit_length()
        return len(network_steps(padded)) * STEP_OPS * itemsize / 4 * padded / length
    whole = min(DIGIT_OPS * divide_up(key_bits, DIGIT_BITS), 2 * length)  # A short row ranks each word among all.
    return min(whole, FILTER_OPS + whole * 3.5 * count / length)
