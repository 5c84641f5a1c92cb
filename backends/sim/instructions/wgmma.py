"""wgmma, and the rules that order it against the registers and shared memory that it uses."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.errors import BackendError, RaceError

from ..execution.lanes import WIDTH, Lanes
from ..execution.machine import Step, Warpgroup
from ..execution.wgmma_queue import Accumulator, Placeholder
from ..memory.shared_memory import CHUNK
from ..ptx.literals import integer
from ..ptx.opcodes import instruction
from ..ptx.operands import Instruction
from ..ptx.types import BITS, Array
from ..race_detection.clocks import make_stamp
from ..race_detection.shadow_memory import Kind, Touch
from . import fragments, sparsity
from .convergence import across_warpgroup
from .descriptors import Operand, locate_operand, operand_matrix

if TYPE_CHECKING:
    from ..ptx.program import Program

_ROWS = 64
_DEPTH_BYTES = 32
_INTEGER_WIDTHS = [8, 24, *range(16, 257, 16)]


def _spelling(depth: int, types: str, widths: list[int] | range = range(8, 257, 8)) -> str:
    return f"wgmma mma_async sync aligned {'|'.join(f'm64n{width}k{depth}' for width in widths)} {types}"


def _shared_operand(ins: Instruction, text: str, operand: Operand) -> Callable[[Warpgroup], Array]:
    """What reads an operand, as [extent][k], through its descriptor."""
    read, line = ins.reader(text, "b64"), ins.line

    def fetch(group: Warpgroup) -> Array:
        descriptors, shared = read(group.registers), group.block.shared
        if np.count_nonzero(descriptors != descriptors[0]):
            raise BackendError("the threads of a warpgroup give different matrix descriptors")
        chunks = locate_operand(shared, int(descriptors[0]), operand, "a wgmma operand")
        stamps = make_stamp(group.wgmmas.open_group, group.clocks.wgmmas + group.warps(group.live), line)
        touch = Touch(chunks, CHUNK, group.vector_clocks, group.live, "starts a wgmma that reads", is_async=True)
        shared.shadow.note(Kind.READ, touch, stamps)
        return operand_matrix(shared.units(CHUNK).take(chunks), operand)

    return fetch


def _register_operand(slots: list[int], type_name: str) -> Callable[[Warpgroup], Array]:
    def fetch(group: Warpgroup) -> Array:
        _check_fenced(group, [group.registers[slot] for slot in slots])
        return fragments.a_matrix(fragments.gather(group.registers, slots), type_name).reshape(_ROWS, -1)

    return fetch


def _check_fenced(group: Warpgroup, values: list[Any]) -> None:
    fenced, untouched = group.wgmmas.fenced, group.wgmmas.untouched
    if fenced is None or not all(
        id(each) in fenced or id(each) in untouched or type(each) is Placeholder for each in values
    ):
        raise RaceError(
            "no wgmma.fence separates this wgmma from the instructions that used its registers",
            hint="put wgmma.fence after the last use of the accumulator and the A registers",
        )


def _accumulator(group: Warpgroup, slots: list[int], type_name: str) -> Accumulator:
    """The chain that is in flight on exactly these registers, or else a new one that starts from their values."""
    registers = group.registers
    values = [registers[slot] for slot in slots]
    if isinstance(values[0], Placeholder):
        chain = values[0].accumulator
        if len(chain.placeholders) == len(values) and all(map(operator.is_, values, chain.placeholders)):
            return chain
    _check_fenced(group, values)
    matrix = fragments.accumulator_matrix(fragments.gather(registers, slots), type_name).reshape(_ROWS, -1)
    chain = Accumulator(len(slots), matrix, partial(fragments.accumulator_registers, type_name=type_name))
    for slot, placeholder in zip(slots, chain.placeholders):
        registers[slot] = placeholder
    return chain


@instruction(
    _spelling(16, "f16|f32 f16 f16"),
    _spelling(16, "f32 bf16 bf16"),
    _spelling(8, "f32 tf32 tf32"),
    _spelling(32, "f16|f32 e4m3|e5m2 e4m3|e5m2"),
    _spelling(32, "[satfinite] s32 s8|u8 s8|u8", _INTEGER_WIDTHS),
    _spelling(32, "sp f32 f16 f16"),
    _spelling(32, "sp f32 bf16 bf16"),
    _spelling(64, "sp f32 e4m3|e5m2 e4m3|e5m2"),
    _spelling(64, "sp [satfinite] s32 s8|u8 s8|u8", _INTEGER_WIDTHS),
)
def multiply(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    (d_type, a_type, b_type), saturates = op.types, "satfinite" in op
    width = next(int(word[4:].partition("k")[0]) for word in op.modifiers if word.startswith("m64n"))
    a_in_registers = len(ins.operands) > 1 and ins.operands[1].startswith("{")
    sign_count, trans_count = 2 * (d_type != "s32"), (2 - a_in_registers) * (BITS[a_type] == 16)
    if (is_sparse := "sp" in op) and a_in_registers:
        raise BackendError("a sparse wgmma with A in registers is not simulated")
    targets, a_text, b_text, *rest = ins.expect(4 + 2 * is_sparse + sign_count + trans_count)
    metadata = sparsity.metadata_reader(ins, rest.pop(0), rest.pop(0), a_type) if is_sparse else None
    scale, *immediates = rest
    signs, transposes = list(map(integer, immediates[:sign_count])), list(map(integer, immediates[sign_count:]))
    if not set(signs) <= {1, -1} or not set(transposes) <= {0, 1}:
        raise BackendError("a wgmma's signs are 1 or -1, and its transposes 0 or 1")
    negates, (trans_a, trans_b) = signs.count(-1) == 1, [0, 0, *transposes][-2:]

    d = [ins.destination(text, "b32") for text in ins.vector(targets, _ROWS * width * BITS[d_type] // 32 // WIDTH)]
    ins.writes.clear()  # chained wgmmas may write an accumulator in flight
    a = [ins.source(text, "b32") for text in ins.vector(a_text, 4)] if a_in_registers else []
    shared_a = Operand(_ROWS, _DEPTH_BYTES, a_type, bool(trans_a))
    shared_b = Operand(width, _DEPTH_BYTES * (1 + is_sparse), b_type, bool(trans_b))
    fetch_a = _register_operand(a, a_type) if a else _shared_operand(ins, a_text, shared_a)
    fetch_b, accumulates = _shared_operand(ins, b_text, shared_b), ins.reader(scale, "pred")
    used, flops = d + a, 2 * _ROWS * width * 8 * shared_b.depth_bytes // BITS[b_type]
    ins.program.wgmma_slots.update(used)
    ins.reads.clear()

    def step(group: Warpgroup, lanes: Lanes) -> None:
        wgmmas, keeps = group.wgmmas, np.count_nonzero(accumulates(group.registers))
        if keeps % WIDTH:
            raise BackendError("the threads of a warpgroup disagree on whether to accumulate")
        left, right = fetch_a(group), fetch_b(group).T
        if metadata:
            sums = sparsity.multiply(left, metadata(group.registers).reshape(_ROWS, -1), right)
        else:
            sums = fragments.multiply(left, right)
        group.launch.tally.flops[line] += flops
        chain = _accumulator(group, d, d_type)
        if negates:
            sums = -sums
        chain.matrix = fragments.narrow_sums(sums + chain.matrix if keeps else sums, d_type, saturates)
        chain.group_number, chain.line = wgmmas.open_group, line
        wgmmas.accumulators[chain] = d
        wgmmas.busy.update(dict.fromkeys(used, (wgmmas.open_group, line)))

    return across_warpgroup(ins, step)


@instruction("wgmma fence sync aligned")
def fence(ins: Instruction) -> Step:
    program = ins.program

    def step(group: Warpgroup, lanes: Lanes) -> None:
        values = [group.registers[slot] for slot in program.wgmma_sources]
        group.wgmmas.fenced = dict(zip(map(id, values), values))
        group.wgmmas.untouched.clear()

    return across_warpgroup(ins, step)


@instruction("wgmma commit_group sync aligned")
def commit(ins: Instruction) -> Step:
    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.wgmmas.open_group += 1

    return across_warpgroup(ins, step)


@instruction("wgmma wait_group sync aligned")
def wait(ins: Instruction) -> Step:
    keep = integer(*ins.expect(1))

    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.wgmmas.finish(keep, group.registers)
        # Each warp learns only of its own share: the manual promises no more.
        group.vector_clocks.observe(lanes, group.clocks.wgmmas + group.vector_clocks.warps, group.wgmmas.finished_group)

    return across_warpgroup(ins, step)


def guard_wgmma_registers(program: Program, instructions: list[Instruction]) -> None:
    """Once all wgmmas are decoded, watch the other instructions that write or read their registers."""
    for ins in instructions if program.wgmma_slots else ():
        writes, reads = program.wgmma_slots.intersection(ins.writes), program.wgmma_slots.intersection(ins.reads)
        if writes or reads:
            program.steps[ins.pc] = _watched(writes, reads, program.steps[ins.pc])
    seen = set(program.wgmma_slots)
    program.wgmma_sources = list(seen)
    for slot in program.wgmma_sources:
        program.wgmma_sources += [source for source in set(program.copied_from[slot]) if source not in seen]
        seen.update(program.copied_from[slot])


def _watched(writes: set[int], reads: set[int], step: Step) -> Step:
    def checked(group: Warpgroup, lanes: Lanes) -> Any:
        for slot in writes:
            group.wgmmas.check_writable(slot)
        for slot in reads:
            group.wgmmas.untouched.pop(id(group.registers[slot]), None)
        return step(group, lanes)

    return checked
