"""The search space of one grid: the tile sizes, warp counts and partitions that the kernel and the user leave open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.errors import ArgumentError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import LoopAxis, Op
from tkdsl.ir.dtypes import float32
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops.tile_lists import block_lengths
from tkdsl.ir.sizes import Size, as_symbol, bounds
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.partition import MmaPartition, suits_tensor_cores
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of, mma_granules
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.performance_warnings import note_performance_warning
from tkdsl.lowering.schedule import Schedule, named_tiles, tile_symbol

MATMUL_TILES = (16, 32, 64, 128, 256)
THIN_TILES = (4, 8)
FINE_STEP = MATMUL_TILES[0]
PLAIN_TILES = tuple(1 << i for i in range(13))


class SearchSpace:
    def __init__(self, grid: Op, pin: Schedule, assumptions: Assumptions, machine: Machine) -> None:
        self.grid, self.pin, self.assumptions, self.machine = grid, pin, assumptions, machine
        self.axes = named_tiles(grid)
        steps = {name: axis.range.step or pin.tiles.get(name) for name, axis in self.axes.items()}
        self.fixed = {name: step for name, step in steps.items() if step}
        self.matmuls = matmuls_of(grid)
        self.pinned_plans = None if pin.products is None else list(map(MmaPartition.named, pin.products))
        self.on_tensor_cores = self._tensor_core_matmuls()
        self._packed_units: dict[Size | None, int] = {}  # so that packed rows start on a vector's boundary
        for load in (op for op in grid.walk() if "bits" in op.attributes and self.on_tensor_cores):
            size, fields = load["extent"][load["packed_axis"]], math.lcm(8 * VECTOR_BYTES, load["bits"]) // load["bits"]
            self._packed_units[size] = math.lcm(self._packed_units.get(size, 1), fields)
        self._blocks = block_lengths(grid)  # Only tiles that divide these can be skipped.
        self.thin_axes = self._thin_axes()
        self.open_tiles = {name: self._tile_choices(axis) for name, axis in self.axes.items() if name not in self.fixed}

    def _tensor_core_matmuls(self) -> list[Op]:
        capable = [dot for dot in self.matmuls if self._can_use_tensor_cores(dot)]
        if self.pinned_plans is None:
            for dot in (dot for dot in self.matmuls if dot not in capable):
                _warn_of_slow_matmul(dot)
            return capable
        if len(self.pinned_plans) != len(self.matmuls):
            message = f"the schedule plans {len(self.pinned_plans)} matmuls, but this grid has {len(self.matmuls)}"
            raise ArgumentError(message, self.grid.location, "give one plan for each, in order")
        if not self.machine.tensor_memory and any(plan.in_tensor_memory for plan in self.pinned_plans):
            message = f"the schedule plans a matmul by `tcgen05`, which {self.machine.arch} does not have"
            raise ArgumentError(message, self.grid.location, "leave that word out of its `products`")
        chosen = [dot for dot, plan in zip(self.matmuls, self.pinned_plans) if plan.uses_tensor_cores]
        for dot in (dot for dot in chosen if dot not in capable):
            raise ArgumentError("this matmul cannot use the tensor cores", dot.location, 'plan it as "scalar"')
        return chosen

    def _can_use_tensor_cores(self, dot: Op) -> bool:
        """An MMA multiplies one pair of matrices, so each batch axis must be able to have tiles of 1."""
        matrix_sizes = {size for other in self.matmuls for x in other.operands for size in x.shape[-2:]}
        free = {tile_symbol(a) for name, a in self.axes.items() if self.fixed.get(name, a.range.multiple_of) == 1}
        batch = [size for size in dot.result.shape[:-2] if size != 1]
        return suits_tensor_cores(dot) and all(as_symbol(n) in free and n not in matrix_sizes for n in batch)

    def _tile_choices(self, axis: LoopAxis) -> list[int]:
        size = tile_symbol(axis).size
        if any(size in dot.result.shape[:-2] for dot in self.on_tensor_cores):
            return [1]
        multiplied = any(size in x.shape[-2:] for dot in self.matmuls for x in dot.operands)
        choices = MATMUL_TILES if multiplied else PLAIN_TILES
        if any(op.name == "alloc_shared" for op in self.grid.body.ops):  # Held rows leave few blocks to hide latency.
            choices = (*choices, 2 * choices[-1])
        if block := self._blocks.get(axis.tile_size):
            return [n for n in choices if block % n == 0]
        length = max(bounds(axis.range.stop - axis.range.start)[1], 1)
        if length >= choices[-1]:
            return [*THIN_TILES, *choices] if axis in self.thin_axes else list(choices)
        covering = math.ceil(length / FINE_STEP) * FINE_STEP if multiplied else min(n for n in choices if n >= length)
        return [*(n for n in choices if n < length), covering]

    def _thin_axes(self) -> list[LoopAxis]:
        """The two sides of a lone matmul, if both are so short that tiles sized for MMAs would be mostly padding."""
        if len(self.matmuls) != 1 or self.on_tensor_cores:
            return []
        sides = [axis for axis in self.axes.values() if tile_symbol(axis).size in self.matmuls[0].result.shape[-2:]]
        lengths, assumptions = [axis.range.stop - axis.range.start for axis in sides], self.assumptions
        if len(sides) != 2 or any(assumptions.peek(n) is None or assumptions.typical(n) >= FINE_STEP for n in lengths):
            return []
        return sides if all(assumptions.is_at_most(n, THIN_TILES[-1]) for n in lengths) else []

    def nearest(self, name: str, size: int) -> int:
        return min(self.open_tiles[name], key=lambda n: abs(n - size))

    def fine_tiles(self, name: str, size: int) -> list[int]:
        """The sizes near `size` between the powers of two. Only the tensor cores take them without padding."""
        sizes, symbol = self.open_tiles[name], tile_symbol(self.axes[name]).size
        is_multiplied = any(symbol in x.shape[-2:] for dot in self.on_tensor_cores for x in dot.operands)
        if not is_multiplied or as_symbol(symbol) in self._blocks:
            return []
        return [n for n in range(sizes[0], sizes[-1], FINE_STEP) if size / 2 < n < 2 * size]

    @property
    def warps(self) -> Sequence[int]:
        legal, usual = ((4, 8, 12), (8, 4, 12)) if self.on_tensor_cores else ((1, 2, 4, 8, 16, 32), (4, 8, 16, 32))
        if self.pin.warps not in (None, *legal):
            hint = f"this grid can use {', '.join(map(str, legal))}"
            raise ArgumentError(f"the schedule asks for {self.pin.warps} warps", self.grid.location, hint)
        return [self.pin.warps] if self.pin.warps else [n for n in usual if n > 4 or not self.pin.pingpong]

    @staticmethod
    def plans(warps: int, in_tensor_memory: bool) -> list[MmaPartition]:
        splits = ["rows"]
        if warps != 4:
            splits += ["columns"] if in_tensor_memory else ["columns", "whole"]
        return [MmaPartition(split, swapped, in_tensor_memory) for split in splits for swapped in (False, True)]

    def plans_near(self, plan: MmaPartition, warps: int) -> list[MmaPartition]:
        """Those by the same instruction, and the same one by the other instruction."""
        other = replace(plan, in_tensor_memory=not plan.in_tensor_memory)
        can_change = self.machine.tensor_memory and plan.split != "whole"
        return [*self.plans(warps, plan.in_tensor_memory), *([other] if can_change else [])]

    def rounded(self, wanted: dict[str, int], plans: Sequence[MmaPartition], warps: int) -> dict[str, int]:
        """Every tile's size. An open size grows to fill the padding that the MMA partitions would add to it."""
        granules = mma_granules(self.matmuls, plans, warps)

        def grown(name: str, axis: LoopAxis) -> int:
            size = tile_symbol(axis).size
            unit = math.lcm(granules.get(size, 1), self._packed_units.get(size, 1), axis.range.multiple_of)
            length = math.ceil(wanted[name] / unit) * unit
            return wanted[name] if self._blocks.get(axis.tile_size, length) % length else length

        return {name: self.fixed.get(name) or grown(name, axis) for name, axis in self.axes.items()}


def _warn_of_slow_matmul(dot: Op) -> None:
    """A float32 matmul is what the user asked for, so it warns only if an operand was widened from 16 bits."""
    casts = [Arranged.of(operand).source.made_by("cast") for operand in dot.multiplicands]
    narrow = [cast.operands[0].dtype for cast in casts if cast and cast.operands[0].dtype.is_narrow_float]
    if suits_tensor_cores(dot):
        hint = "make its batch axes grid axes, so that each tile is one matrix"
    elif narrow and dot.operands[0].dtype is float32:
        hint = f"an operand is widened to float32; give both as `.astype(tk.{narrow[0]})`, if that can hold them"
    else:
        return
    note_performance_warning("this matmul misses the tensor cores", dot.location, hint)
