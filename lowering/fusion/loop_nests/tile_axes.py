"""Chooses which axes of a nest are tiled. The others become scalar indices, so that every matmul is 2-D."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tkdsl.ir.assumptions import TYPICAL_TILE
from tkdsl.ir.core import Memory
from tkdsl.ir.sizes import Size, substitute
from tkdsl.lowering.fusion.loop_nests.indices import LONGEST_PACK, TINY, irregular_axes, unit_axes
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Node, axes_in, in_order, lookups_in, volume, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Store
from tkdsl.lowering.fusion.sizing import Sizing

THIN = 128  # A tile of at most this many elements is worth widening, even by a gather.
FULL_TILE = 1024
SLIVER = 32  # An iteration that takes fewer elements is worth even a fourth tiled axis.


class CannotHold(Exception):
    """No tile can hold this axis whole."""

    def __init__(self, length: Size) -> None:
        self.length = length


def contiguous_axes(accesses: Iterable[Access]) -> set[Axis]:
    """Returns the axes that index each array's contiguous dimension, preferring those with a stride of 1."""
    found: set[Axis] = set()
    for access in accesses:
        if access.indices and isinstance(type := access.source.type, Memory):
            index = access.indices[-1 if type.contiguous is None else type.contiguous]
            found |= unit_axes(index) or _counted_axes(index)
    return found


def _counted_axes(index: Size) -> frozenset[Axis]:
    return axes_in(substitute(index, dict.fromkeys(lookups_in(index), 0)))


def is_matmul(node: Node) -> bool:
    """Whether `node` is a matmul's term. A GEMV counts only if its operands are narrow or its order is fixed."""
    if node.op != "product":
        return False
    left, right = node.operands
    sides = bool(left.axes - right.axes) + bool(right.axes - left.axes)
    return sides == 2 or (sides == 1 and (left.dtype.itemsize < 4 or node.detail.ordered))


def choose_tiled(roots: Sequence[Node], stores: Sequence[Store], sizing: Sizing, in_grid: bool) -> frozenset[Axis]:
    """Returns the axes that are tiled or held whole. Raises `CannotHold`."""
    chooser = _Chooser(list(walk(roots, lambda node: not node.reduces_over)), stores, sizing, in_grid)
    chooser.check_whole_axes()
    return chooser.choose()


