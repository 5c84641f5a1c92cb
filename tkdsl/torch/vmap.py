"""`torch.vmap` of a kernel, which is one call of the batched program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from tkdsl.runtime.backward_rules import as_tuple
from tkdsl.runtime.batched import batched, result_axes
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.torch.shapes import variant_for

_functorch = torch._C._functorch


def is_mapping() -> bool:
    """Whether the innermost of `torch.func`'s transforms is `vmap`."""
    innermost = _functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() == _functorch.TransformType.Vmap


def call_mapped(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Calls the batched program beneath the innermost transform, so that any outer one differentiates it whole."""
    transform = retrieve_current_functorch_interpreter()
    level = transform.level()
    pairs = [_unwrapped(item, level) for item in args]
    whole, axes = [item for item, _ in pairs], [axis for _, axis in pairs]
    with transform.lower():
        if all(axis is None for axis in axes):
            return kernel._call(whole, constants)
        variant = variant_for(program := batched(kernel, axes), whole, constants)
        made = zip(as_tuple(program._call(whole, constants)), result_axes(variant))
    results = tuple(x if axis is None else _functorch._add_batch_dim(x, axis, level) for x, axis in made)
    return results[0] if variant.returns_one else results or None


def _unwrapped(item: Any, level: int) -> tuple[Any, int | None]:
    if not isinstance(item, torch.Tensor):
        return item, None
    whole, axis = _functorch._unwrap_batched(_functorch.unwrap_if_dead(item), level)
    return whole, axis
