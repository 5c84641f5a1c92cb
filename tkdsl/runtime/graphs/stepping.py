"""Runs a graph one call at a time, on the back ends that have no quicker way: the simulator and the interpreters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tkdsl.backends.graphs import ALIGNMENT, Places
from tkdsl.backends.interface import Call, Shaped, View, row_major
from tkdsl.ir.sizes import round_up
from tkdsl.runtime.interop.arrays import allocate_like
from tkdsl.runtime.variants import Variant


class SteppedCall:
    temporary_bytes = 0

    def __init__(self, variant: Variant, call: Call, results: Sequence[Shaped]) -> None:
        self.variant, self.call, self.results = variant, call, results


def run_in_turn(steps: Sequence[SteppedCall], places: Places, given: Sequence[int]) -> None:
    arena = np.empty(places.arena_bytes + ALIGNMENT, np.uint8)
    addresses = iter(places.addresses(round_up(arena.ctypes.data, ALIGNMENT), given).tolist())
    for step in map(steps.__getitem__, places.order):
        assert step.variant.executable is not None
        arguments = [replace(x, pointer=next(addresses)) if isinstance(x, View) else x for x in step.call.arguments]
        results = step.variant.executable(Call(arguments, step.call.sizes, functools.partial(allocate_like, None)))
        for result, (shape, dtype) in zip(results, step.results, strict=True):
            place = View(None, next(addresses), dtype, shape, row_major(shape)).numpy()
            np.copyto(place, result.numpy().reshape(shape), casting="no")
