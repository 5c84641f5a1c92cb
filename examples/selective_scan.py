"""Mamba's selective scan: `h[t] = exp(dt[t] * a) * h[t - 1] + dt[t] * x[t] * b[t]`, read out through `c[t]`."""

import numpy as np

import tkdsl as tk


def compose(earlier, later):
    """Two steps `h -> decay * h + drive`, as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@tk.kernel(example="f16[B=8, L=2048, D=4096], f32[B, L, D], f32[D, 16], f16[B, L, 16], f16[B, L, 16]")
def selective_scan(x, dt, a, b, c):
    decay = tk.exp(dt[..., None] * a)
    drive = (dt * x)[..., None] * b[:, :, None]
    _, states = tk.scan(compose, (decay, drive), axis=1)
    return (states * c[:, :, None]).sum(axis=-1).astype(x.dtype)


def reference(x, dt, a, b, c):
    state, out = 0, np.empty(x.shape)
    for t in range(x.shape[1]):
        state = np.exp(dt[:, t, :, None] * a) * state + (dt[:, t] * x[:, t])[..., None] * b[:, t, None]
        out[:, t] = (state * c[:, t, None]).sum(axis=-1)
    return out


def inputs(draw, B=1, L=70, D=24):
    dt, a = draw.scales(B, L, D, dtype=np.float32), -30 * draw.scales(D, 16, dtype=np.float32)
    return draw.normal(B, L, D), dt, a, draw.normal(B, L, 16), draw.normal(B, L, 16)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(selective_scan, reference, *inputs(Draw()))
