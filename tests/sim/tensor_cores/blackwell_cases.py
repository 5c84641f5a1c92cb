"""Calibration cases for Blackwell from Triton and Gluon, and what NumPy says they must give."""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import triton.language as tl
from sim.tensor_cores import blackwell_kernels as kernels
from sim.tensor_cores.operands import scaled_operand
from sim.triton_build import DTYPES, Descriptor, build
from sim.triton_cases import attention, matmul_ptr, matmul_tma, operands
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout

ROWS, COLUMNS, NEITHER = [1, 0], [0, 1], [0, 0]  # what a bit of the block's rank divides


@dataclass(frozen=True)
class Tile:
    shape: list
    layout: object
    cga: tuple = ()  # how the blocks of a cluster divide it
    is_transposed: bool = False
    in_tensor_memory: bool = False


@dataclass(frozen=True)
class ScaledTiles:
    a: Tile
    b: Tile
    a_scales: Tile
    b_scales: Tile
    d: Tile


def shared_tile(array, swizzle, cga=(), is_transposed=False, fp4_padded=False):
    cga = [axis[::-1] if is_transposed else axis for axis in cga]
    layout = gl.NVMMASharedLayout(swizzle, 8 * array.itemsize, fp4_padded=fp4_padded, cga_layout=cga)
    if not swizzle:  # blocks of 8 rows by 16 bytes, each stored whole
        rows, columns = ([1 << bit for bit in range(size.bit_length() - 1)] for size in array.shape)
        within = (16 // array.itemsize).bit_length() - 1
        parts = (columns[:within], rows[:3]), (columns[within:], rows[3:])
        layout = gl.SharedLinearLayout(
            [base for js, ks in parts for base in [[0, j] for j in js] + [[i, 0] for i in ks]]
        )
    return Tile(list(array.shape), layout, cga, is_transposed)


def tensor_tile(shape, block, cga=(), paired=False):
    return Tile(list(shape), TensorMemoryLayout(block, 1, list(cga), paired), in_tensor_memory=True)


def round_trip(store, load, dtype="fp32", shape=(128, 32), block=(128, 32), stride=1):
    x = np.random.default_rng(0).integers(1, 2000, shape).astype(DTYPES[dtype])
    constants = {"SHAPE": shape, "LAYOUT": TensorMemoryLayout(block, stride), "STORE": store, "LOAD": load}
    return build(kernels.round_trip_kernel, 100, [x, out := np.zeros_like(x)], constants, (1,), out, x, 0)


def copied(swizzle, columns=32):
    x = np.random.default_rng(0).integers(1, 2000, (128, columns)).astype(np.float32)
    constants = {"SHAPE": x.shape, "SHARED": shared_tile(x, swizzle).layout}
    return build(kernels.copy_kernel, 100, [x, out := np.zeros_like(x)], constants, (1,), out, x, 0)


def staged(dtype="fp16", shape=(128, 32, 64), swizzle=32, majors="kk", block=None, paired=False, by="32x32b"):
    """`majors` has a letter for A and one for B: k or m for the major axis in shared memory, or t for tensor memory."""
    (M, N, K), cga = shape, [ROWS] * paired
    a, b, c, want = operands(*shape, dtype, majors[0] != "m", majors[1] == "k", "i32" if dtype == "i8" else "fp32")
    block = block or (M >> paired, N)
    tiles = {
        "A": shared_tile(a, swizzle, cga, majors[0] == "m"),
        "B": shared_tile(b, swizzle, [COLUMNS] * paired, majors[1] == "k"),
        "D": tensor_tile((M, N), block, cga, paired),
    }
    if majors[0] == "t":
        tiles["A"] = tensor_tile((M, K), (block[0], K), cga, paired)
    return build(kernels.staged_kernel, 100, [a, b, c], tiles | {"VARIANT": by}, (1,), c, want, 0, num_ctas=1 + paired)


def clustered(cga, paired, shape, multicast=False):
    """`cga` divides D. An operand that it does not divide is shared, but for B within a pair."""
    (M, N, K), depth = shape, 32
    a, b, c, want = operands(*shape, "fp16", True, False, "fp32")
    a_cga, b_cga = [[axis[0], 0] for axis in cga], [[0, axis[1] << paired] for axis in cga]
    if paired:
        b_cga[0] = COLUMNS
    block = tuple(size >> sum(axis[index] > 0 for axis in cga) for index, size in enumerate((M, N)))
    values = [
        Descriptor(a, (M, depth), gl.NVMMASharedLayout(64, 16, cga_layout=a_cga)),
        Descriptor(b, (depth, N), gl.NVMMASharedLayout(64, 16, cga_layout=b_cga)),
        c,
    ]
    constants = {"STEPS": K // depth, "D": tensor_tile((M, N), block, cga, paired), "MULTICAST": multicast}
    return build(kernels.cluster_kernel, 100, values, constants, (1,), c, want, 0, num_ctas=1 << len(cga))


def scaled_operands(types, shape, block):
    (a, a_scales, left), (b, b_scales, right) = (
        scaled_operand(name, rows, shape[2], block, seed) for seed, (name, rows) in enumerate(zip(types, shape))
    )
    if block == 16:
        a_scales, b_scales = (each.view(ml_dtypes.float8_e4m3fn) for each in (a_scales, b_scales))
    return [a, b, a_scales, b_scales, np.full(shape[:2], np.nan, np.float32)], left @ right.T


def scaled(arch, types, block=32, shape=(128, 128, 256)):
    """Triton writes the scales from registers."""
    values, want = scaled_operands(types, shape, block)
    constants = {"SHAPE": shape, "TYPES": types, "BLOCK": block}
    return build(kernels.scaled_kernel, arch, values, constants, (1,), values[-1], want, 0, num_stages=1)


def scales_tile(scales, cga):
    """Blocks of 512 bytes, in which each 16 have four scales of rows r, r + 32, r + 64 and r + 96."""
    rows, columns = scales.shape[0] >> (ROWS in cga), scales.shape[1]
    bases = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    bases += [[0, 1 << bit] for bit in range(2, columns.bit_length() - 1)] + [[128, 0]] * (rows > 128)
    return Tile(list(scales.shape), gl.SharedLinearLayout(bases, [[rows * axis[0], 0] for axis in cga]), cga)


def copied_scales(types, block=32, shape=(128, 128, 256), paired=False):
    values, want = scaled_operands(types, shape, block)
    (a, b, a_scales, b_scales, c), cga, is_mixed = values, [ROWS] * paired, types.count("e2m1") == 1
    tiles = ScaledTiles(
        *(shared_tile(x, 128, cga, fp4_padded=is_mixed and name == "e2m1") for x, name in zip((a, b), types)),
        scales_tile(a_scales, cga),
        scales_tile(b_scales, [NEITHER] * paired),
        tensor_tile(c.shape, (128, shape[1]), cga, paired),
    )
    constants = {"TILES": tiles, "TYPES": types}
    return build(kernels.copied_scales_kernel, 100, values, constants, (1,), c, want, 0, num_ctas=1 + paired)


FORMATS = {
    "mxfp8": (("e4m3", "e5m2"), 32),
    "mxfp4": (("e2m1", "e2m1"), 32),
    "nvfp4": (("e2m1", "e2m1"), 16),
    # Reversed nibbles would cancel between two fp4 operands.
    "fp8_fp4": (("e4m3", "e2m1"), 32),
    "fp4_fp8": (("e2m1", "e5m2"), 32),
}
SHAPES = ("16x64b", "16x128b", "16x256b")
tma_matmul = partial(matmul_tma, arch=100, shape=(128, 64, 256), tile=(128, 64, 64), stages=2)

CASES = {
    "pipelined": tma_matmul,
    "specialized": partial(tma_matmul, ws=True),
    "ragged": partial(tma_matmul, shape=(200, 136, 168), b_kmajor=False),
    "wide": partial(tma_matmul, shape=(128, 256, 128), tile=(128, 256, 64), warps=8),
    "pointers": partial(matmul_ptr, 100, "bf16", (64, 64, 256), (64, 64, 64)),
    "f16_sums": partial(matmul_ptr, 100, "fp16", (128, 32, 128), (128, 32, 32), acc=tl.float16),
    "attention": partial(attention, arch=100, T=128),
    **{
        f"{name}_{majors}_m{rows}": partial(staged, dtype, (rows, 32, 64), majors=majors)
        for name, dtype in {"bf16": "bf16", "tf32": "fp32", "fp8": "fp8e4nv*fp8e5", "i8": "i8"}.items()
        for majors in (("kk", "tk") if name == "tf32" else ("kk", "mm", "tk"))
        for rows in (64, 128)
    },
    **{
        f"{name}_{majors}_swizzle{swizzle}": partial(staged, dtype, (128, 128, 128), swizzle, majors)
        for name, dtype in {"f16": "fp16", "fp8": "fp8e5*fp8e4nv"}.items()
        for majors in ("km", "mk")
        for swizzle in (0, 64, 128)
    },
    "upper_lanes": partial(staged, shape=(64, 64, 64), block=(64, 32)),
    "m64_by_16x256b": partial(staged, shape=(64, 32, 64), by="16x256b"),
    **{f"ld_{shape}": partial(round_trip, "32x32b", shape) for shape in SHAPES},
    **{f"st_{shape}": partial(round_trip, shape, "32x32b") for shape in SHAPES},
    "ld_16x32bx2": partial(round_trip, "16x256b", "32x32b", shape=(64, 32), block=(64, 32)),
    "st_16x32bx2": partial(round_trip, "32x32b", "16x256b", shape=(64, 32), block=(64, 32)),
    "ld_packed": partial(round_trip, "32x32b", "16x256b", "fp16", stride=2),
    "st_unpacked": partial(round_trip, "16x128b", "32x32b", "fp16", stride=2),
    "packed_16x32bx2": partial(round_trip, "16x64b", "32x32b", "fp16", (64, 32), (64, 32), stride=2),
    **{f"copy_swizzle{swizzle}": partial(copied, swizzle) for swizzle in (32, 128)},
    "copy_128x128b": partial(copied, 0, columns=4),
    **{f"sm100_{name}": partial(scaled, 100, *form) for name, form in FORMATS.items()},
    **{f"sm120_{name}": partial(scaled, 120, *FORMATS[name], (64, 32, 256)) for name in ("mxfp8", "mxfp4", "nvfp4")},
    **{f"wide_{name}": partial(scaled, 100, *FORMATS[name], (128, 256, 128)) for name in ("mxfp8", "nvfp4")},
    "narrow_mxfp8": partial(scaled, 100, *FORMATS["mxfp8"], (128, 32, 128)),
    **{f"copied_{name}": partial(copied_scales, *form) for name, form in FORMATS.items()},
    "pair": partial(clustered, [ROWS], True, (256, 64, 96)),
    "pair_m128": partial(clustered, [ROWS], True, (128, 64, 96)),
    "pairs_multicast": partial(clustered, [ROWS, COLUMNS], True, (256, 128, 96), multicast=True),
    "commit_multicast": partial(clustered, [ROWS], False, (256, 32, 96), multicast=True),
    **{
        f"pair_{name}_{majors}": partial(staged, dtype, (256, 64, 64), majors=majors, paired=True)
        for name, dtype, majors in [
            ("bf16", "bf16", "tk"),
            ("tf32", "fp32", "kk"),
            ("fp8", "fp8e5", "mm"),
            ("i8", "i8", "tk"),
        ]
    },
    **{f"pair_{name}": partial(copied_scales, *FORMATS[name], (256, 128, 256), True) for name in ("fp8_fp4", "mxfp4")},
    "pair_nvfp4": partial(copied_scales, *FORMATS["nvfp4"], (256, 256, 256), True),
}
