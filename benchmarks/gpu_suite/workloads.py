"""The one list of workloads: the examples at sizes that fill a GPU, and at sizes that the simulator runs in a moment.

To add one, give it a row in `WORKLOADS`, and its example a function in `formulas.py`. Without that function, the
example's NumPy reference checks it, which may be slow. Each call of `calls.py` is a workload too.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import demo
import numpy as np

import tkdsl as tk
from benchmarks.gpu_suite import peers
from benchmarks.gpu_suite.call_arguments import arguments_of
from benchmarks.gpu_suite.calls import CALLS, find_kernel
from benchmarks.gpu_suite.peers import Peer

RUNNERS_UP = 5  # for the main workloads
BFLOAT16_TOLERANCE = 8 * demo.TOLERANCE  # It has three bits fewer than float16.
# The calls that a visit has time for. They take the paths of the planner that no example does.
DEFAULT_CALLS = ("linear_16_4096_4096", "linear_1536_4096_4096", "softmax_few", "rms_32768", "cumsum_1m", "paged_1")
DEFAULT_CALLS += ("decoder_layer", "sparse_matvec", "rmsgrad_1024")


@dataclass(frozen=True)
class Workload:
    """`make` and `flops` take the sizes.

    `sample` cuts out of the arguments a part that NumPy can check at full size, and gives it with its index in the
    result. `runners_up` counts the schedules to time besides the scheduler's choice.
    """

    example: str
    make: Callable
    full: tuple
    small: tuple
    flops: Callable | None = None
    peers: tuple = ()
    constants: dict = field(default_factory=dict)
    reference_constants: dict = field(default_factory=dict)  # where they differ
    sample: Callable | None = None
    runners_up: int = 0
    gradient: bool = False  # whether the work is the derived backward
    has_lists: bool = False  # It updates them, and their members stand for its results.
    by_default: bool = True  # or else only when it is asked for

    @property
    def module(self):
        return importlib.import_module(self.example)

    @property
    def kernel(self):
        return getattr(self.module, self.example)

    @property
    def tolerance(self):
        return getattr(self.module, "TOLERANCE", demo.TOLERANCE)

    def numpy_reference(self, arguments):
        return self.module.reference(*demo.widened(arguments), **self.constants | self.reference_constants)


class CallWorkload(Workload):
    """One of `CALLS`. Its `example` may name a kernel of `kernels.py`, and only torch checks it."""

    numpy_reference = None

    @property
    def kernel(self):
        return find_kernel(self.example)

    @property
    def tolerance(self):
        return 2**-4 if self.example == "attention_fp8" else BFLOAT16_TOLERANCE


@cache
def _pool():
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32)  # a prime, so that no two rows are alike


class _QuickDraw(demo.Draw):
    """Repeats one pool of numbers. Drawing each element afresh would take longer than all the kernels."""

    def normal(self, *shape, dtype=np.float16, scale=1.0):
        pool = np.roll(_pool(), self.random.integers(len(_pool())))[: math.prod(shape)]
        return np.resize((pool * scale).astype(dtype), shape)


def _normal(*shapes):
    draw = _QuickDraw()
    return [draw.normal(*shape) for shape in shapes]


def _operands(orders, m, k, n):
    draw = _QuickDraw()
    a, b = draw.normal(m, k, scale=k**-0.25), draw.normal(k, n, scale=k**-0.25)
    return [x if order == "N" else x.reshape(x.shape[::-1]).T for x, order in zip((a, b), orders)] + [draw.normal(n)]


def _heads(*shape):
    return _normal(shape, shape, shape)


def _saved_for_backward(causal, *shape):
    """The forward pass runs in NumPy, so three heads stand for all of them."""
    few = _normal(*[(min(3, math.prod(shape[:2])), *shape[2:])] * 4)
    out, lse = importlib.import_module("attention_backward").forward(*few[:3], causal=causal)
    return [np.resize(x, shape[:2] + x.shape[1:]) for x in (*few[:3], out, few[3], lse)]


def _mlp(m, d, hidden):
    draw = _QuickDraw()
    return [draw.normal(m, d), draw.normal(d, hidden, scale=d**-0.5), draw.normal(hidden, d, scale=d**-0.5)]


def _grouped_heads(b, h, n, d):
    return _normal((b, h, n, d), *[(b, h // 4, n, d)] * 2)


def _key_value_cache(b, h, n, d):
    return [*_normal((b, h, 1, d), (b, h, n, d), (b, h, n, d)), np.full(b, n, np.int32)]


def _classifier(m, k, classes):
    draw = _QuickDraw()
    return [draw.normal(m, k, scale=k**-0.25), draw.normal(classes, k, scale=k**-0.25), np.arange(m) * 7919 % classes]


def _last_rows(a, *others):
    return (a[-160:], *others), np.s_[-160:]


def _last_head(*arguments):
    return [x[-1:, -1:] for x in arguments], np.s_[-1:, -1:]


def _matmul_flops(m, k, n, *_):
    return 2 * m * k * n


def _attention_flops(matmuls, causal, b, h, n, d):
    return matmuls * b * h * n * n * d * (1 if causal else 2)


def _matmul(orders):
    return Workload(
        "matmul",
        partial(_operands, orders),
        (4096, 4096, 4096),
        (72, 80, 136),
        _matmul_flops,
        (Peer("cuBLAS", "cublas_with_epilogue"), peers.inductor("matmul"), peers.TRITON_MATMUL),
        {"activation": tk.relu},
        {"activation": lambda x: x.clip(0)},
        _last_rows,
        RUNNERS_UP if orders in ("NN", "NT") else 0,
    )


def _attention(head, causal, example="attention"):
    is_plain = example == "attention"
    return Workload(
        example,
        _heads,
        (4, 32 if head <= 128 else 16, 4096, head),
        (1, 1, 136, head),
        partial(_attention_flops, 2, causal),
        (*peers.sdpa(), peers.flex(), peers.triton_attention(head)) if is_plain else peers.sdpa(),
        {"causal": causal},
        sample=_last_head,
        runners_up=RUNNERS_UP if is_plain and head in (64, 128) else 0,
    )


def _attention_variant(example, rivals, flops=None, make=_heads, heads=1):
    return {example: Workload(example, make, (4, 32, 2048, 128), (1, heads, 72, 64), flops, rivals)}


def _attention_backward(causal):
    return Workload(
        "attention_backward",
        partial(_saved_for_backward, causal),
        (4, 32, 2048, 128),
        (1, 1, 72, 64),
        partial(_attention_flops, 5, causal),
        peers.sdpa("sdpa_backward"),
        {"causal": causal},
        runners_up=RUNNERS_UP if causal else 0,
    )


def _rows(example, vectors):
    def make(m, n):
        return _normal((m, n), *[(n,)] * vectors)

    rivals = peers.eager("torch", example), peers.inductor(example), peers.triton_rows(example)
    return {example: Workload(example, make, (16384, 4096), (9, 520), peers=rivals, runners_up=RUNNERS_UP)}


def _fused_matmuls(example, make, full, flops):
    rivals = peers.eager("cuBLAS", example), peers.inductor(example)
    return {example: Workload(example, make, full, (72, 64, 136), flops, rivals)}


def _own_inputs(example, full, rivals=(), flops=None, **fields):
    """For an example that makes its own inputs, which are small unless it is given sizes."""

    def make(*sizes):
        return importlib.import_module(example).inputs(_QuickDraw(), *sizes)

    return {example: Workload(example, make, full, (), flops, tuple(rivals), **fields)}


def _quantised(example, full, *rivals, **fields):
    return _own_inputs(example, full, (*rivals, *peers.quantised(example)), _matmul_flops, **fields)


def _call(name, call):
    def make(size):
        return arguments_of(call, _QuickDraw(), size == "small")

    options = {"constants": call.constants, "gradient": call.gradient, "by_default": name in DEFAULT_CALLS}
    return CallWorkload(call.name, make, (call.signature,), ("small",), **options)


_FULL, _CAUSAL = partial(_attention_flops, 2, False), partial(_attention_flops, 2, True)
WORKLOADS = {
    **{f"matmul {orders}": _matmul(orders) for orders in ("NN", "NT", "TN", "TT")},
    **_rows("softmax", 0),
    **_rows("layer_norm", 2),
    **{f"attention {head}": _attention(head, False) for head in (64, 80, 96, 128, 256)},
    **{f"attention {head} causal": _attention(head, True) for head in (64, 128)},
    "attention_tiled 128": _attention(128, False, "attention_tiled"),
    "attention_tiled 128 causal": _attention(128, True, "attention_tiled"),
    **_attention_variant("attention_grouped", (*peers.sdpa(), peers.flex()), _FULL, _grouped_heads, 4),
    **_attention_variant("attention_softcap", (peers.flex("flex_softcap"),), _FULL),
    **_attention_variant("attention_alibi", (peers.flex("flex_alibi"),), _CAUSAL),
    **_attention_variant("attention_window", (peers.flex("flex_window"),)),
    "attention_decode": Workload(
        "attention_decode", _key_value_cache, (1, 32, 16384, 128), (1, 1, 264, 64), peers=(*peers.sdpa(), peers.flex())
    ),
    "attention_backward": _attention_backward(False),
    "attention_backward causal": _attention_backward(True),
    "linear_attention": Workload(
        "linear_attention", _heads, (8, 32, 2048, 128), (1, 1, 136, 64), peers=(peers.inductor("linear_attention"),)
    ),
    **_fused_matmuls("fused_mlp", _mlp, (16384, 128, 4096), lambda m, d, hidden: 4 * m * d * hidden),
    **_fused_matmuls("linear_cross_entropy", _classifier, (8192, 1024, 32768), _matmul_flops),
    **_own_inputs("attention_paged", (64, 8, 2048, 128), [Peer("Inductor, unpaged", "flex_on_gathered")]),
    **_own_inputs("attention_latent", (128, 128, 4096), [peers.inductor("attention_latent")]),
    **_own_inputs("attention_varlen", (16384, 16, 128, 16), [Peer("flash SDPA", "flash_varlen", needs_gpu=True)]),
    **_own_inputs("attention_within_documents", (4, 32, 4096, 128, 16), [peers.flex("flex_documents")]),
    **_own_inputs("rope", (16384, 32, 128), [peers.inductor("rope")]),
    **_own_inputs(
        "matmul_moe", (4096, 4096, 4096, 8), [Peer("cuBLAS", "cublas_experts")], lambda *n: 2 * _matmul_flops(*n)
    ),
    **_own_inputs("multi_lora", (4096, 4096, 4096, 16), [Peer("cuBLAS", "cublas_adapters")], _matmul_flops),
    **_quantised("matmul_w4a16", (16, 4096, 14336), runners_up=RUNNERS_UP),
    **_quantised("matmul_w4a8", (512, 4096, 14336)),
    **_quantised("matmul_w6a16", (16, 4096, 14336)),
    **_quantised("matmul_nf4", (16, 4096, 14336)),
    **_quantised("matmul_fp8", (4096, 4096, 4096), Peer("cuBLAS", "cublas_fp8", needs_gpu=True)),
    **_quantised("matmul_mxfp4", (4096, 4096, 4096)),
    **_quantised("matmul_mxfp8", (4096, 4096, 4096)),
    **_quantised("matmul_nvfp4", (4096, 4096, 4096)),
    **_quantised("matmul_sparse", (4096, 4096, 4096)),
    **_own_inputs("attention_fp8", (4, 32, 2048, 128), peers.sdpa("sdpa_on_decoded"), _FULL),
    **_own_inputs(
        "matmul_int8_slices", (4096, 4096, 4096), [peers.eager("cuBLAS", "matmul_int8_slices")], _matmul_flops
    ),
    **_own_inputs("selective_scan", (2, 2048, 4096), [peers.TRITON_SCAN]),
    **_own_inputs("gated_linear_attention", (8, 32, 2048, 128), [peers.inductor("gated_linear_attention")]),
    **_own_inputs("gated_delta_net", (4, 32, 4096, 128)),
    **_own_inputs("mamba2_ssd", (4, 4096, 64, 64, 128)),
    **_own_inputs(
        "convolution", (32, 56, 56, 128, 128), [Peer("cuDNN", "cudnn_convolution")], lambda *n: 18 * math.prod(n)
    ),
    **_own_inputs(
        "resnet_block",
        (32, 28, 28, 128),
        [peers.eager("cuDNN", "resnet_block"), peers.inductor("resnet_block")],
        lambda b, h, w, c: 36 * b * h * w * c * c,
    ),
    **_own_inputs(
        "matmul_block_sparse",
        (4096, 4096, 4096, 1024),
        [Peer("cuBLAS, dense", "cublas_on_decoded", {"example": "matmul_block_sparse"})],
        lambda m, k, n, count: 2 * count * 64 * 64 * n,
    ),
    **_own_inputs("nearest_neighbours", (8192, 65536, 128), [Peer("cuBLAS", "cublas_nearest")], _matmul_flops),
    **_own_inputs("adamw", (12, 768, 50257, 1024), [Peer("torch", "torch_fused_adamw")], has_lists=True),
    **_own_inputs("dropout", (16384, 4096), [Peer("torch", "torch_dropout")]),
    **_own_inputs("histogram", (1 << 26,), [Peer("torch", "torch_histogram")]),
    **_own_inputs("quantise_nvfp4", (16384, 7168), [peers.inductor("quantise_nvfp4")]),
    **_own_inputs("top_p_sampling", (64, 128256), [peers.eager("torch", "top_p_sampling")]),
    **_own_inputs("moe_routing", (16384, 128), [peers.eager("torch", "moe_routing")]),
    **_own_inputs("fft_convolution", (16384, 1024), [peers.eager("torch", "fft_convolution")]),
    **_own_inputs(
        "masked_cross_entropy",
        (8192, 32000),
        [peers.eager("torch", "masked_cross_entropy"), peers.inductor("masked_cross_entropy")],
    ),
    **{f"call {name}": _call(name, call) for name, call in CALLS.items()},
}
