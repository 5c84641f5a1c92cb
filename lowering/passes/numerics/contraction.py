"""FMA contraction: decides which multiplications fuse with the addition that reads them, and so are not rounded.

Only the terms of sums do, since a sum is free to differ from NumPy's in its last bits. Anywhere else, a value that is
computed twice could be rounded in one place and not in the other, and `y - y.max()` would miss 0. The back ends spell
every other multiplication and addition so that LLVM, NVVM and ptxas cannot contract them.
"""

from __future__ import annotations

from collections.abc import Iterator

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice, operands_of
from tkdsl.ir.core import Block, Op, Value, use_counts
from tkdsl.lowering.passes.dce import remove_dead_code


def contractions(block: Block) -> dict[Op, Value]:
    """Maps each sum reduction or running-sum update that can absorb a multiplication to that product."""
    uses, found = use_counts(block), {}
    for op in block.walk():
        for reader in _summing_ops(op):
            for term in reader.operands:
                if term.made_by("mul") and uses[term] == 1 and _may_fuse(term):
                    found[reader] = term
    return found


def _may_fuse(term: Value) -> bool:
    """Scalars are excluded: they may steer control flow, on which all warp roles must agree."""
    return term.rank > 0 and term.dtype.is_float and not term.dtype.is_narrow_float


def _summing_ops(op: Op) -> Iterator[Op]:
    if (op.name == "reduce" and op["kind"] == "sum") or "running" in op.attributes:
        yield op
    elif op.name == "for":
        yield from running_sum_updates(op)


def running_sum_updates(loop: Op) -> Iterator[Op]:
    for carried, updated in zip(loop.carried, loop.body.yielded):
        yield from _additions_to(carried, updated, loop.body)


def _additions_to(carried: Value, updated: Value, body: Block) -> Iterator[Op]:
    """Returns the additions through which `carried`, perhaps scaled, becomes `updated`."""
    running = forward_slice([carried], body.ops, lambda op: op.name in ("add", "mul", "where"), operands_of)
    steps = [op for op in body.ops if op.name in ("add", "where") and op.result in running]
    needed = backward_slice([updated], steps, inputs=operands_of)
    return (op for op in steps if op.name == "add" and op.result in needed)


def contract(consumer: Block) -> None:
    """Turns the updates of running sums into `fma` ops. The code generator fuses those inside a reduction."""
    fused = {op: term for op, term in contractions(consumer).items() if op.name == "add"}
    for op, term in fused.items():
        assert term.producer is not None
        op.name, op.operands = "fma", [*term.producer.operands, *(x for x in op.operands if x is not term)]
    remove_dead_code(consumer)
