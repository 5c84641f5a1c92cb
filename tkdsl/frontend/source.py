"""Finds the syntax tree of a Python function."""

from __future__ import annotations

import ast
import linecache
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

from tkdsl.errors import CompileError, Location
from tkdsl.language import limits

_LIBRARY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "language", "")
_versions: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)  # of each file, oldest first
Definition = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]

    @property
    def is_library(self) -> bool:
        return self.file.startswith(_LIBRARY)

    def locate(self, node: ast.AST, function: str, caller: Location | None) -> Location:
        line: int = getattr(node, "lineno", 1)
        text = self.lines[line - 1].rstrip("\r\n")
        encoded = text.encode()  # the tree counts bytes
        end = getattr(node, "end_col_offset", None) if getattr(node, "end_lineno", line) == line else None
        start, stop = (len(encoded[:at].decode(errors="ignore")) for at in (getattr(node, "col_offset", 0), end))
        return Location(self.file, line, start, stop, text, function, caller, self.is_library)


def lines_of(function: FunctionType) -> tuple[str, ...]:
    """The text of the file or notebook cell that defines `function`, as it stands now."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines = tuple(linecache.getlines(file, function.__globals__))
    if lines not in _versions[file]:
        _versions[file].append(lines)
    return lines


def _lines_as_imported(function: FunctionType) -> tuple[str, ...]:
    """A file may be edited while the process runs. If so, the version that compiles to `function` is the one."""
    now, code = lines_of(function), function.__code__
    versions = _versions[code.co_filename]
    return next((old for old in reversed(versions) if code in _compiled(old)), now) if len(versions) > 1 else now


@lru_cache(maxsize=64)
def _compiled(lines: tuple[str, ...]) -> list[CodeType]:
    try:
        found = [compile("".join(lines), "", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


@lru_cache(maxsize=64)
def _definitions(lines: tuple[str, ...]) -> list[Definition]:
    try:
        tree = compile("".join(lines), "", "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except (SyntaxError, ValueError):
        return []
    except (RecursionError, MemoryError):
        raise limits.too_deep() from None
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _defines(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and code.co_firstlineno in (
            node.lineno,
            *(d.lineno for d in node.decorator_list),
        )
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # Several lambdas may share a line: ours is one whose body holds every instruction.
    body = node.body
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if a and b and c is not None and d and d > c]
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all((first <= span[:2] and span[2:] <= last) or span[:2] == (node.lineno, node.col_offset) for span in spans)


def find(function: FunctionType, lines: tuple[str, ...] | None = None) -> tuple[Source, Definition]:
    code = function.__code__
    lines = lines or _lines_as_imported(function)
    matches = [node for node in _definitions(lines) if _defines(node, code)]
    if not matches:
        raise CompileError(
            f"Python has kept no source for `{function.__name__}` (from {code.co_filename})",
            hint="kernels are parsed from their source: define it in a .py file or a notebook cell, "
            "not with `exec`, `python -c` or the plain prompt",
        )
    found, definition = Source(code.co_filename, lines), matches[-1]
    if sum(map(len, lines[definition.lineno - 1 : definition.end_lineno])) > limits.LONGEST_SOURCE:
        message = f"`{function.__name__}` has more than {limits.LONGEST_SOURCE:,} characters of source"
        raise limits.LimitExceeded(message, found.locate(definition, function.__name__, None), limits.ROLL_UP)
    return found, definition
