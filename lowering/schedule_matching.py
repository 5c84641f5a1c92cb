"""Matches the schedules that a user gives to the launches that a kernel has.

They need not be the launches that the schedules were made for: another release, or other sizes, may plan other grids.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Block, Function, Op
from tkdsl.ir.ops.merges import mergeable_loops
from tkdsl.lowering.schedule import Schedule, named_tiles
from tkdsl.lowering.schedule_files import FiledPins


@dataclass(frozen=True)
class MergeLaunchNote:
    number: int

    def __str__(self) -> str:
        return f"schedule {self.number} is for a launch that merges a split reduction, which now needs no launch"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "merge launch", "schedule": self.number}


def pins_for(function: Function, pins: Sequence[Schedule]) -> list[Schedule]:
    """One schedule for each grid, after checking that what they pin exists and is free to pin."""
    grids = function.grids()
    own = [grid for grid in grids if "lists_tiles" not in grid.attributes]
    if len(own) < len(grids) != len(pins):  # The schedules are for the launches that do the work.
        rest = replace(function, body=Block(ops=own))
        found = dict(zip(own, pins_for(rest, pins)))
        return [found.get(grid, Schedule()) for grid in grids]
    try:
        return _checked(function, pins)
    except ArgumentError:
        if len(pins) <= len(grids) and not is_tuned(pins):
            raise
    matches = _aligned(grids, pins)
    each = [Schedule() if i is None else pins[i] for i in matches]
    spare = [i for i in range(len(pins)) if i not in matches]
    merges = [i for i in spare if i - 1 in matches and mergeable_loops(grids[matches.index(i - 1)])]
    if is_tuned(pins):
        for i in (i for i in spare if i not in merges):
            warn_of_unused(pins, f"launch {i + 1}", f"`{function.name}` has no launch like it")
        each = [_fitted(pin, grid, pins) for pin, grid in zip(each, grids)]
    elif spare != merges:
        each = list(pins)
    function.notes += [MergeLaunchNote(i + 1) for i in merges]
    return _checked(function, each)


def is_tuned(pins: Sequence[Schedule]) -> bool:
    """A file that names its kernel or lists its launches was right when it was written, so a misfit is no mistake."""
    return isinstance(pins, FiledPins) and (pins.kernel is not None or len(pins) > 1)


def warn_of_unused(pins: Sequence[Schedule], what: str, reason: str) -> None:
    assert isinstance(pins, FiledPins)
    message = f"{what} of {pins.source} is not used, because {reason}. Tune the kernel again to renew the file"
    warnings.warn(message, stacklevel=2)


def _checked(function: Function, pins: Sequence[Schedule]) -> list[Schedule]:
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
    if is_tuned(pins) and any(_likeness(grid, pin) == 0 for grid, pin in zip(grids, each) if pin.products is not None):
        raise ArgumentError("the schedule is for other matmuls")
    return each


def _likeness(grid: Op, pin: Schedule) -> float:
    """From 0 to 1: by their tiles' names, if they agree on the number of matmuls."""
    if pin.products is not None and len(pin.products) != sum(op.name == "dot" for op in grid.walk()):
        return 0
    names = named_tiles(grid).keys()
    return (1 + len(names & pin.tiles.keys())) / (1 + len(names | pin.tiles.keys()))


def _aligned(grids: Sequence[Op], pins: Sequence[Schedule]) -> list[int | None]:
    """The number of each grid's schedule, in the matching that keeps their order and is most alike."""

    @cache
    def best(grid: int, pin: int) -> tuple[float, tuple[int | None, ...]]:
        if grid == len(grids) or pin == len(pins):
            return 0, (None,) * (len(grids) - grid)
        (paired, rest), (skipped, others) = best(grid + 1, pin + 1), best(grid + 1, pin)
        options = [best(grid, pin + 1), (skipped, (None, *others))]
        if likeness := _likeness(grids[grid], pins[pin]):
            options.insert(0, (likeness + paired, (pin, *rest)))
        return max(options, key=lambda option: option[0])

    return list(best(0, 0)[1])


def _fitted(pin: Schedule, grid: Op, pins: Sequence[Schedule]) -> Schedule:
    spans, tiles = {name: axis.range for name, axis in named_tiles(grid).items()}, {}
    for name, size in pin.tiles.items():
        if (span := spans.get(name)) and span.step in (None, size) and size % span.multiple_of == 0:
            tiles[name] = size
        else:
            warn_of_unused(pins, f"the tile `{name}` of {size}", "its launch has no such tile")
    return replace(pin, tiles=tiles)
