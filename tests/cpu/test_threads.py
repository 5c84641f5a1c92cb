"""The thread pool. Tests that count threads run in a process of their own."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attention_tiled
import matmul
import numpy as np
import pytest
from cpu.kit import random
from support import require

import tkdsl as tk

PRELUDE = """
import os, threading
import numpy as np
import tkdsl as tk

@tk.kernel
def twice(x):
    return 2 * x

def started_by(length):
    before = len(os.listdir("/proc/self/task"))
    assert (twice(np.ones(length, np.float32)) == 2).all()
    return len(os.listdir("/proc/self/task")) - before

LARGE = 1 << 22
"""
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")


@pytest.fixture
def run(tmp_path):
    def run(body, threads=""):
        (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(body))
        environment = os.environ | {"TKDSL_NUM_THREADS": threads}
        subprocess.run([sys.executable, script], env=environment, check=True, timeout=120)

    return run


@needs_proc
def test_threads_start_when_needed_and_last_and_survive_a_fork(run):
    body = """
        assert [started_by(n) for n in (100, LARGE, LARGE)] == [0, 2, 0]
        if (child := os.fork()) == 0:
            os._exit(started_by(LARGE))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert started_by(LARGE) == 0
    """
    run(body, threads="3")


@needs_proc
def test_affinity_sets_the_number_of_threads(run):
    run("""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        assert started_by(LARGE) == 0
        os.sched_setaffinity(0, sorted(allowed)[:2])
        assert started_by(LARGE) == min(len(allowed), 2) - 1
    """)


@needs_proc
@pytest.mark.thorough
def test_tensors_run_on_the_threads_of_torch_except_in_a_forked_child(run):
    require("torch")
    run("""
        import torch
        torch.set_num_threads(2)
        x = torch.ones(LARGE) + 1
        if (child := os.fork()) == 0:
            os._exit(int(twice(x).numpy().min()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        before = os.listdir("/proc/self/task")
        assert (twice(x) == 4).all()
        assert os.listdir("/proc/self/task") == before
    """)


def test_python_runs_while_a_kernel_does():
    """The kernel can see both of its flags only if this thread sets the second after the kernel sets the first."""

    @tk.kernel
    def handshake(flags, work):
        for _ in tk.grid(1):
            flags[0] = 1
            for _ in range(1 << 22):
                if flags[1] == 0:
                    work[:] = tk.tanh(work[:] + 1)
            flags[2] = flags[1]

    flags = np.zeros(3, np.int32)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(handshake, flags, np.ones(4096, np.float32))
        while not (flags[0] or done.done()):
            pass
        flags[1] = 1
        done.result()
    assert flags[2] == 1


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    a, q = random((700, 650)), random((1, 1, 900, 32))
    results = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("TKDSL_NUM_THREADS", threads)
        results.append(
            (matmul.matmul(a, a.T).tobytes(), attention_tiled.attention_tiled(q, q, q, causal=True).tobytes())
        )
    assert len(set(results)) == 1


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.thorough)])
def test_each_iteration_runs_once_however_they_are_shared(library, run):
    require(library)
    run(f"""
        import {library} as library

        @tk.kernel
        def visit(visits, work):
            for i in tk.grid(len(visits)):
                visits[i] += 1 + work[:].sum()

        work = library.asarray(np.zeros(1 << 17, np.float32))
        for threads in (2, 70, 3, 5):
            os.environ["TKDSL_NUM_THREADS"] = str(threads)
            for count in (2, 3, 4, 61, 71, 1013):
                visit(visits := library.asarray(np.zeros(count, np.float32)), work)
                assert (visits == 1).all(), (threads, count)
    """)


def test_callers_on_many_threads_get_their_own_results(monkeypatch):
    monkeypatch.setenv("TKDSL_NUM_THREADS", "3")
    kernel, ones = tk.kernel(matmul.matmul), np.ones((300, 300), np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: kernel(ones * i, ones), range(60)))
    assert [np.unique(result).tolist() for result in results] == [[300 * i] for i in range(60)]


@pytest.mark.parametrize("setting", ["0", "-1", "many", "1.5", "9" * 30])
def test_a_bad_thread_count_is_refused(setting, monkeypatch):
    monkeypatch.setenv("TKDSL_NUM_THREADS", setting)
    with pytest.raises(tk.ArgumentError, match="TKDSL_NUM_THREADS"):
        tk.kernel(lambda x: x + 1)(np.ones(3))
