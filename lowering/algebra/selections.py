"""Selection pushdown: computes only the rows of a matmul or a reduction that a slice or a gather goes on to use.

Fusion does that within one launch. Done here, it also reaches the arrays that are stored, and the gradient, which
would otherwise pad its cotangent with zeros and cost as much as the whole.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Shape, Tensor, Value, use_counts
from tkdsl.ir.ops import OPS, axis_map, replaced, window_axes
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.sizes import Size
from tkdsl.lowering.algebra.costs import Variation
from tkdsl.lowering.fusion.loop_nests.reshapes import reshape_groups
from tkdsl.lowering.passes.accesses.slice_pushdown import SlicePusher
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.passes.simplify import Simplifier
from tkdsl.lowering.rewriting import positions_along

MATMUL_SPEEDUP = 64  # A whole matmul computes this many elements in the time that a gathered one takes.


class _Pick(NamedTuple):
    """`length` positions of one axis: those from `start`, or those that an array of indices has along its `axis`."""

    length: Size
    start: Size = 0
    indices: Value | None = None
    axis: int = 0


_Picks = tuple[_Pick | None, ...]  # None takes the whole axis.


def push_selections(function: Function, assumptions: Assumptions) -> Function:
    """An array is narrowed only if all its users want the same part, so no element is computed twice."""
    ops, costly = function.body.ops, set[Value]()
    for op in ops:
        if op.name in ("dot", "reduce") or (_is_transparent(op) and not costly.isdisjoint(op.operands)):
            costly.add(op.result)
    if not any(op.name in ("slice", "take") and op.operands[0] in costly for op in ops):
        return function
    demand = _Demand(function, costly, assumptions)
    return rewrite_function(function, _Narrower(function, demand)) if demand.narrowed or demand.elements else function


def _is_transparent(op: Op) -> bool:
    return op.name == "reshape" or OPS[op.name].axes is not None


class _Demand:
    def __init__(self, function: Function, costly: set[Value], assumptions: Assumptions) -> None:
        self.typical, self.variation = assumptions.typical, Variation()
        self.narrowed: dict[Op, tuple[_Picks, list[_Picks]]] = {}  # what each op computes, and needs of each operand
        self.selections: dict[Op, _Picks] = {}
        self.elements: set[Op] = set()  # the gathers of scattered elements of a matmul that nothing else uses
        wanted: dict[Value, set[_Picks | None]] = {}
        users = use_counts(function.body)
        for op in reversed(function.body.ops):
            needs: Sequence[_Picks] = ()
            if op.name in ("slice", "take") and op.operands[0] in costly:
                if picks := self._selected(op):
                    self.selections[op] = picks
                    needs = [picks]
                elif op.name == "take" and users[op.operands[0]] == 1 and self._is_sparse(op):
                    self.elements.add(op)
            elif op.results and op.results[0] in costly:
                picks, *others = wanted.get(op.result) or [None]
                if picks and not others and (needs := self._of_operands(op, picks)):
                    self.narrowed[op] = picks, list(needs)
            for i, value in enumerate(op.free_values() if op.regions else op.inputs()):
                wanted.setdefault(value, set()).add(needs[i] if i < len(needs) and any(needs[i]) else None)

    def _selected(self, op: Op) -> _Picks | None:
        """Returns what a slice or a gather takes along each axis, if that is at most half of the array."""
        source, picks = op.operands[0], list[_Pick | None]()
        if op.name == "slice":
            picks += (_Pick(1 if n is None else n, start) for start, n in zip(op["origin"], op["extent"]))
        else:
            axes = [self.variation.of(index) for index in op.operands[1:]]
            if op["padded"] or sum(map(len, axes)) > len(set().union(*axes)) or max(map(len, axes), default=0) > 1:
                return None
            for index, along in zip(op.operands[1:], axes):
                line, axis = affine_of(index), min(along, default=0)
                length = op.result.shape[axis] if along else 1
                is_window = line and list(line.slopes.values()) in ([], [1])
                picks.append(_Pick(length, line.base) if line and is_window else _Pick(length, 0, index, axis))
        picks = [None if pick == _Pick(size) else pick for pick, size in zip(picks, source.shape)]
        is_small = 2 * self._count(_shape_of(source.shape, picks)) <= self._count(source.shape)
        return tuple(picks) if is_small else None

    def _count(self, shape: Shape) -> int:
        return math.prod(map(self.typical, shape))

    def _is_sparse(self, take: Op) -> bool:
        dot = take.operands[0].made_by("dot")
        if not dot or dot.accumulator or dot.attributes.keys() & {"precision", "ordered"} or take["padded"]:
            return False
        return self._count(take.result.shape) * MATMUL_SPEEDUP <= self._count(dot.result.shape)

    def _of_operands(self, op: Op, picks: _Picks) -> list[_Picks]:
        """Returns nothing if the op cannot be narrowed."""
        if op.name != "reshape":
            return [tuple(None if axis is None else picks[axis] for axis in axes) for axes in axis_map(op)]
        source = op.operands[0]
        groups = reshape_groups(source.shape, op.result.shape, operator.eq)
        kept = {before[0]: picks[after[0]] for before, after in groups if len(before) == len(after) == 1}
        is_narrowed_whole = sum(map(bool, kept.values())) == sum(map(bool, picks))
        return [tuple(map(kept.get, range(source.rank)))] if is_narrowed_whole else []


def _shape_of(shape: Shape, picks: Sequence[_Pick | None]) -> Shape:
    return tuple(pick.length if pick else size for size, pick in zip(shape, picks))


class _Narrower(SlicePusher):
    """Computes each narrowed op at the selection that first needs it, where its indices and bounds are known."""

    def __init__(self, function: Function, demand: _Demand) -> None:
        super().__init__(function)
        self.demand = demand
        self.parts: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.demand.elements:
            return [self._elements(op)]
        if op not in self.demand.selections or op.operands[0].producer not in self.demand.narrowed:
            return Simplifier.rewrite(self, op)
        part, shape = self._part(op.operands[0], self.demand.selections[op]), self.type_of(op.result).shape
        self.location = op.location
        if op.name == "slice":
            return [self.arrange(part, window_axes(op), shape)]
        along = {axis: i for i, index in enumerate(op.operands[1:]) for axis in self.demand.variation.of(index)}
        return [self.arrange(part, [along.get(axis) for axis in range(len(shape))], shape)]

    def _part(self, old: Value, picks: _Picks) -> Value:
        op = old.producer
        if op is None or op not in self.demand.narrowed:
            return self._picked(self[old], picks)
        if op not in self.parts:
            operands = list(map(self._part, op.operands, self.demand.narrowed[op][1]))
            self.location, type = op.location, Tensor(old.dtype, self.mapped(_shape_of(old.shape, picks)))
            part = self.parts[op] = self.simplified(op.name, operands, type, dict(op.attributes))
            part.name = part.name or old.name
        return self.parts[op]

    def _picked(self, value: Value, picks: _Picks) -> Value:
        windows = [None if pick and pick.indices else pick for pick in picks]
        origin = tuple(pick.start if pick else 0 for pick in windows)
        value = self.window(value, self.mapped(origin), self.mapped(_shape_of(value.shape, windows)))
        for axis, pick in enumerate(picks):
            if pick and pick.indices:
                shape = replaced(value.shape, axis, self.mapped(pick.length))
                at = [positions_along(self, shape, i) for i in range(value.rank)]
                value = gather(self, value, replaced(at, axis, self._along(pick, axis, shape)), shape)
        return value

    def _along(self, pick: _Pick, axis: int, shape: Shape) -> Value:
        """Returns the pick's indices, broadcast along the other axes of `shape`."""
        assert pick.indices
        indices = self[pick.indices]
        if not indices.rank:
            return indices
        line = self.window(indices, (0,) * indices.rank, replaced([None] * indices.rank, pick.axis, shape[axis]))
        return self.arrange(line, replaced([None] * len(shape), axis, 0), shape)

    def _elements(self, take: Op) -> Value:
        """Each element is the inner product of a gathered row and a gathered column."""
        dot, rank = take.operands[0].producer, take.result.rank
        assert dot
        shape = self.mapped((*take.result.shape, dot.operands[0].shape[-1]))
        indices = (self[x] if x.rank else self.full(shape[:-1], self[x]) for x in take.operands[1:])
        *batch, row, column = (self.arrange(index, [*range(rank), None], shape) for index in indices)
        inner = positions_along(self, shape, rank)
        sides = zip(dot.operands, ([*batch, row, inner], [*batch, inner, column]))
        a, b = (self.cast(gather(self, self[old], at, shape), take.result.dtype) for old, at in sides)
        return self.reduce("sum", self.elementwise("mul", a, b), [rank])
