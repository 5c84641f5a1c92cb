"""Loop fusion: groups ops over the same iteration space into one loop nest."""

from __future__ import annotations

from dataclasses import dataclass, field

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Op, Shape, Value
from tkdsl.ir.ops import INDEXED, written_memory
from tkdsl.ir.sizes import symbols
from tkdsl.lowering.cpu.memory.bufferization import Storage
from tkdsl.lowering.cpu.queries import WRITES, is_tile, stored_extents
from tkdsl.lowering.cpu.vectorize.padding_elimination import Extents

Reads = dict[Value, bool]  # each value read, and whether it is read only at the position being computed
FURTHEST_FUSION = 24  # steps to look back, which keeps planning linear
_ROUTINES = ("dot", "sort", "outer_gather")  # which have loops of their own
_MOVES = ("arrange", "group", "unpack", *_ROUTINES, *INDEXED)


@dataclass(eq=False)
class Nest:
    """A loop nest over `extents`, vectorized along `axis`. Each op is a buffered value, reduction, scan or write.

    A scan's axis counts as `reduced`, because it too carries a dependence from one iteration to the next.
    """

    capacity: Shape
    extents: Shape
    axis: int
    reduced: tuple[int, ...] = ()
    ops: list[Op] = field(default_factory=list)
    reads: Reads = field(default_factory=dict)
    instructions: int = 0  # of arithmetic, for each vector
    unroll: int = 1  # vectors at a time
    may_overrun: bool = False  # into a row's padding, which saves the remainder loop
    interleaved: int | None = None  # the axis to unroll and jam
    adjacent_rows: bool = False  # whether the jammed rows are adjacent, or come from `STREAMS` distant chunks
    prefetches: dict[Value, int] = field(default_factory=dict)  # the prefetch distance of each load, in bytes

    @property
    def results(self) -> list[Value]:
        return [result for op in self.ops for result in op.results]

    @property
    def is_exchange(self) -> bool:
        """Whether it reads a computed tile of its own shape at other positions, as a stage of butterflies does."""
        moved = (value for value, aligned in self.reads.items() if not aligned and is_tile(value))
        return any(value.shape == self.capacity and not value.made_by("load") for value in moved)


Step = Nest | Op  # an op is scalar, or is a load, transpose, matmul, sort, loop or branch


def is_inlined(value: Value, storage: Storage) -> bool:
    """Whether the loops that read `value` compute it themselves."""
    op = value.producer
    if op is None or value in storage.buffered:
        return False
    return op.name in ("const", "index") or (is_tile(value) and op.name != "load")


