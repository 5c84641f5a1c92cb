"""The compressed forms in which tensor cores take an operand: 2:4 sparse, or scaled in blocks.

Such an operand is two arrays. One holds its *values*. The other, its *extra*, has a byte for each block of elements
along the summed axis: the positions of the values that were kept, or their scale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tkdsl.errors import ArgumentError
from tkdsl.ir.dtypes import find_dtype, float8_e4m3fn
from tkdsl.ir.records import record
from tkdsl.ir.sizes import Size

POSITIONS = "positions"
UNORDERED: dict[str, Any] = {  # the attributes of the run-time check on positions
    "message": "the two positions within a four of `expand_sparse` do not ascend",
    "summary": "the positions of `expand_sparse` do not ascend",
    "hint": "each four has two different positions, the lower first, so its four bits are 4, 8, 9, 12, 13 or 14",
    "error": ArgumentError.__name__,
}
_BLOCKS = {POSITIONS: 8, "ue8m0": 32, "ue4m3": 16}
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@record
@dataclass(frozen=True)
class Encoding:
    values: str  # a dtype's short name, or "e2m1"
    extra: str  # "positions", "ue8m0" or "ue4m3". Unlike the hardware's, our ue4m3 may be negative.

    @property
    def is_sparse(self) -> bool:
        return self.extra == POSITIONS

    @property
    def is_signed(self) -> bool:
        return self.extra == "ue4m3"

    @property
    def block(self) -> int:
        """The elements that one byte of the extra serves."""
        return _BLOCKS[self.extra]

    @property
    def bits(self) -> int:
        """What the values take, for each element of the dense operand."""
        width = dtype.bits if (dtype := find_dtype(self.values)) else 4
        return width // 2 if self.is_sparse else width

    @property
    def group(self) -> int:
        """The elements whose values cannot be loaded apart."""
        return 4 if self.is_sparse else max(8 // self.bits, 1)


@record
@dataclass(frozen=True)
class ExtraWindow:
    """The part of an extra's tile that an MMA uses: from the byte `first` on, for `rows` rows of `length` elements."""

    first: Size
    rows: Size
    length: Size

    def measured(self, measure: Callable[[Size], int]) -> tuple[int, int, int]:
        return measure(self.first), measure(self.rows), measure(self.length)


def numbers_of(format: str) -> Any:
    """What each code of a float format stands for."""
    codes = np.arange(256, dtype=np.uint8)
    if format == "e2m1":
        return np.array([*_E2M1, *(-x for x in _E2M1)], np.float32)
    if format == "ue8m0":
        return np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32("nan"))
    return codes.view(find_dtype(format) or float8_e4m3fn).astype(np.float32)


def decoded(
    encodings: Sequence[Encoding | None], extras: Iterable[Any], windows: Iterable[Any], *pair: Any
) -> list[Any]:
    """A matmul's multiplicands, as dense matrices. The windows are measured."""
    dense, sides = list(pair), ((side, encoding) for side, encoding in enumerate(encodings) if encoding)
    for (side, encoding), extra, (first, rows, length) in zip(sides, extras, windows):
        values, codes = (np.moveaxis(x, side, 0) for x in (pair[side], extra))
        dense[side] = np.moveaxis(_decode(encoding, values, codes[:, first:], rows, length), 0, side)
    return dense


def widened_codes(codes: Any, axis: int) -> Any:
    """The fp4 values that are packed along an axis of a matrix, as fp8."""
    stored = np.ascontiguousarray(np.moveaxis(codes, axis, 1)).view(np.uint8)
    return np.moveaxis(numbers_of("e2m1")[_nibbles(stored)].astype(float8_e4m3fn), 1, axis)


def _decode(encoding: Encoding, values: Any, extra: Any, rows: int, length: int) -> Any:
    """A dense matrix, from tiles whose second axis is the summed one. `extra` starts with the first block's byte."""
    codes = np.ascontiguousarray(extra).view(np.uint8)
    if encoding.is_sparse:
        return _expanded(values, _nibbles(codes)[:, : values.shape[1] // 2], rows, length)
    stored = np.ascontiguousarray(values).view(np.uint8)
    numbers = numbers_of(encoding.values)[_nibbles(stored) if encoding.bits == 4 else stored]
    return numbers * numbers_of(encoding.extra)[codes].repeat(encoding.block, axis=1)[:, : numbers.shape[1]]


def _nibbles(codes: Any) -> Any:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


def _expanded(values: Any, nibbles: Any, rows: int, length: int) -> Any:
    positions = np.broadcast_to([0, 1], (*nibbles.shape, 2)).copy()
    used = np.s_[:rows, : -(-length // 4)]
    positions[used] = np.stack([nibbles & 3, nibbles >> 2], axis=-1)[used]
    if (positions[..., 0] >= positions[..., 1]).any():
        raise ArgumentError(UNORDERED["message"], hint=UNORDERED["hint"])
    dense = np.zeros((*nibbles.shape, 4), values.dtype)
    np.put_along_axis(dense, positions, values.reshape(positions.shape), axis=-1)
    return dense.reshape(len(values), -1)
