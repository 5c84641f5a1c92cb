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
from tkdsl.ir.scheduled import Channel, Role, Walk
from tkdsl.ir.verify import verify
from tkdsl.lowering.addends import fuse_addends
from tkdsl.lowering.dead_code import remove_dead_code
from tkdsl.lowering.gpu.boundary import describe_allocations, hoist_scalars
from tkdsl.lowering.gpu.channels import open_channels
from tkdsl.lowering.gpu.exponents import ExponentFolder
from tkdsl.lowering.gpu.hazards import insert_barriers
from tkdsl.lowering.gpu.lane_sums import LaneSumSinker
from tkdsl.lowering.gpu.lengths import equate_lengths
from tkdsl.lowering.gpu.machine import COPYING_PRODUCER, Machine, consumer_registers, producer_registers
from tkdsl.lowering.gpu.memory import allocate_shared
from tkdsl.lowering.gpu.overlapping import hoist_small_loads, overlap_iterations
from tkdsl.lowering.gpu.placement import place_tiles
from tkdsl.lowering.gpu.prefetching import prefetching_program
from tkdsl.lowering.gpu.products import plan_of, warpgroups_in
from tkdsl.lowering.gpu.rescaling import rescale_lazily
from tkdsl.lowering.gpu.reshaping import Matricizer, reshape_products
from tkdsl.lowering.gpu.roles import consumer_program, copies_by_hand, producer_program
from tkdsl.lowering.gpu.runs import mark_runs
from tkdsl.lowering.gpu.staggering import Staggerer
from tkdsl.lowering.gpu.storing import stage_stores
from tkdsl.lowering.gpu.turns import take_turns
from tkdsl.lowering.gpu.unpacking import PackedLoadSplitter
from tkdsl.lowering.gpu.waits import insert_releases, insert_waits
from tkdsl.lowering.gpu.walking import Dependence, growing_axes
from tkdsl.lowering.narrowing import IndexNarrower
from tkdsl.lowering.prepare import prepare
from tkdsl.lowering.ranges import RangeSplitter
from tkdsl.lowering.schedule.schedule import Schedule
from tkdsl.lowering.schedule.shapes import products_of, tiling_for
from tkdsl.lowering.simplify import Simplifier, hoist_invariants, simplify
from tkdsl.lowering.tiling import tile
from tkdsl.lowering.whole_axes import bound_whole_axes


class DoesNotFit(CompileError):
    """One grid's schedule needs more shared memory than the machine has."""

    grid = 0  # its place among the kernel's


def _check_fit(grid: Op, needed: int, machine: Machine, what: str = "this grid needs") -> None:
    if (over := needed - machine.shared_bytes) > 0:
        message = f"{what} {needed:,} bytes of shared memory, {over:,} more than {machine.arch} has"
        hint = "use smaller tiles or shallower rings, or walk whole axes with `tk.tiles`"
        raise DoesNotFit(message, grid.location, hint)


