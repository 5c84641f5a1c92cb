"""Writes each `topk` as array ops and `sort`s of integer words, by the method that is predicted to be quickest.

A word is a key with a position below it. So words are distinct, and any sort of them is a stable sort of the keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import int64, uint64
from tkdsl.ir.ops import replaced, written_memory
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.ops.sorting import LONGEST_SORT, sort, topk
from tkdsl.ir.sizes import Size, at_most, bounds, ceil_divide, maximum, minimum
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.cost_model.array_costs import memory_rent
from tkdsl.lowering.fusion.notes import SortNote
from tkdsl.lowering.fusion.sizing import Sizing, byte_count
from tkdsl.lowering.fusion.sorting.costs import Choice, Method, Problem
from tkdsl.lowering.fusion.sorting.keys import Keys, unwidened, word_dtype
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.passes.simplify import Simplifier
from tkdsl.lowering.rewriting import positions_along


class Ranked(NamedTuple):
    values: Value
    positions: Value


def expand_topk(function: Function, assumptions: Assumptions, chip: Chip) -> Function | None:
    """A `topk` that streams stays as it is, for `fuse`."""
    if not any(op.name == "topk" for op in function.body.walk()):
        return None
    expander = _Expander(function, Sizing(function, assumptions, chip))
    return replace(rewrite_function(function, expander), notes=[*function.notes, *dict.fromkeys(expander.notes)])


class _Expander(Simplifier):
    """CSE gives a `sort` and an `argsort` of one array the same words."""

    def __init__(self, function: Function, sizing: Sizing) -> None:
        super().__init__(written_memory(function.body))
        self.sizing, self.ops = sizing, dict(function.body.walk_with_loops())
        self.notes: list[SortNote] = []

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "topk":
            return super().rewrite(op)
        old, axis, k = unwidened(op.operands[0]), op["axis"], self.mapped(self._count_used(op))
        source, keys, typical = self[old], Keys.of(old, op["largest"], self.sizing), self.sizing.typical
        problem, length = self._problem(op), source.shape[axis]
        selector = _Selector(self, self.sizing, problem, axis)
        if k == length and not (keys.dtype.is_float or self._users(op.results[1])):
            ranked = Ranked(selector.values_alone(source, keys), self[op.results[1]])
        else:
            is_in_tile = self._grids(op) and typical(length) <= problem.longest_row
            rereading = 0 if is_in_tile else self._storing(old)
            may_stream = isinstance(k, int) and k > 0
            choice = problem.choose(typical(length), selector.most(k), keys.bits, rereading, may_stream)
            if k != length:
                self.notes.append(SortNote(op.location, choice.method.value.format(choice.group)))
            if choice.method is Method.STREAM:
                return topk(self, self[op.operands[0]], k, axis, op["largest"])
            ranked = selector.by(choice, source, keys, k)
        return [self.cast(ranked.values, op.results[0].dtype), ranked.positions]

    def _users(self, value: Value) -> list[Op]:
        return [op for op in self.ops if value in op.operands]

    def _count_used(self, op: Op) -> Size:
        """If only its first elements are used, as in `argsort(x)[:8]`, a sort is a selection."""
        ends, axis = [], op["axis"]
        for user in (user for result in op.results for user in self._users(result)):
            if user.name != "slice":
                return op["k"]  # type: ignore[no-any-return]
            ends.append(user["origin"][axis] + (1 if user["extent"][axis] is None else user["extent"][axis]))
        most = bounds(maximum(0, *ends))[1]
        return op["k"] if most > LONGEST_SORT or at_most(op["k"], int(most)) else minimum(op["k"], int(most))

    def _grids(self, op: Op) -> list[Op]:
        return [loop for loop in self.ops[op] if loop.name == "grid"]

    def _problem(self, op: Op) -> Problem:
        chip, grids = self.sizing.chip, self._grids(op)
        rows = self.sizing.typical(math.prod(replaced(op.operands[0].shape, op["axis"], 1)))
        if not grids:
            return Problem(chip, rows, chip.longest_row, is_launched=True)
        rates = chip.rates  # One worker runs the iteration.
        shares = replace(rates, memory=rates.memory / chip.workers, arithmetic=rates.arithmetic / chip.workers)
        longest = chip.longest_matmul_axis if any(x.name == "dot" for x in grids[0].walk()) else chip.longest_row
        return Problem(replace(chip, workers=1, rates=shares), rows, longest, is_launched=False)

    def _storing(self, source: Value) -> float:
        """The price of keeping `source` in memory, if it is a matmul's result and so too costly to compute again."""
        made = backward_slice([source], through=lambda op: not op.regions, inputs=operands_of)
        if not any(value.made_by("dot") and value.shape[-2:] == source.shape[-2:] for value in made):
            return 0
        nbytes, rates = self.sizing.typical(byte_count(source)), self.sizing.chip.rates
        return rates.launch_seconds + 2 * nbytes / rates.memory + memory_rent(nbytes, self.sizing)


