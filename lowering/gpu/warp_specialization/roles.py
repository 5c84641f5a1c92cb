"""Warp specialisation: splits a block's program between producers, which fill the channels, and consumers.

Each producer has its own copy of the scalar control flow.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.ir.core import Block, Memory, Op, Value
from tkdsl.ir.layouts import WARPGROUP
from tkdsl.ir.ops import OPS, Effect, window_axes
from tkdsl.ir.ops.counters import COUNTER_OPS
from tkdsl.ir.ops.scheduled import CONSUMERS, Channel, Role, channels_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most, minimum
from tkdsl.lowering.gpu.memory.accesses import suits_tma
from tkdsl.lowering.gpu.targets import COPYING_PRODUCER, LEAN_PRODUCER, consumer_registers, producer_registers
from tkdsl.lowering.gpu.warp_specialization.channels import producer_checks
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.schedule import Schedule


def specialize_warps(grid: Op, schedule: Schedule) -> None:
    """Each source of a channel becomes a producer of one warpgroup, after the consumers' threads."""
    channels, threads = channels_of(grid), grid["threads"]
    if not (sources := dict.fromkeys(c.source for c in channels.values() if c.source != c.destination)):
        return
    producers = [Block(ops=grid.body.ops) for _ in sources]
    checks = producer_checks(grid.body)
    for source, program in zip(sources, producers):
        own = {name: channel for name, channel in channels.items() if channel.source == source}
        rewrite_in_place(program, _Producer(own, checks if program is producers[0] else ()))
    consumer = _Consumer(checks)
    consumer.visit_all(grid.body.ops)

    assert schedule.registers is not None
    warpgroups, by_threads = threads // WARPGROUP, list(map(_copies_by_threads, producers))
    least = COPYING_PRODUCER if any(by_threads) else LEAN_PRODUCER
    each = min(schedule.registers, consumer_registers(warpgroups, least, len(sources)))
    left = producer_registers(warpgroups, each, len(sources))
    roles = [
        Role(source, threads + i * WARPGROUP, WARPGROUP, WARPGROUP if by_threads[i] else 1, left, computes=False)
        for i, source in enumerate(sources)
    ]
    roles.append(Role(CONSUMERS, 0, threads, threads, each))
    grid.body.ops = [Op("roles", [], {"roles": tuple(roles)}, [], [*producers, consumer.block], grid.location)]
    for send in (op for op in grid.walk() if op.attributes.get("peers", 1) > 1):
        channels[send["channel"]] = replace(channels[send["channel"]], peers=send["peers"])
    grid.attributes.update(threads=threads + len(sources) * WARPGROUP, channels=tuple(channels.values()))


def receive(builder: Rewriter, load: Op) -> Value:
    return builder.value("receive", [], load.result.type, channel=load["channel"], part=load["part"], kept=False)


def start_copy(builder: Rewriter, name: str, load: Op) -> None:
    builder.location = load.location
    attributes = {key: builder.mapped(item) for key, item in load.attributes.items()}
    builder.add(name, [builder[value] for value in load.operands], **attributes)


def _copies_by_threads(producer: Block) -> bool:
    return any(op.name == "send" and (not op.attributes.get("tma") or op["overhang"]) for op in producer.walk())


class _Consumer(Rewriter):
    """A `receive` is ordered, so no later pass can drop one that a producer still sends to."""

    def __init__(self, left_to_producers: Collection[Op]) -> None:
        super().__init__()
        self.left_to_producers = left_to_producers

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.left_to_producers:
            return []
        return [receive(self, op)] if "channel" in op.attributes else self.copy(op)


class _Producer(Rewriter):
    def __init__(self, channels: Mapping[str, Channel], checks: Collection[Op]) -> None:
        super().__init__()
        self.channels, self.checks = channels, checks

    def rewrite(self, op: Op) -> Sequence[Value]:
        if OPS[op.name].effect is Effect.WRITE or op.name == "print" or (op.name == "expect" and op not in self.checks):
            return [self.full(x.shape, self.const(0, x.dtype)) for x in op.results]  # An atomic's is dead code here.
        if op.name in COUNTER_OPS:  # No load of a producer depends on these, so the placeholder is dead code.
            return [self.index(0) for _ in op.results]
        is_own = op.attributes.get("channel") in self.channels and op["part"] >= 0
        if is_own and op.name == "load":
            self._send(op)
        elif is_own:
            start_copy(self, "send", op)
        return self.copy(op)

    def _send(self, load: Op) -> None:
        memory, axes = load.operands[0].type, window_axes(load)
        tile = self.channels[load["channel"]].tiles[load["part"]]
        assert isinstance(memory, Memory)
        origin, extent, order = self.mapped(load["origin"]), self.mapped(load["extent"]), tile.layout.order
        rows, inner = order[0], order[-1]
        tma = suits_tma(memory, origin, axes[inner])
        # TMA fills zeros only past the end of the array, and a tile may end before that.
        fetched = ((axes[i], minimum(tile.shape[i], memory.shape[axes[i]] - origin[axes[i]])) for i in load["zeroed"])
        overhang = tuple(length - extent[axis] for axis, length in fetched if tma and not at_most(length, extent[axis]))
        peers = load.attributes.get("peers", 1)  # The blocks of a cluster each multicast some rows, where they can.
        splits = tma and not overhang and tile.static_shape[rows] % (8 * peers) == 0
        window: dict[str, Any] = {"origin": origin, "extent": extent, "zeroed": load["zeroed"]}
        window |= {"tma": tma, "overhang": overhang, "peers": peers if splits else 1}
        self.add("send", load.operands, channel=load["channel"], part=load["part"], **window)
