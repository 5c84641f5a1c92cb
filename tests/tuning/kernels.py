import tkdsl as tk


def add_one(x):
    for t in tk.grid(tk.tiles(len(x))):
        x[t] += 1


def atomic_sum(x, total):
    for t in tk.grid(tk.tiles(len(x))):
        tk.atomic_add(total[0], x[t].sum())


def double(x):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] + x[t]
    return out


def copy_half_of_long_tiles(x, out):
    """Stands for a schedule that skips outputs: with tiles of 64, it does."""
    for t in tk.grid(tk.tiles(len(x))):
        if t.size < 64 or t.start < len(x) // 2:
            out[t] = x[t]


def return_half_of_long_tiles(x):
    out = tk.empty_like(x)
    copy_half_of_long_tiles(x, out)
    return out


def tiles_of(*sizes):
    """A back end's `shortlist`."""
    return lambda *_: [(tk.Schedule(tiles={"t": size}),) for size in sizes]
