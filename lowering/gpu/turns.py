"""Two options for loops of products, both of which only add to a finished program."""

from __future__ import annotations

from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import float32
from tkdsl.lowering.gpu.views import View


def take_turns(block: Block, in_loop: bool = False) -> None:
    """Ping-pong: the warpgroups start each trip's products in turn, so that one multiplies while another does not."""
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


def rescalings(block: Block) -> list[Op]:
    """Where a loop multiplies the rows of its accumulator by an exponential, which is 1 while its anchor stands."""
    found = []
    for loop in (op for op in block.walk() if op.name == "for"):
        for op in (op for op in loop.body.ops if op.name == "mul" and op.result.dtype is float32):
            total, factor = op.operands[0], View.of(op.operands[1])
            if total in loop.carried and factor.broadcasts and _is_exponential(factor.source, loop):
                found += [op] * any(op.result in user.operands[2:] for user in loop.body.ops)
    return found


def _is_exponential(value: Value, loop: Op) -> bool:
    sources = dict(zip(loop.carried, loop.body.yielded))
    return bool(View.of(sources.get(value, value)).source.made_by("exp", "exp2"))


def rescale_lazily(block: Block) -> None:
    for op in rescalings(block):
        op.name = "rescale"
