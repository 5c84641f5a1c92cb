"""What every way of splitting a reduction shares: which loops to split, each part's chunk, and the loop that merges."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.builder import Builder, constant_of, loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Value
from tkdsl.ir.ops import has_side_effects, written_memory
from tkdsl.ir.ops.counters import counters_in
from tkdsl.ir.ops.merges import chunked_loops, merge_of, mergeable_loops
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, ceil_divide, maximum, minimum, symbols

GRANULE = 128  # Until tile sizes are chosen, a chunk holds a whole number of tiles of up to this size.
PartLoader = Callable[[Value, Size, Size | None], Value]  # of a state: from this part on, so many or only the one


class Division(NamedTuple):
    """A grid's body, divided between what every part runs and what runs once the parts are merged."""

    loops: list[Op]  # the ones that are split
    shared: list[Op]  # those loops, and all that comes before them
    final: list[Op]

    @property
    def states(self) -> list[Value]:
        return [state for loop in self.loops for state in merge_of(loop).states(loop.results)]


def main_branch(grid: Op) -> Block | None:
    """The branch that has the grid's mergeable loops, if it ends by testing something, such as for an empty sequence.

    Every part can make that test for itself, as long as nothing before it writes, and the other branch writes nothing
    that is read before it.
    """
    *before, last = grid.body.ops or [grid]
    if last.name != "if" or any(has_side_effects(op) or "merge" in op.attributes for op in before):
        return None
    read = {value for op in before for value in op.free_values()}
    for main, other in (last.regions, last.regions[::-1]):
        if any("merge" in op.attributes for op in main.ops) and read.isdisjoint(written_memory(other)):
            return main
    return None


def along_main_branch(grid: Op) -> Op:
    """A view of the grid, for analysis only, in which that branch is always taken."""
    if not (main := main_branch(grid)):
        return grid
    return replace(grid, regions=[Block(grid.body.arguments, [*grid.body.ops[:-1], *main.ops[:-1]])])


def divide(grid: Op, loop: Op) -> Division | None:
    """Splits `loop`, and with it each other loop of the grid that can be merged at the same time."""
    if counters_in(grid) or loop not in (candidates := separable_loops(grid)):
        return None
    facts = {op: _Facts.of(op) for op in grid.body.ops}
    found = _divided(facts, [loop])
    for other in candidates:
        if found and other is not loop:
            found = _divided(facts, [*found.loops, other]) or found
    return found


def separable_loops(grid: Op) -> list[Op]:
    """The mergeable loops that write only memory which nothing else in the grid touches."""
    if not (loops := mergeable_loops(grid)):
        return []
    users = Counter(value for outer in grid.body.ops for value in {x for op in outer.walk() for x in op.operands})
    return [loop for loop in loops if all(users[memory] == 1 for memory in written_memory(loop))]


class _Facts(NamedTuple):
    inputs: list[Value]
    has_effects: bool
    is_named: bool  # A schedule knows tiles and matmuls by their order, so these cannot move.

    @staticmethod
    def of(op: Op) -> _Facts:
        return _Facts(op.free_values(), has_side_effects(op), any(x.axes or x.name == "dot" for x in op.walk()))


def _divided(facts: Mapping[Op, _Facts], loops: Collection[Op]) -> Division | None:
    ops = list(facts)
    end = max(map(ops.index, loops)) + 1
    division, late = Division([], [], []), set[Value]()  # values, and memory, that only the merged states can have
    for op in ops[:end]:
        is_late = not late.isdisjoint(facts[op].inputs)
        if op in loops:
            if is_late:
                return None
            division.loops.append(op)
            late.update(op.results)
        elif is_late or facts[op].has_effects:
            if facts[op].is_named:
                return None
            division.final.append(op)
            late.update(op.results, written_memory(op))
            continue
        division.shared.append(op)
    division.final.extend(ops[end:])
    return division


