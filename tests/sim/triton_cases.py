"""Calibration cases: the Triton kernels compiled ahead of time, with no GPU, and what NumPy says they must give."""

import re
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from sim import triton_kernels as kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from tkdsl.backends import sim


@dataclass
class Case:
    ptx: str
    entry: str
    grid: tuple
    block: int
    shared: int  # dynamic shared bytes
    args: list
    out: np.ndarray  # written by the kernel; starts poisoned
    expected: np.ndarray
    atol: float
    cluster: int = 1

    def check(self):
        sim.launch(self.ptx, self.entry, self.grid, (self.block,), self.args, self.shared, (self.cluster,))
        np.testing.assert_allclose(self.out.astype(np.float64), self.expected, atol=self.atol, rtol=0)


@dataclass
class Desc:
    """A host tensor descriptor. It expands to a tensor map, then int32 sizes, then int64 strides in elements."""

    array: np.ndarray
    block: tuple


DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "i8": np.int8,
    "i32": np.int32,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
NAMES = {np.dtype(v): k for k, v in DTYPES.items()}


def build(kernel, arch, values, constants, grid, out, expected, atol, source=ASTSource, desc_suffix=None, **options):
    signature, attrs = {}, {}
    for i, (name, v) in enumerate(zip(kernel.arg_names, values)):
        if isinstance(v, Desc):
            layout = "," + desc_suffix[name] if desc_suffix else ""
            signature[name] = f"tensordesc<{NAMES[v.array.dtype]}{list(v.block)}{layout}>"
        else:
            signature[name] = ("*" if isinstance(v, np.ndarray) else "") + NAMES[v.dtype]
            if isinstance(v, np.ndarray) or (v.dtype == np.int32 and v % 16 == 0):
                attrs[(i,)] = [["tt.divisibility", 16]]  # without it: no cp.async, no vector access
    signature.update(dict.fromkeys(constants, "constexpr"))
    compiled = triton.compile(
        source(kernel, signature, constants, attrs),
        target=GPUTarget("cuda", arch, 32),
        options=dict(options, enable_fp_fusion=True),
    )
    meta, ptx = compiled.metadata, compiled.asm["ptx"]
    assert meta.global_scratch_size == 0 and meta.profile_scratch_size == 0
    args, maps = [], iter(meta.tensordesc_meta or ())
    for v in values:
        if isinstance(v, Desc):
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


