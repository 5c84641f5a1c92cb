"""tcgen05.alloc, dealloc and relinquish_alloc_permit. In a pair, a warp of each block runs the first two together."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tkdsl.errors import BackendError

from ...execution.lanes import WIDTH, Lanes
from ...execution.machine import Path, Step, Wait, Warpgroup
from ...memory.base import Access
from ...memory.state_spaces import store
from ...memory.tensor_memory import ALL_BANDS, Request
from ...ptx.opcodes import instruction
from ...ptx.operands import Instruction
from ...ptx.types import U32
from ...race_detection.tensor_shadow import TensorTouch
from ..convergence import across_warp
from .issue import CTA_GROUP, blocks_of, cta_group, each_warp, warp_value


def _join(group: Warpgroup, description: str, action: Callable[[int], None]) -> Request:
    blocks, rank = blocks_of(group), group.block.rank
    waiting = blocks[0].tensor_memory.requests
    if not waiting or rank in waiting[0].actions:
        waiting.append(request := Request(description))
    elif (request := waiting[0]).description != description:
        raise BackendError(f"this block asks to {description}, but the other of its pair to {request.description}")
    request.actions[rank] = action
    if len(request.actions) == len(blocks):
        waiting.remove(request)
    return request


def _wait_for(group: Warpgroup, request: Request, grant: Callable[[], bool]) -> Wait:
    def is_joined() -> bool:
        return len(request.actions) == len(blocks_of(group))

    def poll() -> bool:
        if not request.is_granted and is_joined():
            request.is_granted = grant()
        return request.is_granted

    def describe() -> str:
        if is_joined():
            return f"room to {request.description}, but {group.block.tensor_memory.describe()}"
        return f"the other block of its pair to {request.description}"

    return Wait(poll, describe)


def _warp_by_warp(ins: Instruction, start: Callable[[Warpgroup, int, Lanes], Wait]) -> Step:
    cta_group(ins)
    following = ins.pc + 1

    def step(group: Warpgroup, lanes: Lanes) -> list[Path]:
        return [Path(following, own, start(group, warp, own)) for warp, own in each_warp(lanes)]

    return across_warp(ins, step)


@instruction(f"tcgen05 alloc {CTA_GROUP} sync aligned [shared::cta] b32")
def allocate(ins: Instruction) -> Step:
    (location, size), line = ins.expect(2), ins.line
    (space, address), read_size = ins.address(location), ins.reader(size, "u32")

    def start(group: Warpgroup, warp: int, lanes: Lanes) -> Wait:
        memory, addresses = group.block.tensor_memory, address(group.registers)
        warp_value(addresses, warp, "addresses")
        memory.ask_for(columns := warp_value(read_size(group.registers), warp, "sizes"))

        def take(first: int) -> None:
            memory.allocate(first, columns, line)
            store(Access(group, lanes, line, by_whole_warps=True), space, addresses, np.full(WIDTH, first, U32))

        def grant() -> bool:
            if (first := memory.free_start(columns)) is not None:
                for action in request.actions.values():
                    action(first)
            return first is not None

        request = _join(group, f"allocate {columns} columns of tensor memory", take)
        return _wait_for(group, request, grant)

    return _warp_by_warp(ins, start)


@instruction(f"tcgen05 dealloc {CTA_GROUP} sync aligned b32")
def deallocate(ins: Instruction) -> Step:
    read_address, read_size = (ins.reader(text, "u32") for text in ins.expect(2))

    def start(group: Warpgroup, warp: int, lanes: Lanes) -> Wait:
        first = warp_value(read_address(group.registers), warp, "addresses")
        columns = warp_value(read_size(group.registers), warp, "sizes")
        memories = [block.tensor_memory for block in blocks_of(group)]
        group.block.tensor_memory.check_allocation(first, columns)

        def check_unused(first: int) -> None:
            """Either warp of a pair may free the columns of both blocks."""
            touch = TensorTouch(group, lanes, "tcgen05.dealloc", stamp=0, needs_fences=False)
            for memory in memories:
                memory.shadow.check(touch, ALL_BANDS, slice(first, first + columns), is_written=True)

        def grant() -> bool:
            group.block.tensor_memory.check_allocation(first, columns)  # another warp may have freed them meanwhile
            for action in request.actions.values():
                action(first)
            for memory in memories:
                memory.free(first)
            return True

        request = _join(group, f"free {columns} columns of tensor memory from column {first}", check_unused)
        return _wait_for(group, request, grant)

    return _warp_by_warp(ins, start)


@instruction(f"tcgen05 relinquish_alloc_permit {CTA_GROUP} sync aligned")
def relinquish(ins: Instruction) -> Step:
    cta_group(ins)
    line = ins.line

    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.block.tensor_memory.relinquished_at = line

    return across_warp(ins, step)
