"""Prints the adds by TMA. The adding warp takes each tile from the ring buffer in which the consumers stage it."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.memory.ring_buffers import boxes
from tkdsl.ir.core import Op
from tkdsl.ir.ops.scheduled import channels_of


def tma_add(out: Emitter, op: Op) -> None:
    """The fences order the adds with the counters, which ordinary accesses read and write."""
    ring, add = out.rings[op["ring"]], out.use(prelude.tma_store(op.operands[0].rank, adds=True))
    with out.braces():
        out.line(f"{ring}.receive();")
        out.line(f"const int tile = {ring}.tile({ring}.newest.slot);")
        out.line("fence_async_global();")
        for source, name, coordinates in boxes(out, op, channels_of(out.grid)[op["ring"]]):
            out.call(add, [source, name, *coordinates])
        out.line("tma_store_wait_source();")
        out.line(f"{ring}.release({ring}.newest.slot);")
        out.line("tma_store_wait_all();")
        out.line("fence_async_global();")
