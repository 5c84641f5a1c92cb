"""Small questions about values and ops that the CPU passes share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tkdsl.ir.core import Block, Memory, Op, Tensor, Value
from tkdsl.ir.ops import OPS, AxisMap, axis_map, window_axes


def is_tile(value: Value) -> bool:
    return isinstance(value.type, Tensor) and value.rank > 0


def is_pointwise(op: Op) -> bool:
    """`group` joins neighbours along one axis into 32-bit words, for a dot instruction. Only the CPU has it."""
    return op.name == "group" or OPS[op.name].elementwise


def operand_axes(op: Op) -> AxisMap:
    return [tuple(range(op.result.rank))] if op.name == "group" else axis_map(op)


def source_of(value: Value) -> Value:
    """What `value` rearranges, or `value` itself."""
    while op := value.made_by("arrange"):
        value = op.operands[0]
    return value


def is_broadcast(value: Value) -> bool:
    op = value.made_by("arrange")
    repeats = op is not None and any(axis is None and size != 1 for axis, size in zip(op["axes"], value.shape))
    return repeats or (op is not None and is_broadcast(op.operands[0]))


def contiguous_axis(memory: Value) -> int | None:
    assert isinstance(memory.type, Memory)
    return memory.rank - 1 if memory.made_by("alloc") and memory.rank else memory.type.contiguous


def contiguous_tile_axis(access: Op) -> int | None:
    """The axis of a loaded or stored tile along which its memory is contiguous."""
    axes, contiguous = window_axes(access), contiguous_axis(access.operands[0])
    return axes.index(contiguous) if contiguous in axes else None


def accessed_tile(access: Op) -> Value:
    return access.result if access.name == "load" else access.operands[1]


def blocks_in(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for region in op.regions:
            yield from blocks_in(region)


def defining_blocks(body: Block) -> dict[Value, Block]:
    return {
        value: block
        for block in blocks_in(body)
        for value in (*block.arguments, *(result for op in block.ops for result in op.results))
    }


def insert_after_definitions(body: Block, added: Mapping[Value, Sequence[Op]]) -> None:
    """Place each list of ops right after its value is defined, and so outside the loops that do not change it."""

    def following(values: Sequence[Value]) -> list[Op]:
        return [op for value in values for new in added.get(value, ()) for op in (new, *following(new.results))]

    for block in list(blocks_in(body)):
        block.ops = following(block.arguments) + [new for op in block.ops for new in (op, *following(op.results))]
