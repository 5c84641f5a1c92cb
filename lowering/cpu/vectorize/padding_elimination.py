"""Padding elimination: a demand analysis finds how much of each tile is used, so that loops can stop there."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Shape, Value
from tkdsl.ir.ops import OPS, window_axes
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.sizes import Size, at_most, maximum, symbols
from tkdsl.lowering.cpu.queries import WRITES, definition_order, is_tile, operand_axes, stored_extents
from tkdsl.lowering.cpu.vectorize.packed_loads import words_for

Extents = dict[Value, Shape]
_DEEPEST_SEARCH = 16


class _Padding(NamedTuple):
    start: Size
    fill: Any


_Finder = Callable[[Value, int, int], _Padding | None]


def eliminate_padding(grid: Op) -> None:
    """Gives each reduction and matmul a `depth`, beyond which all terms are the identity, and drops needless masks."""
    padding_of: _Finder = cache(lambda value, axis, left: _padding(value, axis, left, padding_of))

    def depth(value: Value, axis: int, identity: Any) -> Size | None:
        padding = padding_of(value, axis, _DEEPEST_SEARCH)
        return padding.start if padding and padding.fill == identity and padding.start != 0 else None

    for op in grid.walk():
        if op.name == "reduce":
            x = op.operands[0]
            identity = REDUCTIONS[op["kind"]].identity(x.dtype)
            op.attributes["depth"] = tuple(depth(x, axis, identity) or x.shape[axis] for axis in op["axes"])
        elif op.name == "dot":
            a, b = op.multiplicands
            left, right = depth(a, a.rank - 1, 0), depth(b, b.rank - 2, 0)
            op.attributes["depth"] = (left if left is not None and left == right else a.shape[-1],)
    _drop_redundant_masks(grid, find_extents(grid))


def _padding(value: Value, axis: int, left: int, padding_of: _Finder) -> _Padding | None:
    """The index along `axis` from which `value` is constant, and that constant. The search goes `left` ops back."""
    op = value.producer
    if (number := constant_of(value)) is not None:
        return _Padding(0, number)
    if op is None or not value.rank or not left:
        return None
    if op.name == "load":
        return _Padding(op["extent"][window_axes(op)[axis]], 0) if axis in op["zeroed"] else None
    if op.name == "mask" and op["axis"] == axis:
        return _Padding(op["extent"], op["fill"])
    if op.name == "mask":
        inner = padding_of(op.operands[0], axis, left - 1)
        return inner if inner and inner.fill == op["fill"] else None
    if op.name == "arrange" and op["axes"][axis] is not None:
        return padding_of(op.operands[0], op["axes"][axis], left)
    if op.name == "unpack":
        return padding_of(op.operands[0], axis, left) if axis != op["axis"] else None
    meaning = OPS[op.name].meaning
    if not (OPS[op.name].elementwise and meaning):
        return None
    parts = [part for operand in op.operands if (part := padding_of(operand, axis, left - 1))]
    if len(parts) < len(op.operands):
        return None
    with np.errstate(all="ignore"):
        fill = meaning(op, None, *(np.asarray(part.fill, x.dtype) for part, x in zip(parts, op.operands)))
    starts = {part.start for part in parts} - {0}
    return _Padding(starts.pop(), np.asarray(fill).item()) if len(starts) == 1 else None


def _drop_redundant_masks(grid: Op, extents: Extents) -> None:
    unmasked: dict[Value, Value] = {}
    for op in grid.walk():
        op.operands = [unmasked.get(operand, operand) for operand in op.operands]
        if op.name == "mask" and at_most(extents[op.result][op["axis"]], op["extent"]):
            unmasked[op.result] = op.operands[0]
    for block in grid.body.blocks():
        block.ops = [op for op in block.ops if not (op.name == "mask" and op.result in unmasked)]


def find_extents(grid: Op) -> Extents:
    """The demanded length of each tile along each axis, in symbols that are defined before the tile is."""
    ops, defined = list(grid.walk()), definition_order(grid)
    needs: dict[Value, list[dict[Size, None]]] = {v: [{} for _ in v.shape] for v in defined if is_tile(v)}

    def need(value: Value, axis: int, sizes: Any) -> None:
        for size in list(sizes):
            known = all(defined.get(symbol, -1) < defined[value] for symbol in symbols(size))  # type: ignore[call-overload]
            needs[value][axis][size if known else value.shape[axis]] = None

    def need_like(value: Value, model: Value) -> None:
        for axis in range(value.rank):
            need(value, axis, needs[model][axis])

    def visit(op: Op) -> None:
        if op.name in WRITES:
            for value in filter(is_tile, op.operands):
                for axis, extent in enumerate(stored_extents(op)):
                    need(value, axis, [extent])
        elif op.name == "scan":
            for value, model in itertools.product((*op.results, *op.operands), op.results):
                need_like(value, model)
        elif op.name == "sort":
            for axis, sizes in enumerate(needs[op.result]):
                need(op.operands[0], axis, [op["length"]] if axis == op["axis"] else sizes)
        elif op.name == "unpack":
            words = op.operands[0]
            for axis, sizes in enumerate(needs[op.result]):
                counts = [words_for(size, op["bits"], op["phase"], words.dtype) for size in sizes]
                need(words, axis, counts if axis == op["axis"] else list(sizes))
        elif op.name == "for":
            for initial, carried, yielded, result in zip(op.operands, op.carried, op.body.yielded, op.results):
                for value, model in ((carried, result), (yielded, carried), (initial, carried)):
                    need_like(value, model)
        elif op.name == "if":
            for region in op.regions:
                for yielded, result in zip(region.yielded, op.results):
                    need_like(yielded, result)
        elif op.name not in ("load", "yield", "print", "expect") and op.operands:
            for axis, limit in enumerate(op.attributes.get("limits", ())):
                need(op.operands[0], axis, [limit])
            for operand, targets in zip(op.operands, operand_axes(op)):
                depths = iter(op.attributes.get("depth", ()))
                for axis, target in enumerate(targets):
                    consumed = target is None or (op.name == "group" and axis == op["axis"])
                    need(operand, axis, [next(depths, 1)] if consumed else needs[op.result][target or 0])

    total = -1
    while total < (found := sum(len(sizes) for axes in needs.values() for sizes in axes)):  # to a fixed point
        total = found
        for op in reversed(ops):
            visit(op)
    return {value: tuple(map(_longest, axes, value.shape)) for value, axes in needs.items()}


def _longest(sizes: dict[Size, None], capacity: Size) -> Size:
    longest = maximum(*sizes) if sizes else 0
    return capacity if at_most(capacity, longest) else longest
