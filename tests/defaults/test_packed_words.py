"""`tk.unpack` takes words of any integer dtype, along any axis, as GPTQ stores them."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import thorough

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
WORDS = ["int8", "int16", "uint16", "int32", "uint32", "int64"]
FIELDS = [tk.uint1, tk.int2, tk.uint3, tk.int4, tk.uint4, tk.int5, tk.int6, tk.uint7, tk.uint8, tk.int8]
QUICK = [("int32", tk.uint4, 0), ("int32", tk.uint3, 1), ("int64", tk.int5, 0), ("int16", tk.int8, 1)]
CASES = QUICK + [thorough(*case) for case in itertools.product(WORDS, FIELDS, [0, 1]) if case not in QUICK]


def random_words(shape, dtype):
    return np.random.default_rng(0).integers(2**64, size=shape, dtype=np.uint64).astype(dtype)


def fields_of(words, dtype, axis):
    """With Python's own integers: each line of words is one long number."""
    size, bits = 8 * words.itemsize, dtype.bits

    def line(words):
        number = sum(int(word) % 2**size << size * i for i, word in enumerate(words))
        codes = np.array([number >> bits * i & 2**bits - 1 for i in range(len(words) * size // bits)])
        return np.where(dtype.signed & (codes >= 2 ** (bits - 1)), codes - 2**bits, codes)

    return np.apply_along_axis(line, axis, words)


@pytest.mark.parametrize("on", ["interpreter", "cpu", thorough("sim")])
@pytest.mark.parametrize(("word", "dtype", "axis"), CASES, ids=str)
@pytest.mark.sampled(4)
def test_fields_of_any_words_by_every_route(on, word, dtype, axis):
    def routes(w, picks):
        fields = tk.unpack(w, dtype, axis)
        rows = fields if axis else fields.T
        computed, turned = tk.unpack(~w, dtype, axis=axis), tk.unpack(w.T, dtype, 1 - axis).T
        views = fields, computed, turned, rows[:, 3:], rows[:, 5], rows[:, picks], tk.unpack(w[1:, 1:], dtype, axis)
        return [view.astype(tk.int32) for view in views]

    w, picks = random_words((13, 11), word), np.array([7, 0, 10])
    fields = fields_of(w, dtype, axis)
    rows = fields if axis else fields.T
    wanted = fields, fields_of(~w, dtype, axis), fields, rows[:, 3:], rows[:, 5], rows[:, picks]
    for got, expected in zip(tk.kernel(routes).on(on)(w, picks), [*wanted, fields_of(w[1:, 1:], dtype, axis)]):
        assert_array_equal(got, expected)


@everywhere
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("word", "dtype", "axis"), [*CASES[:1], *(thorough(*case) for case in QUICK[1:])], ids=str)
@pytest.mark.sampled(3)
def test_a_product_with_packed_words(on, rows, word, dtype, axis):
    def multiply(x, w):
        weights = tk.unpack(w, dtype, axis).astype(x.dtype)
        return x @ (weights.T if axis else weights)

    count = 320 * dtype.bits // (8 * np.dtype(word).itemsize)
    w = random_words((72, count) if axis else (count, 72), word)
    x, weights = np.random.default_rng(1).integers(-2, 3, (rows, 320)).astype(np.float16), fields_of(w, dtype, axis)
    assert_array_equal(tk.kernel(multiply).on(on)(x, w), x.astype(int) @ (weights.T if axis else weights))


def gptq(x, qweight, qzeros, scales):
    weights, zeros = tk.unpack(qweight, tk.uint4, axis=0), tk.unpack(qzeros, tk.uint4)
    out = tk.empty((len(x), qweight.shape[1]), x.dtype)
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(qweight.shape[1])):
        acc = tk.zeros((m, n))
        for k in tk.tiles(x.shape[1], size=128):
            group = k.start // 128
            acc += x[m, k] @ ((weights[k, n].astype(x.dtype) - zeros[group, n].astype(x.dtype)) * scales[group, n])
        out[m, n] = acc
    return out


@everywhere
def test_a_gptq_layer(on):
    rng = np.random.default_rng(2)
    x, scales = rng.standard_normal((5, 256)).astype(np.float16), rng.uniform(0.1, 0.2, (2, 64)).astype(np.float16)
    qweight, qzeros = random_words((32, 64), "int32"), random_words((2, 8), "int32")
    weights = (fields_of(qweight, tk.uint4, 0) - fields_of(qzeros, tk.uint4, 1).repeat(128, 0)) * scales.repeat(128, 0)
    assert_allclose(tk.kernel(gptq).on(on)(x, qweight, qzeros, scales), x @ weights, atol=0.05)


def test_gptq_weights_arrive_by_tma():
    built = tk.kernel(gptq).compile("f16[M=16, K=4096], i32[W=512, N=4096], i32[G=32, Z=512], f16[G, N]")
    assert "wgmma" in built.ptx and re.search(r"TMA map +qweight", built.source)


def test_no_hint_narrows_the_words():
    for function in (lambda w: tk.unpack(w, tk.uint4), lambda w: tk.bitcast(w, tk.uint8)):
        with pytest.raises(tk.CompileError) as caught:
            tk.kernel(function)(np.ones(4, np.float32))
        assert "astype" not in caught.value.hint
