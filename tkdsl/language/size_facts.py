"""Reasoning about symbolic sizes. What cannot be proved is read from the call, and guarded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tkdsl.errors import ArgumentError, CompileError, Error
from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import constant_of, size_of
from tkdsl.ir.core import Op, Shape, Value
from tkdsl.ir.ops import is_pure
from tkdsl.ir.sizes import Size, Symbol, as_symbol, at_most, compare, divisor, spell, substitute, symbols, terms


class SizeFacts(ABC):
    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        self.sizes: list[Value] = []  # of the arguments
        self.scalars: list[Value] = []  # the scalar parameters
        self.counters: set[Symbol] = set()  # Python integers out of loops and branches that are too small to overflow
        self.tile_names: dict[Symbol, str] = {}  # by the tile's size
        self.equal: dict[Symbol, Size] = {}  # argument sizes that turned out to be other sizes

    def resolve(self, size: Size) -> Size:
        return substitute(size, self.equal)

    def known_at_launch(self, size: Size) -> bool:
        return all(symbol in self.sizes or symbol in self.scalars for symbol in symbols(size))

    def follows_from_arguments(self, value: Symbol) -> bool:
        """Whether the host can work `value` out from sizes and scalar arguments, reading no array."""
        return self.recipe(value) is not None

    def is_from_data(self, value: Symbol, shapes: bool = False) -> bool:
        """Whether it depends on more than sizes, scalar arguments and positions; with `shapes`, in its shape too."""
        given: set[Symbol] = {*self.sizes, *self.scalars}

        def inputs(value: Symbol) -> list[Value]:
            if value in given or not (isinstance(value, Value) and (op := value.producer) and is_pure(op)):
                return []
            return op.inputs() if shapes else [*op.operands, *Op(op.name, [], op.attributes, []).symbols()]

        # A value that a loop carries has no range, whereas a position has one.
        sources = reachable([value], inputs) - given
        return any(not is_pure(x.producer) if isinstance(x, Value) and x.producer else x.low is None for x in sources)

    def recipe(self, value: Symbol) -> list[Op] | None:
        """The backward slice of `value` in order, if it is a pure scalar function of sizes and scalar arguments."""
        steps: dict[Op, None] = {}

        def gather(value: Any) -> bool:
            if value in self.sizes or value in self.scalars or value.producer in steps:
                return True
            if value.rank or not (value.producer and is_pure(value.producer)):
                return False
            possible = all(map(gather, value.producer.inputs()))
            steps[value.producer] = None
            return possible

        return list(steps) if gather(value) else None

    def describe(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.describe_size, shape))}]"

    def describe_size(self, size: Size) -> str:
        """A size for a message: its value in this call if it has one, and otherwise its formula in the user's names."""

        def name(symbol: Symbol) -> str:
            return f"{self.tile_names[symbol]}.size" if symbol in self.tile_names else symbol.name

        if not all(map(name, symbols(size))):
            return "?"
        value = self.assumptions.peek(size) if self.assumptions.for_call else None
        return spell(size, name).removesuffix(".size" if as_symbol(size) else "") if value is None else str(value)

    def decide(self, small: Size, large: Size) -> bool | None:
        """Whether `small <= large`. Where the arguments settle it, the variant is specialised on the answer."""
        if (proved := compare("le", small, large)) is not None:
            return proved
        small, large = self._unwidened(small), self._unwidened(large)
        if not self.known_at_launch(large - small):
            return None
        holds = self.assumptions.is_at_most(small - large, 0)
        if not holds and not self.assumptions.for_call:  # a signature is only ever taken to meet a bound
            return None
        self.assumptions.require(*((small, "<=", large) if holds else (large + 1, "<=", small)))
        return holds

    def _unwidened(self, size: Size) -> Size:
        """Replace the int64 casts of narrow integer arguments by the arguments themselves, which a guard can read."""
        casts = (op for symbol in symbols(size) if isinstance(symbol, Value) and (op := symbol.made_by("cast")))
        widened = [op for op in casts if op.operands[0] in self.scalars and not op.operands[0].dtype.is_float]
        widened = [op for op in widened if op.operands[0] in self.assumptions.known]
        return substitute(size, {op.result: op.operands[0].size for op in widened})

    def furthest(self, size: Size) -> Size:
        """An upper bound of `size`, found by replacing each induction variable with its first or last value."""
        for atom, k in reversed(terms(size)):
            if isinstance(atom, Symbol) and not self.known_at_launch(atom.size):
                if (limit := atom.high if k > 0 else atom.low) is None:
                    break
                limit = limit // atom.divisor * atom.divisor if k > 0 else limit
                return self.furthest(self.resolve(size + (limit - atom.size) * k))
        return size

    def always_at_most(self, size: Size, length: Size) -> bool:
        """Whether `size <= length` in every loop iteration. If the arguments decide that, the variant guards on it."""
        if at_most(size, length):
            return True
        furthest = self.furthest(size)
        may_be_ragged = not self.assumptions.for_call and not set(symbols(furthest)).isdisjoint(symbols(length))
        return not may_be_ragged and bool(self.decide(furthest, length))

    def specialise_on(self, test: Value) -> bool | None:
        """Evaluate a test that only compares sizes, and guard on its outcome. Any other test gives None."""
        if (known := constant_of(test)) is not None:
            return bool(known)
        if op := test.made_by("not", "and", "or", "where"):
            if (first := self.specialise_on(op.operands[0])) is None:
                return None
            if op.name == "not":
                return not first
            if op.name == "where":
                return self.specialise_on(op.operands[1 if first else 2])
            return self.specialise_on(op.operands[1]) if first == (op.name == "and") else first
        op = test.made_by("lt", "le", "eq", "ne")
        a, b = map(size_of, op.operands) if op and self.assumptions.for_call else (None, None)
        if op is None or a is None or b is None or not self.known_at_launch(a - b):
            return None
        if op.name in ("lt", "le"):
            return self.decide(a + 1 if op.name == "lt" else a, b)
        return (self.decide(a, b) and self.decide(b, a)) == (op.name == "eq")

    def is_one(self, size: Size) -> bool:
        """Whether `size` is 1, specialising on that if it happens to be so in this call."""
        size = self.resolve(size)
        return size == 1 or (self.assumptions.for_call and self.assumptions.peek(size) == 1 and self.equate(size, 1))

    def equate(self, a: Size, b: Size) -> bool:
        """Unify two sizes under a guard. Returns False if they are known to differ or cannot be checked."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b or (isinstance(a, int) and isinstance(b, int)):
            return a == b
        if not (self.known_at_launch(a) and self.known_at_launch(b)):
            return self._equate_inside_loops(a, b)
        if self.assumptions.for_call and self.assumptions.peek(a) != self.assumptions.peek(b):
            return False
        self.assumptions.require(a, "==", b)
        for symbol in reversed(self.sizes):  # the later argument takes the earlier one's name
            for this, other in ((a, b), (b, a)):
                if as_symbol(this) is symbol and all(s in self.sizes and s is not symbol for s in symbols(other)):
                    self.equal = {old: substitute(new, {symbol: other}) for old, new in self.equal.items()}
                    self.equal[symbol] = other
                    _pass_bound_on(symbol, other)
                    return True
        return True

    def _equate_inside_loops(self, a: Size, b: Size) -> bool:
        """Slices such as `x[i : i + 64]` of two arrays match if the arrays' lengths do."""
        ours, theirs = ([s for s in symbols(x) if s in self.sizes and s not in symbols(y)] for x, y in ((a, b), (b, a)))
        pairs = ((s, t) for s in ours for t in theirs if substitute(a, {s: t.size}) == b)
        return any(self.equate(s.size, t.size) for s, t in pairs) or self._equate_from_data(a, b)

    @abstractmethod
    def _equate_from_data(self, a: Size, b: Size) -> bool:
        """Unify two sizes by emitting a run-time check, when no guard can."""

    def mismatch(self, a: Size, b: Size, message: str) -> Error:
        """The error for two axes that had to match."""
        tiles = [self.tile_names.get(symbol) for symbol in (*symbols(a), *symbols(b)) if symbol in self.tile_names]
        if tiles:
            hint = f"the axis of tile `{tiles[0]}` matches only itself or a 1; index both sides with it, or transpose"
            return CompileError(message, hint=hint)
        from_arguments = any(symbols(size) for size in (a, b)) and self.known_at_launch(a - b)
        error = ArgumentError if from_arguments else CompileError
        return error(message, hint=f"the sizes {self.describe_size(a)} and {self.describe_size(b)} must be equal")


def _pass_bound_on(symbol: Symbol, equal: Size) -> None:
    """A length that is twice another, as with packed fields, still fits in 32 bits."""
    for other in symbols(equal):
        factor = divisor(equal) // other.divisor
        if factor > 1 and equal == other.size * factor and isinstance(symbol.high, int) and isinstance(other.high, int):
            other.high = min(other.high, symbol.high // factor)