def operands(M, N, K, dtype, a_kmajor, b_kmajor, out_dtype):
    """Small integers: every product and sum is exact, so the comparison is equality."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (M, K)), rng.integers(-3, 4, (K, N))
    stored = [np.ascontiguousarray(x).astype(DTYPES[dtype]) for x in (a if a_kmajor else a.T, b.T if b_kmajor else b)]
    out_dtype = out_dtype or {"i8": "i32", "fp16": "fp16"}.get(dtype, "fp32")
    return *stored, np.full((M, N), 12345, DTYPES[out_dtype]), (a @ b).astype(np.float64)


def matmul_ptr(
    arch=80, dtype="fp16", shape=(256, 256, 256), tile=(128, 128, 32), a_kmajor=True, b_kmajor=False, acc=None, warps=4
):
    """Pointer matmul. sm_80: cp.async + ldmatrix + mma.sync. sm_90: cp.async + wgmma, no TMA."""
    (M, N, K), (BM, BN, BK) = shape, tile
    a, b, c, want = operands(M, N, K, dtype, a_kmajor, b_kmajor, None)
    constants = {
        "BM": BM,
        "BN": BN,
        "BK": BK,
        "A_KMAJOR": a_kmajor,
        "B_KMAJOR": b_kmajor,
        "ACC": acc or (tl.int32 if dtype == "i8" else tl.float32),
    }
    return build(
        kernels.matmul_ptr_kernel,
        arch,
        [a, b, c, *map(np.int32, shape)],
        constants,
        (-(-M // BM), -(-N // BN)),
        c,
        want,
        0,
        num_warps=warps,
        num_stages=3,
    )


def matmul_tma(
    dtype="fp16",
    shape=(256, 256, 256),
    tile=(128, 128, 64),
    a_kmajor=True,
    b_kmajor=True,
    ws=False,
    warps=4,
    stages=3,
    twist=False,
):
    """sm_90 TMA + wgmma. An operand's swizzle is its tile's inner extent in bytes, capped at 128.

    twist (square shapes only) computes (2A @ B).T: A goes through registers and the store transposes.
    """
    (M, N, K), (BM, BN, BK) = shape, tile
    a, b, c, want = operands(M, N, K, dtype, a_kmajor, b_kmajor, None)
    values = [
        Desc(a, (BM, BK) if a_kmajor else (BK, BM)),
        Desc(b, (BN, BK) if b_kmajor else (BK, BN)),
        Desc(c, (BM, BN)),
        np.int32(K),
    ]
    constants = {
        "BM": BM,
        "BN": BN,
        "BK": BK,
        "A_KMAJOR": a_kmajor,
        "B_KMAJOR": b_kmajor,
        "ACC": tl.int32 if dtype == "i8" else tl.float32,
        "WS": ws,
        "TWIST": twist,
    }
    want = 2 * want.T if twist else want
    return build(
        kernels.matmul_tma_kernel,
        90,
        values,
        constants,
        (-(-M // BM), -(-N // BN)),
        c,
        want,
        0,
        num_warps=warps,
        num_stages=stages,
    )


def attention(T=256, D=64, BM=128, BN=64):
    """sm_90 flash attention forward, one head; the second product takes A from registers."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((T, D)).astype(np.float16) for _ in range(3))
    o = np.full((T, D), np.nan, np.float16)
    s = q.astype(np.float64) @ k.astype(np.float64).T / np.sqrt(D)
    p = np.exp(s - s.max(1, keepdims=True))
    values = [
        Desc(q, (BM, D)),
        Desc(k, (BN, D)),
        Desc(v, (BN, D)),
        Desc(o, (BM, D)),
        np.float32(np.log2(np.e) / np.sqrt(D)),
        np.int32(T),
    ]
    return build(
        kernels.attention_kernel,
        90,
        values,
        {"BM": BM, "BN": BN, "D": D},
        (T // BM,),
        o,
        p / p.sum(1, keepdims=True) @ v.astype(np.float64),
        1e-3,
        num_warps=8,
        num_stages=2,
    )


def softmax(rows=16, N=1000, arch=80):
    """Row softmax: masked accesses, shuffles and a reduction through shared memory."""
    x = np.random.default_rng(0).standard_normal((rows, N)).astype(np.float32)
    y = np.full_like(x, np.nan)
    e = np.exp(x.astype(np.float64))
    return build(
        kernels.softmax_kernel,
        arch,
        [x, y, np.int32(N)],
        {"BLOCK": triton.next_power_of_2(N)},
        (rows,),
        y,
        e / e.sum(1, keepdims=True),
        1e-7,
        num_warps=4,
    )


def box(shape, block, at, store=False):
    """A TMA load or store whose box hangs over the far edges of a strided view."""
    rng = np.random.default_rng(0)
    whole = rng.integers(1, 2000, [size + 8 for size in shape]).astype(np.float16)
    view, flat = whole[tuple(map(slice, shape))], rng.integers(1, 2000, block).astype(np.float16)
    inside = view[tuple(slice(start, start + side) for start, side in zip(at, block))]
    within_box = tuple(map(slice, inside.shape))
    if store:
        out, want = whole, whole.copy()
        want[tuple(slice(start, start + size) for start, size in zip(at, inside.shape))] = flat[within_box]
    else:
        out, want = flat, np.zeros(block)
        want[within_box] = inside
    constants = {"AT": at, "SIZE": flat.size, "STORE": store}
    return build(kernels.box_kernel, 90, [Desc(view, block), flat], constants, (1,), out, want, 0, num_warps=4)


def reuse():
    out, layout = np.full((32, 64), np.nan, np.float16), repr(gl.NVMMASharedLayout(128, 16))
    want = np.arange(out.size).reshape(out.shape)
    return build(
        kernels.reuse_kernel,
        90,
        [Desc(out, (16, 64))],
        {},
        (1,),
        out,
        want,
        0,
        GluonASTSource,
        {"out": layout},
        num_warps=4,
    )


def relayout(matrices=1, trans=False, store=False, asynchronous=False):
    """Gluon: ldmatrix or stmatrix on one side of a tile, and ordinary accesses or cp.async on the other."""
    columns = 8 * matrices
    x = np.random.default_rng(0).integers(1, 2000, (32, columns)).astype(np.float16)
    out = np.full_like(x, np.nan)
    bases = [[0, 1], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    bases = [base[::-1] for base in bases] if trans else bases
    more = [[0, 8 << bit] for bit in range(matrices.bit_length() - 1)]
    fragment = gl.DistributedLinearLayout(bases[:1] + more, bases[1:], [[8, 0], [16, 0]], [], [32, columns])
    plain = gl.BlockedLayout([1, 2 * matrices], [16, 2], [2, 2], [1, 0])
    first, second = (fragment, plain) if store else (plain, fragment)
    constants = {"FIRST": first, "SECOND": second, "COLUMNS": columns, "ASYNC": asynchronous}
    return build(kernels.relayout_kernel, 90, [x, out], constants, (1,), out, x, 0, GluonASTSource, num_warps=4)


def staged(swizzle=0, b_kmajor=True, size=128, acc=gl.float32):
    """Gluon: any swizzle including none, and scale-d = false on the first wgmma."""
    a, b, c, want = operands(size, size, size, "fp16", True, b_kmajor, None)
    shared = gl.NVMMASharedLayout(swizzle, 16)
    if not swizzle:  # wgmma wants 8x8 blocks stored whole, which is not TMA's unswizzled order
        low, high = [1, 2, 4], [1 << i for i in range(3, size.bit_length() - 1)]
        shared = gl.SharedLinearLayout(
            [base for part in (low, high) for base in [[0, i] for i in part] + [[i, 0] for i in part]]
        )
    constants = {"SHARED": shared, "B_KMAJOR": b_kmajor, "SIZE": size, "ACC": acc}
    return build(kernels.staged_kernel, 90, [a, b, c], constants, (1,), c, want, 0, GluonASTSource, num_warps=4)


def tma_read(swizzle=128, at=(-8, 40), multicast=False):
    """Gluon: a 64x64 tile that hangs over two edges of the tensor, optionally multicast to two CTAs."""
    x = np.random.default_rng(0).integers(1, 2000, (80, 96)).astype(np.float16)
    out = np.full((64, 64), np.nan, np.float16)
    want = np.pad(x, 64)[64 + at[0] : 128 + at[0], 64 + at[1] : 128 + at[1]]
    layout = gl.NVMMASharedLayout(swizzle, 16, cga_layout=[[0, 0]] if multicast else [])
    return build(
        kernels.tma_read_kernel,
        90,
        [Desc(x, (64, 64)), out, *map(np.int32, at)],
        {"CGA": multicast},
        (1,),
        out,
        want,
        0,
        GluonASTSource,
        {"src": repr(layout)},
        num_warps=4,
        num_ctas=1 + multicast,
    )


BOXES = {
    1: ((200,), (128,), (136,)),
    4: ((3, 5, 6, 40), (2, 4, 4, 32), (2, 2, 1, 16)),
    5: ((3, 2, 5, 3, 24), (2, 2, 4, 2, 16), (1, 1, 2, 2, 16)),
}

CASES = {
    "sm80_f16": matmul_ptr,
    "sm80_f16_bk": partial(matmul_ptr, b_kmajor=True),
    "sm80_f16_ragged": partial(matmul_ptr, shape=(144, 80, 112)),
    "sm80_f16_acc16": partial(matmul_ptr, acc=tl.float16, shape=(128, 128, 128)),
    "sm80_bf16": partial(matmul_ptr, dtype="bf16", shape=(128, 128, 128)),
    "sm80_tf32": partial(matmul_ptr, dtype="fp32", shape=(128, 128, 128)),
    "sm80_i8": partial(matmul_ptr, dtype="i8", shape=(128, 128, 256), tile=(128, 128, 64), b_kmajor=True),
    "sm89_e4m3": partial(matmul_ptr, 89, "fp8e4nv", (128, 128, 256), (128, 128, 64), b_kmajor=True),
    "sm90_ptr": partial(matmul_ptr, 90, tile=(128, 128, 64)),
    "sm90_ptr_k32": partial(matmul_ptr, 90, tile=(128, 32, 32)),
    "sm90_ptr_k16": partial(matmul_ptr, 90, shape=(128, 32, 128), tile=(128, 16, 16)),
    "tma_k128": matmul_tma,
    "tma_k64": partial(matmul_tma, tile=(128, 128, 32)),
    "tma_k32": partial(matmul_tma, tile=(128, 128, 16)),
    "tma_n128": partial(matmul_tma, b_kmajor=False),
    "tma_n64": partial(matmul_tma, b_kmajor=False, tile=(128, 32, 32), shape=(128, 64, 256)),
    "tma_n32": partial(matmul_tma, b_kmajor=False, tile=(128, 16, 16), shape=(128, 32, 256)),
    "tma_m128": partial(matmul_tma, a_kmajor=False, b_kmajor=False),
    "tma_wide": partial(matmul_tma, b_kmajor=False, tile=(128, 256, 128), warps=8, stages=2),
    "tma_ragged": partial(matmul_tma, shape=(200, 136, 168)),
    "tma_bf16": partial(matmul_tma, "bf16", (128, 128, 256)),
    "tma_tf32": partial(matmul_tma, "fp32", (128, 128, 128), (128, 128, 32)),
    "tma_i8": partial(matmul_tma, "i8", (128, 128, 512), (128, 128, 128)),
    "tma_e4m3": partial(matmul_tma, "fp8e4nv", (128, 128, 512), (128, 128, 128)),
    **{
        f"tma_twist_{d}": partial(matmul_tma, d, (128, 128, 128), (128, 128, k), twist=True)
        for d, k in (("fp16", 64), ("fp32", 32), ("i8", 64))
    },
    # Triton 3.9 specialises only with 4 warps, and fails to compile host descriptors once it splits the tile.
    "tma_ws": partial(matmul_tma, ws=True, tile=(64, 64, 64)),
    "tma_ws_n": partial(matmul_tma, ws=True, tile=(64, 64, 64), b_kmajor=False, shape=(128, 64, 512)),
    **{f"staged_{'k' if k else 'n'}{s}": partial(staged, s, k) for k in (True, False) for s in (0, 32, 64, 128)},
    **{f"read_{s}": partial(tma_read, s) for s in (0, 32, 64, 128)},
    "read_multicast": partial(tma_read, multicast=True),
    "read_3d": partial(box, (3, 24, 80), (2, 16, 64), (1, 3, 8)),
    **{f"read_{rank}d": partial(box, *geometry) for rank, geometry in BOXES.items()},
    **{f"write_{rank}d": partial(box, *geometry, store=True) for rank, geometry in BOXES.items()},
    "write_reusing": reuse,
    "staged_acc16": partial(staged, 128, size=64, acc=gl.float16),
    **{
        f"{name}_x{count}{'_trans' * trans}": partial(relayout, count, trans, store)
        for store, name in enumerate(("ldmatrix", "stmatrix"))
        for count in (1, 2)
        for trans in (False, True)
    },
    "copy_to_mbarrier": partial(relayout, 4, asynchronous=True),
    "attention": attention,
    "softmax": softmax,
}
