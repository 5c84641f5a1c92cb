"""Prices the methods by which a `topk` can find the first k elements of each row, and chooses one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import NamedTuple

from tkdsl.ir.ops.sorting import DIGIT_BITS, LONGEST_SORT
from tkdsl.ir.sizes import divide_up
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.partition.materialization import MAX_REDUCTIONS
from tkdsl.lowering.fusion.sorting.tile_costs import ROW_ELEMENTS, tile_sort_ops

# Counted in elementwise ops on 32 bits, for each element.
KEY_OPS = 8  # to make its key
GATHER_OPS = 24
MINIMUM_OPS = 8  # to find the least word after a given one

STREAMED_TILE = (16, 256)  # the rows and columns that a streaming loop examines at once
SECTOR_BYTES = 32


class Method(Enum):
    SORT = "selects by sorting each row"
    MINIMA = "selects by one reduction for each element"
    GROUPS = "selects among groups of {} by their best elements, and then within the chosen groups"
    STREAM = "carries the best so far through a loop"


class Choice(NamedTuple):
    seconds: float
    method: Method
    group: int = 0  # the length of each


@dataclass(frozen=True)
class Problem:
    """What the methods for one `topk` share."""

    chip: Chip
    rows: int
    longest_row: int  # that a tile can hold here
    is_launched: bool  # Otherwise it lies in a grid, where a loop takes the place of each launch.

    @property
    def launch_seconds(self) -> float:
        return self.chip.rates.launch_seconds if self.is_launched else self.chip.rates.iteration_seconds

    def choose(self, length: int, k: int, bits: int, rereading: float, may_stream: bool) -> Choice:
        """`rereading` is what it costs to go over the rows more than once, beyond loading them again."""
        options = list(self._options(length, min(k, length), bits, rereading))
        if may_stream:
            options.append(Choice(self._streaming(length, k, bits), Method.STREAM))
        return min(options, key=lambda choice: choice.seconds)

    def _options(self, length: int, k: int, bits: int, rereading: float) -> Iterator[Choice]:
        if length <= LONGEST_SORT:
            yield Choice(self._sorting(length, k, bits) + rereading, Method.SORT)
            if 0 < k <= min(length // 2, MAX_REDUCTIONS) and bits <= 32:
                yield Choice(self._minima(length, k, bits, rereading), Method.MINIMA)
        for group in (1 << bit for bit in range(1, (length // max(2 * k, 1)).bit_length() if k > 1 else 0)):
            yield Choice(self._groups(length, k, bits, group) + rereading, Method.GROUPS, group)

    def _arithmetic(self, ops: float) -> float:
        """Of work that one worker does for each row."""
        return max(self.rows, self.chip.workers) * ops / self.chip.rates.arithmetic

    def _sweep(self, length: int, ops: float, nbytes: float) -> float:
        """Of a launch that shares out its elements, with this many ops and bytes for each."""
        rates = self.chip.rates
        return self.launch_seconds + self.rows * length * (ops / rates.arithmetic + nbytes / rates.memory)

    def _sorting(self, length: int, k: int, bits: int, has_positions: bool = True) -> float:
        if bits > 32:
            return (
                self._sorting(length, length, 32) + self._sorting(length, k, 32) + self._sweep(length, GATHER_OPS, 16)
            )
        chip, itemsize = self.chip, 4 if not has_positions or bits + length.bit_length() < 32 else 8
        if length <= chip.longest_sort(itemsize) and (chip.sorts_in_cache or length <= self.longest_row):
            return self._arithmetic(length * (2 * KEY_OPS + tile_sort_ops(length, k, itemsize, bits, chip)))
        tile = chip.longest_row // 8
        ops = tile_sort_ops(tile, tile, 4, DIGIT_BITS, chip) + 3 * GATHER_OPS
        one_pass = 2 * self.launch_seconds + self._sweep(length, ops, 4 * itemsize)
        return divide_up(bits, DIGIT_BITS) * one_pass + self._sweep(length, 2 * KEY_OPS, 2 * itemsize)

    def _minima(self, length: int, k: int, bits: int, rereading: float) -> float:
        if length <= (self.chip.longest_matmul_axis if rereading else self.longest_row):
            return self._arithmetic(length * 2 * KEY_OPS + k * (length + ROW_ELEMENTS) * MINIMUM_OPS)
        again = self._sweep(length, 2 * KEY_OPS + MINIMUM_OPS, bits / 8)
        return k * again - self._sweep(length, 0, bits / 8) + (rereading if k > 1 else 0)

    def _groups(self, length: int, k: int, bits: int, group: int) -> float:
        count = divide_up(length, group)
        minima = self._sweep(length, KEY_OPS + ROW_ELEMENTS / group, 8 / group)
        gathering = self._sweep(k * group, GATHER_OPS, max(bits / 8, SECTOR_BYTES / group))
        in_order = self._sorting(k, k, count.bit_length(), has_positions=False)
        return minima + _least(self, count, k, bits) + in_order + gathering + _least(self, k * group, k, bits)

    def _streaming(self, length: int, k: int, bits: int) -> float:
        """In random order, the i-th element is among the best k so far with probability k / i."""
        rows, columns = STREAMED_TILE
        replacements = k * (2 + math.log(max(length / k, 1)))
        each = 4 * MINIMUM_OPS * (min(length, columns) + k + 2 * ROW_ELEMENTS)
        ops = (length * (KEY_OPS + MINIMUM_OPS) + replacements * each) * max(bits / 32, 1)
        return self.launch_seconds + self._arithmetic(ops) * max(rows * (self.chip.workers - 1) / self.rows, 1)


@cache
def _least(problem: Problem, length: int, k: int, bits: int) -> float:
    return problem.choose(length, k, bits, 0, may_stream=False).seconds
