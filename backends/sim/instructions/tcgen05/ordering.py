"""How tcgen05 work finishes, and passes from thread to thread: waits, commits and the two thread-sync fences."""

from __future__ import annotations

from tkdsl.errors import BackendError

from ...execution.lanes import Lanes
from ...execution.machine import Step, Warpgroup
from ...execution.tcgen05_queue import Commit
from ...memory.base import Access
from ...memory.state_spaces import each_thread, shared_location, visit
from ...ptx.opcodes import instruction
from ...ptx.operands import Instruction
from ...race_detection.clocks import DONE, FINISHED
from ..convergence import across_full_warp
from ..mbarrier import find_mbarrier
from .issue import CTA_GROUP, check_target, cta_group


@instruction("tcgen05 wait::ld|wait::st sync aligned")
def wait(ins: Instruction) -> Step:
    check_target(ins)
    for_loads = "wait::ld" in ins.opcode

    def step(group: Warpgroup, lanes: Lanes) -> None:
        clocks, vector_clocks = group.clocks, group.vector_clocks
        agents = (clocks.tensor_loads if for_loads else clocks.tensor_stores) + lanes.select(vector_clocks.warps)
        vector_clocks.observe(lanes, agents, clocks.tick(), FINISHED)
        if for_loads:
            group.tensor_loads.finish(lanes)

    return across_full_warp(ins, step)


@instruction("tcgen05 fence::before_thread_sync")
def fence_before(ins: Instruction) -> Step:
    check_target(ins)
    return lambda group, lanes: group.vector_clocks.fence_before_thread_sync(lanes)


@instruction("tcgen05 fence::after_thread_sync")
def fence_after(ins: Instruction) -> Step:
    check_target(ins)
    return lambda group, lanes: group.vector_clocks.fence_after_thread_sync(lanes)


@instruction(f"tcgen05 commit {CTA_GROUP} mbarrier::arrive::one [shared::cluster] [multicast::cluster] b64")
def commit(ins: Instruction) -> Step:
    """The arrival tells that this thread's earlier MMAs and copies have finished. It publishes no ordinary store."""
    cta_group(ins)
    location, *mask = ins.expect(1 + ("multicast::cluster" in ins.opcode))
    (space, address), read_mask, line = ins.address(location), ins.reader(mask[0], "b16") if mask else None, ins.line

    def step(group: Warpgroup, lanes: Lanes) -> None:
        clocks, vector_clocks = group.clocks, group.vector_clocks
        for thread, access in each_thread(Access(group, lanes, line)):
            block, offset = shared_location(access, space, int(address(group.registers)[thread]))
            ranks = int(read_mask(group.registers)[thread]) if read_mask else 1 << block.rank
            if not ranks:
                raise BackendError("the mask of a multicast names no block")
            barriers = [find_mbarrier(access, visit(access, rank), offset) for rank in range(16) if ranks >> rank & 1]
            vector_clocks.fence_before_thread_sync(access.lanes)
            vector_clocks.release(access.lanes, released := clocks.blank())
            (clock := clocks.blank()).merge_all_but_stores(released, clocks)
            if (agent := clocks.issuers.get(int(vector_clocks.threads[thread]))) is not None:
                clock.times[DONE, agent] = clocks.tick()
            Commit(group.commits[thread], barriers, clock, group.block.rank, line).issue()
        group.block.cluster.arrivals += 1

    return step
