"""The function under construction, and what has been learnt about its sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tkdsl.errors import ArgumentError, CompileError, Error, Location
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder, constant_of, size_of
from tkdsl.ir.core import Block, Op, Shape, Value
from tkdsl.ir.dtypes import DType, float16, float32, int64
from tkdsl.ir.ops import is_pure
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, at_most, compare, spell, substitute, symbols, terms
from tkdsl.language import habits, limits

F = TypeVar("F", bound=Callable[..., Any])
_current: ContextVar[Scope | None] = ContextVar("tkdsl scope", default=None)


class Scope(Builder):
    call: Callable[[Any, list[Any], dict[str, Any]], Any]  # the front end's, for functions that take a function

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self.assumptions = assumptions
        self.sizes: list[Value] = []  # of the arguments
        self.scalars: list[Value] = []  # the scalar parameters
        self.tile_names: dict[Symbol, str] = {}  # by the tile's size
        self.equal: dict[Symbol, Size] = {}  # argument sizes that turned out to be other sizes
        self.checks = Block()
        self.in_grid = False
        self.conditions: list[Value] = []  # of the enclosing run-time branches
        self._indices: dict[Value, list[Value]] = {}  # see `as_index`
        self._open = [self.block]
        self.ops_made = 0

    def append(self, op: Op) -> None:
        self.ops_made += 1
        if self.ops_made > limits.MOST_OPS:
            message = f"the kernel unrolls to more than {limits.MOST_OPS:,} operations"
            raise limits.LimitExceeded(message, hint=limits.ROLL_UP)
        for result in op.results:
            check_rank(result.rank, "this array")
        super().append(op)

    def active(self) -> AbstractContextManager[None]:
        return _made_current(self)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self._open.append(block)
        try:
            with super().inside(block):
                yield block
        finally:
            self._open.pop()

    @contextmanager
    def at(self, location: Location | None) -> Iterator[None]:
        outer, self.location = self.location, location
        try:
            yield
        finally:
            self.location = outer

    def block_of(self, op: Op) -> Block | None:
        """The enclosing block that holds `op`. With none, its results are out of reach."""
        return next((block for block in reversed(self._open) if op in reversed(block.ops)), None)

    def reaches(self, symbol: Symbol) -> bool:
        """Whether the next op may use `symbol`."""
        if isinstance(symbol, Value) and symbol.producer:
            return self.block_of(symbol.producer) is not None
        return self.known_at_launch(symbol.size) or any(symbol in block.arguments for block in self._open)

    def cast(self, value: Value, dtype: DType) -> Value:
        """Back ends convert fp8 only to and from the floats of 16 and 32 bits."""
        other = dtype if value.dtype.is_float8 else value.dtype if dtype.is_float8 else float16
        is_direct = value.dtype is dtype or (other.is_float and other.itemsize in (2, 4))
        return super().cast(value if is_direct else super().cast(value, float32), dtype)

    def positions_along(self, axis: int, rank: int, length: Size) -> Value:
        """0, 1, ... along one axis, with size 1 along the others."""
        return self.arrange(self.iota(0, length), [0 if i == axis else None for i in range(rank)])

    def expect(self, holds: Value, message: str, shown: Sequence[Value], hint: str) -> None:
        """Have the interpreter test a condition on data."""
        if constant_of(holds) is not True:
            self.add("expect", [holds, *shown], message=message, hint=hint)

    def expect_index(self, inside: Value, positions: Value, length: Size, axis: str) -> None:
        hint = "run-time indices neither clamp nor wrap: use `tk.clip`, or read through `tk.padded`"
        self.expect(inside, f"index {{}} is outside {axis}, which has size {{}}", [positions, self.index(length)], hint)

    @contextmanager
    def assuming(self, condition: Value) -> Iterator[None]:
        self.conditions.append(condition)
        try:
            yield
        finally:
            self.conditions.pop()

    def as_index(self, scalar: Value) -> Value:
        """`scalar` as an int64. Each use gets the same one, so that two slices with the same bounds match."""
        made = self._indices.setdefault(scalar, [])
        if (index := next(filter(self.reaches, reversed(made)), None)) is None:
            made.append(index := self.cast(scalar, int64))
        return index

    def resolve(self, size: Size) -> Size:
        return substitute(size, self.equal)

    def known_at_launch(self, size: Size) -> bool:
        return all(symbol in self.sizes or symbol in self.scalars for symbol in symbols(size))

    def follows_from_arguments(self, value: Symbol) -> bool:
        """Whether the host can work `value` out from sizes and scalar arguments, reading no array."""
        return self.recipe(value) is not None

    def recipe(self, value: Symbol) -> list[Op] | None:
        """The scalar ops that lead from sizes and scalar arguments to `value`, in order."""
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
        """Its value in this call if it has one, and otherwise the size under the user's names."""

        def name(symbol: Symbol) -> str:
            return f"{self.tile_names[symbol]}.size" if symbol in self.tile_names else symbol.name

        if not all(map(name, symbols(size))):
            return "?"
        value = self.assumptions.peek(size) if self.assumptions.for_call else None
        return spell(size, name).removesuffix(".size" if as_symbol(size) else "") if value is None else str(value)

    def decide(self, small: Size, large: Size) -> bool | None:
        """Whether `small <= large`. Where the arguments settle it, the variant is specialised on the answer."""
        if (proved := compare("le", small, large)) is not None or not self.known_at_launch(large - small):
            return proved
        holds = self.assumptions.is_at_most(small - large, 0)
        if not holds and not self.assumptions.for_call:  # a signature is only ever taken to meet a bound
            return None
        self.assumptions.require(*((small, "<=", large) if holds else (large + 1, "<=", small)))
        return holds

    def furthest(self, size: Size) -> Size:
        """A size that `size` never exceeds, with the positions of loops replaced by their last or first."""
        for atom, k in reversed(terms(size)):
            if isinstance(atom, Symbol) and not self.known_at_launch(atom.size):
                if (limit := atom.high if k > 0 else atom.low) is None:
                    break
                limit = limit // atom.divisor * atom.divisor if k > 0 else limit
                return self.furthest(self.resolve(size + (limit - atom.size) * k))
        return size

    def always_at_most(self, size: Size, length: Size) -> bool:
        """Whether `size <= length` on every trip of the loops, specialising on that where the arguments settle it."""
        if at_most(size, length):
            return True
        furthest = self.furthest(size)
        may_be_ragged = not self.assumptions.for_call and not set(symbols(furthest)).isdisjoint(symbols(length))
        return not may_be_ragged and bool(self.decide(furthest, length))

    def specialise_on(self, test: Value) -> bool | None:
        """The outcome in this call of a test that only compares sizes, now taken for granted. None for any other."""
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
            return self.decide(a + (op.name == "lt"), b)
        return (self.decide(a, b) and self.decide(b, a)) == (op.name == "eq")

    def is_one(self, size: Size) -> bool:
        """Whether `size` is 1, specialising on that if it happens to be so in this call."""
        size = self.resolve(size)
        return size == 1 or (self.assumptions.for_call and self.assumptions.peek(size) == 1 and self.equate(size, 1))

    def equate(self, a: Size, b: Size) -> bool:
        """Take two sizes to be equal from here on, unless they are known to differ or cannot be checked."""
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
                    return True
        return True

    def _equate_inside_loops(self, a: Size, b: Size) -> bool:
        """Slices such as `x[i : i + 64]` of two arrays match if the arrays' lengths do."""
        ours, theirs = ([s for s in symbols(x) if s in self.sizes and s not in symbols(y)] for x, y in ((a, b), (b, a)))
        pairs = ((s, t) for s in ours for t in theirs if substitute(a, {s: t.size}) == b)
        return any(self.equate(s.size, t.size) for s, t in pairs) or self._equate_from_data(a, b)

    def _equate_from_data(self, a: Size, b: Size) -> bool:
        """Only the data can tell whether `x[lo:hi]`, which clamps, is as long as `arange(lo, hi)`, or as 64."""
        is_loaded = any(getattr(s, "producer", None) and not self.follows_from_arguments(s) for s in symbols(a - b))
        if not is_loaded or any(as_symbol(size) in self.tile_names or self.is_one(size) for size in (a, b)):
            return False
        sizes = [self.index(a), self.index(b)]
        if constant_of(equal := self.elementwise("eq", *sizes)) is False:
            return False
        self.expect(equal, "these axes must match, but have the sizes {} and {}", sizes, "check the loaded bounds")
        return True

    def mismatch(self, a: Size, b: Size, message: str) -> Error:
        """The error for two axes that had to match."""
        tiles = [self.tile_names.get(symbol) for symbol in (*symbols(a), *symbols(b)) if symbol in self.tile_names]
        if tiles:
            hint = f"the axis of tile `{tiles[0]}` matches only itself or a 1; index both sides with it, or transpose"
            return CompileError(message, hint=hint)
        from_arguments = any(symbols(size) for size in (a, b)) and self.known_at_launch(a - b)
        error = ArgumentError if from_arguments else CompileError
        return error(message, hint=f"the sizes {self.describe_size(a)} and {self.describe_size(b)} must be equal")

    def check(self, condition: Value, message: str) -> None:
        """Have `condition` tested before anything runs. A branch that is decided later counts as taken."""
        branches = [outer for outer in self.conditions if self.follows_from_arguments(outer)]
        undecided = constant_of(condition) is False and len(branches) < len(self.conditions)
        for outer in branches:
            condition = self.elementwise("or", self.elementwise("not", outer), condition)
        if undecided or (recipe := self.recipe(condition)) is None:
            raise CompileError(
                "`assert` and `raise` are decided before the launch, so they can use only sizes and scalar arguments",
                hint="check array contents outside the kernel, and keep loop variables out of the condition",
            )
        copier = Rewriter(self.checks)
        copier.visit_all(recipe)
        copier.location = self.location
        copier.add("assert", [copier[condition]], message=message)


def check_rank(rank: int, array: str) -> None:
    if rank > limits.HIGHEST_RANK:
        message = f"{array} has {rank} axes, and the most is {limits.HIGHEST_RANK}"
        raise limits.LimitExceeded(message, hint="merge some of them with `reshape`")


@contextmanager
def _made_current(scope: Scope | None) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def outside_kernel() -> AbstractContextManager[None]:
    """For running plain Python in the middle of a parse: the language's functions refuse to work."""
    return _made_current(None)


def current() -> Scope:
    scope = _current.get()
    assert scope is not None
    return scope


def builtin(function: F) -> F:
    """Marks a name of the language: the front end calls it, where it would inline any other function."""

    @functools.wraps(function)
    def inside_kernel(*args: Any, **kwargs: Any) -> Any:
        if _current.get() is None:
            is_public = function.__name__ in habits.public_names()
            raise CompileError(
                f"{f'`tk.{function.__name__}`' if is_public else 'this function'} works only inside a kernel",
                hint="decorate the function with `@tk.kernel`, or call it from one that is",
            )
        return function(*args, **kwargs)

    inside_kernel.is_builtin = True  # type: ignore[attr-defined]
    return cast(F, inside_kernel)
