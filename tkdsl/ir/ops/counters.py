"""Counters in global memory, through which the blocks of one launch order their work.

They lie in a uint32 vector that the kernel allocates, and each is 0 when a launch starts. A block uses a counter as a
whole: its computing threads meet, and then share the answer, an int64 scalar. What a block has written before it
changes a counter is visible to a block that later reads the counter.
"""

from __future__ import annotations

from tkdsl.ir.core import INDEX, Block, Memory, Op, Stage, Value
from tkdsl.ir.dtypes import uint32
from tkdsl.ir.ops import OPS, Effect, OpDef

COUNTER_OPS = ("fetch_add", "signal", "await", "await_count")
_USERS = (*COUNTER_OPS, "take_ticket")


def counters_in(scope: Block | Op) -> list[Value]:
    return list(dict.fromkeys(op.operands[0] for op in scope.walk() if op.name in _USERS or is_flagged(op)))


def is_flagged(op: Op) -> bool:
    """Whether a gather or scatter passes words between blocks, which needs no fence and orders nothing else.

    Each word has an even index among the counters, and the next one is its flag. A scatter sets both at once, and a
    gather waits for the flag, unless the index is negative.
    """
    return "flagged" in op.attributes


def _fits(op: Op, operands: int, results: int) -> bool:
    counters, *others = op.operands
    is_vector = isinstance(counters.type, Memory) and (counters.dtype, counters.rank) == (uint32, 1)
    are_scalars = all(value.type == INDEX for value in (*others, *op.results))
    return is_vector and are_scalars and (len(others), len(op.results)) == (operands, results)


# {at}: adds 1 to that counter, and gives what it held before. It releases and acquires.
OPS["fetch_add"] = OpDef(lambda op: _fits(op, 0, 1), Effect.ORDERED)
# {at}: sets that counter to the second operand. It releases.
OPS["signal"] = OpDef(lambda op: _fits(op, 1, 0), Effect.ORDERED)
# {at}: waits until that counter is not 0, and gives it. It acquires. Only a block that has started may be waited for.
OPS["await"] = OpDef(lambda op: _fits(op, 0, 1), Effect.ORDERED)
# {at}: waits until that counter is at least the second operand. It acquires. With a {relay} of another counter and a
# limit, it may meanwhile raise that counter to what it sees, or to the limit if that is less or it waits for nothing.
OPS["await_count"] = OpDef(lambda op: _fits(op, 1, 0), Effect.ORDERED)
# The host zeroes the counters, in order with its launches.
OPS["clear"] = OpDef(lambda op: _fits(op, 0, 0), Effect.ORDERED, stages=frozenset({Stage.SCHEDULED}))
