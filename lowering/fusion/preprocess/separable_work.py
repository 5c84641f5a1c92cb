"""Finds the ops around a large matmul that can be strip-mined with it, because they work on each strip alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import OPS, axis_map, window_axes, written_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.reshapes import reshape_groups
from tkdsl.lowering.fusion.partition.arrays import counted_axis
from tkdsl.lowering.fusion.sizing import Sizing, element_count
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole
from tkdsl.lowering.rewriting import Uses

Placing = tuple[int | None, ...]  # an array's axis for each strip-mined axis, or None if it is summed over


class Separable(NamedTuple):
    """The ops around `matmul` that can work on one strip at a time.

    `live_outs` are the arrays that are needed whole afterwards, each with its store if that is its only use.
    """

    matmul: Value
    placings: Mapping[Value, Placing]
    live_outs: Mapping[Value, Op | None]
    widths: Mapping[Value, Size]  # the free axis of each later matmul, which it does not share with the large one

    @property
    def lengths(self) -> list[Size]:
        return [self.matmul.shape[axis or 0] for axis in self.placings[self.matmul]]

    def is_summed(self, value: Value) -> bool:
        return None in self.placings[value]


def find_separable(matmul: Op, axes: Placing, uses: Uses, sizing: Sizing) -> Separable | None:
    """Follows `axes` through every array as large as the matmul's result, and through the statistics they use."""
    large, reached, after, end = {matmul.result}, {matmul.result}, [], uses.last_use(matmul.result)
    for op in uses.ops[uses.position[matmul] + 1 :]:
        if uses.position[op] > end:
            break
        if used := reached.intersection(op.free_values() if op.regions else op.operands):
            after.append(op)
            reached.update(op.results)
            if op.name != "dot" and not large.isdisjoint(used):
                shrinks = op.name == "reduce" and element_count(op.result) != element_count(op.operands[0])
                grown = [] if shrinks else op.results
                large.update(grown)
                end = max([end, *map(uses.last_use, grown)])
    inside: list[Op] = []
    needed: set[Value] = set()
    for op in reversed(after):
        if not (large.isdisjoint(op.free_values()) and needed.isdisjoint(op.results)):
            inside.insert(0, op)
            needed.update(op.operands)
    placings = {matmul.result: axes}
    for op in inside:
        if (placing := _placing_of(op, placings, sizing)) is None:
            return None
        placings[op.result] = placing
    live_outs: dict[Value, Op | None] = {}
    for value in (op.result for op in inside if any(user not in inside for user in uses.users[op.result])):
        steps, store = _way_to_store(value, uses)
        if None in placings[value] and any(op.name != "arrange" for op in steps):
            steps, store = [], None
        for op in steps:
            placings[op.result] = _placing_of(op, placings, sizing) or ()
        live_outs[steps[-1].result if steps else value] = store
    widths = {op.result: op.result.shape[-1 if op.operands[0] in placings else -2] for op in inside if op.name == "dot"}
    return Separable(matmul.result, placings, live_outs, widths)


def kept_axes(op: Op, i: int, sizing: Sizing) -> dict[int, int | None]:
    """Maps each axis of operand `i` that `op` can be split along to its result axis, or to None if it is summed."""
    shape = op.operands[i].shape
    if OPS[op.name].axes:
        adds = op.name == "dot" or op.attributes.get("kind") == "sum"
        return {axis: target for axis, target in enumerate(axis_map(op)[i]) if target is not None or adds}
    if op.name == "slice":
        axes = ((axis, target) for target, axis in enumerate(window_axes(op)) if op["origin"][axis] == 0)
        return {axis: target for axis, target in axes if sizing.equal(op["extent"][axis], shape[axis])}
    if op.name == "reshape":
        groups = reshape_groups(shape, op.result.shape, sizing.equal)
        return {before[0]: after[0] for before, after in groups if len(before) == len(after) == 1}
    if op.name == "take" and i == 0:
        targets = (counted_axis(index, size, sizing) for index, size in zip(indices_of(op), shape))
        return {axis: target for axis, target in enumerate(targets) if target is not None}
    return {axis: axis for axis in range(len(shape)) if op.name == "take"}


def _placing_of(op: Op, placings: Mapping[Value, Placing], sizing: Sizing) -> Placing | None:
    found: set[Placing] = set()
    for i, placing in ((i, placings[operand]) for i, operand in enumerate(op.operands) if operand in placings):
        targets = kept_axes(op, i, sizing) if len(op.results) == 1 else {}
        if not all(axis in targets or (axis is None and op.name == "arrange") for axis in placing):
            return None
        found.add(tuple(None if axis is None else targets[axis] for axis in placing))
    return found.pop() if len(found) == 1 else None


def _way_to_store(value: Value, uses: Uses) -> tuple[list[Op], Op | None]:
    """Returns the single-use chain of ops by which `value` fills a newly allocated array, and its final store."""
    steps: list[Op] = []
    while len(uses.users[value]) == 1:
        (op,) = uses.users[value]
        if op.name == "store":
            memory = op.operands[0]
            writes = [user for user in uses.users[memory] if memory in written_memory(user)]
            return (steps, op) if memory.producer in uses.position and is_whole(op) and writes == [op] else ([], None)
        in_place = OPS[op.name].elementwise or (op.name == "arrange" and None not in op["axes"])
        if not in_place or op.result.rank != value.rank or any(x.rank for x in op.operands if x is not value):
            break
        steps.append(op)
        value = op.result
    return [], None
