"""The same work by cuBLAS, cuDNN, FlashAttention and Inductor.

Each function takes a workload's tensors and constants, and gives the call to time. What it does before that, such as
routing tokens or building a block mask, is not timed, which favours the peer.
"""

from functools import cache, partial

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.gpu_suite import formulas

torch.backends.cudnn.benchmark = True
torch._dynamo.config.recompile_limit = 256  # the workloads share functions


def eager(*arguments, example, **constants):
    return partial(formulas.find_formula(example, torch.float16), *arguments, **constants)


def _compile(function, device):
    """A rehearsal only traces: Inductor's code for a CPU would say nothing of its code for a GPU."""
    settings = {"mode": "max-autotune-no-cudagraphs"} if device == "cuda" else {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, dynamic=False, **settings)


@cache
def _compiled_formula(example, device):
    return _compile(formulas.find_formula(example, torch.float16), device)


@cache
def _compiled_flex(device):
    return _compile(flex_attention, device)


def inductor(*arguments, example, **constants):
    constants = {name: None if callable(value) else value for name, value in constants.items()}  # ours, not torch's
    return partial(_compiled_formula(example, arguments[0].device.type), *arguments, **constants)


def eager_module(module, *inputs):
    return partial(module, *inputs)


@cache
def _compiled_module(module, device):
    return _compile(module, device)


def inductor_module(module, *inputs):
    return partial(_compiled_module(module, inputs[0].device.type), *inputs)


def cublas_with_epilogue(a, b, bias, *, activation):
    return lambda: torch._addmm_activation(bias, a, b)  # cuBLASLt adds the bias and applies ReLU


def cublas_on_decoded(*arguments, example):
    return partial(torch.matmul, *formulas.OPERANDS[example](torch.float16, *arguments))


def cublas_fp8(a, a_scales, b, b_scales):
    """With a scale for each 1 x 128 block of `a`, and each 128 x 128 block of `b`."""
    return partial(torch._scaled_mm, a, b.T, a_scales.T.contiguous().T, b_scales.T, out_dtype=torch.bfloat16)


def cublas_experts(x, logits, w):
    return partial(formulas.apply_experts, x, w, formulas.route(logits))


def cublas_adapters(x, w, down, up, starts, adapters):
    return partial(formulas.apply_adapters, x, w, down, up, starts.diff().tolist(), adapters.tolist())


def cublas_nearest(queries, points, *, k=8):
    """Only the distances are compared, since float16 reorders neighbours that are nearly as close."""

    def call():
        distances = torch.addmm(points.square().sum(1), queries, points.T, alpha=-2)
        return distances.topk(k, largest=False).values + queries.square().sum(1, keepdim=True)

    return call


def cudnn_convolution(x, w):
    channels_last = w.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
    return partial(formulas.convolution, x, channels_last)


def torch_dropout(x, seed, *, p=0.1):
    """It draws other random numbers, so it gives nothing to compare."""

    def call():
        F.dropout(x, p)
        return ()

    return call


def torch_fused_adamw(parameters, gradients, means, squares, rate, step):
    """What `fused=True` calls."""
    steps = [torch.tensor(float(step), device=p.device) for p in parameters]
    settings = {"lr": rate, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    lists = parameters, gradients, means, squares, [], steps
    return partial(torch._fused_adamw_, *lists, amsgrad=False, maximize=False, **settings)


def torch_histogram(x, *, bins=256, low=-2.0, high=2.0):
    """`histc` takes no float16, and counts `high` itself."""
    shift = 1e-5
    return partial(torch.histc, x.float(), bins, low - shift, high - shift)


def sdpa(q, k, v, full_lengths=None, *, kind, causal=False):
    grouped = q.shape[1] != k.shape[1]

    def call():
        with sdpa_kernel(getattr(SDPBackend, kind)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    return call


def sdpa_backward(q, k, v, out, d_out, lse, *, kind, causal):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = sdpa(*inputs, kind=kind, causal=causal)()
    return lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True)


def sdpa_on_decoded(q, k, v, scales, *, kind):
    decoded = ((x.float() * scales[:, :, i, None, None]).half() for i, x in enumerate((q, k, v)))
    return sdpa(*decoded, kind=kind)


def flash_varlen(q, k, v, starts):
    longest = int(starts.diff().max())
    settings = starts, starts, longest, longest, 0.0, True, False  # no dropout, causal, no debugging mask
    return lambda: torch.ops.aten._flash_attention_forward(q, k, v, *settings)[0]


def _flex(q, k, v, score_mod=None, mask_mod=None, batch=None):
    mask = mask_mod and create_block_mask(mask_mod, batch, None, q.shape[2], k.shape[2], q.device)
    return partial(_compiled_flex(q.device.type), q, k, v, score_mod, mask, enable_gqa=q.shape[1] != k.shape[1])


def _causal(b, h, m, n):
    return m >= n


def flex(q, k, v, full_lengths=None, *, causal=False):
    return _flex(q, k, v, mask_mod=_causal if causal else None)


def flex_softcap(q, k, v, *, cap=50.0):
    return _flex(q, k, v, lambda score, b, h, m, n: cap * torch.tanh(score / cap))


def flex_alibi(q, k, v):
    heads = q.shape[1]
    return _flex(q, k, v, lambda score, b, h, m, n: score - torch.exp2(-8 * (h + 1) / heads) * (m - n), _causal)


def flex_window(q, k, v, *, window=1024):
    return _flex(q, k, v, mask_mod=lambda b, h, m, n: (m >= n) & (m - n < window))


def flex_documents(q, k, v, document):
    """Its block mask is built beforehand, and not timed."""
    return _flex(q, k, v, mask_mod=lambda b, h, m, n: (m >= n) & (document[b, m] == document[b, n]), batch=len(q))


def flex_on_gathered(q, k_pages, v_pages, table, lengths):
    k, v = (pages[table].flatten(1, 2).transpose(1, 2).contiguous() for pages in (k_pages, v_pages))
    return _flex(q, k, v, mask_mod=lambda b, h, m, n: n < lengths[b], batch=len(q))
