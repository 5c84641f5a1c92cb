"""Scratchpad promotion: keeps in shared memory the small slices of arrays that an iteration updates step by step.

A factorization of many small matrices loads and stores each of them once for every column. Promoted, a block copies
its matrices in once, works on them there, and copies them out once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import constant_of, loop_body
from tkdsl.ir.core import Function, LoopAxis, Memory, Op, Shape, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import is_pure, replaced, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, as_symbol, bounds, minimum, round_up
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.scheduler.search import best_seconds
from tkdsl.lowering.gpu.targets import Machine


class _Slice(NamedTuple):
    """The part of an array that belongs to one iteration of a grid."""

    owners: dict[int, LoopAxis]  # of the grid, by the axis of the array that each selects along
    longest: dict[int, int]  # of each other axis
    is_padded: bool  # whether a load may reach outside it, and read zeros


def hold_slices(function: Function, assumptions: Assumptions, machine: Machine) -> None:
    """Promotes them where the cost model predicts a gain. A launch that only fills one with a constant then goes."""
    for block in function.body.blocks():
        for grid in [op for op in block.ops if op.name == "grid"]:
            if not (slices := _slices(grid, assumptions, machine)):
                continue
            earlier = block.ops[: block.ops.index(grid)]
            rewritten = [x for x, part in slices.items() if x in written_memory(grid) and _covers(x, part)]
            fillers = {x: op for x in rewritten if (op := _filler(x, earlier))}
            fills = {x: fill for x, op in fillers.items() if (fill := _filling(op)) is not None}
            held = _Promoter(slices, fills).promoted(grid)
            before = sum(best_seconds(op, assumptions, machine) for op in (grid, *fillers.values()))
            if best_seconds(held, assumptions, machine) < before:
                block.ops = [held if op is grid else op for op in block.ops if op not in fillers.values()]


def _slices(grid: Op, assumptions: Assumptions, machine: Machine) -> dict[Value, _Slice]:
    """Of the arrays that scalar loops access, if one of those is both loaded and stored there."""
    uses, stepped = defaultdict[Value, list[Op]](list), defaultdict[Value, set[str]](set)
    for op, loops in grid.body.walk_with_loops():
        if op.name == "dot" or "merge" in op.attributes:
            return {}
        for memory in (value for value in op.operands if isinstance(value.type, Memory)):
            uses[memory].append(op)
            if any(not loop.axes[0].tile_size for loop in loops):
                stepped[memory].add(op.name)
    if {"load", "store"} not in stepped.values():
        return {}
    found = {x: part for x in stepped if (part := _slice_of(x, uses[x], grid, assumptions))}
    found = {x: part for x, part in found.items() if _bytes(x, part) <= machine.shared_bytes // len(found)}
    return found if any("store" in stepped[x] for x in found) else {}


def _slice_of(memory: Value, uses: Sequence[Op], grid: Op, assumptions: Assumptions) -> _Slice | None:
    assert isinstance(memory.type, Memory)
    is_plain = all(op.name in ("load", "store") and "bits" not in op.attributes for op in uses)
    if not is_plain or any(op.attributes.get("padded") for op in uses if op.name == "store"):
        return None
    owners = {}
    for axis in grid.axes:
        own = axis.position.size, axis.tile_size.size if axis.tile_size else None
        along = (i for i in range(memory.rank) if all((op["origin"][i], op["extent"][i]) == own for op in uses))
        if (found := next(along, None)) is None:
            return None
        owners[found] = axis
    longest = {i: _longest(size, assumptions) for i, size in enumerate(memory.shape) if i not in owners}
    if memory.type.contiguous not in longest:
        return None
    return _Slice(owners, longest, any(op.attributes.get("padded") for op in uses))


def _longest(size: Size, assumptions: Assumptions) -> int:
    symbol, most = as_symbol(size), max(int(bounds(size)[1]), 1)
    is_classed = assumptions.for_call and symbol and symbol in assumptions.known
    return min(most, assumptions.class_of(symbol).high) if symbol and is_classed else most


def _bytes(memory: Value, part: _Slice) -> int:
    return math.prod(part.longest.values()) * memory.dtype.itemsize


def _spans(axis: LoopAxis, length: Size) -> bool:
    return (axis.range.start, axis.range.stop) == (0, length) and bool(axis.tile_size or axis.range.step == 1)


def _covers(memory: Value, part: _Slice) -> bool:
    """Whether the slices of all the iterations make up the array."""
    return all(_spans(axis, memory.shape[i]) for i, axis in part.owners.items())


def _filler(memory: Value, earlier: Sequence[Op]) -> Op | None:
    """The last of these ops to use `memory`, if it is a grid that does nothing but fill all of it with a constant."""
    last = next((op for op in reversed(earlier) if any(memory in x.operands for x in op.walk())), None)
    if not (last and last.name == "grid" and _filling(last) is not None):
        return None
    store = last.body.ops[-1]
    windows = [(axis.position.size, axis.tile_size.size if axis.tile_size else None) for axis in last.axes]
    is_whole = windows == [*zip(store["origin"], store["extent"])] and all(map(_spans, last.axes, memory.shape))
    return last if is_whole and store.operands[0] is memory else None


def _filling(grid: Op) -> float | None:
    *before, last = grid.body.ops
    is_one_store = last.name == "store" and all(map(is_pure, before))
    return constant_of(Arranged.of(last.operands[1]).source) if is_one_store else None


class _Promoter(Rewriter):
    def __init__(self, slices: dict[Value, _Slice], fills: dict[Value, float]) -> None:
        super().__init__()
        self.slices, self.fills = slices, fills
        self.buffers: dict[Value, Value] = {}

    def promoted(self, grid: Op) -> Op:
        axes, self.location = [self.copy_axis(axis) for axis in grid.axes], grid.location
        with self.inside(loop_body(axes)) as body:
            for memory in self.slices:
                self._copy_in(memory)
            self.visit_all(grid.body.ops)
            for memory in (x for x in self.slices if x in written_memory(grid)):
                origin, extent = self._window(memory)
                self.store(memory, self.load(self.buffers[memory], [0] * memory.rank, extent), origin, extent)
        self.location = grid.location
        return self.grid(axes, body)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not (op.operands and (part := self.slices.get(memory := op.operands[0]))):
            return self.copy(op)
        origin = tuple(0 if i in part.owners else start for i, start in enumerate(self.mapped(op["origin"])))
        return self.copy(op, [self.buffers[memory], *(self[x] for x in op.operands[1:])], origin=origin)

    def _window(self, memory: Value) -> tuple[list[Size], list[Size | None]]:
        part = self.slices[memory]
        origin: dict[int, Size] = {i: self.mapped(axis.position.size) for i, axis in part.owners.items()}
        extent: dict[int, Size | None] = {i: minimum(memory.shape[i], most) for i, most in part.longest.items()}
        extent |= {i: self.mapped(axis.tile_size.size) if axis.tile_size else None for i, axis in part.owners.items()}
        return [origin.get(i, 0) for i in range(memory.rank)], [extent[i] for i in range(memory.rank)]

    def _copy_in(self, memory: Value) -> None:
        """A row takes an odd number of vectors, which spreads a column over the banks."""
        assert isinstance(memory.type, Memory) and memory.type.contiguous is not None
        part, (origin, extent), start = self.slices[memory], self._window(memory), [0] * memory.rank
        inner, vector = memory.type.contiguous, VECTOR_BYTES // memory.dtype.itemsize
        shape: Shape = tuple(part.longest.get(i, length or 1) for i, length in enumerate(extent))
        shape = replaced(shape, inner, round_up(part.longest[inner], vector) | vector)
        buffer = self.value("alloc_shared", [], replace(memory.type, shape=shape, aligned=True), offset=0)
        buffer.name, self.buffers[memory] = f"{memory.name}_held", buffer
        if part.is_padded:
            self.store(buffer, self.full(shape, self.const(0, memory.dtype)), start, shape)
        if memory in self.fills:
            tile = self.full(tuple(n for n in extent if n is not None), self.const(self.fills[memory], memory.dtype))
        else:
            tile = self.load(memory, origin, extent)
        self.store(buffer, tile, start, extent)
