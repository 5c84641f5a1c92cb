"""Constants, scoping, empty kernels, threads and the user's own text.

Elsewhere: caches in tests/cache, recompiles in tests/runtime/test_calls.py, notebooks and missing
source in tests/frontend/test_source.py, and launches in tests/launcher and tests/gpu.
"""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frontend.kit import counting, underlined
from support import require

import tkdsl as tk

FACTOR = 2


def scale(x):
    for t in tk.grid(tk.tiles(len(x))):
        x[t] *= FACTOR


def test_a_changed_global_does_not_reuse_the_old_binary(backend, monkeypatch):
    kernel, x = tk.kernel(scale).on(backend), np.ones(5, np.float32)
    kernel(x)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3)
    kernel(x)
    tk.kernel(scale).on(backend)(x)  # only the cache on disk knows this one
    assert x.tolist() == [18] * 5


def test_threads_share_a_kernel_that_is_not_yet_compiled(backend):
    kernel, arrays = tk.kernel(scale).on(backend), [np.full(5 + i, i, np.float32) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kernel, arrays))
    assert [x.tolist() for x in arrays] == [[2 * i] * (5 + i) for i in range(4)]


def test_torch_tensors_keep_their_values_and_dtypes(backend):
    torch, identity = require("torch"), tk.kernel(lambda a, b, c: (a, b, c)).on(backend)
    values = torch.tensor([1.5, -3, 448])
    tensors = values.bfloat16(), values.to(torch.float8_e4m3fn), values.clone().requires_grad_()
    for got, given in zip(identity(*tensors), tensors, strict=True):
        assert got.dtype == given.dtype and got.tolist() == values.tolist()


def test_a_name_from_inside_a_loop_is_the_same_error_everywhere(run):
    def leaks(out):
        for _ in range(1):
            value = 4
        out[0] = value

    with pytest.raises(tk.CompileError, match="inside a loop") as caught:
        run(leaks, counting(1))
    assert underlined(caught.value) == "value"


def test_loops_carry_and_end_as_in_python(run):
    def loops(out, n):
        a, b, untouched = 0, 1, 4
        for _ in range(n, 0):
            untouched = 5
        while a < n:
            a, b = b, a + b
        for i in range(n):
            out[3] = i
            if out[4] + i > 2:
                break
        out[0], out[1], out[2] = a, b, untouched

    run(loops, ours := np.zeros(5, np.int64), 10)
    loops(pythons := np.zeros(5, np.int64), 10)
    assert ours.tolist() == pythons.tolist()


def test_a_kernel_with_no_effects_does_nothing(run):
    def idle(x):
        for t in tk.grid(tk.tiles(len(x))):
            _ = x[t] + 1

    assert run(idle, x := counting(3)) is None and run(lambda x: None, x) is None
    assert x.tolist() == [0, 1, 2]


def test_print_writes_the_same_text_everywhere(run, capfd):
    def show(x, n):
        for t in tk.grid(tk.tiles(1, 3, size=2)):
            print("tile", t, x[t], x[t] > 1, sep=" | ")
        print(f"{n=}, {x[2]} of {x.shape}", (x.sum(), "all"), None, x[0].astype(tk.float8_e5m2), end="!\n")

    run(show, np.float32([np.nan, 0.1, 2.5e9]), -3)
    assert capfd.readouterr().out.splitlines() == [
        "tile | 1:3 | [0.1, 2.5e+09] | [False, True]",
        "n=-3, 2.5e+09 of (3,) (nan, 'all') None nan!",
    ]


AWKWARD = r"""
import tkdsl as tk

@tk.kernel
def int(threadIdx, größe, float):  # */ %s \
    __syncthreads = tk.empty_like(threadIdx)  # ??/
    for 数 in tk.grid(tk.tiles(len(threadIdx))):
        NULL = threadIdx[数] * größe  # " /* \
        grosse = NULL + float
        __syncthreads[数] = grosse - NULL * 2
    assert größe != 7, '*/ "%n\n\\'
    print('*/ %s %n %% {} \\ "\n ??/ größe\t', größe)
    return __syncthreads
"""


def test_the_users_text_stays_text(backend, tmp_path, capfd):
    path = tmp_path / "a *" / '%s \\ "\n größe.py'
    path.parent.mkdir()
    path.write_text(AWKWARD, "utf-8")
    assert runpy.run_path(path)["int"].on(backend)(counting(3), 2, 0.5).tolist() == [0.5, -1.5, -3.5]
    assert capfd.readouterr().out == '*/ %s %n %% {} \\ "\n ??/ größe\t 2\n'
