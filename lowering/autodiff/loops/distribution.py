"""Loop distribution: takes all but the recurrence out of a grid's reversed loop, as chunked linear attention does.

The program's own grid tapes the states. A second grid runs only the recurrence of their cotangents, and tapes those.
With both at hand the iterations are independent, so a third grid has the loop's axis as one of its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice
from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Block, Memory, Op, Tensor, Value
from tkdsl.ir.dtypes import DType, widened
from tkdsl.ir.ops import OPS, Effect, is_guarded, reads_memory, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff.loops.checkpointing import Checkpointer, is_linear, needed_states
from tkdsl.lowering.autodiff.loops.costs import STEP_LATENCY, LoopCosts
from tkdsl.lowering.autodiff.loops.tapes import OVERWRITES, STATES, Tapes, moved, placeholder, taped_dtype
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.rewriting import Uses

SEGMENTS_PER_WORKER = 2
RECURRENCE_WORK, REST_WORK = 2, 3  # times the forward's, in the first two grids and in the third


class Distributed(NamedTuple):
    """Two programs to reverse in place of a grid. The first adds `probes` to the states, and the second stores them."""

    recurrence: Op
    rest: Op
    probes: dict[Value, Value]  # zeros, each with the tape that is its shadow


def distributable_loop(grid: Op, tapes: Tapes) -> Op | None:
    loops, written = [op for op in grid.body.ops if op.regions], written_memory(grid)
    if len(loops) != 1 or loops[0].name != "for" or is_guarded(loops[0]) or not needed_states(loops[0]):
        return None
    if any(OVERWRITES in op.attributes or (reads_memory(op) and op.operands[0] in written) for op in grid.walk()):
        return None
    ends = (end for axis in (*grid.axes, *loops[0].axes) for end in (axis.range.start, axis.range.stop))
    return loops[0] if tapes.knows(*ends) else None


def recurrence_seconds(grid: Op, loop: Op, costs: LoopCosts) -> float:
    """The time of the first two grids, and of their tapes."""
    blocks, work = math.prod(map(costs.trips, grid.axes)), costs.seconds(grid)
    states = sum(costs.count(math.prod(x.shape)) * taped_dtype(loop, x).itemsize for x in loop.carried)
    tapes = costs.keeping(2 * states * blocks * costs.trips(loop.axes[0]), (RECURRENCE_WORK + REST_WORK) * work)
    waiting = costs.waiting(grid) / (STEP_LATENCY if is_linear(loop) else 1)  # Without reductions, loads run ahead.
    return RECURRENCE_WORK * max(work * costs.idleness(blocks), waiting) + tapes


def in_segments(grid: Op, loop: Op, tapes: Tapes, costs: LoopCosts) -> Op | None:
    """A copy of a grid of few blocks, whose loop is cut into segments that would fill the machine together."""
    count = SEGMENTS_PER_WORKER * costs.chip.workers // math.prod(map(costs.trips, grid.axes))
    if count < 2 or (length := costs.trips(loop.axes[0]) // count) < 2 or not is_linear(loop):
        return None
    copier = Rewriter()
    copier.copy(grid)
    (copy,), place = copier.block.ops, grid.body.ops.index(loop)
    cutter = Checkpointer(tapes, costs)
    cutter.cut(copy.body.ops[place], 1 << length.bit_length() - 1)
    copy.body.ops[place : place + 1] = cutter.block.ops
    for op in copy.walk():
        op.attributes.pop(STATES, None)
    return copy


def independent_iterations(grid: Op, loop: Op, given: Mapping[int, Window]) -> Op:
    """A grid of the loop's iterations, each of which stores its new states at `given`. The old ones come from tapes."""
    copier = Rewriter()
    axes = [copier.copy_axis(axis) for axis in (*grid.axes, *loop.axes)]
    with copier.inside(loop_body(axes)) as body:
        before = grid.body.ops[: grid.body.ops.index(loop)]
        copier.visit_all([op for op in before if OPS[op.name].effect is not Effect.WRITE])
        for carried, initial in zip(loop.carried, loop.operands):
            copier.bind(carried, placeholder(copier, copier[initial]))
        states = copier.inline(loop.body)
        for i, window in given.items():
            copier.append(moved(window, copier).store(states[i], loop.location))
    copier.location = grid.location
    return copier.grid(axes, body)


