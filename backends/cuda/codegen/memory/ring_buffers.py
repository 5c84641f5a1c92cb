"""Prints the ops on ring buffers: the producer's TMA or `cp.async` loads, and the consumers' waits for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import Number, times, total
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.codegen.memory.gathered_rows import gather_rows
from tkdsl.backends.cuda.codegen.memory.loads_stores import Window, load_statement, swizzled
from tkdsl.backends.cuda.codegen.memory.signals import after_wait, held_slot, is_paired
from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.core import Op, Shared, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.scheduled import ISSUER, Channel, channels_of
from tkdsl.ir.sizes import maximum
from tkdsl.lowering.gpu.memory.shared_allocation import BARRIER_BYTES
from tkdsl.lowering.gpu.warp_specialization.channels import LONGEST_BOX, LONGEST_UNROLLED_ROW


def declare_rings(out: Emitter) -> None:
    start = out.names.fresh("shared_address")
    if any(channel.barriers is not None for channel in out.grid["channels"]):
        out.line(f"const unsigned {start} = shared_start();")
    for channel in out.grid["channels"]:
        if channel.turns > 1:
            _declare_turns(out, channel, start)
            continue
        name = out.rings[channel.name] = out.names.fresh(f"{channel.name}_ring")
        shape = f"{channel.offset}, {channel.slot_size}, {channel.depth}"
        if channel.barriers is None:
            out.line(f"CpAsyncRing<{shape}> {name};")
        else:
            out.line(f"RingBuffer<{shape}, {channel.barriers}, {channel.peers}> {name}({start});")


def _declare_turns(out: Emitter, channel: Channel, start: str) -> None:
    """Each turn is a ring of one slot. Its tile starts where the whole one does, since rows keep their numbers."""
    turns = [*map(str, range(channel.turns)), "warpgroup"]
    names = out.turn_rings[channel.name] = [out.names.fresh(f"{channel.name}_ring_{turn}") for turn in turns]
    for name, turn in zip(names, turns):
        barriers = total([start, times(turn, 2 * BARRIER_BYTES)])
        out.line(f"[[maybe_unused]] RingBuffer<{channel.offset}, 0, 1, {channel.barriers}, 1> {name}({barriers});")
    for name in names[:-2] if channel.shares_slot else ():
        out.line(f"{name}.newest.phase = 0;  // The next turn has to wait for this one even the first time.")
    out.take_turn(-1)


def _channel(out: Emitter, op: Op) -> Channel:
    return channels_of(out.grid)[op["channel"]]


def _tile(out: Emitter, op: Op) -> Shared:
    tile: Shared = _channel(out, op).tiles[op["part"]]
    return tile


def _leader(out: Emitter, channel: Channel) -> Channel | None:
    """The first ring buffer that is always received from just before this one, and so is at the same position."""
    if out.turn_rings and channel.depth == 1:  # Positions include the addresses of the turns' own mbarriers.
        return None
    homes = {op: block for block in out.grid.body.blocks() for op in block.ops if _waits(op)}
    waits = [op for op in out.grid.walk() if op in homes]
    own = [op for op in waits if op["channel"] == channel.name]
    for other in channels_of(out.grid).values():
        both = [op for op in waits if op["channel"] in (channel.name, other.name)]
        alternates = both[1::2] == own and len(both) == 2 * len(own)
        if other.depth == channel.depth and alternates and all(homes[a] is homes[b] for a, b in zip(both[::2], own)):
            return other
    return None


def _waits(op: Op) -> bool:
    return op.name == "receive" and op["part"] == 0


def receive(out: Emitter, op: Op) -> None:
    channel, ring = _channel(out, op), out.rings[op["channel"]]
    copies = (x for x in out.grid.walk() if x.name in ("send", "copy") and x["channel"] == channel.name)
    stem = next((other.operands[0].name for other in copies if other["part"] == op["part"]), "") or channel.name
    slot = f"{ring}.tile({held_slot(out, op)})"
    if _waits(op):
        leader = _leader(out, channel) if channel.barriers is not None else None
        if out.role and out.role.name == channel.source and channel.also_read_by:  # It has just filled that slot.
            leader = channel
        out.line(f"{ring}.receive({out.rings[leader.name]}.newest);" if leader else f"{ring}.receive();")
        after_wait(out, channel)
    if channel.source == ISSUER:  # Its readers name the channel.
        return
    name = out.variables[op.result] = out.names.fresh(op.result.name or f"{stem}_tile")
    if channel.depth > 1:
        out.first_slots[op.result] = channel.offset + channel.start_of(op["part"])
    offset = total([slot, str(channel.start_of(op["part"]))])
    out.line(f"{'' if out.uses[op.result] else '[[maybe_unused]] '}const int {name} = {offset};")


def copy(out: Emitter, op: Op) -> None:
    with out.braces():
        out.line(f"const int tile = {out.rings[op['channel']]}.acquire();")
        if op.operands[1:]:
            gather_rows(out, op, _tile(out, op))
        else:
            _copy_by_threads(out, op, 0, out.grid["threads"])


def send(out: Emitter, op: Op) -> None:
    assert out.role is not None
    role, channel, ring = out.role, _channel(out, op), out.rings[op["channel"]]
    leader = "if (is_first_warp && elect_one())" if role.active > 1 else ""
    sync = f"named_barrier_sync<{out.named_barrier}, {role.active}>();"

    def by_threads() -> None:
        if _copy_by_threads(out, op, role.first_thread, role.active):
            out.line("cp_async_commit(); cp_async_wait<0>();")
        out.line("fence_async_proxy();")
        out.line(sync)
        out.line(f"{leader} mbarrier_arrive({ring}.full_barrier());")

    def by_tma() -> None:
        if not leader:
            return _copy_by_tma(out, op, ring)
        out.line(sync)  # Without this, a warp could fall a whole mbarrier phase behind.
        with out.braces(leader):
            return _copy_by_tma(out, op, ring)

    with out.braces():
        if op["part"] == 0:
            out.line(f"{ring}.acquire();")
        start = total([f"{ring}.tile({ring}.newest.slot)", str(channel.start_of(op["part"]))])
        out.line(f"const int tile = {start};")
        if op.operands[1:]:
            gather_rows(out, op, _tile(out, op))
            out.line(f"cp_async_mbarrier_arrive({ring}.full_barrier());")
        elif op["overhang"]:
            with out.braces(f"if ({out.size(maximum(*op['overhang']))} > 0)"):
                by_threads()
            with out.braces("else"):
                by_tma()
        elif op["tma"]:
            by_tma()
        else:
            by_threads()


def tensor_map(out: Emitter, memory: Value, box: dict[int, int], swizzle: int) -> tuple[str, tuple[int, ...]]:
    """A tensor map's parameter name, and its order of axes. The last axis of `box` is the contiguous one."""
    inner = list(box)[-1]
    order = (*(axis for axis in range(memory.rank) if axis != inner), inner)
    parameter = plan.TensorMap(memory, order, tuple(box.get(axis, 1) for axis in order), swizzle)
    return out.parameter(parameter, "const __grid_constant__ TensorMap", f"{memory.name or 'result'}_map"), order


