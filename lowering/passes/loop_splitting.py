"""Loop splitting (index-set splitting): peels off a loop's edge tiles, so that interior tiles run without masks.

Padding masks, index comparisons (causal, sliding-window) and the masks of a list of tiles are treated alike: each is
redundant wherever an affine condition on the loop's position holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.builder import constant_of, loop_body, new_axis
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most, ceil_divide, maximum, minimum, minimum_parts, symbols, terms
from tkdsl.lowering.passes.dce import rewrite_in_place


@dataclass(frozen=True)
class _RedundantMask:
    """Where all `margins` are non-negative, `op` is a mask with no effect or a comparison that gives `outcome`."""

    op: Op
    margins: list[Size]
    outcome: bool = True


def _comparisons(condition: Value, wanted: bool) -> Iterator[_RedundantMask]:
    op = condition.producer
    if op and op.name in ("arrange", "not", "and" if wanted else "or"):
        for operand in op.operands:
            yield from _comparisons(operand, wanted != (op.name == "not"))
    elif op and op.name in ("lt", "le") and condition.rank:
        a, b = map(affine_of, op.operands if wanted else op.operands[::-1])
        if a and b:
            strict = (op.name == "lt") == wanted
            yield _RedundantMask(op, minimum_parts(b.plus(a, -1).least(condition.type.static_shape) - strict), wanted)


def _candidates(loop: Op) -> Iterator[_RedundantMask]:
    for op in loop.body.walk():
        if op.name == "mask":
            yield _RedundantMask(op, minimum_parts(op["extent"] - op.result.shape[op["axis"]]))
        elif op.name == "listed_mask":
            yield _RedundantMask(op, list(op["margins"]), op["outcome"])
        elif op.name == "where":  # The interior is where it selects the operand that is not a constant.
            yield from _comparisons(op.operands[0], constant_of(op.operands[1]) is None)


def _is_sweep(op: Op) -> bool:
    """A loop over the slices of one tile is part of the iteration that holds it."""
    return op.name == "for" and "slices" not in op.attributes


def split_loops(consumer: Block) -> None:
    rewrite_in_place(consumer, _LoopSplitter())


class _LoopSplitter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.vanished: dict[Op, bool] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.vanished and op.name == "mask":
            return [self[op.operands[0]]]
        if op in self.vanished:
            return [self.full(op.result.shape, self.const(self.vanished[op], bool_))]
        if op.name == "listed_mask":
            return [self[op.operands[0]]]
        if not _is_sweep(op) or any(map(_is_sweep, op.body.walk())):
            return self.copy(op)
        vanishing, lows, highs = self._interior(op)
        span = self.mapped(op.axes[0].range)
        assert span.step is not None
        if not vanishing or at_most(span.stop - span.start, span.step):
            return self.copy(op)

        def next_position(start: Size, bound: Size, step: int = span.step) -> Size:
            return start + ceil_divide(maximum(bound - start, 0), step) * step

        first = next_position(span.start, maximum(span.start, *lows))
        stop = minimum(span.stop, *highs)
        carried = [self[value] for value in op.operands]
        if lows:
            carried = self._part(op, span.start, minimum(first, span.stop), carried, {})
        carried = self._part(op, first, stop, carried, vanishing)
        return self._part(op, next_position(first, stop), span.stop, carried, {}) if highs else carried

    def _interior(self, loop: Op) -> tuple[dict[Op, bool], list[Size], list[Size]]:
        """Returns the ops that can be removed, and the bounds `low <= position < high` within which they all can."""
        position = loop.axes[0].position
        varying = {value for block in loop.body.blocks() for value in block.defined()}
        vanishing, lows, highs = {}, [], []
        invariant: dict[Op, list[Size]] = {}
        for candidate in _candidates(loop):
            open_margins = [margin for margin in candidate.margins if not at_most(0, margin)]
            slopes = [dict(terms(margin)).get(position, 0) for margin in open_margins]
            rests = [margin - position.size * slope for margin, slope in zip(open_margins, slopes)]
            if not varying.isdisjoint(symbol for rest in rests for symbol in symbols(rest)):
                continue
            if candidate.op.name == "mask" and open_margins and not any(slopes) and all(map(symbols, rests)):
                invariant[candidate.op] = rests
            elif all(slopes):
                vanishing[candidate.op] = candidate.outcome
                lows += [ceil_divide(-self.mapped(rest), k) for rest, k in zip(rests, slopes) if k > 0]
                highs += [self.mapped(rest) // -k + 1 for rest, k in zip(rests, slopes) if k < 0]
        if highs and any(op.name in ("dot", "read_slot") for op in loop.body.ops):
            # Loop unswitching: the grid's ragged tiles run all their iterations in the last loop, which has every mask.
            stop = self.mapped(loop.axes[0].range.stop)
            highs += [stop * minimum(maximum(self.mapped(x) + 1, 0), 1) for rests in invariant.values() for x in rests]
            vanishing |= dict.fromkeys(invariant, True)
        return vanishing, lows, highs

    def _part(self, loop: Op, start: Size, stop: Size, initial: list[Value], vanished: dict[Op, bool]) -> list[Value]:
        old = loop.axes[0]
        axis = new_axis(replace(old.range, start=start, stop=stop), old.position.name)
        carried = [Value(value.type, value.name) for value in loop.carried]
        for before, after in zip((old.position, *loop.carried), (axis.position, *carried)):
            self.bind(before, after)
        self.vanished = vanished
        with self.inside(loop_body([axis], carried)) as body:
            self.visit_all(loop.body.ops)
        self.vanished, self.location = {}, loop.location
        results = self.loop(axis, initial, body, is_guarded(loop)).results
        for result, inner in zip(results, carried):
            result.name = inner.name
        return results