def distribute(
    grid: Op,
    loop: Op,
    reached: Collection[Value],
    active: Collection[Value],
    tapes: Tapes,
    costs: LoopCosts,
    block: Block,
) -> Distributed:
    """Also makes `grid` write its tapes. The probes are defined in `block`."""
    axes, builder = [*grid.axes, *loop.axes], Rewriter(block)
    builder.location = loop.location
    dtypes: list[DType] = [taped_dtype(loop, carried) for carried in loop.carried]
    for op in _worth_keeping(loop, active, costs):
        tapes.keep(op, axes)
    tapes.keep_states(loop, axes)
    given, probes = {}, {}
    for i, carried in enumerate(loop.carried):
        if loop.results[i] in reached:
            dtype = widened(dtypes[i]) if dtypes[i] is carried.dtype else dtypes[i]
            given[i] = window = tapes.tape(
                Value(Tensor(dtype, carried.shape), f"d_{carried.name}"), axes, loop.location
            )
            probes[i] = builder.full(window.memory.shape, builder.const(0, carried.dtype))
    cutter = _Cutter(loop, {i: Window(probes[i], given[i].origin, given[i].along) for i in given})
    cutter.copy(grid)
    shadows = {probes[i]: window.memory for i, window in given.items()}
    return Distributed(cutter.block.ops[-1], independent_iterations(grid, loop, given), shadows)


def _worth_keeping(loop: Op, active: Collection[Value], costs: LoopCosts) -> list[Op]:
    """The costly values without a gradient that the states need anyway. Two more grids would compute them again.

    What follows from the states is not among them: it would be a second state for each iteration.
    """
    users, for_states = Uses(loop.body.ops).users, backward_slice(loop.body.yielded, loop.body.ops)
    for_states -= forward_slice(loop.carried, loop.body.ops)
    found = []
    for op in (op for op in loop.body.ops if len(op.results) == 1 and not op.regions and op.result in for_states):
        if op.result not in active and any(x in active for user in users[op.result] for x in user.results):
            others = [x for x in loop.body.yielded if x is not op.result]
            shared = backward_slice(others, [x for x in loop.body.ops if x is not op])
            sources = backward_slice([op.result], loop.body.ops) - shared
            own = (x for x in loop.body.ops if x is op or not sources.isdisjoint(x.results))
            if 2 * sum(map(costs.seconds, own)) > 3 * costs.nbytes(op.result) / costs.rates.memory:
                found.append(op)
    return found


class _Cutter(Rewriter):
    """Copies a grid so that nothing in its loop has a gradient, but for the states and the probes."""

    def __init__(self, loop: Op, probes: Mapping[int, Window]) -> None:
        super().__init__()
        self.cut, self.probes = loop, probes
        self.inner, self.is_linear = set(loop.body.walk()), is_linear(loop)
        self.outer = {x for x in loop.free_values() if x.dtype.is_float and not isinstance(x.type, Memory)}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op is self.cut:
            return self.copy(op, None, **{STATES: "at hand"})
        if op not in self.inner:
            return self.copy(op)
        is_access = op.name in ("slice", "take")  # of an array that may be far larger than a tile
        operands = [self._stopped(self[x]) if x in self.outer and not is_access else self[x] for x in op.operands]
        if op is self.cut.body.ops[-1]:
            for i, window in self.probes.items():
                load = moved(window, self).load(Value(operands[i].type), op.location)
                probe = self.load(window.memory, load["origin"], load["extent"])
                operands[i] = self.elementwise("add", operands[i], probe)
        is_plain_loop = op.name == "for" and not is_guarded(op)
        results = self.copy(op, operands, **{STATES: "recomputed"} if is_plain_loop and self.is_linear else {})
        return (
            list(map(self._stopped, results))
            if reads_memory(op) or (is_access and op.operands[0] in self.outer)
            else results
        )

    def _stopped(self, value: Value) -> Value:
        return placeholder(self, value) if value.dtype.is_float else value
