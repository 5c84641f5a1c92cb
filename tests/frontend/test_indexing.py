"""Subscripts, stores, broadcasting and results."""

import numpy as np
import pytest
from frontend.kit import agrees_with_python, assert_same, counting, refusal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tkdsl as tk

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
BOUNDS = st.none() | st.integers(-6, 6)


@st.composite
def subscripts(draw):
    shape = draw(SHAPES)
    slices = st.builds(slice, BOUNDS, BOUNDS)
    items = [draw(slices | st.integers(-size, size - 1) if size else slices) for size in shape]
    first = draw(st.integers(0, len(items)))
    items[first : draw(st.integers(first, min(first + 1, len(items))))] = [...]
    if draw(st.booleans()):
        items.insert(draw(st.integers(0, len(items))), None)
    return shape, tuple(items)


@settings(max_examples=100)
@given(subscripts())
def test_constant_subscripts_match_numpy(case):
    shape, index = case

    def access(x, out):
        out[index] = x[index] + 1
        return x[index], (x * 2)[index], x.T.T[index]

    x, out, expected = counting(*shape), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for got, want in zip(run(access, x, out), access(x, expected)):
        assert_same(got, want)
    assert_same(out, expected)


@tk.kernel
def sliced(x, start, stop):
    return x[start:stop]


@given(st.integers(0, 5), st.integers(-7, 7), st.integers(-7, 7))
def test_slices_with_scalar_arguments_as_bounds_match_numpy(length, start, stop):
    assert_same(sliced.on("interpreter")(counting(length), start, stop), counting(length)[start:stop])


@tk.kernel
def added(a, b):
    return a + b


@settings(max_examples=60)
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3))
def test_broadcasting_matches_numpy_whatever_was_compiled_before(shapes):
    a, b = (counting(*shape) for shape in shapes.input_shapes)
    assert_same(added.on("interpreter")(a, b), np.asarray(a + b))


def test_sizes_that_matched_once_are_checked_again():
    added.on("interpreter")(np.ones(3), np.ones(3))
    with pytest.raises(tk.ArgumentError, match=r"float64\[3\] with float64\[4\]"):
        added.on("interpreter")(np.ones(3), np.ones(4))


def test_a_slice_with_constant_bounds_has_a_constant_length_that_tiles_can_meet():
    @tk.kernel
    def ends(x):
        out = tk.empty((len(x), 8))
        for m in tk.grid(tk.tiles(len(x))):
            out[m, :] = tk.ones((m, 8)) + x[m, :8] * x[m, -8:]
        return out

    x, tiled = counting(3, 20), ends.on("interpreter", stage="tile")
    assert_same(tiled(x), 1 + x[:, :8] * x[:, -8:])
    with pytest.raises(tk.ArgumentError, match="cannot broadcast"):
        tiled(x[:, :7])


def test_a_slice_that_fits_on_every_trip_has_a_constant_length():
    def heads(x, count):
        total = tk.zeros(4)
        for h in range(count):
            total += x[h * 4 : (h + 1) * 4]
        for start in range(0, len(x), 4):
            total += x[start : start + 4]
        return total

    kernel = tk.kernel(heads).on("interpreter")
    assert kernel(np.ones(12, np.float32), 2).tolist() == [5] * 4
    for length, count in [(12, 4), (14, 2)]:
        with pytest.raises(tk.Error, match="cannot broadcast"):
            kernel(np.ones(length, np.float32), count)


@tk.kernel
def in_blocks(x):
    out = tk.empty_like(x)
    for i in tk.grid((len(x) + 3) // 4):
        out[4 * i : 4 * i + 4] = x[4 * i : 4 * i + 4] - x[4 * i : 4 * i + 4].max()
    return out


def test_the_last_block_of_a_slice_is_still_clamped():
    assert in_blocks.on("interpreter")(counting(4)).tolist() == [-3, -2, -1, 0]
    assert in_blocks.on("interpreter")(counting(6)).tolist() == [-3, -2, -1, 0, -1, 0]


def test_a_store_broadcasts_and_converts():
    def fill(out, row):
        out[:2] = row * 1.5
        out.T[0, :] = -1

    run(fill, out := np.zeros((3, 2), np.int8), counting(2) + 2)
    assert out.tolist() == [[-1, 4], [-1, 4], [-1, 0]]


def test_augmented_assignment_updates_only_arguments():
    def update(x):
        before = x[...]
        value = before
        value += 100
        for _ in range(2):
            x += 1
        return before, value

    before, value = run(update, x := counting(2))
    assert (before.tolist(), value.tolist(), x.tolist()) == ([0, 1], [100, 101], [2, 3])


def test_one_tile_may_index_two_axes():
    def block_gram(x):
        out = tk.zeros((len(x), len(x)))
        for c in tk.grid(tk.tiles(len(x), size=2)):
            out[c, c] = x[c, :] @ x[c, :].T
        return out

    x, block = counting(5, 3), np.arange(5) // 2
    assert_same(run(block_gram, x), np.where(block[:, None] == block, x @ x.T, 0))


def test_results_are_fresh_and_contiguous():
    def several(x):
        made = tk.ones_like(x)
        return x, made, made, made.T

    x = counting(2, 3)
    results = run(several, x)
    assert all(result.flags.c_contiguous for result in results) and results[3].shape == (3, 2)
    everything = [x, *results]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(everything) for b in everything[:i])


def test_a_kernel_returns_an_array_a_tuple_or_nothing():
    assert run(lambda x: None, counting(2)) is None
    assert isinstance(run(lambda x: (x,), counting(2)), tuple)
    assert_same(run(lambda x: x[1], counting(2)), np.array(1, np.float32))


@pytest.mark.parametrize("bounds", [(4,), (2, 7), (7, 2), (1, 8, 3), (5, -4, -2)])
def test_arange(bounds):
    assert_same(run(lambda: tk.arange(*bounds)), np.arange(*bounds))


def test_shape_arithmetic_is_pythons():
    def describe(x):
        first, *rest = x.shape
        return (first, *rest)[::-1][0] + x.ndim + x.size + len(x.shape + (1,)) + (x.shape[1:] == (3, 4)) + max(x.shape)

    agrees_with_python(describe, counting(2, 3, 4))


def test_a_tile_axis_matches_only_itself_even_when_sizes_agree():
    def wrong(a, out):
        for m, n in tk.grid(tk.tiles(4, size=2), tk.tiles(4, size=2)):
            out[m, n] = a[n, m]

    assert "tile" in refusal(wrong, counting(4, 4), counting(4, 4)).hint
