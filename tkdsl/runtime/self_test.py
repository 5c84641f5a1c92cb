"""Runs a small attention on one back end and compares it with NumPy: `python -m tkdsl.runtime.self_test BACKEND`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tkdsl.errors import BackendError, Error
from tkdsl.language.library.neural import softmax
from tkdsl.runtime.kernel import kernel

TOLERANCE = 5e-3


@kernel
def attention(q: Any, k: Any, v: Any) -> Any:
    return softmax(q @ k.T / 8).astype(v.dtype) @ v


def self_test(backend: str) -> None:
    arrays = list(np.random.default_rng(0).standard_normal((3, 150, 64)).astype(np.float16))
    q, k, v = (array.astype(np.float64) for array in arrays)
    weights = np.exp(q @ k.T / 8)
    run = attention.on(backend)
    if backend == "cuda":
        import cupy

        result = run(*map(cupy.asarray, arrays)).get()
    else:
        result = run(*arrays)
    if not (error := np.abs(result - weights / weights.sum(1, keepdims=True) @ v).max()) <= TOLERANCE:
        raise BackendError(f"its result is off by {error:.2g}")


if __name__ == "__main__":
    try:
        self_test(sys.argv[1])
    except Error as failure:
        sys.exit(str(failure))
