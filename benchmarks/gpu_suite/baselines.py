"""The same work by cuBLAS, cuDNN, FlashAttention and Triton. Each takes torch tensors and gives a call to time."""

from functools import partial

GPU_ONLY = {"cuDNN SDPA"}  # the others have a host version, which a rehearsal runs
_SDPA = {"cuDNN SDPA": "CUDNN_ATTENTION", "flash SDPA": "FLASH_ATTENTION"}


def _cublas(a, b, bias, *, activation):
    import torch

    return lambda: torch._addmm_activation(bias, a, b)  # cuBLASLt, with the bias and ReLU as its epilogue


def _cublas_mlp(x, w1, w2):
    import torch

    return lambda: torch.nn.functional.silu(x @ w1, inplace=True) @ w2


def _cublas_cross_entropy(x, weight, labels):
    import torch

    return lambda: torch.nn.functional.cross_entropy(x @ weight.T, labels, reduction="none")


def _torch_softmax(x):
    return lambda: x.softmax(-1)


def _torch_layer_norm(x, weight, bias):
    import torch

    return lambda: torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


def _sdpa(kind, q, k, v, full_lengths=None, *, causal=False):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    grouped = q.shape[1] != k.shape[1]

    def call():
        with sdpa_kernel(getattr(SDPBackend, kind)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    return call


def _sdpa_backward(kind, q, k, v, out, d_out, lse, *, causal):
    import torch

    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = _sdpa(kind, *inputs, causal=causal)()
    return lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True)


def _triton(name, *args, **constants):
    from benchmarks.gpu_suite import triton_kernels

    return partial(getattr(triton_kernels, name), *args, **constants)


_SDPA_FORWARD = {name: partial(_sdpa, kind) for name, kind in _SDPA.items()}
BASELINES = {
    "matmul": {"cuBLAS": _cublas, "Triton": partial(_triton, "matmul")},
    "softmax": {"torch": _torch_softmax, "Triton": partial(_triton, "softmax")},
    "layer_norm": {"torch": _torch_layer_norm, "Triton": partial(_triton, "layer_norm")},
    "attention": _SDPA_FORWARD | {"Triton": partial(_triton, "attention")},
    "attention_grouped": _SDPA_FORWARD,
    "attention_decode": _SDPA_FORWARD,
    "attention_backward": {name: partial(_sdpa_backward, kind) for name, kind in _SDPA.items()},
    "fused_mlp": {"cuBLAS": _cublas_mlp},
    "linear_cross_entropy": {"cuBLAS": _cublas_cross_entropy},
}
