"""Finds the masks that empty tiles which no bound on a loop can exclude, as document ids and block masks do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from tkdsl.ir.dtypes import bool_
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.fusion.cost_model.array_costs import matmul_rate
from tkdsl.lowering.fusion.emit.mask_bounds import is_plain, run_length
from tkdsl.lowering.fusion.emit.masked_tile_skipping import hiding_values
from tkdsl.lowering.fusion.loop_nests.indices import unit_axes
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Node, axes_in, in_order, volume, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import ReductionLoop
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul
from tkdsl.lowering.fusion.sizing import Sizing

BLOCK = 128  # the usual tile of chained matmuls
SHORTEST_BLOCK = 64  # the rows of one MMA
FEWEST_BLOCKS = 3  # A shorter loop could not repay the launch that lists them.
LISTING_SHARE = 1 / 20  # of a loop's time, that reading a whole mask beforehand may take
LISTING_OPS = 4  # for each element of such a mask


@dataclass(frozen=True, eq=False)
class DataMask:
    """A loop's elements count only where each of the `tests` has its outcome."""

    tests: dict[Node, bool]
    irregular: list[Node]  # those that call for a list
    axis: Axis  # of the loop, along which blocks are listed
    blocks: dict[Axis, int]  # their length along each axis that is cut, with that one last
    dense: frozenset[Node]  # the reads that are cheap enough to look at every element of


def find_data_mask(loop: ReductionLoop, nest: Nest, sizing: Sizing) -> DataMask | None:
    if not nest.has_matmul:
        return None
    own = loop.domain.axes
    nodes = list(walk(loop.roots(), lambda node: node.domain.depth >= loop.domain.depth))
    matmuls = [node for node in nodes if is_matmul(node) and not node.axes.isdisjoint(own)]
    is_chained = len(matmuls) > 1 and not loop.body.loops
    biases = _biases(nodes, own) if is_chained else []
    flags = (node for node in nodes if node.dtype is bool_ and is_plain(node))
    if not matmuls or not (biases or any(_is_irregular(flag, own, nest.tiled, nodes) for flag in flags)):
        return None
    tests = _tests(loop, biases)
    # Any other matrix of floats is data, and a comparison seldom empties a whole block of it.
    reads = (x for x in walk(tests) if x.op == "read" and (x in biases or not x.dtype.is_float))
    dense = frozenset(x for x in reads if _is_elementwise(x, nest.tiled) and _is_cheap(x, matmuls, sizing))
    if not (irregular := [test for test in tests if _is_irregular(test, own, nest.tiled, dense)]):
        return None
    axis = next(axis for axis in reversed(own) if any(axis in test.axes for test in irregular))
    tests = {x: outcome for x, outcome in tests.items() if x in irregular or axis not in x.axes or _is_affine(x)}
    # A matmul with a long K axis has tiles as large as any, and a block must not be smaller.
    usual = BLOCK if is_chained else max(BLOCK, sizing.chip.longest_matmul_axis)
    others = frozenset().union(*(test.axes for test in tests)).difference(own[own.index(axis) :])
    cut = [*(other for other in in_order(others) if not other.whole), axis]
    blocks = {x: _block_length(x, irregular, usual) if x in nest.tiled else 1 for x in cut}
    if sizing.typical(axis.length) <= (FEWEST_BLOCKS - 1) * blocks[axis]:
        return None
    blocks = {x: block for x, block in blocks.items() if x is axis or not at_most(x.length, block)}
    mask = DataMask(tests, irregular, axis, blocks, dense)
    return mask if _may_repay(mask, nodes, matmuls, sizing) else None


def _may_repay(mask: DataMask, nodes: list[Node], matmuls: list[Node], sizing: Sizing) -> bool:
    """One worker lists a whole row of blocks, which can take longer than the loop does when all of them share it."""
    chip, rates = sizing.chip, sizing.chip.rates
    reads = (x for x in walk(mask.tests) if x.op == "read")
    vectors = (x for x in reads if any(mask.axis in unit_axes(index) for index in x.detail.indices))
    listing = sizing.typical(mask.axis.length) * sum(x.dtype.itemsize for x in vectors) * chip.workers / rates.cache
    loaded = sum(sizing.typical(volume(x.axes)) * x.dtype.itemsize for x in nodes if x.op == "read")
    return listing <= rates.launch_seconds + max(loaded / rates.memory, _matmul_seconds(matmuls, sizing))


