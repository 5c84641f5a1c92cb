"""Splits a block's program between a producer, which loads ahead, and the consumers, which compute.

The producer takes each load that feeds a tensor-core product, provided that it can find the address and the way there
from scalars alone, and that nothing in the grid writes that memory. It repeats the scalar control flow for itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tkdsl.ir.core import Block, Memory, Op, Shared, Value
from tkdsl.ir.ops import OPS, Effect, is_guarded, window_axes, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.scheduled import Channel
from tkdsl.ir.sizes import at_most, divisor, minimum
from tkdsl.lowering.dead_code import remove_dead_code
from tkdsl.lowering.gpu.coalescing import contiguous_axis, swizzled
from tkdsl.lowering.gpu.runs import VECTOR_BYTES

MOST_TMA_AXES = 5
LONGEST_BOX = 256
LONGEST_TMA_AXIS = 1 << 30  # coordinates are 32-bit


def producer_loads(body: Block, products: Sequence[Op]) -> dict[Op, list[Op]]:
    """Each with the loops round it. If no load feeds a product directly, the producer takes any matrices there are."""
    reachable = _within_reach(body) if products else {}
    matrices = {op: loops for op, loops in reachable.items() if sum(size != 1 for size in op.result.shape) >= 2}
    feeding = _feeding(products)
    return {op: loops for op, loops in matrices.items() if op in feeding} or matrices


def _feeding(products: Sequence[Op]) -> set[Op]:
    """The ops that reach an operand of these products through views and elementwise ops."""
    seen = set()
    pending = [operand for dot in products for operand in dot.operands[:2]]
    while pending:
        op = pending.pop().producer
        if op and op not in seen:
            seen.add(op)
            if op.name in ("arrange", "unpack") or OPS[op.name].elementwise:
                pending += op.operands
    return seen


def _within_reach(body: Block) -> dict[Op, list[Op]]:
    """The loads that a producer could issue, each with the loops round it."""
    written = written_memory(body)
    unknown: set[Value] = set()  # to the producer
    found: dict[Op, list[Op]] = {}

    def scan(block: Block, loops: list[Op], reachable: bool) -> None:
        for op in block.ops:
            steering = op.symbols() + op.carried[: is_guarded(op)] if op.name == "for" else op.inputs()
            known = reachable and unknown.isdisjoint(steering) and written.isdisjoint(op.operands)
            if op.name == "load" and known:
                found[op] = loops
            for region in op.regions:
                scan(region, loops + [op] * (op.name == "for"), known)
            for i, result in enumerate(op.results):
                sources = [region.yielded[i] for region in op.regions] + op.operands[i : i + 1] * (op.name == "for")
                if result.rank or not known or not unknown.isdisjoint(sources):
                    unknown.update([result, *op.carried[i : i + 1]] if op.name == "for" else [result])

    while True:  # a carried scalar may turn out to depend on tiles
        count = len(unknown)
        found.clear()
        scan(body, [], True)
        if len(unknown) == count:
            return found


def ring_depth(loops: Sequence[Op], depth: int) -> int:
    """Only the innermost loops load ahead; a tile from further out is in use for long enough."""
    return depth if loops and not any(op.name == "for" for op in loops[-1].body.walk()) else 1


def open_channels(body: Block, products: Sequence[Op], depth: int, pieces: Mapping[int, int]) -> dict[str, Channel]:
    """Marks the producer's loads with the name of their channel."""
    channels: dict[str, Channel] = {}
    packed = {op.operands[0] for op in body.walk() if op.name == "unpack"}
    for load, loops in producer_loads(body, products).items():
        shape, dtype = load.result.type.static_shape, load.result.dtype
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        if len(long_axes) != 2:
            continue
        inner = axis if (axis := contiguous_axis(load)) in long_axes else long_axes[-1]
        assert inner is not None
        layout = swizzled(shape, inner, dtype.itemsize, [pieces[shape[inner]]] if shape[inner] in pieces else [])
        row = shape[inner] * dtype.itemsize
        if layout.swizzle or (
            load.result in packed
            and row % VECTOR_BYTES == 0
            and row <= LONGEST_BOX
            and inner == len(shape) - 1
            and shape[long_axes[0]] % 8 == 0
        ):
            stem = load.operands[0].name or "tile"
            name = load.attributes["channel"] = stem if stem not in channels else f"{stem}.{len(channels)}"
            channels[name] = Channel(name, Shared(dtype, shape, layout), ring_depth(loops, depth))
    return channels


def producer_program(body: Block, channels: Mapping[str, Channel]) -> Block:
    producer = _Producer(channels)
    producer.visit_all(body.ops)
    remove_dead_code(producer.block)
    return producer.block


def consumer_program(body: Block) -> Block:
    """A `receive` is ordered, so no later pass can drop one that the producer still sends to."""
    consumer = _Consumer()
    consumer.visit_all(body.ops)
    return consumer.block


def copies_by_hand(producer: Block) -> bool:
    return any(op.name == "send" and (not op["tma"] or op["overhang"]) for op in producer.walk())


class _Consumer(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "load" and "channel" in op.attributes:
            return [self.value("receive", [], op.result.type, channel=op["channel"])]
        return self.copy(op)


class _Producer(Rewriter):
    def __init__(self, channels: Mapping[str, Channel]) -> None:
        super().__init__()
        self.channels = channels

    def rewrite(self, op: Op) -> Sequence[Value]:
        if OPS[op.name].effect is Effect.WRITE or op.name == "print":
            return []
        if op.name == "load" and "channel" in op.attributes:
            self._send(op, self.channels[op["channel"]].tile)
        return self.copy(op)

    def _send(self, load: Op, tile: Shared) -> None:
        memory, axes = load.operands[0].type, window_axes(load)
        assert isinstance(memory, Memory) and tile.layout.inner is not None
        origin, extent = self.mapped(load["origin"]), self.mapped(load["extent"])
        inner = axes[tile.layout.inner]
        tma = (
            memory.aligned
            and memory.contiguous == inner
            and memory.rank <= MOST_TMA_AXES
            and all(at_most(size, LONGEST_TMA_AXIS) for size in memory.shape)
            and divisor(origin[inner]) * tile.dtype.itemsize % VECTOR_BYTES == 0
        )
        # TMA pads with zeros only past the end of the array, and a tile may end before that.
        fetched = ((axes[i], minimum(tile.shape[i], memory.shape[axes[i]] - origin[axes[i]])) for i in load["zeroed"])
        overhang = tuple(length - extent[axis] for axis, length in fetched if not at_most(length, extent[axis]))
        window = {"origin": origin, "extent": extent, "zeroed": load["zeroed"]}
        self.add("send", load.operands, channel=load["channel"], **window, tma=tma, overhang=overhang if tma else ())
