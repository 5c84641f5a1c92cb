"""Memory planning: temporaries whose live ranges do not overlap share a part of one arena.

The sharing is decided once, and each part is then as long as its longest member, so new sizes need no new search.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence


def share_by_liveness(uses: Sequence[Iterable[int]], nbytes: Mapping[int, int]) -> dict[int, int]:
    """The part for each temporary of `nbytes`, given the buffers that each call uses: linear scan, with best fit."""
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers if buffer in nbytes}
    dying = defaultdict(list)
    for buffer, time in last_use.items():
        dying[time].append(buffer)
    part_of: dict[int, int] = {}
    lengths: list[int] = []
    free: list[int] = []  # shortest first, and of equal ones the last to be used, which the caches may still hold
    for time, buffers in enumerate(uses):
        born = {buffer for buffer in buffers if buffer in nbytes and buffer not in part_of}
        for buffer in sorted(born, key=lambda buffer: (-nbytes[buffer], buffer)):
            if free:
                part = free.pop(min(bisect.bisect_left(free, nbytes[buffer], key=lengths.__getitem__), len(free) - 1))
            else:
                part = len(lengths)
                lengths.append(0)
            part_of[buffer], lengths[part] = part, max(lengths[part], nbytes[buffer])
        for buffer in dying[time]:
            bisect.insort_left(free, part_of[buffer], key=lengths.__getitem__)
    return part_of
