"""Predicts a grid's DRAM traffic: the compulsory misses, and the capacity misses in L2."""

from __future__ import annotations

import math
from collections import defaultdict

from tkdsl.ir.core import Value
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.targets import Machine

USABLE_L2 = 0.5  # Both partitions of L2 may hold the same line.


def dram_bytes(footprint: Footprint, group: int, machine: Machine) -> float:
    traffic, usable = footprint.traffic, USABLE_L2 * machine.l2_bytes
    if usable not in traffic:
        traffic[usable] = _first_misses(footprint, usable)
    if (key := (group, machine.multiprocessors, usable)) not in traffic:
        traffic[key] = traffic[usable] + _later_misses(footprint, *key)
    return traffic[key]


def _missed(working_set: float, usable: float) -> float:
    return 1 - usable / working_set if working_set > usable else 0


def _first_misses(footprint: Footprint, usable: float) -> float:
    """The arguments start in DRAM. What an earlier launch has written starts in L2, as far as it fits."""
    total, counts, arrays = 0.0, footprint.counts, footprint.analysis.extents.array_bytes
    first_touches = defaultdict[tuple[Value, bool], dict[int, float]](dict)  # of each array, by each loop
    for access in footprint.accesses:  # Those of one iteration share their lines, as a stencil's do.
        distinct = access.bytes * math.prod(map(counts.__getitem__, access.axes))
        touched = first_touches[access.array, access.writes]
        touched[access.level] = min(touched.get(access.level, 0) + distinct, arrays[access.array])
    warm = sum(arrays[array] for array, writes in first_touches if array.producer and not writes)
    evicts = sum(arrays.values()) > usable
    for (array, writes), touched in first_touches.items():
        first = min(sum(touched.values()), arrays[array])
        total += first * (_missed(warm, usable) if array.producer and not writes else 1)
        if evicts:  # A second sweep finds that the first has been evicted.
            total += sum(touched.values()) - first
    return total


def _later_misses(footprint: Footprint, group: int, multiprocessors: int, usable: float) -> float:
    """The blocks of one wave cover a box of the grid, and share the accesses that do not vary within it."""
    total, counts, arrays = 0.0, footprint.counts, footprint.analysis.extents.array_bytes
    large = (x for x in footprint.accesses if 2 * arrays[x.array] > usable)
    if not (repeated := [x for x in large if x.times != 1 or len(x.axes) < len(counts)]):
        return 0
    covered, left = [1.0] * len(counts), float(multiprocessors)
    for i in reversed(range(len(counts))):
        grouped = min(group, math.prod(counts[:-1])) if i == len(counts) - 1 else 1
        covered[i] = max(min(counts[i], left / grouped), 1)
        left /= covered[i]
    for access in repeated:
        distinct = min(access.bytes * math.prod(map(counts.__getitem__, access.axes)), arrays[access.array])
        in_a_wave = min(access.bytes * math.prod(map(covered.__getitem__, access.axes)), arrays[access.array])
        waves = math.prod([count / covered[i] for i, count in enumerate(counts) if i not in access.axes])
        again = (waves - 1) * _missed(2 * distinct, usable) + waves * (access.times - 1) * _missed(in_a_wave, usable)
        total += distinct * again
    return total
