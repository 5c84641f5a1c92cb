"""ld and st, in every state space."""

from __future__ import annotations

import numpy as np

from tkdsl.errors import BackendError

from ..clocks import FINISHED
from ..lanes import Lanes
from ..machine import Step, Warpgroup
from ..memory import Access
from ..opcodes import Opcode, instruction
from ..operands import Instruction
from ..shadow import Kind
from ..spaces import load, store
from ..values import DTYPES, UNITS, deinterleave, interleave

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


def is_gpu_wide(op: Opcode) -> bool:
    return "cta" not in op and "cluster" not in op


def order_atomic(op: Opcode, group: Warpgroup, lanes: Lanes) -> None:
    """Apply an atomic access's release and acquire semantics, once it has been made."""
    cluster, clocks = group.block.cluster, group.clocks
    published, reaches_gpu = cluster.atomic_clock, is_gpu_wide(op) and op.space in ("global", "generic")
    if op.name != "ld":
        releases = "release" in op or "acq_rel" in op
        if releases:
            group.knowledge.release(lanes, published)
        np.maximum(published, group.fenced_for_atomics, out=published)
        if reaches_gpu:
            for_gpu = published if releases else group.fenced_for_gpu
            clocks.published[cluster.index] = np.maximum(clocks.published.get(cluster.index, 0), for_gpu)
    if op.name in ("ld", "atom"):
        if reaches_gpu:
            published[FINISHED, clocks.other_clusters] = clocks.now
        if "acquire" in op or "acq_rel" in op:
            group.knowledge.acquire(lanes, published)
        else:
            np.maximum(group.seen_by_atomics, published, out=group.seen_by_atomics)


def _is_atomic(op: Opcode) -> bool:
    """The manual has volatile act as relaxed. In shared memory it is more often a warp that relies on lockstep."""
    return bool(op.choice(("relaxed", "acquire", "release"))) or ("volatile" in op and "shared" not in op.space)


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
    is_atomic, is_noncoherent = _is_atomic(op), "nc" in op
    kind = Kind.LOAD if is_atomic else Kind.READ

    def step(group: Warpgroup, lanes: Lanes) -> None:
        access = Access(group, lanes, line, is_noncoherent=is_noncoherent)
        packed = load(access, space, address(group.registers), count * element.itemsize, kind)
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
    (space, address), is_atomic = ins.address(location), _is_atomic(op)

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        values = interleave([read(registers) for read in readers])
        store(Access(group, lanes, line), space, address(registers), values, is_atomic)
        if is_atomic:
            order_atomic(op, group, lanes)

    return step


@instruction(f"createpolicy fractional {_PRIORITIES} [{_PRIORITIES}] b64")
def create_cache_policy(ins: Instruction) -> Step:
    """Policies are opaque, and affect only timing."""
    d, policy = ins.destination(ins.expect(1, 1)[0], "b64"), ins.symbols.constant(0, 64)
    return lambda group, lanes: group.write(d, group.registers[policy], lanes)
