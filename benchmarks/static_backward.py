"""The kernels of `static.py` whose blocks add to shared sums, from their plain sources, and what is counted in each."""

import re

from attention import attention
from attention_grouped import attention_grouped
from matmul_moe import matmul_moe

import tkdsl as tk
from benchmarks.machine_code import steady_state, streaming_loop, whole
from tkdsl.backends.cuda.toolchain.sass import disassemble

MOST_BYTES = 1.1  # times those of the arguments and results
MOST_INSTRUCTIONS = 100
GROUPED = "f16[B=4, 32, N=4096, 128], f16[B, 8, N, 128], f16[B, 8, N, 128]"


@tk.kernel(example="bf16[M=32768, 4096], bf16[4096]")
def rms_norm(x, w):
    y = x.astype(tk.float32)
    return (y * tk.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


@tk.kernel(example="bf16[M=32768, 4096], bf16[4096], bf16[4096]")
def layer_norm(x, w, b):
    y = x.astype(tk.float32)
    y = y - y.mean(-1, keepdims=True)
    return (y * tk.rsqrt((y * y).mean(-1, keepdims=True) + 1e-5) * w + b).astype(x.dtype)


def per_element(sass):
    loop = streaming_loop(sass, "STG.E.128")
    return len(loop.instructions) / (8 * loop.count("STG.E.128"))


def sums_per_atomic(sass):
    """Of the widest: a tile's ragged edge has narrower ones."""
    return max(int(width or 1) for width in re.findall(r"(?:REDG|ATOMG)\.E\.ADD\.F32(?:x(\d))?", sass))


def rows(peer_cubin):
    """`peer_cubin` gives Triton's kernel of a name, or None. A kernel that spills misses its targets."""

    def theirs(name, count):
        if not (cubin := peer_cubin(name)):
            return ""
        sass = disassemble(cubin)
        return f"{count(sass):.3g}{', and spills' if whole(sass).count('STL') else ''}"

    def row(built, label, peer, ours, target, holds):
        return label, peer, f"{ours:.3g}", target, holds and not whole(built.sass).count("STL")

    for kernel in (rms_norm, layer_norm):
        built, name = kernel.compile(gradient=True), f"{kernel.__name__}'s gradient"
        report = built.report.to_dict()
        moved = sum(launch["predicted"]["dram_bytes"] for launch in report["launches"]) / report["floor"]["bytes"]
        yield row(
            built, f"{name}: bytes over needed (predicted)", "", moved, f"at most {MOST_BYTES}", moved <= MOST_BYTES
        )
    peer = theirs("layer_norm_backward", per_element)
    yield row(built, f"{name}: instructions per element (counted)", peer, per_element(built.sass), "", True)

    peer = theirs("attention_backward", lambda sass: steady_state(sass).per_megaflop)
    for kernel, signature in ((attention, attention.example), (attention_grouped, GROUPED)):
        built, name = kernel.compile(signature, gradient=True), f"{kernel.__name__}'s gradient"
        matmuls = sum(len(launch["schedule"].get("products") or ()) for launch in built.report.to_dict()["launches"])
        yield row(built, f"{name}: matmuls (counted)", peer and "5", matmuls, "5", matmuls == 5)
        count, most = steady_state(built.sass).per_megaflop, MOST_INSTRUCTIONS
        yield row(built, f"{name}: instructions per MFLOP (counted)", peer, count, f"at most {most}", count <= most)

    built, peer = matmul_moe.compile(), theirs("matmul_moe", sums_per_atomic)
    width = sums_per_atomic(built.sass)
    yield row(built, "matmul_moe: sums in each atomic (counted)", peer, width, "at least 2", width >= 2)
