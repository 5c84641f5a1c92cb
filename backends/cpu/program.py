"""A compiled kernel as plain data, and the arguments that its entry takes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass

from tkdsl.backends.guards import decode_guards, encode_guards
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.core import Function, Memory
from tkdsl.ir.dtypes import DTYPES, DType

ENTRY = "kernel"  # takes the slots, and returns whether any launch was worth several threads
STEP = "step"  # the same for a caller that has released the GIL, which also passes the state of its call
MEASURE = "measure"  # takes the slots, and zeros that it raises to the shapes of the allocations, one after another
# Takes a graph's table and its `Words`. It returns what `ENTRY` does, or the complement of the row that was stopped.
WALK = "walk"


class Words:
    """What changes between the runs of a graph, in an array of 8-byte numbers. The caller's buffers come last."""

    ZERO, SCRATCH, POOL, THREADS, ARENA = range(5)


class Slots:
    """Where the code finds its arguments, in an array of 8-byte numbers. The allocations' addresses come last."""

    SCRATCH, POOL, THREADS = range(3)

    def __init__(self, function: Function) -> None:
        numbers = itertools.count(self.THREADS + 1)
        ranks = sum(parameter.rank for parameter in function.parameters if isinstance(parameter.type, Memory))
        self.sizes, self.strides, self.parameters = (
            list(itertools.islice(numbers, count)) for count in (len(function.sizes), ranks, len(function.parameters))
        )
        self.first_allocation = next(numbers)


@dataclass(frozen=True)
class Program:
    machine_code: bytes  # an object file
    guards: list[Guard]  # what the lowering assumed
    allocations: list[tuple[DType, int]]  # the dtype and rank of each array that the caller allocates
    results: int  # how many of them, from the first, the kernel returns
    scratch_bytes: int  # for each thread

    def shapes(self, lengths: Iterable[int]) -> list[tuple[tuple[int, ...], DType]]:
        """The allocations, from what `MEASURE` wrote."""
        remaining = iter(lengths)
        return [(tuple(itertools.islice(remaining, rank)), dtype) for dtype, rank in self.allocations]

    def to_bytes(self, function: Function) -> bytes:
        guards = encode_guards(self.guards, function)
        allocations = [[dtype.name, rank] for dtype, rank in self.allocations]
        return json.dumps([guards, allocations, self.results, self.scratch_bytes]).encode() + b"\n" + self.machine_code

    @staticmethod
    def from_bytes(content: bytes, function: Function) -> Program:
        heading, machine_code = content.split(b"\n", 1)
        guards, allocations, results, scratch_bytes = json.loads(heading)
        dtypes = {dtype.name: dtype for dtype in DTYPES}
        allocations = [(dtypes[name], rank) for name, rank in allocations]
        return Program(machine_code, decode_guards(guards, function), allocations, results, scratch_bytes)
