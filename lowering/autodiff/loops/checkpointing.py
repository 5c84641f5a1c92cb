"""Chooses which states of a loop are kept for its backward pass, and which are recomputed.

Reversing a loop tapes the state of each of its iterations. So every other policy is a rewrite of the loop. Nested in a
loop over chunks, it keeps one *checkpoint* for each chunk, and the states of one chunk at a time. If those
are few, they stay in cache or in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.builder import Builder, as_size, loop_body, new_axis
from tkdsl.ir.core import INDEX, Block, Op, Range, Value, use_counts
from tkdsl.ir.ops import ENDLESS, is_guarded
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, divide_up, maximum, minimum, symbols
from tkdsl.lowering.autodiff.loops.costs import BACKWARD_WORK, LoopCosts
from tkdsl.lowering.autodiff.loops.tapes import STATES, Replayer, Tapes, taped_dtype
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import accumulates

_AFFINE = ("add", "sub", "neg", "cast", "where", "arrange", "reshape", "slice", "store", "for", "yield")
WORTH_REWRITING = 0.9  # A rewrite has to cut the time to this share.
# A loop with no useful bound has this many levels of checkpoints. Each has many slots, unless the states are large.
OPEN_LEVELS, MANY_SLOTS, FEW_SLOTS = 2, 32, 8


def needed_states(loop: Op) -> list[Value]:
    """The carried values that a backward pass may read. It does not read a sum that the loop only adds to."""
    uses = use_counts(loop.body)
    return [x for x, total in zip(loop.carried, loop.body.yielded) if not accumulates("sum", total, x, uses)]


def is_linear(loop: Op) -> bool:
    """Whether all that depends on the states is affine in them. The recurrence of their cotangents then needs none."""
    dependent = forward_slice(loop.carried, [loop], inputs=lambda op: () if op.regions else op.operands)
    for op in loop.body.walk():
        count = sum(operand in dependent for operand in op.operands)
        is_first = op.name in ("div", "take") and op.operands[0] in dependent
        is_affine_in_one = count == 1 and (is_first or op.name in ("mul", "dot"))
        if count and not (op.name in _AFFINE or op.attributes.get("kind") == "sum" or is_affine_in_one):
            return False
    return True


def _has_constant_slopes(loop: Op, active: Collection[Value]) -> bool:
    """Whether it is linear, and only its initial states have gradients. Nothing will then read its tapes."""
    inner = set(loop.body.defined())
    outer = (x for op in loop.body.ops for x in op.free_values() if x not in inner)
    return not any(x in active for x in outer) and is_linear(loop)


class Policy(NamedTuple):
    seconds: float  # that keeping and recomputing the states takes
    chunk: int = 1  # the iterations from one checkpoint to the next


def best_policy(loop: Op, copies: int, costs: LoopCosts) -> Policy:
    """For a loop that runs `copies` times at once."""
    trips, sweep = costs.trips(loop.axes[0]), costs.seconds(loop) * copies
    sizes = (costs.count(math.prod(x.shape)) * taped_dtype(loop, x).itemsize for x in needed_states(loop))
    state, work = copies * sum(sizes), BACKWARD_WORK * sweep

    def chunked(chunk: int) -> Policy:
        count = trips / chunk
        within = count * costs.keeping(state * chunk, work / count)
        return Policy(sweep + costs.keeping(state * count, work) + within, chunk)

    plain = Policy(costs.keeping(state * trips, work))
    best = min((chunked(1 << bit) for bit in range(1, trips.bit_length() - 1)), default=plain)
    gains = work + best.seconds < WORTH_REWRITING * (work + plain.seconds)
    return best if gains and not costs.assumptions.is_tiny() else plain


class Checkpointer(Builder):
    """Plans the loops of one block. If that is in a grid, `copies` of it run, each with its own tapes."""

    def __init__(self, tapes: Tapes, costs: LoopCosts, copies: int = 1) -> None:
        super().__init__()
        self.tapes, self.costs, self.copies = tapes, costs, copies

    def plan(self, block: Block, active: Collection[Value]) -> None:
        ops, block.ops, self.block = block.ops, [], block
        for op in ops:
            if op.name == "for" and STATES not in op.attributes:
                self.location = op.location
                self._plan(self._counted(op) if is_guarded(op) else op, active)
            else:
                self.append(op)

    def _plan(self, loop: Op, active: Collection[Value]) -> None:
        if (chunk := self._chunk(loop)) is None:
            self._define(loop, self._open(loop))
        elif chunk > 1 and not _has_constant_slopes(loop, active):
            self.cut(loop, chunk)
        else:
            loop.attributes[STATES] = "taped"
            self.append(loop)

    def _state_bytes(self, loop: Op) -> int:
        return self.copies * sum(map(self.costs.nbytes, needed_states(loop)))

    def _chunk(self, loop: Op) -> int | None:
        """The iterations between checkpoints. A loaded range has to be planned for its bound, if that is of any use."""
        span, state = loop.axes[0].range, self._state_bytes(loop)
        if (longest := known_bound(span.stop - span.start, True, lambda symbol: self.tapes.knows(symbol.size))) is None:
            return None
        if not any(isinstance(x, Value) and x.producer for x in symbols(span.stop - span.start)):
            return best_policy(loop, self.copies, self.costs).chunk
        if self.costs.is_free(state * (most := divide_up(self.costs.count(longest), span.step or 1))):
            return 1
        root = 1 << most.bit_length() // 2
        return root if root <= MANY_SLOTS or self.costs.is_free(2 * root * state) else None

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
        results = part_of(Rewriter(self.block), loop, start, stop, initial)
        self.block.ops[-1].attributes[STATES] = states
        return results

    def cut(self, loop: Op, count: int) -> None:
        """Emits `loop` within a loop over chunks of `count` iterations."""
        span, self.location = loop.axes[0].range, loop.location
        length = count * (span.step or 1)

        def chunk(start: Size, carried: list[Value]) -> list[Value]:
            return self._part(loop, start, start + minimum(length, span.stop - start), carried, "taped")

        self._define(loop, self._emit(Range(span.start, span.stop, length), loop.operands, "chunk", "taped", chunk))

    def _open(self, loop: Op) -> list[Value]:
        """Cuts a loop with no useful bound into a few chunks at most, and those again. The last level recomputes."""
        (axis,), state = loop.axes, self._state_bytes(loop)
        slots = MANY_SLOTS if self.costs.is_free(OPEN_LEVELS * MANY_SLOTS * state) else FEW_SLOTS
        step = axis.range.step or 1

        def quotient(size: Size, by: Size) -> Size:
            """Rounds up. It is a new symbol, since nested divisions would make every proof slow."""
            return as_size(self.elementwise("floordiv", self.index(size + by - 1), self.index(by)))

        def cut(start: Size, stop: Size, initial: Sequence[Value], levels: int, trips: int) -> list[Value]:
            def chunk(number: Size, carried: list[Value]) -> list[Value]:
                first = quotient(start + number * length, 1)
                return cut(first, minimum(first + length, stop), carried, levels - 1, divide_up(trips, slots))

            if levels:
                length = maximum(quotient(stop - start, slots * step), 1) * step
                span = Range(0, minimum(quotient(stop - start, length), slots))
                results = self._emit(span, initial, "chunk", "taped", chunk)
            else:
                results = self._part(loop, start, stop, initial, "recomputed")
            self.block.ops[-1].attributes["typical_length"] = min(trips, slots) if levels else trips * step
            return results

        trips = loop.attributes.get("typical_length", step * self.costs.trips(axis)) // step
        return cut(axis.range.start, axis.range.stop, loop.operands, OPEN_LEVELS if state else 0, trips)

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
        self.block.ops[-1].attributes["typical_length"] = self.costs.trips(loop.axes[0]) * (span.step or 1)
        return replace(self.block.ops.pop(), results=results)


def part_of(copier: Rewriter, loop: Op, start: Size, stop: Size, initial: Sequence[Value]) -> list[Value]:
    """Emits a loop over a part of the range of `loop`, without its guard."""
    (old,) = loop.axes
    axis = copier.copy_axis(old._replace(range=replace(old.range, start=start, stop=stop)))
    for carried in loop.carried:
        copier.bind(carried, Value(carried.type, carried.name))
    with copier.inside(loop_body([axis], [copier[carried] for carried in loop.carried])) as body:
        copier.visit_all(loop.body.ops)
    copier.location = loop.location
    return copier.loop(axis, initial, body).results
