"""Straight-line statements: assignments, imports, definitions and assertions."""

from __future__ import annotations

import ast
import importlib
from typing import Any, NoReturn

from tkdsl.errors import ArgumentError, CompileError
from tkdsl.frontend.control_flow.paths import NeverTaken
from tkdsl.frontend.expressions import Expressions
from tkdsl.frontend.frames import Unavailable
from tkdsl.frontend.operators import condition, elements
from tkdsl.ir.builder import size_of
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.sizes import symbols
from tkdsl.language.indexing import loads_stores
from tkdsl.language.indexing.local_arrays import Local
from tkdsl.language.values import Array, NeedsConstant, Stored, is_constant, operand, what


class Statements(Expressions):
    def execute(self, statement: ast.stmt) -> Any:
        with self.at(statement):
            handler = getattr(self, f"execute_{type(statement).__name__}", None)
            if handler is None:
                keyword = ast.unparse(statement).split()[0].rstrip(":")
                raise CompileError(f"`{keyword}` is not supported in a kernel", hint="do this outside the kernel")
            return handler(statement)

    def execute_Pass(self, node: ast.Pass) -> None:
        pass

    def execute_FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self.evaluate_Lambda(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.evaluate(decorator), [function], {})
        self.frame.variables[node.name] = function

    def execute_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        names: dict[str, Any] = {}
        exec(ast.unparse(node), self.frame.function.__globals__, names)
        self.frame.variables |= names
        if isinstance(node, ast.ImportFrom):
            package = self.frame.function.__globals__.get("__package__")
            module = importlib.import_module("." * node.level + (node.module or ""), package)
            for alias in node.names:
                self.dependencies.attribute(module, alias.name)

    execute_ImportFrom = execute_Import

    def execute_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise CompileError("a kernel can delete only names", hint="build a new list or dict instead")
            self.evaluate(target)
            self.frame.variables[target.id] = Unavailable("has been deleted", "give it a value again")

    def execute_Raise(self, node: ast.Raise) -> None:
        self._refuse(str(node.exc and self.evaluate(node.exc)))

    def _refuse(self, message: str) -> NoReturn:
        if self._is_reached():
            raise ArgumentError(message)
        self._require(self.scope.const(False, bool_), message)
        raise NeverTaken(message, self.scope.location)

    def _is_reached(self) -> bool:
        """Whether this statement is sure to run."""
        return not self.scope.conditions and self.scope.are_entered(self.scope.loops)

    def _require(self, test: Value, message: str) -> None:
        """Raises where `test` fails, but only if this statement runs."""
        scope = self.scope
        if all(map(scope.follows_from_arguments, scope.entry_conditions(scope.loops))):
            scope.check(test, message)
        else:
            scope.expect(test, message, error=ArgumentError)

    def execute_Assign(self, node: ast.Assign) -> None:
        item = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, item)

    def execute_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def assign(self, target: ast.expr, item: Any) -> None:
        with self.at(target):
            if isinstance(target, ast.Name):
                self.frame.variables[target.id] = item
                value = item.memory if isinstance(item, Stored) else item.value if isinstance(item, Array) else None
                value = item.allocation if isinstance(item, Local) else value
                if value and value.producer and not value.name:
                    value.name = target.id
            elif isinstance(target, ast.Tuple | ast.List):
                self._unpack(target.elts, elements(item))
            elif isinstance(target, ast.Subscript):
                self.store(self.evaluate(target.value), self.evaluate(target.slice), item)
            else:
                raise CompileError("a kernel cannot assign to an attribute", hint="assign to a name")

    def store(self, owner: Any, index: Any, item: Any) -> None:
        if isinstance(owner, list | dict) and is_constant(index):
            self.check_mutable(owner)
            owner[index] = item
        else:
            loads_stores.set_item(self.writable(owner), index, item)

    def is_mutable(self, container: Any) -> bool:
        """A body is parsed once however often it runs, so it may change only the containers that it made."""
        return self.made_in.get(id(container), (None, None))[1] is self.scope.block

    def check_mutable(self, container: Any) -> None:
        if not self.is_mutable(container):
            raise NeedsConstant(
                f"cannot change {what(container)} that was made outside this loop, branch or kernel",
                hint="build a new one and rebind the name: `xs = [f(x) for x in xs]`",
            )

    def _unpack(self, targets: list[ast.expr], items: list[Any]) -> None:
        for i, target in enumerate(targets):
            if isinstance(target, ast.Starred) and (spare := len(items) - len(targets) + 1) >= 0:
                items[i : i + spare] = [items[i : i + spare]]
        if len(items) != len(targets):
            hint = "if this is a shape, the array has another rank than the kernel expects"
            values = "1 value" if len(items) == 1 else f"{len(items)} values"
            raise CompileError(f"cannot unpack {values} into {len(targets)} names", hint=hint)
        for target, item in zip(targets, items):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def execute_Assert(self, node: ast.Assert) -> None:
        test = condition(self.evaluate(node.test))
        message = f"assertion failed: {self.evaluate(node.msg) if node.msg else ast.unparse(node.test)}"
        if test is False:
            subject = node.test.left if isinstance(node.test, ast.Compare) else None
            if isinstance(subject, ast.Name | ast.Attribute) and is_constant(found := self.evaluate(subject)):
                message += f" ({ast.unparse(subject)} is {found!r})"
            self._refuse(message)
        if test is not True:
            self._assert(operand(test).value, message)

    def _assert(self, test: Value, message: str) -> None:
        if both := test.made_by("and"):
            for part in both.operands:
                self._assert(part, message)
            return
        a, b = map(size_of, equality.operands) if (equality := test.made_by("eq")) else (None, None)
        if self.scope.conditions or a is None or b is None or not set(symbols(a - b)) <= set(self.scope.sizes):
            self._require(test, message)
        elif not self.scope.equate(a, b):
            if self._is_reached():
                left, right = map(self.scope.describe_size, (a, b))
                raise ArgumentError(f"{message} ({left} against {right})")
            self._require(test, message)
