"""Lets a matmul go on in one accumulator through nested loops, as over the heads of a group and then their rows."""

from __future__ import annotations

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Value, use_counts
from tkdsl.lowering.rewriting import source_of


def chain_sums(block: Block) -> None:
    """Only for 16-bit operands, whose rounding loses more than any order of summation does."""
    for loop in [op for op in block.ops if op.name == "for" and any(x.name == "for" for x in op.body.ops)]:
        for i in range(len(loop.results)):
            _chain(loop, i, block)


def _term_of(loop: Op, i: int) -> Value | None:
    """What each iteration adds to a sum that starts from 0."""
    add, carried = loop.body.yielded[i].made_by("add"), loop.carried[i]
    uses = use_counts(loop.body)
    is_sum = add and add.operands[0] is carried and uses[carried] == uses[add.result] == 1
    return add.operands[1] if add and is_sum and constant_of(loop.operands[i]) == 0 else None


def _chain(outer: Op, i: int, block: Block) -> None:
    if not (term := _term_of(outer, i)):
        return
    scaled, uses, scale = term.made_by("mul"), use_counts(outer.body), None
    if scaled and not scaled.operands[1].rank and scaled.operands[1] not in outer.body.defined() and uses[term] == 1:
        term, scale = scaled.operands
    if not (inner := term.made_by("for")) or inner not in outer.body.ops or uses[term] != 1:
        return
    j = inner.results.index(term)
    dot = (product := _term_of(inner, j)) and source_of(product, "arrange").made_by("dot")
    if not dot or dot.operands[0].dtype.itemsize != 2 or not dot.result.dtype.is_float:
        return
    outer.body.ops = [op for op in outer.body.ops if op not in (outer.body.yielded[i].producer, scaled)]
    inner.operands[j], outer.body.yielded[i] = outer.carried[i], term
    if scale:  # It leaves the loop, and the loop's result takes the place of its product.
        result = outer.results[i]
        unscaled = outer.results[i] = Value(result.type, result.name)
        unscaled.producer = outer
        block.ops.insert(block.ops.index(outer) + 1, Op("mul", [unscaled, scale], {}, [result], [], outer.location))
