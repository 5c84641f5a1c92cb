"""Atomics that return the old values. Any order of the updates is right, so the tests check what all orders share."""

import numpy as np
import pytest
from frontend.kit import assert_same, refusal, underlined
from gradients.derived import assert_matches_differences, gradients
from support import thorough

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])
mostly_interpreted = pytest.mark.parametrize("on", ["interpreter", thorough("cpu"), thorough("sim")])
IDS = np.random.default_rng(0).integers(0, 5, 301).astype(np.int32)


def by_tiles(ids):
    taken, places = tk.zeros(5, tk.int32), tk.empty_like(ids)
    for t in tk.grid(tk.tiles(len(ids))):
        places[t] = tk.atomic_add(taken[ids[t]], 1)
    return places, taken


def by_elements(ids):
    taken, places = tk.zeros(5, tk.int32), tk.empty_like(ids)
    for i in tk.grid(len(ids)):
        places[i] = tk.atomic_add(taken[ids[i]], 1)
    return places, taken


def without_loops(ids):
    taken = tk.zeros(5, tk.int32)
    places = tk.atomic_add(taken[ids], 1)
    return places + places - places.max() * 0 - places, taken


def by_whole_rows(ids):
    taken, places = tk.zeros(5, tk.int32), tk.empty_like(ids)
    for _ in tk.grid(1):
        places[:] = tk.atomic_add(taken[ids], 1)
    return places, taken


def assert_queued(places, taken, ids):
    assert_same(taken, np.bincount(ids, minlength=5).astype(np.int32))
    for queue, count in enumerate(taken):
        assert sorted(places[ids == queue]) == list(range(count))


@mostly_interpreted
@pytest.mark.parametrize("program", [by_tiles, without_loops, thorough(by_elements), thorough(by_whole_rows)])
def test_each_element_gets_its_own_place(program, on):
    assert_queued(*tk.kernel(program).on(on)(IDS), IDS)


@pytest.mark.thorough
@pytest.mark.parametrize("on", ["cpu", "sim"])
@pytest.mark.parametrize("program", [by_elements, by_whole_rows])
def test_batched_iterations_and_long_rows(program, on):
    ids = np.tile(IDS, 120)
    assert_queued(*tk.kernel(program).on(on)(ids), ids)


def compact(x):
    kept, count = tk.zeros_like(x), tk.zeros((), tk.int32)
    for t in tk.grid(tk.tiles(len(x), size=64)):
        keep = x[t] > 0
        first = tk.atomic_add(count, keep.sum())
        tk.padded(kept)[tk.where(keep, first + keep.cumsum() - 1, -1)] = x[t]
    return kept, count


@everywhere
def test_stream_compaction(on):
    x = np.random.default_rng(0).standard_normal(301).astype(np.float32)
    kept, count = tk.kernel(compact).on(on)(x)
    assert sorted(kept[:count]) == sorted(x[x > 0]) and not kept[count:].any()


@mostly_interpreted
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float16", "float32", "float64"])
def test_updates_of_one_iteration_keep_their_order(dtype, on):
    def steps(cells, x):
        found = [
            atomic(cells[::-1], x * k) for atomic, k in ((tk.atomic_add, 1), (tk.atomic_max, 3), (tk.atomic_min, 2))
        ]
        return tk.stack([*found, tk.atomic_add(tk.padded(cells, 9)[tk.arange(len(x)) - 1], 1)])

    cells, x = np.array([9, 0, 4, 1, 2], dtype), np.array([1, 2, 3, 4, 5], dtype)
    added = cells[::-1] + x
    raised = np.maximum(added, 3 * x)
    lowered = np.minimum(raised, 2 * x)[::-1]
    want = np.array([cells[::-1], added, raised, [9, *lowered[:-1]]], dtype)
    assert_same(tk.kernel(steps).on(on)(cells, x), want)
    assert_same(cells, lowered + np.array([1, 1, 1, 1, 0], dtype))


