"""The matmul of two tiles, as loops around a register-blocked microkernel in the style of BLIS.

One operand is loaded as vectors from packed panels, or from its array if the other has few rows. The other is
broadcast, element by element, from wherever it is.
Here the vectors always run along the columns, because a swapped matmul arrives transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tkdsl.backends.cpu.codegen.windows import Lanes, Window, is_one
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.dtypes import DType
from tkdsl.ir.sizes import divide_up, round_up
from tkdsl.lowering.cpu.targets import CACHE_LINE, DotInstruction

TALLEST_BLOCK = 12
TALLEST_FROM_ARRAYS = 8  # rows a power of two apart compete for one set of the first-level cache
STEPS_AHEAD = 3  # by which prefetches lead the loads of a panel
LINES_AHEAD = 8  # by which they lead scalars whose rows are adjacent
SHALLOW = 64  # a depth at which rows of scalars are too short to be worth keeping in the first-level cache
VECTORS_UNROLLED = 8  # loaded in one iteration of the largest microkernel's loop


@dataclass(frozen=True)
class _Microkernel:
    """The parameters of one microkernel. A stride of None is known only at run time."""

    dtype: DType
    instruction: DotInstruction | None
    lanes: int
    rows: int
    vectors: int
    scalar_strides: tuple[int | None, int | None]
    vector_stride: int | None
    fetches_rows: bool  # of the scalars that the next block of rows will need
    fetches_vectors: bool
    unroll: int = 1
    is_masked: bool = False


@dataclass(frozen=True)
class Finisher:
    """An epilogue. In the matmul's last step, every block of rows is left in the result's first rows for it."""

    is_due: Register
    write: Callable[[list[Index], list[Index]], None]  # the box between two corners
    width: int  # of its vectors
    arrays: Sequence[Window]  # that it reads or writes, in the result's shape


@dataclass(frozen=True)
class Matmul:
    scalars: Window  # [..., rows, depth]
    vectors: Window  # [..., depth, columns]
    addend: Window  # with the strides of the result
    result: Window
    accumulates: Register  # whether to add the addend
    instruction: DotInstruction | None
    capacity: tuple[int, int, int]  # rows, depth, columns
    upcoming: Window | None = None  # what will be packed next, in the shape of `vectors`
    finisher: Finisher | None = None

    def write(self, extents: Sequence[Index], depth: Index) -> None:
        code = self.result.pointer.code
        *batch_extents, rows, columns = extents
        largest, strip = self._largest_block(code), self._strip_width(code)
        lanes, is_padded = largest.lanes, self.result.in_scratch and self.vectors.in_scratch
        widest, unroll = largest.vectors * lanes, VECTORS_UNROLLED // code.machine.unroll
        widths = [(widest, widest - (lanes - 1) if is_padded else widest), (lanes, 1)]
        heights = [(height, height) for height in _heights(rows, largest.rows)]
        prefetch_share = self._prefetcher(rows, depth, columns)
        with code.loops(batch_extents) as batch, code.count(0, columns, strip) as first:
            last = code.least(first + strip, columns)
            panels = code.index(code.greatest(code.index(last - first).binary("udiv", widest), 1))
            share = (panels + (largest.rows - 1)).binary("udiv", panels)
            with _blocks_of_rows(code, rows, largest.rows) as (top, bottom):
                result = self._result_from(top)
                for (height, _), row in _cover(code, top, bottom, heights, self.capacity[0]):
                    for (width, least), column in _cover(code, first, last, widths, self.capacity[2]):
                        block = replace(largest, rows=height, vectors=width // lanes)
                        block = replace(block, unroll=unroll if height == largest.rows else 1)
                        block = replace(block, is_masked=least < width and not is_padded)
                        fetched = code.least((column - first).binary("udiv", widest) * share, height)
                        corner = [*batch, row, column]
                        if width == widest:
                            prefetch_share(corner, height)
                        self._prefetch_for_finisher(corner, height, width)
                        self._call(block, result, corner, depth, last - column, fetched, share)
                if self.finisher:
                    with code.when(self.finisher.is_due):
                        self.finisher.write([*batch, top, first], [*(at + 1 for at in batch), bottom, last])

    def _result_from(self, top: Register) -> Window:
        if not self.finisher:
            return self.result
        shift = top.code.select(self.finisher.is_due, 0 - top * self.result.strides[-2], 0)
        return replace(self.result, pointer=self.result.pointer.offset(shift, self.result.element))

    def _prefetch_for_finisher(self, corner: list[Index], height: int, width: int) -> None:
        """The block below this one, so that its lines have a whole strip's time to arrive."""
        if self.finisher:
            *batch, row, column = corner
            with self.result.pointer.code.when(self.finisher.is_due):
                for array in self.finisher.arrays:
                    for below in range(height, 2 * height):
                        array.prefetch([*batch, row + below, column], width)

    def _prefetcher(self, rows: Index, depth: Index, columns: Index) -> Callable[[list[Index], int], None]:
        """Spreads the upcoming tile over the calls: its rows over the panels, and its columns over the rows."""
        if (upcoming := self.upcoming) is None:
            return lambda corner, height: None
        code, line = upcoming.pointer.code, CACHE_LINE // upcoming.dtype.itemsize
        width = code.machine.panel_width(self.result.dtype)
        tall, wide = (
            code.index(length + parts - 1).binary("udiv", code.greatest(parts, 1))
            for length, parts in ((depth, code.index(columns).binary("udiv", width)), (columns, rows))
        )

        def prefetch_share(corner: list[Index], height: int) -> None:
            *batch, row, column = corner
            top = code.index(column).binary("udiv", width) * tall
            with (
                code.count(top, code.least(top + tall, depth)) as k,
                code.count(row * wide, code.least((row + height) * wide, columns), line) as at,
            ):
                upcoming.prefetch([*batch, k, at], 1)

        return prefetch_share

    def _largest_block(self, code: Code) -> _Microkernel:
        machine = code.machine
        lanes = machine.vector_bytes // self.result.dtype.itemsize
        vectors = min(machine.unroll, divide_up(self.capacity[2], lanes))
        row_stride, depth_stride = (s if isinstance(s, int) else None for s in self.scalars.strides[-2:])
        tallest = TALLEST_BLOCK if row_stride else TALLEST_FROM_ARRAYS
        rows = min(machine.registers * 3 // 4 // vectors, tallest, self.capacity[0])
        vector_stride = self.vectors.strides[-2]
        return _Microkernel(
            self.result.dtype,
            self.instruction,
            lanes,
            rows,
            vectors,
            (row_stride, depth_stride),
            vector_stride if isinstance(vector_stride, int) and self.vectors.in_scratch else None,
            fetches_rows=is_one(self.scalars.strides[-1]),
            fetches_vectors=vectors * machine.vector_bytes > CACHE_LINE and not self._is_shallow(),
        )

    def _is_shallow(self) -> bool:
        return self.capacity[1] <= SHALLOW

    def _strip_width(self, code: Code) -> int:
        """The columns to cover for each block of rows: the panels that fit L1 if they are shallow, or else L2."""
        machine = code.machine
        panel_bytes = self.capacity[1] * machine.unroll * machine.vector_bytes
        room = (machine.l1_bytes if self._is_shallow() else machine.l2_bytes) // 2
        width = max(room // panel_bytes, 1) * machine.panel_width(self.result.dtype)
        return round_up(width, self.finisher.width) if self.finisher else width

    def _call(
        self,
        block: _Microkernel,
        result: Window,
        corner: list[Index],
        depth: Index,
        left: Index,
        fetched: Index,
        share: Index,
    ) -> None:
        """Each call along a strip prefetches its share of the next rows, which may all map to one cache set."""
        code, (*batch, row, column) = self.result.pointer.code, corner
        arguments = (
            self.scalars.address([*batch, row + block.rows + fetched, 0]),
            code.least(share, block.rows - fetched),
            self.scalars.address([*batch, row, 0]),
            *self.scalars.strides[-2:],
            self.vectors.address([*batch, 0, column]),
            self.vectors.strides[-2],
            self.addend.address(corner),
            result.address(corner),
            self.result.strides[-2],
            self.accumulates,
            depth,
            left,
        )
        code.call(code.module.shared(_multiply_block, [code.index(x).element for x in arguments], block), *arguments)


def _heights(rows: Index, tallest: int) -> list[int]:
    """Those of the microkernels that `_blocks_of_rows` needs."""
    medium = tallest * 2 // 3
    if not isinstance(rows, int):
        return [tallest, medium, tallest // 3, 1]
    ends_in_pair = tallest < 2 * medium <= rows and (rows - 2 * medium) % tallest == 0
    return [tallest, medium if ends_in_pair else rows % tallest]


@contextmanager
def _blocks_of_rows(code: Code, rows: Index, tallest: int) -> Iterator[tuple[Register, Register]]:
    """A loop over blocks. A low one would wait for its few accumulators, so two medium ones may take the last rows."""
    at, medium = Variable(code.index(0)), tallest * 2 // 3
    with code.repeat_while(lambda: at.get() < rows):
        left = rows - (top := at.get())
        height = code.least(left, tallest)
        if 2 * medium > tallest:
            height = code.select(left.compare("eq", 2 * medium), medium, height)
        yield top, top + height
        at.set(top + height)


def _cover(
    code: Code, start: Index, stop: Index, sizes: Sequence[tuple[int, int]], capacity: int
) -> Iterator[tuple[tuple[int, int], Register]]:
    """Loops that cover a range with each size in turn. A size is a step, and the least that must be left to take it."""
    at = Variable(code.index(start))
    left = stop - start if isinstance(start, int) and isinstance(stop, int) else None
    for step, least in dict.fromkeys(sizes):
        if 0 < least <= (capacity if left is None else left):
            with code.repeat_while(lambda: at.get() + least <= stop):  # noqa: B023
                yield (step, least), (position := at.get())
                at.set(position + step)
            left = None if left is None else least - step + (left - least) % step


def _multiply_block(code: Code, block: _Microkernel) -> None:
    upcoming, rows_fetched, scalars, row_stride, depth_stride, vectors, vector_stride, *rest = code.parameters
    *pointers, result_stride, accumulates, depth, left = rest
    addend, result = (Window(pointer, block.dtype, (result_stride, 1)) for pointer in pointers)
    down, along = block.scalar_strides[0] or row_stride, block.scalar_strides[1] or depth_stride
    element, lanes = result.element, block.lanes
    line = CACHE_LINE * lanes // code.machine.vector_bytes
    columns = range(0, block.vectors * lanes, lanes)
    zero = code.constant(element, 0).splat(lanes)
    sums = {(row, column): Variable(zero) for row in range(block.rows) for column in columns}
    row_starts = [scalars.offset(down * row, element) for row in range(block.rows)]

    reach = Lanes(lanes, left if block.is_masked else None)
    is_packed, apart = block.vector_stride is not None, block.vector_stride or vector_stride
    mask = reach.mask(code) if block.is_masked and not is_packed else None

    def load(address: Register) -> Register:
        return code.masked_load(address, element, mask) if mask else code.load(address, element, lanes)

    def step(k: Index) -> None:
        panel_row = vectors.offset(k * apart, element)
        factors = {column: load(panel_row.offset(column, element)) for column in columns}
        if block.fetches_vectors or not is_packed:
            lead = apart * (STEPS_AHEAD if is_packed else LINES_AHEAD)
            for column in range(0, columns.stop, line):
                code.prefetch(panel_row.offset(lead + column, element))
        if block.scalar_strides[0] == 1:  # Each step down the columns takes another line.
            code.prefetch(row_starts[-1].offset((k + LINES_AHEAD) * along, element))
        for row, start in enumerate(row_starts):
            scalar = code.load(start.offset(k * along, element), element).splat(lanes)
            for column, vector in factors.items():
                total = sums[row, column]
                total.set(_multiply_add(block.instruction, scalar, vector, total.get()))

    for row, column in sums:
        if column % line == 0:
            code.prefetch(result.address((row, column)), 2)
    whole_lines = depth & -line if block.unroll > 1 else 0
    if block.unroll > 1:
        with code.count(0, whole_lines, line) as first:
            if block.fetches_rows:
                with code.count(0, rows_fetched) as number:
                    code.prefetch(upcoming.offset(down * number + first, element), 2)
            with code.count(first, first + line, block.unroll) as k:
                for i in range(block.unroll):
                    step(k + i)
    with code.count(whole_lines, depth) as k:
        step(k)
    with code.when(accumulates):  # Adding the accumulator last gives blocked summation along K.
        for cell, total in sums.items():
            total.set(total.get() + addend.read(cell, 1, reach))
    for cell, total in sums.items():
        result.write(total.get(), cell, 1, reach)


def _multiply_add(instruction: DotInstruction | None, a: Register, b: Register, total: Register) -> Register:
    code, lanes = total.code, total.lanes
    if instruction is None:
        return code.multiply_add(a, b, total) if total.element in ("float", "double") else total + a * b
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
