"""Reads an MMA's metadata or scales from their tile in shared memory, where they lie as they do in the user's array."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import total
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.ir.core import Op, Shared
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.layouts import Digit, Layout
from tkdsl.ir.sizes import divisor

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}


class Extra:
    """The extra of the multiplicand `side`. That is also the axis of its rows, in each of the two tiles."""

    def __init__(self, out: Emitter, op: Op, side: int) -> None:
        number = sum(x is not None for x in op["encodings"][:side])
        self.out, self.side, self.tile, self.window = out, side, op.extras[number], op["windows"][number]
        self.encoding: Encoding = op["encodings"][side]
        self.first = "0"
        if self.window.first != 0:
            self.first = out.names.fresh("first_byte")
            out.line(f"const int {self.first} = {out.size(self.window.first)};")

    def thread_place(self, threads: Sequence[Digit]) -> tuple[str, str]:
        """This thread's row and byte, if the digits of its number move along these axes."""
        layout = Layout.of([], threads)
        return self.out.thread_offset(layout, self.side), self.out.thread_offset(layout, 1 - self.side)

    def word(self, row: str, column: str, count: int) -> str:
        """That many bytes of a row, from a `column` that is a multiple of their number."""
        assert isinstance(self.tile.type, Shared)
        is_along_rows = self.tile.type.layout.inner != self.side
        each = math.gcd(count, divisor(self.window.first)) if is_along_rows else 1

        def piece(i: int) -> str:
            place = [row, total([self.first, column, str(i)])]
            address = shared_address(self.out, self.tile, place[::-1] if self.side else place)
            return f"*(const {_WORDS[each]}*)({address}){f' << {8 * i}' if i else ''}"

        return " | ".join(map(piece, range(0, count, each)))
