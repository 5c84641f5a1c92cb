"""Programs that reach each batching rule. Each takes `x` of [6, 8], `w` of [8, 5], and `n` of rank 0, from 1 to 3."""

import tkdsl as tk


def vector_by_matrix(x, w, n):
    return x[0] @ w, w.T @ x[1], x[0] @ x[1], x[:, None, :] @ w


def row_from_data(x, w, n):
    return x[n], tk.log_softmax(x)[n, 2], tk.exp(w)[n], x[n : n + 2].sum()


def length_from_data(x, w, n):
    return x[:n].sum(0) / n, (x[n:] @ w).max(), tk.arange(4) + n


def rows_from_data(x, w, n):
    return x[tk.arange(3) * n % 6], tk.exp(x)[:, tk.arange(2) + n], x[::2, ::-1]


def shapes(x, w, n):
    return tk.concatenate([x, w.T]).reshape(-1, 4)[3:], x.T, tk.eye(3)


def scans_and_sorts(x, w, n):
    return tk.cumsum(x, 1), tk.sort(x), *tk.topk(x, 2, axis=0)


def complex_numbers(x, w, n):
    return tk.fft.fft(x), tk.abs(x * 1j + w[:, 0])


def packed(x, w, n):
    words = tk.empty(x.shape, tk.uint8)
    words[...] = (abs(x) * 50).astype(tk.uint8)
    return tuple(tk.unpack(words, tk.int4)[rows].astype(tk.int8) for rows in (slice(1, 4), n))


def convolution(x, w, n):
    return tk.conv(x[:2], w.reshape(4, 2, 5), padding=1)


def transposed_convolution(x, w, n):
    return tk.conv(x.reshape(3, 2, 8), w.reshape(2, 4, 5), stride=2, transposed=True)


def store_from_data(x, w, n):
    out = tk.zeros((6, 8))
    out[n] = x[0]
    out[0, :n] = 1
    return out


def atomics(x, w, n):
    out = tk.zeros(6)
    tk.atomic_add(out[tk.arange(8) * n % 6], x[0])
    return out


def in_place(x, w, n):
    x[n] += w[:, 0]
    x[0] *= 2


def branch_from_data(x, w, n):
    if x[0, 0] > 0:  # noqa: SIM108
        x = x + (x @ w)[:, :1]
    else:
        x = tk.sort(x)
    return x * 2


def branch_that_allocates(x, w, n):
    total = x[0]
    if n > 1:
        y = tk.ones((6, 8))
        y[n] = x[1]
        total = y.sum(0)
    return total


def loop_from_data(x, w, n):
    y = x[0]
    while (y * y).sum() < 50 * n:
        y = y * 2
    return y


def loop_of_scalars(x, w, n):
    out, state = tk.empty(x.shape[1]), 0.0
    for i in range(x.shape[1]):
        state = state * w[i, 0] + x[0, i]
        out[i] = state
    return out


def loop_that_comes_to_differ(x, w, n):
    a, b = w[:, 0], w[:, 1]
    for i in range(len(x)):
        a, b = b * 2, a + x[i]
    return a, b


def grid_from_data(x, w, n):
    out = tk.zeros((6, 8))
    for t in tk.grid(tk.tiles(n)):
        out[t] = x[t] + 1
    return out


NAMES = [name for name, item in list(globals().items()) if callable(item)]
