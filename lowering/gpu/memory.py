"""Lays out shared memory: rings, staging for stores, and stashed tiles, which share space if their lives allow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tkdsl.ir.core import Block, Shared, Value
from tkdsl.ir.scheduled import Channel, alignment_of
from tkdsl.ir.sizes import round_up
from tkdsl.lowering.gpu.arranged import sources_read
from tkdsl.lowering.gpu.storing import STAGE_BYTES

BARRIER_BYTES = 8


def allocate_shared(
    consumer: Block, channels: Iterable[Channel], warps: int, barriers: bool
) -> tuple[tuple[Channel, ...], int]:
    """Sets the `offset` of each stash and staged store. Gives the channels with theirs, and the bytes needed."""
    stores, placed = [op for op in consumer.walk() if op.name == "staged_store"], []
    end = max((warps * op["buffers"] * STAGE_BYTES for op in stores), default=0)
    for channel in channels:
        placed.append(replace(channel, offset=round_up(end, channel.alignment)))
        end = placed[-1].offset + channel.depth * channel.slot_bytes
    end = round_up(_place_stashes(consumer, end, {}), BARRIER_BYTES)
    for i, channel in enumerate(placed if barriers else ()):
        placed[i] = replace(channel, barriers=end)
        end += 2 * channel.depth * BARRIER_BYTES
    return tuple(placed), end


def _place_stashes(block: Block, base: int, outer: dict[Value, range]) -> int:
    last_reader = {value: op for op in block.ops for value in sources_read(op)}
    live: dict[Value, range] = {}
    end = base
    for op in block.ops:
        if op.name == "stash":
            tile = op.result.type
            assert isinstance(tile, Shared)
            offset = round_up(base, alignment_of(tile))
            for taken in sorted((*outer.values(), *live.values()), key=lambda span: span.start):
                if offset + tile.nbytes > taken.start:
                    offset = max(offset, round_up(taken.stop, alignment_of(tile)))
            op.attributes["offset"] = offset
            live[op.result] = range(offset, offset + tile.nbytes)
            end = max(end, offset + tile.nbytes)
        for region in op.regions:
            end = max(end, _place_stashes(region, base, outer | live))
        live = {value: span for value, span in live.items() if last_reader.get(value) is not op}
    return end
