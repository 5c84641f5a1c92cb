"""Loops, comprehensions and reductions over lists."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.frontend.calls import Parser
from tkdsl.frontend.control_flow.paths import Ending
from tkdsl.frontend.frames import Unavailable, assigned_names
from tkdsl.frontend.lists.values import ABSENT, Accumulator, ArrayList, Family, Kind, NeedsMember, NeedsUnrolling
from tkdsl.frontend.operators import condition, elements, negate, operate
from tkdsl.frontend.updates import is_memory
from tkdsl.ir.core import Block, Memory
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.sizes import Expr
from tkdsl.language import arithmetic, concatenation, reducing
from tkdsl.language.arithmetic import apply
from tkdsl.language.indexing import loads_stores
from tkdsl.language.indexing.views import Whole
from tkdsl.language.library import creation
from tkdsl.language.values import NeedsConstant, converted, default_dtype, operand, wrap

_OPERATORS = {ast.Add: "add", ast.Mult: "mul", ast.BitOr: "or", ast.BitAnd: "and"}
_EXTREMES = {max: "maximum", min: "minimum", arithmetic.maximum: "maximum", arithmetic.minimum: "minimum"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min", "or": "any", "and": "all"}
_OWN = Unavailable("was set inside a loop over lists, and is unavailable after it", "collect it with a comprehension")


class ListParser(Parser):
    families: Sequence[Family] = ()
    members: dict[tuple[int, int], Any]  # those that are arguments of their own, by their list and their index
    unrolled: dict[int, str]  # the names of the arguments that are Python lists, by identity
    kind: Kind | None = None  # of the member whose code is being parsed

    def for_each_kind(self, over: ArrayList, body: Callable[[Any], Any], results: Sequence[Memory] = ()) -> list[Any]:
        """Emits a loop over the members, and gives what `body` makes of each kind's item."""
        scope, family = self.scope, over.family
        if self.kind or scope.loops or scope.in_grid:
            raise NeedsUnrolling(family, "a loop over lists stands inside another loop")
        made = []
        for kind, item in zip(family.kinds, over.items):
            kind.blocks.append(Block())
            with ExitStack() as stack:
                for block in kind.blocks:  # The earlier ones stay in scope.
                    stack.enter_context(scope.inside(block))
                self.kind = kind
                try:
                    made.append(ABSENT if item is ABSENT else body(item))
                except NeedsUnrolling:
                    raise
                except NeedsConstant as error:
                    unrolling = NeedsUnrolling(family, error.message)
                    unrolling.location, unrolling.hint = error.location, error.hint
                    raise unrolling from None
                finally:
                    self.kind = None
        regions = [kind.blocks[-1] for kind in family.kinds]
        scope.add("grid", [], results, regions, ranges=(), family=self.families.index(family))
        return made

    def _mapped(self, over: ArrayList, body: Callable[[Any], Any]) -> ArrayList | list[Any]:
        mapped = ArrayList(over.family, self.for_each_kind(over, body))
        return mapped if any(mapped.present) else []

    # Statements

    def _run_over(self, node: ast.For, over: Any) -> Ending:
        if not isinstance(over, ArrayList):
            return super()._run_over(node, over)
        before, family = self.frame.variables, over.family
        rebound, own = self._rebound_names(node), assigned_names([node.target])
        carried = [name for name in rebound if name not in own and not isinstance(before.get(name, _OWN), Unavailable)]
        in_memory, collected = self._used_only_to_collect(node)
        starts = {name: Accumulator(family, name) for name in (*carried, *in_memory)}

        def iteration(item: Any) -> dict[str, Any]:
            empty: dict[str, list[Any]] = {name: [] for name in collected}
            self.made_in |= {id(items): (items, self.scope.block) for items in empty.values()}
            self.frame.variables = before | dict.fromkeys(rebound, _OWN) | starts | empty
            if self._iteration(node, item).going is not True:
                raise NeedsUnrolling(family, "this loop may be left early")
            return self.frame.variables

        try:
            afters = self.for_each_kind(over, iteration)
        finally:
            self.frame.variables = before
        variables = before | dict.fromkeys(rebound, _OWN)
        for name, start in starts.items():
            total = self._accumulated(before[name], start, [start if x is ABSENT else x[name] for x in afters])
            if name not in in_memory:
                variables[name] = total
            elif isinstance(total, Unavailable):
                start.refuse()
            elif total is not before[name]:
                loads_stores.set_item(before[name], ..., total)
        for name in collected:
            appended = self._single(family, [[] if after is ABSENT else after[name] for after in afters])
            variables[name] = appended or before[name]
        self.frame.variables = variables
        return Ending()

    def _used_only_to_collect(self, node: ast.For) -> tuple[list[str], list[str]]:
        """The scalars in memory that the body only updates, and the empty lists that it only appends to."""
        nodes = [inner for statement in node.body for inner in ast.walk(statement)]
        updated = {x.target for x in nodes if isinstance(x, ast.AugAssign) and type(x.op) in _OPERATORS}
        appended = {x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr == "append"}
        held = _held({id(frame): frame.variables for frame in (*self.callers, self.frame)})
        in_memory, collected = [], []
        for name, item in self.frame.variables.items():
            uses = {x for x in (*nodes, *ast.walk(node.target)) if isinstance(x, ast.Name) and x.id == name}
            if not uses:
                continue
            if uses <= updated and is_memory(item) and not (item.shape or item.is_argument):
                in_memory += [name] if sum(is_memory(x) and x.memory is item.memory for x in held) == 1 else []
            elif uses <= appended and type(item) is list and not item and self.is_mutable(item):
                collected += [name] if sum(x is item for x in held) == 1 else []
        return in_memory, collected

    def _accumulated(self, initial: Any, start: Accumulator, ends: Sequence[Any]) -> Any:
        if not all(isinstance(end, Accumulator) and end.name == start.name for end in ends):
            return next((end for end in ends if isinstance(end, Unavailable)), _OWN)
        operations = {end.operation for end in ends} - {None}
        if len(operations) > 1:
            start.refuse()
        if not operations:
            return initial
        (operation,) = operations
        return apply(operation, initial, self._reduced(operation, ArrayList(start.family, [end.term for end in ends])))

    def _updated(self, node: ast.AugAssign, old: Any, given: Any) -> Any:
        if isinstance(old, Accumulator):
            return self._operate(type(node.op), old, given)
        return super()._updated(node, old, given)

    def _update_item(self, node: ast.AugAssign, owner: Any, index: Any) -> None:
        if not isinstance(owner, ArrayList):
            super()._update_item(node, owner, index)
        elif self._updated(node, member := self.subscript(owner, index), self.evaluate(node.value)) is not member:
            owner.refuse()

    # Expressions

    def evaluate_BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(type(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def _operate(self, kind: Any, left: Any, right: Any) -> Any:
        if kind in _OPERATORS and (isinstance(left, Accumulator) or isinstance(right, Accumulator)):
            return _accumulate(_OPERATORS[kind], left, right)
        return operate(kind, left, right)

    def evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return negate(self.test(node.operand)) if isinstance(node.op, ast.Not) else super().evaluate_UnaryOp(node)

    def test(self, node: ast.expr) -> Any:
        """An empty list is always unrolled, and every kind has a member."""
        with self.at(node):
            return isinstance(item := self.evaluate(node), ArrayList) or condition(item)

    def subscript(self, owner: Any, index: Any) -> Any:
        if not isinstance(owner, ArrayList):
            return super().subscript(owner, index)
        kinds = owner.family.kinds
        if self.kind in kinds and isinstance(index, Expr) and index == self.kind.position.size and all(owner.present):
            return owner.items[kinds.index(self.kind)]
        if type(index) is not int or owner.argument is None:
            raise NeedsUnrolling(owner.family, "this index is not the position of a loop over lists of that length")
        if (owner.argument, index) not in self.members:
            raise NeedsMember(owner.argument, index, self.scope.location)
        return self.members[owner.argument, index]

    def evaluate_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        first, *later = node.generators

        def comprehend(items: Sequence[Any]) -> list[Any]:
            given = ast.copy_location(ast.Constant(tuple(items)), first.iter)  # type: ignore[arg-type]
            generators = [ast.comprehension(first.target, given, first.ifs, 0), *later]
            return self._comprehend(generators, lambda: self.evaluate(node.elt))

        with self.at(first.iter):
            over = self.evaluate(first.iter)
            items = [] if isinstance(over, ArrayList) else elements(over)
        if not isinstance(over, ArrayList):
            return comprehend(items)
        made = self.for_each_kind(over, lambda item: comprehend([item]))
        return self._single(over.family, [[] if items is ABSENT else items for items in made]) or []

    evaluate_GeneratorExp = evaluate_ListComp

    def _single(self, family: Family, made: Sequence[list[Any]]) -> ArrayList | None:
        if any(len(items) > 1 for items in made):
            raise NeedsUnrolling(family, "one member gives several items")
        return ArrayList(family, [items[0] if items else ABSENT for items in made]) if any(made) else None

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is zip or function is map:
            self._require_equal_lengths(args)
        if function is range and len(args) == 1 and isinstance(args[0], Expr):
            for family in (family for family in self.families if family.length.size == args[0]):
                return ArrayList(family, [kind.position.size for kind in family.kinds])
        if isinstance(function, Hashable) and any(isinstance(item, ArrayList | Accumulator) for item in args):
            if function in _EXTREMES and len(args) == 2 and not any(isinstance(x, ArrayList) for x in args):
                return _accumulate(_EXTREMES[function], *args)
            if (found := self._call_on_list(function, args, kwargs)) is not NotImplemented:
                return found
        if getattr(function, "is_builtin", False):
            for item in (item for item in (*args, *kwargs.values()) if isinstance(item, ArrayList)):
                item.refuse()
        return super().call(function, args, kwargs)

    def _require_equal_lengths(self, args: Sequence[Any]) -> None:
        """Python would stop at the shortest, and leave the last parameters as they were."""
        lengths = {self.unrolled[id(x)]: len(x) for x in args if id(x) in self.unrolled}
        known = self.scope.assumptions.known
        lengths |= {x.family.name: known[x.family.length] for x in args if isinstance(x, ArrayList)}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
            raise ArgumentError(f"these lists differ in length: {listed}", hint="give each as many members")

    def _call_on_list(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is map:
            return self._mapped(_zipped(args[1:]), lambda items: self.call(args[0], list(items), {}))
        if function is zip:
            return _zipped(args)
        over, *rest = args
        if not isinstance(over, ArrayList):
            return NotImplemented
        if function in (list, tuple):
            return replace(over, container=function)
        if function is isinstance:
            return issubclass(over.container, *rest)
        if function in (sum, math.prod):
            operation, identity = ("add", 0) if function is sum else ("mul", 1)
            return apply(operation, rest[0] if rest else kwargs.get("start", identity), self._reduced(operation, over))
        if function in (max, min) and not rest and set(kwargs) <= {"default"}:
            return self._reduced(_EXTREMES[function], over)
        if function in (any, all):
            tests = ArrayList(over.family, self.for_each_kind(over, condition))
            return self._reduced("or" if function is any else "and", tests)
        if not all(over.present):
            return NotImplemented
        if function is len:
            return over.family.length.size
        if function is enumerate:
            start = rest[0] if rest else kwargs.get("start", 0)
            positions = [apply("add", kind.position.size, start) for kind in over.family.kinds]
            return ArrayList(over.family, list(zip(positions, over.items)))
        if function in (concatenation.stack, creation.asarray, creation.array) and not (rest or kwargs):
            return self._vector(over, default_dtype(self._combined("maximum", over)))
        return NotImplemented

    # Reductions

    def _combined(self, operation: str, over: ArrayList) -> Any:
        """An array of the type that the members' scalars have together."""
        with self.scope.inside(Block()):  # The ops that this makes are thrown away.
            terms = [operand(item) for item in over.items if item is not ABSENT]
            if any(term.shape or (operation in ("or", "and") and term.dtype is not bool_) for term in terms):
                raise NeedsUnrolling(over.family, "this combines the members' arrays, and not a scalar from each")
            first = 0 if operation == "add" else terms[0]
            return operand(functools.reduce(functools.partial(apply, operation), terms, first))

    def _vector(self, over: ArrayList, dtype: Any, fill: Any = None) -> Whole:
        def give(item: Any) -> None:
            self.scope.add("yield", [converted(operand(item), dtype)])

        filled = ArrayList(over.family, [fill if item is ABSENT else item for item in over.items])
        self.for_each_kind(filled, give, [Memory(dtype, (over.family.length.size,))])
        return Whole(self.scope.block.ops[-1].result)

    def _reduced(self, operation: str, over: ArrayList) -> Any:
        name, like = _REDUCTIONS[operation], self._combined(operation, over)
        identity = name == "all" if name in ("any", "all") else REDUCTIONS[name].identity(like.dtype)
        total = getattr(reducing, name)(self._vector(over, like.dtype, identity))
        return wrap(converted(operand(total), like.dtype), like.weak)


def _accumulate(operation: str, left: Any, right: Any) -> Accumulator:
    running, term = (left, right) if isinstance(left, Accumulator) else (right, left)
    if running.operation not in (None, operation) or operand(term).shape:
        running.refuse()
    term = operand(term) if running.term is ABSENT else apply(operation, running.term, term)
    return Accumulator(running.family, running.name, operation, term)


def _zipped(lists: Sequence[Any]) -> ArrayList:
    first = next(item for item in lists if isinstance(item, ArrayList | Accumulator))
    if not (
        isinstance(first, ArrayList) and all(isinstance(x, ArrayList) and x.present == first.present for x in lists)
    ):
        raise NeedsUnrolling(first.family, "these sequences are not all lists of arguments with the same members")
    return ArrayList(first.family, [ABSENT if x[0] is ABSENT else x for x in zip(*(each.items for each in lists))])


def _held(item: Any, depth: int = 4) -> list[Any]:
    """`item` and all that it holds, containers included."""
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else ()
    return [item, *(inner for part in parts for inner in _held(part, depth - 1))] if depth else [item]
