"""Turns loops into whole-array math, whose gradient fusion tiles afresh, with an order that suits each result.

A result may not depend on a tile size that the program leaves open, so one tile may cover the whole range. A grid's
scalar axes are then batched, as by `vmap`. Tiled attention thus gets FlashAttention's backward pass, and needs no tape.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Tensor, Value
from tkdsl.ir.ops import is_guarded, written_memory
from tkdsl.ir.ops.concatenate import concatenate
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most, symbols
from tkdsl.lowering.autodiff.loops.separability import is_separable
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.batching import Batcher, CannotBatch
from tkdsl.lowering.passes.simplify import Simplifier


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


def _is_all_free(op: Op) -> bool:
    return all(x.name == "for" and _is_free(x, x.axes[0]) for x in op.body.walk() if x.regions)


class _Untiler(Simplifier):
    def __init__(self, function: Function, sizing: Sizing) -> None:
        super().__init__(written_memory(function.body))
        self.sizing, self.known = sizing, {*function.sizes, *function.parameters}
        self.staying: Op | None = None  # the grid being copied, if it stays a grid
        self.tested: dict[Size, bool] = {}  # whether each length is positive, in the branch being emitted

    def visit_all(self, ops: Sequence[Op]) -> None:
        """In a grid, a test for an empty range takes in the rest of its block, which analyses then see as a whole."""
        yields = bool(ops) and ops[-1].name == "yield"
        may_branch = self.staying and (yields or ops is self.staying.body.ops)
        for i, op in enumerate(ops):
            if may_branch and self._is_one_tile(op) and self._is_undecided(length := self._length(op.axes[0])):
                rest = ops[i:] if yields else [*ops[i:], Op("yield", [], {}, [])]
                results = self._branch(length, functools.partial(self.visit_all, rest))
                if yields:
                    self.add("yield", results)
                return
            self.visit(op)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "grid":
            if not self._raised(op):
                self.staying = op
                self.copy(op)
                self.staying = None
            return []
        if not self._is_one_tile(op):
            return super().rewrite(op)

        def body() -> list[Value]:
            for carried, value in zip(op.carried, op.operands):
                self.bind(carried, self[value])
            return self.inline(op.body)

        return self._one_tile(op.axes, [self[value] for value in op.operands], body)

    def _is_one_tile(self, op: Op) -> bool:
        """In a grid, pinned tiles are as good, and a loop within this one could not carry a value with a long axis."""
        if op.name != "for" or (self.staying and (op.axes[0].range.step or any(x.regions for x in op.body.ops))):
            return False
        return _is_free(op, op.axes[0]) and self._is_bounded(op.axes[0])

    def _length(self, axis: LoopAxis) -> Size:
        return self.mapped(axis.range.stop - axis.range.start)

    def _is_undecided(self, length: Size) -> bool:
        return length not in self.tested and not self._has_elements(length)

    def _branch(self, length: Size, emit: Callable[[], object]) -> list[Value]:
        """Emits the same ops twice: for a positive length, and for any other."""
        regions, location = [Block(), Block()], self.location
        for region, is_positive in zip(regions, (True, False)):
            self.tested[length] = is_positive
            with self.inside(region):
                emit()
        del self.tested[length]
        self.location = location
        test = self.elementwise("lt", self.index(0), self.index(length))
        return self.add("if", [test], [value.type for value in regions[0].yielded], regions).results

    def _one_tile(self, axes: Sequence[LoopAxis], skipped: list[Value], body: Callable[[], list[Value]]) -> list[Value]:
        """Emits one iteration that covers the axes. An empty range has none, and gives the values `skipped`."""
        if not axes:
            return body()
        span, position, size = axes[0]
        if self._is_undecided(length := self._length(axes[0])):
            return self._branch(length, lambda: self.add("yield", self._one_tile(axes, skipped, body)))
        if not self.tested.get(length, True):
            return skipped
        assert size
        self.bind(position, self.index(self.mapped(span.start)))
        self.bind(size, self.index(length))
        return self._one_tile(axes[1:], skipped, body)

    def _is_bounded(self, axis: LoopAxis) -> bool:
        """Fusion needs a bound for whatever it may store."""
        return known_bound(self._length(axis), True, self.known.__contains__) is not None

    def _has_elements(self, length: Size) -> bool:
        is_known = self.known.issuperset(symbols(length))
        return at_most(1, length) or (is_known and not self.sizing.likely_at_most(length, 0))

    def _raised(self, grid: Op) -> bool:
        """Emits the whole grid as array math, if it can."""
        tiled = [axis for axis in grid.axes if axis.tile_size]
        if not (all(_is_free(grid, axis) and self._is_bounded(axis) for axis in tiled) and _is_all_free(grid)):
            return False
        scalar = [self.copy_axis(axis) for axis in grid.axes if not axis.tile_size]
        with self.inside(loop_body(scalar)) as body:
            self._one_tile(tiled, [], lambda: self.visit_all(grid.body.ops) or [])
        try:
            for axis in reversed(scalar):
                if not self._has_elements(axis.range.trips) or any(op.regions for op in body.ops):
                    return False
                body = _Vectorizer.whole_axis(body, axis, self.written)
        except CannotBatch:
            return False
        self.block.ops += body.ops
        return True


class _Vectorizer(Batcher):
    """Batches straight-line code over a whole axis. Fusion will tile the result, so matmuls are simply batched."""

    @classmethod
    def whole_axis(cls, body: Block, old: LoopAxis, written: set[Value]) -> Block:
        start = old.range.start if old.range.step == 1 else 0
        count = old.range.stop - start if old.range.step == 1 else old.range.trips
        new = new_axis(Range(start, start + count, None, True))
        batcher = cls(old, new, written)
        batcher.visit_all(body.ops)
        assert new.tile_size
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

    def _capacity(self, old: Size) -> Size:
        if self.varies(size := self.mapped(old)):
            raise CannotBatch
        return size

    def _batch_dot(self, op: Op) -> Value:
        a, b, *addend = map(self._tile, op.operands)
        return self.dot(a, b, *addend, **op.attributes)

    def _batch_reshape(self, op: Op) -> Value:
        return self.value(
            "reshape", [self._tile(op.operands[0])], Tensor(op.result.dtype, self._shape(op.result.shape))
        )

    def _batch_concatenate(self, op: Op) -> Value:
        return concatenate(self, list(map(self._tile, op.operands)), op["axis"] + 1)

    def _batch_slice(self, op: Op) -> Value:
        origin, extent = self.mapped(op["origin"]), self.mapped(op["extent"])
        if any(self.varies(size) for size in (*origin, *extent) if size is not None):
            if op.operands[0] in self.batched or not self._window(op, op.result.shape):
                raise CannotBatch
            return self._batch_load(op)
        return self.load(self._tile(op.operands[0]), (0, *origin), (self.rows, *extent))
