"""Linear attention whose state fades by `exp(g)` at each step, in chunks.

Within a chunk the fading is split between queries and keys, so a chunk must not fade by more than float16 can span.
"""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=8, H=32, N=4096, 128], f16[B, H, N, 128], f16[B, H, N, 128], f32[B, H, N, 128]")
def gated_linear_attention(q, k, v, g, *, chunk=64):
    B, H, N, D = q.shape
    assert k.shape == g.shape == q.shape and v.shape[:3] == (B, H, N)
    out = tk.empty_like(v)
    for b, h, e in tk.grid(B, H, tk.tiles(v.shape[3])):
        state = tk.zeros((D, e))
        for c in tk.tiles(N, size=chunk):
            gates, values = g[b, h, c], v[b, h, c, e]
            faded = gates.cumsum(axis=0)
            queries = (q[b, h, c] * tk.exp(faded)).astype(q.dtype)
            keys = (k[b, h, c] * tk.exp(-faded)).astype(k.dtype)
            scores = tk.tril(queries @ keys.T).astype(v.dtype)
            out[b, h, c, e] = (queries @ state.astype(q.dtype) + scores @ values) * D**-0.5
            state = (state + keys.T @ values) * tk.exp(gates.sum(axis=0))[:, None]
    return out


def reference(q, k, v, g):
    state, out = 0, np.empty(v.shape)
    for t in range(q.shape[2]):
        state = np.exp(g[:, :, t, :, None]) * state + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = (q[:, :, t, :, None] * state).sum(axis=-2)
    return out / np.sqrt(q.shape[-1])


def inputs(draw, B=1, H=1, N=136, D=64):
    return *(draw.normal(B, H, N, D) for _ in range(3)), -draw.scales(B, H, N, D, dtype=np.float32)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(gated_linear_attention, reference, *inputs(Draw()))
