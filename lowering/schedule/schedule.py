"""The one record of every decision about a launch. Passes apply it, and decide nothing themselves."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Function, LoopAxis, Op, Value

PRODUCT_PLANS = ("rows", "columns", "swapped rows", "swapped columns", "whole", "swapped whole", "scalar")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How one grid runs. Whatever is left out, the scheduler chooses.

    tiles: the size of each tile, by the name of its loop variable.
    warps: how many warps of a GPU block compute; with tensor cores, 4 for each consumer warpgroup.
    depth: the slots in each ring of tiles that the producer loads ahead.
    products: one of `PRODUCT_PLANS` for each product, in order. It says which axis of the tensor cores' result the
        warpgroups share out, and whether they compute the transpose ("swapped").
    overlap: whether the consumers carry on while their products are in flight, rather than wait for each at once.
    """

    tiles: Mapping[str, int] = field(default_factory=dict)
    warps: int | None = None
    depth: int | None = None
    products: tuple[str, ...] | None = None
    overlap: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tiles, Mapping):
            raise ArgumentError("a schedule's `tiles` maps loop variables to sizes", hint='write `tiles={"m": 128}`')
        object.__setattr__(self, "tiles", dict(self.tiles))
        optional = {name: number for name in ("warps", "depth") if (number := getattr(self, name)) is not None}
        for name, number in (*self.tiles.items(), *optional.items()):
            if type(number) is not int or number < 1:
                raise ArgumentError(f"the schedule sets `{name}` to {number!r}", hint="give a positive integer")
        if not isinstance(self.overlap, bool | None):
            raise ArgumentError(f"the schedule sets `overlap` to {self.overlap!r}", hint="give True or False")
        if self.products is not None:
            if not isinstance(self.products, tuple | list) or any(p not in PRODUCT_PLANS for p in self.products):
                hint = f"list one plan for each product, out of {', '.join(map(repr, PRODUCT_PLANS))}"
                raise ArgumentError(f"the schedule sets `products` to {self.products!r}", hint=hint)
            object.__setattr__(self, "products", tuple(self.products))

    def __hash__(self) -> int:
        return hash((frozenset(self.tiles.items()), self.warps, self.depth, self.products, self.overlap))

    def __str__(self) -> str:
        parts = [" ".join(["tiles", *(f"{name}={size}" for name, size in self.tiles.items())])] if self.tiles else []
        parts += [f"{self.warps} warps"] if self.warps else []
        parts += [f"rings of {self.depth}"] if self.depth else []
        parts += [f"products by {', '.join(self.products)}"] if self.products else []
        return "; ".join(parts + ["no overlap"] * (self.overlap is False))


Pins = tuple[Schedule, ...]  # none, one for all the grids, or one for each


def as_pins(spec: Any) -> Pins:
    """From what a user passes as `schedule=`: None, a file, a `Schedule` or a dict of its fields, or a list."""
    if isinstance(spec, str | os.PathLike) or (isinstance(spec, Mapping) and "version" in spec):
        from tkdsl.lowering.schedule.files import read_schedules

        return read_schedules(spec)
    if spec is None or isinstance(spec, Schedule):
        return () if spec is None else (spec,)
    if isinstance(spec, list | tuple):
        return tuple(pin for item in spec for pin in as_pins(item) or (Schedule(),))
    names = [item.name for item in fields(Schedule)]
    if isinstance(spec, Mapping) and set(spec) <= set(names):
        return (Schedule(**spec),)
    raise ArgumentError(f"{spec!r} is not a schedule", hint=f"give a `tk.Schedule`, or a dict of {', '.join(names)}")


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


def pins_for(function: Function, pins: Sequence[Schedule]) -> list[Schedule]:
    """One schedule for each grid, after checking that what they pin exists and is free to pin."""
    grids = function.grids()
    if len(pins) not in (0, 1, len(grids)):
        message = f"{len(pins)} schedules were given, but `{function.name}` has {len(grids)} launches"
        raise ArgumentError(message, hint="give one schedule for all of them, or one for each")
    each = list(pins) if len(pins) == len(grids) else [pins[0] if pins else Schedule()] * len(grids)
    for pin in pins:
        served = [named_tiles(grid) for grid, its in zip(grids, each) if its is pin]
        for name, size in pin.tiles.items():
            spans = [tiles[name].range for tiles in served if name in tiles]
            if not spans:
                known = ", ".join(dict.fromkeys(name for tiles in served for name in tiles)) or "none"
                raise ArgumentError(f"the schedule names no tile of the kernel: `{name}`", hint=f"its tiles: {known}")
            if any(span.step not in (None, size) or size % span.multiple_of for span in spans):
                hint = "the kernel's own `size=` and `multiple_of=` stand; change them there"
                raise ArgumentError(f"the schedule cannot make tile `{name}` {size} long", hint=hint)
    return each
