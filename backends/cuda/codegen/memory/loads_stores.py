"""Prints the ops that move tiles between registers and global or shared memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, minus, shared_offset, total
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, grouped
from tkdsl.ir.core import Memory, Op, Shared, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import VECTOR_BYTES, Layout, XorSharedLayout
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.sizes import Size, at_most, divisor, minimum
from tkdsl.lowering.gpu.layouts.bank_conflicts import vector_of
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, has_vector_atomics, is_held, moved_tile

# From a register's offsets and a vector's length, to the access's predicate and, if the vector may be partial, the
# number of its valid elements.
BoundsCheck = Callable[[Sequence[str], int], tuple[str, str | None]]


class Window:
    """Addresses and bounds checks for one access to global memory, by the axes of the tile."""

    def __init__(self, out: Emitter, op: Op, shape: Sequence[int]) -> None:
        self.out, self.op = out, op
        self.memory = op.operands[0]
        assert isinstance(self.memory.type, Memory)
        self.type, self.axes = self.memory.type, window_axes(op)
        self.inner = contiguous_axis(op)
        self.floors: dict[int, Size] = {}  # Positions below these lie before the array.
        self.limits: dict[int, Size] = {}
        self.guards: list[str] = []
        for axis, (start, extent, size) in enumerate(zip(op["origin"], op["extent"], self.memory.shape)):
            if extent is None:
                if not at_most(0, start):
                    self.guards.append(f"0 <= {out.size(start)}")
                if not at_most(start + 1, size):
                    self.guards.append(f"{out.size(start)} < {out.size(size)}")
                continue
            i = self.axes.index(axis)
            if not at_most(0, start):
                self.floors[i] = -start
            if not at_most(shape[i], limit := minimum(extent, size - start)):
                self.limits[i] = limit

    def vector(self, run: int) -> int:
        """How many of `run` consecutive elements one aligned access can move."""
        if self.inner is None or not self.type.aligned or self.inner in self.floors:
            return 1
        alignment = divisor(self.op["origin"][self.axes[self.inner]])
        return math.gcd(run, VECTOR_BYTES // self.type.dtype.itemsize, alignment)

    def _along(self, axis: int, distance: str) -> str:
        if distance == "0" or axis == self.type.contiguous:
            return distance
        if is_held(self.memory):
            inside = [n for i, n in enumerate(self.type.static_shape) if i > axis or i == self.type.contiguous]
            return f"{grouped(distance)} * {math.prod(inside)}"
        return "0" if self.memory.shape[axis] == 1 else f"{grouped(distance)} * {self.out.stride(self.memory, axis)}"

    def start_at(self, own: Sequence[str]) -> BoundsCheck:
        """Declares `tile_ptr` and the bounds, relative to the thread's offsets in the tile."""
        address = self.out.stepped.get(self.op) or self.address(self.op["origin"], own)
        self.out.line(f"auto* const tile_ptr = {address};")
        return self._bounds(own)

    def address(self, origin: Sequence[Size], offsets: Sequence[str]) -> str:
        moved, starts = dict(zip(self.axes, offsets)), enumerate(map(self.out.size, origin))
        steps = (self._along(axis, total([start, moved.get(axis, "0")])) for axis, start in starts)
        base = self.out.variables[self.memory] if is_held(self.memory) else self.out.pointer(self.memory)
        return total([base, *map(grouped, steps)])

    def distance(self, offsets: Sequence[str]) -> str:
        return total(self._along(axis, offset) for axis, offset in zip(self.axes, offsets))

    def is_whole(self, shape: Sequence[int]) -> str:
        """The condition, if any, under which the tile has no padding."""
        tests = [f"{self.out.small_size(floor)} <= 0" for floor in self.floors.values()]
        tests += [f"{self.out.small_size(limit)} >= {shape[axis]}" for axis, limit in self.limits.items()]
        return " && ".join(self.guards + tests)

    def _bounds(self, own: Sequence[str]) -> BoundsCheck:
        def declare(stem: str, sizes: dict[int, Size]) -> dict[int, str]:
            names = {axis: self.out.names.fresh(f"{stem}{axis}") for axis in sizes}
            for axis, name in names.items():
                self.out.line(f"const int {name} = {minus(self.out.small_size(sizes[axis]), own[axis])};")
            return names

        floors, limits = declare("first", self.floors), declare("remaining", self.limits)

        def check(offsets: Sequence[str], vector: int) -> tuple[str, str | None]:
            cut = self.inner if self.inner in limits and divisor(self.limits[self.inner]) % vector else None
            tests = [f"{offsets[axis]} >= {name}" for axis, name in floors.items()]
            tests += [f"{offsets[axis]} < {name}" for axis, name in limits.items() if axis != cut]
            inside = None if cut is None else minus(limits[cut], offsets[cut])
            return " && ".join(self.guards + tests), inside

        return check


def load_statement(target: str, vector: int, address: str, condition: str, inside: str | None) -> str:
    if not condition and not inside:
        return f"read<{vector}>({target}, {address});"
    count = f"{condition} ? {inside or vector} : 0" if condition else inside
    return f"load<{vector}>({target}, {address}, {count});"


def store_statement(source: str, vector: int, address: str, condition: str, inside: str | None) -> str:
    move = f"store<{vector}>({address}, {source}, {inside});" if inside else f"write<{vector}>({address}, {source});"
    return guarded([condition], move)


