"""The cost model: estimates a grid's cycles, to compare tile sizes and the axis that each matmul vectorizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import Size, Symbol, divide_up, evaluate, round_up, symbols
from tkdsl.lowering.cpu.queries import (
    ACCESSES,
    accessed_tile,
    defining_blocks,
    is_plain_load,
    is_pointwise,
    is_tile,
    repays_packing,
    source_of,
    uncast,
)
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.vector_axes import Layouts

TYPICAL_LENGTH = 2048
EVEN_TILE = 16  # a multiple that leaves no lanes idle
WHILE_ITERATIONS = 16  # assumed for a loop that may exit early
MOST_MATMULS_TO_ENUMERATE = 3
LARGEST_ACCESS = 32 << 20  # bytes; an access that may go out of bounds needs a bounce buffer of its own size

# Approximate cycles, on a core that issues two vector FMAs in each cycle.
PER_BYTE_STREAMED = 0.08
PER_ROW_STREAMED = 80
PER_ELEMENT_PACKED = 0.6
PER_ELEMENT_REFETCHED = 1.0  # reread from its array by a matmul
PER_ELEMENT_TRANSPOSED = 0.4
PER_ELEMENT_SPILLED = 0.25  # for each traversal of a tile that does not fit L2
SPILLS_TO_TRANSPOSE = 4  # into one buffer and out of another, across the rows of both
PER_ELEMENT_SORTED = 16
PER_HORIZONTAL_REDUCTION = 20
PER_LOOP_NEST = 20
UNHIDDEN = 0.5  # the share of streaming that remains if the previous matmul prefetches the tile
NARROW_BLOCK = 1.33  # how much slower a block of one vector is, which waits for its few accumulators
BLOCK_SET_UP = 6  # loading and storing the microkernel's accumulators, counted in steps along K


def has_room_ahead(nbytes: int, machine: Machine) -> bool:
    """Whether the successor of a packed matmul operand can be prefetched, and wait beside it in L2."""
    return nbytes <= machine.l2_bytes // 4


class Scenario:
    """Representative values for a grid's symbols: each tile at its full size, and each loop halfway through."""

    def __init__(self, grid: Op, known: Mapping[Symbol, int], steps: Mapping[Symbol, int]) -> None:
        self.steps = steps
        self.numbers = dict(known)
        self.executions: dict[Block, float] = {}
        self.typical: dict[Size, int] = {}
        self._enter(grid, 1)

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self.typical:
            self.typical[size] = evaluate(size, {symbol: self._number(symbol) for symbol in symbols(size)})
        return self.typical[size]

    def elements(self, value: Value) -> int:
        return math.prod(max(self(size), 1) for size in value.shape)

    def _number(self, symbol: Symbol) -> int:
        if symbol in self.numbers:
            return self.numbers[symbol]
        return min(symbol.high, TYPICAL_LENGTH) if isinstance(symbol.high, int) else TYPICAL_LENGTH

    def _enter(self, op: Op, executions: float) -> None:
        for span, position, tile_size in op.axes:
            start = self(span.start)
            length = max(self(span.stop) - start, 0) or TYPICAL_LENGTH  # bounds that depend on data cancel
            length = min(length, WHILE_ITERATIONS * (span.step or length)) if is_guarded(op) else length
            step = span.step or self.steps[tile_size]  # type: ignore[index]
            step = min(self.steps.get(position, step), length)
            if tile_size and isinstance(span.stop - span.start, int):  # A short last tile has all the overhead.
                step = min(round_up(divide_up(length, divide_up(length, step)), EVEN_TILE), step)
            self.numbers[position] = start + (length - step) // 2
            if tile_size:
                self.numbers[tile_size] = step
            executions *= length / step
        for region in op.regions:
            self.executions[region] = executions
            for inner in region.ops:
                if inner.regions:
                    self._enter(inner, executions)


@dataclass(frozen=True)
class _Term:
    block: Block
    cycles: Callable[[Scenario], float]
    when_spilled: bool = False


