"""Compares the tile sizes that the CPU's model chooses with the best that a wide timed search finds.

The search times the model's shortlist, then schedules drawn at random, then changes to the fastest so far. Its best few
are raced again beside the model's choice, so that one lucky timing decides nothing. With one thread, times are that
thread's own, which other work on the machine disturbs less.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time

from cpu_rows import example, normal, quantised
from fused import PROGRAMS, arguments_for

import tkdsl as tk
from tkdsl.runtime.backends import find_backend

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
SHORTLISTED, FINALISTS, ROUNDS = 6, 3, 7
TARGET = 1.1


def workloads():
    """Each is a function that gives a kernel, its arguments and its constants."""

    def shaped(name, *shapes, **constants):
        return lambda: (example(name), [normal(*shape) for shape in shapes], constants)

    def fused(program):
        return lambda: (tk.kernel(program), arguments_for(program), {})

    return {
        "matmul 1024": shaped("matmul", (1024, 1024), (1024, 1024)),
        "matmul 1000 x 1237 x 1111": shaped("matmul", (1000, 1237), (1237, 1111)),
        "matmul 1024, A transposed": lambda: (example("matmul"), [normal(2048, 1024).T, normal(2048, 1024)], {}),
        "matmul 512 x 3072 x 768, B transposed": lambda: (
            example("matmul"),
            [normal(512, 3072), normal(768, 3072).T],
            {},
        ),
        "matmul 16 x 4096 x 4096": shaped("matmul", (16, 4096), (4096, 4096)),
        "matmul 1 x 4096 x 4096": shaped("matmul", (1, 4096), (4096, 4096)),
        "W4A16": lambda: (example("matmul_w4a16"), quantised(4096, 14336), {}),
        "attention, head 64": shaped("attention", *[(1, 2, 2048, 64)] * 3),
        "attention, head 128, causal": shaped("attention", *[(1, 2, 2048, 128)] * 3, causal=True),
        "softmax": shaped("softmax", (2048, 4096)),
        "layer_norm": shaped("layer_norm", (2048, 4096), (4096,), (4096,)),
        **{program.__name__: fused(program) for program in PROGRAMS if "attention" not in program.__name__},
    }


def shortlist(kernel, args, constants):
    backend = find_backend("cpu")
    variant = kernel._prepare(args, constants, backend)[0]
    entries = backend.shortlist(variant.function, variant.formals.assumptions, SHORTLISTED)
    return [tuple(tuple(pin.tiles.items()) for pin in entry) for entry in entries]


def changed(entry, free, draw, reach):
    """Some of the free tiles, each up to `reach` places along `SIZES`."""
    tiles = [dict(each) for each in entry]
    for grid, name in draw.sample(free, draw.randint(1, min(len(free), 3))):
        place = min(range(len(SIZES)), key=lambda i: abs(SIZES[i] - tiles[grid][name]))
        tiles[grid][name] = draw.choice(SIZES[max(place - reach, 0) : place + reach + 1])
    return tuple(tuple(each.items()) for each in tiles)


def search(kernel, args, constants, seconds, clock):
    """The time of the model's choice, that of the best found, the two schedules, and how many were timed."""

    @functools.cache
    def bound(entry):
        return kernel.on("cpu", schedule=entry and [{"tiles": dict(tiles)} for tiles in entry])

    def timed(entry):
        start = clock()
        bound(entry)(*args, **constants)
        return clock() - start

    entries, times, draw, start = shortlist(kernel, args, constants), {}, random.Random(0), clock()
    free = sorted(
        {(i, name) for entry in entries for i, each in enumerate(entry) for name, _ in set(each) - set(entries[0][i])}
    )
    pending = entries[::-1]
    for _ in range(10_000):
        if (spent := (clock() - start) / seconds) > 1 or not (pending or free):
            break
        entry = pending.pop() if pending else changed(min(times, key=times.get), free, draw, 6 if spent < 0.6 else 2)
        if entry not in times:
            try:
                timed(entry)
            except (tk.CompileError, tk.ArgumentError):  # it breaks a limit
                continue
            times[entry] = min(timed(entry), timed(entry))
    final = dict.fromkeys([None, *sorted(times, key=times.get)[:FINALISTS]], float("inf"))
    for _ in range(ROUNDS):
        final = {entry: min(least, timed(entry)) for entry, least in final.items()}
    best = min(final, key=final.get)
    return final[None], final[best], entries[0], best or entries[0], len(times)


def spell(entry):
    return "; ".join(" ".join(f"{name}={size}" for name, size in tiles) for tiles in entry if tiles)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose name contains this")
    parser.add_argument("--threads", type=int, help="default: as for any call")
    parser.add_argument("--seconds", type=float, default=12, help="how long to search for each row")
    options, ratios = parser.parse_args(), []
    if options.threads:
        os.environ["TKDSL_NUM_THREADS"] = str(options.threads)
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    print("| Work | Model's choice | Best found | Timed | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as os.environ["TKDSL_CACHE_DIR"]:  # where nothing has been tuned
        for name, make in workloads().items():
            if options.only in name:
                ours, least, chosen, best, count = search(*make(), options.seconds, clock)
                ratios.append(ours / least)
                cells = name, f"{spell(chosen)}: {ours * 1e3:.1f} ms", f"{spell(best)}: {least * 1e3:.1f} ms", count
                print("|", " | ".join(map(str, cells)), f"| {ratios[-1]:.2f} |", flush=True)
    if not ratios:
        parser.error(f"no row's name contains {options.only!r}")
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean: {mean:.3f}, which {'meets' if mean <= TARGET else 'misses'} the target of {TARGET}.")


if __name__ == "__main__":
    main()
