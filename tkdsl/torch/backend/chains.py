"""Finds back-to-back matmuls, as in attention: the first's result, after other ops, is only an operand of the second.

A fused pair never stores that intermediate, which in attention is by far the largest tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from tkdsl.torch.backend.formulas import Formula, Kind, made_from_nothing
from tkdsl.torch.backend.sizes import Node, elements, hint_of, symbols_in, value_of
from tkdsl.torch.backend.translation import translate_all

LONGEST_HEAD = 256  # a tile has to hold the pair's outer axes whole
MOST_OPS = 96  # in a chain


def find_chains(formulas: Mapping[Node, Formula], counts: Callable[[Node], bool] = bool) -> Iterator[list[Node]]:
    """The ops of each, from the first matmul to the second. Only the users that `counts` are looked at."""
    taken: set[Node] = set()
    for first in (node for node, formula in formulas.items() if formula.kind is Kind.MATMUL and counts(node)):
        if first not in taken and (chain := _chain_from(first, formulas, counts)) and taken.isdisjoint(chain):
            taken.update(chain)
            yield chain


def _chain_from(first: Node, formulas: Mapping[Node, Formula], counts: Callable[[Node], bool]) -> list[Node] | None:
    between: list[Node] = [first]
    seconds: list[Node] = []
    for user in (user for node in between for user in node.users if counts(user)):
        if user not in formulas or formulas[user].kind is Kind.WINDOW or len(between) > MOST_OPS:
            return None
        if user not in between and user not in seconds:
            (seconds if formulas[user].kind is Kind.MATMUL else between).append(user)
    if len(seconds) != 1:
        return None
    (left, *others), kinds = formulas[seconds[0]].operands, {formulas[node].kind for node in between}
    heads = value_of(formulas[first].operands[0]).shape[-1], value_of(seconds[0]).shape[-1]
    fuses = (
        set(others).isdisjoint(between)
        and (elements(left), value_of(left).dim()) == (elements(first), value_of(first).dim())
        and max(map(hint_of, heads)) <= LONGEST_HEAD
        and (Kind.REDUCTION in kinds or (Kind.POINTWISE in kinds and value_of(first).dim() > 2))
    )
    return [*between, *seconds] if fuses else None


def recompute_chains(joint: Any) -> None:
    """Rematerialization: the backward pass recomputes what lies between the matmuls, so the forward need not save
    it."""
    symbols = {symbol for node in joint.find_nodes(op="placeholder") for symbol in symbols_in(node)}
    formulas, _ = translate_all(joint, symbols)
    cheap = made_from_nothing(formulas)
    cheap |= {
        node for node, formula in formulas.items() if formula.is_view or node.target is torch.ops.aten.clone.default
    }
    for chain in find_chains(formulas, lambda node: node.meta.get("partitioner_tag") != "is_backward"):
        second = chain[-1]
        for node in chain:
            chain += [item for item in formulas[node].operands if item in cheap and item not in chain]
            if node is not second:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
