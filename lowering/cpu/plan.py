"""The CPU's passes, in order: from a parsed function to a plan for each of its grids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Op, Value
from tkdsl.ir.indexed import indices_of
from tkdsl.ir.ops import written_memory
from tkdsl.ir.sizes import Symbol, narrow
from tkdsl.lowering.cpu.accumulators import sums_from_zero, sums_in_place
from tkdsl.lowering.cpu.costs import Scenario, cost_models
from tkdsl.lowering.cpu.elastic import make_elastic, spans_of
from tkdsl.lowering.cpu.extents import Extents, find_extents, trim_padding
from tkdsl.lowering.cpu.graph import INDEXED
from tkdsl.lowering.cpu.machine import Machine
from tkdsl.lowering.cpu.nests import Fuser, Step
from tkdsl.lowering.cpu.operands import widen_products
from tkdsl.lowering.cpu.scratch import Scratch
from tkdsl.lowering.cpu.staging import Staging, stage
from tkdsl.lowering.cpu.tables import use_tables
from tkdsl.lowering.cpu.thin_products import sum_thin_products
from tkdsl.lowering.cpu.tile_sizes import Steps, choose_steps, classify_sizes, elastic_axes
from tkdsl.lowering.cpu.unpacking import Unpacker
from tkdsl.lowering.cpu.unrolling import unroll_nests
from tkdsl.lowering.narrowing import IndexNarrower
from tkdsl.lowering.prepare import prepare
from tkdsl.lowering.schedule.schedule import Pins, named_tiles, pins_for, tile_symbol
from tkdsl.lowering.simplify import hoist_invariants, simplify
from tkdsl.lowering.tiling import Tiling, tile
from tkdsl.lowering.whole_axes import bound_whole_axes


@dataclass(frozen=True)
class GridPlan:
    steps: Mapping[Block, list[Step]]
    extents: Extents
    staging: Staging
    scratch: Scratch
    sums_from_zero: Mapping[Op, tuple[Op, Op]]
    sums_in_place: Mapping[Op, list[Value]]


@dataclass(frozen=True)
class Plan:
    function: Function
    grids: Mapping[Op, GridPlan]


def plan_for_cpu(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins = ()) -> Plan:
    function, known = prepare_for_cpu(function, assumptions, machine, pins)
    function = Unpacker(assumptions).run(_tiled(function, known, machine, pins))
    return Plan(function, {grid: _plan_grid(grid, known, machine) for grid in function.grids()})


def prepare_for_cpu(
    function: Function, assumptions: Assumptions, machine: Machine, pins: Pins
) -> tuple[Function, Steps]:
    """All that comes before the choice of tile sizes, and the classes of the sizes that this variant is for."""
    function = bound_whole_axes(prepare(function, assumptions, machine.chip), assumptions)
    known = classify_sizes(function, assumptions)
    for size in (size for size, bound in known.items() if bound == 1):
        narrow(size, 1)
    function = use_tables(sum_thin_products(function, pins), assumptions, machine.longest_table)
    for grid in function.grids():
        hoist_invariants(grid.body, written_memory(grid))
    return function, known


def _tiled(function: Function, known: Mapping[Symbol, int], machine: Machine, pins: Pins) -> Function:
    elastic: dict[Symbol, int] = {}
    remaining = []
    for grid, pin in zip(function.grids(), pins_for(function, pins)):
        steps = choose_steps(grid, pin, known, machine)
        elastic |= {symbol: steps[symbol] for symbol in map(tile_symbol, elastic_axes(grid, pin, steps, machine))}
        remaining.append([step for symbol, step in steps.items() if symbol not in elastic])
    function = make_elastic(function, elastic, machine.granule)
    tilings = [
        Tiling(dict(zip(map(tile_symbol, named_tiles(grid).values()), steps, strict=True)))
        for grid, steps in zip(function.grids(), remaining)
    ]
    return simplify(_Narrower().run(tile(function, tilings, skips_padding=True)))


class _Narrower(IndexNarrower):
    """Here an index may be any integer, so no tile is widened just to be one."""

    def copy(self, op: Op, operands: Sequence[Value] | None = None, **changes: Any) -> list[Value]:
        if op.name in INDEXED:
            indices = [self[index] for index in indices_of(op)]
            operands = [
                *(self[x] for x in op.operands[: len(op.operands) - len(indices)]),
                *map(self._unwidened, indices),
            ]
        return super().copy(op, operands, **changes)

    def _unwidened(self, index: Value) -> Value:
        if op := index.made_by("arrange"):
            return self.arrange(self._unwidened(op.operands[0]), op["axes"], index.shape)
        op = index.made_by("cast")
        return op.operands[0] if op and not op.operands[0].dtype.is_float else index


def _plan_grid(grid: Op, known: Mapping[Symbol, int], machine: Machine) -> GridPlan:
    trim_padding(grid)
    widen_products(grid, machine)
    scenario = Scenario(grid, known, {position: longest for position, (_, longest) in spans_of(grid).items()})
    staging = stage(grid, min(cost_models(grid, machine), key=lambda cost: cost(scenario)).layouts)
    extents = find_extents(grid)
    fuser = Fuser(grid, staging, extents)
    unroll_nests(fuser, machine)
    scratch, sums = Scratch(grid, fuser, machine), sums_from_zero(grid)
    return GridPlan(fuser.steps, extents, staging, scratch, sums, sums_in_place(grid, scratch, extents, sums))
