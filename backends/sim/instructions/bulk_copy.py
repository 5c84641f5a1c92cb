"""TMA: bulk copies of tensor boxes, and of plain runs of bytes, between global and shared memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tkdsl.errors import BackendError, BoundsError, RaceError

from ..execution.barriers import MBarrier
from ..execution.copy_queues import CommitQueue
from ..execution.lanes import Lanes
from ..execution.machine import Block, Step, Warpgroup
from ..floats import flush
from ..memory.base import Access
from ..memory.global_memory import Region
from ..memory.shared_memory import CHUNK, swizzled_range
from ..memory.state_spaces import each_thread, read_bytes, route, shared_location, visit
from ..memory.tensor_map import ENCODED_BYTES, box_bytes, box_units, read_box, write_box
from ..ptx.literals import integer
from ..ptx.opcodes import instruction
from ..ptx.operands import Instruction
from ..ptx.types import F32, UNITS, Array
from ..race_detection.clocks import line_of, make_stamp, time_of
from ..race_detection.shadow_memory import Kind, Touch
from .mbarrier import find_mbarrier

_TENSOR = "tensor 1d|2d|3d|4d|5d [tile]"
_LOAD = "shared::cta|shared::cluster global mbarrier::complete_tx::bytes [multicast::cluster] [L2::cache_hint]"
_STORE = "global shared::cta bulk_group [L2::cache_hint]"
_TENSOR_OPERAND = re.compile(r"\[([^,]+),(\{.*\})\]")


class GlobalSide(NamedTuple):
    """The part of global memory that one copy moves, as chunks in the order of the unswizzled box."""

    size: int
    swizzle: int
    alignment: int  # that the shared side needs
    read: Callable[[], Array]
    write: Callable[[Array], None]
    region: Region
    touch: Touch | None  # unless it lies wholly outside its array

    def tally(self, access: Access, writing: bool) -> None:
        if self.touch:
            units, size = np.asarray(self.touch.units), self.touch.size
            self.region.tally(access, units, size, len(units) * size, writing)


class BulkStore(NamedTuple):
    time: int
    finish: Callable[[], None]


Locator = Callable[[Access, int], GlobalSide]  # of an access by one thread, and that thread


def _global_touch(access: Access, units: Array, size: int, writing: bool) -> Touch | None:
    action = f"has the bulk {'store' if writing else 'load'} at PTX line {access.line} {'write' if writing else 'read'}"
    return access.touch(units, size, action, is_async=True) if len(units) else None


def _box_locator(ins: Instruction, text: str, writing: bool) -> Locator:
    rank = int(ins.opcode.choice(("1d", "2d", "3d", "4d", "5d"))[0])
    if not (match := _TENSOR_OPERAND.fullmatch(text)):
        raise BackendError(f"expected a tensor map and coordinates, but found {text!r}")
    address = ins.address(f"[{match[1]}]", "generic").read
    coordinates = [ins.reader(each, "s32") for each in reversed(ins.vector(match[2], rank))]

    def locate(access: Access, thread: int) -> GlobalSide:
        group = access.group
        pointer, corner = int(address(group.registers)[thread]), [int(c(group.registers)[thread]) for c in coordinates]
        mapped = group.launch.tensor_maps.get(read_bytes(access, pointer, ENCODED_BYTES))
        if mapped is None or pointer % 64:
            raise BoundsError(f"the address {pointer:#x} does not hold a tensor map aligned to 64 bytes")
        tensor, region = mapped
        if tensor.array.ndim != rank:
            raise BoundsError(f"a copy of rank {rank} uses a tensor map of rank {tensor.array.ndim}")
        if tensor.box[-1] * tensor.array.itemsize < tensor.swizzle:
            raise BackendError("the layout of a box that is narrower than its swizzle is not simulated")
        if corner[-1] * tensor.array.itemsize % CHUNK:
            raise BoundsError(f"the box at {tuple(corner)} does not start on a multiple of 16 bytes")
        if writing and min(corner) < 0:
            raise BoundsError(f"a box cannot be stored at the negative position {tuple(corner)}")
        if writing and not tensor.array.flags.writeable:
            raise BoundsError("a box is stored to a read-only array")
        if "reduce" in ins.opcode and tensor.array.dtype != F32:
            raise BackendError(f"a bulk reduction of {tensor.array.dtype} is not simulated")
        read, write = partial(read_box, tensor, corner), partial(write_box, tensor, corner)
        units, size = box_units(tensor, corner)
        touch = _global_touch(access, units + region.offset_of(tensor.array) // size, size, writing)
        return GlobalSide(box_bytes(tensor), tensor.swizzle, 128, read, write, region, touch)

    return locate


def _run_locator(ins: Instruction, text: str, size_text: str, writing: bool) -> Locator:
    address, read_size = ins.address(text, "global").read, ins.reader(size_text, "u32")

    def locate(access: Access, thread: int) -> GlobalSide:
        registers = access.group.registers
        size = int(read_size(registers)[thread])
        if size % CHUNK or not size:
            raise BoundsError(f"a bulk copy moves a positive multiple of 16 bytes, not {size}")
        [(memory, _, start)] = route(access, "global", address(registers))
        units, indices = memory.units(CHUNK), memory.locate(access, start + np.arange(0, size, CHUNK), CHUNK, writing)
        assert isinstance(memory, Region)
        touch = _global_touch(access, indices, CHUNK, writing)
        return GlobalSide(size, 0, CHUNK, partial(units.take, indices), partial(units.put, indices), memory, touch)

    return locate


def _start_load(access: Access, side: GlobalSide, block: Block, offset: int, barrier: MBarrier) -> None:
    group, shared = access.group, block.shared
    chunks = shared.chunks(offset, side.size, side.alignment, "the destination of a bulk load")
    touch = access.touch(chunks, CHUNK, "starts a bulk load into", is_async=True)
    shared.shadow.note(Kind.WRITE, touch, make_stamp(1, group.clocks.in_flight, access.line))
    issued = group.clocks.tick()

    def land() -> None:
        # The issuer may by now know of a write to the source, so its clock alone would let that pass.
        if side.touch and time_of(write := int(side.region.shadow.latest_writes(side.touch).max())) > issued:
            raise RaceError(
                f"PTX line {line_of(write)} writes bytes of {side.region.name} "
                f"that the bulk load at PTX line {access.line} may still be reading",
                hint="wait for the load on its mbarrier, or synchronise with a thread that has",
            )
        shared.units(CHUNK)[swizzled_range(chunks.start, chunks.stop, side.swizzle)] = side.read().view(UNITS[CHUNK])
        stamp = barrier.stamp_landing(access.line, in_async_proxy=True)
        shared.shadow.restamp(chunks, CHUNK, stamp)
        if side.touch:
            side.region.shadow.note(Kind.READ, side.touch, stamp[None])
        barrier.expect_bytes(-side.size)

    barrier.late_copies.append(land)


@instruction(f"cp async bulk {_TENSOR} {_LOAD} [cta_group::1|cta_group::2]", f"cp async bulk {_LOAD}")
def load(ins: Instruction) -> Step:
    """With cta_group::2, the mbarrier's address chooses which block of each receiver's pair is signalled."""
    op, line = ins.opcode, ins.line
    is_run, multicasts = "tensor" not in op, "multicast::cluster" in op
    target, origin, *rest = ins.expect(3 + is_run + multicasts + ("L2::cache_hint" in op))
    locate = _run_locator(ins, origin, rest.pop(0), False) if is_run else _box_locator(ins, origin, False)
    destination, signal = ins.address(target).read, ins.address(rest[0]).read
    ranks = ins.reader(rest[1], "b16") if multicasts else None
    is_paired = "cta_group::2" in op
    signal_space = "shared::cluster" if is_paired else op.space

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        for thread, access in each_thread(Access(group, lanes, line)):
            side = locate(access, thread)
            side.tally(access, writing=False)
            if side.touch:
                side.region.shadow.check_read(side.touch)
            block, offset = shared_location(access, op.space, int(destination(registers)[thread]))
            barrier_block, barrier_offset = shared_location(access, signal_space, int(signal(registers)[thread]))
            if barrier_block.rank >> is_paired != block.rank >> is_paired and not ranks:
                places = "pairs" if is_paired else "blocks"
                raise BoundsError(f"a bulk load's destination and mbarrier are in different {places}")
            mask = int(ranks(registers)[thread]) if ranks else 1 << block.rank
            for receiver in [visit(access, rank) for rank in range(16) if mask >> rank & 1]:
                signalled = visit(access, receiver.rank & ~1 | barrier_block.rank & 1) if is_paired else receiver
                _start_load(access, side, receiver, offset, find_mbarrier(access, signalled, barrier_offset))
        group.block.cluster.arrivals += 1

    return step


def _add_to(side: GlobalSide, contents: Array) -> None:
    """Like `red.global.add.f32`, this flushes subnormals."""
    old, terms = (flush(x.view(F32), "f32") for x in (side.read(), contents))
    side.write(flush(old + terms, "f32"))


def _start_store(access: Access, side: GlobalSide, offset: int, adds: bool) -> None:
    group, shared, clocks = access.group, access.group.block.shared, access.group.clocks
    chunks = shared.chunks(offset, side.size, side.alignment, "the source of a bulk store")
    time, warps = clocks.tick(), group.warps(access.lanes)
    touch = access.touch(chunks, CHUNK, "starts a bulk store from", is_async=True)
    shared.shadow.note(Kind.READ, touch, make_stamp(time, clocks.bulk_reads + warps, access.line))
    contents = shared.units(CHUNK).take(swizzled_range(chunks.start, chunks.stop, side.swizzle))
    side.tally(access, writing=True)
    if side.touch:
        stamps = make_stamp(time, clocks.bulk_writes + warps, access.line)
        moved = len(np.asarray(side.touch.units)) * side.touch.size
        side.touch.agrees = lambda: np.full(moved, not adds and side.read().tobytes() == contents.tobytes())
        side.region.shadow.note(Kind.REDUCTION if adds else Kind.WRITE, side.touch, stamps)
    work = BulkStore(time, partial(_add_to, side, contents) if adds else partial(side.write, contents))
    group.bulk_reads.issue(access.lanes, work)
    group.bulk_writes.issue(access.lanes, work)


@instruction(
    f"cp async bulk {_TENSOR} {_STORE}", f"cp async bulk {_STORE}", f"cp reduce async bulk {_TENSOR} {_STORE} add"
)
def store(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    is_run, adds = "tensor" not in op, "reduce" in op
    target, origin, *rest = ins.expect(2 + is_run + ("L2::cache_hint" in op))
    locate = _run_locator(ins, target, rest[0], True) if is_run else _box_locator(ins, target, True)
    source = ins.address(origin, "shared").read

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for thread, access in each_thread(Access(group, lanes, line)):
            offset = int(source(group.registers)[thread]) - group.block.shared.base
            _start_store(access, locate(access, thread), offset, adds)

    return step


@instruction("cp async bulk commit_group")
def commit(ins: Instruction) -> Step:
    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.bulk_reads.commit(lanes)
        group.bulk_writes.commit(lanes)

    return step


@instruction("cp async bulk wait_group [read]")
def wait(ins: Instruction) -> Step:
    keep, only_reads = integer(*ins.expect(1)), "read" in ins.opcode

    def step(group: Warpgroup, lanes: Lanes) -> None:
        _await_stores(group, group.bulk_reads, group.clocks.bulk_reads, lanes, keep)
        if not only_reads:
            for store in _await_stores(group, group.bulk_writes, group.clocks.bulk_writes, lanes, keep):
                store.finish()

    return step


def _await_stores(
    group: Warpgroup, queue: CommitQueue[BulkStore], agents: int, lanes: Lanes, keep: int
) -> list[BulkStore]:
    finished = queue.take(lanes, keep)
    for entry in finished:
        # A warp's stores share one agent, which cannot pass a store that another of its threads still awaits.
        [warp] = entry.lanes.warps
        unfinished = [other.work.time for other in queue.entries if other.lanes.warps[0] == warp]
        time = min(unfinished, default=group.clocks.now) - 1
        group.vector_clocks.observe(entry.lanes, agents + group.first_warp + int(warp), time)
    return [entry.work for entry in finished]
