"""Every kind of operand reaches the tensor cores, whichever way round it lies."""

import itertools

import numpy as np
import pytest
from codegen.common import arguments_for, assert_close, sampled, widened
from matmul import matmul

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.ir.dtypes import find_dtype

random = np.random.default_rng(0)


def on_tensor_cores(kernel, *arguments, arch="sm_90a", **constants):
    """The result, after checking it at the scheduled stage too."""
    strict = tk.kernel(kernel, strict=True)
    with sim.recording() as records:
        result = strict.on("sim", arch=arch)(*arguments, **constants)
    assert records[0].flops > 0
    assert_close(strict.on("interpreter", stage="scheduled", arch=arch)(*arguments, **constants), result)
    return result


@tk.kernel
def product(a, b, *, precision=None):
    return tk.matmul(a, b, precision=precision)


KINDS = ["i8 i8", "u8 i8", "e4m3 e4m3", "e5m2 e4m3", "f32 f32"]
BY_DEFAULT = [
    ("u8 i8", "CC", "sm_90a"),
    ("e5m2 e4m3", "FF", "sm_90a"),
    ("f32 f32", "CF", "sm_90a"),
    ("f32 f32", "FC", "sm_80"),
]


@pytest.mark.parametrize(
    "kinds, orders, arch",
    sampled(list(itertools.product(KINDS, ["CC", "CF", "FC", "FF"], ["sm_80", "sm_89", "sm_90a"])), BY_DEFAULT),
)
@pytest.mark.sampled(2)
def test_operands_that_the_tensor_cores_cannot_transpose(kinds, orders, arch):
    shapes, dtypes = [(80, 208), (208, 48)], [find_dtype(kind).dtype for kind in kinds.split()]
    a, b = (random.integers(0, 5, shape).astype(dtype, order=o) for shape, dtype, o in zip(shapes, dtypes, orders))
    result = on_tensor_cores(product, a, b, arch=arch, precision="tf32" if "f32" in kinds else None)
    np.testing.assert_array_equal(result, a.astype(np.float64) @ b.astype(np.float64))


@tk.kernel
def whole_batch(a, b):
    out = tk.empty((len(a), a.shape[1], b.shape[2]))
    for m in tk.grid(tk.tiles(a.shape[1])):
        out[:, m] = (a[:, m] @ b[:]).astype(a.dtype) @ b[:]
    return out


def test_a_batch_axis_that_a_tile_holds_whole():
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in [(3, 70, 32), (3, 32, 32)])
    assert_close(on_tensor_cores(whole_batch, a, b), a.astype(np.float64) @ b @ b)


@tk.kernel
def unpacked(x, w, *, dtype, skipped):
    out, weights = tk.empty((len(x), len(w))), tk.unpack(w, dtype)
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(len(w))):
        acc = tk.zeros((m, n))
        for k in tk.tiles(x.shape[1]):
            acc += x[m, k] @ weights[n, k + skipped].astype(x.dtype).T
        out[m, n] = acc
    return out


FORMATS = ["int2", "int3", "uint4", "int5", "uint6", "int7", "float4_e2m1fn", "float6_e3m2fn"]


@pytest.mark.parametrize("name, skipped", sampled(list(itertools.product(FORMATS, [0, 3])), [("int3", 0), ("int5", 3)]))
@pytest.mark.sampled(1)
def test_packed_weights_of_any_width_from_any_position(name, skipped):
    x, w = random.integers(-2, 3, (8, 203)).astype(np.float16), random.integers(0, 256, (70, 192), np.uint8)
    constants = {"dtype": getattr(tk, name), "skipped": skipped}
    np.testing.assert_array_equal(
        on_tensor_cores(unpacked, x, w, **constants), unpacked.on("interpreter")(x, w, **constants)
    )


@tk.kernel
def gathered(x, rows, w, *, length):
    out = tk.empty((x.shape[1], w.shape[1]))
    for n in tk.grid(tk.tiles(w.shape[1])):
        acc = tk.zeros((x.shape[1], n))
        for k in tk.tiles(length):
            acc += x[rows[k], :].T @ w[k, n]
        out[:, n] = acc
    return out


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_gathered_rows_are_copied_ahead_and_their_padding_is_zero(arch, binaries):
    x, w = random.integers(-2, 3, (50, 64)).astype(np.float16), random.integers(-2, 3, (400, 40)).astype(np.float16)
    x[0], rows = np.nan, random.integers(1, 50, 400)
    result = on_tensor_cores(gathered, x, rows, w, arch=arch, length=333)
    np.testing.assert_array_equal(result, x[rows[:333]].astype(np.float64).T @ w[:333])
    assert "cp.async.cg" in binaries[-1].ptx


@tk.kernel
def bytes_used_both_ways(x, y, w):
    out = tk.empty((len(x), len(w)), tk.int32)
    for n in tk.grid(tk.tiles(len(w))):
        out[:, n] = x[:, :] @ w[n, :].T + y[:, :] @ tk.unpack(w, tk.uint3)[n, :].astype(tk.uint8).T
    return out


def test_bytes_that_are_unpacked_and_also_multiplied():
    x, y, w = (random.integers(0, 256, shape, np.uint8) for shape in [(64, 96), (64, 256), (64, 96)])
    np.testing.assert_array_equal(
        on_tensor_cores(bytes_used_both_ways, x, y, w), bytes_used_both_ways.on("interpreter")(x, y, w)
    )


@tk.kernel
def wrapped_rows(a, b, rows):
    out = tk.empty((len(rows), len(rows)))
    for m, n in tk.grid(tk.tiles(len(rows)), tk.tiles(len(rows))):
        total = tk.zeros((m, n))
        for k in tk.tiles(128):
            total += a[rows[m][:, None], k.index % 64] @ b[rows[n][:, None], k.index % 64].T
        out[m, n] = total
    return out


def test_gathers_whose_runs_show_only_once_tiles_have_sizes():
    a, b = arguments_for("f16[40, 64], f16[40, 64]", {})
    rows = np.random.default_rng(0).integers(40, size=72)
    wide_a, wide_b = widened([a[rows], b[rows]])
    assert_close(wrapped_rows.on("sim")(a, b, rows), 2 * wide_a @ wide_b.T)


def test_three_warpgroups_split_a_matmul_that_is_too_wide_for_their_first_registers():
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((192, 32), (32, 224)))
    schedule = {"tiles": {"m": 192, "n": 224, "k": 32}, "warps": 12, "products": ["rows"], "staging": 0}
    assert_close(matmul.on("sim", schedule=schedule)(a, b), a.astype(np.float32) @ b)
