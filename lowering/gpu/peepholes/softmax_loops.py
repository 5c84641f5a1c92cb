"""Finds the loops that sum exponentials about a running maximum, whether fusion derived them or a user wrote them.

Such a loop's sums all scale alike with that anchor, so any other anchor would serve. Each value that depends on the
anchor must be one of a few kinds, and a loop that does anything else with it, such as an argmax, does not match.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import permutations
from typing import NamedTuple

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import DType, float32
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.rewriting import source_of

SLOPES = {"exp": math.log2(math.e), "exp2": 1.0}

Axes = tuple[int | None, ...]  # for each axis of a value, the anchor's axis that it runs along


@dataclass
class SoftmaxLoop:
    """Carries `top' = maximum(top, max(x))`, and sums `s' = s * 2 ** (slope * (top - top')) + ...` of the `weights`."""

    loop: Op
    position: int  # of `top`, among the carried values
    update: Op  # that makes `top'`
    slope: float = 0
    weights: list[Op] = field(default_factory=list)  # each `2 ** (slope * (x - top'))`
    sums: dict[int, Axes] = field(default_factory=dict)  # by their positions
    formats: set[DType] = field(default_factory=set)  # that the weights are rounded to, or enter matmuls in
    has_factors: bool = False  # whether they are multiplied by anything outside a matmul


class _Kind(Enum):
    OLD = auto()  # top
    NEW = auto()  # top'
    IS_EMPTY = auto()  # top' == -inf
    DROP = auto()  # top - top'
    DECAY = auto()  # its exponential
    GAP = auto()  # x - top'
    WEIGHT = auto()  # its exponential
    SUM = auto()  # of weights, and of earlier sums that have decayed


class _Form(NamedTuple):
    kind: _Kind
    axes: Axes
    rate: float = 1  # by which a difference has been multiplied


def softmax_loops(block: Block) -> list[SoftmaxLoop]:
    found = []
    for loop in (op for op in block.walk() if op.name == "for"):
        for i, (top, new) in enumerate(zip(loop.carried, loop.body.yielded)):
            if (update := new.made_by("maximum")) and top in update.operands and top.dtype is float32 and top.rank:
                matcher = _Matcher(SoftmaxLoop(loop, i, update))
                if matcher.matches():
                    found.append(matcher.found)
    return found


class _Matcher:
    def __init__(self, found: SoftmaxLoop) -> None:
        self.found, self.top = found, found.loop.carried[found.position]
        self.highest = Arranged.of(next((x for x in found.update.operands if x is not self.top), self.top))
        axes = tuple(None if size == 1 else i for i, size in enumerate(self.top.shape))
        self.forms = {self.top: _Form(_Kind.OLD, axes), found.update.result: _Form(_Kind.NEW, axes)}
        self.decayed: set[Op] = set()  # the only ops that may read the sums

    def matches(self) -> bool:
        found, (*ops, end) = self.found, self.found.loop.body.ops
        for op in (op for op in ops if op is not found.update and not self.forms.keys().isdisjoint(op.free_values())):
            if op.regions or len(op.results) != 1 or not (form := self._form_of(op)):
                return False
            self.forms[op.result] = form
        expected = {i: _Form(_Kind.SUM, axes) for i, axes in found.sums.items()}
        expected[found.position] = self.forms[found.update.result]
        sums = {found.loop.carried[i] for i in found.sums}
        are_private = all(sums.isdisjoint(op.free_values()) for op in (*ops, end) if op not in self.decayed)
        passed_on = {i: self.forms[x] for i, x in enumerate(end.operands) if x in self.forms}
        return bool(found.weights) and are_private and passed_on == expected and self.highest.value not in self.forms

    def _form_of(self, op: Op) -> _Form | None:
        forms = [self.forms.get(x) for x in op.operands]
        first, kinds = next(filter(None, forms), None), tuple(form and form.kind for form in forms)
        if first is None:
            return None
        if op.name == "arrange":
            return first._replace(axes=tuple(None if axis is None else first.axes[axis] for axis in op["axes"]))
        if op.name == "dot":
            return self._matmul(op, forms)
        if any(form and form.axes != first.axes for form in forms):
            return None
        constants = [constant_of(x) for x in op.operands]
        match op.name, kinds:
            case "eq", (_Kind.NEW, None) | (None, _Kind.NEW) if -math.inf in constants:
                return first._replace(kind=_Kind.IS_EMPTY)
            case "where", (_Kind.IS_EMPTY, None, _Kind.NEW) if constants[1] == 0:
                return first._replace(kind=_Kind.NEW)
            case "sub", (_Kind.OLD, _Kind.NEW):
                return first._replace(kind=_Kind.DROP)
            case "sub", (None, _Kind.NEW) if self._is_bounded(op.operands[0], first.axes):
                return first._replace(kind=_Kind.GAP)
            case "exp" | "exp2", (_Kind.DROP | _Kind.GAP,):
                return self._exponential(op, first)
            case "mul", (None, _) | (_, None):
                return self._product(op, first)
            case "cast", (_Kind.WEIGHT,) if op.result.dtype.is_float:
                self.found.formats |= {op.result.dtype} - {float32}
                return first
            case "mask", (_Kind.WEIGHT,) if op["fill"] == 0:
                return first
            case "where", (None, _Kind.WEIGHT, None) | (None, None, _Kind.WEIGHT) if 0 in constants[1:]:
                return first
            case "reduce", (_Kind.WEIGHT | _Kind.SUM,) if op["kind"] == "sum" and op.result.dtype is float32:
                kept = tuple(axis for i, axis in enumerate(first.axes) if i not in op["axes"])
                return _Form(_Kind.SUM, kept) if all(first.axes[i] is None for i in op["axes"]) else None
            case "add", (_Kind.SUM, _Kind.SUM):
                return first
        return None

    def _is_bounded(self, x: Value, axes: Axes) -> bool:
        """Whether `top'` covers the maximum of this very tile, along the axes that it is broadcast over."""
        reduce = self.highest.source.made_by("reduce")
        if not reduce or reduce["kind"] != "max" or source_of(reduce.operands[0], "mask") is not source_of(x, "mask"):
            return False
        kept = [axis for axis in range(x.rank) if axis not in reduce["axes"]]
        along = {axis: self.highest.outer_axis(i) for i, axis in enumerate(kept) if x.shape[axis] != 1}
        return axes == tuple(map(along.get, range(x.rank)))

    def _exponential(self, op: Op, form: _Form) -> _Form | None:
        slope = form.rate * SLOPES[op.name]
        if self.found.slope not in (0, slope):
            return None
        self.found.slope = slope
        if form.kind is _Kind.DROP:
            return _Form(_Kind.DECAY, form.axes)
        self.found.weights.append(op)
        return _Form(_Kind.WEIGHT, form.axes)

    def _product(self, op: Op, form: _Form) -> _Form | None:
        other, carried = next(b for a, b in permutations(op.operands) if a in self.forms), self.found.loop.carried
        if form.kind in (_Kind.DROP, _Kind.GAP) and 0 < (constant_of(other) or 0) < math.inf:
            return form._replace(rate=form.rate * constant_of(other))
        if form.kind is _Kind.DECAY and other in carried and carried.index(other) not in self.found.sums:
            self.found.sums[carried.index(other)] = form.axes
            self.decayed.add(op)
            return _Form(_Kind.SUM, form.axes)
        self.found.has_factors = True
        return form if form.kind is _Kind.WEIGHT else None

    def _matmul(self, dot: Op, forms: Sequence[_Form | None]) -> _Form | None:
        a, b, *rest = forms
        if (weights := a or b) is None or (a and b) or weights.kind is not _Kind.WEIGHT:
            return None
        *batch, row, column = weights.axes
        summed, kept = (column, (row, None)) if a else (row, (None, column))
        result = _Form(_Kind.SUM, (*batch, *kept))
        self.found.formats.add(dot.operands[0 if a else 1].dtype)
        return result if summed is None and all(form == result for form in rest) else None