class CostModel:
    """The cost of one choice of layouts, under any scenario."""

    def __init__(self, grid: Op, layouts: Layouts, machine: Machine) -> None:
        self.layouts = layouts
        self.machine = machine
        self.blocks = defining_blocks(grid.body)
        self.loop_bodies = {op.body for op in grid.walk() if op.name == "for"}
        self.terms: list[_Term] = []
        self.resident: list[Value] = []  # matmul operands and results, which should fit L2 together
        self.in_scratch: list[Value] = []
        self.packed: set[Value] = set()  # loads in loops, which are packed as they lie
        self.broadcast: set[Value] = set()  # loads that a microkernel reads in place, and prefetches
        self.accessed = [accessed_tile(op) for op in grid.walk() if op.name in ACCESSES]
        self._visit(grid.body)

    def __call__(self, scenario: Scenario) -> float:
        def size_of(values: list[Value]) -> int:
            return sum(scenario.elements(value) * max(value.dtype.itemsize, 4) for value in values)

        spills = size_of(self.resident) > 0.6 * self.machine.l2_bytes
        terms = (term for term in self.terms if spills or not term.when_spilled)
        cycles = sum(scenario.executions[term.block] * term.cycles(scenario) for term in terms)
        largest = max((size_of([value]) for value in self.accessed), default=0)
        return cycles * max(size_of(self.in_scratch) / self.machine.scratch_target, largest / LARGEST_ACCESS, 1)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            for read in self.layouts.reads(op):
                if self.layouts.needs_transpose(read):
                    self._per_element(read.value, PER_ELEMENT_TRANSPOSED)
                    if not source_of(read.value).made_by("load"):
                        self._per_element(read.value, PER_ELEMENT_SPILLED * SPILLS_TO_TRANSPOSE, when_spilled=True)
            if op.name == "dot":
                self._matmul(op)
            elif op.name == "sort":
                self._per_element(op.result, PER_ELEMENT_SORTED)
            elif op.name in ACCESSES:
                self._stream(block, accessed_tile(op))
            elif op.name == "reduce" and self.layouts[op.operands[0]] in op["axes"]:
                self._per_element(op.result, PER_HORIZONTAL_REDUCTION)
            elif is_pointwise(op) and is_tile(op.result):
                self._pointwise(op)
            for region in op.regions:
                self._visit(region)

    def _per_element(self, value: Value, cycles: float, when_spilled: bool = False) -> None:
        self.terms.append(_Term(self.blocks[value], lambda at: at.elements(value) * cycles, when_spilled))

    def _stream(self, block: Block, value: Value) -> None:
        if is_tile(value):
            row, per_element = value.shape[self.layouts[value]], value.dtype.itemsize * PER_BYTE_STREAMED
            per_row = 0 if isinstance(row, int) else PER_ROW_STREAMED

            def cycles(at: Scenario) -> float:
                is_prefetched = value in self.packed and has_room_ahead(at.elements(value) * 4, self.machine)
                alone = at.elements(value) * (per_element + per_row / max(at(row), 1))
                return alone * (UNHIDDEN if is_prefetched or value in self.broadcast else 1)

            self.terms.append(_Term(block, cycles))

    def _idle_lanes(self, length: int) -> float:
        return max(self.machine.lanes / max(length, 1), 1)

    def _pointwise(self, op: Op) -> None:
        value = op.result
        row = value.shape[self.layouts[value]]
        per_element = (6 if op.name in ELEMENTWISE and ELEMENTWISE[op.name].special else 0.7) / self.machine.lanes

        def cycles(at: Scenario) -> float:
            return PER_LOOP_NEST + at.elements(value) * per_element * self._idle_lanes(at(row))

        self.terms.append(_Term(self.blocks[value], cycles))
        self._per_element(value, PER_ELEMENT_SPILLED / 2, when_spilled=True)

    def _matmul(self, op: Op) -> None:
        result, machine, position = op.result, self.machine, self.layouts.vector_operand(op)
        vectors, scalars = op.operands[position], op.operands[1 - position]
        along = self.layouts[result]
        columns, rows, depth = result.shape[along], result.shape[2 * result.rank - 3 - along], op.operands[0].shape[-1]
        width = machine.panel_width(result.dtype)
        lanes = width // machine.unroll
        copied = [vectors]
        transposed = {read.position for read in self.layouts.reads(op) if self.layouts.needs_transpose(read)}
        if 1 - position in transposed or scalars.dtype is not result.dtype or not source_of(scalars).made_by("load"):
            copied.append(scalars)
        if position not in transposed and self.blocks.get(source_of(uncast(vectors))) in self.loop_bodies:
            self.packed.add(source_of(uncast(vectors)))
        per_pass = 4 * PER_BYTE_STREAMED if scalars in copied else PER_ELEMENT_REFETCHED

        def cycles(at: Scenario) -> float:
            n = max(at(columns), 1)
            panels, rest = divmod(round_up(n, lanes), width)
            narrow = (panels * width + rest * NARROW_BLOCK) / n
            steps = (at(depth) + BLOCK_SET_UP) * (1 + 1 / max(at(rows), 1))
            return PER_LOOP_NEST + at.elements(result) * steps * narrow / (2 * machine.lanes)

        def refetches(at: Scenario) -> float:
            """L2 misses: a large copy evicts itself, and scalars are reread for each half of L2 that vectors fill."""
            half, sizes = machine.l2_bytes / 2 / 4, [at.elements(value) for value in copied]
            crowding = sum(min(max(size / half - 0.5, 0), 2) * size for size in sizes) * PER_ELEMENT_PACKED
            return crowding + max(at.elements(vectors) / half - 1, 0) * at.elements(scalars) * per_pass

        def packing(at: Scenario) -> float:
            return at.elements(vectors) * PER_ELEMENT_PACKED if repays_packing(at(rows), at(depth)) else 0

        is_local = self.blocks.get(source_of(vectors)) is self.blocks[result]
        self.terms += [_Term(self.blocks[result], cycles), _Term(self.blocks[result], refetches)]
        self._per_element(result, PER_ELEMENT_SPILLED, when_spilled=True)
        for i, value in enumerate(op.multiplicands):
            if value not in copied:
                self.broadcast.add(source_of(value))
            elif i == position and i not in transposed and is_local and is_plain_load(value, result):
                self.terms.append(_Term(self.blocks[value], packing))
            elif source_of(value).made_by("load") and i not in transposed:  # A transposition packs as it goes.
                self._per_element(value, PER_ELEMENT_PACKED)
        self.in_scratch += [result, *copied]
        self.resident += [result, vectors, scalars]


def cost_models(grid: Op, machine: Machine) -> list[CostModel]:
    """A model for each promising choice of the matmuls to swap; see `vector_axes`."""
    dots = [op for op in grid.walk() if op.name == "dot"]
    if len(dots) <= MOST_MATMULS_TO_ENUMERATE:
        choices = [set(chosen) for count in range(len(dots) + 1) for chosen in itertools.combinations(dots, count)]
    else:
        choices = [set(), set(dots)]
    return [CostModel(grid, Layouts(grid, swapped), machine) for swapped in choices]
