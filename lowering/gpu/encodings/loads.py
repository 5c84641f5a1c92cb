"""Lowers the loads from dense views, in two steps.

Until after tiling, such a load keeps its dense shape, so that the scheduler, the masks and the padding treat its matmul
like any other. It only names both real arrays, and says how they are encoded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Memory, Op, Tensor, Value
from tkdsl.ir.encodings import UNORDERED, Encoding, ExtraWindow
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import replaced, window_axes
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, as_symbol, ceil_divide, divisor, minimum, minimum_parts, symbols
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.gpu.encodings.costs import window_bytes
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.partition import suits_tensor_cores
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.passes.dce import remove_dead_code, rewrite_function
from tkdsl.lowering.rewriting import start_on_multiples
from tkdsl.lowering.schedule import Pins, named_tiles, tile_symbol


class MustDecode(Exception):
    """The program has to be lowered again, with the operand of this number decoded as it was written."""

    def __init__(self, number: int) -> None:
        self.number = number


def encode_loads(function: Function, assumptions: Assumptions, machine: Machine, pins: Pins = ()) -> None:
    """Runs once fusion and legalization have settled which loads feed which matmuls. Raises `MustDecode`."""
    if not (views := [op for op in function.body.ops if op.name == "dense_view"]):
        return
    encoder = _Encoder(function, Sizing(function, assumptions, machine.chip), pins)
    for view in views:
        if not all(encoder.encode(load, view) for load in encoder.users[view.result]):
            raise MustDecode(view["number"])
    for dot in (op for op in function.body.walk() if op.name == "dot"):
        loads = [Arranged.of(operand).source.made_by("load") for operand in dot.multiplicands]
        encodings = tuple(load and load.attributes.get("encoding") for load in loads)
        if given := [load for load, encoding in zip(loads, encodings) if load and encoding]:
            if [load["encoding"].is_sparse for load in given] not in ([True], [False, False]):
                raise MustDecode(encoder.numbers[given[-1]])
            dot.attributes["encodings"] = encodings
            if machine.tensor_memory and all(encodings):
                dot.attributes["needs_tensor_memory"] = True
    remove_dead_code(function.body)


class _Encoder:
    def __init__(self, function: Function, sizing: Sizing, pins: Pins) -> None:
        self.sizing, self.pins = sizing, pins
        self.users = defaultdict[Value, list[Op]](list)
        for op in function.body.walk():
            for operand in dict.fromkeys(op.operands):
                self.users[operand].append(op)
        self.grids = {op: grid for grid in function.grids() for op in grid.walk()}
        self.numbers: dict[Op, int] = {}

    def encode(self, load: Op, view: Op) -> bool:
        """Returns whether the tensor cores can take the load as it is stored."""
        encoding, axis = view["encoding"], view["axis"]
        if load.name != "load" or load["extent"][axis] is None or load.attributes.get("padded"):
            return False
        if not self._is_only_summed(load.result, window_axes(load).index(axis), self.grids[load]):
            return False
        if (end := self._aligned_end(load, axis, encoding)) is None:
            return False
        values, extra = view.operands
        lengths = view.result.shape[axis], extra.shape[axis] * encoding.block
        ends = tuple(end if self.sizing.equal(end, length) else None for length in lengths)
        is_whole = ends[0] is not None or divisor(end) % encoding.group == 0 or self.sizing.divides(encoding.group, end)
        load.operands, self.numbers[load] = [values, extra], view["number"]
        load.attributes.update(encoding=encoding, encoded_axis=axis, ends=ends)
        # Past a cut within a four, the values meet zeros. So only NaN could tell, and a signature must not refuse it.
        return is_whole or (encoding.is_sparse and not self.sizing.assumptions.for_call)

    def _is_only_summed(self, tile: Value, axis: int, grid: Op) -> bool:
        """Whether only MMAs read `tile`, and sum it along `axis`."""
        for user in self.users[tile]:
            if user.name == "arrange":
                view = Arranged.of(user.result)
                along = view.outer_axis(axis)
                if view.broadcasts or along is None or not self._is_only_summed(user.result, along, grid):
                    return False
                continue
            sides = [side for side, operand in enumerate(user.operands) if operand is tile]
            is_summed = all(side < 2 and axis == tile.rank - 1 - side for side in sides)
            if not (user.name == "dot" and is_summed and self._uses_tensor_cores(user, grid)):
                return False
        return True

    def _uses_tensor_cores(self, dot: Op, grid: Op) -> bool:
        batch = [name for name, x in named_tiles(grid).items() if tile_symbol(x).size in dot.result.shape[:-2]]
        is_refused = any("scalar" in (x.products or ()) or any(x.tiles.get(n, 1) > 1 for n in batch) for x in self.pins)
        return suits_tensor_cores(dot) and not is_refused

    def _aligned_end(self, load: Op, along: int, encoding: Encoding) -> Size | None:
        """Makes the load's tiles start on whole blocks if it can, and returns where the last of them ends."""
        grid, start, extent = self.grids[load], load["origin"][along], load["extent"][along]
        end: Size = start + extent
        for name, axis in named_tiles(grid).items():
            if tile_symbol(axis) is as_symbol(extent) and axis.position in symbols(start):
                if any(pin.tiles.get(name, 0) % encoding.block for pin in self.pins):
                    return None
                start_on_multiples(next(op for op in grid.walk() if axis in op.axes), axis, encoding.block)
                end = start - axis.position.size + axis.range.stop
        return None if divisor(start) % encoding.block else end


