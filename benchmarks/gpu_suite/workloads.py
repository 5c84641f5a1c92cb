"""The examples at sizes that fill a GPU, and at sizes that the simulator runs in a moment."""

import importlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import demo
import numpy as np

import tkdsl as tk

_SAMPLED_ROWS = 160  # more than one tile


@dataclass(frozen=True)
class Workload:
    """`make` and `flops` take the sizes. `batched` counts, for each argument, the leading axes that it shares with the
    results and along which the work is independent. `family` names the baselines."""

    example: str
    make: Callable
    full: tuple
    small: tuple
    batched: tuple
    flops: Callable | None = None
    family: str = ""
    constants: dict = field(default_factory=dict)
    reference_constants: dict = field(default_factory=dict)  # where they differ

    @property
    def module(self):
        return importlib.import_module(self.example)

    @property
    def kernel(self):
        return getattr(self.module, self.example)

    @property
    def tolerance(self):
        return getattr(self.module, "TOLERANCE", demo.TOLERANCE)

    def samples(self, arguments):
        """(index, results) from float64 NumPy, for the rows at both ends or the last head: all would take minutes."""
        axes, constants = max(self.batched), self.constants | self.reference_constants
        found = []
        for end in [slice(_SAMPLED_ROWS), slice(-_SAMPLED_ROWS, None)] if axes == 1 else [slice(-1, None)]:
            parts = [x[(end,) * count] for x, count in itertools.zip_longest(arguments, self.batched, fillvalue=0)]
            found.append(((end,) * axes, as_tuple(self.module.reference(*demo.widened(parts), **constants))))
        return found


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def relative_error(results, samples):
    """The greatest error, over the greatest value. NaN anywhere in the results gives NaN."""
    errors = [
        np.abs(got[index] - want).max() / np.abs(want).max()
        for index, expected in samples
        for got, want in zip(results, expected, strict=True)
    ]
    return float(np.max(errors)) if all(np.isfinite(got).all() for got in results) else math.nan


@cache
def _pool():
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32)  # a prime, so that no two rows are alike


def _normal(*shapes, scale=1.0):
    """Float16 arrays. Drawing each of their elements afresh would take longer than all the kernels."""
    pool = (_pool() * scale).astype(np.float16)
    return [np.resize(np.roll(pool, 7919 * (i + 1) + shape[-1]), shape) for i, shape in enumerate(shapes)]


def _operands(orders, m, k, n):
    a, b, bias = *_normal((m, k), (k, n), scale=k**-0.25), *_normal((n,))
    return [x if order == "N" else x.reshape(x.shape[::-1]).T for x, order in zip((a, b), orders)] + [bias]


def _heads(*shape):
    return _normal(shape, shape, shape)


def _saved_for_backward(causal, *shape):
    """The forward pass runs in NumPy, so three heads stand for all of them."""
    few = _normal(*[(min(3, math.prod(shape[:2])), *shape[2:])] * 4)
    out, lse = importlib.import_module("attention_backward").forward(*few[:3], causal=causal)
    return [np.resize(x, shape[:2] + x.shape[1:]) for x in (*few[:3], out, few[3], lse)]


def _mlp(m, d, hidden):
    return _normal((m, d)) + _normal((d, hidden), (hidden, d), scale=d**-0.5)


