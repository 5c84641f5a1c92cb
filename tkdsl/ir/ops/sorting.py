"""The ops that sort: `topk` of any numbers, `sort` of integer words, and the steps of a GPU's sorting network."""

from __future__ import annotations

from typing import Any

import numpy as np

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Op, Stage, Tensor, Value
from tkdsl.ir.dtypes import int64, uint32, uint64
from tkdsl.ir.ops import ARRAY_ONLY, OPS, Measure, OpDef, replaced
from tkdsl.ir.sizes import Size

LONGEST_SORT = 1 << 31  # A word has 31 bits for a position.
DIGIT_BITS = 8  # of a radix sort


def _types(source: Value, k: Size, axis: int) -> list[Tensor]:
    return [Tensor(dtype, replaced(source.shape, axis, k)) for dtype in (source.dtype, int64)]


def _topk(op: Op, measure: Measure, x: Any) -> list[Any]:
    """A stable sort of the reversed row, read backwards, puts NaN first and breaks ties towards the lowest index."""
    rows = np.moveaxis(x, op["axis"], -1)
    keys = rows.astype(np.float32) if op.operands[0].dtype.is_float8 and rows.itemsize == 1 else rows
    if op["largest"]:
        order = rows.shape[-1] - 1 - np.argsort(keys[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    else:
        order = np.argsort(keys, axis=-1, kind="stable")
    order = order[..., : measure(op["k"])]
    return [np.moveaxis(part, -1, op["axis"]) for part in (np.take_along_axis(rows, order, -1), order)]


def topk(builder: Builder, source: Value, k: Size, axis: int, largest: bool) -> list[Value]:
    return builder.add("topk", [source], _types(source, k, axis), k=k, axis=axis, largest=largest).results


def sort(builder: Builder, words: Value, axis: int, count: Size, low: int, high: int) -> Value:
    length = words.shape[axis]
    return builder.value("sort", [words], words.type, axis=axis, length=length, count=count, key_bits=(low, high))


def network_steps(length: int) -> list[tuple[int, int]]:
    """The steps of a bitonic sort of a power of two. Each is a bit that gives the direction, and one that pairs off."""
    return [(level, bit) for level in range(1, length.bit_length()) for bit in reversed(range(level))]


def _bitonic(op: Op, _: Measure, x: Any) -> Any:
    wires = np.arange(x.shape[op["axis"]])
    places = sum(((wires >> bit & 1) * stride for bit, stride in enumerate(op["strides"])), 0 * wires)
    words = np.moveaxis(x, op["axis"], -1)[..., places]
    for level, bit in op["steps"]:
        others = words[..., wires ^ 1 << bit]
        words = np.where((wires >> level ^ wires >> bit) & 1, np.maximum(words, others), np.minimum(words, others))
    return np.moveaxis(words if op["is_last"] else words[..., np.argsort(places)], -1, op["axis"])


# {k, axis, largest}: the first `k` values of a stable sort, in which NaN is greatest, and their indices. The axis has
# at least `k` elements. Fusion expands it, so no back end meets it.
OPS["topk"] = OpDef(
    lambda op: [value.type for value in op.results] == _types(op.operands[0], op["k"], op["axis"]),
    meaning=_topk,
    stages=ARRAY_ONLY,
)
# {axis, length, count, key_bits}: unsigned words in ascending order, of which only the first `count` are used. Past
# `length` lies padding. Words whose `key_bits` (from, to) are equal are in order already, and no higher bit is set.
OPS["sort"] = OpDef(
    lambda op: op.operands[0].type == op.result.type and op.result.dtype in (uint32, uint64),
    meaning=lambda op, _, x: np.sort(x, op["axis"]),
    stages=frozenset({Stage.ARRAY, Stage.TILE}),
)
# {axis, strides, steps, is_last}: some of the `network_steps`, none of which pairs off words of different warps. Each
# bit of a wire's number has one of `strides` along the axis. After the last step, each word lies at its wire's number.
OPS["bitonic"] = OpDef(
    lambda op: op.operands[0].shape == op.result.shape, meaning=_bitonic, stages=frozenset({Stage.SCHEDULED})
)
