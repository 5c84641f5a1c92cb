"""Makes the atomic sums of a backward pass independent of their order, by pre-rounding (Demmel and Nguyen).

A first pass finds the largest addend of each element. A second rounds every addend to a multiple of 2^-28 of that, and
adds it in float64. Up to 2^23 such addends have an exact sum, which is the same in any order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from tkdsl.ir.analysis.loop_lengths import is_tape
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import DType, float64
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.gather_scatter import gather, indices_of, scatter
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.autodiff.data_movement import ArrayBuilder
from tkdsl.lowering.autodiff.loops.tapes import Tapes

# Adding and subtracting such a multiple of the largest addend rounds. float64 also sums what the first leaves over.
SPLITTERS = 2.0**24, 2.0**-4


def make_sums_exact(block: Block, tapes: Tapes, own: Collection[Value]) -> None:
    """`own` is the memory of the program itself, whose atomic sums stay as it wrote them."""
    ops, block.ops = block.ops, []
    for op in ops:
        if op.name != "grid":
            for region in op.regions:
                make_sums_exact(region, tapes, own)
        summed = [] if op.regions and op.name != "grid" else [x for x in _only_added_to(op) if x not in own]
        if summed:
            _TwoPasses(block, tapes).emit(op, summed)
        else:
            block.ops.append(op)


def _only_added_to(scope: Op) -> list[Value]:
    adds = [op for op in scope.walk() if op.name == "scatter" and op["combine"] == "add"]
    others = {value for op in scope.walk() if op not in adds for value in op.operands}
    return [x for x in dict.fromkeys(op.operands[0] for op in adds) if x not in others and x.dtype.is_float]


class _TwoPasses(Rewriter, ArrayBuilder):
    def __init__(self, block: Block, tapes: Tapes) -> None:
        super().__init__(block)
        self.tapes = tapes
        self.largest: Mapping[Value, Value] = {}
        self.sums: Mapping[Value, Sequence[Value]] = {}  # empty during the first pass

    def emit(self, op: Op, summed: Sequence[Value]) -> None:
        self.location = op.location
        self.largest = {x: self._like(x, self.zeros(x.shape, x.dtype)) for x in summed}
        others = {x for x in written_memory(op) if not is_tape(x) and x not in summed}
        for memory in (value for value in op.free_values() if value in others):  # The first pass must leave no trace.
            self.bind(memory, self._like(memory, self.contents(memory)))
        self.visit(op)
        self.values.clear()
        self.sums = {x: [self._like(x, self.zeros(x.shape, float64)) for _ in _splitters(x.dtype)] for x in summed}
        self.visit(op)
        for memory, sums in self.sums.items():
            total = self.formula(self.contents(memory))
            for part in sums:
                total += self.formula(self.cast(self.load(part, [0] * part.rank, memory.shape), memory.dtype))
            self.store(memory, total.value, [0] * memory.rank, memory.shape)

    def _like(self, memory: Value, contents: Value) -> Value:
        made = self.tapes.array(memory.name, contents.dtype, memory.shape, self.location)
        self.store(made, contents, [0] * made.rank, contents.shape)
        return made

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "scatter" or (memory := op.operands[0]) not in self.largest:
            return self.copy(op)
        value, indices = self[op.operands[1]], [self[index] for index in indices_of(op)]
        if not self.sums:
            size = self.formula(value).apply("stop_gradient").apply("abs")
            scatter(
                self, self.largest[memory], (size < math.inf).select(size, 0).value, indices, "maximum", padded=True
            )
            return []
        largest = gather(self, self.largest[memory], indices, value.shape, padded=True)
        top, left = (self.formula(self.cast(x, float64)) for x in (largest, value))
        for total, factor in zip(self.sums[memory], SPLITTERS):
            rounded = (left + top * factor) - top * factor
            is_finite = rounded.apply("abs") < math.inf
            scatter(self, total, is_finite.select(rounded, left).value, indices, "add", padded=True)
            left = is_finite.select(left - rounded, 0)
        return []


def _splitters(dtype: DType) -> Sequence[float]:
    return SPLITTERS if dtype is float64 else SPLITTERS[:1]
