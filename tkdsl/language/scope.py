"""The IR builder for the function that is being parsed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tkdsl.errors import ArgumentError, CompileError, Location
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder, constant_of
from tkdsl.ir.core import INDEX, Block, Op, Range, Value
from tkdsl.ir.dtypes import COMPLEX_ADVICE, DType, Kind, bool_, complex64, float16, float32, int64
from tkdsl.ir.ops.checks import expect, expect_index
from tkdsl.ir.ops.complex_numbers import PARTS, from_parts, part_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, at_most, symbols
from tkdsl.language import limits, suggestions
from tkdsl.language.size_facts import SizeFacts

if TYPE_CHECKING:
    from tkdsl.language.indexing.aliases import Aliases

F = TypeVar("F", bound=Callable[..., Any])
_current: ContextVar[Scope | None] = ContextVar("tkdsl scope", default=None)


class Scope(Builder, SizeFacts):
    call: Callable[[Any, list[Any], dict[str, Any]], Any]  # the front end's, for functions that take a function
    aliases: Aliases

    def __init__(self, assumptions: Assumptions) -> None:
        Builder.__init__(self)
        SizeFacts.__init__(self, assumptions)
        self.checks = Block()
        self.in_grid = False
        self.conditions: list[Value] = []  # of the enclosing run-time branches
        self.loops: list[Range | Value] = []  # the enclosing loops' ranges, or the first test of a `while`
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
        """The enclosing block that holds `op`, or None if its results are out of scope."""
        return next((block for block in reversed(self._open) if op in reversed(block.ops)), None)

    def reaches(self, symbol: Symbol) -> bool:
        """Whether the next op may use `symbol`."""
        if isinstance(symbol, Value) and symbol.producer:
            return self.block_of(symbol.producer) is not None
        return self.known_at_launch(symbol.size) or any(symbol in block.arguments for block in self._open)

    def cast(self, value: Value, dtype: DType) -> Value:
        """Back ends convert fp8 only to and from the floats of 16 and 32 bits."""
        if (value.dtype is complex64) != (dtype is complex64):
            return self._complex_cast(value, dtype)
        other = dtype if value.dtype.is_float8 else value.dtype if dtype.is_float8 else float16
        is_direct = value.dtype is dtype or (other.is_float and other.itemsize in (2, 4))
        result = super().cast(value if is_direct else super().cast(value, float32), dtype)
        if result.type == INDEX and value.dtype.kind is Kind.INTEGER and value.dtype.itemsize < 8:
            result.low, result.high = value.dtype.limits  # so that a loop between int32 bounds is known to fit int32
        return result

    def _complex_cast(self, value: Value, dtype: DType) -> Value:
        if dtype is complex64:
            return from_parts(self, self.cast(value, float32), self.const(0, float32))
        if dtype is not bool_:
            message = f"converting complex numbers to {dtype} would drop their imaginary parts"
            raise CompileError(message, hint=COMPLEX_ADVICE)
        return self.elementwise("or", *(self.cast(part_of(self, value, name), bool_) for name in PARTS))

    def positions_along(self, axis: int, rank: int, length: Size) -> Value:
        """0, 1, ... along one axis, with size 1 along the others."""
        return self.arrange(self.iota(0, length), [0 if i == axis else None for i in range(rank)])

    expect = expect
    expect_index = expect_index

    @contextmanager
    def assuming(self, condition: Value) -> Iterator[None]:
        self.conditions.append(condition)
        try:
            yield
        finally:
            self.conditions.pop()

    @contextmanager
    def looping(self, loops: Sequence[Range | Value]) -> Iterator[None]:
        outer, self.loops = self.loops, [*self.loops, *loops]
        try:
            yield
        finally:
            self.loops = outer

    def are_entered(self, loops: Sequence[Range | Value]) -> bool:
        """Whether each is sure to have an iteration, specialising on that where the arguments settle it."""
        return all(isinstance(loop, Range) and self.decide(loop.start + 1, loop.stop) for loop in loops)

    def entry_conditions(self, loops: Sequence[Range | Value]) -> list[Value]:
        """For each loop that may be empty, whether it has an iteration."""
        return [
            loop if isinstance(loop, Value) else self.elementwise("lt", self.index(loop.start), self.index(loop.stop))
            for loop in loops
            if isinstance(loop, Value) or not at_most(loop.start + 1, loop.stop)
        ]

    def as_index(self, scalar: Value) -> Value:
        """`scalar` as an int64. Each use gets the same one, so that two slices with the same bounds match."""
        made = self._indices.setdefault(scalar, [])
        if (index := next(filter(self.reaches, reversed(made)), None)) is None:
            made.append(index := self.cast(scalar, int64))
        return index

    def _equate_from_data(self, a: Size, b: Size) -> bool:
        """Emit a check that two data-dependent sizes match, such as those of the clamped `x[lo:hi]` and `arange(lo,
        hi)`."""
        is_computed = any(getattr(symbol, "producer", None) for symbol in symbols(a - b))
        if not is_computed or any(as_symbol(size) in self.tile_names or self.is_one(size) for size in (a, b)):
            return False
        sizes = [self.index(a), self.index(b)]
        if constant_of(equal := self.elementwise("eq", *sizes)) is False:
            return False
        summary = "these axes must match, but have different sizes"
        if self.is_decided_at_launch(equal):
            self.check(equal, summary)
        else:
            message = "these axes must match, but have the sizes {} and {}"
            self.expect(equal, message, sizes, "check the loaded bounds", summary=summary)
        return True

    def is_decided_at_launch(self, condition: Value) -> bool:
        """Whether the host can evaluate `condition`, and those of the enclosing branches, before the launch."""
        return all(map(self.follows_from_arguments, [condition, *self.conditions]))

    def check(self, condition: Value, message: str) -> None:
        """Check `condition` before the launch if the host can evaluate it, and otherwise at this point in the
        program."""
        if not self.is_decided_at_launch(condition):
            self.expect(condition, message, error=ArgumentError)
            return
        for outer in (*self.conditions, *filter(self.follows_from_arguments, self.entry_conditions(self.loops))):
            condition = self.elementwise("or", self.elementwise("not", outer), condition)
        copier = Rewriter(self.checks)
        copier.visit_all(self.recipe(condition) or ())
        copier.location = self.location
        copier.add("assert", [copier[condition]], message=message)


def check_rank(rank: int, array: str) -> None:
    if rank > limits.HIGHEST_RANK:
        message = f"{array} has {rank} axes, and the most is {limits.HIGHEST_RANK}"
        raise limits.LimitExceeded(message, hint="merge some of them with `reshape`")


@contextmanager
def active_scope(scope: Scope | None) -> Iterator[None]:
    """With None, plain Python can run during a parse, and the `tk.*` functions raise an error."""
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Scope:
    scope = _current.get()
    assert scope is not None
    return scope


def builtin(function: F) -> F:
    """Marks a name of the language: the front end calls it, where it would inline any other function."""

    @functools.wraps(function)
    def inside_kernel(*args: Any, **kwargs: Any) -> Any:
        if _current.get() is None:
            is_public = function.__name__ in suggestions.public_names()
            raise CompileError(
                f"{f'`tk.{function.__name__}`' if is_public else 'this function'} works only inside a kernel",
                hint="decorate the function with `@tk.kernel`, or call it from one that is",
            )
        return function(*args, **kwargs)

    inside_kernel.is_builtin = True  # type: ignore[attr-defined]
    return cast(F, inside_kernel)
