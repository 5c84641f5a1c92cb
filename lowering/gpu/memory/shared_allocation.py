"""Shared-memory allocation: ring buffers, TMA store buffers, and staged tiles, which reuse space by live range."""

from __future__ import annotations

from dataclasses import replace

from tkdsl.errors import CompileError
from tkdsl.ir.core import Block, Op, Shared, Value
from tkdsl.ir.layouts import WARP
from tkdsl.ir.ops.counters import COUNTER_OPS
from tkdsl.ir.ops.scheduled import SHARED_MEMORY, alignment_of, channels_of, programs_of
from tkdsl.ir.ops.tile_scheduler import TICKET_RING_BYTES
from tkdsl.ir.sizes import round_up
from tkdsl.lowering.gpu.layouts.views import sources_read
from tkdsl.lowering.gpu.memory.tma_store import STAGE_BYTES
from tkdsl.lowering.gpu.targets import Machine

BARRIER_BYTES = 8
COUNTER_BYTES = ADDRESS_BYTES = 4


class DoesNotFit(CompileError):
    """A grid's schedule needs more shared memory or tensor memory than the machine has."""


def check_fit(grid: Op, needed: int, machine: Machine, what: str = "this grid needs") -> None:
    if (over := needed - machine.shared_bytes) > 0:
        message = f"{what} {needed:,} bytes of shared memory, {over:,} more than {machine.arch} has"
        hint = "use smaller tiles or a smaller `depth`, or loop over whole axes with `tk.tiles`"
        raise DoesNotFit(message, grid.location, hint)


def allocate_shared(grid: Op, machine: Machine) -> None:
    """Assigns every offset in shared memory. Roles run concurrently, so they share no space."""
    end, channels = 0, channels_of(grid)
    for role, program in programs_of(grid):
        stores = [op for op in program.walk() if op.name == "tma_store"]
        for store in stores:
            store.attributes["offset"] = end
        end += max((role.threads // WARP * store["buffers"] * STAGE_BYTES for store in stores), default=0)
    for op in (op for op in grid.walk() if op.name == "alloc_shared"):
        op.attributes["offset"] = end
        end += op.result.type.nbytes
    for name, channel in channels.items():
        if channel.space == SHARED_MEMORY:
            channels[name] = replace(channel, offset=round_up(end, channel.alignment))
            end = channels[name].offset + channel.depth * channel.slot_size
    for _, program in programs_of(grid):
        end = _place_staged_tiles(program, end, {})
        if readers := [op for op in program.walk() if op.name in COUNTER_OPS and op.results]:
            end = round_up(end, COUNTER_BYTES) + COUNTER_BYTES  # for the word through which threads share the answer
            for op in readers:
                op.attributes["offset"] = end - COUNTER_BYTES
    end = round_up(end, BARRIER_BYTES)
    for name, channel in channels.items():
        if channel.source != channel.destination:
            channels[name] = replace(channel, barriers=end)
            end += 2 * channel.depth * channel.turns * BARRIER_BYTES
    if grid["rasterization"].queue:
        grid.attributes["ticket_offset"], end = end, end + TICKET_RING_BYTES
    if "tensor_columns" in grid.attributes:
        grid.attributes["tensor_address_offset"], end = end, end + ADDRESS_BYTES
    check_fit(grid, end, machine)
    grid.attributes.update(channels=tuple(channels.values()), shared_bytes=end)


def _place_staged_tiles(block: Block, base: int, outer: dict[Value, range]) -> int:
    last_reader = {value: op for op in block.ops for value in sources_read(op)}
    live: dict[Value, range] = {}
    end = base
    for op in block.ops:
        if op.name == "store_shared":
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
            end = max(end, _place_staged_tiles(region, base, outer | live))
        live = {value: span for value, span in live.items() if last_reader.get(value) is not op}
    return end
