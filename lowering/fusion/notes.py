"""What fusion did, told against the user's source lines."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tkdsl.errors import Location
from tkdsl.ir.core import Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.arrays import INDEX_MAPS, Arrays
from tkdsl.lowering.fusion.nests import Nest
from tkdsl.lowering.fusion.nodes import Node, walk
from tkdsl.lowering.fusion.skipping import deciding_tests
from tkdsl.lowering.fusion.sweeps import Sweep

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "product": "@", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|"}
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
        line = self.location and self.location.innermost.line
        return {"kind": "stored", "name": self.name, "line": line, "reason": self.reason, "bytes": self.nbytes}


@dataclass(frozen=True)
class SplitNote:
    location: Location | None
    parts: int

    def __str__(self) -> str:
        return (
            f"the loop at {place_of(self.location)} only adds up, so {self.parts} blocks share it and are then summed"
        )

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "split", "line": self.location and self.location.innermost.line, "parts": self.parts}


@dataclass(frozen=True)
class StripNote:
    name: str
    location: Location | None
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({place_of(self.location)}) is made and used a strip at a time, since {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        line = self.location and self.location.innermost.line
        return {"kind": "strips", "name": self.name, "line": line, "reason": self.reason}


@dataclass(frozen=True)
class SweepNote:
    length: str
    depth: int
    recurrence: list[str]  # empty if it only writes
    writes: bool
    scans: bool
    masks: list[str]
    reason: str | None

    def lines(self) -> list[str]:
        does = " and ".join(["scans"] * self.scans + ["reduces"] * bool(self.recurrence) + ["writes"] * self.writes)
        lines = [f"a sweep over {self.length} {does}", *(f"  {step}" for step in self.recurrence)]
        lines += [f"  it skips the tiles that {mask} leaves empty" for mask in self.masks]
        lines += [f"  it is a pass of its own because {self.reason}"] if self.reason else []
        return ["  " * self.depth + line for line in lines]


@dataclass(frozen=True)
class FusedNote:
    """`passes` counts the sweeps that reduce over any one axis; rows that are held on chip make one."""

    results: list[str]
    source: dict[str, str]
    launches: int  # none inside a user's grid
    passes: int
    held: list[str]
    sweeps: list[SweepNote]
    bytes_saved: int

    def __str__(self) -> str:
        into = {0: "loops inside the grid", 1: "1 launch"}.get(self.launches, f"{self.launches} launches")
        passes = f", {self.passes} pass{'es' * (self.passes > 1)}" * bool(self.passes)
        lines = [f"fused into {into}{passes}: {', '.join(self.results)}"]
        lines += [f"  {place}  {text}" for place, text in self.source.items()]
        lines += [f"  held whole on chip: {', '.join(self.held)}"] if self.held else []
        lines += [line for sweep in self.sweeps for line in sweep.lines()]
        if self.launches > 1:
            lines.append("  the grid is too small for the machine, so sweeps are split across blocks and then merged")
        return "\n".join([*lines, f"  saves {_amount(self.bytes_saved)} of intermediates written and read"])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "fused", **asdict(self)}


def describe_launch(nest: Nest, launches: int, arrays: Arrays) -> FusedNote:
    ops = [arrays.definitions[value] for value in nest.fused]
    places = {(at.file, at.line): at for op in ops if op.location for at in op.location.chain()}
    kept = {output.value for output in nest.outputs}
    traffic: dict[Size, int] = {}  # the bytes that each position of an intermediate would cost, by its volume
    for value in (op.result for op in ops if op.name not in (*INDEX_MAPS, "load", "placed") and op.result not in kept):
        volume = arrays.volume(value)
        traffic[volume] = traffic.get(volume, 0) + 2 * value.dtype.itemsize
    return FusedNote(
        [label(out.value, arrays.definitions.get(out.value, out.op).location) for out in nest.outputs],
        {place_of(places[key]): places[key].text.strip() for key in sorted(places)},
        launches,
        _passes(nest),
        sorted({str(axis.length) for axis in nest.tiled if axis.whole}),
        [_describe_sweep(sweep) for sweep in nest.scope.walk()],
        sum(arrays.sizing.figure(volume) * nbytes for volume, nbytes in traffic.items()),
    )


def _passes(nest: Nest) -> int:
    reducing = [sweep for sweep in nest.scope.walk() if sweep.results]
    last = [s for s in reducing if all(inner.loop.lengths != s.loop.lengths for inner in s.body.walk())]
    counts = Counter(sweep.loop.lengths for sweep in last)
    return max(counts.values(), default=int(any(node.op == "fold" for node in nest.nodes)))


def _describe_sweep(sweep: Sweep) -> SweepNote:
    names = sweep.recurrence.names()
    known = {node: names[state] for state, node in sweep.step.old.items()}
    stateful: set[Node] = set()
    for node in walk(sweep.step.new.values(), lambda node: node.op != "fold"):
        if node.op in ("carried", "partial") or (node.op != "fold" and not stateful.isdisjoint(node.operands)):
            stateful.add(node)
    steps = []
    for state, node in sweep.step.new.items():
        steps.append(f"{names[state]}' = {_spell(node, known, stateful, False)}")
        known[node] = f"{names[state]}'"
    blocked = sweep.blocked
    return SweepNote(
        " x ".join(map(str, sweep.loop.lengths)),
        sweep.loop.depth,
        steps,
        bool(sweep.body.stores),
        bool(sweep.scans),
        [_quote(test.name, test.location) for test, _ in deciding_tests(sweep)],
        f"{blocked.reason}: {_quote('', at := blocked.node.location)} ({place_of(at)})" if blocked else None,
    )


def _spell(node: Node, known: Mapping[Node, str], stateful: set[Node], bracket: bool = True) -> str:
    """A step of a recurrence. Streams go by the user's names, and the guards against infinities are left out."""
    if node in known:
        return known[node]
    if node.op == "const":
        return f"{node.number:g}"
    if node not in stateful and node.op != "product":
        source = node.unwidened()
        return (
            source.detail.source.name if source.op == "read" else _quote(node.name or source.name, node.location, False)
        )
    if node.op == "cast" and node.unwidened() is not node:
        return _spell(node.operands[0], known, stateful, bracket)
    if node.op == "where" and (guarded := _without_guard(node)):
        return _spell(guarded, known, stateful, bracket)
    parts = [_spell(operand, known, stateful, node.op in _INFIX) for operand in node.operands]
    if node.op in _INFIX:
        text = f" {_INFIX[node.op]} ".join(parts)
        return f"({text})" if bracket and node.op not in ("mul", "product") else text
    if node.is_product_sum:
        return parts[0]
    name = node.detail.kind if node.op == "partial" else node.dtype.name if node.op == "cast" else node.op
    return f"{name}({', '.join(parts)})"


def _without_guard(node: Node) -> Node | None:
    test, chosen, otherwise = node.operands
    if test.op not in ("eq", "lt") or test.operands[1].number not in (0, float("inf"), float("-inf")):
        return None
    return otherwise if test.op == "eq" else chosen


def label(value: Value, location: Location | None) -> str:
    return _quote(value.name, location)


def _quote(name: str, location: Location | None, ticks: bool = True) -> str:
    """The user's name for something, or else the expression that they wrote."""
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
