"""`torch.compile(backend="tkdsl")` on the host, beside eager and Inductor, which needs a C++ compiler.

Each result is checked against eager's. Inductor's time is the better of two: with its defaults, and with frozen weights
and autotuning. Compiling takes far longer than timing, and both compilers keep what they make on disk: a run with
`--compile-only` makes the next one short. Inductor's autotuner times its choices even then, so leave the cores free.
The first call is cold only if its cache is.
"""

import argparse
import functools
import statistics
import sys
import time
import traceback

import conditions
import timing
import torch
from torch_modules import HELD_OUT, KINDS, MODULES


def compile_with(backend, module, inputs):
    """One model for each of the back end's settings."""
    if backend != "inductor":
        model = torch.compile(module, backend=backend)
        model(*inputs)
        return [model]
    models = []
    for name, options in conditions.INDUCTOR_OPTIONS.items():
        try:
            models.append(conditions.inductor(module, options, *inputs))
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not models:
                raise
            print(f"Inductor's {name} settings fail on the next module: {error}", file=sys.stderr)
    return models


def measure(make, options):
    """The best time of each back end and of eager, and the time that each back end took to compile."""
    torch.compiler.reset()
    torch.manual_seed(0)  # small frozen weights are part of the key of Inductor's cache
    module, *inputs = make(options.size)
    models, compile_times = {("eager", 0): module.eval()}, {}
    clock = time.process_time if options.busy else time.perf_counter
    for backend in options.backends:
        start = clock()
        models |= {(backend, i): model for i, model in enumerate(compile_with(backend, module, inputs))}
        compile_times[backend] = clock() - start
    expected = module(*inputs)
    for model in models.values():
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-3, atol=1e-3 * min(1, expected.abs().max().item()))
    if options.compile_only:
        return {}, compile_times
    times = timing.best_times({key: functools.partial(model, *inputs) for key, model in models.items()}, options)
    best = {name: min(taken for (backend, _), taken in times.items() if backend == name) for name, _ in times}
    return best, compile_times


def summarise(ratios):
    return f"{conditions.spell_range(ratios)}, geometric mean {statistics.geometric_mean(ratios):.2f}"


def choose_modules(options):
    pool = HELD_OUT if options.held_out else MODULES
    kinds = [KINDS[kind] for kind in options.kinds]
    return {
        name: make
        for name, make in pool.items()
        if any(name in kind for kind in kinds)
        and any(name == text if text in pool else text in name for text in options.only or [""])
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="NAME", help="just these modules; part of a name selects several")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="just the modules of these kinds")
    parser.add_argument("--held-out", action="store_true", help="run the fifth on which nothing is tuned, instead")
    parser.add_argument("--compile-only", action="store_true", help="fill the caches and check results; time nothing")
    parser.add_argument("--size", type=int, default=10, help="the scale of the modules and their inputs")
    parser.add_argument("--backends", nargs="+", default=["tkdsl", "inductor"], help="the first is the one compared")
    timing.add_options(parser, seconds=0.5)
    options = parser.parse_args()
    if not (modules := choose_modules(options)):
        parser.error("no module has such a name and kind")
    timing.set_conditions(options)
    torch.set_grad_enabled(False)
    ours, *peers = options.backends
    ratios, failed = {peer: [] for peer in ("eager", *peers)}, []
    titles = ["Module", "First call", ours, *(f"{peer}, and our speed over it" for peer in ratios)]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for name, make in modules.items():
        try:
            times, compile_times = measure(make, options)
        except Exception:  # one module must not cost the rest of a long run
            traceback.print_exc()
            failed.append(name)
            continue
        cells = [name, f"{compile_times[ours]:.1f} s"]
        if times:
            cells.append(f"{times[ours] * 1e3:.3f} ms")
            for peer, found in ratios.items():
                found.append(times[peer] / times[ours])
                cells.append(f"{times[peer] * 1e3:.3f} ms, {found[-1]:.2f}")
        else:
            cells += ["", "", *(f"compiled in {compile_times[peer]:.1f} s" for peer in peers)]
        print(f"| {' | '.join(cells)} |", flush=True)
    if count := len(ratios["eager"]):
        print(f"| All {count} | | | {' | '.join(map(summarise, ratios.values()))} |")
    if failed:
        sys.exit(f"These failed, and are not in the means: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
