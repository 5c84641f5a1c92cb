"""Predicts the time of a planned launch, under the best of a few tile sizes.

A node is computed once for each of its elements, times the number of tiles along every enclosing axis that it lacks.
That one rule prices recomputation and reloading alike. Larger tiles repeat less, and smaller ones fill more workers.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tkdsl.ir.assumptions import TYPICAL_TILE
from tkdsl.ir.core import Value
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.cost_model.array_costs import UNOVERLAPPED, elementwise_rate, matmul_rate
from tkdsl.lowering.fusion.emit.data_masks import find_data_mask
from tkdsl.lowering.fusion.emit.masked_tile_skipping import skipping_masks
from tkdsl.lowering.fusion.loop_nests.nests import Nest, UserGrid
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Domain, Node, axes_in, in_order, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import ReductionLoop, Scope
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes, is_matmul
from tkdsl.lowering.fusion.sizing import Sizing, byte_count
from tkdsl.lowering.fusion.sorting.tile_costs import tile_sort_ops
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import main_axis

FREE_NODES = ("const", "scalar", "held", "carried", "final", "placed", "scanned")
SECTOR = 64  # bytes; a shorter run wastes the rest
SHUFFLE_OPS = 8  # to finish one element of a reduction, or of a scan, across lanes
STAGING_OPS = 8  # to pass an element of a computed operand through registers, on its way to tensor cores
FILL_ITERATIONS = 8  # the start of a loop, while its first loads are in flight
UNSHARED_LOADS = 0.6  # of the bytes of operand tiles; neighbouring blocks fetch the rest for one another
NESTED_SLOWDOWN = 1.15  # Parts of a loop are neither rasterized nor persistent, and its inner loops cannot be split.
ACCUMULATOR_SHARE = 5 / 8  # of the largest square tile, which is what the registers hold

Axes = tuple[int, ...]  # indices into `_Work.lengths`


class LaunchCost(NamedTuple):
    seconds: float
    needed: float  # the workers' time if nothing were repeated, and none of them were idle
    traffic: dict[Value, float]  # the bytes of each array that have to be read or written
    workers: float  # that are busy, on average
    hangs_on_tiles: bool  # whether it repeats so much work that other tile sizes would change its time greatly
    hangs_on_split: bool  # whether its blocks have to share a loop that nests reductions, or a later one that writes
    key: Hashable  # equal for launches that do the same work
    outline: Hashable  # equal for launches with the same grid and loops

    @property
    def is_doubtful(self) -> bool:
        return self.hangs_on_tiles or self.hangs_on_split


class _Term(NamedTuple):
    """Work for one unit. It is done again for each tile along `repeats`."""

    unit: str  # "arithmetic", "tensor", "cache" or "memory"
    loop: int  # the outermost loop that it is in, counted from 1, or else 0
    repeats: Axes
    paddings: tuple[tuple[Axes, int], ...]  # A tile along these axes costs as much as one with this many elements.


class _Split(NamedTuple):
    """How blocks can share an outermost loop, and what that costs."""

    axes: Axes = ()
    launches: int = 0
    slowdown: float = 1


class _Work(NamedTuple):
    """A launch in plain numbers. Equal launches, such as the layers of a model, are then priced once."""

    lengths: tuple[int, ...]
    tiles: tuple[int, ...]  # the largest that are considered
    free: Axes  # the axes whose tiles may shrink
    grid: Axes
    copies: int  # the iterations of a user's grid around it
    splits: tuple[_Split, ...]  # for the root, and for each outermost loop
    terms: tuple[tuple[_Term, float], ...]  # each with its seconds on the whole machine
    on_chip: tuple[tuple[Axes, ...], ...]  # The tiles of each group have to fit together.
    room: float  # in elements
    memory_seconds: float


def price_launch(nest: Nest, sizing: Sizing, within: UserGrid | None) -> LaunchCost:
    """Inside a user's grid, this is the time for all its iterations to run `nest` once."""
    counter = _Counter(nest, sizing, within)
    work = counter.work()
    seconds, workers = _best_time(work, sizing.chip)
    seconds += launch_seconds(sizing.chip, within)
    is_small = math.prod(work.lengths[axis] for axis in work.grid) < sizing.chip.workers
    writing = sum(not loop.results for loop in nest.scope.loops)
    held = (length for axis, length in zip(counter.numbers, counter.lengths) if axis.whole and nest.has_matmul)
    only_just_fits = not within and max(held, default=0) > sizing.chip.longest_matmul_axis
    writes_in_steps = any(not x.results and nest.tiled.isdisjoint(x.domain.axes) for x in nest.scope.loops[1:])
    hangs_on_split = writes_in_steps or (is_small and (counter.nests_reductions or writing > 1))
    doubts = only_just_fits or counter.at_risk > seconds / 2, hangs_on_split
    outline = tuple(axis.length for axis in nest.grid), *(loop.domain.lengths for loop in nest.scope.walk())
    return LaunchCost(seconds, counter.needed, counter.traffic, workers, *doubts, work, outline)


