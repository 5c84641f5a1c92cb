"""How large a grid's tiles are under one schedule, and the registers and shared memory that they take."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from tkdsl.ir.core import Op, Value
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.products import Plan
from tkdsl.lowering.gpu.roles import ring_depth
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.profile import Profile
from tkdsl.lowering.schedule.shapes import padded_tiling, product_granules

LANES_PER_ROW = 4  # of an accumulator
SPARE_SHARED_BYTES = 2048  # for barriers, alignment and reductions


class Footprint:
    def __init__(self, profile: Profile, warps: int, steps: Mapping[Symbol, int], plans: Sequence[Plan]) -> None:
        self.profile = profile
        self.steps = steps
        self.plans = dict(zip(profile.products, plans))
        self.threads = warps * WARP
        self.warpgroups = max(self.threads // WARPGROUP, 1)
        tiling = padded_tiling(steps, profile.sizes, product_granules(profile.products, plans, warps))
        self.capacity = {size: tiling.capacity(size) for size in profile.sizes}
        self.stashed = {
            View.of(dot.operands[side]).source for dot in self.plans for side in (0, 1) if self._is_stashed(dot, side)
        }
        on_tensor_cores = ((dot, plan) for dot, plan in self.plans.items() if plan.uses_tensor_cores)
        self._row_sizes = {dot.result.shape[plan.swapped - 2] for dot, plan in on_tensor_cores}

    def elements(self, value: Value) -> int:
        return math.prod(self.capacity[size] for size in value.shape)

    def bytes(self, value: Value) -> int:
        return self.elements(value) * value.dtype.itemsize

    def copies(self, value: Value) -> int:
        holder = self.profile.holders.get(value)
        return self.warpgroups if holder and self.plans[holder].split == "whole" else 1

    def is_swapped(self, matrix: Value, holder: Op) -> bool:
        """Whether the rows of `matrix` lie along the columns of the accumulator whose layout it takes."""
        return self.plans[holder].swapped == self.profile.orientations.same_way_up(matrix, holder)

    def _is_stashed(self, dot: Op, side: int) -> bool:
        """Whether the consumers must write this operand to shared memory."""
        profile, plan, operand = self.profile, self.plans[dot], dot.operands[side]
        source, holder = View.of(operand).source, profile.holders[operand]
        if source in profile.received:
            return False
        is_a = plan.uses_tensor_cores and side == plan.swapped
        if not is_a or profile.homes.get(source) is not profile.homes[dot.result]:
            return True
        if holder is None:
            return plan.split == "columns"
        spread_alike = self.warpgroups == 1 or self.plans[holder].split == ("rows" if plan.split == "rows" else "whole")
        return self.is_swapped(operand, holder) != plan.swapped or not spread_alike

    def _registers(self, value: Value) -> float:
        words, elements = max(value.dtype.itemsize, 2) / 4, self.elements(value)
        long_axes = [size for size in value.shape if size != 1]
        if len(long_axes) != 1:
            return max(elements * self.copies(value) / self.threads * words, 1)
        if not self.profile.uses_tensor_cores:
            return max(elements / self.threads, min(elements, 4)) * words
        # A statistic is repeated wherever the accumulator has its row, or its column.
        spread = self.threads / LANES_PER_ROW if long_axes[0] in self._row_sizes else LANES_PER_ROW
        return elements / spread * max(words, 1)

    def peak_registers(self, live_sets: Collection[frozenset[Value]]) -> float:
        each = {value: self._registers(value) for value in frozenset().union(*live_sets)}
        return max((sum(each[value] for value in live) for live in live_sets), default=0)

    def shared_bytes(self, depth: int) -> int:
        rings = sum(self.bytes(value) * ring_depth(loops, depth) for value, loops in self.profile.received.items())
        return rings + sum(map(self.bytes, self.stashed)) + SPARE_SHARED_BYTES
