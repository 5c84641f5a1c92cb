"""TMA: bulk copies of tensor boxes, and of plain runs of bytes, between global and shared memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tkdsl.errors import BackendError, BoundsError

from ..barriers import MBarrier
from ..clocks import FINISHED, make_stamp
from ..lanes import Lanes
from ..machine import Block, Step, Warpgroup
from ..memory import Access
from ..opcodes import instruction
from ..operands import Instruction
from ..shadow import Touch
from ..shared import CHUNK, swizzled_range
from ..spaces import each_thread, read_bytes, route, shared_location, visit
from ..symbols import integer
from ..tensor_map import ENCODED_BYTES, box_bytes, read_box, write_box
from ..values import UNITS, Array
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


Locator = Callable[[Access, int], GlobalSide]  # of an access by one thread, and that thread


def _box_locator(ins: Instruction, text: str, writing: bool) -> Locator:
    rank = int(ins.opcode.choice(("1d", "2d", "3d", "4d", "5d"))[0])
    if not (match := _TENSOR_OPERAND.fullmatch(text)):
        raise BackendError(f"expected a tensor map and coordinates, but found {text!r}")
    address = ins.address(f"[{match[1]}]", "generic").read
    coordinates = [ins.reader(each, "s32") for each in reversed(ins.vector(match[2], rank))]

    def locate(access: Access, thread: int) -> GlobalSide:
        group = access.group
        pointer, corner = int(address(group.registers)[thread]), [int(c(group.registers)[thread]) for c in coordinates]
        tensor = group.launch.tensor_maps.get(read_bytes(access, pointer, ENCODED_BYTES))
        if tensor is None or pointer % 64:
            raise BoundsError(f"the address {pointer:#x} does not hold a tensor map aligned to 64 bytes")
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
        read, write = partial(read_box, tensor, corner), partial(write_box, tensor, corner)
        return GlobalSide(box_bytes(tensor), tensor.swizzle, 128, read, write)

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
        return GlobalSide(size, 0, CHUNK, partial(units.take, indices), partial(units.put, indices))

    return locate


def _start_load(access: Access, side: GlobalSide, block: Block, offset: int, barrier: MBarrier) -> None:
    group, shared = access.group, block.shared
    chunks = shared.chunks(offset, side.size, side.alignment, "the destination of a bulk load")
    touch = Touch(chunks, CHUNK, group.warps(access.lanes), "starts a bulk load into", is_async=True)
    shared.shadow.write(touch, make_stamp(1, group.clocks.in_flight, access.line))

    def land() -> None:
        shared.units(CHUNK)[swizzled_range(chunks.start, chunks.stop, side.swizzle)] = side.read().view(UNITS[CHUNK])
        shared.shadow.restamp(chunks, CHUNK, barrier.stamp_landing(access.line, in_async_proxy=True))
        barrier.expect_bytes(-side.size)

    barrier.late_copies.append(land)


@instruction(f"cp async bulk {_TENSOR} {_LOAD}", f"cp async bulk {_LOAD}")
def load(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    is_run, multicasts = "tensor" not in op, "multicast::cluster" in op
    target, origin, *rest = ins.expect(3 + is_run + multicasts + ("L2::cache_hint" in op))
    locate = _run_locator(ins, origin, rest.pop(0), False) if is_run else _box_locator(ins, origin, False)
    destination, signal = ins.address(target).read, ins.address(rest[0]).read
    ranks = ins.reader(rest[1], "b16") if multicasts else None

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        for thread, access in each_thread(Access(group, lanes, line)):
            side = locate(access, thread)
            block, offset = shared_location(access, op.space, int(destination(registers)[thread]))
            barrier_block, barrier_offset = shared_location(access, op.space, int(signal(registers)[thread]))
            if barrier_block is not block and not ranks:
                raise BoundsError("a bulk load's destination and mbarrier are in different blocks")
            mask = int(ranks(registers)[thread]) if ranks else 1 << block.rank
            for receiver in [visit(access, rank) for rank in range(16) if mask >> rank & 1]:
                _start_load(access, side, receiver, offset, find_mbarrier(access, receiver, barrier_offset))
        group.block.cluster.arrivals += 1

    return step


@instruction(f"cp async bulk {_TENSOR} {_STORE}", f"cp async bulk {_STORE}")
def store(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    is_run = "tensor" not in op
    target, origin, *rest = ins.expect(2 + is_run + ("L2::cache_hint" in op))
    locate = _run_locator(ins, target, rest[0], True) if is_run else _box_locator(ins, target, True)
    source = ins.address(origin, "shared").read

    def step(group: Warpgroup, lanes: Lanes) -> None:
        shared = group.block.shared
        for thread, access in each_thread(Access(group, lanes, line)):
            side, warps = locate(access, thread), group.warps(access.lanes)
            offset = int(source(group.registers)[thread]) - shared.base
            chunks = shared.chunks(offset, side.size, side.alignment, "the source of a bulk store")
            group.bulk_stores_issued += 1
            stamps = make_stamp(group.bulk_stores_issued, group.clocks.bulk_stores + warps, line)
            shared.shadow.read(Touch(chunks, CHUNK, warps, "starts a bulk store from", is_async=True), stamps)
            contents = shared.units(CHUNK).take(swizzled_range(chunks.start, chunks.stop, side.swizzle))
            group.bulk_reads.issue(access.lanes, group.bulk_stores_issued)
            group.bulk_writes.issue(access.lanes, partial(side.write, contents))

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
        for finished in group.bulk_reads.take(lanes, keep):
            # A warp's stores share one clock, which cannot pass a store that another of its threads still awaits.
            [within] = finished.lanes.warps
            unfinished = [entry.work for entry in group.bulk_reads.entries if entry.lanes.warps[0] == within]
            warp = group.first_warp + within
            time = min(unfinished, default=group.bulk_stores_issued + 1) - 1
            group.clocks.known[warp, FINISHED, group.clocks.bulk_stores + warp] = time
        if not only_reads:
            for entry in group.bulk_writes.take(lanes, keep):
                entry.work()

    return step


@instruction(
    f"cp async bulk prefetch {_TENSOR} L2 global [L2::cache_hint]", "cp async bulk prefetch L2 global [L2::cache_hint]"
)
def prefetch(ins: Instruction) -> Step:
    return lambda group, lanes: None
