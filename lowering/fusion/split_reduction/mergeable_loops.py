"""Records on a loop how its partial states merge, so that a later pass can split it. See `ir/ops/merges.py`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tkdsl.ir.core import Op, Value, use_counts
from tkdsl.ir.ops import has_side_effects, is_guarded
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.merges import Merge
from tkdsl.ir.ops.scans import Step
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Domain, Node, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Chunk, ReductionLoop, Scope
from tkdsl.lowering.fusion.sizing import Sizing

MANY_CHUNKS = 64  # An outer axis that is longer than this gives enough parts by itself.


def choose_split_axes(scope: Scope, sizing: Sizing) -> Scope:
    """Marks each outermost loop whose iterations may run in any order, and the axis along which to split it."""

    def marked(loop: ReductionLoop) -> ReductionLoop:
        if loop.scans or loop.domain.ordered:
            return loop
        return replace(loop, chunk=Chunk.whole(main_axis(loop, sizing)), is_splittable=True)

    return Scope(list(map(marked, scope.loops)), scope.stores)


def main_axis(loop: ReductionLoop, sizing: Sizing) -> Axis:
    """Returns the axis of `loop` to split into chunks."""
    *outer, last = loop.domain.axes
    if long := next((axis for axis in outer if not sizing.likely_at_most(axis.length, MANY_CHUNKS)), None):
        return long
    if outer and sizing.likely_short(last.length):  # A quantization group is such an axis.
        is_along_rows = not any(axis.whole for node in loop.results.values() for axis in node.axes)
        axes = outer if is_along_rows or not loop.body.stores else loop.domain.axes
        return max(axes, key=lambda axis: sizing.rounded_up(axis.length))
    return last


def online_merge(loop: ReductionLoop, order: Callable[[frozenset[Axis]], tuple[Axis, ...]]) -> tuple[Merge, list[Node]]:
    """Returns the merge of a planned loop, and its parameters. `order` lists the axes that a node's tile has."""
    domain = Domain(loop.domain.parent, [2])
    parts = {state: loop.recurrence.value("final", state, domain) for state in loop.results}
    step = loop.recurrence.step(domain, parts)
    nodes = list(walk(step.new.values(), lambda node: node.domain is domain))
    parameters = [node for node in nodes if node.domain is not domain and node.op != "const"]
    carried = [*step.old.values(), *parameters]
    slots = {node: slot for slot, node in enumerate([*carried, *parts.values()])}
    steps = []
    for node in (node for node in nodes if node not in slots):
        name, value = ("reduce", node.detail.kind) if node.op == "partial" else (node.op, node.number)
        steps.append(Step(name, node.dtype, tuple(slots[operand] for operand in node.operands), value))
        slots[node] = len(slots)
    labels = order(frozenset().union(*(node.axes for node in carried)))
    axes = tuple(tuple(map(labels.index, order(node.axes))) for node in carried)
    identities = tuple(REDUCTIONS[state.kind].identity(state.dtype) for state in loop.results)
    results = tuple(slots[node] for node in step.new.values())
    return Merge(axes, identities, tuple(steps), results, tuple(range(len(carried)))), parameters


def mark_user_loop(loop: Op) -> None:
    """Gives a merge to a loop that the user wrote, if it carries only sums, maxima and minima."""
    effects = (op for op in loop.walk() if has_side_effects(op) and not op.regions)
    if is_guarded(loop) or not all(_stores_own_tile(op, loop) for op in effects):
        return
    uses, count, steps = use_counts(loop.body), len(loop.results), list[Step]()
    for slot, (total, start) in enumerate(zip(loop.body.yielded, loop.carried)):
        kinds = (kind for kind in ("sum", "max", "min") if accumulates(kind, total, start, uses))
        if not (kind := next(kinds, None)):
            return
        reduced = Step("reduce", start.dtype, (count + slot,), kind)
        steps += [reduced, Step(REDUCTIONS[kind].combine, start.dtype, (slot, 2 * count + len(steps)))]
    labels = iter(range(sum(value.rank for value in loop.results)))
    axes = tuple(tuple(next(labels) for _ in value.shape) for value in loop.results)
    identities = tuple(REDUCTIONS[step.value].identity(step.dtype) for step in steps[::2])
    results = tuple(range(2 * count + 1, 4 * count, 2))
    loop.attributes.update(merge=Merge(axes, identities, tuple(steps), results, tuple(range(count))), chunked=True)


def _stores_own_tile(op: Op, loop: Op) -> bool:
    """Whether `op` writes elements that no other iteration of `loop` touches."""
    ((_, position, size),) = loop.axes
    if op.name != "store" or sum(op.operands[0] in other.operands for other in loop.walk()) > 1:
        return False
    return (position.size, size.size if size else None) in zip(op["origin"], op["extent"])


def accumulates(kind: str, total: Value, start: Value, uses: Counter[Value]) -> bool:
    """Whether `total` is `start` combined with other terms, and nothing on the way there has another use."""
    if total is start or uses[total] != 1:
        return uses[total] == 1
    if op := total.made_by(REDUCTIONS[kind].combine):
        return any(accumulates(kind, operand, start, uses) for operand in op.operands)
    if kind == "sum" and (op := total.made_by("sub")):
        return accumulates(kind, op.operands[0], start, uses)
    if (op := total.made_by("for")) and not is_guarded(op):
        i = op.results.index(total)
        inside = accumulates(kind, op.body.yielded[i], op.carried[i], uses)
        return inside and accumulates(kind, op.operands[i], start, uses)
    return False
