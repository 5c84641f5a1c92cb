"""Chooses the loads to prefetch, and gives each a channel: a ring buffer of pipeline stages in shared memory.

A load qualifies if it feeds a matmul, if the grid never writes its array, and if its address and its condition need no
matmul or reduction. A gather of whole rows counts as a load.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice, operands_of
from tkdsl.ir.core import Block, Memory, Op, Shared, Value
from tkdsl.ir.layouts import VECTOR_BYTES, SharedLayout
from tkdsl.ir.ops import OPS, replaced, window_axes, written_memory
from tkdsl.ir.ops.scheduled import CONSUMERS, PRODUCER, Channel
from tkdsl.ir.sizes import minimum
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, long_axes, suits_tma
from tkdsl.lowering.gpu.mma.partition import column_pieces, plan_of, tensor_core_dots
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.tile_reuse import control_inputs
from tkdsl.lowering.gpu.warp_specialization.subtiles import Subtile, subtiles_among
from tkdsl.lowering.schedule import Schedule

LONGEST_BOX = 256
LONGEST_UNROLLED_ROW = 512  # bytes; `cp.async` copies a tile of longer rows in a rolled loop


def producer_loads(body: Block, matmuls: Sequence[Op]) -> dict[Op, list[Op]]:
    """Each load with its enclosing loops. If no load feeds an MMA directly, the producer takes every matrix load."""
    reachable = _producer_candidates(body) if matmuls else {}
    matrices = {op: loops for op, loops in reachable.items() if op.results and len(long_axes(op.result)) >= 2}
    feeding = set[Op]().union(*map(_feeding, matmuls))
    return {op: loops for op, loops in matrices.items() if op in feeding} or matrices


def staged_vectors(grid: Op) -> list[Op]:
    """The loads of vectors that arrive with a loop's tiles, where its accumulators leave no registers to prefetch them.

    That is so in a loop that sums along both its axes. Threads read them from shared memory as they need them.
    """
    found = _producer_candidates(grid.body) if "adds_along" in grid.attributes else {}
    loads = (op for op, loops in found.items() if op.name == "load" and loops and _is_innermost(grid.body, loops))
    return [op for op in loads if op.result.rank == 1 and contiguous_axis(op) == 0 and _is_aligned(op)]


def buffered_loads(body: Block) -> dict[Op, list[Op]]:
    """The loads that `cp.async` could prefetch for matmuls without tensor cores, each with its enclosing loops."""
    loads = producer_loads(body, [op for op in body.walk() if op.name == "dot"])
    inner = (op for op, loops in loads.items() if loops and op in loops[-1].body.ops and _is_innermost(body, loops))
    windows = (op for op in inner if op.name == "load" and "bits" not in op.attributes)
    return {op: loads[op] for op in windows if _is_aligned(op) and contiguous_axis(op) is not None}


def producer_checks(body: Block) -> set[Op]:
    """The run-time checks that move to the producer. Only a producer that gathers can check whole tiles."""
    gathers = any(op.name == "gather" and "channel" in op.attributes for op in body.walk())
    return {op for op in _producer_candidates(body) if op.name == "expect" and (gathers or not op.operands[0].rank)}


def _feeding(dot: Op) -> set[Op]:
    """The ops that reach an operand of this matmul through views and elementwise ops."""

    def is_transparent(op: Op) -> bool:
        return op.name in ("arrange", "unpack", "take") or OPS[op.name].elementwise

    found = backward_slice([*dot.multiplicands, *dot.extras], through=is_transparent, inputs=operands_of)
    return {value.producer for value in found if value.producer}


def _is_aligned(access: Op) -> bool:
    memory = access.operands[0].type
    return isinstance(memory, Memory) and memory.aligned


def _gathers_rows(op: Op) -> bool:
    return op["along"] is not None and _is_aligned(op)


def _suits_a_producer(op: Op, result: Value) -> bool:
    """A producer can compute scalars from scalars, and tiles that need no communication between threads."""
    if OPS[op.name].elementwise or op.name in ("iota", "load", "gather"):
        return True
    if op.name == "arrange":
        return bool(result.rank)
    return not result.rank and (bool(op.regions) or not any(operand.rank for operand in op.operands))


def _producer_candidates(body: Block) -> dict[Op, list[Op]]:
    """The loads that a producer could issue and the checks that it could make, each with the loops round it."""
    written = written_memory(body)
    results = ((op, result) for op in body.walk() for result in op.results)
    unsuited = (x for op, x in results if not (_suits_a_producer(op, x) and written.isdisjoint(op.operands)))
    unknown = forward_slice(unsuited, body.ops, inputs=control_inputs)  # to the producer
    found: dict[Op, list[Op]] = {}

    def scan(block: Block, loops: list[Op]) -> None:
        for op in block.ops:
            if unknown.isdisjoint(control_inputs(op)) and written.isdisjoint(op.operands):
                if op.name in ("load", "expect") or (op.name == "gather" and _gathers_rows(op)):
                    found[op] = loops
                for region in op.regions:
                    scan(region, [*loops, op] if op.name == "for" else loops)

    scan(body, [])
    return found


def _is_innermost(body: Block, loops: Sequence[Op]) -> bool:
    """Only the innermost loop needs several pipeline stages, because a tile from further out is used for longer."""
    return not any(op.name == "for" for op in (loops[-1].body if loops else body).walk())


def _tile_for(load: Op, bits: int | None, is_extra: bool, pieces: Mapping[int, int]) -> Shared | None:
    shape, dtype = load.result.type.static_shape, load.result.dtype
    axes = long_axes(load.result)
    if len(axes) != 2 or (load.name == "gather" and load["vector"] * dtype.itemsize != VECTOR_BYTES):
        return None
    inner = axis if (axis := contiguous_axis(load)) in axes else axes[-1]
    assert inner is not None
    layout = swizzled(shape, inner, dtype.itemsize, pieces)
    # Only threads read packed rows, so those need no swizzle. That simplifies addressing fields that straddle words.
    fits_a_box = shape[inner] <= LONGEST_BOX and shape[axes[0]] % 8 == 0
    may_be_dense = fits_a_box and shape[inner] * dtype.itemsize % VECTOR_BYTES == 0
    if bits and may_be_dense and inner == axes[1] and (8 % bits or not layout.swizzle):
        return Shared(dtype, shape, replace(layout, swizzle=0))
    return Shared(dtype, shape, layout) if layout.swizzle or (is_extra and may_be_dense) else None


def open_channels(grid: Op, schedule: Schedule, machine: Machine) -> None:
    """Gives the grid its `channels`, and marks each load into one with its `channel` and its `part` of a slot.

    With a producer, loads that follow each other and feed one matmul share a channel, and so its barriers.
    """
    body, depth, pieces = grid.body, schedule.depth or 0, column_pieces(grid)
    # Tile sizes can reveal rows to gather that the scheduler did not see, and so kept no producer's registers for.
    matmuls = tensor_core_dots(body) if depth else []
    source = PRODUCER if machine.tma and matmuls else CONSUMERS
    loads = producer_loads(body, matmuls) if matmuls or depth < 2 else buffered_loads(body)
    channels: dict[str, Channel] = {}
    raw = {value for op in body.walk() if op.name != "unpack" for value in op.operands}  # also read as whole words
    packed = {op.operands[0]: op["bits"] for op in body.walk() if op.name == "unpack" and op.operands[0] not in raw}
    extras = {Arranged.of(x).source for dot in matmuls for x in dot.extras}
    feeds = [_feeding(dot) for dot in matmuls]
    homes = {op: block for block in body.blocks() for op in block.ops}
    # Only the consumers read the extras of `tcgen05`, so those share barriers only among themselves.
    apart = {Arranged.of(x).source for dot in matmuls if plan_of(dot).in_tensor_memory for x in dot.extras}
    latest: dict[bool, Op] = {}
    subtiles = subtiles_among(loads, body)
    for load, loops in loads.items():
        if not (tile := _tile_for(load, packed.get(load.result), load.result in extras, pieces)):
            continue
        if (subtile := subtiles.get(load)) and _receive_as_subtile(load, tile, subtile, channels, body):
            continue
        last = latest.get(load.result in apart)
        if source == PRODUCER and last and homes[last] is homes[load] and any({last, load} <= fed for fed in feeds):
            name = last["channel"]
            channels[name] = replace(channels[name], tiles=(*channels[name].tiles, tile))
        else:
            stem = load.operands[0].name or "tile"
            name = stem if stem not in channels else f"{stem}.{len(channels)}"
            channels[name] = Channel(name, (tile,), depth if _is_innermost(body, loops) else 1, source, CONSUMERS)
        load.attributes.update(channel=name, part=len(channels[name].tiles) - 1)
        if load.name == "gather":
            channels[name] = replace(channels[name], gathered=(*channels[name].gathered, load["part"]))
            _absorb_masks(load, body)
        latest[load.result in apart] = load
    last = latest.get(False)
    for load in staged_vectors(grid) if source == PRODUCER else ():
        follows = last in homes[load].ops[: homes[load].ops.index(load)]  # A slot's parts are sent in order.
        if last and follows and last.name == "load" and _fits_one_box(load):
            channel = channels[last["channel"]]
            vector = Shared(load.result.dtype, load.result.shape, SharedLayout((0,), 0))
            channels[channel.name] = replace(channel, tiles=(*channel.tiles, vector))
            load.attributes.update(channel=channel.name, part=len(channel.tiles))
    grid.attributes["channels"] = tuple(channels.values())


def _fits_one_box(vector: Op) -> bool:
    memory, (axis,), type = vector.operands[0].type, window_axes(vector), vector.result.type
    assert isinstance(memory, Memory)
    is_short = type.static_shape[0] <= LONGEST_BOX and type.nbytes % VECTOR_BYTES == 0
    return is_short and not vector["zeroed"] and suits_tma(memory, vector["origin"], axis)


def _receive_as_subtile(load: Op, tile: Shared, subtile: Subtile, channels: dict[str, Channel], body: Block) -> bool:
    """Returns whether the earlier load's tile can serve, with a swizzle that suits both and zeros for both."""
    earlier, first = subtile
    if "channel" not in earlier.attributes:
        return False
    channel, part, inner = channels[earlier["channel"]], earlier["part"], tile.layout.order[-1]
    whole, columns = channel.tiles[part], tile.static_shape[inner]
    swizzle = math.gcd(whole.layout.swizzle, tile.layout.swizzle, first * tile.dtype.itemsize)
    fits = whole.layout.order == tile.layout.order and first + columns <= whole.static_shape[inner]
    masks = (op["axis"] for op in body.walk() if op.name == "mask" and op.operands[0] is load.result)
    if not (fits and whole.layout.swizzle and tile.layout.swizzle) or inner in load.attributes.get("zeroed", masks):
        return False  # Where its own columns end, the other's go on.
    if load.name == "gather":
        _absorb_masks(load, body)
        lengths = zip(earlier["lengths"], load["lengths"])
        earlier.attributes["lengths"] = tuple(a if i == inner else minimum(a, b) for i, (a, b) in enumerate(lengths))
    else:
        earlier.attributes["zeroed"] = tuple(sorted({*earlier["zeroed"], *load["zeroed"]}))
    tiles = replaced(channel.tiles, part, replace(whole, layout=replace(whole.layout, swizzle=swizzle)))
    channels[channel.name] = replace(channel, tiles=tiles, subtiles=((part, first, columns), *channel.subtiles))
    load.attributes.update(channel=channel.name, part=-1 - len(channel.subtiles))
    return True


def _absorb_masks(gather: Op, body: Block) -> None:
    """Replaces the zero masks on a gather with its `lengths` attribute, past which it reads zeros."""
    lengths = list(gather.result.shape)
    for op in body.walk():
        if op.name == "mask" and op["fill"] == 0 and op.operands[0] is gather.result:
            lengths[op["axis"]], op.attributes["extent"] = op["extent"], op.result.shape[op["axis"]]
    gather.attributes["lengths"] = tuple(lengths)
