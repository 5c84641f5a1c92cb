"""Finds the materialization points, where one launch ends and the next begins, that the ops alone decide."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.assumptions import TYPICAL_TILE
from tkdsl.ir.core import Op, Value
from tkdsl.lowering.fusion.cost_model.array_costs import ArrayCosts, duration
from tkdsl.lowering.fusion.partition.arrays import REDUCING_OPS, Arrays, is_elementwise

MAX_REDUCTIONS = 12  # in one launch
LONGEST_CHAIN = 1500


def best_to_store(value: Value, users: Mapping[Value, Sequence[Value]], kept: set[Value], arrays: Arrays) -> Value:
    """Returns the end of the elementwise epilogue that all uses of `value` pass through, stopping before `kept`.

    A mask made from positions is left to the readers, whose sweeps it shortens, unless the dtype narrows after it.
    """
    best, size, is_masked = value, arrays.volume(value), False
    waiting = {user: arrays.position[user] for user in users.get(value, ())}
    frontier = sorted((position, user) for user, position in waiting.items())
    while frontier and value not in kept:
        _, user = heapq.heappop(frontier)
        op = arrays.definitions[user]
        in_place = is_elementwise(op) or op.name in ("arrange", "reshape")
        if not in_place or user in kept or user in arrays.stored or arrays.volume(user) != size:
            break
        merges = op.name == "reshape" and user.rank < op.operands[0].rank
        is_masked |= op.name == "where" and op.operands[0] in arrays.positional
        saved = best.dtype.itemsize - user.dtype.itemsize
        if not frontier and (is_elementwise(op) or merges) and (saved > 0 if is_masked else saved >= 0):
            best = user
        for later in users.get(user, ()):
            if later not in waiting:
                waiting[later] = arrays.position[later]
                heapq.heappush(frontier, (waiting[later], later))
    return best


def materialization_points(
    values: Sequence[Value], users: Mapping[Value, Sequence[Value]], kept: set[Value], costs: ArrayCosts, in_grid: bool
) -> Iterator[tuple[Value, str]]:
    """Yields the arrays to store so that no launch grows without bound, which also keeps planning time linear.

    `values` are in program order. The caller stores each array that is yielded before the next is looked for.
    """
    arrays = costs.arrays
    live: dict[Value, _Work] = {}
    for value in values:
        op = arrays.definitions[value]
        if not (arrays.sizing.chip.fuses or in_grid) and value in users and costs.is_kernel(value):
            yield value, "fusion is off"
        if op.name == "reshape" and arrays.is_pending(op.operands[0]) and _regroups(op, arrays):
            yield op.operands[0], "it is reshaped in a way that tiles cannot follow"
        if op.name == "take" and not in_grid and _spreads_a_table(op, costs):
            yield op.operands[0], "it is a small table, which is then looked up many times"
        if "of_groups" in op.attributes and not in_grid and value in users:
            yield value, "one worker selects a row's groups, and all can share the work before and after that"
        is_guard = "range_guard" in op.attributes and not in_grid
        if is_guard and costs.elements(value) < TYPICAL_TILE * arrays.sizing.chip.workers:
            yield value, "it keeps a reordered product in range, and both sweeps have to be split to fill the machine"
        while op.name == "dot" and not in_grid and (found := _inner_matmul(op, costs)):
            matmul, operand, wasted = found
            reason = f"every tile of the next matmul would compute it again, for a predicted {duration(wasted)} more"
            yield _elementwise_operand(matmul, operand, arrays) or best_to_store(matmul, users, kept, arrays), reason
        sources = [live[operand] for operand in op.operands if operand in live and arrays.is_pending(operand)]
        own = {op} if op.name in REDUCING_OPS else ()
        work = _Work(frozenset(own).union(*(x.ops for x in sources)), 1 + max((x.depth for x in sources), default=0))
        for operand in (operand for operand in op.operands if users[operand][-1] is value):
            live.pop(operand, None)
        if value not in users or not arrays.is_pending(value):
            continue
        live[value] = work
        if work.fullness < 1 or not is_elementwise(op):
            continue
        # Prefer a point where this is the only live array of the fused work, but stop waiting at twice the limit.
        tied = [v for v, other in live.items() if v is value or not other.ops.isdisjoint(work.ops)]
        if (len(tied) == 1 or work.fullness >= 2) and all(map(costs.is_worth_its_memory, tied)):
            for point in tied:
                del live[point]
                yield point, "enough work has been fused into one launch"


class _Work(NamedTuple):
    """What has been fused into an array so far: its reductions, and its longest chain of ops."""

    ops: frozenset[Op]
    depth: int

    @property
    def fullness(self) -> float:
        return max(len(self.ops) / MAX_REDUCTIONS, self.depth / LONGEST_CHAIN)


def _spreads_a_table(take: Op, costs: ArrayCosts) -> bool:
    """Whether it spreads a reduced table of flags or ids over whole tiles, as a block mask is."""
    table, arrays = take.operands[0], costs.arrays
    is_reduced = not table.dtype.is_float and arrays.is_pending(table) and arrays.has_reduction(table)
    return is_reduced and costs.elements(take.result) >= TYPICAL_TILE * costs.elements(table)


def _inner_matmul(dot: Op, costs: ArrayCosts) -> tuple[Value, Value, float] | None:
    """Finds a matmul that costs more to repeat in the tiles of `dot` than to store, even if they are the widest.

    Returns it with the operand that it becomes and the time lost. The search would find it too, but far more slowly.
    """
    arrays, sizing = costs.arrays, costs.sizing
    for operand, width in zip(dot.operands, (dot.result.shape[-1], dot.result.shape[-2])):
        for value in reversed(arrays.upstream([operand])):
            if arrays.definitions[value].name == "dot" and arrays.volume(value) == arrays.volume(operand):
                is_short = sizing.likely_short(width) or sizing.likely_short(dot.operands[0].shape[-1])
                if is_short or sizing.likely_at_most(width, sizing.chip.widest_head):
                    continue  # A block may hold it on chip.
                wasted = (sizing.typical(width) / sizing.chip.longest_matmul_axis - 1) * costs.alone(value)
                if wasted > costs.storing(value):
                    return value, operand, wasted
    return None


def _elementwise_operand(matmul: Value, operand: Value, arrays: Arrays) -> Value | None:
    """Returns `operand` if it is an elementwise epilogue of `matmul`. Storing it saves applying that in each tile."""
    while (op := arrays.definitions[operand]).name == "arrange":
        operand = op.operands[0]
    made = {matmul}
    for value in arrays.upstream([operand]):
        if not made.isdisjoint((op := arrays.definitions[value]).operands):
            if not (is_elementwise(op) or op.name == "arrange"):
                return None
            made.add(value)
    return operand


def _regroups(op: Op, arrays: Arrays) -> bool:
    """Whether a reshape splits a merged axis at a point that is not a boundary between its sub-axes."""
    for before, after in () if "block" in op.attributes else arrays.groups(op):
        sub_axes = [n for axis in before for n in arrays.dimensions(op.operands[0])[axis].sub_axes if n != 1]
        lengths = [op.result.shape[axis] for axis in after if op.result.shape[axis] != 1]
        tails = (math.prod(sub_axes[i:]) for i in range(len(sub_axes)))
        if len(sub_axes) > 1 and len(lengths) > 1 and lengths[-1] not in tails and not arrays.shares(op, before, after):
            return True
    return False
