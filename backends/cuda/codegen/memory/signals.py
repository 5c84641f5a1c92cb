"""Prints the handover of ring-buffer slots that threads or MMAs fill or read: each role's waits and arrivals.

An issuer signals by `tcgen05.commit`, when its MMAs finish. Tensor memory needs a fence on each side of a handover.
In a pair, the mbarriers that the issuer waits on are the even block's, and its commits reach both blocks.
"""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import tcgen05
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.memory.loads_stores import move_shared
from tkdsl.ir.core import Op, Value
from tkdsl.ir.layouts import WARP
from tkdsl.ir.ops.scheduled import (
    ISSUER,
    RESCALERS,
    TENSOR_MEMORY,
    Channel,
    channels_of,
    layout_of,
    programs_of,
)
from tkdsl.ir.sizes import divide_up
from tkdsl.lowering.gpu.memory.shared_allocation import BARRIER_BYTES


def is_paired(out: Emitter, channel: Channel) -> bool:
    return "pairs" in out.grid.attributes and ISSUER in (channel.source, channel.destination)


def arrivals(out: Emitter, channel: Channel) -> tuple[int, int]:
    """Those that fill a slot, and those from one block that free it."""
    roles = {role.name: role for role, _ in programs_of(out.grid)}

    def warps(name: str) -> int:
        threads = roles[name].active // (channel.turns if roles[name].computes else 1)
        return 1 if name == ISSUER else divide_up(threads, WARP) * (2 if is_paired(out, channel) else 1)

    sends = len(channel.tiles) + (roles[channel.source].active - 1) * len(channel.gathered)
    is_loaded = any(op.name == "send" and op["channel"] == channel.name for op in out.grid.walk())
    return sends if is_loaded else warps(channel.source), sum(map(warps, channel.readers))


def init_barriers(out: Emitter) -> None:
    for channel in out.grid["channels"]:
        for turn in range(channel.turns):
            arguments = *arrivals(out, channel), *([2 * BARRIER_BYTES * turn] if turn else [])
            out.line(f"{out.rings[channel.name]}.init({', '.join(map(str, arguments))});")


def _commit(out: Emitter, barrier: str, peers: int) -> None:
    blocks = tcgen05.blocks_in_group(out)
    out.line(f"tcgen05_commit<{blocks}, {max(peers, blocks)}>({barrier});")


def arrive_once_a_warp(out: Emitter, channel: Channel, barrier: str) -> None:
    arrive = "mbarrier_arrive_at_even_block" if is_paired(out, channel) else "mbarrier_arrive"
    if channel.space == TENSOR_MEMORY and is_paired(out, channel):  # A release to the cluster would be a `MEMBAR`.
        arrive, barrier = "mbarrier_arrive_remote", f"map_to_peer({barrier}, 0)"
    if channel.space == TENSOR_MEMORY:
        out.line("tcgen05_fence_before();")
    elif channel.destination != RESCALERS:  # Those read it as ordinary memory.
        out.line("fence_async_proxy();")
    out.line("__syncwarp();")
    out.line(f"if (tid % 32 == 0) {arrive}({barrier});")


def after_wait(out: Emitter, channel: Channel) -> None:
    if channel.space == TENSOR_MEMORY:
        out.line("tcgen05_fence_after();")


def acquire(out: Emitter, op: Op) -> None:
    name = op.attributes.get("channel") or op["ring"]
    channel, ring = channels_of(out.grid)[name], out.rings[name]
    if channel.shares_slot:  # It is free once the warpgroup before has read it.
        ring = out.turn_rings[name][(op["turn"] - 1) % channel.turns]
    out.line(f"{ring}.acquire();")
    after_wait(out, channel)


def publish(out: Emitter, op: Op) -> None:
    _commit(out, f"{out.rings[op['channel']]}.full_barrier()", 1)


def held_slot(out: Emitter, op: Op) -> str:
    return f"{out.rings[op['channel']]}.{'previous' if op.attributes.get('previous') else 'newest.slot'}"


def release(out: Emitter, op: Op) -> None:
    ring, channel = out.rings[op["channel"]], channels_of(out.grid)[op["channel"]]
    empty = f"{held_slot(out, op)} + {ring}.Empty"
    if channel.source == ISSUER:
        arrive_once_a_warp(out, channel, empty)
    elif not (out.role and out.role.name == ISSUER):
        out.line(f"{'__syncwarp(); ' if op['by_threads'] else ''}{ring}.release({held_slot(out, op)});")
    elif op["by_threads"]:
        out.line(f"mbarrier_arrive({empty});")
    else:
        _commit(out, empty, channel.peers)


def stage(out: Emitter, op: Op) -> None:
    (tile,), ring, channel = op.operands, out.rings[op["ring"]], channels_of(out.grid)[op["ring"]]
    if channel.space == TENSOR_MEMORY:
        acquire(out, op)
        tcgen05.write_slot(out, op)
    else:
        variable, slot = out.array(tile, "staged"), Value(channel.tiles[0])
        out.variables[slot] = out.names.fresh("staged_slot")
        acquire(out, op)
        out.line(f"const int {out.variables[slot]} = {ring}.tile({ring}.newest.slot);")
        move_shared(out, slot, layout_of(tile), variable, stores=True)
    arrive_once_a_warp(out, channel, f"{ring}.full_barrier()")


def drain(out: Emitter) -> None:
    """No block may exit while a peer's commit is still on its way to it, so each role waits for its slots to return."""
    for channel in out.grid["channels"]:
        is_own = out.role is not None and (channel.source, channel.destination) == (out.role.name, ISSUER)
        if is_own and (channel.peers > 1 or is_paired(out, channel)):
            out.line(f"ROLLED for (int i = 0; i < {channel.depth}; ++i) {out.rings[channel.name]}.acquire();")
