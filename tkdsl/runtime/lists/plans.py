"""Parses a kernel for the kinds of member that a call has, and sorts later calls' members into those kinds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tkdsl.backends.interface import View
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.errors import ArgumentError, CompileError
from tkdsl.frontend.constants import freeze
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.kernel import Argument, variable_for
from tkdsl.frontend.lists.kernel import parse_with_lists
from tkdsl.frontend.lists.parser import ListParser
from tkdsl.frontend.lists.stages import Part
from tkdsl.frontend.lists.values import ArrayList, Family, Kind, NeedsMember, NeedsUnrolling
from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.core import Block, Function, Value
from tkdsl.ir.ops import written_memory
from tkdsl.ir.sizes import symbols
from tkdsl.language.values import same_kind
from tkdsl.runtime import failures
from tkdsl.runtime.arguments import USUAL_SIZE_LIMIT, Formals, Scalar, kind_of
from tkdsl.runtime.lists.programs import Forms

if TYPE_CHECKING:
    from tkdsl.runtime.kernel import Kernel

LONGEST_UNROLLED = 64  # members of a list that is compiled for its length
MOST_PLANS = 64  # for each kernel
OWN = "own"  # as an index: the member that a loop has come to
Described = Sequence[Any]  # for each argument, a `Given` or a sequence of them


class Place(NamedTuple):
    argument: int
    member: Any = None  # an index, `OWN`, or None if the argument is no list

    def of(self, args: Sequence[Any], position: int = 0) -> Any:
        item = args[self.argument]
        return item if self.member is None else item[position if self.member is OWN else self.member]


def is_list(item: Any) -> bool:
    return isinstance(item, list | tuple)


@dataclass(frozen=True)
class Recipe:
    """The lists that are unrolled, and the members of the others that are arguments of their own."""

    unrolled: frozenset[int] = frozenset()
    picked: tuple[Place, ...] = ()

    def shared(self, given: Described) -> list[Place]:
        whole = [Place(i) for i, item in enumerate(given) if not is_list(item)]
        return [*whole, *(Place(i, j) for i in sorted(self.unrolled) for j in range(len(given[i]))), *self.picked]

    def families(self, given: Described) -> list[list[int]]:
        by_length = defaultdict(list)
        for i, item in enumerate(given):
            if is_list(item) and i not in self.unrolled:
                by_length[len(item)].append(i)
        return list(by_length.values())

    def key(self, given: Described) -> Any:
        """All that a parse depends on, but for its guards and the kinds of member. None if a member is missing."""
        if any(not -len(given[i]) <= index < len(given[i]) for i, index in self.picked):
            return None
        shared = [(place, kind_of(place.of(given), None)) for place in self.shared(given)]
        return shared, self.families(given)


def _types_at(given: Described, arguments: Sequence[int], position: int) -> Hashable:
    return tuple([kind_of(given[i][position], None) for i in arguments])


def _elements_at(given: Described, arguments: Sequence[int], position: int) -> int:
    return sum(math.prod(item.shape) for i in arguments if isinstance(item := given[i][position], View))


@dataclass(eq=False)
class Conditions:
    """What the parse assumed and asserted of one kind of member, or of the shared arguments."""

    types: Hashable = None
    numbers: list[Value] = field(default_factory=list)  # its sizes and scalars
    guards: list[Guard] = field(default_factory=list)
    checks: Block = field(default_factory=Block)


class Plan:
    """A kernel as parsed, and where the values of its program come from. `models` are members of each family."""

    def __init__(
        self, kernel: Kernel, given: Described, constants: dict[str, Any], recipe: Recipe, models: list[list[int]]
    ) -> None:
        self.recipe, self.key, self.arguments = recipe, recipe.key(given), recipe.families(given)
        self.places: dict[Value, Place] = {}
        self.axes: dict[Value, tuple[Value, int]] = {}
        self.lengths: dict[Value, int] = {}  # with one of the arguments that has it
        self.kinds: dict[Value, tuple[int, Kind]] = {}  # of the members' arguments, with their family
        self._forms: dict[Any, Forms] = {}
        self.families: list[Family] = []
        self.shared, self.conditions = Conditions(), dict[Kind, Conditions]()
        self.dependencies, self._formals = Dependencies(), Formals()

        names = kernel._names
        arguments = {place: self._add(names, given, place, 0, self.shared) for place in recipe.shared(given)}
        members: dict[int, list[Argument]] = defaultdict(list)
        for lists, positions in zip(self.arguments, models):
            length = self._add_integer(f"len({names[lists[0]]})", len(given[lists[0]]), 1, self.shared)
            self.lengths[length] = lists[0]
            self.families.append(Family(names[lists[0]], length, []))
            for position in positions:
                own = Conditions(_types_at(given, lists, position))
                self.families[-1].kinds.append(kind := Kind(self._add_integer("position", position, 0, own)))
                self.conditions[kind] = own
                for i in lists:
                    members[i].append(self._add(names, given, Place(i, OWN), position, own))
                values = (members[i][-1].value for i in lists)
                self.kinds |= {value: (len(self.families) - 1, kind) for value in values if value}

        def variables(parser: ListParser) -> list[Any]:
            parser.members = {place: variable_for(arguments[place]) for place in recipe.picked}
            found = {place.argument: variable_for(item) for place, item in arguments.items() if place.member is None}
            for i in recipe.unrolled:
                found[i] = same_kind(given[i], [variable_for(arguments[Place(i, j)]) for j in range(len(given[i]))])
            parser.unrolled = {id(found[i]): names[i] for i in recipe.unrolled}
            for family, lists in zip(self.families, self.arguments):
                for i in lists:
                    container = tuple if isinstance(given[i], tuple) else list
                    found[i] = ArrayList(family, list(map(variable_for, members[i])), container, i)
            return [found[i] for i in range(len(given))]

        formals, function = self._formals, kernel.__tkdsl_function__
        parameters = [argument.value for argument in formals.arguments if argument.value]
        whole = Function(kernel.__name__, parameters, formals.sizes, Block(), Block())
        with failures.parsing(function, kernel._lines, formals, constants):
            self.parsed = parse_with_lists(
                function,
                kernel._lines,
                variables,
                whole,
                self.families,
                set(self.kinds),
                constants,
                formals.assumptions,
                self.dependencies,
            )
        self.location = whole.location
        self.written = written_memory(whole.body).intersection(parameters)
        self.used = {x for op in whole.body.walk() for x in op.operands if x in self.places}
        self._share_out_conditions()

    def _add(self, names: Sequence[str], given: Described, place: Place, position: int, own: Conditions) -> Argument:
        name = names[place.argument] + ("" if place.member in (None, OWN) else f"[{place.member}]")
        if isinstance(item := place.of(given, position), View) and place.member is not None:
            item = replace(item, weak=False)  # A number would be loaded once, outside the loops over members.
        one = Formals.of([name], [item], {}, None)
        self._formals.arguments += one.arguments
        self._formals.sizes += one.sizes
        self._formals.assumptions.known |= one.assumptions.known
        if value := one.arguments[0].value:
            self.places[value] = place
            self.axes |= {size: (value, axis) for axis, size in enumerate(one.sizes)}
            own.numbers += one.bind([item])
        return one.arguments[0]

    def _add_integer(self, name: str, number: int, low: int, own: Conditions) -> Value:
        one = Formals.of([name], [Scalar(np.int64(number), weak=True)], {}, None)
        (value,) = one.assumptions.known
        assert isinstance(value, Value)
        value.low, value.high = low, USUAL_SIZE_LIMIT
        self._formals.arguments += one.arguments
        self._formals.assumptions.known[value] = number
        own.numbers.append(value)
        return value

    def _share_out_conditions(self) -> None:
        def owner(mentioned: Any) -> Conditions:
            return next((x for x in self.conditions.values() if not mentioned.isdisjoint(x.numbers)), self.shared)

        self.decisive: set[Any] = set()  # whose values decide more than the shared assertions
        for guard in self._formals.assumptions.guards:
            mentioned = {*symbols(guard.left), *symbols(guard.right)}
            owner(mentioned).guards.append(guard)
            self.decisive |= mentioned
        ops = self.parsed.checks.ops
        for check in (op for op in ops if op.name == "assert"):
            needed = backward_slice(check.operands, ops)
            owner(needed).checks.ops += [op for op in ops if op is check or not needed.isdisjoint(op.results)]
            self.decisive |= set() if owner(needed) is self.shared else needed

    def is_own(self, value: Value) -> bool:
        """Whether each member has an array of its own for it."""
        return value in self.kinds or value in self.parsed.per_member

    def every_place(self, given: Described) -> Iterator[Place]:
        for i, item in enumerate(given):
            yield from (Place(i, j) for j in range(len(item))) if is_list(item) else [Place(i)]

    def forms(self, kernel: Kernel, part: Part, kind: Kind | None) -> Forms:
        if (key := (part, kernel._backend)) not in self._forms:
            self._forms[key] = Forms(kernel, self, part, kind.position if kind else None)
        return self._forms[key]

    def number(self, value: Value, args: Sequence[Any], position: int) -> Any:
        """A size or a scalar, as `args` have it."""
        if value in self.places:
            item = self.places[value].of(args, position)
            return item.number if isinstance(item, Scalar) else item
        if value in self.axes:
            memory, axis = self.axes[value]
            return self.places[memory].of(args, position).shape[axis]
        return len(args[self.lengths[value]]) if value in self.lengths else position

    def numbers(self, own: Conditions, args: Sequence[Any], position: int = 0) -> dict[Value, Any]:
        return {value: self.number(value, args, position) for value in own.numbers}

    def sort(self, given: Described) -> Binding | None:
        """None if the plan is not for such a call."""
        shared = self.numbers(self.shared, given) if self.recipe.key(given) == self.key else None
        if shared is None or not all(guard.holds(shared) for guard in self.shared.guards):
            return None
        binding = Binding(self, {kind: [] for kind in self.conditions}, [[] for _ in self.families])
        for family, lists, strays in zip(self.families, self.arguments, binding.strays):
            for position in range(len(given[lists[0]])):
                types = _types_at(given, lists, position)
                for kind in (kind for kind in family.kinds if self.conditions[kind].types == types):
                    numbers = shared | self.numbers(self.conditions[kind], given, position)
                    if all(guard.holds(numbers) for guard in self.conditions[kind].guards):
                        binding.positions[kind].append(position)
                        break
                else:
                    strays.append(position)
        return binding


@dataclass
class Binding:
    plan: Plan
    positions: dict[Kind, list[int]]
    strays: list[list[int]]  # for each family, the members of no kind

    def check(self, given: Described) -> None:
        plan = self.plan
        shared = plan.numbers(plan.shared, given)
        Evaluator(shared).run(plan.shared.checks)
        for kind, own in plan.conditions.items():
            for position in self.positions[kind] if own.checks.ops else ():
                Evaluator(shared | plan.numbers(own, given, position)).run(own.checks)


def bind(kernel: Kernel, given: Described, constants: dict[str, Any]) -> Binding:
    """Finds or makes the plan for a call, and checks its assertions."""
    key = [(type(item), not item) if is_list(item) else None for item in given], freeze(constants)
    with kernel._compiling():
        plans = kernel._for_lists.setdefault("plans", [])
        bindings = (plan.sort(given) for its_key, plan in plans if its_key == key and plan.dependencies.unchanged())
        binding = next((x for x in bindings if x and not any(x.strays) and all(x.positions.values())), None)
        if binding is None:
            binding = _new_binding(kernel, given, constants)
            plans[:] = [(key, binding.plan), *plans[: MOST_PLANS - 1]]
    binding.check(given)
    return binding


def _new_binding(kernel: Kernel, given: Described, constants: dict[str, Any]) -> Binding:
    recipe = Recipe(frozenset(i for i, item in enumerate(given) if is_list(item) and not item))
    while True:
        try:
            return _bind_with(kernel, given, constants, recipe)
        except NeedsMember as need:
            name, length = kernel._names[need.argument], len(given[need.argument])
            if not -length <= need.index < length:
                message = f"`{name}` has no member {need.index}, since its length is {length}"
                raise ArgumentError(message, need.location) from None
            recipe = replace(recipe, picked=(*recipe.picked, Place(need.argument, need.index)))
        except NeedsUnrolling as need:
            lists = next(x for x in recipe.families(given) if kernel._names[x[0]] == need.family.name)
            if (length := len(given[lists[0]])) > LONGEST_UNROLLED:
                message = f"{need.message}; `{need.family.name}` has {length} members, too many to unroll"
                hint = f"lists of up to {LONGEST_UNROLLED} are unrolled; take longer ones in a `for` or a comprehension"
                raise CompileError(message, need.location, need.hint or hint) from None
            picked = tuple(place for place in recipe.picked if place.argument not in lists)
            recipe = Recipe(recipe.unrolled.union(lists), picked)


def _bind_with(kernel: Kernel, given: Described, constants: dict[str, Any], recipe: Recipe) -> Binding:
    """A member that breaks the guards of its kind becomes the model of another."""
    families = recipe.families(given)
    models: list[list[int]] = [[] for _ in families]
    strays = [list(range(len(given[lists[0]]))) for lists in families]
    while True:
        for lists, own, positions in zip(families, models, strays):
            own += _largest_of_each_type(given, lists, positions)
        binding = Plan(kernel, given, constants, recipe, models).sort(given)
        assert binding is not None
        if not any(strays := binding.strays):
            return binding


def _largest_of_each_type(given: Described, lists: Sequence[int], positions: Sequence[int]) -> Iterator[int]:
    """A parse for a size of 0 or 1 may suit no other."""
    by_size = sorted(positions, key=lambda position: _elements_at(given, lists, position))
    return iter({_types_at(given, lists, position): position for position in by_size}.values())
