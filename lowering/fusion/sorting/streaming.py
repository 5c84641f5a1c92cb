"""Streams a `topk`: a loop carries the best k so far, and each tile's better elements replace the worst.

Elements are compared by their keys, of which the greatest is the best, and then by position.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import LoopAxis, Op, Range, Shape, Value
from tkdsl.ir.dtypes import SIGNED, bool_, int32, int64
from tkdsl.ir.ops import replaced
from tkdsl.ir.sizes import Size, bounds
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.loop_nests.nests import UserGrid
from tkdsl.lowering.fusion.sorting.keys import Keys


class Ranked(NamedTuple):
    keys: Value
    positions: Value


def stream_in_grid(op: Op) -> list[Op]:
    """Returns the ops that replace a `topk` inside a user's grid."""
    writer, source = _TopkBuilder(op), op.operands[0]
    for result, value in zip(op.results, writer.select([0] * source.rank, source.shape)):
        writer.append(Op("arrange", [value], {"axes": tuple(range(value.rank))}, [result], [], op.location))
    return writer.block.ops


def stream_rows(op: Op, scratch: Scratch) -> tuple[list[Op], dict[Op, UserGrid]]:
    """Returns the ops that replace a `topk` of a whole array, and their grid."""
    writer = _TopkBuilder(op)
    windows = [scratch.allocate("best", result.dtype, result.shape, op.location) for result in op.results]
    axes, origin, shape = writer.rows()
    with writer.inside(loop_body(axes)) as body:
        for window, value in zip(windows, writer.select(origin, shape)):
            writer.store(window.memory, value, origin, value.shape)
    held = {size for inner in body.walk() for value in inner.results for size in value.shape}
    grid = writer.grid(axes, body)
    loads = [window.load(result, op.location) for window, result in zip(windows, op.results)]
    return [grid, *loads], {grid: UserGrid(axes, held, streams=op.operands[0])}