def _matmul_seconds(matmuls: list[Node], sizing: Sizing) -> float:
    rate_of = {x: matmul_rate(x.operands[0].dtype, x.detail.precision, sizing.chip.rates) for x in matmuls}
    return sum(sizing.typical(volume(x.axes)) / rate for x, rate in rate_of.items())


def _biases(nodes: list[Node], own: tuple[Axis, ...]) -> list[Node]:
    """The float arguments that may be masks. One that is read twice, or at `i - j`, is a decay or a learned bias."""
    reads = [x for x in nodes if x.op == "read" and x.dtype.is_float and not x.dtype.is_float8]
    counts = Counter(read.detail.source for read in reads)
    factors = {operand.unwidened() for node in nodes if node.op == "product" for operand in node.operands}
    factors |= {node.operands[1].unwidened() for node in nodes if node.op == "div"}  # such as a softmax's saved sum
    reads = [read for read in reads if read not in factors]
    once = (x for x in reads if counts[x.detail.source] == 1 and not (x.detail.source.producer or x.operands))
    return [x for x in once if not x.axes.isdisjoint(own) and all(len(axes_in(i)) < 2 for i in x.detail.indices)]


def _tests(loop: ReductionLoop, biases: list[Node]) -> dict[Node, bool]:
    """Returns the smallest expressions that can hide an element, each with the outcome that does not."""

    def tried(node: Node) -> tuple[float, ...]:
        if node.domain.depth > loop.domain.depth:
            return ()
        return (False, True) if node.dtype is bool_ else (-math.inf,) if node in biases else ()

    hiding = dict(hiding_values(loop, tried))
    smallest = {x: number for x, number in hiding.items() if hiding.keys().isdisjoint(x.operands) and is_plain(x)}
    return {x.apply("ne", n) if x in biases else x: x in biases or not n for x, n in smallest.items()}


def _is_affine(test: Node) -> bool:
    return test.op in ("lt", "le") and not any(node.op in ("mod", "xor", "and") for node in walk([test]))


def _is_irregular(test: Node, own: tuple[Axis, ...], tiled: frozenset[Axis], dense: Container[Node]) -> bool:
    """Whether `test` may empty tiles anywhere along the loop. A stride, such as `j % 2 == 0`, empties none."""
    reads = [node for node in walk([test]) if node.op == "read"]
    if test.axes.isdisjoint(own) or any(_is_elementwise(read, tiled) and read not in dense for read in reads):
        return False
    has_vector = any(not read.axes.isdisjoint((*own, *tiled)) for read in reads)
    return has_vector or test.op in ("and", "or", "xor", "where") or any(run_length(test, axis) > 1 for axis in own)


def _is_elementwise(read: Node, tiled: frozenset[Axis]) -> bool:
    """Whether it has an element of its own for each element of a tile, which a table of blocks or of ids has not."""
    return len(tiled.intersection(axis for index in read.detail.indices for axis in unit_axes(index))) > 1


def _is_cheap(read: Node, matmuls: list[Node], sizing: Sizing) -> bool:
    """Whether to read a whole mask once more, which costs little if many heads share it."""
    rates = sizing.chip.rates
    each = read.dtype.itemsize / rates.memory + LISTING_OPS / rates.arithmetic
    return each * sizing.typical(volume(read.axes)) <= LISTING_SHARE * _matmul_seconds(matmuls, sizing)


def _block_length(axis: Axis, tests: list[Node], usual: int) -> int:
    """Follows the mask's own blocks, unless they are so short that the shortest tiles would seldom be empty."""
    runs = [run for test in tests if 2 * (run := run_length(test, axis)) >= SHORTEST_BLOCK]
    return max(1 << min([usual, *runs]).bit_length() - 1, SHORTEST_BLOCK)
