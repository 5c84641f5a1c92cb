"""The composite ops that are taken apart into ones that translate: most by torch's own rules."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import decomposition_table, get_decompositions
from torch.utils._pytree import tree_leaves

from tkdsl.torch.backend.eager import Result, eager_results
from tkdsl.torch.backend.foreach import FOREACH
from tkdsl.torch.backend.sizes import hint_of, memory_order
from tkdsl.torch.backend.translation import is_supported
from tkdsl.torch.backend.translation.casts import wide

aten = torch.ops.aten
_BY_TORCH = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish silu softplus
    softshrink threshold _prelu_kernel _softmax _log_softmax _safe_softmax
    elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    log_sigmoid_backward mish_backward silu_backward softplus_backward threshold_backward sigmoid_backward tanh_backward
    _prelu_kernel_backward _softmax_backward_data _log_softmax_backward_data native_dropout_backward
    native_layer_norm native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_no_training
    _fused_rms_norm _fused_rms_norm_backward linalg_vector_norm norm
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward soft_margin_loss
    binary_cross_entropy_with_logits binary_cross_entropy_backward xlogy
    soft_margin_loss_backward hardshrink_backward softshrink_backward
    aminmax count_nonzero dist dot mv addr nansum renorm _weight_norm_interface
    deg2rad rad2deg isneginf isposinf logaddexp2 logit logit_backward
    addcdiv addcmul lerp logaddexp masked_fill nan_to_num rsub tril triu new_full new_ones new_zeros
    fill zero linspace logspace isin sinc special_entr special_xlog1py ldexp vdot trace linalg_cross _euclidean_dist
    _addmm_activation glu_backward stack rot90 diag_embed block_diag pixel_shuffle pixel_unshuffle channel_shuffle
    slice_backward select_backward diagonal_backward unfold_backward embedding_dense_backward im2col col2im
    _unsafe_masked_index _unsafe_masked_index_put_accumulate grid_sampler_2d affine_grid_generator
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy squeeze_copy t_copy transpose_copy unfold_copy
    unsqueeze_copy view_copy
"""
_MEAN, _SUM = 1, 2  # a loss's reductions
_is_a_part = ContextVar("is_a_part", default=False)  # of an op that is being taken apart


def decompositions(trains: bool) -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(aten, name) for name in _BY_TORCH.split()]) | _OURS | _UNCHECKED
    return {op: functools.partial(_as_in_eager, op, rule) for op, rule in table.items()}


