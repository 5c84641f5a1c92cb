"""Waits for each asynchronous MMA as late as possible, and releases each ring-buffer slot after its last reader."""

from __future__ import annotations

from collections import Counter

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Op, Value, use_counts
from tkdsl.lowering.gpu.layouts.views import Arranged, sources_read
from tkdsl.lowering.schedule import Schedule

# ptxas cannot track MMAs in flight across these ops, and would insert waits of its own.
_BRANCHING = ("yield", "load", "store", "tma_store", "gather", "scatter", "print")
_THREAD_READS: tuple[str, ...] = ("load_shared", "store_shared", "take", "unpack", "dot", "warp_mma", "transform")
_THREAD_READS += ("stage_widened", "take_signs")


def _wait(builder: Builder, finished: list[Op], in_flight: list[Op]) -> None:
    """The wait's operands keep the MMAs' inputs live until that point, for the passes that follow."""
    chained = {op.accumulator for op in (*finished, *in_flight)}
    values = [value for op in finished for value in (op.result, *op.multiplicands) if value not in chained]
    builder.add("mma_wait", values, pending=len(in_flight))


def insert_waits(consumer: Block, schedule: Schedule) -> None:
    uses = use_counts(consumer)
    for block in consumer.blocks():
        _insert_waits(block, bool(schedule.overlap), uses)


def _insert_waits(block: Block, overlap: bool, uses: Counter[Value]) -> None:
    ops, block.ops = block.ops, []
    builder = Builder(block)
    in_flight: list[Op] = []
    for op in ops:
        read = sources_read(op)
        if op.name == "mma" and (addend := op.accumulator) and uses[addend] == 1:
            earlier = addend.made_by("mma")
            if earlier and earlier.attributes == op.attributes:  # MMAs of one shape may share an accumulator in flight.
                read.discard(addend)
        drains = not overlap or bool(op.regions) or op.name in _BRANCHING
        count = max((i + 1 for i, mma in enumerate(in_flight) if drains or mma.result in read), default=0)
        if count:
            builder.location = in_flight[count - 1].location
            _wait(builder, in_flight[:count], in_flight[count:])
            del in_flight[:count]
        block.ops.append(op)
        if op.name == "mma":
            in_flight.append(op)


def insert_releases(consumer: Block, grid: Op) -> None:
    """A channel that a role fills for itself needs none, because that role's barriers free its slots."""
    if any(channel.source != channel.destination for channel in grid["channels"]):
        tiles = (op.operands if op.name in _THREAD_READS else op.extras for op in consumer.walk())
        reads = (Arranged.of(x).source for each in tiles for x in each)
        read_by_threads = {op["channel"] for value in reads if (op := value.made_by("receive", "recall"))}
        for block in consumer.blocks():
            _insert_releases(block, read_by_threads)
        _mark_previous(consumer, Counter())


def _mark_previous(block: Block, held: Counter[str]) -> None:
    """Marks the ops that mean the slot before the newest, so that no counter has to track the oldest one."""
    for op in block.ops:
        if op.name == "receive" and op["part"] == 0:
            held[op["channel"]] += 1
        elif op.name in ("recall", "release"):
            if held[op["channel"]] > 1:
                op.attributes["previous"] = True
            held[op["channel"]] -= op.name == "release"
        for region in op.regions:
            _mark_previous(region, held.copy())


def _insert_releases(block: Block, read_by_threads: set[str]) -> None:
    held = {op.result: op["channel"] for op in block.ops if op.name == "recall" or op.attributes.get("kept") is False}
    last_reader = {held[value]: op for op in block.ops for value in (*op.results, *sources_read(op)) if value in held}
    ops, block.ops = block.ops, []
    builder = Builder(block)
    for op in ops:
        block.ops.append(op)
        builder.location = op.location
        done = [channel for channel, reader in last_reader.items() if reader is op]
        if read_by_threads.intersection(done):
            builder.add("fence")
        for channel in done:
            builder.add("release", channel=channel, by_threads=channel in read_by_threads)
