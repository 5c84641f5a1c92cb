"""Sorts rows that no tile can hold, in memory, by passes of a least-significant-digit radix sort.

A pass sorts each tile by one digit, scans the tiles' counts of each digit, and scatters each tile's runs to their
places (Satish, Harris and Garland, 2009). It needs no atomics, and its scatter is coalesced. Outside grids those steps
are launches, and inside one they are loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Tensor, Value
from tkdsl.ir.dtypes import DType, int64, uint32
from tkdsl.ir.ops.gather_scatter import gather, scatter
from tkdsl.ir.ops.scans import Combiner, Step, scan
from tkdsl.ir.ops.sorting import DIGIT_BITS, sort
from tkdsl.ir.sizes import Size, ceil_divide, divide_up
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.fusion.preprocess.grid_collapsing import as_loops
from tkdsl.lowering.fusion.sizing import Sizing

SHORTEST_TILE = 16
_SUM = Combiner((Step("add", uint32, (0, 1)),), (2,))


def sort_in_memory(op: Op, scratch: Scratch, sizing: Sizing, grid: Sequence[LoopAxis] | None = None) -> Block:
    """Returns the ops that replace a `sort`. `grid` has the axes of the grid that it lies in, if it lies in one."""
    sorter = _Sorter(op, scratch, sizing, grid)
    source, axis = op.operands[0], op["axis"]
    order = [*(i for i in range(source.rank) if i != axis), axis]
    sorter.append(sorter.words.store(moved := sorter.arrange(source, order), op.location))
    sorter.sort_rows()
    sorter.append(sorter.words.load(ordered := Value(moved.type), op.location))
    sorter.append(
        Op("arrange", [ordered], {"axes": tuple(map(order.index, range(source.rank)))}, op.results, [], op.location)
    )
    return sorter.block


class _Sorter(Builder):
    def __init__(self, op: Op, scratch: Scratch, sizing: Sizing, grid: Sequence[LoopAxis] | None) -> None:
        super().__init__()
        self.op, self.scratch, self.sizing, self.within, self.location = op, scratch, sizing, grid, op.location
        shape, self.dtype = op.result.shape, op.result.dtype
        self.rows, self.length = [n for axis, n in enumerate(shape) if axis != op["axis"]], shape[op["axis"]]
        self.tile = max(sizing.chip.longest_row // 8, SHORTEST_TILE)
        self.place_bits = (self.tile - 1).bit_length()
        self.digit_bits = min(DIGIT_BITS, self.place_bits)
        self.digits, self.tiles = 1 << self.digit_bits, ceil_divide(self.length, self.tile)
        self.words = self._buffer("words", self.dtype, self.length)

    def _buffer(self, name: str, dtype: DType, length: Size) -> Window:
        return self.scratch.allocate(name, dtype, [*self.rows, length], self.location, self.within or ())

    def sort_rows(self) -> None:
        """A row that is likely to fit one tile after all, though nothing proves it, is tested when it is sorted."""
        typical, longest = self.sizing.typical(self.length), self.sizing.chip.longest_sort(self.dtype.itemsize)
        tile = min(max(1 << (typical - 1).bit_length(), self.tile), longest)
        if self.sizing.fits(self.length, tile):
            self._in_one_tile(tile)
        elif self.sizing.is_known(self.length) or typical > longest:
            self._by_digits()
        else:
            with self.inside(Block()) as short:
                self._in_one_tile(tile)
                self.add("yield")
            with self.inside(Block()) as long:
                self._by_digits()
                self.add("yield")
            self.add("if", [self.elementwise("le", self.index(self.length), self.index(tile))], [], [short, long])

    @contextmanager
    def _each_tile(self, step: int) -> Iterator[tuple[Sequence[Size], Size, Size]]:
        """Yields the row, and the start and length of the tile."""
        axes = [
            *(new_axis(Range(0, n), "row") for n in self.rows),
            new_axis(Range(0, self.length, step, True), "words"),
        ]
        *row, start = (axis.position.size for axis in axes)
        assert axes[-1].tile_size
        with self.inside(loop_body(axes)) as body:
            yield row, start, axes[-1].tile_size.size
        if self.within is None:
            self.grid(axes, body)
        else:
            self.block.ops += as_loops(axes, body.ops, self.op)

    def _load(self, buffer: Window, row: Sequence[Size], start: Size, length: Size) -> Value:
        return self.load(buffer.memory, buffer.locate([*row, start]), [*[None] * (buffer.memory.rank - 1), length])

    def _store(self, buffer: Window, row: Sequence[Size], start: Size, tile: Value) -> None:
        self.store(buffer.memory, tile, buffer.locate([*row, start]), [*[None] * (buffer.memory.rank - 1), *tile.shape])

    def _indices(self, buffer: Window, row: Sequence[Size], positions: Value) -> list[Value]:
        *outer, first = map(self.index, buffer.locate([*row, 0]))
        return [*outer, self.elementwise("add", positions, first)]

    def _in_one_tile(self, tile: int) -> None:
        with self._each_tile(tile) as (row, start, length):
            words = self._load(self.words, row, start, length)
            self._store(self.words, row, start, sort(self, words, 0, self.op["count"], *self.op["key_bits"]))

    def _by_digits(self) -> None:
        runs = self._buffer("runs", self.dtype, self.length)
        ends, counts, totals = (self._buffer(x, uint32, self.tiles * self.digits) for x in ("ends", "counts", "totals"))
        low, high = self.op["key_bits"]
        passes = new_axis(Range(0, divide_up(high - low, self.digit_bits)), "digit")
        with self.inside(loop_body([passes])) as body:
            shift = low + passes.position.size * self.digit_bits
            self._sort_tiles(shift, runs, ends, counts)
            self.append(
                counts.load(each := Value(Tensor(uint32, (*self.rows, self.tiles * self.digits))), self.location)
            )
            self.append(totals.store(scan(self, [each], each.rank - 1, _SUM)[0], self.location))
            self._scatter_runs(shift, runs, ends, totals)
            self.add("yield")
        self.loop(passes, [], body)

    def _sort_tiles(self, shift: Size, runs: Window, ends: Window, counts: Window) -> None:
        """A tile's `ends` lie together. Its `counts` lie with those of the same digit, in the order of the result."""
        with self._each_tile(self.tile) as (row, start, length):
            words, bits = self._load(self.words, row, start, length), self.place_bits
            digits = self._with("shl", self._digits_of(words, shift), bits)
            places = self.elementwise("or", digits, self.cast(self.iota(0, length), uint32))
            places = sort(self, places, 0, length, bits, bits + self.digit_bits)
            self._store(runs, row, start, self._take(words, self._with("and", places, (1 << bits) - 1)))
            first, end = (self._count_below(places, self.iota(offset, self.digits)) for offset in (0, 1))
            self._store(ends, row, start // self.tile * self.digits, end)
            indices = self._indices(counts, row, self._by_digit(start))
            scatter(self, counts.memory, self.elementwise("sub", end, first), indices, None)

    def _count_below(self, places: Value, digits: Value) -> Value:
        """Binary search, for the number of a tile's words that have a smaller digit."""
        bound = self._with("shl", self.cast(digits, uint32), self.place_bits)
        count, length = self.full(digits.shape, self.const(0, uint32)), self.index(places.shape[0], uint32)
        for step in (1 << bit for bit in range(self.place_bits, -1, -1)):
            more = self._with("add", count, step)
            is_below = self.elementwise("lt", self._take(places, self._with("sub", more, 1)), bound)
            count = self.elementwise(
                "where", self.elementwise("and", self.elementwise("le", more, length), is_below), more, count
            )
        return count

    def _scatter_runs(self, shift: Size, runs: Window, ends: Window, totals: Window) -> None:
        """A run ends at `ends` in its tile, and at `totals` in its row."""
        with self._each_tile(self.tile) as (row, start, length):
            words = self._load(runs, row, start, length)
            in_row = gather(self, totals.memory, self._indices(totals, row, self._by_digit(start)), (self.digits,))
            moves = self.elementwise(
                "sub", in_row, self._load(ends, row, start // self.tile * self.digits, self.digits)
            )
            here = self.cast(self.iota(0, length), uint32)
            there = self.cast(self.elementwise("add", self._take(moves, self._digits_of(words, shift)), here), int64)
            scatter(self, self.words.memory, words, self._indices(self.words, row, there), None)

    def _by_digit(self, start: Size) -> Value:
        """Where the tile at `start` has its count of each digit."""
        firsts = self.elementwise("mul", self.iota(0, self.digits), self.index(self.tiles))
        return self.elementwise("add", firsts, self.index(start // self.tile))

    def _digits_of(self, words: Value, shift: Size) -> Value:
        shifted = self.elementwise("shr", words, self.index(shift, words.dtype))
        return self._with("and", self.cast(shifted, uint32), self.digits - 1)

    def _take(self, tile: Value, positions: Value) -> Value:
        return gather(self, tile, [self.cast(positions, int64)], positions.shape, padded=True)

    def _with(self, name: str, value: Value, number: int) -> Value:
        return self.elementwise(name, value, self.const(number, value.dtype))
