"""Typical lengths of loops, for cost models. A range that is loaded from memory is estimated from the arrays' sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.assumptions import TYPICAL_SIZE, Assumptions
from tkdsl.ir.builder import size_of
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Value
from tkdsl.ir.ops import ENDLESS, OPS, Effect, reads_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size, Symbol, bounds, ceil_divide, minimum, symbols

WHILE_ITERATIONS = 8
_FAR = 1 << 20


def typical_length(axis: LoopAxis, assumptions: Assumptions, given: Mapping[Symbol, int]) -> int:
    """How far a loop typically runs. `given` holds the `loaded_ranges` of its grid, and any induction variables."""
    if axis.range.stop == ENDLESS:
        return WHILE_ITERATIONS
    length = axis.range.stop - axis.range.start
    typical = assumptions.typical(length, given)
    if typical > 0 or isinstance(length, int) or any(x in given and x.low is not None for x in symbols(length)):
        return max(typical, 0)
    # Two bounds of one class, or both unknown, are typically equal, and seem to enclose nothing. So does a remainder.
    return int(max(min(TYPICAL_SIZE, bounds(length)[1]), 0))


def loaded_ranges(grid: Op | Block, assumptions: Assumptions) -> dict[Symbol, int]:
    """Typical values of the bounds that `grid` loads, as `given` for `Assumptions.typical`.

    Ranges with loaded starts share their array equally. One that starts at a known place runs to the array's end.
    """
    values: dict[Symbol, int] = {}
    for start, stop, reaches in _ranges(grid):
        length, used = stop - start, (*symbols(start), *symbols(stop))
        tables = {x: table for x in used if x not in values and (table := _table_of(x))}
        zeros = values | dict.fromkeys(tables, 0)
        ends = [
            x for x in tables if assumptions.typical(length, zeros | {x: _FAR}) > assumptions.typical(length, zeros)
        ]
        if not ends:
            continue
        reach = min(map(assumptions.typical, reaches), default=None)
        starts = [table for x, table in tables.items() if x not in ends]
        count = assumptions.typical(math.prod(starts[0].shape)) - (starts[0] is tables[ends[0]]) if starts else 1
        values = zeros | dict.fromkeys(ends, max(reach // max(count, 1), 1) if reach else TYPICAL_SIZE)
    return values


def note_scattered(function: Function) -> None:
    """Gives an empty array that one scatter fills, such as the experts' queues, the number of elements `filled`."""
    writes = Counter(op.operands[0] for op in function.body.walk() if OPS[op.name].effect is Effect.WRITE)
    for op in function.body.ops:
        alloc = op.operands[0].made_by("alloc") if op.name == "scatter" else None
        if alloc and alloc["fill"] is None and writes[alloc.result] == 1:
            count = math.prod(op.operands[1].shape)
            if set(function.sizes).issuperset(symbols(count)):
                alloc.attributes["filled"] = count


def _used_length(array: Value, axis: int) -> Size:
    """How much of an axis holds data, on average."""
    if not (array.producer and "filled" in array.producer.attributes):
        return array.shape[axis]
    rows = math.prod(size for i, size in enumerate(array.shape) if i != axis)
    return minimum(array.shape[axis], ceil_divide(array.producer["filled"], rows))


def _ranges(scope: Op | Block) -> Iterator[tuple[Size, Size, Iterable[Size]]]:
    """Each start and stop, with the `_reaches`. Before fusion, a slice or an `arange` is a range without a loop."""
    for op in scope.walk():
        yield from ((axis.range.start, axis.range.stop, _reaches(op, axis.position)) for axis in op.axes)
    for op in scope.walk():
        if op.name == "iota":
            yield op["start"], op["start"] + op.result.shape[0], _reaches(scope, op.result)
        elif op.name in ("load", "store"):
            spans = zip(op["origin"], op["extent"], op.operands[0].shape)
            yield from ((start, start + extent, [size]) for start, extent, size in spans if extent is not None)


def _table_of(bound: Symbol) -> Value | None:
    """The array that a loop bound is loaded from."""
    if not (isinstance(bound, Value) and (op := bound.producer)):
        return None
    return op.operands[0] if reads_memory(op) else next(filter(None, map(_table_of, op.inputs())), None)


def is_tape(memory: Value) -> bool:
    """Whether a derived gradient keeps a loop's values in it. Its size then follows from the loop, not the reverse."""
    return bool(memory.producer and memory.producer.attributes.get("is_tape"))


def _reaches(loop: Op | Block, position: Value) -> Iterator[Size]:
    """For each array that `position` indexes, how far it can go before it leaves that array."""
    for op in loop.walk():
        if "origin" in op.attributes and op.name in ("load", "store") and not is_tape(op.operands[0]):
            followed = (axis for axis, start in enumerate(op["origin"]) if _follows(start, position))
            yield from (_used_length(op.operands[0], axis) for axis in followed)
        elif op.name in ("gather", "scatter"):
            steps = zip((_positions_per_step(index, position) for index in indices_of(op)), op.operands[0].shape)
            yield from (size * step for step, size in steps if step)


def _follows(size: Size, position: Value) -> bool:
    """Whether `size` moves with `position`, or with a loop that starts from it."""
    return any(x is position or (x.low is not None and _follows(x.low, position)) for x in symbols(size))


def _positions_per_step(index: Value, position: Value) -> Size:
    """How many positions share a value of `index`, as a page's tokens do. 0 if it does not advance with them."""
    if (op := index.producer) is None:
        return int(_follows(index.size, position))
    if op.name in ("iota", "index"):
        return int(index is position or _follows(op["start" if op.name == "iota" else "size"], position))
    if op.name == "floordiv":
        return _positions_per_step(op.operands[0], position) * _size_of(op.operands[1])
    if op.name in ("add", "sub") and all(position in backward_slice([x]) for x in op.operands):
        return 0  # A remainder is spelt so.
    if op.name in ("arrange", "cast", "add", "sub", "where", "minimum", "maximum"):
        return next(filter(None, (_positions_per_step(x, position) for x in op.operands)), 0)
    return 0


def _size_of(value: Value) -> Size:
    while op := value.made_by("arrange", "cast"):
        value = op.operands[0]
    return size_of(value) or 0
