"""Calls at the sizes that models use, given by their shapes alone. `benchmarks/plans.py` prints their plans."""

import importlib
from dataclasses import dataclass, field

from benchmarks.gpu_suite import kernels
from tkdsl.backends.interface import View, row_major
from tkdsl.runtime.signature import parse_signature


def find_kernel(name):
    return getattr(kernels, name, None) or getattr(importlib.import_module(name), name)


@dataclass(frozen=True)
class Call:
    """`name` is that of a kernel in `kernels.py`, or else of an example. `gradient` is as for `kernel.compile`."""

    name: str
    signature: str
    constants: dict = field(default_factory=dict)
    gradient: bool = False

    @property
    def kernel(self):
        return find_kernel(self.name)

    def views(self):
        """The arguments, with no memory."""
        signature, views = parse_signature(self.signature), []
        for place, entry in enumerate(signature.entries, 1):
            shape = tuple(signature.tuned.get(size, size) for size in entry.shape)
            strides = row_major(shape)
            if entry.order == "t":
                strides = (*strides[:-2], 1, shape[-2])
            views.append(View(None, place << 48, entry.dtype, shape, strides))
        return views


def _linear(m, n, k, **options):
    return Call("linear", f"bf16[M={m}, K={k}], bf16[N={n}, K]", **options)


def _heads(b, h, n, d, dtype="f16", count=3):
    return ", ".join([f"{dtype}[B={b}, H={h}, N={n}, {d}]", *[f"{dtype}[B, H, N, {d}]"] * (count - 1)])


