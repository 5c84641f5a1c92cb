"""Where the runtime hands over a call that autograd, a tracer or a tensor subclass has to see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tkdsl.runtime import tensors
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.torch.autograd import call_with_gradients, is_tracked
from tkdsl.torch.operators import operator_for
from tkdsl.torch.shapes import specialised


def call(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    args, constants = list(map(_as_tensor, args)), specialised(constants)
    # The operator has this same gradient, but takes longer to reach it, and `torch.func` cannot follow it there.
    if is_tracked(args) and (not tensors.watcher()() or torch._C._are_functorch_transforms_active()):
        return call_with_gradients(kernel, args, constants)
    return operator_for(kernel, args, constants)(args)


def _as_tensor(item: Any) -> Any:
    """Arrays of other libraries may stand beside tensors."""
    if isinstance(item, torch.Tensor | np.generic) or not hasattr(item, "__dlpack__"):
        return item
    return torch.from_dlpack(item)
