"""The CPU's passes, in order. `lowering/pass_manager.py` says what a pass is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.ops import INDEXED
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Symbol, narrow
from tkdsl.lowering.cpu.memory.bufferization import Storage
from tkdsl.lowering.cpu.plan import GridPlan, Plan
from tkdsl.lowering.cpu.scheduler.cost_model import Scenario, cost_models
from tkdsl.lowering.cpu.scheduler.dynamic_tiles import dynamic_steps, make_tiles_dynamic
from tkdsl.lowering.cpu.scheduler.parallel_scans import parallelize_scans
from tkdsl.lowering.cpu.scheduler.tile_sizes import TileSizes, choose_tiles, classify_sizes, dynamic_axes
from tkdsl.lowering.cpu.targets import HERTZ, Machine
from tkdsl.lowering.cpu.vectorize.checks import absorb_index_checks, reduce_checks
from tkdsl.lowering.cpu.vectorize.gemv import lower_gemv
from tkdsl.lowering.cpu.vectorize.index_formulas import flatten_windows, use_outer_gathers
from tkdsl.lowering.cpu.vectorize.lookup_tables import use_lookup_tables
from tkdsl.lowering.cpu.vectorize.matmul_operands import widen_matmul_operands
from tkdsl.lowering.cpu.vectorize.packed_loads import split_packed_loads
from tkdsl.lowering.cpu.vectorize.padding_elimination import eliminate_padding
from tkdsl.lowering.fusion.cost_model.scheduled_costs import Timer
from tkdsl.lowering.pass_manager import Pass, run_passes
from tkdsl.lowering.passes.accesses.index_narrowing import IndexNarrower
from tkdsl.lowering.passes.matmuls.matmul_epilogues import fold_epilogues
from tkdsl.lowering.passes.parallelism.small_iterations import Lanes, tile_small_iterations
from tkdsl.lowering.passes.simplify import hoist_loop_invariants, simplify
from tkdsl.lowering.passes.tiling import AFTER_TILING, Tiling, tile
from tkdsl.lowering.passes.whole_axes import bound_whole_axes
from tkdsl.lowering.prepare import PREPARE_PASSES, finish_trial
from tkdsl.lowering.schedule import Pins, Schedule, named_tiles, tile_symbol
from tkdsl.lowering.schedule_matching import pins_for

ITERATIONS_PER_CALL = 2048  # of scalar code, in the time that Python takes to call a kernel
Prepared = tuple[Function, TileSizes]  # with the bound of each size's class


def batch_small_iterations(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    """A core branches cheaply, and gathers and scatters lane by lane, so divergent iterations stay as they are."""
    return tile_small_iterations(function, assumptions, Lanes(machine.lanes, ITERATIONS_PER_CALL, False))


def specialize_size_classes(function: Function, assumptions: Assumptions, known: TileSizes) -> None:
    """Records in `known` a bound for each size whose class this variant is for."""
    known.update(classify_sizes(function, assumptions))
    for size in (size for size, bound in known.items() if bound == 1):
        narrow(size, 1)


def choose_tile_sizes(function: Function, known: TileSizes, machine: Machine, pins: Pins) -> Function:
    dynamic: dict[Symbol, tuple[int, int]] = {}
    remaining = []
    for grid, pin in zip(function.grids(), pins_for(function, pins)):
        steps = choose_tiles(grid, pin, known, machine)
        for axis, granule in dynamic_axes(grid, pin, steps, machine).items():
            dynamic[tile_symbol(axis)] = granule, steps[tile_symbol(axis)]
        remaining.append([step for symbol, step in steps.items() if symbol not in dynamic])
    function = make_tiles_dynamic(function, dynamic)
    tilings = [
        Tiling(dict(zip(map(tile_symbol, named_tiles(grid).values()), steps, strict=True)))
        for grid, steps in zip(function.grids(), remaining)
    ]
    return tile(function, tilings)


def narrow_indices(function: Function) -> Function:
    return _Narrower().run(function)


class _Narrower(IndexNarrower):
    """Gathers and scatters on the CPU take indices of any width, so this also drops the casts that widen them."""

    def copy(self, op: Op, operands: Sequence[Value] | None = None, **changes: Any) -> list[Value]:
        if op.name in INDEXED:
            indices = [self[index] for index in indices_of(op)]
            others = [self[x] for x in op.operands[: len(op.operands) - len(indices)]]
            operands = [*others, *map(self._unwidened, indices)]
        return super().copy(op, operands, **changes)

    def _unwidened(self, index: Value) -> Value:
        if op := index.made_by("arrange"):
            return self.arrange(self._unwidened(op.operands[0]), op["axes"], index.shape)
        op = index.made_by("cast")
        return op.operands[0] if op and not op.operands[0].dtype.is_float else index


def bufferize(grid: Op, known: TileSizes, machine: Machine, storages: dict[Op, Storage]) -> None:
    """Chooses each tile's vector axis, and records in `storages` the tiles that get a buffer."""
    scenario = Scenario(grid, known, {position: longest for position, (_, longest) in dynamic_steps(grid).items()})
    storages[grid] = Storage(grid, min(cost_models(grid, machine), key=lambda cost: cost(scenario)).layouts)


