"""Memory that remembers which grid iteration last touched each element."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.errors import Location, RaceError

Window = tuple[Any, ...]  # of slices
_NOBODY, _SEVERAL = -1, -2


@dataclass(eq=False)
class GridRun:
    """One execution of a grid: a description of each iteration so far, the last being the current one."""

    iterations: list[str] = field(default_factory=list)
    writers: dict[TrackedMemory, NDArray[np.int32]] = field(default_factory=dict)
    readers: dict[TrackedMemory, NDArray[np.int32]] = field(default_factory=dict)

    def touch(self, memory: TrackedMemory, window: Window, writing: bool, location: Location | None) -> None:
        if memory not in self.writers:
            self.writers[memory], self.readers[memory] = (np.full(memory.array.shape, _NOBODY, np.int32) for _ in "wr")
        me = len(self.iterations) - 1
        writers, readers = self.writers[memory][(*window, ...)], self.readers[memory][(*window, ...)]
        for others, verb in ((writers, "writes"), *([(readers, "reads")] if writing else ())):
            clashes = (others != _NOBODY) & (others != me)
            if clashes.any():
                other = others[clashes].flat[0]
                raise RaceError(
                    f"grid iteration ({self.iterations[me]}) {'writes' if writing else 'reads'} "
                    f"{memory.element(window, clashes)}, which "
                    f"{'another iteration' if other == _SEVERAL else f'iteration ({self.iterations[other]})'} {verb}",
                    location,
                    "grid iterations run in any order: give each its own elements, or use a second grid",
                )
        if writing:
            writers[...] = me
        else:
            readers[...] = np.where((readers == _NOBODY) | (readers == me), me, _SEVERAL)


@dataclass(eq=False)
class TrackedMemory:
    name: str
    array: NDArray[Any]
    unwritten: NDArray[np.bool_] | None = None

    def element(self, window: Window, flags: NDArray[np.bool_]) -> str:
        first = np.argwhere(flags)[0]
        return f"{self.name}[{', '.join(str(part.start + offset) for part, offset in zip(window, first))}]"

    def check_written(self, window: Window, action: str, location: Location | None) -> None:
        if self.unwritten is not None and (missing := self.unwritten[(*window, ...)]).any():
            raise RaceError(
                f"{self.element(window, missing)} is {action}, but nothing has written it",
                location,
                "write every element of a `tk.empty` array, or start from `tk.zeros`",
            )
