"""Takes torch's `foreach` ops, of which its optimizers are made, apart into an op for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
_NAMED_ALIKE = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf exp expm1 floor frac lerp log log10 log1p
    log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_FOR_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _NAMED_ALIKE.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}
_PACKED_SCALARS = (aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor)  # which torch reads on the host


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(item) for item in args if isinstance(item, list | tuple))
    columns = [item if isinstance(item, list | tuple) else [item] * count for item in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _functional_overloads(packet: Any) -> list[Any]:
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in overloads if not op._schema.is_mutable and op not in _PACKED_SCALARS]


FOREACH = {
    op: functools.partial(_for_each, function)
    for name, function in _FOR_ONE.items()
    if hasattr(aten, f"_foreach_{name}")
    for op in _functional_overloads(getattr(aten, f"_foreach_{name}"))
}
