"""Evaluates expressions: constants as ordinary Python, anything else by appending ops."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tkdsl.errors import CompileError, Error, Location
from tkdsl.frontend.constants import MISSING
from tkdsl.frontend.dependencies import Dependencies, evaluate
from tkdsl.frontend.frames import Closure, Frame
from tkdsl.frontend.operators import condition, elements, negate, operate
from tkdsl.frontend.printing import Formatted
from tkdsl.frontend.source import Definition
from tkdsl.ir.core import Block, Value
from tkdsl.ir.sizes import Expr, Symbol, symbols
from tkdsl.language import attributes, limits, shaping, suggestions
from tkdsl.language.indexing import loads_stores
from tkdsl.language.indexing.aliases import Aliases
from tkdsl.language.indexing.local_arrays import local_behind
from tkdsl.language.scope import Scope
from tkdsl.language.tables import is_table
from tkdsl.language.values import (
    CALL_IT,
    RUN_TIME,
    Array,
    NeedsConstant,
    Packed,
    Stored,
    is_constant,
    is_function,
    what,
)

_PYTHON_FAULTS = (
    ArithmeticError,
    AttributeError,
    ImportError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def from_plain_python(fault: Exception, location: Location | None = None) -> CompileError:
    hint = "this runs as ordinary Python while the kernel compiles; check the constants that it uses"
    return CompileError(f"{type(fault).__name__}: {fault}", location, hint)


class Expressions(ABC):
    def __init__(self, scope: Scope, frame: Frame, dependencies: Dependencies) -> None:
        self.scope = scope
        self.aliases = scope.aliases = Aliases()
        self.frame = frame
        self.dependencies = dependencies
        self.made_in: dict[int, tuple[Any, Block]] = {}  # lists and dicts, by identity
        self.short_counters: set[Symbol] = set()  # the positions of loops that can be unrolled if need be
        self.updated: set[Value] = set()  # the memory that `+=` has written
        self.rebound: dict[Value, tuple[ast.AugAssign, Location | None]] = {}  # `+=` on values, by result
        # What each loop carried when it was last parsed. Finding that afresh would double the work at each depth.
        self.carried_before: dict[Any, list[str]] = {}
        self.callers: list[Frame] = []
        self.steps = 0

    @abstractmethod
    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def select(self, test: bool | Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`then() if test else otherwise()`."""

    @abstractmethod
    def assign(self, target: ast.expr, item: Any) -> None: ...

    @contextmanager
    def at(self, place: ast.AST | Location) -> Iterator[None]:
        """Ops and errors from within belong to `place`."""
        here = place if isinstance(place, Location) else self.frame.locate(place)
        try:
            with self.scope.at(here):
                yield
        except Error as error:
            error.location = error.location or here
            raise
        except RecursionError:
            raise limits.too_deep(here) from None
        except _PYTHON_FAULTS as fault:
            raise from_plain_python(fault, here) from fault

    @contextmanager
    def within(self, frame: Frame) -> Iterator[None]:
        self.callers.append(self.frame)
        self.frame = frame
        try:
            yield
        finally:
            self.frame = self.callers.pop()

    def evaluate(self, node: ast.expr) -> Any:
        with self.at(node):
            self.steps += 1
            if self.steps > limits.MOST_STEPS:
                message = f"the kernel unrolls to more than {limits.MOST_STEPS:,} expressions"
                raise limits.LimitExceeded(message, hint=limits.ROLL_UP)
            handler = getattr(self, f"evaluate_{type(node).__name__}", None)
            if handler is None:
                raise CompileError(
                    "this kind of expression is not supported in a kernel", hint="work it out beforehand"
                )
            item = handler(node)
            if isinstance(node, ast.BinOp | ast.UnaryOp):
                item = self.aliases.copied(item)
            if not isinstance(node, ast.Name):
                item = self.made_by(node, item)
        if isinstance(item, list | dict) and not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self.made_in.setdefault(id(item), (item, self.scope.block))
        return item

    def made_by(self, node: ast.AST, item: Any) -> Any:
        """Library functions assign into no values, so only the user's own arrays are followed."""
        return item if self.frame.source.is_library else self.aliases.made_at((node, self.frame.caller), item)

    @abstractmethod
    def writable(self, owner: Any) -> Any:
        """What an assignment into `owner` writes to."""

    def test(self, node: ast.expr) -> bool | Array:
        with self.at(node):
            return condition(self.evaluate(node))

    def evaluate_all(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            items += elements(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return items

    def evaluate_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def evaluate_Name(self, node: ast.Name) -> Any:
        return self.frame.look_up(node.id, self.dependencies)

    def evaluate_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.evaluate_all(node.elts))

    def evaluate_List(self, node: ast.List) -> Any:
        return self.evaluate_all(node.elts)

    def evaluate_Set(self, node: ast.Set) -> Any:
        return dict.fromkeys(self.evaluate_all(node.elts)).keys()  # a set that unrolls in a fixed order

    def evaluate_Dict(self, node: ast.Dict) -> Any:
        items: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            items |= {self.evaluate(key): self.evaluate(value)} if key else evaluate(dict, self.evaluate(value))
        return items

    def evaluate_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def evaluate_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = list(map(self.evaluate, node.values))
        return Formatted("".join(parts), parts) if any(isinstance(x, Formatted) for x in parts) else "".join(parts)

    def evaluate_FormattedValue(self, node: ast.FormattedValue) -> Any:
        item = self.evaluate(node.value)
        if not is_constant(item) or isinstance(item, Formatted):
            return Formatted(ast.unparse(node.value) if isinstance(item, Expr | tuple | str) else what(item), [item])
        shown = evaluate(repr, item) if node.conversion == ord("r") else item
        return evaluate(format, shown, self.evaluate(node.format_spec) if node.format_spec else "")

    def evaluate_NamedExpr(self, node: ast.NamedExpr) -> Any:
        item = self.evaluate(node.value)
        self.assign(node.target, item)
        return item

    def evaluate_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        if isinstance(owner, RUN_TIME):
            return self.aliases.share(attributes.attribute(owner, node.attr), [owner])
        has_state = hasattr(owner, "__dict__") or isinstance(getattr(type(owner), node.attr, None), property)
        if isinstance(owner, list | tuple | dict | str) and not has_state:
            return getattr(owner, node.attr)
        item = self.dependencies.attribute(owner, node.attr)
        if item is MISSING:
            hint = suggestions.advice_for_attribute(owner, node.attr)
            raise CompileError(f"`{ast.unparse(node.value)}` has no attribute `{node.attr}`", hint=hint)
        return item

    def evaluate_Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(self.evaluate(node.value), self.evaluate(node.slice))

    def subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Array | Stored | Packed):
            return loads_stores.view_of(owner, index)
        if is_function(owner):
            raise CompileError("cannot index a function", hint=CALL_IT)
        unrolls = isinstance(index, Expr) and self.short_counters.issuperset(symbols(index))
        if not is_constant(index) and not unrolls and is_table(owner):
            return loads_stores.look_up(owner, index)
        if isinstance(owner, RUN_TIME) or not is_constant(index):
            hint = "only arrays and tables of numbers take run-time indices; join arrays with `tk.stack`"
            error = CompileError if isinstance(owner, RUN_TIME) else NeedsConstant
            raise error(f"cannot index {what(owner)} with {what(index)}", hint=hint)
        return evaluate(operator.getitem, owner, index)

    def evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        item = self.evaluate(node.operand)
        return negate(item) if isinstance(node.op, ast.Not) else operate(type(node.op), item)

    def evaluate_BinOp(self, node: ast.BinOp) -> Any:
        return operate(type(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def evaluate_Compare(self, node: ast.Compare) -> Any:
        return self._compare(self.evaluate(node.left), list(zip(node.ops, node.comparators)))

    def _compare(self, left: Any, links: list[tuple[ast.cmpop, ast.expr]]) -> Any:
        """A chain stops at a scalar that is false. Arrays are compared element by element."""
        (kind, comparator), *later = links
        right = self.evaluate(comparator)
        outcome = first = operate(type(kind), left, right)
        if not later:
            return first
        if getattr(first, "shape", ()):
            return operate(ast.BitAnd, first, self._compare(right, later))

        def go_on() -> Any:
            nonlocal outcome
            return (outcome := self._compare(right, later))

        def stop() -> Any:
            return shaping.broadcast_to(first, outcome.shape) if getattr(outcome, "shape", ()) else first

        return self.select(condition(first), go_on, stop)

    def evaluate_BoolOp(self, node: ast.BoolOp) -> Any:
        def from_here(values: list[ast.expr]) -> Any:
            first = self.evaluate(values[0])
            if len(values) == 1:
                return first
            rest, itself = (lambda: from_here(values[1:])), (lambda: first)
            with self.at(values[0]):
                test = condition(first)
            return self.select(test, *((rest, itself) if isinstance(node.op, ast.And) else (itself, rest)))

        return from_here(node.values)

    def evaluate_IfExp(self, node: ast.IfExp) -> Any:
        return self.select(self.test(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def evaluate_Call(self, node: ast.Call) -> Any:
        function, first = self.evaluate(node.func), node.args[0] if node.args else None
        if isinstance(first, ast.Subscript) and getattr(function, "takes_place", False):
            owner = self.evaluate(first.value)
            place = loads_stores.Place(
                self.writable(owner) if local_behind(owner) else owner, self.evaluate(first.slice)
            )
            args = [place, *self.evaluate_all(node.args[1:])]
        else:
            args = self.evaluate_all(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            item = self.evaluate(keyword.value)
            kwargs |= {keyword.arg: item} if keyword.arg else evaluate(dict, item)
        return self.call(function, args, kwargs)

    def evaluate_Lambda(self, node: Definition) -> Closure:
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults)
        keyword_defaults = {name.arg: self.evaluate(default) for name, default in pairs if default}
        return Closure(node, self.frame, tuple(self.evaluate_all(node.args.defaults)), keyword_defaults)

    def evaluate_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        return self._comprehend(node.generators, lambda: self.evaluate(node.elt))

    evaluate_GeneratorExp = evaluate_ListComp

    def evaluate_DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        return dict(self._comprehend(node.generators, lambda: (self.evaluate(node.key), self.evaluate(node.value))))

    def _comprehend(self, generators: list[ast.comprehension], element: Callable[[], Any]) -> list[Any]:
        def produce(generators: list[ast.comprehension]) -> Iterator[Any]:
            if not generators:
                yield element()
                return
            with self.at(generators[0].iter):
                items = elements(self.evaluate(generators[0].iter))
            for item in items:
                self.assign(generators[0].target, item)
                if all(map(passes, generators[0].ifs)):
                    yield from produce(generators[1:])

        def passes(test: ast.expr) -> bool:
            if not isinstance(outcome := self.test(test), bool):
                message = "a comprehension's `if` must be constant"
                raise NeedsConstant(message, self.frame.locate(test), "select with `tk.where`")
            return outcome

        with self.within(replace(self.frame, parent=self.frame, variables={}, own_names=frozenset())):
            return list(produce(generators))
