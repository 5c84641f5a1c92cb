"""Kernels that are right, and that a careless checker would fault: they round, overflow, tie or need valid indices."""

from itertools import pairwise

import ml_dtypes
import numpy as np
from testing.wrong_kernels import softmax

import tkdsl as tk

RIGHT = {}


def right(signature, reference=None):
    def register(function):
        RIGHT[function.__name__] = (made := tk.kernel(function, example=signature)), reference
        return made

    return register


@right("f16[M, K], f16[K, H], f16[K, H], f16[H, N]", lambda x, g, u, d: (x @ g / (1 + np.exp(-x @ g)) * (x @ u)) @ d)
def hidden_layer_that_overflows(x, gate, up, down):
    return ((tk.silu(x @ gate) * (x @ up)).astype(x.dtype) @ down).astype(x.dtype)


@right("bf16[M, K], bf16[K, N]", lambda a, b: a @ b)
def narrow_accumulator(a, b):
    out = tk.empty((len(a), b.shape[1]), a.dtype)
    for m, n in tk.grid(tk.tiles(len(a)), tk.tiles(b.shape[1])):
        acc = tk.zeros((m, n), a.dtype)
        for k in tk.tiles(len(b)):
            acc += (a[m, k] @ b[k, n]).astype(a.dtype)
        out[m, n] = acc
    return out


@right("f64[M, N]", lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))
def standardise(x):
    return (x - x.mean(1, keepdims=True)) * tk.rsqrt(x.var(1, keepdims=True) + 1e-5)


@right("f32[M, N]", lambda x: np.log(np.exp(x).sum(1)))
def steadier_than_its_reference(x):
    return tk.logsumexp(x, 1)


@right("f32[M, D], f32[C, D]", lambda x, c: (x @ c.T / np.sqrt((c * c).sum(1) + 1)).argmax(1))
def nearest_centre(x, centres):
    return (x @ centres.T * tk.rsqrt((centres * centres).sum(1) + 1)).argmax(1)


@right("bf16[M, E]")
def router(logits):
    return tk.topk(tk.softmax(logits), 2)


@right("f32[M, N]")
def ranked_weights(logits):
    weights = tk.exp(logits / 8)
    return tk.sort(weights), tk.argsort(weights, descending=True)


def quantised(x):
    scale = np.abs(x).max(1, keepdims=True) / 127
    return np.rint(x / scale), scale


@right("f16[M, N]", quantised)
def to_int8(x):
    scale = abs(x).max(1, keepdims=True).astype(tk.float32) / 127
    return tk.round(x / scale).astype(tk.int8), scale


@right("f32[N], f32", lambda x, scale: np.clip(x * scale, -448, 448).astype(ml_dtypes.float8_e4m3fn))
def to_float8(x, scale):
    return (x * scale).astype(tk.float8_e4m3fn)


@right("e4m3[M, K], e5m2[K, N]", lambda a, b: a @ b)
def float8_product(a, b):
    return (a @ b).astype(tk.bfloat16)


@right("f32[M, K], f32[K, N]", lambda a, b: a @ b)
def tf32_product(a, b):
    return tk.matmul(a, b, precision="tf32")


@right("i8[M, K], i8[K, N]", lambda a, b: a.astype(np.int64) @ b)
def int8_product(a, b):
    return a @ b


def dequantised(x, packed, scales):
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(int)
    return x @ ((nibbles - 16 * (nibbles > 7)) * np.repeat(scales, 32, 1)).T


@right("f16[M, K], u8[N, P], f16[N, G]", dequantised)
def packed_weights(x, packed, scales):
    assert x.shape[1] == 2 * packed.shape[1] == 32 * scales.shape[1]
    weights = tk.unpack(packed, tk.int4)[:, :].astype(x.dtype) * tk.repeat(scales, 32, 1)
    return x @ weights.T


@right("f32[N], f32[L]", lambda x, table: x + table[: len(x)])
def table_of_unstated_length(x, table):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] + table[t]
    return out


def binned(x, ids, out):
    np.add.at(out, ids, x)


@right("f16[N], i32[N], f16[B]", binned)
def atomic_sums(x, ids, out):
    for t in tk.grid(tk.tiles(len(x))):
        tk.atomic_add(out[ids[t]], x[t])


