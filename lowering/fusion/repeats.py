"""Decides which arrays to store: those that a launch would compute many times, and those that end a long chain."""

from __future__ import annotations

import functools
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.core import Op, Value
from tkdsl.ir.sizes import Size, Symbol, as_symbol, substitute
from tkdsl.lowering.fusion.arrays import FOLDS, MOVES, Arrays, is_elementwise
from tkdsl.lowering.fusion.indices import unit_axes
from tkdsl.lowering.fusion.nests import Nest, rides
from tkdsl.lowering.fusion.nodes import Access, Axis, Node, axes_in, lookups_in, volume, walk

MOST_FOLDS = 12  # in one launch
MOST_WINDOWS = 16  # each multiplies the elements of its source that are worked out
LONGEST_CHAIN = 1500
MOST_RECOMPUTED = 1024  # positions along which a product is recomputed, a tile at a time, to save a huge array
HEAVY_FACTOR = 3.5  # bytes read for each byte of a product's operand
PRODUCT_SPEEDUP = 16  # of a whole matrix product, over the same elements computed one by one
_RECOMPUTED = "every tile along an axis that it does not have would compute it again"


def repeated_work(nest: Nest, arrays: Arrays) -> dict[Value, str]:
    """The outermost reductions that `nest` would compute more often than pays, each with the reason."""
    sizing = arrays.sizing
    sweeps = list(nest.scope.walk())
    visits = Counter(_window_of(fold) for sweep in sweeps for fold in sweep.finished)

    def needs_own_reads(fold: Node) -> bool:
        """Whether a loop of products would load something for this reduction alone."""
        if not (nest.multiplies and fold.loop.depth):
            return False
        others = set(walk((store.node for store in nest.stores), lambda node: node is not fold))
        return any(node.op == "read" and node not in others for node in walk([fold]))

    @functools.cache
    def reason(fold: Node) -> str | None:
        value = _array_of(fold).source
        if not arrays.is_deferred(value):
            return None
        repeats = {axis for axis in (*nest.grid, *fold.loop.enclosing_axes()) if axis.length != 1} - fold.axes
        if _is_picked_too_often(fold, arrays) and not arrays.is_huge(value):
            return "its elements are picked so often, or so unevenly, that it is quicker to compute it as it is"
        if fold.op == "scanned":
            return _RECOMPUTED if repeats and not arrays.is_huge(value) else None
        hosts = [sweep.finished for sweep in sweeps if fold in sweep.finished]
        lengths = [axis.length for axis in fold.detail.axes]
        if not repeats:
            twice = visits[_window_of(fold)] > 1 and not sizing.is_short(lengths) and not arrays.is_huge(value)
            return "it is needed in more than one pass, and costs more to compute again than to load" if twice else None
        if hosts and all(rides(fold, repeats | fold.axes, others) for others in hosts):
            return None
        if not (fold.swept or fold.is_product_sum or needs_own_reads(fold)) and sizing.is_short(lengths):
            return None
        return (
            None if arrays.is_huge(value) and sizing.likely_at_most(volume(repeats), MOST_RECOMPUTED) else _RECOMPUTED
        )

    costly = ("fold", "scanned")
    reached = walk((store.node for store in nest.stores), lambda node: node.op not in costly or not reason(node))
    found = {_array_of(node).source: why for node in reached if node.op in costly and (why := reason(node))}
    products = (node for node in nest.nodes if node.is_product_sum)
    return found or {value: _RECOMPUTED for node in products for value in _heavy_factors(node, nest.grid, arrays)}


