"""Kernels as users write them, for the workloads that no example covers. None is arranged to suit the compiler."""

import tkdsl as tk

F32 = tk.float32


@tk.kernel
def linear(x, w):
    return (x @ w.T).astype(x.dtype)


@tk.kernel
def product(a, b, *, precision=None):
    return tk.matmul(a, b, precision=precision)


@tk.kernel
def scaled_fp8(a, b, row_scales, column_scales):
    return (a @ b.T * row_scales[:, None] * column_scales).astype(tk.bfloat16)


@tk.kernel
def grouped_linear(x, w, starts):
    out = tk.empty((len(x), w.shape[1]), x.dtype)
    for group, n in tk.grid(len(w), tk.tiles(w.shape[1])):
        for m in tk.grid(tk.tiles(starts[group], starts[group + 1])):
            acc = tk.zeros((m, n))
            for k in tk.tiles(x.shape[1]):
                acc += x[m, k] @ w[group, n, k].T
            out[m, n] = acc
    return out


@tk.kernel
def chained_products(q, k, v):
    return (q @ k.mT) @ v


def _attend(scores, v):
    return (tk.softmax(scores).astype(v.dtype) @ v).astype(v.dtype)


def _scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def _for_each_head(q, x):
    return tk.repeat(x, q.shape[1] // x.shape[1], axis=1)


@tk.kernel
def grouped_decode(q, k, v):
    return _attend(_scores(q, _for_each_head(q, k)), _for_each_head(q, v))


@tk.kernel
def latent_decode(q, cache, *, width=512):
    return _attend(_scores(q, cache), cache[:, :, :width])


@tk.kernel
def paged_latent_decode(q, cache, table, lengths, *, width=512):
    out, page = tk.empty((*q.shape[:2], width), q.dtype), cache.shape[1]
    for b, h in tk.grid(len(q), tk.tiles(q.shape[1])):
        tokens = tk.arange(lengths[b])
        rows = cache[table[b, tokens // page], tokens % page]
        out[b, h] = _attend(_scores(q[b, h], rows), rows[:, :width])
    return out


@tk.kernel
def attention_with_sinks(q, k, v, sinks, *, window=128):
    i, j = tk.arange(q.shape[2])[:, None], tk.arange(k.shape[2])
    scores = tk.where((i >= j) & (i - j < window), _scores(q, _for_each_head(q, k)), -tk.inf)
    column = tk.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
    weights = tk.softmax(tk.concatenate([scores, column], axis=-1))[..., :-1]
    return (weights.astype(v.dtype) @ _for_each_head(q, v)).astype(q.dtype)


@tk.kernel
def attention_with_block_mask(q, k, v, mask):
    block = tk.arange(q.shape[2]) // 128
    return _attend(tk.where(mask[:, block[:, None], block], _scores(q, k), -tk.inf), v)


@tk.kernel
def softmax(x):
    return tk.softmax(x.astype(F32)).astype(x.dtype)


@tk.kernel
def regrouped_softmax(x):
    return tk.softmax(x[:, 1:].reshape(-1, len(x)), axis=0)


def _normalized(x, weight):
    wide = x.astype(F32)
    return wide * tk.rsqrt((wide * wide).mean(axis=-1, keepdims=True) + 1e-6) * weight


@tk.kernel
def rms_norm(x, weight):
    return _normalized(x, weight).astype(x.dtype)


@tk.kernel
def layer_norm(x, weight, bias):
    wide = x.astype(F32)
    return (_normalized(wide - wide.mean(axis=-1, keepdims=True), weight) + bias).astype(x.dtype)


@tk.kernel
def sinkhorn(x):
    for _ in range(4):
        x = x - tk.logsumexp(x, axis=-1, keepdims=True)
        x = x - tk.logsumexp(x, axis=-2, keepdims=True)
    return tk.exp(x)


def _picked(logits, labels):
    return tk.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]


@tk.kernel
def cross_entropy(logits, labels):
    wide = logits.astype(F32)
    return tk.logsumexp(wide, axis=-1) - _picked(wide, labels)


@tk.kernel
def cross_entropy_with_options(x, w, labels, *, ignore=-100, smoothing=0.1):
    logits, counted = x @ w.T, labels != ignore
    right = _picked(logits, tk.where(counted, labels, 0))
    losses = tk.logsumexp(logits, axis=1) - (1 - smoothing) * right - smoothing * logits.mean(axis=1)
    return tk.where(counted, losses, 0).sum() / counted.sum()


@tk.kernel
def preference_loss(x, w, labels):
    logits = x @ w.T
    log_likelihood = (_picked(logits, labels) - tk.logsumexp(logits, axis=-1)).sum(axis=1)
    return tk.softplus(-0.1 * log_likelihood).mean()


@tk.kernel
def transpose(x):
    out = tk.empty(x.shape[::-1], x.dtype)
    out[...] = x.T
    return out


@tk.kernel
def column_sums(x):
    return x.astype(F32).sum(axis=0)


@tk.kernel
def total(x):
    return x.sum()


@tk.kernel
def cumsum(x, *, axis=-1):
    return x.cumsum(axis=axis)


@tk.kernel
def swiglu(gate, up):
    return (tk.silu(gate.astype(F32)) * up).astype(gate.dtype)


def _feed_forward(x, norm, gate, up, down):
    y = _normalized(x, norm).astype(x.dtype)
    return (x + (tk.silu(y @ gate.T) * (y @ up.T)).astype(x.dtype) @ down.T).astype(x.dtype)


@tk.kernel
def mlp(x, norm, gate, up, down):
    return _feed_forward(x, norm, gate, up, down)


@tk.kernel
def decoder_layer(x, attention_norm, w_q, keys, values, w_out, norm, gate, up, down):
    """For one token, whose key and value are in the cache already."""
    q = (_normalized(x, attention_norm).astype(x.dtype) @ w_q.T).astype(x.dtype)
    heads = _attend(_scores(q.reshape(len(keys), -1, keys.shape[2]), keys), values)
    return _feed_forward((x + heads.reshape(x.shape) @ w_out.T).astype(x.dtype), norm, gate, up, down)


@tk.kernel
def quantise_to_int4(x):
    groups = x.reshape(len(x), -1, 128)
    scales = tk.abs(groups).max(axis=-1, keepdims=True).astype(F32) / 7
    codes = (tk.round(groups / scales).astype(tk.int32) & 15).reshape(x.shape)
    return (codes[:, ::2] | codes[:, 1::2] << 4).astype(tk.uint8), scales[..., 0]


@tk.kernel
def sparse_matvec(starts, columns, values, x):
    y = tk.empty(len(starts) - 1, x.dtype)
    for row in tk.grid(len(y)):
        first, last = starts[row], starts[row + 1]
        y[row] = (values[first:last] * x[columns[first:last]]).sum()
    return y


@tk.kernel
def cholesky(a):
    lower = tk.zeros_like(a)
    for b in tk.grid(tk.tiles(len(a))):
        for j in range(a.shape[1]):
            column = a[b, j:, j] - (lower[b, j:, :j] * lower[b, j : j + 1, :j]).sum(axis=-1)
            lower[b, j:, j] = column / tk.sqrt(column[:, :1])
    return lower


@tk.kernel
def bitonic_sort(x, *, n=64):
    out = tk.empty_like(x)
    for b in tk.grid(len(x)):
        row, i, run = x[b], tk.arange(n), 2
        while run <= n:
            distance = run // 2
            while distance > 0:
                partner, takes_less = row[i ^ distance], ((i & run) == 0) == ((i & distance) == 0)
                row = tk.where(takes_less, tk.minimum(row, partner), tk.maximum(row, partner))
                distance //= 2
            run *= 2
        out[b] = row
    return out


@tk.kernel
def stockham_fft(re, im, *, n=1024):
    re, im, done = re.reshape(len(re), 1, n), im.reshape(len(re), 1, n), 1
    while done < n:
        half, angle = n // (2 * done), -tk.pi * tk.arange(done)[:, None] / done
        cos, sin = tk.cos(angle), tk.sin(angle)
        odd_re, odd_im = re[..., half:] * cos - im[..., half:] * sin, re[..., half:] * sin + im[..., half:] * cos
        re = tk.concatenate([re[..., :half] + odd_re, re[..., :half] - odd_re], axis=1)
        im = tk.concatenate([im[..., :half] + odd_im, im[..., :half] - odd_im], axis=1)
        done *= 2
    return re[..., 0], im[..., 0]
