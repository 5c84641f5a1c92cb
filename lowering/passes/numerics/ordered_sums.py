"""Finds the sums that have to come out the same, to the last bit, in a forward function and in its gradient.

A `dot` or `reduce` with the attribute `ordered` adds its terms in an order that does not depend on the launch it is in.
"""

from __future__ import annotations

from collections.abc import Collection

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Op, Value


def rounds_by_order(op: Op) -> bool:
    """Whether the result's last bits depend on the order of its terms."""
    if op.name == "scan":
        return any(step.name in ("add", "sub", "mul", "div") and step.dtype.is_float for step in op["combine"].steps)
    adds = op.name == "dot" or (op.name == "reduce" and op["kind"] in ("sum", "prod"))
    return adds and op.result.dtype.is_float


def sums_under_extremes(saved: Collection[Value], recomputed: Collection[Op]) -> list[Op]:
    """Returns recomputed sums that feed a saved maximum. One changed bit in a large `x` overflows `exp(x - top)`."""
    extremes = (op for value in saved if (op := value.made_by("reduce", "topk")) and not rounds_by_order(op))
    roots, ends = [op.operands[0] for op in extremes], set(saved)
    sources = reachable(roots, lambda x: x.producer.operands if x.producer and x not in ends else ()) - ends
    return [op for value in sources if (op := value.producer) and op in recomputed and rounds_by_order(op)]
