"""Gives a loop's adds to a spare warp of the producer's warpgroup, which waits for its turn and adds by TMA.

The consumers only write each tile to a channel, so they wait neither for other blocks nor for L2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.core import Block, Memory, Op, Shared, Value
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops import OPS, Effect, window_axes
from tkdsl.ir.ops.counters import COUNTER_OPS
from tkdsl.ir.ops.scheduled import CONSUMERS, PRODUCER, Channel, Role
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most, minimum
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, suits_tma
from tkdsl.lowering.gpu.ordered_adds import adds_in
from tkdsl.lowering.passes.dce import rewrite_in_place

ADDER = "adder"


def suits_tma_add(add: Op) -> bool:
    memory, tile, inner = add.operands[0].type, add.operands[1], contiguous_axis(add)
    assert isinstance(memory, Memory)
    is_matrix = tile.rank == 2 and tile.dtype.itemsize == 4 and tile.dtype.is_float
    return is_matrix and inner is not None and suits_tma(memory, add["origin"], window_axes(add)[inner])


def add_by_tma(grid: Op) -> None:
    roles = grid.body.ops[0] if "adds_along" in grid.attributes else None
    if not roles or roles.name != "roles" or not suits_tma_add(add := next(adds_in(grid))):
        return
    programs = {role.name: (role, region) for role, region in zip(roles["roles"], roles.regions)}
    (producer, _), (_, consumers), tile = programs[PRODUCER], programs[CONSUMERS], add.operands[1]
    shape = tile.type.static_shape
    slot = Shared(tile.dtype, shape, swizzled(shape, contiguous_axis(add) or 0, tile.dtype.itemsize, {}))
    adder = Block(ops=consumers.ops)
    rewrite_in_place(adder, _Adder(add))
    if producer.active > 1 or not slot.layout.swizzle or any(x.rank for op in adder.walk() for x in op.results):
        return
    rewrite_in_place(consumers, _Consumer(add))
    own = Role(ADDER, producer.first_thread + WARP, WARPGROUP - WARP, 1, producer.registers, computes=False)
    after = roles["roles"].index(producer) + 1
    before, later = roles["roles"][: after - 1], roles["roles"][after:]
    roles.attributes["roles"] = (*before, replace(producer, threads=WARP), own, *later)
    roles.regions.insert(after, adder)
    grid.attributes["channels"] = (*grid["channels"], Channel(ADDER, (slot,), 1, CONSUMERS, ADDER))


class _Adder(Rewriter):
    """Keeps the counters and the control flow. Whatever else is left is dead code."""

    def __init__(self, add: Op) -> None:
        super().__init__()
        self.store_op = add

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op is self.store_op:
            window = {name: self.mapped(op[name]) for name in ("origin", "extent")}
            return self.add("tma_add", op.operands[:1], ring=ADDER, peers=1, **window).results
        if OPS[op.name].effect in (Effect.WRITE, Effect.ORDERED) and op.name not in COUNTER_OPS:
            return [self.full(x.shape, self.const(0, x.dtype)) for x in op.results]
        return self.copy(op)


class _Consumer(Rewriter):
    def __init__(self, add: Op) -> None:
        super().__init__()
        self.store_op = add

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op is not self.store_op:
            return [] if op.name in COUNTER_OPS else self.copy(op)
        memory, tile = op.operands[0], self[op.operands[1]]
        for i, axis in enumerate(window_axes(op)):  # TMA clips only at the array's edge, so other padding adds 0.
            start, extent = self.mapped(op["origin"][axis]), self.mapped(op["extent"][axis])
            if not at_most(minimum(tile.shape[i], memory.shape[axis] - start), extent):
                tile = self.value("mask", [tile], tile.type, axis=i, extent=extent, fill=0)
        return self.add("stage", [tile], ring=ADDER).results
