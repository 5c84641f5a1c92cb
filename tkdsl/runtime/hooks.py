"""What a kernel needs from the layers above the runtime. `tkdsl/providers.py` sets each when `tkdsl` is imported."""

from collections.abc import Callable
from typing import Any

call_through_torch: Callable[..., Any]  # for tensors that autograd, a tracer or a dispatch mode must see
call_lists_through_torch: Callable[..., Any]  # likewise, where they are in lists
call_through_jax: Callable[..., Any]  # for JAX's tracers
trace_call: Callable[..., Any]  # what `torch.compile` reads in place of a call
trace_on: Callable[..., Callable[..., Any]]  # and in place of `Kernel.on`
tune: Callable[..., Any]
