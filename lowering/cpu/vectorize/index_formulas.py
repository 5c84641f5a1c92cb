"""Gives faster forms to the gathers and scatters whose indices are formulas of the positions in their tile.

A tile that runs on from each row of an array into the next is a *flat window*, which a plain load or store can address.
If each index is a row's term plus a column's, the access is an *outer gather*, as im2col is. The lanes of its vectors
then lie alike in every row of the tile, so they are examined only once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir import sizes
from tkdsl.ir.analysis.index import ON_SIZES, Axes, IndexAnalysis
from tkdsl.ir.builder import Builder, as_size
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.ops import OPS, Effect, OpDef, written_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Compound, Size, Symbol, of_atom, symbols, terms
from tkdsl.lowering.cpu.queries import accessed_tile, contiguous_axis
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.contiguity import SPARSEST_RUN, dense_axis, index_runs
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.rewriting import evaluated, expand_ops

TYPICAL_PERIOD = 32  # of an index that wraps round at a length which is not a constant

# {origin, parts, along, step}: a matrix gathered from memory, with 0 outside it. Each further operand is a vector of
# int64. Its entry in `parts` gives the axis of the memory whose index it adds to, and the axis of the tile that it runs
# along. Neighbours on the tile's axis `along` mostly lie `step` elements apart.
OPS["outer_gather"] = OpDef(
    lambda op: isinstance(op.operands[0].type, Memory) and len(op["parts"]) == len(op.operands) - 1,
    Effect.READ,
    axes=lambda op: [(), *((side,) for _, side in op["parts"])],
)


def _quotient(a: Size, b: Size) -> Size:
    """Spells `(t // m) // b` as `t // (m * b)`, so that a number's digits compare equal however they were found."""
    match terms(a), sizes.constant(a):
        case ((Compound("div", (top, bottom)), 1),), 0 if not (isinstance(b, int) and b < 0):
            return top // (bottom * b)
    return a // b


class _Formulas(IndexAnalysis[Size]):
    """Finds each index of an access as a size, in which `places` stand for the positions along the tile's axes."""

    def __init__(self, access: Op) -> None:
        super().__init__()
        self.places = [Symbol("place") for _ in accessed_tile(access).shape]
        found = [self.of(index) for index in indices_of(access)]
        self.indices = [] if None in found or "checks" in access.attributes else [x for x in found if x is not None]

    def follows(self, op: Op, axes: Axes) -> bool:
        return op.name in ("iota", "arrange", *ON_SIZES) and bool(axes) and op.result.dtype is int64

    def leaf(self, value: Value, axes: Axes) -> Size | None:
        return as_size(value) if value.dtype is int64 and not axes else None

    def positions(self, iota: Op, axis: int | None) -> Size:
        start: Size = iota["start"]
        return start if axis is None else start + self.places[axis].size

    def combine(self, op: Op, operands: list[Size]) -> Size | None:
        if op.name not in ("floordiv", "mod"):
            return ON_SIZES[op.name](*operands)
        a, b = operands
        if not sizes.at_most(0, b) and not all(map(_is_length, symbols(b))):
            return None
        return _quotient(a, b) if op.name == "floordiv" else a - _quotient(a, b) * b

    def sides_of(self, size: Size) -> list[int]:
        return [side for side, place in enumerate(self.places) if place in symbols(size)]


def _is_length(symbol: Symbol) -> bool:
    return sizes.at_most(0, symbol.size)


def flatten_windows(grid: Op) -> None:
    """Such a load or store has the attribute `merged`: groups of axes, whose last ones count all their elements."""
    accesses = [op for op in grid.walk() if op.name == "gather" or (op.name == "scatter" and not op["combine"])]
    if found := {op: ops for op in accesses if (ops := _as_flat_window(op))}:
        expand_ops(grid.body, lambda op: found.get(op, [op]))
        remove_dead_code(grid.body)


