"""Rough times and sizes of loops, for the choices that their gradients make."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tkdsl.ir.analysis.loop_lengths import loaded_ranges, typical_length
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, LoopAxis, Op, Tensor, Value
from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import Size, Symbol, bounds, divide_up, symbols
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.cost_model.array_costs import elementwise_rate, matmul_rate, memory_rent
from tkdsl.lowering.fusion.sizing import Sizing

MATMUL_LATENCY = 4  # in overheads of a loop's iteration, to stage a matmul's operands and wait for its result
STEP_LATENCY = 4  # in the same, for the loads and the reductions of one iteration
BACKWARD_WORK = 4  # times the forward's: a sweep for the states, the replay, and two products for each one


class LoopCosts(Sizing):
    """Times are in seconds, with the whole machine at work. Every tile size has to be pinned."""

    def __init__(self, function: Function, assumptions: Assumptions, chip: Chip) -> None:
        super().__init__(function, assumptions, chip)
        self.rates, self._given = chip.rates, {*function.sizes, *function.parameters}
        self._rows = {x for array in function.parameters for size in array.shape[-1:] for x in symbols(size)}

    def knows(self, size: Size) -> bool:
        """Whether the host can evaluate `size` before any launch."""
        return self._given.issuperset(symbols(size))

    def count(self, size: Size, given: Mapping[Symbol, int] | None = None) -> int:
        """A typical value of `size`, with full tiles. A short row counts as what a tile pads it to."""
        tiles = {x: bounds(x.size)[1] for x in symbols(size) if x.low == 1 and x not in self._given}
        full = {x: int(longest) for x, longest in tiles.items() if longest <= self.chip.longest_row}
        for row in (x for x in symbols(size) if x in self._rows and self.likely_short(x.size)):
            if not self.assumptions.is_tiny() and (longest := self.assumptions.size_class(row.size, 4)):
                full[row] = longest
        return max(self.assumptions.typical(size, {**full, **(given or {})}), 1)

    def nbytes(self, value: Value) -> int:
        return self.count(math.prod(value.shape)) * value.dtype.itemsize

    def trips(self, axis: LoopAxis, given: Mapping[Symbol, int] | None = None) -> int:
        return max(divide_up(typical_length(axis, self.assumptions, given or {}), axis.range.step or 1), 1)

    def seconds(self, op: Op, given: Mapping[Symbol, int] | None = None) -> float:
        """The time of the arithmetic in one execution of `op`."""
        if op.regions:
            given = loaded_ranges(op, self.assumptions) if given is None else given
            each = sum(self.seconds(inner, given) for region in op.regions for inner in region.ops)
            return each * math.prod(self.trips(axis, given) for axis in op.axes)
        if op.name == "dot":
            a, b = op.multiplicands
            rate = matmul_rate(a.dtype, op.attributes.get("precision"), self.rates)
            latency = MATMUL_LATENCY * self.rates.iteration_seconds / self.chip.workers
            return self.count(math.prod(a.shape) * b.shape[-1], given) / rate + latency
        if OPS[op.name].elementwise or op.name in ("reduce", "scan", "store"):
            shape = max((x.shape for x in op.operands if isinstance(x.type, Tensor)), key=len)
            return self.count(math.prod(shape), given) / elementwise_rate(op.name, self.rates)
        return 0

    def idleness(self, blocks: int) -> float:
        """How much longer work takes for having only so many blocks. A worker needs several to hide their waits."""
        return 1 + (self.chip.workers - 1) / blocks

    def waiting(self, loop: Op) -> float:
        """The least time that one worker needs to run a loop, since each iteration waits for the one before."""
        inner = sum(self.waiting(op) for region in loop.regions for op in region.ops if op.regions)
        trips = self.trips(loop.axes[0]) if loop.name == "for" else 1
        return trips * (inner or STEP_LATENCY * self.rates.iteration_seconds * (loop.name == "for"))

    def is_free(self, nbytes: float) -> bool:
        return not memory_rent(nbytes, self)

    def keeping(self, nbytes: float, work: float) -> float:
        """What it costs to write a temporary and read it again, in a program that computes for `work` seconds."""
        rate = self.rates.cache if nbytes <= self.chip.cache_bytes else self.rates.memory
        return 2 * nbytes / rate + memory_rent(nbytes, self, lambda: work)
