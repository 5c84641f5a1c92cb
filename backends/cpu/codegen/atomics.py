"""Atomic updates, and two ways around them.

A thread accumulates into its own copy of a small array, and merges it once. Of a large one, it may own some rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.arithmetic import apply
from tkdsl.backends.cpu.codegen.conversions import constant
from tkdsl.backends.cpu.codegen.windows import Window, dense_strides
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import DType
from tkdsl.lowering.cpu.memory.ownership import OwnedRows
from tkdsl.lowering.cpu.queries import ACCESSES, contiguous_axis
from tkdsl.lowering.cpu.targets import CACHE_LINE

PRIVATE_BYTES = 1 << 20
PRESUMED_ITERATIONS = 16  # of a loop around an update
GOLDEN_RATIO = 0x9E3779B9  # in 32 bits; its multiples spread evenly, whatever the stride of the rows in use


class Owners(NamedTuple):
    """The rows are hashed to `total` owners. The running thread stands for those from `first` up to `last`."""

    rows: OwnedRows
    first: Register
    last: Register
    total: Register

    def owns(self, row: Register, length: Index) -> Register:
        row = row.code.select(row < 0, row + length, row)
        owner = (row * GOLDEN_RATIO & 0xFFFFFFFF) * self.total >> 32
        return (owner >= self.first) & (owner < self.last)


def count_owners(rows: OwnedRows, shape: Sequence[Index], threads: Register) -> Register:
    """All of the threads, unless the array is small enough to privatize or its rows share cache lines."""
    code, itemsize = threads.code, rows.memory.dtype.itemsize
    is_large = code.index(math.prod(shape)) > PRIVATE_BYTES // itemsize
    return code.select(is_large & (code.index(shape[rows.along]) >= CACHE_LINE // itemsize), threads, 1)


def accumulate(combine: str, dtype: DType, address: Register, value: Register, is_shared: Register) -> None:
    """Updates one element or a contiguous vector. An aligned vector is updated by wide compare-and-swaps."""
    code, lanes = address.code, value.lanes
    with code.when(is_shared) as otherwise:
        if lanes:
            count = min((16 if code.machine.is_arm or code.machine.has("cx16") else 8) // dtype.itemsize, lanes)
            is_aligned = (address.convert("ptrtoint", "i64") & count * dtype.itemsize - 1).compare("eq", 0)
            parts = Variable(value).address
            done = code.select(is_aligned, lanes, 0)
            for start, stop, step in ((0, done, count), (done, lanes, 1)):
                with code.count(start, stop, step) as at:
                    part = code.load(parts.offset(at, value.element), value.element, step)
                    atomically(combine, dtype, address.offset(at, value.element), part)
        else:
            atomically(combine, dtype, address, value)
        otherwise()
        code.store(apply(combine, dtype, code.load(address, value.element, lanes), value), address)


def atomically(combine: str, dtype: DType, address: Register, value: Register, *expected: Register) -> Register:
    """Returns the bits that were there before."""
    code, word = address.code, f"i{8 * dtype.itemsize * (value.lanes or 1)}"
    if expected:
        return _compare_and_swap(address, expected[0].bitcast(word), value.bitcast(word))
    if combine == "exchange" or (combine == "add" and value.type == word and not dtype.is_float):
        name = "add" if combine == "add" else "xchg"
        return code.value(word, 0, f"atomicrmw {name} {address}, {value.bitcast(word)} monotonic")
    seen, is_pending = Variable(code.load(address, word)), Variable(code.constant("i1", 1))
    with code.repeat_while(is_pending.get):
        old = seen.get()
        new = apply(combine, dtype, old.bitcast(value.element, value.lanes), value).bitcast(word, 0)
        is_pending.set(new.compare("ne", old))
        with code.when(is_pending.get()):
            seen.set(_compare_and_swap(address, old, new))
            is_pending.set(seen.get().compare("ne", old))
    return seen.get()


def _compare_and_swap(address: Register, old: Register, new: Register) -> Register:
    outcome = address.code.value(f"{{{old.type}, i1}}", 0, f"cmpxchg {address}, {old}, {new} monotonic monotonic")
    return address.code.value(old.type, 0, f"extractvalue {outcome}, 0")


def accumulated_arrays(grid: Op) -> dict[Value, tuple[str, int]]:
    """The arrays that a grid only updates, with one operator: that operator, and the updates in one iteration."""
    accesses = defaultdict(list)
    for op in (op for op in grid.walk() if op.name in ACCESSES):
        accesses[op.operands[0]].append(op)
    found = {}
    for memory, ops in accesses.items():
        if len(ways := {None if op.results else op.attributes.get("combine") for op in ops}) == 1 and (
            combine := ways.pop()
        ):
            runs = {op: 1 if op in grid.body.ops else PRESUMED_ITERATIONS for op in ops}
            found[memory] = combine, sum(runs[op] * math.prod(op.operands[1].type.static_shape) for op in ops)
    return found


@contextmanager
def privatize(
    memory: Value,
    array: Window,
    shape: Sequence[Index],
    combine: str,
    updates: Register,
    room: Register,
    is_alone: Register,
) -> Iterator[tuple[Window, Register]]:
    """Yields where to accumulate, and whether threads share it. A private copy in `room` is merged at the end."""
    code, dtype, element = room.code, array.dtype, array.element
    size = code.index(math.prod(shape))
    is_private = (size <= PRIVATE_BYTES // dtype.itemsize) & (size <= 2 * updates) & ~is_alone
    totals = Window(room, dtype, dense_strides(shape, contiguous_axis(memory)))
    identity = constant(code, {"add": -0.0, "maximum": dtype.limits[0], "minimum": dtype.limits[1]}[combine], dtype)
    lanes = code.machine.lanes
    with code.when(is_private), code.count(0, size, lanes) as at:
        code.store(identity.splat(lanes), room.offset(at, element))
    yield totals.or_else(is_private, array), ~(is_private | is_alone)
    with code.when(is_private), code.loops(shape) as position:
        total, word = totals.read(position), f"i{8 * dtype.itemsize}"
        with code.when(total.bitcast(word).compare("ne", identity.bitcast(word))):
            atomically(combine, dtype, array.address(position), total)
