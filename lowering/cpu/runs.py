"""Finds how the lanes of a vector of indices differ, so that a gather can load them as one run."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import Kind, int32, int64
from tkdsl.ir.indexed import indices_of
from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import divisor

DEEPEST_SEARCH = 12
LONGEST_SPAN = 1 << 20  # beyond which the lanes are more likely a hash, that is meant to wrap round
SPARSEST_RUN = 4  # elements that are worth loading for each one that is wanted


class Run(NamedTuple):
    offsets: tuple[int, ...]  # of each lane from the first
    divisor: int = 1  # of the first

    @property
    def is_uniform(self) -> bool:
        return not any(self.offsets)

    @property
    def is_contiguous(self) -> bool:
        """In any order."""
        return len(set(self.offsets)) == len(self.offsets) == self.span

    @property
    def span(self) -> int:
        return max(self.offsets) - min(self.offsets) + 1


def index_runs(op: Op, axis: int | None, width: int) -> list[Run | None]:
    """For each index of a gather, take or scatter, in any vector along `axis` that starts at a multiple of `width`."""
    finder = _Finder(width)
    return [finder.find(index, axis, DEEPEST_SEARCH) for index in indices_of(op)]


def dense_axis(runs: list[Run | None]) -> int | None:
    """The one axis of the source that the lanes move along, if they do so in a run that is worth loading whole."""
    moving = [(axis, run) for axis, run in enumerate(runs) if run is None or not run.is_uniform]
    if len(moving) != 1:
        return None
    ((axis, run),) = moving
    return axis if run and run.span <= SPARSEST_RUN * len(run.offsets) else None


class _Finder:
    def __init__(self, width: int) -> None:
        self.width = width
        self.uniform = (0,) * width
        self.find = cache(self._find)

    def _find(self, value: Value, axis: int | None, left: int) -> Run | None:
        op, axis = value.producer, axis if value.rank else None
        unknown = Run(self.uniform, value.divisor) if axis is None else None
        if op is None or not left:
            return unknown
        if op.name in ("const", "index") and value.dtype.kind is Kind.INTEGER:
            return Run(self.uniform, divisor(op["value" if op.name == "const" else "size"]))
        if op.name == "iota" and axis is not None:
            return Run(tuple(range(self.width)), math.gcd(divisor(op["start"]), self.width))
        if op.name == "arrange":
            return self.find(op.operands[0], None if axis is None else op["axes"][axis], left - 1)
        if op.name == "mask" or op.name not in OPS or not OPS[op.name].elementwise:
            return unknown
        runs = [run for operand in op.operands if (run := self.find(operand, axis, left - 1))]
        if len(runs) < len(op.operands):
            return None
        found = _arithmetic(op, runs) if all(x.dtype in (int32, int64) for x in (value, *op.operands)) else None
        if found and found.span > LONGEST_SPAN:
            return None
        return found or (Run(self.uniform) if all(run.is_uniform for run in runs) else None)


def _arithmetic(op: Op, runs: list[Run]) -> Run | None:
    first, last, name, number = runs[0], runs[-1], op.name, constant_of(op.operands[-1])
    if name == "cast" or name == "neg":
        return _scaled(first, 1 if name == "cast" else -1)
    if name in ("add", "sub"):
        pairs = zip(first.offsets, _scaled(last, 1 if name == "add" else -1).offsets)
        return Run(tuple(map(sum, pairs)), math.gcd(first.divisor, last.divisor))
    if name == "mul" and number is None:
        first, number = last, constant_of(op.operands[0])
    if number is None:
        return None
    if name in ("shl", "shr") and 0 <= number < 32:
        name, number = "mul" if name == "shl" else "floordiv", 1 << number
    if name == "and" and number & (number + 1) == 0:
        name, number = "mod", number + 1
    if name == "mul":
        return _scaled(first, number)
    return _divided(first, number)[name == "mod"] if name in ("floordiv", "mod") and number > 0 else None


def _scaled(run: Run, factor: int) -> Run:
    return Run(tuple(offset * factor for offset in run.offsets), run.divisor * abs(factor))


def _divided(run: Run, by: int) -> tuple[Run | None, Run | None]:
    """The quotients and the remainders."""
    common = math.gcd(run.divisor, by)
    if common == by:
        quotients, remainders = zip(*(divmod(offset, by) for offset in run.offsets))
        return Run(quotients, run.divisor // by), Run(remainders, 0)
    if all(0 <= offset < common for offset in run.offsets):
        return Run((0,) * len(run.offsets)), Run(run.offsets, common)
    return None, None
