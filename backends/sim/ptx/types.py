"""PTX's fundamental types, as NumPy holds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

# Types that NumPy lacks, and packed pairs, travel as unsigned integers of the same size.
DTYPES: dict[str, DType] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **dict.fromkeys(("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "ue8m0", "ue4m3", "e2m1x2"), np.dtype("u1")),
    **dict.fromkeys(("bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2"), np.dtype("u2")),
    **dict.fromkeys(("tf32", "f16x2", "bf16x2", "s16x2", "u16x2"), np.dtype("u4")),
    "f32x2": np.dtype("u8"),
}
BITS = {name: 1 if name == "pred" else 8 * dtype.itemsize for name, dtype in DTYPES.items()}

# What one memory access moves, by its size in bytes.
UNITS: dict[int, DType] = {size: np.dtype(f"{'u' if size <= 8 else 'V'}{size}") for size in (1, 2, 4, 8, 16, 32)}

BOOL, U8, U16, U32, U64, S32, S64, F32, F64 = (
    DTYPES[name] for name in ("pred", "u8", "u16", "u32", "u64", "s32", "s64", "f32", "f64")
)

POISON = 0xFF  # bytes that nothing wrote: NaN in every float format


def unpacked(type_name: str) -> str:
    """The type of each half of a packed pair. Any other type is itself."""
    return type_name.removesuffix("x2")


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def interleave(parts: list[Array]) -> Array:
    """Pack equally long arrays side by side into wider units, the first in the lowest bits."""
    if len(parts) == 1:
        return parts[0].view(UNITS[parts[0].itemsize])
    packed = np.empty((len(parts[0]), len(parts)), parts[0].dtype)
    for position, part in enumerate(parts):
        packed[:, position] = part
    return packed.view(UNITS[len(parts) * packed.itemsize]).ravel()


def deinterleave(packed: Array, dtype: DType) -> Array:
    """The inverse of `interleave`, with one row for each part."""
    return np.ascontiguousarray(packed.view(dtype).reshape(len(packed), -1).T)