def split_encoded_loads(function: Function) -> Function | None:
    """Loads the values and the extra of each operand as two tiles, and gives the extra to the matmul."""
    is_needed = any("encoding" in op.attributes for op in function.body.walk())
    return rewrite_function(function, _Splitter()) if is_needed else None


class _Splitter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.extras: dict[Value, tuple[Value, ExtraWindow]] = {}  # for each dense tile, which its values replace
        self.scales: dict[Value, int] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if "encoding" in op.attributes:
            values = self._values(op)
            self.extras[op.result] = self._extra(op)
            return [values]
        if op.name == "arrange" and op.operands[0] in self.extras:
            extra, window = self.extras[op.operands[0]]
            self.extras[op.result] = self.arrange(extra, op["axes"]), window
            return [self.arrange(self[op.operands[0]], op["axes"])]
        if "encodings" not in op.attributes:
            return self.copy(op)
        extras, windows = zip(*(self.extras[x] for x, is_encoded in zip(op.operands, op["encodings"]) if is_encoded))
        check = UNORDERED if len(extras) == 1 else {}
        return self.copy(op, [*(self[x] for x in op.operands), *extras], windows=windows, **check)

    def _span(self, load: Op) -> tuple[Size, Size, int]:
        """Where the tile starts along the encoded axis, how many elements it has, and how many with its padding."""
        axis = load["encoded_axis"]
        capacity = load.result.type.static_shape[window_axes(load).index(axis)]
        return self.mapped(load["origin"][axis]), self.mapped(load["extent"][axis]), capacity

    def _cuts(self, load: Op, which: int) -> list[Size]:
        """Where the tile may end early, other than at the end of the array, past which every load gives zeros."""
        (start, count, capacity), end = self._span(load), self.mapped(load["ends"][which])
        return [start + part for part in minimum_parts(count) if divisor(part) % capacity and start + part != end]

    def _load(self, load: Op, which: int, first: Size, width: int, stops: Sequence[Size], **more: int) -> Value:
        memory, axis = self[load.operands[which]], load["encoded_axis"]
        along, extent = window_axes(load).index(axis), minimum(width, *(stop - first for stop in stops))
        return self.value(
            "load",
            [memory],
            Tensor(memory.dtype, replaced(load.result.shape, along, width)),
            origin=replaced(self.mapped(load["origin"]), axis, first),
            extent=replaced(self.mapped(load["extent"]), axis, extent),
            zeroed=(along,) if stops else (),
            **more,
        )

    def _values(self, load: Op) -> Value:
        encoding, (start, _, capacity) = load["encoding"], self._span(load)
        word, group = load.operands[0].dtype.bits, encoding.group
        stops = [ceil_divide(cut, group) * (group * encoding.bits) // word for cut in self._cuts(load, 0)]
        # The signs of these scales may be moved onto the tile, so no other load may share it.
        private = {}
        if encoding.is_signed:
            private["scaled_by"] = self.scales.setdefault(load.operands[1], len(self.scales))
        return self._load(load, 0, start * encoding.bits // word, capacity * encoding.bits // word, stops, **private)

    def _extra(self, load: Op) -> tuple[Value, ExtraWindow]:
        """A tile has only a few bytes in each row, so its load takes the aligned vectors that they lie in."""
        encoding, (start, count, capacity), memory = load["encoding"], self._span(load), load.operands[1].type
        assert isinstance(memory, Memory)
        first, columns = start // encoding.block, capacity // encoding.block
        # Whatever a load leaves past the end would be an illegal position too, so the MMA replaces those itself.
        stops = [] if encoding.is_sparse else [ceil_divide(cut, encoding.block) for cut in self._cuts(load, 1)]
        if memory.aligned and memory.contiguous == load["encoded_axis"]:
            origin, width = first // VECTOR_BYTES * VECTOR_BYTES, window_bytes(columns, divisor(first))
        else:
            origin, width = first, window_bytes(columns, 0)
            stops += [] if memory.aligned else [first + columns]
        lengths = [n for i, n in enumerate(self.mapped(load["extent"])) if i != load["encoded_axis"] and n is not None]
        rows = next(n for n, size in zip(lengths, _other_sizes(load)) if size > 1)
        return self._load(load, 1, origin, width, stops), ExtraWindow(first - origin, rows, count)


def _other_sizes(load: Op) -> list[int]:
    sizes = zip(load.result.type.static_shape, window_axes(load))
    return [size for size, axis in sizes if axis != load["encoded_axis"]]
