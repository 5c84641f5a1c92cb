"""How a warp's registers hold the matrices of an MMA.

Lane `4g + t` holds a run of adjacent elements, the `t`-th of row `g` in each block of eight rows. Registers come as
an array with a row for each, and matrices with a leading axis for the four warps.
"""

from __future__ import annotations

import numpy as np

from tkdsl.errors import BackendError

from ..execution.lanes import WARPS, WIDTH
from ..execution.machine import Registers
from ..floats import FORMATS, decode, encode
from ..ptx.types import DTYPES, F64, S32, S64, U32, Array
from .integer import clamp_s32


def gather(registers: Registers, slots: list[int]) -> Array:
    return np.array([registers[slot].view(U32) for slot in slots])


def numbers(raw: Array, type_name: str) -> Array:
    """Reinterpret contiguous bytes as elements, in a float type that multiplies them exactly."""
    elements = raw.view(DTYPES[type_name])
    if type_name == "e2m1x2":  # the low nibble comes first
        return decode(np.stack([elements & 15, elements >> 4], axis=-1).reshape(*elements.shape[:-1], -1), "e2m1")
    if type_name == "e2m1":  # in the middle of a byte
        return decode(elements >> 2 & 15, type_name)
    return decode(elements, type_name) if type_name in FORMATS else elements.astype(F64)


def a_matrix(raw: Array, type_name: str) -> Array:
    """Registers alternate between the upper and lower eight rows, and then move along k."""
    by_place = numbers(raw, type_name).reshape(len(raw) // 2, 2, WARPS, 8, -1)
    return by_place.transpose(2, 1, 3, 0, 4).reshape(WARPS, 16, -1)


def b_matrix(raw: Array, type_name: str) -> Array:
    """Here `g` is the column, and runs and registers both move along k."""
    by_place = numbers(raw, type_name).reshape(len(raw), WARPS, 8, -1)
    return by_place.transpose(1, 0, 3, 2).reshape(WARPS, -1, 8)


def accumulator_matrix(raw: Array, type_name: str) -> Array:
    """Runs are pairs: in one register if they are halves, and otherwise in two."""
    if type_name == "f16":
        return a_matrix(raw, type_name)
    by_place = numbers(raw, type_name).reshape(-1, 2, 2, WARPS, 8, 4)
    return by_place.transpose(3, 1, 4, 0, 5, 2).reshape(WARPS, 16, -1)


def accumulator_registers(matrix: Array, type_name: str) -> Array:
    """The inverse of `accumulator_matrix`."""
    by_place = matrix.reshape(WARPS, 2, 8, -1, 4, 2)
    if type_name == "f16":
        return encode(by_place.transpose(3, 1, 0, 2, 4, 5).reshape(-1, 2 * WIDTH), "f16").view(U32)
    return np.ascontiguousarray(by_place.transpose(3, 1, 5, 0, 2, 4), DTYPES[type_name]).reshape(-1, WIDTH)


def multiply(a: Array, b: Array) -> Array:
    """One instruction's products, added in a wide adder, so that a sum depends only on its own row and column.

    In float32, BLAS would add them in an order that depends on the shapes and on which operand comes first.
    """
    sums: Array = (a.astype(F64) @ b.astype(F64)).astype(a.dtype)
    return sums


def scale_factors(raw: Array, type_name: str) -> Array:
    if type_name == "ue4m3" and raw.max() >= 0x80:
        raise BackendError(f"the ue4m3 scale {raw.max():#x} has its top bit set, which must be zero")
    return decode(raw, "e4m3" if type_name == "ue4m3" else type_name)


def multiply_scaled(a: Array, a_scales: Array, b: Array, b_scales: Array) -> Array:
    """The scales are laid out like their operands, with one for each block of k."""
    block = a.shape[-1] // a_scales.shape[-1]
    return multiply(a * a_scales.astype(F64).repeat(block, axis=-1), b * b_scales.astype(F64).repeat(block, axis=-2))


def narrow_sums(sums: Array, type_name: str, saturates: bool) -> Array:
    """Bring the sums of one instruction into the accumulator's type."""
    if type_name == "s32":
        return clamp_s32(sums) if saturates else sums.astype(S64).astype(S32)
    return decode(encode(sums, "f16"), "f16") if type_name == "f16" else sums
