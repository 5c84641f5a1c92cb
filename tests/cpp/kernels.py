"""Kernels that keep the host busy."""

import tkdsl as tk


@tk.kernel(example="f32[N=1001]:any, i64, f32, f16")
def iterate(x, count, rate, floor):
    """A loop of launches that carries scalars and an array, a branch, a `while`, and a size that is worked out."""
    low, high, total = 1, 2, x[:]
    for trip in range(1, count, 2):
        if high % 3 == 0 or rate < 0:  # noqa: SIM108
            total = total * tk.exp(-rate * trip) + low
        else:
            total = tk.maximum(total[::-1], floor * 2)
        low, high = high, low + high
    halvings = 0
    while rate > 1 or rate == -7:
        rate, halvings = rate / 2 if rate > 0 else rate, halvings + 1
    return total, tk.full(2 * count + 1, halvings)


@tk.kernel(example="f32[M, N], i64, i64")
def shifted(x, by, stride):
    assert by != 13, 'thirteen is "unlucky" \\'
    M, N = x.shape
    out = tk.zeros((M, 16), x.dtype)
    for m in tk.grid(tk.tiles(M - 4, size=8)):
        if by > -5:
            out[m, :] = x[m + by, tk.arange(16) * stride + N // 2]
    return out


@tk.kernel(example="i16[M, N]:any, i16[J, N]:any")
def accumulate(x, y):
    x += y


@tk.kernel(example="i64, i64")
def vast(rows, columns):
    out = tk.zeros((), tk.int32)
    for _row, _column in tk.grid(rows, columns):
        tk.atomic_add(out[()], 1)
    return out


@tk.kernel(example="f32[int, EOF], f32[EOF], u8, bool, bf16, f64")
def größe(stream, int64_t, run, I, wide, stream_strides):  # noqa: E741
    Array = stream * int64_t + run
    check = tk.where(I, Array, wide) * stream_strides
    return check, tk.cumsum(Array.sum(axis=0))


@tk.kernel(example="")
def idle():
    pass
