"""Prices the sorting of a row that a tile holds, in elementwise ops on 32 bits for each element."""

from __future__ import annotations

from tkdsl.ir.ops.sorting import DIGIT_BITS, network_steps
from tkdsl.ir.sizes import divide_up
from tkdsl.lowering.chip import Chip

STEP_OPS = 3  # for each 32 bits, in one step of a sorting network
COUNT_OPS = 4  # to compare a key and count it, at the rate of integers
SEARCH_OPS = 12  # for one step of a binary search in a tile
ROW_ELEMENTS = 48  # Finishing a row's reduction takes as long as reducing this many elements.
DIGIT_OPS = 48  # for one digit of a radix sort in cache
CALL_OPS = 800  # for each row in cache: the calls, and the mispredicted ends of their loops
FILTER_OPS = 24  # to bound the k-th word of a row in cache, and drop those beyond it


def network_ops(length: int, itemsize: int) -> float:
    padded = 1 << (length - 1).bit_length()
    return len(network_steps(padded)) * STEP_OPS * itemsize / 4 * padded / length


def radix_selection_ops(length: int, count: int, itemsize: int, key_bits: int) -> float:
    """A count for each bit and two for the scan; then each word that is kept is searched for, and sorted."""
    counting = (key_bits + 2) * COUNT_OPS * (1 + ROW_ELEMENTS / length)
    return counting + (length.bit_length() * SEARCH_OPS + network_ops(max(count, 1), itemsize)) * count / length


def tile_sort_ops(length: int, count: int, itemsize: int, key_bits: int, chip: Chip) -> float:
    """Only the first `count` are wanted."""
    if not chip.sorts_in_cache:
        return min(network_ops(length, itemsize), radix_selection_ops(length, count, itemsize, key_bits))
    whole = min(DIGIT_OPS * divide_up(key_bits, DIGIT_BITS), 2 * length)  # A short row ranks each word among all.
    return min(whole, FILTER_OPS + whole * 3.5 * count / length) + CALL_OPS / length
