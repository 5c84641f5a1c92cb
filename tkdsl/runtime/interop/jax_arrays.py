"""What a call needs to know of JAX, which is never imported here: a program that has tracers has done that."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


def is_tracer(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_number(item: Any) -> bool:
    """Whether this is JAX's form of a Python number, which it calls weakly typed."""
    is_array = isinstance(item, getattr(sys.modules.get("jax"), "Array", ()))
    return is_array and not item.shape and item.weak_type and item.dtype.kind in "fi"


def are_traced(args: Sequence[Any]) -> bool:
    """Whether any argument, or any member of a list, stands for an array in `jax.jit` or another transformation."""
    members = (member for item in args for member in (item if isinstance(item, list | tuple) else [item]))
    return "jax" in sys.modules and any(map(is_tracer, members))
