"""Mamba-2's state-space duality (SSD), in chunks. Only the forward loop is written, and its gradient is derived.

Each head has `h[t] = exp(dt[t] * a) * h[t - 1] + outer(b[t], dt[t] * x[t])` and `y[t] = c[t] @ h[t]`.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=4, L=4096, H=64, 64], f32[B, L, H], f32[H], f16[B, L, 128], f16[B, L, 128]")
def mamba2_ssd(x, dt, a, b, c):
    (B, L, H, P), narrow = x.shape, x.dtype
    y = tk.empty_like(x)
    for i, h in tk.grid(B, H):
        state = tk.zeros((b.shape[2], P), dt.dtype)
        for t in tk.tiles(L, size=64):
            steps, drive = dt[i, t, h] * a[h], x[i, t, h] * dt[i, t, h][:, None]
            so_far, total = steps.cumsum(axis=0), steps.sum()
            fade = tk.exp(tk.where(t.index[:, None] >= t.index, so_far[:, None] - so_far, -tk.inf))
            within = (c[i, t] @ b[i, t].T * fade).astype(narrow) @ drive.astype(narrow)
            y[i, t, h] = within + tk.exp(so_far)[:, None] * (c[i, t] @ state.astype(narrow))
            state = state * tk.exp(total) + b[i, t].T @ (drive * tk.exp(total - so_far)[:, None]).astype(narrow)
    return y


def reference(x, dt, a, b, c):
    state, y = 0, np.empty(x.shape)
    for t in range(x.shape[1]):
        drive = (dt[:, t, :, None] * x[:, t])[:, :, None]
        state = np.exp(dt[:, t] * a)[:, :, None, None] * state + b[:, t, None, :, None] * drive
        y[:, t] = (c[:, t, None, :, None] * state).sum(axis=-2)
    return y


def inputs(draw, B=1, L=136, H=2, P=64, N=64):
    dt, a = draw.scales(B, L, H, dtype=np.float32), -30 * draw.scales(H, dtype=np.float32)
    return draw.normal(B, L, H, P), dt, a, draw.normal(B, L, N), draw.normal(B, L, N)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(mamba2_ssd, reference, *inputs(Draw()))
