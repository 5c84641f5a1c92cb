"""Counts the arithmetic and the bytes that a program needs. Where it is in doubt it counts less.

Arguments are read once and results written once, and nothing else touches memory. Work that depends on data is counted
for typical data: a mask keeps everything, a gather repeats no index, and a branch is taken half the time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Value
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.ops import INDEXED, OPS, Effect, axis_map, written_memory
from tkdsl.ir.ops.convolution import multiply_adds
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import symbols
from tkdsl.lowering.algebra.reassociation import reorder_contractions
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.floor.sampling import Sampler
from tkdsl.lowering.floor.usage import Usage, Used
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.lowering.passes.gradient_stops import drop_stops
from tkdsl.lowering.passes.matmuls.tf32x3 import split_tf32x3
from tkdsl.lowering.passes.simplify import simplify

SWEEPS = ("reduce", "scan", "topk")
_FREE = ("neg", "abs")  # An instruction applies these to its operands.
_DIVISIONS = ("div", "floordiv", "mod")  # A shared divisor makes these multiplications.


class Rates(NamedTuple):
    """What a whole card does in a second, at best. Its units work at the same time."""

    tensor: float  # FLOP, on 16-bit operands
    alu: float  # FLOP, of which a fused multiply-add is two
    special: float
    dram: float  # bytes


@dataclass(frozen=True)
class Floor:
    times: dict[str, float]  # the seconds for which each unit of `Rates` must work
    flops: float  # in matmuls
    bytes: float

    @property
    def seconds(self) -> float:
        return max(self.times.values())

    @property
    def bound(self) -> str:
        return max(self.times, key=self.times.__getitem__)


@room_for_passes()
def floor_of(parsed: Function, assumptions: Assumptions, rates: Rates, chip: Chip) -> Floor:
    """The least of the floors of the program as it is written, and as its contractions may be reordered.

    It is for the call's real sizes, and adds no guard.
    """
    exact = Assumptions(assumptions.known, for_call=False, scalars=assumptions.scalars)
    parsed = split_tf32x3(drop_stops(parsed))
    forms = [simplify(parsed)]
    for sizes in (exact, Assumptions(assumptions.known, assumptions.for_call)):  # A plan sees only size classes.
        if len((reordered := reorder_contractions(simplify(parsed), sizes, chip)).notes) > len(parsed.notes):
            forms.append(reordered)
    return min((_floor_of(form, exact, rates) for form in forms), key=lambda floor: floor.seconds)


def _floor_of(function: Function, assumptions: Assumptions, rates: Rates) -> Floor:
    with np.errstate(all="ignore"):
        counter = _Counter(function, Sampler(function, assumptions))
    work = counter.work | {"dram": counter.traffic()}
    times = {unit: work.get(unit, 0) / rate for unit, rate in rates._asdict().items()}
    return Floor(times, counter.flops, work["dram"])


class _Access(NamedTuple):
    bytes: float
    box: list[tuple[float, float]] | None  # the start and stop along each axis; None for a gather or scatter

    def overlaps(self, other: _Access) -> bool:
        if self.box is None or other.box is None:
            return (self.box is None) != (other.box is None)
        return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(self.box, other.box))


class _Counter:
    def __init__(self, function: Function, sampler: Sampler) -> None:
        self.function, self.sampler = function, sampler
        self.usage, self.written = Usage(function.body, sampler).work, written_memory(function.body)
        self.varying: dict[Value, set[int]] = {}  # the axes along which a value is not broadcast, if not all
        self.loops: dict[Value, frozenset[Value]] = defaultdict(frozenset)  # the positions that a value changes with
        self.accesses: dict[tuple[Value, Effect], list[_Access]] = defaultdict(list)
        self.work: dict[str, float] = defaultdict(float)
        self.flops = 0.0
        self._visit(function.body, (), 1.0)

    def _visit(self, block: Block, loops: tuple[LoopAxis, ...], taken: Any) -> None:
        enclosing = frozenset(axis.position for axis in loops)
        for op in block.ops:
            is_opaque = op.regions or (op.operands and op.operands[0] in self.written)
            self.loops.update(dict.fromkeys(op.results, enclosing if is_opaque else self._loops_of(op.inputs())))
            if OPS[op.name].axes and len(op.results) == 1:
                pairs = zip(op.operands, axis_map(op))
                moved = (axes[axis] for x, axes in pairs for axis in self._varying(x))
                self.varying[op.result] = {axis for axis in moved if axis is not None}
            if op.name == "if":
                test = self.sampler.at(op.operands[0], ())
                for outcome, region in zip((1, 0), op.regions):
                    self._visit(region, loops, taken * np.where(np.isnan(test), 0.5, test == outcome))
            elif op.regions:
                for axis in op.axes:
                    own = self._loops_of(op.symbols()) | {axis.position}
                    self.loops.update(dict.fromkeys(filter(None, (axis.position, axis.tile_size)), own))
                self.loops.update(dict.fromkeys(op.carried, enclosing | {axis.position for axis in op.axes}))
                self._visit(op.body, (*loops, *op.axes), taken)
            elif op in self.usage:
                self._count(op, self.usage[op], loops, taken)

    def _loops_of(self, values: Iterable[Value]) -> frozenset[Value]:
        return frozenset().union(*(self.loops[value] for value in values))

    def _varying(self, value: Value) -> set[int]:
        return self.varying.get(value, set(range(value.rank)))

    def _count(self, op: Op, used: Used, loops: Sequence[LoopAxis], taken: Any) -> None:
        def elements(axes: Iterable[int], changing: frozenset[Value]) -> float:
            """An open tile may grow to its whole loop, which then runs what does not grow with it only once."""
            lengths = [used.shape[axis] for axis in axes]
            growing = {symbol for length in lengths for symbol in symbols(length)}
            total = taken * self.sampler.volume(lengths) * used.holds(self.sampler.points(used.shape))
            for axis in loops:
                repeats = axis.position in changing if axis.range.step else axis.tile_size in growing
                total = total * np.minimum(self.sampler.trips[axis.position], math.inf if repeats else 1)
            return float(np.mean(total))

        every_axis, effect = range(len(used.shape)), OPS[op.name].effect
        if effect in (Effect.READ, Effect.WRITE):
            indices = indices_of(op) if op.name in INDEXED else []
            axes = {axis for index in indices for axis in self._varying(index)} if indices else every_axis
            count = elements(axes, self._loops_of([*indices, *op.symbols()]))
            if view := op.operands[0].made_by("dense_view"):
                for memory, each in zip(view.operands, (view["encoding"].bits / 8, 1 / view["encoding"].block)):
                    self.accesses[memory, effect].append(_Access(count * each, None))
            nbytes = count * op.attributes.get("bits", op.operands[0].dtype.bits) / 8
            self.accesses[op.operands[0], effect].append(_Access(nbytes, None if indices else self._box(op)))
        elif cost := cost_of(op):
            source = op.operands[0] if op.name in SWEEPS else op.result
            summed = [op.result.rank] if op.name == "dot" else []
            count = elements([*self._varying(source), *summed], self.loops[op.results[0]])
            if op.name == "topk":
                count *= self._comparisons(op)
            elif op.name == "conv":
                terms, results = (np.mean(self.sampler.measure(n)) for n in (multiply_adds(op), math.prod(used.shape)))
                count *= float(terms / max(results, 1))
            self.work[cost.unit] += count * cost.each
            self.flops += 2 * count * (op.name in ("dot", "conv"))

    def _comparisons(self, topk: Op) -> float:
        """For each element: one, or the bits that it takes to name k of n elements in order, if that is more."""
        k, n = (
            max(float(np.mean(self.sampler.measure(x.shape[topk["axis"]]))), 1)
            for x in (topk.results[0], *topk.operands)
        )
        return max((math.lgamma(n + 1) - math.lgamma(max(n - k, 0) + 1)) / math.log(2) / n, 1)

    def _box(self, access: Op) -> list[tuple[float, float]]:
        box = []
        for origin, extent in zip(access["origin"], access["extent"]):
            start, length = self.sampler.measure(origin), self.sampler.measure(1 if extent is None else extent)
            box.append((float(np.min(start)), float(np.max(start + length))))
        return box

    def traffic(self) -> float:
        """Of accesses that may overlap, only the largest counts."""
        arguments, results = set(self.function.parameters), set(self.function.body.yielded)
        filled = {x for x in results if (alloc := x.made_by("alloc")) and alloc["fill"] is not None}
        total = sum(map(self._bytes, filled))
        for (memory, effect), accesses in self.accesses.items():
            if memory in arguments or (effect is Effect.WRITE and memory in results - filled):
                apart: list[_Access] = []
                for access in sorted(accesses, key=lambda access: -access.bytes):
                    if not any(map(access.overlaps, apart)):
                        apart.append(access)
                total += min(sum(access.bytes for access in apart), self._bytes(memory))
        return total

    def _bytes(self, memory: Value) -> float:
        return float(self.sampler.volume(memory.shape) * memory.dtype.itemsize)


class Cost(NamedTuple):
    unit: str  # of `Rates`
    each: float  # for an element of the result, or of the operand of `SWEEPS`, or for a matmul's multiply-add


def cost_of(op: Op) -> Cost | None:
    """None for an op that needs no arithmetic. A matmul's operand that was widened might have stayed narrow."""
    if op.name in ("dot", "conv"):
        if encodings := list(filter(None, op.attributes.get("encodings") or map(_encoding, op.multiplicands))):
            return Cost("tensor", max(encoding.bits for encoding in encodings) / 8)
        widths = [_unconverted(operand).dtype.itemsize for operand in op.multiplicands]
        if min(widths) <= 2:
            return Cost("tensor", min(max(widths), 2))
        return Cost("tensor", 4) if "precision" in op.attributes else Cost("alu", 2)
    if op.name in SWEEPS:
        return Cost("alu", sum(step.name in ELEMENTWISE for step in op["combine"].steps) if op.name == "scan" else 1)
    if op.name in ELEMENTWISE and op.name not in _FREE:
        return Cost("special" if ELEMENTWISE[op.name].special and op.name not in _DIVISIONS else "alu", 1)
    return None


def _encoding(value: Value) -> Encoding | None:
    while op := value.made_by("arrange", "reshape", "slice", "cast", "take", "gather", "load"):
        value = op.operands[0]
    return view["encoding"] if (view := value.made_by("dense_view")) else None


def _unconverted(value: Value) -> Value:
    op = value.made_by("arrange", "reshape", "slice", "cast")
    return min(value, _unconverted(op.operands[0]), key=lambda x: x.dtype.itemsize) if op else value
