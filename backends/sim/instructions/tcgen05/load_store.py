"""tcgen05.ld and tcgen05.st, between a warp's registers and its quarter of tensor memory's lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tkdsl.errors import BackendError, BoundsError

from ...execution.lanes import WARP, WIDTH, Lanes
from ...execution.machine import Step, Warpgroup
from ...memory.tensor_memory import POISON_UPPER_HALF, lane_and_column
from ...ptx.literals import integer
from ...ptx.opcodes import instruction
from ...ptx.operands import Instruction
from ...ptx.types import U32, Array
from ...race_detection.clocks import make_stamp
from ...race_detection.tensor_shadow import BAND, COLUMNS, TensorTouch
from .. import fragments
from ..convergence import across_warp
from .issue import check_target, each_warp, warp_value

if TYPE_CHECKING:
    from ...ptx.program import Program

_REGISTERS = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}  # for each repeat of a shape
_REPEATS = [f"x{1 << power}" for power in range(8)]
_FORM = f"sync aligned {'|'.join(_REGISTERS)} {'|'.join(_REPEATS)}"


class Footprint(NamedTuple):
    """What a warp reaches, from the address that it gives."""

    words: Array  # by register and thread, an index into all of tensor memory; a packed register also has the next
    lanes: int
    starts: set[int]  # of its runs of columns
    columns: int  # in each run


@cache
def _footprint(shape: str, registers: int, second_half: int, columns_per_register: int) -> Footprint:
    j, thread = np.ogrid[:registers, :WARP]
    g, t = np.divmod(thread, 4)
    lane, column = {
        "32x32b": (thread, j),
        "16x32bx2": (thread % 16, j),
        "16x64b": (g + 8 * (thread % 2), 2 * j + thread // 2 % 2),
        "16x128b": (g + 8 * (j % 2), 4 * (j // 2) + t),
        "16x256b": (g + 8 * (j // 2 % 2), 8 * (j // 4) + 2 * t + j % 2),
    }[shape]
    words = lane * COLUMNS + column * columns_per_register + thread // 16 * second_half
    return Footprint(words, int(lane.max()) + 1, {0, second_half}, (int(column.max()) + 1) * columns_per_register)


def _register_count(ins: Instruction) -> int:
    check_target(ins)
    count = _REGISTERS[ins.opcode.choice(_REGISTERS)] * int(ins.opcode.choice(_REPEATS)[1:])
    if count > 128:
        raise BackendError(f"{ins.opcode.spelling} moves more than 128 registers")
    return count


def _locator(
    ins: Instruction, location: str, second_half: list[str], is_packed: bool
) -> Callable[[Warpgroup, Lanes], Iterator[tuple[slice, Array]]]:
    """What checks each warp's access, and gives its threads and the words that they reach."""
    shape, is_store, line = ins.opcode.choice(_REGISTERS), "st" in ins.opcode, ins.line
    if (offset := integer(second_half[0]) if second_half else 0) not in range(COLUMNS):
        raise BackendError(f"the second half of a warp cannot be {offset} columns from the first")
    footprint = _footprint(shape, _register_count(ins), offset, 1 + is_packed)
    address, name = ins.address(location, "tensor").read, "tcgen05.st" if is_store else "tcgen05.ld"

    def locate(group: Warpgroup, lanes: Lanes) -> Iterator[tuple[slice, Array]]:
        clocks, addresses = group.clocks, address(group.registers)
        agents = (clocks.tensor_stores if is_store else clocks.tensor_loads) + group.first_warp
        for warp, own in each_warp(lanes):
            lane, column = lane_and_column(warp_value(addresses, warp, "tensor memory addresses"))
            if lane not in range(WARP * warp, WARP * (warp + 1), footprint.lanes):
                raise BoundsError(
                    f"warp {group.first_thread // WARP + warp} names {footprint.lanes} lanes of tensor memory from "
                    f"lane {lane}, but reaches only lanes {WARP * warp} to {WARP * warp + 31}, whole or by halves",
                    hint="add 32 * (warp % 4) << 16 to the address",
                )
            touch = TensorTouch(group, own, name, int(make_stamp(clocks.now, agents + warp, line)))
            bands = slice(lane // BAND, (lane + footprint.lanes) // BAND)
            for start in footprint.starts:
                group.block.tensor_memory.tile(touch, bands, column + start, footprint.columns, is_store)
            yield slice(WARP * warp, WARP * (warp + 1)), footprint.words + (lane * COLUMNS + column)

    return locate


@instruction(f"tcgen05 ld {_FORM} [pack::16b] b32")
def load(ins: Instruction) -> Step:
    targets, location, *second_half = ins.expect(2 + ("16x32bx2" in ins.opcode))
    slots = [ins.destination(text, "b32") for text in ins.vector(targets, _register_count(ins))]
    is_packed, line = "pack::16b" in ins.opcode, ins.line
    locate = _locator(ins, location, second_half, is_packed)
    ins.program.tensor_load_slots.update(slots)
    ins.writes.clear()  # loads under opposite predicates may share registers

    def step(group: Warpgroup, lanes: Lanes) -> None:
        words, values = group.block.tensor_memory.words, np.empty((len(slots), WIDTH), U32)
        for threads, at in locate(group, lanes):
            values[:, threads] = words.take(at) & 0xFFFF | words.take(at + 1) << 16 if is_packed else words.take(at)
        for slot, row in zip(slots, values):
            group.write(slot, row, lanes)
        if group.launch.strict_tcgen05:
            group.tensor_loads.issue(slots, lanes, line)

    return across_warp(ins, step)


@instruction(f"tcgen05 st {_FORM} [unpack::16b] b32")
def store(ins: Instruction) -> Step:
    location, *second_half, origins = ins.expect(2 + ("16x32bx2" in ins.opcode))
    slots = [ins.source(text, "b32") for text in ins.vector(origins, _register_count(ins))]
    is_packed = "unpack::16b" in ins.opcode
    locate = _locator(ins, location, second_half, is_packed)

    def step(group: Warpgroup, lanes: Lanes) -> None:
        words, values = group.block.tensor_memory.words, fragments.gather(group.registers, slots)
        for threads, at in locate(group, lanes):
            if is_packed:
                words.put(at, values[:, threads] | POISON_UPPER_HALF)
                words.put(at + 1, values[:, threads] >> 16 | POISON_UPPER_HALF)
            else:
                words.put(at, values[:, threads])

    return across_warp(ins, step)


def guard_loaded_registers(program: Program, instructions: list[Instruction]) -> None:
    """Once all loads are decoded, watch the instructions that use their registers, or copies of them."""
    watched, count = set(program.tensor_load_slots), 0
    while count < len(watched):
        count = len(watched)
        watched.update([slot for slot, origins in program.copied_from.items() if not watched.isdisjoint(origins)])
    for ins in instructions if watched else ():
        used, move = watched.intersection(ins.reads + ins.writes), ins.move
        if used or (move and move[1] in watched):
            program.steps[ins.pc] = _watched(used, move, program.steps[ins.pc])


def _watched(used: set[int], move: tuple[int, int] | None, step: Step) -> Step:
    def checked(group: Warpgroup, lanes: Lanes) -> Any:
        if group.tensor_loads.loads:
            group.tensor_loads.check_usable(used, lanes)
            if move:
                group.tensor_loads.follow_move(*move, lanes)
        return step(group, lanes)

    return checked
