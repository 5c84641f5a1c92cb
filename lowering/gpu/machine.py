"""The GPUs that tkdsl compiles for."""

from __future__ import annotations

from dataclasses import dataclass

from tkdsl.errors import ArgumentError
from tkdsl.lowering.chip import HOPPER, Chip


@dataclass(frozen=True)
class Machine:
    arch: str
    chip: Chip
    shared_bytes: int  # for one block
    registers: int = 65536  # for one multiprocessor
    most_threads: int = 1024

    def registers_per_thread(self, threads: int) -> int:
        return min(self.registers // threads // 8 * 8, 255)


MACHINES = {"sm_90a": Machine("sm_90a", HOPPER, shared_bytes=227 * 1024)}


def find_machine(arch: str) -> Machine:
    if not isinstance(arch, str) or arch not in MACHINES:
        raise ArgumentError(f"the architecture {arch!r} is not supported", hint=f"use {', '.join(MACHINES)}")
    return MACHINES[arch]


def split_registers(consumers: int, producer_copies: bool) -> tuple[int, int]:
    """Registers per thread for the producer and for each consumer warpgroup.

    They may total no more than the block starts with (168 each for three warpgroups, 128 for four), or the consumers'
    `setmaxnreg` waits forever.
    """
    if consumers == 3:
        return (56, 152) if producer_copies else (32, 160)
    return (56, 224) if producer_copies else (24, 240)
