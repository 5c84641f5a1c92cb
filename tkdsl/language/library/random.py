"""Random numbers with no state."""

from __future__ import annotations

from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import Kind, float32, uint32, uint64
from tkdsl.language.arithmetic import astype
from tkdsl.language.scope import builtin
from tkdsl.language.values import operand, what

__all__ = ["rand"]
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def rand(seed: Any, index: Any) -> Any:
    """A float32, uniform in [0, 1), that is a function of the integers `seed` and `index` alone.

    The seed is hashed in 64 bits, once; each element then costs two 32-bit hashes, each under half of that key.
    """
    key, index = _mix64(_as_counter(seed, "seed") + _GOLDEN), _as_counter(index, "index")
    bits = _mix32(index.astype(uint32) ^ key.astype(uint32))
    bits = _mix32(bits + (key >> 32).astype(uint32) + (index >> 32).astype(uint32) * (_GOLDEN >> 32))
    return (bits >> 8).astype(float32) * 2.0**-24


def _mix64(x: Any) -> Any:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _mix32(x: Any) -> Any:
    """The finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@builtin
def _as_counter(item: Any, name: str) -> Any:
    array = operand(item)
    if array.dtype.kind is not Kind.INTEGER:
        hint = "number the elements, as in `tk.rand(seed, m.index[:, None] * N + n.index)`"
        raise CompileError(f"the {name} of `rand` must hold integers, not {what(array)}", hint=hint)
    return astype(array, uint64)
