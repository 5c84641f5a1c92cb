"""Gives a run-time check to each index that is neither proved to be in range nor tested before the launch.

A check stands as far out of its loops as it can. It spares the elements that a later `where` discards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tkdsl.frontend.inequalities import Inequality, positive
from tkdsl.ir import sizes
from tkdsl.ir.analysis.value_ranges import RangeAnalysis, ends_of
from tkdsl.ir.builder import Builder, constant_of
from tkdsl.ir.core import Block, Function, Op, Value
from tkdsl.ir.ops import INDEXED, WINDOWED, is_guarded, source_shape, window_axes
from tkdsl.ir.ops.checks import before_wrapping, expect_index, index_attributes, is_inside
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, at_most
from tkdsl.language.scope import Scope
from tkdsl.lowering.conditions import Condition, conjuncts
from tkdsl.lowering.demand import Demand, find_demand


class _Place(NamedTuple):
    block: Block
    op: Op


def add_checks(function: Function, scope: Scope) -> None:
    """`scope` is the one that `function` was parsed in."""
    checker = _Checker(function, scope)
    checker.visit(function.body, [])
    checker.finish()


class _Checker:
    def __init__(self, function: Function, scope: Scope) -> None:
        self.function, self.scope = function, scope
        self.enclosures = RangeAnalysis()
        self.before: dict[Op, list[Op]] = {}
        self.moved: set[Op] = set()  # checks that others have replaced
        self.made: set[tuple[Block, Size, tuple[Size, ...]]] = set()
        self.demands: dict[Block, Demand] = {}
        self.defined: dict[Block, set[Symbol]] = {}

    def visit(self, block: Block, outer: list[_Place]) -> None:
        for op in block.ops:
            path = [*outer, _Place(block, op)]
            if op.name == "expect":
                self._existing(path)
            elif op.name in WINDOWED + INDEXED and not op.attributes.get("padded"):
                self._access(path)
            for region in op.regions:
                self.visit(region, path)

    def finish(self) -> None:
        body = self.function.body
        for block in (body, *(region for op in body.walk() for region in op.regions)):
            block.ops = [new for op in block.ops for new in (*self.before.get(op, ()), op) if new not in self.moved]

    def _builder(self, before: Op, like: Op) -> Builder:
        builder = Builder(Block(ops=self.before.setdefault(before, [])))
        builder.location = like.location
        return builder

    def _existing(self, path: Sequence[_Place]) -> None:
        block, op = path[-1]
        if op.attributes.get("has_subject"):
            self.moved.add(op)
            holds, *shown, subject = op.operands
            conditions = self._demand(block).get(subject, [])
            builder = self._after(path[-1], conditions)
            attributes = {name: item for name, item in op.attributes.items() if name != "has_subject"}
            builder.add("expect", [_unless_unused(builder, holds, conditions), *shown], **attributes)
        elif inequality := Inequality.of(op):
            self.moved.add(op)
            self._require(inequality, path)

    def _access(self, path: Sequence[_Place]) -> None:
        op = path[-1].op
        # The test before the launch reads no array, and gives up on an access that needs one.
        placed_by = [*op.symbols(), *(indices_of(op) if op.name in INDEXED else ())]
        placed_by += [symbol for size in op.operands[0].shape for symbol in sizes.symbols(size)]
        is_tested = not any(self.scope.is_from_data(value, shapes=True) for value in placed_by)
        required = [x for axis in range(len(source_shape(op))) for x in self._along(path, axis)]
        for inequality in required:
            self._require(inequality, path, is_tested and not op.attributes.get("padded"))
        if op.name == "slice" and op.attributes.get("padded"):  # only a `take` may read outside a computed value
            source = op.operands[0]
            op.operands += [_window_positions(self._builder(op, op), op, axis) for axis in range(source.rank)]
            op.name, op.attributes = "take", {"limits": source.shape, "padded": True}

    def _along(self, path: Sequence[_Place], axis: int) -> list[Inequality]:
        """What keeps the first and last position along one axis in range.

        Where those cannot be told, or a `where` may discard the ones out of range, each index is checked instead.
        """
        place, op = path[-1], path[-1].op
        length, name = source_shape(op)[axis], f"axis {axis} of `{op.operands[0].name or 'this array'}`"
        if op.name in WINDOWED:
            start, count = op["origin"][axis], op["extent"][axis]
            index = sizes.as_symbol(start)
            if count is None and isinstance(index, Value) and self.scope.is_from_data(index):
                return self._each_index(place, index, length, name)
            last = start if count is None else start + _unclamped(count) - 1
            required = _in_range(start, last, [1 if count is None else count], length, name)
            if False in self._verdicts(required, path):  # in doubt, a tile keeps its hoisted check
                return self._each_index(place, _window_positions(self._builder(op, op), op, axis), length, name)
            return required
        index = indices_of(op)[axis]
        if ends := None if self.scope.is_from_data(index) and not index.rank else ends_of(index):
            required = _in_range(ends.low, ends.high, [index.shape[i] for i in sorted(ends.axes)], length, name)
            if all(self._verdicts(required, path)):
                return required
        return [] if self._wraps_into_range(index, length) else self._each_index(place, index, length, name)

    def _wraps_into_range(self, index: Value, length: Size) -> bool:
        """Whether an index such as `arange(n) - 1` lies between `-length` and `length`, unless it is empty."""
        written = before_wrapping(index, length)
        if not (written and (ends := ends_of(written))):
            return False
        spare = [0, *(count - 1 for count in written.shape)]
        margins = ends.low + length, length - 1 - ends.high
        return all(any(at_most(n, margin) for n in spare) or self._always(0, margin) for margin in margins)

    def _verdicts(self, required: Sequence[Inequality], path: Sequence[_Place]) -> Iterator[bool | None]:
        """Whether each holds in every iteration, or None if only the run can tell. They matter only under a `where`."""
        for inequality in required:
            if not self.enclosures.at_most(inequality.small, inequality.large) and self._used_where(path[-1]):
                lifted, _ = self._lifted(inequality, path)
                if self._always(lifted.small, lifted.large):
                    yield True
                elif self.scope.assumptions.for_call:
                    yield self.scope.decide(lifted.small, lifted.large)
                else:
                    yield sizes.compare("le", lifted.small, lifted.large)

    def _each_index(self, place: _Place, index: Value, length: Size, name: str) -> list[Inequality]:
        op, high = place.op, self.enclosures.of(index).high
        if high is not None and self.enclosures.is_not_negative(index):
            if self._always(high + 1, length):
                return []
            if self._always(_unclamped(high) + 1, length):  # as a remainder is, unless the axis is empty
                return _in_range(0, 0, index.shape, length, name)
        conditions = self._used_where(place)
        if spread := index.made_by("arrange"):
            index, conditions = spread.operands[0], [condition.in_operand(spread, 0) for condition in conditions]
        elif not index.rank:
            conditions = [condition._replace(axes=(None,) * len(condition.axes)) for condition in conditions]
        if conditions:
            op.attributes["padded"] = True
        builder = self._after(place, conditions)
        holds = _unless_unused(builder, is_inside(builder, index, length), conditions)
        expect_index(builder, holds, index, length, name)
        return []

    def _always(self, small: Size, large: Size) -> bool:
        """A variant for a call may be specialised on it. A signature must not refuse a call that would have run."""
        for_call = self.scope.assumptions.for_call
        return self.enclosures.at_most(small, large) or (for_call and self.scope.always_at_most(small - large, 0))

    def _equal(self, a: Size, b: Size) -> bool:
        """Specialises on it, where they happen to be."""
        assumptions = self.scope.assumptions
        if a != b and (assumptions.peek(a) is None or assumptions.peek(a) != assumptions.peek(b)):
            return False
        assumptions.require(a, "==", b)
        return True

    def _demand(self, block: Block) -> Demand:
        if block not in self.demands:
            self.demands[block] = find_demand(block.ops, self._equal)
        return self.demands[block]

    def _used_where(self, place: _Place) -> list[Condition]:
        op = place.op
        if op.name not in ("store", "scatter"):
            return self._demand(place.block).get(op.result, [])
        addend = op.operands[1]
        while cast := addend.made_by("cast"):
            addend = cast.operands[0]
        choice = addend.made_by("where") if op.attributes.get("combine") == "add" else None
        return list(conjuncts(choice.operands[0], True)) if choice and constant_of(choice.operands[2]) == 0 else []

    def _after(self, place: _Place, conditions: list[Condition]) -> Builder:
        """Builds just before the op, or else as soon as the conditions are known."""
        ops, makers = place.block.ops, {condition.source.producer for condition in conditions}
        ready = max((i + 1 for i, op in enumerate(ops) if op in makers), default=0) if makers else 0
        return self._builder(ops[ready] if ready and ready > ops.index(place.op) else place.op, place.op)

    def _require(self, inequality: Inequality, path: Sequence[_Place], is_tested: bool = False) -> None:
        if self.enclosures.at_most(inequality.small, inequality.large):
            return
        if is_tested and self._is_for_host(*self._lifted(inequality, path, roughly=True)):
            return
        lifted, depth = self._lifted(inequality, path)
        block, op = path[depth]
        key = block, lifted.large - lifted.small, lifted.counts
        if key in self.made or self.enclosures.at_most(lifted.small, lifted.large):
            return
        self.made.add(key)
        if self._is_for_host(lifted, depth):
            copier = Rewriter(self.function.checks)
            copier.visit_all(list({x: None for symbol in lifted.symbols for x in self.scope.recipe(symbol) or ()}))
            builder = Builder()
            builder.location = path[-1].op.location
            lifted.build(builder)
            copier.visit_all(builder.block.ops)
        elif not self._always(lifted.small, lifted.large):
            lifted.build(self._builder(op, path[-1].op))

    def _is_for_host(self, inequality: Inequality, depth: int) -> bool:
        return depth == 0 and all(map(self.scope.follows_from_arguments, inequality.symbols))

    def _lifted(self, inequality: Inequality, path: Sequence[_Place], roughly: bool = False) -> tuple[Inequality, int]:
        """As far out as it goes, and that depth. `roughly`, it goes as far as the test before the launch sees."""
        depth = len(path) - 1
        while depth:
            block, owner = path[depth].block, path[depth - 1].op
            if block not in self.defined:
                self.defined[block] = {value for op in block.ops for value in op.results}
                self.defined[block].update(owner.carried if owner.name == "for" else ())
            local = inequality.symbols & self.defined[block]
            if local and not (roughly and all(map(self.scope.follows_from_arguments, local))):
                break
            lifted: Inequality | None = None if is_guarded(owner) else inequality
            if owner.name == "if" and not (roughly and self.scope.follows_from_arguments(owner.operands[0])):
                lifted = None
            for axis in owner.axes:
                lifted = lifted and lifted.over(axis, roughly)
            if lifted is None:
                break
            inequality, depth = lifted, depth - 1
        return inequality, depth


def _in_range(first: Size, last: Size, counts: Sequence[Size], length: Size, name: str) -> list[Inequality]:
    """`counts` must all be positive for there to be any position."""
    attributes = tuple(index_attributes(name).items())
    return [
        Inequality(small, large, positive(counts), (shown, length), attributes)
        for small, large, shown in ((0, first, first), (last + 1, length, last))
    ]


def _window_positions(builder: Builder, window: Op, axis: int) -> Value:
    """The position along one axis of each element that it reads."""
    start, count = window["origin"][axis], window["extent"][axis]
    if count is None:
        return builder.index(start)
    axes = [0 if i == axis else None for i in window_axes(window)]
    return builder.arrange(builder.iota(start, count), axes, window.result.shape)


def _unclamped(count: Size) -> Size:
    """`x` for `max(x, 0)`, which it equals wherever it is positive."""
    parts = [part for part in sizes.minimum_parts(-count) if not at_most(0, part)]
    return -sizes.minimum(*parts) if parts else count


def _unless_unused(builder: Builder, holds: Value, conditions: Sequence[Condition]) -> Value:
    for condition in conditions:
        holds = builder.elementwise("or", holds, builder.elementwise("not", condition.build(builder, holds.shape)))
    return holds
