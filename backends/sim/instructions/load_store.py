"""ld and st, in every state space."""

from __future__ import annotations

import numpy as np

from tkdsl.errors import BackendError

from ..lanes import WIDTH, Lanes
from ..machine import Step, Warpgroup
from ..memory import Access
from ..opcodes import Opcode, instruction
from ..operands import Instruction
from ..spaces import load, route, store
from ..values import DTYPES, UNITS, Array, deinterleave, interleave

SCOPES = "cta|cluster|gpu|sys"
SHARED = "shared|shared::cta|shared::cluster"
PREFETCH_SIZE = "[L2::64B|L2::128B|L2::256B]"
_DATA = "[v2|v4|v8] b8|b16|b32|b64|u8|u16|u32|u64|s8|s16|s32|s64|f32|f64"
_EVICTION = "[L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate] [L2::cache_hint]"
_PRIORITIES = "L2::evict_last|L2::evict_normal|L2::evict_first|L2::evict_unchanged"


def vector_length(op: Opcode) -> int:
    count = int(op.choice(("v2", "v4", "v8"), "v1")[1:])
    if count * DTYPES[op.type].itemsize > (limit := 32 if op.name in ("ld", "st") and op.space == "global" else 16):
        raise BackendError(f"{op.spelling} moves more than {limit} bytes")
    return count


def order_atomic(op: Opcode, group: Warpgroup, lanes: Lanes) -> None:
    """Apply an atomic access's release and acquire semantics, once it has been made."""
    published = group.block.cluster.atomic_clock
    if "release" in op or "acq_rel" in op:
        group.clocks.release(group.warps(lanes), published)
    elif op.name != "ld":
        np.maximum(published, group.fenced_for_atomics, out=published)
    if "acquire" in op or "acq_rel" in op:
        group.clocks.acquire(group.warps(lanes), published)
    elif op.name in ("ld", "atom"):
        np.maximum(group.seen_by_atomics, published, out=group.seen_by_atomics)


def _load_atomically(access: Access, space: str, addresses: Array, size: int) -> Array:
    values = np.zeros(WIDTH, UNITS[size])
    for memory, part, offsets in route(access, space, addresses):
        values[part.lanes.index] = memory.units(size)[memory.locate_atomic(part, offsets, size, False)]
    return values


def _store_atomically(access: Access, space: str, addresses: Array, values: Array) -> None:
    size = values.itemsize
    for memory, part, offsets in route(access, space, addresses):
        memory.units(size)[memory.locate_atomic(part, offsets, size, True)] = part.lanes.pick(values)


@instruction(
    f"ld [weak|volatile] [global|const|param|param::entry|param::func|local|{SHARED}] [ca|cg|cs|lu|cv] "
    f"{_EVICTION} {PREFETCH_SIZE} {_DATA}",
    f"ld global nc [ca|cg|cs] {_EVICTION} {PREFETCH_SIZE} {_DATA}",
    f"ld relaxed|acquire {SCOPES} [global|{SHARED}] {_EVICTION} {PREFETCH_SIZE} {_DATA}",
    f"ldu [global] {_DATA}",
)
def load_registers(ins: Instruction) -> Step:
    op, line, count = ins.opcode, ins.line, vector_length(ins.opcode)
    targets, location, *_ = ins.expect(2 + ("L2::cache_hint" in op))
    slots = [ins.destination(text, op.type, wider=True) for text in ins.vector(targets, count)]
    wideners = [ins.widener(slot, op.type) for slot in slots]
    (space, address), element = ins.address(location), UNITS[DTYPES[op.type].itemsize]
    is_atomic = "relaxed" in op or "acquire" in op
    fetch = _load_atomically if is_atomic else load

    def step(group: Warpgroup, lanes: Lanes) -> None:
        packed = fetch(Access(group, lanes, line), space, address(group.registers), count * element.itemsize)
        for slot, widen, values in zip(slots, wideners, deinterleave(packed, element) if count > 1 else [packed]):
            group.write(slot, widen(values) if widen else values, lanes)
        if is_atomic:
            order_atomic(op, group, lanes)

    return step


@instruction(
    f"st [weak|volatile] [global|param|param::func|local|{SHARED}] [wb|cg|cs|wt] {_EVICTION} {_DATA}",
    f"st relaxed|release {SCOPES} [global|{SHARED}] {_EVICTION} {_DATA}",
)
def store_registers(ins: Instruction) -> Step:
    op, line = ins.opcode, ins.line
    location, origins, *_ = ins.expect(2 + ("L2::cache_hint" in op))
    readers = [ins.reader(text, op.type, wider=True) for text in ins.vector(origins, vector_length(op))]
    (space, address), is_atomic = ins.address(location), "relaxed" in op or "release" in op
    put = _store_atomically if is_atomic else store

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        put(Access(group, lanes, line), space, address(registers), interleave([read(registers) for read in readers]))
        if is_atomic:
            order_atomic(op, group, lanes)

    return step


@instruction(f"createpolicy fractional {_PRIORITIES} [{_PRIORITIES}] b64")
def create_cache_policy(ins: Instruction) -> Step:
    """Policies are opaque, and affect only timing."""
    d, policy = ins.destination(ins.expect(1, 1)[0], "b64"), ins.symbols.constant(0, 64)
    return lambda group, lanes: group.write(d, group.registers[policy], lanes)
