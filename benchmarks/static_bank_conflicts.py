"""Bank conflicts, for `static.py`. Each kernel is scheduled for its real sizes, and simulated whole at small ones."""

from typing import NamedTuple

import numpy as np
from attention import attention

import tkdsl as tk
from benchmarks.gpu_suite.kernels import product, transpose
from tkdsl.backends import sim

SIZE = 256
ORDERS = {"CC": "a @ b", "CF": "a @ b.T", "FC": "a.T @ b", "FF": "a.T @ b.T"}


class Case(NamedTuple):
    kernel: tk.Kernel
    signature: str
    dtype: object
    shapes: list[tuple[int, ...]]
    orders: str
    constants: dict

    def run(self):
        """Returns the arguments, the result and the record of the launch."""
        random, pairs = np.random.default_rng(0), zip(self.shapes, self.orders)
        arguments = [random.integers(0, 4, shape).astype(self.dtype.dtype, order=order) for shape, order in pairs]
        (launch,) = self.kernel.compile(self.signature, constants=self.constants).report.to_dict()["launches"]
        with sim.recording() as records:
            result = self.kernel.on("sim", schedule=launch["schedule"])(*arguments, **self.constants)
        return arguments, result, records[0]


def _transpose(dtype):
    return Case(transpose, f"{dtype.short}[M=16384, N=16384]", dtype, [(SIZE, SIZE)], "C", {})


def _product(dtype, precision, orders):
    a, b = (":T" if order == "F" else "" for order in orders)
    signature = f"{dtype.short}[M=4096, K=4096]{a}, {dtype.short}[K, N=4096]{b}"
    return Case(product, signature, dtype, [(SIZE, SIZE)] * 2, orders, {"precision": precision})


def _short_attention(queries):
    signature = f"f16[B=4, H=32, {queries}, 128], f16[B, H, N=4096, 128], f16[B, H, N, 128]"
    return Case(attention, signature, tk.float16, [(1, 1, n, 128) for n in (queries, SIZE, SIZE)], "CCC", {})


PRODUCTS = {"tf32": (tk.float32, "tf32"), "int8": (tk.int8, None), "float32": (tk.float32, None)}
CASES = {
    **{f"{dtype} transpose": _transpose(dtype) for dtype in (tk.uint8, tk.bfloat16, tk.float32, tk.float64)},
    **{f"{name} {text}": _product(*kind, orders) for name, kind in PRODUCTS.items() for orders, text in ORDERS.items()},
    **{f"attention of {queries} x 4,096": _short_attention(queries) for queries in (1, 32)},
}


def _share(record):
    return f"{record.conflicts / max(record.wavefronts, 1):.0%}"


def rows(simulate_peer):
    for name, case in CASES.items():
        arguments, result, ours = case.run()
        theirs = ""
        if case.kernel is not attention:
            peer_result, precision = np.zeros(result.shape, result.dtype), case.constants.get("precision") or "ieee"
            theirs = _share(simulate_peer(arguments, peer_result, precision))
            np.testing.assert_array_equal(peer_result, result)
        yield f"{name}: wavefronts from bank conflicts (simulated)", theirs, _share(ours), "none", not ours.conflicts
