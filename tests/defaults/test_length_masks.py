"""What lies past a length mask never reaches a result, whatever it holds."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import thorough

import tkdsl as tk

LENGTHS = np.int32([5, 21])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def spoilt(x, lengths=LENGTHS):
    """NaN and infinity past the lengths, along the second axis."""
    x = x.copy()
    for row, length in zip(x, lengths):
        row[length::2], row[length + 1 :: 2] = np.nan, np.inf
    return x


def filled(k, lengths):
    return tk.arange(k.shape[1]) < lengths[:, None, None]


def selected(q, k, v, lengths):
    return tk.softmax(tk.where(filled(k, lengths), q @ k.mT, -tk.inf)).astype(v.dtype) @ v


def biased(q, k, v, lengths):
    return tk.softmax(q @ k.mT + tk.where(filled(k, lengths), 0, -tk.inf)) @ v


def finitely_masked(q, k, v, lengths):
    return tk.softmax(tk.where(~filled(k, lengths), -1e9, q @ k.mT)) @ v


def causal_after_a_prefix(q, k, v, lengths):
    visible = tk.arange(k.shape[1]) <= tk.arange(q.shape[1])[:, None] + lengths[:, None, None] - q.shape[1]
    return tk.softmax(tk.where(visible, q @ k.mT, -tk.inf)) @ v


def weighed_by_the_mask(q, k, v, lengths):
    return (q @ k.mT * filled(k, lengths)) @ v + (v * filled(k, lengths).mT).sum(1, keepdims=True)


def tiled(q, k, v, lengths):
    out = tk.empty_like(q)
    for b in tk.grid(len(q)):
        acc = tk.zeros(q.shape[1:])
        for n in tk.tiles(k.shape[1]):
            acc += tk.where(n.index < lengths[b], q[b] @ k[b, n].T, 0) @ v[b, n]
        out[b] = acc
    return out


@pytest.mark.parametrize(
    "f, on, n, dtype",
    [
        (selected, "interpreter", 24, np.float32),
        (selected, "cpu", 24, np.float32),
        (selected, "cpu", 700, np.float32),
        (selected, "sim", 24, np.float16),
        thorough(selected, "sim", 300, np.float16),
        *((f, "cpu", 24, np.float32) for f in (biased, finitely_masked, causal_after_a_prefix, weighed_by_the_mask)),
        (tiled, "cpu", 24, np.float32),
        thorough(tiled, "sim", 24, np.float16),
    ],
)
@pytest.mark.sampled(4)
def test_the_unused_part_of_a_cache(f, on, n, dtype):
    q, k, v = normal(2, 3, 16, dtype=dtype), normal(2, n, 16, dtype=dtype), normal(2, n, 16, dtype=dtype)[::-1].copy()
    kernel = tk.kernel(f)
    expected = np.stack(
        [
            kernel.on("interpreter")(q[None, b], k[None, b, :m], v[None, b, :m], LENGTHS[None, b])[0]
            for b, m in enumerate(LENGTHS)
        ]
    )
    assert_allclose(
        kernel.on(on)(q, spoilt(k), spoilt(v), LENGTHS), expected, atol=1e-4 if dtype is np.float32 else 2e-2
    )


def test_a_nan_inside_the_length_still_shows():
    q, k, v = normal(2, 3, 16), normal(2, 24, 16), normal(2, 24, 16)
    v[0, 4, 7] = np.nan
    assert np.argwhere(np.isnan(tk.kernel(selected)(q, k, v, LENGTHS))).tolist() == [[0, i, 7] for i in range(3)]


def test_a_finite_mask_over_a_whole_row_still_gives_the_mean():
    q, k, v = normal(1, 3, 16), normal(1, 24, 16), normal(1, 24, 16)
    assert_allclose(tk.kernel(finitely_masked)(q, k, v, np.int32([0]))[0, 0], v[0].mean(0), atol=1e-5)


def paged_by_pages(q, k_pages, v_pages, table, lengths):
    k, v = (pages[table].reshape(len(q), -1, q.shape[-1]) for pages in (k_pages, v_pages))
    return selected(q, k, v, lengths)


def paged_by_tokens(q, k_pages, v_pages, table, lengths):
    tokens = tk.arange(table.shape[1] * 8)
    page, slot = table[:, tokens // 8], tokens % 8
    return selected(q, k_pages[page, slot], v_pages[page, slot], lengths)


@pytest.mark.parametrize(
    "f, on",
    [
        (paged_by_pages, "interpreter"),
        (paged_by_pages, "cpu"),
        (paged_by_tokens, "cpu"),
        thorough(paged_by_tokens, "sim"),
    ],
)
def test_page_numbers_past_the_length(f, on):
    q, k, v = normal(2, 3, 16), normal(2, 32, 16), normal(2, 32, 16)[::-1]
    pages = [spoilt(x).reshape(8, 8, 16) for x in (k, v)]
    table, kernel = np.int32([[0, 10**9, -77, 3], [4, 5, -2, 8]]), tk.kernel(f).on(on)
    assert_allclose(kernel(q, *pages, table, LENGTHS), tk.kernel(selected)(q, k, v, LENGTHS), atol=1e-4)
    with pytest.raises(tk.BoundsError):
        kernel(q, *pages, table, np.int32([9, 21]))


def masked_loss(q, k, v, lengths):
    return tk.where(filled(k, lengths).mT, tk.tanh(k @ q.mT) * v.sum(-1, keepdims=True), 0).sum(1)


@pytest.mark.parametrize("f", [selected, masked_loss])
def test_gradients(f):
    def gradients(*arrays):
        leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
        return torch.autograd.grad(kernel(*leaves, torch.tensor(LENGTHS)).square().sum(), leaves)

    kernel, q, k, v = tk.kernel(f), normal(2, 3, 16), normal(2, 40, 16), normal(2, 40, 16)[::-1].copy()
    for ours, clean in zip(gradients(q, spoilt(k), spoilt(v)), gradients(q, k, v)):
        assert clean.abs().max() > 0
        assert_allclose(ours, clean, atol=1e-5, equal_nan=False)
