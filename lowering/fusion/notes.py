"""The notes in which the report tells what fusion did, with the user's source lines."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any

from tkdsl.errors import Location

_LONGEST_QUOTE = 48


@dataclass(frozen=True)
class StoredNote:
    name: str
    location: Location | None
    reason: str
    nbytes: int

    def __str__(self) -> str:
        return f"stored {self.name} ({place_of(self.location)}, {_amount(self.nbytes)}): {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        line = _line(self.location)
        return {"kind": "stored", "name": self.name, "line": line, "reason": self.reason, "bytes": self.nbytes}


@dataclass(frozen=True)
class SplitNote:
    location: Location | None
    parts: int

    def __str__(self) -> str:
        return f"split-K: the loop at {place_of(self.location)} runs in {self.parts} parts, which a launch then merges"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "split", "line": _line(self.location), "parts": self.parts}


@dataclass(frozen=True)
class StripMiningNote:
    name: str
    location: Location | None
    reason: str

    def __str__(self) -> str:
        return f"strip mining: {self.name} ({place_of(self.location)}) is computed in strips, because {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "strips", "name": self.name, "line": _line(self.location), "reason": self.reason}


@dataclass(frozen=True)
class SharedSweepNote:
    name: str
    location: Location | None
    is_in_turn: bool

    def __str__(self) -> str:
        how = "its tiles add to it in memory, in a fixed order" if self.is_in_turn else "a later launch adds its parts"
        return f"shared sweep: {self.name} ({place_of(self.location)}) is summed along a launch's grid, and {how}"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "shared sweep", "name": self.name, "line": _line(self.location), "in_turn": self.is_in_turn}


@dataclass(frozen=True)
class SortNote:
    location: Location | None
    method: str

    def __str__(self) -> str:
        return f"sorting: {quote('', self.location)} ({place_of(self.location)}) {self.method}"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "sort", "line": _line(self.location), "method": self.method}


@dataclass(frozen=True)
class ConvolutionNote:
    location: Location | None
    is_direct: bool
    is_last: bool

    @property
    def method(self) -> str:
        channels = "last" if self.is_last else "first"
        return f"{'a direct loop' if self.is_direct else 'an implicit GEMM'}, with channels {channels}"

    def __str__(self) -> str:
        return f"convolution: {quote('', self.location)} ({place_of(self.location)}) is {self.method}"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "convolution", "line": _line(self.location), "method": self.method}


@dataclass(frozen=True)
class SweepNote:
    """Describes one reduction loop, which the report calls a sweep."""

    length: str
    depth: int
    recurrence: list[str]  # empty if it only writes
    writes: bool
    scans: bool
    masks: list[str]
    listed: list[str]  # the masks whose visible tiles an earlier launch lists
    reason: str | None

    def lines(self) -> list[str]:
        actions = {"scans": self.scans, "reduces": self.recurrence, "writes": self.writes}
        does = " and ".join(action for action, applies in actions.items() if applies)
        lines = [f"a sweep over {self.length} {does}", *(f"  {step}" for step in self.recurrence)]
        lines += [f"  it skips the tiles that {mask} leaves empty" for mask in self.masks]
        lines += [f"  it visits only the tiles that an earlier launch finds {x} leaves visible" for x in self.listed]
        if self.reason:
            lines.append(f"  it is a pass of its own because {self.reason}")
        return ["  " * self.depth + line for line in lines]


@dataclass(frozen=True)
class FusedNote:
    """`passes` is the greatest number of reduction loops over any one axis. Rows held on chip count as one pass."""

    results: list[str]
    source: dict[str, str]
    launches: int  # 0 inside a user's grid
    passes: int
    held: list[str]
    sweeps: list[SweepNote]
    bytes_saved: int

    def __str__(self) -> str:
        into = "1 launch" if self.launches else "loops inside the grid"
        passes = {0: "", 1: ", 1 pass"}.get(self.passes, f", {self.passes} passes")
        lines = [f"fused into {into}{passes}: {', '.join(self.results)}"]
        lines += [f"  {place}  {text}" for place, text in self.source.items()]
        if self.held:
            lines.append(f"  held whole on chip: {', '.join(self.held)}")
        lines += [line for sweep in self.sweeps for line in sweep.lines()]
        return "\n".join([*lines, f"  saves {_amount(self.bytes_saved)} of intermediates written and read"])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "fused", **asdict(self)}


def _line(location: Location | None) -> int | None:
    return location.innermost.line if location else None


def quote(name: str, location: Location | None, ticks: bool = True) -> str:
    """Returns the user's name for a value, or else the expression that they wrote."""
    at = location and location.innermost
    if name and not (location and location.internal):
        return f"`{name}`" if ticks else name
    text = at.text[at.column : at.end_column].strip() if at else name or "a value"
    text = text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."
    return f"`{text}`"


def place_of(location: Location | None) -> str:
    return f"{os.path.basename(location.innermost.file)}:{location.innermost.line}" if location else "?"


def _amount(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"