def _heavy_factors(fold: Node, grid: Sequence[Axis], arrays: Arrays) -> Iterator[Value]:
    """The operands of a product that are quicker loaded ready-made, by the many blocks that need each element."""
    nodes, sizing = fold.operands[0].operands, arrays.sizing
    for node, value in zip(nodes, arrays.definitions[_array_of(fold).source].operands):
        made_from = list(walk([node], lambda x: x.op != "fold"))
        reads = [x.dtype for x in made_from if x.op == "read" and len(x.axes) > 1]
        is_plain = all(x.op != "fold" for x in made_from) and all(dtype.is_float for dtype in reads)
        if is_plain and node.loop.depth and sum(x.itemsize for x in reads) >= HEAVY_FACTOR * node.dtype.itemsize:
            while arrays.is_pending(value) and (op := arrays.definitions[value]).name in ("arrange", "reshape"):
                value = op.operands[0]
            blocks = volume(fold.operands[0].axes.intersection(grid) - node.axes)
            is_reused = not sizing.likely_at_most(blocks, sizing.chip.longest_product_axis)
            if is_reused and arrays.is_pending(value) and not arrays.is_huge(value):
                yield value


def _is_picked_too_often(fold: Node, arrays: Arrays) -> bool:
    """As by a lookup or a concatenation. A product whose rows or columns are gathered is slow besides."""
    value, indices, *_ = _array_of(fold)
    if not (fold.is_product_sum or lookups_in(*indices)) or all(as_symbol(i) in fold.axes or i == 0 for i in indices):
        return False
    gathered = fold.is_product_sum and bool(axes_in(*indices[-1:])) and not unit_axes(indices[-1])
    work = volume(fold.axes) * (PRODUCT_SPEEDUP if gathered else 1)
    return not arrays.sizing.likely_at_most(2 * work - 3 * arrays.volume(value), 0)


def _array_of(node: Node) -> Access:
    array: Access = node.detail[-1]
    return array


def shared_work(nests: Sequence[Nest], arrays: Arrays) -> dict[Value, str]:
    """The latest long product that more than one of `nests` computes, since its launch takes in the earlier ones."""
    products = [{_window_of(node): node for node in nest.nodes if node.is_product_sum} for nest in nests]
    counts = Counter(window for found in products for window in found)
    shared: dict[Value, str] = {}
    for found in products:
        folds = [fold for window, fold in found.items() if counts[window] > 1 and arrays.is_pending(window[0])]
        long = [f.detail.array.source for f in folds if not arrays.sizing.is_short(a.length for a in f.detail.axes)]
        if values := [value for value in long if not arrays.is_huge(value)]:
            shared[max(values, key=arrays.position.__getitem__)] = "more than one launch needs it"
    return shared


def _window_of(fold: Node) -> tuple[Value, tuple[Size, ...]]:
    """Different slices of one array are not repeated work."""
    value, indices, *_ = _array_of(fold)
    moving: dict[Symbol, Size] = {**dict.fromkeys(axes_in(*indices), 0), **dict.fromkeys(lookups_in(*indices), -1)}
    return value, tuple(substitute(index, moving) for index in indices)


def best_to_store(value: Value, users: Mapping[Value, Sequence[Value]], kept: set[Value], arrays: Arrays) -> Value:
    """The end of the elementwise epilogue through which all uses of `value` pass. It stops short of those `kept`."""
    best, size = value, arrays.volume(value)
    waiting = {user: arrays.position[user] for user in users.get(value, ())}
    frontier = sorted((position, user) for user, position in waiting.items())
    while frontier and value not in kept:
        _, user = heapq.heappop(frontier)
        op = arrays.definitions[user]
        in_place = is_elementwise(op) or op.name in ("arrange", "reshape")
        if not in_place or user in kept or user in arrays.stored or arrays.volume(user) != size:
            break
        merges = op.name == "reshape" and user.rank < op.operands[0].rank
        if not frontier and (is_elementwise(op) or merges) and user.dtype.itemsize <= best.dtype.itemsize:
            best = user
        for later in users.get(user, ()):
            if later not in waiting:
                waiting[later] = arrays.position[later]
                heapq.heappush(frontier, (waiting[later], later))
    return best


