"""What the CPU's tests share: random arrays, a comparison with the interpreter, and arrays that end at guard pages."""

import ctypes
import mmap
import subprocess

import numpy as np
import pytest
from support import require_program

import tkdsl as tk
from tkdsl.backends.cpu.compiler import compile_program
from tkdsl.backends.cpu.llvm.native import X86_LEVELS, host
from tkdsl.lowering.cpu.passes import plan_for_cpu
from tkdsl.lowering.cpu.targets import Machine

# None is the host with all its features; the others are the narrower vector units that it can stand in for.
ARCHES = [None, *(name for name in ("avx2", "sse2") if all(map(host().has, X86_LEVELS[name][1].split())))]
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest value
WILD = [-(2**63), -(2**40), -41, -3, 0, 5, 60, 99, 100, 2**31, 2**62, 2**63 - 20, 2**63 - 1]


def sample(usual, every):
    """Parameters: the usual ones, and the rest for `pytest -m thorough`."""
    rest = [case if isinstance(case, tuple) else (case,) for case in every if case not in usual]
    return [*usual, *(pytest.param(*case, marks=pytest.mark.thorough) for case in rest)]


def random(shape, dtype=np.float32, seed=0):
    generator, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "b":
        return generator.random(shape) < 0.5
    if dtype.kind in "iu":
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return generator.standard_normal(shape).astype(dtype)


def assert_close(got, expected, rounded_to=None):
    """`rounded_to` names the narrowest dtype that the program passes through, if that is not the result's."""
    if isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(got, expected)
        return
    wide = expected.astype(np.float64)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=1e-30)
    np.testing.assert_allclose(
        got.astype(np.float64), wide, rtol=0, atol=TOLERANCES[rounded_to or got.dtype.name] * largest
    )


def agrees(kernel, *args, arch=None, schedule=None, **constants):
    """The CPU runs on guarded copies of the arguments; what it returns and writes must match the interpreter."""
    kernel = kernel if isinstance(kernel, tk.Kernel) else tk.kernel(kernel)
    ours = [guarded(x) if isinstance(x, np.ndarray) else x for x in args]
    theirs = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    got = kernel.on("cpu", arch=arch, schedule=schedule)(*ours, **constants)
    expected = kernel.on("interpreter")(*theirs, **constants)
    assert (got is None) == (expected is None)
    for pair in [(got, expected), *zip(ours, theirs)]:
        if isinstance(pair[1], np.ndarray | tuple):
            assert_close(*pair)
    return got


def planned(function, *args):
    variant = tk.kernel(function)._prepare(args, {})[0]
    return plan_for_cpu(variant.function, variant.formals.assumptions, host())


def disassembled(folder, level, kernel, *args):
    """For one of `X86_LEVELS`, whatever the host has."""
    cpu, features = X86_LEVELS[level]
    features = ",".join(f"+{feature}" for feature in features.split())
    machine = Machine("x86_64-unknown-linux-gnu", cpu, features, 32 << 10, 1 << 20, 2)
    variant = kernel._prepare(args, {})[0]
    (folder / "kernel.o").write_bytes(
        compile_program(variant.function, variant.formals.assumptions, machine).machine_code
    )
    return subprocess.check_output([require_program("objdump"), "-d", folder / "kernel.o"], text=True)


def guarded(array, at_start=False):
    """A copy in the same axis order, whose last (or first) byte lies against a page that cannot be touched."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE if at_start else (pages + 1) * mmap.PAGESIZE - array.nbytes
    order = np.argsort(array.strides, kind="stable")[::-1]
    flat = memory[start : start + array.nbytes].view(array.dtype)
    copy = flat.reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))
    copy[...] = array
    return copy
