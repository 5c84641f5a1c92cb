"""One small use of each function of the language, in groups that each share a kernel.

A probe gets 16 x 16 tiles: `x` of float32 between 0.5 and 1.5, and `i` of int32 between 0 and 15. `memory` has two
such matrices: `spare`, of int32, and `bytes`. It also has `numbers`, of complex64.
"""

import operator

import tkdsl as tk
from tkdsl.ir.dtypes import DTYPES
from tkdsl.language.packed_dtypes import PACKED_DTYPES

SHAPE = (16, 16)


def _using(function, use):
    return lambda x, i, memory: use(function, x, i)


def _each(names, use):
    return {name: _using(getattr(tk, name), use) for name in names.split()}


def _operators(symbols, names, use):
    pairs = zip(symbols.split(), names.split(), strict=True)
    return {f"a {symbol} b": _using(getattr(operator, name), use) for symbol, name in pairs}


def _updating(atomic):
    def probe(x, i, memory):
        atomic(memory.spare[i % 3, i], i - 7)
        return x

    return probe


def _unpacking(dtype):
    return lambda x, i, memory: tk.unpack(memory.bytes, dtype)[:, :16].astype(tk.float32)


def _scatter(x, i, memory):
    memory.spare[15 - tk.arange(16)] = i
    return x


def _branch(x, i, memory):
    if i[0, 0] < 99:
        memory.spare[0] = 5
    return x


def _loop(x, i, memory):
    for step in range(i[0, 1]):
        x += step
    return x


def _while(x, i, memory):
    while x.max() < 20:
        x *= 2
    return x


def _tiles(x, i, memory):
    for t in tk.grid(tk.tiles(16)):
        memory.spare[t, 0] = t.index
    return x


def _complex(x, i, memory):
    memory.numbers[...] *= tk.exp(1j * x)
    return memory.numbers[...].imag


def _print(x, i, memory):
    print("i is", i[0, 0])
    return x


def _assert(x, i, memory):
    assert len(memory.spare) < 99
    return x


GROUPS = {
    "Operators": {
        **_operators("+ - * / **", "add sub mul truediv pow", lambda f, x, i: f(x, x.T)),
        **_operators("// % & | ^ << >>", "floordiv mod and_ or_ xor lshift rshift", lambda f, x, i: f(i, i.T)),
        **_operators("== != < <= > >=", "eq ne lt le gt ge", lambda f, x, i: f(i, i.T)),
        "-a": lambda x, i, memory: -x,
        "~a": lambda x, i, memory: ~i,
    },
    "Making": {
        **_each("zeros ones", lambda f, x, i: f(SHAPE)),
        **_each("zeros_like ones_like", lambda f, x, i: f(x)),
        "empty": lambda x, i, memory: tk.where(x > 0, x, tk.empty(SHAPE)),
        "empty_like": lambda x, i, memory: tk.where(x > 0, x, tk.empty_like(x)),
        "full": lambda x, i, memory: tk.full(SHAPE, len(memory.spare)),
        "full_like": lambda x, i, memory: tk.full_like(x, 3),
        "arange": lambda x, i, memory: tk.arange(16),
        "rand": lambda x, i, memory: tk.rand(len(memory.spare), i),
    },
    "Elementwise": {
        **_each("abs sign floor ceil round isnan isinf isfinite", lambda f, x, i: f(x)),
        **_each("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tanh erf stop_gradient", lambda f, x, i: f(x)),
        **_each("maximum minimum atan2 hypot copysign", lambda f, x, i: f(x, 1)),
        **_each("astype bitcast", lambda f, x, i: f(x, tk.int32)),
        "where": lambda x, i, memory: tk.where(i, x, 2),
        "clip": lambda x, i, memory: tk.clip(i, 3, 9),
    },
    "Reducing and scanning": {
        **_each("sum prod max min mean var std argmax argmin logsumexp cumsum cumprod", lambda f, x, i: f(x, 1)),
        **_each("any all", lambda f, x, i: f(i, 0)),
        "topk": lambda x, i, memory: tk.topk(x, 2).indices[:, 1],
        "scan": lambda x, i, memory: tk.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x), 0)[1],
    },
    "Products": {
        "a @ b": lambda x, i, memory: i.astype(tk.float16) @ i.astype(tk.float16),
        "matmul": lambda x, i, memory: tk.matmul(i * 1.0, i * 1.0, precision="tf32"),
        "cholesky": lambda x, i, memory: tk.cholesky(x + 30 * tk.eye(16)),
        "solve_triangular": lambda x, i, memory: tk.solve_triangular(x / 16, x, unit_diagonal=True),
        "conv": lambda x, i, memory: tk.conv(x, x[:, :, None] * x[0, :3], padding="same"),
        "einsum": lambda x, i, memory: tk.einsum("ij,kj", x, x),
    },
    "Shaping": {
        **_each("transpose tril triu", lambda f, x, i: f(x)),
        "reshape": lambda x, i, memory: x.reshape(8, 32).T.reshape(SHAPE),
        "swapaxes": lambda x, i, memory: tk.swapaxes(x, 0, 1),
        "broadcast_to": lambda x, i, memory: tk.broadcast_to(x[0], SHAPE),
        "concatenate": lambda x, i, memory: tk.concatenate([x[5:], x[:5]]),
        "stack": lambda x, i, memory: tk.stack([x, x.T]).sum(0),
        "repeat": lambda x, i, memory: x[:8].repeat(2, 0),
        "take_along_axis": lambda x, i, memory: tk.take_along_axis(x, i[:, :1], 1),
    },
    "Neural": _each("softmax log_softmax sigmoid relu silu gelu softplus", lambda f, x, i: f(x)),
    "Indexing": {
        "x[ids]": lambda x, i, memory: memory.spare[i, 3] + x[i[0]],
        "x[ids] = v": _scatter,
        "x[::-1]": lambda x, i, memory: x[::-1],
        "padded": lambda x, i, memory: tk.padded(memory.spare, 9)[-1:15, 2:18],
        **{name: _updating(getattr(tk, name)) for name in ("atomic_add", "atomic_max", "atomic_min")},
        "atomic_exchange": lambda x, i, memory: tk.atomic_exchange(memory.spare[::-1], i),
        "atomic_cas": lambda x, i, memory: tk.atomic_cas(memory.spare, i, -i),
    },
    "Control": {
        "if": _branch,
        "for": _loop,
        "while": _while,
        "grid": _tiles,
        "tiles": _tiles,
        "print": _print,
        "assert": _assert,
    },
    "Dtypes": {dtype.name: _using(dtype, lambda dtype, x, i: x.astype(dtype)) for dtype in DTYPES},
    "Complex numbers": {"complex64": _complex},
    "Packed numbers": {
        "pack": lambda x, i, memory: tk.pack(tk.concatenate([x, i], 1), tk.float4_e2m1fn),
        "expand_sparse": lambda x, i, memory: tk.expand_sparse(x[:, :8], (i[:, :2] & 0x11 | 0xC8).astype(tk.uint8)),
        "unpack": lambda x, i, memory: tk.unpack(~i.astype(tk.uint8), tk.uint4)[:, :16].astype(tk.int8),
        **{dtype.name: _unpacking(dtype) for dtype in PACKED_DTYPES},
    },
}
