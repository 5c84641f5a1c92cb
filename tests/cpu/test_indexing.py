"""Gathers, scatters and atomics: each way of addressing lanes, on arrays that lie against guard pages."""

import numpy as np
import pytest
from cpu.kit import ARCHES, WILD, agrees, assert_close, disassembled, guarded, random, sample

import tkdsl as tk
from tkdsl.ir.dtypes import DTYPES

POSITIONS = {
    "run": lambda i, at: i + at,
    "reversed": lambda i, at: at - i,
    "stepped": lambda i, at: 3 * i + at,
    "sparse": lambda i, at: 7 * i + at,
    "repeated": lambda i, at: i // 2 + at,
    "grouped": lambda i, at: (i >> 6) + at,
    "wrapped": lambda i, at: i % 4 + (i & 63) + at,
    "unaligned groups": lambda i, at: (i + at) // 3,
    "reflected": lambda i, at: abs(i - 3) + at,
    "clamped": lambda i, at: tk.maximum(i - 3, 0) + at,
    "resampled": lambda i, at: (i * 0.6).astype(tk.int64) + at,
    "narrow": lambda i, at: (i + at).astype(tk.uint8),
    "scattered": lambda i, at: (i * i ^ 5) % 101 + at,
}


def picked(x, index):
    inside = (index >= 0) & (index < x.shape[-1])
    return np.where(inside, x[..., np.where(inside, index, 0)], np.zeros((), x.dtype))


@pytest.mark.parametrize(
    ("dtype", "arch"),
    sample(
        [(tk.float32, None), (tk.float16, ARCHES[-1])],
        [(dtype, arch) for dtype in DTYPES for arch in ARCHES],
    ),
    ids=str,
)
@pytest.mark.sampled(1)
def test_padded_gathers_read_zero_outside_the_array(dtype, arch):
    @tk.kernel
    def pick(x, starts):
        out = tk.empty((len(POSITIONS), len(x), 75), x.dtype)
        for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(75, size=64)):
            for row, position in tuple(enumerate(POSITIONS.values())):
                out[row, m, n] = tk.padded(x)[m, position(n.index, starts[0])]
        return out

    steps = tk.kernel(lambda i, at: [f(i, at) for f in POSITIONS.values()]).on("interpreter")
    for at_start in (False, True):
        x = guarded(random((3, 100), dtype), at_start)
        for start in WILD[: -1 if at_start else None]:
            expected = [picked(x, index.astype(np.int64)) for index in steps(np.arange(75), np.int64(start))]
            assert pick.on("cpu", arch=arch)(x, np.array([start])).tobytes() == np.array(expected).tobytes()


def test_padded_scatters_drop_what_falls_outside_the_array():
    @tk.kernel
    def place(memory, rows, starts):
        out = tk.padded(memory)
        for n in tk.grid(tk.tiles(75)):
            out[0, n.index + starts[0]] = n.index + 1
            out[1, starts[0] - 2 * n.index] = n.index + 1
            tk.atomic_add(out[2, n.index + starts[0]], n.index + 1)
            out[3, starts[0] - n.index] = n.index + 1
            out[rows[n], 0] = -1

    for start in WILD:
        out, expected = guarded(np.zeros((4, 100), np.int16)), np.zeros((4, 100), np.int16)
        place(out, np.resize([4, -1, 2**63 - 1, -(2**63)], 75), np.array([start]))
        for i in range(75):
            for row, column in enumerate((start + i, start - 2 * i, start + i, start - i)):
                if 0 <= column < 100:
                    expected[row, column] = i + 1
        np.testing.assert_array_equal(out, expected)


def test_an_empty_array_may_be_indexed():
    x, index = np.zeros((0, 40), np.float32), np.arange(50)
    assert not tk.kernel(lambda x, i: tk.padded(x, 0)[i, :] + tk.padded(x, 0)[i, i][:, None])(x, index).any()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.sampled(1)
def test_rows_and_columns_feed_matmuls_and_reductions(order):
    def routes(x, w, rows):
        return x[rows] @ w, x[:, rows % 45].sum(1), x[rows[:, None], rows % 45], x[::-2, 1::3] * 2

    agrees(routes, np.asarray(random((70, 45)), order=order), random((45, 37)), random((50,), np.uint8) % 70)


def test_a_gather_sees_memory_as_it_was():
    def shuffle(x, order):
        for b in tk.grid(len(x)):
            old = x[b, order]
            x[b, :] = 0
            x[b, order[::-1]] = old + x[b, order]

    agrees(shuffle, random((2, 50)), np.random.default_rng(0).permutation(50))


def test_computed_tiles_are_sliced_joined_and_indexed():
    def rearrange(x, order):
        out = tk.empty_like(x)
        for m in tk.grid(tk.tiles(len(x))):
            tile = tk.exp(x[m, :])
            joined = tk.concatenate([-tile[:, 25:], tile[:, :25]], axis=1)
            out[m, :] = joined + tile[:, order] + tile[:, ::-1] + tile[:, 7][:, None]
        return out

    agrees(rearrange, random((19, 50)), np.random.default_rng(0).permutation(50))


