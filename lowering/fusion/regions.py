"""Finds all the work on a large product that can be done a part of the product at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import OPS, Effect, axis_map
from tkdsl.ir.sizes import Size

Cut = tuple[int | None, ...]  # for each axis that the parts divide, where an array has it; None if it is summed


class Region(NamedTuple):
    """`exits` are the arrays that are needed whole, each with the store that is all that uses it, if there is one."""

    product: Value
    cuts: Mapping[Value, Cut]
    exits: Mapping[Value, Op | None]

    @property
    def lengths(self) -> list[Size]:
        return [self.product.shape[axis or 0] for axis in self.cuts[self.product]]

    @property
    def widths(self) -> dict[Value, Size]:
        """Of the products that end it, along the axis that they do not share with the large one."""
        dots = [op for value in self.cuts if (op := value.made_by("dot")) and value is not self.product]
        return {op.result: op.result.shape[-1 if op.operands[0] in self.cuts else -2] for op in dots}

    def is_summed(self, value: Value) -> bool:
        return None in self.cuts[value]


def volume(value: Value) -> Size:
    return math.prod(value.shape)


def find_region(product: Op, axes: Cut, ops: Sequence[Op]) -> Region | None:
    """Follows `axes` through all that is as large as the product, and through the statistics that feed that."""
    large, reached, users = {product.result}, {product.result}, dict[Value, list[Op]]()
    after = []
    for op in ops[ops.index(product) + 1 :]:
        if used := reached.intersection(op.free_values() if op.regions else op.operands):
            after.append(op)
            reached.update(op.results)
            large.update(x for x in op.results if volume(x) == volume(product.result) and op.name != "dot")
            for value in used:
                users.setdefault(value, []).append(op)
    inside: list[Op] = []
    needed: set[Value] = set()
    for op in reversed(after):
        if not (large.isdisjoint(op.free_values()) and needed.isdisjoint(op.results)):
            inside.insert(0, op)
            needed.update(op.operands)
    cuts = {product.result: axes}
    for op in inside:
        if (cut := _cut_of(op, cuts)) is None:
            return None
        cuts[op.result] = cut
    exits: dict[Value, Op | None] = {}
    for value in (op.result for op in inside if any(user not in inside for user in users[op.result])):
        steps, store = _way_to_store(value, users, reached, ops)
        if steps and None in cuts[value]:
            steps, store = [], None
        for op in steps:
            cuts[op.result] = _cut_of(op, cuts) or ()
        exits[steps[-1].result if steps else value] = store
    return Region(product.result, cuts, exits)


def _cut_of(op: Op, cuts: Mapping[Value, Cut]) -> Cut | None:
    known = [(i, cuts[operand]) for i, operand in enumerate(op.operands) if operand in cuts]
    if not OPS[op.name].axes or any(None in cut for _, cut in known):
        return None
    found = {tuple(axis_map(op)[i][axis or 0] for axis in cut) for i, cut in known}
    cut = found.pop()
    adds = op.name == "dot" or op.attributes.get("kind") == "sum"
    return None if found or (None in cut and not adds) else cut


def _way_to_store(
    value: Value, users: Mapping[Value, list[Op]], reached: set[Value], ops: Sequence[Op]
) -> tuple[list[Op], Op | None]:
    """The ops through which alone `value` fills a fresh array, and the store that does it."""
    steps: list[Op] = []
    while len(users[value]) == 1:
        (op,) = users[value]
        if op.name == "store":
            memory = op.operands[0]
            writes = [
                x for top in ops for x in top.walk() if OPS[x.name].effect is Effect.WRITE and memory in x.operands
            ]
            fills = memory.producer in ops and op["extent"] == memory.shape and not any(op["origin"])
            return (steps, op) if fills and len(writes) == 1 else ([], None)
        in_place = OPS[op.name].elementwise or (op.name == "arrange" and None not in op["axes"])
        if not in_place or op.result.rank != value.rank or reached.intersection(op.operands) != {value}:
            break
        steps.append(op)
        value = op.result
    return [], None
