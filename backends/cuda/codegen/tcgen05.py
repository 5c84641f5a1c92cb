"""Prints `tcgen05`: the issuer's MMAs, the consumers' accesses to tensor memory, and its allocation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, shared_offset, total
from tkdsl.backends.cuda.codegen.online_softmax import any_factor_differs
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, grouped
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Shared, TensorMemory, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import WARP, Digit, Layout
from tkdsl.ir.ops.scheduled import channels_of, layout_of
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import TCGEN05

LONGEST_ACCESS = 64  # registers; ptxas must fit one instruction in the registers at entry
_FORMATS = {"f16": 0, "bf16": 1, "f32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "i8": 1}


def blocks_in_group(out: Emitter) -> int:
    return 2 if "pairs" in out.grid.attributes else 1


def allocate(out: Emitter) -> None:
    """Comes before the barrier that publishes the mbarriers."""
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


def _slot(out: Emitter, name: str) -> tuple[TensorMemory, str]:
    """The tile of a channel, and the address of the slot that this role holds."""
    (tile,), ring = channels_of(out.grid)[name].tiles, out.rings[name]
    assert isinstance(tile, TensorMemory)
    return tile, f"tensor_memory + {ring}.tile({ring}.newest.slot)"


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

    def at(self, position: int) -> str:
        """For the step along K that the variable `step` starts."""
        if isinstance(tile := self.tile, TensorMemory):
            first = position // tile.block_rows * tile.row_words
            return total([self.name, str(first), f"step / {4 // tile.dtype.itemsize}"])
        place = (str(position), "step") if self.outer == 0 else ("step", str(position))
        return f"{self.name} + {grouped(shared_offset(tile, place))} / 16"


def _instruction_descriptor(a: _Operand, b: _Operand, rows: int, columns: int) -> int:
    types = (
        (1 if a.tile.dtype.is_float else 2) << 4
        | _FORMATS[a.tile.dtype.short] << 7
        | _FORMATS[b.tile.dtype.short] << 10
    )
    return types | a.transposed << 15 | b.transposed << 16 | columns // 8 << 17 | rows // 16 << 24


def _kind(dtype: DType) -> str:
    return {1: "f8f6f4", 2: "f16", 4: "tf32"}[dtype.itemsize] if dtype.is_float else "i8"


def tensor_mma(out: Emitter, op: Op) -> None:
    (result, slot), filled = _slot(out, op["channel"]), op.operands[2]
    row, column = result.layout.order
    rows, columns = result.static_shape[row], result.static_shape[column]
    a, b = (_Operand(out, op.multiplicands[side], side) for side in (row, column))
    dtype, blocks = a.tile.dtype, blocks_in_group(out)
    unit = math.gcd(columns, b.tile.layout.swizzle // dtype.itemsize) if b.transposed else TCGEN05.column_step
    width = TCGEN05.columns(columns, 1, unit)
    mma = out.use(prelude.tcgen05_mma(_kind(dtype), a.is_in_tensor_memory, blocks))
    shape = f"{_instruction_descriptor(a, b, blocks * result.block_rows, width):#010x}"
    keeps = {True: "true", False: "step > 0"}.get(constant_of(filled)) or f"step > 0 || {grouped(out.element(filled))}"
    with out.braces(out.unrolled(op.operands[0].type.static_shape[1], TCGEN05.depth(dtype), "step")):
        for block, first in enumerate(range(0, rows, result.block_rows)):
            for start in range(0, columns, width):
                out.call(mma, [total([slot, str(block * columns + start)]), a.at(first), b.at(start), shape, keeps])


# The consumers


class _Access:
    """Moves a tile between registers and a slot, as many registers at a time as one instruction can."""

    def __init__(self, out: Emitter, op: Op, name: str, tile: Value) -> None:
        self.out, self.layout = out, layout_of(tile)
        self.slot, slot = _slot(out, name)
        (self.row, self.column), self.each = self.slot.layout.order, 4 // tile.dtype.itemsize
        lanes, warps = self.layout.lanes_and_warps()
        words = math.prod(digit.size for digit in self.layout.registers if digit.axis == self.column) // self.each
        if lanes[0].axis == self.row:
            self.shape, self.unit = "32x32b", 1
        else:  # A thread has one or two neighbouring words in each of two rows.
            run = lanes[0].stride // self.each
            self.shape, self.unit, words = f"16x{128 * run}b", 2 * run, 2 * words
        self.words = math.gcd(words, LONGEST_ACCESS)
        by_warp, self.start = Layout.of([], [Digit(None, WARP, 0), *warps]), out.names.fresh(f"{name}_address")
        row, column = (out.thread_offset(by_warp, axis) for axis in (self.row, self.column))
        first = self._offset(row, total([column, out.size(op.attributes.get("start", 0))]))
        out.line(f"const unsigned {self.start} = {slot} + {first};")

    def _offset(self, row: str, column: str) -> str:
        word = column if self.each == 1 or column == "0" else f"{grouped(column)} / {self.each}"
        return f"tcgen05_offset<{self.slot.block_rows}, {self.slot.row_words}>({row}, {word})"

    @contextmanager
    def pieces(self) -> Iterator[tuple[Number, str]]:
        """A block for each instruction. Gives its first register, and its address."""
        with self.out.repeated(self.layout.register_count, self.words * self.each) as i:
            place = (str(coordinate(i, self.layout.registers, axis)) for axis in (self.row, self.column))
            yield i, f"{self.start} + {self._offset(*place)}"

    def load(self, registers: str, address: str, filled: Value) -> None:
        out, load = self.out, self.out.use(prelude.tcgen05_load(self.shape, self.words, self.unit))
        if constant_of(filled):
            return out.call(load, [registers, address])
        out.call(f"if ({out.element(filled)}) {load}", [registers, address])
        return out.line(f"else {out.unrolled(self.words, name='j')} {grouped(registers)}[j] = 0;")

    def store(self, registers: str, address: str) -> None:
        self.out.call(self.out.use(prelude.tcgen05_store(self.shape, self.words, self.unit)), [address, registers])


def read_slot(out: Emitter, op: Op) -> None:
    variable, access = (
        out.declare(op.result, op.result.name or op["channel"]),
        _Access(out, op, op["channel"], op.result),
    )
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
        access = _Access(out, op, op["channel"], factor)
        with access.pieces() as (i, address):
            out.line(f"{C_TYPES[factor.dtype]} piece[{access.words}];")
            access.load("piece", address, filled)
            with out.repeated(access.words, name="j") as j:
                out.line(f"piece[{j}] = __fmul_rn(piece[{j}], {out.element(factor, i + j)});")
            access.store("piece", address)
        out.line("tcgen05_wait_stores();")
