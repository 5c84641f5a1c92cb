"""Radix selection: where only the first words of a tile's sort are wanted, it finds them, and sorts just those.

The last wanted key is found two bits at a time, from a histogram of the keys that match it so far. A scan then numbers
the words that are kept, and each place of a shorter tile fetches its word by binary search.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, Op, Range, Shape, Value
from tkdsl.ir.dtypes import bool_, int64, uint16, uint32, uint64
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.gather_scatter import gather, indices_of
from tkdsl.ir.ops.scans import Combiner, Step, scan
from tkdsl.ir.ops.sorting import sort
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most, bounds, divide_up
from tkdsl.lowering.fusion.sorting.tile_costs import network_ops, radix_selection_ops
from tkdsl.lowering.gpu.scheduler.search import rank_schedules
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.rewriting import expand_ops, positions_along
from tkdsl.lowering.schedule import Schedule

COUNT_BITS = 16  # Several counts share a word, so that one reduction or scan serves them all.
COUNT_MASK = (1 << COUNT_BITS) - 1
_SUM = Combiner((Step("add", uint32, (0, 1)),), (2,))


def select_by_radix(function: Function, assumptions: Assumptions, machine: Machine) -> None:
    """The counts wait for one another, so with few rows the whole network may be quicker though it does more."""

    def may_gain(op: Op) -> bool:
        (low, high), count, itemsize = op["key_bits"], op["count"], op.result.dtype.itemsize
        if not (isinstance(count, int) and count > 0 and high - low <= 32 and at_most(op["length"], COUNT_MASK)):
            return False
        length = max(assumptions.typical(op["length"]), count)
        return radix_selection_ops(length, count, itemsize, high - low) < network_ops(length, itemsize)

    def quicker(grid: Op) -> list[Op]:
        if grid.name != "grid" or not (chosen := {op for op in grid.walk() if op.name == "sort" and may_gain(op)}):
            return [grid]
        rewrite_in_place(rival := Block(ops=[grid]), _Selector(chosen))
        return [min(grid, *rival.ops, key=lambda x: rank_schedules(x, Schedule(), assumptions, machine)[0].score)]

    expand_ops(function.body, quicker)


class _Selector(Rewriter):
    def __init__(self, chosen: set[Op]) -> None:
        super().__init__()
        self.chosen, self.firsts = chosen, dict[Value, Value]()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "take" and (first := self.firsts.get(op.operands[0])):
            return [gather(self, first, [self[x] for x in indices_of(op)], self.mapped(op.result.shape), padded=True)]
        if op not in self.chosen:
            return self.copy(op)
        words, axis, count, (low, high) = self[op.operands[0]], op["axis"], op["count"], op["key_bits"]
        keys = self.cast(self._with("shr", words, low), uint32)
        numbers = self._numbered(keys, *self._last_key(keys, axis, count, high - low), axis)
        kept = self._take(words, axis, self._places(numbers, axis, count))
        first = self.firsts[op.result] = sort(self, kept, axis, count, low, high)
        return [self._take(first, axis, positions_along(self, words.shape, axis))]

    def _last_key(self, keys: Value, axis: int, count: int, bits: int) -> tuple[Value, Value]:
        """For each row: the key at which `count` is reached, and how many of the words with that key are wanted."""
        rows, digits = (*keys.shape[:axis], *keys.shape[axis + 1 :]), divide_up(bits, 2)
        initial = [self.full(rows, self.const(number, uint32)) for number in (0, count)]
        step, (found, room) = new_axis(Range(0, digits), "digit"), (Value(x.type) for x in initial)
        with self.inside(loop_body([step], [found, room])) as body:
            found = self._with("shl", found, 2)
            leading = self.elementwise("shr", keys, self.index(2 * (digits - 1 - step.position.size), uint32))
            digit = self.elementwise("sub", leading, self._along(found, axis, keys.shape))
            field = self.cast(self._with("mul", self._with("and", digit, 3), COUNT_BITS), uint64)
            ones = self.elementwise("shl", self.cast(self._with("lt", digit, 4), uint64), field)
            histogram, is_past = self.reduce("sum", ones, [axis]), self.const(True, bool_)
            for shift in range(0, 3 * COUNT_BITS, COUNT_BITS):
                own = self._with("and", self.cast(self._with("shr", histogram, shift), uint32), COUNT_MASK)
                is_past = self.elementwise("and", is_past, self.elementwise("lt", own, room))
                found = self.elementwise("add", found, self.cast(is_past, uint32))
                room = self.elementwise("where", is_past, self.elementwise("sub", room, own), room)
            self.add("yield", [found, room])
        last, wanted = self.loop(step, initial, body).results
        return last, wanted

    def _numbered(self, keys: Value, last: Value, room: Value, axis: int) -> Value:
        """How many words are kept, up to each. Of those that tie with the last, the earliest are."""
        is_below, ties = (self._flags(name, keys, last, axis) for name in ("lt", "eq"))
        (counts,) = scan(self, [self.elementwise("or", is_below, self._with("shl", ties, COUNT_BITS))], axis, _SUM)
        tied = self.elementwise("minimum", self._with("shr", counts, COUNT_BITS), self._along(room, axis, keys.shape))
        return self.cast(self.elementwise("add", counts, tied), uint16)

    def _places(self, numbers: Value, axis: int, count: int) -> Value:
        """Where each kept word lies: after all those whose numbers do not exceed its own index."""
        shape, length = replaced(numbers.shape, axis, count), numbers.shape[axis]
        wanted, places = self.cast(positions_along(self, shape, axis), uint16), self.full(shape, self.const(0, uint32))
        for step in (1 << bit for bit in reversed(range((int(bounds(length)[1]) - 1).bit_length()))):
            further = self._with("add", places, step)
            is_before = self.elementwise("le", self._take(numbers, axis, self._with("sub", further, 1)), wanted)
            is_inside = self.elementwise("le", further, self.index(length, uint32))
            places = self.elementwise("where", self.elementwise("and", is_inside, is_before), further, places)
        return places

    def _flags(self, comparison: str, keys: Value, per_row: Value, axis: int) -> Value:
        return self.cast(self.elementwise(comparison, keys, self._along(per_row, axis, keys.shape)), uint32)

    def _along(self, per_row: Value, axis: int, shape: Shape) -> Value:
        return self.arrange(per_row, [*range(axis), None, *range(axis, per_row.rank)], shape)

    def _take(self, tile: Value, axis: int, positions: Value) -> Value:
        indices = [positions_along(self, positions.shape, i) for i in range(tile.rank)]
        return gather(self, tile, replaced(indices, axis, self.cast(positions, int64)), positions.shape, padded=True)

    def _with(self, name: str, value: Value, number: int) -> Value:
        return self.elementwise(name, value, self.const(number, value.dtype))
