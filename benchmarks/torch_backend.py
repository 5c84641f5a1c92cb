"""`torch.compile(backend="tkdsl")` on the host, beside eager and Inductor, which needs a C++ compiler.

Each result is checked against eager's. A ratio is the speed over eager's.
"""

import argparse
import statistics

import timing
import torch
from torch_modules import MODULES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="TEXT", help="just the modules whose names contain one of these")
    parser.add_argument("--size", type=int, default=10, help="the scale of the modules and their inputs")
    parser.add_argument("--backends", nargs="+", default=["tkdsl", "inductor"])
    timing.add_options(parser, seconds=0.5)
    options = parser.parse_args()
    timing.use_threads(options)
    torch.set_grad_enabled(False)
    ratios = {backend: [] for backend in options.backends}
    print(f"| Module | eager | {' | '.join(ratios)} |\n|{'---|' * (len(ratios) + 2)}")
    for name in (name for name in MODULES if any(text in name for text in options.only or [""])):
        torch.compiler.reset()
        module, *inputs = MODULES[name](options.size)
        models = {"eager": module.eval()} | {backend: torch.compile(module, backend=backend) for backend in ratios}
        for backend in ratios:
            torch.testing.assert_close(models[backend](*inputs), module(*inputs), rtol=1e-3, atol=1e-3)
        times = timing.best_times({key: lambda f=f, xs=inputs: f(*xs) for key, f in models.items()}, options)
        for backend, found in ratios.items():
            found.append(times["eager"] / times[backend])
        cells = [f"{times[backend] * 1e3:.2f} ms, {found[-1]:.2f}" for backend, found in ratios.items()]
        print(f"| {name} | {times['eager'] * 1e3:.2f} ms | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(found):.2f}" for found in ratios.values() if found]
    print(f"| Geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
