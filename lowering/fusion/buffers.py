"""Windows (rectangular slices) of memory, and scratch buffers for the intermediates that are materialized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tkdsl.errors import CompileError, Location
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Shape, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import OPS, Effect, window_axes
from tkdsl.ir.sizes import Size, ceil_divide, maximum, symbols
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole


@dataclass(frozen=True)
class Window:
    """An array's place in memory. Its axis `i` runs along memory axis `along[i]`, or is not stored if that is None."""

    memory: Value
    origin: tuple[Size, ...]
    along: tuple[int | None, ...]

    @staticmethod
    def of(op: Op) -> Window:
        """Returns the window that a load, store or slice addresses."""
        return Window(op.operands[0], op["origin"], tuple(window_axes(op)))

    @staticmethod
    def whole(memory: Value) -> Window:
        return Window(memory, (0,) * memory.rank, tuple(range(memory.rank)))

    def locate(self, indices: Sequence[Size]) -> tuple[Size, ...]:
        located = list(self.origin)
        for axis, index in zip(self.along, indices):
            if axis is not None:
                located[axis] = index if located[axis] == 0 else located[axis] + index
        return tuple(located)

    def _address(self, value: Value) -> dict[str, tuple[Size | None, ...]]:
        lengths = dict(zip(self.along, value.shape))
        return {"origin": self.origin, "extent": tuple(lengths.get(axis) for axis in range(len(self.origin)))}

    def load(self, value: Value, location: Location | None) -> Op:
        """Returns an op that loads the window into `value`."""
        return Op("load", [self.memory], {**self._address(value), "zeroed": ()}, [value], location=location)

    def store(self, value: Value, location: Location | None) -> Op:
        return Op("store", [self.memory, value], self._address(value), [], location=location)


def write_counts(block: Block) -> Counter[Value]:
    """Counts the ops that write to each memory."""
    return Counter(op.operands[0] for op in block.walk() if OPS[op.name].effect is Effect.WRITE)


class Scratch:
    """Allocates scratch buffers. Their `alloc` ops are inserted into the function only at the end, by `declare`."""

    def __init__(self, function: Function) -> None:
        self._known = {*function.sizes, *function.parameters}
        self.allocations: dict[Value, Op] = {}

    def knows(self, *sizes: Size) -> bool:
        """Whether the host can evaluate these sizes before any launch."""
        return all(self._known.issuperset(symbols(size)) for size in sizes)

    def allocate(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[Size | None],
        location: Location | None,
        grid: Sequence[LoopAxis] = (),
    ) -> Window:
        """Allocates an array without its axes of size None. Each iteration of `grid` gets a private part."""
        tiled = {axis.tile_size.size: axis for axis in grid if axis.tile_size and axis.tile_size.size in shape}
        lengths: list[Size] = []
        origin: list[Size] = []
        for axis in (axis for axis in grid if axis not in tiled.values()):
            span, step = axis.range, axis.range.step or 1
            lengths.append(ceil_divide(span.stop - span.start, step))
            origin.append((axis.position.size - span.start) // step)
        along: list[int | None] = []
        for size in shape:
            along.append(None if size is None else len(lengths))
            if size is not None:
                own = tiled.pop(size, None)  # type: ignore[arg-type]
                lengths.append(own.range.stop - own.range.start if own else size)
                origin.append(own.position.size - own.range.start if own else 0)
        memory = Value(Memory(dtype, self._room(lengths, location)), name)
        self.allocations[memory] = Op("alloc", [], {"fill": None}, [memory], location=location)
        return Window(memory, tuple(origin), tuple(along))

    def _room(self, lengths: Sequence[Size], location: Location | None) -> Shape:
        room = [known_bound(length, True, self._known.__contains__) for length in lengths]
        if None in room:
            raise CompileError(
                "this array has to be kept in memory, but nothing known at the launch bounds its size",
                location,
                "write `min(n, most)`, where `most` is a constant or an argument's size that `n` never exceeds",
            )
        return tuple(maximum(length, 0) for length in room if length is not None)

    def become_results(self, body: Block) -> None:
        """Copy elision: a buffer that would only be copied into a newly allocated array is replaced by that array."""
        writes = write_counts(body)
        for store in [op for op in body.ops if op.name == "store" and writes[op.operands[0]] == 1]:
            memory, value = store.operands
            load, alloc = value.made_by("load"), memory.made_by("alloc")
            if not (load and alloc and alloc in body.ops and load in body.ops and load.operands[0] in self.allocations):
                continue
            buffer = load.operands[0]
            if buffer.shape == memory.shape and is_whole(load) and is_whole(store):
                del self.allocations[buffer]
                self.allocations[memory] = alloc
                body.ops = [op for op in body.ops if op not in (store, alloc)]
                for op in body.walk():
                    op.operands = [memory if operand is buffer else operand for operand in op.operands]

    def declare(self, body: Block) -> None:
        """Inserts each buffer's `alloc` just before the first statement that uses the buffer."""
        ops: list[Op] = []
        for op in body.ops:
            touched = (value for inner in op.walk() for value in inner.operands)
            ops += [self.allocations.pop(value) for value in touched if value in self.allocations]
            ops.append(op)
        body.ops = ops
