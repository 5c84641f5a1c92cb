"""The record of every scheduling decision about a launch. Passes apply it, and decide nothing themselves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.ir.core import LoopAxis, Op, Value

_SPLITS = ("rows", "columns", "swapped rows", "swapped columns")
MMA_PARTITIONS = (*_SPLITS, "whole", "swapped whole", *(f"tcgen05 {split}" for split in _SPLITS), "scalar")
MERGES = ("memory", "cluster")
EIGHTHS = 8


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How one grid runs. Whatever is left out, the scheduler chooses.

    tiles: the size of each tile, by the name of its loop variable.
    warps: how many warps of a GPU block compute; with tensor cores, 4 for each consumer warpgroup.
    depth: the pipeline stages in each ring buffer of prefetched tiles, like Triton's `num_stages`.
        Without matmuls, how many iterations ahead a loop loads its tiles into registers.
    products: one of `MMA_PARTITIONS` for each matmul, in order. It says along which axis the warpgroups split the
        accumulator, whether they compute the transpose ("swapped"), and whether it is in tensor memory ("tcgen05").
    overlap: whether the consumers continue while their MMAs are in flight, rather than wait for each at once.
    stagger: software pipelining: whether a loop issues its last MMAs one iteration late, to overlap its other work.
    pingpong: ping-pong scheduling: whether the warpgroups issue their MMAs in turn, or an issuer serves them in turn.
    lazy_rescale: whether a warp skips rescaling its accumulator when every factor is 1.
    slack: whether an online softmax's anchor stays where it is until the maximum has risen by a margin.
    rescaling_warps: whether a role of its own rescales an accumulator that is in tensor memory.
    polynomial: how many eighths of an online softmax's exponentials a polynomial computes.
    registers: the `setmaxnreg` count of each consumer thread. The producer gets what is left.
    blocks: how many persistent blocks share the grid's tiles, or 0 for one block per tile.
    queue: a dynamic tile scheduler: whether blocks take their tiles from an atomic counter, each when it is free.
    cluster: the blocks in a thread block cluster, which take neighbouring tiles and multicast their common loads.
    pairs: `cta_group::2`: whether the two blocks of a cluster share each `tcgen05` MMA, and each hold half of its B.
    group: grouped rasterization, like Triton's `GROUP_SIZE_M`: the rows of tiles visited together, for L2 reuse.
    longest_first: whether axes along which tiles take longer, as under a causal mask, are visited backwards.
    staging: the shared-memory buffers that each warp has for TMA stores, or 0 to store from registers.
    split: split-K: how many blocks share each tile's reduction. Persistent `blocks` cap it at what fills them.
    merge: where those blocks merge their states: in global "memory", by the last to arrive, or across a "cluster".
    stream_k: stream-K: if whole waves of `blocks` leave at most so many tiles over, all the blocks share those out,
        each taking at least one `split`th of a tile. With 0, every tile is split alike.
    hold: whether a block keeps in shared memory its part of the rows that a later loop would load again.
    deterministic: whether tiles that add to the same elements wait for their turn, so that every run has the same bits.
    """

    tiles: Mapping[str, int] = field(default_factory=dict)
    warps: int | None = None
    depth: int | None = None
    products: tuple[str, ...] | None = None
    overlap: bool | None = None
    stagger: bool | None = None
    pingpong: bool | None = None
    lazy_rescale: bool | None = None
    slack: bool | None = None
    rescaling_warps: bool | None = None
    polynomial: int | None = None
    registers: int | None = None
    blocks: int | None = None
    queue: bool | None = None
    cluster: int | None = None
    pairs: bool | None = None
    group: int | None = None
    longest_first: bool | None = None
    staging: int | None = None
    split: int | None = None
    merge: str | None = None
    stream_k: int | None = None
    hold: bool | None = None
    deterministic: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tiles, Mapping):
            raise ArgumentError("a schedule's `tiles` maps loop variables to sizes", hint='write `tiles={"m": 128}`')
        object.__setattr__(self, "tiles", dict(self.tiles))
        counts = [(name, size, 1) for name, size in self.tiles.items()]
        counts += [(name, n, least) for name, least in _LEAST_COUNTS.items() if (n := getattr(self, name)) is not None]
        for name, number, least in counts:
            if type(number) is not int or not least <= number <= LARGEST_COUNT:
                hint = f"give {'' if least else '0 or '}a positive integer, of at most {LARGEST_COUNT:,}"
                raise ArgumentError(f"the schedule sets `{name}` to {number!r}", hint=hint)
        for name in (name for name in _SWITCHES if not isinstance(getattr(self, name), bool | None)):
            raise ArgumentError(f"the schedule sets `{name}` to {getattr(self, name)!r}", hint="give True or False")
        if (self.polynomial or 0) > EIGHTHS:
            raise ArgumentError(f"the schedule sets `polynomial` to {self.polynomial}", hint="give 0 to 8 eighths")
        if self.merge not in (None, *MERGES):
            raise ArgumentError(f"the schedule sets `merge` to {self.merge!r}", hint='give "memory" or "cluster"')
        if self.products is not None:
            if not isinstance(self.products, tuple | list) or any(p not in MMA_PARTITIONS for p in self.products):
                hint = f"list one plan for each matmul, out of {', '.join(map(repr, MMA_PARTITIONS))}"
                raise ArgumentError(f"the schedule sets `products` to {self.products!r}", hint=hint)
            object.__setattr__(self, "products", tuple(self.products))

    def __hash__(self) -> int:
        return hash((frozenset(self.tiles.items()), _all_but_tiles(self)))

    def __str__(self) -> str:
        parts = {
            " ".join(["tiles", *(f"{name}={size}" for name, size in self.tiles.items())]): self.tiles,
            f"{self.warps} warps" + (f" of {self.registers} registers" if self.registers else ""): self.warps,
            f"{self.depth} pipeline stage{'' if self.depth == 1 else 's'}": self.depth,
            f"matmuls by {', '.join(self.products or ())}": self.products,
            "no overlap": self.overlap is False,
            "software pipelining": self.stagger,
            "ping-pong": self.pingpong,
            "lazy rescaling": self.lazy_rescale,
            "slack in the anchor": self.slack,
            "rescaling warps": self.rescaling_warps,
            f"{self.polynomial}/{EIGHTHS} of the exponentials by polynomial": self.polynomial,
            f"split across {'clusters of ' if self.merge == 'cluster' else ''}{self.split} blocks": (self.split or 1)
            > 1,
            f"stream-K for up to {self.stream_k} tiles": self.stream_k,
            "rows held in shared memory": self.hold,
            f"{self.blocks} persistent blocks": self.blocks,
            "tiles from a queue": self.queue,
            f"clusters of {self.cluster}": (self.cluster or 1) > 1,
            "MMAs in pairs": self.pairs,
            f"groups of {self.group}": (self.group or 1) > 1,
            "adds in a fixed order": self.deterministic,
            "unordered adds": self.deterministic is False,
            "longest first": self.longest_first,
            "TMA stores" if self.staging == 1 else f"TMA stores from {self.staging} buffers": self.staging,
        }
        return "; ".join(text for text, applies in parts.items() if applies)


