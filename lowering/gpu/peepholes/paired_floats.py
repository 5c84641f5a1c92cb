"""Marks as `paired` the float32 arithmetic that can use `.f32x2` instructions, each for two of a thread's elements.

That halves the instructions to issue, which is what limits the scalar work beside MMAs. The bits stay the same, but
for the order of a sum. ptxas fuses a paired multiplication with a paired addition, even when both say `.rn`, so an
addition that a product can reach stays unpaired.
"""

from __future__ import annotations

from tkdsl.ir.analysis.dependence import forward_slice, operands_of
from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.dtypes import float32
from tkdsl.ir.layouts import Digit
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.targets import Machine

PAIRED_OPS = ("add", "sub", "mul", "fma")
PAIRED_REDUCTIONS = ("sum", "max", "min")
FEWEST = 16  # elements in a thread; a few statistics would only have to be moved into neighbouring registers
_MOVES = ("arrange", "permute", "shuffle", "where", "mask", "rescale", "neg", "abs", "bitcast", "for", "if")


def has_pairs(tile: Value) -> bool:
    layout = layout_of(tile)
    is_float = isinstance(tile.type, Tensor) and tile.dtype is float32
    return is_float and layout.register_count >= FEWEST and layout.registers[0].size % 2 == 0


def pair_floats(consumer: Block, grid: Op, machine: Machine) -> None:
    if not (machine.paired_floats and any(op.name in ("tensor_mma", "warp_mma") for op in grid.walk())):
        return
    ops = [op for op in consumer.walk() if op.name in (*PAIRED_OPS, "exponent", "exp") and has_pairs(op.result)]
    made = (op.result for op in ops if op.name == "mul")
    products = forward_slice(made, consumer.ops, lambda op: op.name in _MOVES, operands_of)
    for op in ops:
        if op.name not in ("add", "sub") or products.isdisjoint(op.operands):
            op.attributes["paired"] = True
    for op in consumer.walk():
        if op.name == "reduce" and op["kind"] in PAIRED_REDUCTIONS and has_pairs(source := op.operands[0]):
            first: Digit = layout_of(source).registers[0]
            length = layout_of(source).register_count // layout_of(op.result).register_count
            if first.axis == op["axes"][0] and length >= FEWEST:
                op.attributes["paired"] = True
