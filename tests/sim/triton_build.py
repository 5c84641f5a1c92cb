"""Compile a Triton or Gluon kernel ahead of time, with no GPU, into a launch for the simulator."""

import re
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import triton
from sim.case import Case
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from tkdsl.backends import sim


@dataclass
class Descriptor:
    """A host tensor descriptor. It expands to a tensor map, then int32 sizes, then int64 strides in elements."""

    array: np.ndarray
    block: tuple
    layout: object = None  # of the box in shared memory, which Gluon needs


DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "i8": np.int8,
    "u8": np.uint8,
    "i64": np.int64,
    "i32": np.int32,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
NAMES = {np.dtype(v): k for k, v in DTYPES.items()}


def build(kernel, arch, values, constants, grid, out, expected, atol, **options):
    signature, attrs = {}, {}
    for i, (name, v) in enumerate(zip(kernel.arg_names, values)):
        if isinstance(v, Descriptor):
            layout = f",{v.layout!r}" if v.layout else ""
            signature[name] = f"tensordesc<{NAMES[v.array.dtype]}{list(v.block)}{layout}>"
        else:
            signature[name] = ("*" if isinstance(v, np.ndarray) else "") + NAMES[v.dtype]
            if isinstance(v, np.ndarray) or (v.dtype == np.int32 and v % 16 == 0):
                attrs[(i,)] = [["tt.divisibility", 16]]  # without it: no cp.async, no vector access
    signature.update(dict.fromkeys(constants, "constexpr"))
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    with mock.patch.object(CUDABackend, "make_cubin", return_value=b""):  # only the PTX is needed
        compiled = triton.compile(
            source(kernel, signature, constants, attrs),
            target=GPUTarget("cuda", arch, 32),
            options=dict(options, enable_fp_fusion=True),
        )
    meta, ptx = compiled.metadata, compiled.asm["ptx"]
    assert meta.global_scratch_size == 0 and meta.profile_scratch_size == 0
    args, maps = [], iter(meta.tensordesc_meta or ())
    for v in values:
        if isinstance(v, Descriptor):
            m, x = next(maps), v.array  # the box is the compiler's choice, not v.block
            args.append(sim.TensorMap(x, tuple(m["block_size"]), (0, 32, 64, 128)[m["swizzle"]]))
            args += [np.int32(s) for s in x.shape] + [np.int64(s // x.itemsize) for s in x.strides]
        else:
            args.append(v)
    block = int(re.search(r"\.reqntid (\d+)", ptx)[1])
    assert block == 32 * meta.num_warps
    grid = (grid[0] * meta.num_ctas, *grid[1:], 1, 1)[:3]
    args += [None, None]  # the global and profiling scratch pointers
    return Case(ptx, meta.name, grid, block, meta.shared, args, out, expected, atol, meta.num_ctas)
