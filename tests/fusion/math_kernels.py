"""Programs in plain math. With `tk` standing for `NumPyStandIn`, each is also its own reference."""

import types

import numpy as np

import tkdsl as tk


def keep(reduction, x, axis=-1):
    return reduction(x, axis, keepdims=True)


def softmax(x):
    return tk.softmax(x)


def layer_norm(x):
    return (x - keep(tk.mean, x)) * tk.rsqrt(keep(tk.var, x) + 1e-5)


def rms_norm(x):
    return x * tk.rsqrt(keep(tk.mean, x * x) + 1e-5)


def logsumexp(x):
    return tk.logsumexp(x, -1)


def cross_entropy(logits, labels):
    return -tk.take_along_axis(tk.log_softmax(logits), labels[:, None], 1)[:, 0]


def soft_cross_entropy(logits, targets):
    return -(abs(targets) * tk.log_softmax(logits)).sum(-1)


def linear_cross_entropy(x, w, labels):
    logits = x @ w
    return tk.logsumexp(logits, 1) - tk.take_along_axis(logits, labels[:, None], 1)[:, 0]


def scores_of(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def age(q, k):
    return tk.arange(q.shape[-2])[:, None] - tk.arange(k.shape[-2])


def attend(scores, v):
    return tk.softmax(scores).astype(v.dtype) @ v


def attention(q, k, v):
    return attend(scores_of(q, k), v)


def causal(q, k, v):
    return attend(tk.where(age(q, k) >= 0, scores_of(q, k), -tk.inf), v)


def window(q, k, v):
    return attend(tk.where(abs(age(q, k)) > 20, -tk.inf, scores_of(q, k)), v)


def alibi(q, k, v):
    return attend(scores_of(q, k) - abs(age(q, k)) / (8 + tk.arange(q.shape[0]))[:, None, None], v)


def softcap(q, k, v):
    return attend(2 * tk.tanh(scores_of(q, k) / 2), v)


def grouped(q, k, v):
    group = q.shape[0] // k.shape[0]
    return attention(q, tk.repeat(k, group, 0), tk.repeat(v, group, 0))


def sinks(q, k, v, sink):
    scores, sink = scores_of(q, k), sink[:, None, None]
    top = tk.maximum(keep(tk.max, scores), sink)
    weights = tk.exp(scores - top)
    return (weights / (keep(tk.sum, weights) + tk.exp(sink - top))).astype(v.dtype) @ v


def sigmoid_attention(q, k, v):
    return (1 / (1 + tk.exp(4 - scores_of(q, k)))).astype(v.dtype) @ v


def differential(q, k, v):
    first, second = scores_of(q[..., :16], k[..., :16]), scores_of(q[..., 16:], k[..., 16:])
    return (tk.softmax(first) - 0.4 * tk.softmax(second)).astype(v.dtype) @ v


def moments(x):
    standard = (x - keep(tk.mean, x)) / keep(tk.std, x)
    return x.mean(-1), x.var(-1), (standard**4).mean(-1)


def rms_norm_matmul(x, gain, w):
    return (rms_norm(x) * gain) @ w


def layer_norm_matmul(x, gain, w):
    return (layer_norm(x) * gain + gain[0]) @ w


def rms_norm_cast_matmul(x, gain, w):
    return (rms_norm(x.astype(tk.float32)) * gain).astype(w.dtype) @ w


def scaled_matmul(x, w):
    scale = keep(tk.max, abs(x)) / 127
    return (x / scale) @ w * scale


def quantised_matmul(x, w):
    scale = keep(tk.max, abs(x)) / 127
    return tk.round(x / scale) @ w * scale


def entropy(x):
    p = tk.softmax(x)
    return -(p * tk.log(p)).sum(-1)


def divergence(x, y):
    return (tk.softmax(x) * (tk.log_softmax(x) - tk.log_softmax(y))).sum(-1)


def weighted_variance(x, y):
    p = tk.softmax(x)
    return (p * (y - keep(tk.sum, p * y)) ** 2).sum(-1)


def argmax(x):
    return x.argmax(-1)


def nearest_centroid(x, centroids):
    return ((centroids * centroids).sum(1) - 2 * x @ centroids.T).argmin(1)


def mean_absolute_deviation(x):
    return abs(x - keep(tk.mean, x)).mean(-1)


def logsumexp_of_layer_norm(x):
    standard = layer_norm(x)
    return tk.log(tk.exp(standard).sum(-1))


def contrastive_loss(images, texts):
    logits = rms_norm(images) @ rms_norm(texts).T * 0.3
    matching = tk.einsum("ii->i", logits)
    return ((tk.logsumexp(logits, 0) - matching).mean() + (tk.logsumexp(logits, 1) - matching).mean()) / 2


def rms_norm_swiglu(x, gain, gate, up):
    normed = rms_norm(x) * gain
    gated = normed @ gate
    return gated / (1 + tk.exp(-gated)) * (normed @ up)


def matmul_residual_statistics(x, w, residual):
    y = x @ w + residual
    return y, y.mean(-1), y.var(-1)


class NumPyStandIn:
    float32 = np.float64

    def __getattr__(self, name):
        return getattr(np, name)

    def rsqrt(self, x):
        return x**-0.5

    def logsumexp(self, x, axis):
        return np.logaddexp.reduce(x, axis)

    def log_softmax(self, x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    def softmax(self, x):
        return np.exp(self.log_softmax(x))


def reference(function):
    """`function`, and the helpers that it calls, run by NumPy."""
    names = {"tk": NumPyStandIn(), "__builtins__": __builtins__}
    for name, item in globals().items():
        if isinstance(item, types.FunctionType):
            names[name] = types.FunctionType(item.__code__, names, name, item.__defaults__)
    return names[function.__name__]
