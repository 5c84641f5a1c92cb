"""Checks the arguments that a kernel writes: writable, aligned, and overlapping no other except exactly."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.elements import aligned

_SEARCH_EFFORT = 100_000


def _identity(view: View) -> tuple[Any, ...]:
    return view.pointer, view.dtype, view.shape, [s for s, size in zip(view.strides, view.shape) if size > 1]


def _overlap(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(a.raw(), b.raw(), _SEARCH_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _repeats_elements(view: View) -> bool:
    reach = 0
    for stride, size in sorted((abs(stride), size) for stride, size in zip(view.strides, view.shape) if size > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def find_twins(names: Sequence[str], given: Sequence[Given], written: Collection[int]) -> dict[int, int]:
    """Maps each argument to the first that is the very same view, where any of them is written."""
    views = {i: item for i, item in enumerate(given) if isinstance(item, View) and 0 not in item.shape}
    twins: dict[int, int] = {}
    for i in (i for i in written if i in views):
        if not views[i].writable or _repeats_elements(views[i]):
            reason = "repeats its elements (it is broadcast)" if views[i].writable else "is read-only"
            raise ArgumentError(f"the kernel writes `{names[i]}`, which {reason}", hint="pass a copy")
        aligned(views[i], names[i])
        same = [j for j, other in views.items() if _identity(other) == _identity(views[i])]
        twins |= dict.fromkeys(same[1:], same[0])
        for j in (j for j, other in views.items() if j not in same and _overlap(views[i], other)):
            hint = "pass the very same view for both, or a copy for one"
            raise ArgumentError(f"the kernel writes `{names[i]}`, which overlaps `{names[j]}`", hint=hint)
    return twins
