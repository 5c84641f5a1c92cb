"""Distributes ops over a concatenation whose joined axis is reduced, so that each part is swept by itself.

A fused concatenation reads every part at every position, which hides each part's matmul, its mask and its contiguous
loads. A sum over the joined axis is instead the sum of the parts' sums, and likewise a maximum or a matmul.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Tensor, Value
from tkdsl.ir.ops import OPS, axis_map, replaced, window_axes
from tkdsl.ir.ops.concatenate import concatenate
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.sizes import Size, at_most
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.loop_nests.reshapes import reshape_groups
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.accesses.slice_pushdown import Extent, Origin, SlicePusher
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.passes.numerics.corrected_two_pass import mean_sum_of
from tkdsl.lowering.passes.simplify import Simplifier

MAX_PARTS = 8  # Each part gets its own copy of the ops, and its own loop.


def distribute_over_concatenations(
    function: Function, assumptions: Assumptions, chip: Chip, undivided: Collection[Op] = ()
) -> Function:
    """The reductions in `undivided` are left whole."""
    if not any(op.name == "concatenate" for op in function.body.walk()):
        return function
    seams = _Seams(function, Sizing(function, assumptions, chip))
    return rewrite_function(function, _Distributor(function, seams, undivided)) if seams.dissolved else function


class _Seam(NamedTuple):
    """An array is made of parts of these `lengths` along `axis`, because of these concatenations."""

    axis: int
    lengths: tuple[Size, ...]
    origins: frozenset[Op]

    @property
    def starts(self) -> list[Size]:
        return list(itertools.accumulate(self.lengths, initial=0))


class _Seams:
    """Follows the seams of each concatenation outside grids, and dissolves those that reach a reduction along them."""

    def __init__(self, function: Function, sizing: Sizing) -> None:
        self.sizing = sizing
        self.of: dict[Value, _Seam] = {}
        self.reduced: dict[Op, _Seam] = {}  # the seam that each reduction runs along
        self.dissolved: set[Op] = set()
        self.from_matmuls: set[Value] = set()
        # The corrected two-pass algorithm needs a mean and its variance whole.
        moments = {x for op in function.body.walk() if (total := mean_sum_of(op)) for x in (op, total)}
        for op, loops in function.body.walk_with_loops():
            if len(op.results) != 1 or op in moments or any(loop.name == "grid" for loop in loops):
                continue
            if seam := self._joined(op) if op.name == "concatenate" else self._followed(op):
                self.of[op.result] = seam
            elif op.name == "dot" or (op.name != "reduce" and not self.from_matmuls.isdisjoint(op.operands)):
                self.from_matmuls.add(op.result)

    def between(self, seam: _Seam, start: Size, length: Size) -> range | None:
        """Returns the parts that make up exactly this window of the joined axis."""
        starts = seam.starts
        for equal in (operator.eq, self.sizing.equal):
            first = next((i for i, at in enumerate(starts) if equal(at, start)), len(starts))
            for stop in range(first + 1, len(starts)):
                if equal(starts[stop] - starts[first], length):
                    return range(first, stop)
        return None

    def _joined(self, op: Op) -> _Seam | None:
        axis, lengths, origins = op["axis"], list[Size](), {op}
        for part in op.operands:
            inner = self.of.get(part)
            if inner and inner.axis == axis:
                lengths += inner.lengths
                origins |= inner.origins
            else:
                lengths.append(part.shape[axis])
        return _Seam(axis, tuple(lengths), frozenset(origins)) if 1 < len(lengths) <= MAX_PARTS else None

    def _followed(self, op: Op) -> _Seam | None:
        seams = {i: self.of[operand] for i, operand in enumerate(op.operands) if operand in self.of}
        if not seams:
            return None
        if op.name in ("slice", "reshape"):
            return self._sliced(op, seams[0]) if op.name == "slice" else _reshaped(op, seams[0])
        if not OPS[op.name].axes or op.accumulator:
            return None
        if OPS[op.name].elementwise and not self.from_matmuls.isdisjoint(op.operands):
            return None  # Cutting a whole matmul's epilogue into parts would gain nothing.
        moved = [(axis_map(op)[i][seam.axis], seam) for i, seam in seams.items()]
        if summed := [seam for target, seam in moved if target is None]:
            self._reduce_along(op, summed)
            return None
        target, seam = moved[-1]
        if op.name == "dot" and target == op.result.rank - 2 and self._is_long(op.operands[0].shape[-1]):
            return None  # Each part's rows would read all of the other operand again.
        origins = (other.origins for axis, other in moved if axis == target)
        return _Seam(target or 0, seam.lengths, frozenset[Op]().union(*origins))

    def _reduce_along(self, op: Op, summed: Sequence[_Seam]) -> None:
        if op.name == "dot" or (op.name == "reduce" and op["kind"] != "prod"):
            self.reduced[op] = summed[0]
            if op.name == "reduce" or self._is_long(op.operands[0].shape[-1]):
                self.dissolved.update(*(seam.origins for seam in summed))

    def _is_long(self, length: Size) -> bool:
        """A short axis of a matmul is held whole, so joining its parts on chip costs little."""
        return self.sizing.assumptions.typical(length) > self.sizing.chip.longest_matmul_axis

    def _sliced(self, op: Op, seam: _Seam) -> _Seam | None:
        length = op["extent"][seam.axis]
        parts = None if length is None else self.between(seam, op["origin"][seam.axis], length)
        if not parts or len(parts) == 1:
            return None
        return _Seam(window_axes(op).index(seam.axis), seam.lengths[parts.start : parts.stop], seam.origins)


def _reshaped(op: Op, seam: _Seam) -> _Seam | None:
    for before, after in reshape_groups(op.operands[0].shape, op.result.shape, operator.eq):
        if list(before) == [seam.axis] and len(after) == 1:
            return seam._replace(axis=after[0])
    return None


class _Distributor(SlicePusher):
    """Rewrites matmuls, reductions and reshapes part by part. Slice pushdown does that for the ops between them."""

    def __init__(self, function: Function, seams: _Seams, undivided: Collection[Op]) -> None:
        super().__init__(function)
        self.seams, self.undivided = seams, undivided

    def rewrite(self, op: Op) -> Sequence[Value]:
        seams = self.seams
        if op in seams.reduced and op not in self.undivided and self._is_dissolved(seams.reduced[op]):
            return [self._reduced(op, seams.reduced[op])]
        if op.name == "slice" and self._is_dissolved(seams.of.get(op.operands[0])):
            return [self.window(self[op.operands[0]], self.mapped(op["origin"]), self.mapped(op["extent"]))]
        if op.name in ("dot", "reduce", "reshape") and (seam := seams.of.get(op.result)) and self._is_dissolved(seam):
            return [self._fitted(concatenate(self, self._parts(op, seam), seam.axis), self.type_of(op.result).shape)]
        return Simplifier.rewrite(self, op)

    def _is_dissolved(self, seam: _Seam | None) -> bool:
        return seam is not None and seam.origins <= self.seams.dissolved

    def _fitted(self, value: Value, shape: Sequence[Size]) -> Value:
        """Gives a value a shape that is equal to its own, but spelt differently."""
        return value if value.shape == tuple(shape) else self.load(value, [0] * value.rank, shape)

    def _cut(self, old: Value, axis: int, seam: _Seam) -> list[Value]:
        value, origin = self[old], (0,) * old.rank
        windows = map(self.mapped, zip(seam.starts, seam.lengths))
        return [self.window(value, replaced(origin, axis, at), replaced(value.shape, axis, n)) for at, n in windows]

    def _parts(self, op: Op, seam: _Seam) -> list[Value]:
        if op.name == "reshape":
            columns = [self._cut(op.operands[0], self.seams.of[op.operands[0]].axis, seam)]
        else:
            columns = [
                self._cut(old, axes.index(seam.axis), seam) if seam.axis in axes else [self[old]] * len(seam.lengths)
                for old, axes in zip(op.operands, axis_map(op))
            ]
        parts = []
        for length, *operands in zip(seam.lengths, *columns):
            type = Tensor(op.result.dtype, self.mapped(replaced(op.result.shape, seam.axis, length)))
            parts.append(self.value(op.name, operands, type, **op.attributes))
            parts[-1].name = parts[-1].name or op.result.name
        return parts

    def _reduced(self, op: Op, seam: _Seam) -> Value:
        if op.name == "dot":
            a, b = op.operands
            pairs = zip(self._cut(a, a.rank - 1, seam), self._cut(b, b.rank - 2, seam))
            totals = [self.dot(x, y, **op.attributes) for x, y in pairs]
        else:
            totals = [self._reduced_part(op, part) for part in self._cut(op.operands[0], seam.axis, seam)]
        combine = REDUCTIONS[op.attributes.get("kind", "sum")].combine
        return functools.reduce(functools.partial(self.elementwise, combine), totals)

    def _reduced_part(self, op: Op, part: Value) -> Value:
        """One element is its own total, which a gradient then has no need to save."""
        if all(part.shape[axis] == 1 for axis in op["axes"]):
            return self.arrange(part, [axis for axis in range(part.rank) if axis not in op["axes"]])
        return self.value("reduce", [part], self.type_of(op.result), **op.attributes)

    def pushed(self, value: Value, origin: Origin, extent: Extent) -> Value | None:
        if not (op := value.made_by("concatenate")):
            return super().pushed(value, origin, extent)
        axis, length = op["axis"], extent[op["axis"]]
        seam = _Seam(axis, tuple(part.shape[axis] for part in op.operands), frozenset())
        chosen = self.seams.between(seam, origin[axis], 1 if length is None else length)
        if chosen and len(chosen) > 1 and length is not None:
            inner = replaced(origin, axis, 0)
            parts = [self.window(op.operands[i], inner, replaced(extent, axis, seam.lengths[i])) for i in chosen]
            joined = concatenate(self, parts, sum(n is not None for n in extent[:axis]))
            return self._fitted(joined, [n for n in extent if n is not None])
        if chosen:
            return self.window(op.operands[chosen[0]], replaced(origin, axis, 0), extent)
        for part, start in zip(op.operands, seam.starts):  # The window may lie in a part that is itself joined.
            if at_most(start, origin[axis]) and at_most(origin[axis] + (length or 1), start + part.shape[axis]):
                return self.window(part, replaced(origin, axis, origin[axis] - start), extent)
        return None
