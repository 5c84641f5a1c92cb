"""Contiguity analysis, like Triton's AxisInfo: finds the runs of a gather's or scatter's indices that vectorize."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from tkdsl.ir.analysis.index import Axes, IndexAnalysis
from tkdsl.ir.builder import constant_of, size_of
from tkdsl.ir.core import Memory, Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import INDEXED, OPS
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size, divisor
from tkdsl.lowering.gpu.memory.accesses import moved_tile

_ANY_LENGTH = 1 << 16  # stands for a tile size that is still open
_MMA_GRANULE = 8  # divides every size that a matmul's tile will be given


@dataclass(frozen=True)
class Contiguity:
    """Along one axis of an integer tile, each aligned run of `rising` elements counts up in ones from a multiple of
    `divisor`, and each aligned run of `equal` elements is constant (Triton's contiguity, divisibility, constancy)."""

    rising: int = 1
    equal: int = 1
    divisor: int = 1

    def divisor_every(self, step: int) -> int:
        return self.divisor if step >= self.rising else math.gcd(self.divisor, step)


class _ContiguityAnalysis(IndexAnalysis[Contiguity]):
    depth = math.inf

    def __init__(self, axis: int, length: int, granule: int) -> None:
        super().__init__()
        self.axis, self.length, self.granule = axis, length, granule

    def follows(self, op: Op, axes: Axes) -> bool:
        is_formula = op.name in ("iota", "arrange", "gather", "take") or OPS[op.name].elementwise
        return is_formula and op.name != "mask" and self.axis in axes

    def leaf(self, value: Value, axes: Axes) -> Contiguity:
        if not axes:
            return Contiguity(1, self.length, 1 if (size := size_of(value)) is None else divisor(size))
        if self.axis in axes:
            return Contiguity()
        return Contiguity(1, self.length, contiguity_of(value, 0).divisor_every(1))

    def positions(self, iota: Op, axis: int | None) -> Contiguity:
        return Contiguity(self.length, 1, math.lcm(divisor(iota["start"]), self.granule))

    def combine(self, op: Op, operands: list[Contiguity]) -> Contiguity:
        return _combined(op, operands, self.length)


def contiguity_of(index: Value, axis: int, length: int | None = None, granule: int = 1) -> Contiguity:
    """A scalar stands for a tile of this `length` along `axis`. The tile starts at a multiple of `granule`."""
    return _ContiguityAnalysis(axis, length or _length(index, axis), granule).of(index) or Contiguity()


def _combined(op: Op, operands: list[Contiguity], length: int) -> Contiguity:
    equal = math.gcd(length, *(runs.equal for runs in operands))
    if len(operands) != 2 or op.result.dtype.itemsize < 8:  # narrower integers may wrap
        return Contiguity(1, equal)
    (a, b), by = operands, constant_of(op.operands[1])
    if op.name in ("add", "sub"):
        rising = max(math.gcd(a.rising, b.equal), math.gcd(a.equal, b.rising) if op.name == "add" else 1)
        return Contiguity(rising, equal, math.gcd(a.divisor_every(rising), b.divisor_every(rising)))
    if op.name == "mul":
        return Contiguity(1, equal, a.divisor_every(1) * b.divisor_every(1))
    limit = 63 if op.name == "shr" else math.inf
    if op.name in ("floordiv", "mod", "shr") and isinstance(by, int) and 0 < by < limit:
        unbroken = math.gcd(a.rising, a.divisor, 1 << by if op.name == "shr" else by)
        if op.name == "mod":
            return Contiguity(unbroken, equal, math.gcd(a.divisor_every(unbroken), by))
        return Contiguity(1, max(equal, unbroken))
    return Contiguity(1, equal)


def _length(value: Value, axis: int) -> int:
    size = value.shape[axis] if value.rank else 1
    return size if isinstance(size, int) else _ANY_LENGTH


def _describe(op: Op, open_sides: Container[Size]) -> dict[str, object]:
    tile, memory = moved_tile(op), op.operands[0].type
    runs = [[contiguity_of(x, axis, _length(tile, axis)) for x in indices_of(op)] for axis in range(tile.rank)]
    repeats = tuple(math.gcd(_length(tile, axis), *(x.equal for x in each)) for axis, each in enumerate(runs))
    along, vector = None, 1
    if isinstance(memory, Memory) and (inner := memory.contiguous) is not None:
        for axis, each in enumerate(runs):
            if tile.shape[axis] in open_sides:
                each = [contiguity_of(x, axis, _ANY_LENGTH, _MMA_GRANULE) for x in indices_of(op)]
            if (run := math.gcd(each[inner].rising, *(x.equal for i, x in enumerate(each) if i != inner))) > 1:
                widest = VECTOR_BYTES // tile.dtype.itemsize if memory.aligned else 1
                along, vector = axis, math.gcd(run, each[inner].divisor, widest)
    return {"repeats": repeats, "along": along, "vector": vector}


def mark_contiguity(grid: Op) -> None:
    """Gives each gather, take and scatter three attributes.

    `repeats`: for each axis of the tile, how many neighbours name one element. `along`: the axis of the tile that runs
    along contiguous memory, if any. `vector`: how many neighbours on it one aligned access can move.
    """
    sides = {size for op in grid.walk() if op.name == "dot" for x in op.multiplicands for size in x.shape}
    open_sides = {size for size in sides if not isinstance(size, int)}
    for op in grid.walk():
        if op.name in INDEXED:
            op.attributes.update(_describe(op, open_sides))
