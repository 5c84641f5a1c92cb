"""Settles what the host does for the device: the layout of the arrays that it allocates, and scalar arithmetic."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Memory, Op, Type, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import is_pure
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, minimum, substitute, symbols


def describe_allocations(function: Function, assumptions: Assumptions) -> Function:
    """An allocation is contiguous; whether its rows are aligned depends on its last size.

    A signature that assumes nothing of an argument is meant for any sizes, and so assumes nothing of them either.
    """
    memories = [value.type for value in function.parameters if isinstance(value.type, Memory) and value.rank]
    return _Describer(assumptions, assumptions.for_call or all(type.aligned for type in memories)).run(function)


class _Describer(Rewriter):
    def __init__(self, assumptions: Assumptions, may_assume: bool) -> None:
        super().__init__()
        self.assumptions, self.may_assume = assumptions, may_assume

    def type_of(self, old: Value) -> Type:
        type = super().type_of(old)
        if not (isinstance(type, Memory) and old.producer and type.rank):
            return type
        unit = VECTOR_BYTES // type.dtype.itemsize
        last = type.shape[-1]
        one_row = all(size == 1 for size in type.shape[:-1])
        aligned = (
            self.may_assume
            and (one_row or self._likely_zero(last % unit))
            and not self._likely_zero(minimum(*type.shape))
        )
        return replace(type, contiguous=type.rank - 1, aligned=aligned)

    def _likely_zero(self, size: Size) -> bool:
        """Guarded for a call. For a signature, the answer becomes one of the assumptions that the header lists."""
        return self.assumptions.is_at_most(size, 0)


def equate_lengths(function: Function, assumptions: Assumptions) -> Function:
    """Where a loop's end follows one array's length and it walks another, specialise on the two being equal.

    Its last tile then ends where the array does, and TMA can pad it.
    """
    same: dict[Symbol, Size] = {}
    for loop in (op for op in function.body.walk() if op.name == "for" and assumptions.for_call):
        (axis,), products = loop.axes, any(op.name == "dot" for op in loop.walk())
        loads = (op for op in loop.walk() if op.name == "load" and products)
        walked = {
            size for op in loads for at, size in zip(op["origin"], op.operands[0].shape) if at == axis.position.size
        }
        ends = symbols(axis.range.stop)
        ends += [symbol for end in ends for symbol in symbols(end.high or 0)]  # such as another tile's size
        for length, end in itertools.product(filter(None, map(as_symbol, walked)), ends):
            a, b = (substitute(symbol.size, same) for symbol in (length, end))
            if (
                a != b
                and {length, end} <= set(function.sizes)
                and assumptions.is_at_most(a - b, 0)
                and assumptions.is_at_most(b - a, 0)
            ):
                merged = {symbols(a)[0]: b}
                same = {symbol: substitute(size, merged) for symbol, size in same.items()} | merged
    return Rewriter(sizes=same).run(function) if same else function


def hoist_scalars(block: Block) -> None:
    """Scalars that are the same for a whole grid are worked out once, on the host, and passed in."""
    ops: list[Op] = []
    for op in block.ops:
        if op.name == "grid":
            ops += _take_invariant(op.body, set())
        else:
            for region in op.regions:
                hoist_scalars(region)
        ops.append(op)
    block.ops = ops


def _take_invariant(block: Block, varying: set[Value]) -> list[Op]:
    varying.update(block.arguments)
    taken, kept = [], []
    for op in block.ops:
        if is_pure(op) and not op.result.rank and varying.isdisjoint(op.inputs()):
            taken.append(op)
        else:
            taken += [inner for region in op.regions for inner in _take_invariant(region, varying)]
            varying.update(op.results)
            kept.append(op)
    block.ops = kept
    return taken
