"""What the examples share when run as scripts: random inputs, and a comparison with NumPy in float64.

`python examples/NAME.py [BACKEND ...]` runs on the interpreter and the simulator unless told otherwise.
"""

import sys

import numpy as np

import tkdsl as tk

TOLERANCE = 4e-3  # of the largest value: a few float16 roundings
_random = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return _random.standard_normal(shape).astype(dtype)


def compare(kernel, reference, *args, **constants):
    expected = reference(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in args), **constants)
    for backend in sys.argv[1:] or ["interpreter", "sim"]:
        try:
            results = run(kernel, backend, args, constants)
        except tk.Error as error:
            sys.exit(f"error: {error}")
        pairs = zip(results, expected) if isinstance(results, tuple) else [(results, expected)]
        error = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
        settings = "".join(f", {name}={getattr(value, '__name__', value)}" for name, value in constants.items())
        verdict = "agrees with" if error <= TOLERANCE else "DIFFERS FROM"
        print(f"{kernel.__name__}{settings} on {backend}: {verdict} NumPy (relative error {error:.1e})")
        if not error <= TOLERANCE:
            sys.exit(1)


def run(kernel, backend, args, constants):
    if backend != "cuda":
        return kernel.on(backend)(*args, **constants)
    bound = kernel.on("cuda")
    import cupy

    results = bound(*map(cupy.asarray, args), **constants)
    return tuple(x.get() for x in results) if isinstance(results, tuple) else results.get()
