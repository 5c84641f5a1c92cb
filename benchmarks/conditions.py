"""The settings under which every library, tkdsl included, runs at its best in the CPU benchmarks."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

# By default a large result is mapped afresh in each call, and its page faults can take most of the time. With these,
# glibc keeps what is freed, as jemalloc and tcmalloc do, and both it and torch ask for huge pages.
_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 36}:glibc.malloc.hugetlb=1",
}
_THREADED = ("TKDSL", "OPENBLAS", "OMP", "MKL", "NUMBA")
# These would keep NumPy from its best code, put torch's threads to sleep between ops, and slow every first call.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY", "PYTHONDONTWRITEBYTECODE")
# Neither is always the faster, so both are timed. Freezing packs the weights, and lets the autotuner write matmuls.
INDUCTOR_OPTIONS = {"default": {}, "tuned": {"freezing": True, "max_autotune": True}}


def default_threads():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("TKDSL_NUM_THREADS") or cores)


def environment(threads):
    kept = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}
    return kept | _ALLOCATOR | {f"{library}_NUM_THREADS": str(threads) for library in _THREADED}


def restart_with(threads):
    """Libraries read their settings as they load, so this script starts again unless it already has them."""
    if (wanted := environment(threads)) != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, wanted)


def describe(threads, *packages):
    """What a published figure has to say of its method."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"Best times on {threads} threads of {processor}, with huge pages and freed memory kept; {versions}."


def inductor(function, options, *example, **keywords):
    """Compiled for this call. Dynamo treats weights as constants only if it sees `freezing` while it traces."""
    import torch
    import torch._inductor.config

    compiled = torch.compile(function, dynamic=False, options=options or None)
    with torch._inductor.config.patch(options):
        compiled(*example, **keywords)
    return compiled


def spell_range(ratios):
    lowest, highest = f"{min(ratios):.2f}", f"{max(ratios):.2f}"
    return lowest if lowest == highest else f"{lowest} to {highest}"
