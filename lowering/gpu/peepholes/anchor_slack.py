"""Slack in an online softmax's anchor, as in FlashAttention-4: it moves only when the maximum has risen by a margin.

Nearly all rescalings are then by 1, and a warp skips them. The loop still carries the true maximum, and its sums move
to that afterwards. So nothing outside the loop can tell, be it a merge of parts or a statistic saved for a gradient.

The weights of a maximum then span a factor of 256. In float16 that lies above 1, where there is room, so nothing more
underflows. In bfloat16 it lies below 1, so no sum is larger than it would have been. The largest weight is no longer
exactly 1, and is rounded like any other. That would cost fp8 too much, so it gets no slack.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import bfloat16, float16, float32
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.peepholes.softmax_loops import SoftmaxLoop, softmax_loops
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.schedule import Schedule

MARGIN = 8  # in powers of two


def allows_slack(found: SoftmaxLoop) -> bool:
    return found.formats in ({float16}, {bfloat16}) and not found.has_factors


def slacken_anchors(consumer: Block, grid: Op, schedule: Schedule) -> None:
    if schedule.slack and (found := list(filter(allows_slack, softmax_loops(consumer)))):
        grid.attributes["has_slack"] = True
        rewrite_in_place(consumer, _Slackener(found))


class _Slackener(Rewriter):
    """What was a running maximum becomes the anchor, and the loop carries a new maximum beside it."""

    def __init__(self, found: Sequence[SoftmaxLoop]) -> None:
        super().__init__()
        self.found = {x.update: x for x in found}
        self.maxima: dict[Op, Value] = {}  # the latest, by their updates

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.found:
            return [self._next_anchor(self.found[op])]
        own = [x for x in self.found.values() if x.loop is op]
        return self._loop(op, own) if own else self.copy(op)

    def _next_anchor(self, found: SoftmaxLoop) -> Value:
        """The difference of two infinities is NaN, so the anchor follows a maximum that is not finite."""
        old = found.loop.carried[found.position]
        anchor, highest = self[old], next(self[x] for x in found.update.operands if x is not old)
        top = self.maxima[found.update] = self.elementwise("maximum", self.maxima[found.update], highest)
        margin, zero = self.const(MARGIN / found.slope, float32), self.const(0, float32)
        limit, moved = (margin, top) if float16 in found.formats else (zero, self.elementwise("add", top, margin))
        stays = self.elementwise("le", self.elementwise("sub", top, anchor), limit)
        return self.elementwise("where", stays, anchor, moved)

    def _loop(self, loop: Op, own: Sequence[SoftmaxLoop]) -> list[Value]:
        axis, carried = self.copy_axis(loop.axes[0]), [Value(x.type, x.name) for x in loop.carried]
        for old, new in zip(loop.carried, carried):
            self.bind(old, new)
        for found in own:
            anchor = carried[found.position]
            self.maxima[found.update], anchor.name = Value(anchor.type, anchor.name), "anchor"
        with self.inside(loop_body([axis], [*carried, *(self.maxima[x.update] for x in own)])) as body:
            self.add("yield", [*self.inline(loop.body), *(self.maxima[x.update] for x in own)])
        self.location = loop.location
        initial = [self[x] for x in (*loop.operands, *(loop.operands[found.position] for found in own))]
        results = list(self.loop(axis, initial, body, is_guarded(loop)).results)
        for found, top in zip(own, results[len(carried) :]):
            factor, results[found.position] = self._decay(results[found.position], top, found.slope), top
            for i, axes in found.sums.items():
                results[i] = self.elementwise("mul", results[i], self.arrange(factor, axes, results[i].shape))
        return results[: len(carried)]

    def _decay(self, anchor: Value, top: Value, slope: float) -> Value:
        exponent = self.elementwise("mul", self.elementwise("sub", anchor, top), self.const(slope, float32))
        is_there, one = self.elementwise("eq", anchor, top), self.const(1, float32)
        return self.elementwise("where", is_there, one, self.elementwise("exp2", exponent))
