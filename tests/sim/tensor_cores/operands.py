"""Block-scaled and sparse operands whose products and sums are exact, with the dense matrices that they stand for."""

import ml_dtypes
import numpy as np

FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
ASCENDING = np.array([4, 8, 9, 12, 13, 14], np.uint8)


def scaled_operand(name, rows, depth, block, seed):
    """The elements, with fp4 packed low nibble first; the bytes of their scales; and the dense matrix."""
    rng = np.random.default_rng(seed)
    elements = rng.choice([-6, -3, -1.5, -0.5, 0, 0.5, 1, 2, 4], (rows, depth)).astype(FLOATS[name])
    factors = rng.choice([0.5, 1, 2, 4] if block == 32 else [0.5, 1, 1.5, 3], (rows, depth // block))
    scales = factors.astype(ml_dtypes.float8_e8m0fnu if block == 32 else FLOATS["e4m3"]).view(np.uint8)
    codes = elements.view(np.uint8)
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else elements
    return stored, scales, elements.astype(float) * factors.repeat(block, axis=1)


def sparse_operand(dtype, rows, depth):
    """The kept elements; their positions, four to a byte and low bits first; and the dense matrix."""
    rng = np.random.default_rng(0)
    kept, nibbles = rng.choice([-3, -2, -1, 1, 2, 3], (rows, depth // 2)), rng.choice(ASCENDING, (rows, depth // 4))
    kept, dense = kept.astype(dtype), np.zeros((rows, depth // 4, 4))
    np.put_along_axis(dense, np.stack([nibbles & 3, nibbles >> 2], -1), kept.astype(float).reshape(rows, -1, 2), -1)
    return kept, nibbles[:, ::2] | nibbles[:, 1::2] << 4, dense.reshape(rows, depth)
