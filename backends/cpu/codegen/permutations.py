"""Permutations of lanes that are chosen at run time, which replace gathers from a few neighbouring elements."""

from __future__ import annotations

from functools import reduce

from tkdsl.backends.cpu.codegen.windows import Window
from tkdsl.backends.cpu.llvm.registers import Index, Register


def in_every_lane(flags: Register) -> Register:
    return flags.bitcast(f"i{flags.lanes}", 0).compare("eq", -1) if flags.lanes else flags


def extreme_lane(name: str, vector: Register) -> Register:
    return vector.code.call(f"llvm.vector.reduce.{name}.{vector.suffix}", vector, returns=vector.element)


def look_up(table: Register, index: Register) -> Register:
    """0 where the index lies outside the table."""
    found = table.code.join([_permute(table, part) for part in _registers(index.convert("trunc", "i32"))])
    return table.code.select(index.compare("ult", table.lanes), found, 0)


def _registers(vector: Register) -> list[Register]:
    lanes = vector.code.machine.lanes
    return [vector.shuffle(range(at, at + lanes)) for at in range(0, vector.lanes, lanes)]


def _permute(table: Register, selection: Register) -> Register:
    """One register's worth of a table that fills at most two."""
    code, element, size, lanes = table.code, table.element, table.lanes, selection.lanes
    is_word = element in ("float", "i32")
    words = table.bitcast("i32") if is_word else table.convert("zext", "i32")
    rows = [words.shuffle([min(at + i, size - 1) for i in range(lanes)]) for at in range(0, size, lanes)]
    permute = "llvm.x86.avx2.permd" if lanes == 8 else "llvm.x86.avx512.permvar.si.512"
    low, *high = (code.call(permute, row, selection, returns="i32", lanes=lanes) for row in rows)
    found = code.select(selection << 32 - lanes.bit_length() < 0, high[0], low) if high else low
    return found.bitcast(element) if is_word else found.convert("trunc", element)


class Neighbours:
    """Reads columns of a row by a load and a permutation for each register, where `are_near` holds.

    It does if each register's columns lie in the row and within one load, as those of padding and upsampling do.
    """

    def __init__(self, columns: Register, length: Index) -> None:
        code, narrow = columns.code, columns.convert("trunc", "i32")
        is_short = isinstance(length, int) and 0 < length <= code.machine.longest_table
        self.span = length if is_short and isinstance(length, int) else code.machine.lanes
        self.starts: list[Index] = []
        self.selections: list[Register] = []
        for part in _registers(narrow):
            least = 0 if is_short else code.greatest(extreme_lane("smin", part).convert("sext", "i64"), 0)
            self.starts.append(start := code.least(least, length - self.span))
            self.selections.append(part - code.index(start).convert("trunc", "i32"))
        furthest = reduce(lambda a, b: code.intrinsic("umax", a, b), self.selections)
        fits = in_every_lane(narrow.convert("sext", "i64").compare("eq", columns))
        self.are_near = in_every_lane(furthest.compare("ult", self.span)) & fits & (code.index(length) >= self.span)

    def read(self, row: Window) -> Register:
        code = row.pointer.code
        tables = (code.load(row.address([start]), row.element, self.span) for start in self.starts)
        return code.join(list(map(_permute, tables, self.selections)))
