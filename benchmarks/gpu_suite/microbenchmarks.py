"""Measures the constants that the cost model assumes. A rehearsal runs each kernel briefly, and measures nothing."""

import math
from functools import partial

import tkdsl as tk
from benchmarks.gpu_suite import handwritten
from benchmarks.gpu_suite.devices import machine_of

_FMA_CYCLES = 4  # the latency of a dependent FMA, on every GPU since Volta
_LOAD_STRIDE = 1056  # words: a new cache line each time, and few pages in all


class Bench:
    def __init__(self, backend):
        import torch

        from benchmarks.gpu_suite import timing

        self.backend, self.machine, self.is_real = backend, machine_of(backend), backend == "cuda"
        self.time_call, device = timing.time_call, timing.torch_device(backend)
        self.zeros = partial(torch.zeros, device=device)
        self.normal = partial(torch.randn, device=device, dtype=torch.float16)

    def size(self, real, rehearsed):
        return real if self.is_real else rehearsed

    def seconds(self, call, cold=False):
        call()
        return self.time_call(self.backend, call)[0 if cold else 1]

    def slope(self, kernel, count, cold=False):
        """Seconds for each of the things that `kernel(count)` repeats."""
        shorter, longer = (self.seconds(partial(kernel, n), cold) for n in (count, 2 * count))
        return (longer - shorter) / count

    def kernel(self, *launch):
        return partial(handwritten.launch, self.backend, *launch)


def dram_bytes_per_second(bench):
    source, target = (bench.zeros(bench.size(1 << 28, 64)) for _ in range(2))
    return 2 * source.nbytes / bench.seconds(lambda: target.copy_(source))


def tensor_flops_per_second(bench):
    """By cuBLAS, on random data, which draws enough power to lower the clock."""
    n = bench.size(8192, 16)
    a, b = bench.normal(n, n), bench.normal(n, n)
    return 2 * n**3 / bench.seconds(lambda: a @ b.T)


def light_load_hertz(bench):
    return _FMA_CYCLES / bench.slope(bench.kernel("dependent_fmas", 1, 1, bench.zeros(1)), bench.size(1 << 15, 64))


def launch_seconds(bench):
    return bench.seconds(bench.kernel("empty", 1, 128, bench.zeros(1)))


@tk.kernel
def _count_up(x, launches):
    for _ in range(launches):
        for t in tk.grid(tk.tiles(len(x))):
            x[t] += 1


def launch_overlap_seconds(bench):
    """What programmatic dependent launch saves for each launch of a chain. Code for `sm_80` goes without it."""
    if not bench.machine.dependent_launch:
        return math.nan
    kernels = (
        partial(_count_up.on(bench.backend, arch=arch), bench.zeros(128)) for arch in ("sm_80", bench.machine.arch)
    )
    ordinary, dependent = (bench.slope(kernel, bench.size(16, 1)) for kernel in kernels)
    return ordinary - dependent


def block_seconds(bench):
    """For an SM to start and retire one warpgroup."""
    out, multiprocessors = bench.zeros(1), bench.size(bench.machine.multiprocessors, 1)
    return bench.slope(lambda n: bench.kernel("empty", n * multiprocessors, 128, out)(), bench.size(1000, 1))


def l2_bytes_per_second(bench):
    words, blocks = bench.size(bench.machine.l2_bytes // 16, 8192), bench.size(2 * bench.machine.multiprocessors, 1)
    kernel = bench.kernel("reread", blocks, bench.size(1024, 128), bench.zeros(words), words // 4)
    return 4 * words / bench.slope(kernel, bench.size(32, 1))


def _load_seconds(bench, cold):
    count = bench.size(500, 2)
    kernel = bench.kernel("dependent_loads", 1, 1, bench.zeros(2 * count * _LOAD_STRIDE), _LOAD_STRIDE)
    return bench.slope(kernel, count, cold)


def dram_load_seconds(bench):
    return _load_seconds(bench, cold=True)


def l2_load_seconds(bench):
    return _load_seconds(bench, cold=False)


def barrier_seconds(bench):
    return bench.slope(bench.kernel("exchange", 1, 256, bench.zeros(256)), bench.size(2000, 2))


def wgmma_seconds(bench):
    if not bench.machine.mma.is_asynchronous:
        return math.nan
    return bench.slope(bench.kernel("awaited_wgmmas", 1, 128, bench.zeros(128)), bench.size(2000, 2))


def smallest_matmul_seconds(bench):
    """One tile and one step, so that setting up the pipeline is nearly all of it."""
    from matmul import matmul

    bound = matmul.on(bench.backend, schedule={"tiles": {"m": 64, "n": 64, "k": 64}, "warps": 4})
    return bench.seconds(partial(bound, bench.normal(64, 64), bench.normal(64, 64)))


MICROBENCHMARKS = {
    function.__name__: function
    for function in (
        dram_bytes_per_second,
        light_load_hertz,
        launch_seconds,
        launch_overlap_seconds,
        block_seconds,
        l2_bytes_per_second,
        dram_load_seconds,
        l2_load_seconds,
        barrier_seconds,
        wgmma_seconds,
        smallest_matmul_seconds,
        tensor_flops_per_second,  # last, for the clock takes a while to recover
    )
}


def measure(backend, name):
    value = MICROBENCHMARKS[name](Bench(backend))
    return {"value": value if math.isfinite(value) else None}


def constants_from(records, machine):
    """The fields of `machine` that the measurements give.

    The model counts cycles of the clock that the tensor cores sustain. Work within an SM takes as many cycles at any
    clock, but memory keeps its own time.
    """
    found = dict.fromkeys(MICROBENCHMARKS, math.nan) | {r["name"]: r["value"] for r in records if r.get("value")}
    light, sustained = found["light_load_hertz"], machine.gigahertz * 1e9
    constants = {}
    # Without wgmma or tcgen05, cuBLAS may use faster instructions than ours.
    if (machine.mma.is_asynchronous or machine.tensor_memory) and found["tensor_flops_per_second"] > 0:
        sustained *= found["tensor_flops_per_second"] / machine.flops_per_second
        constants["gigahertz"] = sustained / 1e9
    setting_up = found["smallest_matmul_seconds"] - found["launch_seconds"] - found["l2_load_seconds"]
    constants |= {
        "boost": light / sustained,
        "dram_bytes_per_second": found["dram_bytes_per_second"],
        "l2_rate": found["l2_bytes_per_second"] / machine.multiprocessors / sustained,
        "load_latency": found["dram_load_seconds"] * sustained,
        "launch_seconds": found["launch_seconds"],
        "barrier_cycles": found["barrier_seconds"] * light,
        "mma_latency": found["wgmma_seconds"] * light,
        "block_cycles": found["block_seconds"] * light,
        "pipeline_cycles": setting_up * light,
    }
    return {name: value for name, value in constants.items() if value > 0}
