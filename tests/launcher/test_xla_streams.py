"""A kernel that JAX has lowered for CUDA. XLA's runtime is a mock, which calls the real handler."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import require, require_program, thorough

import tkdsl as tk

jax = require("jax")
STREAM = 0x7F12_3456_7890


@pytest.fixture(scope="session")
def xla(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("xla") / "xla.so", Path(__file__).with_name("xla_frames.cpp")
    options = "-shared", "-fPIC", "-fpermissive", "-w", f"-I{jax.ffi.include_dir()}"
    subprocess.run([require_program("c++"), *options, source, "-o", path], check=True)
    execute = ctypes.CDLL(path).execute
    execute.restype = ctypes.c_char_p
    execute.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int
    return execute


@pytest.fixture
def run(gpu, xla):
    """Gives the custom call's error, and all its results."""
    from tkdsl.jax.handler import handler

    def run(function, *operands, device=0):
        text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        ((key, types),) = re.findall(r"custom_call @tkdsl.*key = (\d+).* -> (.*)", text)
        dtypes = {"f32": np.float32, "bf16": tk.bfloat16, "ui8": np.uint8}
        shapes = [type.split("x") for type in re.findall(r"tensor<(\w+)>", types)]
        results = [np.zeros(tuple(map(int, shape)), dtypes[dtype]) for *shape, dtype in shapes]
        addresses = np.uint64([gpu.hold(x, device).ctypes.data for x in (*operands, *results)])
        gpu.contexts.append(gpu.primary[device])
        return xla(handler(), int(key), STREAM, addresses.ctypes.data, len(operands), len(addresses)), results

    return run


@pytest.mark.parametrize("device", [1, thorough(0)])
def test_every_launch_is_on_the_stream_and_the_buffers_of_xla(gpu, run, device):
    @tk.kernel
    def reversed_sums(x, scale):
        sums, out = tk.empty_like(x), tk.empty_like(x)
        for t in tk.grid(tk.tiles(len(x))):
            sums[t] = x[t] + 1
        for t in tk.grid(tk.tiles(len(x))):
            out[t] = sums[len(x) - 1 - t.index] * scale
        return out

    x = np.arange(64, dtype=np.float32)
    error, (out, temporary) = run(lambda x: reversed_sums(x, 0.5), x, device=device)
    assert error is None and out.tolist() == ((x[::-1] + 1) / 2).tolist()
    assert temporary.view(np.float32).tolist() == (x + 1).tolist()
    assert gpu.history == [("load", device), ("launch", STREAM), ("launch", STREAM)]


@pytest.mark.thorough
def test_a_mapped_matmul_in_bfloat16_is_one_launch(gpu, run):
    x, w = (np.random.default_rng(0).integers(-2, 3, shape).astype(tk.bfloat16) for shape in [(64, 64), (64, 64)])
    error, (out,) = run(jax.vmap(tk.kernel(lambda x, w: x @ w), (0, None)), x, w)
    assert error is None and len(gpu.launches) == 1
    np.testing.assert_array_equal(out, x.astype(np.float32) @ w.astype(np.float32))


def test_the_drivers_error_reaches_xla(gpu, run):
    gpu.failures["cuLaunchKernel"] = "CUDA_ERROR_ILLEGAL_ADDRESS"
    error, _ = run(tk.kernel(lambda x: x + 1), np.ones(8, np.float32))
    assert re.match(rb"BackendError: .*CUDA_ERROR_ILLEGAL_ADDRESS", error)
