"""Fences, and what an atomic access releases and acquires."""

from __future__ import annotations

import numpy as np

from ..clocks import FINISHED, merge
from ..lanes import Lanes
from ..machine import Step, Warpgroup
from ..opcodes import Opcode, instruction
from ..operands import Instruction

SCOPES = "cta|cluster|gpu|sys"


def order_atomic(op: Opcode, group: Warpgroup, lanes: Lanes) -> None:
    """Apply an atomic access's release and acquire semantics, once it has been made."""
    cluster, clocks = group.block.cluster, group.clocks
    published, reaches_gpu = cluster.atomic_clock, _is_gpu_wide(op) and op.space in ("global", "generic")
    if op.name != "ld":
        releases = "release" in op or "acq_rel" in op
        if releases:
            group.knowledge.release(lanes, published)
        merge(group.released_to_cluster, into=published)
        if reaches_gpu:
            for_gpu = published if releases else group.released_to_gpu
            clocks.published[cluster.index] = np.maximum(clocks.published.get(cluster.index, 0), for_gpu)
    if op.name in ("ld", "atom"):
        if reaches_gpu:
            published[FINISHED, clocks.other_clusters] = clocks.now
        if "acquire" in op or "acq_rel" in op:
            group.knowledge.acquire(lanes, published)
        else:
            merge(published, into=group.unacquired)


@instruction(f"fence [sc|acq_rel|acquire|release] {SCOPES}", "membar cta|gl|sys", "fence mbarrier_init release cluster")
def fence_memory(ins: Instruction) -> Step:
    """A fence gives the relaxed operations after it release semantics, and those before it acquire semantics."""
    reaches_gpu = _is_gpu_wide(ins.opcode)

    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.knowledge.acquire(lanes, group.unacquired)
        group.knowledge.release(lanes, group.released_to_cluster)
        if reaches_gpu:
            group.knowledge.release(lanes, group.released_to_gpu)

    return step


@instruction("fence proxy async [shared::cta|shared::cluster]")
def fence_async_proxy(ins: Instruction) -> Step:
    return lambda group, lanes: group.knowledge.fence_proxy(lanes)


@instruction(
    "fence proxy async global",
    "fence|membar proxy alias",
    f"fence proxy tensormap::generic release|acquire {SCOPES}",
)
def fence_unchecked(ins: Instruction) -> Step:
    """What these order is always in order here."""
    return lambda group, lanes: None


def _is_gpu_wide(op: Opcode) -> bool:
    return "cta" not in op and "cluster" not in op
