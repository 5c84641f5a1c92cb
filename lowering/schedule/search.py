"""Chooses a GPU schedule for a grid, by changing one decision at a time for as long as the estimate improves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tkdsl.errors import ArgumentError, CompileError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import LoopAxis, Op
from tkdsl.ir.dtypes import promote
from tkdsl.ir.layouts import WARP
from tkdsl.ir.sizes import Size, Symbol, as_symbol, bounds
from tkdsl.lowering.cliffs import note_cliff
from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.gpu.products import DEPTH, Plan
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.estimate import Estimate, Estimator
from tkdsl.lowering.schedule.schedule import Schedule, named_tiles, tile_symbol
from tkdsl.lowering.schedule.shapes import product_granules, products_of

CONSUMER_WARPS, PLAIN_WARPS = (8, 4), (4, 8, 16, 32)
PRODUCT_TILES = (16, 32, 64, 128, 256)
PLAIN_TILES = tuple(1 << i for i in range(13))
PRODUCT_STARTS = ((128, "rows"), (64, "swapped rows"), (32, "columns"))  # for every tile, and every family of products
PLAIN_STARTS = ((64, "scalar"), (1, "scalar"))
HOPELESS_SPILL = 8  # times the registers that a thread has; beyond this, even compiling takes minutes


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    estimate: Estimate

    def changed(self, **decisions: Any) -> Candidate:
        return Candidate(replace(self.schedule, **decisions), self.estimate)


def rank_schedules(grid: Op, pin: Schedule, assumptions: Assumptions, machine: Machine) -> list[Candidate]:
    """The schedules that were tried, best first. Those that exceed a limit come last, by how far."""
    search = _Search(grid, pin, assumptions, machine)
    for warps in search.warp_choices():
        for tile, plan in PRODUCT_STARTS if search.on_tensor_cores else PLAIN_STARTS:
            search.descend(warps, tile, Plan.named(plan))
    ranked = sorted(search.tried.values(), key=lambda c: (c.estimate.excess, c.estimate.cycles))
    best = ranked[0].estimate
    if best.registers > HOPELESS_SPILL * best.register_limit:
        raise CompileError(
            f"this grid's tiles need about {best.registers:,} registers per thread, and {machine.arch} has "
            f"{best.register_limit}",
            grid.location,
            "use smaller tiles, or walk whole axes with `tk.tiles`",
        )
    return ranked


class _Search:
    def __init__(self, grid: Op, pin: Schedule, assumptions: Assumptions, machine: Machine) -> None:
        self.pin, self.machine = pin, machine
        self.tiles = named_tiles(grid)
        self.fixed = {name: step for name, a in self.tiles.items() if (step := a.range.step or pin.tiles.get(name))}
        self.products = products_of(grid)
        self.pinned_plans = None if pin.products is None else list(map(Plan.named, pin.products))
        self.on_tensor_cores = self._tensor_core_products(grid)
        self.estimator = Estimator(grid, self.on_tensor_cores, assumptions, machine)
        self.tried: dict[Schedule, Candidate] = {}

    def _tensor_core_products(self, grid: Op) -> list[Op]:
        capable = [
            dot for dot in self.products if dot.operands[0].dtype.is_narrow_float and self._batch_can_be_one(dot)
        ]
        if self.pinned_plans is None:
            for dot in self.products:
                if dot not in capable:
                    _note_slow_product(dot)
            return capable
        if len(self.pinned_plans) != len(self.products):
            message = f"the schedule plans {len(self.pinned_plans)} products, but this grid has {len(self.products)}"
            raise ArgumentError(message, grid.location, "give one plan for each, in order")
        chosen = [dot for dot, plan in zip(self.products, self.pinned_plans) if plan.uses_tensor_cores]
        for dot in (dot for dot in chosen if dot not in capable):
            raise ArgumentError("this product cannot use the tensor cores", dot.location, 'plan it as "scalar"')
        return chosen

    def _batch_can_be_one(self, dot: Op) -> bool:
        matrix_sizes = {size for other in self.products for x in other.operands for size in x.shape[-2:]}
        free = {tile_symbol(a) for name, a in self.tiles.items() if self.fixed.get(name, a.range.multiple_of) == 1}
        return all(
            size == 1 or (as_symbol(size) in free and size not in matrix_sizes) for size in dot.result.shape[:-2]
        )

    def warp_choices(self) -> Sequence[int]:
        legal = (
            (4, 8, 12) if self.on_tensor_cores else [1 << i for i in range(6) if WARP << i <= self.machine.most_threads]
        )
        if self.pin.warps is None:
            return CONSUMER_WARPS if self.on_tensor_cores else PLAIN_WARPS
        if self.pin.warps not in legal:
            hint = f"this grid can use {', '.join(map(str, legal))}"
            raise ArgumentError(f"the schedule asks for {self.pin.warps} warps", self.estimator.grid.location, hint)
        return [self.pin.warps]

    def _tile_choices(self, axis: LoopAxis) -> list[int]:
        size: Size = tile_symbol(axis).size
        if any(size in dot.result.shape[:-2] for dot in self.on_tensor_cores):
            return [1]
        multiplied = any(size in x.shape[-2:] for dot in self.products for x in dot.operands)
        choices = list(PRODUCT_TILES if multiplied else PLAIN_TILES)
        length = bounds(axis.range.stop - axis.range.start)[1]
        if length < choices[-1]:  # one tile may cover it all
            whole = max(int(length), 1)
            choices = [n for n in choices if n < whole] + [
                -(-whole // DEPTH) * DEPTH if multiplied else 1 << (whole - 1).bit_length()
            ]
        return choices

    def descend(self, warps: int, start: int, first_plan: Plan) -> None:
        splits = ("rows", "columns", "whole") if warps > 4 else ("rows",)
        plans = [Plan(split, swapped) for split in splits for swapped in (False, True)]
        families = range(0 if self.pinned_plans else len(self.estimator.orientations.families))
        if families and first_plan not in plans:
            return
        choices: dict[Any, Sequence[Any]] = dict.fromkeys(families, plans)
        choices |= {name: self._tile_choices(axis) for name, axis in self.tiles.items() if name not in self.fixed}
        state: dict[Any, Any] = {
            key: first_plan if key in families else min(options, key=lambda n: abs(n - start))
            for key, options in choices.items()
        }

        def moves() -> list[dict[Any, Any]]:
            single = [{key: option} for key, options in choices.items() for option in options]
            names = [key for key in choices if key not in families]
            traded = [{a: state[a] * 2, b: state[b] // 2} for a in names for b in names if a != b]
            return single + [move for move in traded if all(n in choices[key] for key, n in move.items())]

        score = self._score(warps, state)
        while True:
            better, move = min(
                ((self._score(warps, state | move), move) for move in moves()), key=lambda p: p[0], default=(score, {})
            )
            if better >= score:
                return
            score, state = better, state | move

    def _score(self, warps: int, state: dict[Any, Any]) -> float:
        orientations = self.estimator.orientations
        plans = self.pinned_plans or [
            orientations.plan(dot, [state[i] for i in range(len(orientations.families))]) for dot in self.products
        ]
        granules = product_granules(self.products, plans, warps)
        tiles: dict[str, int] = {}
        steps: dict[Symbol, int] = {}
        for name, axis in self.tiles.items():
            unit = math.lcm(granules.get(tile_symbol(axis).size, 1), axis.range.multiple_of)
            tiles[name] = steps[tile_symbol(axis)] = self.fixed.get(name) or -(-state[name] // unit) * unit
        key = Schedule(tiles=tiles, warps=warps, products=tuple(map(str, plans)))
        if key not in self.tried:
            estimate = self.estimator(warps, steps, plans, self.pin.depth)
            depth = estimate.depth if self.estimator.received else None
            overlap = self.pin.overlap is not False if self.on_tensor_cores and self.machine.wgmma else None
            self.tried[key] = Candidate(replace(key, depth=depth, overlap=overlap), estimate)
        estimate = self.tried[key].estimate
        return estimate.cycles * (1 + 4 * bool(estimate.excess) + 100 * estimate.excess)


def _note_slow_product(dot: Op) -> None:
    """A float32 product is what the user asked for; it is a cliff only if 16-bit operands were within reach."""
    casts = [View.of(operand).source.made_by("cast") for operand in dot.operands[:2]]
    narrow = [cast.operands[0].dtype for cast in casts if cast and cast.operands[0].dtype.is_narrow_float]
    if dot.operands[0].dtype.is_narrow_float:
        hint = "make its batch axes grid axes, so that each tile is one matrix"
    elif narrow and promote(narrow[0], dot.operands[0].dtype).itemsize == 4:
        hint = f"one operand is widened to float32; convert the other with `.astype(tk.{narrow[0]})` instead"
    else:
        return
    note_cliff("this product misses the tensor cores", dot.location, hint)
