"""Chooses which states of a loop are kept for its backward pass, and which are recomputed.

Reversing a loop tapes the state of each of its iterations. So every other policy is a rewrite of the loop. Nested in a
loop over chunks, it keeps one *checkpoint* for each chunk, and the states of one chunk at a time. With its chunks
unrolled, those states never leave the chip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tkdsl.ir.builder import Builder, as_size, loop_body, new_axis
from tkdsl.ir.core import INDEX, Block, Op, Range, Value, use_counts
from tkdsl.ir.ops import ENDLESS, is_guarded
from tkdsl.ir.sizes import Size, maximum, minimum
from tkdsl.lowering.autodiff.loops.costs import BACKWARD_WORK, LoopCosts
from tkdsl.lowering.autodiff.loops.tapes import STATES, LoopCopier, Replayer, Tapes
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import accumulates

MOST_UNROLLED_OPS = 400  # which bounds the compile time
WORTH_REWRITING = 0.9  # A rewrite has to cut the time to this share.
OPEN_LEVELS, OPEN_SLOTS = 2, (32, 8)  # for a loop with no known bound: levels of checkpoints, and how many in each


def needed_states(loop: Op) -> list[Value]:
    """The carried values that a backward pass may read. It does not read a sum that the loop only adds to."""
    uses = use_counts(loop.body)
    return [x for x, total in zip(loop.carried, loop.body.yielded) if not accumulates("sum", total, x, uses)]


class Checkpointer(Builder):
    """Plans the loops of one block. If that is in a grid, `copies` of it run, each with its own tapes."""

    def __init__(self, tapes: Tapes, costs: LoopCosts, copies: int | None) -> None:
        super().__init__()
        self.tapes, self.costs, self.copies, self.in_grid = tapes, costs, copies or 1, copies is not None

    def plan(self, block: Block) -> None:
        ops, block.ops, self.block = block.ops, [], block
        for op in ops:
            if op.name == "for" and STATES not in op.attributes:
                self.location = op.location
                self._plan(self._counted(op) if is_guarded(op) else op)
            else:
                self.append(op)

    def _plan(self, loop: Op, may_unroll: bool = True) -> None:
        (axis,), costs = loop.axes, self.costs
        state = sum(map(costs.nbytes, needed_states(loop)))
        if known_bound(axis.range.stop - axis.range.start, True, lambda x: self.tapes.knows(x.size)) is None:
            many, few = OPEN_SLOTS
            is_small = (
                OPEN_LEVELS * many * state * self.copies <= costs.typical(costs.given_bytes) + costs.chip.cache_bytes
            )
            self._define(loop, self._open(loop, many if is_small else few, OPEN_LEVELS if state else 0))
            return
        trips, sweep = costs.trips(axis), costs.seconds(loop) * self.copies
        tape, work = state * self.copies * trips, BACKWARD_WORK * sweep
        if tape > costs.chip.cache_bytes and not costs.assumptions.is_tiny():
            limit = WORTH_REWRITING * (work + costs.keeping(tape, work))
            count = self._unrollable(loop, state) if may_unroll else 1
            if count > 1 and work + costs.keeping(tape / count, work) < limit:
                self._unroll(loop, count)
                return
            count = 1 << trips.bit_length() // 2
            if (
                work
                + sweep
                + costs.keeping(tape / count, work)
                + trips / count * costs.keeping(tape * count / trips, work / trips * count)
                < limit
            ):
                self._define(loop, self._chunked(loop, count))
                return
        loop.attributes[STATES] = "taped"
        self.append(loop)

    def _define(self, loop: Op, results: Sequence[Value]) -> None:
        """Lets the loop that made `results` define those of `loop` instead."""
        made = self.block.ops.pop()
        assert made.results == list(results)
        self.append(replace(made, results=loop.results))

    def _emit(
        self,
        span: Range,
        initial: Sequence[Value],
        name: str,
        states: str,
        body: Callable[[Size, list[Value]], list[Value]],
    ) -> list[Value]:
        axis, carried = new_axis(span, name), [Value(value.type, value.name) for value in initial]
        with self.inside(loop_body([axis], carried)) as block:
            self.add("yield", body(axis.position.size, carried))
        loop = self.loop(axis, initial, block)
        loop.attributes[STATES] = states
        return loop.results

    def _part(self, loop: Op, start: Size, stop: Size, initial: Sequence[Value], states: str) -> list[Value]:
        results = part_of(LoopCopier(self.block), loop, start, stop, initial)
        self.block.ops[-1].attributes[STATES] = states
        return results

    def _chunked(self, loop: Op, count: int) -> list[Value]:
        span = loop.axes[0].range
        length = count * (span.step or 1)

        def chunk(start: Size, carried: list[Value]) -> list[Value]:
            return self._part(loop, start, minimum(start + length, span.stop), carried, "taped")

        return self._emit(Range(span.start, span.stop, length), loop.operands, "chunk", "taped", chunk)

    def _unrollable(self, loop: Op, state: int) -> int:
        """How many iterations can keep their states on chip."""
        if not self.in_grid or any(op.regions for op in loop.body.ops):
            return 1
        most = min(4 * self.costs.chip.longest_row // state, MOST_UNROLLED_OPS // len(loop.body.ops))
        return 1 << max(min(most, self.costs.trips(loop.axes[0])).bit_length() - 1, 0)

    def _unroll(self, loop: Op, count: int) -> None:
        """Whole chunks are unrolled, and a second loop runs the iterations that are left."""
        span = loop.axes[0].range
        step = span.step or 1
        chunks = maximum(span.stop - span.start, 0) // (count * step)

        def chunk(number: Size, carried: list[Value]) -> list[Value]:
            for i in range(count):
                copier = LoopCopier(self.block)
                copier.enter(loop, span.start + (number * count + i) * step, carried, is_full=True)
                carried = copier.inline(loop.body)
            return carried

        states = self._emit(Range(0, chunks), loop.operands, "chunk", "taped", chunk)
        self._plan(self.block.ops.pop(), may_unroll=False)
        start = span.start + chunks * count * step
        self._define(loop, self._part(loop, start, minimum(start + count * step, span.stop), states, "taped"))

    def _open(self, loop: Op, slots: int, levels: int) -> list[Value]:
        """Cuts a loop with no known bound into at most `slots` chunks, and those again. The last level recomputes."""
        whole = loop.axes[0].range
        step = whole.step or 1

        def quotient(size: Size, by: Size) -> Size:
            """Rounds up. It is a new symbol, since nested divisions would make every proof slow."""
            return as_size(self.elementwise("floordiv", self.index(size + by - 1), self.index(by)))

        def cut(start: Size, stop: Size, initial: Sequence[Value], levels: int) -> list[Value]:
            if not levels:
                return self._part(loop, start, stop, initial, "recomputed")
            length = maximum(quotient(stop - start, slots * step), 1) * step

            def chunk(number: Size, carried: list[Value]) -> list[Value]:
                first = quotient(number * length, 1) + start
                return cut(first, minimum(first + length, stop), carried, levels - 1)

            return self._emit(
                Range(0, minimum(quotient(stop - start, length), slots)), initial, "chunk", "taped", chunk
            )

        return cut(whole.start, whole.stop, loop.operands, levels)

    def _counted(self, loop: Op) -> Op:
        """Runs a `while`, or a loop that may `break`, and counts its iterations. Returns a replay of just those."""
        span, results = loop.axes[0].range, loop.results
        count, done = Value(INDEX, "count"), Value(INDEX, "trips")
        body = Block([*loop.body.arguments, count], loop.body.ops[:-1])
        with self.inside(body):
            self.add("yield", [*loop.body.yielded, self.elementwise("add", count, self.index(1))])
        attributes, ends = loop.attributes | {STATES: "passive"}, [*(Value(x.type, x.name) for x in results), done]
        self.append(Op("for", [*loop.operands, self.index(0)], attributes, ends, [body], loop.location))
        stop = span.start + done.size * (span.step or 1)
        part_of(
            Replayer(self.block),
            loop,
            span.start,
            stop if span.stop == ENDLESS else minimum(stop, span.stop),
            loop.operands,
        )
        return replace(self.block.ops.pop(), results=results)


def part_of(copier: LoopCopier, loop: Op, start: Size, stop: Size, initial: Sequence[Value]) -> list[Value]:
    """Emits a loop over a part of the range of `loop`, without its guard."""
    (old,) = loop.axes
    axis = copier.copy_axis(old._replace(range=replace(old.range, start=start, stop=stop)))
    for carried in loop.carried:
        copier.bind(carried, Value(carried.type, carried.name))
    with copier.inside(loop_body([axis], [copier[carried] for carried in loop.carried])) as body:
        copier.visit_all(loop.body.ops)
    copier.location = loop.location
    return copier.loop(axis, initial, body).results
