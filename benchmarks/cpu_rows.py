"""Measures one group of rows for `cpu.py`, which sets the environment, and prints each as a line of JSON."""

import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

import numpy as np  # noqa: E402

LEAST_ROUNDS = 3
SETTLING = 0.15  # seconds for one library's idle threads to stop spinning before the next is timed
CLOCK = time.thread_time if os.environ.get("TKDSL_NUM_THREADS") == "1" else time.perf_counter
MATMULS = [
    *((size, size, size, "") for size in (1024, 2048, 4096)),
    (1000, 1237, 1111, ""),
    *((2048, 2048, 2048, transposed) for transposed in ("A", "B", "AB")),
    (16, 4096, 4096, ""),
    (512, 3072, 768, ""),
    *((rows, 768, 3072, "B") for rows in (4, 50, 197)),  # as in a model's linear layers
    *((1, 4096, 14336, transposed) for transposed in ("", "B")),
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def quantised(k, n):
    """One row of activations, int4 weights, and a scale for each 128 of those."""
    return importlib.import_module("matmul_w4a16").inputs(importlib.import_module("demo").Draw(), M=1, K=k, N=n)


def example(name):
    return getattr(importlib.import_module(name), name)


def race(contestants, seconds, tolerance=1e-4, unchecked=()):
    """The best time of each, taking turns. The first run of each is checked against tkdsl's, and not timed."""
    ours = None
    for name, run in contestants.items():
        result = run()
        result = result.float().numpy() if hasattr(result, "numpy") else result
        ours = result if ours is None else ours
        if name not in unchecked and not np.abs(result - ours).max() <= tolerance * np.abs(ours).max():
            sys.exit(f"tkdsl differs from {name}")
    best, rounds, end = dict.fromkeys(contestants, np.inf), 0, time.perf_counter() + seconds
    while rounds < LEAST_ROUNDS or time.perf_counter() < end:
        for name, run in contestants.items():
            time.sleep(SETTLING)
            turn_end = time.perf_counter() + SETTLING
            while time.perf_counter() < turn_end:
                best[name] = min(best[name], timeit.timeit(run, timer=CLOCK, number=1))
        rounds += 1
    return best


def matmul_row(m, k, n, transposed, seconds):
    import torch

    a = normal(k, m).T if "A" in transposed else normal(m, k)
    b = normal(n, k).T if "B" in transposed else normal(k, n)
    left, right, matmul = torch.from_numpy(a), torch.from_numpy(b), example("matmul")
    times = race({"tkdsl": lambda: matmul(a, b), "NumPy": lambda: a @ b, "torch": lambda: left @ right}, seconds)
    return {"times": times, "flops": 2 * m * k * n, "targets": {"NumPy": 0.9, "torch": 0.9}}


def bfloat16_row(seconds):
    import torch

    from tkdsl.backends.cpu.llvm.native import host

    a, matmul = torch.from_numpy(normal(1024, 1024)).bfloat16(), example("matmul")
    times = race({"tkdsl": lambda: matmul(a, a), "torch": lambda: a @ a}, seconds, tolerance=1e-2)
    has_instruction = host().has("avx512bf16") or host().has("bf16")
    return {"times": times, "flops": 2 * 1024**3, "targets": {"torch": 0.85} if has_instruction else {}}


def w4a16_row(loop_free, seconds):
    """NumPy has the decoded weights in float32, and is timed in both layouts."""
    import tkdsl as tk

    @tk.kernel
    def plain(x, w, scales):
        return (x @ (tk.unpack(w, tk.int4).astype(x.dtype) * scales.repeat(128, axis=1)).T).astype(x.dtype)

    x, w, scales = quantised(4096, 14336)
    codes = np.stack([w << 4, w], axis=-1).view(np.int8).reshape(len(w), -1) >> 4
    row, by_column = x.astype(np.float32), (codes * scales.astype(np.float32).repeat(128, axis=1)).T
    by_row, kernel = np.ascontiguousarray(by_column), plain if loop_free else example("matmul_w4a16")
    contestants = {
        "tkdsl": lambda: kernel(x, w, scales),
        "NumPy": lambda: row @ by_row,
        "NumPy on `w.T`": lambda: row @ by_column,
    }
    return {"times": race(contestants, seconds, tolerance=2e-3), "targets": dict.fromkeys(list(contestants)[1:], 3)}


def contraction_row(name, seconds):
    """As a user might write it, against the best order by hand. Both are tkdsl kernels."""
    import tkdsl as tk

    *programs, shapes = importlib.import_module("contractions").CONTRACTIONS[name]
    arguments = [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]
    runs = (functools.partial(tk.kernel(program), *arguments) for program in programs)
    return {"times": race(dict(zip(("tkdsl", "by hand"), runs)), seconds), "targets": {"by hand": 1 / 1.2}}


def attention_row(shape, causal, seconds):
    """Causal attention counts half the operations. NumPy's matmul is scaled to as many."""
    import torch

    q, k, v = np.split(normal(3, *shape), 3)
    tensors, square, attention = list(map(torch.from_numpy, (q, k, v))), normal(2048, 2048), example("attention")
    contestants = {
        "tkdsl": lambda: attention(q, k, v, causal=causal),
        "SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal),
        "NumPy matmul": lambda: square @ square,
    }
    times, flops = race(contestants, seconds, unchecked=["NumPy matmul"]), 4 * q.size * shape[1] / (1 + causal)
    times["NumPy matmul"] *= flops / (2 * 2048**3)
    return {"times": times, "flops": flops, "targets": {"SDPA": 1.15, "NumPy matmul": 0.7}}


def sparse_attention_row(name, is_backward, seconds):
    """The rival is the same kernel with a mask that keeps everything, scaled to as many blocks of 128 x 128."""
    import torch

    from benchmarks.gpu_suite.calls import find_kernel

    if name == "attention_within_documents":
        sparse, dense, share = np.arange(4096)[None] // 256, np.zeros((1, 4096), np.int64), 48 / 528
    else:
        sparse = np.random.default_rng(0).permuted(np.broadcast_to(np.arange(32) < 4, (8, 32, 32)), axis=-1)
        dense, share = np.ones_like(sparse), 1 / 8
    tensors = [torch.from_numpy(x).requires_grad_(is_backward) for x in normal(3, 1, 8, 4096, 64)]

    def timed(mask):
        forward = functools.partial(find_kernel(name), *tensors, torch.from_numpy(mask))
        out = forward()
        return (lambda: torch.autograd.grad(out, tensors, out, retain_graph=True)[0]) if is_backward else forward

    times = race({"tkdsl": timed(sparse), "all visible": timed(dense)}, seconds, unchecked=["all visible"])
    times["all visible"] *= share
    return {"times": times, "targets": {"all visible": 1 / 1.3}}


def numba_kernels():
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def softmax(x):
        out = np.empty_like(x)
        for i in numba.prange(len(x)):
            top, total = x[i].max(), np.float32(0)
            for j in range(x.shape[1]):
                out[i, j] = np.exp(x[i, j] - top)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] /= total
        return out

    @numba.njit(parallel=True, fastmath=True)
    def layer_norm(x, weight, bias):
        out = np.empty_like(x)
        for i in numba.prange(len(x)):
            mean, squares = np.float32(x[i].mean()), np.float32(0)
            for j in range(x.shape[1]):
                squares += (x[i, j] - mean) ** 2
            scale = np.float32(1 / np.sqrt(squares / x.shape[1] + 1e-5))
            for j in range(x.shape[1]):
                out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
        return out

    return {"softmax": softmax, "layer_norm": layer_norm}


