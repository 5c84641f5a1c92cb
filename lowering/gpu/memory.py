"""Lays out shared memory: the rings, then the stashed tiles, which share space when their lives do not overlap."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tkdsl.ir.core import Block, Shared, Value
from tkdsl.ir.scheduled import Channel
from tkdsl.lowering.gpu.waits import sources

BARRIER_BYTES = 8


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def allocate_shared(consumer: Block, channels: Iterable[Channel], barriers: bool) -> tuple[tuple[Channel, ...], int]:
    """Sets each stash's `offset`. Gives the channels with theirs, and the bytes that the block needs."""
    end, placed = 0, []
    for channel in channels:
        placed.append(replace(channel, offset=_aligned(end, channel.alignment)))
        end = placed[-1].offset + channel.depth * channel.slot_bytes
    end = _aligned(_place_stashes(consumer, end, {}), BARRIER_BYTES)
    for i, channel in enumerate(placed if barriers else ()):
        placed[i] = replace(channel, barriers=end)
        end += 2 * channel.depth * BARRIER_BYTES
    return tuple(placed), end


def _place_stashes(block: Block, base: int, outer: dict[Value, range]) -> int:
    last_reader = {value: op for op in block.ops for value in sources(op)}
    live: dict[Value, range] = {}
    end = base
    for op in block.ops:
        if op.name == "stash":
            tile = op.result.type
            assert isinstance(tile, Shared)
            alignment = max(8 * tile.layout.swizzle, 16)
            offset = _aligned(base, alignment)
            for taken in sorted((*outer.values(), *live.values()), key=lambda span: span.start):
                if offset + tile.nbytes > taken.start:
                    offset = max(offset, _aligned(taken.stop, alignment))
            op.attributes["offset"] = offset
            live[op.result] = range(offset, offset + tile.nbytes)
            end = max(end, offset + tile.nbytes)
        for region in op.regions:
            end = max(end, _place_stashes(region, base, outer | live))
        live = {value: span for value, span in live.items() if last_reader.get(value) is not op}
    return end
