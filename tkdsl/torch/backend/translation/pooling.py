"""Maximum and average pooling, and their gradients, which gather from the few windows that cover each element."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.editing import items_of
from tkdsl.torch.backend.translation.operands import size_text, tuple_text
from tkdsl.torch.backend.translation.rules import aten, preparation, register

MOST_UNROLLED = 27  # positions of a window. A larger one is a loop around the positions of a row, if those are few.
MOST_COMPARED = 128  # positions of a window whose index is wanted, or windows that cover an element
_WITHOUT_INDICES = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}

Axes = Sequence[tuple[int, int, int, int]]  # for each pooled axis: the window's size, stride, padding and dilation


def _spread(vector: Any, axis: int, count: int) -> Any:
    """Ready to broadcast, as one of `count` last axes."""
    return vector[(..., *[None] * (count - 1 - axis))]


def _starts(lengths: Any, axes: Axes) -> list[Any]:
    return [_spread(tk.arange(n) * x[1] - x[2], i, len(axes)) for i, (n, x) in enumerate(zip(lengths, axes))]


def _taps(x: Any, lengths: Any, axes: Axes, looped: int) -> list[Any]:
    """An array for each position along the axes from `looped` on. The others' windows are new axes, after theirs."""
    arrays = [
        _spread(tk.arange(n) * stride - padding, i, 2 * looped) + _spread(tk.arange(size) * dilation, i, looped)
        for i, (n, (size, stride, padding, dilation)) in enumerate(zip(lengths[:looped], axes))
    ]
    slices = [
        [slice(t * dilation - padding, t * dilation - padding + (n - 1) * stride + 1, stride) for t in range(size)]
        for n, (size, stride, padding, dilation) in zip(lengths[looped:], axes[looped:])
    ]
    corners = list(itertools.product(*[range(size) for size, *_ in axes[looped:]]))
    return [x[(..., *arrays, *[own[t] for own, t in zip(slices, corner)])] for corner in corners]


def _pooled(x: Any, shape: Any, axes: Axes, combine: Any, reduce: Any) -> Any:
    count, sizes = len(axes), [size for size, *_ in axes]
    looped = 0 if math.prod(sizes) <= MOST_UNROLLED else count - (sizes[-1] <= MOST_UNROLLED)
    result = functools.reduce(combine, _taps(x, shape[-count:], axes, looped))
    return reduce(result, tuple(range(-count, looped - count))) if looped else result


def _larger(earlier: Any, x: Any) -> Any:
    """Of zeros with different signs, torch keeps the earlier, and the host's `maximum` its second operand."""
    return tk.maximum(x, earlier)


@helper
def max_pool(x: Any, shape: Any, axes: Axes, is_padded: bool) -> Any:
    return _pooled(tk.padded(x, -tk.inf) if is_padded else x, shape, axes, _larger, tk.max)


