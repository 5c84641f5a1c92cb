"""Calibration cases: the Triton kernels, and what NumPy says they must give."""

from functools import partial

import numpy as np
import triton
import triton.language as tl
from sim import triton_kernels as kernels
from sim.triton_build import DTYPES, Descriptor, build
from triton.experimental.gluon import language as gl


def operands(M, N, K, dtype, a_kmajor, b_kmajor, out_dtype=None):
    """Small integers: every product and sum is exact, so the comparison is equality. `dtype` may be "A*B"."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (M, K)), rng.integers(-3, 4, (K, N))
    laid_out = a if a_kmajor else a.T, b.T if b_kmajor else b
    stored = [np.ascontiguousarray(x).astype(DTYPES[name]) for x, name in zip(laid_out, dtype.split("*") * 2)]
    out_dtype = out_dtype or {"i8": "i32", "fp16": "fp16"}.get(dtype, "fp32")
    return *stored, np.full((M, N), 12345, DTYPES[out_dtype]), (a @ b).astype(np.float64)


def matmul_ptr(
    arch=80, dtype="fp16", shape=(256, 256, 256), tile=(128, 128, 32), a_kmajor=True, b_kmajor=False, acc=None, warps=4
):
    """Pointer matmul. sm_80: cp.async + ldmatrix + mma.sync. sm_90: cp.async + wgmma, no TMA."""
    (M, N, K), (BM, BN, BK) = shape, tile
    a, b, c, want = operands(M, N, K, dtype, a_kmajor, b_kmajor)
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
    arch=90,
):
    """sm_90 TMA + wgmma. An operand's swizzle is its tile's inner extent in bytes, capped at 128.

    twist (square shapes only) computes (2A @ B).T: A goes through registers and the store transposes.
    """
    (M, N, K), (BM, BN, BK) = shape, tile
    a, b, c, want = operands(M, N, K, dtype, a_kmajor, b_kmajor)
    values = [
        Descriptor(a, (BM, BK) if a_kmajor else (BK, BM)),
        Descriptor(b, (BN, BK) if b_kmajor else (BK, BN)),
        Descriptor(c, (BM, BN)),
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
        arch,
        values,
        constants,
        (-(-M // BM), -(-N // BN)),
        c,
        want,
        0,
        num_warps=warps,
        num_stages=stages,
    )


def attention(T=256, D=64, BM=128, BN=64, arch=90):
    """Flash attention forward, one head; the second matmul takes A from registers, or from tensor memory."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((T, D)).astype(np.float16) for _ in range(3))
    o = np.full((T, D), np.nan, np.float16)
    s = q.astype(np.float64) @ k.astype(np.float64).T / np.sqrt(D)
    p = np.exp(s - s.max(1, keepdims=True))
    values = [
        Descriptor(q, (BM, D)),
        Descriptor(k, (BN, D)),
        Descriptor(v, (BN, D)),
        Descriptor(o, (BM, D)),
        np.float32(np.log2(np.e) / np.sqrt(D)),
        np.int32(T),
    ]
    return build(
        kernels.attention_kernel,
        arch,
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
    )


def box(shape, block, at, store=False, dtype="fp16"):
    """A TMA load or store whose box hangs over the far edges of a strided view."""
    rng = np.random.default_rng(0)
    whole = rng.integers(1, 2000, [size + 8 for size in shape]).astype(DTYPES[dtype])
    view, flat = whole[tuple(map(slice, shape))], rng.integers(1, 2000, block).astype(DTYPES[dtype])
    inside = view[tuple(slice(start, start + side) for start, side in zip(at, block))]
    within_box = tuple(map(slice, inside.shape))
    if store:
        out, want = whole, whole.copy()
        want[tuple(slice(start, start + size) for start, size in zip(at, inside.shape))] = flat[within_box]
    else:
        out, want = flat, np.zeros(block)
        want[within_box] = inside
    constants = {"AT": at, "SIZE": flat.size, "STORE": store}
    return build(kernels.box_kernel, 90, [Descriptor(view, block), flat], constants, (1,), out, want, 0)


def box_sum(shape, block, at):
    """TMA reductions into a box that hangs over the far edges of its array."""
    rng = np.random.default_rng(0)
    out, terms = (rng.integers(-99, 100, size).astype(np.float32) for size in (shape, (3, *block)))
    want = out.copy()
    inside = want[tuple(slice(start, start + side) for start, side in zip(at, block))]
    inside += terms.sum(0)[tuple(map(slice, inside.shape))]
    constants = {"AT": at, "SIZE": terms[0].size}
    return build(kernels.box_sum_kernel, 90, [Descriptor(out, block), terms], constants, (3,), out, want, 0)


