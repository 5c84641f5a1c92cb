"""The disk cache only ever saves time: whatever happens to it, results stay right."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tkdsl as tk
from tkdsl.backends import cache
from tkdsl.backends.cpu import compiler

X = np.arange(4, dtype=np.float32)
FACTOR = 2


def scale(x):
    return x * FACTOR


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TKDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TKDSL_NUM_THREADS", "1")
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    seen, original = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda *args: seen.append(args[0].name) or original(*args))
    return seen


def test_the_key_holds_the_constants_and_nothing_of_earlier_kernels(compiles, monkeypatch):
    for factor in (2, 3, 3, 2):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        np.testing.assert_array_equal(tk.kernel(scale)(X), X * factor)
    assert len(compiles) == 2


def test_the_key_holds_the_schedule_and_what_was_assumed_of_sizes(compiles):
    def row_sums(x):
        out = tk.empty(len(x))
        for m in tk.grid(tk.tiles(len(x))):
            out[m] = x[m, :].sum(1)
        return out

    for length, schedule in [(10, None), (1000, None), (10, {"tiles": {"m": 2}})] * 2:
        sums = tk.kernel(row_sums).on("cpu", schedule=schedule)(np.ones((3, length), np.float32))
        assert sums.tolist() == [length] * 3
    assert len(compiles) == 3


def entry_paths():
    return [Path(entry.path) for entry in cache.entries()]


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "open to others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, compiles):
    tk.kernel(scale)(X)
    DAMAGE[damage](*entry_paths())
    for _ in range(2):
        np.testing.assert_array_equal(tk.kernel(scale)(X), 2 * X)
    assert len(compiles) == 2


def test_entries_are_private_and_clearing_spares_other_files(folder):
    cache.save("test", cache.key_of(1), b"content")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *entry_paths())] == [0o700, 0o600]
    (folder / "notes.txt").touch()
    (folder / "failures").mkdir()
    (folder / "failures" / f"{'a' * 12}.py").touch()
    assert (cache.clear(), [path.name for path in folder.rglob("*.*")]) == (2, ["notes.txt"])


def test_failing_to_publish_is_harmless(monkeypatch, folder):
    def refuse(*_):
        raise OSError("stale file handle")

    monkeypatch.setattr(os, "replace", refuse)
    np.testing.assert_array_equal(tk.kernel(scale)(X), 2 * X)
    assert not os.listdir(folder)


def test_threads_share_a_kernel_and_its_one_compile(compiles):
    kernel = tk.kernel(scale)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: kernel(np.full(n, n, np.float32)).tolist(), range(2, 66)))
    assert results == [[2 * n] * n for n in range(2, 66)] and len(compiles) == 1


@pytest.mark.thorough
def test_processes_share_a_cold_cache_and_the_next_imports_no_compiler(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, numpy as np, tkdsl as tk\n"
        "assert tk.kernel(lambda x: x + 1)(np.ones(9, np.float32)).sum() == 18\n"
        "assert sys.modules.keys().isdisjoint(sys.argv[1:])\n"
    )
    processes = [subprocess.Popen([sys.executable, script, "ml_dtypes"]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    subprocess.run([sys.executable, script, "ml_dtypes", "tkdsl.backends.cpu.compiler"], check=True)
