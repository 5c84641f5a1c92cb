"""The GPU's passes, in order. `lowering/pass_manager.py` says what a pass is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op
from tkdsl.ir.layouts import VECTOR_BYTES, WARP, WARPGROUP
from tkdsl.lowering.fusion.cost_model.scheduled_costs import Timer, scheduled_seconds
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.gpu.cluster_reduction import carried_row, split_across_clusters
from tkdsl.lowering.gpu.dependent_launch import Neighbours, overlap_launches
from tkdsl.lowering.gpu.encodings.loads import MustDecode, encode_loads, split_encoded_loads
from tkdsl.lowering.gpu.encodings.views import view_encoded_operands
from tkdsl.lowering.gpu.equal_lengths import equate_lengths
from tkdsl.lowering.gpu.host_scalars import describe_allocations, hoist_scalars
from tkdsl.lowering.gpu.layouts.bank_conflicts import fit_swizzles
from tkdsl.lowering.gpu.layouts.layout_conversion import assign_layouts
from tkdsl.lowering.gpu.layouts.shuffles import use_shuffles
from tkdsl.lowering.gpu.layouts.sorting_networks import pad_sorts
from tkdsl.lowering.gpu.look_back import choose_look_backs, expand_look_backs
from tkdsl.lowering.gpu.memory.barrier_insertion import insert_barriers
from tkdsl.lowering.gpu.memory.contiguity import mark_contiguity
from tkdsl.lowering.gpu.memory.held_rows import bound_reread_rows, hold_rows
from tkdsl.lowering.gpu.memory.held_slices import hold_slices
from tkdsl.lowering.gpu.memory.packed_loads import split_packed_loads, unpack_in_pairs
from tkdsl.lowering.gpu.memory.paged_loads import fix_page_sizes, load_pages
from tkdsl.lowering.gpu.memory.shared_allocation import allocate_shared
from tkdsl.lowering.gpu.memory.strided_loads import load_strided_windows
from tkdsl.lowering.gpu.memory.tma_store import use_tma_stores
from tkdsl.lowering.gpu.mma.legalization import drop_batch_axes, legalize_matmuls
from tkdsl.lowering.gpu.mma.partition import MmaPartition, select_mma_instructions
from tkdsl.lowering.gpu.mma.permuted_operands import permute_operands
from tkdsl.lowering.gpu.ordered_adds import order_adds
from tkdsl.lowering.gpu.outlining import outline
from tkdsl.lowering.gpu.peepholes.anchor_slack import slacken_anchors
from tkdsl.lowering.gpu.peepholes.combined_scales import combine_scales, mark_scalings
from tkdsl.lowering.gpu.peepholes.exponent_folding import fold_exponents
from tkdsl.lowering.gpu.peepholes.lane_sums import defer_lane_sums
from tkdsl.lowering.gpu.peepholes.lazy_rescaling import rescale_lazily
from tkdsl.lowering.gpu.peepholes.paired_floats import pair_floats
from tkdsl.lowering.gpu.peepholes.polynomial_exponentials import mark_polynomials
from tkdsl.lowering.gpu.pipelining.cp_async_pipeline import pipeline_cp_async
from tkdsl.lowering.gpu.pipelining.matmul_order import order_matmuls
from tkdsl.lowering.gpu.pipelining.mma_overlap import hoist_small_loads, overlap_iterations
from tkdsl.lowering.gpu.pipelining.software_pipelining import software_pipeline
from tkdsl.lowering.gpu.pipelining.waits import insert_releases, insert_waits
from tkdsl.lowering.gpu.radix_selection import select_by_radix
from tkdsl.lowering.gpu.rasterization import build_tile_scheduler, choose_rasterization
from tkdsl.lowering.gpu.scheduler.cluster_search import rank_with_clusters
from tkdsl.lowering.gpu.scheduler.search import Candidate, rank_schedules
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of, tiling_for
from tkdsl.lowering.gpu.split_k import split_reductions
from tkdsl.lowering.gpu.streaming.hoisted_reciprocals import hoist_reciprocals
from tkdsl.lowering.gpu.streaming.load_pipelining import pipeline_loads
from tkdsl.lowering.gpu.streaming.private_reductions import privatize_reductions
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.tensor_memory.early_reductions import reduce_early
from tkdsl.lowering.gpu.tensor_memory.handovers import use_tensor_memory
from tkdsl.lowering.gpu.tensor_memory.issuing_warp import add_issuing_warp
from tkdsl.lowering.gpu.tensor_memory.pairs import pair_blocks
from tkdsl.lowering.gpu.tensor_memory.rescaling_warps import add_rescaling_warps, lend_accumulators
from tkdsl.lowering.gpu.tensor_memory.turns import take_turns
from tkdsl.lowering.gpu.warp_specialization.adding_warp import add_by_tma
from tkdsl.lowering.gpu.warp_specialization.channels import open_channels
from tkdsl.lowering.gpu.warp_specialization.gather_indices import hoist_gather_indices
from tkdsl.lowering.gpu.warp_specialization.operand_transforms import add_transform_warps
from tkdsl.lowering.gpu.warp_specialization.pingpong import insert_pingpong
from tkdsl.lowering.gpu.warp_specialization.roles import specialize_warps
from tkdsl.lowering.pass_manager import Pass, run_passes
from tkdsl.lowering.passes.accesses.index_narrowing import narrow_indices
from tkdsl.lowering.passes.loop_splitting import split_loops
from tkdsl.lowering.passes.matmuls.accumulator_fusion import fuse_accumulators
from tkdsl.lowering.passes.matmuls.matmul_epilogues import fold_epilogues
from tkdsl.lowering.passes.numerics.contraction import contract
from tkdsl.lowering.passes.parallelism.small_iterations import Lanes, tile_small_iterations
from tkdsl.lowering.passes.simplify import hoist_loop_invariants, simplify, simplify_consumers
from tkdsl.lowering.passes.tiling import AFTER_TILING, tile
from tkdsl.lowering.passes.whole_axes import bound_whole_axes
from tkdsl.lowering.prepare import PREPARE_PASSES, finish_trial, fuse
from tkdsl.lowering.schedule import Pins, Schedule


def batch_small_iterations(function: Function, assumptions: Assumptions, machine: Machine) -> Function:
    """The smallest block is a warpgroup. The cost model decides, unless each of its threads has several vectors."""
    lanes = Lanes(WARPGROUP * VECTOR_BYTES, machine.multiprocessors * 2 * machine.most_threads // WARPGROUP, True)
    later: list[Pass] = [fuse, simplify, *KERNEL_PASSES[KERNEL_PASSES.index(batch_small_iterations) + 1 :]]
    timer = Timer(functools.partial(_predicted_seconds, machine=machine, passes=later), is_complete=True)
    seconds = functools.partial(scheduled_seconds, sizing=Sizing(function, assumptions, machine.chip), timer=timer)
    return tile_small_iterations(function, assumptions, lanes, seconds)


def apply_tile_sizes(function: Function, schedule: Schedule) -> Function:
    """Also records on each matmul how the warpgroups partition it."""
    function = tile(function, [tiling_for(grid, schedule) for grid in function.grids()])
    for grid in function.grids():
        grid.attributes["threads"] = (schedule.warps or 0) * WARP
        for dot, plan in zip(matmuls_of(grid), schedule.products or (), strict=True):
            dot.attributes.update(mma=MmaPartition.named(plan).instruction(dot).name, plan=plan)
    return function


# These run on the whole kernel, and leave what the scheduler analyses.
KERNEL_PASSES: list[Pass] = [
    view_encoded_operands,  # Before any pass rearranges the arithmetic that it matches.
    fold_epilogues,  # Before `fuse` copies any op.
    *PREPARE_PASSES,
    bound_whole_axes,  # After `fuse`, which decides the axes that a tile holds whole.
    batch_small_iterations,  # After `bound_whole_axes`, because a size that differs between iterations needs a bound.
    equate_lengths,
    fix_page_sizes,
    describe_allocations,  # After the passes that specialise sizes, on which alignment depends.
    load_strided_windows,  # After `describe_allocations`, which says along which axis memory is contiguous.
    legalize_matmuls,  # Before scheduling, which partitions the matmuls that remain.
    encode_loads,  # After `legalize_matmuls`, which leaves only the matmuls that the tensor cores can take.
    fuse_accumulators,  # After `legalize_matmuls`, which separates matmuls from their accumulators.
    mark_contiguity,  # After `describe_allocations`, because only aligned memory allows vector accesses.
    select_mma_instructions,  # After every pass that makes a matmul.
    bound_reread_rows,
    hoist_loop_invariants,  # So that the cost model counts each op as often as it will run.
    order_matmuls,  # After `fuse_accumulators`, so that a matmul and its sum move together.
    reduce_early,  # Before scheduling, which counts the registers that it saves.
    mark_scalings,  # Before scheduling, which prices them, and may split their loops.
    select_by_radix,  # These three come last, because they ask the cost model.
    hold_slices,
    choose_look_backs,
]

# These apply a schedule to a function that has only one grid.
GRID_PASSES: list[Pass] = [
    split_reductions,  # Before tiling pads the states, so that only their real elements are stored.
    split_across_clusters,
    hold_rows,  # After `split_across_clusters`, so that a block holds only its chunk.
    privatize_reductions,  # After the splits, whose parts start from merged states, and before tiling forgets merges.
    load_pages,  # Before tiling, whose masks then become the loads' `zeroed` axes.
    apply_tile_sizes,  # The tile stage begins.
    *AFTER_TILING,
    expand_look_backs,  # After tiling, which fixes the number of tiles and the size of their totals.
    pad_sorts,  # After tiling, which fixes their lengths.
    drop_batch_axes,  # After tiling has made them 1.
    split_encoded_loads,  # After `drop_batch_axes`, the last pass that takes a matmul's operands for dense ones.
    split_packed_loads,  # After masks have become the loads' `zeroed` axes, which it keeps.
    simplify,
    mark_contiguity,  # Again, now that shapes are static and packed loads may have become gathers.
    order_adds,  # After tiling, which fixes the number of tiles.
    hoist_scalars,  # Before `specialize_warps`, or each role would compute them.
    open_channels,  # After `split_packed_loads` and `mark_contiguity`, which show the loads that can be prefetched.
    choose_rasterization,  # After `open_channels`, because only loads into channels can be multicast.
    specialize_warps,  # With TMA. After `choose_rasterization`, which marks the loads to multicast.
    add_by_tma,  # After `specialize_warps`, whose producer has warps to spare.
    hoist_gather_indices,  # After `specialize_warps`, since only a producer has the registers to keep them.
    pipeline_cp_async,  # Without TMA. Before `split_loops`, so that prefetching continues across the split.
    mark_polynomials,  # Before the next two, after which a loop no longer looks like an online softmax.
    slacken_anchors,
    fold_exponents,  # Before `software_pipeline`, which would separate a maximum from its exponentials.
    simplify_consumers,
    use_tensor_memory,  # After `fold_exponents`, which looks for matmuls. Later passes see only those in registers.
    lend_accumulators,  # While one program still has the ops of both roles.
    add_issuing_warp,  # Before `split_loops`, so that the issuer keeps one loop.
    add_rescaling_warps,  # After `add_issuing_warp`, which shares out the registers.
    pair_blocks,  # After `add_issuing_warp`, which finds the channels that only the MMAs read.
    permute_operands,  # Before `software_pipeline`, so that an operand crosses an iteration already packed.
    add_transform_warps,  # After `permute_operands`, whose permutations of B it takes over.
    software_pipeline,  # After loads have become `receive`s, whose slots it holds for one more iteration.
    pipeline_loads,  # Before `split_loops`, which then peels the ragged tile off the remainder loop alone.
    split_loops,  # After `specialize_warps` and `software_pipeline`, so that neither pipeline drains at the split.
    simplify_consumers,  # Folds the masks that `split_loops` has made constant.
    narrow_indices,  # After `split_loops`, which reads 64-bit indices.
    assign_layouts,  # The scheduled stage begins. From here on, a pass must give each new tile its layout.
    use_shuffles,  # After `assign_layouts`, which says which threads hold the elements that a `take` wants.
    fit_swizzles,  # After `use_shuffles`, which removes some of the layout conversions.
    defer_lane_sums,  # After `assign_layouts`, which makes the shuffles that it moves.
    rescale_lazily,  # After `software_pipeline`, which moves the rescaling, and before `insert_waits`.
    unpack_in_pairs,  # After `assign_layouts`, which says whether a thread holds neighbouring fields.
    combine_scales,  # Before `contract`, which would fuse the second scale with the sum.
    contract,  # After `defer_lane_sums` and `rescale_lazily`, which look for the multiplications that it fuses.
    hoist_reciprocals,  # After `assign_layouts`, which says how many of a thread's elements share a divisor.
    use_tma_stores,  # After `assign_layouts`, because it takes only tiles in an accumulator's layout.
    hoist_small_loads,  # Before `insert_waits`, which would wait for all MMAs at such a load.
    insert_waits,  # After every pass that moves or adds a reader of an MMA's result.
    insert_releases,  # After `insert_waits`, because an MMA reads its slot until its wait.
    overlap_iterations,  # Matches the wait and the releases that the two passes above leave at a loop's end.
    allocate_shared,  # After the waits are final, since they keep the MMAs' operands alive.
    insert_barriers,  # After `allocate_shared`, whose offsets show which accesses overlap.
    insert_pingpong,  # After `insert_barriers`, because a warpgroup must not wait at a barrier during its turn.
    take_turns,  # Likewise.
    pair_floats,  # After `contract`, which makes the multiply-adds.
    overlap_launches,  # After every pass that moves an access, so that none crosses the wait.
    build_tile_scheduler,  # Last, because a `Rewriter` cannot copy its regions.
]


def prepare_for_gpu(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins = ()) -> Function:
    timer = Timer(functools.partial(_predicted_seconds, machine=machine), is_complete=True)
    context: dict[str, Any] = {"assumptions": assumptions, "machine": machine, "chip": machine.chip, "timer": timer}
    decoded: set[int] = set()
    while True:
        try:
            return run_passes(KERNEL_PASSES, function, pins=pins, decoded=decoded, **context)
        except MustDecode as refusal:
            decoded.add(refusal.number)


def _predicted_seconds(fused: Function, machine: Machine, passes: Sequence[Pass] = KERNEL_PASSES) -> float:
    assumptions = Assumptions(for_call=False)
    prepared = finish_trial(passes, fused, assumptions=assumptions, machine=machine, chip=machine.chip)

    def best(grid: Op) -> Candidate:
        if carried_row(grid) is None:
            return rank_schedules(grid, Schedule(), assumptions, machine)[0]
        return rank_with_clusters(outline(prepared, grid), Schedule(), assumptions, machine)[0]

    return sum(best(grid).score for grid in prepared.grids())


def lower_grid(
    outlined: Function, schedule: Schedule, machine: Machine, neighbours: Neighbours, label: str
) -> Function:
    """`outlined` is left as it was, so that another schedule can be tried on it."""
    return run_passes(GRID_PASSES, outlined, label, schedule=schedule, machine=machine, neighbours=neighbours)
