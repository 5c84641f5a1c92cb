"""The gradients of attention, recomputing the weights from each row's log-sum-exp. Two grids, and no atomics."""

import numpy as np

import tkdsl as tk

HEADS = "f16[B, H, N, 128]"


def weights_of(queries, keys, lse, m, n, causal):
    weights = tk.exp(queries @ keys.T * queries.shape[1] ** -0.5 - lse[:, None])
    return tk.where(m.index[:, None] >= n.index, weights, 0) if causal else weights


@tk.kernel(example=f"f16[B=4, H=32, N=4096, 128], {HEADS}, {HEADS}, {HEADS}, {HEADS}, f32[B, H, N]")
def attention_backward(q, k, v, out, d_out, lse, *, causal=False):
    (B, H, M, D), N = q.shape, k.shape[2]
    assert k.shape == v.shape == (B, H, N, D) and out.shape == d_out.shape == q.shape and lse.shape == (B, H, M)
    dq, dk, dv, delta = tk.empty_like(q), tk.empty_like(k), tk.empty_like(v), tk.empty_like(lse)

    for b, h, m in tk.grid(B, H, tk.tiles(M)):
        queries, grads = q[b, h, m, :], d_out[b, h, m, :]
        shift = (out[b, h, m, :].astype(tk.float32) * grads).sum(axis=1)
        delta[b, h, m] = shift
        acc = tk.zeros((m, D))
        for n in tk.tiles(min(m.stop, N) if causal else N):
            keys = k[b, h, n, :]
            weights = weights_of(queries, keys, lse[b, h, m], m, n, causal)
            d_scores = weights * (grads @ v[b, h, n, :].T - shift[:, None])
            acc += d_scores.astype(q.dtype) @ keys
        dq[b, h, m, :] = acc * D**-0.5

    for b, h, n in tk.grid(B, H, tk.tiles(N)):
        keys, values = k[b, h, n, :], v[b, h, n, :]
        dk_acc, dv_acc = tk.zeros((n, D)), tk.zeros((n, D))
        for m in tk.tiles(n.start if causal else 0, M):
            queries, grads = q[b, h, m, :], d_out[b, h, m, :]
            weights = weights_of(queries, keys, lse[b, h, m], m, n, causal)
            d_scores = weights * (grads @ values.T - delta[b, h, m][:, None])
            dv_acc += weights.astype(q.dtype).T @ grads
            dk_acc += d_scores.astype(q.dtype).T @ queries
        dk[b, h, n, :] = dk_acc * D**-0.5
        dv[b, h, n, :] = dv_acc
    return dq, dk, dv


def scores_of(q, k, causal):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    return np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf) if causal else scores


def forward(q, k, v, *, causal=False):
    """What the forward pass saves: its result, and each row's log-sum-exp."""
    scores = scores_of(q.astype(np.float64), k.astype(np.float64), causal)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return (np.exp(scores - lse[..., None]) @ v.astype(np.float64)).astype(q.dtype), lse.astype(np.float32)


def reference(q, k, v, out, d_out, lse, *, causal=False):
    weights = np.exp(scores_of(q, k, causal) - lse[..., None])
    d_scores = weights * (d_out @ v.mT - (out * d_out).sum(axis=-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out


if __name__ == "__main__":
    from demo import compare, normal

    q, k, v, d_out = (normal(1, 2, 200, 64) for _ in range(4))
    for causal in (False, True):
        out, lse = forward(q, k, v, causal=causal)
        compare(attention_backward, reference, q, k, v, out, d_out, lse, causal=causal)
