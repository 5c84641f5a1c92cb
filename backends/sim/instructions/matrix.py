"""A warp's matrix instructions: ldmatrix, stmatrix, movmatrix and mma.sync, which may be sparse or block-scaled."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tkdsl.errors import BackendError

from ..execution.lanes import LANE, WARP, WARPS, Lanes
from ..execution.machine import Registers, Step, Warpgroup
from ..memory.base import Access
from ..memory.state_spaces import load, store
from ..ptx.opcodes import instruction
from ..ptx.operands import Instruction
from ..ptx.types import BITS, U8, U16, U32, UNITS, Array
from . import fragments, sparsity
from .convergence import across_full_warp

_ROW_BYTES = 16
_MOVE = "sync aligned m8n8 x1|x2|x4 [trans] [shared|shared::cta] b16"


def _matrix_count(ins: Instruction) -> int:
    return int(ins.opcode.choice(("x1", "x2", "x4"))[1])


@instruction(f"ldmatrix {_MOVE}")
def load_matrices(ins: Instruction) -> Step:
    (targets, location), count, line = ins.expect(2), _matrix_count(ins), ins.line
    slots = [ins.destination(text, "b32") for text in ins.vector(targets, count)]
    (space, address), gives_address = ins.address(location), 8 * count > LANE
    axes = (1, 0, 3, 2) if "trans" in ins.opcode else (1, 0, 2, 3)

    def step(group: Warpgroup, lanes: Lanes) -> None:
        access = Access(group, lanes.where(gives_address), line, by_whole_warps=True)
        rows = load(access, space, address(group.registers), _ROW_BYTES)
        matrices = rows.view(U16).reshape(WARPS, 4, 8, 8).transpose(axes)
        for slot, values in zip(slots, np.ascontiguousarray(matrices).reshape(4, -1).view(U32)):
            group.write(slot, values, lanes)

    return across_full_warp(ins, step)


@instruction(f"stmatrix {_MOVE}")
def store_matrices(ins: Instruction) -> Step:
    (location, origins), count, line = ins.expect(2), _matrix_count(ins), ins.line
    slots = [ins.source(text, "b32") for text in ins.vector(origins, count)]
    (space, address), gives_address = ins.address(location), 8 * count > LANE
    axes = (1, 0, 3, 2) if "trans" in ins.opcode else (1, 0, 2, 3)

    def step(group: Warpgroup, lanes: Lanes) -> None:
        rows = np.zeros((WARPS, 4, 8, 8), U16)
        rows[:, :count] = fragments.gather(group.registers, slots).view(U16).reshape(count, WARPS, 8, 8).transpose(axes)
        access = Access(group, lanes.where(gives_address), line)
        store(access, space, address(group.registers), rows.ravel().view(UNITS[_ROW_BYTES]))

    return across_full_warp(ins, step)


@instruction("movmatrix sync aligned m8n8 trans b16")
def transpose_matrix(ins: Instruction) -> Step:
    target, origin = ins.expect(2)
    d, read = ins.destination(target, "b32"), ins.reader(origin, "b32")

    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.write(d, read(group.registers).view(U16).reshape(WARPS, 8, 8).mT.ravel().view(U32), lanes)

    return across_full_warp(ins, step)


Multiplier = Callable[[Registers, Lanes, Array, Array], Array]  # from the A and B of each warp that runs, its sums


def _sparse_multiplier(ins: Instruction, register: str, selector: str) -> Multiplier:
    metadata = sparsity.metadata_reader(ins, register, selector, ins.opcode.types[1])
    return lambda registers, lanes, a, b: sparsity.multiply(a, metadata(registers)[lanes.warps], b)


def _scaled_multiplier(ins: Instruction, *operands: str) -> Multiplier:
    """Of each four threads, the first two have the scales of rows g and g + 8, and the first those of column g."""
    ins.require_target("sm_120a", "sm_120f", "sm_121a", "sm_121f")
    op = ins.opcode
    count = int(op.choice(("scale_vec::1X", "scale_vec::2X", "scale_vec::4X"))[-2])
    a_scales, b_scales = (ins.reader(ins.vector(text, 1)[0], "b32") for text in operands[::2])
    selectors = [ins.reader(text, "b16") for vector in operands[1::2] for text in ins.vector(vector, 2)]

    def multiply(registers: Registers, lanes: Lanes, a: Array, b: Array) -> Array:
        if any(np.count_nonzero(lanes.select(read(registers))) for read in selectors):
            raise BackendError("scale selectors other than zero are not simulated")
        left, right = (
            read(registers).view(U8).reshape(WARPS, 8, 4, 4)[lanes.warps, ..., :count] for read in (a_scales, b_scales)
        )
        of_rows = fragments.scale_factors(left[:, :, :2].transpose(0, 2, 1, 3).reshape(-1, 16, count), op.type)
        return fragments.multiply_scaled(a, of_rows, b, fragments.scale_factors(right[:, :, 0], op.type).mT)

    return multiply


_SPARSE = "mma sp|sp::ordered_metadata sync aligned"
_SCALED = "mma sync aligned row col block_scale"


@instruction(
    "mma sync aligned m16n8k8|m16n8k16 row col f16|f32 f16 f16 f16|f32",
    "mma sync aligned m16n8k8|m16n8k16 row col f32 bf16 bf16 f32",
    "mma sync aligned m16n8k4|m16n8k8 row col f32 tf32 tf32 f32",
    "mma sync aligned m16n8k16|m16n8k32 row col f16|f32 e4m3|e5m2 e4m3|e5m2 f16|f32",
    "mma sync aligned m16n8k32 row col kind::f8f6f4 f16|f32 e4m3|e5m2 e4m3|e5m2 f16|f32",
    "mma sync aligned m16n8k16|m16n8k32 row col [satfinite] s32 s8|u8 s8|u8 s32",
    f"{_SPARSE} m16n8k32 row col f32 f16 f16 f32",
    f"{_SPARSE} m16n8k32 row col f32 bf16 bf16 f32",
    f"{_SPARSE} m16n8k64 row col [kind::f8f6f4] f32 e4m3|e5m2 e4m3|e5m2 f32",
    f"{_SPARSE} m16n8k64 row col [satfinite] s32 s8|u8 s8|u8 s32",
    f"{_SCALED} m16n8k32 kind::mxf8f6f4 scale_vec::1X f32 e4m3|e5m2|e2m1 e4m3|e5m2|e2m1 f32 ue8m0",
    f"{_SCALED} m16n8k64 kind::mxf4nvf4 scale_vec::2X f32 e2m1 e2m1 f32 ue8m0",
    f"{_SCALED} m16n8k64 kind::mxf4nvf4 scale_vec::4X f32 e2m1 e2m1 f32 ue4m3",
)
def multiply(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    d_type, a_type, b_type, c_type = op.types[:4]
    depth = next(int(word[6:]) for word in op.modifiers if word.startswith("m16n8k"))
    bits, saturates, is_sparse = BITS[a_type], "satfinite" in op, "sp" in op or "sp::ordered_metadata" in op
    if "kind::mxf4nvf4" in op:
        a_type, b_type, bits = "e2m1x2", "e2m1x2", 4
    targets, *origins = ins.expect(6 if is_sparse else 8 if "block_scale" in op else 4)
    multiplier = (_sparse_multiplier if is_sparse else _scaled_multiplier)(ins, *origins[3:]) if origins[3:] else None
    b_registers = 8 * depth * bits // (32 * WARP)
    a_registers = b_registers if is_sparse else 2 * b_registers
    d = [ins.destination(text, "b32") for text in ins.vector(targets, BITS[d_type] // 8)]
    a, b, c = (
        [ins.source(text, "b32") for text in ins.vector(vector, count)]
        for vector, count in zip(origins, (a_registers, b_registers, BITS[c_type] // 8))
    )

    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.launch.tally.flops[line] += 2 * 16 * 8 * depth * len(lanes.warps)
        raw = fragments.gather(group.registers, a + b + c)
        left, right = fragments.a_matrix(raw[: len(a)], a_type), fragments.b_matrix(raw[len(a) : -len(c)], b_type)
        if multiplier:  # the registers of other warps may hold invalid metadata or scales
            sums = np.zeros((WARPS, 16, 8), left.dtype)
            sums[lanes.warps] = multiplier(group.registers, lanes, left[lanes.warps], right[lanes.warps])
        else:
            sums = fragments.multiply(left, right)
        sums += fragments.accumulator_matrix(raw[-len(c) :], c_type)
        results = fragments.accumulator_registers(fragments.narrow_sums(sums, d_type, saturates), d_type)
        for slot, values in zip(d, results):
            group.write(slot, values, lanes)

    return across_full_warp(ins, step)