@right("f32[N]")
def histogram(x):
    counts = tk.zeros(10, tk.int32)
    tk.atomic_add(counts[tk.clip(tk.floor(x * 3.3 + 5), 0, 9).astype(tk.int32)], 1)
    return counts


@right("f32[N, D], i64[N]", lambda x, order: x[np.argsort(order)])
def permute(x, order):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[order[t], :] = x[t, :]
    return out


def by_segment(x, offsets):
    return np.concatenate([x[a:b] - x[a:b].mean() for a, b in pairwise(offsets)])


@right("f32[T], i32[S]", by_segment)
def centre_segments(x, offsets):
    out = tk.empty_like(x)
    for s in tk.grid(len(offsets) - 1):
        total = 0.0
        for t in tk.tiles(offsets[s], offsets[s + 1]):
            total += x[t].sum()
        for t in tk.tiles(offsets[s], offsets[s + 1]):
            out[t] = x[t] - total / (offsets[s + 1] - offsets[s])
    return out


@right("bf16[N, V], i64[N]", lambda x, labels: -np.log(softmax(x))[np.arange(len(x)), labels] + 0)
def cross_entropy(logits, labels):
    picked = tk.where(tk.arange(logits.shape[1]) == labels[:, None], logits, 0).sum(1)
    return tk.logsumexp(logits, 1) - picked


def recurrence(a, b):
    states = [np.zeros(len(a))]
    for t in range(a.shape[1]):
        states.append(np.exp(a[:, t]) * states[-1] + b[:, t])
    return np.stack(states[1:], 1)


@right("f32[D, T], f32[D, T]", recurrence)
def gated_scan(log_decay, x):
    return tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (tk.exp(log_decay), x), 1)[1]


@right("f32[N], f32[N], f32, i32", lambda p, g, rate, step: p - rate * g / (1 - 0.9**step))
def step_in_place(weights, gradient, rate, step):
    assert step >= 1 and 0 < rate < 1
    weights -= rate * gradient / (1 - 0.9**step)


@right("f16[N], i64, f32")
def dropout(x, seed, p):
    return tk.where(tk.rand(seed, tk.arange(len(x))) < p, 0, x / (1 - p)).astype(x.dtype)


@right("f32[2]", np.sqrt)
def newton(x):
    out = tk.empty_like(x)
    for i in tk.grid(min(len(x), len(out))):
        root, trips = x[i] + 1, 0
        while abs(root * root - x[i]) > 1e-6 * x[i] and trips < 30:
            root, trips = (root + x[i] / root) / 2, trips + 1
        out[i] = tk.sqrt(x[i]) + 0 * root
    return out


@right("f32[H, W], f32[3, 3]")
def valid_convolution(image, taps):
    H, W = image.shape
    assert H >= 3 and W >= 3
    return sum(image[i : H - 2 + i, j : W - 2 + j] * taps[i, j] for i in (0, 1, 2) for j in (0, 1, 2))


@right("u32[N], bool[N]", lambda x, flags: np.where(flags, x * np.uint32(2654435761), x >> 3))
def wrapping_hash(x, flags):
    return tk.where(flags, x * 2654435761, x >> 3)


@right("i32[M, N]", lambda x: (x * x).sum(1))
def wider_than_its_reference(x):
    return (x.astype(tk.int64) * x).sum(1)


@right("i32[N], i32[N]")
def integers_that_wrap_as_meant(a, b):
    return a * b + 1, ((a * 73856093) ^ (b * 19349663)) % 1024, (a << 28) >> 28, abs(a - b) * 0.5


@right("f32[N], f32", lambda x, scale: np.floor(x / scale + 0.5))
def rounds_halves_up(x, scale):
    return tk.floor(x / scale + 0.5)


@right("f32[N], f32[N]", lambda x, y: x.astype(ml_dtypes.bfloat16).astype(float) * y)
def emulates_bfloat16(x, y):
    return x.astype(tk.bfloat16) * y


def step_of_rows(weights, rows, gradient):
    weights[rows] -= 0.1 * gradient


@right("f32[V, D], i32[N], f32[N, D]", step_of_rows)
def updates_distinct_rows(weights, rows, gradient):
    for t in tk.grid(tk.tiles(len(rows))):
        weights[rows[t], :] -= 0.1 * gradient[t, :]


@right("f16[S, D], i64[N], f16[N, D]")
def fills_cache_slots(cache, slots, keys):
    cache[slots] = keys
