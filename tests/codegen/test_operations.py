"""Every op of the IR means on the simulator what it means in NumPy."""

import itertools
import operator

import numpy as np
import pytest
from codegen.common import assert_close, sampled

import tkdsl as tk
from tkdsl.ir.dtypes import DTYPES

NUMBERS = [dtype for dtype in DTYPES if not dtype.is_float8]
UNARY = [tk.exp, tk.exp2, tk.expm1, tk.log, tk.log2, tk.log1p, tk.sqrt, tk.rsqrt, tk.sin, tk.cos, tk.tanh, tk.erf]
EXACT = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // b, lambda a, b: a % b),
    *(tk.maximum, tk.minimum, lambda a, b: -a, lambda a, b: abs(a), lambda a, b: tk.sign(a)),
    *(lambda a, b: a < b, lambda a, b: a >= b, lambda a, b: a == b, lambda a, b: a != b),
]
ROUNDING = [lambda a, b: a / b, lambda a, b: tk.floor(a), lambda a, b: tk.ceil(a), lambda a, b: tk.round(a)]
BITWISE = [lambda a, b: a & b, lambda a, b: a | b, lambda a, b: a ^ b, lambda a, b: ~a]
SHIFTS = [lambda a, b: a << b, lambda a, b: a >> b]


@tk.kernel
def each(a, b, *, functions):
    outputs = [tk.empty(a.shape, f(tk.zeros((), a.dtype), tk.zeros((), b.dtype)).dtype) for f in functions]
    for i in tk.grid(tk.tiles(a.shape[0], size=128)):
        for out, f in zip(outputs, functions):
            out[i] = f(a[i], b[i])
    return outputs


def hard_pairs(dtype):
    if dtype.is_float:
        values = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 7, 300, -1e4, 6e-8, 1e-40, np.inf, -np.inf, np.nan]
    else:
        low, high = dtype.limits
        values = [value for value in (0, 1, 2, -1, -2, 7, -7, 31, 64, low, high) if low <= value <= high]
    with np.errstate(over="ignore"):
        return [np.array(side, dtype.dtype) for side in zip(*itertools.product(values, values))]


def assert_same_as_interpreted(kernel, *arguments, **constants):
    results = [kernel.on(backend)(*arguments, **constants) for backend in ("sim", "interpreter")]
    for i, (got, want) in enumerate(zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True)):
        assert got.dtype == want.dtype
        comparable = (x.astype(np.float64) if x.dtype.kind not in "biu" else x for x in (got, want))
        np.testing.assert_array_equal(*comparable, err_msg=f"result {i}")


@pytest.mark.parametrize("dtype", sampled(NUMBERS, [tk.float32, tk.int8, tk.bool]), ids=str)
@pytest.mark.sampled(2)
def test_operators_and_casts_are_exact(dtype):
    functions = BITWISE + EXACT[10:] if dtype is tk.bool else EXACT + (ROUNDING if dtype.is_float else BITWISE + SHIFTS)
    casts = [lambda a, b, target=target: a.astype(target) for target in DTYPES]
    assert_same_as_interpreted(each, *hard_pairs(dtype), functions=functions + casts)


@pytest.mark.parametrize("dtype", sampled([np.float32, np.float64], [np.float32]))
def test_elementary_functions_meet_their_bounds(dtype):
    x = np.concatenate([np.linspace(-80, 80, 500), np.geomspace(1e-30, 1e30, 300), [0, np.inf, -np.inf, np.nan]])
    x = x.astype(dtype)
    functions = [lambda a, b, f=f: f(a) for f in UNARY] + [operator.pow]
    power = np.full_like(x, 0.3)
    exact = each.on("interpreter")(x.astype(np.float64), power.astype(np.float64), functions=functions)
    for f, got, want in zip([*UNARY, pow], each.on("sim")(x, power, functions=functions), exact):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(
                got, want.astype(dtype), 1e-5, 1e-37 if f is tk.exp else 1e-5, err_msg=f.__name__
            )


@tk.kernel
def reductions(x, *, axis):
    functions = (tk.sum, tk.prod, tk.max, tk.min, tk.argmax, tk.argmin, tk.any, tk.all)
    kept = x.shape[2 - axis]
    outputs = [tk.empty((x.shape[0], kept), f(tk.ones(1, x.dtype)).dtype) for f in functions]
    for b in tk.grid(x.shape[0]):
        for out, f in zip(outputs, functions):
            out[b] = f(x[b], axis=axis)
    return outputs