def _as_in_eager(op: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Applies a rule where its parts fuse, since they would be slower than the whole in torch, and where eager accepts
    the arguments. The results get eager's dtypes and strides."""
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    if not all(map(is_supported, tensors)):
        return NotImplemented
    if _is_a_part.get() or op in _UNCHECKED:
        return rule(*args, **kwargs)
    if (wanted := eager_results(op, args, kwargs)) is None:
        return NotImplemented
    token = _is_a_part.set(op not in _SPREADS)
    try:
        results = rule(*args, **kwargs)
    finally:
        _is_a_part.reset(token)
    if results is NotImplemented:
        return results
    return _like(results, wanted[0]) if len(wanted) == 1 else tuple(map(_like, results, wanted))


def _like(result: Any, wanted: Result | None) -> Any:
    if result is None or wanted is None or result.dim() != len(wanted.order):
        return result
    return _laid_out(result if result.dtype is wanted.dtype else result.to(wanted.dtype), wanted.order)


def _laid_out(result: Any, order: Sequence[int]) -> Any:
    long = [axis for axis, size in enumerate(result.shape) if hint_of(size) > 1]
    if [axis for axis in order if axis in long] == [axis for axis in memory_order(result) if axis in long]:
        return result
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _widened(x: Any) -> Any:
    return x.to(wide(x.dtype))


def _filled(x: Any, number: Any, dtype: Any = None, device: Any = None, **layout: Any) -> Any:
    """So that it no longer seems to read `x`."""
    return torch.full(x.shape, number, dtype=dtype or x.dtype, device=device or x.device)


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """On the host, eager works out the variance in float64 unless the input is contiguous or has its channels last."""
    *running, training, momentum, eps = rest
    is_dense = x.is_contiguous() or (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous())
    if is_dense or not (training and x.is_cpu):
        op = aten._native_batch_norm_legit_functional.default if running else aten._native_batch_norm_legit.no_stats
        return decomposition_table[op](x, weight, bias, *rest)
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    mean, variance = _widened(x).mean(axes), aten.var.correction(x.double(), axes, correction=0)
    scale = torch.rsqrt(variance + eps).to(mean.dtype)
    result = (x - mean.view(shape)) * scale.view(shape)
    result = result if weight is None else result * weight.view(shape)
    result = result if bias is None else result + bias.view(shape)
    count = x.numel() // x.shape[1]
    latest = (mean, (variance * count / (count - 1)).to(mean.dtype)) if running else ()
    updated = [(momentum * new + (1 - momentum) * old).to(old.dtype) for new, old in zip(latest, running)]
    return result.to(x.dtype), mean, scale, *updated


def _group_norm(x: Any, weight: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: int, eps: float) -> Any:
    if x.is_cpu and hint_of(area) > 1 and hint_of(x.stride(1)) == 1:  # a group's channels would not fill a vector
        return NotImplemented
    grouped = _widened(x).reshape(batch, groups, channels // groups, area)
    mean, scale = grouped.mean((2, 3), keepdim=True), torch.rsqrt(grouped.var((2, 3), correction=0, keepdim=True) + eps)
    result = (grouped - mean) * scale
    result = result if weight is None else result * weight.reshape(groups, channels // groups, 1)
    result = result if bias is None else result + bias.reshape(groups, channels // groups, 1)
    statistics = (item.view(batch, groups).to((x if weight is None else weight).dtype) for item in (mean, scale))
    return result.to(x.dtype).reshape(x.shape), *statistics


def _labels(x: Any, target: Any, weight: Any, ignored: int) -> tuple[int, Any, Any, Any]:
    """The axis of the classes. Then, with that axis: the labels, which of them count, and for how much."""
    axis = min(1, x.dim() - 1)
    target = (target if x.dim() > 1 else target.reshape(())).unsqueeze(axis).long()
    counts = target != ignored
    labels = torch.where(counts, target, 0)
    weights = counts if weight is None else torch.where(counts, weight[labels], 0)
    return axis, labels, counts, weights.to(wide(x.dtype))


def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    axis, labels, counts, weights = _labels(x, target, weight, ignored)
    losses = torch.where(counts, -_widened(x.gather(axis, labels)) * weights, 0).squeeze(axis)
    total = weights.sum()
    loss = losses.sum() / total if reduction == _MEAN else losses.sum() if reduction == _SUM else losses
    return loss.to(x.dtype), total.to(x.dtype)


def _nll_loss_backward(grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any) -> Any:
    """By comparing each class with the label, since that fuses, and a scatter would not."""
    axis, labels, counts, weights = _labels(x, target, weight, ignored)
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - 1 - axis))
    grad = grad / total if reduction == _MEAN else grad.unsqueeze(axis) if grad.dim() else grad
    return torch.where(classes == labels, torch.where(counts, -weights * grad, 0), 0).to(x.dtype)


def _binary_cross_entropy(x: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    for name, values in (("input", x), ("target", target)):
        aten._assert_async.msg(
            ((values >= 0) & (values <= 1)).all(), f"all elements of {name} should be between 0 and 1"
        )
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *args, **kwargs)


def _addmv(*args: Any, **scales: Any) -> Any:
    if scales.get("alpha") == 0:  # eager does not read the product's factors
        return NotImplemented
    return decomposition_table[aten.addmv.default](*args, **scales)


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


def _split_with_sizes(x: Any, sizes: Any, dim: int = 0) -> Any:
    stops = list(itertools.accumulate(sizes))
    return [aten.slice(x, dim, stop - size, stop) for size, stop in zip(sizes, stops)]


def _split(x: Any, size: Any, dim: int = 0) -> Any:
    count = int((x.shape[dim] + size - 1) // size)
    return _split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


def _spread(is_root: bool, has_mean: bool, x: Any, dim: Any = None, **options: Any) -> Any:
    """On the host, eager works out `var` and `std` in float64, but the variance inside a norm in float32."""
    working = x.double() if x.is_cpu and not _is_a_part.get() else _widened(x)
    if not x.dim() or (working is x and not is_root and not has_mean):
        return NotImplemented
    spread = aten.var.correction(working, dim, **options)
    spread = (spread.sqrt() if is_root else spread).to(x.dtype)
    return (spread, aten.mean.dim(working, dim, options.get("keepdim", False)).to(x.dtype)) if has_mean else spread


_SPREADS = {
    aten.var.correction: functools.partial(_spread, False, False),
    aten.std.correction: functools.partial(_spread, True, False),
    aten.var_mean.correction: functools.partial(_spread, False, True),
    aten.std_mean.correction: functools.partial(_spread, True, True),
}
_OURS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit.no_stats: _batch_norm,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten.native_group_norm.default: _group_norm,
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _nll_loss),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward),
    aten.index_put.default: _masked_put,
    aten.masked_scatter.default: _masked_scatter,
    aten._cdist_forward.default: lambda x, y, p, mode: torch.linalg.vector_norm(
        x[..., None, :] - y.unsqueeze(-3), p, -1
    ),
    aten.adaptive_max_pool2d_backward.default: functools.partial(_unpool, 2),
    aten.adaptive_max_pool3d_backward.default: functools.partial(_unpool, 3),
    aten.new_empty.default: lambda x, size, **options: x.new_zeros(size, **options),
    aten.empty_like.default: lambda x, **options: _filled(x, 0, **options),
    aten.full_like.default: _filled,
    aten.ones_like.default: lambda x, **options: _filled(x, 1, **options),
    aten.zeros_like.default: lambda x, **options: _filled(x, 0, **options),
    **_SPREADS,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.addmv.default: _addmv,
    aten.max.dim: lambda x, dim, keepdim=False: _extreme(x, x.amax, x.argmax, dim, keepdim),
    aten.min.dim: lambda x, dim, keepdim=False: _extreme(x, x.amin, x.argmin, dim, keepdim),
}
_UNCHECKED: dict[Any, Callable[..., Any]] = {  # They give lists, and their parts are checked.
    **dict.fromkeys((aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default), _split_with_sizes),
    **dict.fromkeys((aten.split.Tensor, aten.unsafe_split.Tensor), _split),
    aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
    **FOREACH,
}


def _extreme(x: Any, value: Any, position: Any, dim: int, keepdim: bool) -> Any:
    return NotImplemented if x.dtype is torch.bool else (value(dim, keepdim), position(dim, keepdim))
