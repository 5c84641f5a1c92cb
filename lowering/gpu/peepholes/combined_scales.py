"""Block scaling: in `acc += a @ b * s * t`, the two scales are multiplied together first, as in DeepGEMM.

That changes last bits, which a matmul of narrow floats does not promise. It keeps the range, because an element whose
scales have a product that is not a normal number is scaled as the program wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tkdsl.ir.core import Block, Op, Value, use_counts
from tkdsl.ir.dtypes import float32
from tkdsl.ir.layouts import Digit, Layout
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.passes.numerics.contraction import contractions

PAIR_INSTRUCTIONS = 4  # to multiply two scales, and to test the range of their product
_WHOLE_AXIS = 0  # as a number of repeats, since every number divides it


class Scaling(NamedTuple):
    """Along each axis, aligned runs of `repeats` elements have the same two scales."""

    update: Op
    inner: Op
    outer: Op
    repeats: tuple[int, ...]


def mark_scalings(grid: Op) -> None:
    """Marks as `scaled` the updates whose term is a narrow matmul times two scales.

    A loop that cannot be merged may be a copy of a sum that has to give the same bits under another schedule.
    """
    loops = [op for op in grid.walk() if "merge" in op.attributes and any(x.name == "dot" for x in op.body.ops)]
    for scaling in _candidates(grid.body) if loops else ():
        dot = scaling.inner.operands[0].made_by("dot")
        if dot and dot.operands[0].dtype.is_narrow_float and any(scaling.update in loop.body.ops for loop in loops):
            scaling.update.attributes["scaled"] = True


def scalings(block: Block) -> list[Scaling]:
    is_marked = any("scaled" in op.attributes for op in block.walk())
    return [scaling for scaling in _candidates(block) if "scaled" in scaling.update.attributes] if is_marked else []


def _candidates(block: Block) -> Iterator[Scaling]:
    uses = use_counts(block)
    for update, term in contractions(block).items():
        outer = term.producer
        inner = outer.operands[0].made_by("mul") if outer else None
        if update.name == "add" and term.dtype is float32 and outer and inner and uses[inner.result] == 1:
            each = (_repeats(op.operands[1], term.rank) for op in (inner, outer))
            yield Scaling(update, inner, outer, tuple(map(math.gcd, *each)))


def _repeats(scale: Value, rank: int) -> tuple[int, ...]:
    op = scale.producer
    if not scale.rank:
        return (_WHOLE_AXIS,) * rank
    if op and op.name == "arrange":
        inner = _repeats(op.operands[0], op.operands[0].rank)
        return tuple(_WHOLE_AXIS if axis is None else inner[axis] for axis in op["axes"])
    if op and op.name == "cast":
        return _repeats(op.operands[0], rank)
    return tuple(op.attributes.get("repeats", [1] * rank)) if op else (1,) * rank


def distinct_registers(layout: Layout, repeats: tuple[int, ...]) -> tuple[list[Digit], list[bool]]:
    """Splits each register digit into a part within one run of `repeats`, and a part that tells the runs apart."""
    digits, differs = [], []
    for digit in layout.registers:
        assert digit.axis is not None
        run = repeats[digit.axis]
        same = 1 if run % digit.stride else math.gcd(digit.size, run // digit.stride)
        digits += [Digit(digit.axis, same, digit.stride), Digit(digit.axis, digit.size // same, digit.stride * same)]
        differs += [False, True]
    return digits, differs


def combine_scales(consumer: Block) -> None:
    """Makes a `scaled_add` wherever a thread has so few different pairs of scales that it saves instructions."""
    for update, inner, outer, repeats in scalings(consumer):
        layout = layout_of(update.result)
        pairs = math.prod(digit.size for digit, differs in zip(*distinct_registers(layout, repeats)) if differs)
        if PAIR_INSTRUCTIONS * pairs < layout.register_count:
            total = next(x for x in update.operands if x is not outer.result)
            update.name, update.attributes = "scaled_add", {"repeats": repeats}
            update.operands = [*inner.operands, outer.operands[1], total]
    remove_dead_code(consumer)
