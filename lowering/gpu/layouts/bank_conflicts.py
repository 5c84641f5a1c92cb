"""Removes the bank conflicts of layout conversions, by fitting an XOR swizzle to each tile's writer and readers.

TMA and wgmma know three swizzles, which suit lanes that take consecutive rows. A tile that only threads touch may have
any other.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tkdsl.ir.core import Block, Op, Shared, Value
from tkdsl.ir.layouts import BANKS_BYTES, VECTOR_BYTES, WARP, Digit, Layout, XorSharedLayout, places
from tkdsl.ir.ops.scheduled import channels_of, layout_of
from tkdsl.lowering.gpu.layouts.views import Arranged

WORD_BYTES = 4  # of one bank
_ROW_BIT = BANKS_BYTES.bit_length() - 1  # the lowest address bit that does not choose a bank

Flips = tuple[tuple[int, int], ...]


def vector_of(tile: Shared, layout: Layout) -> tuple[int, int]:
    """How many elements a thread moves in one access to `tile`, and how far apart their registers are."""
    runs = ((d.size, at) for d, at in places(layout.registers) if (d.axis, d.stride) == (tile.layout.inner, 1))
    run, apart = next(runs, (1, 1))
    flips = tile.layout.flips if isinstance(tile.layout, XorSharedLayout) else ()
    unbroken = min((1 << target for _, target in flips), default=VECTOR_BYTES)
    return math.gcd(run, min(unbroken, VECTOR_BYTES) // tile.dtype.itemsize), apart


def scalar_fragment(dot: Op, side: int) -> tuple[Layout, int]:
    """What a thread reads of an operand for a few steps of a matmul without tensor cores, and how many those are."""
    a, summed = dot.operands[0], dot.result.rank - 1 - side
    steps = math.gcd(a.type.static_shape[-1], VECTOR_BYTES // max(a.dtype.itemsize, WORD_BYTES))
    own = layout_of(dot.result).mapped(lambda axis: None if axis == summed else axis)
    return Layout.of([Digit(summed, steps, 1), *own.registers], own.threads), steps


def is_transposed_fragment(load: Op) -> bool:
    """Whether this loads an 8-bit A whose thread holds two neighbours of each row, as `ldmatrix.trans` gives them."""
    tile, layout = load.operands[0].type, layout_of(load.result)
    if not isinstance(tile, Shared) or tile.dtype.itemsize != 1 or len(layout.registers) < 3:
        return False
    inner, (first, second, halves) = tile.layout.inner, layout.registers[:3]
    lanes = [Digit(first.axis, 4, 4), Digit(inner, 8, 2)]
    has_blocks = (first, second) == (Digit(halves.axis, 4, 1), Digit(inner, 2, 1))
    return has_blocks and (halves.stride, halves.size % 2) == (16, 0) and layout.lanes_and_warps()[0] == lanes


def fit_swizzles(consumer: Block, grid: Op) -> None:
    """Takes the tiles that are staged, and the ring buffers that the consumers fill for themselves."""
    channels = channels_of(grid)
    own = {name for name, channel in channels.items() if channel.source == channel.destination}
    tiles: dict[Value | str, list[Value]] = defaultdict(list)  # by the staged tile, or by the channel
    layouts: dict[Value | str, list[Layout | None]] = defaultdict(list)
    homes: dict[Value, Value | str] = {}
    for op in consumer.walk():
        if op.name == "store_shared":
            homes[op.result] = op.result
            layouts[op.result].append(None if isinstance(op.operands[0].type, Shared) else layout_of(op.operands[0]))
        elif op.name == "receive" and op["channel"] in own:
            homes[op.result] = op["channel"]
        elif op.name == "arrange" and op.operands[0] in homes:
            homes[op.result] = homes[op.operands[0]]
        for side, operand in enumerate(op.operands):
            if operand in homes and op.name != "arrange":
                layouts[homes[operand]].append(_layout_read(op, side))
    for value, home in homes.items():
        tiles[home].append(value)
    for home, values in tiles.items():
        tile, accesses = values[0].type, layouts[home]
        assert isinstance(tile, Shared)
        if not all(accesses) or (isinstance(home, str) and channels[home].gathered):
            continue
        if isinstance(home, str):  # `cp.async` writes whole vectors, in the order in which they lie.
            tile = _fitted(tile, tuple(accesses), VECTOR_BYTES)
            channels[home] = replace(channels[home], tiles=(tile,))
        else:
            tile = _fitted(tile, tuple(accesses), WORD_BYTES)
        for value in values:
            value.type = Shared(value.dtype, value.shape, tile.layout.mapped(Arranged.of(value).outer_axis))
    grid.attributes["channels"] = tuple(channels.values())


def _layout_read(op: Op, side: int) -> Layout | None:
    """None for a reader whose accesses are not plain vectors, and which keeps the usual swizzle."""
    if op.name not in ("load_shared", "dot") or (op.name == "load_shared" and is_transposed_fragment(op)):
        return None
    layout = scalar_fragment(op, side)[0] if op.name == "dot" else layout_of(op.result)
    return Arranged.of(op.operands[side]).inward(layout)


@lru_cache(maxsize=1 << 10)
def _fitted(tile: Shared, layouts: tuple[Layout, ...], shortest: int) -> Shared:
    """A swizzle of the bits within a vector shortens that vector, to `shortest` at most, so it is tried last."""
    itemsize = tile.dtype.itemsize
    if tile.nbytes % BANKS_BYTES or tile.layout.inner is None:
        return tile
    sizes = ((x, vector_of(tile, x)[0] * itemsize, x.register_count * itemsize) for x in layouts)
    accesses = [(_lane_offsets(tile, layout), each, nbytes) for layout, each, nbytes in sizes]

    def conflicts(flips: Flips, longest: int) -> int:
        return sum(_conflicts(offsets, flips, min(each, longest), nbytes) for offsets, each, nbytes in accesses)

    def flipped(flips: Flips) -> Shared:
        return replace(tile, layout=XorSharedLayout(tile.layout.order, tile.layout.swizzle, flips))

    if tile.layout.swizzle and not conflicts((), VECTOR_BYTES):  # Then addresses differ only by constants.
        return flipped(())
    usual = tuple((_ROW_BIT + i, 4 + i) for i in range((tile.layout.swizzle // VECTOR_BYTES).bit_length() - 1))
    fewest, best = conflicts(usual, VECTOR_BYTES), tile
    for longest in (n for n in (16, 8, WORD_BYTES) if n >= max(itemsize, shortest)):
        if not fewest:
            break
        sources, targets = range(_ROW_BIT, (tile.nbytes - 1).bit_length()), range(longest.bit_length() - 1, _ROW_BIT)
        flips: Flips = ()
        left = conflicts(flips, longest)
        while left:  # A flip that helps halves some access's conflicts. Flips with one shift are computed together.
            longer = ((*flips, flip) for flip in itertools.product(sources, targets))
            ranked = ((conflicts(x, longest), len({a - b for a, b in x}), x) for x in longer)
            found, _, more = min(ranked, default=(left, 0, ()))
            if found >= left:
                break
            left, flips = found, more
        if left < fewest:
            fewest, best = left, flipped(flips)
    return best


def _lane_offsets(tile: Shared, layout: Layout) -> list[int]:
    """Where each lane's first element lies, before the swizzle."""
    shape, inner, itemsize = tile.static_shape, tile.layout.order[-1], tile.dtype.itemsize
    width, lanes, offsets = tile.layout.swizzle or shape[inner] * itemsize, places(layout.lanes_and_warps()[0]), []
    for lane in range(WARP):
        at = [sum(lane // p % d.size * d.stride for d, p in lanes if d.axis == axis) for axis in range(tile.rank)]
        row, within = divmod(at[inner] * itemsize, width)
        for axis in tile.layout.order[:-1]:
            row = row * shape[axis] + at[axis]
        offsets.append(row * width + within)
    return offsets


def _conflicts(offsets: Sequence[int], flips: Flips, each: int, nbytes: int) -> int:
    """The extra wavefronts of a warp whose lanes move `nbytes`, `each` at a time. One wavefront serves 128 bytes."""
    together = BANKS_BYTES // max(each, WORD_BYTES)
    words = set()
    for offset in offsets[:together]:
        for source, target in flips:
            offset ^= (offset >> source & 1) << target
        words.add(offset // WORD_BYTES)
    passes = max(Counter(word % WARP for word in words).values())
    return (passes - 1) * WARP // together * nbytes // each
