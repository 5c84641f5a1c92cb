"""Blocked summation: adds long sums in chunks, and the chunks in groups, to bound the rounding error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.sizes import Size, minimum
from tkdsl.lowering.fusion.loop_nests.nodes import Domain, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Chunk, ReductionLoop, Scope
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes, is_matmul
from tkdsl.lowering.fusion.online_reduction.states import Values
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import main_axis

FAN_IN = 64  # the number of chunks that are merged sequentially


def block_long_sums(scope: Scope, sizing: Sizing) -> Scope:
    """Rewrites each long floating-point sum as nested loops, in which every inner loop starts from zero."""
    loops = [replace(loop, body=block_long_sums(loop.body, sizing)) for loop in scope.loops]
    return Scope([_nested(loop, sizing) if _loses_accuracy(loop, sizing) else loop for loop in loops], scope.stores)


def _loses_accuracy(loop: ReductionLoop, sizing: Sizing) -> bool:
    """A 16-bit matmul is exempt, because rounding its operands loses more than any summation order does."""
    sums = [node for node in walk(loop.step.new.values(), lambda node: node.op != "partial") if node.op == "partial"]
    sums = [node for node in sums if node.detail.kind == "sum" and node.dtype.is_float]
    is_narrow = any(is_matmul(x.operands[0]) and x.operands[0].operands[0].dtype.is_narrow_float for x in sums)
    if not sums or is_narrow or loop.scans or loop.domain.ordered:
        return False
    length, longest = math.prod(loop.domain.lengths), sizing.chip.longest_row
    if loop.is_splittable and loop.body.stores and all(x.axes and all(a.whole for a in x.axes) for x in sums):
        longest *= sizing.chip.workers  # Every worker takes a part, and has no room for a second row.
    return loop.domain is loop.recurrence.domain and not sizing.likely_at_most(length, longest)


def _nested(loop: ReductionLoop, sizing: Sizing) -> ReductionLoop:
    axis = main_axis(loop, sizing)
    reads = (node.detail for node in walk(loop.step.new.values()) if node.op == "read")
    if axis is not loop.domain.axes[-1]:
        length = FAN_IN
    elif axis in contiguous_axes(reads) or loop.body.loops:  # Vector lanes already divide the additions.
        length = sizing.chip.longest_row // 2
    else:
        length = sizing.chip.longest_matmul_axis * 2
    lengths = [length] if sizing.likely_at_most(axis.length, length * FAN_IN) else [length * FAN_IN, length]

    def merged(results: Values, start: Size, stop: Size, lengths: Sequence[int]) -> ReductionLoop:
        if not lengths:
            return replace(loop, results=results, finished={}, chunk=Chunk(axis, start, stop))
        (first,) = Domain(loop.domain.parent, [axis.length]).axes
        parts = {state: loop.recurrence.value("final", state, first.domain) for state in results}
        inner = merged(parts, first.size, minimum(first.size + lengths[0], stop), lengths[1:])
        outer = loop.merging(Chunk(first, start, stop, lengths[0]), parts, Scope([inner]))
        return replace(outer, results=results, finished={})

    return replace(merged(loop.results, 0, axis.length, lengths), finished=loop.finished)
