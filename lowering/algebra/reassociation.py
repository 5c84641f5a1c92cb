"""Reorders and factors contractions, where another order is predicted to be twice as cheap as the written one.

An intermediate with several users is dissolved only if they all do without it, so a value is still one number.
An op with the attribute `settled` has had its order chosen, in the program that a gradient was derived from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tkdsl.errors import Location
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Function, Op, Value, use_counts
from tkdsl.ir.dtypes import float32, float64
from tkdsl.ir.ops import is_pure
from tkdsl.ir.sizes import Size
from tkdsl.lowering.algebra.costs import Cost, Pricing
from tkdsl.lowering.algebra.evaluation import Evaluator, Plan
from tkdsl.lowering.algebra.factoring import addends_of, common_operands, factored
from tkdsl.lowering.algebra.networks import Axes, Expander, Expansion, find_contractions, flattened, labels_for
from tkdsl.lowering.chip import Chip, Rates
from tkdsl.lowering.fusion.notes import place_of, quote
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.simplify import simplify

MAX_ROUNDS = 16


@dataclass(frozen=True)
class ReorderedNote:
    name: str
    location: Location | None
    order: str
    speedup: float

    def __str__(self) -> str:
        gain = f"predicted to be {self.speedup:.3g} times as fast"
        return f"reordered {self.name} ({place_of(self.location)}): contracted as {self.order}, {gain}"

    def to_dict(self) -> dict[str, Any]:
        line = self.location.innermost.line if self.location else None
        return {"kind": "reordered", "name": self.name, "line": line, "order": self.order, "speedup": self.speedup}


def reorder_contractions(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    """Edits the function in place, which must be simplified, and returns a simplified copy if it has changed."""
    notes, sizing = list(function.notes), Sizing(function, assumptions, chip)
    for block, rates, tile_sizes in _blocks(function.body, chip.rates, chip.workers, frozenset()):
        notes += reorder_block(block, Pricing(sizing, rates), tile_sizes).notes
    return simplify(replace(function, notes=notes)) if len(notes) > len(function.notes) else function


def _blocks(
    block: Block, rates: Rates, workers: int, tile_sizes: frozenset[Size]
) -> Iterator[tuple[Block, Rates, frozenset[Size]]]:
    """In a grid, each iteration has only one worker's share of the machine."""
    yield block, rates, tile_sizes
    for op in block.ops:
        tiles = tile_sizes.union(axis.tile_size.size for axis in op.axes if axis.tile_size)
        for region in op.regions:
            if op.name == "grid":
                yield from _blocks(region, replace(rates, launch_seconds=rates.launch_seconds / workers), 1, tiles)
            else:
                yield from _blocks(region, rates, workers, tiles)


class Reordering(NamedTuple):
    notes: list[ReorderedNote]
    dissolved: list[Op]  # the ops that the block no longer needs, in an order in which they could follow it


def reorder_block(block: Block, pricing: Pricing, tile_sizes: Collection[Size] = ()) -> Reordering:
    """Edits the block in place. Each value that remains keeps its identity, though another op may now define it."""
    done = Reordering([], [])
    for _ in range(MAX_ROUNDS):
        if not (rewrites := _Search(block, pricing, tile_sizes).run()):
            break
        ops: list[Op] = []
        for op in block.ops:
            if rewrite := rewrites.get(op):
                identity = {"axes": tuple(range(op.result.rank))}
                ops += [*rewrite.ops, Op("arrange", [rewrite.value], identity, op.results, location=op.location)]
                name, speedup = quote(op.result.name, op.location), rewrite.written.seconds / rewrite.cost.seconds
                done.notes.append(ReorderedNote(name, op.location, rewrite.order, speedup))
            else:
                ops.append(op)
        block.ops, dead = _without_dead(ops)
        done.dissolved[:0] = dead
    return done


