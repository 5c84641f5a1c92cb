"""Dependence tests: whether two accesses to one array can touch the same element. "Yes" means only that they may."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.value_ranges import RangeAnalysis, ends_of
from tkdsl.ir.core import INDEX, Block, LoopAxis, Op, Range, Value
from tkdsl.ir.ops import INDEXED, OPS, WINDOWED, Effect, is_guarded, reads_memory, written_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size, Symbol, at_most, minimum, minimum_parts, substitute, symbols
from tkdsl.lowering.autodiff.data_movement import as_linear
from tkdsl.lowering.fusion.sizing import Sizing

Renaming = Mapping[Symbol, Size]


class Access(NamedTuple):
    op: Op
    within: tuple[Op, ...]  # the loops, grids and branches around it, outermost first
    order: int  # its place in the program's text
    spans: list[tuple[Size, Size] | None]  # its first and last position along each axis, where they are known

    @property
    def writes(self) -> bool:
        return OPS[self.op.name].effect is Effect.WRITE

    @property
    def axes(self) -> list[LoopAxis]:
        return [axis for op in self.within for axis in op.axes]


def accesses_in(ops: Sequence[Op], sources: Collection[Value]) -> dict[Value, list[Access]]:
    """The loads, stores, slices, gathers and scatters of each of `sources`."""
    found: dict[Value, list[Access]] = defaultdict(list)
    order = itertools.count()

    def visit(ops: Sequence[Op], within: tuple[Op, ...]) -> None:
        for op in ops:
            if op.name in WINDOWED + INDEXED and op.operands[0] in sources:
                found[op.operands[0]].append(Access(op, within, next(order), _spans(op)))
            for region in op.regions:
                visit(region.ops, (*within, op))

    visit(ops, ())
    return found


def _spans(op: Op) -> list[tuple[Size, Size] | None]:
    if "bits" in op.attributes:
        return []
    if op.name in WINDOWED:
        return [(start, start if n is None else start + n - 1) for start, n in zip(op["origin"], op["extent"])]
    ends = (ends_of(index) or RangeAnalysis().of(index) for index in indices_of(op))
    return [None if x.low is None or x.high is None else (x.low, x.high) for x in ends]


def _are_apart(a: Access, b: Access, renaming: Renaming) -> bool:
    """`renaming` says in which iteration `b` runs."""
    for ours, theirs in zip(a.spans, b.spans):
        if ours and theirs:
            first, last = (substitute(end, renaming) for end in theirs)
            if at_most(ours[1] + 1, first) or at_most(last + 1, ours[0]):
                return True
    return False


def _later_iteration(loop: Op, later: LoopAxis, same: Collection[LoopAxis] = ()) -> Renaming:
    """Renames the symbols of `loop` for an iteration that is further along one axis, and alike along the `same`."""
    renaming: dict[Symbol, Size] = {}
    varying, written = set[Value](), written_memory(loop)

    def rename(value: Value) -> None:
        varying.add(value)
        if value.type == INDEX and value not in renaming:
            low, high = (None if end is None else substitute(end, renaming) for end in (value.low, value.high))
            renaming[value] = Symbol(value.name, low, high).size

    def visit(block: Block) -> None:
        for op in block.ops:
            fixed = {value for axis in op.axes if axis in same for value in (axis.position, axis.tile_size)}
            for region in op.regions:
                for argument in (argument for argument in region.arguments if argument not in fixed):
                    rename(argument)
                visit(region)
            if op.regions or not varying.isdisjoint(op.inputs()) or (reads_memory(op) and op.operands[0] in written):
                for result in op.results:
                    rename(result)

    step = later.range.step or (later.tile_size.size if later.tile_size else 1)
    renaming[later.position] = later.position.size + step + Symbol("gap", 0).size
    visit(Block(ops=[loop]))
    return renaming


def may_follow(a: Access, b: Access) -> bool:
    """Whether `b` may touch an element after `a` has. In a grid, what is written belongs to one iteration."""
    loops = (ours for ours, theirs in zip(a.within, b.within) if ours is theirs and ours.name == "for")
    if not all(_are_apart(a, b, _later_iteration(loop, loop.axes[0])) for loop in loops):
        return True
    return b.order > a.order and not _are_apart(a, b, {})


def sharing_axes(grid: Op, reads: Sequence[Access], single: Sequence[LoopAxis]) -> list[LoopAxis]:
    """The axes of `grid` such that two iterations which read one element differ along these alone.

    The axes that are `single` have only one iteration.
    """
    owned = list(single)
    for axis in grid.axes * 2:  # An axis may part the iterations only where a later one is the same.
        if axis not in owned:
            renaming = _later_iteration(grid, axis, owned)
            if all(_are_apart(a, b, renaming) for a, b in itertools.product(reads, reads)):
                owned.append(axis)
    if len(owned) < len(grid.axes) and any(_lie_within(reads, span) for span in _claimed_ranges(grid, owned)):
        return []
    return [axis for axis in grid.axes if axis not in owned]


def _claimed_ranges(grid: Op, same: Collection[LoopAxis]) -> Iterator[Range]:
    """Ranges that an iteration stores all along, as a packed sequence is. Two iterations that are alike along the
    `same` axes would race if theirs overlapped."""
    differing = set(grid.body.defined()) - {value for axis in same for value in (axis.position, axis.tile_size)}
    for loop in (op for op in grid.body.ops if op.name == "for" and not is_guarded(op)):
        ((span, position, size),) = loop.axes
        own, inner = (position.size, size and size.size), {x for block in loop.body.blocks() for x in block.defined()}
        stores = (op for op in loop.body.ops if op.name == "store" and not op.attributes.get("padded"))
        for windows in ([*zip(op["origin"], op["extent"])] for op in stores if size or span.step == 1):
            others = {x for window in windows if window != own for end in window for x in symbols(end or 0)}
            if own in windows and others.isdisjoint(differing | inner):
                yield span


def _lie_within(reads: Sequence[Access], span: Range) -> bool:
    def is_inside(ends: tuple[Size, Size] | None) -> bool:
        if ends is None or not at_most(span.start, ends[0]):
            return False
        return all(at_most(ends[1] + 1, stop) for stop in minimum_parts(span.stop))

    return any(all(map(is_inside, along)) for along in zip(*(read.spans for read in reads)))


def may_repeat(op: Op) -> bool:
    """Whether a gather may read one element several times."""
    if op.name in WINDOWED:
        return False
    stepped = {line.axis for index in indices_of(op) if (line := as_linear(index))}
    return any(size != 1 and axis not in stepped for axis, size in enumerate(op.result.shape))


def covers(access: Access, besides: Collection[LoopAxis], sizing: Sizing) -> bool:
    """Whether the executions of a window access are sure to touch every element of its array between them.

    That has to hold in each iteration along the axes `besides`.
    """
    op, axes = access.op, [axis for axis in access.axes if axis not in besides]
    if op.name not in WINDOWED or any(outer.name == "if" or is_guarded(outer) for outer in access.within):
        return False
    for start, length, size in zip(op["origin"], op["extent"], op.operands[0].shape):
        axis = next((axis for axis in axes if start == axis.position.size), None)
        if axis:
            is_dense = length == axis.tile_size.size if axis.tile_size else axis.range.step == (length or 1)
            axes.remove(axis)
            while outer := next((outer for outer in axes if _is_chunk_of(axis, outer)), None):
                axes.remove(axis := outer)
            if not (is_dense and axis.range.start == 0 and sizing.equal(axis.range.stop, size)):
                return False
        elif start != 0 or not sizing.equal(1 if length is None else length, size):
            return False
    return all(sizing.fits(axis.range.start + 1 - axis.range.stop, 0) for axis in axes)  # None of the rest is empty.


def _is_chunk_of(inner: LoopAxis, outer: LoopAxis) -> bool:
    start, step = outer.position.size, outer.range.step or 1
    ends = start + minimum(step, outer.range.stop - start), minimum(start + step, outer.range.stop)
    return inner.range.start == start and inner.range.stop in ends
