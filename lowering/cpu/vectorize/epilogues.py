"""Epilogue fusion: the loop nest that stores a matmul's result runs on each block of rows as that is finished.

The block is then in the first-level cache, and the misses of the nest's own arrays overlap the microkernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import has_side_effects, is_guarded
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.cpu.memory.scratch_allocation import Scratch
from tkdsl.lowering.cpu.vectorize.loop_fusion import Fuser, Nest, Step


class Epilogue(NamedTuple):
    dot: Op
    whole: Op  # the matmul, or the loop that ends with it
    value: Value  # what `nest` calls the result
    nest: Nest

    def fits(self, scratch: Scratch) -> bool:
        """Whether the nest writes no buffer, is the result's last reader, and finds each sum where it was made."""
        buffers, end = scratch.buffers, scratch.steps.index(self.nest)
        if any(value in buffers for value in self.nest.results) or scratch.ranges[self.value][0].last > end:
            return False
        pairs = zip(self.whole.body.yielded, self.whole.results) if self.whole.regions else ()
        return all(x in buffers and buffers[x] is buffers.get(result) for x, result in pairs)


def gather_epilogues(fuser: Fuser) -> Iterator[Epilogue]:
    """Moves each matmul down to the nest that may be its epilogue, past the steps that load that nest's operands."""
    for steps in fuser.steps.values():
        for whole in [step for step in steps if isinstance(step, Op)]:
            if found := _product_of(whole, fuser):
                start = steps.index(whole)
                stop = _first_dependent(steps, start, fuser)
                if stop is not None and isinstance(nest := steps[stop], Nest) and _can_follow(nest, found[1], fuser):
                    steps.insert(stop - 1, steps.pop(start))
                    yield Epilogue(found[0], whole, found[1], nest)


def _product_of(step: Op, fuser: Fuser) -> tuple[Op, Value] | None:
    """The matmul that is the last thing that `step` does, and the result that it gives `step`."""
    if step.name == "dot":
        return step, step.result
    if step.name != "for" or is_guarded(step) or has_side_effects(step):
        return None
    span, last = step.axes[0].range, next(reversed(fuser.steps[step.body][:-1]), None)
    if not (isinstance(last, Op) and last.name == "dot" and at_most(span.start + 1, span.stop)):
        return None
    return (last, step.results[step.body.yielded.index(last.result)]) if last.result in step.body.yielded else None


def _first_dependent(steps: list[Step], start: int, fuser: Fuser) -> int | None:
    """The first later step that reads this one's results, if those in between only load and compute."""
    results = set(steps[start].results)
    for number, step in enumerate(steps[start + 1 :], start + 1):
        ops = step.ops if isinstance(step, Nest) else [step]
        if not results.isdisjoint(fuser.reads(step)):
            return number
        if any(op.regions or op.name == "dot" or has_side_effects(op) for op in ops):
            break
    return None


def _can_follow(nest: Nest, value: Value, fuser: Fuser) -> bool:
    """Whether the nest is elementwise over the result, and reads what else the matmul's loop makes only in place."""
    whole = value.producer
    assert whole is not None
    return (
        (nest.extents, nest.axis, nest.reduced) == (fuser.extents[value], fuser.storage.layouts[value], ())
        and value in nest.reads
        and all(nest.reads.get(result, True) for result in whole.results)
        and all(op.name != "scatter" for op in nest.ops)
    )