def _as_flat_window(access: Op) -> list[Op]:
    memory, tile = access.operands[0], accessed_tile(access)
    if memory.rank <= tile.rank or not (formulas := _Formulas(access)).indices:
        return []
    origin, extent, merged = list(formulas.indices), list[Size | None]([None] * memory.rank), []
    order = sorted(range(memory.rank), key=lambda axis: axis == contiguous_axis(memory))  # as it most likely lies
    order = [axis for axis in order if memory.shape[axis] != 1 or formulas.sides_of(origin[axis])]
    along = []
    for side, place in enumerate(formulas.places):
        group = [axis for axis in order if side in formulas.sides_of(formulas.indices[axis])]
        if not group or group != order[order.index(group[0]) :][: len(group)]:
            return []
        flat = _number([origin[axis] for axis in group], [memory.shape[axis] for axis in group])
        if flat is None or formulas.sides_of(flat - place.size):
            return []
        for axis in group[:-1]:
            origin[axis] = 0
        origin[group[-1]], extent[group[-1]] = flat - place.size, tile.shape[side]
        along.append(group[-1])
        merged += [tuple(group)] if group[1:] else []
    if not merged:
        return []
    builder = Builder()
    builder.location = access.location
    if access.name == "scatter":
        ordered = builder.arrange(tile, [along.index(axis) for axis in sorted(along)])
        builder.add("store", [memory, ordered], origin=tuple(origin), extent=tuple(extent), merged=tuple(merged))
        return builder.block.ops
    loaded = builder.load(memory, origin, extent, merged=tuple(merged))
    axes = tuple(sorted(along).index(axis) for axis in along)
    return [*builder.block.ops, Op("arrange", [loaded], {"axes": axes}, [tile], location=access.location)]


def _number(digits: Sequence[Size], lengths: Sequence[Size]) -> Size | None:
    """The number that has these digits, if all but the first are sure to be less than their lengths."""
    number = digits[0]
    for digit, length in zip(digits[1:], lengths[1:]):
        higher, number = number, number * length + digit
        if _quotient(number, length) != higher:
            return None
    return number


def use_outer_gathers(function: Function, machine: Machine) -> None:
    for grid in function.grids():
        written = written_memory(grid)
        gathers = (op for op in grid.walk() if op.name == "gather" and op.operands[0] not in written)
        if found := {op: ops for op in gathers if (ops := _as_outer_gather(op, machine))}:
            expand_ops(grid.body, lambda op: found.get(op, [op]))
            remove_dead_code(grid.body)


def _as_outer_gather(gather: Op, machine: Machine) -> list[Op]:
    """Leaves alone a gather whose vectors are runs, or permutations of a row, which its readers' loops load themselves.

    If it takes the same columns of each row, it gets the attribute `rows`: their axis in the tile, and their start.
    """
    memory, shape, contiguous = gather.operands[0], gather.result.shape, contiguous_axis(gather.operands[0])
    if len(shape) != 2 or 1 in shape or contiguous is None or not (formulas := _Formulas(gather)).indices:
        return []
    column = formulas.indices[contiguous]
    is_im2col = len(formulas.sides_of(column)) == 2 and len(set(_periods(column))) > 1
    for side, place in enumerate(formulas.places):
        runs = index_runs(gather, side, machine.granule)
        if dense_axis(runs) == contiguous and not formulas.sides_of(column - place.size):
            gather.attributes["rows"] = side, column - place.size
        if (dense_axis(runs) == contiguous and not is_im2col) or all(run and run.is_uniform for run in runs):
            return []
        moving = [formulas.sides_of(index) for index in formulas.indices if side in formulas.sides_of(index)]
        if moving == [[side]] and not runs[contiguous] and machine.permutes(memory.dtype):
            return []
    origin, parts = list(formulas.indices), dict[tuple[int, int], Size]()
    for axis, index in enumerate(formulas.indices):
        for atom, k in terms(index):
            if len(sides := formulas.sides_of(of_atom(atom))) > 1:
                return []
            for side in sides:
                parts[axis, side] = parts.get((axis, side), 0) + of_atom(atom) * k
                origin[axis] -= of_atom(atom) * k
    inner = {side: part for (axis, side), part in parts.items() if axis == contiguous}
    if not inner or len({side for _, side in parts}) < 2:
        return []
    builder = Builder()
    builder.location = gather.location
    places = {place: builder.iota(0, length) for place, length in zip(formulas.places, shape)}
    vectors = [evaluated(builder, part, places) for part in parts.values()]
    along = max(inner, key=lambda side: min(_periods(inner[side]), default=math.inf))
    step = dict(terms(inner[along])).get(formulas.places[along], 1)
    step = step if 1 < step <= SPARSEST_RUN else 1
    attributes = {"origin": tuple(origin), "parts": tuple(parts), "along": along, "step": step}
    return [*builder.block.ops, Op("outer_gather", [memory, *vectors], attributes, gather.results, [], gather.location)]


def _periods(index: Size) -> list[int]:
    """For each remainder in an index, about how many positions go by before it starts again."""
    divisors = [atom.arguments[1] for atom, _ in terms(index) if isinstance(atom, Compound) and atom.operator != "min"]
    return [n if isinstance(n, int) else TYPICAL_PERIOD for n in divisors]
