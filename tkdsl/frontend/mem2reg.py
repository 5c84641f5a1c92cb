"""Promotes memory to values (mem2reg), so that an accumulator which `+=` updates need never be stored."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tkdsl.errors import CompileError
from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Block, Function, Op, Tensor, Value
from tkdsl.ir.ops import is_guarded, written_memory
from tkdsl.ir.rewrite import Rewriter


def promote(function: Function, updated: Collection[Value]) -> Function:
    """Promotes those of `updated` that are allocations, and are written only as a whole, and not by a grid within."""
    allocations = (op for op in function.body.walk() if op.name == "alloc" and op.result in updated)
    promoted = [op.result for op in allocations if _can_promote(function, op)]
    return _Promoter(promoted).run(function) if promoted else function


def _is_whole(op: Op) -> bool:
    return op["extent"] == op.operands[0].shape and not any(op["origin"])


def _can_promote(function: Function, alloc: Op) -> bool:
    memory = alloc.result
    uses = [op for op in function.body.walk() if memory in op.operands and op.name != "return"]
    grids = (op for op in function.body.walk() if op.name == "grid" and memory in written_memory(op))
    inner = next((grid for grid in grids if alloc not in grid.walk()), None)
    if inner and alloc.attributes.get("promoted"):
        raise CompileError(
            f"a grid assigns into `{memory.name or 'a tile'}`, but nothing is carried between its iterations",
            next(op.location for op in inner.walk() if op.name == "store" and op.operands[0] is memory),
            "loop with a plain `for`, or store into an array that is made outside all grids",
        )
    if inner or not uses:
        return False
    if alloc["fill"] is None and not (uses[0].name == "store" and {alloc, uses[0]} <= set(function.body.ops)):
        return False  # the interpreter has to see a read of what nothing wrote
    return all(
        op.name in ("load", "store")
        and not (op.attributes.get("padded") or op.attributes.get("bits"))
        and (op.name == "load" or _is_whole(op))
        for op in uses
    )


class _Promoter(Rewriter):
    def __init__(self, promoted: Collection[Value]) -> None:
        super().__init__()
        self.promoted = promoted
        self.contents: dict[Value, Value] = {}  # of the promoted memory that is in scope

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "alloc" and op.result in self.promoted:
            fill = self.const(0 if op["fill"] is None else op["fill"], op.result.dtype)
            self.contents[op.result] = self.full(self.type_of(op.result).shape, fill)
            return op.results
        if op.name == "store" and op.operands[0] in self.contents:
            value = self.contents[op.operands[0]] = self[op.operands[1]]
            value.name = value.name or op.operands[0].name
            return []
        if op.name == "load" and op.operands[0] in self.contents:
            whole = self.contents[op.operands[0]]
            return [whole if _is_whole(op) else self.load(whole, self.mapped(op["origin"]), self.mapped(op["extent"]))]
        if op.name == "return":
            return self.copy(op, [self._stored(x) if x in self.contents else self[x] for x in op.operands])
        if not op.regions:
            return self.copy(op)
        outer, written = dict(self.contents), written_memory(op)
        changed = [memory for memory in outer if memory in written]
        results = self._carry(op, changed) if changed else self.copy(op)
        self.contents = outer | dict(zip(changed, results[len(op.results) :]))
        return results[: len(op.results)]

    def _stored(self, memory: Value) -> Value:
        result = self.value("alloc", [], self.type_of(memory), fill=None)
        result.name = memory.name
        self.store(result, self.contents[memory], [0] * result.rank, result.shape)
        return result

    def _carry(self, op: Op, changed: Sequence[Value]) -> list[Value]:
        """A copy of a loop or branch that also yields the contents of `changed`."""
        entering = [self.contents[memory] for memory in changed]
        if op.name == "if":
            outer, regions = self.contents, []
            for region in op.regions:
                self.contents = dict(outer)
                regions.append(self._region(region, Block(), changed))
            self.location = op.location
            types = [value.type for value in regions[0].yielded]
            return self.add("if", [self[op.operands[0]]], types, regions).results
        axis = self.copy_axis(op.axes[0])
        for old in op.carried:
            self.bind(old, Value(self.type_of(old), old.name))
        added = [Value(Tensor(value.dtype, value.shape), memory.name) for memory, value in zip(changed, entering)]
        self.contents |= zip(changed, added)
        body = self._region(op.body, loop_body([axis], [*(self[old] for old in op.carried), *added]), changed)
        self.location = op.location
        loop = self.loop(axis, [*(self[old] for old in op.operands), *entering], body, is_guarded(op))
        for result, memory in zip(loop.results[len(op.results) :], changed):
            result.name = memory.name
        return loop.results

    def _region(self, old: Block, new: Block, changed: Sequence[Value]) -> Block:
        with self.inside(new):
            self.add("yield", [*self.inline(old), *(self.contents[memory] for memory in changed)])
        return new
