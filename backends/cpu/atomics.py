"""Atomic updates, and the private totals that spare a thread most of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tkdsl.backends.cpu.arithmetic import apply
from tkdsl.backends.cpu.conversions import constant
from tkdsl.backends.cpu.llvm_ir import Index, Register, Variable
from tkdsl.backends.cpu.windows import Window, dense_strides
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import DType
from tkdsl.lowering.cpu.graph import ACCESSES, contiguous_axis

TALLY_BYTES = 1 << 20
TRIPS_PRESUMED = 16  # of a loop round an update


def combine_atomically(combine: str, dtype: DType, address: Register, value: Register) -> None:
    code, size = address.code, dtype.itemsize
    if combine == "add" and not dtype.is_float:
        code.value(value.element, 0, f"atomicrmw add {address}, {value} monotonic, align {size}")
        return
    word = f"i{8 * size}"
    seen = Variable(code.value(word, 0, f"load atomic {word}, {address} monotonic, align {size}"))
    is_pending = Variable(code.constant("i1", 1))
    with code.repeat_while(is_pending.get):
        old = seen.get()
        new = apply(combine, dtype, old.bitcast(value.element), value).bitcast(word)
        is_pending.set(new.compare("ne", old))
        with code.when(is_pending.get()):
            outcome = code.value(f"{{{word}, i1}}", 0, f"cmpxchg {address}, {old}, {new} monotonic monotonic")
            seen.set(code.value(word, 0, f"extractvalue {outcome}, 0"))
            is_pending.set(seen.get().compare("ne", old))


def accumulated_arrays(grid: Op) -> dict[Value, tuple[str, int]]:
    """Those that a grid only updates, all in one way: that way, and about how many updates one iteration makes."""
    accesses = defaultdict(list)
    for op in (op for op in grid.walk() if op.name in ACCESSES):
        accesses[op.operands[0]].append(op)
    found = {}
    for memory, ops in accesses.items():
        if len(ways := {op.attributes.get("combine") for op in ops}) == 1 and (combine := ways.pop()):
            sizes = {op: math.prod(op.operands[1].type.static_shape) for op in ops}
            found[memory] = combine, sum(n * (1 if op in grid.body.ops else TRIPS_PRESUMED) for op, n in sizes.items())
    return found


@contextmanager
def tally(
    memory: Value, array: Window, shape: Sequence[Index], combine: str, updates: Register, room: Register
) -> Iterator[tuple[Window, Register]]:
    """Where to accumulate, and whether that is shared. A small array gets totals in `room`, merged at the end."""
    code, dtype, element = room.code, array.dtype, array.element
    size = code.index(math.prod(shape))
    is_private = (size <= TALLY_BYTES // dtype.itemsize) & (size <= 2 * updates)
    totals = Window(room, dtype, dense_strides(shape, contiguous_axis(memory)))
    identity = constant(code, {"add": -0.0, "maximum": dtype.limits[0], "minimum": dtype.limits[1]}[combine], dtype)
    lanes = code.machine.lanes
    with code.when(is_private), code.count(0, size, lanes) as at:
        code.store(identity.splat(lanes), room.offset(at, element))
    yield totals.or_else(is_private, array), ~is_private
    with code.when(is_private), ExitStack() as loops:
        position = [loops.enter_context(code.count(0, length)) for length in shape]
        total, word = totals.read(position), f"i{8 * dtype.itemsize}"
        with code.when(total.bitcast(word).compare("ne", identity.bitcast(word))):
            combine_atomically(combine, dtype, array.address(position), total)
