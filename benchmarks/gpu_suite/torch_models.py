"""The modules that `models.py` lists, and what the back end makes of them for a GPU that need not be there."""

import copy

import torch
from torch import nn
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.rewriting import rewrite

HALF = {"dtype": torch.float16}


class LlamaBlock(nn.Module):
    def __init__(self, heads, key_heads, head, hidden):
        super().__init__()
        self.head, width = head, heads * head
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5, **HALF) for _ in range(2))
        inputs = (width, key_heads * head, key_heads * head, hidden, hidden)
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(width, n, bias=False, **HALF) for n in inputs)
        self.out, self.down = (nn.Linear(n, width, bias=False, **HALF) for n in (width, hidden))

    def forward(self, x, cos, sin):
        def rotated(y):
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        normed = self.norms[0](x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def llama_block(batch, tokens, heads, key_heads, head, hidden):
    x, cos, sin = (torch.randn(*shape, **HALF) for shape in ((batch, tokens, heads * head), *[(tokens, head)] * 2))
    return LlamaBlock(heads, key_heads, head, hidden), x, cos, sin


class ResNetBlock(nn.Module):
    """The kind that halves the image and doubles the channels."""

    def __init__(self, channels):
        super().__init__()

        def layer(inputs, taps, stride):
            convolution = nn.Conv2d(inputs, 2 * channels, taps, stride, taps // 2, bias=False, **HALF)
            return nn.Sequential(convolution, nn.BatchNorm2d(2 * channels, **HALF))

        self.first, self.second, self.shortcut = layer(channels, 3, 2), layer(2 * channels, 3, 1), layer(channels, 1, 2)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def resnet_block(batch, channels, side):
    return ResNetBlock(channels), torch.randn(batch, channels, side, side, **HALF)


class _FlashAttention(TorchFunctionMode):
    """The kernel that torch would choose on an H100. Without a GPU to ask, it would choose plain math in float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args, is_causal=kwargs["is_causal"])[0]
        return function(*args, **kwargs or {})


def report_for_gpu(model, sizes):
    """Traced with fake CUDA tensors. Each kernel's `compile()` gives its code and its predicted time."""
    module, *inputs = model.make(sizes, "meta")

    def forward(state, *arguments):
        with _FlashAttention():
            return torch.func.functional_call(module, state, arguments)

    def on_gpu(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    def compile_only(traced, _):
        reports.append(rewrite(copy.deepcopy(traced.graph))[1])
        return traced

    state, reports = dict(module.state_dict()), []
    with FakeTensorMode(), torch.no_grad():
        arguments = tree_map(on_gpu, (state, *inputs))
        aot_function(forward, compile_only, decompositions=decompositions())(*arguments)
    return reports[0]
