"""A sequence of kernel calls, planned once for each set of sizes and then run as one call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tkdsl.backends.graphs import ALIGNMENT, Gpu, Integers, Places, Player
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


class _Plan(NamedTuple):
    play: Player
    checks: Sequence[Callable[[], bool]]  # that the constants which its kernels read are unchanged


# Each distinct callee with its numbers and misalignments, and which of them each node is.
_Calls = tuple[list[tuple[Callee, tuple[int, ...], tuple[int, ...]]], Integers]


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
        self.ignores_alignment = self.backend.target == "cpu"
        self._watched = {node.callee for node in nodes if node.reads_variables}
        self._distinct = _distinct_calls(nodes, itertools.repeat(()))
        measures, uses = measure(*example), [[place.buffer for place in node.places] for node in nodes]
        part_of = share_by_liveness(uses, {given + i: measures[length] for i, length in enumerate(temporaries)})
        self._lengths = np.array(temporaries, np.int64)
        self._parts = np.array([part_of.get(given + i, 0) for i in range(len(temporaries))], np.int64)
        places = np.array([place for node in nodes for place in node.places], np.int64).reshape(-1, 2)
        self._buffers, self._offsets = places.T
        self._plans: dict[Hashable, _Plan] = {}

    def run(self, numbers: tuple[Any, ...], addresses: Sequence[int]) -> None:
        if 0 in addresses:
            raise Declined("an array has no memory")
        misalignments = () if self.ignores_alignment else tuple([at % VECTOR_BYTES for at in addresses])
        plan = self._plans.get(key := (numbers, misalignments))
        if not plan or (plan.checks and not all(is_current() for is_current in plan.checks)):
            plan = self._plan(key, numbers, misalignments)
        plan.play(addresses)

    def _plan(self, key: Hashable, numbers: tuple[Any, ...], misalignments: Sequence[int]) -> _Plan:
        """Sizes that cannot be compiled are remembered too."""
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        try:
            plan = self._planned(numbers, misalignments)
        except Error as error:
            if self._watched:  # A constant may be put right.
                raise Declined(error) from None
            plan = _Plan(functools.partial(_decline, error), [])
        self._plans[key] = plan
        return plan

    def _planned(self, numbers: tuple[Any, ...], misalignments: Sequence[int]) -> _Plan:
        """Its Python runs once for each distinct call, however many layers make it."""
        measures = np.array(self.measure(*numbers), np.int64)
        distinct, order = self._distinct if self.ignores_alignment else self._by_alignment(measures, misalignments)
        bound = [callee.bind(tuple([numbers[i] for i in positions]), own) for callee, positions, own in distinct]
        steps = [step for step, _ in bound]
        checks = [variant.dependencies.unchanged for x, (_, variant) in zip(distinct, bound) if x[0] in self._watched]
        places = self._places(order, measures, round_up(max(step.temporary_bytes for step in steps), ALIGNMENT))
        if player := getattr(self.backend, "graph_player", None):
            return _Plan(player(steps, places, self.given, self.gpu), checks)
        return _Plan(functools.partial(run_in_turn, steps, places), checks)  # type: ignore[arg-type]

    def _by_alignment(self, measures: Integers, given: Sequence[int]) -> _Calls:
        bases = np.array([*given, *[0] * len(self._parts)], np.int64)
        if not (found := (bases[self._buffers] + measures[self._offsets]) % VECTOR_BYTES).any():
            return self._distinct
        remaining = iter(found.tolist())
        each = (tuple(itertools.islice(remaining, len(node.places))) for node in self.nodes)
        return _distinct_calls(self.nodes, (own if any(own) else () for own in each))

    def _places(self, order: Integers, measures: Integers, reserved: int) -> Places:
        lengths = np.zeros(self._parts.max(initial=-1) + 1, np.int64)
        np.maximum.at(lengths, self._parts, -(-measures[self._lengths] // ALIGNMENT) * ALIGNMENT)
        starts = np.cumsum(lengths) - lengths + reserved
        offsets = np.concatenate([np.zeros(self.given, np.int64), starts[self._parts]])[self._buffers]
        buffers = np.where(self._buffers < self.given, self._buffers + 1, 0)
        return Places(order, buffers, offsets + measures[self._offsets], reserved + int(lengths.sum()))


def _distinct_calls(nodes: Sequence[Node], misalignments: Iterable[tuple[int, ...]]) -> _Calls:
    found: dict[Any, int] = {}
    order = [found.setdefault((node.callee, node.numbers, own), len(found)) for node, own in zip(nodes, misalignments)]
    return list(found), np.array(order, np.int64)


def _decline(error: Error, addresses: Sequence[int]) -> None:
    raise Declined(error)
