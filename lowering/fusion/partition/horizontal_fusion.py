"""Horizontal fusion: merges the plans of outputs that are cheaper to compute in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tkdsl.ir.core import Value
from tkdsl.ir.sizes import Size, symbols
from tkdsl.lowering.fusion.emit.data_masks import find_data_mask
from tkdsl.lowering.fusion.emit.masked_tile_skipping import skipping_masks
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.partition.arrays import REDUCING_OPS, Arrays, Output
from tkdsl.lowering.fusion.partition.materialization import MAX_REDUCTIONS
from tkdsl.lowering.fusion.sizing import Sizing

MAX_OUTPUTS = 8  # of one launch
LOOK_BACK = 4  # An output may join one of this many most recent launches.


@dataclass
class HorizontalFusion:
    """`nests` are the launches so far, in order."""

    plan_together: Callable[[Sequence[Output]], Nest | None]
    seconds: Callable[..., float]  # the predicted time of some launches
    arrays: Arrays
    overwritten: set[Value]  # memory that is read as it was before
    boundaries: set[Value]  # memory whose readers do not share the launch that writes it
    nests: list[Nest] = field(default_factory=list)

    def add(self, nest: Nest) -> None:
        """Merges `nest` into a recent launch that uses the same data, or else appends it as a new launch.

        If a dependence stops `nest` from moving up past the launches in between, the earlier launch may move down.
        """
        nests = self.nests
        for i in reversed(range(max(len(nests) - LOOK_BACK, 0), len(nests))):
            other, between = nests[i], nests[i + 1 :]
            goes_back = not any(map(nest.clashes_with, between))
            if not goes_back and any(map(other.clashes_with, between)):
                continue
            unwritten = {memory for x in (other, *(between if goes_back else ()), nest) for memory in x.written}
            if (joint := self._joint(other, nest)) and (unwritten - self.overwritten).isdisjoint(joint.sources):
                nests[i:] = [joint, *between] if goes_back else [*between, joint]
                if nests[-1] is joint and any(x.written & nest.sources for x in nests[-LOOK_BACK - 1 : -1]):
                    self.add(nests.pop())  # It may now join another launch that `nest` waited for.
                return
        nests.append(nest)
        self._join_producers()

    def _join_producers(self) -> None:
        """Merges the last launch with several that it reads, where no two of them gain by merging alone.

        The parts of a softmax over a concatenation are so: each part's total needs every part's maximum.
        """
        *recent, last = self.nests[-LOOK_BACK - 1 :]
        producers = [nest for nest in recent if nest.written & last.sources]
        if len(producers) < 2:
            return
        group = [*recent[recent.index(producers[0]) :], last]
        outputs = [output for nest in group for output in nest.outputs]
        written = {memory for nest in group for memory in nest.written}
        if (
            len(outputs) > MAX_OUTPUTS
            or any(x.is_check for x in outputs)
            or written & (self.boundaries | self.overwritten)
        ):
            return
        joint = self.plan_together(outputs)
        if not joint or written & joint.sources or _loop_count(joint) >= sum(map(_loop_count, group)):
            return
        if self.seconds(joint) <= self.seconds(*group):
            self.nests[-len(group) :] = [joint]

    def _joint(self, first: Nest, second: Nest) -> Nest | None:
        outputs = sorted([*first.outputs, *second.outputs], key=lambda output: not output.is_check)
        if self.boundaries & second.sources & first.written:
            return None
        related = second.sources & (first.sources | first.written)
        reductions = {x for x in (*first.fused, *second.fused) if self.arrays.definitions[x].name in REDUCING_OPS}
        goes_anywhere = any(all(out.is_check and not out.value.rank for out in x.outputs) for x in (first, second))
        fits = (related or goes_anywhere) and len(outputs) <= MAX_OUTPUTS and len(reductions) < MAX_REDUCTIONS
        if not (fits and (joint := self.plan_together(outputs))):
            return None
        if _only_checks(first) != _only_checks(second):
            suits = _keeps_its_plan(second if _only_checks(first) else first, joint, self.arrays.sizing)
        else:
            suits = _shares(joint, first, second, self.arrays.sizing)
        return joint if suits and self.seconds(joint) <= self.seconds(first, second) else None


def _keeps_its_plan(host: Nest, joint: Nest, sizing: Sizing) -> bool:
    """Whether adding checks leaves the plan of `host` intact, and that plan visits every checked element."""
    if _loop_structure(host) != _loop_structure(joint) or _mask_count(joint, sizing) < _mask_count(host, sizing):
        return False
    for store in (store for store in joint.stores if store.check):
        others = [axis for axis in joint.grid if axis not in store.axes]
        iterated = (set(loop.domain.lengths) for loop in host.scope.loops)
        if store.domain.depth and not any(lengths.issuperset(store.domain.lengths) for lengths in iterated):
            return False  # Each block would do more work for the check than for its own results.
        if any(getattr(symbol, "producer", None) for axis in others for symbol in symbols(axis.length)):
            return False  # A loaded length may be 0 precisely because the check fails.
    return True


def _only_checks(nest: Nest) -> bool:
    return all(output.is_check for output in nest.outputs)


def _loop_structure(nest: Nest) -> list[list[tuple[Size, bool]]]:
    """Returns the length of each axis of the grid and loops, and whether it is tiled. Loops of checks are omitted."""
    own = (loop for loop in nest.scope.walk() if loop.results or not all(x.check for x in loop.body.stores))
    domains = [nest.grid, *(loop.domain.axes for loop in own)]
    return [[(axis.length, axis in nest.tiled) for axis in axes] for axes in domains]


def _shares(joint: Nest, first: Nest, second: Nest, sizing: Sizing) -> bool:
    """Matmuls share a launch only if they share a load. Otherwise they compete for registers and gain nothing."""
    if not joint.has_matmul:
        return True
    reads_less = len(joint.reads) < len(first.reads) + len(second.reads)
    return reads_less and (bool(_mask_count(joint, sizing)) or not any(_mask_count(x, sizing) for x in (first, second)))


def _loop_count(nest: Nest) -> int:
    return len(list(nest.scope.walk()))


def _mask_count(nest: Nest, sizing: Sizing) -> int:
    """Counts the masks that let the loops of `nest` skip tiles."""
    return sum(len(list(skipping_masks(loop))) + bool(find_data_mask(loop, nest, sizing)) for loop in nest.scope.walk())
