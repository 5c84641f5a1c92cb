"""Reach the launches that other code makes: set their options, and collect their records."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .counters.counts import Record


class Recording(NamedTuple):
    records: list[Record]
    seed: int | None
    max_steps: int | None
    strict_tcgen05: bool | None


ACTIVE: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())  # the innermost first


@contextmanager
def recording(
    *, seed: int | None = None, max_steps: int | None = None, strict_tcgen05: bool | None = None
) -> Iterator[list[Record]]:
    """Collect the record of every launch within. The options apply to launches that do not give their own."""
    current = Recording([], seed, max_steps, strict_tcgen05)
    token = ACTIVE.set((current, *ACTIVE.get()))
    try:
        yield current.records
    finally:
        ACTIVE.reset(token)