def prefetch(out: Emitter, op: Op) -> None:
    for _, name, coordinates in boxes(out, op, channels_of(out.grid)[op["ring"]]):
        out.call(out.use(prelude.tma_prefetch(op.operands[0].rank)), [name, *coordinates])


def _copy_by_tma(out: Emitter, op: Op, ring: str) -> None:
    channel, rank, full = _channel(out, op), op.operands[0].rank, f"{ring}.full_barrier()"
    nbytes = channel.stored(op["part"]).nbytes
    if is_paired(out, channel):
        out.line(f"if (blockIdx.x % 2 == 0) mbarrier_arrive_expect_tx({full}, {2 * nbytes});")
        load, full = out.use(prelude.paired_tma_load(rank)), f"map_to_peer({full}, 0)"
    else:
        out.line(f"mbarrier_arrive_expect_tx({full}, {nbytes});")
        load = out.use(prelude.tma_load(rank, op["peers"]))
    for target, name, coordinates in boxes(out, op, channel):
        out.call(load, [target, name, full, *coordinates])


def boxes(out: Emitter, op: Op, channel: Channel) -> Iterator[tuple[str, str, list[str]]]:
    """This block's share of a tile, box by box: its place in shared memory, its tensor map and its coordinates."""
    memory, peers, part = op.operands[0], op["peers"], op.attributes.get("part", 0)
    tile, halved = channel.stored(part), dict(channel.halved).get(part)
    if tile.rank == 1:
        name, order = tensor_map(out, memory, {window_axes(op)[0]: tile.static_shape[0]}, 0)
        yield "tile", name, [out.small_size(op["origin"][axis]) for axis in reversed(order)]
        return
    (rows, columns), itemsize = (tile.static_shape[axis] for axis in tile.layout.order), tile.dtype.itemsize
    row_axis, inner_axis = (window_axes(op)[axis] for axis in tile.layout.order)
    width, share = tile.layout.swizzle or columns * itemsize, rows // peers
    height = max(n for n in range(8, LONGEST_BOX + 1, 8) if share % n == 0)
    name, order = tensor_map(out, memory, {row_axis: height, inner_axis: width // itemsize}, tile.layout.swizzle)
    rank = f"blockIdx.x % {peers}" if peers > 1 else "0"
    for column, row in itertools.product(range(0, columns, width // itemsize), range(0, share, height)):
        moved = {row_axis: row, inner_axis: column}
        where = {axis: out.small_size(op["origin"][axis] + moved.get(axis, 0)) for axis in reversed(order)}
        where[row_axis] = total([where[row_axis], times(rank, share)])
        if halved is not None:
            axis = window_axes(op)[halved]
            where[axis] = total([where[axis], times("blockIdx.x % 2", tile.static_shape[halved])])
        target = total(["tile", str(column * itemsize * rows + row * width), times(rank, share * width)])
        yield target, name, list(where.values())


def _copy_by_threads(out: Emitter, op: Op, first_thread: int, threads: int) -> bool:
    """Each thread moves 16 bytes at a time, with zeros for all the padding. Returns whether by `cp.async`."""
    tile = _tile(out, op)
    shape, (row_axis, inner_axis) = tile.static_shape, tile.layout.order
    length = VECTOR_BYTES // tile.dtype.itemsize
    across, rows = (tile.layout.swizzle // VECTOR_BYTES or shape[inner_axis] // length), shape[row_axis]
    chunks = tile.nbytes // VECTOR_BYTES
    window, at = Window(out, op, shape), ["0"] * tile.rank
    vector = window.vector(length) if window.inner == inner_axis else 1
    check = window.start_at(at)
    # Chunks are numbered as they lie in shared memory, so that neighbouring threads write to different banks.
    at[row_axis], at[inner_axis] = f"chunk / {across}", times(f"chunk % {across}", length)
    if chunks > across * rows:  # The tile has several panels.
        at[row_axis] += f" % {rows}"
        at[inner_axis] += f" + chunk / {across * rows} * {across * length}"
    place = f"tile + {swizzled(tile, 'chunk * 16')}"

    def source(i: Number) -> tuple[str, str, str | None]:
        offsets = [total([code, i]) if axis == inner_axis else code for axis, code in enumerate(at)]
        return total(["tile_ptr", window.distance(offsets)]), *check(offsets, vector)

    own = f"tid - {first_thread}" if first_thread else "tid"
    rolled = f"ROLLED for (int i = 0; i < {chunks}; i += {threads})"

    def start_copies(heading: str, is_whole: bool) -> None:
        with out.braces(heading):
            out.line(f"const int chunk = i + {own};")
            address, condition, inside = source(Number())
            count = f"{condition} ? {inside or length} : 0" if condition else inside or str(length)
            function, amount = ("cp_async_whole", "true") if is_whole else ("cp_async", count)
            out.call(guarded([f"chunk < {chunks}"] if chunks % threads else [], function), [place, address, amount])

    if vector == length and (op.name == "send" or shape[inner_axis] * tile.dtype.itemsize > LONGEST_UNROLLED_ROW):
        start_copies(rolled, is_whole=False)  # Neither a producer nor wide tiles leave registers for many addresses.
        return True
    if vector == length:
        # A copy of a variable size takes a dozen more instructions. They count only where threads also do the FMAs.
        if any(x.name == "warp_mma" for x in out.grid.walk()) or not (is_whole := window.is_whole(shape)):
            start_copies(out.unrolled(chunks, threads), is_whole=False)
            return True
        with out.braces(f"if ({is_whole})"):
            start_copies(out.unrolled(chunks, threads), is_whole=True)
        with out.braces("else"):
            start_copies(rolled, is_whole=False)
        return True
    with out.braces(f"ROLLED for (int chunk = {own}; chunk < {chunks}; chunk += {threads})"):
        out.line(f"{C_TYPES[tile.dtype]} piece[{length}];")
        out.each(length, lambda i: load_statement(total(["piece", i]), vector, *source(i)), vector)
        out.line(f"write<{length}>(shared + {place}, piece);")
    return False
