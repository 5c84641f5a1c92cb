"""Small questions about values and ops that the CPU passes share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tkdsl.ir.analysis.constant_tables import ConstantTables
from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.core import Block, Memory, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.ops import INDEXED, OPS, AxisMap, axis_map, window_axes
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import at_most, minimum
from tkdsl.lowering.cpu.vectorize.contiguity import dense_axis, index_runs

WRITES = ("store", "scatter")
ACCESSES = ("load", "gather", "outer_gather", *WRITES)
SHORTEST_VECTOR = 4
FEW_ROWS = 12  # of a matmul: two blocks of the microkernel
MOST_STREAMS = 16
PER_GATHER = 6  # instructions, if its indices are contiguous


def is_tile(value: Value) -> bool:
    return isinstance(value.type, Tensor) and value.rank > 0


def is_pointwise(op: Op) -> bool:
    """Whether each element of the result can be computed independently of the others.

    Only the CPU has `unpack`, and `group`, which packs adjacent elements into 32-bit words for a dot instruction.
    """
    return op.name in ("group", "unpack", "gather", "take") or OPS[op.name].elementwise


def instructions(op: Op) -> int:
    """The approximate number of instructions that a pointwise op takes for each vector."""
    if op.name in INDEXED:
        return PER_GATHER
    is_special = op.name in ELEMENTWISE and ELEMENTWISE[op.name].special
    return (12 if is_special else 1) * max(op.operands[-1].dtype.itemsize // 4, 1)


def operand_axes(op: Op) -> AxisMap:
    """Maps operand axes to result axes. The source of a gather, take or scatter has no axes that correspond."""
    if op.name not in ("group", "unpack", "scan", "sort", *INDEXED):
        return axis_map(op)
    return [() if op.name in INDEXED and i == 0 else tuple(range(x.rank)) for i, x in enumerate(op.operands)]


def source_of(value: Value) -> Value:
    """What `value` rearranges, or `value` itself."""
    while op := value.made_by("arrange"):
        value = op.operands[0]
    return value


def uncast(value: Value) -> Value:
    while op := value.made_by("cast"):
        value = op.operands[0]
    return value


def is_broadcast(value: Value) -> bool:
    op = value.made_by("arrange")
    repeats = op is not None and any(axis is None and size != 1 for axis, size in zip(op["axes"], value.shape))
    return repeats or (op is not None and is_broadcast(op.operands[0]))


def is_plain_load(operand: Value, product: Value) -> bool:
    """Whether a matmul could read this operand from its array, with no conversion."""
    return bool(source_of(operand).made_by("load")) and operand.dtype is product.dtype and not is_broadcast(operand)


def repays_packing(rows: int, depth: int) -> bool:
    """Whether a matmul uses its vectors often, or takes them from more rows of an array than stream well at once."""
    return rows > FEW_ROWS or depth > MOST_STREAMS


def contiguous_axis(memory: Value) -> int | None:
    assert isinstance(memory.type, Memory)
    return memory.rank - 1 if memory.made_by("alloc") and memory.rank else memory.type.contiguous


def contiguous_tile_axis(access: Op) -> int | None:
    """The axis of the tile that an op in `ACCESSES` reads or writes, along which its memory is contiguous."""
    if access.name == "outer_gather":
        return int(access["along"])
    contiguous = contiguous_axis(access.operands[0])
    if access.name in INDEXED:
        return indexed_contiguous_axis(access, contiguous)
    axes = window_axes(access)
    return axes.index(contiguous) if contiguous in axes else None


def indexed_contiguous_axis(op: Op, source_axis: int | None) -> int | None:
    """The tile axis along which an op in `INDEXED` accesses nearly contiguous elements of `source_axis`."""
    axes = reversed(range(accessed_tile(op).rank if source_axis is not None else 0))
    return next((axis for axis in axes if dense_axis(index_runs(op, axis, SHORTEST_VECTOR)) == source_axis), None)


def repeats_along(op: Op, axis: int) -> bool:
    """Whether the indices of an op in `INDEXED` are uniform along this axis of its tile."""
    return all(run and run.is_uniform for run in index_runs(op, axis, SHORTEST_VECTOR))


def is_indirect(op: Op) -> bool:
    """Whether data selects the elements that an op in `INDEXED` accesses."""
    sources = backward_slice(indices_of(op), inputs=operands_of)
    return any(value.made_by("load", "gather") or (value.rank and not value.producer) for value in sources)


def stays_inside(op: Op, axis: int | None, width: int) -> bool:
    """Whether every vector of a `take` with constant indices reads only within its source's buffer."""
    if op.name != "take" or axis is None or op.result.type.static_shape[axis] % width:
        return False
    source, constants = op.operands[0], ConstantTables()
    kept = () if source_of(source).made_by("load") else op.attributes.get("kept", ())
    for i, index in enumerate(indices_of(op), -source.rank):
        table, limit = constants.of(index), source.shape[i] if i in kept else op["limits"][i]
        if table is None or table.min() < 0 or not at_most(int(table.max()) + 1, minimum(limit, source.shape[i])):
            return False
    return True


def accessed_tile(access: Op) -> Value:
    return access.result if access.results else access.operands[1]


def stored_extents(write: Op) -> Shape:
    return write["extent"] if write.name == "scatter" else tuple(write["extent"][axis] for axis in window_axes(write))


def defining_blocks(body: Block) -> dict[Value, Block]:
    return {value: block for block in body.blocks() for value in block.defined()}


def definition_order(grid: Op) -> dict[Value, int]:
    """Numbers the values in program order."""
    return {
        value: number
        for number, op in enumerate(grid.walk())
        for value in (*op.results, *(argument for region in op.regions for argument in region.arguments))
    }


def new_cast(value: Value, dtype: DType) -> Op:
    return Op("cast", [value], {}, [Value(Tensor(dtype, value.shape), value.name)])


def insert_after_definitions(body: Block, added: Mapping[Value, Sequence[Op]]) -> None:
    """Inserts each list of ops right after its value's definition, and so outside loops in which it is invariant."""

    def following(values: Sequence[Value]) -> list[Op]:
        return [op for value in values for new in added.get(value, ()) for op in (new, *following(new.results))]

    for block in body.blocks():
        block.ops = following(block.arguments) + [new for op in block.ops for new in (op, *following(op.results))]
