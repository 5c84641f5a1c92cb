"""Each example in torch, under the example's name. In float64 these are the references, which a GPU computes in a
moment. Those that are written without loops also serve, in the inputs' own dtypes, as what Inductor compiles.
"""

import math

import numpy as np
import torch
from matmul_nf4 import LEVELS
from torch.nn import functional as F
from torch.optim.adamw import adamw as torch_adamw

import tkdsl as tk
from benchmarks.gpu_suite import call_formulas


def matmul(a, b, bias, *, activation):
    return (a @ b + bias).relu()


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def fused_mlp(x, w1, w2):
    return F.silu(x @ w1) @ w2


def linear_cross_entropy(x, weight, labels):
    return F.cross_entropy(x @ weight.T, labels, reduction="none")


def rope(x, positions, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[positions, None], sin[positions, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def convolution(x, w):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=len(w) // 2).permute(0, 2, 3, 1)


def resnet_block(x, first, second, scales, shifts):
    y = F.relu(convolution(x, first) * scales[0] + shifts[0]).to(x.dtype)
    return F.relu(convolution(y, second) * scales[1] + shifts[1] + x).to(x.dtype)


def masked_cross_entropy(logits, labels, *, ignore_index=-100):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(wide, labels, ignore_index=ignore_index)


def top_p_sampling(logits, p, uniform):
    ranked, tokens = logits.sort(descending=True, stable=True)
    totals = ranked.softmax(1, dtype=p.dtype).cumsum(1)
    last = torch.searchsorted(totals, p[:, None]).clamp(max=logits.shape[1] - 1)
    drawn = torch.searchsorted(totals, uniform[:, None] * totals.gather(1, last), side="right")
    return tokens.gather(1, drawn.minimum(last))[:, 0]


def moe_routing(logits, *, top=8):
    scores, experts = logits.topk(top)
    experts, order = experts.ravel().sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(logits.shape[1] + 1, device=logits.device))
    return order // top, scores.softmax(1).ravel()[order], starts


def fft_convolution(x, filters):
    n = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(filters, n))[..., : n // 2]


def quantise_nvfp4(x, tensor_scale):
    """Always in float32. A code counts the midpoints below its number, and a tie goes to the even code."""
    blocks = x.float().unflatten(1, (-1, 16))
    tensor_scale = torch.as_tensor(tensor_scale, dtype=torch.float32, device=x.device)
    scales = (blocks.abs().amax(-1, keepdim=True) / (6 * tensor_scale)).clamp(max=448).to(torch.float8_e4m3fn)
    steps = scales.float() * tensor_scale
    scaled = torch.where(steps > 0, blocks / steps, 0).flatten(1)
    sizes = scaled.abs()
    codes = sum(sizes > tie for tie in (0.25, 1.25, 2.5, 5)) + sum(sizes >= tie for tie in (0.75, 1.75, 3.5))
    codes = (codes + 8 * scaled.signbit()).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[..., 0]


def histogram(x, *, bins=256, low=-2.0, high=2.0):
    inside = x[(x >= low) & (x < high)]
    return torch.bincount(((inside - low) * (bins / (high - low))).long(), minlength=bins)


@tk.kernel
def _uniform(seed, rows, columns):
    return tk.rand(seed, rows[:, None] * len(columns) + columns)


def dropout(x, seed, *, p=0.1):
    """Torch has no generator that can be indexed, so the CPU back end draws the numbers."""
    noise = torch.from_numpy(_uniform.on("cpu")(seed, *map(np.arange, x.shape))).to(x.device)
    return torch.where(noise >= float(np.float32(p)), x / (1 - p), 0)


def nearest_neighbours(queries, points, *, k=8):
    values, indices = [], []
    for rows in queries.split(512):
        distances = rows.square().sum(1, keepdim=True) - 2 * rows @ points.T + points.square().sum(1)
        nearest = distances.argsort(dim=1, stable=True)[:, :k].clone()
        values.append(distances.gather(1, nearest))
        indices.append(nearest)
    return torch.cat(values), torch.cat(indices)


# Attention. `modify(scores, head)` and `visible(query, key)` say how the variants differ.


def _scores(q, k, visible=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if visible is None:
        return scores
    queries, keys = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
    return scores.masked_fill(~visible(queries[:, None], keys), -math.inf)


def _attend(q, k, v, visible=None, modify=lambda scores, head: scores):
    """A head at a time, since all the scores would not fit."""
    group = q.shape[1] // k.shape[1]
    heads = [
        modify(_scores(q[:, h], k[:, h // group], visible), h).softmax(-1) @ v[:, h // group] for h in range(q.shape[1])
    ]
    return torch.stack(heads, 1)


def attention(q, k, v, *, causal=False):
    return _attend(q, k, v, torch.ge if causal else None)


attention_tiled = attention_grouped = attention


def attention_softcap(q, k, v, *, cap=50.0):
    return _attend(q, k, v, modify=lambda scores, head: cap * (scores / cap).tanh())


def attention_alibi(q, k, v):
    places = torch.arange(q.shape[2], device=q.device, dtype=q.dtype)
    age = places[:, None] - places
    return _attend(q, k, v, torch.ge, lambda scores, head: scores - 2 ** (-8 * (head + 1) / q.shape[1]) * age)


def attention_window(q, k, v, *, window=1024):
    return _attend(q, k, v, lambda query, key: (query >= key) & (query - key < window))


def attention_decode(q, k, v, lengths):
    return _attend(q, k, v, lambda query, key: key < lengths[:, None, None])


def attention_fp8(q, k, v, scales):
    return _attend(*(x * scales[:, :, i, None, None] for i, x in enumerate((q, k, v))))


def attention_paged(q, k_pages, v_pages, table, lengths):
    k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
    scores = _scores(q, k, lambda query, key: key < lengths[:, None, None, None])
    return scores.softmax(-1) @ v


def attention_latent(q, pages, table, lengths, width=512):
    rows = pages[table].flatten(1, 2)
    scores = _scores(q, rows, lambda query, key: key < lengths[:, None, None])
    return scores.softmax(-1) @ rows[..., :width]


def attention_varlen(q, k, v, starts):
    sequences = zip(*(x.transpose(0, 1)[None].split(starts.diff().tolist(), 2) for x in (q, k, v)))
    return torch.cat([attention(*sequence, causal=True) for sequence in sequences], 2)[0].transpose(0, 1)


def attention_backward(q, k, v, out, d_out, lse, *, causal=False):
    def one_head(q, k, v, out, d_out, lse):
        weights = (_scores(q, k, torch.ge if causal else None) - lse[..., None]).exp()
        d_scores = weights * (d_out @ v.mT - (out * d_out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out

    heads = map(one_head, *(x.unbind(1) for x in (q, k, v, out, d_out, lse)))
    return tuple(torch.stack(gradients, 1) for gradients in zip(*heads))


# Recurrences. The linear attentions work in chunks, as their fastest kernels do.


def _chunks(length, *arrays):
    return [x.unflatten(2, (-1, math.gcd(x.shape[2], length))) for x in arrays]


def linear_attention(q, k, v):
    q, k, v = _chunks(128, q, k, v)
    updates = k.mT @ v
    return ((q @ k.mT).tril() @ v + q @ (updates.cumsum(2) - updates)).flatten(2, 3) * q.shape[-1] ** -0.5


def gated_linear_attention(q, k, v, g):
    q, k, v, g = _chunks(64, q, k, v, g)
    decay = g.cumsum(3)
    whole = decay[:, :, :, -1:]
    early, late, q = ((x * exponent.exp()).to(v.dtype) for x, exponent in ((k, -decay), (k, whole - decay), (q, decay)))
    updates = late.mT @ v
    states = [torch.zeros_like(updates[:, :, 0], dtype=g.dtype)]
    for chunk in range(q.shape[2] - 1):
        states.append(states[-1] * whole[:, :, chunk].mT.exp() + updates[:, :, chunk])
    return ((q @ early.mT).tril() @ v + q @ torch.stack(states, 2).to(v.dtype)).flatten(2, 3) * q.shape[-1] ** -0.5


def _fading(so_far):
    """How much of each earlier position of a chunk is left at each later one."""
    is_later = torch.ones(2 * so_far.shape[-1:], dtype=torch.bool, device=so_far.device).triu(1)
    return (so_far[..., None] - so_far[..., None, :]).masked_fill(is_later, -math.inf).exp()


def gated_delta_net(q, k, v, decay, beta):
    arrays = _chunks(64, *(x.to(decay.dtype) for x in (q, k, v)), decay, beta[..., None])
    state, chunks = decay.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]), []
    for queries, keys, values, steps, rate in zip(*(x.unbind(2) for x in arrays)):
        fade, so_far = _fading(steps.cumsum(-1)), steps.cumsum(-1)[..., None]
        errors = rate * (values - so_far.exp() * (keys @ state))
        updates = torch.linalg.solve_triangular(keys @ keys.mT * rate * fade, errors, upper=False, unitriangular=True)
        chunks.append(so_far.exp() * (queries @ state) + (queries @ keys.mT * fade) @ updates)
        state = state * so_far[..., -1:, :].exp() + keys.mT @ (updates * (so_far[..., -1:, :] - so_far).exp())
    return torch.cat(chunks, 2).to(v.dtype)


def mamba2_ssd(x, dt, a, b, c):
    heads = (x * dt[..., None]).transpose(1, 2), (dt * a).transpose(1, 2), *(y[:, None].to(dt.dtype) for y in (b, c))
    state, chunks = dt.new_zeros(len(x), x.shape[2], b.shape[2], x.shape[3]), []
    for drive, steps, into, out_of in zip(*(y.unbind(2) for y in _chunks(64, *heads))):
        so_far = steps.cumsum(-1)[..., None]
        chunks.append((out_of @ into.mT * _fading(so_far[..., 0])) @ drive + so_far.exp() * (out_of @ state))
        state = state * so_far[..., -1:, :].exp() + into.mT @ (drive * (so_far[..., -1:, :] - so_far).exp())
    return torch.cat(chunks, 2).transpose(1, 2).to(x.dtype)


def selective_scan(x, dt, a, b, c):
    state, steps = 0, []
    for t in range(x.shape[1]):
        state = (dt[:, t, :, None] * a).exp() * state + (dt[:, t] * x[:, t])[..., None] * b[:, t, None]
        steps.append((state * c[:, t, None]).sum(-1))
    return torch.stack(steps, 1)


# Matmuls with routed rows.


def route(logits, top=2):
    """For each expert, its tokens and their gates."""
    best, experts = logits.topk(top)
    gates = best.softmax(-1)
    return [((experts == e).nonzero()[:, 0], gates[experts == e][:, None]) for e in range(logits.shape[1])]


def apply_experts(x, w, routes):
    out = x.new_zeros(len(x), w.shape[2])
    for expert, (tokens, gates) in zip(w, routes):
        out.index_add_(0, tokens, (x[tokens] @ expert).mul_(gates))
    return out


def matmul_moe(x, logits, w):
    return apply_experts(x, w, route(logits))


def apply_adapters(x, w, down, up, lengths, adapters, scale=2.0):
    out = x @ w
    for rows, results, adapter in zip(x.split(lengths), out.split(lengths), adapters):
        results.addmm_(rows @ down[adapter], up[adapter], alpha=scale)
    return out


def multi_lora(x, w, down, up, starts, adapters):
    return apply_adapters(x, w, down, up, starts.diff().tolist(), adapters.tolist())


# Matmuls whose operands are packed, scaled or sparse. Each function gives the two plain matrices, in `dtype`.


def _nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()


def _signed(fields, bits):
    return fields - ((fields >> (bits - 1)) << bits)


def _scaled(values, scales, group, dtype):
    return values.to(dtype) * scales.to(dtype).repeat_interleave(group, 1)[:, : values.shape[1]]


def _w4a16(dtype, x, w, scales):
    return x, _scaled(_signed(_nibbles(w), 4), scales, 128, dtype).T


def _w4a8(dtype, x, x_scales, w, w_scales):
    return _w4a16(dtype, (x * x_scales[:, None]).to(dtype), w, w_scales)


def _w6a16(dtype, x, w, scales):
    low, middle, high = w.int().unflatten(1, (-1, 3)).unbind(2)
    words = low | (middle << 8) | (high << 16)
    fields = torch.stack([(words >> shift) & 63 for shift in (0, 6, 12, 18)], -1).flatten(1)
    return x, (_signed(fields, 6) * scales[:, None]).to(dtype).T


def _nf4(dtype, x, w, scales):
    return x, _scaled(torch.tensor(LEVELS, dtype=dtype, device=w.device)[_nibbles(w)], scales, 64, dtype).T


def _fp8(dtype, a, a_scales, b, b_scales):
    return _scaled(a, a_scales, 128, dtype), _scaled(b, b_scales.repeat_interleave(128, 0)[: len(b)], 128, dtype).T


def _fp4(dtype, data):
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    return torch.tensor(magnitudes + [-x for x in magnitudes], dtype=dtype, device=data.device)[_nibbles(data)]


def _mxfp8(dtype, a, a_scales, b, b_scales):
    return _scaled(a, (a_scales - 127.0).exp2(), 32, dtype), _scaled(b, (b_scales - 127.0).exp2(), 32, dtype).T


def _mxfp4(dtype, a, a_scales, b, b_scales):
    return _mxfp8(dtype, _fp4(dtype, a), a_scales, _fp4(dtype, b), b_scales)


def _nvfp4(dtype, a, a_scales, b, b_scales, scale):
    return _scaled(_fp4(dtype, a), a_scales, 16, dtype) * scale, _scaled(_fp4(dtype, b), b_scales, 16, dtype).T


def _sparse(dtype, x, values, positions):
    places = torch.stack([(positions >> shift) & 3 for shift in (0, 2, 4, 6)], -1).view(len(values), -1, 2)
    fours = values.new_zeros(*places.shape[:2], 4).scatter(2, places.long(), values.view_as(places))
    return x, fours.flatten(1).T


def _block_sparse(dtype, blocks, columns, starts, b):
    rows, (_, height, width) = len(starts) - 1, blocks.shape
    dense = blocks.new_zeros(rows, len(b) // width, height, width)
    dense.index_put_((torch.repeat_interleave(starts.diff().long()), columns.long()), blocks, accumulate=True)
    return dense.transpose(1, 2).reshape(rows * height, -1), b


OPERANDS = {
    "matmul_w4a16": _w4a16,
    "matmul_w4a8": _w4a8,
    "matmul_w6a16": _w6a16,
    "matmul_nf4": _nf4,
    "matmul_fp8": _fp8,
    "matmul_mxfp4": _mxfp4,
    "matmul_mxfp8": _mxfp8,
    "matmul_nvfp4": _nvfp4,
    "matmul_sparse": _sparse,
    "matmul_block_sparse": _block_sparse,
    "matmul_int8_slices": lambda dtype, a, b: (a, b),
}


def adamw(parameters, gradients, means, squares, rate, step):
    """By torch's own optimizer, on copies."""
    lists = [[x.to(torch.float64, copy=True) for x in each] for each in (parameters, gradients, means, squares)]
    steps = [torch.tensor(step - 1.0) for _ in parameters]
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": rate, "weight_decay": 0.01, "eps": 1e-8}
    torch_adamw(*lists, [], steps, foreach=False, amsgrad=False, maximize=False, **settings)
    return tuple(x for each in lists for x in each)


def find_formula(example, dtype):
    """None if the example has none. `dtype` is what packed operands are decoded to."""
    if decode := OPERANDS.get(example):
        return lambda *arguments: torch.matmul(*decode(dtype, *arguments))
    return globals().get(example) or getattr(call_formulas, example, None)


# These treat each place on their arguments' first axis alone.
_BATCHED = {attention, attention_softcap, attention_alibi, attention_window, attention_fp8, attention_backward}
_BATCHED |= {linear_attention, gated_linear_attention}


def cotangent_like(result):
    """The same in every dtype. It varies along the last two axes, or a softmax's gradient might be zero."""
    *rows, columns = (
        (torch.arange(n, device=result.device) * 7919 % 5 / 2).to(result.dtype) for n in result.shape[-2:]
    )
    return (columns - rows[0][:, None] if rows else columns).expand(result.shape).contiguous()


def in_float64(formula, arguments, constants, gradient=False):
    """The results, or else the gradients by every float argument, as a tuple.

    A batch goes in parts, because the workers share the GPU's memory.
    """

    def evaluate(part):
        widened = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in part]
        floats = [x.requires_grad_() for x in widened if gradient and x.is_floating_point()]
        results = formula(*widened, **constants)
        results = torch.autograd.grad(results, floats, cotangent_like(results)) if gradient else results
        return results if isinstance(results, tuple) else (results,)

    if formula not in _BATCHED:
        return evaluate(arguments)
    return tuple(map(torch.cat, zip(*map(evaluate, zip(*(x.split(1) for x in arguments))))))