LARGEST_COUNT = 1 << 30
_LEAST_COUNTS = {"warps": 1, "depth": 1, "registers": 1, "blocks": 0, "cluster": 1, "group": 1, "staging": 0}
_LEAST_COUNTS |= {"split": 1, "stream_k": 0, "polynomial": 0}
_SWITCHES = ["overlap", "stagger", "pingpong", "lazy_rescale", "longest_first", "queue", "hold", "deterministic"]
_SWITCHES += ["pairs", "slack", "rescaling_warps"]
_all_but_tiles = attrgetter("products", "merge", *_LEAST_COUNTS, *_SWITCHES)

Pins = tuple[Schedule, ...]  # none, one for all the grids, or one for each


def decide(schedule: Schedule, **decisions: Any) -> Schedule:
    """`dataclasses.replace` for a search, which makes thousands of schedules and need not check its own decisions."""
    changed = object.__new__(Schedule)
    vars(changed).update(vars(schedule), **decisions)
    return changed


def named_tiles(grid: Op) -> dict[str, LoopAxis]:
    """The tiled axes of a grid, under the names that a schedule uses. A repeated name becomes `n.1`, `n.2`, ..."""
    named: dict[str, LoopAxis] = {}
    for axis in (axis for op in grid.walk() for axis in op.axes if axis.tile_size):
        stem = axis.position.name or "tile"
        named[next(name for i in range(len(named) + 1) if (name := f"{stem}.{i}" if i else stem) not in named)] = axis
    return named


def tile_symbol(axis: LoopAxis) -> Value:
    assert axis.tile_size is not None
    return axis.tile_size
