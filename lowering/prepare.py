"""Brings any array-stage program to the form that tiling needs: all work on arrays inside one level of grids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tkdsl.ir.assumptions import TINY_LENGTH, Assumptions
from tkdsl.ir.core import Function
from tkdsl.lowering.algebra.concatenations import distribute_over_concatenations
from tkdsl.lowering.algebra.masked_matmuls import slice_masked_matmuls
from tkdsl.lowering.algebra.reassociation import reorder_contractions
from tkdsl.lowering.algebra.selections import push_selections
from tkdsl.lowering.algebra.tiny_matmuls import expand_tiny_matmuls
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.convolution.expansion import expand_convolutions
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.cost_model.scheduled_costs import Timer, scheduled_seconds
from tkdsl.lowering.fusion.emit.loaded_scalars import sink_loaded_scalars
from tkdsl.lowering.fusion.partition.arrays import Arrays
from tkdsl.lowering.fusion.partition.launches import Launcher
from tkdsl.lowering.fusion.partition.statements import fuse_block
from tkdsl.lowering.fusion.preprocess.control_flow import ControlFlowLowering, data_dependent
from tkdsl.lowering.fusion.preprocess.stages import with_exchanges
from tkdsl.lowering.fusion.preprocess.strip_mining import StripMiner
from tkdsl.lowering.fusion.preprocess.wide_heads import fix_wide_heads
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.fusion.sorting.methods import expand_topk
from tkdsl.lowering.fusion.split_reduction.second_launch import split_across_launches
from tkdsl.lowering.pass_manager import Pass, observe_passes, run_passes
from tkdsl.lowering.passes.accesses.interleaved_stores import interleave_stores
from tkdsl.lowering.passes.accesses.one_hot_gathers import gather_one_hot_sums
from tkdsl.lowering.passes.accesses.slice_pushdown import push_slices
from tkdsl.lowering.passes.complex_numbers import complex_as_words
from tkdsl.lowering.passes.gradient_stops import drop_stops
from tkdsl.lowering.passes.matmuls.row_scales import split_row_scales
from tkdsl.lowering.passes.matmuls.tf32x3 import split_tf32x3
from tkdsl.lowering.passes.numerics.corrected_two_pass import correct_means
from tkdsl.lowering.passes.numerics.running_products import split_exponents
from tkdsl.lowering.passes.print_expansion import expand_prints
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.performance_warnings import collect_performance_warnings


def measure_call(function: Function, assumptions: Assumptions, chip: Chip) -> None:
    """Notes the shapes that the function takes and gives, from which `typical` tells a tiny call."""
    if chip.longest_matmul_axis < TINY_LENGTH:  # Even a tiny call's axes would not fit this chip's tiles.
        return
    shapes = (value.shape for value in (*function.parameters, *function.body.yielded) if value.rank)
    assumptions.shapes = [shape for shape in shapes if assumptions.peek(math.prod(shape)) is not None]


def drop_gradient_stops(function: Function) -> Function:
    return drop_stops(function)


def insert_exchanges(
    function: Function, assumptions: Assumptions, chip: Chip, timer: Timer | None = None
) -> Function | None:
    """Where the target can predict whole launches, it chooses between inlining a short chain and holding it on chip."""
    first, *rivals = with_exchanges(function, assumptions, chip, bool(timer and timer.is_complete))
    if not (timer and rivals):
        return first

    def seconds(marked: Function | None) -> float:
        passes = PREPARE_PASSES[PREPARE_PASSES.index(insert_exchanges) + 1 : PREPARE_PASSES.index(fuse) + 1]
        with observe_passes(None), collect_performance_warnings(strict=False):
            fused = run_passes(passes, simplify(marked or function), assumptions=assumptions, chip=chip, timer=timer)
        sizing = Sizing(fused, assumptions, chip)
        return sum(scheduled_seconds(grid, sizing, timer) for grid in fused.grids())

    return min(first, *rivals, key=seconds)


def fuse(function: Function, assumptions: Assumptions, chip: Chip, timer: Timer | None = None) -> Function:
    sizing, scratch = Sizing(function, assumptions, chip), Scratch(function)
    strips = StripMiner(scratch, sizing)
    strips.rewrite(function.body)
    control = ControlFlowLowering(scratch, sizing, strips.grids)
    control.outside_grids(function.body, data_dependent(function.body))
    scratch.become_results(function.body)
    launcher = Launcher(function, Arrays(function, sizing), scratch, timer)
    fuse_block(function.body, launcher, control.grids)
    sink_loaded_scalars(function.body, sizing)
    scratch.declare(function.body)
    return replace(function, notes=[*function.notes, *strips.notes, *control.notes, *launcher.notes])


PREPARE_PASSES: list[Pass] = [
    complex_as_words,  # No later pass knows complex numbers.
    fix_wide_heads,  # Before any pass asks for a typical size, or notes a shape.
    measure_call,  # Before any pass asks for a typical size.
    drop_gradient_stops,
    split_tf32x3,
    expand_prints,
    interleave_stores,  # Before `insert_exchanges`, which follows the concatenations that it makes.
    insert_exchanges,  # Before `push_slices`, which would copy each stage of a chain for every slice of it.
    push_slices,  # Before `fuse`, which edits the copy that this makes.
    slice_masked_matmuls,  # Before `push_selections`, which narrows a matmul by its slices.
    push_selections,  # These three run in the same order in `differentiate`.
    distribute_over_concatenations,
    reorder_contractions,  # After a pass that simplifies, since it counts each value's users.
    gather_one_hot_sums,  # Not in `differentiate`, which knows the gradient of such a sum.
    expand_tiny_matmuls,  # After `reorder_contractions`, which would make matmuls of them again.
    split_exponents,  # Before `fuse`, which reorders the factors of `prod`.
    correct_means,  # Before `fuse`, which splits the sums that it matches.
    split_row_scales,  # Before `fuse`, which chooses each matmul's dtype.
    expand_topk,  # After `push_slices`, which shows how much of a sort is used.
    expand_convolutions,  # Last, so that no algebra takes apart a formula whose operands are too large to store.
    fuse,
    simplify,
    split_across_launches,  # After `simplify`, so that dead loads do not count as work.
]


def finish_trial(passes: Sequence[Pass], function: Function, **context: Any) -> Function:
    """Runs those of a target's `passes` that follow `fuse`, on a launch that fusion wants timed."""
    with observe_passes(None):
        return run_passes(passes[passes.index(fuse) + 1 :], function, **context)


def prepare(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    return run_passes(PREPARE_PASSES, function, assumptions=assumptions, chip=chip)
