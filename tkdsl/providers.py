"""Sets the runtime's hooks. Each imports its provider on first use, so that `import tkdsl` never loads torch or JAX.

The imports are statements because `torch.compile` can trace those, and cannot trace `importlib`.
"""

from typing import Any

from tkdsl.runtime import hooks


def _call_through_torch(*arguments: Any) -> Any:
    from tkdsl.torch.calls import call

    return call(*arguments)


def _call_lists_through_torch(*arguments: Any) -> Any:
    from tkdsl.torch.lists import call

    return call(*arguments)


def _call_through_jax(*arguments: Any) -> Any:
    from tkdsl.jax.calls import call

    return call(*arguments)


def _trace_call(*arguments: Any) -> Any:
    from tkdsl.torch.tracing import trace_call

    return trace_call(*arguments)


def _trace_on(*arguments: Any) -> Any:
    from tkdsl.torch.tracing import trace_on

    return trace_on(*arguments)


def _tune(*arguments: Any) -> Any:
    from tkdsl.runtime.tuning.race import tune

    return tune(*arguments)


hooks.call_through_torch, hooks.tune = _call_through_torch, _tune
hooks.call_lists_through_torch, hooks.call_through_jax = _call_lists_through_torch, _call_through_jax
hooks.trace_call, hooks.trace_on = _trace_call, _trace_on