def add_statement(
    out: Emitter, dtype: DType, source: str, vector: int, address: str, condition: str, inside: str | None
) -> str:
    if vector == 1:
        return guarded([condition, *([f"{inside} > 0"] if inside else [])], f"atomic_add({address}, *({source}));")
    add = out.use(prelude.vector_atomic_add(dtype, vector))
    return guarded([condition], f"{add}({address}, {source}, {inside or vector});")


def load_or_store(out: Emitter, op: Op) -> None:
    tile = moved_tile(op)
    layout, shape = layout_of(tile), tile.type.static_shape
    variable = out.declare(tile) if op.name == "load" else out.array(tile, f"{op.operands[0].name}_tile")
    window = Window(out, op, shape)
    if op.name == "store":
        window.guards += out.first_replica(layout if tile.rank else None) + out.guards
    vector = window.vector(1 if window.inner is None else layout.run(window.inner))
    vector = 1 if "combine" in op.attributes and not has_vector_atomics(op) else vector
    own = [out.thread_offset(layout, axis) for axis in range(tile.rank)]
    with out.braces():
        check = window.start_at(own)

        def statement(i: Number) -> str:
            offsets = [str(coordinate(i, layout.registers, axis)) for axis in range(tile.rank)]
            registers = total([variable, i]) if tile.rank else f"&{variable}"
            address = total(["tile_ptr", window.distance(offsets)])
            if "combine" in op.attributes:
                return add_statement(out, tile.dtype, registers, vector, address, *check(offsets, vector))
            move = load_statement if op.name == "load" else store_statement
            return move(registers, vector, address, *check(offsets, vector))

        out.each(register_count(tile), statement, vector)
        if op.name == "load" and not tile.rank and out.has_async_mma and not tile.dtype.is_float:
            # ptxas keeps MMAs in flight only across branches that it can prove warp-uniform.
            out.line(f"{variable} = __shfl_sync(~0u, {variable}, 0);")


def alloc_shared(out: Emitter, op: Op) -> None:
    name = out.variables[op.result] = out.names.fresh(op.result.name)
    out.line(f"auto* const {name} = reinterpret_cast<{C_TYPES[op.result.dtype]}*>(shared + {op['offset']});")


def shared_place(tile: Shared, *parts: Sequence[str | Number]) -> str:
    """The offset of the element whose coordinates are the sums of `parts`: the thread's, then the register's."""
    return swizzled(tile, *(shared_offset(tile, part) for part in parts))


def swizzled(tile: Shared, *offsets: str) -> str:
    width = tile.layout.swizzle
    if isinstance(tile.layout, XorSharedLayout):
        masks = Counter[int]()
        for source, target in tile.layout.flips:
            masks[source - target] += 1 << target
        fields = ", ".join(f"{shift}, {mask:#x}" for shift, mask in masks.items())
        return f"xor_swizzled<{fields}>({', '.join(offsets)})" if masks else total(offsets)
    return f"swizzled<{width}>({', '.join(offsets)})" if width else total(offsets)


def held_coordinates(out: Emitter, tile: Shared, layout: Layout, i: Number) -> list[list[str]]:
    """The coordinates of register `i`, as a thread's part and a register's if the swizzle can apply to each alone."""
    parts = [
        [out.thread_offset(layout, axis) for axis in range(tile.rank)],
        [str(coordinate(i, layout.registers, axis)) for axis in range(tile.rank)],
    ]
    period = dict.fromkeys(range(tile.rank), 8) | {tile.layout.inner: tile.layout.swizzle // tile.dtype.itemsize}
    digits = (digit for digit in layout.registers + layout.threads if digit.axis is not None and tile.layout.swizzle)
    carries = any(digit.stride & (digit.stride - 1) and digit.stride % period[digit.axis] for digit in digits)
    if isinstance(tile.layout, XorSharedLayout):
        carries = tile.nbytes.bit_count() > 1
    return [list(map(total, zip(*parts)))] if carries else parts


def shared_address(out: Emitter, tile: Value, *parts: Sequence[str | Number]) -> str:
    assert isinstance(tile.type, Shared)
    return total(["shared", out.variables[tile], shared_place(tile.type, *parts)])


def load_or_store_shared(out: Emitter, op: Op) -> None:
    held, tile = (op.operands[0], op.result) if op.name == "store_shared" else (op.result, op.operands[0])
    assert isinstance(tile.type, Shared)
    variable = out.array(held, "") if op.name == "store_shared" else out.declare(held)
    if op.name == "store_shared":
        out.variables[tile] = out.names.fresh(tile.name or "staged")
        out.line(f"constexpr int {out.variables[tile]} = {op['offset']};")
    move_shared(out, tile, layout_of(held), variable, stores=op.name == "store_shared")


def move_shared(
    out: Emitter, tile: Value, layout: Layout, variable: str, stores: bool, origin: Sequence[str] = ()
) -> None:
    """Moves the part of `tile` that `layout` covers from `origin` on, in vectors, to or from `variable`."""
    type = tile.type
    assert isinstance(type, Shared)
    vector, apart = vector_of(type, layout)
    function = f"<{vector}>" if apart == 1 else f"_strided<{vector}, {apart}>"
    guards = out.first_replica(layout) if stores else []

    def statement(i: Number) -> str:
        if apart > 1:  # Count through the vector's own sub-axis first.
            i = i.digit(vector, apart) + i.digit(vector * apart, layout.register_count) * (vector * apart)
        own, *rest = held_coordinates(out, type, layout, i)
        address = shared_address(out, tile, list(map(total, zip(own, origin))) or own, *rest)
        if stores:
            return guarded(guards, f"write{function}({address}, {total([variable, i])});")
        return f"read{function}({total([variable, i])}, {address});"

    out.each(layout.register_count, statement, vector)
