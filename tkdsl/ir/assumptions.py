"""Specialization guards: what one compiled variant assumes about sizes.

Compiling for a call knows that call's sizes. A pass may consult them only through this class, which records a guard
for each answer, so that the variant is reused exactly for the calls that would have had the same answers.

Cost models ask `typical`. It sorts each of the call's lengths into a size class, and guards only on the class's edges,
so any number of candidates can be priced and dropped without adding variants. Other questions each add an edge.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from tkdsl.ir.sizes import Size, Symbol, as_symbol, at_most, evaluate, minimum_parts, symbols

TYPICAL_SIZE = 4096  # of a length that a signature or the data leaves open
TYPICAL_TILE = 64  # of a tile whose size the schedule has yet to choose
EDGES = (1, 4, 16, 64)  # the first classes' longest lengths; after these, each is twice the one before
# Any plan is quick for a call with so few elements in all, and no longer axis. Such calls therefore share one.
TINY_CALL, TINY_LENGTH = 1 << 17, 256
_FAR_AWAY = 1 << 40, 1 << 41  # A size that is the same at both is capped by some array's length.


class SizeClass(NamedTuple):
    """The lengths that share a plan, and the one that stands for them."""

    low: int
    typical: int
    high: int

    @staticmethod
    def of(length: int, edges: Sequence[int] = EDGES) -> SizeClass:
        """The typical length is the power of two in the middle. Of a class that spans one doubling, it is the top."""
        below, high = 0, edges[0]
        while high < length:
            below, high = high, next((edge for edge in edges if edge > high), 2 * high)
        return SizeClass(below + 1, 1 << (below * high).bit_length() // 2, high)


class Guard(NamedTuple):
    left: Size
    relation: str  # "==" or "<="
    right: Size

    def holds(self, values: Mapping[Any, Any]) -> bool:
        left, right = evaluate(self.left, values), evaluate(self.right, values)
        return left == right if self.relation == "==" else left <= right

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


@dataclass
class Assumptions:
    """`known` holds the sizes of the call. For a signature (`for_call` is false) only the sizes to tune for."""

    known: dict[Symbol, int] = field(default_factory=dict)
    for_call: bool = True
    guards: list[Guard] = field(default_factory=list)
    shapes: Sequence[Sequence[Size]] = ()  # of the arguments and results of the function being lowered
    edges: dict[Symbol, Sequence[int]] = field(default_factory=dict)  # of the lengths that have other classes
    any_alignment: set[Any] = field(default_factory=set)  # the arguments whose alignment the code does not rely on
    is_pinned: bool = False  # whether a schedule is given, which has to suit every call of the variant
    scalars: dict[Symbol, Any] = field(default_factory=dict)  # the call's floats and booleans, for reports only
    dynamic: set[Symbol] = field(default_factory=set)  # the lengths that an exported program has to leave open
    _classes: dict[Symbol, SizeClass] = field(default_factory=dict)

    def peek(self, size: Size) -> int | None:
        """The size in this call, unguarded: for messages, or to choose which guard to `require`."""
        return evaluate(size, self.known) if all(symbol in self.known for symbol in symbols(size)) else None

    def require(self, left: Size, relation: str, right: Size) -> None:
        guard = Guard(left, relation, right)
        if guard not in self.guards and left != right and not (relation == "<=" and at_most(left, right)):
            self.guards.append(guard)

    def fix(self, size: Size) -> int | None:
        """Specialise on the exact size. None where a signature or the data leaves it open."""
        value = self.peek(size) if self.for_call or isinstance(size, int) else None
        if value is not None:
            self.require(size, "==", value)
        return value

    def is_at_most(self, size: Size, limit: int) -> bool:
        """Whether `size <= limit`, for heuristics: either answer must give a right program. Open sizes are typical."""
        value = self.peek(size)
        answer = (self.typical(size) if value is None else value) <= limit
        if self.for_call and value is not None:
            self.require(*((size, "<=", limit) if answer else (limit + 1, "<=", size)))
        return answer

    def is_short(self, size: Size, limit: int) -> bool:
        """As `is_at_most`, to choose a method that is only quicker. A dynamic length is not held to the answer."""
        return self.is_at_most(size, limit) if self.dynamic.isdisjoint(symbols(size)) else at_most(size, limit)

    def size_class(self, size: Size, smallest: int, ratio: int = 2) -> int | None:
        """The least of `smallest`, `smallest * ratio`, ... that bounds `size`. None where it is open."""
        value = self.peek(size) if self.for_call or isinstance(size, int) else None
        if value is None:
            return None
        limit = smallest
        while limit < value:
            limit *= ratio
        self.require(size, "<=", limit)
        if limit > smallest:
            self.require(limit // ratio + 1, "<=", size)
        return limit

    def class_of(self, symbol: Symbol) -> SizeClass:
        """The class of a symbol in `known`. A signature's sizes are exact."""
        value = self.known[symbol]
        if not self.for_call:
            return SizeClass(value, value, value)
        if symbol not in self._classes:
            found = SizeClass.of(value, self.edges.get(symbol, EDGES))
            if value <= TINY_LENGTH and self.is_tiny():
                found = SizeClass(1, TINY_LENGTH // 2, TINY_LENGTH)
            self._classes[symbol] = found
            self.require(symbol.size, "<=", found.high)
            if found.low > 1:
                self.require(found.low, "<=", symbol.size)
        return self._classes[symbol]

    def spans_many_doublings(self, size: Size) -> bool:
        """Whether `size` is a length whose class is so wide that padding it to the top would waste most of a tile."""
        if (symbol := as_symbol(size)) not in self.edges:
            return False
        low, _, high = self.class_of(symbol)
        return high > max(4 * low, TINY_LENGTH)

    def priced_as(self, symbol: Symbol) -> SizeClass | int | None:
        """What decides the typical size of `symbol`, unguarded: its class if it has one yet, and else its value."""
        return self._classes.get(symbol) or self.known.get(symbol)

    def typical_sizes(self) -> dict[Symbol, int]:
        """Of the symbols that have been sorted into classes so far."""
        return {symbol: found.typical for symbol, found in self._classes.items()}

    def is_tiny(self) -> bool:
        is_short = all(self.is_at_most(length, TINY_LENGTH) for shape in self.shapes for length in shape)
        return bool(self.shapes) and is_short and self.is_at_most(sum(map(math.prod, self.shapes)), TINY_CALL)

    def typical(self, size: Size, given: Mapping[Symbol, int] = MappingProxyType({})) -> int:
        """A size for cost models, the same for all the calls that share this variant.

        An induction variable is at the middle of its range. `given` overrides symbols: tile sizes, for example, or
        the bounds that `loaded_ranges` estimates.
        """

        def of(symbol: Symbol) -> int:
            if symbol in given:
                return given[symbol]
            if symbol in self.known:
                return self.class_of(symbol).typical
            if symbol.low is None or symbol.high is None:
                return TYPICAL_SIZE
            low, high = self.typical(symbol.low, given), self.typical(symbol.high, given)
            if isinstance(symbol.low, int) and isinstance(symbol.high, int) and high > TYPICAL_SIZE:
                return max(low, TYPICAL_SIZE)
            is_tile_size = symbol.low == 1 and not isinstance(symbol.high, int)
            if not is_tile_size:
                return (low + high) // 2
            is_chosen = any(isinstance(part, int) for part in minimum_parts(symbol.high))
            return max(high if is_chosen else min(high, TYPICAL_TILE), 1)

        scalars = [symbol for symbol in symbols(size) if symbol not in given and self._is_scalar_argument(symbol)]
        values = {symbol: of(symbol) for symbol in symbols(size) if symbol not in scalars}
        if scalars:  # A position in a cache changes with every token, so plan for the whole cache, and add no guard.
            far, farther = (evaluate(size, values | dict.fromkeys(scalars, value)) for value in _FAR_AWAY)
            if far == farther and far > 0:
                return far
        return evaluate(size, values | {symbol: of(symbol) for symbol in scalars})

    def _is_scalar_argument(self, symbol: Symbol) -> bool:
        """Whether it is an integer of the call that is no array's length, and has no class yet."""
        if not (self.for_call and self.shapes) or symbol in self._classes or symbol not in self.known:
            return False
        return not any(symbol in symbols(length) for shape in self.shapes for length in shape)
