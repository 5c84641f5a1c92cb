"""The kernels and the model that the files beside this one hold. Those files must never be written again."""

import tkdsl as tk


@tk.kernel
def elementwise(x, n, scale=0.5, flag=True):
    y, k = x * scale - 1, n + 3
    signed = tk.copysign(tk.hypot(x, y), -y) + tk.atan2(x, y) + tk.floor(x) + tk.ceil(y) + tk.round(x) + x % 0.3
    z = abs(x) + 1
    smooth = tk.rsqrt(z) + tk.erf(z) + tk.exp(x) + tk.exp2(x) + tk.expm1(x) + tk.sqrt(z) + z**y + tk.tanh(x) / z
    logs = tk.log(z) + tk.log2(z) + tk.log10(z) + tk.log1p(z) + tk.sin(x) + tk.cos(x)
    bits = (~k & 6 | k << 2) ^ (k >> 1) // 3
    chosen = tk.where((x < y) & flag | (x <= 0) & (x != y) | (x == 1), tk.maximum(x, y), tk.minimum(x, -float("inf")))
    return (
        signed,
        smooth,
        logs + tk.stop_gradient(x),
        bits,
        chosen,
        x.bitcast(tk.int32),
        (x * (1 + 2j)).astype(tk.complex64),
    )


@tk.kernel
def arrays(x, n, z):
    assert len(x) > 1
    joined = tk.concatenate([x, tk.exp(x)[1:]]).reshape(-1, 2)
    product = tk.matmul(x, x.T, precision="tf32") + tk.arange(len(x)) + len(x) // 2
    pooled = tk.conv(x, x[:2, None, :3] * tk.ones((1, len(x), 1)), stride=2, padding=1)
    return joined, product, pooled, tk.cumsum(x, 1), *tk.topk(x, 2), x[n], tk.exp(x)[n].max(0), z.real * z.imag


@tk.kernel
def loops(x, n, words):
    out, counts = tk.zeros(x.shape), tk.zeros(len(x), tk.int32)
    for t in tk.grid(tk.tiles(x.shape[1], size=4)):
        state = tk.zeros(t)
        for i in range(len(x)):
            if x[i, 0] > 0:
                state = state + x[i, t]
                out[i, t] = state
    tk.atomic_add(counts[n], 1)
    total = x[0, 0]
    while total < 10:
        total = abs(total) * 2 + 1
    print("total", total)
    return out, counts, total, tk.unpack(words, tk.int4).astype(tk.int8)


@tk.kernel
def halves(x, weight, count, scale, *, power=1):
    return (x[:, : x.shape[1] // 2] ** power * scale) @ weight, tk.arange(count + len(x))


@tk.kernel
def accumulate(total, x):
    total += x.sum(0)
    return total.max()


def model():
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.arange(12.0).reshape(4, 3) / 10)
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            y, positions = halves(x, self.weight, 2, x.shape[0] ** -0.5, power=3)
            return y.sin(), positions, accumulate(self.total, x.detach())

    return Model()
