"""Chooses each loop nest's unroll factor, its unroll-and-jam axis and its software prefetches."""

from __future__ import annotations

from collections import defaultdict

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Memory, Op, Value
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.cpu.memory.bufferization import Storage
from tkdsl.lowering.cpu.queries import instructions, is_pointwise, is_tile
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.loop_fusion import Fuser, Nest

LONGEST_UNROLLED = 64  # instructions
BYTES_AHEAD = 4096
STREAMS = 4
ADJACENT_ROWS = 8  # rows, each of which needs a register for its address
SHORT_ROW = 256  # elements; in shorter rows, the horizontal reduction is much of the work
LONG_ROW_BYTES = 1024  # the hardware prefetches such a stream better than we do
CHAINS = 4  # independent accumulators, enough to hide the latency of an addition
LONG_CHAINS = ("tanh", "erf", "expm1", "log", "log2", "log10", "log1p", "sin", "cos")


def unroll_nests(fuser: Fuser, machine: Machine) -> None:
    readers: dict[Value, list[tuple[int, Nest]]] = defaultdict(list)
    for nest in (step for steps in fuser.steps.values() for step in steps if isinstance(step, Nest)):
        ops = [op for op in fuser.computed(nest) if is_pointwise(op) and op.result.rank]
        nest.instructions = sum(map(instructions, ops))
        nest.unroll = _unroll(nest, ops, _most_vectors(nest, machine))
        nest.may_overrun = _may_overrun(nest, nest.unroll * machine.lanes)
        _interleave_rows(nest, ops, machine)
        if not fuser.storage.panelled.isdisjoint((*nest.reads, *nest.results)):
            nest.unroll = min(nest.unroll, machine.unroll)  # A vector must not cross from one panel to the next.
        for value in (value for value in nest.reads if is_tile(value) and value.made_by("load")):
            readers[value].append((nest.instructions, nest))
    for value, nests in readers.items():  # The reader with the most time for each stream hides the prefetch best.
        busiest = max(nests, key=lambda pair: pair[0] / (1 + len(pair[1].prefetches)))[1]
        if len(nests) > 1:
            busiest.prefetches[value] = max(value.type.nbytes, BYTES_AHEAD)
        elif busiest.interleaved is None or _row_bytes(value, fuser.storage) < LONG_ROW_BYTES:
            streams = STREAMS if busiest.interleaved is not None and not busiest.adjacent_rows else 1
            busiest.prefetches[value] = BYTES_AHEAD // streams


def _most_vectors(nest: Nest, machine: Machine) -> int:
    """The largest unroll factor. Unrolling lengthens a scan, but gives a reduction independent accumulators."""
    along = [op.name for op in nest.ops if op.name in ("scan", "reduce") and nest.axis in nest.reduced]
    if "scan" in along:
        return 1
    has_registers = 0 < len(along) * CHAINS <= machine.registers // 2
    return CHAINS if has_registers else machine.unroll


def _row_bytes(value: Value, storage: Storage) -> int:
    return value.type.static_shape[storage.layouts[value]] * value.dtype.itemsize


def _interleave_rows(nest: Nest, ops: list[Op], machine: Machine) -> None:
    """Unroll-and-jam for a nest that only reduces an array: memory serves a few streams faster than one or many."""
    tiles = [*nest.reads, *(op.result for op in ops)]
    reads_rows = any(value.made_by("load", "gather") and sum(n != 1 for n in value.shape) > 1 for value in tiles)
    length = nest.instructions
    rows = [axis for axis, size in enumerate(nest.capacity) if axis != nest.axis and at_most(STREAMS, size)]
    if len(nest.ops) > 1 or nest.ops[0].name != "reduce" or not (reads_rows and rows) or length > LONGEST_UNROLLED // 2:
        return
    if nest.reduced == (nest.axis,):
        nest.interleaved = rows[-1]
        has_short_rows = at_most(nest.capacity[nest.axis], SHORT_ROW)
        nest.adjacent_rows = has_short_rows and at_most(2 * ADJACENT_ROWS, nest.capacity[rows[-1]])
        nest.unroll = 1 if nest.adjacent_rows else machine.unroll // 2
    elif nest.reduced == (rows[-1],):
        nest.interleaved, nest.unroll, nest.may_overrun = rows[-1], CHAINS, False


def _may_overrun(nest: Nest, width: int) -> bool:
    touches_arrays = any(isinstance(x.type, Memory) or (x.rank and x.made_by("load")) for x in nest.reads)
    return not touches_arrays and nest.axis not in nest.reduced and nest.capacity[nest.axis] % width == 0


def _unroll(nest: Nest, ops: list[Op], most: int) -> int:
    """Unrolling hides latency and loop overhead, but a long body would spill registers.

    An elementary function is one long chain of dependent instructions, so it gains even then.
    """
    length = nest.instructions
    divides = any(op.name in ("floordiv", "mod") and constant_of(op.operands[1]) is None for op in ops)
    has_chains = most > 1 and any(op.name in LONG_CHAINS for op in ops)
    if length > LONGEST_UNROLLED * (2 if has_chains else 1) or divides:
        return 1
    if length > LONGEST_UNROLLED // 2:
        return max(most // 2, 2 if has_chains else 1)
    return CHAINS if has_chains and not at_most(nest.capacity[nest.axis], SHORT_ROW) else most
