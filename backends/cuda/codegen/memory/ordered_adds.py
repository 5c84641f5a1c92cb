"""Prints the adds by TMA: the consumers write a tile to a ring buffer, and the adding warp takes it from there."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.memory.loads_stores import move_shared
from tkdsl.backends.cuda.codegen.memory.ring_buffers import boxes
from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops.scheduled import channels_of, layout_of


def stage(out: Emitter, op: Op) -> None:
    (tile,), ring = op.operands, out.rings[op["ring"]]
    variable, slot = out.array(tile, "addend"), Value(channels_of(out.grid)[op["ring"]].tiles[0])
    out.variables[slot] = out.names.fresh("addend_slot")
    out.line(f"{ring}.acquire();")
    out.line(f"const int {out.variables[slot]} = {ring}.tile({ring}.newest.slot);")
    move_shared(out, slot, layout_of(tile), variable, stores=True)
    out.line("fence_async_proxy();")
    out.line("__syncwarp();")
    out.line(f"if (tid % 32 == 0) mbarrier_arrive({ring}.full_barrier());")


def tma_add(out: Emitter, op: Op) -> None:
    """The fences order the adds with the counters, which ordinary accesses read and write."""
    ring, add = out.rings[op["ring"]], out.use(prelude.tma_store(op.operands[0].rank, adds=True))
    with out.braces():
        out.line(f"{ring}.receive();")
        out.line(f"const int tile = {ring}.tile({ring}.newest.slot);")
        out.line("fence_async_global();")
        for source, name, coordinates in boxes(out, op, channels_of(out.grid)[op["ring"]].tiles[0]):
            out.call(add, [source, name, *coordinates])
        out.line("tma_store_wait_source();")
        out.line(f"{ring}.release({ring}.newest.slot);")
        out.line("tma_store_wait_all();")
        out.line("fence_async_global();")