def _attention():
    """FlashAttention-3's settings: 16,384 tokens in all, and 2,048 features."""
    for d in (64, 128, 256):
        for n in (512, 1024, 4096, 16384):
            for causal in (False, True):
                sizes, tag = (16384 // n, 2048 // d, n, d), f"{d}_{n}_causal" if causal else f"{d}_{n}"
                yield f"attn_{tag}", Call("attention", _heads(*sizes), {"causal": causal})
                yield f"attngrad_{tag}", Call("attention", _heads(*sizes), {"causal": causal}, gradient=True)
                saved = _heads(*sizes, count=5) + ", f32[B, H, N]"
                yield f"attnback_{tag}", Call("attention_backward", saved, {"causal": causal})
    for d in (128, 256):
        for tag, order in (("", ""), ("_vt", ":T")):
            yield (
                f"attnfp8_{d}{tag}",
                Call("attention_fp8", f"{_heads(1, 2048 // d, 16384, d, 'e4m3')}{order}, f32[B, H, 3]:any"),
            )


def _paged(b, tokens, page):
    pages = f"f16[PAGES={b * tokens // page}, {page}, H, 128], f16[PAGES, {page}, H, 128]"
    return Call("attention_paged", f"f16[B={b}, H=8, 4, 128], {pages}, i32[B, P={tokens // page}], i32[B]")


def _decoding():
    for b, n in ((1, 32768), (8, 8192), (16, 8192), (64, 4096)):
        cache = f"f16[B, 8, N={n}, 128], f16[B, 8, N, 128]"
        yield f"decode_repeat_{b}", Call("grouped_decode", f"f16[B={b}, 32, 1, 128], {cache}")
        yield f"decode_packed_{b}", Call("attention_decode", f"f16[B={b}, 8, 4, 128], {cache}, i32[B]")
        yield f"paged_{b}", _paged(b, n, 16)
    yield "paged_page256", _paged(64, 4096, 256)


def _quantised():
    decoding = (64, 2112, 7168), (64, 7168, 16384), (128, 7168, 16384), (128, 4096, 7168)
    for m, n, k in (*decoding, (4096, 7168, 16384), (4096, 4096, 7168), (4096, 32768, 512), (4096, 7168, 2048)):
        blocks = f"e4m3[M={m}, K={k}], f32[M, KB={k // 128}], e4m3[N={n}, K], f32[NB={-(-n // 128)}, KB]"
        yield f"fp8_{m}_{n}_{k}", Call("matmul_fp8", blocks)
    yield "fp8_rowwise", Call("scaled_fp8", "e4m3[M=8192, K=8192], e4m3[N=8192, K], f32[M], f32[N]")
    for m in (1, 16, 4096):
        for n, k in ((14336, 4096), (4096, 14336)):
            packed = f"f16[M={m}, K={k}], u8[N={n}, BYTES={k // 2}], f16[N, GROUPS={k // 128}]"
            yield f"w4_{m}_{n}", Call("matmul_w4a16", packed)


def _rows():
    for n in (1024, 4096, 5120, 8192, 16384, 32768, 131072, 262144):
        for tag, name, vectors in (("softmax", "softmax", 0), ("rms", "rms_norm", 1), ("ln", "layer_norm", 2)):
            signature = ", ".join([f"bf16[M={32768 if n <= 16384 else 8192}, N={n}]", *["bf16[N]"] * vectors])
            yield f"{tag}_{n}", Call(name, signature)
            yield f"{tag}grad_{n}", Call(name, signature, gradient=True)


def _scans():
    for b, length in ((8, 2048), (1, 16384)):
        signature = f"f16[B={b}, L={length}, D=4096], f32[B, L, D], f32[D, 16], f16[B, L, 16], f16[B, L, 16]"
        yield f"scan_{b}", Call("selective_scan", signature)
        yield f"scangrad_{b}", Call("selective_scan", signature, gradient=True)
    delta = f"{_heads(4, 32, 4096, 128, 'bf16')}, f32[B, H, N], f32[B, H, N]"
    ssd = "f16[B=4, L=4096, H=64, 64], f32[B, L, H], f32[H], f16[B, L, 128], f16[B, L, 128]"
    for tag, name, signature in (("delta", "gated_delta_net", delta), ("ssd", "mamba2_ssd", ssd)):
        yield tag, Call(name, signature)
        yield f"{tag}_grad", Call(name, signature, gradient=True)


_WEIGHTS = (4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192), (8192, 8192)
MATMULS = {
    **{
        f"linear_{m}_{n}_{k}": _linear(m, n, k)
        for m in (1, 16, 64, 256, 1000, 1536, 2176, 4096, 8192)
        for n, k in _WEIGHTS
    },
    "linear_splitk": _linear(256, 256, 65536),
    "linear_wgrad": _linear(1024, 1024, 32768),
    "linear_shortk": _linear(8192, 8192, 512),
    "linear_1280": _linear(1280, 1280, 1280),
}
_SQUARE, _QKV = "f32[M=4096, K=4096], f32[K, N=4096]", _heads(4, 32, 4096, 128, "bf16")
_FEED_FORWARD = "bf16[K], bf16[H={}, K], bf16[H, K], bf16[K, H]"
_CLASSIFIER = "bf16[M={}, K=4096], bf16[V={}, K], i64[M]"
CALLS = {
    **MATMULS,
    "linear_grad": _linear(8192, 14336, 4096, gradient=True),
    "f32": Call("product", _SQUARE),
    "f32_nt": Call("product", f"{_SQUARE}:T"),
    "tf32": Call("product", _SQUARE, {"precision": "tf32"}),
    "tf32_nt": Call("product", f"{_SQUARE}:T", {"precision": "tf32"}),
    "tf32x3_nt": Call("product", f"{_SQUARE}:T", {"precision": "tf32x3"}),
    "chained_products": Call("chained_products", _heads(4, 32, 4096, 64, "f32")),
    **dict(_attention()),
    "attn_tiled_grad": Call("attention_tiled", _heads(4, 32, 4096, 128), {"causal": True}, gradient=True),
    "gqa_grad": Call(
        "attention_grouped", "f16[B=4, 32, N=4096, 128], f16[B, 8, N, 128], f16[B, 8, N, 128]", gradient=True
    ),
    **dict(_decoding()),
    "mla": Call("latent_decode", "bf16[B=128, 128, 576], bf16[B, N=4096, 576]"),
    "mla_paged": Call("paged_latent_decode", "bf16[B=64, 128, 576], bf16[P=8192, 64, 576], i32[B, T=128], i32[B]"),
    "varlen": Call("attention_varlen", "f16[T=16384, H=32, 128], f16[T, H, 128], f16[T, H, 128], i32[S=9]"),
    "attention_with_sinks": Call(
        "attention_with_sinks", "bf16[B=4, H=64, N=4096, 64], bf16[B, G=8, N, 64], bf16[B, G, N, 64], f32[H]"
    ),
    "attention_within_documents": Call("attention_within_documents", f"{_QKV}, i32[B, N]"),
    "attention_with_block_mask": Call("attention_with_block_mask", f"{_QKV}, bool[H, BLOCKS=32, BLOCKS]"),
    **dict(_quantised()),
    "quantise_to_int4": Call("quantise_to_int4", "bf16[M=16384, 7168]"),
    **{f"moe_{t}": Call("matmul_moe", f"f16[T={t}, K=4096], f32[T, 8], f16[8, K, N=4096]") for t in (32, 4096)},
    **{
        f"grouped_{t}": Call("grouped_linear", f"bf16[T={t}, K=7168], bf16[E=32, N=4096, K], i32[S=33]")
        for t in (1024, 32768)
    },
    "lce": Call("linear_cross_entropy", _CLASSIFIER.format(16384, 128000)),
    "lce_4096": Call("linear_cross_entropy", _CLASSIFIER.format(4096, 128000)),
    "lce_grad": Call("linear_cross_entropy", _CLASSIFIER.format(16384, 128000), gradient=True),
    "cross_entropy_with_options": Call("cross_entropy_with_options", _CLASSIFIER.format(16384, 128256)),
    "preference_loss": Call("preference_loss", "bf16[B=8, T=2048, K=4096], bf16[V=128256, K], i64[B, T]"),
    "preference_logits": _linear(16384, 128256, 4096),
    **dict(_rows()),
    "softmax_few": Call("softmax", "f32[M=8, N=131072]"),
    "rms_decode": Call("rms_norm", "bf16[M=1, N=4096], bf16[N]"),
    "regrouped_softmax": Call("regrouped_softmax", "f32[4, N=32001]"),
    "regrouped_softmax_grad": Call("regrouped_softmax", "f32[4, N=32001]", gradient=True),
    "sinkhorn": Call("sinkhorn", "f32[B=64, 256, 256]"),
    "sinkhorn_grad": Call("sinkhorn", "f32[B=64, 256, 256]", gradient=True),
    "ce": Call("cross_entropy", "bf16[M=8192, N=128256], i64[M]"),
    "ce_grad": Call("cross_entropy", "bf16[M=8192, N=128256], i64[M]", gradient=True),
    "ce_50257": Call("cross_entropy", "bf16[M=8192, N=50257], i64[M]"),
    "transpose": Call("transpose", "bf16[M=16384, N=16384]"),
    "transpose_f32": Call("transpose", "f32[M=16384, N=16384]"),
    "colsum": Call("column_sums", "bf16[M=32768, N=4096]"),
    "colsum_wide": Call("column_sums", "bf16[M=16384, N=14336]"),
    "total": Call("total", "f32[N=268435456]"),
    "swiglu": Call("swiglu", "bf16[M=8192, N=14336], bf16[M, N]"),
    "cumsum_rows": Call("cumsum", "f32[M=4096, N=32768]"),
    "cumsum_1d": Call("cumsum", "f32[N=268435456]"),
    "cumsum_1m": Call("cumsum", "f32[N=1048576]"),
    "cumsum_down": Call("cumsum", "f32[M=32768, N=4096]", {"axis": 0}),
    **dict(_scans()),
    "conv": Call("convolution", "f16[B=32, H=56, W=56, C=128], f16[3, 3, C, F=128]"),
    "conv_512": Call("convolution", "f16[B=16, H=64, W=64, C=512], f16[3, 3, C, F=512]"),
    **{f"mlp_{m}": Call("mlp", f"bf16[M={m}, K=4096], {_FEED_FORWARD.format(14336)}") for m in (1, 16, 8192)},
    "decoder_layer": Call(
        "decoder_layer",
        "bf16[1, K=2048], bf16[K], bf16[K, K], bf16[8, N=1024, 64], bf16[8, N, 64], bf16[K, K], "
        + _FEED_FORWARD.format(8192),
    ),
    "sparse_matvec": Call("sparse_matvec", "i32[R=1000001], i32[Z=16000000], f32[Z], f32[C=1000000]"),
    "cholesky": Call("cholesky", "f32[B=65536, 16, 16]"),
    "bitonic_sort": Call("bitonic_sort", "f32[B=4096, 64]"),
    "stockham_fft": Call("stockham_fft", "f32[B=16384, 1024], f32[B, 1024]"),
}
