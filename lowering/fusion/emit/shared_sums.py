"""Rewrites an emitted grid so that the tiles along one of its axes can all add to the same array. See `Sharing`."""

from __future__ import annotations

from dataclasses import replace

from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import Op, Range
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.merges import forget_merge
from tkdsl.ir.ops.tile_lists import block_lengths
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import minimum
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Sharing
from tkdsl.lowering.fusion.occupancy import TYPICAL_TILE, chunk_length
from tkdsl.lowering.fusion.preprocess.grid_collapsing import with_axes
from tkdsl.lowering.rewriting import expand_ops


def share_sum(grid: Op, axis: int, sharing: Sharing) -> Op:
    """`grid` has one store with a `turn`, which is to add its tile to what the other tiles along `axis` give."""
    (store,) = (op for op in grid.walk() if "turn" in op.attributes)
    if sharing.is_in_turn:
        for op in grid.walk():
            forget_merge(op)
        store.attributes["combine"], grid.attributes["adds_along"] = "add", axis
        return grid
    del store.attributes["turn"]
    if sharing.step is None:
        return _in_chunks(grid, axis, store, sharing)
    span, position, _ = grid.axes[axis]
    grid.attributes["ranges"] = replaced(grid["ranges"], axis, replace(span, step=sharing.step))
    grid.axes[axis].bound()
    store.attributes["origin"] = (position.size // sharing.step, *store["origin"][1:])
    return grid


def _in_chunks(grid: Op, axis: int, store: Op, sharing: Sharing) -> Op:
    """Each part loops over a chunk of the axis, and adds to a copy of the array that is its own."""
    part, old, adding = new_axis(Range(0, sharing.parts), "part"), grid.axes[axis], Builder()
    adding.location, (memory, tile) = store.location, store.operands
    window = (part.position.size, *store["origin"][1:]), store["extent"]
    adding.store(memory, adding.elementwise("add", adding.load(memory, *window), tile), *window)
    expand_ops(grid.body, lambda op: adding.block.ops if op is store else [op])
    for op in grid.walk():
        forget_merge(op)

    length = chunk_length(old.range.stop, sharing.parts, block_lengths(grid).get(old.tile_size, TYPICAL_TILE // 4))
    start, copier = part.position.size * length, Rewriter()
    chunk = new_axis(replace(old.range, start=start, stop=minimum(start + length, old.range.stop)), old.position.name)
    assert old.tile_size and chunk.tile_size
    copier.bind(old.position, chunk.position)
    copier.bind(old.tile_size, chunk.tile_size)
    with copier.inside(loop_body([chunk])) as body:
        copier.visit_all(grid.body.ops)
        copier.add("yield")
    copier.loop(chunk, [], body)
    return with_axes(grid, replaced(grid.axes, axis, part), copier.block.ops)