# The choice of tile sizes analyses the IR that these passes leave.
KERNEL_PASSES: list[Pass] = [
    fold_epilogues,  # Before `fuse` copies any op.
    *PREPARE_PASSES,
    bound_whole_axes,  # After `fuse`, which decides the axes that a tile holds whole.
    batch_small_iterations,  # After `bound_whole_axes`, because a size that differs between iterations needs a bound.
    flatten_windows,  # Before any pass asks which axes are contiguous.
    parallelize_scans,  # After `bound_whole_axes`, because it asks what tile sizes the grid would get.
    specialize_size_classes,
    lower_gemv,  # After `specialize_size_classes`, which shows the matmuls that have one row or column.
    use_lookup_tables,
    hoist_loop_invariants,  # After the passes that add ops, so that the cost model counts each as often as it will run.
    absorb_index_checks,  # After `hoist_loop_invariants`, which must not move a check out of a loop that is empty.
    reduce_checks,
]

TILE_PASSES: list[Pass] = [
    choose_tile_sizes,  # The tile stage begins.
    *AFTER_TILING,
    use_outer_gathers,  # After tiling, which shows the gathers whose vectors are runs.
    simplify,  # Shares the vectors of indices that it makes.
    hoist_loop_invariants,
    narrow_indices,  # After tiling has bounded the positions within a tile.
    simplify,  # Removes the casts back to 64 bits that nothing reads.
    split_packed_loads,  # After masks have become the loads' `zeroed` axes, which it keeps.
    eliminate_padding,  # After every pass that adds a mask.
    widen_matmul_operands,  # After `eliminate_padding`, whose `depth` it converts to words.
    bufferize,  # Last, because `Storage` refers to ops and values by identity.
]


def prepare_for_cpu(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins) -> Prepared:
    known: TileSizes = {}
    context: dict[str, Any] = {"assumptions": assumptions, "machine": machine, "pins": pins, "known": known}
    timer = Timer(functools.partial(_predicted_seconds, machine=machine), is_complete=False)
    return run_passes(KERNEL_PASSES, function, **context, chip=machine.chip, timer=timer), known


def _predicted_seconds(fused: Function, machine: Machine) -> float:
    context: dict[str, Any] = {"assumptions": Assumptions(for_call=False), "machine": machine, "known": {}}
    cycles = 0.0
    for grid in finish_trial(KERNEL_PASSES, fused, **context, chip=machine.chip, pins=()).grids():
        scenario = Scenario(grid, {}, choose_tiles(grid, Schedule(), {}, machine))
        cycles += min(cost(scenario) for cost in cost_models(grid, machine))
    return cycles / machine.cores / HERTZ


def plan_for_cpu(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins = ()) -> Plan:
    function, known = prepare_for_cpu(function, assumptions, machine, pins)
    storages: dict[Op, Storage] = {}
    context: dict[str, Any] = {"assumptions": assumptions, "machine": machine, "pins": pins, "known": known}
    function = run_passes(TILE_PASSES, function, **context, storages=storages, skips_padding=True)
    return Plan(function, {grid: GridPlan(grid, storage, machine) for grid, storage in storages.items()})