def _grouped_heads(b, h, n, d):
    return _normal((b, h, n, d), *[(b, h // 4, n, d)] * 2)


def _key_value_cache(b, h, n, d):
    return [*_normal((b, h, 1, d), (b, h, n, d), (b, h, n, d)), np.full(b, n, np.int32)]


def _classifier(m, k, classes):
    return [*_normal((m, k), (classes, k), scale=k**-0.25), np.arange(m) * 7919 % classes]


def _product_flops(m, k, n, *_):
    return 2 * m * k * n


def _attention_flops(products, causal, b, h, n, d):
    return products * b * h * n * n * d * (1 if causal else 2)


def _matmul(orders):
    return Workload(
        "matmul",
        partial(_operands, orders),
        (4096, 4096, 4096),
        (72, 80, 136),
        (1, 0, 0),
        _product_flops,
        "matmul",
        {"activation": tk.relu},
        {"activation": lambda x: x.clip(0)},
    )


def _attention(head, causal, example="attention", family="attention"):
    sizes = (4, 32 if head <= 128 else 16, 4096, head), (1, 1, 136, head)
    flops = partial(_attention_flops, 2, causal)
    return Workload(example, _heads, *sizes, (2, 2, 2), flops, family, {"causal": causal})


def _attention_variant(example, flops=None, make=_heads, heads=1, family=""):
    return Workload(example, make, (4, 32, 2048, 128), (1, heads, 72, 64), (2, 2, 2), flops, family)


def _attention_backward(causal):
    sizes, flops = ((4, 32, 2048, 128), (1, 1, 72, 64)), partial(_attention_flops, 5, causal)
    make = partial(_saved_for_backward, causal)
    return Workload("attention_backward", make, *sizes, (2,) * 6, flops, "attention_backward", {"causal": causal})


def _rows(example, vectors):
    def make(m, n):
        return _normal((m, n), *[(n,)] * vectors)

    return Workload(example, make, (16384, 4096), (9, 520), (1, *[0] * vectors), family=example)


def _own_inputs(example, full, batched=(0,), flops=None):
    """For an example that makes its own inputs, which are small unless it is given sizes."""

    def make(*sizes):
        return importlib.import_module(example).inputs(demo.Draw(), *sizes)

    return {example: Workload(example, make, full, (), batched, flops)}


WORKLOADS = {
    **{f"matmul {orders}": _matmul(orders) for orders in ("NN", "NT", "TN", "TT")},
    "softmax": _rows("softmax", 0),
    "layer_norm": _rows("layer_norm", 2),
    **{f"attention {head}": _attention(head, False) for head in (64, 80, 96, 128, 256)},
    **{f"attention {head} causal": _attention(head, True) for head in (64, 128)},
    "attention_tiled 128": _attention(128, False, "attention_tiled", family=""),
    "attention_tiled 128 causal": _attention(128, True, "attention_tiled", family=""),
    "attention_grouped": _attention_variant(
        "attention_grouped", partial(_attention_flops, 2, False), _grouped_heads, 4, "attention_grouped"
    ),
    "attention_softcap": _attention_variant("attention_softcap", partial(_attention_flops, 2, False)),
    "attention_alibi": _attention_variant("attention_alibi", partial(_attention_flops, 2, True)),
    "attention_window": _attention_variant("attention_window"),
    "attention_decode": Workload(
        "attention_decode",
        _key_value_cache,
        (1, 32, 16384, 128),
        (1, 1, 264, 64),
        (2, 2, 2, 1),
        family="attention_decode",
    ),
    "attention_backward": _attention_backward(False),
    "attention_backward causal": _attention_backward(True),
    "linear_attention": Workload("linear_attention", _heads, (8, 32, 2048, 128), (1, 1, 136, 64), (2, 2, 2)),
    "fused_mlp": Workload(
        "fused_mlp", _mlp, (16384, 128, 4096), (72, 64, 136), (1, 0, 0), lambda m, d, h: 4 * m * d * h, "fused_mlp"
    ),
    "linear_cross_entropy": Workload(
        "linear_cross_entropy",
        _classifier,
        (8192, 1024, 32768),
        (72, 64, 136),
        (1, 0, 1),
        _product_flops,
        "linear_cross_entropy",
    ),
    **_own_inputs("attention_paged", (64, 8, 2048, 128)),
    **_own_inputs("attention_varlen", (16384, 16, 128, 16)),
    **_own_inputs("rope", (16384, 32, 128), (1, 1)),
    **_own_inputs("matmul_moe", (4096, 4096, 4096, 8), (1, 1), lambda *sizes: 2 * _product_flops(*sizes)),
    **_own_inputs("multi_lora", (4096, 4096, 4096, 16), flops=_product_flops),
    **_own_inputs("matmul_w4a16", (16, 4096, 14336), flops=_product_flops),
    **_own_inputs("matmul_w4a8", (512, 4096, 14336), (1, 1), _product_flops),
    **_own_inputs("matmul_w6a16", (16, 4096, 14336), flops=_product_flops),
    **_own_inputs("matmul_nf4", (16, 4096, 14336), flops=_product_flops),
    **_own_inputs("matmul_fp8", (4096, 4096, 4096), (1, 1), _product_flops),
    **_own_inputs("matmul_mxfp4", (4096, 4096, 4096), (1, 1), _product_flops),
    **_own_inputs("attention_fp8", (4, 32, 2048, 128), (2, 2, 2, 2), partial(_attention_flops, 2, False)),
    **_own_inputs("matmul_int8_slices", (4096, 4096, 4096), (1,), _product_flops),
    **_own_inputs("selective_scan", (2, 2048, 4096), (1, 1, 0, 1, 1)),
    **_own_inputs("gated_linear_attention", (8, 32, 2048, 128), (2, 2, 2, 2)),
    **_own_inputs("convolution", (32, 56, 56, 128, 128), flops=lambda *sizes: 18 * math.prod(sizes)),
    **_own_inputs(
        "matmul_block_sparse", (4096, 4096, 4096, 1024), flops=lambda m, k, n, count: 2 * count * 64 * 64 * n
    ),
    **_own_inputs("nearest_neighbours", (8192, 65536, 128), (1,), _product_flops),
    **_own_inputs("dropout", (16384, 4096)),
    **_own_inputs("histogram", (1 << 26,)),
}
