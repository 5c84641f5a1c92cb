"""The norms for which torch has no decomposition that computes as eager does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from tkdsl.torch.backend.sizes import hint_of
from tkdsl.torch.backend.translation.casts import widened

aten = torch.ops.aten


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """On the host, eager works out the variance in float64 unless the input is contiguous or has its channels last."""
    *running, training, momentum, eps = rest
    is_dense = x.is_contiguous() or (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous())
    if is_dense or not (training and x.is_cpu):
        op = aten._native_batch_norm_legit_functional.default if running else aten._native_batch_norm_legit.no_stats
        return decomposition_table[op](x, weight, bias, *rest)
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    mean, variance = widened(x).mean(axes), aten.var.correction(x.double(), axes, correction=0)
    scale = torch.rsqrt(variance + eps).to(mean.dtype)
    result = (x - mean.view(shape)) * scale.view(shape)
    result = result if weight is None else result * weight.view(shape)
    result = result if bias is None else result + bias.view(shape)
    count = x.numel() // x.shape[1]
    latest = (mean, (variance * count / (count - 1)).to(mean.dtype)) if running else ()
    updated = [(momentum * new + (1 - momentum) * old).to(old.dtype) for new, old in zip(latest, running)]
    return result.to(x.dtype), mean, scale, *updated


def _group_norm(x: Any, weight: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: int, eps: float) -> Any:
    if x.is_cpu and hint_of(area) > 1 and hint_of(x.stride(1)) == 1:
        result, mean, scale = _by_channels(widened(x), groups, eps)
        shape = [channels] + [1] * (x.dim() - 2)
    else:
        grouped = widened(x).reshape(batch, groups, channels // groups, area)
        mean = grouped.mean((2, 3), keepdim=True)
        scale = torch.rsqrt(grouped.var((2, 3), correction=0, keepdim=True) + eps)
        result, shape = (grouped - mean) * scale, [groups, channels // groups, 1]
    result = result if weight is None else result * weight.reshape(shape)
    result = result if bias is None else result + bias.reshape(shape)
    statistics = (item.view(batch, groups).to((x if weight is None else weight).dtype) for item in (mean, scale))
    return result.to(x.dtype).reshape(x.shape), *statistics


def _by_channels(x: Any, groups: int, eps: float) -> Any:
    """With channels last, a group would not fill a vector. So its statistics are merged from those of its channels."""
    axes, shape = list(range(2, x.dim())), [*x.shape[:2]] + [1] * (x.dim() - 2)
    means, variances = (item.view(x.shape[0], groups, -1) for item in (x.mean(axes), x.var(axes, correction=0)))
    mean = means.mean(2, keepdim=True)
    scale = torch.rsqrt((variances + (means - mean).square()).mean(2, keepdim=True) + eps)
    group = torch.arange(x.shape[1], device=x.device) // means.shape[2]  # A broadcast would split the channels' axis.
    center, factor = (item[:, group].view(shape) for item in (mean, scale))
    return (x - center) * factor, mean, scale


NORMS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit.no_stats: _batch_norm,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten.native_group_norm.default: _group_norm,
}
