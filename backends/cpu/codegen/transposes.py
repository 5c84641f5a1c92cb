"""Transposes a tile to another vector axis, by in-register shuffles of square blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tkdsl.backends.cpu.codegen.windows import Window, is_one
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register

LARGEST_SQUARE = 16
PIECE_BYTES = 16


def write_transpose(source: Window, target: Window, extents: Sequence[Index]) -> None:
    code, itemsize = source.pointer.code, source.dtype.itemsize
    along, across = ([*map(is_one, window.strides)].index(True) for window in (source, target))
    parameters = ["ptr", "i64", "ptr", "i64", "i64", "i64"]
    function = code.module.shared(_transpose, parameters, itemsize)
    outer = [1 if axis in (along, across) else extent for axis, extent in enumerate(extents)]
    with code.loops(outer) as position, ExitStack() as panels:
        rows = extents[across]
        if target.panel_width:
            position[across] = panels.enter_context(code.count(0, rows, target.panel_width))
            rows = code.least(rows - position[across], target.panel_width)
        ends = source.address(position), source.strides[across], target.address(position), target.strides[along]
        code.call(function, *ends, rows, extents[along])


def _transpose(code: Code, itemsize: int) -> None:
    """target[column, row] = source[row, column]. The last square along each axis overlaps the one before it."""
    source, source_stride, target, target_stride, rows, columns = code.parameters
    element, side = f"i{8 * itemsize}", min(code.machine.vector_bytes // itemsize, LARGEST_SQUARE)
    with code.when((rows >= side) & (columns >= side)) as otherwise:
        with code.count(0, rows, side) as top, code.count(0, columns, side) as left:
            row, column = code.least(top, rows - side), code.least(left, columns - side)
            corner = source.offset(row * source_stride, element).offset(column, element)
            starts = [corner.offset(source_stride * i, element) for i in range(side)]
            for start in starts:
                code.prefetch(start.offset(source_stride * side, element))
            corner = target.offset(column * target_stride + row, element)
            for i, vector in enumerate(_columns(starts, itemsize)):
                code.store(vector, corner.offset(target_stride * i, element))
        otherwise()
        with code.count(0, rows) as row, code.count(0, columns) as column:
            number = code.load(source.offset(row * source_stride + column, element), element)
            code.store(number, target.offset(column * target_stride + row, element))


def _columns(rows: Sequence[Register], itemsize: int) -> Iterator[Register]:
    """The columns of the square whose rows start at these addresses.

    Shuffles are cheap only within a piece of a register, so it is the loads that put each piece in its place.
    """
    code, element, side = rows[0].code, f"i{8 * itemsize}", len(rows)
    piece = min(PIECE_BYTES // itemsize, side)
    low, high = (
        [first + half + i // 2 + i % 2 * side for first in range(0, side, piece) for i in range(piece)]
        for half in (0, piece // 2)
    )
    for first in range(0, side, piece):
        pieces = [code.load(row.offset(first, element), element, piece) for row in rows]
        vectors = [code.join(pieces[i::piece]) for i in range(piece)]
        for _ in range(piece.bit_length() - 1):  # each round of interleaving moves one bit from the row to the column
            vectors = [a.shuffle(mask, b) for a, b in zip(vectors, vectors[piece // 2 :]) for mask in (low, high)]
        yield from vectors
