"""`grid_sample` in its usual modes. Unlike torch's decomposition, it has 32-bit indices that need no checks."""

from __future__ import annotations

from typing import Any

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.casts import cast, wide
from tkdsl.torch.backend.translation.rules import aten, rule

BILINEAR, NEAREST = 0, 1
ZEROS, BORDER = 0, 1


def can_sample(mode: int, padding: int) -> bool:
    return mode in (BILINEAR, NEAREST) and padding in (ZEROS, BORDER)


def _pixel(coordinate: Any, length: Any, padding: int, is_aligned: bool) -> Any:
    place = (coordinate + 1) * ((length - 1) / 2) if is_aligned else (coordinate + 1) * (length / 2) - 0.5
    return tk.minimum(tk.where(place > 0, place, 0), length - 1) if padding == BORDER else place


def _index(whole: Any) -> Any:
    """NaN and huge numbers give indices that lie outside, as do the next ones."""
    return tk.where(abs(whole) < 2.0**30, whole, -2).astype(tk.int32)


def _read(x: Any, row: Any, column: Any) -> Any:
    return tk.padded(x)[tk.arange(len(x))[:, None, None], tk.arange(x.shape[1])[:, None], row, column]


@helper
def grid_sample(x: Any, grid: Any, mode: int, padding: int, is_aligned: bool) -> Any:
    """With the points on one axis, a tile has room for channels, which share their positions and weights."""
    points = tk.reshape(grid, (len(grid), 1, grid.shape[1] * grid.shape[2], 2))
    across, down = [_pixel(points[..., i], x.shape[3 - i], padding, is_aligned) for i in (0, 1)]
    if mode == NEAREST:
        samples = _read(x, _index(tk.round(down)), _index(tk.round(across)))
    else:
        row, column = _index(tk.floor(down)), _index(tk.floor(across))
        south, east = down - tk.floor(down), across - tk.floor(across)
        upper, lower = [_read(x, i, column) * (1 - east) + _read(x, i, column + 1) * east for i in (row, row + 1)]
        samples = upper * (1 - south) + lower * south
    return tk.reshape(samples, (*x.shape[:2], *grid.shape[1:3]))


@rule(aten.grid_sampler_2d)
def _grid_sample(node: Node, x: Node, grid: Node, mode: int, padding: int, is_aligned: bool) -> Formula:
    if not can_sample(mode, padding):
        raise Untranslatable(NO_FORM)
    dtype = value_of(node).dtype
    tensors = ", ".join(cast(operand, dtype, wide(dtype)) for operand in ("{0}", "{1}"))
    text = cast(f"grid_sample({tensors}, {mode}, {padding}, {is_aligned})", wide(dtype), dtype)
    return Formula(Kind.WINDOW, text, [x, grid], names_sizes=True)
