"""The product of two tiles, in blocks that are summed in registers.

One operand supplies vectors, from scratch, and the other supplies scalars to broadcast, from wherever it lies.
Here the vectors always run along the columns: a swapped product arrives with its axes exchanged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from tkdsl.backends.cpu.llvm_ir import Code, Index, Register, Variable
from tkdsl.backends.cpu.windows import Window, is_one
from tkdsl.lowering.cpu.machine import CACHE_LINE, DotInstruction

TALLEST_BLOCK = 12  # each row needs an address register
VECTORS_AHEAD = 512  # bytes by which prefetches lead the loads of a panel


@dataclass(frozen=True)
class _Block:
    """One register block's code. A stride of None is known only at run time."""

    element: str
    instruction: DotInstruction | None
    lanes: int
    rows: int
    vectors: int
    scalar_strides: tuple[int | None, int | None]
    vector_stride: int
    result_stride: int
    accumulates: bool
    fetches_scalars: bool
    fetches_vectors: bool


@dataclass(frozen=True)
class Product:
    scalars: Window  # [..., rows, depth]
    vectors: Window  # [..., depth, columns]
    addend: Window | None
    result: Window
    instruction: DotInstruction | None
    capacity: tuple[int, int, int]  # rows, depth, columns

    def write(self, extents: Sequence[Index], depth: Index) -> None:
        code = self.result.pointer.code
        *batch_extents, rows, columns = extents
        block, strip = self._largest_block(code), self._strip_width(code)
        with ExitStack() as loops:
            batch = [loops.enter_context(code.count(0, extent)) for extent in batch_extents]
            first = loops.enter_context(code.count(0, columns, strip))
            last = code.least(first + strip, columns)
            for height, row in _cover(code, 0, rows, [block.rows, block.rows // 3, 1], 0, self.capacity[0]):
                widths = [block.vectors * block.lanes, block.lanes]
                for width, column in _cover(code, first, last, widths, block.lanes - 1, self.capacity[2]):
                    shaped = replace(block, rows=height, vectors=width // block.lanes)
                    self._call(code, shaped, batch, row, column, depth)

    def _largest_block(self, code: Code) -> _Block:
        machine, (_, depth, columns), itemsize = code.machine, self.capacity, self.result.dtype.itemsize
        lanes = machine.vector_bytes // itemsize
        vectors = min(machine.unroll, -(-columns // lanes))
        spare = 4 if machine.registers == 16 else 8  # for the operands
        row_stride, depth_stride = (s if isinstance(s, int) else None for s in self.scalars.strides[-2:])
        vector_stride, result_stride = self.vectors.strides[-2], self.result.strides[-2]
        assert isinstance(vector_stride, int) and isinstance(result_stride, int)
        return _Block(
            self.result.element,
            self.instruction,
            lanes,
            min((machine.registers - spare) // vectors, TALLEST_BLOCK),
            vectors,
            (row_stride, depth_stride),
            vector_stride,
            result_stride,
            accumulates=self.addend is not None,
            fetches_scalars=is_one(self.scalars.strides[-1]),
            fetches_vectors=not self._panel_stays_close(code),
        )

    def _panel_bytes(self, code: Code) -> int:
        return self.capacity[1] * code.machine.unroll * code.machine.vector_bytes

    def _panel_stays_close(self, code: Code) -> bool:
        return self._panel_bytes(code) <= code.machine.l1_bytes // 2

    def _strip_width(self, code: Code) -> int:
        """The columns to sweep for each block of rows: a panel in the first-level cache, or several in the second."""
        machine = code.machine
        panels = 1 if self._panel_stays_close(code) else max(machine.l2_bytes // 2 // self._panel_bytes(code), 1)
        return panels * machine.panel_width(self.result.dtype)

    def _call(self, code: Code, block: _Block, batch: list[Index], row: Index, column: Index, depth: Index) -> None:
        code.call(
            code.module.shared(_multiply_block, ["ptr", "i64", "i64", "ptr", "ptr", "ptr", "i64"], block),
            self.scalars.address([*batch, row, 0]),
            *self.scalars.strides[-2:],
            self.vectors.address([*batch, 0, column]),
            *(window.address([*batch, row, column]) for window in (self.addend or self.result, self.result)),
            depth,
        )


def _cover(
    code: Code, start: Index, stop: Index, steps: Sequence[int], overhang: int, capacity: int
) -> Iterator[tuple[int, Register]]:
    """Loops that cover a range with each step in turn, going at most `overhang` past its end."""
    at = Variable(code.index(start))
    left = stop - start if isinstance(start, int) and isinstance(stop, int) else None
    for step in dict.fromkeys(steps):
        if step <= (capacity if left is None else left) + overhang:
            with code.repeat_while(lambda: at.get() + (step - overhang) <= stop):  # noqa: B023
                yield step, (position := at.get())
                at.set(position + step)
            left = None if left is None else (left + overhang) % step - overhang


def _multiply_block(code: Code, block: _Block) -> None:
    scalars, row_stride, depth_stride, vectors, addend, result, depth = code.parameters
    down, along = (
        given if known is None else known for given, known in zip((row_stride, depth_stride), block.scalar_strides)
    )
    element, lanes = block.element, block.lanes
    line = CACHE_LINE * lanes // code.machine.vector_bytes
    cells = [(row, column) for row in range(block.rows) for column in range(0, block.vectors * lanes, lanes)]
    sums = {cell: Variable(code.constant(element, 0).splat(lanes)) for cell in cells}
    row_starts = [scalars.offset(down * row, element) for row in range(block.rows)]

    def step(k: Index) -> None:
        panel_row = vectors.offset(k * block.vector_stride, element)
        columns = {
            column: code.load(panel_row.offset(column, element), element, lanes) for _, column in cells[: block.vectors]
        }
        for column in range(0, block.vectors * lanes * block.fetches_vectors, line):
            code.prefetch(panel_row.offset(column + 2 * block.vector_stride, element))
        for row, start in enumerate(row_starts):
            scalar = code.load(start.offset(k * along, element), element).splat(lanes)
            for column, vector in columns.items():
                total = sums[row, column]
                total.set(_multiply_add(block.instruction, scalar, vector, total.get()))

    for row, column in cells:
        if column % line == 0:
            code.prefetch(result.offset(row * block.result_stride + column, element), 2)
    with code.count(0, depth, line) as first:
        for start in row_starts * block.fetches_scalars:
            code.prefetch(start.offset(down * block.rows + first, element), 2)
        with code.count(first, code.least(first + line, depth)) as k:
            step(k)
    for (row, column), total in sums.items():
        offset, value = row * block.result_stride + column, total.get()
        if block.accumulates:  # added last, which makes a long sum a blocked one
            value += code.load(addend.offset(offset, element), element, lanes)
        code.store(value, result.offset(offset, element))


def _multiply_add(instruction: DotInstruction | None, a: Register, b: Register, total: Register) -> Register:
    code, lanes = total.code, total.lanes
    if instruction is None:
        return code.intrinsic("fmuladd", a, b, total) if total.element in ("float", "double") else total + a * b
    part = "bfloat" if instruction.element.is_float else f"i{8 * instruction.element.itemsize}"
    a, b = (x.bitcast(part, lanes * instruction.group) for x in (a, b))
    if instruction.name == "pmaddwd":
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        return total + code.call(f"llvm.x86.{name}", a, b, returns="i32", lanes=lanes)
    if instruction.name == "dpbf16ps":
        name = f"x86.avx512bf16.dpbf16ps.{32 * lanes}"
    else:
        name = f"aarch64.neon.{instruction.name}.{total.suffix}.{a.suffix}"
    return code.call(f"llvm.{name}", total, a, b, returns=total.element, lanes=lanes)
