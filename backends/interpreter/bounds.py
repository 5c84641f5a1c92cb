"""Finds, before anything runs, the accesses that sizes alone prove to be out of bounds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.errors import BoundsError
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Value
from tkdsl.ir.ops import OPS, is_pure
from tkdsl.ir.sizes import at_most

_ACCESSES = ("load", "store", "slice")


def out_of_bounds(op: Op, origin: Sequence[int], extent: Sequence[int], shape: Sequence[int]) -> BoundsError | None:
    for axis, (start, length, size) in enumerate(zip(origin, extent, shape)):
        if (start < 0 or start + length > size) and min(extent) > 0:
            return BoundsError(
                f"index {start if start < 0 else start + length - 1} is outside axis {axis} "
                f"of `{op.operands[0].name or 'this array'}`, which has size {size}",
                op.location,
                "tiles and run-time indices neither clamp nor wrap: shorten the loop, or check the arguments' shapes",
            )
    return None


def _provably_inside(op: Op) -> bool:
    window = zip(op["origin"], op["extent"], op.operands[0].shape)
    return all(at_most(0, start) and at_most(start + (1 if n is None else n), size) for start, n, size in window)


class BoundsCheck:
    """Visits the first and last iteration of each loop, where an affine index has its extremes."""

    def __init__(self, function: Function) -> None:
        self.body = function.body
        doubtful = {op for op in self.body.walk() if op.name in _ACCESSES and not _provably_inside(op)}
        self.relevant = {op for op in self.body.walk() if not doubtful.isdisjoint(op.walk())}

    def __call__(self, values: dict[Value, Any]) -> None:
        if self.relevant:
            self._visit(self.body, Evaluator(values))

    def _visit(self, block: Block, known: Evaluator) -> None:
        for op in block.ops:
            with contextlib.suppress(KeyError):  # it depends on data
                self._visit_op(op, known)

    def _visit_op(self, op: Op, known: Evaluator) -> None:
        if is_pure(op) and OPS[op.name].meaning and not op.result.rank:
            known.run(Block(ops=[op]))
        elif op not in self.relevant:
            return
        elif op.name in _ACCESSES:
            extent = [1 if size is None else known.measure(size) for size in op["extent"]]
            origin, shape = ([known.measure(size) for size in sizes] for sizes in (op["origin"], op.operands[0].shape))
            if error := out_of_bounds(op, origin, extent, shape):
                raise error
        elif op.name == "if":
            self._visit(op.regions[0 if known.values[op.operands[0]] else 1], known)
        else:
            for corner in itertools.product(*(_ends(axis, known) for axis in op.axes)):
                self._visit(op.body, Evaluator(known.values | {k: v for end in corner for k, v in end.items()}))


def _ends(axis: LoopAxis, known: Evaluator) -> list[dict[Value, Any]]:
    start, stop = known.measure(axis.range.start), known.measure(axis.range.stop)
    step = axis.range.step or max(stop - start, 1)  # a valid program may not depend on an open tile size
    positions = range(start, stop, step)
    return [
        {axis.position: at} | ({axis.tile_size: min(step, stop - at)} if axis.tile_size else {})
        for at in dict.fromkeys([*positions[:1], *positions[-1:]])
    ]
