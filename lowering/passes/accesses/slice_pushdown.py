"""Slice pushdown: moves a slice of a computed array up to its loads, so `x[h][m]` loads only what it needs."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Function, Op, Tensor, Value
from tkdsl.ir.ops import OPS, reads_memory, window_axes, written_memory
from tkdsl.ir.sizes import Size
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.passes.simplify import Simplifier

Origin = tuple[Size, ...]
Extent = tuple[Size | None, ...]


def push_slices(function: Function) -> Function:
    """Pushes down the slices inside grids. It also simplifies, and turns a filled `alloc` into a store or constants."""
    return rewrite_function(function, SlicePusher(function))


def is_whole(op: Op) -> bool:
    """Whether a load, store or slice addresses all of its array."""
    return op["extent"] == op.operands[0].shape and not any(op["origin"])


def _is_plain_load(op: Op) -> bool:
    return op.name == "load" and not (op.attributes.get("padded") or op.attributes.get("bits"))


class SlicePusher(Simplifier):
    def __init__(self, function: Function) -> None:
        super().__init__(written_memory(function.body))
        self.needed = {op.operands[0] for op in function.body.walk() if reads_memory(op) and not _is_plain_load(op)}
        self.needed |= {*self.written, *function.body.yielded}  # memory whose fill cannot become constants
        self.in_grid = False

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "grid" and not self.in_grid:
            self.in_grid = True
            self.copy(op)
            self.in_grid = False
            return []
        if op.name == "alloc" and op["fill"] is not None and op.result in self.needed:
            (memory,) = self.copy(op, fill=None)
            filled = self.full(memory.shape, self.const(op["fill"], memory.dtype))
            self.store(memory, filled, [0] * memory.rank, memory.shape)
            return [memory]
        if op.name == "slice" and self.in_grid:
            return [self.window(self[op.operands[0]], self.mapped(op["origin"]), self.mapped(op["extent"]))]
        alloc = op.operands[0].made_by("alloc") if op.name == "load" else None
        if alloc and alloc.result not in self.needed and alloc["fill"] is not None:
            return [self.full(self.type_of(op.result).shape, self.const(alloc["fill"], op.result.dtype))]
        return super().rewrite(op)

    def window(self, value: Value, origin: Origin, extent: Extent) -> Value:
        if extent == value.shape and not any(origin):
            return value
        key = "window", value, origin, extent
        if key not in self.seen:
            outer, self.location = self.location, value.producer.location if value.producer else self.location
            part = self.seen[key] = self.pushed(value, origin, extent) or self.load(value, origin, extent)
            part.name, self.location = part.name or value.name, outer
        return self.seen[key]

    def pushed(self, value: Value, origin: Origin, extent: Extent) -> Value | None:
        op = value.producer
        if op is None:
            return None
        if op.name == "iota":
            start, length = op["start"] + origin[0], extent[0]
            return self.index(start) if length is None else self.iota(start, length)
        if OPS[op.name].elementwise:
            operands = [self.window(x, origin, extent) if x.rank else x for x in op.operands]
            return self.elementwise(op.name, *operands, dtype=value.dtype, **op.attributes)
        if op.name == "arrange":
            return self._through_arrange(op, origin, extent)
        if op.name == "slice" or (op.name == "load" and self._still_holds(op)):
            starts, lengths = list(op["origin"]), list(op["extent"])
            for axis, start, length in zip(window_axes(op), origin, extent):
                starts[axis], lengths[axis] = starts[axis] + start, length
            type = Tensor(value.dtype, tuple(length for length in extent if length is not None))
            window = {"origin": tuple(starts), "extent": tuple(lengths)}
            return self.value(op.name, op.operands, type, **op.attributes | window)
        return None

    def _still_holds(self, load: Op) -> bool:
        """Whether loading here reads what `load` read."""
        memory, ops = load.operands[0], self.block.ops
        if memory not in self.written:
            return True
        return load in ops and not any(memory in written_memory(op) for op in ops[ops.index(load) :])

    def _through_arrange(self, op: Op, origin: Origin, extent: Extent) -> Value:
        source = op.operands[0]
        starts: list[Size] = [0] * source.rank
        lengths: list[Size | None] = [None] * source.rank
        for axis, start, length in zip(op["axes"], origin, extent):
            if axis is not None:
                starts[axis], lengths[axis] = start, length
        kept = [axis for axis, length in enumerate(lengths) if length is not None]
        axes = [None if axis is None else kept.index(axis) for axis, n in zip(op["axes"], extent) if n is not None]
        shape = tuple(length for length in extent if length is not None)
        return self.arrange(self.window(source, tuple(starts), tuple(lengths)), axes, shape)
