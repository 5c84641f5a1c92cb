"""The composite ops that are taken apart into ones that translate: most by torch's own rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import decomposition_table, get_decompositions
from torch.utils._pytree import tree_leaves

from tkdsl.torch.backend.decompositions.foreach import FOREACH
from tkdsl.torch.backend.decompositions.indexing import INDEXING, SPLITS
from tkdsl.torch.backend.decompositions.layers import LAYERS
from tkdsl.torch.backend.decompositions.losses import LOSSES
from tkdsl.torch.backend.decompositions.norms import NORMS
from tkdsl.torch.backend.eager import Result, eager_results
from tkdsl.torch.backend.sizes import hint_of, memory_order
from tkdsl.torch.backend.translation import is_supported
from tkdsl.torch.backend.translation.casts import widened

aten = torch.ops.aten
_BY_TORCH = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish silu softplus
    softshrink threshold _prelu_kernel _softmax _log_softmax _safe_softmax
    elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    log_sigmoid_backward mish_backward silu_backward softplus_backward threshold_backward sigmoid_backward tanh_backward
    _prelu_kernel_backward _softmax_backward_data _log_softmax_backward_data native_dropout_backward
    native_layer_norm native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    _native_batch_norm_legit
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
_is_a_part = ContextVar("is_a_part", default=False)  # of an op that is being taken apart


def decompositions() -> dict[Any, Callable[..., Any]]:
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
    if isinstance(results, torch.Tensor) and any(torch._C._is_alias_of(results, x) for x in tensors):
        results = results.clone()  # A rule may have found nothing to do.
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


def _filled(x: Any, number: Any, dtype: Any = None, device: Any = None, **layout: Any) -> Any:
    """So that it no longer seems to read `x`."""
    return torch.full(x.shape, number, dtype=dtype or x.dtype, device=device or x.device)


def _addmv(*args: Any, **scales: Any) -> Any:
    if scales.get("alpha") == 0:  # eager does not read the product's factors
        return NotImplemented
    return decomposition_table[aten.addmv.default](*args, **scales)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, as in eager. Torch's decomposition makes a tensor of the weight, which would tie an
    optimizer's kernel to one shape."""
    if not isinstance(weight, int | float):
        return decomposition_table[aten.lerp.Scalar](start, end, weight)
    gap = widened(end) - widened(start)
    return (start + weight * gap if abs(weight) < 0.5 else end - gap * (1 - weight)).to(torch.result_type(start, end))


def _distances(x: Any, y: Any, p: float, mode: Any) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _spread(is_root: bool, has_mean: bool, x: Any, dim: Any = None, **options: Any) -> Any:
    """On the host, eager works out `var` and `std` in float64, but the variance inside a norm in float32."""
    working = x.double() if x.is_cpu and not _is_a_part.get() else widened(x)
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
    **INDEXING,
    **LAYERS,
    **LOSSES,
    **NORMS,
    **_SPREADS,
    aten.full_like.default: _filled,
    aten.ones_like.default: lambda x, **options: _filled(x, 1, **options),
    aten.zeros_like.default: lambda x, **options: _filled(x, 0, **options),
    aten.addmv.default: _addmv,
    aten.lerp.Scalar: _lerp,
    aten._cdist_forward.default: _distances,
}
_UNCHECKED = SPLITS | FOREACH  # They give lists, and their parts are checked.
