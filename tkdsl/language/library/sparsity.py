"""`tk.expand_sparse`: the dense view of a 2:4 sparse array."""

from __future__ import annotations

from typing import Any

from tkdsl.ir.dtypes import uint8
from tkdsl.ir.encodings import UNORDERED
from tkdsl.language.arithmetic import where
from tkdsl.language.creation import arange
from tkdsl.language.library.support import as_array, require, require_equal
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import reshape
from tkdsl.language.values import Array, Packed, what

__all__ = ["expand_sparse"]

_what = builtin(what)


@builtin
def _is_packed(x: Any) -> bool:
    return isinstance(x, Packed)


def expand_sparse(values: Any, positions: Any) -> Any:
    """The `[..., K]` array in which each four elements are two of `values[..., K / 2]` and two zeros.

    `positions` is uint8. It has two bits for each value, low bits first, which ascend within each four.
    """
    values, positions = as_array(values), as_array(positions)
    _check_arguments(values, positions)
    rows, fours = values.shape[:-1], values.shape[-1] // 2
    four = arange(fours)
    bits = positions[..., four // 2] >> (four % 2 * 4).astype(uint8)
    first, second = bits & 3, bits >> 2 & 3
    _expect_ascending(first < second)
    pairs, place = reshape(values, (*rows, fours, 2)), arange(4).astype(uint8)
    later = where(place == second[..., None], pairs[..., 1:], False)
    dense = _marked(where(place == first[..., None], pairs[..., :1], later))
    return reshape(dense, (*rows, 2 * values.shape[-1]))


def _check_arguments(values: Any, positions: Any) -> None:
    given = f"{_what(values)} and {_what(positions)}"
    require(not _is_packed(values), f"`expand_sparse` cannot take packed values: {given}", "convert them with `astype`")
    hint = "pack positions from 0 to 3 with `tk.pack(positions, tk.uint2)`"
    require(positions.dtype == uint8, f"`expand_sparse` needs uint8 positions, and was given {given}", hint)
    message = f"`expand_sparse` needs values [..., K / 2] and positions [..., K / 8], and was given {given}"
    require(values.ndim == positions.ndim > 0, message, "give both the same number of axes")
    for ours, theirs in zip(values.shape[:-1], positions.shape[:-1]):
        require_equal(ours, theirs, message)
    length = values.shape[-1]
    require_equal(
        length, length // 2 * 2, f"`expand_sparse` needs an even number of values in a row, not {_what(values)}"
    )
    require_equal((length + 3) // 4, positions.shape[-1], message)


@builtin
def _expect_ascending(holds: Array) -> None:
    current().add("expect", [holds.value], **UNORDERED)


@builtin
def _marked(selection: Array) -> Array:
    """`lowering/gpu/encodings/matching.py` starts from this mark, and finds the values and the positions behind it."""
    if op := selection.value.made_by("where"):
        op.attributes["sparse"] = True
    return selection
