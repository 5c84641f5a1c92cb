"""Random encoded operands with their dense forms in NumPy, and ways to see what a GPU makes of their matmuls."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tkdsl as tk
from tkdsl.lowering.pass_manager import observe_passes

FLOAT8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
PAIRS = np.array([[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]], np.uint8)


class Operand(NamedTuple):
    values: np.ndarray
    extra: np.ndarray
    dense: np.ndarray


def numbers(*shape, dtype=np.float16, seed=0):
    random = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.standard_normal(shape).astype(dtype)


def sparse(*shape, dtype=np.float16):
    *rows, length = shape
    values = numbers(*rows, length // 2, dtype=dtype)
    places = PAIRS[np.random.default_rng(shape).integers(0, 6, (*rows, length // 4))].reshape(values.shape)
    dense = np.zeros(shape)
    np.put_along_axis(dense, np.arange(length // 2) // 2 * 4 + places, values.astype(np.float64), axis=-1)
    fields = np.pad(places, [(0, 0)] * len(rows) + [(0, -length // 2 % 4)]).reshape(*rows, -(-length // 8), 4)
    return Operand(values, np.bitwise_or.reduce(fields << np.uint8([0, 2, 4, 6]), axis=-1), dense)


def scaled(format, *shape, seed=0, edit=None):
    """`format` is "mxfp4", "nvfp4" or an fp8 dtype's. `edit` may change the scales' bytes."""
    *rows, length = shape
    random, block = np.random.default_rng([seed, *shape]), 16 if format == "nvfp4" else 32
    low, high = (0x28, 0x48) if format == "nvfp4" else (123, 131)
    codes = random.integers(low, high, (*rows, -(-length // block)), np.uint8)
    if edit:
        edit(codes)
    scales = codes.view(FLOAT8["e4m3"] if format == "nvfp4" else ml_dtypes.float8_e8m0fnu)
    if format in FLOAT8:
        values = plain = numbers(*shape, dtype=FLOAT8[format], seed=seed)
    else:
        fields = random.integers(0, 16, shape, np.uint8)
        values, plain = fields[..., ::2] | fields[..., 1::2] << 4, fields.view(ml_dtypes.float4_e2m1fn)
    dense = plain.astype(np.float64) * scales.astype(np.float64).repeat(block, axis=-1)[..., :length]
    return Operand(values, scales if format == "nvfp4" else codes, dense)


class Lowered(NamedTuple):
    result: np.ndarray
    extras: list[int]  # how many each matmul has
    launches: int


def lowered(program, *arguments, arch, schedule=None, **constants):
    """Runs the GPU's scheduled IR, which needs no CUDA compiler."""
    prepared = []

    def observe(name, function):
        if name == "choose_look_backs":
            prepared.append(function)

    with observe_passes(observe):
        kernel = tk.kernel(program).on("interpreter", stage="scheduled", arch=arch, schedule=schedule)
        result = kernel(*arguments, **constants)
    dots = [op for op in prepared[-1].body.walk() if op.name == "dot"]
    extras = [sum(map(bool, dot.attributes.get("encodings", ()))) for dot in dots]
    return Lowered(result, extras, len(prepared[-1].grids()))


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=tolerance * np.nanmax(np.abs(want)))