def _between_launches(*values: Value) -> None:
    """Marks arrays for `materialization_points`."""
    for op in filter(None, (value.producer for value in values)):
        op.attributes["of_groups"] = True


class _Selector:
    """Emits the methods. Each gives the first `k` elements along `axis`, in order."""

    def __init__(self, builder: Simplifier, sizing: Sizing, problem: Problem, axis: int) -> None:
        self.builder, self.sizing, self.problem, self.axis = builder, sizing, problem, axis

    def most(self, k: Size) -> int:
        """A bound on `k` if it has a constant one, and otherwise its typical value."""
        return int(most) if (most := bounds(k)[1]) <= LONGEST_SORT else self.sizing.typical(k)

    def by(self, choice: Choice, values: Value, keys: Keys, k: Size) -> Ranked:
        if choice.method is Method.GROUPS and k != values.shape[self.axis]:
            return self._by_groups(values, keys, k, choice.group)
        if keys.bits > 32:
            return self._by_halves(values, keys, k)
        return self._by_words(values, keys, k, choice.method is Method.MINIMA and bounds(k)[1] <= LONGEST_SORT)

    def _choice(self, length: Size, keys: Keys, k: Size) -> Choice:
        return self.problem.choose(self.sizing.typical(length), self.most(k), keys.bits, 0, may_stream=False)

    def values_alone(self, integers: Value, keys: Keys) -> Value:
        """Nothing tells equal integers apart, so their words need no positions."""
        words = keys.encode(self.builder, integers)
        return keys.decode(self.builder, sort(self.builder, words, self.axis, words.shape[self.axis], 0, keys.bits))

    def _by_words(self, values: Value, keys: Keys, k: Size, by_minima: bool) -> Ranked:
        """A float's sign goes below its position, so that -0.0 comes back as it was."""
        builder, length, sign_bits = self.builder, values.shape[self.axis], int(keys.dtype.is_float)
        is_narrow = keys.bits + sign_bits < 32 and self.sizing.fits(length, 1 << 32 - keys.bits - sign_bits)
        shift = 32 - keys.bits if is_narrow else 32
        dtype = word_dtype(shift + keys.bits)
        below = self._with("shl", builder.cast(self._counting(values.shape), dtype), sign_bits)
        if sign_bits:
            below = builder.elementwise("or", below, builder.cast(keys.signs(builder, values), dtype))
        words = builder.elementwise(
            "or", self._with("shl", builder.cast(keys.encode(builder, values), dtype), shift), below
        )
        words = self._minima(words, k) if by_minima else self._sorted(words, k, shift, shift + keys.bits)
        signs = self._with("ne", self._with("and", words, 1), 0) if sign_bits else None
        found = keys.decode(builder, builder.cast(self._with("shr", words, shift), keys.key_dtype), signs)
        return Ranked(
            found, builder.cast(self._with("shr", self._with("and", words, (1 << shift) - 1), sign_bits), int64)
        )

    def _sorted(self, words: Value, k: Size, low: int, high: int) -> Value:
        ordered = sort(self.builder, words, self.axis, k, low, high)
        shape = replaced(words.shape, self.axis, k)
        return ordered if shape == words.shape else self.builder.load(ordered, [0] * words.rank, shape)

    def _minima(self, words: Value, k: Size) -> Value:
        builder, shape = self.builder, replaced(words.shape, self.axis, k)
        axes = [*range(self.axis), None, *range(self.axis, words.rank - 1)]
        least = builder.reduce("min", words, [self.axis])
        found, nothing = builder.arrange(least, axes, shape), builder.const(words.dtype.limits[1], words.dtype)
        for i in range(1, self.most(k)):
            is_later = builder.elementwise("lt", builder.arrange(least, axes, words.shape), words)
            least = builder.reduce("min", builder.elementwise("where", is_later, words, nothing), [self.axis])
            is_here = self._with("eq", self._counting(shape), i)
            found = builder.elementwise("where", is_here, builder.arrange(least, axes, shape), found)
        return found

    def _by_halves(self, values: Value, keys: Keys, k: Size) -> Ranked:
        """A word has room for half of a 64-bit key. So this sorts by the low halves, and then by the high ones."""
        builder, half = self.builder, (1 << 32) - 1
        whole, here = keys.encode(builder, values), builder.cast(self._counting(values.shape), uint64)

        def order(upper: Value, count: Size) -> Value:
            words = self._sorted(builder.elementwise("or", upper, here), count, 32, 64)
            return builder.cast(self._with("and", words, half), int64)

        by_low = order(self._with("shl", whole, 32), values.shape[self.axis])
        positions = self._take(by_low, order(self._with("and", self._take(whole, by_low), half << 32), k))
        return Ranked(self._take(values, positions), positions)

    def _by_groups(self, values: Value, keys: Keys, k: Size, group: int) -> Ranked:
        """The chosen groups stay in their order, so that ties still go to the lowest position."""
        builder, axis, length = self.builder, self.axis, values.shape[self.axis]
        count = ceil_divide(length, group)
        is_enough = isinstance(k, int) and self.sizing.is_known(length) and not self.sizing.fits(length, k * group - 1)
        chosen = k if is_enough else minimum(k, count)
        grouped = self._groups(values, keys, self._counting(replaced(values.shape, axis, count)), group)
        minima = builder.reduce("min", keys.encode(builder, grouped), [axis + 1])
        numbers = self.by(self._choice(count, keys, chosen), minima, keys.of_keys, chosen).positions
        bits = next(bits for bits in (8, 16, 32) if bits == 32 or self.sizing.fits(count, 1 << bits))
        numbers = self.values_alone(numbers, Keys(int64, 0, (1 << bits) - 1, False))
        _between_launches(minima, numbers)
        joined = Tensor(values.dtype, replaced(values.shape, axis, chosen * group))
        within, grouped = self._choice(chosen * group, keys, k), self._groups(values, keys, numbers, group)
        if within.method is Method.GROUPS:
            _between_launches(candidates := builder.value("reshape", [grouped], joined))
        else:  # With a `block`, a tile holds the merged axis as one.
            candidates = builder.value("reshape", [grouped], joined, block=tuple((n, 1) for n in joined.shape))
        first = self.by(within, candidates, keys, k)
        starts = self._with("mul", self._take(numbers, self._with("floordiv", first.positions, group)), group)
        return Ranked(first.values, builder.elementwise("add", starts, self._with("mod", first.positions, group)))

    def _groups(self, values: Value, keys: Keys, numbers: Value, group: int) -> Value:
        """The groups with these `numbers`, along a new axis. What lies past the end of a row comes last."""
        builder, after = self.builder, self.axis + 1
        shape = (*numbers.shape[:after], group, *numbers.shape[after:])
        starts = builder.arrange(
            self._with("mul", numbers, group), [*range(after), None, *range(after, numbers.rank)], shape
        )
        positions = builder.elementwise("add", starts, positions_along(builder, shape, after))
        is_inside = builder.elementwise("lt", positions, builder.index(values.shape[self.axis]))
        return keys.padded(builder, self._take(values, positions), is_inside)

    def _take(self, source: Value, positions: Value) -> Value:
        """`positions` may have more axes in the place of `axis`."""
        shape, extra = positions.shape, positions.rank - source.rank
        others = (positions_along(self.builder, shape, i + extra * (i > self.axis)) for i in range(source.rank))
        return gather(self.builder, source, replaced([*others], self.axis, positions), shape, padded=True)

    def _counting(self, shape: Shape) -> Value:
        return positions_along(self.builder, shape, self.axis)

    def _with(self, name: str, value: Value, number: int) -> Value:
        if name in ("shl", "shr") and not number:
            return value
        return self.builder.elementwise(name, value, self.builder.const(number, value.dtype))