class _Chooser:
    """An axis is *irregular* if a tile along it is not a rectangular slice of memory, and so needs a gather."""

    def __init__(self, nodes: Sequence[Node], stores: Sequence[Store], sizing: Sizing, in_grid: bool) -> None:
        self.sizing, self.in_grid = sizing, in_grid
        self.reads = [node for node in nodes if node.op == "read"]
        self.accesses = [*(node.detail for node in self.reads), *(store.place for store in stores)]
        indices = [*(access.indices for access in self.accesses), *((x.detail,) for x in nodes if x.op == "index")]
        self.irregular = {axis for item in indices for axis in irregular_axes(item)}
        self.in_one_index = {_counted_axes(index) for item in indices for index in item}  # Tile one of each at most.
        # A block whose elements lie far apart is tiled along its neighbours too, so that its gathers are coalesced.
        strided = {axis for x in nodes if x.op == "exchange" for axis in x.detail.axes} & self.irregular
        self.in_one_index = {axes for axes in self.in_one_index if not (axes & strided and axes - self.irregular)}
        self.sides: list[frozenset[Axis]] = []  # the M, N and K axes of each matmul; exactly one of each set is tiled
        self.scalar: set[Axis] = set()
        self.shapes = {node.axes for node in nodes if node.op != "product"}
        self.shapes |= {axes_in(*store.place.indices) for store in stores}
        self.has_matmul = False
        self.is_elementwise = not any(node.op in ("reduce", "partial", "scan", "exchange") for node in nodes)
        for node in (node for node in nodes if node.op in ("reduce", "partial") and not node.reduces_over):
            self._add_reduction(node.operands[0], frozenset(node.detail.axes))
        # Whether a row that a reshape has split may be held, by a gather of vectors.
        self.gathers_rows = not self.has_matmul and not any(node.op == "exchange" for node in nodes)
        self.axes = in_order(frozenset().union(*self.shapes))
        self.whole = {axis for axis in self.axes if axis.whole}
        self.contiguous = contiguous_axes(self.accesses)
        self.only_checked = {axis for store in stores if store.check for axis in store.domain.axes}
        self.only_checked -= {axis for store in stores if not store.check for axis in store.axes}
        self.only_checked -= {axis for node in nodes if node.op == "partial" for axis in node.detail.axes}
        self.scalar |= {axis for axis in self.axes if axis.domain.step == 1}
        scans = [node for node in nodes if node.op == "scan"]
        self.scalar |= {node.detail.axis for node in scans if self._is_best_in_steps(node)}
        # Blocks can share a scan only in tiles, which is worth a gather.
        self.scanned = set() if self.has_matmul or in_grid else {node.detail.axis for node in scans}

    def _add_reduction(self, body: Node, reduced: frozenset[Axis]) -> None:
        if is_matmul(body):
            left, right = (operand.axes - reduced for operand in body.operands)
            self.scalar |= {axis for axis in left & right if not (self.in_grid and axis.whole)}
            sides = [left - right, right - left, reduced]
            self.sides += [side for side in sides if not (self.in_grid and all(axis.whole for axis in side))]
            # Gathering a table such as `bias[i - j]` costs far less than multiplying one row at a time.
            self.in_one_index = {axes for axes in self.in_one_index if not (axes & sides[0] and axes & sides[1])}
            self.in_one_index = {axes for axes in self.in_one_index if not any(axis.is_gathered for axis in axes)}
            self.has_matmul = True
        self.shapes.add(reduced if is_matmul(body) else body.axes | reduced)

    def _is_best_in_steps(self, scan: Node) -> bool:
        """Whether to scan sequentially, which does the least work, because the other axes fill the machine."""
        axis, enough = scan.detail.axis, FULL_TILE * self.sizing.chip.workers
        if axis.whole or axis in self.contiguous or self.has_matmul:
            return False
        return not self.sizing.likely_at_most(volume(scan.axes - {axis}), enough - 1)

    def check_whole_axes(self) -> None:
        rivals = [*self.sides, *(() if self.in_grid else self.in_one_index)]
        for axis in in_order(self.whole):
            others = [group for group in rivals if axis in group and len(group) > 1]
            is_slow = axis in self.irregular and (
                self.has_matmul or self.sizing.likely_at_most(axis.length, LONGEST_PACK)
            )
            clashes = not self.gathers_rows and any(len(group & self.whole) > 1 for group in others)
            if axis in self.scalar or (others and is_slow) or clashes:
                raise CannotHold(axis.length)
        chip = self.sizing.chip
        room = chip.longest_matmul_axis**2 if self.has_matmul else chip.longest_row
        for held in sorted((in_order(s & self.whole) for s in self.shapes), key=lambda held: [a.order for a in held]):
            if len(held) > 1 and not self.in_grid and not self.sizing.fits(volume(held), room):
                raise CannotHold(held[0].length)

    def choose(self) -> frozenset[Axis]:
        free = [axis for axis in reversed(self.axes) if axis not in self.scalar and not axis.whole]
        slow = {axis for axis in self.irregular - self.scanned if not axis.is_gathered}
        along_memory = set() if self.has_matmul else self._along_largest_arrays()
        # A core prefetches only rows that follow one another, so a small array must not take the second axis.
        first = along_memory if along_memory and self.sizing.chip.streams_in_order else self.contiguous
        if self.sizing.chip.streams_in_order and self.is_elementwise and along_memory & slow:
            slow &= self.contiguous  # The tile is gathered anyway, so its rows may as well be neighbours.
        free.sort(key=lambda x: (not x.is_gathered, x not in first, x in slow, -x.domain.depth))
        candidates = [axis for axis in free if axis not in slow or axis in along_memory]
        chosen = self._greedily(candidates)
        if not chosen.issuperset(candidates):
            chosen = self._greedily(sorted(candidates, key=lambda axis: axis in chosen and self._is_too_short(axis)))
        if not (self.has_matmul or self.in_grid):
            self.in_one_index = set()  # A thin tile is worth a gather, as for the columns of `x.reshape(-1, 4)`.
        for axis in (axis for axis in free if axis not in candidates):
            if self._has_room(axis, chosen) and self._is_worth_gathering(axis, chosen):
                chosen.add(axis)
        for axis in candidates:
            if axis not in chosen and self._thickens_a_loop(axis, chosen):
                chosen.add(axis)
        return frozenset(chosen)

    def _thickens_a_loop(self, axis: Axis, chosen: set[Axis]) -> bool:
        """Whether to tile one more axis of a loop that would otherwise take a short row at a time, as of an image.

        The tile could also grow along the grid, but only by leaving workers idle.
        """
        domain, tiles = axis.domain, [shape & chosen for shape in self.shapes if axis in shape]
        if self.has_matmul or self.in_grid or self.scanned or domain.ordered or not (domain.depth and tiles):
            return False
        if any(axis in group and group & chosen for group in self.in_one_index) or self.sizing.assumptions.is_tiny():
            return False
        steps = (volume(x for x in tile if x.whole or x.domain is domain) for tile in tiles)
        return max(map(self.sizing.typical, steps)) < (FULL_TILE if max(map(len, tiles)) <= 2 else SLIVER)

    def _along_largest_arrays(self) -> set[Axis]:
        rank = max(len(axes_in(*access.indices)) for access in self.accesses)
        return contiguous_axes(access for access in self.accesses if len(axes_in(*access.indices)) == rank)

    def _is_too_short(self, axis: Axis) -> bool:
        """Whether it is tiny, or would leave a matmul's tile part empty where another axis would not, as heads do."""
        typical = self.sizing.assumptions.typical
        rivals = [typical(other.length) for side in self.sides if axis in side for other in side - self.scalar]
        is_thin = typical(axis.length) < min(max(rivals, default=0), TYPICAL_TILE)
        return not axis.is_gathered and (is_thin or self.sizing.likely_at_most(axis.length, TINY))

    def _is_worth_gathering(self, axis: Axis, chosen: set[Axis]) -> bool:
        if self.has_matmul and axis not in self.only_checked:
            return any(axis in side for side in self.sides)
        tiles = [shape & chosen for shape in self.shapes if axis in shape]
        return all(self.sizing.likely_at_most(volume(tile), THIN) for tile in tiles)

    def _greedily(self, candidates: list[Axis]) -> set[Axis]:
        chosen = set(self.whole)
        for axis in candidates:
            if self._has_room(axis, chosen):
                chosen.add(axis)
        return chosen

    def _has_room(self, axis: Axis, chosen: set[Axis]) -> bool:
        """Tiles are 2-D. A third axis that is held whole is allowed if tiling `axis` reuses loaded data."""
        for tile in (shape & chosen for shape in self.shapes if axis in shape):
            reuses = not self.has_matmul and any(axis not in x.axes and len(x.axes & tile) > 1 for x in self.reads)
            if len(tile - self.whole) + (bool(tile & self.whole) and not reuses) > 1:
                return False
        return not any(axis in group and group & chosen for group in (*self.in_one_index, *self.sides))