def reuse():
    out, layout = np.full((32, 64), np.nan, np.float16), gl.NVMMASharedLayout(128, 16)
    want = np.arange(out.size).reshape(out.shape)
    return build(kernels.reuse_kernel, 90, [Descriptor(out, (16, 64), layout)], {}, (1,), out, want, 0)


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
    return build(kernels.relayout_kernel, 90, [x, out], constants, (1,), out, x, 0)


def staged(swizzle=0, b_kmajor=True, size=128, acc=gl.float32):
    """Gluon: any swizzle including none, and scale-d = false on the first wgmma."""
    a, b, c, want = operands(size, size, size, "fp16", True, b_kmajor)
    shared = gl.NVMMASharedLayout(swizzle, 16)
    if not swizzle:  # wgmma wants 8x8 blocks stored whole, which is not TMA's unswizzled order
        low, high = [1, 2, 4], [1 << i for i in range(3, size.bit_length() - 1)]
        shared = gl.SharedLinearLayout(
            [base for part in (low, high) for base in [[0, i] for i in part] + [[i, 0] for i in part]]
        )
    constants = {"SHARED": shared, "B_KMAJOR": b_kmajor, "SIZE": size, "ACC": acc}
    return build(kernels.staged_kernel, 90, [a, b, c], constants, (1,), c, want, 0)


def tma_read(swizzle=128, at=(-8, 40), multicast=False):
    """Gluon: a 64x64 tile that hangs over two edges of the tensor, optionally multicast to two CTAs."""
    x = np.random.default_rng(0).integers(1, 2000, (80, 96)).astype(np.float16)
    out = np.full((64, 64), np.nan, np.float16)
    want = np.pad(x, 64)[64 + at[0] : 128 + at[0], 64 + at[1] : 128 + at[1]]
    layout = gl.NVMMASharedLayout(swizzle, 16, cga_layout=[[0, 0]] if multicast else [])
    return build(
        kernels.tma_read_kernel,
        90,
        [Descriptor(x, (64, 64), layout), out, *map(np.int32, at)],
        {"CGA": multicast},
        (1,),
        out,
        want,
        0,
        num_ctas=1 + multicast,
    )


def banked(swizzle):
    x = np.random.default_rng(0).integers(1, 2000, (32, 64)).astype(np.float16)
    values = [x, np.zeros_like(x), np.zeros(1, np.int32)]
    constants = {"SHARED": gl.SwizzledSharedLayout(*swizzle, [1, 0])}
    return build(kernels.banked_kernel, 80, values, constants, (1,), values[1], x, 0)


