"""Kernels on lists that plain Python can also run, with NumPy for `tk`, and so judge."""

import copy
import types

import numpy as np

import tkdsl as tk

SHAPES = [(5, 8), (3,), (2, 3, 4), (1,), (300,), (7, 1)]


def arrays(seed=0, shapes=SHAPES, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [np.asarray(random.standard_normal(shape), dtype) for shape in shapes]


def assert_close(got, want):
    if isinstance(want, list | tuple):
        assert type(got) is type(want) and len(got) == len(want)
        for ours, theirs in zip(got, want):
            assert_close(ours, theirs)
    elif want is None:
        assert got is None
    else:
        assert np.shape(got) == np.shape(want)
        tolerance = 2e-3 if np.asarray(want).dtype == np.float16 else 2e-5
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def agrees(function, backend, make, kernel=None, **options):
    """On what it returns, and on what it leaves in its arguments. `make` gives those, or is them."""
    ours, theirs = (make() if callable(make) else copy.deepcopy(make) for _ in range(2))
    in_numpy = types.FunctionType(function.__code__, function.__globals__ | {"tk": np}, argdefs=function.__defaults__)
    assert_close((kernel or tk.kernel(function)).on(backend, **options)(*ours), in_numpy(*theirs))
    assert_close(ours, theirs)


def momentum(params, grads, velocities, rate):
    for p, g, v in zip(params, grads, velocities):
        if g is None:
            continue
        v[...] = 0.9 * v + g
        p -= rate * v


def clipped_step(params, grads, rate, most):
    norm = tk.sqrt(sum((g * g).sum() for g in grads))
    for p, g in zip(params, grads):
        p -= rate * tk.minimum(1, most / norm) * g
    return norm


def lamb(params, updates, rate):
    for p, u in zip(params, updates):
        p_norm, u_norm = tk.sqrt((p * p).sum()), tk.sqrt((u * u).sum())
        p -= rate * tk.where((p_norm > 0) & (u_norm > 0), p_norm / u_norm, 1) * u


def scaled(xs, scale):
    doubled = [x * scale for x in xs]
    return [y + 1 for y in doubled], tuple(x.max() for x in xs)


def accumulators(xs):
    total, largest, count, held, out = 0.0, 0.0, 0, tk.zeros(()), []
    for x in xs:
        total += (x * x).mean()
        largest = max(largest, abs(x).max())
        count = count + x.size
        held += x.sum()
        out.append(-x)
    return total, largest, count, held, out


def by_position(xs, ys, rates):
    norms = tk.empty(len(xs))
    for i, x in enumerate(xs):
        norms[i] = (x * ys[i]).sum() * rates[i]
    for i in range(len(ys)):
        ys[i] *= norms[i] / len(xs) + xs[-1].sum()
    return norms


def decay_matrices(params, decay, rates):
    for p, rate in zip(params, rates):
        if p.ndim > 1 and decay != 0:
            p *= 1 - decay * rate
    return sum(p.size for p in params if p.ndim == 1)


def skipping_step(params, grads, most):
    if not all(tk.isfinite(g).all() for g in grads):
        return
    norm = tk.sqrt(tk.stack([(g * g).sum() for g in grads]).sum())
    if norm > most:
        for g in grads:
            g *= most / norm
    for p, g in zip(params, grads):
        p -= g


def centred(xs, bias):
    return [x - x.mean(axis=-1, keepdims=True) + bias for x in xs]


def into_one(xs, total):
    for x in xs:
        total[...] = total * 0.5 + x


def projections(x, weights):
    return [x @ w for w in weights]


def joined(xs):
    return tk.concatenate(xs), tk.stack([2 * x for x in xs], axis=1)


def layers(x, weights, qkv):
    q, k, v = qkv
    for w in weights:
        x = tk.tanh(x @ w)
    return x * q + k - v, tk.concatenate(qkv)
