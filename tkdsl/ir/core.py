"""Types, values, ops, blocks and functions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple, Protocol, cast

from tkdsl.errors import Location
from tkdsl.ir import sizes
from tkdsl.ir.dtypes import DType, int64
from tkdsl.ir.layouts import Layout, SharedLayout, block_rows
from tkdsl.ir.records import record, sizes_in
from tkdsl.ir.sizes import Size, Symbol

Shape = tuple[Size, ...]
MATMULS = ("dot", "mma", "warp_mma")  # with an accumulator in registers


class Stage(Enum):
    ARRAY = "array"  # whole arrays and the user's loops; the last tile is really shorter
    TILE = "tile"  # every value has a static shape, and padding is masked where it would be seen
    SCHEDULED = "scheduled"  # layouts, shared memory, roles and channels


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        assert all(isinstance(size, int) for size in self.shape), self.shape
        return cast(tuple[int, ...], self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.static_shape) * self.dtype.itemsize


@record
@dataclass(frozen=True)
class Tensor(Type):
    """An immutable array; a scalar if it has no axes."""

    layout: Layout | None = None


@record
@dataclass(frozen=True)
class Memory(Type):
    """An argument or allocation, with what the compiler may assume of its strides.

    `contiguous` is the axis of stride 1. `aligned` says that the array is not empty, and that its base and its
    other strides are positive multiples of 16 bytes.
    """

    contiguous: int | None = None
    aligned: bool = False


@record
@dataclass(frozen=True)
class Shared(Type):
    """A tile in a GPU block's shared memory."""

    layout: SharedLayout = field(default=SharedLayout((), 0))

    def halved(self, axis: int) -> Shared:
        return replace(self, shape=tuple(n // 2 if i == axis else n for i, n in enumerate(self.shape)))


@record
@dataclass(frozen=True)
class TensorMemory(Shared):
    """A matrix in a GPU block's tensor memory. The first axis of its layout's `order` lies along the lanes.

    Its blocks of `block_rows` follow each other along the columns, and narrow elements share a column's word.
    """

    @property
    def block_rows(self) -> int:
        return block_rows(self.static_shape[self.layout.order[0]])

    @property
    def row_words(self) -> int:
        return self.static_shape[self.layout.order[1]] * self.dtype.itemsize // 4

    @property
    def columns(self) -> int:
        return self.nbytes // (4 * self.block_rows)


INDEX = Tensor(int64)


class Value(Symbol):
    """Defined once, by an op or as an argument of a block. An int64 scalar may also stand as a symbol in sizes."""

    def __init__(self, type: Type, name: str = "") -> None:
        super().__init__(name)
        self.type = type
        self.producer: Op | None = None  # None for parameters, sizes and block arguments

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def made_by(self, *names: str) -> Op | None:
        return self.producer if self.producer and self.producer.name in names else None

    def __repr__(self) -> str:
        return f"%{self.name or self.order[0]}: {self.dtype.short}{list(self.shape)}"


@record
@dataclass(frozen=True)
class Range:
    """The iterations of one loop axis. A `tiled` one also yields each tile's size, and may leave `step` open."""

    start: Size
    stop: Size
    step: int | None = 1
    tiled: bool = False
    multiple_of: int = 1

    @property
    def trips(self) -> Size:
        """The trip count: the number of iterations."""
        assert self.step is not None
        return sizes.maximum(sizes.ceil_divide(self.stop - self.start, self.step), 0)


class LoopAxis(NamedTuple):
    range: Range
    position: Value
    tile_size: Value | None

    def __hash__(self) -> int:
        """Its position tells it from any other, and is far quicker to hash than its range."""
        return hash(self.position)

    def bound(self) -> None:
        """Set the ranges of the induction variable and the tile size."""
        start, stop, step = self.range.start, self.range.stop, self.range.step
        self.position.low, self.position.high = start, stop - 1
        self.position.divisor = math.gcd(sizes.divisor(start), step or self.range.multiple_of)
        if self.tile_size:
            left = stop - self.position.size
            self.tile_size.low, self.tile_size.high = 1, sizes.minimum(left, step) if step else left


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def walk_with_loops(self, loops: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
        """Each op with the loops and grids that enclose it, outermost first."""
        for op in self.ops:
            yield op, loops
            for region in op.regions:
                yield from region.walk_with_loops((*loops, op) if op.axes else loops)

    def blocks(self) -> list[Block]:
        """This block and all those within it."""
        return [self, *(region for op in self.walk() for region in op.regions)]

    def defined(self) -> list[Value]:
        """Its arguments and its ops' results, but not those of the blocks within."""
        return [*self.arguments, *(value for op in self.ops for value in op.results)]

    @property
    def yielded(self) -> list[Value]:
        """The values that a body of `for` or `if` yields, or that the function returns."""
        return self.ops[-1].operands


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    attributes: dict[str, Any]
    results: list[Value]
    regions: list[Block] = field(default_factory=list)
    location: Location | None = None

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self
        if span := self.attributes.get("within"):  # The result is known to be one of this range's positions.
            LoopAxis(span, self.result, None).bound()

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"{self.results} = {self.name} {self.operands} {self.attributes}"

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def body(self) -> Block:
        return self.regions[0]

    @property
    def axes(self) -> list[LoopAxis]:
        """The axes of a `grid` or `for`; other ops have none."""
        if not (ranges := self.attributes.get("ranges")):
            return []
        arguments = iter(self.body.arguments if self.regions else ())
        return [LoopAxis(span, next(arguments), next(arguments) if span.tiled else None) for span in ranges]

    @property
    def carried(self) -> list[Value]:
        """The arguments of a `for` body that match its operands and results."""
        return self.body.arguments[len(self.body.arguments) - len(self.results) :]

    @property
    def multiplicands(self) -> list[Value]:
        """A and B, of a matmul that computes `A @ B + C`."""
        return self.operands[:2]

    @property
    def accumulator(self) -> Value | None:
        """C, if this is a matmul that has one."""
        return self.operands[2] if self.name in MATMULS and len(self.operands) > 2 + len(self.extras) else None

    @property
    def extras(self) -> list[Value]:
        """A matmul's last operands: the metadata or the scales of its encoded multiplicands."""
        return self.operands[-len(windows) :] if (windows := self.attributes.get("windows")) else []

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            yield from region.walk()

    def symbols(self) -> list[Value]:
        """The values that this op's attributes and result shapes mention."""
        found = sizes_in((*self.attributes.values(), *[result.shape for result in self.results]))
        return cast("list[Value]", [symbol for size in found for symbol in sizes.symbols(size)])

    def inputs(self) -> list[Value]:
        return [*self.operands, *self.symbols()]

    def free_values(self) -> list[Value]:
        """Everything that this op and its regions take from outside."""
        inside = {v for op in self.walk() for v in (*op.results, *(a for r in op.regions for a in r.arguments))}
        return list({value: None for op in self.walk() for value in op.inputs() if value not in inside})


class Note(Protocol):
    """Something that a pass did, for the report. `str` tells it to a person."""

    def to_dict(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class Function:
    """A kernel. `checks` holds its assertions, which read only `sizes` and scalar parameters."""

    name: str
    parameters: list[Value]
    sizes: list[Value]
    checks: Block
    body: Block
    stage: Stage = Stage.ARRAY
    location: Location | None = None
    notes: list[Note] = field(default_factory=list)
    in_batches: bool = False  # whether many calls share each launch, so that none need fill the machine alone

    def grids(self) -> list[Op]:
        """The outermost grids: each is one launch."""

        def within(block: Block) -> list[Op]:
            found = []
            for op in block.ops:
                found += [op] if op.name == "grid" else [grid for region in op.regions for grid in within(region)]
            return found

        return within(self.body)


def use_counts(block: Block) -> Counter[Value]:
    return Counter(value for op in block.walk() for value in op.inputs())
