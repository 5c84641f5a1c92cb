"""Any view of an array is as good as a fresh one, and arguments may be the same array."""

import mmap

import numpy as np
import pytest
from frontend.kit import assert_same, counting
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import tkdsl as tk


def within(x, shape, index):
    """A view that equals `x`, amid other values."""
    view = np.full(shape, 99, x.dtype)[index]
    view[...] = x
    return view


def far_apart(x):
    """Rows that lie more than 2**31 elements apart in all. The pages between them are never touched."""
    step = 2**31 // (len(x) - 1) + 16
    memory = mmap.mmap(-1, len(x) * step * x.itemsize, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    view = as_strided(np.frombuffer(memory, x.dtype), x.shape, (step * x.itemsize, x.itemsize))
    view[...] = x
    return view


VIEWS = {
    "contiguous": np.array,
    "offset": lambda x: within(x.ravel(), x.size + 1, np.s_[1:]).reshape(x.shape),
    "odd pitch": lambda x: within(x, (len(x), x.shape[1] + 1), np.s_[:, :-1]),
    "transposed": np.asfortranarray,
    "stepped": lambda x: within(x, (2 * len(x), 3 * x.shape[1]), np.s_[::2, ::3]),
    "reversed": lambda x: within(x, x.shape, np.s_[::-1, ::-1]),
    "far apart": far_apart,
}


@tk.kernel
def copy(x, out):
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(x.shape[1])):
        out[m, n] = x[m, n]


@pytest.mark.parametrize("target", ["contiguous", "transposed"])
@pytest.mark.parametrize("source", ["contiguous", "transposed", "reversed"])
def test_a_copy_is_right_in_every_mix_of_orders(backend, source, target):
    x, out = VIEWS[source](counting(3, 5)), VIEWS[target](np.zeros((3, 5), np.float32))
    copy.on(backend)(x, out)
    assert_same(out, counting(3, 5))


def test_code_built_for_aligned_arrays_is_not_given_others(backend):
    x = counting(8, 128)
    for view in (x[:, 0:64], x[:, 1:65], counting(8, 65)[:, :64], x[:, 4:68]):
        copy.on(backend)(view, out := np.zeros((8, 64), np.float32))
        assert_same(out, view)


@tk.kernel
def everything(x, w, ids, out, totals):
    """A product with packed weights, then a halo, a gather, a scan, a scatter and an atomic."""
    for m in tk.grid(tk.tiles(len(x), size=16)):
        product = x[m] @ tk.unpack(w, tk.int4).astype(x.dtype).T
        halo = tk.padded(x, 1)[m - 1, :16]
        out[ids[m, 0]] = product.cumsum(axis=1) + halo + x[ids[m, 1], ::-2]
        tk.atomic_add(totals[ids[m, 1] % 2], product)


def check_everything(backend, view, rows=20, readable=None):
    random = np.random.default_rng(rows)
    x, w = np.float16(random.integers(-3, 4, (rows, 32))), random.integers(0, 256, (16, 16), np.uint8)
    ids = np.stack([random.permutation(rows), random.permutation(rows)], axis=1)
    x, w = ((readable or view)(array) for array in (x, w))
    out, totals = view(np.zeros((rows, 16), np.float32)), view(np.zeros((2, 16), np.float32))
    everything.on(backend)(x, w, view(ids), out, totals)
    product = np.float32(x) @ (np.stack([w << 4, w], axis=-1).view(np.int8).reshape(16, 32) >> 4).T
    halo = np.vstack([np.ones((1, 32)), x])[:-1, :16]
    assert_array_equal(out[ids[:, 0]], product.cumsum(axis=1) + halo + x[ids[:, 1], ::-2])
    assert_array_equal(totals, [product[ids[:, 1] % 2 == i].sum(axis=0) for i in range(2)])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.sampled(8)
def test_every_kind_of_access_works_on_every_view(backend, view):
    check_everything(backend, VIEWS[view])


def test_every_kind_of_access_works_on_broadcast_single_and_empty_arrays(backend):
    check_everything(backend, np.array, readable=lambda x: np.broadcast_to(x[:1], x.shape))
    for rows in (1, 0):
        check_everything(backend, np.array, rows)


def test_positions_past_32_bits_are_not_cut_short(run):
    def ends(x, at):
        out = tk.empty((3, 5), tk.int64)
        for t in tk.grid(tk.tiles(len(x) - 5, len(x))):
            row = t - (len(x) - 5)
            out[0, row], out[1, row], out[2, row] = x[t], x[at[row]], t.index
        return out

    length = 2**32 + 7
    x = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)), np.uint8)
    x[-5:], at = [1, 2, 3, 4, 5], length - 1 - np.arange(5)
    assert run(ends, x, at).tolist() == [[1, 2, 3, 4, 5], [5, 4, 3, 2, 1], at[::-1].tolist()]


@tk.kernel
def reverse(x, out):
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[len(x) - 1 - t.index]


def test_overlapping_arguments_are_refused(backend):
    x = counting(1000)
    for source, target in ((x[:-1], x[1:]), (x[::-1], x), (x[:9], np.lib.stride_tricks.as_strided(x[20:], (9,), (0,)))):
        with pytest.raises(tk.ArgumentError, match="`out`"):
            reverse.on(backend)(source, target)
    assert_same(x, counting(1000))


def test_whole_array_statements_read_before_they_write(run):
    def in_place(x):
        x += 1
        x[:] = x[::-1]
        x[1:] = x[:-1]

    expected = counting(3000)
    in_place(expected)
    run(in_place, x := counting(3000))
    assert_same(x, expected)


def test_a_store_is_seen_through_the_same_array_under_another_name(run):
    def relay(a, b):
        seen = tk.empty((2, len(a)))
        for t in tk.grid(tk.tiles(len(a))):
            before = b[t]
            a[t] = 5
            seen[0, t], seen[1, t] = before, b[t]
        return seen

    assert run(relay, x := np.zeros(70, np.float32), x).tolist() == [[0] * 70, [5] * 70]