def parts_in_batch(function: Function, loops: Sequence[Op], most: Size, shortest: int) -> Size:
    """In a batch, a call with a short loop gets fewer parts, and leaves the other blocks to the other calls."""
    spans = [loop.axes[0].range for loop in loops]
    lengths = [span.stop - span.start for span in spans]
    if not (function.in_batches and all(set(symbols(length)) <= set(function.sizes) for length in lengths)):
        return most
    return minimum(most, maximum(1, *(ceil_divide(length, max(shortest, 1)) for length in lengths)))


class Chunker(Rewriter):
    """Copies ops, and cuts each of `loops` down to chunk `number` of `count`. `steps` has the known tile sizes."""

    def __init__(self, loops: Sequence[Op], number: Size, count: Size, steps: Mapping[Symbol, int]) -> None:
        super().__init__()
        self.loops, self.number, self.count = loops, number, count
        self.granules: dict[Value, int] = {}  # by the position of each outermost chunked loop
        self.outermost: dict[Value, Value] = {}  # that position, by the position of each loop within
        for first, *inner in ([op.axes[0] for op in chunked_loops(loop)] for loop in loops):
            self.granules[first.position] = self.granule([first, *inner][-1], steps)
            self.outermost |= {axis.position: first.position for axis in inner}
        self.ends: dict[Value, Size] = {}

    @staticmethod
    def granule(axis: LoopAxis, steps: Mapping[Symbol, int] | None = None) -> int:
        """Chunks start at multiples of this, so that tiles keep their boundaries."""
        known = steps.get(axis.tile_size) if steps and axis.tile_size else None
        return axis.range.step or known or math.lcm(GRANULE, axis.range.multiple_of)

    def is_first(self) -> Value:
        return self.elementwise("eq", self.index(self.number), self.index(0))

    def share(self, granules: Size) -> tuple[Size, Size]:
        """Where this part's chunk starts and stops, among so many granules. It may stop beyond them."""
        each = ceil_divide(granules, self.count)
        return minimum(self.number * each, granules), (self.number + 1) * each

    def chunk(self, axis: LoopAxis) -> Range:
        span, granule = self.mapped(axis.range), self.granules[axis.position]
        first, end = self.share(maximum(ceil_divide(span.stop - span.start, granule), 0))
        stop = self.ends[axis.position] = minimum(span.start + end * granule, span.stop)
        return replace(span, start=span.start + first * granule, stop=stop)

    def initial(self, loop: Op) -> list[Value]:
        """Only the first part starts from the loop's own initial states."""
        merge, initial = merge_of(loop), [self[value] for value in loop.operands]
        for i, empty in enumerate(merge.empty(self, merge.states(initial))):
            if constant_of(initial[i]) != constant_of(empty):
                initial[i] = self.elementwise("where", self.is_first(), initial[i], empty)
        return initial

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        results = self.copy(op, self.initial(op))
        self.block.ops[-1].attributes["divided"] = True
        return results

    def copy_axis(self, old: LoopAxis) -> LoopAxis:
        span = self.chunk(old) if old.position in self.granules else self.mapped(old.range)
        if old.position in self.outermost:
            span = replace(span, stop=minimum(self.ends[self.outermost[old.position]], span.stop))
        new = new_axis(span, old.position.name)
        self.bind(old.position, new.position)
        if old.tile_size and new.tile_size:
            self.bind(old.tile_size, new.tile_size)
        return new


def merge_parts(builder: Builder, loop: Op, results: Sequence[Value], parts: Range, load: PartLoader) -> list[Value]:
    """Emits a loop that merges the parts in order, a step of `parts` at a time. `results` are one part's own."""
    merge, axis = merge_of(loop), new_axis(parts, "part")
    states, first = merge.states(results), axis.position.size
    initial, carried = merge.empty(builder, states), [Value(state.type, state.name) for state in states]
    with builder.inside(loop_body([axis], carried)) as body:
        if axis.tile_size:
            count: Size | None = axis.tile_size.size
        else:
            count = None if parts.step == 1 else minimum(parts.step or 1, parts.stop - first)
        loaded = [load(state, first, count) for state in states]
        builder.add("yield", merge.build(builder, [*carried, *merge.parameters(results)], loaded))
    return builder.loop(axis, initial, body).results if states else []
