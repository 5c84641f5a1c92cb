"""Prints `tcgen05`: the issuer's MMAs, the consumers' accesses to tensor memory, and its allocation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, shared_offset, total
from tkdsl.backends.cuda.codegen.online_softmax import any_factor_differs
from tkdsl.backends.cuda.codegen.scalars import floats, grouped
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Shared, Tensor, TensorMemory, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import TENSOR_LANES, WARP, Digit, Layout
from tkdsl.ir.ops.scheduled import channels_of, layout_of
from tkdsl.lowering.gpu.encodings.costs import is_scaled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import TCGEN05

LONGEST_ACCESS = 64  # registers; ptxas must fit one instruction in the registers at entry
RESCALED_AT_ONCE = 16  # registers, in a role that has few
_FORMATS = {"f16": 0, "bf16": 1, "f32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "i8": 1}


def blocks_in_group(out: Emitter) -> int:
    return 2 if "pairs" in out.grid.attributes else 1


def allocate(out: Emitter) -> None:
    """Comes before the barrier that publishes the mbarriers.

    It never waits, since the roles leave too few registers for a second such block on the SM. Otherwise a dependent
    launch could take the columns first, and then wait for this grid for ever.
    """
    if "pairs" in out.grid.attributes:
        out.line("cluster_sync();  // The other block of the pair must have started.")
    shape = f"{blocks_in_group(out)}, {out.grid['tensor_columns']}"
    out.line(f"if (tid < {WARP}) tcgen05_alloc<{shape}>({out.grid['tensor_address_offset']});")


def declare_address(out: Emitter) -> None:
    word = f"*reinterpret_cast<unsigned*>(shared + {out.grid['tensor_address_offset']})"
    out.line(f"const unsigned tensor_memory = __shfl_sync(~0u, {word}, 0);")


def deallocate(out: Emitter) -> None:
    """Follows a barrier of the consumers, who have seen every MMA finish."""
    out.line(f"if (tid < {WARP}) tcgen05_dealloc<{blocks_in_group(out)}, {out.grid['tensor_columns']}>(tensor_memory);")


def held_slot(out: Emitter, name: str) -> tuple[TensorMemory, str]:
    """The tile of a channel, and the address of the slot that this role holds."""
    (tile,), ring = channels_of(out.grid)[name].tiles, out.rings[name]
    assert isinstance(tile, TensorMemory)
    return tile, f"tensor_memory + {ring}.tile({ring}.newest.slot)"


def _block_columns(out: Emitter, name: str) -> int:
    """From one block of rows to the next."""
    channel = channels_of(out.grid)[name]
    return 0 if channel.shares_slot else held_slot(out, name)[0].row_words


def _blocks(op: Op, tile: TensorMemory) -> Sequence[int]:
    """The blocks of rows that an op works on."""
    return [op["turn"]] if "turn" in op.attributes else range(tile.columns // tile.row_words)


# The issuer


class _Operand:
    """A multiplicand, whose axis `outer` is the instruction's M or N."""

    def __init__(self, out: Emitter, value: Value, outer: int) -> None:
        view = Arranged.of(value)
        receive = view.source.producer
        assert isinstance(value.type, Shared) and receive
        self.tile, self.outer = value.type, outer
        self.is_in_tensor_memory = isinstance(view.source.type, TensorMemory)
        self.transposed = self.tile.layout.inner == outer
        if receive["part"] in dict(channels_of(out.grid)[receive["channel"]].halved):
            self.tile = self.tile.halved(outer)
        self.name, layout = out.names.fresh(f"{out.variables[value]}_desc"), self.tile.layout
        if self.is_in_tensor_memory:
            out.line(f"const unsigned {self.name} = tensor_memory + {out.variables[value]};")
            return
        panel = layout.rows(self.tile.static_shape) * layout.swizzle if self.transposed else 16
        out.line(f"const uint64 {self.name} = tcgen05_descriptor<{layout.swizzle}, {panel}>({out.variables[value]});")

    def at(self, position: int, step: str = "step") -> str:
        """For the instruction that starts at `step` along K."""
        if isinstance(tile := self.tile, TensorMemory):
            first = position // tile.block_rows * tile.row_words
            return total([self.name, str(first), f"{step} / {4 // tile.dtype.itemsize}"])
        place = (str(position), step) if self.outer == 0 else (step, str(position))
        return f"{self.name} + {grouped(shared_offset(tile, place))} / 16"


