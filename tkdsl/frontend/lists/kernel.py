"""Parses a whole kernel that takes lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tkdsl.frontend import source
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.frames import Frame
from tkdsl.frontend.kernel import as_result, finish, parse_body
from tkdsl.frontend.lists.parser import ListParser
from tkdsl.frontend.lists.predication import Predicator
from tkdsl.frontend.lists.stages import Cutter, Stage
from tkdsl.frontend.lists.values import ABSENT, ArrayList, Family
from tkdsl.frontend.updates import is_memory
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Memory, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.language.scope import Scope
from tkdsl.language.values import same_kind


@dataclass
class Parsed:
    """`returned` has the form of the kernel's result, with the program's values in place of arrays."""

    returned: Any
    checks: Block
    per_member: set[Value]  # the values that loops over lists make
    stages: Callable[[bool], list[Stage]]  # with or without fusing consecutive loops


def parse_with_lists(
    function: FunctionType,
    lines: tuple[str, ...],
    variables: Callable[[ListParser], list[Any]],
    whole: Function,
    families: Sequence[Family],
    of_members: set[Value],
    constants: Mapping[str, Any],
    assumptions: Assumptions,
    dependencies: Dependencies,
) -> Parsed:
    """`whole` has the parameters and sizes, and gets the body. `variables` gives the kernel's arguments."""
    text, definition = source.find(function, lines)
    scope = Scope(assumptions)
    scope.sizes = list(whole.sizes)
    scope.scalars = [value for value in whole.parameters if not isinstance(value.type, Memory)]
    parser = ListParser(scope, Frame(function.__name__, text, function, None), dependencies)
    parser.families = families
    with parse_body(parser, definition, whole.parameters, lambda: variables(parser), constants) as returned:
        returned = _in_memory(parser, returned, [])
    resolver = Rewriter(sizes=scope.equal)
    for old in whole.parameters:
        old.type = resolver.type_of(old)
    resolver.visit_all(scope.block.ops)
    predicator = Predicator(resolver.block, families)
    predicator.visit_all(resolver.block.ops)
    whole.body, whole.location = predicator.block, parser.frame.locate(definition)
    returned = _mapped(returned, lambda value: predicator[resolver[value]])

    def finish_part(part: Function, outliner: Rewriter) -> Function:
        return finish(part, scope, {outliner[predicator[resolver[memory]]] for memory in parser.updated})

    cutter, results = Cutter(whole, finish_part), list(values_in(returned))
    stages = {True: cutter.cut(results, of_members, fuses=True)}

    def cut(fuses: bool) -> list[Stage]:
        if fuses not in stages:
            stages[fuses] = cutter.cut(results, of_members, fuses)
        return stages[fuses]

    return Parsed(returned, scope.checks, cutter.per_member, cut)


def _in_memory(parser: ListParser, item: Any, taken: list[Value]) -> Any:
    if item is None:
        return None
    if isinstance(item, tuple | list):
        return same_kind(item, [_in_memory(parser, part, taken) for part in item])
    if isinstance(item, ArrayList):
        items = parser.for_each_kind(item, lambda member: _in_memory(parser, member, taken))
        return ArrayList(item.family, items, item.container)
    if parser.kind and is_memory(item) and not any(item.memory.producer in x.ops for x in parser.kind.blocks):
        taken.append(item.memory)  # Each member needs a copy of its own.
    taken.append(memory := as_result(item, taken))
    return memory


def _mapped(item: Any, function: Callable[[Value], Value]) -> Any:
    if isinstance(item, ArrayList):
        return ArrayList(item.family, _mapped(item.items, function), item.container)
    if isinstance(item, tuple | list):
        return same_kind(item, [_mapped(part, function) for part in item])
    return item if item is None or item is ABSENT else function(item)


def values_in(item: Any) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    for part in item.items if isinstance(item, ArrayList) else item if isinstance(item, tuple | list) else ():
        yield from values_in(part)
