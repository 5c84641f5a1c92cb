"""The GPUs that tkdsl compiles for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tkdsl.errors import ArgumentError
from tkdsl.lowering.chip import HOPPER, Chip


@dataclass(frozen=True)
class Machine:
    arch: str  # as the CUDA compiler spells it
    chip: Chip
    shared_bytes: int  # for one block
    tma: bool  # and with it, a producer warpgroup
    wgmma: bool
    float8: bool
    registers: int = 65536  # for one multiprocessor
    most_threads: int = 1024

    def registers_per_thread(self, threads: int) -> int:
        return min(self.registers // threads // 8 * 8, 255)


# Multiprocessors are those of the A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
MACHINES = {
    name: Machine(arch, replace(HOPPER, workers=multiprocessors), kibibytes * 1024, tma, wgmma, name > "sm_86" or tma)
    for name, arch, multiprocessors, kibibytes, tma, wgmma in [
        ("sm_80", "sm_80", 108, 163, False, False),
        ("sm_86", "sm_86", 82, 99, False, False),
        ("sm_89", "sm_89", 128, 99, False, False),
        ("sm_90a", "sm_90a", 132, 227, True, True),
        ("sm_100", "sm_100a", 148, 227, True, False),  # `setmaxnreg` needs the "a"
        ("sm_120", "sm_120a", 170, 99, True, False),
    ]
}


def find_machine(arch: str) -> Machine:
    found = next((machine for name, machine in MACHINES.items() if arch in (name, machine.arch)), None)
    if found is None:
        raise ArgumentError(f"the architecture {arch!r} is not supported", hint=f"use one of {', '.join(MACHINES)}")
    return found


def split_registers(consumers: int, producer_copies: bool) -> tuple[int, int]:
    """Registers per thread for the producer and for each consumer warpgroup.

    They may total no more than the block starts with (168 each for three warpgroups, 128 for four), or the consumers'
    `setmaxnreg` waits forever.
    """
    if consumers == 3:
        return (56, 152) if producer_copies else (32, 160)
    return (56, 224) if producer_copies else (24, 240)
