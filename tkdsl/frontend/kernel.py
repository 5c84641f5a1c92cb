"""Parses a whole kernel, for given kinds of arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.frontend import source
from tkdsl.frontend.bounds import add_checks
from tkdsl.frontend.calls import Parser
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.frames import Frame
from tkdsl.frontend.mem2reg import promote
from tkdsl.ir.analysis.loop_lengths import note_scattered
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Memory, Value
from tkdsl.ir.dtypes import float64, int64
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.verify import verify
from tkdsl.language import creation
from tkdsl.language.indexing import loads_stores
from tkdsl.language.indexing.local_arrays import Local
from tkdsl.language.indexing.views import Whole
from tkdsl.language.scope import Scope, active_scope, check_rank, current
from tkdsl.language.values import Array, Packed, is_numeric, strong, what, wrap
from tkdsl.lowering.algebra.transpositions import orient_matmuls
from tkdsl.lowering.passes.complex_numbers import split_complex
from tkdsl.lowering.passes.dce import drop_unused_old_values
from tkdsl.lowering.passes.numerics.length_masks import clear_past_lengths


@dataclass(frozen=True)
class Argument:
    """A run-time argument: memory, a scalar or, with no value, None. A `weak` one is a Python number."""

    value: Value | None
    weak: bool = False


def parse(
    function: FunctionType,
    lines: tuple[str, ...],
    arguments: Sequence[Argument],
    sizes: Sequence[Value],
    constants: Mapping[str, Any],
    assumptions: Assumptions,
    dependencies: Dependencies,
) -> Function:
    text, definition = source.find(function, lines)
    parameters = [argument.value for argument in arguments if argument.value]
    scope = Scope(assumptions)
    scope.sizes = list(sizes)
    scope.scalars = [value for value in parameters if not isinstance(value.type, Memory)]
    parser = Parser(scope, Frame(function.__name__, text, function, None), dependencies)
    with parse_body(parser, definition, parameters, lambda: list(map(variable_for, arguments)), constants) as returned:
        _return(scope, returned)
    parsed = Function(function.__name__, parameters, scope.sizes, scope.checks, scope.block)
    parsed.location = parser.frame.locate(definition)
    resolver = Rewriter(sizes=scope.equal)
    parsed = resolver.run(parsed)
    return finish(parsed, scope, {resolver[memory] for memory in parser.updated})


@contextmanager
def parse_body(
    parser: Parser,
    definition: source.Definition,
    parameters: Sequence[Value],
    variables: Callable[[], list[Any]],
    constants: Mapping[str, Any],
) -> Iterator[Any]:
    """Gives what the kernel returns, while ops can still be added at its `return`."""
    scope, frame = parser.scope, parser.frame
    scope.call = parser.call
    with parser.dependencies.watching(scope), active_scope(scope):
        with parser.at(definition):
            for parameter in parameters:
                check_rank(parameter.rank, f"`{parameter.name}`")
            defaults = parser.defaults_of(frame.function)
            returned = parser.inline(frame, definition, *defaults, variables(), dict(constants))
        ending = parser.returned_at if isinstance(definition.body, list) else frame.locate(definition.body)
        with parser.at(ending or definition):
            yield returned


def finish(parsed: Function, scope: Scope, updated: Collection[Value]) -> Function:
    """The front end's passes. `updated` is the memory that `+=` has written."""
    drop_unused_old_values(parsed.body)
    parsed = clear_past_lengths(split_complex(promote(parsed, updated)))
    note_scattered(parsed)
    add_checks(parsed, scope)  # late, since the masks that spare some indices are all in place by now
    parsed = orient_matmuls(parsed)
    verify(parsed, "parsing")
    return parsed


def variable_for(argument: Argument) -> Any:
    value = argument.value
    if value and isinstance(value.type, Memory):
        if not argument.weak:
            return Whole(value)
        value = current().cast(current().load(value, (), ()), float64 if value.dtype.is_float else int64)
    return value and wrap(value, argument.weak)


def _return(scope: Scope, returned: Any) -> None:
    several = isinstance(returned, tuple | list)
    results: list[Value] = []
    for item in returned if several else [] if returned is None else [returned]:
        results.append(as_result(item, results))
    scope.add("return", results, single=not several and returned is not None)


def as_result(item: Any, taken: Collection[Value]) -> Value:
    """Results are fresh, contiguous memory: anything else is copied into some."""
    if not is_numeric(item) and not isinstance(item, Packed):
        raise CompileError(f"a kernel cannot return {what(item)}", hint="return an array, or a flat tuple of arrays")
    item = Whole(item.allocation) if isinstance(item, Local) and item.may_be_memory else item
    if not isinstance(item, Whole) or item.is_argument or item.memory in taken:
        value = Array(strong(item))
        item = creation.empty_like(value)
        if not isinstance(item, Whole):
            raise CompileError("the shape of a result must follow from the arguments' sizes", hint="pad it")
        loads_stores.set_item(item, ..., value)
    return item.memory
