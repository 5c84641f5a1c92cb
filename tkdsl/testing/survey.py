"""Finds out from a program what its integer arguments mean, so that valid ones can be drawn with no help."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tkdsl.errors import Location
from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.ops import INDEXED, OPS, WINDOWED, Effect, is_guarded, reads_memory, source_shape
from tkdsl.ir.ops.gather_scatter import fetches, indices_of
from tkdsl.ir.sizes import Size, as_symbol, symbols


@dataclass
class Role:
    """How an integer argument steers a program."""

    own_limits: set[Size] = field(default_factory=set)  # axes that it indexes, or whose positions it is held against
    shared_limits: set[Size] = field(default_factory=set)  # those that it indexes together with another argument
    accesses: set[Location | None] = field(default_factory=set)
    loads: set[Op] = field(default_factory=set)
    bounds_loops: bool = False
    stores: set[Op] = field(default_factory=set)  # the plain ones that it steers

    @property
    def limits(self) -> set[Size]:
        return self.own_limits or self.shared_limits

    @property
    def is_offsets(self) -> bool:
        """Whether it gives both ends of a loop, as the boundaries of packed sequences do."""
        reads_twice = len(self.loads) > 1 or any(op.result.rank for op in self.loads)
        return self.bounds_loops and reads_twice and all(op.operands[0].rank == 1 for op in self.loads)


def updates_in_place(store: Op) -> bool:
    """Whether what `store` writes was computed from what its array held, as in `out[ids] += x`."""
    sources = reachable([store.operands[1]], lambda value: value.producer.free_values() if value.producer else ())
    ops = (op for value in sources if value.producer for op in value.producer.walk())
    return any(reads_memory(op) and op.operands[0] is store.operands[0] for op in ops)


class Survey:
    def __init__(self, function: Function) -> None:
        self.sources: defaultdict[Any, set[Value]] = defaultdict(set)  # the parameters that each value comes from
        self.roles: defaultdict[Value, Role] = defaultdict(Role)
        self.multiplied: set[Value] = set()  # parameters that reach a matmul
        self.stops: dict[Any, Size] = {}  # of each tile's loop, by the tile's size
        self.sizes = set(function.sizes)
        for parameter in function.parameters:
            self.sources[parameter].add(parameter)
        for _ in range(2):  # once more for loop-carried values
            self._visit(function.body)
        self.has_while_loops = any(is_guarded(op) for op in function.body.walk())
        sums = [op for op in function.body.walk() if op.attributes.get("combine") == "add"]
        self.has_racing_sums = any(op.operands[0].dtype.is_float for op in sums)
        self.depends_on_order = self.has_racing_sums or any(map(fetches, function.body.walk()))
        loops = (op for op in function.body.walk() if any(axis.range.step is None for axis in op.axes))
        adders = [op for loop in loops for op in loop.walk() if op in sums or (op.name, loop.name) == ("add", "for")]
        self.has_narrow_sums = any(op.operands[0].dtype.is_narrow_float for op in adders)  # that round once a tile

    def _from(self, values: Iterable[Any]) -> set[Value]:
        return {source for value in values for source in self.sources[value]}

    def _steering(self, values: Iterable[Any]) -> list[Role]:
        return [self.roles[source] for source in self._from(values) if source.dtype.kind is Kind.INTEGER]

    def _flow(self, sources: set[Value], into: Value) -> None:
        """An integer that has become a float steers nothing, and neither does one that came from a float."""
        self.sources[into] |= {source for source in sources if source.dtype.is_float == into.dtype.is_float}

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._visit_regions(op)
            elif op.name in (*WINDOWED, *INDEXED):
                self._visit_access(op)
            else:
                for result in op.results:
                    self._flow(self._from(op.inputs() if op.name in ("index", "iota") else op.operands), result)
            shaping = (symbol for result in op.results for size in result.shape for symbol in symbols(size))
            for role in self._steering(shaping):
                role.bounds_loops = True
            for role in self._steering(op.operands) if op.name == "expect" else ():
                role.accesses.add(op.location)
            if op.name == "dot":
                self.multiplied |= self._from(op.multiplicands)
            if op.name in ("eq", "ne", "lt", "le"):
                for value, other in (op.operands, op.operands[::-1]):
                    if (limit := self._positions(other)) is not None:
                        self._limit([value], limit)

    def _visit_regions(self, op: Op) -> None:
        for span, position, tile_size in op.axes:
            ends = [*symbols(span.start), *symbols(span.stop)]
            self.sources[position] |= self._from(ends)
            self.stops[tile_size] = span.stop
            for role in self._steering(ends):
                role.bounds_loops = True
        for initial, carried in zip(op.operands, op.carried if op.name == "for" else ()):
            self._flow(self.sources[initial], carried)
        for region in op.regions:
            self._visit(region)
            for values in (op.results, op.carried if op.name == "for" else []):
                for into, yielded in zip(values, region.yielded if values else ()):
                    self._flow(self.sources[yielded], into)

    def _visit_access(self, op: Op) -> None:
        array, writes = op.operands[0], OPS[op.name].effect is Effect.WRITE
        if op.name in WINDOWED:
            indices: list[Any] = [[*symbols(start), *symbols(n or 0)] for start, n in zip(op["origin"], op["extent"])]
        else:
            indices = [[index] for index in indices_of(op)]
        for values, limit in zip(indices, source_shape(op)):
            for role in self._limit(values, limit):
                role.accesses.add(op.location)
                if writes and not op.attributes.get("combine"):
                    role.stores.add(op)
        self._flow(self.sources[op.operands[1] if writes else array], array if writes else op.result)
        if not writes and isinstance(array.type, Memory) and array.dtype.kind is Kind.INTEGER:
            self.roles[array].loads.add(op)

    def _limit(self, values: Iterable[Any], limit: Size) -> list[Role]:
        roles = self._steering(values)
        for role in roles:
            (role.shared_limits if roles[1:] else role.own_limits).add(limit)
        return roles

    def _positions(self, value: Value) -> Size | None:
        """The length of an axis, if `value` holds that or the axis's positions."""
        while op := value.made_by("arrange", "cast"):
            value = op.operands[0]
        if (op := value.made_by("index")) and symbols(op["size"]) and self.sizes.issuperset(symbols(op["size"])):
            return op["size"]  # type: ignore[no-any-return]
        return self.stops.get(as_symbol(value.shape[0]) or 0, value.shape[0]) if value.made_by("iota") else None
