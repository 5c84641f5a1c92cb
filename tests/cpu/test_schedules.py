"""The shortlist, and schedules that are pinned."""

import itertools

import matmul
import numpy as np
import pytest
import softmax
from cpu.kit import agrees, random, sample

import tkdsl as tk
from tkdsl.runtime.backends import find_backend


def shortlist_of(kernel, args, count, schedule=None):
    backend = find_backend("cpu", schedule=schedule)
    variant = kernel._prepare(args, {}, backend)[0]
    return backend.shortlist(variant.function, variant.formals.assumptions, count)


@pytest.mark.parametrize(
    ("kernel", "shapes"), [(matmul.matmul, [(300, 70), (70, 290)]), (softmax.softmax, [(70, 290)])], ids=["dot", "rows"]
)
def test_a_shortlist_is_distinct_complete_and_right(kernel, shapes):
    args = list(map(random, shapes))
    entries = shortlist_of(kernel, args, 5)
    assert len(set(entries)) == 5
    assert len({tuple(tuple(pin.tiles) for pin in entry) for entry in entries}) == 1
    assert shortlist_of(kernel, args, 5, entries[-1]) == [entries[-1]]
    agrees(kernel, *args, schedule=entries[-1])


def test_a_shortlist_keeps_what_is_pinned():
    entries = shortlist_of(matmul.matmul, [random((300, 300))] * 2, 9, {"tiles": {"k": 24}})
    assert [pin.tiles["k"] for (pin,) in entries] == [24] * 9


@pytest.mark.parametrize(
    ("m", "n", "k"), sample([(1, 1, 1), (7, 100, 33)], itertools.product([1, 9], [5, 64], [3, 300]))
)
def test_pinned_tiles(m, n, k):
    args = random((45, 70)), random((70, 130)), random((130,))
    agrees(matmul.matmul, *args, schedule={"tiles": {"m": m, "n": n, "k": k}})


def test_an_impossible_schedule_names_the_limit_and_the_excess():
    x = np.ones((300, 300), np.float32)
    with pytest.raises(tk.CompileError, match=r"scratch memory .* \d+ MiB over the limit of 256 MiB"):
        matmul.matmul.on("cpu", schedule={"tiles": {"m": 16384, "n": 16384}})(x, x)
