"""Branches. Constant ones vanish; the others become `if` ops, or selects if they are cheap."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tkdsl.errors import CompileError
from tkdsl.frontend import merging
from tkdsl.frontend.frames import Unavailable
from tkdsl.frontend.merging import UNSET, Fixed, Mismatch
from tkdsl.frontend.python_builtins import condition
from tkdsl.frontend.statements import Exit, Statements
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops import is_pure
from tkdsl.language.values import Array, what

Path = Callable[[], Exit | None]
_ONE_SIDED = Unavailable("is not set on every path that leads here", "give it a value before the `if`")


class Ending(NamedTuple):
    """How one trip of a loop ended. Where that depends on a run-time branch, the fields are run-time values."""

    going: Any = True
    broke: Any = False
    returned: Any = False
    result: Any = UNSET


class Branching(Statements):
    def execute_If(self, node: ast.If, rest: Sequence[ast.stmt] = ()) -> Exit | None:
        with self.at(node.test):
            test = condition(self.evaluate(node.test))
        return self.fork(test, lambda: self.run([*node.body, *rest]), lambda: self.run([*node.orelse, *rest]))

    def fork(self, test: bool | Array, then: Path, otherwise: Path) -> Exit | None:
        return self.decide(
            test, lambda side: then() if side else otherwise(), lambda test: self._both_paths(test, then, otherwise)
        )

    def _both_paths(self, test: Array, then: Path, otherwise: Path) -> Exit | None:
        """A path that leaves early does so at the end of the function, or of the loop's body: see `run`."""
        exits: list[Exit] = []
        in_loop = self.frame.loop_depth > 0

        def follow(path: Path) -> Any:
            left = path()
            exits.extend([left] if left else [])
            return self.ending(left) if in_loop else left and left.item

        item = self.choose(test, lambda: follow(then), lambda: follow(otherwise))
        return replace(exits[0], kind=ast.Continue if in_loop else ast.Return, item=item) if exits else None

    def ending(self, left: Exit | None) -> Ending:
        if left is None or left.kind is ast.Continue:
            return (left and left.item) or Ending()
        if self.frame.in_grid_body:
            message = "a grid cannot be left early, because its iterations have no order"
            raise CompileError(message, left.location, "skip one iteration with `continue`, or use a plain `for`")
        return Ending(False, broke=True) if left.kind is ast.Break else Ending(False, False, True, left.item)

    def choose(self, test: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        scope, before = self.scope, self.frame.variables
        blocks, outcomes = [Block(), Block()], []
        for block, branch, holds in zip(blocks, (then, otherwise), (test.value, scope.elementwise("not", test.value))):
            self.frame.variables = dict(before)
            with scope.assuming(holds), scope.inside(block):
                item = branch()
            outcomes.append({**self.frame.variables, "": item})

        self.frame.variables, forms = before, {}
        changed = [name for outcome in outcomes for name, x in outcome.items() if before.get(name, UNSET) is not x]
        for name in dict.fromkeys(changed):
            a, b = (outcome.get(name, _ONE_SIDED) for outcome in outcomes)
            try:
                with scope.inside(Block()):
                    forms[name] = merging.join(Fixed(a), b)
            except Mismatch:
                lost = next((side for side in (a, b) if isinstance(side, Unavailable)), None)
                a, b = (side.result if isinstance(side, Ending) else side for side in (a, b))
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
