"""Size queries for fusion's decisions. Each answer adds at most one guard to the compiled variant."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Sequence

from tkdsl.ir.assumptions import Assumptions, Guard
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import Size, Symbol, as_symbol, bounds, substitute, symbols
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.fusion.preprocess.wide_heads import heads_in
from tkdsl.lowering.passes.whole_axes import SMALLEST_CLASS, tile_sizes

THICKEST_BESIDE_HEADS = 32  # A tile size that the user has fixed any higher may leave no room for wide heads.
_STREAMED = ("load", "store", "reduce", "arrange", "const", "index", "iota", "expect", "yield")  # loops lose nothing


def element_count(value: Value) -> Size:
    return math.prod(value.shape)


def byte_count(value: Value) -> Size:
    return element_count(value) * value.dtype.itemsize


def _at_its_longest(size: Size, positions: Container[Symbol]) -> Size:
    """Bounds a size that changes from one iteration to the next, as those of `x[j:]` and `x[:j]` do."""
    bound = known_bound(size, True, lambda symbol: symbol not in positions)
    return size if bound is None else bound


def longest_in(grid: Op, size: Size) -> Size:
    """Bounds a size within `grid`. A tile whose size is open counts as 1, because a schedule can shrink it."""
    axes = [axis for op in grid.walk() for axis in op.axes]
    steps: dict[Symbol, Size] = {axis.tile_size: axis.range.step or 1 for axis in axes if axis.tile_size}
    return _at_its_longest(substitute(size, steps), {axis.position for axis in axes})


class Sizing:
    def __init__(self, function: Function, assumptions: Assumptions, chip: Chip) -> None:
        self.assumptions = assumptions
        self.chip = chip
        ends = [value for value in function.parameters if isinstance(value.type, Memory)] + function.body.yielded
        self.given_bytes: Size = sum(map(byte_count, ends))
        self._typical: dict[Size, int] = {}

    @functools.cached_property
    def _has_classes(self) -> bool:
        """Whether typical sizes are near the call's own. All of a tiny call's are the same."""
        return bool(self.assumptions.shapes) and not self.assumptions.is_tiny()

    def typical(self, size: Size) -> int:
        """Returns a positive value of `size` for cost models, which is the same for every call of this variant."""
        if size not in self._typical:
            self._typical[size] = max(self.assumptions.typical(size), 1)
        return self._typical[size]

    def largest(self, size: Size) -> int:
        """Returns the value of `size` when every length is at the top of its class."""
        known = (symbol for symbol in symbols(size) if symbol in self.assumptions.known)
        return max(self.assumptions.typical(size, {x: self.assumptions.class_of(x).high for x in known}), 1)

    def fits(self, size: Size, limit: int) -> bool:
        """Whether `size` is sure not to exceed `limit` in this variant, so that a tile may hold it whole."""
        return bounds(size)[1] <= limit or (self.is_known(size) and self.assumptions.is_at_most(size, limit))

    def is_known(self, size: Size) -> bool:
        """Whether a guard can decide questions about `size`."""
        return isinstance(size, int) or (self.assumptions.for_call and self.assumptions.peek(size) is not None)

    def is_short(self, lengths: Iterable[Size]) -> bool:
        """Whether a matmul's tiles may hold axes of these lengths whole."""
        return self.fits(math.prod(lengths), self.chip.longest_matmul_axis)

    def can_sort(self, length: Size, words: DType) -> bool:
        """Whether a tile may hold a row of this length whole to sort it."""
        return self.fits(length, self.chip.longest_sort(words.itemsize))

    def is_wide_head(self, length: Size, is_summed: bool = False) -> bool:
        """Whether only chained matmuls may hold this axis whole."""
        longest = self.chip.deepest_head if is_summed else self.chip.widest_head
        return not self.is_short([length]) and self.fits(length, longest)

    def has_room_for(self, heads: Sequence[Size], dtypes: Iterable[DType]) -> bool:
        """Whether the operands fit on chip, given each matmul's wide axes."""
        return all(dtype.itemsize <= 4 for dtype in dtypes) and self.fits(sum(heads), 2 * self.chip.deepest_head)

    def likely_at_most(self, size: Size, limit: int) -> bool:
        """Only for performance decisions. To add no variant, it judges all but the shortest lengths by their class."""
        if bounds(size)[1] <= limit:
            return True
        is_exact = (as_symbol(size) and limit < SMALLEST_CLASS) or not self._has_classes
        return self.assumptions.is_at_most(size, limit) if is_exact else self.assumptions.typical(size) <= limit

    def holds_row(self, length: Size) -> bool:
        """Whether to hold a row whole that loops could sweep instead."""
        return self.fits(length, self.chip.longest_row) and not self.assumptions.spans_many_doublings(length)

    def pads_little(self, lengths: Sequence[Size]) -> bool:
        """Whether a tile that holds all these axes, each up to a power of two, fits on chip and is over half full."""
        if not (self._has_classes and self.fits(volume := math.prod(lengths), self.chip.longest_row)):
            return False
        tops = (n if isinstance(n, int) else self.assumptions.size_class(n, SMALLEST_CLASS) for n in lengths)
        padded = math.prod(top or math.inf for top in tops)
        return padded <= self.chip.longest_row and not self.assumptions.is_at_most(volume, int(padded) // 2)

    def likely_short(self, length: Size) -> bool:
        return self.likely_at_most(length, self.chip.longest_matmul_axis)

    def rounded_up(self, size: Size) -> int:
        """Returns a positive estimate of `size` that is right to within a factor of 4."""
        is_exact = not (isinstance(size, int) or self._has_classes)
        coarse = self.assumptions.size_class(size, 4, ratio=4) if is_exact else None
        return coarse or max(self.assumptions.typical(size), 1)

    def equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal in this variant. If they are equal in this call, a guard makes them so."""
        guards = self.assumptions.guards
        if a == b or Guard(a, "==", b) in guards or Guard(b, "==", a) in guards:
            return True
        if self.is_known(a) and self.is_known(b) and self.assumptions.peek(a) == self.assumptions.peek(b):
            self.assumptions.require(a, "==", b)
            return True
        return False

    def divides(self, part: Size, whole: Size) -> bool:
        """Like `equal`, this adds a guard only if the answer is yes."""
        return self.is_known(part) and self.assumptions.peek(part) != 0 and self.equal(whole // part * part, whole)

    def figure(self, size: Size) -> int:
        """Returns the actual or a typical value of `size`. It adds no guard, so it is for reports only."""
        known = self.assumptions.peek(size)
        return self.assumptions.typical(size) if known is None else known

    def _wide_heads(self, ops: Sequence[Op]) -> set[Size]:
        """The axes to hold though they are not short, or each tile of one matmul would repeat the one before it."""
        dots = [op for op in ops if op.name == "dot"]
        fixed: dict[Size, int] = {a.tile_size.size: a.range.step or 1 for op in ops for a in op.axes if a.tile_size}
        heads: set[Size] = set()
        for width, depths in heads_in(ops[:1]):
            if width not in fixed and self.is_wide_head(width):
                heads.update([width], (n for n in depths if n not in fixed and self.is_wide_head(n, is_summed=True)))
        axes = [sizes for dot in dots if (sizes := {n for x in dot.operands for n in x.shape}) & heads]
        if not heads or any(fixed.get(n, 1) > THICKEST_BESIDE_HEADS for sizes in axes for n in sizes):
            return set()
        wide = [n for sizes in axes for n in sizes & heads]
        return heads if self.has_room_for(wide, (dot.operands[0].dtype for dot in dots)) else set()

    def long_axes(self, grid: Op) -> set[Size]:
        """Returns the sizes in a user's grid that no tile can hold whole."""
        ops = list(grid.walk())
        one_each = dict.fromkeys(tile_sizes(grid), 1)
        positions = {axis.position for op in ops for axis in op.axes}
        widest = self.chip.longest_matmul_axis
        has_matmul = any(op.name == "dot" for op in ops)
        streams = all(op.name in _STREAMED or OPS[op.name].elementwise for op in ops[1:])
        values = [value for op in ops for value in (*op.operands, *op.results) if not isinstance(value.type, Memory)]
        long: set[Size] = set()
        heads = self._wide_heads(ops) if has_matmul else set()
        for shape in dict.fromkeys(value.shape for value in values):
            room: Size = 1
            for size in reversed(shape):
                held = substitute(size, {symbol: 1 for symbol in symbols(size) if symbol in one_each})
                if held == 1 or size in long:
                    continue
                held = _at_its_longest(held, positions)
                alone = size in heads or self.fits(held, widest if has_matmul else self.chip.longest_row)
                alone = alone and (not streams or self.holds_row(held))
                if alone and (room == 1 or self.fits(room * held, widest**2 if has_matmul else self.chip.longest_row)):
                    room *= held
                else:
                    long.add(size)
        return long
