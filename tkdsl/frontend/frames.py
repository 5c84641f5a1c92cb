"""The variables of one inlined call."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tkdsl.errors import CompileError, Location
from tkdsl.frontend.constants import MISSING, cell_contents
from tkdsl.frontend.dependencies import Dependencies, OfParse
from tkdsl.frontend.source import Definition, Source
from tkdsl.language.suggestions import advice_for, public_names


@dataclass(frozen=True)
class Unavailable:
    """Held by a name that Python would still know, but that has no single meaning here."""

    reason: str
    hint: str


@dataclass
class Frame:
    name: str
    source: Source
    function: FunctionType  # supplies the globals and the closure
    caller: Location | None
    parent: Frame | None = None  # for functions and comprehensions defined inside a kernel
    variables: dict[str, Any] = field(default_factory=dict)
    own_names: frozenset[str] = frozenset()
    definition: Definition | None = None

    def locate(self, node: ast.AST) -> Location:
        return self.source.locate(node, self.name, self.caller)

    def look_up(self, name: str, dependencies: Dependencies) -> Any:
        item = self.variables.get(name, MISSING)
        if isinstance(item, Unavailable):
            raise CompileError(f"`{name}` {item.reason}", hint=item.hint)
        if item is not MISSING:
            return item
        if name in self.own_names:
            raise CompileError(f"`{name}` is used before it is assigned", hint="give it a value first")
        if self.parent:
            return self.parent.look_up(name, dependencies)
        free = self.function.__code__.co_freevars
        if name in free:
            cell = (self.function.__closure__ or ())[free.index(name)]
            item = dependencies.read(cell, name, functools.partial(cell_contents, cell))
        elif self.source.is_library:  # which never changes, so no call need read it again
            item = self.function.__globals__.get(name, getattr(builtins, name, MISSING))
        else:
            module = self.function.__globals__
            item = dependencies.read(
                module, name, functools.partial(module.get, name, getattr(builtins, name, MISSING))
            )
        if item is MISSING:
            raise self._undefined(name)
        return item

    def _undefined(self, name: str) -> CompileError:
        hint = advice_for(name, [*self.variables, *self.function.__globals__])
        hint = f"use `tk.{name}`" if name in public_names() else hint
        hint = hint or "assign it, import it, or make it a parameter"
        return CompileError(f"the name `{name}` is not defined", hint=hint)


@dataclass(frozen=True, eq=False)
class Closure(OfParse):
    """A function defined inside a kernel."""

    definition: Definition
    frame: Frame
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]


def assigned_names(statements: Iterable[ast.AST], updated_in_place: Collection[str] = ()) -> list[str]:
    """The variables that `statements` may rebind. For the names in `updated_in_place`, `+=` rebinds nothing."""
    names: dict[str, None] = {}

    def scan(node: ast.AST) -> None:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names[node.id] = None
        elif isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) in updated_in_place:
            scan(node.value)
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            for child in ast.iter_child_nodes(node):
                scan(child)

    for statement in statements:
        scan(statement)
    return list(names)