def linked_lists(ids, *, dtype=tk.int32):
    heads, links = tk.full(5, -1, dtype), tk.empty(len(ids), dtype)
    for t in tk.grid(tk.tiles(len(ids))):
        links[t] = tk.atomic_exchange(heads[ids[t]], t.index)
    return heads, links


@mostly_interpreted
@pytest.mark.parametrize("dtype", [tk.float32, tk.int64])
def test_exchange(dtype, on):
    heads, links = tk.kernel(linked_lists).on(on)(IDS, dtype=dtype)
    for queue, at in enumerate(heads):
        members = []
        while at >= 0:
            members.append(at)
            at = links[int(at)]
        assert sorted(members) == np.flatnonzero(queue == IDS).tolist()


def hash_set(keys):
    table, slots = tk.full(16, -1, keys.dtype), tk.empty(len(keys), tk.int64)
    for i in tk.grid(len(keys)):
        slot = int(keys[i]) % 16
        while tk.atomic_cas(table[slot], -1, keys[i]) not in (-1, keys[i]):
            slot = (slot + 1) % 16
        slots[i] = slot
    return table, slots


@mostly_interpreted
@pytest.mark.parametrize("dtype", ["int32", thorough("float64")])
def test_compare_and_swap(dtype, on):
    keys = (IDS[:20] * 16 + IDS[20:40] % 2).astype(dtype)
    table, slots = tk.kernel(hash_set).on(on)(keys)
    assert_same(table[slots], keys)
    assert sorted(table[table >= 0]) == sorted(set(keys))


@pytest.mark.thorough
@pytest.mark.parametrize("on, arch", [("cpu", None), ("sim", "sm_80"), ("sim", "sm_90a")])
def test_a_queue_of_matmuls(on, arch):
    def workers(a, b):
        out, done = tk.empty((len(a), 64, 64)), tk.zeros((), tk.int32)
        for _ in tk.grid(2):
            while (job := tk.atomic_add(done, 1)) < len(a):
                out[job] = a[job] @ b
        return out

    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16) for shape in [(3, 64, 64), (64, 64)])
    assert_same(tk.kernel(workers).on(on, arch=arch)(a, b), a.astype(np.float32) @ b)


def test_a_lock_is_a_race():
    def locked(lock, total):
        for _ in tk.grid(2):
            while tk.atomic_cas(lock[0], 0, 1):
                pass
            total[0] += 1
            tk.atomic_exchange(lock[0], 0)

    error = refusal(locked, np.zeros(1, np.int32), np.zeros(1), error=tk.RaceError)
    assert "compares and swaps lock[0]" in error.message


@pytest.mark.parametrize("on", ["interpreter", "cpu"])
def test_an_index_is_checked_even_if_its_result_is_discarded(on):
    def discarding(counts, ids):
        return tk.where(ids < 3, tk.atomic_add(counts[ids], 1), 0)

    with pytest.raises(tk.BoundsError):
        tk.kernel(discarding).on(on)(np.zeros(3, np.int32), IDS)


def test_a_gradient_may_not_depend_on_the_order():
    with pytest.raises(tk.CompileError, match="what an atomic returns") as caught:
        gradients(compact, [np.ones(9)])
    assert underlined(caught.value).startswith("tk.atomic_add")


@pytest.mark.parametrize("program", [by_tiles, without_loops])
def test_other_results_have_gradients(program):
    def routed(x, ids):
        def add(total):
            return tk.atomic_add(total[ids], x * x)

        add(sums := tk.zeros(5, x.dtype))
        return sums, program(ids)[0]

    assert_matches_differences(routed, [np.linspace(0, 1, 9), IDS[:9]])


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_the_checker_allows_any_order(backend):
    def reference(x):
        return np.pad(x[x > 0], (0, (~(x > 0)).sum())), np.int32((x > 0).sum())

    tk.testing.check(tk.kernel(example="f32[N]")(compact), reference, backends=backend, seconds=2)
    with pytest.raises(AssertionError, match="differs from the reference"):
        tk.testing.check(tk.kernel(example="f32[N]")(compact), lambda x: (x, np.int32(-1)), backends=backend, seconds=2)
