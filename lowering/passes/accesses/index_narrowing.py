"""Index narrowing: computes tiles of int64 indices in 32 bits, where interval analysis proves that they fit."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

from tkdsl.ir.builder import as_size, size_of
from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.dtypes import int32, int64
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import bounds
from tkdsl.lowering.passes.dce import rewrite_in_place

Interval = tuple[float, float]
_AT_CORNERS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
}


def _interval(op: Op, operands: list[Interval]) -> Interval | None:
    if op.name == "iota":
        return bounds(op["start"])[0], bounds(op["start"] + op.result.shape[0])[1]
    if op.name in _AT_CORNERS:
        corners = list(itertools.starmap(_AT_CORNERS[op.name], itertools.product(*operands)))
        return min(corners), max(corners)
    if op.name in ("abs", "floordiv", "mod"):
        reach = max(map(abs, operands[1 if op.name == "mod" else 0]))
        return -reach, reach
    if op.name in ("arrange", "where"):
        return min(low for low, _ in operands), max(high for _, high in operands)
    return None


def _fits(interval: Interval | None) -> bool:
    return interval is not None and int32.limits[0] < interval[0] and interval[1] <= int32.limits[1]


def narrow_indices(program: Block) -> None:
    rewrite_in_place(program, IndexNarrower())


class IndexNarrower(Rewriter):
    """Each narrowed tile is followed by a cast back, which is dead unless something needs all 64 bits."""

    def __init__(self) -> None:
        super().__init__()
        self.narrow: dict[Value, tuple[Value, Interval]] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        computes = (OPS[op.name].elementwise and op.name != "bitcast") or op.name in ("iota", "arrange")
        if not (computes and op.result.rank and int64 in (value.dtype for value in (*op.operands, op.result))):
            return self.copy(op)
        wide = [value for value in op.operands if value.dtype is int64]
        known = [found for value in wide if (found := self._narrowed(value))]
        compares = op.name in ELEMENTWISE and ELEMENTWISE[op.name].compares
        if len(wide) == 2 and len(known) == 1 and compares and known[0][1][1] < int32.limits[1]:
            known = [found for value in wide if (found := self._narrowed(value) or self._saturated(value))]
        interval = _interval(op, [span for _, span in known]) if len(known) == len(wide) else None
        if len(known) < len(wide) or (op.result.dtype is int64 and not _fits(interval)):
            return self.copy(op)
        replacements = dict(zip(wide, (value for value, _ in known)))
        operands = [replacements.get(value) or self[value] for value in op.operands]
        type = Tensor(int32 if op.result.dtype is int64 else op.result.dtype, op.result.shape)
        result = self.value(op.name, operands, type, **{name: self.mapped(x) for name, x in op.attributes.items()})
        if op.result.dtype is int64 and interval:
            self.narrow[op.result], result.name = (result, interval), op.result.name
        return [self.cast(result, op.result.dtype)]

    def _saturated(self, value: Value) -> tuple[Value, Interval] | None:
        """A broadcast, such as each row's label, clipped to 32 bits. It compares with a narrower number as before."""
        view = value.made_by("arrange")
        if not (view and 0 < view.operands[0].rank < value.rank):
            return None
        low, high = (self.const(limit, int64) for limit in int32.limits)
        clipped = self.elementwise("minimum", self.elementwise("maximum", self[view.operands[0]], low), high)
        return self.arrange(self.cast(clipped, int32), view["axes"], value.shape), int32.limits

    def _narrowed(self, value: Value) -> tuple[Value, Interval] | None:
        if value.rank or size_of(value) is None or not _fits(span := bounds(as_size(value))):
            return self.narrow.get(value)
        return self.index(self.mapped(as_size(value)), int32), span