def cuts(
    values: Sequence[Value], users: Mapping[Value, Sequence[Value]], kept: set[Value], arrays: Arrays, in_grid: bool
) -> Iterator[tuple[Value, str]]:
    """Where to end a launch so that none grows without bound, which also keeps planning linear.

    `values` are in program order. The caller stores each array that is yielded before the next is looked for.
    """
    live: dict[Value, _Work] = {}
    for value in values:
        op = arrays.definitions[value]
        if op.name == "reshape" and arrays.is_pending(op.operands[0]) and _regroups(op, arrays):
            yield op.operands[0], "it is reshaped in a way that tiles cannot follow"
        while op.name == "dot" and not in_grid and (found := _product_within(op, arrays)):
            yield _plain_factor(*found, arrays) or best_to_store(found[0], users, kept, arrays), _RECOMPUTED
        sources = [live[operand] for operand in op.operands if operand in live and arrays.is_pending(operand)]
        own = {op} if op.name in (*FOLDS, *MOVES) else ()
        work = _Work(frozenset(own).union(*(x.ops for x in sources)), 1 + max((x.depth for x in sources), default=0))
        for operand in (operand for operand in op.operands if users[operand][-1] is value):
            live.pop(operand, None)
        if value not in users or not arrays.is_pending(value):
            continue
        live[value] = work
        if work.fullness < 1 or not is_elementwise(op):
            continue
        # Wait for a point where this array is all that is left of the work, but not for ever.
        tied = [v for v, other in live.items() if v is value or not other.ops.isdisjoint(work.ops)]
        if (len(tied) == 1 or work.fullness >= 2) and not any(map(arrays.is_huge, tied)):
            for cut in tied:
                del live[cut]
                yield cut, "enough work has been fused into one launch"


class _Work(NamedTuple):
    """What has been fused into an array so far: its reductions and windows, and its longest chain of ops."""

    ops: frozenset[Op]
    depth: int

    @property
    def fullness(self) -> float:
        folds = sum(op.name in FOLDS for op in self.ops)
        return max(folds / MOST_FOLDS, (len(self.ops) - folds) / MOST_WINDOWS, self.depth / LONGEST_CHAIN)


def _product_within(dot: Op, arrays: Arrays) -> tuple[Value, Value] | None:
    """A product that feeds a wide one, and the factor that it makes. Planning would find it after a wasted attempt."""
    for operand, width in zip(dot.operands, (dot.result.shape[-1], dot.result.shape[-2])):
        for value in reversed(arrays.upstream([operand])):
            if arrays.definitions[value].name == "dot" and arrays.volume(value) == arrays.volume(operand):
                inner = arrays.definitions[value].operands[0].shape[-1]
                if not (arrays.sizing.is_short([inner]) or arrays.sizing.is_short([width]) or arrays.is_huge(value)):
                    return value, operand
    return None


def _plain_factor(product: Value, factor: Value, arrays: Arrays) -> Value | None:
    """The factor, if it is an elementwise function of the product. Storing it spares every tile from applying that."""
    while (op := arrays.definitions[factor]).name == "arrange":
        factor = op.operands[0]
    made = {product}
    for value in arrays.upstream([factor]):
        if not made.isdisjoint((op := arrays.definitions[value]).operands):
            if not (is_elementwise(op) or op.name == "arrange"):
                return None
            made.add(value)
    return factor


def _regroups(op: Op, arrays: Arrays) -> bool:
    """Whether a reshape splits an axis elsewhere than where it was merged."""
    for before, after in arrays.groups(op):
        digits = [n for axis in before for n in arrays.dimensions(op.operands[0])[axis].digits if n != 1]
        lengths = [op.result.shape[axis] for axis in after if op.result.shape[axis] != 1]
        if (
            len(digits) > 1
            and len(lengths) > 1
            and all(math.prod(digits[i:]) != lengths[-1] for i in range(len(digits)))
        ):
            return True
    return False
