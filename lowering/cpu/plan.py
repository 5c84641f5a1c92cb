"""What the code generator needs beside the final IR: each grid's loop nests, and the layout of its scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from tkdsl.ir.core import Function, Op
from tkdsl.lowering.cpu.memory.accumulators import in_destination, zero_initialized
from tkdsl.lowering.cpu.memory.bufferization import Storage
from tkdsl.lowering.cpu.memory.ownership import find_owned_rows
from tkdsl.lowering.cpu.memory.scratch_allocation import Scratch
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.epilogues import gather_epilogues
from tkdsl.lowering.cpu.vectorize.loop_fusion import Fuser
from tkdsl.lowering.cpu.vectorize.padding_elimination import find_extents
from tkdsl.lowering.cpu.vectorize.unrolling import unroll_nests


class GridPlan:
    def __init__(self, grid: Op, storage: Storage, machine: Machine) -> None:
        self.storage = storage
        self.extents = find_extents(grid)
        fuser = Fuser(grid, storage, self.extents)
        unroll_nests(fuser, machine)
        self.steps = fuser.steps
        epilogues = list(gather_epilogues(fuser))
        self.scratch = Scratch(grid, fuser, machine)
        self.zero_initialized = zero_initialized(grid)
        self.in_destination = in_destination(grid, self.scratch, self.extents, self.zero_initialized)
        epilogues = [found for found in epilogues if found.nest.ops[0] not in self.in_destination]
        self.epilogues = {found.dot: found for found in epilogues if found.fits(self.scratch)}
        self.owned_rows = find_owned_rows(grid, self.steps)


class Plan(NamedTuple):
    function: Function
    grids: dict[Op, GridPlan]