@helper
def max_pool_with_indices(x: Any, shape: Any, axes: Axes) -> Any:
    """The index is that of the first maximum, or of the last NaN. A window of -inf gives its first element."""
    lengths, sizes = shape[-len(axes) :], [size for size, *_ in axes]
    starts, chosen, best = _starts(lengths, axes), 0, -tk.inf
    for start, (size, _, _, dilation) in zip(starts, axes):
        chosen = chosen * size + tk.maximum((dilation - 1 - start) // dilation, 0).astype(tk.int32)
    for number, tap in enumerate(_taps(tk.padded(x, -tk.inf), lengths, axes, 0)):
        wins = (tap > best) | tk.isnan(tap)
        best, chosen = tk.where(wins, tap, best), tk.where(wins, number, chosen)
    index = 0
    for i, (start, (size, _, _, dilation)) in enumerate(zip(starts, axes)):
        index = index * x.shape[i - len(axes)] + start + chosen // math.prod(sizes[i + 1 :]) % size * dilation
    return best, index


def _covering(shape: Any, axes: Axes) -> list[Any]:
    """Each item has, for each axis, the number of one of the windows that may cover a position."""
    last = [_spread((tk.arange(n) + x[2]) // x[1], i, len(axes)) for i, (n, x) in enumerate(zip(shape, axes))]
    steps = list(itertools.product(*[range(count) for count in _overlaps(axes)]))
    return [[window - step for window, step in zip(last, back)] for back in steps[::-1]]


def _overlaps(axes: Axes) -> list[int]:
    return [(size - 1) * dilation // stride + 1 for size, stride, _, dilation in axes]


def _widened(x: Any) -> Any:
    return x.astype(tk.float32) if x.dtype.is_narrow_float else x


@helper
def max_pool_backward(g: Any, indices: Any, shape: Any, axes: Axes) -> Any:
    lengths, position, total = shape[-len(axes) :], 0, 0
    for i, n in enumerate(lengths):
        position = position * n + _spread(tk.arange(n), i, len(axes))
    for window in _covering(lengths, axes):  # Outside the array, the gradient is 0 whatever the index.
        total += tk.where(tk.padded(indices)[(..., *window)] == position, _widened(tk.padded(g)[(..., *window)]), 0)
    return total.astype(g.dtype)


def _divisors(starts: Any, lengths: Any, axes: Axes, counts_padding: bool) -> Any:
    """How much of each window lies in the array, or in the padded array."""
    divisor = 1
    for start, n, (size, _, padding, _) in zip(starts, lengths, axes):
        margin = padding if counts_padding else 0
        divisor = divisor * (tk.minimum(start + size, n + margin) - tk.maximum(start, -margin)).astype(tk.int32)
    return divisor


@helper
def average_pool(x: Any, shape: Any, axes: Axes, is_padded: bool, divisor: Any, counts_padding: bool) -> Any:
    count, source = len(axes), tk.padded(x) if is_padded else x
    total = _widened(_pooled(source, shape, axes, lambda a, b: _widened(a) + b, tk.sum)) + 0
    by = divisor or _divisors(_starts(shape[-count:], axes), x.shape[-count:], axes, counts_padding)
    return (total / by).astype(x.dtype)


@helper
def average_pool_backward(g: Any, shape: Any, axes: Axes, divisor: Any, counts_padding: bool) -> Any:
    lengths, total = shape[-len(axes) :], 0
    for window in _covering(lengths, axes):
        starts = [number * stride - padding for number, (_, stride, padding, _) in zip(window, axes)]
        by = divisor or tk.maximum(_divisors(starts, lengths, axes, counts_padding), 1)
        share = _widened(tk.padded(g)[(..., *window)]) / by
        for i, (start, (size, stride, *_)) in enumerate(zip(starts, axes)):
            if size % stride:
                share = tk.where(_spread(tk.arange(lengths[i]), i, len(axes)) < start + size, share, 0)
        total += share
    return total.astype(g.dtype)


@preparation
def drop_unused_indices(graph: Any) -> None:
    for node in [node for node in graph.nodes if node.target in _WITHOUT_INDICES and len(node.users) == 1]:
        (values,) = node.users
        if values.target is operator.getitem and values.args[1] == 0:
            values.target, values.args, values.kwargs = _WITHOUT_INDICES[node.target], node.args, node.kwargs
            graph.erase_node(node)


def _axes(x: Node, rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Axes:
    settings = [tuple(x) if isinstance(x, Sequence) else (x,) for x in (size, stride or size, padding, dilation)]
    if not all(isinstance(number, int) for setting in settings for number in setting):
        raise Untranslatable("the window has no fixed size")
    if not value_of(x).is_floating_point():
        raise Untranslatable(NO_FORM)
    return tuple(zip(*(setting * rank if len(setting) == 1 else setting for setting in settings)))


def _is_padded(axes: Axes, ceil_mode: bool) -> bool:
    return ceil_mode or any(padding for _, _, padding, _ in axes)


def _require_few(counts: Sequence[int]) -> None:
    if math.prod(counts) > MOST_COMPARED:
        raise Untranslatable("the back end has no formula for so large a window")


def _pooling(text: str, x: Node, axes: Axes) -> Formula:
    return Formula(Kind.WINDOW, text, [x], names_sizes=True, reads_once=max(_overlaps(axes)) == 1)


def _maximum(
    rank: int,
    node: Node,
    x: Node,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Formula:
    axes = _axes(x, rank, kernel_size, stride, padding, dilation)
    if node.target not in _WITHOUT_INDICES:
        text = f"max_pool({{0}}, {{shape}}, {axes}, {_is_padded(axes, ceil_mode)})"
    else:
        _require_few([size for size, *_ in axes])
        shape = tuple_text(map(size_text, value_of(items_of(node)[0][1]).shape))
        text = f"max_pool_with_indices({{0}}, {shape}, {axes})"
    return _pooling(text, x, axes)


def _maximum_backward(rank: int, node: Node, g: Node, x: Node, *settings: Any) -> Formula:
    *window, _, indices = settings
    axes = _axes(x, rank, *window)
    _require_few(_overlaps(axes))
    return Formula(Kind.WINDOW, f"max_pool_backward({{0}}, {{1}}, {{shape}}, {axes})", [g, indices], names_sizes=True)


def _divisor(axes: Axes, ceil_mode: bool, counts_padding: bool, override: int | None) -> str:
    """The last arguments of the helpers. The divisor is None if windows differ in it."""
    is_uniform = not ceil_mode and (counts_padding or not _is_padded(axes, ceil_mode))
    return f"{override or (math.prod(size for size, *_ in axes) if is_uniform else None)}, {counts_padding}"


def _average(
    rank: int,
    node: Node,
    x: Node,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Formula:
    axes = _axes(x, rank, kernel_size, stride, padding)
    divisor = _divisor(axes, ceil_mode, count_include_pad, divisor_override)
    text = f"average_pool({{0}}, {{shape}}, {axes}, {_is_padded(axes, ceil_mode)}, {divisor})"
    return _pooling(text, x, axes)


def _average_backward(rank: int, node: Node, g: Node, x: Node, *settings: Any) -> Formula:
    axes = _axes(x, rank, *settings[:3])
    _require_few(_overlaps(axes))
    text = f"average_pool_backward({{0}}, {{shape}}, {axes}, {_divisor(axes, *settings[3:])})"
    return Formula(Kind.WINDOW, text, [g], names_sizes=True)


_RULES: dict[str, Any] = {
    "max_pool{}d": _maximum,
    "max_pool{}d_with_indices": _maximum,
    "max_pool{}d_with_indices_backward": _maximum_backward,
    "avg_pool{}d": _average,
    "avg_pool{}d_backward": _average_backward,
}
register(
    {
        getattr(aten, name.format(rank)).default: functools.partial(translate, rank)
        for name, translate in _RULES.items()
        for rank in (2, 3)
    }
)
