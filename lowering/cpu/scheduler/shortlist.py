"""The autotuner's candidates: the chosen schedule, then its neighbours in order of predicted cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, LoopAxis, Op
from tkdsl.ir.sizes import divide_up, round_up
from tkdsl.lowering.cpu.passes import prepare_for_cpu
from tkdsl.lowering.cpu.scheduler.cost_model import Scenario, cost_models
from tkdsl.lowering.cpu.scheduler.tile_sizes import (
    ITERATIONS_PER_THREAD,
    TileSizes,
    choose_tiles,
    dynamic_axes,
    free_axes,
    longest_tile,
)
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.schedule import Pins, Schedule, named_tiles, tile_symbol
from tkdsl.lowering.schedule_matching import pins_for

FACTORS = (1, 2, 1 / 2, 4, 1 / 4, 8, 1 / 8)
MOST_CHANGED = 3  # tiles at once
PER_DOUBLING = 0.05  # a penalty for distance from the chosen sizes, whose heuristics go beyond the cost model


def shortlist(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins, count: int) -> list[Pins]:
    """Entry `i` has each grid's `i`th best, or its best if it has fewer."""
    function, known = prepare_for_cpu(function, assumptions, machine, pins)
    grids = zip(function.grids(), pins_for(function, pins))
    ranked = [_ranked(grid, pin, known, assumptions, machine)[:count] for grid, pin in grids]
    return [tuple(each[i if i < len(each) else 0] for each in ranked) for i in range(max(map(len, ranked), default=1))]


def _ranked(grid: Op, pin: Schedule, known: TileSizes, assumptions: Assumptions, machine: Machine) -> list[Schedule]:
    chosen, costs, free = choose_tiles(grid, pin, known, machine), cost_models(grid, machine), free_axes(grid, pin)

    def length_of(axis: LoopAxis) -> int | None:
        return assumptions.peek(axis.range.stop - axis.range.start)

    def scaled(axis: LoopAxis, factor: float) -> int:
        longest = round_up(int(min(length_of(axis) or 1 << 20, longest_tile(axis, known))), 1 if factor < 1 else 16)
        size = min(chosen[tile_symbol(axis)], longest) * factor
        return round_up(max(min(int(size), longest), 1), axis.range.multiple_of)

    def predicted(steps: TileSizes) -> float:
        scenario = Scenario(grid, known, steps)
        distance = sum(abs(math.log2(steps[symbol] / chosen[symbol])) for symbol in steps)
        return min(cost(scenario) for cost in costs) * (1 + PER_DOUBLING * distance)

    def pinned(steps: TileSizes) -> Schedule:
        """Pinned tiles are not dynamic, so this balances them as a launch would for these sizes."""
        steps, lengths = dict(steps), {axis: length_of(axis) or 1 for axis in grid.axes}
        iterations = {axis: divide_up(n, steps[axis.tile_size] if axis.tile_size else 1) for axis, n in lengths.items()}
        dynamic = dynamic_axes(grid, pin, steps, machine)
        for axis in sorted(dynamic, key=lambda axis: -steps[tile_symbol(axis)]):
            granules = divide_up(lengths[axis], dynamic[axis])
            while 2 * iterations[axis] <= granules:
                total = math.prod(iterations.values())
                if total % machine.cores == 0 or total >= machine.cores * ITERATIONS_PER_THREAD:
                    break
                iterations[axis] += 1
            if length_of(axis):
                steps[tile_symbol(axis)] = divide_up(granules, iterations[axis]) * dynamic[axis]
        return replace(pin, tiles={name: steps[tile_symbol(axis)] for name, axis in named_tiles(grid).items()})

    others = {
        tuple(steps.values()): steps
        for axes in itertools.combinations(free, min(MOST_CHANGED, len(free)))
        for factors in itertools.product(FACTORS, repeat=len(axes))
        if (steps := chosen | {tile_symbol(axis): scaled(axis, factor) for axis, factor in zip(axes, factors)})
    }
    return list(dict.fromkeys(map(pinned, [chosen, *sorted(others.values(), key=predicted)])))
