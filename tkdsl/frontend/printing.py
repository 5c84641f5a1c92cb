"""`print`, and f-strings that hold run-time values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.frontend.dependencies import evaluate
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import float32
from tkdsl.language.complex_rules import is_complex
from tkdsl.language.library.complex_numbers import imag, real
from tkdsl.language.scope import current
from tkdsl.language.values import RUN_TIME, Tile, is_constant, operand, what


class Formatted(str):
    """An f-string with run-time values in it. As text, which is what a message gets, it only names them."""

    items: list[Any]

    def __new__(cls, text: str, items: Iterable[Any]) -> Formatted:
        formatted = super().__new__(cls, text)
        formatted.items = list(items)
        return formatted

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


def _pieces(item: Any, quoted: bool = False) -> Iterator[str | Value]:
    if isinstance(item, Formatted):
        for part in item.items:
            yield from _pieces(part)
    elif is_constant(item):
        yield evaluate(repr if quoted else str, item)
    elif isinstance(item, Tile):
        yield from (*_pieces(item.start), ":", *_pieces(item.stop))
    elif is_complex(item):
        yield from (*_pieces(real(item)), " + ", *_pieces(imag(item)), "j")
    elif isinstance(item, RUN_TIME):
        value = operand(item).value
        yield current().cast(value, float32) if value.dtype.is_float8 else value
    elif isinstance(item, tuple | list):
        yield "[" if isinstance(item, list) else "("
        for i, part in enumerate(item):
            if i:
                yield ", "
            yield from _pieces(part, quoted=True)
        yield "]" if isinstance(item, list) else ",)" if len(item) == 1 else ")"
    else:
        raise CompileError(f"cannot print {what(item)} that holds run-time values", hint="print its items")


def print_at_run_time(*items: Any, sep: Any = None, end: Any = None, flush: Any = False, **others: Any) -> None:
    if others or not all(isinstance(text, str | None) for text in (sep, end)):
        raise CompileError("in a kernel, `print` takes only constant `sep` and `end`", hint="it writes to stdout")
    between, last = " " if sep is None else sep, "\n" if end is None else end
    parts, values = [""], []
    pieces = [piece for item in items for piece in (between, *_pieces(item))]
    for piece in pieces[1:]:
        if isinstance(piece, str):
            parts[-1] += piece
        else:
            parts.append("")
            values.append(piece)
    current().add("print", values, parts=(*parts[:-1], parts[-1] + last))
