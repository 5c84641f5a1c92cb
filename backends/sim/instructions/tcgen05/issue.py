"""Who may run a tcgen05 instruction, and the blocks that it acts on."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tkdsl.errors import BackendError

from ...execution.lanes import WARP, WARP_OF_THREAD, Lanes
from ...execution.machine import Block, Warpgroup
from ...memory.base import Access
from ...memory.shared_memory import CHUNK
from ...memory.state_spaces import each_thread, visit
from ...ptx.operands import Instruction
from ...ptx.types import Array
from ...race_detection.clocks import make_stamp
from ...race_detection.shadow_memory import Kind
from ...race_detection.tensor_shadow import TensorTouch
from ..descriptors import Operand, locate_operand

CTA_GROUP = "cta_group::1|cta_group::2"


def check_target(ins: Instruction) -> None:
    ins.require_target("sm_100a", "sm_100f", "sm_103a", "sm_103f")


def cta_group(ins: Instruction) -> int:
    """How many blocks act together, which is the same throughout a kernel."""
    check_target(ins)
    count = 2 if "cta_group::2" in ins.opcode else 1
    if ins.program.cta_group not in (0, count):
        raise BackendError("all the tcgen05 instructions of a kernel must name the same cta_group")
    ins.program.cta_group = count
    return count


def blocks_of(group: Warpgroup) -> list[Block]:
    """A warpgroup's block, or its pair with the even block first."""
    block, blocks = group.block, group.block.cluster.blocks
    if group.launch.program.cta_group == 1:
        return [block]
    if len(blocks) % 2:
        raise BackendError(f"cta_group::2 needs clusters of an even number of blocks, not {len(blocks)}")
    return blocks[block.rank & ~1 :][:2]


def each_warp(lanes: Lanes) -> Iterator[tuple[int, Lanes]]:
    if lanes.count % WARP:
        raise BackendError("this instruction needs all 32 threads of a warp, but some have exited")
    return lanes.split_by(WARP_OF_THREAD)


def warp_value(values: Array, warp: int, what: str) -> int:
    own = values[WARP * warp : WARP * (warp + 1)]
    if np.count_nonzero(own != own[0]):
        raise BackendError(f"the threads of a warp give different {what}")
    return int(own[0])


class Issue:
    """One thread's MMA or copy."""

    def __init__(self, access: Access, thread: int, instruction: str) -> None:
        group = access.group
        self.access, self.thread, self.instruction = access, thread, instruction
        blocks = blocks_of(group)
        if blocks[0] is not group.block:
            raise BackendError(f"a {instruction} that the odd block of a pair issues is not simulated")
        self.blocks = [visit(access, block.rank) for block in blocks]
        agent = group.clocks.issuer(int(group.vector_clocks.threads[thread]))
        self.stamp = int(make_stamp(group.clocks.tick(), agent, access.line))

    def touch(self, pipeline: object) -> TensorTouch:
        return TensorTouch(self.access.group, self.access.lanes, self.instruction, self.stamp, pipeline)

    def read_shared(self, block: Block, descriptor: int, operand: Operand) -> Array:
        """An operand's chunks, which stay in use until a commit is seen to arrive."""
        if descriptor >> 46 & 7 != 1:
            raise BackendError(f"the matrix descriptor {descriptor:#x} lacks the value 1 in bits 46 to 48")
        if descriptor >> 61 & 1 or descriptor >> 52 & 1:
            raise BackendError("a matrix descriptor with 32-byte atoms or an absolute leading address is not simulated")
        chunks = locate_operand(block.shared, descriptor, operand, f"a {self.instruction} operand")
        touch = self.access.touch(chunks, CHUNK, f"starts a {self.instruction} that reads", is_async=True)
        block.shared.shadow.note(Kind.READ, touch, np.array([self.stamp]))
        return block.shared.units(CHUNK).take(chunks)


def issues(group: Warpgroup, lanes: Lanes, line: int, instruction: str) -> Iterator[Issue]:
    """Every thread that runs the instruction issues one of its own."""
    return (Issue(access, thread, instruction) for thread, access in each_thread(Access(group, lanes, line)))
