"""Waits for each product as late as it can, and hands each received tile back after its last reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Op, Shared, Value, use_counts
from tkdsl.ir.ops import is_guarded, is_pure, reads_memory
from tkdsl.ir.scheduled import Channel
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.views import View

# ptxas cannot follow products in flight across these, and would wait by itself.
_BRANCHING = ("yield", "load", "store", "staged_store", "gather", "scatter", "print")
_THREAD_READS = ("fetch", "take", "unpack", "dot", "warp_mma")


def sources(op: Op) -> set[Value]:
    """The values whose data `op` reads, seen through views. Making a view reads nothing."""
    return set() if op.name == "arrange" and op.result.rank else {View.of(x).source for x in op.free_values()}


def _wait(builder: Builder, finished: list[Op], in_flight: list[Op]) -> None:
    """Its operands keep the products' inputs alive until then, for the passes that follow."""
    chained = {op.operands[2] for op in (*finished, *in_flight) if op.operands[2:]}
    values = [value for op in finished for value in (op.result, *op.operands[:2]) if value not in chained]
    builder.add("mma_wait", values, pending=len(in_flight))


def hoist_small_loads(block: Block, written: set[Value]) -> None:
    """Moves loads of vectors, such as scales, up before a block's products, which then hide their latency."""
    for region in (region for op in block.ops for region in op.regions):
        hoist_small_loads(region, written)
    first = next((i for i, op in enumerate(block.ops) if op.name in ("receive", "mma") or op.regions), len(block.ops))
    stop = next((i for i, op in enumerate(block.ops) if op.regions), len(block.ops))
    blocked, movable = set[Value](), []
    for op in block.ops[first:stop]:
        is_small = reads_memory(op) and op.operands[0] not in written and sum(size != 1 for size in op.result.shape) < 2
        if (is_small or is_pure(op)) and blocked.isdisjoint(op.inputs()):
            movable.append(op)
        else:
            blocked.update(op.results)
    needed, moved = set[Value](), list[Op]()
    for op in reversed(movable):
        if reads_memory(op) or op.result in needed:
            needed.update(op.inputs())
            moved.insert(0, op)
    block.ops[first:] = moved + [op for op in block.ops[first:] if op not in moved]


def insert_waits(block: Block, overlap: bool, uses: Counter[Value] | None = None) -> None:
    uses = uses or use_counts(block)
    ops, block.ops = block.ops, []
    builder = Builder(block)
    in_flight: list[Op] = []
    for op in ops:
        read = sources(op)
        if op.name == "mma" and op.operands[2:] and uses[addend := op.operands[2]] == 1:
            earlier = addend.made_by("mma")
            if earlier and earlier.attributes == op.attributes:  # same-shaped products may chain while in flight
                read.discard(addend)
        ends_run = not overlap or bool(op.regions) or op.name in _BRANCHING
        count = max((i + 1 for i, mma in enumerate(in_flight) if ends_run or mma.result in read), default=0)
        if count:
            builder.location = in_flight[count - 1].location
            _wait(builder, in_flight[:count], in_flight[count:])
            del in_flight[:count]
        for region in op.regions:
            insert_waits(region, overlap, uses)
        block.ops.append(op)
        in_flight += [op] * (op.name == "mma")


def insert_releases(block: Block, read_by_threads: set[str] | None = None) -> None:
    if read_by_threads is None:
        reads = (View.of(x).source for op in block.walk() if op.name in _THREAD_READS for x in op.operands)
        read_by_threads = {op["channel"] for value in reads if (op := value.made_by("receive", "recall"))}
    held = {op.result: op["channel"] for op in block.ops if op.name == "recall" or op.attributes.get("kept") is False}
    last_reader = {held[value]: op for op in block.ops for value in (*op.results, *sources(op)) if value in held}
    ops, block.ops = block.ops, []
    builder = Builder(block)
    for op in ops:
        for region in op.regions:
            insert_releases(region, read_by_threads)
        block.ops.append(op)
        builder.location = op.location
        done = [channel for channel, reader in last_reader.items() if reader is op]
        if read_by_threads.intersection(done):
            builder.add("fence")
        for channel in done:
            builder.add("release", channel=channel, by_threads=channel in read_by_threads)


def overlap_iterations(block: Block, channels: Mapping[str, Channel]) -> None:
    """Where a loop only accumulates products of received tiles, leave each trip's in flight during the next."""
    ops, block.ops = block.ops, []
    builder = Builder(block)
    for op in ops:
        for region in op.regions:
            overlap_iterations(region, channels)
        if op.name == "for" and not is_guarded(op) and (wait := _final_wait(op, channels)):
            _overlap(builder, op, wait)
        else:
            block.ops.append(op)


def _overlap(builder: Builder, loop: Op, wait: Op) -> None:
    span, position = loop.axes[0].range, loop.axes[0].position
    *body, end = loop.body.ops
    releases = [op for op in body[body.index(wait) :] if op.name == "release"]
    outside = [source for value in wait.operands if (source := View.of(value).source) in loop.free_values()]
    inner = Op(
        "for",
        loop.operands,
        loop.attributes,
        [Value(x.type, x.name) for x in loop.results],
        loop.regions,
        loop.location,
    )
    accumulators = [result for result, value in zip(inner.results, end.operands) if value in wait.operands]
    wait.operands, wait.attributes["pending"] = [], sum(op.name == "mma" for op in body)

    def precedes(low: Size, high: Size) -> Value:
        return builder.elementwise("lt", builder.index(low), builder.index(high))

    builder.location, inner.body.ops = wait.location, [op for op in body if op not in releases]
    with builder.inside(inner.body):
        builder.when(precedes(span.start, position.size), [Op("release", [], op.attributes, []) for op in releases])
    inner.body.ops.append(end)
    # ptxas serialises the products if a path that skips the loop joins this one before the last wait.
    with builder.inside(Block(ops=[inner])) as running:
        builder.add("mma_wait", [*accumulators, *outside], pending=0)
        running.ops += releases
        builder.add("yield", inner.results)
    skipping = Block(ops=[Op("yield", loop.operands, {}, [])])
    runs = precedes(span.start, span.stop)
    builder.block.ops.append(Op("if", [runs], {}, loop.results, [running, skipping], loop.location))


def _final_wait(loop: Op, channels: Mapping[str, Channel]) -> Op | None:
    """The loop's one wait, if no thread touches the accumulators, or anything that the products read."""
    body, uses = loop.body, use_counts(loop.body)
    waits = [op for op in body.walk() if op.name == "mma_wait"]
    if len(waits) != 1 or waits[0] not in body.ops:
        return None
    if any(op.name not in ("release", "fence", "yield") for op in body.ops[body.ops.index(waits[0]) + 1 :]):
        return None
    for product in (op for op in body.ops if op.name == "mma"):
        for operand in product.operands[:2]:
            maker = View.of(operand).source.producer
            ring = maker and maker.name == "receive" and channels[maker["channel"]].depth > 1
            if not isinstance(operand.type, Shared) or (maker in body.ops and not ring):
                return None
    for value in (value for value in waits[0].operands if value.made_by("mma")):
        first = value
        while (mma := first.made_by("mma")) and mma in body.ops and mma.operands[2:]:
            first = mma.operands[2]
        if uses[value] != 2 or uses[first] != 1 or (first, value) not in zip(loop.carried, body.yielded):
            return None
    return waits[0]
