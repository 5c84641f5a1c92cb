"""Spells conversions and scalars as eager torch means them, which is not always as the language would take them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tkdsl.torch.backend.eager import at_hand
from tkdsl.torch.backend.formulas import NO_FORM, Untranslatable


def wide(dtype: Any) -> Any:
    """As in torch, an op on narrow floats works in float32, and rounds once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(x: Any) -> Any:
    return x.to(wide(x.dtype))


def dtype_text(dtype: Any) -> str:
    return str(dtype).replace("torch.", "tk.")


def cast(text: str, source: Any, target: Any) -> str:
    """`source` is None for a Python number, or where the language chooses the dtype."""
    return text if source == target else f"tk.astype({text}, {dtype_text(target)})"


def converted(text: str, source: Any, target: Any, device: Any) -> str:
    """A conversion of any values. The language saturates floats that do not fit an integer, and x86 does not."""
    if not source.is_floating_point or target.is_floating_point or target is torch.bool:
        return cast(text, source, target)
    if target in (torch.uint16, torch.uint32, torch.uint64):
        raise Untranslatable(NO_FORM)
    word = torch.int64 if target in (torch.int64, torch.uint8) else torch.int32  # torch converts by way of this
    for_nan, for_large = _unfit_floats(source, word, device)
    text, limit = cast(text, source, wide(source)), float(torch.iinfo(word).max + 1)
    unfit = f"tk.where(tk.isnan({text}), {for_nan}, {for_large})"
    return cast(
        f"tk.where({text} < {limit}, {cast(text, source, word)}, {cast(unfit, torch.int64, word)})", word, target
    )


@functools.cache
def _unfit_floats(dtype: Any, word: Any, device: Any) -> Any:
    with _disable_current_modes():
        return torch.tensor([math.nan, math.inf], dtype=dtype, device=at_hand(device)).to(word).tolist()


def literal(number: Any, dtype: Any = torch.float64) -> str:
    """The value that `number` has in `dtype`: an integer wraps, and a float rounds or overflows."""
    if not isinstance(number, int | float):
        raise Untranslatable("a number is complex, or known only at run time")
    exact = torch.float64 if isinstance(number, float) else torch.int64 if number < 2**63 else torch.uint64
    with _disable_current_modes():
        value = torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()
    if dtype is torch.float32 and isinstance(number, float) and math.isfinite(value) and value:
        value = number  # which is easier to read, and rounds alike
    return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)