class _TopkBuilder(Builder):
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.location, self.source, self.axis, self.k = op.location, op.operands[0], op["axis"], op["k"]
        self.length = self.source.shape[self.axis]
        dtype = self.source.dtype
        self.keys = Keys(dtype, *(SIGNED[dtype.itemsize] if dtype.is_float else dtype).limits, not op["largest"])
        self.position_dtype = int32 if bounds(self.length)[1] <= 1 << 30 else int64
        self.nowhere = self.position_dtype.limits[1]

    def with_axis(self, items: Sequence[Size], item: Size) -> Shape:
        return replaced(items, self.axis, item)

    def rows(self) -> tuple[list[LoopAxis], Shape, Shape]:
        """Returns a grid over the other axes, with the last one tiled, and the origin and shape of its windows."""
        others = [axis for axis, size in enumerate(self.source.shape) if axis != self.axis and size != 1]
        axes, origin, shape = [], list[Size]([0] * self.source.rank), list(self.source.shape)
        for other in others:
            tiled = other == others[-1]
            axis = new_axis(Range(0, shape[other], None if tiled else 1, tiled), "m" if tiled else "b")
            origin[other], shape[other] = axis.position.size, axis.tile_size.size if axis.tile_size else 1
            axes.append(axis)
        return axes, tuple(origin), tuple(shape)

    def select(self, origin: Sequence[Size], shape: Shape) -> tuple[Value, Value]:
        """Returns the values and their indices, for the rows of this window."""
        best = self._sorted(self._candidates(origin, shape))
        return self.keys.decode(self, best.keys), self.cast(best.positions, int64)

    def _candidates(self, origin: Sequence[Size], shape: Shape) -> Ranked:
        """Returns the best k, in no particular order."""
        shape = self.with_axis(shape, self.k)
        empty = Ranked(self.full(shape, self._lowest()), self._counting(self.nowhere - self.k, shape))
        axis = new_axis(Range(0, self.length, None, True), "k")
        assert axis.tile_size
        kept = Ranked(*(Value(value.type, name) for value, name in zip(empty, ("best", "where"))))
        with self.inside(loop_body([axis], kept)) as body:
            start = axis.position.size
            values = self.load(self.source, self.with_axis(origin, start), self.with_axis(shape, axis.tile_size.size))
            self.add(
                "yield", self._merged(kept, Ranked(self.keys.encode(self, values), self._counting(start, values.shape)))
            )
        return Ranked(*self.loop(axis, empty, body).results)

    def _merged(self, kept: Ranked, tile: Ranked) -> Ranked:
        """Merges a tile into the best k. The loop exits early, so most tiles cost only the search for their best."""
        best, worst = self._first(tile), self._last(kept)
        initial = [self._any(self._precedes(best, worst)), *best, *worst, *kept]
        carried, axis = [Value(value.type) for value in initial], new_axis(Range(0, self.k), "r")
        with self.inside(loop_body([axis], carried)) as body:
            best, worst, kept = (Ranked(*carried[i : i + 2]) for i in (1, 3, 5))
            shape = kept.keys.shape
            is_worst = self.elementwise("eq", kept.positions, self._along(worst.positions, shape))
            is_evicted = self.elementwise("and", is_worst, self._along(self._precedes(best, worst), shape))
            kept = self._inserted(kept, is_evicted, best)
            best, worst = self._first(tile, after=best), self._last(kept)
            self.add("yield", [self._any(self._precedes(best, worst)), *best, *worst, *kept])
        return Ranked(*self.loop(axis, initial, body, guarded=True).results[5:])

    def _sorted(self, tile: Ranked) -> Ranked:
        shape = self.with_axis(tile.keys.shape, self.k)
        initial = [*self._first(tile), *(self.full(shape, self.const(0, value.dtype)) for value in tile)]
        carried, axis = [Value(value.type) for value in initial], new_axis(Range(0, self.k), "r")
        with self.inside(loop_body([axis], carried)) as body:
            best, done = Ranked(*carried[:2]), Ranked(*carried[2:])
            here = self.elementwise("eq", self._counting(0, shape), self.index(axis.position.size, self.position_dtype))
            self.add("yield", [*self._first(tile, after=best), *self._inserted(done, here, best)])
        return Ranked(*self.loop(axis, initial, body).results[2:])

    def _inserted(self, kept: Ranked, where: Value, new: Ranked) -> Ranked:
        return Ranked(*(self.elementwise("where", where, self._along(x, old.shape), old) for x, old in zip(new, kept)))

    def _first(self, tile: Ranked, after: Ranked | None = None) -> Ranked:
        """Returns the best element of each row, or the best that ranks below `after`."""
        keys, positions, nowhere = *tile, self.const(self.nowhere, self.position_dtype)
        if after:
            remains = self._precedes(Ranked(*(self._along(x, keys.shape) for x in after)), tile)
            keys = self.elementwise("where", remains, keys, self._lowest())
            positions = self.elementwise("where", remains, positions, nowhere)
        return self._extreme("max", keys, "min", positions, nowhere)

    def _last(self, tile: Ranked) -> Ranked:
        return self._extreme("min", tile.keys, "max", tile.positions, self.const(-1, self.position_dtype))

    def _extreme(self, kind: str, keys: Value, tie_kind: str, positions: Value, ignored: Value) -> Ranked:
        key = self.reduce(kind, keys, [self.axis])
        tied = self.elementwise("where", self.elementwise("eq", keys, self._along(key, keys.shape)), positions, ignored)
        return Ranked(key, self.reduce(tie_kind, tied, [self.axis]))

    def _precedes(self, a: Ranked, b: Ranked) -> Value:
        tie, earlier = self.elementwise("eq", a.keys, b.keys), self.elementwise("lt", a.positions, b.positions)
        return self.elementwise("or", self.elementwise("lt", b.keys, a.keys), self.elementwise("and", tie, earlier))

    def _any(self, flags: Value) -> Value:
        return self.cast(self.reduce("max", self.cast(flags, int32), range(flags.rank)), bool_)

    def _along(self, per_row: Value, shape: Shape) -> Value:
        return self.arrange(per_row, [*range(self.axis), None, *range(self.axis, per_row.rank)], shape)

    def _counting(self, start: Size, shape: Shape) -> Value:
        positions = self.cast(self.iota(start, shape[self.axis]), self.position_dtype)
        return self.arrange(positions, [0 if axis == self.axis else None for axis in range(len(shape))], shape)

    def _lowest(self) -> Value:
        return self.const(0, self.keys.key_dtype)
