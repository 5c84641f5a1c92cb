"""tcgen05.cp, from shared memory to tensor memory. Each block of a pair copies within itself."""

from __future__ import annotations

import numpy as np

from tkdsl.errors import BoundsError

from ...execution.lanes import Lanes
from ...execution.machine import Step, Warpgroup
from ...memory.tensor_memory import ALL_BANDS, lane_and_column
from ...ptx.opcodes import instruction
from ...ptx.operands import Instruction
from ...ptx.types import U32
from ...race_detection.tensor_shadow import BAND, BANDS, COPY
from ..descriptors import Operand
from .issue import CTA_GROUP, cta_group, issues

_SHAPES = {"128x256b": Operand(128, 32), "128x128b": Operand(128, 16), "32x128b": Operand(32, 16)}


@instruction(f"tcgen05 cp {CTA_GROUP} 128x256b|128x128b", f"tcgen05 cp {CTA_GROUP} 32x128b warpx4")
def copy(ins: Instruction) -> Step:
    cta_group(ins)
    (target, origin), line = ins.expect(2), ins.line
    address, descriptor = ins.address(target, "tensor").read, ins.reader(origin, "b64")
    source = _SHAPES[ins.opcode.choice(_SHAPES)]
    columns = source.depth_bytes // 4

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for issue in issues(group, lanes, line, "tcgen05.cp"):
            lane, column = lane_and_column(int(address(group.registers)[issue.thread]))
            if lane:
                raise BoundsError(f"a tcgen05.cp fills all 128 lanes of tensor memory, so cannot start at lane {lane}")
            for block in issue.blocks:
                words = issue.read_shared(block, int(descriptor(group.registers)[issue.thread]), source).view(U32)
                tile = block.tensor_memory.tile(issue.touch(COPY), ALL_BANDS, column, columns, is_written=True)
                tile[:] = np.tile(words, BAND * BANDS // source.extent).reshape(tile.shape)

    return step
