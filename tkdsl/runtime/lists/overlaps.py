"""Finds the members that overlap what a call writes. They run one at a time, and in order, as they would in Python."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.interface import View
from tkdsl.ir.core import Memory
from tkdsl.runtime.interop.elements import aligned
from tkdsl.runtime.lists.plans import OWN, Binding, Described, Place
from tkdsl.runtime.overlap import check_writable, find_twins, overlap


class Spans:
    """The bytes that each array in use may touch, relative to its address."""

    def __init__(self, binding: Binding, given: Described, names: Sequence[str]) -> None:
        plan = binding.plan
        self.arrays: list[
            tuple[Place, Any, bool]
        ] = []  # each with its member, if it has one, and whether it is written
        for value in (value for value in plan.places if value in plan.used and isinstance(value.type, Memory)):
            place, is_written = plan.places[value], value in plan.written
            if place.member is not OWN:
                self.arrays.append((place, None, is_written))
                continue
            family, kind = plan.kinds[value]
            self.arrays += [(Place(place.argument, i), (family, i), is_written) for i in binding.positions[kind]]
        self.arrays = [array for array in self.arrays if 0 not in array[0].of(given).shape]
        self.names = [names[i] + ("" if j is None else f"[{j}]") for (i, j), _, _ in self.arrays]
        self.written = [place for place, _, is_written in self.arrays if is_written]
        for name, (place, _, is_written) in zip(self.names, self.arrays):
            if is_written:
                check_writable(aligned(place.of(given), name), name)
        self.arguments = {place.argument for place, _, _ in self.arrays}
        self.last: tuple[Any, Hashable] = None, None
        firsts = np.cumsum([0, *(len(item) if isinstance(item, list | tuple) else 1 for item in given)])
        self.slots = [firsts[i] + (0 if j is None else j % len(given[i])) for (i, j), _, _ in self.arrays]
        self.spans = np.array([place.of(given).span() for place, _, _ in self.arrays], np.int64).reshape(-1, 2)
        self.is_written = np.array([is_written for _, _, is_written in self.arrays], bool)

    def _clusters(self, words: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The arrays that meet others, in chains of which some link is written; each one's chain; and its start."""
        addresses = np.hstack([np.asarray(word, np.uint64) for word in words])[self.slots].astype(np.int64)
        lows, highs = addresses + self.spans[:, 0], addresses + self.spans[:, 1]
        order = np.argsort(lows, kind="stable")
        starts = np.append(True, lows[order][1:] >= np.maximum.accumulate(highs[order])[:-1])
        chains = starts.cumsum() - 1
        chosen = ((np.bincount(chains) > 1) & (np.bincount(chains, self.is_written[order]) > 0))[chains]
        return order[chosen], chains[chosen], (lows[order] - lows[order][starts][chains])[chosen]

    def overlaps(self, words: Sequence[Any]) -> Hashable:
        """Equal for calls whose arrays overlap alike."""
        if not self.written:
            return ()
        addresses = [words[i].tobytes() if isinstance(words[i], np.ndarray) else words[i] for i in self.arguments]
        if (last := self.last)[0] != addresses:  # A training loop passes the same arrays again and again.
            arrays, _, offsets = self._clusters(words)
            last = self.last = addresses, (arrays.tobytes(), offsets.tobytes())
        return last[1]

    def entangled(self, given: Described, words: Sequence[Any]) -> set[Any] | None:
        """Their families and positions, or None if an array that all members share is among them."""
        found: set[Any] = set()
        arrays, chains, _ = self._clusters(words) if self.written else ((), (), ())
        views: list[View] = [place.of(given) for place, _, _ in self.arrays]
        for a, chain in zip(arrays, chains):
            for b in arrays[chains == chain] if self.is_written[a] else ():
                (_, ours, _), (_, theirs, is_written) = self.arrays[a], self.arrays[b]
                if a != b and overlap(views[a], views[b]):
                    found |= {ours, theirs}
                    if ours == theirs:  # One call takes both, and may refuse them. Nothing must have run by then.
                        find_twins([self.names[a], self.names[b]], [views[a], views[b]], [0, 1] if is_written else [0])
        return None if None in found else found
