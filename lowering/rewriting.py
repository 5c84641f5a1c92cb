"""Small tools that several passes use to inspect and rewrite the IR."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, LoopAxis, Op, Shape, Value


class Uses:
    """Def-use chains: the position of each op of a block, and the ops that use each value."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = list(ops)
        self.position = {op: i for i, op in enumerate(ops)}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in ops:
            for value in op.free_values() if op.regions else dict.fromkeys(op.operands):
                self.users[value].append(op)

    def last_use(self, value: Value) -> int:
        return max(map(self.position.__getitem__, self.users[value]), default=0)


def source_of(value: Value, *names: str) -> Value:
    """Follows `value` back through the first operands of ops with these names."""
    while op := value.made_by(*names):
        value = op.operands[0]
    return value


def expand_ops(block: Block, expand: Callable[[Op], list[Op]]) -> None:
    """Replaces each op with the ops that `expand` returns for it, in place and innermost first."""
    ops: list[Op] = []
    for op in block.ops:
        for region in op.regions:
            expand_ops(region, expand)
        ops += expand(op)
    block.ops = ops


def positions_along(builder: Builder, shape: Shape, axis: int) -> Value:
    """Returns an array of this shape in which each element is its own index along `axis`."""
    return builder.arrange(builder.iota(0, shape[axis]), [0 if i == axis else None for i in range(len(shape))], shape)


def start_on_multiples(loop: Op, axis: LoopAxis, unit: int) -> None:
    """Leaves the scheduler only tile sizes that are multiples of `unit`, for one axis of a loop or a grid."""
    i = [other.position for other in loop.axes].index(axis.position)
    ranges = list(loop["ranges"])
    ranges[i] = replace(ranges[i], multiple_of=math.lcm(ranges[i].multiple_of, unit))
    loop.attributes["ranges"] = tuple(ranges)
    loop.axes[i].bound()
