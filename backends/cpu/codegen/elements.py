"""Evaluates values at one position of a loop nest, inlining every op whose result has no buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.arithmetic import apply, is_power_of_two
from tkdsl.backends.cpu.codegen.conversions import bitcast, cast, constant, narrow, widen
from tkdsl.backends.cpu.codegen.gather_scatter import IndexedAccess, each_lane
from tkdsl.backends.cpu.codegen.packed_fields import Fields
from tkdsl.backends.cpu.codegen.permutations import in_every_lane
from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.windows import Lanes
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import float32, int64, widened
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.gather_scatter import indices_of, updates_of
from tkdsl.lowering.cpu.queries import is_indirect, stays_inside
from tkdsl.lowering.cpu.vectorize.contiguity import Run, index_runs

ROWS_AHEAD = 8


class Place(NamedTuple):
    """One element of a value or, along `axis`, a vector of them."""

    position: tuple[Index, ...] = ()
    axis: int | None = None

    def moved(self, axis: int, at: Index) -> Place:
        return Place(replaced(self.position, axis, at), self.axis)


def in_source(arrange: Op, place: Place) -> Place:
    source, axes = arrange.operands[0], arrange["axes"]
    position = tuple(place.position[axes.index(axis)] if axis in axes else 0 for axis in range(source.rank))
    return Place(position, None if place.axis is None else axes[place.axis])


class Elements:
    """A uniform result stays a scalar. `contracted` maps each sum to the multiplication that it fuses as an FMA."""

    def __init__(
        self, scope: Scope, lanes: Lanes, contracted: Mapping[Op, Value] = {}, rows: Mapping[Index, Index] = {}
    ) -> None:
        """`rows` maps each enclosing loop's counter to its end, for prefetching."""
        self.scope = scope
        self.code = scope.code
        self.lanes = lanes
        self.contracted = contracted
        self.rows = rows
        self.known: dict[tuple[Value, Place], Register] = {}

    def __call__(self, value: Value, place: Place) -> Register:
        place = place if value.rank else Place()
        if value in self.scope.scalars:
            return self.scope.scalars[value]
        if (value, place) not in self.known:
            if value in self.scope.windows:
                self.known[value, place] = self.scope.windows[value].read(*place, self.lanes)
            else:
                assert value.producer is not None
                self.compute(value.producer, place)
        return self.known[value, place]

    def compute(self, op: Op, place: Place) -> Register:
        result: Register = getattr(self, f"_{op.name}", self._arithmetic)(op, place)
        self.known[op.result, place] = result
        return result

    def factors(self, op: Op, place: Place) -> list[Register]:
        """The factors of the multiplication that `op` contracts into an FMA, if there is one."""
        product = self.contracted[op].producer if op in self.contracted else None
        return [self(operand, place) for operand in product.operands] if product else []

    def scatter(self, op: Op, place: Place) -> Callable[[], None]:
        """Computes what to write and where, and gives a function that writes it."""
        is_shared = self.scope.is_shared.get(op.operands[0], self.code.constant("i1", 1)) if op["combine"] else None
        return partial(self._indexed(op, place).write, self(op.operands[1], place), op["combine"], is_shared)

    def _scatter(self, op: Op, place: Place) -> Register:
        return self._indexed(op, place).fetch_and_update(op["combine"], [self(x, place) for x in updates_of(op)])

    def _indexed(self, op: Op, place: Place) -> IndexedAccess:
        source, scope = op.operands[0], self.scope
        shape = scope.extents(op["limits"], source.shape) if op.name == "take" else list(map(scope.size, source.shape))
        runs = index_runs(op, place.axis, self.lanes.width or 1)
        places = (Place(place.position) if run else place for run in runs)
        indices = [cast(self(x, at), x.dtype, int64) for x, at in zip(indices_of(op), places)]
        runs = [Run((0,)) if run is None and not x.lanes else run for x, run in zip(indices, runs)]
        check_indices = partial(self._check_indices, op, place, shape) if "checks" in op.attributes else None
        is_safe = stays_inside(op, place.axis, self.lanes.width or 1)
        by_data = None in runs and is_indirect(op)
        return IndexedAccess(scope.window(source), shape, indices, runs, self.lanes, check_indices, is_safe, by_data)

    def _check_indices(self, op: Op, place: Place, shape: Sequence[Index], indices: list[Register]) -> list[Register]:
        """Makes the checks that an access has absorbed, and gives the indices as counted from the start."""
        code, failures, counted = self.code, self.scope.failures, list(indices)
        assert failures is not None
        is_real = code.constant("i1", 1)
        for axis, extent in enumerate(op["extent"]):
            left = code.index(self.scope.size(extent) - place.position[axis])
            is_real &= self.lanes.below(left) if place.axis == axis and self.lanes.width else left > 0
        for check in op["checks"]:
            index, length = indices[check.axis], code.index(shape[check.axis])
            counted[check.axis] = code.select(index < 0, index + length, index) if check.from_the_end else index
            holds = counted[check.axis].compare("ult", length) | ~is_real
            is_wrong = ~in_every_lane(holds)
            with code.when(is_wrong), each_lane(holds.lanes or 1, holds.convert("zext", "i8"), index) as (_, ok, at):
                failures.test(op.location, check.message, ok.compare("ne", 0), [at, length])
        return counted

    def _arithmetic(self, op: Op, place: Place) -> Register:
        dtype = op.operands[0].dtype
        if factors := self.factors(op, place):
            (addend,) = (operand for operand in op.operands if operand is not self.contracted[op])
            return self.code.multiply_add(*factors, self(addend, place))
        if op.name in ("add", "sub", "mul", "div") and dtype.is_narrow_float:
            return narrow(apply(op.name, float32, *(self._widened(operand, place) for operand in op.operands)), dtype)
        if op.name in ("floordiv", "mod") and is_power_of_two(by := constant_of(op.operands[1])):
            name, number = ("shr", by.bit_length() - 1) if op.name == "floordiv" else ("and", by - 1)
            return apply(name, dtype, self(op.operands[0], place), constant(self.code, number, dtype))
        return apply(op.name, dtype, *(self(operand, place) for operand in op.operands))

    def _widened(self, value: Value, place: Place) -> Register:
        op = value.producer
        if op and value.dtype.is_narrow_float and value.rank and value not in self.scope.windows:
            if op.name == "arrange":
                return self._widened(op.operands[0], in_source(op, place))
            if op.name == "take":
                return self._indexed(op, place).read(widens=True)
            if op.name == "cast" and op.operands[0].dtype.itemsize == 1 < value.dtype.itemsize:  # which is exact
                return cast(self(op.operands[0], place), op.operands[0].dtype, float32)
        return widen(self(value, place), value.dtype)

    def _const(self, op: Op, place: Place) -> Register:
        return constant(self.code, op["value"], op.result.dtype)

    def _index(self, op: Op, place: Place) -> Register:
        return cast(self.code.index(self.scope.size(op["size"])), int64, op.result.dtype)

    def _iota(self, op: Op, place: Place) -> Register:
        first = cast(self.code.index(self.scope.size(op["start"]) + place.position[0]), int64, op.result.dtype)
        return first if place.axis is None else self.code.numbers(first.element, range(self.lanes.width)) + first

    def _cast(self, op: Op, place: Place) -> Register:
        source, target = op.operands[0], op.result.dtype
        if source.dtype is target:
            return self(source, place)
        return cast(self._widened(source, place), widened(source.dtype), target)

    def _bitcast(self, op: Op, place: Place) -> Register:
        return bitcast(self(op.operands[0], place), op.result.dtype)

    def _gather(self, op: Op, place: Place) -> Register:
        """Prefetches the rows of later iterations, because the hardware cannot predict indirect accesses."""
        if op in self.scope.whole_rows and (along := op["rows"][0]) == place.axis:
            row = self._indexed(op, place.moved(along, 0)).row(op.result.type.static_shape[along])
            return row.read([place.position[along]], 0, self.lanes)
        access, rows = self._indexed(op, place), [axis for axis, at in enumerate(place.position) if at in self.rows]
        if rows and access.dense_axis() is not None and is_indirect(op):
            at = place.position[rows[-1]]
            self._indexed(op, place.moved(rows[-1], self.code.least(at + ROWS_AHEAD, self.rows[at] - 1))).prefetch()
        return access.read()

    def _take(self, op: Op, place: Place) -> Register:
        return self._indexed(op, place).read()

    def _unpack(self, op: Op, place: Place) -> Register:
        packed, phase = self.scope.window(op.operands[0]), self.scope.size(op["phase"])
        return Fields(packed, op["axis"], op["bits"], phase, op.result.dtype.signed).read(*place, self.lanes)

    def _where(self, op: Op, place: Place) -> Register:
        return self.code.select(*(self(operand, place) for operand in op.operands))

    def _arrange(self, op: Op, place: Place) -> Register:
        return self(op.operands[0], in_source(op, place))

    def _mask(self, op: Op, place: Place) -> Register:
        left = self.code.index(self.scope.size(op["extent"]) - place.position[op["axis"]])
        is_real = self.lanes.below(left) if place.axis == op["axis"] else left > 0
        return self.code.select(is_real, self(op.operands[0], place), constant(self.code, op["fill"], op.result.dtype))

    def _group(self, op: Op, place: Place) -> Register:
        """Packs adjacent elements into 32-bit words, low bits first, with zeros beyond the depth."""
        code, source, axis = self.code, op.operands[0], op["axis"]
        count, (depth,) = 4 // source.dtype.itemsize, self.scope.extents(op["depth"], [source.shape[axis]])
        first = code.index(place.position[axis] * count)
        if place.axis == axis:
            width, start = self.lanes.width * count, place.moved(axis, first)
            parts = Variable(constant(code, 0, source.dtype).splat(width))
            with code.when(first + width <= depth, is_likely=True) as otherwise:
                parts.set(Elements(self.scope, Lanes(width))(source, start))
                otherwise()
                lanes = Lanes(width, depth - first)
                parts.set(code.select(lanes.mask(code), Elements(self.scope, lanes)(source, start), 0))
            return parts.get().bitcast("i32", self.lanes.width)
        word = code.constant("i32", 0)
        for i in range(count):
            part = self(source, place.moved(axis, code.least(first + i, depth - 1)))
            word |= code.select(first + i < depth, part, 0).convert("zext", "i32") << 32 // count * i
        return word
