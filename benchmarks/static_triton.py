"""Triton at its leanest, for `static.py`: TMA, scales folded by hand, no masks, and sums kept in threads."""

import re
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def matmul(a, b, out, K, SPECIALIZE: tl.constexpr):
    m, n = tl.program_id(0) * 128, tl.program_id(1) * 256
    acc = tl.zeros((128, 256), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=SPECIALIZE):
        acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
    out.store([m, n], acc.to(tl.float16))


@triton.jit
def attention(q, k, v, out, N, scale, SPECIALIZE: tl.constexpr):
    head = tl.program_id(1) * N
    m = head + tl.program_id(0) * 128
    queries, acc = q.load([m, 0]), tl.zeros((128, 128), tl.float32)
    top, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    for n in tl.range(head, head + N, 128, warp_specialize=SPECIALIZE):
        scores = tl.dot(queries, k.load([n, 0]).T)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(v.dtype), v.load([n, 0]), acc * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    out.store([m, 0], (acc / total[:, None]).to(tl.float16))


@triton.jit
def matmul_fp8(a, a_scales, b, b_scales, out, K):
    m, n = tl.program_id(0) * 128, tl.program_id(1) * 128
    a_scales += (m + tl.arange(0, 128)) * (K // 128)
    b_scales += tl.program_id(1) * (K // 128)
    acc = tl.zeros((128, 128), tl.float32)
    for step in range(K // 128):
        scale = tl.load(a_scales + step) * tl.load(b_scales + step)
        acc += tl.dot(a.load([m, step * 128]), b.load([n, step * 128]).T) * scale[:, None]
    out.store([m, n], acc.to(tl.float16))


@triton.jit
def convolution(x, w, out, H, W, C):
    """The taps are the outer loop, so that the pixels' addresses and masks stay out of the loop over channels."""
    first, f = tl.program_id(0) * 128, tl.program_id(1) * 128
    pixels, acc = first + tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
    for tap in range(9):
        down, right = tap // 3 - 1, tap % 3 - 1
        i, j = pixels // W % H + down, pixels % W + right
        inside = ((i >= 0) & (i < H) & (j >= 0) & (j < W))[:, None]
        rows = x + (pixels + down * W + right)[:, None] * C + tl.arange(0, 64)
        for c in range(0, C, 64):
            acc = tl.dot(tl.load(rows + c, inside, 0.0), w.load([tap * C + c, f]), acc)
    out.store([first, f], acc.to(tl.float16))


# Both fields of a byte become float16 by a byte permutation, a mask and a subtraction.
PAIR_OF_FIELDS = tl.constexpr("""{
.reg .b32 both, offsets;
mov.b32 offsets, 0x54806408;
prmt.b32 both, $2, $2, 0;
lop3.b32 both, both, 0x00F0000F, offsets, 0x6A;
sub.f16x2 both, both, offsets;
mov.b32 {$0, $1}, both;
}""")


@triton.jit
def matmul_w4a16(x, w, scales, out, K):
    n, acc = tl.program_id(0) * 128, tl.zeros((128, 16), tl.float32)
    scales += (n + tl.arange(0, 128)) * (K // 128)
    for step in range(K // 128):
        words = w.load([n, step * 64]).to(tl.int32)
        low, high = tl.inline_asm_elementwise(PAIR_OF_FIELDS, "=h,=h,r", [words], (tl.float16, tl.float16), True, 1)
        weights = tl.interleave(low, high) * tl.load(scales + step)[:, None]
        acc = tl.dot(weights, x.load([0, step * 128]).T, acc)
    out.store([0, n], acc.T.to(tl.float16))


@triton.jit
def matmul_float32(a, b, out, N, K):
    m, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128), tl.arange(0, 32)
    a, b, acc = a + m[:, None] * K + k, b + k[:, None] * N + n, tl.zeros((128, 128), tl.float32)
    for _ in range(0, K, 32):
        acc = tl.dot(tl.load(a), tl.load(b), acc, input_precision="ieee")
        a, b = a + 32, b + 32 * N
    tl.store(out + m[:, None] * N + n, acc)


@triton.jit
def cross_entropy(logits, labels, out, N):
    """Each thread keeps an online softmax of its own, over vectors of 8. `N` is a multiple of 768."""
    row = logits + tl.program_id(0).to(tl.int64) * N
    places = tl.arange(0, 32)[:, None] * 8 + tl.arange(0, 8)
    top, total = tl.full((32,), -float("inf"), tl.float32), tl.zeros((32,), tl.float32)
    for k in range(0, N, 768):
        a = tl.load(row + k + places).to(tl.float32)
        b = tl.load(row + k + 256 + places).to(tl.float32)
        c = tl.load(row + k + 512 + places).to(tl.float32)
        new_top = tl.maximum(top, tl.max(tl.maximum(tl.maximum(a, b), c), 1) * LOG2_E)
        shift = new_top[:, None]
        terms = tl.exp2(a * LOG2_E - shift) + tl.exp2(b * LOG2_E - shift) + tl.exp2(c * LOG2_E - shift)
        top, total = new_top, total * tl.exp2(top - new_top) + tl.sum(terms, 1)
    largest, picked = tl.max(top, 0), tl.load(row + tl.load(labels + tl.program_id(0)))
    tl.store(out + tl.program_id(0), (largest + tl.log2(tl.sum(total * tl.exp2(top - largest), 0))) / LOG2_E - picked)


@triton.jit
def total(x, out, N):
    sums = tl.zeros((2048,), tl.float32)
    for k in range(tl.program_id(0) * 2048, N, tl.num_programs(0) * 2048):
        sums += tl.load(x + k + tl.arange(0, 2048))
    tl.atomic_add(out, tl.sum(sums, 0))


@triton.jit
def column_sums(x, out, M, N):
    columns, sums = tl.program_id(0) * 128 + tl.arange(0, 128), tl.zeros((32, 128), tl.float32)
    for m in range(0, M, 32):
        sums += tl.load(x + (m + tl.arange(0, 32))[:, None] * N + columns).to(tl.float32)
    tl.store(out + columns, tl.sum(sums, 0))


@triton.jit
def softmax(x, out):
    places = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)
    z = tl.load(x + places).to(tl.float32)
    weights = tl.exp(z - tl.max(z, 0))
    tl.store(out + places, (weights / tl.sum(weights, 0)).to(tl.bfloat16))


@triton.jit
def selective_scan(x, dt, a, b, c, out, L, D):
    """A thread has one channel, with all of its states."""
    d, n = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 16)
    rates, state = tl.load(a + d * 16 + tl.max_contiguous(n, 1)[:, None]) * LOG2_E, tl.zeros((16, 128), tl.float32)
    for t in tl.range(tl.program_id(1) * L, tl.program_id(1) * L + L, loop_unroll_factor=4):
        step, value = tl.load(dt + t * D + d), tl.load(x + t * D + d)
        into, readout = tl.load(b + t * 16 + n).to(tl.float32), tl.load(c + t * 16 + n).to(tl.float32)
        state = tl.exp2(step * rates) * state + step * value * into[:, None]
        tl.store(out + t * D + d, tl.sum(state * readout[:, None], 0).to(tl.float16))


@triton.jit
def transpose(x, out, SIZE: tl.constexpr):
    i, j = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    tl.store(out + j[:, None] * SIZE + i, tl.load(x + i[:, None] * SIZE + j).T)


@triton.jit
def product(a, b, out, SIZE: tl.constexpr, ORDERS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    m, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128), tl.arange(0, STEP)
    acc = tl.zeros((128, 128), out.dtype.element_ty)
    for start in range(0, SIZE, STEP):
        rows, at = m[:, None], start + k
        left = tl.load(a + (rows * SIZE + at if ORDERS[0] == "C" else rows + at * SIZE))
        right = tl.load(b + (at[:, None] * SIZE + n if ORDERS[1] == "C" else at[:, None] + n * SIZE))
        acc = tl.dot(left, right, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    tl.store(out + m[:, None] * SIZE + n, acc)


@triton.jit
def attention_backward(q, k, v, g, tops, dots, dq, dk, dv, N, scale, GROUP):
    """One sweep, as in FlashAttention-3. Its adds to `dq` are in no order, and `tops` holds each row's logsumexp."""
    n = tl.program_id(1) * N + tl.program_id(0) * 128
    keys, values = k.load([n, 0]), v.load([n, 0])
    d_keys, d_values = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
    for m in range(tl.program_id(1) * GROUP * N, (tl.program_id(1) + 1) * GROUP * N, 64):
        queries, d_out, rows = q.load([m, 0]), g.load([m, 0]), m + tl.arange(0, 64)
        weights = tl.exp2(tl.dot(keys, queries.T) * scale - tl.load(tops + rows))
        d_values = tl.dot(weights.to(tl.float16), d_out, d_values)
        d_scores = (weights * (tl.dot(values, d_out.T) - tl.load(dots + rows))).to(tl.float16)
        d_keys = tl.dot(d_scores, queries, d_keys)
        dq.atomic_add([m, 0], tl.dot(d_scores.T, keys))
    dk.store([n, 0], (d_keys * scale).to(tl.float16))
    dv.store([n, 0], d_values.to(tl.float16))


@triton.jit
def layer_norm_backward(x, w, g, dx, parts, M):
    """Each block keeps partial sums of its own rows, for a second launch to add."""
    columns = tl.arange(0, 4096)
    gain, dw, db = tl.load(w + columns).to(tl.float32), tl.zeros((4096,), tl.float32), tl.zeros((4096,), tl.float32)
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        y, d_out = tl.load(x + row * 4096 + columns).to(tl.float32), tl.load(g + row * 4096 + columns).to(tl.float32)
        y -= tl.sum(y, 0) / 4096
        scale, d_y = tl.rsqrt(tl.sum(y * y, 0) / 4096 + 1e-5), d_out * gain
        y *= scale
        d_x = scale * (d_y - y * (tl.sum(d_y * y, 0) / 4096) - tl.sum(d_y, 0) / 4096)
        tl.store(dx + row * 4096 + columns, d_x.to(tl.bfloat16))
        dw, db = dw + d_out * y, db + d_out
    tl.store(parts + tl.program_id(0) * 8192 + columns, dw)
    tl.store(parts + tl.program_id(0) * 8192 + 4096 + columns, db)


@triton.jit
def matmul_moe(x, w, tokens, gates, out, N, K):
    m, n = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128
    rows, acc = tl.load(tokens + m)[:, None], tl.zeros((128, 128), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(tl.load(x + rows * K + k + tl.arange(0, 64)), w.load([k, n]), acc)
    tl.atomic_add(out + rows * N + n + tl.arange(0, 128), acc * tl.load(gates + m)[:, None], sem="relaxed")


def _tiles(rows, columns, dtype="fp16"):
    return f"tensordesc<{dtype}[{rows}, {columns}]>"


class Build(NamedTuple):
    kernel: object
    types: list[str]
    warps: int = 4
    stages: int = 3


FP8 = _tiles(128, 128, "fp8e4nv")
QUERIES, KEYS = _tiles(64, 128), _tiles(128, 128)
BACKWARD = [QUERIES, KEYS, KEYS, QUERIES, "*fp32", "*fp32", _tiles(64, 128, "fp32"), KEYS, KEYS, "i32", "fp32", "i32"]
KERNELS = {
    "attention_backward": Build(attention_backward, BACKWARD, 8, 2),
    "layer_norm_backward": Build(layer_norm_backward, ["*bf16"] * 4 + ["*fp32", "i32"], 8),
    "matmul_moe": Build(matmul_moe, ["*fp16", _tiles(64, 128), "*i32", "*fp32", "*fp32", "i32", "i32"]),
    "matmul": Build(matmul, [_tiles(128, 64), _tiles(64, 256), _tiles(128, 256), "i32"], 8, 4),
    "attention": Build(attention, [_tiles(128, 128)] * 4 + ["i32", "fp32"], 8),
    "attention_fp8": Build(attention, [FP8, FP8, FP8, _tiles(128, 128), "i32", "fp32"], 8),
    "matmul_fp8": Build(matmul_fp8, [FP8, "*fp32", FP8, "*fp32", _tiles(128, 128), "i32"], 8),
    "convolution": Build(convolution, ["*fp16", _tiles(64, 128), _tiles(128, 128), "i32", "i32", "i32"]),
    "matmul_w4a16": Build(matmul_w4a16, [_tiles(16, 128), _tiles(128, 64, "u8"), "*fp16", _tiles(16, 128), "i32"]),
    "matmul_float32": Build(matmul_float32, ["*fp32"] * 3 + ["i32"] * 2, 8),
    "cross_entropy": Build(cross_entropy, ["*bf16", "*i64", "*fp32", "i32"], 1),
    "total": Build(total, ["*fp32", "*fp32", "i32"]),
    "column_sums": Build(column_sums, ["*bf16", "*fp32", "i32", "i32"]),
    "softmax": Build(softmax, ["*bf16", "*bf16"]),
    "selective_scan": Build(selective_scan, ["*fp16", "*fp32", "*fp32", "*fp16", "*fp16", "*fp16", "i32", "i32"]),
}
# The first of these ops that a partition has tells its role.
BLACKWELL_ROLES = {"MMAs": "tc_gen5_mma", "softmax": "tt.reduce", "loads": "global_to_local", "rescaling": "tmem_load"}
TYPES = {"uint8": "u8", "int8": "i8", "int32": "i32", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def _compiled(build, capability=90, **constants):
    """Every pointer and integer is declared a multiple of 16, as Triton's launcher would find."""
    kernel, types, warps, stages = build
    if "SPECIALIZE" in kernel.arg_names:  # Warp specialization shortens the loops only on Blackwell.
        constants["SPECIALIZE"] = capability >= 100
    signature = dict(zip(kernel.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i, type in enumerate(types) if type[0] in "*i"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def cubin_of(name):
    return _compiled(KERNELS[name]).asm["cubin"]


def for_blackwell(name):
    """The cubin, and the warps that run the loop of each role."""
    compiled = _compiled(KERNELS[name]._replace(warps=4, stages=4 if name == "matmul" else 2), 100)
    own, *partitions = re.split(r"\bpartition\d+\(", compiled.asm["ttgir"])
    warps = {}
    for code, count in [(own, 4), *((code, int(re.search(r"num_warps\((\d+)\)", code)[1])) for code in partitions)]:
        warps[next((role for role, op in BLACKWELL_ROLES.items() if op in code), "other")] = count
    return compiled.asm["cubin"], warps


def simulated(arguments, result, precision):
    """Runs a transpose of one square array, or a matmul of two, and returns its record."""
    from tkdsl.backends import sim  # A process that times Triton's compiles does not import tkdsl.

    arrays, size = [*arguments, result], len(result)
    types = [f"*{TYPES[array.dtype.name]}" for array in arrays]
    if len(arguments) == 1:
        compiled, blocks = _compiled(Build(transpose, types), SIZE=size), size // 64
    else:
        orders = "".join("C" if array.flags.c_contiguous else "F" for array in arguments)
        constants = {"SIZE": size, "ORDERS": orders, "STEP": 128 // arguments[0].itemsize, "PRECISION": precision}
        compiled, blocks = _compiled(Build(product, types, 8), **constants), size // 128
    meta, arrays = compiled.metadata, [*arrays, None, None]  # Triton's kernels also take two scratch pointers.
    return sim.launch(compiled.asm["ptx"], meta.name, (blocks, blocks, 1), (32 * meta.num_warps,), arrays, meta.shared)
