"""Counts in the main loops of the sparse and block-scaled matmuls, for `static.py`."""

from benchmarks.machine_code import summing_loop

MMAS = r"(UTC)?[HIOQ]G?MMA"
# The most instructions for each MMA, in the loop that issues them.
TARGETS = {
    ("matmul_sparse", "sm_80"): 8,
    ("matmul_sparse", "sm_90a"): 25,
    ("matmul_sparse", "sm_120"): 13,
    ("matmul_sparse", "sm_100"): 16,
    ("matmul_mxfp8", "sm_100"): 10,
    ("matmul_mxfp4", "sm_100"): 16,
    ("matmul_nvfp4", "sm_100"): 16,
    ("matmul_mxfp8", "sm_120"): 4,
    ("matmul_mxfp4", "sm_120"): 5,
    ("matmul_nvfp4", "sm_120"): 5,
}


def row(name, arch):
    built = getattr(__import__(name), name).compile(arch=arch)
    loop, most = summing_loop(built.sass, MMAS), TARGETS[name, arch]
    found = f"{len(loop.instructions)} for {loop.count(MMAS)}"
    if "STTM" in built.sass:
        found += f", and {len(summing_loop(built.sass, 'STTM').instructions)} in the consumers"
    holds = "STL" not in built.sass and len(loop.instructions) <= most * loop.count(MMAS)
    return f"{name} on {arch}: instructions for MMAs (counted)", "", found, f"at most {most} for each", holds


def rows():
    return (row(*key) for key in TARGETS)
