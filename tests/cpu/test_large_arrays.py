"""What changes when arrays outgrow the caches: threads own the rows of a scatter, and stores bypass the caches."""

from dataclasses import replace

import numpy as np
import pytest
from cpu.kit import ARCHES, disassembled, guarded, random, sample

import tkdsl as tk
from tkdsl.backends.cpu.backend import Cpu
from tkdsl.backends.cpu.llvm.native import host


@tk.kernel
def segment_sums(rows, ids, like):
    out = tk.zeros(like.shape, rows.dtype)
    tk.atomic_add(out[ids], rows)
    return out


@tk.kernel
def embedding(table, ids):
    return table[ids]


@pytest.mark.parametrize("width", [70, 600])
def test_rows_are_added_in_order_on_any_number_of_threads(width, monkeypatch):
    like, rows = np.empty((400_000 // width, width), np.float32), random((3000, width))
    ids = np.random.default_rng(0).integers(-20, 20, len(rows)) * 3 + np.arange(len(rows)) % 2 * len(like) // 2
    ids[::7], ids[1::7] = -1, len(like) - 1
    np.add.at(expected := np.zeros_like(like), ids, rows)
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("TKDSL_NUM_THREADS", threads)
        np.testing.assert_array_equal(segment_sums(rows, ids, like), expected)
    ids[1234] = len(like)
    with pytest.raises(tk.Error, match=f"index {len(like)} is outside"):
        segment_sums(rows, ids, like)


def test_the_next_row_is_not_looked_up_past_the_last_index():
    table, ids = random((9, 600)), np.array([3, -1, 0, 8])
    np.testing.assert_array_equal(embedding(guarded(table), guarded(ids)), table[ids])


@pytest.mark.parametrize("level", sample(["avx2"], ["avx2", "avx512", "sse2"]))
def test_long_rows_can_bypass_the_caches(level, tmp_path):
    assert "movnt" in disassembled(tmp_path, level, embedding, random((9, 600)), np.arange(4))


@pytest.mark.parametrize("arch", sample([None], ARCHES))
@pytest.mark.parametrize("dtype", sample([np.float32], [np.float32, np.float16, np.int8, np.float64]))
def test_streamed_stores_take_any_alignment_and_length(dtype, arch):
    def add(x, out):
        out[...] = x + 1

    kernel = tk.kernel(add)._bound_to(Cpu(replace(host(arch), l3_bytes=0, cores=1, l2_bytes=4096)))
    long = [(0, 2048, 2048), (4, 2048, 2064), (1, 2048, 2064), (0, 2048, 2051), (0, 2050, 2064)]
    for start, length, stride in [*long, (0, 64, 64), (0, 64, 80), (0, 60, 60)]:
        x, whole = random((70, length), dtype), guarded(np.zeros((70, stride), dtype))
        expected = whole.copy()
        expected[:, start : start + length] = x + 1
        kernel(x, whole[:, start : start + length])
        np.testing.assert_array_equal(whole, expected)
