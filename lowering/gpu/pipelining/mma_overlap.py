"""Overlaps asynchronous MMAs with the vector loads that follow them, or with the next iteration's MMAs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Op, Shared, Value, use_counts
from tkdsl.ir.ops import is_guarded, is_pure, reads_memory, written_memory
from tkdsl.ir.ops.scheduled import Channel, channels_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import long_axes
from tkdsl.lowering.schedule import Schedule


def hoist_small_loads(consumer: Block, grid: Op) -> None:
    """Hoists loads of vectors, such as scales, above a block's MMAs, which then hide their latency."""
    written = written_memory(grid)
    for block in consumer.blocks():
        _hoist_within(block, written)


def _hoist_within(block: Block, written: set[Value]) -> None:
    first = next((i for i, op in enumerate(block.ops) if op.name in ("receive", "mma") or op.regions), len(block.ops))
    stop = next((i for i, op in enumerate(block.ops) if op.regions), len(block.ops))
    blocked, movable = set[Value](), []
    for op in block.ops[first:stop]:
        is_small = reads_memory(op) and op.operands[0] not in written and len(long_axes(op.result)) < 2
        if (is_small or is_pure(op)) and blocked.isdisjoint(op.inputs()):
            movable.append(op)
        else:
            blocked.update(op.results)
    needed = backward_slice((op.result for op in movable if reads_memory(op)), movable)
    moved = [op for op in movable if op.result in needed]
    block.ops[first:] = moved + [op for op in block.ops[first:] if op not in moved]


def overlap_iterations(consumer: Block, grid: Op, schedule: Schedule) -> None:
    """If a loop only accumulates MMAs of received tiles, each iteration's MMAs stay in flight during the next."""
    for block in consumer.blocks() if schedule.overlap else ():
        ops, block.ops = block.ops, []
        for op in ops:
            if op.name == "for" and not is_guarded(op) and (wait := _final_wait(op, channels_of(grid))):
                _overlap(Builder(block), op, wait)
            else:
                block.ops.append(op)


def _overlap(builder: Builder, loop: Op, wait: Op) -> None:
    span, position = loop.axes[0].range, loop.axes[0].position
    *body, end = loop.body.ops
    releases = [op for op in body[body.index(wait) :] if op.name == "release"]
    outside = [source for value in wait.operands if (source := Arranged.of(value).source) in loop.free_values()]
    inner = replace(loop, results=[Value(x.type, x.name) for x in loop.results])
    accumulators = [result for result, value in zip(inner.results, end.operands) if value in wait.operands]
    wait.operands, wait.attributes["pending"] = [], sum(op.name == "mma" for op in body)

    def precedes(low: Size, high: Size) -> Value:
        return builder.elementwise("lt", builder.index(low), builder.index(high))

    builder.location, inner.body.ops = wait.location, [op for op in body if op not in releases]
    with builder.inside(inner.body):
        late = [Op("release", [], op.attributes | {"previous": True}, []) for op in releases]
        builder.when(precedes(span.start, position.size), late)
    inner.body.ops.append(end)
    # ptxas serialises the MMAs if a path that skips the loop joins this one before the last wait.
    with builder.inside(Block(ops=[inner])) as running:
        builder.add("mma_wait", [*accumulators, *outside], pending=0)
        running.ops += releases
        builder.add("yield", inner.results)
    skipping = Block(ops=[Op("yield", loop.operands, {}, [])])
    runs = precedes(span.start, span.stop)
    builder.block.ops.append(Op("if", [runs], {}, loop.results, [running, skipping], loop.location))


def _final_wait(loop: Op, channels: Mapping[str, Channel]) -> Op | None:
    """The loop's only wait, provided that no thread touches the accumulators or the MMAs' operands."""
    body, uses = loop.body, use_counts(loop.body)
    waits = [op for op in body.walk() if op.name == "mma_wait"]
    if len(waits) != 1 or waits[0] not in body.ops:
        return None
    if any(op.name not in ("release", "fence", "yield") for op in body.ops[body.ops.index(waits[0]) + 1 :]):
        return None
    for matmul in (op for op in body.ops if op.name == "mma"):
        if matmul.extras:  # Threads hold its metadata in registers.
            return None
        for operand in matmul.multiplicands:
            maker = Arranged.of(operand).source.producer
            is_buffered = maker and maker.name == "receive" and channels[maker["channel"]].depth > 1
            if not isinstance(operand.type, Shared) or (maker in body.ops and not is_buffered):
                return None
    for value in (value for value in waits[0].operands if value.made_by("mma")):
        first = value
        while (mma := first.made_by("mma")) and mma in body.ops and mma.accumulator:
            first = mma.accumulator
        if uses[value] != 2 or uses[first] != 1 or (first, value) not in zip(loop.carried, body.yielded):
            return None
    return waits[0]
