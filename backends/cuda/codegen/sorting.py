"""Prints the steps of a bitonic sorting network: between a thread's own registers, or between lanes by shuffles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.prelude import definitions
from tkdsl.ir.core import Op
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.layouts.sorting_networks import Bit, bits_of

_NO_BIT = Bit(False, 0, 0)  # The last merge ascends everywhere.


class _Merge(NamedTuple):
    """The steps of one level, each of which pairs off the words that differ in one bit."""

    direction: Bit
    pairs: list[Bit]

    @property
    def lanes(self) -> list[int]:
        return [bit.place for bit in self.pairs if bit.in_threads]

    def rolled_by(self) -> tuple[int, tuple[Bit, ...]] | None:
        """Equal for the levels that differ only in their number of lanes, and so can share a loop."""
        lanes, registers = self.lanes, tuple(self.pairs[len(self.lanes) :])
        halves = [self.direction.place >> i for i in range(1, len(lanes) + 1)]
        is_regular = self.direction.in_threads and lanes == halves and not any(bit.in_threads for bit in registers)
        return (self.direction.place >> len(lanes), registers) if is_regular else None


def bitonic(out: Emitter, op: Op) -> None:
    """Steps between lanes are rolled into loops, which keeps a long network within the instruction cache."""
    for definition in definitions(Path(__file__).with_suffix(".cuh")).items():
        out.use(definition)
    words = out.variables[op.result] = out.materialise(op.operands[0], "words")
    by_stride = {bit.stride: bit for bit in bits_of(layout_of(op.operands[0]), op["axis"])}
    bits = [*(by_stride[stride] for stride in op["strides"]), _NO_BIT]
    levels = itertools.groupby(op["steps"], key=lambda step: step[0])
    merges = [_Merge(bits[level], [bits[bit] for _, bit in steps]) for level, steps in levels]
    for shared, group in itertools.groupby(merges, key=_Merge.rolled_by):
        alike = list(group)
        if shared and alike[1:]:
            (nearest, registers), (first, last) = shared, (merge.direction.place for merge in (alike[0], alike[-1]))
            run = out.names.fresh("run")
            with out.braces(f"ROLLED for (int {run} = {first}; {run} <= {last}; {run} *= 2)"):
                out.line(f"order_lanes<0>({words}, {run} / 2, {nearest}, tid & {run});")
                _print_steps(out, words, registers, 0, f"tid & {run}")
            continue
        for direction, pairs in alike:
            turning, descends = (0, f"tid & {direction.place}") if direction.in_threads else (direction.place, "false")
            _print_steps(out, words, pairs, turning, descends)


def _print_steps(out: Emitter, words: str, pairs: Sequence[Bit], turning: int, descends: str) -> None:
    farthest = 0
    for bit, following in itertools.zip_longest(pairs, pairs[1:]):
        if not bit.in_threads:
            out.line(f"order_registers<{bit.place}, {turning}>({words}, {descends});")
            continue
        farthest = farthest or bit.place
        if not (following and following.in_threads and following.place == bit.place // 2):
            out.line(f"order_lanes<{turning}>({words}, {farthest}, {bit.place}, {descends});")
            farthest = 0