@pytest.mark.parametrize(
    ("dtype", "entries"),
    sample([(tk.float32, 16), (tk.float16, 5), (tk.float64, 16)], [(d, n) for d in DTYPES for n in (1, 9, 32, 33)]),
    ids=str,
)
def test_small_tables(dtype, entries):
    look, table = tk.kernel(lambda table, i: tk.padded(table, 0)[i]), guarded(random((entries,), dtype))
    index = np.array([*range(-3, 70), *WILD, 2**32 + 1])
    assert look(table, index).tobytes() == picked(table, index).tobytes()


@pytest.mark.parametrize("level", ["avx2", "avx512"])
def test_a_small_table_is_a_permutation(level, tmp_path):
    code = disassembled(tmp_path, level, tk.kernel(lambda table, i: table[i]), random((16,)), random((99,), np.uint8))
    assert "vperm" in code and "vgather" not in code


ATOMICS = {tk.atomic_add: np.add, tk.atomic_max: np.maximum, tk.atomic_min: np.minimum}


@pytest.mark.parametrize("bins", [50, 2_000_000], ids=["private", "shared"])
@pytest.mark.parametrize(
    "dtype",
    sample([tk.int8, tk.uint64, tk.bfloat16, tk.float32], [d for d in DTYPES if d is not tk.bool and not d.is_float8]),
    ids=str,
)
@pytest.mark.sampled(3)
def test_atomics_lose_nothing_between_threads(dtype, bins, monkeypatch):
    monkeypatch.setenv("TKDSL_NUM_THREADS", "3")
    index, x = random((400_000,), np.uint8) % 50, random((400_000,), dtype)
    if dtype.is_float:  # so few and so whole that their sums are exact in any order
        x = np.where(np.arange(len(x)) % 499, 0, np.round(x.astype(np.float32))).astype(dtype)
        x[7] = np.nan
    outs = [np.ones(bins, dtype) for _ in ATOMICS]
    update_three(*outs, index, x)
    for out, ufunc in zip(outs, ATOMICS.values()):
        with np.errstate(invalid="ignore"):
            ufunc.at(expected := np.ones(50, dtype), index, x)
        np.testing.assert_array_equal(out[:50].astype(np.longdouble), expected.astype(np.longdouble))


@tk.kernel
def update_three(a, b, c, index, x):
    for m in tk.grid(tk.tiles(len(x))):
        for out, atomic in tuple(zip((a, b, c), ATOMICS)):
            atomic(out[index[m]], x[m])


def test_rows_are_added_to_a_large_array_at_any_alignment(monkeypatch):
    monkeypatch.setenv("TKDSL_NUM_THREADS", "3")
    out, rows = np.zeros((4000, 101), np.float32), random((20_000,), np.uint8) % 4
    tk.kernel(lambda out, rows, x: tk.atomic_add(out[rows], x))(out, rows, np.ones((len(rows), 1), np.float32))
    np.testing.assert_array_equal(out.T, np.broadcast_to(np.bincount(rows, minlength=4000), out.T.shape))


def test_atomics_on_windows_and_scalars():
    @tk.kernel
    def split_sums(x, columns, total):
        for m, n in tk.grid(tk.tiles(len(x), size=3), tk.tiles(x.shape[1])):
            tk.atomic_add(columns[n], x[m, n].sum(0))
            tk.atomic_max(total, x[m, n].max())

    x, columns, total = random((2000, 301)), guarded(np.zeros(301, np.float32)), np.zeros((), np.float32)
    split_sums(x, columns, total)
    assert_close(columns, x.sum(0))
    assert total == x.max()


@pytest.mark.parametrize("length", sample([21], [1, 3, 8, 16, 17, 33, 100]))
def test_neighbouring_columns_are_read_up_to_the_end_of_the_array(length):
    def resample(x):
        columns = (tk.arange(2 * length) * 0.5).astype(tk.int64)
        return tk.pad(x, ((0, 0), (1, 1), (2, 3)), "edge"), x[..., columns], x[..., ::3] * 2

    agrees(resample, random((2, 5, length)))


@pytest.mark.parametrize("level", sample(["avx2"], ["avx512"]))
def test_reflected_padding_is_a_permutation(level, tmp_path):
    code = disassembled(tmp_path, level, tk.kernel(lambda x: tk.pad(x, 2, "reflect")), random((40, 99)))
    assert "vpermd" in code or "vpermps" in code


def test_an_unsigned_index_is_checked():
    @tk.kernel
    def pick(x, index):
        picked = tk.take_along_axis(x, index.astype(tk.uint64), 1)
        return picked  # noqa: RET504

    x, index = random((5, 40)), random((5, 27), np.uint8).astype(np.int64) % 40
    agrees(pick, x, index)
    for wrong in (-1, 40):
        index[4, 26] = wrong
        with pytest.raises(tk.BoundsError, match=f"index {wrong} is outside"):
            pick(x, index)
