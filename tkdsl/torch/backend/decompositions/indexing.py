"""Ops that select or replace parts of a tensor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp.decompositions import _grid_sampler_2d

from tkdsl.torch.backend.translation.casts import widened
from tkdsl.torch.backend.translation.sampling import can_sample

aten = torch.ops.aten


def _masked_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """A store under a mask is a `where`, if the values are the same for all that the mask selects."""
    *before, mask = indices
    if mask is None or mask.dtype is not torch.bool or any(index is not None for index in before):
        return NotImplemented
    if values.dim() > (after := x.dim() - len(before) - mask.dim()):
        return NotImplemented
    return torch.where(mask[(..., *[None] * after)], x + values if accumulate else values, x)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x)


def _unpool(count: int, grad: Any, x: Any, places: Any) -> Any:
    flat = grad.new_zeros(x.shape).flatten(-count)
    return flat.scatter_add(-1, places.flatten(-count), grad.flatten(-count)).view(x.shape)


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, is_aligned: bool) -> Any:
    """With the points on one axis, a tile has room for channels, which share their positions and weights."""
    if can_sample(mode, padding):
        return NotImplemented
    points = widened(grid).flatten(1, 2).unsqueeze(1)
    samples = _grid_sampler_2d(widened(x), points, mode, padding, is_aligned, _expand_grid=False)
    return samples.view(*x.shape[:2], *grid.shape[1:3])


def _split_with_sizes(x: Any, sizes: Any, dim: int = 0) -> Any:
    stops = list(itertools.accumulate(sizes))
    return [aten.slice(x, dim, stop - size, stop) for size, stop in zip(sizes, stops)]


def _split(x: Any, size: Any, dim: int = 0) -> Any:
    count = int((x.shape[dim] + size - 1) // size)
    return _split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


def _extreme(x: Any, value: Any, position: Any, dim: int, keepdim: bool) -> Any:
    return NotImplemented if x.dtype is torch.bool else (value(dim, keepdim), position(dim, keepdim))


INDEXING: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: _masked_put,
    aten.masked_scatter.default: _masked_scatter,
    aten.adaptive_max_pool2d_backward.default: functools.partial(_unpool, 2),
    aten.adaptive_max_pool3d_backward.default: functools.partial(_unpool, 3),
    aten.grid_sampler_2d.default: _grid_sample,
    aten.max.dim: lambda x, dim, keepdim=False: _extreme(x, x.amax, x.argmax, dim, keepdim),
    aten.min.dim: lambda x, dim, keepdim=False: _extreme(x, x.amin, x.argmin, dim, keepdim),
}
SPLITS: dict[Any, Callable[..., Any]] = {
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unsafe_split_with_sizes.default: _split_with_sizes,
    aten.split.Tensor: _split,
    aten.unsafe_split.Tensor: _split,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
}
