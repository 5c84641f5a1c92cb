"""Lets several compiles overlap. They take turns in Python, and give the turn up while LLVM or NVRTC works."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_turn: ContextVar[Any] = ContextVar("tkdsl turn", default=None)


def overlap(compiles: Sequence[Callable[[], object]], lock: Any) -> None:
    """Each of `compiles` takes `lock` once, for as long as it builds. The caller must not hold it."""
    threads = min(len(compiles), os.cpu_count() or 1)
    if threads < 2:
        for compile_one in compiles:
            compile_one()
        return
    pool = ThreadPoolExecutor(threads + 1, "tkdsl compile", lambda: _turn.set(lock))  # One more is in Python meanwhile.
    try:
        for future in list(map(pool.submit, compiles)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def outside_python() -> Iterator[None]:
    """Around native work that releases the GIL, and shares nothing with other compiles. No other lock may be held."""
    if (lock := _turn.get()) is None:
        yield
        return
    lock.release()
    try:
        yield
    finally:
        lock.acquire()
