"""Matches the axes of a launch's outputs with one another, so that they can share a grid and its loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.partition.arrays import Arrays, Dimension, Output


class SubAxis(NamedTuple):
    """An axis of the outputs, or one of the sub-axes that a reshape merged into that axis."""

    slot: int
    place: int
    length: Size


def match_axes(outputs: Sequence[Output], arrays: Arrays) -> list[list[list[SubAxis]]]:
    """Returns the sub-axes of each axis of each output. Axes that seem to correspond share their sub-axes."""
    slots: list[tuple[Size, Dimension]] = []
    matched: dict[Output, list[list[SubAxis]]] = {}
    merges = {output: sum(len(x.sub_axes) > 1 for x in arrays.dimensions(output.value)) for output in outputs}
    for output in sorted(outputs, key=lambda output: (output.is_check, -merges[output], -output.value.rank)):
        value, taken = output.value, set[int]()
        sources = {dimension.source for dimension in arrays.dimensions(value) if dimension.source}
        matched[output] = []
        for axis, (length, dimension) in enumerate(zip(value.shape, arrays.dimensions(value))):
            if (length == 1 and not dimension.is_row) or (output.window and output.window.along[axis] is None):
                matched[output].append([])
                continue
            free = [i for i, (_, other) in enumerate(slots) if i not in taken and not _crosses(dimension, other)]
            free = [i for i in free if slots[i][1].source == dimension.source or slots[i][1].source not in sources]
            free.sort(key=lambda i: (slots[i][1].source != dimension.source, slots[i][0] != length))
            same = (i for i in free if output.window and arrays.sizing.equal(slots[i][0], length))
            # An axis of groups, such as a quantizer's scales have, runs with the groups that another axis merged.
            groups = (i for i in free if output.window and slots[i][1].sub_axes[:-1] == dimension.sub_axes)
            if (slot := next(same, None)) is not None:
                sub_axes = slots[slot][1].sub_axes
            else:
                sub_axes = dimension.sub_axes if output.window else (length,)
                if (slot := next(groups, len(slots))) == len(slots):
                    slots.append((length, dimension if output.window else Dimension((length,))))
            taken.add(slot)
            matched[output].append([SubAxis(slot, i, n) for i, n in enumerate(sub_axes)])
    return [matched[output] for output in outputs]


def _crosses(a: Dimension, b: Dimension) -> bool:
    """Whether two axes run along different axes of one array."""
    return bool(a.source and b.source and a.source[0] is b.source[0] and a.source != b.source)
