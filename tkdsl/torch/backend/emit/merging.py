"""Dimension collapsing: merges adjacent axes that a segment treats alike, so that a 7 x 7 image is one row of 49.

Ranks stay as they are: the last axis of a run takes the others' sizes, and leaves them 1. So every op's axis numbers
and broadcasting still hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tkdsl.lowering.union_find import UnionFind
from tkdsl.torch.backend.formulas import AxisMap, Formula, Kind
from tkdsl.torch.backend.sizes import Node, is_tensor, shape_of, strides_of

Joint = tuple[Node, int, int]  # between two axes of a tensor, with at most axes of size 1 between them
_APART = None  # the joints that must stay are all united with this


def merged_shapes(formulas: Mapping[Node, Formula], in_memory: Iterable[Node]) -> dict[Node, list[Any]]:
    joints: UnionFind[Joint | None] = UnionFind()
    for node in (in_memory := list(in_memory)):
        shape, strides = shape_of(node), strides_of(node)
        for _, i, j in _joints(node):
            if strides[i] != strides[j] * shape[j]:
                joints.union(_APART, (node, i, j))
    for node, formula in formulas.items():
        for pair in _ties(node, formula):
            joints.union(*pair)
    shapes = {node: shape_of(node) for node in (*in_memory, *formulas) if is_tensor(node)}
    for node, shape in shapes.items():
        for _, i, j in _joints(node):
            if joints.find((node, i, j)) != joints.find(_APART):
                shape[i], shape[j] = 1, shape[i] * shape[j]
    return shapes


def _joints(node: Node) -> list[Joint]:
    axes = [axis for axis, size in enumerate(shape_of(node)) if size != 1]
    return [(node, i, j) for i, j in itertools.pairwise(axes)]


def _ties(node: Node, formula: Formula) -> list[tuple[Joint | None, Joint | None]]:
    """Pairs of joints that are merged together or not at all."""
    if formula.kind is Kind.RESHAPE:  # any merging is right, but the same on both sides may leave nothing to do
        theirs = {_elements_before(joint): joint for joint in _joints(formula.operands[0])}
        return [(joint, theirs[before]) for joint in _joints(node) if (before := _elements_before(joint)) in theirs]
    if formula.axes is None:
        return [(_APART, joint) for item in (node, *formula.operands) if is_tensor(item) for joint in _joints(item)]
    operands = [(operand, axes) for operand, axes in zip(formula.operands, formula.axes) if is_tensor(operand)]
    return [pair for operand, axes in operands for pair in _mapped_ties(node, operand, axes)]


def _elements_before(joint: Joint) -> Any:
    node, _, axis = joint
    return math.prod(shape_of(node)[:axis])


def _mapped_ties(node: Node, operand: Node, axes: AxisMap) -> list[tuple[Joint | None, Joint | None]]:
    reached = {axes[axis] for axis, size in enumerate(shape_of(operand)) if size != 1}
    unmatched = {(i, j): (node, i, j) for _, i, j in _joints(node) if i in reached or j in reached}
    ties: list[tuple[Joint | None, Joint | None]] = [
        ((operand, i, j), unmatched.pop((axes[i], axes[j]), _APART))  # type: ignore[arg-type]
        for _, i, j in _joints(operand)
        if (axes[i], axes[j]) != (None, None)
    ]
    return ties + [(_APART, joint) for joint in unmatched.values()]
