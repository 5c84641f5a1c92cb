"""Reads an MMA's metadata or scales from their tile in shared memory, where they lie as they do in the user's array."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import minus, times, total
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.ir.core import Op, Shared
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.layouts import VECTOR_BYTES, Digit, Layout
from tkdsl.ir.sizes import divide_up, divisor

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


class Extra:
    """The extra of the multiplicand `side`. That is also the axis of its rows, in each of the two tiles."""

    def __init__(self, out: Emitter, op: Op, side: int) -> None:
        number = sum(x is not None for x in op["encodings"][:side])
        self.out, self.side, self.tile, self.window = out, side, op.extras[number], op["windows"][number]
        self.encoding: Encoding = op["encodings"][side]
        self.rows, self.first = self.tile.type.static_shape[side], "0"
        if self.window.first != 0:
            self.first = out.names.fresh("first_byte")
            out.line(f"const int {self.first} = {out.size(self.window.first)};")

    def thread_place(self, threads: Sequence[Digit]) -> tuple[str, str]:
        """This thread's row and byte, if the digits of its number move along these axes."""
        layout = Layout.of([], threads)
        return self.out.thread_offset(layout, self.side), self.out.thread_offset(layout, 1 - self.side)

    def _widest(self, count: int) -> int:
        assert isinstance(self.tile.type, Shared)
        is_along_rows = self.tile.type.layout.inner != self.side
        return math.gcd(count, divisor(self.window.first), VECTOR_BYTES) if is_along_rows else 1

    def _piece(self, row: str, column: str, count: int) -> str:
        place = [row, total([self.first, column])]
        return f"*(const {_WORDS[count]}*)({shared_address(self.out, self.tile, place[::-1] if self.side else place)})"

    def word(self, row: str, column: str, count: int) -> str:
        """Up to four bytes of a row, from a `column` that is a multiple of their number, or of four."""
        each = self._widest(count)
        pieces = (self._piece(row, total([column, str(i)]), each) for i in range(0, count, each))
        return " | ".join(f"{piece} << {8 * each * i}" if i else piece for i, piece in enumerate(pieces))

    def read(self, row: str, count: int) -> str:
        """Declares an array of words, with the first `count` bytes of a row."""
        name, each = self.out.names.fresh("positions" if self.encoding.is_sparse else "scales"), self._widest(count)
        self.out.line(f"alignas({VECTOR_BYTES}) unsigned {name}[{divide_up(count, 4)}];")
        for i in range(0, count, max(each, 4)):
            if each > 4:
                self.out.line(f"*({_WORDS[each]}*)&{name}[{i // 4}] = {self._piece(row, str(i), each)};")
            else:
                self.out.line(f"{name}[{i // 4}] = {self.word(row, str(i), min(count - i, 4))};")
        return name

    def legal(self, word: str, row: str, byte: str, ascends: str) -> str:
        """A word of metadata that the hardware may be given. With 16-bit values, its upper half is from `row + 8`."""
        rows = minus(self.out.small_size(self.window.rows), row)
        length = minus(self.out.small_size(self.window.length), times(byte, 8))
        return f"legal_positions({word}, used_positions<{self.encoding.bits // 4}>({rows}, {length}), {ascends})"
