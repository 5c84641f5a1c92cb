"""The `expect` op: a run-time check of a condition on data, which every back end implements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tkdsl import errors
from tkdsl.ir.builder import Builder, constant_of, size_of
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.dtypes import int8, int16, int32, int64, uint32, uint64
from tkdsl.ir.sizes import Size, at_most

INDEX_HINT = "check the indices and the arguments' shapes; to read a fill or drop a store there, go through `tk.padded`"


def expect(
    builder: Builder,
    holds: Value,
    message: str,
    shown: Sequence[Value] = (),
    hint: str = "",
    *,
    summary: str = "",
    error: type[errors.Error] = errors.BoundsError,
    subject: Value | None = None,
) -> None:
    """Raises `error` as the program runs, unless every element of `holds` is true.

    The integers `shown` fill the message's `{}`. Each is a scalar or has the shape of `holds`. A GPU shows none, and
    says `summary` instead. `subject` is what the parser makes of the checked elements: those that a `where` goes on
    to discard need not pass.
    """
    if constant_of(holds) is not True:
        summary = summary or (message.format(*"?" * len(shown)) if shown else message)
        operands = [holds, *(builder.cast(value, int64) for value in shown)]
        check = builder.add("expect", operands, message=message, summary=summary, hint=hint, error=error.__name__)
        if subject:
            check.operands.append(subject)
            check.attributes["has_subject"] = True


def index_attributes(axis: str) -> dict[str, str]:
    """The attributes of a bounds check, whose message shows an index and the length of this axis."""
    message, summary = f"index {{}} is outside {axis}, which has size {{}}", f"an index is outside {axis}"
    return {"message": message, "summary": summary, "hint": INDEX_HINT, "error": errors.BoundsError.__name__}


def expect_index(
    builder: Builder, inside: Value, index: Value, length: Size, axis: str, subject: Value | None = None
) -> None:
    words, shown = index_attributes(axis), [_as_written(builder, index), builder.index(length)]
    expect(builder, inside, words["message"], shown, words["hint"], summary=words["summary"], subject=subject)


def _as_written(builder: Builder, index: Value) -> Value:
    """The index as the user wrote it, before a negative one was wrapped."""
    if (narrow := _unwidened(index)) is not index:
        return _as_written(builder, narrow)
    if spread := index.made_by("arrange"):
        return builder.arrange(_as_written(builder, spread.operands[0]), spread["axes"], index.shape)
    choice = index.made_by("where")
    negative = choice.operands[0].made_by("lt") if choice else None
    return choice.operands[2] if choice and negative and negative.operands[0] is choice.operands[2] else index


def before_wrapping(index: Value, length: Size) -> Value | None:
    """The int64 index that `from_the_end` has made `index` of."""
    choice = (spread.operands[0] if (spread := index.made_by("arrange")) else index).made_by("where")
    if not choice or index.dtype is not int64:
        return None
    test, moved, written = choice.operands[0].made_by("lt"), choice.operands[1].made_by("add"), choice.operands[2]
    if not (test and moved and test.operands[0] is written and moved.operands[0] is written):
        return None
    return written if constant_of(test.operands[1]) == 0 and size_of(moved.operands[1]) == length else None


def is_inside(builder: Builder, index: Value, length: Size) -> Value:
    """A bounds test in one unsigned comparison, since a negative index becomes a huge one."""
    index = _narrowest(builder, index, length)
    unsigned = uint32 if index.dtype is int32 else uint64
    return builder.elementwise("lt", builder.cast(index, unsigned), builder.cast(builder.index(length), unsigned))


def from_the_end(builder: Builder, index: Value, length: Size) -> Value:
    """`index`, plus `length` where it is negative."""
    index = _narrowest(builder, index, length)
    negative = builder.elementwise("lt", index, builder.const(0, index.dtype))
    counted = builder.elementwise("add", index, builder.cast(builder.index(length), index.dtype))
    return builder.cast(builder.elementwise("where", negative, counted, index), int64)


def _unwidened(index: Value) -> Value:
    """The int32, or narrower signed integer, that `index` was converted from; or else `index`."""
    cast = index.made_by("cast")
    source = cast.operands[0] if cast else index
    return source if source.dtype in (int8, int16, int32) and source.dtype.itemsize < index.dtype.itemsize else index


def _narrowest(builder: Builder, index: Value, length: Size) -> Value:
    """An int64 `index` as an int32 where that loses nothing, which halves the work and the registers."""
    narrow = _unwidened(index)
    return builder.cast(narrow, int32) if narrow is not index and at_most(length, int32.limits[1]) else index


def checks_in(scope: Block | Op) -> list[Op]:
    """The run-time checks in `scope`. Compiled code reports a failed one by its position in this list.

    Each is an `expect`, or a sparse MMA, which has the same attributes and checks its own metadata.
    """
    return [op for op in scope.walk() if op.name == "expect" or (op.extras and "summary" in op.attributes)]


def failure(check: Op, shown: Sequence[Any] = ()) -> errors.Error:
    kind: type[errors.Error] = getattr(errors, check["error"])
    return kind(check["message"].format(*shown) if shown else check["summary"], check.location, check["hint"] or None)
