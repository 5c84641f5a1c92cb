"""Chooses the axes that tiles run along. The others are scalar indices, so that products are of matrices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tkdsl.ir.core import Memory
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.indices import unit_axes, unwindowed
from tkdsl.lowering.fusion.nodes import Access, Axis, Node, axes_in, in_order, walk
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.fusion.sweeps import Store

TINY = 4  # an axis this short makes way for a longer one


class CannotHold(Exception):
    """No tile can hold this axis whole."""

    def __init__(self, length: Size) -> None:
        self.length = length


def contiguous_axes(accesses: Iterable[Access]) -> set[Axis]:
    found: set[Axis] = set()
    for source, indices in accesses:
        if indices and isinstance(source.type, Memory):
            found |= unit_axes(indices[-1 if source.type.contiguous is None else source.type.contiguous])
    return found


def is_matrix_product(node: Node) -> bool:
    """A product with a vector is only worth the matrix units if its operands are narrow."""
    if node.op != "product":
        return False
    left, right = node.operands
    sides = bool(left.axes - right.axes) + bool(right.axes - left.axes)
    return sides == 2 or (sides == 1 and left.dtype.is_narrow_float)


def choose_tiled(roots: Sequence[Node], stores: Sequence[Store], sizing: Sizing, in_grid: bool) -> frozenset[Axis]:
    """The axes that are tiled or whole. Raises `CannotHold`."""
    nodes = list(walk(roots, lambda node: not node.swept))
    reads = [node for node in nodes if node.op == "read"]
    accesses = [*(node.detail for node in reads), *(store.place for store in stores)]
    indices = [*(access.indices for access in accesses), *((node.detail,) for node in nodes if node.op == "index")]
    banned = {axis for item in indices for axis in unwindowed(item)}
    rivals = [axes_in(index) for item in indices for index in item]  # at most one of each
    shapes = {node.axes for node in nodes if node.op != "product"} | {axes_in(*store.place.indices) for store in stores}
    multiplies = False
    for node in (node for node in nodes if node.op in ("fold", "partial") and not node.swept):
        body, folded = node.operands[0], frozenset(node.detail.axes)
        if is_matrix_product(body):
            left, right = (operand.axes - folded for operand in body.operands)
            groups = [left - right, right - left, folded]
            banned |= {axis for axis in left & right if not (in_grid and axis.whole)}
            rivals += [group for group in groups if not (in_grid and all(axis.whole for axis in group))]
            multiplies = True
        shapes.add(folded if is_matrix_product(body) else body.axes | folded)

    axes = in_order(frozenset().union(*shapes))
    whole = {axis for axis in axes if axis.whole}
    for axis in in_order(whole):
        if axis in banned or any(axis in group and len(group & whole) > 1 for group in rivals):
            raise CannotHold(axis.length)
    room = sizing.chip.longest_product_axis**2 if multiplies else sizing.chip.longest_row
    for held in sorted((in_order(shape & whole) for shape in shapes), key=lambda held: [axis.order for axis in held]):
        if len(held) > 1 and not in_grid and not sizing.fits(math.prod(axis.length for axis in held), room):
            raise CannotHold(held[0].length)

    def has_room(axis: Axis, chosen: set[Axis]) -> bool:
        """Tiles are matrices. A third axis, held whole, is let in where tiling `axis` reuses what is loaded."""
        for tile in (shape & chosen for shape in shapes if axis in shape):
            reuses = not multiplies and any(axis not in read.axes and len(read.axes & tile) > 1 for read in reads)
            if len(tile - whole) + (bool(tile & whole) and not reuses) > 1:
                return False
        return not any(axis in group and group & chosen for group in rivals)

    def greedily(candidates: list[Axis]) -> set[Axis]:
        chosen = set(whole)
        for axis in candidates:
            if has_room(axis, chosen):
                chosen.add(axis)
        return chosen

    contiguous = contiguous_axes(accesses)
    candidates = [axis for axis in reversed(axes) if axis not in banned and not axis.whole]
    candidates.sort(key=lambda axis: (axis not in contiguous, -axis.loop.depth))
    chosen = greedily(candidates)
    if not chosen.issuperset(candidates):
        chosen = greedily(sorted(candidates, key=lambda a: a in chosen and sizing.likely_at_most(a.length, TINY)))
    return frozenset(chosen)
