"""Works through a vast product a strip at a time, where wide products use it so that it would have to be stored.

The host loops over the strips. What is computed from them is either put in place or added up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Shape, Tensor, Value
from tkdsl.ir.ops import OPS, Effect, axis_map
from tkdsl.ir.sizes import Size, symbols
from tkdsl.lowering.dead_code import remove_dead_code
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.notes import StripNote, label
from tkdsl.lowering.fusion.sizing import Sizing

LONGEST_STRIP = 1024


class _Plan(NamedTuple):
    """`along` gives the axis of each array that the strips cut, or None for one that is a sum over it."""

    product: Value
    along: Mapping[Value, int | None]
    exits: Sequence[Op]  # whose results are needed whole

    @property
    def length(self) -> Size:
        return self.product.shape[self.along[self.product] or 0]


def strip_vast_products(block: Block, scratch: Scratch, sizing: Sizing) -> list[StripNote]:
    notes, step = [], min(LONGEST_STRIP, 4 * sizing.chip.longest_product_axis)

    def summed_volume(plan: _Plan) -> int:
        return sum(sizing.rounded_up(_volume(op.result)) for op in plan.exits if plan.along[op.result] is None)

    for op in [op for op in block.ops if op.name == "dot"]:
        if not scratch.known.issuperset(symbols(_volume(op.result))) or not sizing.is_vast(op.result):
            continue
        plans = [plan for axis in range(op.result.rank) if op in block.ops and (plan := _plan(op, axis, block.ops))]
        plans = [x for x in plans if _feeds_wide_product(x, sizing) and not sizing.likely_at_most(x.length, step)]
        if any(_apply(plan, block, step, scratch) for plan in sorted(plans, key=summed_volume)):
            notes.append(StripNote(label(op.result, op.location), op.location, step))
            remove_dead_code(block)
    return notes


def _volume(value: Value) -> Size:
    return math.prod(value.shape)


def _plan(product: Op, axis: int, ops: Sequence[Op]) -> _Plan | None:
    """Follows `axis` through all that is as large as the product, and through the statistics that feed that."""
    volume, large, reached = _volume(product.result), {product.result}, {product.result}
    after = []
    for op in ops[ops.index(product) + 1 :]:
        if not reached.isdisjoint(op.free_values() if op.regions else op.operands):
            after.append(op)
            reached.update(op.results)
            large.update(x for x in op.results if _volume(x) == volume and op.name != "dot")
    inside, needed = [], set[Value]()
    for op in reversed(after):
        if not (large.isdisjoint(op.free_values()) and needed.isdisjoint(op.results)):
            inside.append(op)
            needed.update(op.operands)
    along: dict[Value, int | None] = {product.result: axis}
    for op in reversed(inside):
        known = [(i, along[x]) for i, x in enumerate(op.operands) if x in along]
        if not OPS[op.name].axes or any(source is None for _, source in known):
            return None
        targets = {axis_map(op)[i][source] for i, source in known if source is not None}
        if len(targets) > 1 or (None in targets and op.name != "dot" and op.attributes.get("kind") != "sum"):
            return None
        along[op.result] = targets.pop()
    used = {x for op in after if op not in inside for x in op.free_values()}
    return _Plan(product.result, along, [op for op in reversed(inside) if op.result in used])


def _feeds_wide_product(plan: _Plan, sizing: Sizing) -> bool:
    """A narrow one holds its width whole, and computes each tile of its operand just once."""
    dots = [op for op in plan.exits if op.name == "dot"]
    widths = [op.result.shape[-1 if op.operands[0] in plan.along else -2] for op in dots]
    return not all(sizing.likely_at_most(width, sizing.chip.longest_product_axis) for width in widths)


def _apply(plan: _Plan, block: Block, step: int, scratch: Scratch) -> bool:
    """Put the loop where the last exit is, and after it whatever used the earlier ones, if that can move."""
    last = block.ops.index(plan.exits[-1])
    late, moved = {op.result for op in plan.exits}, []
    for op in block.ops[: last + 1]:
        if op.results and op.results[0] in plan.along:
            if any(value in late and value not in plan.along for value in op.inputs()):
                return False
        elif not late.isdisjoint(op.free_values()):
            if OPS[op.name].effect is not Effect.PURE:
                return False
            moved.append(op)
            late.update(op.results)
    loop = _Strips(plan, new_axis(Range(0, plan.length, step, True), "strip")).ops(scratch)
    before = [op for op in block.ops[:last] if op not in plan.exits and op not in moved]
    block.ops = [*before, *loop, *moved, *block.ops[last + 1 :]]
    return True


class _Strips(Builder):
    def __init__(self, plan: _Plan, axis: LoopAxis) -> None:
        super().__init__()
        assert axis.tile_size
        self.plan, self.axis, self.start, self.size = plan, axis, axis.position.size, axis.tile_size.size
        self.strips: dict[tuple[Value, int | None], Value] = {}

    def ops(self, scratch: Scratch) -> list[Op]:
        homes = {
            x.result: scratch.allocate("strips", x.result.dtype, x.result.shape, x.location) for x in self.plan.exits
        }
        self.location = self.plan.exits[-1].location
        for value in (value for value in homes if self.plan.along[value] is None):
            self.block.ops.append(homes[value].store(self.full(value.shape, self.const(0, value.dtype)), self.location))
        with self.inside(loop_body([self.axis])) as body:
            for value, home in homes.items():
                axis = self.plan.along[value]
                part, window = self._strip(value, axis), self._window(value.shape, axis)
                total = self.elementwise("add", self.load(home.memory, *window), part) if axis is None else part
                self.store(home.memory, total, *window)
            self.add("yield")
        self.loop(self.axis, [], body)
        return [*self.block.ops, *(home.load(value, self.location) for value, home in homes.items())]

    def _window(self, shape: Shape, axis: int | None) -> tuple[Shape, Shape]:
        origin = tuple(self.start if i == axis else 0 for i in range(len(shape)))
        return origin, tuple(self.size if i == axis else size for i, size in enumerate(shape))

    def _strip(self, value: Value, axis: int | None) -> Value:
        """Computed from strips in turn, if the whole is as large as the product."""
        if (value, axis) not in self.strips:
            op, (origin, shape) = value.producer, self._window(value.shape, axis)
            if op and OPS[op.name].axes and (value in self.plan.along or _volume(value) == _volume(self.plan.product)):
                sources = self._sources(op, axis)
                operands = [x if source is None else self._strip(x, source) for x, source in zip(op.operands, sources)]
                self.location = op.location
                strip = self.value(op.name, operands, Tensor(value.dtype, shape), **op.attributes)
            else:
                strip = self.load(value, origin, shape)
            self.strips[value, axis], strip.name = strip, value.name
        return self.strips[value, axis]

    def _sources(self, op: Op, axis: int | None) -> list[int | None]:
        """The axis of each operand that becomes `axis`, or that is summed over."""
        if axis is None and op.name == "reduce":
            return [self.plan.along[op.operands[0]]]
        return [targets.index(axis) if axis in targets else None for targets in axis_map(op)]
