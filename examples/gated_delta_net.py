"""Gated DeltaNet, in chunks. Only the forward loop is written, and its gradient is derived.

For each token, the state S fades and is corrected: `S *= exp(decay); S += outer(k, beta * (v - k @ S)); out = q @ S`.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(example="bf16[B=4, H=32, N=4096, 128], bf16[B, H, N, 128], bf16[B, H, N, 128], f32[B, H, N], f32[B, H, N]")
def gated_delta_net(q, k, v, decay, beta):
    out, narrow = tk.empty_like(v), q.dtype
    for b, h, e in tk.grid(q.shape[0], q.shape[1], tk.tiles(v.shape[3])):
        state = tk.zeros((q.shape[3], e), decay.dtype)
        for c in tk.tiles(q.shape[2], size=64):
            keys, queries, rate, i = k[b, h, c], q[b, h, c], beta[b, h, c][:, None], c.index
            so_far, total, before = decay[b, h, c].cumsum(axis=0), decay[b, h, c].sum(), state.astype(narrow)
            fade = tk.exp(tk.where(i[:, None] >= i, so_far[:, None] - so_far, -tk.inf))
            from_start = tk.exp(so_far)[:, None]
            errors = rate * (v[b, h, c, e] - from_start * (keys @ before))
            overlaps = keys @ keys.T * rate * fade
            updates = tk.solve_triangular(overlaps, errors, lower=True, unit_diagonal=True, precision=narrow)
            within = (queries @ keys.T * fade).astype(narrow) @ updates.astype(narrow)
            out[b, h, c, e] = from_start * (queries @ before) + within
            state = state * tk.exp(total) + keys.T @ (updates * tk.exp(total - so_far)[:, None]).astype(narrow)
    return out


def reference(q, k, v, decay, beta):
    state, out = np.zeros((*q.shape[:2], q.shape[3], v.shape[3])), np.empty(v.shape)
    for t in range(q.shape[2]):
        state *= np.exp(decay[:, :, t, None, None])
        error = v[:, :, t] - (k[:, :, t, :, None] * state).sum(axis=-2)
        state += k[:, :, t, :, None] * (beta[:, :, t, None] * error)[:, :, None]
        out[:, :, t] = (q[:, :, t, :, None] * state).sum(axis=-2)
    return out


def inputs(draw, B=1, H=1, N=136, D=64):
    q, k = (draw.normal(B, H, N, D) * D**-0.5 for _ in range(2))
    decay, beta = -draw.scales(B, H, N, dtype=np.float32), 8 * draw.scales(B, H, N, dtype=np.float32)
    return q, k, draw.normal(B, H, N, D), decay, beta


if __name__ == "__main__":
    from demo import Draw, compare

    compare(gated_delta_net, reference, *inputs(Draw()))