def copies(within: UserGrid | None, sizing: Sizing) -> int:
    """Returns how many times a user's grid runs each statement of its body."""
    spans = [axis.range for axis in within.axes] if within else []
    return math.prod(-(-sizing.typical(x.stop - x.start) // (x.step or TYPICAL_TILE)) for x in spans)


def launch_seconds(chip: Chip, within: UserGrid | None) -> float:
    """Inside a user's grid, a further nest costs only a barrier."""
    return chip.rates.iteration_seconds if within else chip.rates.launch_seconds


def _can_split(loop: ReductionLoop, nest: Nest) -> bool:
    """Whether blocks can share an outermost loop: by merging any states, or by look-back for a tiled scan alone.

    A loop that only stores the results of inner loops is better made part of the grid, where those can be split too.
    """
    if loop.scans:
        is_alone = not (loop.results or nest.scope.loops[1:] or nest.scope.stores)
        return is_alone and loop.domain.axes[-1] in nest.tiled
    stores = (store for inner in (loop, *loop.body.walk()) for store in inner.body.stores)
    if any(store.sharing and not store.sharing.step for store in stores):
        return False
    return not loop.domain.ordered and bool(loop.results or not loop.body.loops)


class _Place(NamedTuple):
    """Where a node is computed."""

    around: frozenset[Axis]  # the axes of the grid and of the enclosing loops
    loop: int
    share: float  # of the tiles, that no mask skips


class _Counter:
    def __init__(self, nest: Nest, sizing: Sizing, within: UserGrid | None) -> None:
        self.nest, self.sizing, self.chip, self.rates = nest, sizing, sizing.chip, sizing.chip.rates
        self.within, self.copies = within, copies(within, sizing)
        self.has_matmul = nest.has_matmul
        self.iteration = self.rates.iteration_seconds / self.chip.workers
        self.numbers: dict[Axis, int] = {}
        self.lengths: list[int] = []
        self.terms: dict[_Term, float] = defaultdict(float)
        self.accumulators: dict[Node, frozenset[Axis]] = {}
        self.shapes: dict[frozenset[Axis], None] = {}
        self.accesses: dict[Value, list[tuple[Access, _Place]]] = defaultdict(list)
        self.counted: set[Node] = set()
        self.needed = 0.0
        self.nests_reductions = False
        self.at_risk = 0.0  # the time that repeated reductions and operands would take with small tiles
        self.traffic: dict[Value, float] = {}

    def work(self) -> _Work:
        nest, longest = self.nest, self.chip.longest_matmul_axis
        grid = self._numbered(nest.grid)
        self._scope(nest.scope, nest.graph.root, nest.scope.roots(), _Place(frozenset(nest.grid), 0, 1))
        memory_bytes = sum(self._misses(memory, accesses) for memory, accesses in self.accesses.items())
        splits = list(map(self._split, nest.scope.loops))
        shapes = sorted({self._numbered(axes & nest.tiled) for axes in self.shapes})
        on_chip: list[tuple[Axes, ...]]
        on_chip = [(axes,) for axes in shapes if not any(set(axes) < set(other) for other in shapes)]
        if self.has_matmul:
            on_chip.append(tuple(self._numbered(axes) for axes in self.accumulators.values()))
        room = ACCUMULATOR_SHARE * longest**2 if self.has_matmul else self.chip.longest_row / 4
        shrinking = frozenset(nest.grid).union(*self.accumulators.values()) if self.has_matmul else nest.tiled
        free = [axis for axis in shrinking & nest.tiled if not axis.whole]
        tiles = []
        for axis, length in zip(self.numbers, self.lengths):
            largest = (longest if self.has_matmul else int(room)) if axis in free else max(longest // 4, 1)
            tiles.append(length if axis.whole else min(length, largest) if axis in nest.tiled else 1)
        return _Work(
            tuple(self.lengths),
            tuple(tiles),
            self._numbered(axis for axis in free if axis in self.numbers),
            grid,
            self.copies,
            (_Split(), *splits),
            tuple(self.terms.items()),
            tuple(on_chip),
            room,
            memory_bytes / self.rates.memory,
        )

    def _split(self, loop: ReductionLoop) -> _Split:
        """Merging the parts takes about as long as a launch, and a later loop has to wait for it in another launch."""
        scope = self.nest.scope
        if not _can_split(loop, self.nest):
            return _Split()
        merges = bool(loop.results or loop.scans) and not self.within  # A user's grid is split as a whole.
        launches = merges * (1 if loop is scope.loops[-1] else 2)
        slowdown = NESTED_SLOWDOWN if loop.body.loops else 1
        return _Split(self._numbered([main_axis(loop, self.sizing)]), launches, slowdown)

    def _numbered(self, axes: Iterable[Axis]) -> Axes:
        ordered = in_order(axes)
        for axis in ordered:
            if axis not in self.numbers:
                self.numbers[axis] = len(self.lengths)
                self.lengths.append(self.sizing.typical(axis.length))
        return tuple(self.numbers[axis] for axis in ordered)

    def _volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.sizing.typical(axis.length) for axis in axes)

    def _add(
        self,
        unit: str,
        each: float,
        axes: frozenset[Axis],
        place: _Place,
        paddings: Sequence[tuple[Iterable[Axis], int]] = (),
    ) -> float:
        """Adds work of `each` seconds for each element along `axes`, and returns the time to do that once."""
        once = each * self._volume(axes) * place.share * self.copies
        padded = tuple((self._numbered(along), least) for along, least in paddings if least > 1)
        self.terms[_Term(unit, place.loop, self._numbered(place.around - axes), padded)] += once
        return once

    def _scope(self, scope: Scope, domain: Domain, roots: Sequence[Node], place: _Place) -> None:
        plain: dict[frozenset[Axis], float] = defaultdict(float)
        for node in walk(roots, lambda node: not node.reduces_over and node.domain.depth >= domain.depth):
            if node.domain is domain and node.op not in FREE_NODES and not node.reduces_over:
                once = self._node(node, place, plain)
                self.needed += 0 if node in self.counted else once
                self.counted.add(node)
        for axes, each in plain.items():
            self.shapes[axes] = None
            lanes = self.chip.longest_matmul_axis // (2 if axes & self.nest.tiled else 16)
            self._add("arithmetic", each, axes, place, [(axes, lanes)])
        for store in scope.stores:
            if not (store.tile or store.check):
                self.needed += self._access(store.place, place)
        self._add("cache", self.iteration, frozenset(), place)
        for i, loop in enumerate(scope.loops):
            is_listed = not self.within and find_data_mask(loop, self.nest, self.sizing) is not None
            share = place.share / 2 ** max(len(list(skipping_masks(loop))), is_listed)
            inside = _Place(place.around | set(loop.domain.axes), place.loop or i + 1, share)
            self._add("arithmetic", FILL_ITERATIONS * self.iteration, frozenset(), place)
            self._scope(loop.body, loop.domain, loop.roots(), inside)

    def _node(self, node: Node, place: _Place, plain: dict[frozenset[Axis], float]) -> float:
        """Counts one node, and returns the time that it would take if it were not repeated."""
        if node.op == "read":
            return self._access(node.detail, place)
        if node.op in ("reduce", "partial", "scan"):
            self._note_repeats(node.operands[0], place)
            self.nests_reductions |= not node.is_dot and node.domain.depth > (node.op != "reduce")
        if is_matmul(node):
            return self._matmul(node, place)
        if node.is_dot and is_matmul(node.operands[0]):
            self.accumulators[node] = node.axes
            return 0
        each, axes = 1 / elementwise_rate(node.op, self.rates), node.axes
        if node.op in ("reduce", "partial"):
            plain[axes] += SHUFFLE_OPS * each
            axes = node.operands[0].axes
        elif node.op == "sort":
            op, typical = node.detail.op, self.sizing.typical
            low, high = op["key_bits"]
            each *= tile_sort_ops(
                typical(op["length"]), typical(op["count"]), node.dtype.itemsize, high - low, self.chip
            )
        elif node.op == "scan":
            each *= len(node.detail.combine.steps) * (SHUFFLE_OPS if node.detail.axis in self.nest.tiled else 1)
        plain[axes] += each
        return each * self._volume(axes) * place.share * self.copies

    def _note_repeats(self, node: Node, place: _Place) -> None:
        if (repeats := self._volume(place.around - node.axes)) > 1:
            rate = self._rate_of(node) if is_matmul(node) else self.rates.arithmetic / STAGING_OPS
            self.at_risk += self._volume(node.axes) * max(repeats / TYPICAL_TILE, 1) / rate

    def _rate_of(self, product: Node) -> float:
        return matmul_rate(product.operands[0].dtype, product.detail.precision, self.rates)

    def _matmul(self, product: Node, place: _Place) -> float:
        left, right = product.operands
        edge, sides = self.chip.longest_matmul_axis // 32, (left.axes - right.axes, right.axes - left.axes)
        is_on_tensor_cores = self.rates.on_tensor_cores(left.dtype, product.detail.precision)
        for operand in product.operands if is_on_tensor_cores else ():
            if operand.op != "read" and operand.domain is product.domain and not _follows_matmul(operand):
                self._note_repeats(operand, place)
                self._add("arithmetic", STAGING_OPS / self.rates.arithmetic, operand.axes, place)
        # However small its tile, the first step of a matmul waits for its operands. A loop hides only the later waits.
        outside = place._replace(around=place.around - set(product.domain.axes))
        self._add("arithmetic", FILL_ITERATIONS / 2 * self.iteration, frozenset(), outside)
        unit = "tensor" if is_on_tensor_cores else "arithmetic"
        return self._add(unit, 1 / self._rate_of(product), product.axes, place, [(side, edge) for side in sides])

    def _access(self, access: Access, place: _Place) -> float:
        axes, itemsize = axes_in(*access.indices), access.source.dtype.itemsize
        along = contiguous_axes([access])
        run = min(SECTOR // itemsize, self._volume(along)) if along else SECTOR // itemsize
        self.shapes[axes] = None
        self.accesses[access.source].append((access, place))
        once = self._add("cache", itemsize / self.rates.cache, axes, place, [(along, run)])
        return 0 if self.has_matmul and self.rates.tensor_cores else once

    def _misses(self, memory: Value, accesses: Sequence[tuple[Access, _Place]]) -> float:
        """Adds the terms for reloading an array that outgrows the cache. Returns the bytes of its other misses."""
        itemsize, grid = memory.dtype.itemsize, frozenset(self.nest.grid)
        touched = sum(self._volume(axes_in(*x.indices)) for x in {access for access, _ in accesses}) * self.copies
        total = self.traffic[memory] = min(touched * itemsize, self.sizing.typical(byte_count(memory)))
        if total <= self.chip.cache_bytes:
            return total
        misses, loops = 0.0, dict[frozenset[Axis], set[int]]()
        for access, place in accesses:
            axes = axes_in(*access.indices)
            seen = loops.setdefault(axes, set())
            rows = self.chip.longest_matmul_axis // 2 if self.has_matmul and axes & grid & self.nest.tiled else 1
            if any(self._volume([axis]) > 1 for axis in grid - axes):
                missing = 1 / math.sqrt(self.chip.workers)  # The blocks of a wave form a square, and share its sides.
            else:
                missing = float(rows * self._volume(axes - grid) * itemsize * self.chip.workers > self.chip.cache_bytes)
            if missing and place.loop not in seen and (seen or place.around - axes):
                once = self._add("memory", missing * itemsize / self.rates.memory, axes, place)
                misses -= 0 if seen else min(once * self.rates.memory, total)  # The first pass is in `total`.
            seen.add(place.loop)
        return total + misses


def _follows_matmul(operand: Node) -> bool:
    """Whether an operand is made from a matmul's result, which is in registers in the right layout already."""
    return any(node.is_dot for node in walk([operand], lambda node: node.op not in ("reduce", "partial")))


@functools.lru_cache(maxsize=1024)
def _best_time(work: _Work, chip: Chip) -> tuple[float, float]:
    """Shrinks the tiles until they fit, and then for as long as that saves time."""
    tiles, best = work.tiles, _time(work, work.tiles, chip)
    while True:
        excess, axes = 1.0, list(work.free)
        for group in work.on_chip:
            own = [axis for axis in work.free if tiles[axis] > 1 and any(axis in shape for shape in group)]
            fill = sum(math.prod([tiles[axis] for axis in shape]) for shape in group) / work.room
            excess, axes = (fill, own) if own and fill > excess else (excess, axes)
        options = ((_time(work, x, chip), x) for x in _smaller(tiles, axes, 8 if excess > 64 else 2))
        time, smaller = min(options, default=(best, tiles))
        if smaller == tiles or (excess <= 1 and time[0] >= best[0]):
            return best
        tiles, best = smaller, time


def _smaller(tiles: Axes, axes: Iterable[int], factor: int) -> Iterator[Axes]:
    return ((*tiles[:i], -(-tiles[i] // factor), *tiles[i + 1 :]) for i in axes if tiles[i] > 1)


def _time(work: _Work, tiles: Axes, chip: Chip) -> tuple[float, float]:
    """Returns the time without the launch, and the number of busy workers."""
    counts = [-(-length // tile) for length, tile in zip(work.lengths, tiles)]
    busy: list[dict[str, float]] = [defaultdict(float) for _ in work.splits]
    for (unit, loop, repeats, paddings), seconds in work.terms:
        for axis in repeats:
            seconds *= counts[axis]
        for axes, least in paddings:
            seconds *= max(least / math.prod([tiles[axis] for axis in axes]), 1)
        busy[loop][unit] += seconds
    blocks = work.copies * math.prod(counts[axis] for axis in work.grid)
    memory, total, if_full = work.memory_seconds, 0.0, 0.0
    for units, split in zip(busy, work.splits):
        memory += units["memory"]
        if units["tensor"]:
            seconds = _overlapped(units["tensor"] + units["arithmetic"], units["cache"] * UNSHARED_LOADS)
        else:
            seconds = units["arithmetic"] + units["cache"]
        shared = blocks * math.prod(counts[axis] for axis in split.axes)
        whole, in_parts = (seconds * max(chip.workers / count, 1) for count in (blocks, shared))
        total += min(whole, in_parts * split.slowdown + split.launches * chip.rates.launch_seconds)
        if_full += seconds
    return _overlapped(total, memory), chip.workers * if_full / total if total else chip.workers


def _overlapped(a: float, b: float) -> float:
    return max(a, b) + UNOVERLAPPED * min(a, b)