def kind_of(dtype: DType) -> str:
    return {1: "f8f6f4", 2: "f16", 4: "tf32"}[dtype.itemsize] if dtype.is_float else "i8"


class Product:
    """A `tensor_mma`, whose instructions run in a loop over `step`."""

    def __init__(self, out: Emitter, op: Op) -> None:
        (self.result, self.slot), filled = held_slot(out, op["channel"]), op.operands[2]
        self.rows, self.columns = (self.result.static_shape[axis] for axis in self.result.layout.order)
        self.a, self.b = (_Operand(out, op.multiplicands[side], side) for side in self.result.layout.order)
        tile, self.blocks = self.b.tile, blocks_in_group(out)
        unit = math.gcd(self.columns, tile.layout.swizzle // tile.dtype.itemsize) if self.b.transposed else 0
        self.width = TCGEN05.columns(self.columns, 1, TENSOR_LANES if is_scaled(op) else unit)
        self.row_blocks, self.block_columns = _blocks(op, self.result), _block_columns(out, op["channel"])
        known = {True: "true", False: "step > 0"}.get(constant_of(filled))
        self.keeps = known or f"step > 0 || {grouped(out.element(filled))}"

    def shape(self, types: int | None = None) -> int:
        """The instruction descriptor."""
        if types is None:
            a, b = self.a.tile.dtype, self.b.tile.dtype
            types = (1 if a.is_float else 2) << 4 | _FORMATS[a.short] << 7 | _FORMATS[b.short] << 10
        rows = self.blocks * self.result.block_rows
        return types | self.a.transposed << 15 | self.b.transposed << 16 | self.width // 8 << 17 | rows // 16 << 24

    def pieces(self) -> Iterator[tuple[int, int, str]]:
        """The first row, the first column and the address of each instruction's result."""
        for block in self.row_blocks:
            for start in range(0, self.columns, self.width):
                yield block * self.result.block_rows, start, total([self.slot, str(block * self.block_columns + start)])


def tensor_mma(out: Emitter, op: Op) -> None:
    product, dtype = Product(out, op), op.operands[0].dtype
    a, b, shape = product.a, product.b, f"{product.shape():#010x}"
    mma = out.use(prelude.tcgen05_mma(kind_of(dtype), a.is_in_tensor_memory, product.blocks))
    with out.braces(out.unrolled(op.operands[0].type.static_shape[1], TCGEN05.depth(dtype), "step")):
        for first, start, target in product.pieces():
            out.call(mma, [target, a.at(first), b.at(start), shape, product.keeps])


# The consumers


class _Access:
    """Moves a tile between registers and a slot, as many registers at a time as one instruction can."""

    def __init__(self, out: Emitter, op: Op, name: str, tile: Value, block: int = 0) -> None:
        self.out, self.layout, self.block_columns = out, layout_of(tile), _block_columns(out, name)
        self.slot, slot = held_slot(out, name)
        (self.row, self.column), self.each = self.slot.layout.order, 4 // tile.dtype.itemsize
        lanes, warps = self.layout.lanes_and_warps()
        words = math.prod(digit.size for digit in self.layout.registers if digit.axis == self.column) // self.each
        if lanes[0].axis == self.row:
            self.shape, self.unit = "32x32b", 1
        else:  # A thread has one or two neighbouring words in each of two rows.
            run = lanes[0].stride // self.each
            self.shape, self.unit, words = f"16x{128 * run}b", 2 * run, 2 * words
        self.words = math.gcd(words, RESCALED_AT_ONCE if op.name == "rescale_rows" else LONGEST_ACCESS)
        by_warp, self.start = Layout.of([], [Digit(None, WARP, 0), *warps]), out.names.fresh(f"{name}_address")
        row, column = (out.thread_offset(by_warp, axis) for axis in (self.row, self.column))
        first = self._offset(row, total([column, out.size(op.attributes.get("start", 0))]))
        out.line(f"const unsigned {self.start} = {total([slot, str(block * self.block_columns), first])};")

    def _offset(self, row: str, column: str) -> str:
        word = column if self.each == 1 or column == "0" else f"{grouped(column)} / {self.each}"
        return f"tcgen05_offset<{self.slot.block_rows}, {self.block_columns}>({row}, {word})"

    @contextmanager
    def pieces(self) -> Iterator[tuple[Number, str]]:
        """A block for each instruction. Gives its first register, and its address."""
        with self.out.repeated(self.layout.register_count, self.words * self.each) as i:
            place = (str(coordinate(i, self.layout.registers, axis)) for axis in (self.row, self.column))
            yield i, f"{self.start} + {self._offset(*place)}"

    def load(self, registers: str, address: str, filled: Value) -> None:
        out, load = self.out, self.out.use(prelude.tcgen05_load(self.shape, self.words, self.unit))
        if constant_of(filled):
            out.call(load, [registers, address])
        else:
            out.call(f"if ({out.element(filled)}) {load}", [registers, address])
            out.line(f"else {out.unrolled(self.words, name='j')} {grouped(registers)}[j] = 0;")

    def store(self, registers: str, address: str) -> None:
        self.out.call(self.out.use(prelude.tcgen05_store(self.shape, self.words, self.unit)), [address, registers])


def read_slot(out: Emitter, op: Op) -> None:
    variable = out.declare(op.result, op.result.name or op["channel"])
    access = _Access(out, op, op["channel"], op.result)
    with access.pieces() as (i, address):
        access.load(total([variable, i]), address, op.operands[0])


def write_slot(out: Emitter, op: Op) -> None:
    """Also prints the stores of a `stage`."""
    (tile,) = op.operands
    access = _Access(out, op, op.attributes.get("channel") or op["ring"], tile)
    with access.pieces() as (i, address):
        out.line(f"unsigned piece[{access.words}];")
        with out.repeated(access.words, name="j") as j:
            out.line(f"piece[{j}] = {out.packed_word(tile, i + j * access.each)};")
        access.store("piece", address)
    out.line("tcgen05_wait_stores();")


def rescale_slot(out: Emitter, op: Op) -> None:
    factor, filled = op.operands
    with out.braces(f"if ({any_factor_differs(out, factor)} || !{grouped(out.element(filled))})"):
        _rescale(_Access(out, op, op["channel"], factor), lambda i: out.pair(factor, i), filled)


def rescale_rows(out: Emitter, op: Op) -> None:
    """One warpgroup takes each block of rows, with a row to a thread."""
    (factors, filled), (tile, _) = op.operands, held_slot(out, op["channel"])
    row, column = tile.layout.order
    layout = Layout.of([Digit(column, tile.row_words, 1)], [Digit(row, TENSOR_LANES, 1)])
    rows = Value(Tensor(tile.dtype, tile.shape, layout))
    for block in _blocks(op, tile):
        factor, own = out.names.fresh("factor"), total([str(block * TENSOR_LANES), out.thread_offset(layout, row)])
        out.line(f"const float {factor} = reinterpret_cast<float*>(shared + {out.variables[factors]})[{own}];")
        with out.braces(f"if (__any_sync(~0u, {factor} != 1.0f) || !{grouped(out.element(filled))})"):
            _rescale(_Access(out, op, op["channel"], rows, block), floats(factor, factor), filled)


def _rescale(access: _Access, factors: Callable[[Number], str] | str, filled: Value) -> None:
    out = access.out
    with access.pieces() as (i, address):
        out.line(f"float piece[{access.words}];")
        access.load("piece", address, filled)
        with out.repeated(access.words, 2, "j") as j:
            by = factors if isinstance(factors, str) else factors(i + j)
            out.line(f"set_floats({total(['piece', j])}, mul2(floats(piece[{j}], piece[{j + 1}]), {by}));")
        access.store("piece", address)
    out.line("tcgen05_wait_stores();")
