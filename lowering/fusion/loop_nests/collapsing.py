"""Loop collapsing: makes one axis of several short ones, so that a tile can run across them.

The rows of a convolution's matmul are then all its pixels, and a 7 x 7 image is one row of 49. Indices become the
digits of the new axis, so accesses along it are gathers, unless the target finds that they are flat windows of memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tkdsl.ir.sizes import Size, as_symbol
from tkdsl.lowering.fusion.loop_nests.indices import irregular_axes, unit_axes
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Node, axes_in, in_order, lookups_in, volume, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Store
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes, is_matmul
from tkdsl.lowering.fusion.sizing import Sizing

SHORTEST_ROW = 32  # that fills its vectors, and repays the start of its loop
FEWEST_TAPS = 4  # reads of one array that make a stencil
FEWEST_AXES = 3  # of an image. Kernels on matrices are spared a variant for short rows.

Run = tuple[Axis, ...]  # neighbours in one domain


def axes_to_collapse(stores: Sequence[Store], grid: Sequence[Axis], is_sliding: bool, sizing: Sizing) -> list[Run]:
    """Returns the runs of axes that tiles should span, even by gathers. A run of one axis only asks for its tiling.

    `is_sliding` tells that the nest holds a convolution, which its indices do not show if its window is one pixel.
    """
    nodes = list(walk(store.node for store in stores))
    if any(node.op in ("scan", "exchange", "sort") for node in nodes) or any(store.check for store in stores):
        return []
    reads = [node.detail for node in nodes if node.op == "read"]
    if products := list(filter(is_matmul, nodes)):
        sums = [node for node in nodes if node.is_dot and node.operands[0] in products]
        runs = [run for node in sums for run in _sides(node, grid, is_sliding, sizing)]
        is_plain = sizing.chip.flattens_windows and all(node in sums for node in nodes if node.op == "reduce")
        places = [*reads, *(store.place for store in stores)]
        return runs or (_thin_rows(products[0], contiguous_axes(places), grid, sizing) if is_plain else [])
    if stencil := _stencil_axes(reads, grid, is_sliding, sizing):
        return stencil
    places = [*reads, *(store.place for store in stores)]
    if not sizing.chip.flattens_windows or all(len(axes_in(*place.indices)) < FEWEST_AXES for place in places):
        return []
    counted = axes_in(*(node.detail for node in nodes if node.op == "index"))
    short = (_short_rows(axis, grid, places, sizing) for axis in in_order(contiguous_axes(places) - counted))
    return [run for run in short if len(run) > 1 and counted.isdisjoint(run)]


def _run_up_to_last(axes: frozenset[Axis], grid: Sequence[Axis]) -> Run:
    """The innermost of `axes`, after those of them that come just before it."""
    last = in_order(axes)[-1]
    siblings = list(last.domain.axes or grid)
    start = stop = siblings.index(last) + 1 if last in siblings else 0
    while start and siblings[start - 1] in axes:
        start -= 1
    return tuple(siblings[start:stop]) or (last,)


def _sides(total: Node, grid: Sequence[Axis], is_sliding: bool, sizing: Sizing) -> Iterator[Run]:
    """The M, N and K axes of a matmul that slides a window over an image."""
    (left, right), summed = total.operands[0].operands, frozenset(total.detail.axes)
    reads = [x.detail for x in walk([left, right], lambda node: node.op != "reduce") if x.op == "read"]
    images = [read for read in reads if any(_slides(index, summed) for index in read.indices)]
    if not (images or is_sliding) or total.operands[0].detail.ordered:
        return
    channels = {axis for read in images for axis in contiguous_axes([read]) if axis.size in read.indices}
    for side in filter(None, (left.axes - right.axes - summed, right.axes - left.axes - summed, summed)):
        rows = [axis for axis in side & channels if not sizing.likely_at_most(axis.length, SHORTEST_ROW - 1)]
        yield (rows[0],) if rows else _run_up_to_last(side, grid)


def _thin_rows(product: Node, contiguous: set[Axis], grid: Sequence[Axis], sizing: Sizing) -> list[Run]:
    """The rows of a matmul, if they are several axes that are each too short to repay packing the other operand."""
    left, right = (operand.axes.intersection(grid) for operand in product.operands)
    sides = (side for side in (left - right, right - left) if len(side) > 1 and side.isdisjoint(contiguous))
    thin = (side for side in sides if all(sizing.likely_at_most(axis.length, SHORTEST_ROW - 1) for axis in side))
    return [] if product.detail.ordered else [run for side in thin if len(run := _run_up_to_last(side, grid)) > 1]


def _slides(index: Size, summed: frozenset[Axis]) -> bool:
    """Whether it is the sum of a pixel's position and a tap's, one of which is summed over."""
    axes = axes_in(index)
    return bool(unit_axes(index) and axes & summed and axes - summed) and not lookups_in(index)


def _stencil_axes(reads: Sequence[Access], grid: Sequence[Axis], is_sliding: bool, sizing: Sizing) -> list[Run]:
    """The pixels and the rows of an image that is read in many places, where its tiles would not be windows anyway."""
    images = [read for read in reads if len(read.indices) > 2 and not lookups_in(*read.indices)]
    counts = Counter(read.source for read in images)
    image = max(images, key=lambda read: (len(axes_in(*read.indices)), counts[read.source]), default=None)
    if not image or not (is_sliding or counts[image.source] >= FEWEST_TAPS):
        return []
    taps, along = [read.indices for read in images if read.source is image.source], contiguous_axes([image])
    pixels, summed = axes_in(*image.indices).intersection(grid) - along, axes_in(*image.indices).difference(grid)
    if len(along) != 1 or not pixels or (summed and sizing.typical(volume(summed)) > sizing.typical(volume(grid))):
        return []
    rows = {index for indices in taps for index in indices if axes_in(index) & along}
    is_cpu, is_strided = sizing.chip.flattens_windows, not pixels.isdisjoint(irregular_axes(image.indices))
    if len(rows) > 1 or len(axes_in(*rows)) > 1:  # Channels are first, and a CPU's caches favour adjacent rows.
        return [(in_order(pixels)[-1],), (*along,)] if is_cpu and (is_strided or is_sliding) else []
    is_shifted = any(axes_in(index) & pixels and not as_symbol(index) for indices in taps for index in indices)
    is_cut = is_cpu and is_shifted and (is_sliding or image.padded)  # A CPU would copy each tile that sticks out.
    return [_run_up_to_last(pixels, grid), (*along,)] if is_cut or is_strided else []


def _short_rows(last: Axis, grid: Sequence[Axis], places: Sequence[Access], sizing: Sizing) -> Run:
    """`last`, after the axes before it whose rows follow one another in every array, until they make a long row."""
    siblings, run = list(last.domain.axes or grid), [last]
    for outer in reversed(siblings[: siblings.index(last)] if last in siblings else []):
        if not all(_are_adjacent(outer, run[0], place) for place in places):
            break
        length, assumptions = volume(run), sizing.assumptions
        if not sizing.is_known(length) or assumptions.is_tiny() or not assumptions.is_at_most(length, SHORTEST_ROW - 1):
            break
        run.insert(0, outer)
    return tuple(run)


def _are_adjacent(outer: Axis, inner: Axis, place: Access) -> bool:
    """Whether an access has neither axis, or has them only as neighbours of which `inner` spans a whole row."""
    found = [i for i, index in enumerate(place.indices) if not axes_in(index).isdisjoint((outer, inner))]
    if len(found) != 2 or place.bits or [place.indices[i] for i in found] != [outer.size, inner.size]:
        return not found
    return math.prod(place.source.shape[found[0] + 1 : found[1] + 1]) == inner.length
