"""A compiled kernel as plain data, and the arguments that its entry takes."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tkdsl.ir import sizes
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.core import Function, Memory
from tkdsl.ir.dtypes import DTYPES, DType
from tkdsl.ir.sizes import Size, Symbol

ENTRY = "kernel"


class Slots:
    """The entry's one parameter points to 8-byte slots. It returns whether any launch was worth several threads."""

    SCRATCH, POOL, THREADS = range(3)

    def __init__(self, function: Function, allocations: int) -> None:
        numbers = itertools.count(self.THREADS + 1)
        ranks = sum(parameter.rank for parameter in function.parameters if isinstance(parameter.type, Memory))
        self.parameters, self.allocations, self.sizes, self.strides = (
            list(itertools.islice(numbers, count))
            for count in (len(function.parameters), allocations, len(function.sizes), ranks)
        )


class Allocation(NamedTuple):
    dtype: DType
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Program:
    machine_code: bytes  # an object file
    guards: list[Guard]  # what the lowering assumed
    allocations: list[Allocation]  # which the caller makes
    results: int  # how many of them, from the first, the kernel returns
    scratch_bytes: int  # for each thread

    def to_bytes(self, function: Function) -> bytes:
        numbers: dict[Symbol, int] = {symbol: i for i, symbol in enumerate(_symbols_of(function))}
        guards = [[_encode(left, numbers), relation, _encode(right, numbers)] for left, relation, right in self.guards]
        allocations = [[dtype.name, [_encode(size, numbers) for size in shape]] for dtype, shape in self.allocations]
        return json.dumps([guards, allocations, self.results, self.scratch_bytes]).encode() + b"\n" + self.machine_code

    @staticmethod
    def from_bytes(content: bytes, function: Function) -> Program:
        heading, machine_code = content.split(b"\n", 1)
        guards, allocations, results, scratch_bytes = json.loads(heading)
        known, dtypes = _symbols_of(function), {dtype.name: dtype for dtype in DTYPES}
        return Program(
            machine_code,
            [Guard(_decode(left, known), relation, _decode(right, known)) for left, relation, right in guards],
            [Allocation(dtypes[name], tuple(_decode(size, known) for size in shape)) for name, shape in allocations],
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
        parts = [_decode(part, known) for part in arguments]
        if isinstance(head, int):
            total += known[head].size * k
        else:
            total += (
                math.prod(parts) if head == "mul" else {"min": sizes.minimum, "div": sizes.floor_divide}[head](*parts)
            ) * k  # type: ignore[operator]
    return total
