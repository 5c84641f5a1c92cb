"""Compiles our matmul and attention, and Triton's, for sm_90a, and counts what can be counted without a GPU.

    python benchmarks/static.py

The count is machine instructions in the steady-state loop, per million FLOP of its wgmmas. Each compile runs in a new
process with an empty cache, and is timed from after `import triton` or `import tkdsl` to a cubin. The rows of
the other `static_*.py` follow.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from benchmarks.machine_code import steady_state

MOST_INSTRUCTIONS = {"matmul": 21, "attention": 105}
MOST_COMPILE_TIME = 1.5  # times Triton's
OURS, PEER = "tkdsl", "Triton"


def builder(compiler, name, arch):
    """Imports what is needed, and gives a function that compiles to a cubin."""
    is_hopper = arch == "sm_90a"
    if compiler == PEER:
        from benchmarks import static_triton

        return lambda: static_triton.cubin_of(name) if is_hopper else static_triton.for_blackwell(name)[0]
    kernel = getattr(__import__(name), name)
    return lambda: kernel.compile(arch=arch, constants={"causal": True} if name == "attention" else {}).cubin


def compile_here(compiler, name, arch):
    build, start = builder(compiler, name, arch), time.perf_counter()
    cubin = build()
    sys.stdout.buffer.write(pickle.dumps((time.perf_counter() - start, cubin)))


def compile_cold(compiler, name, arch):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TKDSL_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        command = [sys.executable, __file__, "--one", compiler, name, arch]
        return pickle.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def best_compiles(name, arch, rounds):
    """The row for their times, and then Triton's cubin and ours."""
    runs = [[compile_cold(compiler, name, arch) for compiler in (PEER, OURS)] for _ in range(rounds)]
    (their_time, their_cubin), (our_time, our_cubin) = map(min, zip(*runs))
    times, limit = (f"{their_time:.2f} s", f"{our_time:.2f} s"), MOST_COMPILE_TIME * their_time
    row = f"{name} for {arch}: cold compile (measured)", *times, f"at most {limit:.2f} s", our_time <= limit
    return row, their_cubin, our_cubin


def rows(rounds):
    from benchmarks import (
        static_backward,
        static_bank_conflicts,
        static_blackwell,
        static_encoded,
        static_inner_loops,
        static_streaming,
        static_triton,
    )
    from tkdsl.backends.cuda.toolchain.sass import disassemble

    for name, most in MOST_INSTRUCTIONS.items():
        timing, their_cubin, our_cubin = best_compiles(name, "sm_90a", rounds)
        theirs, ours = steady_state(disassemble(their_cubin)), steady_state(disassemble(our_cubin), name == "attention")
        counts = f"{theirs.per_megaflop:.1f}", f"{ours.per_megaflop:.1f}"
        yield f"{name}: instructions per MFLOP (counted)", *counts, f"at most {most}", ours.per_megaflop <= most
        if name == "attention":
            shares = f"{theirs.hidden_exponentials:.0%}", f"{ours.hidden_exponentials:.0%}"
            yield f"{name}: exponentials with an MMA in flight", *shares, "most", ours.hidden_exponentials > 0.5
        yield timing
    yield best_compiles("attention", "sm_100", rounds)[0]
    yield from static_inner_loops.rows(static_triton.cubin_of)
    yield from static_blackwell.rows(static_triton.for_blackwell)
    yield from static_encoded.rows()
    yield from static_streaming.rows(static_triton.cubin_of)
    yield from static_backward.rows(static_triton.cubin_of)
    yield from static_bank_conflicts.rows(static_triton.simulated)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="of which the best time counts (default: %(default)s)")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        compile_here(*options.one)
    else:
        print(f"| | {PEER} | {OURS} | Target | Holds |\n|---|---|---|---|---|")
        for *cells, holds in rows(max(options.rounds, 1)):
            print(f"| {' | '.join(cells)} | {'yes' if holds else '**no**'} |", flush=True)
