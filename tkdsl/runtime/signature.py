"""Signatures, such as `f16[M, K=4096, 128]:T, f32`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import lark

from tkdsl.errors import ArgumentError
from tkdsl.frontend.kernel import Argument
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Memory, Value
from tkdsl.ir.dtypes import DTYPES, DType, bool_, complex64, find_dtype, float64, int64
from tkdsl.runtime.arguments import USUAL_SIZE_LIMIT, Formals, new_size, scalar_argument

GRAMMAR = r"""
start: (item ("," item)* ","?)?
?item: parameter | list | tuple
list: "[" parameter "]" ["*" INT]
tuple: "(" (parameter ("," parameter)* ","?)? ")"
parameter: NAME [shape [":" NAME]]
shape: "[" (size ("," size)* ","?)? "]"
size: INT | NAME ["=" INT]
NAME: /[^\W\d]\w*/
INT: /[0-9]{1,18}/
%ignore /\s+/
"""
_DTYPE_NAMES = ", ".join(dtype.short for dtype in (*DTYPES, complex64))
TYPICAL_LIST, LONGEST_LIST = 8, 100_000
_FORM = "write one entry per run-time parameter, such as `f16[M, K=4096, 128], f32, none`"


@dataclass(frozen=True)
class Entry:
    """One parameter. A scalar has no shape, and an absent array no dtype. `order` is "", "t" or "any"."""

    dtype: DType | None
    shape: tuple[int | str, ...] | None
    order: str = ""


@dataclass(frozen=True)
class Signature:
    """Where a parameter is a list or a tuple, `lists` has its members by its position, and `entries` has `none`."""

    entries: tuple[Entry, ...]
    tuned: dict[str, int]
    lists: dict[int, list[Entry] | tuple[Entry, ...]]


@cache
def _parser() -> lark.Lark:
    return lark.Lark(GRAMMAR, parser="lalr")


def _refusal(problem: str, text: str, position: int | None, hint: str = _FORM) -> ArgumentError:
    line = "".join(" " if character.isspace() else character for character in text)
    return ArgumentError(f"bad signature: {problem}\n    {line}\n    {' ' * (position or 0)}^", hint=hint)


def parse_signature(text: str) -> Signature:
    if not isinstance(text, str):
        raise ArgumentError(f"a signature is a string, not `{type(text).__name__}`", hint=_FORM)
    try:
        tree: Any = _parser().parse(text)
    except lark.UnexpectedInput as fault:
        ended = isinstance(fault, lark.UnexpectedToken) and fault.token.type == "$END"
        position = len(text) if ended else fault.pos_in_stream
        raise _refusal("it ends too soon" if ended else "this is not expected here", text, position) from None
    tuned: dict[str, int] = {}
    entries, lists = [], dict[int, Any]()
    for i, item in enumerate(tree.children):
        entries.append(_entry(text, tuned, *item.children) if item.data == "parameter" else Entry(None, None))
        if item.data == "tuple":
            lists[i] = tuple(_entry(text, tuned, *member.children) for member in item.children)
        elif item.data == "list":
            member, count = item.children
            if int(count or 0) > LONGEST_LIST:
                hint = "the code is the same for any length"
                raise _refusal(f"a list has at most {LONGEST_LIST:,} members here", text, count.start_pos, hint)
            lists[i] = [_entry(text, tuned, *member.children)] * (TYPICAL_LIST if count is None else int(count))
    return Signature(tuple(entries), tuned, lists)


def has_lists(text: str | None) -> bool:
    return text is not None and bool(parse_signature(text).lists)


def _entry(text: str, tuned: dict[str, int], name: Any, shape: Any, order: Any) -> Entry:
    dtype = find_dtype(str(name))
    if dtype is None and (name.lower() != "none" or shape):
        raise _refusal(f"`{name}` is no dtype", text, name.start_pos, f"use one of {_DTYPE_NAMES}")
    sizes: list[int | str] = []
    for head, *value in (size.children for size in (shape.children if shape else ())):
        sizes.append(int(head) if head.type == "INT" else str(head))
        if value and value[0] and tuned.setdefault(str(head), int(value[0])) != int(value[0]):
            raise _refusal(f"`{head}` is already {tuned[head]}", text, head.start_pos, "give each name one value")
    if order and (order.lower() not in ("t", "any") or (order.lower() == "t" and len(sizes) < 2)):
        hint = "`:T` makes the second-last axis the contiguous one, and `:any` assumes nothing"
        raise _refusal(f"`:{order}` does not apply here", text, order.start_pos, hint)
    return Entry(dtype, shape and tuple(sizes), (order or "").lower())


def signature_for(text: str, parameters: Sequence[inspect.Parameter]) -> Signature:
    """Parameters with defaults may be left off the end of the signature."""
    signature = parse_signature(text)
    count = len(signature.entries)
    if count > len(parameters) or any(parameter.default is parameter.empty for parameter in parameters[count:]):
        names = ", ".join(parameter.name for parameter in parameters)
        message = f"the kernel takes {len(parameters)} run-time parameters ({names}), but the signature lists {count}"
        raise ArgumentError(message, hint=_FORM)
    return signature


def formals_of(text: str, parameters: Sequence[inspect.Parameter]) -> Formals:
    signature = signature_for(text, parameters)
    if signature.lists:
        hint = "call the kernel from Python; `tkdsl compile` and `tkdsl explain` also take lists"
        raise ArgumentError("a signature with lists cannot be used here", hint=hint)
    count, named = len(signature.entries), dict[str, Value]()
    formals = Formals(assumptions=Assumptions(for_call=False))
    for parameter, entry in zip(parameters, signature.entries):
        for size in entry.shape or ():
            if isinstance(size, str) and size not in named:
                named[size] = new_size(size, max(USUAL_SIZE_LIMIT, 4 * signature.tuned.get(size, 0)))
        formals.arguments.append(_argument(parameter.name, entry, named))
    for parameter in parameters[count:]:
        dtype = {bool: bool_, int: int64, float: float64, complex: complex64}.get(type(parameter.default))
        formals.arguments.append(scalar_argument(parameter.name, dtype, weak=dtype is not complex64))
    formals.sizes = list(named.values())
    formals.assumptions.known = {named[name]: value for name, value in signature.tuned.items()}
    return formals


def _argument(name: str, entry: Entry, named: dict[str, Value]) -> Argument:
    if entry.dtype is None or entry.shape is None:
        return scalar_argument(name, entry.dtype)
    shape = tuple(named[size].size if isinstance(size, str) else size for size in entry.shape)
    contiguous = None if entry.order == "any" or not shape else len(shape) - (2 if entry.order == "t" else 1)
    return Argument(Value(Memory(entry.dtype, shape, contiguous, contiguous is not None and 0 not in shape), name))
