"""Moves, packing, and conversions between address spaces."""

from __future__ import annotations

import numpy as np

from tkdsl.errors import BackendError

from ..execution.lanes import Lanes
from ..execution.machine import Step, Warpgroup
from ..execution.wgmma_queue import Placeholder
from ..memory.addresses import RANK_SHIFT, REGION_BITS, SHARED_WINDOW, WINDOWS
from ..ptx.opcodes import Opcode, instruction
from ..ptx.operands import Instruction
from ..ptx.types import BITS, DTYPES, U32, Array, deinterleave, interleave
from .elementwise import Formula, bind, elementwise, uniform

_RANK_MASK = 0xFF << RANK_SHIFT


@instruction("mov pred|b16|b32|b64|u16|u32|u64|s16|s32|s64|f32|f64")
def move(ins: Instruction) -> Step:
    target, origin = ins.expect(2)
    type_name = ins.opcode.type
    if target.startswith("{"):
        return _unpack(ins, ins.vector(target), origin)
    if origin.startswith("{"):
        return _pack(ins, target, ins.vector(origin))
    if origin.startswith("!"):
        return bind(ins, uniform(np.asarray, type_name, 1))
    d, a, dtype = ins.destination(target, type_name), ins.source(origin, type_name), DTYPES[type_name]
    ins.program.copied_from[d].append(a)
    ins.move = d, a
    ins.reads.clear()
    if ins.symbols.register(origin, ins.scope) is not None:
        ins.writes.clear()  # it only renames a value, which is harmless even in flight

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        # An accumulator belongs to the whole warpgroup, so diverged threads cannot take it different ways.
        if lanes is group.live or type(registers[a]) is Placeholder or type(registers[d]) is Placeholder:
            registers[d] = registers[a]
        else:
            group.write(d, registers[a].view(dtype), lanes)

    return step


def _element_type(ins: Instruction, count: int) -> str:
    name = f"b{BITS[ins.opcode.type] // count}"
    if count not in (1, 2, 4) or name not in DTYPES:
        raise BackendError(f"a .{ins.opcode.type} does not divide into {count} registers")
    return name


def _pack(ins: Instruction, target: str, parts: list[str]) -> Step:
    d, element = ins.destination(target, ins.opcode.type), _element_type(ins, len(parts))
    readers = [ins.reader(text, element) for text in parts]
    return lambda group, lanes: group.write(d, interleave([read(group.registers) for read in readers]), lanes)


def _unpack(ins: Instruction, parts: list[str], origin: str) -> Step:
    read, element = ins.reader(origin, ins.opcode.type), _element_type(ins, len(parts))
    slots = [ins.destination(text, element) for text in parts]

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for slot, values in zip(slots, deinterleave(read(group.registers), DTYPES[element])):
            group.write(slot, values, lanes)

    return step


@elementwise("cvta [to] global|const|param|param::entry|local|shared|shared::cta|shared::cluster u64")
def convert_address(op: Opcode) -> Formula:
    window = WINDOWS[op.space]
    return uniform((lambda a: a - window) if "to" in op else (lambda a: a + window), "u64", 1)


@elementwise("isspacep global|local|shared::cluster")
def is_in_space(op: Opcode) -> Formula:
    def compute(address: Array) -> Array:
        window = address >> REGION_BITS << REGION_BITS
        return np.asarray(window < SHARED_WINDOW if op.space == "global" else window == WINDOWS[op.space])

    return Formula(compute, "pred", ["u64"])


@elementwise("mapa [shared::cluster] u32|u64")
def map_to_rank(op: Opcode) -> Formula:
    return Formula(lambda a, rank: a ^ (a & _RANK_MASK) | rank << RANK_SHIFT, op.type, [op.type, "u32"])


@elementwise("getctarank [shared::cluster] u32|u64")
def rank_of_address(op: Opcode) -> Formula:
    return Formula(lambda a: ((a & _RANK_MASK) >> RANK_SHIFT).astype(U32), "u32", [op.type])
