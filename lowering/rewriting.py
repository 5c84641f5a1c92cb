"""Small tools that several passes use to inspect and rewrite the IR."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, LoopAxis, Op, Shape, Value
from tkdsl.ir.sizes import Compound, Size, Symbol, of_atom, symbols, terms

SIZE_OPERATORS = {"min": "minimum", "div": "floordiv", "mul": "mul"}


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


def evaluated(builder: Builder, size: Size, arrays: Mapping[Symbol, Value]) -> Value:
    """Emits `size` element by element, with `arrays` of one shape in the place of some of its symbols."""
    parts = []
    for atom, k in terms(size):
        if arrays.keys().isdisjoint(symbols(of_atom(atom))):
            continue
        size -= of_atom(atom) * k
        if isinstance(atom, Compound):
            operator = functools.partial(builder.elementwise, SIZE_OPERATORS[atom.operator])
            part = functools.reduce(operator, [evaluated(builder, argument, arrays) for argument in atom.arguments])
        else:
            part = arrays[atom]
        parts.append(part if k == 1 else builder.elementwise("mul", part, builder.index(k)))
    if size != 0 or not parts:
        parts.append(builder.index(size))
    return functools.reduce(functools.partial(builder.elementwise, "add"), parts)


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
