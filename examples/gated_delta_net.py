"""Gated DeltaNet, in chunks. Only the forward loop is written, and its gradient is derived.

For each token, the state S fades and is corrected: `S *= exp(decay); S += outer(k, beta * (v - k @ S)); out = q @ S`.
"""

import numpy as np

import tkdsl as tk


def solve_unit_lower(lower, y, i, dtype):
    """Solves `x + lower @ x = y`. It inverts blocks that double in size, and then refines `x` once."""
    inverse = tk.where(i[:, None] == i, 1.0, 0) - tk.where((i[:, None] == i + 1) & (i % 2 == 0), lower, 0)
    for block in (2, 4, 8, 16, 32):
        corners = tk.where((i[:, None] // block == i // block + 1) & (i // block % 2 == 0), lower, 0)
        halves = inverse.astype(dtype)
        inverse -= (halves @ corners.astype(dtype)).astype(dtype) @ halves
    inverse = tk.stop_gradient(inverse).astype(dtype)  # The refinement alone has the solution's first derivative.
    x = tk.stop_gradient(inverse @ y.astype(dtype)).astype(dtype)
    return x + inverse @ (y - x - lower.astype(dtype) @ x).astype(dtype)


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
            updates = solve_unit_lower(tk.tril(keys @ keys.T * rate * fade, -1), errors, i, narrow)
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
