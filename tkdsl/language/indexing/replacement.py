"""A copy of a value with some elements replaced. Each element finds out what it is given, so nothing is scattered."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.core import Shape, Value
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.language.arithmetic import apply, where
from tkdsl.language.broadcasting import common_shape, stretch
from tkdsl.language.indexing.selections import Pick, Run, Selection
from tkdsl.language.scope import current
from tkdsl.language.values import Array


def _as_run(pick: Pick) -> Run | None:
    if isinstance(pick, Run):
        return pick
    line = affine_of(pick)
    if line is None or len(line.slopes) != 1:
        return None
    ((axis, step),) = line.slopes.items()
    return Run(line.base, axis, step)


def _invertible(selection: Selection) -> dict[int, tuple[int, Run]]:
    """For each axis of the selection that runs evenly along some axis of the array, that axis and the run."""
    found: dict[int, tuple[int, Run]] = {}
    for axis, run in enumerate(map(_as_run, selection.picks)):
        if run and run.axis is not None:
            found.setdefault(run.axis, (axis, run))
    return found


def searched_axes(selection: Selection) -> list[int]:
    """The axes of a selection along which an element has to search the indices for its own position."""
    runs = _invertible(selection)
    return [axis for axis, size in enumerate(selection.shape) if axis not in runs and size != 1]


def replaced_in(old: Array, selection: Selection, value: Value) -> Value:
    """Positions outside `old` are ignored. Where one is repeated, the last wins, as in NumPy."""
    scope, runs, searched = current(), _invertible(selection), searched_axes(selection)
    shape = (*old.shape, *(selection.shape[axis] for axis in searched))
    positions = [Array(scope.positions_along(axis, len(shape), size)) for axis, size in enumerate(shape)]
    aligned = {axis: len(old.shape) + i for i, axis in enumerate(searched)}
    sources = {axis: positions[along] for axis, along in aligned.items()}
    tests = []
    for source, (axis, run) in runs.items():
        offset = positions[axis] if run.start == 0 else apply("sub", positions[axis], run.start)
        sources[source], count = (
            offset if run.step == 1 else apply("floordiv", offset, run.step),
            selection.shape[source],
        )
        if run.step != 1:
            tests.append(apply("eq", apply("mod", offset, run.step), 0))
        if (run.start, run.step) != (0, 1):
            tests.append(apply("le", 0, sources[source]))
        if run.step != 1 or run.start + count != shape[axis]:
            tests.append(apply("lt", sources[source], count))
        elif run.start == 0:
            aligned[source] = axis
    compared = [(axis, pick) for axis, pick in enumerate(selection.picks) if axis not in dict(runs.values())]
    matches = [
        apply("eq", positions[axis], _moved(selection.positions(pick), sources, aligned, shape))
        for axis, pick in compared
    ]
    if searched:
        last = _last_match(_all(matches), [sources[axis] for axis in searched], len(old.shape))
        matches = [apply("le", 0, last)]
        for axis in reversed(searched):
            sources[axis] = last if axis == searched[0] else apply("mod", last, selection.shape[axis])
            last = apply("floordiv", last, selection.shape[axis])
            del aligned[axis]

    def without_searched(x: Array) -> Array:
        return Array(scope.arrange(x.value, range(len(old.shape)))) if x.shape else x

    new = without_searched(_moved(value, sources, aligned, shape))
    if tests or matches:
        new = where(without_searched(_all([*tests, *matches])), new, old)
    return stretch(new.value, old.shape)


def _all(masks: list[Array]) -> Any:
    return functools.reduce(functools.partial(apply, "and"), masks)


def _last_match(matches: Array, positions: list[Array], rank: int) -> Any:
    """The last true element along the axes from `rank` on, counted in row-major order, or -1. They keep size 1."""
    scope, number = current(), positions[0]
    for axis, inner in enumerate(positions[1:], rank + 1):
        number = apply("add", apply("mul", number, inner.shape[axis]), inner)
    last = scope.reduce("max", where(matches, number, -1).value, range(rank, rank + len(positions)))
    return Array(scope.arrange(last, [*range(rank), *[None] * len(positions)]))


def _moved(value: Value, sources: Mapping[int, Array], aligned: Mapping[int, int], shape: Shape) -> Array:
    """`value` at the positions `sources`, with size 1 along those axes of `shape` that it does not vary along.

    An `aligned` axis of `value` is an axis of `shape`, so its elements stay where they are.
    """
    scope, spread = current(), value.made_by("arrange")
    source, axes = (spread.operands[0], spread["axes"]) if spread else (value, range(value.rank))
    varying = {own: axis for axis, own in enumerate(axes) if own is not None and axis in sources}
    if not source.rank:
        return Array(source)
    if all(axis in aligned for axis in varying.values()):
        targets = {aligned[axis]: own for own, axis in varying.items()}
        return Array(scope.arrange(source, [targets.get(axis) for axis in range(len(shape))]))
    common = common_shape([sources[axis].shape for axis in varying.values()], str)
    indices = [
        stretch(sources[varying[own]].value, common) if own in varying else scope.index(0) for own in range(source.rank)
    ]
    return Array(gather(scope, source, indices, common, padded=True))
