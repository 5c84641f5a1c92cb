"""The GPU passes, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.errors import CompileError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Op, Stage
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops import written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.scheduled import Role
from tkdsl.ir.verify import verify
from tkdsl.lowering.addends import fuse_addends
from tkdsl.lowering.dead_code import remove_dead_code
from tkdsl.lowering.gpu.boundary import describe_allocations, hoist_scalars
from tkdsl.lowering.gpu.hazards import insert_barriers
from tkdsl.lowering.gpu.machine import Machine, split_registers
from tkdsl.lowering.gpu.memory import allocate_shared
from tkdsl.lowering.gpu.placement import place_tiles
from tkdsl.lowering.gpu.prefetching import prefetching_program
from tkdsl.lowering.gpu.products import plan_of
from tkdsl.lowering.gpu.reshaping import Matricizer, reshape_products
from tkdsl.lowering.gpu.roles import consumer_program, copies_by_hand, open_channels, producer_program
from tkdsl.lowering.gpu.runs import mark_runs
from tkdsl.lowering.gpu.unpacking import PackedLoadSplitter
from tkdsl.lowering.gpu.waits import insert_releases, insert_waits, overlap_iterations
from tkdsl.lowering.indices import IndexNarrower
from tkdsl.lowering.prepare import prepare
from tkdsl.lowering.ranges import RangeSplitter
from tkdsl.lowering.schedule.schedule import Schedule
from tkdsl.lowering.schedule.shapes import products_of, tiling_for
from tkdsl.lowering.simplify import Simplifier, hoist_invariants, simplify
from tkdsl.lowering.tiling import tile
from tkdsl.lowering.whole_axes import bound_whole_axes


class DoesNotFit(CompileError):
    """One grid's schedule needs more of some resource than the machine has."""

    grid = 0


def prepare_for_gpu(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    """Everything that comes before the choice of schedules."""
    function = bound_whole_axes(prepare(function, assumptions, machine.chip), assumptions)
    function = fuse_addends(reshape_products(describe_allocations(function, assumptions), machine))
    mark_runs(function.body)
    for grid in function.grids():
        hoist_invariants(grid.body, written_memory(grid))
    return function


def lower(prepared: Function, schedules: Sequence[Schedule], machine: Machine) -> Function:
    """Apply one complete schedule to each grid."""
    function = Rewriter().run(prepared)
    for grid, schedule in zip(function.grids(), schedules):
        for dot, plan in zip(products_of(grid), schedule.products or (), strict=True):
            dot.attributes["plan"] = plan
    function = tile(function, list(map(tiling_for, function.grids(), schedules)))
    function = replace(simplify(PackedLoadSplitter().run(Matricizer().run(function))), stage=Stage.SCHEDULED)
    mark_runs(function.body)
    hoist_scalars(function.body)
    for i, (grid, schedule) in enumerate(zip(function.grids(), schedules, strict=True)):
        _schedule_block(grid, schedule, machine)
        if (needed := grid["shared_bytes"]) > machine.shared_bytes:
            message = (
                f"this grid needs {needed:,} bytes of shared memory, and {machine.arch} has {machine.shared_bytes:,}"
            )
            error = DoesNotFit(message, grid.location, "use smaller tiles, or walk whole axes with `tk.tiles`")
            error.grid = i
            raise error
    verify(function, "GPU lowering")
    return function


def _rewritten(body: Block, rewriter: Rewriter) -> Block:
    rewriter.visit_all(body.ops)
    remove_dead_code(rewriter.block)
    return rewriter.block


def _schedule_block(grid: Op, schedule: Schedule, machine: Machine) -> None:
    assert schedule.warps is not None
    threads, body = schedule.warps * WARP, Block(ops=grid.body.ops)
    products = [dot for dot in products_of(grid) if plan_of(dot).uses_tensor_cores]
    columns = [
        dot.result.type.static_shape[not plan_of(dot).swapped] for dot in products if plan_of(dot).split == "columns"
    ]
    pieces = {size: size // (threads // WARPGROUP) for size in columns}
    channels = open_channels(body, products, schedule.depth or 1, pieces)

    consumer = consumer_program(body) if machine.tma else prefetching_program(body, channels)
    for rewriter in (RangeSplitter(), Simplifier(written_memory(body)), IndexNarrower()):
        consumer = _rewritten(consumer, rewriter)
    consumer = place_tiles(consumer, threads, channels, pieces, "mma" if machine.wgmma else "warp_mma")
    insert_waits(consumer, bool(schedule.overlap))
    if machine.tma:
        insert_releases(consumer)
    if schedule.overlap:
        overlap_iterations(consumer, channels)
    placed, shared_bytes = allocate_shared(consumer, channels.values(), barriers=machine.tma)
    insert_barriers(consumer)

    grid.body.ops = consumer.ops
    if channels and machine.tma:
        producer = producer_program(body, channels)
        by_hand = copies_by_hand(producer)
        few, many = split_registers(threads // WARPGROUP, by_hand)
        roles = (
            Role("producer", threads, WARPGROUP, WARPGROUP if by_hand else 1, few),
            Role("consumers", 0, threads, threads, many),
        )
        grid.body.ops = [Op("roles", [], {"roles": roles}, [], [producer, consumer], grid.location)]
        threads += WARPGROUP
    grid.attributes.update(threads=threads, shared_bytes=shared_bytes, channels=placed)