def rowwise_row(name, seconds):
    import torch

    in_torch = {
        "softmax": lambda x: torch.softmax(x, 1),
        "layer_norm": lambda x, weight, bias: torch.nn.functional.layer_norm(x, (4096,), weight, bias),
    }
    arrays = [normal(4096, 4096), *(normal(2, 4096) if name == "layer_norm" else ())]
    tensors = list(map(torch.from_numpy, arrays))
    contestants = {
        "tkdsl": functools.partial(example(name), *arrays),
        "torch": functools.partial(in_torch[name], *tensors),
        "torch.compile": functools.partial(torch.compile(in_torch[name]), *tensors),
        "Numba": functools.partial(numba_kernels()[name], *arrays),
        "copy": arrays[0].copy,
    }
    times = race(contestants, seconds, unchecked=["copy"])
    return {"times": times, "targets": {"torch": 1, "torch.compile": 1, "Numba": 1, "copy": 1 / 1.5}}


def adamw_row(width, seconds):
    """A whole step, as a training loop makes it. Each side has its own parameters and state."""
    import torch

    module = importlib.import_module("adamw")
    shapes, steps = module.gpt2_shapes(width=width, vocabulary=50257 * width // 768), itertools.count(1)
    ours, theirs = ([torch.nn.Parameter(torch.full(shape, 0.5)) for shape in shapes] for _ in range(2))
    means, squares = ([torch.zeros(shape) for shape in shapes] for _ in range(2))
    for a, b in zip(ours, theirs):
        a.grad = b.grad = torch.from_numpy(normal(*a.shape))
    optimizer = torch.optim.AdamW(theirs, lr=1e-3, fused=True)

    @torch.no_grad()
    def step():
        module.adamw(ours, [p.grad for p in ours], means, squares, 1e-3, next(steps))
        return ours[1].detach()

    times = race({"tkdsl": step, "torch": lambda: optimizer.step() or theirs[1].detach()}, seconds, 1e-5)
    return {"times": times, "targets": {"torch": 1}}


def fft_row(name, batch, n, seconds):
    """NumPy's `fft` and `rfft` compute in float64 unless they scale their results, as its inverses always do."""
    import tkdsl as tk

    length = n // 2 + 1 if name == "irfft" else n
    x = normal(batch, n) if name == "rfft" else normal(batch, 2 * length).view(np.complex64)
    kernel = tk.kernel(lambda x: getattr(tk.fft, name)(x))
    times = race({"tkdsl": lambda: kernel(x), "NumPy": lambda: getattr(np.fft, name)(x)}, seconds)
    return {"times": times, "targets": {"NumPy": 1 / 1.5}}


def sorting_row(name, length, k, seconds):
    """Of half a million elements in all, with no ties, so that torch's indices are the same."""
    import torch

    import tkdsl as tk

    numbers = np.unique(normal(2 * length))
    rows = np.broadcast_to(np.random.default_rng(0).choice(numbers, length, False), (512_000 // length, length))
    x, extra = np.random.default_rng(0).permuted(rows, axis=1).copy(), (k,) if name == "topk" else ()
    kernel, tensor = tk.kernel(lambda x: getattr(tk, name)(x, *extra)), torch.from_numpy(x)

    def first(results):
        return results[0] if isinstance(results, tuple) else results

    contestants = {"tkdsl": lambda: first(kernel(x)), "torch": lambda: first(getattr(torch, name)(tensor, *extra))}
    return {"times": race(contestants, seconds, tolerance=0), "targets": {"torch": 1}}


def scaling_row(name, seconds):
    square = normal(2048, 2048)
    arrays = [square] * 2 if name == "matmul" else [normal(1, 8, 2048, 128)] * 3
    ours = functools.partial(example(name), *arrays, **({} if name == "matmul" else {"causal": True}))
    return {"times": race({"tkdsl": ours, "NumPy": lambda: square @ square}, seconds, unchecked=["NumPy"])}


def first_call(name):
    """Run in a process of its own: the seconds to import, and then to make the first call."""
    start = time.perf_counter()
    kernel = example(name)
    importlib.import_module("tkdsl.backends.cpu.backend")
    imported = time.perf_counter()
    arrays = [normal(64, 64)] * 2 if name == "matmul" else [normal(1, 1, 64, 64)] * 3
    seconds = timeit.timeit(lambda: kernel(*arrays), number=1)
    assert "ml_dtypes" not in sys.modules
    print(json.dumps([imported - start, seconds]))


def latency_rows():
    tiny, matmul = normal(4, 4), example("matmul")
    np.testing.assert_allclose(matmul(tiny, tiny), tiny @ tiny, atol=1e-5)
    yield "Cached call, 4 x 4 matmul", min(timeit.repeat(lambda: matmul(tiny, tiny), number=1000)) / 1000, 15e-6
    for name in ("matmul", "attention"):
        cold, *warm = (json.loads(subprocess.check_output([sys.executable, __file__, name])) for _ in range(4))
        yield f"Cold compile, {name}", cold[1], 1
        yield f"First call from the disk cache, {name}", min(seconds for _, seconds in warm), 0.05
    yield "Importing tkdsl and LLVM, after NumPy", min(seconds for seconds, _ in warm), None


def rows_of(group):
    row = functools.partial
    return {
        "matmul": {
            f"float32 matmul {m} x {k} x {n}" + (f", {' and '.join(t)} transposed" if t else ""): row(
                matmul_row, m, k, n, t
            )
            for m, k, n, t in MATMULS
        },
        "bfloat16": {"bfloat16 matmul 1024 x 1024 x 1024": bfloat16_row},
        "int4": {
            "W4A16 1 x 4096 x 14336, " + ("loop-free" if loop_free else "tile loops"): row(w4a16_row, loop_free)
            for loop_free in (False, True)
        },
        "attention": {
            f"Attention {' x '.join(map(str, shape))}" + (", causal" if causal else ""): row(
                attention_row, shape, causal
            )
            for shape in ((8, 2048, 64), (8, 2048, 128), (96, 577, 64))  # the last has a short last tile
            for causal in (False, True)
        },
        "masks": {
            f"{label}, {'backward' if is_backward else 'forward'}": row(sparse_attention_row, name, is_backward)
            for label, name in (
                ("16 documents", "attention_within_documents"),
                ("1/8 of blocks", "attention_with_block_mask"),
            )
            for is_backward in (False, True)
        },
        "rows": {f"{name} 4096 x 4096": row(rowwise_row, name) for name in ("softmax", "layer_norm")},
        "fft": {f"{name} 1024 x 1024": row(fft_row, name, 1024, 1024) for name in ("fft", "ifft", "rfft", "irfft")},
        "sorting": {
            f"{name}{f' {k}' if k else ''} of rows of {length}": row(sorting_row, name, length, k)
            for length in (100, 1000, 8192, 128_000)
            for name, k in (("sort", 0), ("argsort", 0), *(("topk", k) for k in (1, 8, 32, 256, 2048) if k < length))
        },
        "contractions": {
            name: row(contraction_row, name) for name in importlib.import_module("contractions").CONTRACTIONS
        },
        "lists": {f"AdamW over GPT-2's 148 arrays, width {width}": row(adamw_row, width) for width in (768, 48)},
        "threads": {"matmul 2048": row(scaling_row, "matmul"), "Causal attention": row(scaling_row, "attention")},
    }[group]


def main(group, seconds, only):
    if group == "latency":
        rows = ({"name": name, "seconds": took, "limit": limit} for name, took, limit in latency_rows() if only in name)
    else:
        rows = ({"name": name} | run(float(seconds)) for name, run in rows_of(group).items() if only in name)
    for row in rows:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    (first_call if len(sys.argv) == 2 else main)(*sys.argv[1:])