class Fuser:
    def __init__(self, grid: Op, storage: Storage, extents: Extents) -> None:
        self.storage = storage
        self.extents = extents
        self.written = written_memory(grid)
        self.inlined_reads: dict[Value, Reads] = {}
        self.steps = {block: self._steps_of(block) for block in grid.body.blocks()}

    def computed(self, nest: Nest) -> set[Op]:
        """The nest's own ops, and those that it inlines."""
        return reachable(nest.ops, self._inlined_into)

    def _inlined_into(self, op: Op) -> list[Op]:
        return [x.producer for x in op.operands if x.producer and is_inlined(x, self.storage)]

    def reads(self, step: Step) -> Reads:
        return step.reads if isinstance(step, Nest) else self._reads_of(step)

    def _reads_of(self, op: Op) -> Reads:
        found: Reads = dict.fromkeys(op.symbols(), False)
        for position, operand in enumerate(op.operands):
            if is_inlined(operand, self.storage) and operand not in self.inlined_reads:
                self.inlined_reads[operand] = self._reads_of(operand.producer)  # type: ignore[arg-type]
            for value, aligned in self.inlined_reads.get(operand, {operand: True}).items():
                found[value] = found.get(value, True) and aligned and self._reads_in_place(op, position)
        return found

    def _reads_in_place(self, op: Op, position: int) -> bool:
        if op.name in ("dot", "scatter"):
            return position == (2 if op.name == "dot" else 1)
        return op.name not in _MOVES and op not in self.storage.transposes

    def _steps_of(self, block: Block) -> list[Step]:
        steps: list[Step] = []
        for op in block.ops:
            if len(op.results) == 1 and not op.regions and is_inlined(op.result, self.storage):
                continue
            if (nest := self._nest_of(op)) is None:
                steps.insert(self._place_of(op, steps), op)
            elif host := self._fusion_target(nest, steps):
                host.ops += nest.ops
                host.reduced = host.reduced or nest.reduced
                host.reads |= {value: aligned and host.reads.get(value, True) for value, aligned in nest.reads.items()}
            else:
                steps.append(nest)
        return steps

    def _copies_old_values(self, step: Step) -> bool:
        """Whether it reads an array that the grid writes. An update in place is quickest as one loop over them all."""
        if not isinstance(step, Nest) or step.reduced:
            return False
        return any(
            (load := value.made_by("load")) and load.operands[0] in self.written
            for value in step.reads
            if is_tile(value)
        )

    def _place_of(self, op: Op, steps: list[Step]) -> int:
        """A load goes before a nest that its readers might then join: an update in place, or a like reduction."""
        for position in reversed(range(len(steps))[-FURTHEST_FUSION:]) if op.name == "load" else ():
            step = steps[position]
            if not isinstance(step, Nest) or any(x.name in WRITES for x in step.ops):
                break
            if not set(step.results).isdisjoint(op.inputs()):
                break
            is_update = step is steps[-1] and self._copies_old_values(step)
            is_alike = step.capacity == op.result.shape and op.result not in self.storage.buffered
            if is_update or (is_alike and any(x.name == "reduce" for x in step.ops)):
                return position
        return len(steps)

    def _nest_of(self, op: Op) -> Nest | None:
        layouts, is_buffered = self.storage.layouts, not self.storage.buffered.isdisjoint(op.results)
        if op.name in WRITES and is_tile(value := op.operands[1]):
            nest = Nest(value.shape, stored_extents(op), layouts.store_axis(op, value))
        elif op.name == "scan":
            value = op.results[0]
            nest = Nest(value.shape, self.extents[value], layouts[value], (op["axis"],))
        elif op.name == "reduce":
            value = op.operands[0]
            kept, depths = iter(self.extents.get(op.result, ())), iter(op["depth"])
            extents = tuple(next(depths if axis in op["axes"] else kept) for axis in range(value.rank))
            nest = Nest(value.shape, extents, layouts[value], op["axes"])
        elif op.regions or op.name in _ROUTINES or op in self.storage.transposes or not is_buffered:
            return None
        else:
            nest = Nest(op.result.shape, self.extents[op.result], layouts[op.result])
        nest.ops, nest.reads = [op], self._reads_of(op)
        nest.reads |= {symbol: False for size in nest.extents for symbol in symbols(size)}  # type: ignore[misc]
        return nest

    def _fusion_target(self, nest: Nest, steps: list[Step]) -> Nest | None:
        """An earlier nest that shares a tile with `nest`, and that `nest` can legally be fused into."""
        (op,) = nest.ops
        if op.name == "gather" and op.operands[0] in self.written:
            return None
        tiles = {value for value, aligned in nest.reads.items() if aligned and is_tile(value)}
        for step in reversed(steps[-1 if op.name in WRITES else -FURTHEST_FUSION :]):
            needed = [value for value in step.results if value in nest.reads]
            if isinstance(step, Nest):
                are_one_stage = nest.is_exchange and step.is_exchange  # as a real and an imaginary part are
                is_one_update = step is steps[-1] and self._copies_old_values(step) and self._copies_old_values(nest)
                are_related = needed or tiles & step.reads.keys() or are_one_stage or is_one_update
                if are_related and self._can_fuse(step, nest, needed):
                    return step
            if needed:
                break
        return None

    def _can_fuse(self, host: Nest, nest: Nest, needed: list[Value]) -> bool:
        (op,) = nest.ops
        loads = [load for value in host.reads if (load := value.made_by("load"))]
        if op.name in WRITES:
            others = (x for x in loads if host.reduced or not (host.reads[x.result] and _overwrites(op, x)))
            if any(load.operands[0] is op.operands[0] for load in others) or op.operands[0] in host.reads:
                return False
        if nest.reduced and any(_overwrites(store, load) for store in host.ops for load in loads):
            return False  # A reduction's loops may visit a row twice.
        return (
            (host.extents, host.axis) == (nest.extents, nest.axis)
            and (host.reduced == nest.reduced or not (host.reduced and nest.reduced))
            and all(nest.reads[value] and not value.made_by("reduce") for value in needed)
        )


def _overwrites(store: Op, load: Op) -> bool:
    """Whether each element is stored just where it was loaded from."""
    if store.name != "store" or "combine" in store.attributes or store.operands[0] is not load.operands[0]:
        return False
    return is_tile(load.result) and (store["origin"], store["extent"]) == (load["origin"], load["extent"])
