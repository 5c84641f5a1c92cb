"""Carries tiles of narrow elements round a loop as the words that were loaded. Unpacking would wait for the load."""

from __future__ import annotations

from typing import NamedTuple

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.ir.core import Op, Value


class Words(NamedTuple):
    variable: str
    later: Value  # what the next iteration gets


def declare_words(out: Emitter, loop: Op) -> dict[Value, Words]:
    """The words of each carried value that only passes a load from one iteration to a later one."""
    found = {}
    for first, carried, later, result in zip(loop.operands, loop.carried, loop.body.yielded, loop.results):
        count, left_over = divmod(register_count(carried) * carried.dtype.itemsize, 4)
        is_prefetched = first.made_by("load") and later.made_by("load") and not out.uses[result]
        if is_prefetched and carried.dtype.itemsize < 4 and not left_over and carried not in out.packed:
            found[carried] = Words(name := out.names.fresh(f"{carried.name}_words"), later)
            out.line(f"unsigned {name}[{count}];")
            out.line(f"to_words({name}, {out.variables[first]});")
    return found


def unpack_words(out: Emitter, words: dict[Value, Words]) -> None:
    for carried, (variable, _) in words.items():
        out.line(f"from_words({out.declare(carried)}, {variable});")


def pass_words_on(out: Emitter, words: dict[Value, Words]) -> None:
    for variable, later in words.values():
        out.line(f"to_words({variable}, {out.variables[later]});")
