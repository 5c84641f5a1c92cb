"""Predicts the bytes that a grid moves to and from DRAM: all that it touches, and again what L2 cannot keep."""

from __future__ import annotations

import math

from tkdsl.lowering.gpu.machine import Machine
from tkdsl.lowering.schedule.footprint import Footprint
from tkdsl.lowering.schedule.schedule import Schedule

USABLE_L2 = 0.5  # a line may be held by both halves of it


def dram_bytes(tiles: Footprint, schedule: Schedule, machine: Machine) -> float:
    """The blocks that run together cover a box of the grid, and share the accesses that do not vary within it."""
    counts = [tiles.trips(axis) for axis in tiles.profile.grid.axes]
    covered, left = [1.0] * len(counts), float(machine.multiprocessors)
    for i in reversed(range(len(counts))):
        grouped = min(schedule.group or 1, math.prod(counts[:-1])) if i == len(counts) - 1 else 1
        covered[i] = max(min(counts[i], left / grouped), 1)
        left /= covered[i]
    total = 0.0
    for varies, each in tiles.accessed.items():
        distinct = each * math.prod(count for i, count in enumerate(counts) if i in varies)
        again = math.prod(count / covered[i] for i, count in enumerate(counts) if i not in varies)
        total += distinct * (1 + (again - 1) * min(distinct / (USABLE_L2 * machine.l2_bytes), 1))
    return total
