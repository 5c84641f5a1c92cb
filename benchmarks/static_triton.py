"""Triton at its leanest, for `static.py`: TMA descriptors, the scale folded into exp2 by hand, and no mask."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a, b, out, K):
    m, n = tl.program_id(0) * 128, tl.program_id(1) * 256
    acc = tl.zeros((128, 256), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
    out.store([m, n], acc.to(tl.float16))


@triton.jit
def attention(q, k, v, out, N, scale):
    head = tl.program_id(1) * N
    m = head + tl.program_id(0) * 128
    queries, acc = q.load([m, 0]), tl.zeros((128, 128), tl.float32)
    top, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    for n in range(head, head + N, 128):
        scores = tl.dot(queries, k.load([n, 0]).T)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(tl.float16), v.load([n, 0]), acc * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    out.store([m, 0], (acc / total[:, None]).to(tl.float16))


def _tiles(rows, columns):
    return f"tensordesc<fp16[{rows}, {columns}]>"


KERNELS = {
    "matmul": (matmul, [_tiles(128, 64), _tiles(64, 256), _tiles(128, 256), "i32"], 4),
    "attention": (attention, [_tiles(128, 128)] * 4 + ["i32", "fp32"], 3),
}


def cubin_of(name):
    kernel, types, stages = KERNELS[name]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {})
    options = {"num_warps": 8, "num_stages": stages, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]
