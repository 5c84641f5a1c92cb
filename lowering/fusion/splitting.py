"""Cuts long sweeps into stretches and merges their states: across blocks to fill the machine, and within a block so
that rounding error does not grow with the length. The order of merging is fixed, so results are deterministic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.sizes import Size, ceil_divide, minimum
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.nests import MANY_TILES, TYPICAL_TILE, Nest, block_count, starves
from tkdsl.lowering.fusion.nodes import Access, Axis, Loop, in_order, volume, walk
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.fusion.states import Values
from tkdsl.lowering.fusion.sweeps import Scope, Store, Stretch, Sweep
from tkdsl.lowering.fusion.tile_axes import choose_tiled, contiguous_axes, is_matrix_product

SKINNY = 16  # a product is split only if it reads this many times more elements than it sums into
FAN_IN = 64  # blocks that are merged one after another


def split(nest: Nest, scratch: Scratch, sizing: Sizing) -> list[Nest]:
    """One launch for the partial states of each sweep that needs more blocks, and one that merges and finishes."""
    graph, nests = nest.graph, []
    sweeps: list[Sweep] = []
    for sweep in nest.scope.sweeps:
        if not _needs_more_blocks(sweep, nest, sizing):
            sweeps.append(sweep)
            continue
        axis = _main_axis(sweep, sizing)
        count, length = _share_out(axis, sweep, nest, sizing)
        part, merge = Axis(count, graph.root), Loop(graph.root, [count])
        stores, parts = [], {}
        for state, name in sweep.recurrence.names().items():
            axes = sorted(in_order(sweep.results[state].axes), key=lambda axis: axis.whole)
            shape, indices = [count, *(axis.length for axis in axes)], [axis.size for axis in axes]
            memory = scratch.allocate(f"partial_{name}", state.dtype, shape, nest.location).memory
            stores.append(Store(sweep.results[state], Access(memory, (part.size, *indices)), graph.root, nest.location))
            parts[state] = graph.access("read", Access(memory, (merge.axes[0].size, *indices)))
        stretch = Stretch(axis, part.size * length, minimum(part.size * length + length, axis.length))
        earlier = Scope(sweeps).without_stores(lambda _: True).sweeps
        partial = Scope([*earlier, replace(sweep, finished={}, stretches=(stretch,), span=length)], stores)
        nests.append(replace(nest, grid=[*nest.grid, part], scope=partial))
        sweeps.append(_merging(sweep, merge, parts, Scope()))
    if not nests:
        return [nest]
    scope = Scope(sweeps, nest.scope.stores)
    stores = [store for inner in (scope, *(sweep.body for sweep in sweeps)) for store in inner.stores]
    return [*nests, replace(nest, scope=scope, tiled=choose_tiled(scope.roots(), stores, sizing, False))]


def _share_out(axis: Axis, sweep: Sweep, nest: Nest, sizing: Sizing) -> tuple[Size, Size]:
    """How many stretches to cut `axis` into, and their length. Those of an outer sweep are heavy, so may be short."""
    blocks = sizing.rounded_up(block_count(nest.grid, nest.nodes))
    count = max(2 * sizing.chip.workers // blocks, 2)
    whole_tiles = sizing.chip.longest_product_axis // (MANY_TILES if sweep.body.sweeps else 1)
    granule = max(whole_tiles, 1) if axis in nest.tiled else 1
    return minimum(count, ceil_divide(axis.length, granule)), ceil_divide(axis.length, count * granule) * granule


def _needs_more_blocks(sweep: Sweep, nest: Nest, sizing: Sizing) -> bool:
    if not sweep.results or sweep.scans or not starves(nest.grid, sweep.loop.lengths, nest.nodes, sizing):
        return False
    if not nest.multiplies or sweep.body.stores:
        return True
    reads = [volume(node.axes) for node in walk(sweep.roots()) if node.op == "read"]
    return is_skinny(sum(volume(node.axes) for node in sweep.results.values()), reads, sizing)


def is_skinny(sums: Size, reads: Sequence[Size], sizing: Sizing) -> bool:
    """Whether partial sums of so many elements cost little, beside reading arrays of these sizes."""
    return any(sizing.likely_at_most(sums * SKINNY - read, 0) for read in dict.fromkeys(reads))


def _main_axis(sweep: Sweep, sizing: Sizing) -> Axis:
    *outer, last = sweep.loop.axes
    if long := next((axis for axis in outer if not sizing.likely_at_most(axis.length, TYPICAL_TILE)), None):
        return long
    if outer and sizing.likely_at_most(last.length, sizing.chip.longest_product_axis):  # as a group of weights is
        return max(outer, key=lambda axis: sizing.rounded_up(axis.length))
    return last


def _merging(sweep: Sweep, loop: Loop, parts: Values, body: Scope) -> Sweep:
    return Sweep(loop, sweep.recurrence, sweep.recurrence.step(loop, parts), sweep.results, sweep.finished, body)


def block_sums(scope: Scope, sizing: Sizing) -> Scope:
    """Long sweeps that add up floats become nested loops, of which each inner one starts from zero."""
    sweeps = [replace(sweep, body=block_sums(sweep.body, sizing)) for sweep in scope.sweeps]
    return Scope([_blocked(sweep, sizing) if _drifts(sweep, sizing) else sweep for sweep in sweeps], scope.stores)


def _drifts(sweep: Sweep, sizing: Sizing) -> bool:
    """Rounding the operands of a 16-bit product costs more than any order of adding does."""
    sums = [node for node in walk(sweep.step.new.values(), lambda node: node.op != "partial") if node.op == "partial"]
    sums = [node for node in sums if node.detail.kind == "sum" and node.dtype.is_float]
    bodies = [node.operands[0] for node in sums]
    if (
        not sums
        or sweep.scans
        or any(is_matrix_product(body) and body.operands[0].dtype.is_narrow_float for body in bodies)
    ):
        return False
    length = math.prod(sweep.loop.lengths)
    return sweep.loop is sweep.recurrence.loop and not sizing.likely_at_most(length, sizing.chip.longest_row)


def _blocked(sweep: Sweep, sizing: Sizing) -> Sweep:
    axis = sweep.stretches[0].axis if sweep.stretches else _main_axis(sweep, sizing)
    _, start, stop = sweep.stretches[0] if sweep.stretches else Stretch(axis, 0, axis.length)
    reads = (node.detail for node in walk(sweep.step.new.values()) if node.op == "read")
    if axis is not sweep.loop.axes[-1]:
        length = FAN_IN
    elif axis in contiguous_axes(reads) or sweep.body.sweeps:  # vector lanes share the additions out
        length = sizing.chip.longest_row // 2
    else:
        length = sizing.chip.longest_product_axis * 2
    lengths = [length] if sizing.likely_at_most(axis.length, length * FAN_IN) else [length * FAN_IN, length]

    def merged(results: Values, start: Size, span: Size, lengths: Sequence[int]) -> Sweep:
        if not lengths:
            return replace(
                sweep, results=results, finished={}, stretches=(Stretch(axis, start, minimum(start + span, stop)),)
            )
        loop = Loop(sweep.loop.parent, [ceil_divide(span, lengths[0])])
        parts = {state: sweep.recurrence.value("final", state, loop) for state in results}
        inner = merged(parts, start + loop.axes[0].size * lengths[0], lengths[0], lengths[1:])
        return replace(_merging(sweep, loop, parts, Scope([inner])), results=results, finished={})

    return replace(merged(sweep.results, start, sweep.span or axis.length, lengths), finished=sweep.finished)
