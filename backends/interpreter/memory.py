"""Shadow memory for race detection: which elements have been written, and which grid iteration first touched each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.errors import Location, RaceError

Elements = tuple[Any, ...]  # a slice for each axis, or a vector of positions for each
READS, WRITES = "reads", "writes"
ATOMICALLY = {"add": "atomically adds to", "maximum": "atomically raises", "minimum": "atomically lowers"}
ATOMICALLY |= {"exchange": "atomically exchanges", "compare_and_swap": "compares and swaps"}


@dataclass(eq=False)
class GridRun:
    """One execution of a grid. Its accesses are numbered from 1, so those of earlier iterations have lower numbers."""

    iteration: str = ""
    first_access: int = 1  # of the current iteration
    accesses: list[tuple[str, Location | None]] = field(default_factory=list)
    earliest: dict[TrackedMemory, dict[str, NDArray[np.int32]]] = field(default_factory=dict)  # by action
    # Bit masks of the accesses that happen before this point of the iteration, and before each counter's value.
    ordered: int = 0
    released: dict[tuple[TrackedMemory, int], int] = field(default_factory=dict)

    def begin(self, iteration: str) -> None:
        self.iteration, self.first_access = iteration, len(self.accesses) + 1
        self.ordered = 0

    def acquire(self, counters: TrackedMemory, at: int) -> None:
        self.ordered |= self.released.get((counters, at), 0)

    def release(self, counters: TrackedMemory, at: int) -> None:
        self.released[counters, at] = self.ordered | (2 << len(self.accesses)) - (1 << self.first_access)

    def touch(self, memory: TrackedMemory, elements: Elements, action: str, location: Location | None) -> None:
        """Any two actions conflict, but for two reads, two like atomic updates, and two that a counter orders."""
        tables, index = self.earliest.setdefault(memory, {}), (*elements, ...)
        for other, table in tables.items():
            numbers = table[index] if other != action or action == WRITES else np.zeros(0)
            clashes = (numbers > 0) & (numbers < self.first_access)
            if self.ordered and clashes.any():
                clashes &= np.isin(numbers, [n for n in np.unique(numbers).tolist() if not self.ordered >> int(n) & 1])
            if clashes.any():
                iteration, place = self.accesses[int(numbers[clashes].flat[0]) - 1]
                elsewhere = f" on line {place.innermost.line}" if place and place != location else ""
                raise RaceError(
                    f"grid iteration ({self.iteration}) {action} {memory.element(elements, clashes)}, "
                    f"which iteration ({iteration}) {other}{elsewhere}",
                    location,
                    "grid iterations run in any order: give each its own elements, accumulate with `tk.atomic_add`, "
                    "or use a second grid",
                )
        self.accesses.append((self.iteration, location))
        if action not in tables:
            tables[action] = np.zeros(memory.array.shape, np.int32)
        numbers = tables[action][index]
        tables[action][index] = np.where(numbers, numbers, len(self.accesses))


@dataclass(eq=False)
class TrackedMemory:
    name: str
    array: NDArray[Any]
    written: NDArray[np.bool_] | None = None  # None if all of it is

    def element(self, elements: Elements, flags: NDArray[np.bool_]) -> str:
        """Names the first of `elements` that is flagged."""
        first = np.argwhere(flags)[0]
        position = [
            part.start + first[i] if isinstance(part, slice) else part[first[0]] for i, part in enumerate(elements)
        ]
        return f"{self.name}[{', '.join(map(str, position))}]"

    def check_written(self, elements: Elements, action: str, location: Location | None) -> None:
        if self.written is not None and (missing := ~self.written[(*elements, ...)]).any():
            raise RaceError(
                f"{self.element(elements, missing)} is {action}, but nothing has written it",
                location,
                "write every element of a `tk.empty` array, or start from `tk.zeros`",
            )

    def check_distinct(self, elements: Elements, location: Location | None) -> None:
        """Requires the positions of a scatter to be distinct."""
        flat = np.ravel_multi_index(elements, self.array.shape)
        repeated = np.ones(flat.shape, bool)
        repeated[np.unique(flat, return_index=True)[1]] = False
        if repeated.any():
            raise RaceError(
                f"this store writes {self.element(elements, repeated)} more than once",
                location,
                "repeated indices race in a plain scatter: accumulate with `tk.atomic_add`, or make them distinct",
            )
