"""Runs every probe on every back end, and writes what happened as docs/functions.md.

From the repository's root: `PYTHONPATH=tests python -m ir.function_table`.
"""

from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
from ir.probes import GROUPS, SHAPE

import tkdsl as tk
from tkdsl.ir.ops import OPS

PAGE = Path(__file__).parents[2] / "docs" / "functions.md"
BACKENDS = {"interpreter": {"stage": "tile"}, "cpu": {}, "sim": {"arch": "sm_90a"}}
PLUMBING = {"const", "index", "arrange", "cast", "yield", "slice"}  # named only where a function needs nothing else
INTRODUCTION = """# Functions and back ends

Every function, operator and dtype of [the language](language.md), with the ops of the IR that one use of it becomes.
`tests/ir/function_table.py` writes this page by running each use, and a test fails on a hole or a stale row.

| Column | A "yes" means |
|---|---|
| `interpreter` | After tiling, it agrees with the program as written |
| `cpu`, `sim` | The compiled code agrees with the interpreter |
| `cuda` | It compiles to an sm_90a cubin, from the PTX that `sim` ran. No GPU has run it |
"""
Memory = namedtuple("Memory", "spare bytes")


@tk.kernel
def batch(x, i, spare, bytes, *, probes):
    assert x.shape == i.shape == bytes.shape == SHAPE and spare.shape[1] == 16
    out = tk.empty((len(probes), *SHAPE))
    for _ in tk.grid(1):
        for row, probe in enumerate(probes):
            out[row] = probe(x[...], i[...], Memory(spare, bytes))
    return out


def arguments():
    random = np.random.default_rng(0)
    x, (i, spare) = np.float32(random.uniform(0.5, 1.5, SHAPE)), random.integers(0, 16, (2, *SHAPE), np.int32)
    return x, i, spare, np.uint8(random.permutation(256).reshape(SHAPE))


def outcome(kernel, probes):
    """What each probe gives, and the memory after them all."""
    x, i, spare, bytes = arguments()
    return kernel(x, i, spare, bytes, probes=probes), spare


def ops_in(*probes):
    function = batch.on("interpreter")._prepare(arguments(), {"probes": probes})[0].function
    return Counter(op.name for block in (function.checks, function.body) for op in block.walk())


def ops_of(probe):
    added = ops_in(probe) - ops_in(lambda x, i, memory: x)
    return [name for name in OPS if name in added]


def verdicts(probes):
    """For each back end that needs no GPU, whether each probe is right. A refusal is raised, not recorded."""
    expected, memory = outcome(batch.on("interpreter"), probes)
    found = {}
    for backend, options in BACKENDS.items():
        results, spare = outcome(batch.on(backend, **options), probes)
        close = np.isclose(results, expected, rtol=2e-5, atol=1e-5, equal_nan=True)
        found[backend] = close.all(axis=(1, 2)) & (spare == memory).all()
    return found


def section(title):
    probes = GROUPS[title]
    found = verdicts(tuple(probes.values()))
    found["cuda"] = found["sim"]  # which has assembled the cubin
    lines = [f"## {title}", "", f"| Name | Ops | {' | '.join(f'`{name}`' for name in found)} |", "|---" * 6 + "|"]
    for row, (name, probe) in enumerate(probes.items()):
        ops = ops_of(probe)
        shown = " ".join(f"`{op}`" for op in [op for op in ops if op not in PLUMBING] or ops)
        cells = [f"`{name}`".replace("|", "\\|"), shown, *("yes" if right[row] else "NO" for right in found.values())]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page(sections):
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(map(section, GROUPS)), "utf-8")
