"""One definition per op: its type rule, effect, NumPy meaning and axis map.

Loads, stores and slices address a window: per axis of the source, an `origin` and an `extent`. An extent of None
selects one position and drops the axis. From the tile stage on, a value may be larger than its extents; the rest is
padding, which holds anything except along the axes of the value that a load lists as `zeroed`.

A load may have more attributes. `padded` says that the program means to read zeros outside the array. `bits` says
that the memory holds integer words, and that its `packed_axis` is a stream of fields that wide, low bits first: the
window counts fields, and the result is uint8, or int8 if the fields are signed. With an `encoding`, a load has a second
array, and its window is one of the dense form that the two make along their `encoded_axis`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from tkdsl.ir.core import INDEX, Block, Memory, Op, Shape, Stage, Tensor, Value
from tkdsl.ir.dtypes import DType, Kind, bool_, convert, find_dtype, float32, int8, int32, uint8, widened
from tkdsl.ir.encodings import decoded
from tkdsl.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS
from tkdsl.ir.sizes import Size

T = TypeVar("T")
AxisMap = list[tuple[int | None, ...]]
Measure = Callable[[Size], int]


class Effect(Enum):
    PURE = "pure"
    READ = "read"  # of its first operand
    WRITE = "write"  # to its first operand
    ORDERED = "ordered"  # must run, and stay in its place
    NESTED = "nested"  # whatever its regions do


@dataclass(frozen=True)
class OpDef:
    """`meaning(op, measure, *operands)` is the op in NumPy. `axes` gives, for each axis of each operand, the axis of
    the result that it becomes, or None where it is summed over or dropped."""

    well_typed: Callable[[Op], bool]
    effect: Effect = Effect.PURE
    meaning: Callable[..., Any] | None = None
    axes: Callable[[Op], AxisMap] | None = None
    stages: frozenset[Stage] = frozenset(Stage)
    elementwise: bool = False  # operands have the result's shape, or are scalars


def _widen(array: Any) -> Any:
    dtype = find_dtype(array.dtype)
    return array.astype(np.float32) if dtype and dtype.is_narrow_float else array


def _same_axes(op: Op) -> AxisMap:
    return [tuple(range(operand.rank)) for operand in op.operands]


def _pointwise(dtypes_fit: Callable[[Op], bool], meaning: Callable[..., Any]) -> OpDef:
    def well_typed(op: Op) -> bool:
        shapes = {value.shape for value in op.operands if isinstance(value.type, Tensor) and value.rank}
        return shapes <= {op.result.shape} and bool(shapes) == bool(op.result.rank) and dtypes_fit(op)

    return OpDef(well_typed, meaning=meaning, axes=_same_axes, elementwise=True)


def _from_table(name: str) -> OpDef:
    row = ELEMENTWISE[name]

    def dtypes_fit(op: Op) -> bool:
        dtype = op.operands[0].dtype
        expected = [dtype] * row.arity + [bool_ if row.compares else dtype]
        return [value.dtype for value in (*op.operands, op.result)] == expected and dtype.kind in row.kinds

    return _pointwise(dtypes_fit, lambda op, _, *xs: np.asarray(row.numpy(*map(_widen, xs))).astype(op.result.dtype))


def _arrange_fits(op: Op) -> bool:
    source, axes = op.operands[0], op["axes"]
    kept = [axis for axis in axes if axis is not None]
    return (
        len(axes) == op.result.rank
        and len(set(kept)) == len(kept)
        and source.dtype is op.result.dtype
        and all(axis is None or source.shape[axis] == size for axis, size in zip(axes, op.result.shape))
        and all(size == 1 for axis, size in enumerate(source.shape) if axis not in kept)
    )


def _arrange(op: Op, measure: Measure, x: Any) -> Any:
    kept = [axis for axis in op["axes"] if axis is not None]
    moved = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
    shaped = moved.reshape([1 if axis is None else x.shape[axis] for axis in op["axes"]])
    return np.broadcast_to(shaped, [measure(size) for size in op.result.shape])


def _arrange_axes(op: Op) -> AxisMap:
    return [tuple(op["axes"].index(axis) if axis in op["axes"] else None for axis in range(op.operands[0].rank))]


def _reduce_axes(op: Op) -> AxisMap:
    kept = [axis for axis in range(op.operands[0].rank) if axis not in op["axes"]]
    return [tuple(kept.index(axis) if axis in kept else None for axis in range(op.operands[0].rank))]


def _reduce_fits(op: Op) -> bool:
    source = op.operands[0]
    shape = tuple(size for axis, size in enumerate(source.shape) if axis not in op["axes"])
    return op["kind"] in REDUCTIONS and (op.result.dtype, op.result.shape) == (source.dtype, shape)


def reduce_in_numpy(kind: str, x: Any, axes: tuple[int, ...], like: Value) -> Any:
    reduction, wide = REDUCTIONS[kind], _widen(x)
    ufunc: Any = ELEMENTWISE[reduction.combine].numpy
    return np.asarray(ufunc.reduce(wide, axes, wide.dtype, initial=reduction.identity(like.dtype))).astype(like.dtype)


def dot_fits(op: Op) -> bool:
    if op.extras:
        return len(op.extras) == sum(map(bool, op["encodings"])) and all(x.rank == 2 for x in op.operands)
    a, b, *addend = op.operands
    return (
        a.rank == b.rank >= 2
        and (a.dtype is b.dtype or (a.dtype.kind is b.dtype.kind and a.dtype.itemsize == b.dtype.itemsize == 1))
        and (a.dtype is float32 or "precision" not in op.attributes)
        and a.shape[:-2] + a.shape[-1:] == b.shape[:-1]
        and (op.result.dtype is accumulator_dtype(a) or bool(op.attributes.get("instruction")))
        and all(value.shape == a.shape[:-1] + b.shape[-1:] for value in (*addend, op.result))
        and all(value.dtype is op.result.dtype for value in addend)
    )


def accumulator_dtype(operand: Value) -> DType:
    dtype = operand.dtype
    return int32 if dtype.kind is Kind.INTEGER and dtype.itemsize < 4 else widened(dtype)


def dot(op: Op, measure: Measure, a: Any, b: Any, *others: Any) -> Any:
    if op.extras:
        windows = (window.measured(measure) for window in op["windows"])
        a, b = decoded(op["encodings"], others[-len(op.extras) :], windows, a, b)
    if op.attributes.get("precision") == "tf32":
        a, b = ((np.asarray(x).view(np.uint32) & np.uint32(TF32_BITS)).view(np.float32) for x in (a, b))
    product = a.astype(op.result.dtype) @ b.astype(op.result.dtype)
    return others[0] + product if op.accumulator else product


def _dot_axes(op: Op) -> AxisMap:
    *batch, m, n = range(op.result.rank)
    return [(*batch, m, None), (*batch, None, n), (*batch, m, n)][: len(op.operands)]


def _mask(op: Op, measure: Measure, x: Any) -> Any:
    masked = np.array(x)
    np.moveaxis(masked, op["axis"], 0)[max(measure(op["extent"]), 0) :] = op["fill"]
    return masked


def window_axes(op: Op) -> list[int]:
    """For each axis of a loaded, stored or sliced value, the axis of the source that it runs along."""
    return [axis for axis, extent in enumerate(op["extent"]) if extent is not None]


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def source_shape(op: Op) -> Shape:
    """The shape of what a window lies in, which for packed memory or `merged` axes is not the memory's own."""
    source = op.operands[0]
    if "bits" not in op.attributes:
        shape = list(source.shape)
        for *outer, inner in op.attributes.get("merged", ()):
            for axis in outer:
                shape[axis], shape[inner] = 1, shape[axis] * shape[inner]
        return tuple(shape)
    axis = op["packed_axis"]
    return replaced(source.shape, axis, source.shape[axis] * source.dtype.bits // op["bits"])


def unpacked(words: Any, axis: int, bits: int, dtype: DType, skipped: int, count: int) -> Any:
    """`count` fields from the words along `axis`, after `skipped` bits."""
    data = np.ascontiguousarray(np.moveaxis(words, axis, -1)).view(np.uint8)
    stream = np.unpackbits(data, axis=-1, bitorder="little")[..., skipped : skipped + count * bits]
    codes = np.packbits(stream.reshape(*data.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]
    return np.moveaxis((codes << 8 - bits).view(dtype.dtype) >> 8 - bits, -1, axis)


def window_fits(op: Op, source_type: type, value: Value) -> bool:
    source = op.operands[0]
    unpacks = "bits" in op.attributes and source.dtype.kind is Kind.INTEGER and value.dtype in (int8, uint8)
    return (
        isinstance(source.type, source_type)
        and len(op["origin"]) == len(op["extent"]) == source.rank
        and (value.dtype is source.dtype or unpacks or "encoding" in op.attributes)
        and value.rank == len(window_axes(op))
    )


def _types(values: Sequence[Value]) -> list[Any]:
    return [value.type for value in values]


def _yields(block: Block, op: Op) -> bool:
    return bool(block.ops) and block.ops[-1].name == "yield" and _types(block.yielded) == _types(op.results)


def _for_fits(op: Op) -> bool:
    return (
        len(op.axes) == 1
        and _yields(op.body, op)
        and _types(op.operands) == _types(op.carried) == _types(op.results)
        and (not is_guarded(op) or op.operands[0].type == Tensor(bool_))
    )


def is_guarded(op: Op) -> bool:
    """Whether this is a loop that also ends once its first carried value is false, as `while` and `break` do."""
    return bool(op.attributes.get("guarded"))


def _is_condition(op: Op) -> bool:
    return _types(op.operands) == [Tensor(bool_)]


TF32_BITS = 0xFFFFE000  # of a float32
ENDLESS = 1 << 62  # where the range of a `while` stops
ARRAY_ONLY = frozenset({Stage.ARRAY})
WINDOWED = ("load", "store", "slice")  # accesses with an origin and an extent
INDEXED = ("gather", "take", "scatter")  # accesses with an array of indices for each axis

OPS: dict[str, OpDef] = {
    **{name: _from_table(name) for name in ELEMENTWISE},
    "cast": _pointwise(lambda op: len(op.operands) == 1, lambda op, _, x: convert(x, op.result.dtype)),
    "bitcast": _pointwise(
        lambda op: op.operands[0].dtype.itemsize == op.result.dtype.itemsize,
        lambda op, _, x: np.asarray(x).view(op.result.dtype.dtype),
    ),
    "where": _pointwise(
        lambda op: [value.dtype for value in op.operands] == [bool_, op.result.dtype, op.result.dtype],
        lambda op, _, condition, a, b: np.where(condition, a, b),
    ),
    # The operand itself. Only differentiation needs it, so lowering starts by removing it.
    "stop_gradient": _pointwise(lambda op: op.operands[0].dtype is op.result.dtype, lambda op, _, x: x),
    # The first operand, but the second gets its gradient. The stops that such a formula relies on are marked {once}.
    "with_gradient": _pointwise(lambda op: op.operands[1].dtype is op.result.dtype, lambda op, _, x, like: x),
    # {value}: a scalar
    "const": OpDef(lambda op: op.result.rank == 0, meaning=lambda op, _: np.asarray(op["value"], op.result.dtype)),
    # {size}: a symbolic integer as a scalar
    "index": OpDef(
        lambda op: op.result.rank == 0 and op.result.dtype.kind is Kind.INTEGER,
        meaning=lambda op, measure: convert(measure(op["size"]), op.result.dtype),
    ),
    # {start}: start, start + 1, ...
    "iota": OpDef(
        lambda op: op.result.rank == 1 and op.result.dtype.kind is Kind.INTEGER,
        meaning=lambda op, at: convert(np.arange(at(op.result.shape[0])) + at(op["start"]), op.result.dtype),
    ),
    # {axes}: result axis i is the operand's axis axes[i], or broadcast if that is None. Axes of size 1 may be dropped.
    "arrange": OpDef(_arrange_fits, meaning=_arrange, axes=_arrange_axes),
    # {kind, axes}
    "reduce": OpDef(
        _reduce_fits, meaning=lambda op, _, x: reduce_in_numpy(op["kind"], x, op["axes"], op.result), axes=_reduce_axes
    ),
    # a[..., m, k] @ b[..., k, n], plus an optional addend. With {precision="tf32"}, float32 operands may lose 13 bits.
    # Until lowering, the precision may also be "tf32x3".
    # With a CPU's {instruction}, the operands are the words that `group` makes.
    # {encodings} says for each side how it is stored. With {windows}, the operands are in that form, and have extras.
    "dot": OpDef(dot_fits, meaning=dot, axes=_dot_axes),
    # {axis, extent, fill}: overwrite the padding along one axis
    "mask": OpDef(
        lambda op: op.operands[0].type == op.result.type and 0 <= op["axis"] < op.result.rank,
        meaning=_mask,
        axes=_same_axes,
        stages=frozenset(Stage) - ARRAY_ONLY,
        elementwise=True,
    ),
    "reshape": OpDef(
        lambda op: op.operands[0].dtype is op.result.dtype,
        meaning=lambda op, measure, x: x.reshape([measure(size) for size in op.result.shape]),
        stages=ARRAY_ONLY,
    ),
    # {origin, extent}: a window of a computed value
    "slice": OpDef(lambda op: window_fits(op, Tensor, op.result), stages=ARRAY_ONLY),
    # {fill}: fresh contiguous memory, uninitialised if `fill` is None
    "alloc": OpDef(lambda op: isinstance(op.result.type, Memory)),
    # {encoding, axis, number}: the dense form of an array of values and its extra, for loads to read until fusion ends
    "dense_view": OpDef(
        lambda op: all(isinstance(x.type, Memory) for x in (*op.operands, op.result)), stages=ARRAY_ONLY
    ),
    # {origin, extent, zeroed}. Compiled code reads 0 outside the array.
    "load": OpDef(lambda op: window_fits(op, Memory, op.result), Effect.READ),
    # {origin, extent}. Compiled code drops what falls outside the array. With {combine="add"}, it adds the tile to
    # memory that other tiles of the grid add to as well. Its {turn} is how far through its loops the tile has then
    # added, which `lowering/gpu/ordered_adds.py` makes the next tile wait for.
    "store": OpDef(lambda op: window_fits(op, Memory, op.operands[1]), Effect.WRITE),
    # {ranges}: independent iterations
    "grid": OpDef(lambda op: not op.results and all(v.type == INDEX for v in op.body.arguments), Effect.NESTED),
    # {ranges}, with one range, and optionally {guarded}: a loop whose operands initialise its loop-carried values
    "for": OpDef(_for_fits, Effect.NESTED),
    "if": OpDef(lambda op: _is_condition(op) and [_yields(r, op) for r in op.regions] == [True, True], Effect.NESTED),
    "yield": OpDef(lambda op: not op.results),
    # {single}: whether the caller gets one array, rather than a tuple or None
    "return": OpDef(lambda op: all(isinstance(value.type, Memory) for value in op.operands), Effect.ORDERED),
    # {parts}: the text before, between and after the operands, with its own newline. From the tile stage on, scalars.
    "print": OpDef(lambda op: len(op["parts"]) == len(op.operands) + 1, Effect.ORDERED),
    # {message, summary, hint, error}: a run-time check, which `ir/ops/checks.py` builds. Tiling makes its padding true.
    "expect": OpDef(lambda op: op.operands[0].dtype is bool_ and not op.results, Effect.ORDERED),
    # {message}
    "assert": OpDef(_is_condition, Effect.ORDERED),
}


def meaning_of(name: str) -> Callable[..., Any]:
    meaning = OPS[name].meaning
    assert meaning is not None, name
    return meaning


def has_side_effects(op: Op) -> bool:
    """Whether running `op` twice differs observably from running it once. A check is safe to repeat."""
    return any(OPS[x.name].effect in (Effect.WRITE, Effect.ORDERED) and x.name != "expect" for x in op.walk())


def is_pure(op: Op) -> bool:
    """Whether `op` is a function of its inputs alone, with one result."""
    return OPS[op.name].effect is Effect.PURE and op.name not in ("alloc", "yield", "scan") and len(op.results) == 1


def reads_memory(op: Op) -> bool:
    return OPS[op.name].effect is Effect.READ


def axis_map(op: Op) -> AxisMap:
    axes = OPS[op.name].axes
    assert axes is not None, op.name
    return axes(op)


def written_memory(scope: Block | Op) -> set[Value]:
    return {op.operands[0] for op in scope.walk() if OPS[op.name].effect is Effect.WRITE}
