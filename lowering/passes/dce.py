"""Dead-code elimination (DCE), which also removes unused loop-carried values and branch results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tkdsl.ir.analysis.dependence import backward_slice, direct_inputs, forward_slice
from tkdsl.ir.core import Block, Function, Op
from tkdsl.ir.ops import OPS, Effect, is_pure
from tkdsl.ir.ops.gather_scatter import COMBINES, fetches
from tkdsl.ir.rewrite import Rewriter

T = TypeVar("T")


def remove_dead_code(block: Block) -> None:
    effects = {op for op in block.walk() if OPS[op.name].effect in (Effect.WRITE, Effect.ORDERED)}
    effects.update([op for op in block.walk() if op.regions and not effects.isdisjoint(op.walk())])
    roots = [value for op in effects for value in direct_inputs(op)]
    roots += [x for op in block.walk() if "merge" in op.attributes for x in op["merge"].parameters(op.results)]
    live = backward_slice(roots, block.ops)

    def sweep(block: Block) -> None:
        block.ops = [op for op in block.ops if op in effects or op.name == "yield" or not live.isdisjoint(op.results)]
        for op in block.ops:
            if op.regions and op.results:
                _keep_results(op, [result in live for result in op.results])
            for region in op.regions:
                sweep(region)

    sweep(block)


def drop_unused_old_values(block: Block) -> None:
    """An atomic whose result nothing uses may then be fused, reordered and privatized."""
    if atomics := [op for op in block.walk() if fetches(op) and op["combine"] in COMBINES]:
        needed = backward_slice((x for op in block.walk() if not is_pure(op) for x in op.inputs()), through=is_pure)
        unused = [op for op in atomics if op.result not in needed]
        dead = forward_slice((op.results.pop() for op in unused), block.ops, is_pure)
        for inner in block.blocks():
            inner.ops = [op for op in inner.ops if dead.isdisjoint(op.results)]


def _keep_results(op: Op, keep: list[bool]) -> None:
    def kept(values: Sequence[T]) -> list[T]:
        return [value for value, wanted in zip(values, keep) if wanted]

    if op.name == "for":
        op.body.arguments[-len(keep) :] = kept(op.carried)
        op.operands = kept(op.operands)
    if merge := op.attributes.get("merge"):
        op.attributes["merge"] = replace(merge, carried=tuple(kept(merge.carried)))
    for region in op.regions:
        region.ops[-1].operands = kept(region.yielded)
    op.results = kept(op.results)


def rewrite_in_place(block: Block, rewriter: Rewriter) -> None:
    """Replaces the block's ops with their rewritten forms, and then runs DCE."""
    rewriter.visit_all(block.ops)
    remove_dead_code(rewriter.block)
    block.ops = rewriter.block.ops


def rewrite_function(function: Function, rewriter: Rewriter) -> Function:
    """Returns a rewritten copy of the function, after DCE."""
    rewritten = rewriter.run(function)
    remove_dead_code(rewritten.body)
    return rewritten