def _without_dead(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    needed: set[Value] = set()
    live, dead = [], []
    for op in reversed(ops):
        if is_pure(op) and op.result not in needed:
            dead.append(op)
        else:
            live.append(op)
            needed.update(op.free_values())
    return live[::-1], dead[::-1]


class _Rewrite(NamedTuple):
    ops: list[Op]
    value: Value
    order: str
    replaced: Collection[Op]
    written: Cost
    cost: Cost


class _Search:
    def __init__(self, block: Block, pricing: Pricing, tile_sizes: Collection[Size]) -> None:
        self.block, self.pricing = block, pricing
        self.contractions = find_contractions(block.ops, pricing.variation, tile_sizes)
        self.users: Counter[Value] = use_counts(block) if self.contractions else Counter()
        self.position = {op: i for i, op in enumerate(block.ops)}
        self.addends = {value for op in block.ops if op.name in ("add", "sub") for value in op.operands}
        self.kept: set[Value] = set()  # the shared intermediates that some user cannot do without

    def run(self) -> dict[Op, _Rewrite]:
        """Visits the ops from the last, so that each rewrite takes in as much as it can."""
        while self.contractions:
            rewrites: dict[Op, _Rewrite] = {}
            needed: set[Value] = set()
            opened = self.contractions - self.kept
            for op in reversed(self.block.ops):
                if is_pure(op) and op.result not in needed:
                    continue
                if op.results and op.results[0] in self.contractions and (rewrite := self._rewrite(op, opened)):
                    rewrites[op] = rewrite
                    needed.update([rewrite.value], *(new.inputs() for new in rewrite.ops))
                else:
                    needed.update(op.free_values() if op.regions else op.inputs())
            inner = {op.result for root, rewrite in rewrites.items() for op in rewrite.replaced if op is not root}
            if not (alive := inner & needed & opened):
                return rewrites
            self.kept |= alive
        return {}

    def _rewrite(self, op: Op, opened: set[Value]) -> _Rewrite | None:
        if op.name in ("add", "sub") and not (op.result in self.addends and self.users[op.result] == 1):
            return self._factored(op)
        if op.name not in ("dot", "reduce") or "settled" in op.attributes:
            return None
        found = []
        opened = opened if op.result in opened else opened | {op.result}
        for distributes in (False, True):
            expander = Expander(opened, self.users, self.pricing, distributes)
            axes = labels_for(op.result.shape)
            if rewrite := self._reordered(op, axes, expander.expand(op.result, axes)):
                found.append(rewrite)
            if not expander.met_a_sum:
                break
        return max(found, key=lambda rewrite: rewrite.written.seconds - rewrite.cost.seconds, default=None)

    def _reordered(self, root: Op, axes: Axes, expansion: Expansion) -> _Rewrite | None:
        shares: dict[Op, float] = {}
        for op, share in sorted(expansion.ops, key=lambda pair: self.position.get(pair[0], -1)):
            shares[op] = min(shares.get(op, 0) + share, 1)
        if not _has_a_choice(root, expansion, self.contractions):
            return None
        dtype, result = root.result.dtype, flattened(label for labels in axes for label in labels)
        precisions = {op.attributes.get("precision") for op in shares if op.name == "dot" and _is_wide(op)}
        precision = precisions.pop() if len(precisions) == 1 else None
        written = self.pricing.cost(shares)
        plans = [Plan(term, result, dtype, precision, self.pricing) for term in expansion.terms]
        saved = sum(self.pricing.saved_by_recomputing(x.value) for plan in plans for x in plan.factors)
        if not Cost(sum(plan.order.seconds for plan in plans if plan.order) - saved, 0).beats(written):
            return None

        shared = self.pricing.fused_producers(x.value for term in expansion.terms for x in term.factors)
        found = []
        for working in (dtype, float64):  # Where memory bounds every step, float64 may give the range for less.
            evaluator = Evaluator(working, self.pricing)
            evaluator.location = root.location
            value = evaluator.reshaped(evaluator.cast(evaluator.total(plans), dtype), root.result.shape)
            found.append(self._if_cheaper(evaluator, value, " + ".join(map(str, plans)), shares, shared))
            if dtype is not float32 or evaluator.has_matmul or not evaluator.rescales:
                break
        return min(filter(None, found), key=lambda rewrite: rewrite.cost, default=None)

    def _if_cheaper(
        self, builder: Builder, value: Value, order: str, shares: dict[Op, float], shared: float = 0
    ) -> _Rewrite | None:
        """`shared` is work that either order needs in the same launches."""
        ops = builder.block.ops
        written, cost = (self.pricing.cost(part).plus(shared) for part in (shares, dict.fromkeys(ops, 1.0)))
        return _Rewrite(ops, value, order, shares, written, cost) if cost.beats(written) else None

    def _factored(self, root: Op) -> _Rewrite | None:
        addends = list(addends_of(root, self.contractions, self.users))
        for side, group in common_operands(addends):
            if all("settled" in addend.ops[0].attributes for addend in group):
                continue
            builder = Builder()
            builder.location = root.location
            total = factored(builder, side, group)
            shares = dict.fromkeys((op for addend in group for op in addend.ops), 1.0)
            if rewrite := self._if_cheaper(builder, total, f"one matmul for {len(group)}", shares):
                for addend in (addend for addend in addends if addend not in group):
                    total = builder.elementwise("add" if addend.sign > 0 else "sub", total, addend.value)
                return rewrite._replace(value=total)
        return None


def _is_wide(dot: Op) -> bool:
    return dot.operands[0].dtype.itemsize >= 4


def _has_a_choice(root: Op, expansion: Expansion, contractions: Collection[Value]) -> bool:
    """A plain matmul has none, and is not priced, so that a gradient need not assume anything of its sizes."""
    if any(op is not root and op.result in contractions for op, _ in expansion.ops):
        return True
    (term,) = expansion.terms
    return root.name == "dot" and any(label not in x.labels for x in term.factors for label in flattened(term.summed))
