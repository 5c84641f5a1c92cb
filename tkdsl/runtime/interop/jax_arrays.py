"""What a call needs to know of JAX, which is never imported here: a program that has tracers has done that."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


def is_tracer(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def are_traced(args: Sequence[Any]) -> bool:
    """Whether any argument, or any member of a list, stands for an array in `jax.jit` or another transformation."""
    members = (member for item in args for member in (item if isinstance(item, list | tuple) else [item]))
    return "jax" in sys.modules and any(map(is_tracer, members))
