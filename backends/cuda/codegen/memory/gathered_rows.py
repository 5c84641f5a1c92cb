"""Prints the `cp.async` gather of a tile's rows, with their addresses and bounds tests hoisted out of loops.

The C compiler would sink that arithmetic back into the innermost loop, so what is hoisted is hidden from it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import Number, total
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.codegen.memory.gather_scatter import rooms
from tkdsl.backends.cuda.codegen.memory.loads_stores import held_coordinates, shared_place
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, grouped, least
from tkdsl.ir.core import Memory, Op, Shared, Value
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.sizes import Size, at_most, bounds, divisor, symbols

MASK_BITS = 32
LONGEST_AXIS = 1 << 30  # that 32-bit tests can serve


class _Rows:
    """The C for each vector that a thread copies, by the number of its first register."""

    def __init__(self, out: Emitter, op: Op) -> None:
        self.out, self.op, self.memory, self.indices = out, op, op.operands[0], indices_of(op)
        assert isinstance(self.memory.type, Memory) and self.memory.type.contiguous is not None
        self.inner, self.vector = self.memory.type.contiguous, op["vector"]
        self.shifts: Sequence[Size] = op.attributes.get("shifts") or [0] * self.memory.rank
        self.outer = [axis for axis in range(self.memory.rank) if axis != self.inner]
        self.widest = max(self.indices, key=lambda index: index.rank)
        self.layout = layout_of(self.widest)
        self.count = self.layout.register_count

    def number(self, i: Number) -> Number:
        return i.digit(self.vector, self.count)

    def _index(self, axis: int, i: Number) -> str:
        return f"int64({self.out.element(self.indices[axis], i)})"

    def _distance(self, offsets: Sequence[str]) -> str:
        moved = ((axis, grouped(code)) for axis, code in enumerate(offsets) if code != "0")
        steps = (x if axis == self.inner else f"{x} * {self.out.stride(self.memory, axis)}" for axis, x in moved)
        return grouped(total(steps))

    def _rooms(self, i: Number, along: bool) -> list[str]:
        """How far the padding lies beyond register `i`, either along the rows or on the other axes."""
        axes = enumerate(zip(self.op["lengths"], self.widest.shape))
        lengths = [length if (axis == self.op["along"]) == along else whole for axis, (length, whole) in axes]
        return [room for _, room in rooms(self.out, self.widest, lengths, i)]

    def unshifted(self, i: Number) -> str:
        indices = [self._index(axis, i) for axis in range(self.memory.rank)]
        return total([self.out.pointer(self.memory), self._distance(indices)])

    def address(self, i: Number) -> str:
        hoisted = self.out.row_pointers.get(self.op)
        start = f"{hoisted}[{self.number(i)}]" if hoisted else self.unshifted(i)
        return total([start, self._distance(list(map(self.out.size, self.shifts)))])

    def _within(self, axis: int, i: Number) -> str:
        """In 32 bits, if the shift is too small to bring a clamped index back inside."""
        index, shift, size = self._index(axis, i), self.shifts[axis], self.memory.shape[axis]
        if shift != 0 and at_most(size, LONGEST_AXIS) and max(map(abs, bounds(shift))) < LONGEST_AXIS // 2:
            return f"(unsigned(clamp({index})) + unsigned({self.out.size(shift)}) < unsigned({self.out.size(size)}))"
        return f"within({total([index, grouped(self.out.size(shift))])}, {self.out.size(size)})"

    def row_exists(self, i: Number) -> str:
        tests = [self._within(axis, i) for axis in self.outer]
        return " & ".join([*tests, *(f"({room} > 0)" for room in self._rooms(i, along=False))]) or "true"

    def row_test_inputs(self) -> set[object]:
        lengths = [n for axis, n in enumerate(self.op["lengths"]) if axis != self.op["along"]]
        sizes = [*lengths, *(self.shifts[axis] for axis in self.outer)]
        return {*(self.indices[axis] for axis in self.outer), *(x for size in sizes for x in symbols(size))}

    def inside(self, i: Number) -> str:
        """How many elements there are from the vector's first on, if that one exists."""
        size, index = self.memory.shape[self.inner], self._index(self.inner, i)
        narrowed = "int" if at_most(size, LONGEST_AXIS) else "clamp"
        limits = self._rooms(i, along=True)
        if divisor(size) % self.vector:
            limits.append(f"{narrowed}({self.out.size(size - self.shifts[self.inner])} - {index})")
        return least(limits or [str(self.vector)])

    def exists(self, i: Number) -> str:
        column = f"{self._within(self.inner, i)} & ({self.inside(i)} > 0)"
        if mask := self.out.row_masks.get(self.op):
            return f"({column} ? {mask} : 0) >> {grouped(str(self.number(i)))} & 1"
        return f"{column} & {self.row_exists(i)}"


def hoist_before(out: Emitter, loop: Op) -> None:
    """Declares a pointer to each row that the loop gathers, and a mask of those that exist, if it changes neither."""
    sends = [op for op in loop.body.walk() if op.name == "send" and op.operands[1:]]
    varying: set[Value] = {x for block in loop.body.blocks() for x in block.defined()} if sends else set()
    for op in sends:
        rows = _Rows(out, op)
        vectors = rows.count // rows.vector
        if op not in out.row_pointers and varying.isdisjoint(rows.indices):
            name = out.row_pointers[op] = out.names.fresh(f"{rows.memory.name or 'source'}_rows")
            out.line(f"const {C_TYPES[rows.memory.dtype]}* {name}[{vectors}];")
            with out.repeated(rows.count, rows.vector) as i:
                out.call(f"{name}[{rows.number(i)}] = opaque", [rows.unshifted(i)])
        if op not in out.row_masks and vectors <= MASK_BITS and varying.isdisjoint(rows.row_test_inputs()):
            name = out.row_masks[op] = out.names.fresh("rows_inside")
            out.line(f"unsigned {name} = 0;")
            with out.repeated(rows.count, rows.vector) as i:
                out.line(f"{name} |= unsigned({rows.row_exists(i)}) << {grouped(str(rows.number(i)))};")
            out.line(f"{name} = opaque({name});")


def gather_rows(out: Emitter, op: Op, tile: Shared) -> None:
    """Starts a `cp.async` gather into the slot whose offset is in the variable `tile`.

    A copy of a variable number of bytes takes several more instructions, so only a warp that needs one runs those.
    """
    rows = _Rows(out, op)
    guards, vector = out.first_replica(rows.layout), rows.vector

    def copy(is_cut: bool) -> None:
        with out.repeated(rows.count, vector) as i:
            place = f"tile + {shared_place(tile, *held_coordinates(out, tile, rows.layout, i))}"
            amount = f"({rows.exists(i)}) ? {rows.inside(i)} : 0" if is_cut else rows.exists(i)
            out.call(guarded(guards, "cp_async" if is_cut else "cp_async_whole"), [place, rows.address(i), amount])

    if divisor(rows.memory.shape[rows.inner]) % vector == 0 == divisor(op["lengths"][op["along"]]) % vector:
        copy(is_cut=False)
        return
    is_cut = out.names.fresh("is_cut")
    out.line(f"bool {is_cut} = false;")
    out.each(rows.count, lambda i: f"{is_cut} |= unsigned({rows.inside(i)}) - 1u < {vector - 1}u;", vector)
    with out.braces(f"if (__any_sync(~0u, {is_cut}))"):
        copy(is_cut=True)
    with out.braces("else"):
        copy(is_cut=False)
