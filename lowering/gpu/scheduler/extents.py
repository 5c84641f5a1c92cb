"""What the sizes of a call or a signature make of a grid: its trip counts, how full its tiles are, and its arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from statistics import fmean

from tkdsl.ir.analysis.loop_lengths import loaded_ranges, typical_length
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import LoopAxis, Op
from tkdsl.ir.sizes import Size, Symbol, divide_up, symbols
from tkdsl.lowering.gpu.memory.accesses import is_access, is_held
from tkdsl.lowering.memo import memoized

SAMPLES = 8  # of the iterations round a loop whose length varies

Steps = Mapping[Symbol, int]  # by each tile's size


class Extents:
    def __init__(self, grid: Op, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        axes = [axis for op in grid.walk() for axis in op.axes]
        self._loaded = loaded_ranges(grid, assumptions)
        self._stated = {op.axes[0]: op["typical_length"] for op in grid.walk() if "typical_length" in op.attributes}
        self._followed = {axis: [] if axis in self._stated else _followed(axis, axes) for axis in axes}
        self._tiled: dict[Size, LoopAxis] = {axis.tile_size.size: axis for axis in axes if axis.tile_size}
        self.lengths = {axis: self._stated.get(axis, typical_length(axis, assumptions, self._loaded)) for axis in axes}
        accessed = {op.operands[0] for op in grid.walk() if is_access(op) and not is_held(op.operands[0])}
        self.array_bytes = {x: max(assumptions.typical(math.prod(x.shape)), 1) * x.dtype.itemsize for x in accessed}
        for load in (op for op in grid.walk() if "encoding" in op.attributes):  # Its extra moves with its values.
            both = (max(assumptions.typical(math.prod(x.shape)), 1) * x.dtype.itemsize for x in load.operands)
            self.array_bytes[load.operands[0]] = sum(both)
        self._mean_trips, self.longest = cache(self._mean_trip_count), memoized(self._longest)
        self._sampled_lengths = cache(self._sample_lengths)

    def trip_count(self, axis: LoopAxis, steps: Steps) -> float:
        """The mean, where it varies from one iteration of the enclosing loops to another."""
        step = _step(axis, steps)
        if not (followed := self._followed[axis]):
            return divide_up(self.lengths[axis], step)
        return self._mean_trips(axis, step, tuple(_step(outer, steps) for outer in followed))

    def _mean_trip_count(self, axis: LoopAxis, step: int, outer_steps: tuple[int, ...]) -> float:
        lengths = self._sampled_lengths(axis, outer_steps)
        return max(fmean([divide_up(length, step) for length in lengths or [0]]), 1 / SAMPLES)

    def longest_over_mean(self, axis: LoopAxis, steps: Steps) -> float:
        """Loops that start alike touch together what the longest does, such as the last row's under a causal mask."""
        followed = self._followed[axis]
        if not followed or any(outer.position in symbols(axis.range.start) for outer in followed):
            return 1
        lengths = self._sampled_lengths(axis, tuple(_step(outer, steps) for outer in followed))
        return 1 + (max(lengths) - min(lengths)) / fmean(lengths) * SAMPLES / (2 * SAMPLES - 2) if any(lengths) else 1

    def _longest(self, size: Size) -> float:
        """How much of a tile's axis the arrays can fill, however long it is. Infinite where it cannot tell."""
        if (axis := self._tiled.get(size)) is None:
            return self._typical_size(size)
        return math.inf if self._followed[axis] else max(self.lengths[axis], 1)

    def filled(self, size: Size, steps: Steps) -> float:
        """The mean length of a tile's axis without its padding."""
        axis = self._tiled.get(size)
        return max(self.longest(size) / (max(self.trip_count(axis, steps), 1) if axis else 1), 1)

    def _typical_size(self, size: Size) -> float:
        is_known = self.assumptions.peek(size) is not None
        return max(self.assumptions.typical(size), 1) if is_known else math.inf

    def _sample_lengths(self, axis: LoopAxis, outer_steps: tuple[int, ...]) -> list[int]:
        """Its length at evenly spread iterations of the loops that it follows, each taken in an order of its own."""
        lengths = []
        for sample in range(SAMPLES):
            given = dict(self._loaded)
            for depth, (outer, step) in enumerate(zip(self._followed[axis], outer_steps)):
                if not (length := typical_length(outer, self.assumptions, given)):
                    break
                fraction = (sample * (2 * depth + 1) % SAMPLES + 0.5) / SAMPLES
                done = int(fraction * divide_up(length, step)) * step
                given[outer.position] = self.assumptions.typical(outer.range.start, given) + done
                if outer.tile_size:
                    given[outer.tile_size] = max(min(step, length - done), 1)
            else:
                lengths.append(typical_length(axis, self.assumptions, given))
        return lengths


def _step(axis: LoopAxis, steps: Steps) -> int:
    return steps[axis.tile_size] if axis.tile_size else axis.range.step or 1


def _followed(axis: LoopAxis, axes: list[LoopAxis]) -> list[LoopAxis]:
    """The enclosing axes that its length depends on, as a causal loop's does on its row, from the outermost."""
    mentioned, found = set(symbols(axis.range.stop - axis.range.start)), []
    for outer in reversed(axes):
        if mentioned & {outer.position, outer.tile_size}:
            found.append(outer)
            mentioned.update(symbols(outer.range.start), symbols(outer.range.stop))
    return found[::-1]
