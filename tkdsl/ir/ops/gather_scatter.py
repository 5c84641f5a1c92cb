"""Gather and scatter. Each takes an int64 index for every axis of its source.

An index is a scalar or has the shape of the value, so a stepped slice, a lookup table and a row gather are all one op.
Each back end finds the contiguous runs itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Memory, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.ops import OPS, Effect, Measure, OpDef
from tkdsl.ir.ops.elementwise import ELEMENTWISE

COMBINES = ("add", "maximum", "minimum")  # the elementwise ops that a scatter may accumulate with
SWAPS = ("exchange", "compare_and_swap")  # atomics whose order matters even if nothing uses what they return


def indices_of(op: Op) -> list[Value]:
    return op.operands[1 + len(updates_of(op)) :]


def updates_of(op: Op) -> list[Value]:
    """The value that a scatter writes and, if it compares and swaps, the one that it expects."""
    return op.operands[1 : 3 if op["combine"] == "compare_and_swap" else 2] if op.name == "scatter" else []


def fetches(op: Op) -> bool:
    """Whether `op` is an atomic update that returns the old values. It reads memory too, and must run exactly once."""
    return op.name == "scatter" and bool(op.results)


def update_in_turn(array: NDArray[Any], elements: Sequence[Any], combine: str, *updates: NDArray[Any]) -> NDArray[Any]:
    """Updates one element after another, and returns what each update found."""
    found = np.empty(len(updates[0]), array.dtype)
    for i, (value, *expected) in enumerate(zip(*updates)):
        at = tuple(positions[i] for positions in elements)
        old = found[i] = array[at]
        if combine in COMBINES:
            array[at] = ELEMENTWISE[combine].numpy(old, value)
        elif not expected or old.tobytes() == expected[0].tobytes():
            array[at] = value
    return found


def inside(indices: Sequence[Any], limits: Sequence[int], shape: Sequence[int]) -> NDArray[np.bool_]:
    """Which elements of a value of this shape have all their indices in range."""
    found = np.ones(shape, bool)
    for index, limit in zip(indices, limits):
        found &= (index >= 0) & (index < limit)
    return found


def picked(source: NDArray[Any], indices: Sequence[Any], limits: Sequence[int], shape: Sequence[int]) -> NDArray[Any]:
    valid, result = inside(indices, limits, shape), np.zeros(shape, source.dtype)
    result[valid] = source[tuple(np.broadcast_to(index, shape)[valid] for index in indices)]
    return result


def _take(op: Op, measure: Measure, source: Any, *indices: Any) -> Any:
    return picked(source, indices, list(map(measure, op["limits"])), list(map(measure, op.result.shape)))


def _fits(op: Op, value: Value) -> bool:
    source, indices = op.operands[0], indices_of(op)
    return (
        isinstance(source.type, Memory) == (op.name != "take")
        and (source.dtype, source.rank) == (value.dtype, len(indices))
        and all(index.dtype.kind in (Kind.INTEGER, Kind.BOOL) and index.shape in ((), value.shape) for index in indices)
    )


def gather(
    builder: Builder, source: Value, indices: Sequence[Value], shape: Shape, padded: bool = False, **options: Any
) -> Value:
    """Emit a `gather` from memory, or a `take` from a computed value."""
    type = Tensor(source.dtype, shape)
    if isinstance(source.type, Memory):
        return builder.value("gather", [source, *indices], type, padded=padded)
    return builder.value("take", [source, *indices], type, limits=source.shape, padded=padded, **options)


def scatter(
    builder: Builder, memory: Value, value: Value, indices: Sequence[Value], combine: str | None, **options: Any
) -> None:
    builder.add("scatter", [memory, value, *indices], extent=value.shape, combine=combine, **options)


def fetch_and_update(
    builder: Builder, memory: Value, updates: Sequence[Value], indices: Sequence[Value], combine: str, **options: Any
) -> Value:
    type, operands = updates[0].type, [memory, *updates, *indices]
    return builder.add("scatter", operands, [type], extent=type.shape, combine=combine, **options).result


def _scatter_fits(op: Op) -> bool:
    value, allowed = op.operands[1], (*COMBINES, *SWAPS) if op.results else (None, *COMBINES)
    are_alike = all((x.dtype, x.shape) == (value.dtype, value.shape) for x in (*updates_of(op), *op.results))
    return _fits(op, value) and are_alike and op["combine"] in allowed


# {padded}: reads 0 outside the array. The array stage's interpreter raises there instead, unless it is `padded`.
OPS["gather"] = OpDef(lambda op: _fits(op, op.result), Effect.READ)
# {limits, padded}: the same from a computed value, whose shape without padding is `limits`. Along any axes that
# are `kept`, which count from the end, only padding has an index past the limit.
OPS["take"] = OpDef(lambda op: _fits(op, op.result), meaning=_take)
# {extent, combine}: `extent` is the value's shape without padding. Compiled code drops what falls outside the array.
# With one of `COMBINES` it is atomic, and repeated indices accumulate. It may be `padded`, like a gather.
# An atomic one may have a result: what each update found, or 0 outside the array. One of `SWAPS` always has.
OPS["scatter"] = OpDef(_scatter_fits, Effect.WRITE)
