"""Prices a convolution as an implicit GEMM and as a direct loop, with its channels first and last.

With channels first, vectors run along the pixels, and the weights are read as they lie. With channels last they run
along the channels, which a GPU needs to copy whole rows, and a direct loop needs if the image's rows are short.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tkdsl.ir.sizes import round_up
from tkdsl.lowering.chip import Chip

LANES = 8
FEW_PIXELS = 256  # that leave a matmul's tile part empty, unless it runs on into the next image
# These are counted in the multiply-adds of a float32 matmul.
GATHERED = 4  # an element of the image, into a matmul's operand
TRANSPOSED = 12  # an element
DIRECT = 2.5  # a multiply-add of a direct loop, which loads both its factors
ROW_SET_UP = 24  # elements that a direct loop could do in the time that it takes to start a row
UNALIGNED = 4  # how much slower a GPU's matmul is if it cannot copy whole rows of its operands ahead
SMALLEST_MMA = 16, 64  # the depth and width that tensor cores are paid for


class Layout(Enum):
    """The order of an image's axes in memory."""

    CHANNELS_FIRST = auto()
    CHANNELS_OUTERMOST = auto()  # before the batch, so that each channel's pixels are one run
    CHANNELS_LAST = auto()

    def order(self, rank: int) -> list[int]:
        """The axes of `[B, C, ...]`, outermost first."""
        if self is Layout.CHANNELS_LAST:
            return [0, *range(2, rank), 1]
        return [1, 0, *range(2, rank)] if self is Layout.CHANNELS_OUTERMOST else list(range(rank))


class Problem(NamedTuple):
    """The sizes of a convolution. Channels are counted for one group, and `pixels` are those that meet every tap."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    taps: int
    pixels: Sequence[int]
    source: int  # the elements of the image that it reads
    is_narrow: bool  # whether tensor cores take its operands

    @staticmethod
    def of(x: Sequence[int], weight: Sequence[int], y: Sequence[int], transposed: bool, is_narrow: bool) -> Problem:
        """From the shapes of the input, weight and output of the convolution that is not transposed."""
        groups, source = max(x[1] // weight[1], 1), math.prod(y if transposed else x)
        channels = (weight[0] // groups, weight[1]) if transposed else (weight[1], weight[0] // groups)
        return Problem(y[0], groups, *channels, math.prod(weight[2:]), y[2:], source, is_narrow)

    @property
    def all_pixels(self) -> int:
        return self.batch * math.prod(self.pixels)

    def is_direct(self, is_last: bool, chip: Chip) -> bool:
        return self._direct_work(is_last) < self._matmul_work(is_last, chip)

    def work(self, is_last: bool, chip: Chip) -> float:
        """Its time, in the multiply-adds of a float32 matmul."""
        return min(self._direct_work(is_last), self._matmul_work(is_last, chip))

    def is_worth_transposing(self, is_last: bool, chip: Chip) -> bool:
        """Whether to copy an input into the other layout first."""
        copy = TRANSPOSED * self.source + chip.rates.launch_seconds * chip.rates.matmul
        return self.work(not is_last, chip) + copy < self.work(is_last, chip)

    def _direct_work(self, is_last: bool) -> float:
        row = max(self.groups * self.outputs if is_last else self.pixels[-1], 1)
        terms = self.all_pixels * self.groups * self.inputs * self.outputs * self.taps
        return DIRECT * terms * (round_up(row, LANES) + ROW_SET_UP) / row

    def _matmul_work(self, is_last: bool, chip: Chip) -> float:
        rates, pixels, depth = chip.rates, self.all_pixels, self.groups * self.inputs * self.taps
        if rates.tensor_cores:
            inputs, outputs = map(round_up, (self.inputs, self.outputs), SMALLEST_MMA)
            share = rates.matmul / rates.tensor_cores if self.is_narrow else 1
            return self.groups * inputs * outputs * self.taps * pixels * share * (1 if is_last else UNALIGNED)
        if not is_last:
            return depth * round_up(pixels, LANES) * (max(self.outputs, 4) + GATHERED)
        short = max(LANES / max(self.inputs, 1), 1) if self.taps > 1 else 0
        packing = TRANSPOSED * self.outputs * (2 if self.taps > 1 else 1)
        return depth * (pixels * (round_up(self.outputs, LANES) + GATHERED * short) + packing)


def prefers_channels_last(problems: Iterable[Problem], chip: Chip) -> bool:
    """For the images that pass between these convolutions."""
    return sum(problem.work(True, chip) - problem.work(False, chip) for problem in problems) < 0


def layout_for(shape: Sequence[int], is_last: bool) -> Layout:
    if is_last:
        return Layout.CHANNELS_LAST
    return Layout.CHANNELS_OUTERMOST if shape[0] > 1 and math.prod(shape[2:]) < FEW_PIXELS else Layout.CHANNELS_FIRST
