"""Uniformity analysis: finds the values that differ between the items of a batch, and the ops that diverge on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tkdsl.ir.analysis.dependence import direct_inputs
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import WINDOWED, written_memory
from tkdsl.ir.sizes import symbols

_TAKE_ANY_START = ("index", "iota", *WINDOWED)


class Uniformity:
    """`varying` has the values and the memory that differ between items.

    An op *diverges* if one op on whole batches cannot stand for it, as where an item's own data gives a length or
    takes a branch. `runs` maps each such op to the consecutive ops that run with it, one item at a time.
    """

    def __init__(self, body: Block, batched: Iterable[Value], has_rule: Callable[[Op], bool]) -> None:
        self.varying, self.has_rule, known = set(batched), has_rule, 0
        while known < len(self.varying):  # Memory and loops carry a difference back to earlier ops.
            known = len(self.varying)
            self.runs: dict[Op, list[Op]] = {}
            self._visit(body)

    def _visit(self, block: Block) -> None:
        self._find_runs(block)
        for op in block.ops:
            if op in self.runs or (not op.regions and self._varies(op.inputs())):
                self.varying.update(op.results, written_memory(op), (x.result for x in op.walk() if x.name == "alloc"))
            elif op.name in ("for", "if"):
                for region in op.regions:
                    self._visit(region)
                self._merge(op)

    def _merge(self, op: Op) -> None:
        for i, result in enumerate(op.results):
            merged = [result, op.carried[i]] if op.name == "for" else [result]
            initial = [op.operands[i]] if op.name == "for" else []
            if self._varies([*initial, *(region.yielded[i] for region in op.regions)]):
                self.varying.update(merged)

    def _varies(self, values: Iterable[object]) -> bool:
        return not self.varying.isdisjoint(values)

    def _is_ragged(self, value: Value) -> bool:
        return self._varies(symbol for size in value.shape for symbol in symbols(size))

    def _find_runs(self, block: Block) -> None:
        """A run lasts until the last use of its ragged values, which no array of the whole batch could hold."""
        ops, run, end = block.ops[:-1], list[Op](), -1
        for i, op in enumerate(ops):
            if i > end:
                if not self._diverges(op):
                    continue
                run = []
            run.append(op)
            self.runs[op] = run
            if ragged := set(filter(self._is_ragged, op.results)):
                end = max([end, *(j for j in range(i, len(ops)) if not ragged.isdisjoint(ops[j].free_values()))])

    def _diverges(self, op: Op) -> bool:
        if not self._varies(op.free_values()):
            return False
        if op.name in ("for", "if"):
            return self._varies([*direct_inputs(op), *op.symbols()]) or _is_scalar_loop(op)
        if not self.has_rule(op) or any(map(self._is_ragged, (*op.operands, *op.results))):
            return True
        return self._varies(op.symbols()) and (op.name not in _TAKE_ANY_START or "bits" in op.attributes)


def _is_scalar_loop(op: Op) -> bool:
    """Such a loop is one launch. With vectors in place of its scalars, it would be one for each iteration."""
    return op.name == "for" and not any(x.name == "grid" or any(value.rank for value in x.results) for x in op.walk())
