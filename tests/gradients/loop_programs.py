"""Programs with loops, grids and branches. Each takes `x` and `y` of [6, 20], `w` of [20, 5] and 20 `picks`."""

import tkdsl as tk


def sinkhorn(x, y, w, picks):
    for _ in range(4):
        x = x - tk.logsumexp(x, axis=-1, keepdims=True)
        x = x - tk.logsumexp(x + y, axis=-2, keepdims=True)
    return tk.exp(x)


def recurrence_of_launches(x, y, w, picks):
    drive, out, state = x @ w, tk.empty((len(x), 5), x.dtype), y[0, :5]
    for t in range(len(x)):
        state = tk.tanh(state @ w[:5] + drive[t])
        out[t] = state
    return out, state


def matmul(x, y, w, picks):
    out = tk.empty((len(x), w.shape[1]), x.dtype)
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(w.shape[1])):
        acc = tk.zeros((m, n), x.dtype)
        for k in tk.tiles(len(w)):
            acc += x[m, k] @ w[k, n]
        out[m, n] = tk.tanh(acc)
    return out


def matmul_with_pinned_tiles(x, y, w, picks):
    out, scale = tk.empty((len(x), w.shape[1]), x.dtype), tk.exp(y[0, 0])
    for m, n in tk.grid(tk.tiles(len(x), size=4), tk.tiles(w.shape[1], size=2)):
        acc = tk.zeros((m, n), x.dtype)
        for k in tk.tiles(len(w), size=8):
            acc = acc * 0.5 + x[m, k] @ w[k, n]
        out[m, n] = tk.tanh(acc * scale)
    return out


def recurrence_in_a_grid(x, y, w, picks):
    out = tk.empty_like(x)
    for m in tk.grid(tk.tiles(len(x))):
        state = y[m, 0]
        for t in range(x.shape[1]):
            state = tk.sin(state) * w[t, 0] + x[m, t] * y[m, 1]
            out[m, t] = state
    return out


def chunks_with_a_state(x, y, w, picks):
    out = tk.empty_like(w)
    for e in tk.grid(tk.tiles(w.shape[1])):
        state = tk.zeros((len(x), e), x.dtype)
        for c in tk.tiles(len(w)):
            out[c, e] = x[:, c].T @ state + tk.tril(x[:, c].T @ y[:, c]) @ w[c, e]
            state += y[:, c] @ w[c, e]
    return out


def branches(x, y, w, picks):
    out = tk.zeros_like(x)
    for i in tk.grid(len(x)):
        root = tk.sqrt(x[i, 0] + 0 * y[i])
        if x[i, 0] > 0:
            out[i] = root * w[:, 0]
        elif picks[i] > 2:
            continue
        else:
            out[i, :5] = w[i] * y[i, 3]
    if out.sum() > 0:
        y = y * out
    return y + out


def cheap_branch(x, y, w, picks):
    total, most = 0.0, x[0, 0]
    for i in range(x.shape[1]):
        item = x[0, i]
        total += item * tk.log(item) if item > 0 else item * most
    return total


def newton(x, y, w, picks):
    out = tk.empty_like(x)
    for i in tk.grid(len(x)):
        goal = x[i] ** 2 + 1
        root, error, steps = goal, goal[0], 0
        while error > 0.01 and steps < 50:
            root, steps = (root + goal / root) / 2, steps + 1
            error = tk.sqrt(tk.floor(100 * abs(root * root - goal).max()) + 0 * root[0])
        out[i] = root * steps
    return out


def early_exit(x, y, w, picks):
    for i in range(len(x)):
        y = tk.tanh(y * x[i])
        if picks[i] == picks[3]:
            break
    return y


def loaded_bounds(x, y, w, picks):
    out = tk.empty_like(x)
    for i in tk.grid(len(x)):
        state = x[i]
        for j in range(picks[i], 9 * picks[i + 1]):
            state = tk.sin(state) + 0.1 * w[:, j % 5] * y[j % 6]
        out[i] = state
    for _ in range(picks[0]):
        y = tk.tanh(y + out)
    return y


def segments(x, y, w, picks):
    out = tk.zeros((3, len(w), 5), w.dtype)
    for s in tk.grid(3):
        first, last = picks[s], picks[s] + 3 * picks[s + 1]
        for m in tk.grid(tk.tiles(first, last)):
            top, total = tk.full((m, 1), -tk.inf, w.dtype), tk.zeros((m, 1), w.dtype)
            for n in tk.tiles(first, last):
                scores = w[m] @ x[:5, n]
                new_top = tk.maximum(top, scores.max(axis=1, keepdims=True))
                total = total * tk.exp(top - new_top) + tk.exp(scores - new_top).sum(axis=1, keepdims=True)
                top = new_top
            out[s, m] = w[m] * (top + tk.log(total))
    return out


def packed_recurrences(x, y, w, picks):
    out, starts = tk.zeros_like(w), picks[:4].cumsum(axis=0)
    for s, j in tk.grid(3, w.shape[1]):
        state = y[s, j]
        for t in range(starts[s], starts[s + 1]):
            state = tk.sin(state) * w[t, j] + x[j, t] * x[0, t]
            out[t, j] = state
    return out


def gathers_and_atomics(x, y, w, picks):
    out, sums = tk.empty((len(picks), x.shape[1]), x.dtype), tk.zeros((6, 5), x.dtype)
    for m in tk.grid(tk.tiles(len(picks), size=8)):
        rows = x[picks[m]]
        out[m] = rows * rows.sum(axis=0) + y[0, ::-1]
        tk.atomic_add(sums[picks[m]], w[m] * rows[:, :5])
    return out, tk.tanh(sums)


def halo(x, y, w, picks):
    out = tk.empty_like(w)
    for m in tk.grid(tk.tiles(len(w), size=6)):
        out[m] = (tk.padded(w)[m - 1] * tk.padded(w, 2.0)[m + 2]).cumsum(axis=0)
    return out


def cholesky(x, y, w, picks):
    a, low = x @ x.T, tk.zeros((1, len(x), len(x)), x.dtype)
    for b in tk.grid(1):
        for j in range(len(x)):
            column = a[j:, j] - (low[b, j:, :j] * low[b, j : j + 1, :j]).sum(axis=-1)
            low[b, j:, j] = column / tk.sqrt(column[:1])
    return low


def overwriting(x, y, w, picks):
    state = tk.empty_like(x)
    state[...] = x
    for _ in range(3):
        following = tk.zeros_like(x)
        for i in tk.grid(len(x)):
            for j in range(1, 4):
                following[i] = tk.sin(following[i] + state[i] * y[j])
        state[1:] = following[:-1] * state[1:]
    return state


def grids_in_turn(x, y, w, picks):
    first, second = tk.empty_like(x), tk.zeros(len(w), x.dtype)
    for i, n in tk.grid(len(x), tk.tiles(x.shape[1], size=7)):
        first[i, n] = tk.softmax(x[i, n]) * w[n, i % 5]
    for j in tk.grid(range(1, len(w), 2)):
        for i in reversed(range(len(x))):
            second[j] += first[i, j] * first[i, j - 1]
    first[0] = second
    return first


def rows_of_a_table(x, y, w, picks):
    out = tk.empty((len(picks), 5), x.dtype)
    for i in tk.grid(len(picks)):
        out[i] = tk.softmax(x[picks[i]] * y[i // 4]) @ w
    return out


PROGRAMS = [item for item in list(globals().values()) if callable(item)]
