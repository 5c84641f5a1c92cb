"""Counts in the main loops of matmuls with narrow, gathered or float32 operands, for `static.py`."""

from collections.abc import Callable
from typing import NamedTuple

import tkdsl as tk
from benchmarks.gpu_suite.kernels import latent_decode
from benchmarks.machine_code import fma_iteration, gathering_loop, steady_state
from tkdsl.backends.cuda.toolchain.sass import disassemble


@tk.kernel(example="f32[M=4096, K=4096], f32[K, N=4096]")
def matmul_float32(a, b):
    return a @ b


def per_weight(code):
    """The weights are the MMAs' A operand, of which a thread holds 8 for each instruction."""
    loop = steady_state(code.sass)
    return len(loop.instructions) / (8 * loop.count("HGMMA"))


def share_of_fmas(code):
    """Of a whole iteration, with its copies. Our loop within a tile takes four steps at a time; Triton has none."""
    loop = fma_iteration(code.sass, inner_trips=code.tiles.get("k", 0) // 4)
    return 100 * loop.count("FFMA") / len(loop.instructions)


class Code(NamedTuple):
    sass: str
    tiles: dict[str, int]


class Count(NamedTuple):
    what: str
    of: Callable[[Code], float]
    target: float
    is_floor: bool = False

    def holds(self, code):
        found = self.of(code)
        return "STL" not in code.sass and (found >= self.target if self.is_floor else found <= self.target)


COUNTS = {
    "matmul_fp8": Count("FMULs in an iteration", lambda code: steady_state(code.sass).count("FMUL"), 4),
    "convolution": Count(
        "instructions of the loop that gathers", lambda code: len(gathering_loop(code.sass).instructions), 100
    ),
    "matmul_w4a16": Count("instructions for each weight", per_weight, 2.5),
    "matmul_float32": Count("percentage of FFMAs", share_of_fmas, 85, is_floor=True),
    "attention_fp8": Count("instructions per MFLOP", lambda code: steady_state(code.sass).per_megaflop, 110),
}


def code_of(name):
    kernel = matmul_float32 if name == "matmul_float32" else getattr(__import__(name), name)
    built = kernel.compile()
    return Code(built.sass, built.report.to_dict()["launches"][0]["schedule"]["tiles"])


_CACHE = 128 * 4096 * 576
LATENT = {  # each with its signature, if it is not the example's
    "latent decoding": "f16[B=128, H=128, 576], f16[B, N=4096, 576]",
    "paged latent decoding": None,
}


def bytes_over_needed(name):
    """From DRAM, as the cost model predicts them for all of a call's launches."""
    kernel = latent_decode if LATENT[name] else __import__("attention_latent").attention_latent
    launches = kernel.compile(LATENT[name]).report.to_dict()["launches"]
    return sum(launch["predicted"]["dram_bytes"] for launch in launches) / (2 * (_CACHE + 128 * 128 * (576 + 512)))


def rows(peer_cubin):
    """`peer_cubin` gives Triton's kernel of a name. A kernel that spills misses its target."""
    for name, count in COUNTS.items():
        theirs, ours = Code(disassemble(peer_cubin(name)), {}), code_of(name)
        figures, limit = (f"{count.of(code):.3g}" for code in (theirs, ours)), "least" if count.is_floor else "most"
        yield f"{name}: {count.what} (counted)", *figures, f"at {limit} {count.target}", count.holds(ours)
    for name in LATENT:
        found = bytes_over_needed(name)
        yield f"{name}: bytes over needed (predicted)", "", f"{found:.2f}", "at most 1.05", found <= 1.05
