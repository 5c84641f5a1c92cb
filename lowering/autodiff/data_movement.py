"""Vector-Jacobian products of the ops that only move elements: loads, slices and gathers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from tkdsl.ir.analysis.constant_tables import ConstantTables
from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Memory, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.concatenate import concatenate
from tkdsl.ir.ops.gather_scatter import gather, scatter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.autodiff.derivatives import Formula
from tkdsl.lowering.rewriting import positions_along, source_of

LONGEST_INVERTED = 1 << 20  # A longer permutation is not worth evaluating at compile time.
MAX_COMPARED = 16  # up to this many gathered elements in a row are scattered back by comparing positions


class LinearIndex(NamedTuple):
    """The index `start + step * i`, where `i` is the position along `axis`. Without an axis it is just `start`."""

    start: Size
    step: int = 0
    axis: int | None = None


def window_indices(op: Op) -> list[LinearIndex]:
    axes = window_axes(op)
    return [LinearIndex(at, 1, axes.index(i)) if i in axes else LinearIndex(at) for i, at in enumerate(op["origin"])]


def _spans_all_but(op: Op, axis: int) -> bool:
    windows = zip(op["origin"], op["extent"], op.operands[0].shape)
    return all(i == axis or (start, length) == (0, size) for i, (start, length, size) in enumerate(windows))


def as_linear(index: Value) -> LinearIndex | None:
    if (affine := affine_of(index)) is None or len(affine.slopes) > 1:
        return None
    axis, step = next(iter(affine.slopes.items()), (None, 0))
    return LinearIndex(affine.base, step, axis)


class ArrayBuilder(Builder):
    """A builder with helpers that allocate whole arrays, and gather and scatter their elements."""

    can_allocate = True  # Inside a grid it cannot, but there the arrays are only tiles.

    def formula(self, value: Value) -> Formula:
        return Formula(self, value)

    def zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.full(shape, self.const(0, dtype))

    def positions(self, shape: Shape, axis: int) -> Formula:
        return self.formula(positions_along(self, shape, axis))

    def allocate(self, shape: Shape, dtype: DType, fill: float | None = None) -> Value:
        return self.value("alloc", [], Memory(dtype, shape), fill=fill)

    def contents(self, memory: Value) -> Value:
        return self.load(memory, [0] * memory.rank, memory.shape)

    def in_memory(self, value: Value) -> Value:
        memory = self.allocate(value.shape, value.dtype)
        self.store(memory, value, [0] * value.rank, value.shape)
        return memory

    def materialized(self, value: Value) -> Value:
        """Forces `value` into memory, so that every use sees the same bits. Fusion never forwards a padded load."""
        source = source_of(value, "arrange", "reshape", "slice", "cast", "abs", "neg")
        if source.made_by("load", "gather") or not self.can_allocate:
            return value
        return self.load(self.in_memory(value), [0] * value.rank, value.shape, padded=True)

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.value("reshape", [value], Tensor(value.dtype, shape))

    def shifted(self, value: Value, axis: int, start: Size, step: int) -> Value:
        """Returns `value[start + step * i]` along `axis`, with zeros where that is out of bounds."""
        indices = [self.positions(value.shape, i) for i in range(value.rank)]
        indices[axis] = indices[axis] * step + self.formula(self.index(start))
        return gather(self, value, [index.value for index in indices], value.shape, padded=True)

    def assembled(self, windows: Sequence[tuple[Op, Value]], source: Value) -> list[Value]:
        """Returns arrays that add up to the cotangent of `source`, given the cotangents of its slices.

        Slices that partition an axis have their cotangents concatenated in memory, so that each is computed once.
        """
        for axis in range(source.rank if len(windows) > 1 else 0):
            parts = {op["origin"][axis]: (op, g) for op, g in windows if _spans_all_but(op, axis)}
            pieces, end = [], cast(Size, 0)
            while end in parts:
                op, g = parts.pop(end)
                kept = window_axes(op)
                pieces.append(self.arrange(g, [kept.index(i) if i in kept else None for i in range(source.rank)]))
                end += pieces[-1].shape[axis]
            if len(pieces) == len(windows):
                rest = (*source.shape[:axis], source.shape[axis] - end, *source.shape[axis + 1 :])
                if rest[axis] != 0:
                    pieces.append(self.zeros(rest, pieces[0].dtype))
                joined = concatenate(self, pieces, axis)
                is_final = isinstance(source.type, Memory) or not self.can_allocate
                return [joined if is_final else self.contents(self.in_memory(joined))]
        return [self.scatter_add(g, window_indices(op), source.shape) for op, g in windows]

    def _inverses(self, indices: Sequence[LinearIndex | Value], shape: Shape) -> list[Value] | None:
        """Returns the indices that undo a gather, if it permutes some axes by constants and keeps the others."""
        lines = [index if isinstance(index, LinearIndex) else as_linear(index) for index in indices]
        inverses = []
        for axis, (index, line) in enumerate(zip(indices, lines)):
            if isinstance(index, Value) and line is None and (inverse := self._inverse(index, axis)):
                inverses.append(inverse)
            elif line == LinearIndex(0, 1, axis) and None in lines:
                inverses.append(self.positions(shape, axis).value)
            else:
                return None
        return inverses

    def _inverse(self, index: Value, axis: int) -> Value | None:
        """Inverts a permutation that is its own inverse, as a butterfly's is, or that is affine, as a rotation is."""
        spread, length = index.made_by("arrange"), index.shape[axis] if index.rank else None
        row = spread.operands[0] if spread and spread["axes"][axis] is not None else index
        if not (isinstance(length, int) and 1 < length <= LONGEST_INVERTED and math.prod(row.shape) == length):
            return None
        table, positions = ConstantTables().of(row), np.arange(length)
        if table is None or not np.array_equal(np.sort(table, axis=None), positions):
            return None
        inverse = np.argsort(table, axis=None)
        if np.array_equal(inverse, table.ravel()):
            return index
        start, step = int(inverse[0]), int(inverse[1] - inverse[0]) % length
        if not np.array_equal(inverse, (start + step * positions) % length):
            return None
        return (self.positions(index.shape, axis) * step + start).apply("mod", length).value

    def scatter_add(self, gathered: Value, indices: Sequence[LinearIndex | Value], shape: Shape) -> Value:
        """The transpose of a gather: adds `gathered` into zeros at `indices`, and drops what is out of bounds.
        It stays fusible, as a gather and comparisons, unless a row has many data-dependent indices."""
        if gathered.shape == shape and (inverses := self._inverses(indices, shape)):
            return gather(self, gathered, inverses, shape, padded=True)
        lines: dict[int, tuple[int, LinearIndex]] = {}  # maps an axis of `gathered` to its result axis
        for axis, index in enumerate(indices):
            line = index if isinstance(index, LinearIndex) else as_linear(index)
            if line and line.axis is not None:
                lines.setdefault(line.axis, (axis, line))
        own = [axis for axis in range(gathered.rank) if axis not in lines]
        count = math.prod(gathered.shape[axis] for axis in own)
        if self.can_allocate and not (isinstance(count, int) and count <= MAX_COMPARED):
            memory = self.allocate(shape, gathered.dtype, 0)
            scatter(self, memory, gathered, [x for x in indices if isinstance(x, Value)], "add", padded=True)
            return self.contents(memory)
        wide = (*shape, *(gathered.shape[axis] for axis in own))
        sources = {axis: self.positions(wide, len(shape) + i) for i, axis in enumerate(own)}
        tests = []
        for source, (axis, (start, step, _)) in lines.items():
            # Interleaved slices get the same source position, so that their cotangents share what they read.
            phase = start % step if step > 1 and isinstance(start, int) else 0
            offset = self.positions(wide, axis)
            offset = offset if start == phase else offset - self.formula(self.index(start - phase))
            sources[source] = offset * step if abs(step) == 1 else offset.apply("floordiv", step)
            if abs(step) > 1:
                tests.append(offset.apply("mod", step).equals(phase))

        def moved(value: Value) -> Formula:
            at = [sources[axis].value for axis in range(value.rank)]
            return self.formula(gather(self, value, at, wide, padded=True) if at else self.full(wide, value))

        for axis, index in enumerate(indices):
            if axis not in (stepped for stepped, _ in lines.values()):
                place = self.index(index.start) if isinstance(index, LinearIndex) else index
                tests.append(self.positions(wide, axis).equals(moved(place)))
        total = moved(gathered)
        for test in tests:
            total = test.select(total, 0)
        return self.reduce("sum", total.value, range(len(shape), len(wide)))
