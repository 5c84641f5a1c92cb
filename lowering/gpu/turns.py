"""Ping-pong: the warpgroups start each trip's products in turn, so that one multiplies while another does not."""

from __future__ import annotations

from tkdsl.ir.core import Block, Op


def take_turns(block: Block, in_loop: bool = False) -> None:
    for op in block.ops:
        for region in op.regions:
            take_turns(region, op.name == "for")
    names = [op.name for op in block.ops]
    if in_loop and "mma" in names:
        first = last = names.index("mma")
        for i, op in enumerate(block.ops[first:], first):
            if op.name in ("mma_wait", "barrier") or op.regions:  # whoever waits for others must not hold the turn
                break
            last = i if op.name == "mma" else last
        block.ops.insert(last + 1, Op("pass_turn", [], {}, []))
        block.ops.insert(first, Op("take_turn", [], {}, []))