def prepare_for_gpu(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    """Everything that comes before the choice of schedules."""
    function = bound_whole_axes(prepare(function, assumptions, machine.chip), assumptions)
    function = describe_allocations(equate_lengths(function, assumptions), assumptions)
    function = fuse_addends(reshape_products(function, machine))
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
        try:
            _schedule_block(grid, schedule, machine)
        except DoesNotFit as error:
            error.grid = i
            raise
    verify(function, "GPU lowering")
    return function


def _rewritten(body: Block, rewriter: Rewriter) -> Block:
    rewriter.visit_all(body.ops)
    remove_dead_code(rewriter.block)
    return rewriter.block


def _on_tensor_cores(body: Block) -> list[Op]:
    return [op for op in body.walk() if op.name == "dot" and plan_of(op).uses_tensor_cores]


def _schedule_block(grid: Op, schedule: Schedule, machine: Machine) -> None:
    assert schedule.warps is not None
    threads, body = schedule.warps * WARP, Block(ops=grid.body.ops)
    products = _on_tensor_cores(body)
    pieces = _column_pieces(products, warpgroups_in(schedule.warps))
    # Tile sizes can reveal rows to gather that the scheduler did not see, and so kept no producer's registers for.
    channels = open_channels(body, products, schedule.depth, pieces, grouped=machine.tma) if schedule.depth else {}
    if not machine.tma:  # checked first, since the code that starts a loop grows with the depth
        _check_fit(grid, sum(c.depth * c.slot_bytes for c in channels.values()), machine, "this grid's rings need")
    walk, common = _walk(grid, schedule)

    consumer = _consumers(body, schedule, machine, channels, pieces)
    placed, shared_bytes = allocate_shared(consumer, channels.values(), schedule.warps, barriers=machine.tma)
    _check_fit(grid, shared_bytes, machine)
    insert_barriers(consumer, channels, repeats=bool(walk.blocks))
    if schedule.pingpong:
        take_turns(consumer)

    grid.body.ops = consumer.ops
    if channels and machine.tma:
        producer = producer_program(body, channels, common, walk.cluster)
        if any(channel.gathered for channel in placed):
            producer = place_tiles(_rewritten(producer, IndexNarrower()), WARPGROUP, channels, pieces, "mma")
        multicast = {op["channel"] for op in producer.walk() if op.attributes.get("peers", 1) > 1}
        placed = tuple(replace(c, peers=walk.cluster) if c.name in multicast else c for c in placed)
        roles = _roles(producer, schedule)
        grid.body.ops = [Op("roles", [], {"roles": roles}, [], [producer, consumer], grid.location)]
        threads += WARPGROUP
    grid.attributes.update(threads=threads, shared_bytes=shared_bytes, channels=placed, walk=walk)


def _column_pieces(products: Sequence[Op], warpgroups: int) -> dict[int, int]:
    """For each size that the warpgroups share out as columns, each one's part."""
    plans = ((plan_of(dot), dot.result.type.static_shape) for dot in products)
    return {shape[not p.swapped]: p.columns_each(shape, warpgroups) for p, shape in plans if p.split == "columns"}


def _walk(grid: Op, schedule: Schedule) -> tuple[Walk, list[Op]]:
    """With the loads that a cluster's blocks have in common. It lies along the axis where they are largest."""
    loads = [op for op in grid.walk() if op.name == "load" and "channel" in op.attributes]
    common = Dependence(grid).common_along(loads) if (schedule.cluster or 1) > 1 else {}
    axis = max(common, key=lambda i: sum(load.result.type.nbytes for load in common[i]), default=0)
    backwards = growing_axes(grid) if schedule.longest_first else ()
    cluster = (schedule.cluster or 1) if common else 1
    return Walk(schedule.blocks or 0, cluster, axis, schedule.group or 1, backwards), common.get(axis, [])


def _consumers(
    body: Block, schedule: Schedule, machine: Machine, channels: dict[str, Channel], pieces: dict[int, int]
) -> Block:
    program = consumer_program(body) if machine.tma else prefetching_program(body, channels)
    program = _rewritten(_rewritten(program, ExponentFolder(program)), Simplifier(written_memory(body)))
    if schedule.stagger:
        program = _rewritten(program, Staggerer(_on_tensor_cores(program)))
    for rewriter in (RangeSplitter(), Simplifier(written_memory(body)), IndexNarrower()):
        program = _rewritten(program, rewriter)
    threads = (schedule.warps or 0) * WARP
    program = place_tiles(program, threads, channels, pieces, "mma" if machine.wgmma else "warp_mma")
    program = _rewritten(program, LaneSumSinker(program))
    if schedule.lazy_rescale:
        rescale_lazily(program)
    if schedule.staging:
        stage_stores(program, schedule.staging)
    hoist_small_loads(program, written_memory(body))
    insert_waits(program, bool(schedule.overlap))
    if machine.tma:
        insert_releases(program)
    if schedule.overlap:
        overlap_iterations(program, channels)
    return program


def _roles(producer: Block, schedule: Schedule) -> tuple[Role, Role]:
    assert schedule.warps is not None and schedule.registers is not None
    threads, warpgroups, by_hand = schedule.warps * WARP, warpgroups_in(schedule.warps), copies_by_hand(producer)
    each = min(schedule.registers, consumer_registers(warpgroups, COPYING_PRODUCER * by_hand))
    return (
        Role("producer", threads, WARPGROUP, WARPGROUP if by_hand else 1, producer_registers(warpgroups, each)),
        Role("consumers", 0, threads, threads, each),
    )
