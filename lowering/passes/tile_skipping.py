"""Makes a loop visit only the blocks in its list of visible tiles. See `ir/ops/tile_lists.py`.

The new loop counts through those blocks as if they lay end to end, and loads each tile's position. It is an ordinary
counted loop, so it is warp-specialized, pipelined and split like any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import INDEX, Function, Op, Range, Value
from tkdsl.ir.dtypes import bool_, int32, int64
from tkdsl.ir.ops.tile_lists import FULL_START, FULL_STOP, RANKS, TileList, list_start
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, as_symbol, at_most, ceil_divide, divisor, maximum, minimum
from tkdsl.lowering.rewriting import source_of


def skip_listed_tiles(function: Function, skips_padding: bool = False) -> Function | None:
    """A target that `skips_padding` does not split its loops, so its masks stay unless they are uniform."""
    if not any("tile_list" in op.attributes or op.name == "listed_mask" for op in function.body.walk()):
        return None
    return _Skipper(not skips_padding).run(function)


class _Visit(NamedTuple):
    """What the loop that is being copied knows of its tile."""

    margins: tuple[Size, ...]
    extents: dict[Size, Size]  # The tile's extent, and the same in terms of the new loop's own position.


def _lies_in_a_block(start: Size, size: Size, block: int) -> bool:
    return at_most(size, math.gcd(divisor(start), block))


class _Skipper(Rewriter):
    def __init__(self, splits_loops: bool) -> None:
        super().__init__()
        self.splits_loops = splits_loops
        self.current: _Visit | None = None

    def rewrite(self, op: Op) -> Sequence[Value]:
        visit = self.current
        if "tile_list" in op.attributes:
            return self._loop(op)
        if op.name == "listed_mask":
            if visit and op["uniform"]:
                return [self.full(op.result.shape, self.const(op["outcome"], bool_))]
            return self.copy(op, margins=visit.margins) if visit and visit.margins else [self[op.operands[0]]]
        if op.name == "mask" and visit and (extent := visit.extents.get(self.mapped(op["extent"]))) is not None:
            return self.copy(op, extent=extent)
        return self.copy(op)

    def _loop(self, op: Op) -> Sequence[Value]:
        tiles, span, outer = self.mapped(op["tile_list"]), self.mapped(op.axes[0].range), self.current
        step = span.step or 1
        own = (math.gcd(divisor(span.start), step), step, tiles.block)
        if all(_lies_in_a_block(*tile) for tile in (own, *tiles.others)):
            results = self._listed_loop(op, tiles, span, step)
        else:  # Only a pinned schedule has such tiles.
            self.current, results = None, self.copy(op)
            del self.block.ops[-1].attributes["tile_list"]
        self.current = outer
        return results

    def _listed_loop(self, op: Op, tiles: TileList, span: Range, step: int) -> Sequence[Value]:
        old, block = op.axes[0].position, tiles.block
        start, stop = (self._compacted(tiles, end) for end in (span.start, span.stop))
        # No position moves forwards, so the old end is still a bound. It shows which tiles of the grid are longest.
        axis = new_axis(replace(span, start=start, stop=minimum(stop, span.stop)), f"{old.name}_listed")
        at, margins = axis.position.size, list[Size]()
        if self.splits_loops:
            first, end = (self._entry(tiles, cell) * block for cell in (FULL_START, FULL_STOP))
            margins = [at - first, end - step - at]
        carried = [Value(value.type, value.name) for value in op.carried]
        with self.inside(loop_body([axis], carried)) as body:
            listed = self._entry(tiles, list_start(tiles.blocks) + at // block)
            position = self._within(self.index(listed * block + at % block, int32), span)
            for before, after in zip((old, *op.carried), (position, *carried)):
                self.bind(before, after)
            extents = {minimum(step, span.stop - position.size): minimum(step, stop - at)}
            self.current = _Visit(tuple(margins), extents if self.splits_loops else {})
            self.visit_all(op.body.ops)
        self.location = op.location
        return self.loop(axis, [self[value] for value in op.operands], body).results

    def _compacted(self, tiles: TileList, position: Size) -> Size:
        """Returns how many positions of visible blocks lie before `position`."""
        if position == 0:
            return 0
        block, length = tiles.block, tiles.blocks * tiles.block
        position = minimum(maximum(position, 0), length)
        before = self._entry(tiles, RANKS + position // block) * block
        if divisor(position) % block == 0:
            return before
        found = minimum(before + position % block, self._entry(tiles, RANKS + ceil_divide(position, block)) * block)
        return self._within(self.index(found, int32), Range(0, length + 1, divisor(found))).size

    def _entry(self, tiles: TileList, cell: Size) -> Size:
        row = as_symbol(tiles.row)
        first = source_of(row, "cast").producer if isinstance(row, Value) else None
        assert first is not None
        table, origin = first.operands[0], (*first["origin"][:-1], cell)
        return self._within(self.load(table, origin, [None] * table.rank), Range(0, tiles.blocks + 1)).size

    def _within(self, number: Value, span: Range) -> Value:
        """Returns `number` as a symbol whose range outlives later rewrites. Nothing folds an addition of 0."""
        return self.value("add", [self.cast(number, int64), self.index(0)], INDEX, within=span)
