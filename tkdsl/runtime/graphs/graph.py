"""A sequence of kernel calls, planned once for each set of sizes and then run as one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tkdsl.backends.graphs import ALIGNMENT, Gpu, Places, Player
from tkdsl.backends.interface import Backend
from tkdsl.errors import Error
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.sizes import round_up
from tkdsl.runtime.graphs.arena import share_by_liveness
from tkdsl.runtime.graphs.callees import Callee
from tkdsl.runtime.graphs.stepping import run_in_turn

MOST_PLANS = 256


class Declined(Exception):
    """Nothing has run. Its argument says why."""


class Place(NamedTuple):
    """An array lies in a buffer, at the offset that is this one of the graph's measures."""

    buffer: int
    offset: int


class Node(NamedTuple):
    """`numbers` are the positions, among the graph's, of those that the callee's signature takes."""

    callee: Callee
    numbers: tuple[int, ...]
    places: Sequence[Place]  # of the array arguments, then of the results
    reads_variables: bool = False  # whether its kernel's constants might change between calls


class Graph:
    """The caller's buffers are numbered first, and then the temporaries.

    `measure` takes the numbers that vary between runs, and gives every offset and length in bytes. `temporaries` says
    which of those measures is the length of each, and `example` has the numbers for which memory is planned.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        given: int,
        temporaries: Sequence[int],
        measure: Callable[..., Sequence[int]],
        example: Sequence[Any],
        gpu: Gpu | None = None,
    ) -> None:
        self.nodes, self.given, self.measure, self.gpu = nodes, given, measure, gpu
        self.backend: Backend = nodes[0].callee.backend
        self.is_plain = self.backend.target == "cpu" and not any(node.reads_variables for node in nodes)
        measures, uses = measure(*example), [[place.buffer for place in node.places] for node in nodes]
        part_of = share_by_liveness(uses, {given + i: measures[length] for i, length in enumerate(temporaries)})
        self._lengths = np.array(temporaries, np.int64)
        self._parts = np.array([part_of.get(given + i, 0) for i in range(len(temporaries))], np.int64)
        places = np.array([place for node in nodes for place in node.places], np.int64).reshape(-1, 2)
        self._buffers, self._offsets = places.T
        self._plans: dict[Hashable, tuple[Player, list[Callable[[], bool]]]] = {}

    def run(self, numbers: tuple[Any, ...], addresses: Sequence[int]) -> None:
        if 0 in addresses:
            raise Declined("an array has no memory")
        if self.is_plain:
            (self._plans.get(numbers) or self._plan(numbers, numbers, ()))[0](addresses)
            return
        misalignments = () if self.backend.target == "cpu" else tuple([at % VECTOR_BYTES for at in addresses])
        plan = self._plans.get(key := (numbers, misalignments))
        if not plan or not all(is_current() for is_current in plan[1]):
            plan = self._plan(key, numbers, misalignments)
        plan[0](addresses)

    def _plan(self, key: Hashable, numbers: tuple[Any, ...], misalignments: Sequence[int]) -> Any:
        """Sizes that cannot be compiled are remembered too."""
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        plan: tuple[Player, list[Callable[[], bool]]]
        try:
            plan = self._planned(numbers, misalignments)
        except Error as error:
            if any(node.reads_variables for node in self.nodes):  # which may be put right
                raise Declined(error) from None
            plan = functools.partial(_decline, error), []
        self._plans[key] = plan
        return plan

    def _planned(self, numbers: tuple[Any, ...], misalignments: Sequence[int]) -> Any:
        measures, bound, steps, watched = self.measure(*numbers), {}, [], {}
        for callee, positions, places, reads_variables in self.nodes:
            key = callee, tuple([numbers[i] for i in positions]), self._misaligned(places, measures, misalignments)
            if key not in bound:
                bound[key] = callee.bind(*key[1:])
            steps.append(bound[key][0])
            if reads_variables:
                watched[key] = bound[key][1].dependencies.unchanged
        reserved = max(step.temporary_bytes for step, _ in bound.values())
        placed = self._places(np.array(measures, np.int64), round_up(reserved, ALIGNMENT))
        if player := getattr(self.backend, "graph_player", None):
            return player(steps, placed, self.given, self.gpu), list(watched.values())
        return functools.partial(run_in_turn, steps, placed), list(watched.values())  # type: ignore[arg-type]

    def _misaligned(self, places: Sequence[Place], measures: Sequence[int], given: Sequence[int]) -> tuple[int, ...]:
        if self.backend.target == "cpu":
            return ()
        found = [((given[buffer] if buffer < len(given) else 0) + measures[at]) % VECTOR_BYTES for buffer, at in places]
        return tuple(found) if any(found) else ()

    def _places(self, measures: Any, reserved: int) -> Places:
        lengths = np.zeros(self._parts.max(initial=-1) + 1, np.int64)
        np.maximum.at(lengths, self._parts, -(-measures[self._lengths] // ALIGNMENT) * ALIGNMENT)
        starts = np.cumsum(lengths) - lengths + reserved
        offsets = np.concatenate([np.zeros(self.given, np.int64), starts[self._parts]])[self._buffers]
        buffers = np.where(self._buffers < self.given, self._buffers + 1, 0)
        return Places(buffers, offsets + measures[self._offsets], reserved + int(lengths.sum()))


def _decline(error: Error, addresses: Sequence[int]) -> None:
    raise Declined(error)
