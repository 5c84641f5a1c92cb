"""What the examples share when run as scripts: random inputs, a comparison with NumPy in float64, and ranks.

`python examples/NAME.py [BACKEND ...]` runs on the interpreter and the simulator unless told otherwise.
"""

import copy
import os
import sys

import numpy as np

import tkdsl as tk
from tkdsl.backends.cuda.launch.array_libraries import copy_to_cupy

TOLERANCE = 4e-3  # of the largest value: a few float16 roundings


class Draw:
    """Random arrays, the same on every run."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, dtype=np.float16):
        return self.random.standard_normal(shape).astype(dtype)

    def scales(self, *shape, dtype=np.float16):
        return self.random.uniform(0.01, 0.1, shape).astype(dtype)

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.random.integers(low, high, shape).astype(dtype)

    def bytes(self, *shape):
        return self.random.integers(0, 256, shape, np.uint8)

    def order(self, count):
        return self.random.permutation(count).astype(np.int32)

    def cuts(self, length, parts):
        """Where each part of a range starts, and where the last one stops."""
        return np.int32([0, *np.sort(self.integers(0, length, parts - 1)), length])


normal = Draw().normal


def widened(args):
    def widen(x):
        if isinstance(x, list):
            return widened(x)
        return x.astype(np.float64) if hasattr(x, "dtype") and x.dtype.kind not in "biu" else x

    return list(map(widen, args))


def outcome(results, args):
    """A kernel that returns nothing is judged by the members of its lists."""
    return tuple(x for each in args if isinstance(each, list) for x in each) if results is None else results


def compare(kernel, reference, *args, tolerance=TOLERANCE, **constants):
    if {"-h", "--help"} & set(sys.argv):
        print(f"usage: python {sys.argv[0]} [interpreter | sim | cpu | cuda ...]")
        sys.exit()
    expected = reference(*widened(args), **constants)
    for backend in sys.argv[1:] or ["interpreter", "sim"]:
        try:
            results = run(kernel, backend, args, constants)
        except tk.Error as error:
            sys.exit(f"error: {error}")
        pairs = zip(results, expected) if isinstance(results, tuple) else [(results, expected)]
        error = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
        settings = "".join(f", {name}={getattr(value, '__name__', value)}" for name, value in constants.items())
        verdict = "agrees with" if error <= tolerance else "DIFFERS FROM"
        print(f"{kernel.__name__}{settings} on {backend}: {verdict} NumPy (relative error {error:.1e})")
        if not error <= tolerance:
            sys.exit(1)


def run(kernel, backend, args, constants):
    bound, place = kernel.on(backend), to_gpu if backend == "cuda" else copy.copy
    args = [list(map(place, x)) if isinstance(x, list) else place(x) if isinstance(x, np.ndarray) else x for x in args]
    results = outcome(bound(*args, **constants), args)
    if backend != "cuda":
        return results
    return tuple(map(to_host, results)) if isinstance(results, tuple) else to_host(results)


def on_each_rank(check):
    """Under `torchrun`: calls `check(device)` in a process group, with a GPU for each rank if there are enough."""
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"error: start it as `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 {sys.argv[0]}`")
    import torch
    import torch.distributed as dist

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    check(device)
    dist.destroy_process_group()


def to_gpu(array):
    if array.dtype.name.startswith("float8"):  # which CuPy lacks
        import torch

        return torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))
    return copy_to_cupy(array)


def to_host(array):
    return array.get(order="A") if hasattr(array, "get") else array.detach().cpu().numpy()
