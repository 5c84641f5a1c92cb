"""Type promotion and broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tkdsl.ir.core import Shape, Value
from tkdsl.ir.dtypes import DType, complex64, float16, float32, promote
from tkdsl.ir.sizes import Size
from tkdsl.language.numbers.python_numbers import narrowed
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Untyped, default_dtype, what


def common_dtype(arrays: Sequence[Array], stay_weak: bool) -> DType:
    """Python numbers and untyped floats take the dtype that they meet, unless it is of a lower kind."""
    if stay_weak:
        return functools.reduce(promote, (array.dtype for array in arrays))
    kind = max(array.dtype.kind for array in arrays)
    deciding = [a.dtype for a in arrays if a.dtype.kind == kind and not (a.weak or isinstance(a, Untyped))]
    if complex64 in deciding:  # which cannot hold a float64
        deciding += [a.dtype for a in arrays if not (a.weak or isinstance(a, Untyped))]
    if float16 in deciding and any(isinstance(a, Untyped) and a.origin.exceeds_float16 for a in arrays):
        deciding.append(float32)
    return functools.reduce(promote, deciding or [default_dtype(a) for a in arrays if a.dtype.kind == kind])


def common_shape(shapes: Sequence[Shape], complaint: Callable[[], str]) -> Shape:
    scope = current()
    rank = max(map(len, shapes))
    common: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            so_far = scope.resolve(common[axis])
            if size == 1 or (so_far != 1 and (scope.equate(so_far, size) or scope.is_one(size))):
                continue
            if not scope.is_one(so_far):
                error = scope.mismatch(so_far, size, complaint())
                if _match_from_the_left(shapes):
                    error.hint = "shapes line up at their last axes: reduce with `keepdims=True`, or add `[:, None]`"
                raise error
            common[axis] = size
    return tuple(map(scope.resolve, common))


def _match_from_the_left(shapes: Sequence[Shape]) -> bool:
    return all(len(set(map(current().resolve, sizes))) == 1 for sizes in zip(*shapes))


def stretch(value: Value, shape: Shape, complaint: Callable[[], str] | None = None) -> Value:
    """Broadcast `value` to `shape`."""
    scope = current()
    complain = complaint or (lambda: f"cannot broadcast {what(Array(value))} to {scope.describe(shape)}")
    extra = value.rank - len(shape)
    axes: list[int | None] = [None] * -extra
    extent = list(value.shape)
    for axis, size in enumerate(value.shape):
        target = shape[axis - extra] if axis >= extra else 1
        if axis >= extra and (scope.resolve(size) != 1 or target == 1) and scope.equate(size, target):
            axes.append(axis)
            extent[axis] = target
        elif scope.is_one(size):
            if axis >= extra:
                axes.append(None)
            extent[axis] = 1
        else:
            raise scope.mismatch(size, target, complain())
    return scope.arrange(relabel(value, tuple(extent)), axes, shape)


def relabel(value: Value, shape: Shape) -> Value:
    """`value` under a shape that is assumed equal to its own, though it may be spelt differently."""
    scope = current()
    if all(scope.resolve(a) == scope.resolve(b) for a, b in zip(value.shape, shape)):
        return value
    return scope.load(value, [0] * value.rank, shape)


def broadcast_together(arrays: Sequence[Array], dtypes: Sequence[DType]) -> list[Value]:
    """Convert, then broadcast. Scalars stay scalars."""
    shape = common_shape([a.shape for a in arrays], lambda: f"cannot broadcast {' with '.join(map(what, arrays))}")
    return [stretch(value, shape) if value.rank else value for value in list(map(narrowed, arrays, dtypes))]
