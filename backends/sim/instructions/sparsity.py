"""2:4 sparsity. A keeps two of each four elements, and a nibble of metadata has their positions, the first lowest."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tkdsl.errors import BackendError

from ..execution.lanes import WARPS
from ..execution.machine import Registers
from ..ptx.literals import integer
from ..ptx.operands import Instruction
from ..ptx.types import BITS, F64, S64, U8, U16, Array
from . import fragments


def metadata_reader(ins: Instruction, register: str, selector_text: str, a_type: str) -> Callable[[Registers], Array]:
    """What gives the metadata of mma.sp or wgmma.sp, as bytes by warp and row."""
    read, selector, is_wide = ins.reader(register, "b32"), integer(selector_text), BITS[a_type] == 16
    if selector not in range(1 + is_wide):
        raise BackendError(f"the sparsity selector must be {'0 or 1' if is_wide else '0'} for .{a_type}")

    def of_16_bit_types(registers: Registers) -> Array:
        """Two threads of each four have a half of k each, with row g in their low 16 bits and row g + 8 above."""
        halves = read(registers).view(U16).reshape(WARPS, 8, 2, 2, 2)[:, :, selector]
        return halves.transpose(0, 3, 1, 2).reshape(WARPS, 16, 2).view(U8)

    def of_8_bit_types(registers: Registers) -> Array:
        """Even threads have row g and odd ones row g + 8. The last two of each four have the second half of k."""
        return read(registers).reshape(WARPS, 8, 2, 2).transpose(0, 3, 1, 2).reshape(WARPS, 16, 2).view(U8)

    return of_16_bit_types if is_wide else of_8_bit_types


def multiply(a: Array, metadata: Array, b: Array) -> Array:
    """`a` has the kept elements, `metadata` the bytes of each of its rows, and `b` is dense."""
    places = (metadata[..., None] >> np.array([0, 2, 4, 6], U8) & 3).reshape(a.shape).astype(S64)
    if np.count_nonzero(is_invalid := places[..., ::2] >= places[..., 1::2]):
        *where, group = np.argwhere(is_invalid)[0]
        first, second = places[tuple(where)][2 * group : 2 * group + 2]
        raise BackendError(
            f"the sparsity metadata for row {where[-1]}, columns {4 * group} to {4 * group + 3}, "
            f"names positions {first} and {second}, which do not ascend",
            hint="each nibble must be 4, 8, 9, 12, 13 or 14, even where the values are padding",
        )
    places += np.arange(a.shape[-1]) // 2 * 4
    if np.isfinite(b).all():
        dense = np.zeros((*a.shape[:-1], b.shape[-2]), a.dtype)
        np.put_along_axis(dense, places, a, axis=-1)
        return fragments.multiply(dense, b)
    # The tensor core skips what is not kept, so an infinity there does not meet a zero.
    chosen = np.take_along_axis(b[..., None, :, :], places[..., None], axis=-2)
    return np.asarray((a[..., None].astype(F64) * chosen).sum(axis=-2).astype(a.dtype))
