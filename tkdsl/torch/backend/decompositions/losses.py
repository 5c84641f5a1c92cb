"""The losses whose decompositions in torch lose eager's checks, or do not fuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from tkdsl.torch.backend.translation.casts import widened

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # a loss's reductions


def _labels(x: Any, target: Any, weight: Any, ignored: int) -> tuple[int, Any, Any, Any]:
    """The axis of the classes. Then, with that axis: the labels, which of them count, and for how much."""
    axis = min(1, x.dim() - 1)
    target = (target if x.dim() > 1 else target.reshape(())).unsqueeze(axis).long()
    counts = target != ignored
    labels = torch.where(counts, target, 0)
    weight = x.new_ones(x.shape[axis]) if weight is None else weight
    weights = weight.index_select(0, labels.flatten()).view(labels.shape)  # A bad label raises IndexError here.
    return axis, labels, counts, torch.where(counts, widened(weights), 0)


def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    axis, labels, counts, weights = _labels(x, target, weight, ignored)
    losses = torch.where(counts, -widened(x.gather(axis, labels)) * weights, 0).squeeze(axis)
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
        are_probabilities = ((values >= 0) & (values <= 1)).all()
        aten._assert_async.msg(are_probabilities, f"all elements of {name} should be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *args, **kwargs)


LOSSES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _nll_loss),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward),
    aten.binary_cross_entropy.default: _binary_cross_entropy,
}