@pytest.mark.parametrize("dtype, axis", [(np.float16, 0), (np.int8, 1)])
def test_reductions_ignore_padding_and_propagate_nan(dtype, axis):
    x = np.random.default_rng(0).choice([-1, 1, 1, 1], (2, 21, 45)).astype(dtype)
    x[0, 3], x[0, :, 5], x[1, 20, 44] = -1, -1, np.nan if dtype is np.float16 else 0
    assert_same_as_interpreted(reductions, x, axis=axis)


@tk.kernel
def scalars(x, half, tenth, large, flag):
    a, b, c = tk.empty_like(x, tk.float16), tk.empty_like(x, tk.float64), tk.empty_like(x, tk.int64)
    for i in tk.grid(tk.tiles(x.shape[0])):
        a[i], b[i] = half, tenth * x.shape[0] ** -0.5
        c[i] = i.index + large if flag else i.index * 0
    return a, b, c


def test_scalars_arrive_in_their_own_width():
    assert_same_as_interpreted(scalars, np.zeros(5), np.float16(3), 0.1, 2**40, True)


@tk.kernel
def segment_matmuls(a, b, edges):
    out = tk.empty((edges.shape[0] - 1, a.shape[0], b.shape[1]))
    for s, m, n in tk.grid(edges.shape[0] - 1, tk.tiles(a.shape[0]), tk.tiles(b.shape[1])):
        acc = tk.zeros((m, n))
        for k in tk.tiles(edges[s], edges[s + 1]):
            acc += a.T[k, m].T @ b[k, n]
        out[s, m, n] = acc
    return out


def test_loop_bounds_may_be_loaded_and_neighbours_never_leak_in():
    a, b = np.ones((24, 300), np.float16, order="F"), np.ones((300, 16), np.float16)
    a[:, 200:], b[200:] = np.nan, np.inf
    got = segment_matmuls.on("sim")(a, b, np.array([0, 0, 1, 70, 200], np.int32))
    np.testing.assert_array_equal(got, np.broadcast_to(np.array([0, 1, 69, 130])[:, None, None], got.shape))


@tk.kernel
def shifted_copy(x, offsets):
    out = tk.zeros_like(x)
    for i in tk.grid(tk.tiles(x.shape[0])):
        tk.padded(out)[i + offsets[1]] = tk.padded(x)[i + offsets[0]]
    return out


def test_a_padded_index_that_data_puts_outside_reads_zero_and_drops_the_write():
    x, run = np.arange(1.0, 7, dtype=np.float32), shifted_copy.on("sim")
    assert run(x, np.array([-2, 0])).tolist() == [0, 0, 1, 2, 3, 4]
    assert run(x, np.array([1, 3])).tolist() == [0, 0, 0, 2, 3, 4]
    assert run(x, np.array([0, -5])).tolist() == [6, 0, 0, 0, 0, 0]
    assert not run(x, np.array([2**40, -(2**40)])).any()


@tk.kernel
def transposing_in_place(x, steps):
    for _ in range(steps):
        for b in tk.grid(x.shape[0]):
            x[b] = x[b].T + 1
            x[b] *= x[b].T


def test_threads_see_each_others_writes_to_global_memory():
    x, y = np.random.default_rng(0).integers(0, 3, (1, 2, 40, 40)).repeat(2, 0).astype(np.float32)
    transposing_in_place.on("sim")(x, 2)
    transposing_in_place.on("interpreter")(y, 2)
    np.testing.assert_array_equal(x, y)


@tk.kernel
def rotating(x):
    out = tk.empty_like(x)
    for m in tk.grid(tk.tiles(x.shape[0])):
        a, b, p, q = x[m], x[m] * 2, 1, 2
        for _ in range(x.shape[0] % 7):
            a, b, p, q = b, a + p, q, p + q
        out[m] = a - b * q
    return out


def test_carried_values_change_all_at_once():
    assert_same_as_interpreted(rotating, np.arange(40, dtype=np.float32))


@tk.kernel
def matrix_vector(a, v):
    out = tk.empty(a.shape[0])
    for m in tk.grid(tk.tiles(a.shape[0])):
        total = 0.0
        for k in tk.tiles(a.shape[1]):
            total += a[m, k] @ v[k]
        out[m] = total
    return out


def test_a_matmul_with_a_vector():
    a, v = np.random.default_rng(0).standard_normal((70, 300)).astype(np.float16), np.ones(300, np.float16)
    assert_close(matrix_vector.on("sim")(a, v), a.astype(np.float64).sum(1), "float32")
