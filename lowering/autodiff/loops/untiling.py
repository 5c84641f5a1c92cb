"""Turns loops into whole-array math, whose gradient fusion tiles afresh, with an order that suits each result.

A result may not depend on a tile size that the program leaves open, so one tile may cover the whole range. A grid's
scalar axes are then batched, as by `vmap`. Tiled attention thus gets FlashAttention's backward pass, and needs no tape.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Value
from tkdsl.ir.ops import is_guarded, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most, symbols
from tkdsl.lowering.autodiff.loops.separability import is_separable
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.parallelism.batching import CannotBatch
from tkdsl.lowering.passes.simplify import Simplifier
from tkdsl.lowering.vmap.arrays import ArrayBatcher


def untile(function: Function, sizing: Sizing) -> Function:
    return _Untiler(function, sizing).run(function)


def _is_free(loop: Op, axis: LoopAxis) -> bool:
    """Whether one tile may cover the axis. Not if the work outgrows the tile, as in chunked linear attention."""
    if not axis.tile_size or is_guarded(loop):
        return False
    if axis.range.step:
        return is_separable(loop, axis)

    def grows(size: Size) -> bool:
        return axis.tile_size in symbols(size) and axis.position not in symbols(size)

    for op, loops in loop.body.walk_with_loops():
        lengths = [inner.range.stop - inner.range.start for x in loops for inner in x.axes if not inner.tile_size]
        tiles = {inner.tile_size for x in loops for inner in x.axes if grows(inner.range.stop - inner.range.start)}
        for value in op.results:
            factors = [size for size in (*value.shape, *lengths) if grows(size) or not tiles.isdisjoint(symbols(size))]
            if len(factors) > 1:
                return False
    return True


class _Untiler(Simplifier):
    def __init__(self, function: Function, sizing: Sizing) -> None:
        super().__init__(written_memory(function.body))
        self.sizing, self.known = sizing, {*function.sizes, *function.parameters}
        self.keeps_loops = False  # in a grid that stays one, where fusion might store a long axis for every iteration

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "grid":
            if not self._raised(op):
                self.keeps_loops = True
                self.copy(op)
                self.keeps_loops = False
            return []
        if op.name != "for" or self.keeps_loops or not self._enter(op, op.axes[0]):
            return super().rewrite(op)
        for carried, value in zip(op.carried, op.operands):
            self.bind(carried, self[value])
        return self.inline(op.body)

    def _enter(self, loop: Op, axis: LoopAxis) -> bool:
        """Binds one tile that covers the axis, if that may stand for the loop. An empty range has no tile."""
        span = self.mapped(axis.range)
        if not (axis.tile_size and _is_free(loop, axis) and self._has_elements(span.stop - span.start)):
            return False
        self.bind(axis.position, self.index(span.start))
        self.bind(axis.tile_size, self.index(span.stop - span.start))
        return True

    def _has_elements(self, length: Size) -> bool:
        is_known = self.known.issuperset(symbols(length))
        return is_known and (at_most(1, length) or not self.sizing.likely_at_most(length, 0))

    def _raised(self, grid: Op) -> bool:
        """Emits the whole grid as array math, if it can."""
        scalar = [self.copy_axis(axis) for axis in grid.axes if not axis.tile_size]
        with self.inside(loop_body(scalar)) as body:
            if not all(self._enter(grid, axis) for axis in grid.axes if axis.tile_size):
                return False
            self.visit_all(grid.body.ops)
        if any(op.regions for op in body.ops):
            return False
        try:
            for axis in reversed(scalar):
                if not self._has_elements(axis.range.trips):
                    return False
                body = _Vectorizer.whole_axis(body, axis, self.written)
        except CannotBatch:
            return False
        self.block.ops += body.ops
        return True


class _Vectorizer(ArrayBatcher):
    """Batches straight-line code over a whole axis."""

    @classmethod
    def whole_axis(cls, body: Block, old: LoopAxis, written: set[Value]) -> Block:
        start = old.range.start if old.range.step == 1 else 0
        count = old.range.stop - start if old.range.step == 1 else old.range.trips
        new = new_axis(Range(start, start + count, None, True))
        assert new.tile_size
        batcher = cls(old, new.position.size, new.tile_size.size, written)
        batcher.visit_all(body.ops)
        whole = Rewriter(sizes={new.position: start, new.tile_size: count})
        whole.visit_all(batcher.block.ops)
        return whole.block

    def visit(self, op: Op) -> None:
        super().visit(op)
        if op.name in ("load", "store"):
            made = next(x for x in reversed(self.block.ops) if x.operands[:1] == op.operands[:1])
            if made.name == "scatter":  # The grid's windows are better than computed positions.
                raise CannotBatch
            if made.name == op.name:
                made.attributes.pop("padded", None)
                made.attributes |= {"padded": True} if op.attributes.get("padded") else {}

    def _batch_slice(self, op: Op) -> Value:
        if not any(self.varies(size) for size in self.mapped((*op["origin"], *op["extent"])) if size is not None):
            return super()._batch_slice(op)
        if op.operands[0] in self.batched or not self._window(op, op.result.shape):
            raise CannotBatch
        return self._batch_load(op)
