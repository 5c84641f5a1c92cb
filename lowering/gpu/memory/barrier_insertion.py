"""Barrier insertion: orders conflicting memory accesses by the threads of one role, and adds async-proxy fences."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tkdsl.ir.core import Block, Op, Range, Shared, Value
from tkdsl.ir.ops import OPS, Effect, window_axes, written_memory
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.scheduled import channels_of, layout_of
from tkdsl.ir.sizes import Size, Symbol, constant, divisor, of_atom, symbols, terms
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import is_held


@dataclass(frozen=True)
class _Access:
    memory: Value | None  # an array in global memory, taken as a whole; or None, for a range of shared memory
    start: int
    stop: int
    writes: bool
    kind: Hashable = None  # Atomics of one kind commute, and stores of one kind leave each element to one thread.

    def conflicts(self, other: _Access) -> bool:
        overlap = self.memory is other.memory and self.start < other.stop and other.start < self.stop
        return overlap and (self.writes or other.writes) and not (self.kind and self.kind == other.kind)


def insert_barriers(program: Block, grid: Op) -> None:
    channels = channels_of(grid)
    mmas = (op for op in program.walk() if op.name in ("mma", "tensor_mma"))
    multiplied = {Arranged.of(value).source for op in mmas for value in op.operands}
    copied = {op["channel"] for value in multiplied if (op := value.made_by("receive", "recall"))}
    for op in (op for op in program.walk() if op.name == "receive"):
        if op["channel"] in copied and op["part"] in channels[op["channel"]].gathered:
            multiplied.add(op.result)
        else:
            multiplied.discard(op.result)
    for block in program.blocks():
        _insert_fences(block, multiplied)
    hazards = _Hazards(written_memory(program), _Ownership(program))
    left = hazards.order(program, frozenset())
    if grid["rasterization"].blocks:  # A persistent block's next tile has other elements, but the same shared memory.
        hazards.order(program, _on_chip(left))


def _on_chip(accesses: frozenset[_Access]) -> frozenset[_Access]:
    return frozenset(access for access in accesses if access.memory is None or is_held(access.memory))


def _insert_fences(block: Block, multiplied: set[Value]) -> None:
    """These MMAs read through the async proxy, which sees ordinary writes to shared memory only after a fence."""
    ops, block.ops = block.ops, []
    for op in ops:
        block.ops.append(op)
        if op.name in ("store_shared", "receive") and op.result in multiplied:
            block.ops.append(Op("fence", [], {}, [], location=op.location))


class _Ownership:
    """Finds the stores whose windows, in whatever iteration, give the same thread to the same element."""

    def __init__(self, program: Block) -> None:
        loops = [op for op in program.walk() if op.name == "for"]
        self.ranges: dict[Symbol, Range] = {op.axes[0].position: op.axes[0].range for op in loops}
        self.varying = {value for op in loops for block in op.body.blocks() for value in block.defined()}

    def of(self, op: Op) -> Hashable:
        if op.name != "store" or is_held(op.operands[0]):
            return None
        tile, axes = op.operands[1], window_axes(op)
        phases = [self._phase(op["origin"][axis], size) for axis, size in zip(axes, tile.type.static_shape)]
        return None if None in phases else (layout_of(tile), *axes, *phases)

    def _phase(self, origin: Size, period: int) -> Size | None:
        """A size that no loop changes, and that equals `origin` modulo `period`."""
        phase: Size = constant(origin) % period
        for atom, k in terms(origin):
            term, span = of_atom(atom) * k, self.ranges.get(atom) if isinstance(atom, Symbol) else None
            if divisor(term) % period == 0:
                continue
            if span and span.step and k * span.step % period == 0:
                part = self._phase(span.start * k, period)
            else:
                part = term if self.varying.isdisjoint(symbols(term)) else None
            if part is None:
                return None
            phase += part
        return phase


@dataclass
class _Hazards:
    written: set[Value]
    ownership: _Ownership

    def accesses(self, op: Op) -> Iterator[_Access]:
        effect = OPS[op.name].effect
        if effect in (Effect.READ, Effect.WRITE) and op.operands[0] in self.written and not is_flagged(op):
            kind = None if op.results else op.attributes.get("combine") or self.ownership.of(op)
            yield _Access(op.operands[0], 0, 1, effect is Effect.WRITE, kind)
        for value in () if op.name == "arrange" else (*op.operands, *op.results):
            store = Arranged.of(value).source.made_by("store_shared") if isinstance(value.type, Shared) else None
            if store:
                yield _Access(None, store["offset"], store["offset"] + store.result.type.nbytes, store is op)

    def order(self, block: Block, pending: frozenset[_Access]) -> frozenset[_Access]:
        """`pending` holds the accesses since the last barrier, on any path. Returns those at the block's end."""
        ops, block.ops = block.ops, []
        for op in ops:
            own = frozenset(self.accesses(op))
            if any(access.conflicts(earlier) for access in own for earlier in pending):
                block.ops.append(Op("barrier", [], {}, [], location=op.location))
                pending = frozenset()
            pending = frozenset() if op.name in ("barrier", "fetch_add") else pending | own
            if op.name == "for":
                is_sliced = "slices" in op.attributes  # Each slice has its own elements, but the same shared memory.
                carried = _on_chip if is_sliced else frozenset
                while not carried(at_end := self.order(op.body, pending)) <= pending:
                    pending |= carried(at_end)
                pending |= at_end
            elif op.regions:
                pending = frozenset().union(*(self.order(region, pending) for region in op.regions))
            block.ops.append(op)
        return pending
