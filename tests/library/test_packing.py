"""`tk.pack`, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from frontend.kit import assert_same, refusal, run
from support import thorough

import tkdsl as tk
from tkdsl.language.packed_dtypes import PACKED_DTYPES


def stream(codes, bits):
    flags = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(flags.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def codes_of(x, dtype):
    if not dtype.is_float:
        return np.rint(x).clip(tk.iinfo(dtype).min, tk.iinfo(dtype).max).astype(np.int32)
    theirs = getattr(ml_dtypes, dtype.name)
    return x.clip(*np.float32([ml_dtypes.finfo(theirs).min, ml_dtypes.finfo(theirs).max])).astype(theirs).view(np.uint8)


def hard_values():
    """Every number of every format, every tie between two, and the floats next to those."""
    powers = np.outer([1, 1.5], 2.0 ** np.arange(-126, 128)).ravel()
    exact = np.concatenate([np.arange(0, 30, 1 / 32), np.arange(30, 260, 0.5), powers])
    bits = (exact.astype(np.float32).view(np.int32)[:, None] + np.int32([-1, 0, 1])).clip(0).ravel()
    sizes = np.append(bits.view(np.float32), np.float32([np.inf, 3.4e38]))
    return np.stack([sizes, -sizes])


@pytest.mark.parametrize("backend", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize("dtype", [*PACKED_DTYPES, tk.int8, tk.uint8], ids=str)
def test_rounds_and_saturates(dtype, backend):
    x = hard_values()
    assert_same(tk.kernel(lambda x: tk.pack(x, dtype)).on(backend)(x), stream(codes_of(x, dtype), dtype.bits))


@pytest.mark.parametrize("source", [np.float64, thorough(ml_dtypes.bfloat16)])
@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_undoes_unpack_along_any_axis(dtype, source):
    w = stream(np.arange(2 * 96).reshape(2, 96) * 5 % min(1 << dtype.bits, 255), dtype.bits).T
    assert_same(run(lambda w: tk.pack(tk.unpack(w, dtype, 0).astype(source), dtype, axis=0), w), w)


def test_integers_saturate_and_booleans_are_bits():
    assert run(lambda x: tk.pack(x, tk.int4), np.uint64([2**64 - 1, 3])).tolist() == [0x37]
    assert run(lambda x: tk.pack(x, tk.uint8), np.int8([-128, 127])).tolist() == [0, 127]
    flags = np.arange(11) % 3 == 0
    assert_same(run(lambda x: tk.pack(x, tk.uint1), flags), np.packbits(flags, bitorder="little"))


def test_a_float64_is_rounded_once():
    assert run(lambda x: tk.pack(x, tk.float4_e2m1fn), np.array([2.5, 2.5 + 1e-12])).tolist() == [0x54]


def test_nan_is_zero_in_a_format_that_has_none():
    x = np.float32([np.nan, -np.nan])
    found = run(lambda x: [tk.pack(x, dtype) for dtype in (tk.int4, tk.float4_e2m1fn, tk.float8_e8m0fnu)], x)
    assert [found[0][0], found[1][0] & 0x77, *found[2]] == [0, 0, 255, 255]


def test_tiles_are_packed_inside_a_grid():
    def by_tiles(x):
        out = tk.empty((len(x), x.shape[1] // 2), tk.uint8)
        for m in tk.grid(tk.tiles(len(x))):
            out[m] = tk.pack(x[m], tk.int4)
        return out

    x = np.arange(5 * 70).reshape(5, 70) % 19 - 9
    assert_same(run(by_tiles, x), stream(x.clip(-8, 7), 4))


def test_only_real_arrays_and_packed_dtypes_are_taken():
    assert "not a packed dtype" in refusal(lambda x: tk.pack(x, tk.float16), np.ones(2)).message
    assert "not an axis" in refusal(lambda x: tk.pack(x[0], tk.int4), np.ones(2)).message
    assert "complex" in refusal(lambda x: tk.pack(x, tk.int4), np.ones(2, np.complex64)).message
