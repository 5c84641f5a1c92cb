"""Where the runtime hands over a call that autograd, a tracer or a tensor subclass has to see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.interop import torch_tensors
from tkdsl.runtime.interop.arrays import view_of
from tkdsl.runtime.overlap import check_writable
from tkdsl.torch.autograd import call_with_gradients, is_tracked
from tkdsl.torch.exporting import call_stored
from tkdsl.torch.operators import operator_for
from tkdsl.torch.shapes import specialised, variant_for
from tkdsl.torch.vmap import call_mapped, is_mapping


@torch_tensors.with_original_builtins
def call(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    constants = specialised(constants)
    if any(map(_is_foreign, args)):
        args = _as_tensors(kernel, args, constants)
    is_exporting, is_mapped = torch.compiler.is_exporting(), is_mapping()
    if is_mapped and not is_exporting:  # Export records `vmap` itself, and the operator is batched when that runs.
        return call_mapped(kernel, args, constants)
    # The operator has this same gradient, but takes longer to reach it, and `torch.func` cannot follow it there.
    is_transformed = torch._C._are_functorch_transforms_active() and not is_mapped
    if is_tracked(args) and (is_transformed or not torch_tensors.watcher()()):
        return call_with_gradients(kernel, args, constants)
    return call_stored(kernel, args, constants) if is_exporting else operator_for(kernel, args, constants)(args)


def _is_foreign(item: Any) -> bool:
    return not isinstance(item, torch.Tensor | np.generic) and hasattr(item, "__dlpack__")


def _as_tensors(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> list[Any]:
    """Arrays of other libraries may stand beside tensors, which cannot be read-only."""
    for i in variant_for(kernel, args, constants).written:
        if _is_foreign(args[i]) and (view := view_of(args[i], kernel._names[i])):
            check_writable(view, kernel._names[i])
    return [torch.from_dlpack(item) if _is_foreign(item) else item for item in args]
