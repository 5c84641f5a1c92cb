"""A compiled kernel as plain data, and the arguments that its entry takes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tkdsl.ir import sizes
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.core import Function, Memory
from tkdsl.ir.dtypes import DTYPES, DType
from tkdsl.ir.sizes import Size, Symbol

ENTRY = "kernel"  # takes the slots, and returns whether any launch was worth several threads
MEASURE = "measure"  # takes the slots, and zeros that it raises to the shapes of the allocations, one after another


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


class Allocation(NamedTuple):
    dtype: DType
    rank: int


@dataclass(frozen=True)
class Program:
    machine_code: bytes  # an object file
    guards: list[Guard]  # what the lowering assumed
    allocations: list[Allocation]  # which the caller makes
    results: int  # how many of them, from the first, the kernel returns
    scratch_bytes: int  # for each thread

    def shapes(self, lengths: Iterable[int]) -> list[tuple[tuple[int, ...], DType]]:
        """The allocations, from what `MEASURE` wrote."""
        remaining = iter(lengths)
        return [(tuple(itertools.islice(remaining, rank)), dtype) for dtype, rank in self.allocations]

    def to_bytes(self, function: Function) -> bytes:
        numbers = {symbol: i for i, symbol in enumerate(_symbols_of(function))}
        guards = [[_encode(left, numbers), relation, _encode(right, numbers)] for left, relation, right in self.guards]
        allocations = [[dtype.name, rank] for dtype, rank in self.allocations]
        return json.dumps([guards, allocations, self.results, self.scratch_bytes]).encode() + b"\n" + self.machine_code

    @staticmethod
    def from_bytes(content: bytes, function: Function) -> Program:
        heading, machine_code = content.split(b"\n", 1)
        guards, allocations, results, scratch_bytes = json.loads(heading)
        known, dtypes = _symbols_of(function), {dtype.name: dtype for dtype in DTYPES}
        return Program(
            machine_code,
            [Guard(_decode(left, known), relation, _decode(right, known)) for left, relation, right in guards],
            [Allocation(dtypes[name], rank) for name, rank in allocations],
            results,
            scratch_bytes,
        )


def _symbols_of(function: Function) -> list[Symbol]:
    return [*function.sizes, *function.parameters]


def _encode(size: Size, numbers: dict[Symbol, int]) -> Any:
    """[constant, [coefficient, symbol's number], [coefficient, operator, arguments...], ...]"""
    return [sizes.constant(size)] + [
        [k, numbers[atom]]
        if isinstance(atom, Symbol)
        else [k, atom.operator, *(_encode(part, numbers) for part in atom.arguments)]
        for atom, k in sizes.terms(size)
    ]


def _decode(encoded: Any, known: Sequence[Symbol]) -> Size:
    total: Size = encoded[0]
    for k, head, *arguments in encoded[1:]:
        parts = tuple(_decode(part, known) for part in arguments)
        total += sizes.of_atom(known[head] if isinstance(head, int) else sizes.Compound(head, parts)) * k
    return total
