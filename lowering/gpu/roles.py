"""Splits a block's program between a producer, which fills the channels, and the consumers, which compute.

The producer repeats the scalar control flow for itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tkdsl.ir.core import Block, Memory, Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import OPS, Effect, window_axes
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.scheduled import Channel
from tkdsl.ir.sizes import Size, at_most, divisor, minimum
from tkdsl.lowering.dead_code import remove_dead_code

MOST_TMA_AXES = 5
LONGEST_TMA_AXIS = 1 << 30  # coordinates are 32-bit


def suits_tma(memory: Memory, origin: Sequence[Size], inner: int) -> bool:
    return (
        memory.aligned
        and memory.contiguous == inner
        and memory.rank <= MOST_TMA_AXES
        and all(at_most(size, LONGEST_TMA_AXIS) for size in memory.shape)
        and divisor(origin[inner]) * memory.dtype.itemsize % VECTOR_BYTES == 0
    )


def producer_program(body: Block, channels: Mapping[str, Channel], common: Collection[Op], peers: int) -> Block:
    """The `peers` blocks of a cluster all make the `common` loads, so each fetches a part for all where it can."""
    producer = _Producer(channels, common, peers)
    producer.visit_all(body.ops)
    remove_dead_code(producer.block)
    return producer.block


def consumer_program(body: Block) -> Block:
    """A `receive` is ordered, so no later pass can drop one that the producer still sends to."""
    consumer = _Consumer()
    consumer.visit_all(body.ops)
    return consumer.block


def receive(builder: Rewriter, load: Op) -> Value:
    return builder.value("receive", [], load.result.type, channel=load["channel"], part=load["part"], kept=False)


def start_copy(builder: Rewriter, name: str, load: Op) -> None:
    builder.location = load.location
    attributes = {key: builder.mapped(item) for key, item in load.attributes.items()}
    builder.add(name, [builder[value] for value in load.operands], **attributes)


def copies_by_hand(producer: Block) -> bool:
    return any(op.name == "send" and (not op.attributes.get("tma") or op["overhang"]) for op in producer.walk())


class _Consumer(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        return [receive(self, op)] if "channel" in op.attributes else self.copy(op)


class _Producer(Rewriter):
    def __init__(self, channels: Mapping[str, Channel], common: Collection[Op], peers: int) -> None:
        super().__init__()
        self.channels, self.common, self.peers = channels, common, peers

    def rewrite(self, op: Op) -> Sequence[Value]:
        if OPS[op.name].effect is Effect.WRITE or op.name == "print":
            return []
        if op.name == "load" and "channel" in op.attributes:
            self._send(op)
        elif "channel" in op.attributes:
            start_copy(self, "send", op)
        return self.copy(op)

    def _send(self, load: Op) -> None:
        memory, axes = load.operands[0].type, window_axes(load)
        tile = self.channels[load["channel"]].tiles[load["part"]]
        assert isinstance(memory, Memory)
        origin, extent, (rows, inner) = self.mapped(load["origin"]), self.mapped(load["extent"]), tile.layout.order
        tma = suits_tma(memory, origin, axes[inner])
        # TMA pads with zeros only past the end of the array, and a tile may end before that.
        fetched = ((axes[i], minimum(tile.shape[i], memory.shape[axes[i]] - origin[axes[i]])) for i in load["zeroed"])
        overhang = tuple(length - extent[axis] for axis, length in fetched if tma and not at_most(length, extent[axis]))
        splits = tma and not overhang and load in self.common and tile.static_shape[rows] % (8 * self.peers) == 0
        window: dict[str, Any] = {"origin": origin, "extent": extent, "zeroed": load["zeroed"]}
        window |= {"tma": tma, "overhang": overhang, "peers": self.peers if splits else 1}
        self.add("send", load.operands, channel=load["channel"], part=load["part"], **window)
