"""Calibration cases from CUTLASS's headers, for the forms that Triton does not emit. nvcc builds each file once."""

import importlib.util
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
from sim.case import Case
from sim.tensor_cores.operands import FLOATS, scaled_operand, sparse_operand
from support import require, require_program

HERE = Path(__file__).parent
TYPES = {  # in C++ and in NumPy
    "f16": ("half_t", np.float16),
    "bf16": ("bfloat16_t", ml_dtypes.bfloat16),
    "e4m3": ("float_e4m3_t", FLOATS["e4m3"]),
    "e5m2": ("float_e5m2_t", FLOATS["e5m2"]),
    "e2m1": ("float_e2m1_t", FLOATS["e2m1"]),
    "s8": ("int8_t", np.int8),
    "u8": ("uint8_t", np.uint8),
}
TARGETS = {"sparse_gemm": "sm_89", "sparse_wgmma": "sm_90a", "tcgen05": "sm_100a", "sm120_mma": "sm_120a"}
ENTRIES = {file: {} for file in TARGETS}  # the C++ of each kernel, by name
CASES = {}


@cache
def compile_ptx(file):
    headers = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source" / "include"
    options = ["-ptx", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", f"-arch={TARGETS[file]}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases.cu").write_text("\n".join([f'#include "{file}.cu"', *ENTRIES[file].values()]))
        command = [require_program("nvcc"), *options, f"-I{headers}", f"-I{HERE}", "cases.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert not result.returncode, result.stderr
        return Path(folder, "cases.ptx").read_text()


def add(name, file, function, pointers, make_operands, threads=128, blocks=1):
    """`make_operands` gives the arrays for `pointers`, with the output last, and what that should hold."""
    parameters = ", ".join(f"{each}* p{index}" for index, each in enumerate(pointers))
    arguments = ", ".join(f"p{index}" for index in range(len(pointers)))
    ENTRIES[file][name] = f'extern "C" __global__ void {name}({parameters}) {{ {function}({arguments}); }}'

    def build():
        arrays, want = make_operands()
        return Case(compile_ptx(file), name, (blocks,), threads, 99 << 10, arrays, arrays[-1], want, 0, blocks)

    CASES[name] = build


def sum_type(a):
    return "int32_t" if a in ("s8", "u8") else "float"


def pointer_types(a, b):
    return [TYPES[a][0], "uint8_t", TYPES[b][0], sum_type(a)]


def product(a, b, shape, is_sparse=True, sign=1):
    """Unsigned bytes wrap, so they hold values that a signed reading would get wrong."""
    (M, N, K), rng = shape, np.random.default_rng(1)
    left, metadata, dense = sparse_operand(TYPES[a][1], M, K)
    if not is_sparse:
        left = rng.integers(-3, 4, (M, K)).astype(TYPES[a][1])
        dense = left.astype(float)
    right = rng.integers(-3, 4, (N, K)).astype(TYPES[b][1])
    out = np.full((M, N), 12345, np.float32 if sum_type(a) == "float" else np.int32)
    return [left, metadata, right, out], sign * dense @ right.astype(float).T


def reordered_product(a, b):
    """torch knows the order in which CUTLASS's GEMM wants the metadata."""
    torch, conversions = require("torch"), require("torch.sparse._semi_structured_conversions")
    arrays, want = product(a, b, (64, 64, 256))
    is_kept = torch.from_numpy(sparse_operand(np.int8, 64, 256)[2] != 0)
    pattern = is_kept.to(torch.float16 if arrays[0].itemsize == 2 else torch.int8)
    arrays[1] = conversions.sparse_semi_structured_from_dense_cutlass(pattern)[1].numpy()
    return arrays, want


def byte_scaled_product(a, b):
    """fp4 has a byte to each element."""
    arrays, matrices = [], []
    for name, rows in ((a, 16), (b, 8)):
        stored, scales, dense = scaled_operand(name, rows, 32, 32, seed=rows)
        arrays += [np.stack([stored & 15, stored >> 4], -1) if name == "e2m1" else stored, scales]
        matrices.append(dense)
    return [*arrays, np.full((16, 8), np.nan, np.float32)], matrices[0] @ matrices[1].T


def shared_atoms(a, b, a_layout, b_layout, is_sparse=True):
    left = f"Layout_{a_layout}_SpAtom<{TYPES[a][0]}, 2>" if is_sparse else f"Layout_{a_layout}_Atom<{TYPES[a][0]}>"
    return f"{left}, Layout_{b_layout}_Atom<{TYPES[b][0]}>"


def majors(*layouts):
    return ", ".join(f"Major::{layout.partition('_')[0]}" for layout in layouts)


def add_sparse_gemm(a, b):
    architecture = "arch::Sm89" if a in FLOATS else "arch::Sm80"
    function = f"multiply<{TYPES[a][0]}, {TYPES[b][0]}, {sum_type(a)}, {architecture}>"
    add(f"mma_sp_{a}_{b}", "sparse_gemm", function, pointer_types(a, b), partial(reordered_product, a, b))


def add_sparse_wgmma(a, b, columns, a_layout, b_layout, selector="Zero"):
    sums, signs = ("F32", "ScaleIn::One, ScaleIn::One, ") if sum_type(a) == "float" else ("S32", "")
    name = f"GMMA_64x{columns}x{32 if '16' in a else 64}_{sums}{(a + b).upper()}_SS"
    op = f"{name}<{majors(a_layout, b_layout)}, " if "16" in a else f"{name}_TN<"
    function = f"multiply<{op}{signs}SparseSel::{selector}>, {shared_atoms(a, b, a_layout, b_layout)}>"
    operands = partial(product, a, b, (64, columns, 256))
    add(f"wgmma_sp_{a}_{b}_{a_layout}_{b_layout}", "sparse_wgmma", function, pointer_types(a, b), operands)


def add_tcgen05(a, b, rows, columns, a_layout, b_layout, is_sparse=False, negates=False):
    family, blocks = "F16BF16" if "16" in a else "F8F6F4" if a in FLOATS else "S8", -(-rows // 128)
    op = f"SM100_MMA_{family}{'_2x1SM' * (blocks - 1)}_SS{'_SPARSE' * is_sparse}"
    types = f"{TYPES[a][0]}, {TYPES[b][0]}, {sum_type(a)}"
    op += f"<{types}, {rows}, {columns}, {majors(a_layout, b_layout)}{', ScaleIn::Neg' * negates}>"
    function = f"multiply<{op}, {shared_atoms(a, b, a_layout, b_layout, is_sparse)}>"
    operands = partial(product, a, b, (rows, columns, 128), is_sparse, -1 if negates else 1)
    name = f"tcgen05{'_sp' * is_sparse}_{a}_{b}_m{rows}n{columns}"
    add(name, "tcgen05", function, pointer_types(a, b), operands, blocks=blocks)


for pair in [("f16", "f16"), ("bf16", "bf16"), ("s8", "s8"), ("u8", "u8"), ("e4m3", "e5m2")]:
    add_sparse_gemm(*pair)

add_sparse_wgmma("f16", "f16", 32, "K_SW128", "K_SW128")
add_sparse_wgmma("bf16", "bf16", 16, "K_SW32", "K_SW64", selector="One")
add_sparse_wgmma("f16", "f16", 96, "K_SW64", "MN_SW64", selector="One")
add_sparse_wgmma("bf16", "bf16", 64, "MN_SW128", "MN_SW128")
add_sparse_wgmma("f16", "f16", 16, "K_INTER", "MN_SW32")
add_sparse_wgmma("f16", "f16", 16, "MN_INTER", "MN_INTER")
add_sparse_wgmma("s8", "u8", 16, "K_SW64", "K_SW128")
add_sparse_wgmma("u8", "s8", 8, "K_INTER", "K_INTER")
add_sparse_wgmma("e4m3", "e5m2", 32, "K_SW32", "K_SW64")

add_tcgen05("f16", "f16", 128, 24, "K_SW128", "K_SW128", negates=True)
add_tcgen05("bf16", "bf16", 64, 80, "K_SW64", "MN_SW32")
add_tcgen05("s8", "u8", 128, 176, "K_SW128", "K_SW64")
add_tcgen05("u8", "s8", 64, 96, "MN_SW64", "MN_SW32")
add_tcgen05("f16", "f16", 256, 96, "K_SW128", "MN_SW32")
add_tcgen05("f16", "f16", 128, 32, "K_SW128", "K_SW128", is_sparse=True)
add_tcgen05("bf16", "bf16", 128, 64, "MN_SW128", "MN_SW128", is_sparse=True)
add_tcgen05("e4m3", "e5m2", 128, 48, "K_SW64", "K_SW64", is_sparse=True)
add_tcgen05("s8", "u8", 128, 32, "K_SW32", "MN_SW32", is_sparse=True)
add_tcgen05("f16", "f16", 256, 64, "K_SW64", "K_SW64", is_sparse=True)

add(
    "sm120_sp",
    "sm120_mma",
    "sparse<SM120_SPARSE_16x8x64_TN<float_e5m2_t, float_e4m3_t, float>>",
    ["uint8_t"] * 3 + ["float"],
    partial(product, "e5m2", "e4m3", (16, 8, 64)),
    threads=32,
)
for pair in [("e4m3", "e2m1"), ("e2m1", "e5m2")]:
    add(
        "sm120_{}_{}".format(*pair),
        "sm120_mma",
        f"scaled<SM120_16x8x32_TN_VS<{TYPES[pair[0]][0]}, {TYPES[pair[1]][0]}, float, float_ue8m0_t, 32>>",
        ["uint8_t"] * 4 + ["float"],
        partial(byte_scaled_product, *pair),
        threads=32,
    )