def warp_mma(arch, dtype):
    a, b, c, want = operands(32, 32, 64, dtype, True, False, "i32" if dtype == "i8" else "fp32")
    constants = {"DEPTH": 64, "RUN": 4 // a.itemsize, "ACC": gl.int32 if dtype == "i8" else gl.float32}
    return build(kernels.warp_mma_kernel, arch, [a, b, c], constants, (1,), c, want, 0)


def conversions(arch, fp8):
    """Multiples of 1/16, whose squares are exact in float32, so fused and unfused arithmetic round alike."""
    rng, out = np.random.default_rng(0), np.full((10, 1024), np.nan, np.float32)
    inputs = [(rng.integers(-255, 256, 1024) / 16).astype(DTYPES[name]) for name in ("fp32", "fp16", "bf16")]
    x, y, z = (each.astype(float) for each in inputs)
    want = [each.astype(DTYPES[fp8]) for each in (x, y, z)]
    want += [np.maximum((y * y - y).astype(np.float16), -y), (z * z + z).astype(DTYPES["bf16"])]
    differences = (y - x).astype(np.float16), (z - x).astype(DTYPES["bf16"])
    products = (2 * y * x).astype(np.float16), (2 * z * x).astype(DTYPES["bf16"])
    want = np.array([*want, np.max([x * x + x, y, z], 0), *differences, *products], float)
    return build(kernels.conversion_kernel, arch, [*inputs, out], {"FP8": tl.dtype(fp8)}, (1,), out, want, 0)


def exchanges(arch):
    x, out = np.random.default_rng(0).integers(0, 512, 512, np.int32), np.zeros((5, 512), np.int32)
    want = [x.cumsum(), np.sort(x), np.bincount(x, minlength=512), x[::-1], x.reshape(4, 16, 8).mT.ravel()]
    return build(kernels.exchange_kernel, arch, [x, out], {}, (1,), out, np.array(want), 0)


def atomics(arch, dtype):
    x = np.random.default_rng(0).integers(-9, 10, (3, 256)).astype(DTYPES[dtype])
    out, wide = np.zeros_like(x), x.itemsize > 2
    want = [x.sum(0), x.max(0, initial=0) * wide, x.min(0, initial=0) * wide]
    return build(kernels.atomic_kernel, arch, [x, out], {}, (3,), out, np.array(want, float), 0)


def old_values(dtype):
    x, cells = np.random.default_rng(0).integers(-9, 10, (2, 128)).astype(DTYPES[dtype])
    out, raised = np.zeros((6, 128), x.dtype), np.maximum(cells + x, 2 * x)
    want = np.array([cells, cells + x, raised, np.minimum(raised, x + 4), x, np.where(x >= 0, x - 20, x)], float)
    return build(kernels.old_values_kernel, 90, [x.copy(), cells.copy(), out], {}, (1,), out, want, 0)


def locked_sum():
    x, out = np.random.default_rng(0).integers(-9, 10, (3, 256), np.int32), np.zeros(256, np.int32)
    return build(kernels.locked_sum_kernel, 80, [x, out, np.zeros(1, np.int32)], {}, (3,), out, x.sum(0), 0)


def remote_arrival():
    out = np.zeros(256, np.int32)
    return build(kernels.remote_arrival_kernel, 90, [out], {}, (1,), out, np.arange(256), 0, num_ctas=2)


SMALL = {"shape": (64, 64, 256), "tile": (64, 64, 64), "b_kmajor": True}
MMA_TYPES = ("fp16", "bf16", "fp32", "i8", "fp8e4nv*fp8e5", "fp8e5*fp8e4nv")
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
    "tma_ws": partial(matmul_tma, ws=True, tile=(64, 64, 64), shape=(128, 64, 256)),
    "tma_ws_n": partial(matmul_tma, ws=True, tile=(64, 64, 64), b_kmajor=False, shape=(128, 64, 512)),
    **{f"staged_{'k' if k else 'n'}{s}": partial(staged, s, k) for k in (True, False) for s in (0, 32, 64, 128)},
    **{f"read_{s}": partial(tma_read, s) for s in (0, 32, 64, 128)},
    "read_multicast": partial(tma_read, multicast=True),
    "read_3d": partial(box, (3, 24, 80), (2, 16, 64), (1, 3, 8)),
    **{f"read_{rank}d": partial(box, *geometry) for rank, geometry in BOXES.items()},
    **{f"write_{rank}d": partial(box, *geometry, store=True) for rank, geometry in BOXES.items()},
    "write_reusing": reuse,
    "add_2d": partial(box_sum, (20, 72), (16, 64), (8, 16)),
    "add_4d": partial(box_sum, (2, 3, 20, 40), (1, 1, 16, 32), (1, 2, 8, 16)),
    "staged_acc16": partial(staged, 128, size=64, acc=gl.float16),
    **{
        f"{name}_x{count}{'_trans' * trans}": partial(relayout, count, trans, store)
        for store, name in enumerate(("ldmatrix", "stmatrix"))
        for count in (1, 2, 4)
        for trans in (False, True)
    },
    "copy_to_mbarrier": partial(relayout, 4, asynchronous=True),
    "sm86_f16": partial(matmul_ptr, 86, **SMALL),
    "sm120_ptr": partial(matmul_ptr, 120, "fp8e5*fp8e4nv", **SMALL),
    "sm120_tma": partial(matmul_tma, arch=120, **SMALL),
    "tma_mixed": partial(matmul_tma, "fp8e4nv*fp8e5", **SMALL),
    "tma_twist_mixed": partial(matmul_tma, "fp8e5*fp8e4nv", twist=True, **SMALL),
    **{f"sm{arch}_mma_{name}": partial(warp_mma, arch, name) for arch in (89, 100) for name in MMA_TYPES},
    **{f"read_{name}": partial(box, (20, 40), (16, 32), (8, 16), dtype=name) for name in ("i8", "fp32")},
    **{f"write_{name}": partial(box, (20, 40), (16, 16), (8, 32), True, name) for name in ("i8", "fp32")},
    **{f"sm{a}_cvt_{name}": partial(conversions, a, name) for a in (89, 90, 100, 120) for name in ("fp8e4nv", "fp8e5")},
    **{f"sm{arch}_exchanges": partial(exchanges, arch) for arch in (80, 100)},
    **{
        f"sm{arch}_atomic_{name}": partial(atomics, arch, name)
        for arch in (80, 90)
        for name in ("fp16", "bf16", "fp32", "fp64", "i32", "i64")
    },
    **{f"old_values_{name}": partial(old_values, name) for name in ("i32", "i64", "fp32", "fp64")},
    "locked_sum": locked_sum,
    "remote_arrival": remote_arrival,
    "attention": attention,
    "softmax": softmax,
}
