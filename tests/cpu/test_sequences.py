"""What happens in order: scans, loops that end early, and printing."""

import io
import threading

import numpy as np
import pytest
from cpu.kit import ARCHES, agrees, random, sample

import tkdsl as tk
from tkdsl.ir.dtypes import DTYPES


@pytest.mark.parametrize(
    ("dtype", "arch"),
    sample(
        [(tk.float32, None), (tk.int8, ARCHES[-1])],
        [(dtype, arch) for dtype in DTYPES if dtype is not tk.bool and not dtype.is_float8 for arch in ARCHES],
    ),
    ids=str,
)
def test_scans_along_and_across_vectors(dtype, arch):
    def scans(x):
        first = tk.scan(lambda earlier, later: earlier, x, 1)
        return x.cumsum(0), x.cumsum(1), first, tk.scan(tk.maximum, x, 1, reverse=True)

    agrees(scans, random((37, 75), dtype), arch=arch)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_of_mixed_dtypes_feeds_a_reduction(axis):
    def segmented(x, starts):
        def combine(earlier, later):
            return tk.where(later[1], later[0], earlier[0] * 1 + later[0]), earlier[1] | later[1]

        out = tk.empty((len(x), x.shape[2 - axis]))
        for b in tk.grid(len(x)):
            out[b, :] = tk.scan(combine, (x[b], starts[b]), axis)[0].max(axis)
        return out

    agrees(segmented, random((2, 21, 43)), random((2, 21, 43)) > 1)


def test_a_scan_longer_than_any_tile():
    agrees(lambda x: x.cumsum(), random((100_003,), np.int16))


def test_loops_that_end_early():
    def settle(x, rounds):
        out = tk.empty_like(x)
        for b in tk.grid(len(x)):
            tile, total = x[b], tk.zeros((20, 20))
            while abs(tile).max() > 1:
                tile = tile / 2
                total += tile @ tile
            for i in range(20):
                if tile[i, i] > 0:
                    break
                total += 1
            out[b] = total
        while rounds > 1:
            rounds //= 2
            out[...] = out * 2
        return out

    agrees(settle, random((3, 20, 20)) * np.float32([0.1, 1, 9])[:, None, None], 9)


def test_topk():
    agrees(lambda x: tuple(tk.topk(x, 5)), random((9, 300)))


@tk.kernel
def report(x, flags):
    print("100% {} \\n \0 é", len(x), end="|")
    for i in tk.grid(len(x)):
        print(i, x[i], x[i, 0].astype(tk.float16), x[i, 1].astype(tk.float64) / 3, flags[i], (-i).astype(tk.uint64))
    print("no newline", end="")


def test_printing_is_the_interpreters(capsys):
    x, flags = np.float32([[1.5, np.nan, -np.inf], [1e-20, 3, 1e9]]), np.array([True, False])
    report.on("interpreter")(x, flags)
    expected = capsys.readouterr().out
    report(x, flags)
    assert sorted(capsys.readouterr().out.replace("|", "\n").splitlines()) == sorted(
        expected.replace("|", "\n").splitlines()
    )


def test_a_failure_to_print_is_raised_once_the_kernel_ends(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(UnicodeEncodeError):
        report(np.ones((2, 3), np.float32), np.ones(2, bool))


def test_lines_from_several_callers_stay_whole(capsys):
    @tk.kernel
    def count(x):
        for i in tk.grid(len(x)):
            print(i, x[i], i)

    callers = [threading.Thread(target=count, args=[np.full((100, 3), n)]) for n in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    expected = [f"{i} {[n] * 3} {i}" for n in range(3) for i in range(100)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)
