"""fp8, packed dtypes, `bitcast` and the precisions of products."""

import ml_dtypes
import numpy as np
import pytest
from frontend.kit import assert_same, counting, refusal, run

import tkdsl as tk
from tkdsl.language.packed_dtypes import PACKED_DTYPES

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def packed(codes, bits):
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def meaning(codes, dtype):
    if dtype.is_float:
        return codes.astype(np.uint8).view(getattr(ml_dtypes, dtype.name)).astype(np.float32)
    return (codes - (codes >> dtype.bits - 1 << dtype.bits) * dtype.signed).astype(np.float32)


@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_every_code_unpacks_by_every_route(dtype):
    def routes(w, wt, columns):
        fields, tiled = tk.unpack(w, dtype), tk.empty((2, *tk.unpack(w, dtype).shape))
        for e, n, k in tk.grid(len(w), tk.tiles(w.shape[1]), tk.tiles(fields.shape[2])):
            tiled[0, e, n, k] = fields[e, n, k].astype(tk.float32)
            tiled[1, e, n, k] = tk.unpack(w[e], dtype).T[k, n].T
        whole = [fields, tk.unpack(w ^ 0, dtype), tk.unpack(wt.T, dtype), fields[..., columns][..., ::-1]]
        regrouped = fields.reshape(2, 3, -1, 8).astype(tk.float64).reshape(fields.shape)
        return tiled[0], tiled[1], regrouped.astype(tk.float32), *[x.astype(tk.float32) for x in whole]

    codes = np.arange(2 * 3 * 48).reshape(2, 3, 48) * 5 % (1 << dtype.bits)
    w = packed(codes, dtype.bits)
    for got in run(routes, w, w.T.copy(), np.arange(48)[::-1]):
        np.testing.assert_array_equal(got, meaning(codes, dtype))
        assert_same(np.signbit(got), np.signbit(meaning(codes, dtype)))


def test_packed_codes_index_a_table_and_foreign_dtypes_name_ours():
    def look(w):
        return (0.5, 1.5, 2.5, 3.5)[tk.unpack(w, ml_dtypes.uint2)], tk.unpack(w, "float4_e2m1fn").astype(tk.float16)

    levels, halves = run(look, np.uint8([0b11_10_00_01]))
    assert levels.tolist() == [1.5, 0.5, 2.5, 3.5] and halves.tolist() == [0.5, -4]


def test_a_field_past_the_last_byte_is_out_of_bounds():
    error = refusal(lambda w: tk.unpack(w, tk.int3)[5].astype(tk.int8), np.uint8([1, 2]), error=tk.BoundsError)
    assert "index 5" in error.message and "size 5" in error.message


def test_fp8_is_moved_converted_and_reduced():
    def uses(x):
        return tk.where(tk.arange(3) > 0, x, 1000), x.sum(), x.argmax(), x.astype(tk.int8), x.astype(tk.float8_e5m2)

    chosen, total, best, whole, other = run(uses, np.array([1.125, -3.5, 20], E4M3))
    assert chosen.dtype == E4M3 and chosen.tolist() == [448, -3.5, 20]
    assert (total.dtype, total, best) == (np.float32, 17.625, 2)
    assert whole.tolist() == [1, -3, 20] and other.tolist() == [1, -3.5, 20]


@pytest.mark.parametrize(
    "left, right, result",
    [
        (E4M3, E4M3, "f4"),
        (E4M3, E5M2, "f4"),
        (E5M2, "f2", "f4"),
        ("i1", E5M2, "f4"),
        ("i1", "u1", "i4"),
        ("u1", "u1", "i4"),
    ],
)
def test_products_of_bytes_accumulate_widely(left, right, result):
    a, b = (counting(3, 5) * 9).astype(left), (counting(5, 2) * 27).astype(right)
    for product in run(lambda a, b: (a @ b, tk.einsum("ik,kj", a, b)), a, b):
        assert_same(product, a.astype(result) @ b.astype(result))


@pytest.mark.parametrize("precision, low, high", [(None, 0, 3e-7), ("tf32x3", 0, 6e-7), ("tf32", 1e-5, 2e-3)])
def test_each_precision_is_as_good_as_it_says(precision, low, high):
    a, b = np.random.default_rng(0).standard_normal((2, 24, 24), np.float32)
    exact = a.astype(np.float64) @ b
    error = np.abs(run(lambda a, b: tk.matmul(a, b, precision), a, b) - exact).max() / np.abs(exact).max()
    assert low <= error < high


def test_split_products_keep_infinities_and_the_largest_numbers():
    a = np.float32([[np.inf], [np.nan], [np.finfo(np.float32).max]])
    product = run(lambda a, b: tk.matmul(a, b, precision="tf32x3"), a, np.float32([[1]]))
    np.testing.assert_allclose(product, a, rtol=2**-10)


def test_bitcast_keeps_every_bit():
    bits = np.uint32([0x3F800000, 0x80000000, 0x7FC00123])
    floats, constant = run(lambda x: (x.bitcast(tk.float32), tk.uint32(0x7FC00123).bitcast("f32").bitcast("u32")), bits)
    assert_same(floats.view(np.uint32), bits)
    assert constant == 0x7FC00123


def test_a_negative_exponent_on_integers_is_reported():
    x = np.array([2, 3])
    assert "negative powers" in refusal(lambda x, n: x**n, x, -1, error=tk.ArgumentError).message
    assert "this exponent is -2" in refusal(lambda x, n: x**n, x, np.array([1, -2]), error=tk.BoundsError).message
