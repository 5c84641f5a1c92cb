"""Branches and loops. Constant ones vanish; the others become `if`, `for` and `grid` ops."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.frontend import merging
from tkdsl.frontend.expressions import NeedsConstant
from tkdsl.frontend.frames import Unavailable, assigned_names
from tkdsl.frontend.merging import Fixed, Form, Mismatch
from tkdsl.frontend.python_builtins import condition, elements
from tkdsl.frontend.statements import Exit, Statements
from tkdsl.ir.builder import constant_of, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops import is_pure
from tkdsl.language import loops
from tkdsl.language.values import Array, Stored, Tile, what

MOST_UNROLLED = 4096
_KEEP_TYPE = "start it with the shape and dtype that it will have (`tk.zeros((m, n), tk.float32)`), or use `astype`"
_SHORTEN = "loop over a `range`, and keep its data in an array argument"
_ONE_SIDED = Unavailable("is not set on every path that leads here", "give it a value before the `if`")
_LOOP_LOCAL = Unavailable("was first set inside a loop, and is unavailable after it", "give it a value before the loop")
_GRID_LOCAL = Unavailable(
    "is assigned inside a grid, and nothing is carried between grid iterations or out of them",
    "store into an array instead, or accumulate in a plain `for` over `tk.tiles`",
)


class ControlFlow(Statements):
    def execute_If(self, node: ast.If, rest: Sequence[ast.stmt] = ()) -> Exit | None:
        with self.at(node.test):
            test = condition(self.evaluate(node.test))
        return self.decide(
            test,
            lambda side: self.run([*(node.body if side else node.orelse), *rest]),
            lambda test: self._both_branches(test, [*node.body, *rest], [*node.orelse, *rest]),
        )

    def _both_branches(self, test: Array, then: list[ast.stmt], otherwise: list[ast.stmt]) -> Exit | None:
        exits: list[Exit | None] = []

        def branch(statements: list[ast.stmt]) -> Any:
            exits.append(left := self.run(statements))
            if left and left.kind is not ast.Continue and self.frame.loop_depth:
                raise _run_time_exit(left)
            return left and left.item

        item = self.choose(test, lambda: branch(then), lambda: branch(otherwise))
        taken = [left for left in exits if left]
        return replace(taken[0], item=item) if taken else None

    def choose(self, test: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        scope, before = self.scope, self.frame.variables
        blocks, outcomes = [Block(), Block()], []
        for block, branch, holds in zip(blocks, (then, otherwise), (test.value, scope.elementwise("not", test.value))):
            self.frame.variables = dict(before)
            with scope.assuming(holds), scope.inside(block):
                item = branch()
            outcomes.append({**self.frame.variables, "": item})

        self.frame.variables, forms = before, {}
        for name in {**outcomes[0], **outcomes[1]}:
            a, b = (outcome.get(name, _ONE_SIDED) for outcome in outcomes)
            try:
                with scope.inside(Block()):
                    forms[name] = merging.join(Fixed(a), b)
            except Mismatch:
                lost = next((side for side in (a, b) if isinstance(side, Unavailable)), None)
                reason = f"is {what(a)} on one branch and {what(b)} on the other"
                if not name:
                    raise CompileError(f"the result {reason}", hint="give both the same shape and dtype") from None
                before[name] = lost or Unavailable(reason, "give it the same shape and dtype on both")
        yielded = []
        for block, outcome in zip(blocks, outcomes):
            with scope.inside(block):
                yielded.append(
                    [value for name, form in forms.items() for value in merging.flatten(form, outcome[name])]
                )
        results = iter(self._join_branches(test.value, blocks, yielded))
        before.update({name: merging.rebuild(form, results) for name, form in forms.items()})
        return before.pop("")

    def _join_branches(self, test: Value, blocks: list[Block], yielded: list[list[Value]]) -> list[Value]:
        scope, ops = self.scope, [op for block in blocks for op in block.ops]
        touched = [*yielded[0], *(value for op in ops for value in (*op.operands, *op.results))]
        if all(map(is_pure, ops)) and not any(value.rank for value in touched):  # cheap and safe, so run both
            scope.block.ops += ops
            return [self._select_scalar(test, a, b) for a, b in zip(*yielded)]
        for block, values in zip(blocks, yielded):
            with scope.inside(block):
                scope.add("yield", values)
        return scope.add("if", [test], [value.type for value in yielded[0]], blocks).results

    def _select_scalar(self, test: Value, a: Value, b: Value) -> Value:
        if a.dtype is bool_ and (b is test or constant_of(b) is False):
            return self.scope.elementwise("and", test, a)
        if a.dtype is bool_ and (a is test or constant_of(a) is True):
            return self.scope.elementwise("or", test, b)
        return self.scope.elementwise("where", test, a, b)

    def execute_While(self, node: ast.While) -> Exit | None:
        def rounds() -> Iterator[None]:
            while test := condition(self.evaluate(node.test)):
                if test is not True:
                    hint = "use `for` over `range` or `tk.tiles`, with an `if` inside"
                    raise CompileError("`while` on a run-time condition is not supported", hint=hint)
                yield

        return self._unroll(node, rounds())

    def execute_For(self, node: ast.For) -> Exit | None:
        over = self.evaluate(node.iter)
        if isinstance(over, range):
            variables = self.frame.variables
            try:
                self._loop(node, loops.counted(over.start, over.stop, over.step))
            except NeedsConstant:  # such as `weights[i]`, on a tuple
                self.frame.variables = variables
            else:
                return self.run(node.orelse)
        if isinstance(over, loops.Loop | loops.Grid):
            (self._loop if isinstance(over, loops.Loop) else self._grid)(node, over)  # type: ignore[arg-type]
            return self.run(node.orelse)
        with self.at(node.iter):
            items = elements(over)
        return self._unroll(node, map(functools.partial(self.assign, node.target), items))

    def _unroll(self, node: ast.For | ast.While, rounds: Iterator[None]) -> Exit | None:
        for count, _ in enumerate(rounds):
            if count == MOST_UNROLLED:
                raise CompileError(f"this loop unrolls more than {MOST_UNROLLED} times", hint=_SHORTEN)
            left = self._trip(node)
            if left and left.kind is not ast.Continue:
                return left if left.kind is ast.Return else None
        return self.run(node.orelse)

    def _trip(self, node: ast.For | ast.While) -> Exit | None:
        self.frame.loop_depth += 1
        try:
            return self.run(node.body)
        finally:
            self.frame.loop_depth -= 1

    def _rebound_names(self, node: ast.For) -> list[str]:
        arguments = [name for name, x in self.frame.variables.items() if isinstance(x, Stored) and x.is_argument]
        return assigned_names([node.target, *node.body], arguments)

    def _axis(self, loop: loops.Loop, target: ast.expr | None) -> tuple[LoopAxis, Any]:
        """A new loop axis, and what the user's variable holds."""
        axis = new_axis(loop.range, target.id if isinstance(target, ast.Name) else "")
        if not axis.tile_size:
            return axis, loop.offset + loop.scale * axis.position.size
        self.scope.tile_names[axis.tile_size] = axis.position.name or "tile"
        return axis, Tile(axis.position.size, axis.tile_size.size)

    def _run_body(self, node: ast.For, item: Any) -> None:
        self.assign(node.target, item)
        left = self._trip(node)
        if left and left.kind is not ast.Continue:
            raise _run_time_exit(left)

    def _grid(self, node: ast.For, grid: loops.Grid) -> None:
        scope, count = self.scope, len(grid.loops)
        names = getattr(node.target, "elts", None)
        if names and (count == 1 or len(names) != count) and not any(isinstance(n, ast.Starred) for n in names):
            message = f"this grid has {count} {'axis' if count == 1 else 'axes'}, which {len(names)} names cannot take"
            hint = "give each axis one name: `for m in tk.grid(x)`, `for m, n in tk.grid(x, y)`"
            raise CompileError(message, self.frame.locate(node.target), hint)
        targets: list[Any] = [node.target] if count == 1 else names or []
        axes, items = zip(*map(self._axis, grid.loops, targets + [None] * count))
        before, was_in_grid = self.frame.variables, scope.in_grid
        local = dict.fromkeys(self._rebound_names(node), _GRID_LOCAL)
        self.frame.variables, scope.in_grid = before | local, True
        try:
            with scope.inside(loop_body(axes)) as body:
                self._run_body(node, items[0] if count == 1 else items)
        finally:
            self.frame.variables, scope.in_grid = before | local, was_in_grid
        scope.grid(axes, body)

    def _loop(self, node: ast.For, loop: loops.Loop) -> None:
        """Parse the body until the types of the carried variables settle: a Python number takes the type it meets."""
        scope, before = self.scope, self.frame.variables
        rebound, own = self._rebound_names(node), assigned_names([node.target])
        lost = {name: _LOOP_LOCAL for name in rebound if name not in before or name in own}
        forms: dict[str, Form] = {name: Fixed(before[name]) for name in rebound if name not in lost}
        settled = False
        while not settled:
            axis, item = self._axis(loop, node.target)
            carried = [Value(slot.type, name) for name, form in forms.items() for slot in merging.slots(form)]
            incoming = iter(carried)
            self.frame.variables = before | lost | {name: merging.rebuild(f, incoming) for name, f in forms.items()}
            with scope.inside(loop_body([axis], carried)) as body:
                self._run_body(node, item)
                after = self.frame.variables
                settled = self._widen(forms, lost, before, after, axis)
                if settled:
                    scope.add("yield", [v for name, form in forms.items() for v in merging.flatten(form, after[name])])
        initial = [value for name, form in forms.items() for value in merging.flatten(form, before[name])]
        results = scope.loop(axis, initial, body).results
        for result, inner in zip(results, carried):
            result.name = inner.name
        outgoing = iter(results)
        self.frame.variables = before | lost | {name: merging.rebuild(form, outgoing) for name, form in forms.items()}

    def _widen(
        self,
        forms: dict[str, Form],
        lost: dict[str, Unavailable],
        before: dict[str, Any],
        after: dict[str, Any],
        axis: LoopAxis,
    ) -> bool:
        """Make room in `forms` for what the body left in each variable. True if there was room already."""
        settled = True
        for name, form in list(forms.items()):
            try:
                forms[name] = merging.join(form, after[name])
                if any(axis.position.order <= s.order for slot in merging.slots(forms[name]) for s in slot.symbols()):
                    raise Mismatch
                settled &= forms[name] is form
            except Mismatch:  # an error only if the variable is really read, on the next trip or after the loop
                reason = f"enters the loop as {what(before[name])}, but comes round as {what(after[name])}"
                lost[name] = after[name] if isinstance(after[name], Unavailable) else Unavailable(reason, _KEEP_TYPE)
                del forms[name]
                settled = False
        return settled


def _run_time_exit(left: Exit) -> CompileError:
    return NeedsConstant(
        "a loop cannot be left early at run time, with `break` or `return`",
        left.location,
        hint="shorten its range, or put the rest of the body under an `if`",
    )
