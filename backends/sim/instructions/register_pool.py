"""setmaxnreg: warpgroups trade registers through their block's pool."""

from __future__ import annotations

from tkdsl.errors import BackendError

from ..execution.lanes import WIDTH, Lanes
from ..execution.machine import Path, RegisterRequest, Step, Wait, Warpgroup
from ..ptx.literals import integer
from ..ptx.opcodes import instruction
from ..ptx.operands import Instruction
from .convergence import across_warp


@instruction("setmaxnreg inc|dec sync aligned u32")
def set_register_count(ins: Instruction) -> Step:
    """The warps of a warpgroup that have different roles may make the same request at different instructions."""
    count, grows, following = integer(*ins.expect(1)), "inc" in ins.opcode, ins.pc + 1
    if count not in range(24, 257, 8):
        raise BackendError("setmaxnreg takes a multiple of 8 from 24 to 256")
    if grows:
        ins.program.largest_register_request = max(ins.program.largest_register_request, count)

    def step(group: Warpgroup, lanes: Lanes) -> list[Path] | None:
        if group.launch.entry_registers is None:
            return None
        block, needed = group.block, count - group.register_count
        if needed < 0 if grows else needed > 0:
            raise BackendError(f"{ins.opcode.spelling} cannot take {group.register_count} registers to {count}")
        request = group.register_request = group.register_request or RegisterRequest(count, lanes)
        if request.count != count:
            raise BackendError(f"the warps of one warpgroup ask for {request.count} and for {count} registers")
        request.lanes |= lanes

        def poll() -> bool:
            if group.register_request is request and request.lanes.count == WIDTH and needed <= block.spare_registers:
                block.spare_registers -= needed
                group.register_count, group.register_request = count, None
            return group.register_request is not request

        def describe() -> str:
            if request.lanes.count < WIDTH:
                return f"the rest of the warpgroup to ask for {count} registers"
            return f"{needed} more registers for each thread, but the block's pool has {block.spare_registers}"

        return None if poll() else [Path(following, lanes, Wait(poll, describe))]

    return across_warp(ins, step)
