"""Turns a gather of interleaved elements, such as `x[::2]` or `x[i // 2]`, into a vector load and a `take`.

The even and the odd elements then share one coalesced load, and the takes mostly stay within each thread.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.index import ON_SIZES, Axes, IndexAnalysis
from tkdsl.ir.builder import Builder, as_size
from tkdsl.ir.core import INDEX, Function, LoopAxis, Memory, Op, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.gather_scatter import gather, indices_of
from tkdsl.ir.sizes import Compound, Size, Symbol, ceil_divide, constant, evaluate, of_atom, substitute, symbols, terms
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import expand_ops, start_on_multiples

PERIODS = (1, 2, 4, 8)
SECTOR_BYTES = 32  # A longer stride skips memory that a load would read.
LONGEST_STRIDE = 8


def load_strided_windows(function: Function) -> Function | None:
    changed = False
    for grid in function.grids():
        names = {op.name for op in grid.walk()}
        if "gather" in names and "dot" not in names:  # A matmul's gathers go straight to shared memory.
            widener = _Widener(grid)
            expand_ops(grid.body, widener.expand)
            changed |= widener.changed
    return simplify(function) if changed else None


class _Formula(IndexAnalysis[Size]):
    """An index as a size, in which `along[axis]` stands for the position within the tile."""

    def __init__(self, along: Sequence[Symbol]) -> None:
        super().__init__()
        self.along = along

    def follows(self, op: Op, axes: Axes) -> bool:
        return op.name in (*ON_SIZES, "iota", "arrange") and op.result.dtype is int64

    def leaf(self, value: Value, axes: Axes) -> Size | None:
        return as_size(value) if value.type == INDEX else None

    def positions(self, iota: Op, axis: int | None) -> Size:
        start: Size = iota["start"]
        return start if axis is None else start + self.along[axis].size

    def combine(self, op: Op, operands: list[Size]) -> Size:
        return ON_SIZES[op.name](*operands)


class _Span(NamedTuple):
    """One axis of the window. A gather reads it at `offset`, which repeats its pattern every `period` along `axis`."""

    origin: Size
    extent: Size | None = None
    offset: Size = 0
    axis: int = 0
    period: int = 1
    stride: int = 0  # how far one period moves


class _Widener:
    def __init__(self, grid: Op) -> None:
        self.written, self.changed = written_memory(grid), False
        tiled = ((op, axis) for op in grid.walk() for axis in op.axes)
        self.loops: dict[Size, tuple[Op, LoopAxis]] = {x.tile_size.size: (op, x) for op, x in tiled if x.tile_size}

    def expand(self, op: Op) -> list[Op]:
        if op.name != "gather" or op.operands[0] in self.written or not op.result.rank:
            return [op]
        memory, shape = op.operands[0], op.result.shape
        along = [Symbol("", 0) for _ in shape]
        formulas = map(_Formula(along).of, indices_of(op))
        spans = [span for index in formulas if index is not None and (span := self._span(index, along, shape))]
        if len(spans) < memory.rank or not _is_dense(memory, spans):
            return [op]
        self.changed = True
        for span in (span for span in spans if span.period > 1 and shape[span.axis] in self.loops):
            start_on_multiples(*self.loops[shape[span.axis]], span.period)
        builder = Builder()
        builder.location = op.location
        window = builder.load(memory, [span.origin for span in spans], [span.extent for span in spans], padded=True)
        spans = [span for span in spans if span.extent is not None]
        indices = []
        for span in spans:
            offsets = _emitted(builder, span.offset, builder.iota(0, shape[span.axis]))
            indices.append(builder.arrange(offsets, [0 if i == span.axis else None for i in range(len(shape))], shape))
        taken = gather(builder, window, indices, shape, padded=True, kept=tuple(range(-len(spans), 0)))
        assert taken.producer
        return [*builder.block.ops[:-1], replace(taken.producer, results=op.results)]

    def _span(self, index: Size, along: Sequence[Symbol], shape: Sequence[Size]) -> _Span | None:
        axes = [axis for axis, position in enumerate(along) if position in symbols(index)]
        if len(axes) != 1:
            return None if axes else _Span(index)
        position, size = along[axes[0]], shape[axes[0]]
        loop = self.loops[size][1] if size in self.loops else None
        for period in PERIODS:
            periods = Symbol("", 0)  # before the tile
            aligned: Mapping[Symbol, Size] = {}
            if loop and period > 1 and _can_start_on_multiples(loop, period):
                aligned = {loop.position: periods.size * period}
            whole = substitute(index, aligned)
            parts = (of_atom(atom) * k for atom, k in terms(whole) if position in symbols(of_atom(atom)))
            own = sum(parts, constant(whole))
            if set(symbols(own)) != {position}:
                continue
            *offsets, following = (evaluate(own, {position: i}) for i in range(period + 1))
            stride = following - offsets[0]
            later = [substitute(own, {position: periods.size * period + i}) for i in range(period)]
            if stride < 0 or later != [periods.size * stride + offset for offset in offsets]:
                continue
            first = min(offsets) // stride * stride if stride > 1 else min(offsets)
            if max(offsets) - first >= (stride or period):
                return None
            origin = whole - own + first
            if loop and (rate := dict(terms(origin)).get(periods, 0)) % period == 0:  # This keeps the start's divisor.
                origin += (loop.position.size - periods.size * period) * (rate // period)
            origin = substitute(origin, {periods: loop.position.size // period}) if loop else origin
            extent = ceil_divide(size, period) * stride if stride else period
            return _Span(origin, extent, own - first, axes[0], period, stride)
        return None


def _can_start_on_multiples(axis: LoopAxis, period: int) -> bool:
    return axis.range.start % period == 0 and (axis.range.step or period) % period == 0


def _is_dense(memory: Value, spans: Sequence[_Span]) -> bool:
    """Whether the window is read in a pattern along its rows, and costs no more sectors than the gather does."""
    assert isinstance(memory.type, Memory)
    if memory.type.contiguous is None:
        return False
    row = spans[memory.type.contiguous]
    others = [span for span in spans if span is not row and span.extent is not None]
    is_patterned = row.stride > 0 and (row.period, row.stride) != (1, 1)
    is_near = row.stride <= min(LONGEST_STRIDE, SECTOR_BYTES // memory.dtype.itemsize) * row.period
    moving = [span.axis for span in (row, *others) if span.stride]
    return is_patterned and is_near and all(x.stride <= 1 for x in others) and len(set(moving)) == len(moving)


def _emitted(builder: Builder, offset: Size, positions: Value) -> Value:
    """Computes a formula in one symbol at each of `positions`."""
    parts = [builder.full(positions.shape, builder.index(constant(offset)))] if constant(offset) or offset == 0 else []
    for atom, k in terms(offset):
        part = positions
        if isinstance(atom, Compound):
            name = {"div": "floordiv", "min": "minimum", "mul": "mul"}[atom.operator]
            arguments = (_emitted(builder, argument, positions) for argument in atom.arguments)
            part = functools.reduce(functools.partial(builder.elementwise, name), arguments)
        parts.append(builder.elementwise("mul", part, builder.index(k)))
    return functools.reduce(functools.partial(builder.elementwise, "add"), parts)
