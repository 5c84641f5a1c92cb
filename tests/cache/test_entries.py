"""The cache's files: under killed writers, full and read-only disks, and the limit on their size."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tkdsl as tk
from tkdsl.backends import cache

KEY = cache.key_of("key")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TKDSL_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def age(seconds):
    for entry in cache.entries():
        os.utime(entry.path, (entry.last_used - seconds,) * 2)


def test_a_full_disk_and_then_a_killed_writer_leave_the_old_entry(folder):
    """A limit on the size of files makes a write really fail half way, and then really kill."""
    cache.save("test", KEY, b"old")
    script = (
        "import resource, signal; from tkdsl.backends import cache\n"
        f"save = lambda n: cache.save('test', '{KEY}', bytes(n))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "assert not save(100_000) and len(cache.entries()) == 1\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); save(100_000)"
    )
    assert subprocess.run([sys.executable, "-B", "-c", script]).returncode == -signal.SIGXFSZ
    assert cache.load("test", KEY) == b"old"
    assert sorted((entry.kind, entry.nbytes) for entry in cache.entries()) == [("part", 1000), ("test", 35)]
    age(cache.ABANDONED_SECONDS + 1)
    cache.save("test", KEY, b"new")
    assert (cache.load("test", KEY), len(os.listdir(folder))) == (b"new", 1)


def test_a_read_only_disk_is_still_read(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.save("test", KEY, b"old")
    monkeypatch.setattr(
        os, "open", lambda path, flags, *more, real=os.open: refuse() if flags & os.O_WRONLY else real(path, flags)
    )
    for name in ("mkdir", "utime", "unlink", "replace"):
        monkeypatch.setattr(os, name, refuse)
    with cache.locked():
        assert not cache.save("test", KEY, b"new")
    assert (cache.load("test", KEY), cache.cached("test", [1], lambda: b"built"), cache.clear()) == (
        b"old",
        b"built",
        0,
    )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("an entry was unpickled",)


IMPOSTORS = {
    "a pickle": lambda path, other: path.write_bytes(pickle.dumps(Trap())),
    "another entry": lambda path, other: os.link(other, path),
    "a link": lambda path, other: path.symlink_to(other),
    "a pipe": lambda path, other: os.mkfifo(path),
    "a folder": lambda path, other: path.mkdir(),
}


@pytest.mark.parametrize("impostor", IMPOSTORS)
def test_anything_else_under_an_entrys_name_is_a_miss(impostor, folder):
    cache.save("other", KEY, b"other")
    IMPOSTORS[impostor](folder / f"{KEY}.test", folder / f"{KEY}.other")
    assert cache.cached("test", ["key"], lambda: b"built") == b"built" and cache.load("other", KEY) == b"other"


def test_another_users_entry_is_a_miss(monkeypatch):
    cache.save("test", KEY, b"theirs")
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert cache.load("test", KEY) is None


def test_what_was_used_longest_ago_goes_first_and_tuned_schedules_last(monkeypatch):
    monkeypatch.setenv("TKDSL_CACHE_SIZE", "4 KiB")
    for kind in ("tuned", "a", "b", "c", "a", "d", "e"):
        age(1)
        cache.cached(kind, [], lambda: bytes(900))
    assert sorted(entry.kind for entry in cache.entries()) == ["a", "d", "e", "tuned"]
    assert not cache.save("huge", KEY, bytes(5000)) and len(cache.entries()) == 4
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    age(1)
    cache.save("f", KEY, b"")
    assert sorted(entry.kind for entry in cache.entries()) == ["f", "tuned"]


def test_the_limit_is_a_size(monkeypatch):
    for text, nbytes in {"0": 0, "1000": 1000, "1.5g": 3 << 29, "20MB": 20 << 20}.items():
        monkeypatch.setenv("TKDSL_CACHE_SIZE", text)
        assert cache.limit() == nbytes
    monkeypatch.setenv("TKDSL_CACHE_SIZE", "plenty")
    with pytest.raises(tk.ArgumentError, match="TKDSL_CACHE_SIZE is 'plenty'"):
        cache.limit()


def test_readers_see_whole_entries_while_others_write_and_clear():
    def work(number):
        seen = set()
        for _ in range(30):
            cache.save("test", KEY, bytes([number]) * 50_000) if number else cache.clear()
            seen.add(len(set(cache.load("test", KEY) or b"?")))
        return seen

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{1}] * 4


def test_locked_updates_lose_nothing():
    def append(letter):
        with cache.locked():
            old = cache.load("test", KEY) or b""
            time.sleep(0.002)
            cache.save("test", KEY, old + bytes([letter]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(append, b"abcd"))
    assert sorted(cache.load("test", KEY)) == sorted(b"abcd")
